"""Draws a table for a terminal, or for a pipe."""

from rich.cells import cell_len
from rich.text import Text

from tilegauge.core.units import printable
from tilegauge.report.tables import Table, tone_of

_STYLES = {"good": "green", "unsure": "yellow", "bad": "bold red"}


def table_text(table: Table) -> Text:
    """Draws a table. Nothing is cut short or folded, so a line can be searched, and a figure is never lost."""
    lines = [[column.title for column in table.columns], *([printable(cell) for cell in row] for row in table.cells)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    text = Text()
    for number, line in enumerate(lines):
        for column, cell, width in zip(table.columns, line, widths, strict=True):
            gap = " " * (width - cell_len(cell))
            style = "bold" if number == 0 else _STYLES.get(tone_of(column, cell), "")
            text.append(f"{gap}{cell}  " if column.numeric else f"{cell}{gap}  ", style)
        text.rstrip()
        text.append("\n")
    if table.notes:
        text.append("".join(f"\n{printable(note)}" for note in table.notes))
    text.rstrip()
    return text
