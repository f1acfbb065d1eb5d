"""Any result as text for a terminal, or for a pipe."""

from rich.text import Text

from tilegauge.core.tables import Table, table_lines, table_of
from tilegauge.core.terminal import wrapped
from tilegauge.records.result import Result
from tilegauge.records.schema import TuneRow
from tilegauge.report import columns
from tilegauge.report.by_kind import view_of

_STYLES = {"good": "green", "unsure": "yellow", "bad": "bold red", "heading": "bold", "aside": "dim", "": ""}


def result_text(result: Result, width: int | None = None) -> Text:
    """The result comes first, and then what explains it. With a `width`, the text is fitted to so many columns."""
    view = view_of(result)
    lead = Text(wrapped(f"{view.finding}.", width), "bold red" if view.tone == "bad" else "bold")
    parts = [Text.assemble(lead, *(f"\n{wrapped(detail, width)}" for detail in view.details))]
    parts += [_table(table, width) for table in view.tables if table.in_terminal != 0]
    return Text("\n\n").join(parts)


def _table(table: Table, width: int | None) -> Text:
    text = Text.assemble((wrapped(table.title, width), "bold"))
    for line in table_lines(table.first(table.in_terminal), width):
        text.append("\n").append_tokens((piece, _STYLES[style]) for piece, style in line)
    return text


def time_spent_text(row: TuneRow) -> Text:
    """Returns a table of the stages of one problem's tuning, and the time that each took."""
    total_s = sum(stage["seconds"] for stage in row["time_spent"])
    stages = [{**stage, "share": stage["seconds"] / (total_s or 1)} for stage in row["time_spent"]]
    return _table(table_of(f"{row['name']}, where the tuning time went", columns.STAGES, stages), None) + "\n"
