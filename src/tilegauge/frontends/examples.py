"""Turns a model that lives in Python, with example inputs, into a file that an importer takes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.formats import JAX
from tilegauge.frontends.mlir_file import Mlir


def exported(model: Any, example_inputs: Sequence[Any], folder: Path) -> Mlir:
    """Saves an `nn.Module` or a JAX function in the folder. The examples are the problem's one case."""
    if not callable(model) or not isinstance(example_inputs, tuple | list):
        raise TilegaugeError("example_inputs is a tuple of arguments, for one torch.nn.Module or one JAX function")
    export = _from_pytorch if hasattr(model, "named_parameters") else _from_jax
    return export(model, tuple(example_inputs), folder)


def _from_pytorch(module: Any, arguments: tuple[Any, ...], folder: Path) -> Mlir:
    if any(part.training for part in module.modules()):
        raise TilegaugeError("the module is in training mode; call its eval() first")
    import torch

    tensors, path = tuple(map(torch.as_tensor, arguments)), folder / "module.pt2"
    torch.export.save(torch.export.export(module, tensors), path)
    name, shapes = type(module).__name__, {key: tuple(value.shape) for key, value in module.named_parameters()}
    return Mlir(path, inputs=[tensor.numpy(force=True) for tensor in tensors], name=name, identity=f"{name} {shapes}")


def _from_jax(function: Any, arguments: tuple[Any, ...], folder: Path) -> Mlir:
    JAX.releases()
    import jax

    program = jax.export.export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*arguments)
    (path := folder / "function.jax").write_bytes(program.serialize())
    pairs = zip(jax.tree.leaves(arguments), program.in_avals, strict=True)
    inputs = [np.asarray(leaf, declared.dtype) for leaf, declared in pairs]
    name = program.fun_name if program.fun_name.isidentifier() else path.stem
    return Mlir(path, inputs=inputs, name=name, identity=program.fun_name)
