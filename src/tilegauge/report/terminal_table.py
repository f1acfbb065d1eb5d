"""Draws a table in a terminal of a given width. No cell is cut short, so a line can be searched."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from tilegauge.core.terminal import wrapped
from tilegauge.core.units import printable
from tilegauge.report.view import Cell, Table

_STYLES = {"good": "green", "unsure": "yellow", "bad": "bold red"}
_GAP, _INDENT = 2, "    "


def table_text(table: Table, width: int | None) -> Text:
    """Where the table is too wide, some columns go to a line under each row, and minor ones are left out.

    What all rows have alike is then said once, above them.
    """
    cells = list(zip(table.header, *table.lines, strict=True))
    widths = [max(cell_len(printable(cell.text)) for cell in column) for column in cells]
    shown, alike, folded, dropped = list(range(len(widths))), list[int](), list[int](), list[int]()
    words = [at for at in shown if not table.columns[at].numeric and not any(cell.tone for cell in cells[at])]
    steps = [
        *((at, alike) for at in words if table.lines[1:] and len(set(cells[at][1:])) == 1),
        *((at, folded) for at in reversed(shown) if table.columns[at].if_narrow == "fold"),
        *((at, dropped) for at in reversed(shown) if table.columns[at].if_narrow == "drop"),
        *((at, folded) for at in reversed(shown)),
    ]
    for at, place in steps:
        if width and at in shown and shown[1:] and sum(widths[own] + _GAP for own in shown) - _GAP > width:
            shown.remove(at)
            place.append(at)

    def labelled(line: Sequence[Cell], places: Sequence[int]) -> list[str]:
        return [f"{table.header[at].text}: {line[at].text}" for at in sorted(places) if line[at].text]

    lines = [Text(wrapped(item, width)) for item in labelled(table.lines[0], alike)] if alike else []
    lines.append(_line([table.header[at] for at in shown], [widths[at] for at in shown], "bold"))
    for line in table.lines:
        lines.append(_line([line[at] for at in shown], [widths[at] for at in shown]))
        lines += [Text(own, "dim") for own in _packed(labelled(line, folded), width)]
    notes = list(table.notes)
    if dropped:
        notes.append(f"A wider terminal also shows: {', '.join(table.header[at].text for at in sorted(dropped))}.")
    return Text("\n").join([*lines, *(Text(wrapped(note, width)) for note in ["", *notes] if notes)])


def _line(cells: Sequence[Cell], widths: Sequence[int], style: str = "") -> Text:
    text = Text()
    for cell, width in zip(cells, widths, strict=True):
        shown = printable(cell.text)
        padding = " " * (width - cell_len(shown))
        text.append(padding + shown if cell.numeric else shown + padding, style or _STYLES.get(cell.tone, ""))
        text.append(" " * _GAP)
    text.rstrip()
    return text


def _packed(items: Sequence[str], width: int | None) -> list[str]:
    """Puts as many whole items on each line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(_INDENT + lines[-1] + item) + _GAP <= (width or 0):
            lines[-1] += f"; {item}"
        else:
            lines.append(item)
    return [wrapped(line, width, _INDENT) for line in lines]
