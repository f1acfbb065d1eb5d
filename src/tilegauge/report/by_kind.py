"""Hands a result to the module that knows its kind."""

from collections.abc import Iterator
from typing import Protocol

from tilegauge.records.result import Result
from tilegauge.report.charts import Chart
from tilegauge.report.kinds import bench, capture, compare, other, profile, tune
from tilegauge.report.view import View


class Kind(Protocol):
    def view(self, result: Result) -> View: ...

    def charts(self, result: Result) -> Iterator[Chart | None]: ...


_KINDS: dict[str, Kind] = {"bench": bench, "tune": tune, "profile": profile, "capture": capture, "compare": compare}


def view_of(result: Result) -> View:
    if result.results or result.kind == "capture":
        return _KINDS.get(result.kind, other).view(result)
    return View(result.kind.capitalize(), "Nothing was measured", "unsure")


def charts_of(result: Result) -> list[Chart]:
    return list(filter(None, _KINDS.get(result.kind, other).charts(result))) if result.results else []
