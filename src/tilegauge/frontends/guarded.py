"""Lowers an import to linalg and writes its guards. That is the source which is compiled and delivered."""

from collections.abc import Sequence
from pathlib import Path

from tilegauge.compiler.batch import input_type_flags
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.process import run
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.importer import FUNCTION
from tilegauge.ir.guards.module import add_guards
from tilegauge.ir.ops import parse

REVISION = 6  # of what the guards write; a cached import of another revision is not used
# Types are narrowed, if at all, by the flags of each build.
_LOWERING = ("--compile-to=input", "--emit-mlir-bytecode", "--iree-input-demote-f64-to-f32=false")


def lowering_flags(flags: Sequence[str]) -> list[str]:
    """Returns those of the user's flags that act only on the way to linalg."""
    return [flag for flag in flags if flag.startswith("--iree-torch-")]


def guard_import(
    source: Path, names: Sequence[str], toolchain: Toolchain, flags: Sequence[str], timeout_s: float
) -> None:
    """Replaces the file. One that IREE cannot lower stays as it is, so that its first compile fails and says why."""
    lowered = source.with_suffix(".lowered")
    command = [toolchain.compiler, *input_type_flags(source), *_LOWERING, *flags, str(source), "-o", str(lowered)]
    failure = compile_failure(run(command, timeout_s))
    if failure and failure.status == "timed_out":
        raise TilegaugeError(f"lowering the model took over {timeout_s:.3g} s; raise --timeout")
    if not failure:
        module = parse(lowered)
        add_guards(module, FUNCTION, names)
        with source.open("wb") as stream:
            module.raw.write_bytecode(stream)
