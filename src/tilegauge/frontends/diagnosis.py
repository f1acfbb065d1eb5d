"""Says which node of an imported model IREE cannot compile, and keeps what is needed to report it."""

import textwrap
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.build import Build, Failure
from tilegauge.compiler.culprit import cause_of, symptom_of
from tilegauge.compiler.install import compile_failure, find_toolchain
from tilegauge.compiler.process import run
from tilegauge.compiler.recipe import SOURCES
from tilegauge.core.digest import digest
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.importer import FUNCTION, Sizes
from tilegauge.ir.editing.entry import plain_text
from tilegauge.ir.editing.slices import Slicer
from tilegauge.ir.editing.weights import has_weights
from tilegauge.ir.ops import UnreadableIr
from tilegauge.runtime.reproducer import LOG_FILE, Fault, Reproducer, Subject

_CAUSE_LENGTH = 120
_WAY_OUT = "Export the model with other ops in that node's place, or run the node outside the model"


def diagnosed(
    failure: Failure, model: Path, shapes: Sequence[Sizes], nodes: Collection[str], settings: Settings
) -> Failure:
    """`shapes` are those of the model's inputs, and `nodes` the names of its nodes."""
    if failure.status != "compile_failed" or not failure.log:
        return failure
    folder = make_folder(settings.cache / "reproducers" / digest(str(model), shapes, failure.reason)[:12])
    write_whole(folder / LOG_FILE, failure.log)
    with suppress(UnreadableIr):
        _write_failing_ops(failure, folder, settings)
    if not (node := next((place.name for place in failure.places if place.name in nodes), None)):
        return replace(failure, reason=f"{failure.reason}; the full log is in {folder}", reproducer=folder)
    cause = textwrap.shorten(cause_of(failure), _CAUSE_LENGTH, placeholder=" ...")
    if "torch.operator" in cause:
        cause = "it has no lowering for that op with these attributes and types"
    op = IMPORTERS[model.suffix.lower()].cut_out(model, shapes, node, folder, settings.timeout_s)
    where = "".join([node, f" ({op})" if op else "", f", in {failure.dispatch}" if failure.dispatch else ""])
    held = "its log and the node alone are" if op else "its log is"
    reason = f"IREE cannot compile the node {where}: {cause}. {_WAY_OUT}; {held} in {folder}"
    return replace(failure, reason=reason, reproducer=folder)


def _write_failing_ops(failure: Failure, folder: Path, settings: Settings) -> None:
    """Writes a reproducer of the node's ops, or else of its dispatch's, if those fail alike without their weights."""
    build = failure.build
    # A cluster's worker has the source in a place of its own.
    if not (build and build.flags and failure.places and isinstance(build.source, Path) and build.source.is_file()):
        return
    slicer, toolchain = Slicer(build.source, FUNCTION), find_toolchain(settings.bin_dir)
    for steps in filter(None, map(slicer.steps_at, (failure.places[:1], failure.places))):
        if not (slice := slicer.cut(steps, slicer.results_of(steps), freed=slicer.constants)):
            continue
        write_whole(path := folder / SOURCES[0], source := plain_text(slice.text))
        command = [toolchain.compiler, *build.flags, str(path), "-o", str(folder / "module")]
        own = compile_failure(run(command, settings.timeout_s))
        if own and symptom_of(own) == symptom_of(failure):
            subject = Subject(Build(source, build.flags), settings, f"iree-compile {toolchain.version}")
            user_data = ["weights of the original"] if has_weights(source) else []
            Reproducer(Fault("compile_failed", cause_of(own), log=own.log), subject, user_data=user_data).write(folder)
            return
        path.unlink()
        (folder / "module").unlink(missing_ok=True)
