"""Columns to tables for the terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tilegauge.capture.columns import Array, Table, row_count, take
from tilegauge.capture.layout import ABSENT
from tilegauge.core import terminal
from tilegauge.core.kernel_names import short_names, with_short_names
from tilegauge.core.units import format_ns, printable

Format: TypeAlias = Callable[[Any], str]
Columns: TypeAlias = dict[str, tuple[Array, Format]]

LIST_ROWS = 20
_WIDEST_PADDING = 60
_LONGEST_NAME = 300
_LINE_WIDTH = 110
_MINOR = ("p90", "max", "tiles", "gaps", "frees", "p99", "pool waits", "longest gap", "total")  # the first to go first


def name(value: str) -> str:
    """Marks a column as text: escaped, and aligned to the left."""
    return (printable(value[:_LONGEST_NAME]) or "-") + "..." * (len(value) > _LONGEST_NAME)


def number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if value.is_integer() or abs(value) >= 100 else f"{value:.2f}"


def ordinal(value: int) -> str:
    return "-" if value == ABSENT else str(value)


def percent(share: float) -> str:
    return f"{share:.1%}"


def ticks(value: float) -> str:
    return f"{value:,.0f} ticks"


def grid(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


def largest_first(rows: Table, column: str) -> Table:
    return take(rows, np.argsort(-rows[column].astype(np.float64), kind="stable"))


def spread_columns(rows: Mapping[str, Array], suffix: str = "", unit: Format = format_ns) -> Columns:
    return {heading: (rows[heading + suffix], unit) for heading in ("total", "median", "p90", "p99", "max")}


def aligned(columns: Columns, limit: int | None = None) -> list[str]:
    """A line of headings, and a line for each row. In a terminal kernels have short names, and minor columns may go."""
    laid_out, most = {}, terminal.width()
    for heading, (values, form) in columns.items():
        shown = values[:limit].tolist()
        if most and heading == "kernel":
            shown = list(map(short_names(shown).get, shown))
        cells = [heading, *map(form, shown)]
        width = min(max(map(len, cells)), _WIDEST_PADDING)
        laid_out[heading] = [cell.ljust(width) if form is name else cell.rjust(width) for cell in cells]
    for heading in _MINOR:
        if most and sum(2 + len(cells[0]) for cells in laid_out.values()) > most:
            laid_out.pop(heading, None)
    return [f"  {'  '.join(row).rstrip()}\n" for row in zip(*laid_out.values(), strict=True)]


def table(title: str, columns: Columns, limit: int | None = None) -> Iterator[str]:
    """Nothing at all, if there are no rows."""
    rows = row_count({heading: values for heading, (values, _) in columns.items()})
    if rows:
        yield f"\n{title}\n"
        yield from aligned(columns, limit)
        if limit is not None and rows > limit:
            yield f"  ... and {rows - limit:,} more, which --format=jsonl lists\n"


def paragraph(words: str, indent: str = "") -> str:
    if most := terminal.width():
        words = with_short_names(words, short_names(word for word in words.split() if "_dispatch_" in word))
    return terminal.wrapped(words, most or _LINE_WIDTH, indent) + "\n"


def notes(title: str, messages: list[str]) -> Iterator[str]:
    if messages:
        yield f"\n{title}\n"
        yield from (paragraph(message, "  - ") for message in messages)
