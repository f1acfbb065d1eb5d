"""Adds to a build's kernels what its IR says of them, so that they can be held against another build's."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import MODULE, SOURCES
from tilegauge.core.digest import content_digest, digest
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.ops import UnreadableIr
from tilegauge.ir.sources import Source, read_computed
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


def add_facts(kernels: Sequence[DispatchRow], binary: Binary, scenario: Scenario) -> None:
    source = _source_of(scenario)
    computed = read_computed(binary.ir("flow"), source)
    if any(kernel["name"] not in computed for kernel in kernels):
        with suppress(UnreadableIr):  # data tiling's packing becomes a dispatch only after `flow`
            computed = read_computed(binary.ir("executable-configurations"), source) | computed
    for kernel in kernels:
        if own := computed.get(kernel["name"]):
            kernel.update({"roots": own.roots, "sources": own.sources, "ops": own.ops, "feeds": own.feeds})


def kernels_of(dispatches: Sequence[DispatchTime], binary: Binary | None, scenario: Scenario) -> list[DispatchRow]:
    """Returns a row for each recorded dispatch. It has only a name and times unless the binary's IR can be read."""
    with suppress(UnreadableIr):  # that of another release
        if binary and "flow" in binary.phases:
            kernels = dispatch_rows(dispatches, binary.origins(scenario.nodes, scenario.usage))
            add_facts(kernels, binary, scenario)
            return kernels
    return dispatch_rows(dispatches, {})
