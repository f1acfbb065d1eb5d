"""A check of delivered folders: whether their rules are still in force."""

from collections.abc import Iterator

from tilegauge.core.units import plural
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow
from tilegauge.report.charts import Chart
from tilegauge.report.view import View


def view(result: Result[CheckRow]) -> View:
    lines = []
    for row in result.results:
        count = f"all {row['rules']} rules are in force" if row["rules"] else "it compiles, and has no rules"
        lines += [f"{row['name']}: {row['reason'] or count}", *row["stale_rules"]]
    finding = f"{len(result.failed) or 'None'} of {plural(len(result.results), 'folder')} failed"
    return View("Check", finding, "bad" if result.failed else "", lines)


def charts(result: Result[CheckRow]) -> Iterator[Chart | None]:
    yield from ()
