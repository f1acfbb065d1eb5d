"""Hands a result to the module that knows its kind. Any other kind shows what every row has."""

from collections.abc import Iterator
from typing import Protocol

from tilegauge.core.tables import table_of
from tilegauge.core.units import plural
from tilegauge.records.result import Result
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.kinds import bench, capture, check, compare, profile, tune
from tilegauge.report.short_names import shortened
from tilegauge.report.view import View


class Kind(Protocol):
    def view(self, result: Result) -> View: ...
    def charts(self, result: Result) -> Iterator[Chart | None]: ...


_KINDS: dict[str, Kind] = {"bench": bench, "tune": tune, "profile": profile, "capture": capture, "compare": compare}
_KINDS["check"] = check


def view_of(result: Result) -> View:
    title, rows, failed = result.kind.capitalize(), result.results, result.failed
    if not rows and result.kind != "capture":
        return View(title, "Nothing was measured", "unsure")
    if result.kind in _KINDS:
        return _KINDS[result.kind].view(shortened(result))
    finding = f"{len(failed) or 'None'} of {plural(len(rows), 'row')} failed"
    return View(title, finding, "bad" if failed else "", tables=[table_of("Rows", columns.ANY_KIND, rows)])


def charts_of(result: Result) -> list[Chart]:
    if not result.results or result.kind not in _KINDS:
        return []
    return list(filter(None, _KINDS[result.kind].charts(shortened(result))))
