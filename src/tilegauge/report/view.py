"""What there is to say about a result, whatever it is then drawn with."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from tilegauge.core.units import plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import time_ns
from tilegauge.report.columns import Column

Cells: TypeAlias = Mapping[str, object]  # a record, perhaps with more keys that were made for showing

# Under this, waking a second thread takes a good part of the call, and one busy core is no fault.
_THREADS_MATTER_NS = 1_000_000
_TONES = {
    **dict.fromkeys(("ok", "faster", "smaller", "mended"), "good"),
    **dict.fromkeys(("unverified", "cannot tell", "vanished"), "unsure"),
    **dict.fromkeys((*FAILED, "slower", "larger", "stopped verifying"), "bad"),
}


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    cells: list[list[str]]
    notes: list[str]
    rows: Sequence[Cells]  # what the cells were made from


class Figure(NamedTuple):
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class View:
    title: str
    finding: str
    tone: str = ""  # good, unsure or bad
    details: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)


def table_of(title: str, columns: Sequence[Column], rows: Sequence[Cells], notes: Iterable[str] = ()) -> Table:
    """Lays the rows out under the columns, leaving out any column that no row fills."""
    filled = [column for column in columns if any(row.get(column.key) not in (None, "") for row in rows)]
    cells = [["" if row.get(c.key) is None else c.show(row[c.key]) for c in filled] for row in rows]
    return Table(title, filled, cells, list(notes), rows)


def tone_of(column: Column, cell: str) -> str:
    """Returns `good`, `unsure`, `bad`, or an empty string for a cell that is no verdict."""
    return _TONES.get(cell, "") if column.key in ("status", "verdict") else ""


def warnings(result: Result) -> list[str]:
    if result.summary:
        return list(result.summary.get("warnings", ()))
    threads = result.settings.get("threads") or 1
    long = [row for row in result.results if time_ns(row) > _THREADS_MATTER_NS]
    idle = [row for row in long if row.get("cores_used", threads) < 1.15]
    if threads > 1 and idle and result.settings.get("target", "cpu") == "cpu":
        others = f", as did {len(idle) - 1} more" if idle[1:] else ""
        return [f"{idle[0]['name']} ({idle[0]['config']}) kept only one core busy with {threads} threads{others}"]
    return []


def cautions(result: Result) -> list[str]:
    """Returns the warnings as sentences, for a document that is read without the terminal's."""
    found = ["the run was interrupted, so it may lack rows"] if result.interrupted else []
    return [f"Warning: {text}." for text in (*found, *warnings(result))]


def circumstances(result: Result) -> list[str]:
    """Says what the result was measured on. The host's name is left out, since a page gets passed around."""
    machine, settings = result.machine, result.settings
    versions = dict.fromkeys(filter(None, (machine.get("iree_compiler"), machine.get("iree_runtime"))))
    threads = settings.get("threads")
    facts = [
        machine.get("cpu"),
        machine.get("arch"),
        settings.get("target") != "cpu" and settings.get("target"),
        threads and plural(threads, "thread"),
        versions and f"IREE {', runtime '.join(versions)}",
        settings.get("cold") and "cold caches",
        *(settings.get("compile_flags") or ()),
        *(f"{key}={value}" for key, value in result.tags.items()),
    ]
    return [str(fact) for fact in facts if fact]
