"""Any result as text for a terminal."""

from dataclasses import replace

from rich.text import Text

from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.report.by_kind import view_of
from tilegauge.report.profile import profile_text
from tilegauge.report.tables import result_table
from tilegauge.report.terminal import table_text
from tilegauge.report.tuned_model import check_text, tuned_model_text

_MOST_KERNELS = 8


def result_text(result: Result) -> Text:
    if result.kind == "profile":
        return profile_text(result)
    if result.kind == "check":
        return check_text(result)
    if result.kind in ("bench", "tune"):
        models = [tuned_model_text(row) for row in result.results if "rewrites" in row]
        return Text("\n\n").join([*models, table_text(result_table(result))])
    view = view_of(result)
    parts = []
    for number, (_, table) in enumerate(view.tables):
        if number and (rest := table.cells[_MOST_KERNELS:]):
            notes = [f"{len(rest):,} more changed less; the JSON has all.", *table.notes]
            table = replace(table, cells=table.cells[:_MOST_KERNELS], notes=notes)
        parts.append(table_text(table))
    # In a terminal, the last lines are the ones in view.
    closing = Text("".join(f"{printable(detail)}\n" for detail in view.details))
    closing.append(printable(f"{view.finding}."), "bold red" if view.tone == "bad" else "bold")
    return Text("\n\n").join([*parts, closing])
