"""What a user's module holds: its functions' signatures, and the loops of its kernels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.core.build import Failure
from tilegauge.core.dtypes import DTYPES
from tilegauge.core.loops import Axis, Loops, Operand
from tilegauge.toolchain.install import Toolchain, compile_failure
from tilegauge.toolchain.process import run
from tilegauge.toolchain.values import declared_types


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


def outline(
    toolchain: Toolchain, source: Path, flags: Sequence[str], scratch: Path, timeout_s: float
) -> dict[str, Signature] | Failure:
    """The public functions, as they stand once the compiler has formed and configured their kernels."""
    output = scratch / "configured.mlir"
    stop = ["--compile-to=executable-configurations", "--mlir-elide-elementsattrs-if-larger=64"]
    stop.append("--mlir-elide-resource-strings-if-larger=64")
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
    return Signature(arguments, results, contractions)


def _contraction(kernel: Any, calls: int) -> Contraction | None:
    """The kernel's root op, if it multiplies and accumulates two operands of static shape."""
    from iree.compiler.dialects import linalg

    for op in nested(kernel):
        config = str(op.attributes["lowering_config"]) if "lowering_config" in op.attributes else ""
        is_root = any(level in config for level in ("distribution", "workgroup", "tile_sizes"))  # CPU, GPU, SPIR-V
        if not is_root or len(op.operands) != 3 or not op.name.startswith("linalg.") or not len(op.regions):
            continue
        if not any(inner.name.startswith("arith.mul") for inner in nested(op)):
            continue
        maps = linalg.get_indexing_maps(op)
        operands = [_operand(str(value.type), str(map)) for value, map in zip(op.operands, maps, strict=True)]
        lhs, rhs, result = operands
        if not (lhs and rhs and result):
            continue
        extents = {axis.loop: axis.extent for axis in (*lhs.axes, *rhs.axes, *result.axes)}
        names = [f"d{index}" for index in range(maps[0].value.n_dims)]
        if set(names) - set(extents) or len(result.axes) == len(names):
            continue
        loops = Loops({name: extents[name] for name in names}, lhs, rhs, result)
        match = f'ops{{["{op.name}"]}}'
        if op.name == "linalg.generic":
            match += f" attributes {{indexing_maps = {maps}}}"
        match += f" filter_operand_types = [{', '.join(str(value.type) for value in op.operands)}]"
        return Contraction(loops, match, calls)
    return None


def _operand(type: str, map: str) -> Operand | None:
    static = re.fullmatch(r"tensor<((?:\d+x)*)(\w+)>", type)
    if not static or static[2] not in DTYPES:
        return None
    axes = []
    indices = map.rpartition("-> (")[2].removesuffix(")>").split(", ")
    for extent, index in zip(static[1].split("x")[:-1], indices, strict=False):
        terms = [re.fullmatch(r"(d\d+)(?: \* (\d+))?", term) for term in index.split(" + ")]
        if not all(terms):
            return None
        axes.append(Axis(int(extent), tuple((term[1], int(term[2] or 1)) for term in terms if term)))
    return Operand(DTYPES[static[2]], tuple(axes))
