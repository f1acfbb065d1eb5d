"""Says which node of an imported model IREE cannot compile, and keeps what is needed to report it."""

import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.core.digest import digest
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.importer import Sizes

_CAUSE_LENGTH = 120
_WAY_OUT = "Export the model with other ops in that node's place, or run the node outside the model"


def diagnosed(
    failure: Failure, model: Path, shapes: Sequence[Sizes], nodes: Collection[str], settings: Settings
) -> Failure:
    """`shapes` are those of the model's inputs, and `nodes` the names of its nodes."""
    if failure.status != "compile_failed" or not failure.log:
        return failure
    folder = make_folder(settings.cache / "reproducers" / digest(str(model), shapes, failure.reason)[:12])
    write_whole(folder / "compile.log", failure.log)
    errors = failure.log[failure.log.find("error") :]
    node = next((name for name in re.findall(r'"([^"\n]*)"', errors) if name in nodes), None)
    op = node and IMPORTERS[model.suffix.lower()].cut_out(model, shapes, node, folder, settings.timeout_s)
    if not op:
        return replace(failure, reason=f"{failure.reason}; the full log is in {folder}", reproducer=folder)
    cause = re.sub(r"^loc\(.*?\): ", "", failure.reason).partition(": %")[0]
    cause = textwrap.shorten(cause, _CAUSE_LENGTH, placeholder=" ...")
    if "torch.operator" in cause:
        cause = "it has no lowering for that op with these attributes and types"
    reason = (
        f"IREE cannot compile the node {node} ({op}): {cause}. {_WAY_OUT}; its log and the node alone are in {folder}"
    )
    return replace(failure, reason=reason, reproducer=folder)
