"""Lowers an import to linalg and writes its guards. That is the source which is compiled and delivered."""

from collections.abc import Sequence
from pathlib import Path

from tilegauge.compiler.batch import input_type_flags
from tilegauge.compiler.build import Failure
from tilegauge.compiler.culprit import cause_of
from tilegauge.compiler.exchange import compiled_ir, readable_by, write_for
from tilegauge.compiler.install import Toolchain, UnsupportedRelease, find_toolchain
from tilegauge.compiler.recipe import WEIGHTS_FILE, WEIGHTS_SCOPE
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.importer import FUNCTION, LARGE_BYTES
from tilegauge.ir.editing.cache_step import Growth, find_cache, write_step
from tilegauge.ir.editing.loops import hide_carried_offsets
from tilegauge.ir.editing.reshapes import regroup_reshapes
from tilegauge.ir.editing.weights import move_to_file
from tilegauge.ir.guards.module import add_guards
from tilegauge.ir.ops import Op, parse

REVISION = 10  # of what the guards write; a cached import of another revision is not used
# Types are narrowed, if at all, by the flags of each build.
_LOWERING = ("--compile-to=input", "--iree-input-demote-f64-to-f32=false")


def lowering_flags(flags: Sequence[str]) -> list[str]:
    """Returns the user's flags that act only on the way to linalg."""
    return [flag for flag in flags if flag.startswith("--iree-torch-")]


def lowered(imported: Path, toolchain: Toolchain, flags: Sequence[str], timeout_s: float) -> Op | Failure:
    """Returns an import in linalg. It must lie in a scratch folder."""
    source = readable_by(toolchain, imported, imported.parent)
    arguments = [*input_type_flags(source), *_LOWERING, *flags, str(source)]
    module = compiled_ir(toolchain, arguments, imported.with_suffix(".lowered"), timeout_s)
    if isinstance(module, Failure) and module.status == "timed_out":
        raise TilegaugeError(f"lowering the model took over {timeout_s:.3g} s; raise --timeout")
    return module


def write_guarded(
    imported: Path,
    output: Path,
    names: Sequence[str],
    toolchain: Toolchain,
    flags: Sequence[str],
    timeout_s: float,
    growth: Growth | None = None,
) -> str:
    """Writes an import in linalg and with its guards, for that compiler. Returns a warning for the user, if any.

    One that IREE cannot lower is written as it is, so that its first compile fails and says why. Our importers are
    the installed release's, so an older one is not to blame if it lacks an op of theirs, and gets the import lowered.
    With `growth`, a decoder gets a function that writes its cache in place.
    """
    warning = ""
    try:
        module, is_our_fault = lowered(imported, toolchain, flags, timeout_s), toolchain.is_older
    except UnsupportedRelease:
        module, is_our_fault = Failure("compile_failed", "the two releases write MLIR differently"), True
    if isinstance(module, Failure) and is_our_fault:
        installed, cause = find_toolchain(), cause_of(module)
        module = lowered(imported, installed, flags, timeout_s)
        if isinstance(module, Op):
            warning = f"IREE {toolchain.version} does not take this model as tilegauge imports it ({cause}), "
            warning += f"so IREE {installed.version} has lowered it to linalg first"
    if isinstance(module, Op):
        cache = growth and find_cache(module, FUNCTION, growth)
        add_guards(module, FUNCTION, names)
        if cache:
            write_step(module, FUNCTION, cache)
        regroup_reshapes(module)
        hide_carried_offsets(module)
        if imported.stat().st_size >= LARGE_BYTES and not (weights := output.with_name(WEIGHTS_FILE)).exists():
            move_to_file(module, WEIGHTS_SCOPE, weights)
        write_for(toolchain, module, output)
    elif toolchain.is_foreign:
        write_for(toolchain, parse(imported), output)
    else:
        imported.replace(output)
    return warning
