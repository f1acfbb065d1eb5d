"""Results as tables of text, whatever they are then drawn with."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any, TypeAlias

from tilegauge.core.units import format_bytes, format_ns
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import TuneRow, time_ns

Cells: TypeAlias = Mapping[str, object]  # a record, perhaps with more keys that were made for showing

# Under this, waking a second thread takes a good part of the call, and one busy core is no fault.
_THREADS_MATTER_NS = 1_000_000


@dataclass(frozen=True)
class Column:
    title: str
    key: str
    show: Callable[[Any], str] = str
    numeric: bool = True
    order: str = ""  # the key to sort by, where `key` holds text that was made from numbers


@dataclass(frozen=True)
class Table:
    columns: list[Column]
    cells: list[list[str]]
    notes: list[str]
    rows: Sequence[Cells] = ()  # what the cells were made from


_TONES = {
    **dict.fromkeys(("ok", "faster", "smaller", "mended"), "good"),
    **dict.fromkeys(("unverified", "cannot tell", "vanished"), "unsure"),
    **dict.fromkeys((*FAILED, "slower", "larger", "stopped verifying"), "bad"),
}


def tone_of(column: Column, cell: str) -> str:
    """Returns `good`, `unsure`, `bad`, or an empty string for a cell that is no verdict."""
    return _TONES.get(cell, "") if column.key in ("status", "verdict") else ""


def format_rate(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


_NAME = Column("problem", "name", numeric=False)
_CONFIG = Column("config", "config", numeric=False)
_VERDICT = Column("verdict", "status", numeric=False)
_GFLOPS = Column("GFLOP/s", "gflops", format_rate)
_SPEEDUP = Column("speed-up", "speedup", "{:.2f}x".format)
_PEER = [Column("of peer", "peer_percent", "{:.0f}%".format), Column("peer", "peer", numeric=False)]
_BENCH_COLUMNS = [
    _NAME,
    _CONFIG,
    _VERDICT,
    Column("median", "median_ns", format_ns),
    Column("spread", "spread", "±{:.0%}".format),
    _GFLOPS,
    Column("GB/s", "gbps", format_rate),
    _SPEEDUP,
    *_PEER,
    Column("on device", "device_ns", format_ns),
    Column("threads", "workgroup_threads"),
    Column("registers", "registers"),
    Column("spills", "spill_bytes", format_bytes),
    Column("shared", "shared_bytes", format_bytes),
    Column("mma", "matrix_instructions"),
]
_TUNE_COLUMNS = [
    _NAME,
    _VERDICT,
    Column("default", "default_median_ns", format_ns),
    Column("tuned", "median_ns", format_ns),
    _SPEEDUP,
    Column("95% range", "range", order="speedup_low"),
    Column("over stock flags", "stock_speedup", "{:.2f}x".format),
    _GFLOPS,
    *_PEER,
    Column("tried", "candidates"),
    _CONFIG,
]


def table_of(columns: Sequence[Column], rows: Sequence[Cells], notes: list[str]) -> Table:
    """Lays the rows out under the columns, leaving out any column that no row fills."""
    filled = [column for column in columns if any(row.get(column.key) is not None for row in rows)]
    cells = [["" if row.get(c.key) is None else c.show(row[c.key]) for c in filled] for row in rows]
    return Table(filled, cells, notes, rows)


def result_table(result: Result) -> Table:
    """Returns the table of a result of `bench` or `tune`."""
    rows: list[TuneRow] = result.results  # which has every key of a BenchRow
    notes = [*(note for row in rows for note in _row_notes(row)), *_closing_notes(rows)]
    columns = _TUNE_COLUMNS if result.kind == "tune" else _BENCH_COLUMNS
    return table_of(columns, [{**row, "range": _range(row)} for row in rows], notes)


def _range(row: TuneRow) -> str | None:
    low, high = row.get("speedup_low"), row.get("speedup_high")
    return f"{low:.2f}-{high:.2f}" if low != high else None


def _row_notes(row: TuneRow) -> Iterator[str]:
    name = row["name"]
    if row["reason"]:
        yield f"{name} ({row.get('config', 'default')}): {row['status']}: {row['reason']}"
    if "reproducer" in row:
        yield f"  to reproduce it: {row['reproducer']}/run.sh"
    if "peer_reason" in row:
        yield f"{name}: {row['peer']} was not timed: {row['peer_reason']}"
    if failed := Counter(trial["status"] for trial in row.get("trials", ()) if trial["status"] in FAILED):
        counts = ", ".join(f"{count} {status}" for status, count in failed.items())
        yield f"{name}: candidates left out: {counts} (see `trials` in the result file)"
    is_tuned_kernel = "trials" in row and "rewrites" not in row
    if is_tuned_kernel and row.get("config") == "default" and row["status"] not in FAILED:
        yield f"{name}: nothing was clearly faster than IREE's default, so that is the winner"
    if row.get("stopped"):
        yield f"{name}: {row['stopped']}"


def _closing_notes(rows: Sequence[TuneRow]) -> Iterator[str]:
    def names(wanted: Callable[[TuneRow], object]) -> str:
        return few(list(dict.fromkeys(row["name"] for row in rows if wanted(row))))

    if any(row.get("simulated") and row["median_ns"] for row in rows):
        yield "These times are from Torq's simulator, and say nothing of an NPU's."
    yield from dict.fromkeys(row["note"] for row in rows if "note" in row)
    if random := names(lambda row: row.get("inputs") == "made up"):
        yield f"The inputs were made up for {random}; --input gives real ones."
    if unanchored := names(lambda row: row.get("checked_against") == "default build" and row["status"] == "ok"):
        yield f"Checked against the default build, not against a known answer: {unanchored}."
    if resumed := names(lambda row: row.get("resumed") or row.get("resumed_candidates")):
        yield f"Carried on from an earlier run: {resumed}. --fresh starts over."
    if len({row["name"] for row in rows}) < len(rows):
        return  # a mean over one problem's configurations says nothing
    speedups = [speedup for row in rows if (speedup := row.get("speedup"))]
    if len(speedups) > 1:
        yield f"Geometric mean speed-up: {geometric_mean(speedups):.2f}x."
    percents = [row["peer_percent"] for row in rows if row.get("peer_percent")]
    if len(percents) > 1:
        yield f"Geometric mean share of the peer's speed: {geometric_mean(percents):.0f}%."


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
