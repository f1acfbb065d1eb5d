"""What a user's module holds: its functions' signatures, and the loops of its kernels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.core.build import Failure
from tilegauge.core.loops import Axis, Loops, Operand
from tilegauge.toolchain.install import Toolchain, compile_failure
from tilegauge.toolchain.process import run
from tilegauge.toolchain.transform import clause
from tilegauge.toolchain.values import declared_types, parse_type

WITHOUT_WEIGHTS = ("--mlir-elide-elementsattrs-if-larger=64", "--mlir-elide-resource-strings-if-larger=64")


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


def symbol(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def nested(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from nested(inner.operation)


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


def product_loops(op: Any, dynamic: bool = False) -> Loops | None:
    """Of a linalg op that multiplies and accumulates. With `dynamic`, an extent that is not known is -1."""
    from iree.compiler.dialects import linalg

    types = [str(value.type) for value in op.operands]
    if len(types) != 3 or not any(inner.name.startswith("arith.mul") for inner in nested(op)):
        return None
    maps = linalg.get_indexing_maps(op)
    lhs, rhs, result = (read_operand(type, str(map)) for type, map in zip(types, maps, strict=True))
    if not (lhs and rhs and result) or (not dynamic and "?" in "".join(types)):
        return None
    extents = {axis.loop: axis.extent for axis in (*lhs.axes, *rhs.axes, *result.axes)}
    names = [f"d{index}" for index in range(maps[0].value.n_dims)]
    if set(names) - set(extents) or len(result.axes) == len(names):
        return None
    return Loops({name: extents[name] for name in names}, lhs, rhs, result)


def read_operand(type: str, map: str) -> Operand | None:
    if not type.startswith("tensor<") or not (parsed := parse_type(type)):
        return None
    axes = []
    indices = map.rpartition("-> (")[2].removesuffix(")>").split(", ")
    for extent, index in zip(parsed[0], indices, strict=False):
        terms = [re.fullmatch(r"(d\d+)(?: \* (\d+))?", term) for term in index.split(" + ")]
        if not all(terms):
            return None
        axes.append(Axis(-1 if extent is None else extent, tuple((t[1], int(t[2] or 1)) for t in terms if t)))
    return Operand(parsed[1], tuple(axes))
