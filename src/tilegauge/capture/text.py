"""Columns to tables for the terminal."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tilegauge.capture.columns import Array, Table, take
from tilegauge.capture.layout import ABSENT
from tilegauge.core import terminal
from tilegauge.core.kernel_names import short_names, with_short_names
from tilegauge.core.units import format_ns

Format: TypeAlias = Callable[[Any], str]
Columns: TypeAlias = dict[str, tuple[Array, Format]]

LIST_ROWS = 20
_LONGEST_NAME = 300
_LINE_WIDTH = 110
_MINOR = ("at", "lived", "p90", "max", "tiles", "gaps", "frees", "p99", "pool waits", "longest gap", "total")


def name(value: str) -> str:
    """Marks a column as text: which is aligned to the left."""
    return (value[:_LONGEST_NAME] or "-") + "..." * (len(value) > _LONGEST_NAME)


def number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if value.is_integer() or abs(value) >= 100 else f"{value:.2f}"


def ordinal(value: int) -> str:
    return "-" if value == ABSENT else str(value)


def percent(share: float) -> str:
    return f"{share:.1%}"


def time_or_dash(time_ns: float | None) -> str:
    return format_ns(time_ns) if time_ns else "-"


def ticks(value: float) -> str:
    return f"{value:,.0f} ticks"


def grid(sizes: list[int]) -> str:
    return "x".join(map(str, sizes))


def largest_first(rows: Table, column: str) -> Table:
    return take(rows, np.argsort(-rows[column].astype(np.float64), kind="stable"))


def spread_columns(rows: Mapping[str, Array], suffix: str = "", unit: Format = format_ns) -> Columns:
    return {heading: (rows[heading + suffix], unit) for heading in ("total", "median", "p90", "p99", "max")}


def table(title: str, columns: Columns, limit: int | None = None) -> Iterator[str]:
    """Yields nothing at all if there are no rows. In a terminal kernels have short names, and minor columns may go."""
    from tilegauge.core import tables  # not at the top, since JSONL reports would pay for it

    width, shown = terminal.width(), {heading: values[:limit].tolist() for heading, (values, _) in columns.items()}
    if width and "kernel" in shown:
        shown["kernel"] = list(map(short_names(shown["kernel"]).get, shown["kernel"]))
    if rows := [dict(zip(shown, row, strict=True)) for row in zip(*shown.values(), strict=True)]:
        laid_out = [
            tables.Column(heading, heading, form, form is not name, if_narrow="drop" if heading in _MINOR else "stay")
            for heading, (_, form) in columns.items()
        ]
        yield f"\n{terminal.wrapped(title, width)}\n"
        yield f"{tables.table_text(tables.table_of(title, laid_out, rows), width, '  ')}\n"
    if left_out := max(len(values) for values, _ in columns.values()) - len(rows):
        yield f"  ... and {left_out:,} more, which --format=jsonl lists\n"


def notes(title: str, messages: list[str]) -> Iterator[str]:
    if messages:
        yield f"\n{title}\n"
    for message in messages:
        if width := terminal.width():
            message = with_short_names(message, short_names(word for word in message.split() if "_dispatch_" in word))
        yield terminal.wrapped(message, width or _LINE_WIDTH, "  - ") + "\n"
