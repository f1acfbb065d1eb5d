"""Runs a model's file in PyTorch, JAX or LiteRT, on the CPU. Each function loads one, for any number of calls."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tilegauge.runtime.worker.pt2 import NeedsCode, load_program
from tilegauge.runtime.worker.runtime import Call


class LoadedModel(NamedTuple):
    prepare: Callable[[list[Any]], Call]  # takes the inputs, and gives the call on them
    reset: Call = lambda: None  # gives the model its first state again


def pytorch(path: str, threads: int, is_optimized: bool) -> LoadedModel:
    import torch
    from torch.utils import _pytree as pytree

    torch.set_num_threads(threads)
    program = load_program(path)
    module = program.module()
    # Only a graph without in-place ops lists what it updates, so every buffer is saved.
    states = [*module.buffers(), *(value for value in program.constants.values() if torch.is_tensor(value))]
    first_states = [(state, state.detach().clone()) for state in states]

    def reset() -> None:
        with torch.inference_mode():
            for state, first in first_states:
                if not torch.equal(state, first):  # one that is only read may be a view that cannot be written
                    state.copy_(first)

    def prepare(arrays: list[Any]) -> Call:
        arguments, keywords = pytree.tree_unflatten(list(map(torch.from_numpy, arrays)), program.call_spec.in_spec)

        def run() -> Any:
            with torch.inference_mode():
                return [output.detach() for output in pytree.tree_leaves(module(*arguments, **keywords))]

        return run

    return LoadedModel(prepare, reset)


def load_export(path: str | os.PathLike[str]) -> Any:
    """Returns a function that `jax.export` serialized. A custom call of its own choice could jump to any address."""
    import jax
    from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE
    from jax.interpreters import mlir

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)  # or 64-bit inputs would be narrowed
    exported, called = jax.export.deserialize(bytearray(Path(path).read_bytes())), set()

    def note_call(op: Any) -> Any:
        if op.name == "stablehlo.custom_call":
            called.add(op.attributes["call_target_name"].value)
        return mlir.ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        mlir.ir.Module.parse(exported.mlir_module()).operation.walk(note_call)
    if unknown := called - _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE:
        raise NeedsCode(f"it has a custom call of {min(unknown)}")
    return exported


def jax(path: str, threads: int, is_optimized: bool) -> LoadedModel:
    os.environ["PJRT_NPROC"] = str(threads)  # XLA reads it as it starts
    import jax

    exported = load_export(path)
    function = jax.jit(exported.call)

    def prepare(arrays: list[Any]) -> Call:
        arguments, keywords = exported.in_tree.unflatten(map(jax.device_put, arrays))
        return lambda: jax.tree.leaves(jax.block_until_ready(function(*arguments, **keywords)))

    return LoadedModel(prepare)


def litert(path: str, threads: int, is_optimized: bool) -> LoadedModel:
    """Unless `is_optimized`, LiteRT's built-in kernels run in place of XNNPACK's, and round in other ways."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    kernels = OpResolverType.AUTO if is_optimized else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(path, num_threads=threads, experimental_op_resolver_type=kernels)
    inputs = [port["index"] for port in interpreter.get_input_details()]
    outputs = [port["index"] for port in interpreter.get_output_details()]
    allocated: list[tuple[int, ...]] | None = None

    def prepare(arrays: list[Any]) -> Call:
        shapes = [array.shape for array in arrays]

        def run() -> Any:
            nonlocal allocated
            if allocated != shapes:
                for index, shape in zip(inputs, shapes, strict=True):
                    interpreter.resize_tensor_input(index, shape)
                interpreter.allocate_tensors()
                allocated = shapes
            for index, array in zip(inputs, arrays, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.reset_all_variables()  # the state of a fused LSTM
            interpreter.invoke()
            return list(map(interpreter.get_tensor, outputs))

        return run

    return LoadedModel(prepare)


FRAMEWORKS = {"pytorch": pytorch, "jax": jax, "litert": litert}
