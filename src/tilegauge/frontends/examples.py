"""Turns a model that lives in Python, with example inputs, into a file that an importer takes."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.formats import JAX
from tilegauge.frontends.mlir_file import Mlir

Options = TypeVar("Options", bound=Mapping[str, Any])
PythonModel: TypeAlias = Any  # a torch.nn.Module, an ExportedProgram or a JAX function
ExampleInputs: TypeAlias = Sequence[Any] | Mapping[str, Any]


@contextmanager
def as_file(
    model: PythonModel, example_inputs: ExampleInputs | None, dynamic_shapes: Any, options: Options
) -> Iterator[tuple[Any, Options]]:
    """Gives a verb's model and its options. A model that lives in Python is saved in a temporary file first.

    Its examples are then the one case, unless the options have others, and the options gain the fields of `Mlir`.
    """
    if not (callable(model) or _is_program(model)) and example_inputs is None and dynamic_shapes is None:
        yield model, options
        return
    with TemporaryDirectory() as scratch:
        if _is_program(model):
            if example_inputs is not None or dynamic_shapes is not None:
                raise TilegaugeError("an ExportedProgram has its own example_inputs and dynamic_shapes; give neither")
            problem = _from_program(model, "program", model.example_inputs, {}, Path(scratch))
        elif not callable(model) or not isinstance(example_inputs, tuple | list | Mapping):
            raise TilegaugeError(
                "example_inputs is a tuple of arguments or a dictionary of keywords, and goes with one "
                "torch.nn.Module or one JAX function"
            )
        elif hasattr(model, "named_parameters"):
            problem = _from_module(model, example_inputs, dynamic_shapes, Path(scratch))
        elif dynamic_shapes is not None:
            raise TilegaugeError("dynamic_shapes is for PyTorch; export a JAX function with jax.export.symbolic_shape")
        else:
            problem = _from_jax(model, example_inputs, Path(scratch))
        inputs = None if options.get("cases") else options.get("inputs") or problem.inputs
        dims = {**problem.dims, **(options.get("dims") or {})}
        own = {"name": problem.name, "identity": problem.identity, "inputs": inputs, "dims": dims}
        yield problem.path, cast(Options, {**options, **own})


def _is_program(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].export.ExportedProgram)


def _split(example_inputs: ExampleInputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return ((), dict(example_inputs)) if isinstance(example_inputs, Mapping) else (tuple(example_inputs), {})


def _from_module(module: Any, example_inputs: ExampleInputs, dynamic_shapes: Any, folder: Path) -> Mlir:
    if any(layer.training for layer in module.modules()):
        raise TilegaugeError("the module is in training mode; call its eval() first")
    from tilegauge.frontends.scripts.pytorch_export import as_tensors, export, named_axes

    examples = as_tensors(_split(example_inputs))
    program = export(module, examples, dynamic_shapes)
    return _from_program(program, type(module).__name__, examples, named_axes(dynamic_shapes), folder)


def _from_program(program: Any, name: str, examples: Any, axes: Mapping[int, str], folder: Path) -> Mlir:
    """Each size that is open in the program stays open in the module. `axes` has the user's names for some."""
    from tilegauge.frontends.scripts.pytorch_export import arrays_of, input_ports, save

    save(program, axes, path := folder / f"{name}.pt2")
    inputs = arrays_of(examples)
    dims: dict[str, list[int]] = {}
    for port, array in zip(input_ports(program, axes), inputs, strict=False):  # a program may have no examples
        dims |= {size: [value] for size, value in zip(port.sizes, array.shape, strict=True) if isinstance(size, str)}
    shapes = {key: tuple(value.shape) for key, value in program.named_parameters()}
    return Mlir(path, inputs=inputs, dims=dims, identity=f"{name} {shapes}")


def _from_jax(function: Any, example_inputs: ExampleInputs, folder: Path) -> Mlir:
    JAX.releases()
    import jax

    arguments, keywords = _split(example_inputs)
    program = jax.export.export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*arguments, **keywords)
    (path := folder / "function.jax").write_bytes(program.serialize())
    pairs = zip(jax.tree.leaves((arguments, keywords)), program.in_avals, strict=True)
    inputs = [np.asarray(leaf, declared.dtype) for leaf, declared in pairs]
    name = program.fun_name if program.fun_name.isidentifier() else path.stem
    return Mlir(path, inputs=inputs, name=name, identity=program.fun_name)
