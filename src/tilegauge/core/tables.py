"""Tables: records laid out under columns, and fitted to a terminal. No cell is cut, so a line can be searched."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from rich.cells import cell_len

from tilegauge.core.terminal import wrapped
from tilegauge.core.units import plural, printable

Values: TypeAlias = Mapping[str, object]  # a record, perhaps with more keys that were made for showing
Line: TypeAlias = list[tuple[str, str]]  # pieces of text, each with a tone, or `heading`, `aside` or nothing

_GAP, _INDENT = 2, "    "
_WIDEST_PADDING = 60  # one very long name does not push all other rows apart


@dataclass(frozen=True)
class Column:
    title: str
    key: str
    show: Callable[[Any], str] = str
    numeric: bool = True
    order: str = ""  # the key to sort by, where `key` holds text that was made from numbers
    if_narrow: Literal["drop first", "fold", "drop", "stay"] = "stay"  # in that order; to fold is to go under its row
    tones: Mapping[str, str] | None = None  # of its values: good, unsure or bad
    adds_up: bool = False  # rows that are left out are given as a sum


class Cell(NamedTuple):
    text: str
    tone: str = ""
    order: Any = None  # the number to sort by


@dataclass(frozen=True)
class ShownTable:
    title: str
    columns: Sequence[Column]
    lines: Sequence[Sequence[Cell]]
    notes: Sequence[str]
    in_terminal: int | None = None  # how many of its rows a terminal shows; by default all

    def first(self, most: int | None) -> Self:
        """Returns the table with only so many rows, and a note on the rest."""
        if most is None or not (rest := self.lines[most:]):
            return self
        sums = [
            f" ({column.title} {column.show(sum(line[at].order or 0 for line in rest))})"
            for at, column in enumerate(self.columns)
            if column.adds_up
        ]
        note = f"Left out: {plural(len(rest), 'more row')}{''.join(sums)}. The JSON and the page have all."
        return replace(self, lines=self.lines[:most], notes=[note, *self.notes])


def _cell(column: Column, row: Values) -> Cell:
    value = row.get(column.key)
    if value is None:
        return Cell("")
    if column.numeric:
        return Cell(column.show(value), "", row.get(column.order or column.key))
    return Cell(column.show(value), column.tones.get(str(value), "") if column.tones else "")


def table_of(
    title: str,
    columns: Sequence[Column],
    rows: Sequence[Values],
    notes: Iterable[str] = (),
    in_terminal: int | None = None,
) -> ShownTable:
    """Lays the rows out under the columns, leaving out any column that no row fills."""
    filled = [column for column in columns if any(row.get(column.key) not in (None, "", []) for row in rows)]
    lines = [[_cell(column, row) for column in filled] for row in rows]
    return ShownTable(title, filled, lines, list(notes), in_terminal)


def table_text(table: ShownTable, width: int | None, indent: str = "") -> str:
    """Returns the heading, the rows and the notes as plain text, in at most `width` columns."""
    lines = table_lines(table, width and width - len(indent))
    text = "\n".join("".join(piece for piece, _ in line) for line in lines)
    return "\n".join((indent + line).rstrip() for line in text.split("\n"))


def table_lines(table: ShownTable, width: int | None) -> Iterator[Line]:
    """Gives the table's lines. In too narrow a `width`, some columns go under each row, and minor ones are left out.

    What all rows have alike is then said once, above them.
    """
    columns, heading = table.columns, [Cell(column.title, "heading") for column in table.columns]
    cells = list(zip(heading, *table.lines, strict=True))
    widths = [max(cell_len(printable(cell.text)) for cell in column) for column in cells]
    shown, alike, folded, dropped = list(range(len(columns))), list[int](), list[int](), list[int]()
    words = [at for at in shown if not columns[at].numeric and not columns[at].tones]
    steps = [
        *((at, alike) for at in words if table.lines[1:] and len(set(cells[at][1:])) == 1),
        *((at, dropped) for at in reversed(shown) if columns[at].if_narrow == "drop first"),
        *((at, folded) for at in reversed(shown) if columns[at].if_narrow == "fold"),
        *((at, dropped) for at in reversed(shown) if columns[at].if_narrow == "drop"),
        *((at, folded) for at in reversed(shown)),
    ]
    for at, place in steps:
        if width and at in shown and shown[1:] and sum(widths[own] + _GAP for own in shown) - _GAP > width:
            shown.remove(at)
            place.append(at)

    def labelled(line: Sequence[Cell], places: Sequence[int]) -> list[str]:
        return [f"{columns[at].title}: {line[at].text}" for at in sorted(places) if line[at].text]

    def aligned(line: Sequence[Cell]) -> Line:
        pieces, blanks = [], 0
        for at in shown:
            text = printable(line[at].text)
            padding = max(0, min(widths[at], _WIDEST_PADDING) - cell_len(text))
            before = padding if columns[at].numeric else 0
            if text:
                pieces.append((" " * (blanks + before) + text, line[at].tone))
                blanks = padding - before + _GAP
            else:
                blanks += padding + _GAP
        return pieces

    if alike:
        yield from ([(wrapped(item, width), "")] for item in labelled(table.lines[0], alike))
    yield aligned(heading)
    for line in table.lines:
        yield aligned(line)
        yield from ([(own, "aside")] for own in _packed(labelled(line, folded), width))
    notes = list(table.notes)
    if dropped:
        notes.append(f"A wider terminal also shows: {', '.join(columns[at].title for at in sorted(dropped))}.")
    if notes:
        yield from ([(wrapped(note, width), "")] for note in ["", *notes])


def _packed(items: Sequence[str], width: int | None) -> list[str]:
    """Puts as many whole items on each line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(_INDENT + lines[-1] + item) + _GAP <= (width or 0):
            lines[-1] += f"; {item}"
        else:
            lines.append(item)
    return [wrapped(line, width, _INDENT) for line in lines]
