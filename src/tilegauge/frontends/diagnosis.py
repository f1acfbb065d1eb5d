"""Says which nodes of an imported model IREE cannot compile, and keeps what is needed to report it."""

import textwrap
from collections.abc import Mapping, Sequence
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
from tilegauge.core.units import plural
from tilegauge.frontends.failing_ops import failing_ops
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.guarded import lowering_flags
from tilegauge.frontends.importer import FUNCTION, Node, Sizes
from tilegauge.frontends.unsupported import OpFault, sentences
from tilegauge.ir.editing.entry import plain_text
from tilegauge.ir.editing.slices import Slicer
from tilegauge.ir.editing.weights import has_weights
from tilegauge.ir.ops import UnreadableIr
from tilegauge.runtime.reproducer import LOG_FILE, BuildSetup, Fault, Reproducer

_CAUSE_LENGTH = 120
_WAY_OUT = "Export the model with other ops in that node's place, or run the node outside the model"
_WAY_OUT_OF_ALL = "Export the model with other ops in their places, or run those nodes outside the model"


def diagnosed(
    failure: Failure, model: Path, source: Path, shapes: Sequence[Sizes], nodes: Mapping[str, Node], settings: Settings
) -> Failure:
    """`source` is the model's import, and `shapes` are those of its inputs."""
    if failure.status != "compile_failed" or not failure.log:
        return failure
    folder = make_folder(settings.cache / "reproducers" / digest(str(model), shapes, failure.reason)[:12])
    write_whole(folder / LOG_FILE, failure.log)
    faults: list[OpFault] = []
    with suppress(UnreadableIr):
        _write_failing_ops(failure, folder, settings)
        if not failure.dispatch and settings.target != "torq":
            faults = _not_lowered(source, nodes, settings)
    node = next((place.name for place in failure.places if place.name in nodes), None)
    op = node and IMPORTERS[model.suffix.lower()].cut_out(model, shapes, node, folder, settings.timeout_s)
    if faults[1:] or (faults and not node):
        held = "the first one's log and that node alone are" if op else "the first one's log is"
        listed = "; ".join(sentences(faults))
        reason = f"IREE cannot compile {plural(len(faults), 'op')}: {listed}. {_WAY_OUT_OF_ALL}; {held} in {folder}"
    elif node:
        name = op or (faults[0].op if faults else "")
        where = "".join([node, f" ({name})" if name else "", f", in {failure.dispatch}" if failure.dispatch else ""])
        held = "its log and the node alone are" if op else "its log is"
        reason = f"IREE cannot compile the node {where}: {_short(cause_of(failure))}. {_WAY_OUT}; {held} in {folder}"
    else:
        reason = f"{failure.reason}; the full log is in {folder}"
    return replace(failure, reason=reason, reproducer=folder)


def _short(cause: str) -> str:
    if "torch.operator" in cause:
        return "it has no lowering for that op with these attributes and types"
    return textwrap.shorten(cause, _CAUSE_LENGTH, placeholder=" ...")


def _not_lowered(source: Path, nodes: Mapping[str, Node], settings: Settings) -> list[OpFault]:
    faults, flags = [], lowering_flags(settings.compile_flags)
    for op in failing_ops(source, find_toolchain(settings.bin_dir), flags, settings.timeout_s):
        node = next((name for name in op.places if name in nodes), "")
        # A node of ONNX or TFLite is one op, and one of PyTorch or JAX is a layer of many.
        name = nodes[node].op if node and op.name.startswith(("onnx.", "tosa.")) else op.name
        is_lacking = "failed to legalize" in op.cause
        faults.append(OpFault(node, name, "has no lowering" if is_lacking else f"fails ({_short(op.cause)})"))
    return list(dict.fromkeys(faults))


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
            subject = BuildSetup(Build(source, build.flags), settings, f"iree-compile {toolchain.version}")
            user_data = ["weights of the original"] if has_weights(source) else []
            Reproducer(Fault("compile_failed", cause_of(own), log=own.log), subject, user_data=user_data).write(folder)
            return
        path.unlink()
        (folder / "module").unlink(missing_ok=True)
