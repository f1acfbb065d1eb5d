"""Results as tables of text, whatever they are then drawn with."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from tilegauge.core.units import format_bytes, format_ns
from tilegauge.records.result import FAILED, Result, Row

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
    rows: Sequence[Row] = ()  # what the cells were made from


_TONES = {
    **dict.fromkeys(("ok", "faster", "smaller", "mended"), "good"),
    **dict.fromkeys(("unverified", "cannot tell", "vanished"), "unsure"),
    **dict.fromkeys((*FAILED, "slower", "larger", "stopped verifying"), "bad"),
}


def tone_of(column: Column, cell: str) -> str:
    """`good`, `unsure`, `bad` or nothing."""
    return _TONES.get(cell, "") if column.key in ("status", "verdict") else ""


def format_rate(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def few(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")


_NAME = Column("problem", "name", numeric=False)
_CONFIG = Column("config", "config", numeric=False)
_VERDICT = Column("verdict", "status", numeric=False)
_SPREAD = Column("spread", "spread", "±{:.0%}".format)
_GFLOPS = Column("GFLOP/s", "gflops", format_rate)
_SPEEDUP = Column("speed-up", "speedup", "{:.2f}x".format)
_PEER = [Column("of peer", "peer_percent", "{:.0f}%".format), Column("peer", "peer", numeric=False)]
_GPU = [
    *(Column("on device", "device_ns", format_ns), Column("threads", "workgroup_threads")),
    *(Column("registers", "registers"), Column("spills", "spill_bytes", format_bytes)),
    *(Column("shared", "shared_bytes", format_bytes), Column("mma", "matrix_instructions")),
]
_COLUMNS = {
    "bench": [
        *(_NAME, _CONFIG, _VERDICT, Column("median", "median_ns", format_ns), _SPREAD),
        *(_GFLOPS, Column("GB/s", "gbps", format_rate), _SPEEDUP, *_PEER, *_GPU),
    ],
    "tune": [
        *(_NAME, _VERDICT, Column("default", "default_median_ns", format_ns), Column("tuned", "median_ns", format_ns)),
        *(_SPEEDUP, Column("95% range", "range", order="speedup_low")),
        *(
            Column("over stock flags", "stock_speedup", "{:.2f}x".format),
            _GFLOPS,
            *_PEER,
            Column("tried", "candidates"),
            _CONFIG,
        ),
    ],
}


def table_of(columns: Sequence[Column], rows: Sequence[Row], notes: list[str]) -> Table:
    """Columns that no row fills are left out."""
    filled = [column for column in columns if any(row.get(column.key) is not None for row in rows)]
    cells = [["" if row.get(c.key) is None else c.show(row[c.key]) for c in filled] for row in rows]
    return Table(filled, cells, notes, rows)


def result_table(result: Result) -> Table:
    notes = [*(note for row in result.results for note in _row_notes(row)), *_summary(result)]
    return table_of(_COLUMNS[result.kind], [row | _range(row) for row in result.results], notes)


def _range(row: Row) -> Row:
    low, high = row.get("speedup_low"), row.get("speedup_high")
    return {"range": f"{low:.2f}-{high:.2f}"} if low != high else {}


def _row_notes(row: Row) -> list[str]:
    notes = []
    if row["reason"]:
        notes.append(f"{row['name']} ({row.get('config', 'default')}): {row['status']}: {row['reason']}")
    if "reproducer" in row:
        notes.append(f"  to reproduce it: {row['reproducer']}/run.sh")
    if "peer_reason" in row:
        notes.append(f"{row['name']}: {row['peer']} was not timed: {row['peer_reason']}")
    if failed := Counter(trial["status"] for trial in row.get("trials", ()) if trial["status"] in FAILED):
        counts = ", ".join(f"{count} {status}" for status, count in failed.items())
        notes.append(f"{row['name']}: candidates left out: {counts} (see `trials` in the result file)")
    if "trials" in row and "rewrites" not in row and row.get("config") == "default" and row["status"] not in FAILED:
        notes.append(f"{row['name']}: nothing was clearly faster than IREE's default, so that is the winner")
    if row.get("stopped"):
        notes.append(f"{row['name']}: {row['stopped']}")
    return notes


def _summary(result: Result) -> list[str]:
    rows = result.results
    notes = []

    def names(wanted: Callable[[Row], object]) -> str:
        return few(list(dict.fromkeys(row["name"] for row in rows if wanted(row))))

    if names(lambda row: row.get("simulated") and row["median_ns"]):
        notes.append("These times are from Torq's simulator, and say nothing of an NPU's.")
    notes += dict.fromkeys(row["note"] for row in rows if "note" in row)
    if made_up := names(lambda row: row.get("inputs") == "made up"):
        notes.append(f"The inputs were made up for {made_up}; --input gives real ones.")
    if unanchored := names(lambda row: row.get("checked_against") == "default build" and row["status"] == "ok"):
        notes.append(f"Checked against the default build, not against a known answer: {unanchored}.")
    if resumed := names(lambda row: row.get("resumed") or row.get("resumed_candidates")):
        notes.append(f"Carried on from an earlier run: {resumed}. --fresh starts over.")
    for key, label, show in (
        ("speedup", "speed-up", "{:.2f}x"),
        ("peer_percent", "share of the peer's speed", "{:.0f}%"),
    ):
        values = [row[key] for row in rows if row.get(key)]
        if len(values) > 1 and len({row["name"] for row in rows}) == len(rows):
            notes.append(f"Geometric mean {label}: {show.format(geometric_mean(values))}.")
    return notes


def warnings(result: Result) -> list[str]:
    if result.summary:
        return list(result.summary.get("warnings", ()))
    threads = result.settings.get("threads") or 1
    long = [row for row in result.results if (row["median_ns"] or 0) > _THREADS_MATTER_NS]
    idle = [row for row in long if row.get("cores_used", threads) < 1.15]
    if threads > 1 and idle and result.settings.get("target", "cpu") == "cpu":
        others = f", as did {len(idle) - 1} more" if idle[1:] else ""
        return [f"{idle[0]['name']} ({idle[0]['config']}) kept only one core busy with {threads} threads{others}"]
    return []
