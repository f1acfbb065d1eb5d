"""What a user's module holds: its functions' signatures, and the loops of its kernels."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.process import run
from tilegauge.ir.loops import Loops
from tilegauge.ir.reading import WITHOUT_WEIGHTS, nested, product_loops, symbol
from tilegauge.ir.transform import clause
from tilegauge.ir.values import declared_types


@dataclass(frozen=True)
class Contraction:
    loops: Loops
    match: str  # a `transform.structured.match` clause that finds the op
    calls: int


@dataclass(frozen=True)
class Signature:
    """Types as MLIR spells them. Both are None where the module does not declare them."""

    arguments: tuple[str, ...] | None
    results: tuple[str, ...] | None
    contractions: tuple[Contraction, ...]
    kernels: int


def outline(
    toolchain: Toolchain, source: Path, flags: Sequence[str], scratch: Path, timeout_s: float
) -> dict[str, Signature] | Failure:
    """The public functions, as they stand once the compiler has formed and configured their kernels."""
    output = scratch / "configured.mlir"
    stop = ["--compile-to=executable-configurations", *WITHOUT_WEIGHTS]
    child = run([toolchain.compiler, *flags, *stop, str(source), "-o", str(output)], timeout_s)
    if failure := compile_failure(child):
        return failure

    from iree.compiler import ir

    with ir.Context():
        module = ir.Module.parse(output.read_text())  # its ops do not keep it alive
        ops = [op.operation for op in module.body.operations]
        kernels = {symbol(op): op for op in ops if op.name == "hal.executable"}
        functions = {symbol(op): op for op in ops if op.name == "util.func"}
        return {
            name: _signature(op, functions, kernels)
            for name, op in functions.items()
            if "iree.abi.stub" in op.attributes and not name.endswith("$async")
        }


def _dispatches(function: Any, functions: dict[str, Any]) -> Iterator[str]:
    for op in nested(function):
        if op.name == "stream.cmd.dispatch":
            yield op.attributes["entry_points"][0].value[0]
        elif op.name == "util.call" and (callee := op.attributes["callee"].value) in functions:
            yield from _dispatches(functions[callee], {name: f for name, f in functions.items() if name != callee})


def _signature(function: Any, functions: dict[str, Any], kernels: dict[str, Any]) -> Signature:
    calls = Counter(_dispatches(function, functions))
    found = (_contraction(kernels[name], count) for name, count in calls.items() if name in kernels)
    contractions = tuple(contraction for contraction in found if contraction)
    reflection = str(function.attributes["iree.reflection"]) if "iree.reflection" in function.attributes else ""
    arguments, results = declared_types(reflection)
    if arguments is None and (twin := functions.get(f"{symbol(function)}$async")) is not None:
        # A module from PyTorch or ONNX declares nothing, but the twin that does the work shows what it takes.
        imports = [op for op in nested(twin) if op.name == "stream.tensor.import"]
        types = {op.operands[0].arg_number: str(op.attributes["result_encoding"]) for op in imports}
        if sorted(types) == list(range(len(function.regions[0].blocks[0].arguments))):
            arguments = tuple(types[number] for number in sorted(types))
    return Signature(arguments, results, contractions, len(calls))


def _contraction(kernel: Any, calls: int) -> Contraction | None:
    """The kernel's root op, if it multiplies and accumulates two operands of static shape."""
    from iree.compiler.dialects import linalg

    for op in nested(kernel):
        config = str(op.attributes["lowering_config"]) if "lowering_config" in op.attributes else ""
        is_root = any(level in config for level in ("distribution", "workgroup", "tile_sizes"))  # CPU, GPU, SPIR-V
        if is_root and op.name.startswith("linalg.") and len(op.regions) and (loops := product_loops(op)):
            maps = [("indexing_maps", str(linalg.get_indexing_maps(op)))] * (op.name == "linalg.generic")
            return Contraction(loops, clause(op.name, maps, [value.type for value in op.operands]), calls)
    return None
