"""Adds to a build's kernels what its IR says of them, so that they can be held against another build's."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tilegauge.capture.critical_path import AT_LOADING
from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import MODULE, SOURCES
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.files import read_whole
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.ops import UnreadableIr
from tilegauge.ir.reading.schedules_text import Schedule, read_schedules
from tilegauge.ir.reading.sources import Computed, Source, read_computed
from tilegauge.measure.rows import dispatch_rows
from tilegauge.records.schema import DispatchRow
from tilegauge.runtime.recording import DispatchTime

_DIGEST_DIGITS = 8


def _source_of(scenario: Scenario) -> Source:
    source = scenario.program.source
    if isinstance(source, str):
        return Source(digest(source)[:_DIGEST_DIGITS], None)
    if source.name == MODULE:  # a delivered module's source lies beside it
        source = next(filter(Path.is_file, map(source.with_name, SOURCES)), source)
    return Source(content_digest(source)[:_DIGEST_DIGITS], scenario.nodes)


def computed_by(binary: Binary, scenario: Scenario) -> dict[str, Computed]:
    return read_computed(binary.ir("flow"), _source_of(scenario))


def add_facts(kernels: Sequence[DispatchRow], binary: Binary, scenario: Scenario) -> None:
    """Adds what each kernel computes, and its pipeline and tiles, as far as another release's IR can be read."""
    computed: dict[str, Computed] = {}
    with suppress(UnreadableIr):
        computed = computed_by(binary, scenario)
        if any(kernel["name"] not in computed for kernel in kernels):  # data tiling's packing is formed after `flow`
            computed = read_computed(binary.ir("executable-configurations"), _source_of(scenario)) | computed
    for kernel in kernels:
        if own := computed.get(kernel["name"]):
            kernel.update({"roots": own.roots, "sources": own.sources, "ops": own.ops, "feeds": own.feeds})
    add_schedules(kernels, binary)


def add_schedules(kernels: Sequence[DispatchRow], binary: Binary | None) -> None:
    schedules = _schedules(binary) if binary else {}
    for kernel in kernels:
        if schedule := schedules.get(kernel["name"]):
            kernel.update({"pipeline": schedule.pipeline, "tiles": schedule.tiles})


def _schedules(binary: Binary) -> dict[str, Schedule]:
    path = binary.phases.get("executable-configurations")
    return read_schedules(read_whole(path).decode(errors="replace")) if path else {}


def kernels_of(dispatches: Sequence[DispatchTime], binary: Binary | None, scenario: Scenario) -> list[DispatchRow]:
    """Returns a row for each recorded dispatch. It has only a name and times unless the binary has its IR."""
    if not (dispatches and binary and "flow" in binary.phases):
        return dispatch_rows(dispatches, {})
    origins = {}
    with suppress(UnreadableIr):
        origins = binary.origins(scenario.nodes, scenario.usage)
    kernels = dispatch_rows(dispatches, origins)
    add_facts(kernels, binary, scenario)
    return kernels


def unrecorded_kernels(binary: Binary | None, scenario: Scenario) -> list[DispatchRow]:
    """Lists a module's dispatches without times, for a runtime that records none."""
    if not (binary and "flow" in binary.phases):
        return []
    kernels = [DispatchRow(name=name) for name in _schedules(binary) if not name.startswith(AT_LOADING)]
    add_facts(kernels, binary, scenario)
    return kernels
