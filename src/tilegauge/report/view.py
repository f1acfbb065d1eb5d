"""What there is to say about a result, whatever it is then drawn with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tilegauge.core.units import plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import time_ns
from tilegauge.report.columns import Column

Values: TypeAlias = Mapping[str, object]  # a record, perhaps with more keys that were made for showing

# Under this, waking a second thread takes a good part of the call, and one busy core is no fault.
_THREADS_MATTER_NS = 1_000_000
_CROWDED = (
    "the host is busy: other programs held the cores, so times are too long, and shares of a roof or of a peer's speed "
    "are withheld; run it again when they are done"
)
_TONES = {
    **dict.fromkeys(("ok", "faster", "smaller", "mended"), "good"),
    **dict.fromkeys(("unverified", "cannot tell", "vanished"), "unsure"),
    **dict.fromkeys((*FAILED, "slower", "larger", "stopped verifying"), "bad"),
}


class Cell(NamedTuple):
    text: str
    numeric: bool = False
    tone: str = ""  # of a verdict: good, unsure or bad
    order: object = None  # the number to sort by


class Table(NamedTuple):
    title: str
    header: list[Cell]
    lines: list[list[Cell]]
    notes: list[str]
    columns: Sequence[Column]


class Figure(NamedTuple):
    label: str
    value: str
    detail: str = ""


class View(NamedTuple):
    title: str
    finding: str
    tone: str = ""  # good, unsure or bad
    details: Sequence[str] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()


def _cell(column: Column, row: Values) -> Cell:
    text = "" if row.get(column.key) is None else column.show(row[column.key])
    if column.numeric:
        return Cell(text, numeric=True, order=row.get(column.order or column.key))
    return Cell(text, tone=_TONES.get(text, "") if column.key in ("status", "verdict") else "")


def table_of(title: str, columns: Sequence[Column], rows: Sequence[Values], notes: Iterable[str] = ()) -> Table:
    """Lays the rows out under the columns, leaving out any column that no row fills."""
    filled = [column for column in columns if any(row.get(column.key) not in (None, "") for row in rows)]
    header = [Cell(column.title, column.numeric) for column in filled]
    return Table(title, header, [[_cell(column, row) for column in filled] for row in rows], list(notes), filled)


def warnings(result: Result) -> list[str]:
    if result.summary:
        return list(result.summary.get("warnings", ()))
    if any(row.get("crowded") for row in result.results):
        return [_CROWDED]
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
    facts: list[object] = [
        machine.get("cpu"),
        machine.get("arch"),
        settings.get("target") != "cpu" and settings.get("target"),
    ]
    facts += [threads and plural(threads, "thread"), versions and f"IREE {', runtime '.join(versions)}"]
    facts += [settings.get("cold") and "cold caches", *(settings.get("compile_flags") or ())]
    facts += [f"{key}={value}" for key, value in result.tags.items()]
    return [str(fact) for fact in facts if fact]
