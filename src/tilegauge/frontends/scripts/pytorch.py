"""A program that `torch.export` saved, through the importer in IREE's own wheel."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from iree.compiler import ir
from iree.compiler.extras.fx_importer import FxImporter
from torch._decomp import get_decompositions
from torch.utils import _pytree as pytree

from tilegauge.frontends.importer import FUNCTION, Node, Port, Sizes
from tilegauge.frontends.scripted import Description, serve
from tilegauge.ir.types import io_name

# IREE does not take the first of these ops, and PyTorch writes it out by way of the second.
_WRITTEN_OUT = ("_native_batch_norm_legit_no_training", "_native_batch_norm_legit")


def _values(program: Any, names: Sequence[object]) -> list[Any]:
    """Returns the stand-ins for these inputs or outputs, which have a type and a shape."""
    nodes = {node.name: node.meta.get("val") for node in program.graph.nodes}
    if not all(isinstance(name, str) and isinstance(nodes.get(name), torch.Tensor) for name in names):
        raise ValueError("it takes or returns something that is no tensor; wrap it in a module that does not")
    return [nodes[name] for name in names]


def _layer(node: Any) -> str:
    """Returns the path of the innermost module that an op belongs to, or else the op's own name."""
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return str(paths[-1] if paths and paths[-1] else node.name)


def _layers(program: Any) -> dict[str, Node]:
    """A layer's op is its class. An op of the outermost module stands for itself."""
    layers: dict[str, Node] = {}
    for node in (node for node in program.graph.nodes if node.op == "call_function"):
        path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
        op = kind.rpartition(".")[2] if path else node.target.__name__.partition(".")[0]
        layers.setdefault(_layer(node), Node(op, tuple(map(_layer, node.all_input_nodes))))
    return layers


def described(program: Any) -> Description:
    """An open size is named after the first input and axis that have it, as in `x_0`."""
    inputs, outputs = program.graph_signature.user_inputs, program.graph_signature.user_outputs
    symbols: dict[str, str] = {}

    def port(name: str, value: Any, is_input: bool) -> Port:
        for axis, size in enumerate(value.shape if is_input else ()):
            symbols.setdefault(str(size), f"{name}_{axis}")
        sizes = [size if isinstance(size, int) else symbols.get(str(size), "") for size in value.shape]
        return Port(name, io_name(str(value.dtype).removeprefix("torch.")), tuple(sizes))

    return Description(
        tuple(port(name, value, True) for name, value in zip(inputs, _values(program, inputs), strict=True)),
        tuple(port(f"output{at}", value, False) for at, value in enumerate(_values(program, outputs))),
        _layers(program),
    )


def _with_shapes(program: Any, shapes: Sequence[Sizes]) -> Any:
    """Exports it again if some of its open sizes are to be fixed."""
    values = _values(program, program.graph_signature.user_inputs)
    pairs = [list(zip(value.shape, shape, strict=True)) for value, shape in zip(values, shapes, strict=True)]
    if all(isinstance(own, int) or isinstance(wanted, str) for axes in pairs for own, wanted in axes):
        return program
    examples, dynamic = [], torch.export.ShapesCollection()
    for value, axes in zip(values, pairs, strict=True):
        sizes = [wanted if isinstance(wanted, int) else int(own.node.hint) for own, wanted in axes]
        examples.append(torch.zeros(sizes, dtype=value.dtype))
        dynamic[examples[-1]] = {
            at: torch.export.Dim.AUTO for at, (_, size) in enumerate(axes) if isinstance(size, str)
        }
    arguments, keywords = pytree.tree_unflatten(examples, program.call_spec.in_spec)
    return torch.export.export(program.module(), arguments, keywords, dynamic_shapes=dynamic)


def write_module(program: Any, shapes: Sequence[Sizes], output: Path) -> None:
    importer = FxImporter(context=(context := ir.Context()))
    # The importer has no hook for locations, which are lines of Python unless they are given here.
    type(importer._cc).get_node_location = lambda _, node: ir.Location.name(_layer(node), context=context)
    rules = get_decompositions([getattr(torch.ops.aten, name) for name in _WRITTEN_OUT])
    importer.import_frozen_program(_with_shapes(program, shapes).run_decompositions(rules), func_name=FUNCTION)
    with output.open("wb") as stream:
        importer.module_op.write_bytecode(stream)


if __name__ == "__main__":
    serve(torch.export.load, described, write_module)
