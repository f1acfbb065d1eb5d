"""What a user's module holds: its functions' signatures, and the loops of its dispatches."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.process import run
from tilegauge.ir.loops import Loops, read_contraction
from tilegauge.ir.ops import WITHOUT_WEIGHTS, Op, Place
from tilegauge.ir.reading.dispatch import dispatch_calls, pattern_of
from tilegauge.ir.reading.dumps import parse_dump


@dataclass(frozen=True)
class Contraction:
    loops: Loops
    match: str  # a `transform.structured.match` clause that finds the op
    calls: int
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Signature:
    """A function's types, as MLIR spells them. Both are None where the module does not declare them."""

    arguments: tuple[str, ...] | None = None
    results: tuple[str, ...] | None = None
    contractions: tuple[Contraction, ...] = ()
    kernels: int = 0
    input_names: tuple[str, ...] = ()  # where they are declared
    output_names: tuple[str, ...] = ()


def declared_signature(declaration: str) -> Signature:
    """Reads a function's `iree.abi.declaration`, if it has one."""
    if not (found := re.search(r"func @.*?\((.*)\) -> \((.*)\)", declaration)):
        return Signature()
    arguments, results = (tuple(re.findall(r"%\S+: ([^\s,<]+(?:<[^ ]*>)?)", part)) for part in found.groups())
    return Signature(arguments, results, input_names=tuple(re.findall(r"%(\S+): ", found[1])))


def outline(
    toolchain: Toolchain, source: Path, flags: Sequence[str], scratch: Path, timeout_s: float
) -> dict[str, Signature] | Failure:
    """Returns the public functions, as they stand once the compiler has formed and configured their dispatches."""
    output = scratch / "configured.mlir"
    stop = ["--compile-to=executable-configurations", "--mlir-print-debuginfo", *WITHOUT_WEIGHTS]
    child = run([toolchain.compiler, *flags, *stop, str(source), "-o", str(output)], timeout_s)
    if failure := compile_failure(child):
        return failure
    module = parse_dump(output)
    executables, functions = module.symbols("hal.executable"), module.symbols("util.func")
    public = [name for name, op in functions.items() if op.has("iree.abi.stub") and not name.endswith("$async")]
    return {name: _signature(functions[name], functions, executables) for name in public}


def _signature(function: Op, functions: Mapping[str, Op], executables: Mapping[str, Op]) -> Signature:
    calls = Counter(call.entry_point[0] for call in dispatch_calls(function, functions))
    found = [_contraction(executables[name], count) for name, count in calls.items() if name in executables]
    signature = declared_signature(function.attribute("iree.reflection") or "")
    return replace(signature, contractions=tuple(filter(None, found)), kernels=len(calls))


def _contraction(executable: Op, calls: int) -> Contraction | None:
    """Returns the executable's root op, if it multiplies and accumulates two operands of static shape."""
    for op in executable.walk():
        config = op.attribute("lowering_config") or ""
        is_root = any(level in config for level in ("distribution", "workgroup", "tile_sizes"))  # CPU, GPU, SPIR-V
        if is_root and (loops := read_contraction(op)):
            return Contraction(loops, pattern_of(op).clause, calls, tuple(op.places))
    return None
