"""Exports a module of PyTorch in the user's own process, and names the sizes that stay open."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.importer import Port
from tilegauge.ir.types import io_name
from tilegauge.runtime.worker.pt2 import AXIS_NAMES

Examples = tuple[tuple[Any, ...], dict[str, Any]]  # the arguments and the keywords


def as_tensors(examples: Examples) -> Examples:
    """Each tensor gets memory of its own, since the tracer takes one that is given twice for one input."""

    def own(value: Any) -> Any:
        return torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().contiguous().clone()

    tensors: Examples = pytree.tree_map_only((np.ndarray, torch.Tensor), own, examples)
    return tensors


def _tensors(tree: Any) -> list[Any]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(tree)))


def arrays_of(examples: Examples | None) -> list[Any]:
    def array(tensor: Any) -> Any:
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy(force=True)
        raise TilegaugeError("an example input is in bfloat16; give the model and its inputs in float32")

    return list(map(array, _tensors(examples)))


def named_axes(dynamic_shapes: Any) -> dict[int, str]:
    """Returns `dynamic_shapes` if it is such as `{0: "batch", 1: "tokens"}`, and nothing for torch.export's forms."""
    if not (isinstance(dynamic_shapes, Mapping) and any(isinstance(key, int) for key in dynamic_shapes)):
        return {}
    for axis, name in dynamic_shapes.items():
        if not (isinstance(axis, int) and axis >= 0 and isinstance(name, str) and name.isidentifier()):
            raise TilegaugeError(f'dynamic_shapes has {axis!r}: {name!r}; give each axis a name, as in {{0: "batch"}}')
    return dict(dynamic_shapes)


def export(module: Any, examples: Examples, dynamic_shapes: Any) -> Any:
    """What the module returns beside tensors, such as the cache object of a transformers model, is left out."""
    for leaf in pytree.tree_leaves(examples):
        if any(kind.__name__ == "Cache" for kind in type(leaf).__mro__):
            remedy = "wrap the model in a module that takes its tensors and returns them, as docs/decoders.md shows"
            raise TilegaugeError(f"PyTorch cannot export an input that is a {type(leaf).__name__}; {remedy}")
    if axes := named_axes(dynamic_shapes):
        examples, dynamic_shapes = _opened(examples, axes)

    def join_sizes(_module: Any, arguments: Any, keywords: Any) -> None:
        for first, *others in _sizes_by_name((arguments, keywords), axes).values():
            for other in others:
                torch._check(other == first)

    def only_tensors(_module: Any, _inputs: Any, outputs: Any) -> Any:
        return pytree.tree_map(lambda output: output if torch.is_tensor(output) else None, outputs)

    with module.register_forward_pre_hook(join_sizes, with_kwargs=True), module.register_forward_hook(only_tensors):
        try:
            return torch.export.export(module, *examples, dynamic_shapes=dynamic_shapes)
        except Exception as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())[:400]
            raise TilegaugeError(f"PyTorch cannot export {type(module).__name__}: {cause}") from error


def _sizes_by_name(examples: Examples, axes: Mapping[int, str]) -> dict[str, list[Any]]:
    sizes: dict[str, list[Any]] = {name: [] for name in axes.values()}
    for axis, name in axes.items():
        sizes[name] += [tensor.shape[axis] for tensor in _tensors(examples) if axis < tensor.ndim]
    return sizes


def _opened(examples: Examples, axes: Mapping[int, str]) -> tuple[Examples, Any]:
    """Returns examples and `dynamic_shapes` that open these axes of every input. PyTorch would fix a size of 1."""
    for name, sizes in _sizes_by_name(examples, axes).items():
        if len(set(sizes)) != 1:
            fault = f"has the sizes {sorted(set(sizes))} in the examples" if sizes else "is an axis that no input has"
            raise TilegaugeError(f"{name} {fault}; give dynamic_shapes for each input, as torch.export takes them")
    shapes = torch.export.ShapesCollection()

    def opened(tensor: Any) -> Any:
        own = [axis for axis in axes if axis < tensor.ndim]
        for axis in (axis for axis in own if tensor.shape[axis] == 1):
            tensor = tensor.repeat_interleave(2, axis)
        shapes[tensor] = dict.fromkeys(own, torch.export.Dim.DYNAMIC)
        return tensor

    return pytree.tree_map_only(torch.Tensor, opened, examples), shapes


def save(program: Any, axes: Mapping[int, str], path: Path) -> None:
    torch.export.save(program, path, extra_files={AXIS_NAMES: json.dumps(axes)})


def _tensor_inputs(program: Any) -> dict[str, Any]:
    """Returns the stand-ins for the inputs that are tensors, by their names."""
    specs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    inputs = {node.name: node.meta.get("val") for spec, node in specs if spec.kind.name == "USER_INPUT"}
    return {name: value for name, value in inputs.items() if torch.is_tensor(value)}


def size_names(program: Any, axes: Mapping[int, str]) -> dict[str, str]:
    """Returns each open size's name by its formula: the one in `axes`, or else its first input and axis, as `x_0`."""
    names: dict[str, str] = {}
    for input, value in _tensor_inputs(program).items():
        for axis, size in enumerate(value.shape):
            names.setdefault(str(size), axes.get(axis, f"{input}_{axis}"))
    return names


def port_of(name: str, value: Any, names: Mapping[str, str]) -> Port:
    sizes = [size if isinstance(size, int) else names.get(str(size), "") for size in value.shape]
    return Port(name, io_name(str(value.dtype).removeprefix("torch.")), tuple(sizes))


def input_ports(program: Any, axes: Mapping[int, str]) -> list[Port]:
    names = size_names(program, axes)
    return [port_of(name, value, names) for name, value in _tensor_inputs(program).items()]
