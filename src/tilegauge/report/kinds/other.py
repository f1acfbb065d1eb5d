"""A kind of result that has no page of its own: what every row has."""

from collections.abc import Iterator

from tilegauge.core.units import format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import BaseRow
from tilegauge.report.charts import Chart
from tilegauge.report.tables import Column, table_of
from tilegauge.report.view import View

_COLUMNS = [
    Column("name", "name", numeric=False),
    Column("verdict", "status", numeric=False),
    Column("median", "median_ns", format_ns),
    Column("speed-up", "speedup", "{:.2f}x".format),
    Column("reason", "reason", numeric=False),
]


def view(result: Result[BaseRow]) -> View:
    rows, failed = result.results, result.failed
    finding = f"{len(failed) or 'None'} of {plural(len(rows), 'row')} failed"
    table = table_of(_COLUMNS, [{**row, "reason": row.get("reason") or None} for row in rows], [])
    return View(result.kind.capitalize(), finding, "bad" if failed else "", tables=[("Rows", table)])


def charts(result: Result[BaseRow]) -> Iterator[Chart | None]:
    yield from ()
