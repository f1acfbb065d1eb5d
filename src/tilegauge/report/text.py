"""An account as text for a terminal, or for a pipe."""

from collections.abc import Sequence

from rich.text import Text

from tilegauge.core.tables import ShownTable, table_lines, table_of
from tilegauge.core.terminal import wrapped
from tilegauge.core.units import printable
from tilegauge.records.result import Result
from tilegauge.records.schema import TuneRow
from tilegauge.report import columns
from tilegauge.report.account import Exhibit, Fact, Facts, Listing
from tilegauge.report.by_kind import account_of

_STYLES = {"good": "green", "unsure": "yellow", "bad": "bold red", "heading": "bold", "aside": "dim", "": ""}
_LABEL_WIDTH = 14


def result_text(result: Result, width: int | None = None) -> Text:
    """With a `width`, the text is fitted to so many columns."""
    account = account_of(result)
    opening = Text.assemble((wrapped(f"{account.headline}.", width), "bold red" if account.tone == "bad" else "bold"))
    if account.summary:
        opening.append(f"\n{wrapped(account.summary, width)}")
    exhibits = [*account.explanations, *account.exhibits]
    exhibits = [exhibit for exhibit in exhibits if not isinstance(exhibit, ShownTable) or exhibit.in_terminal != 0]
    return Text("\n\n").join(
        filter(None, [opening, _facts(account.facts, width), *(_exhibit(one, width) for one in exhibits)])
    )


def _facts(facts: Sequence[Fact], width: int | None) -> Text:
    """A label stands beside its first sentence, or above it if one is long."""
    lines, is_long = [], any(len(printable(fact.label)) >= _LABEL_WIDTH for fact in facts)
    indent = "  " if is_long else " " * _LABEL_WIDTH
    for fact in facts:
        body = "\n".join(wrapped(sentence, width, indent) for sentence in fact.sentences)
        label = wrapped(fact.label, width)
        lines.append(
            Text.assemble((label, _STYLES[fact.tone] or "bold"), f"\n{body}" if is_long else body[len(label) :])
        )
    return Text("\n").join(lines)


def _exhibit(exhibit: Exhibit, width: int | None) -> Text:
    text = Text.assemble((wrapped(exhibit.title, width), "bold underline"))
    if isinstance(exhibit, Listing):
        return text + "".join(f"\n{printable(line)}" for line in exhibit.lines)
    if isinstance(exhibit, Facts):
        return text + "\n" + _facts(exhibit.facts, width)
    for line in table_lines(exhibit.first(exhibit.in_terminal), width):
        text.append("\n").append_tokens((piece, _STYLES[style]) for piece, style in line)
    return text


def time_spent_text(row: TuneRow) -> Text:
    """Returns a table of the stages of one problem's tuning, and the time that each took."""
    total_s = sum(stage["seconds"] for stage in row.get("time_spent", ()))
    stages = [{**stage, "share": stage["seconds"] / (total_s or 1)} for stage in row.get("time_spent", ())]
    return _exhibit(table_of(f"{row['name']}, where the tuning time went", columns.STAGES, stages), None) + "\n"
