"""A comparison: whether anything got worse, by how much, and why."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tilegauge.core.units import format_bytes, format_ns, plural
from tilegauge.records.result import FAILED, Result, Row
from tilegauge.report import charts as draw
from tilegauge.report.charts import Chart
from tilegauge.report.tables import Column, Table, few, table_of
from tilegauge.report.view import Figure, View

_PAINTS = {"slower": "$bad", "faster": "$good", "same": "$series0", "cannot tell": "$muted"}
_MOST_RATIOS = 30
_MOST_KERNELS = 10
_PEAKS = {"peak_rss_bytes": "process", "device_peak_bytes": "device"}


def _signed_ns(change_ns: float) -> str:
    return f"{'+' * (change_ns > 0)}{format_ns(change_ns)}"


_RATIO, _VERDICT = Column("B/A", "ratio", "{:.2f}x".format), Column("verdict", "verdict", numeric=False)
_COLUMNS = [
    Column("name", "label", numeric=False),
    *(Column("A", "base_median_ns", format_ns), Column("B", "median_ns", format_ns)),
    *(_RATIO, Column("interval", "interval", order="ratio_low"), _VERDICT, Column("gate", "gate", numeric=False)),
]
_KERNEL_COLUMNS = [
    Column("kernel", "name", numeric=False),
    Column("calls", "call_counts", order="calls"),
    *(Column("A", "base_total_ns", format_ns), Column("B", "total_ns", format_ns)),
    *(Column("change", "change_ns", _signed_ns), Column("of A's time", "part", "{:+.1%}".format)),
]
_MEMORY_COLUMNS = [
    Column("peak memory", "name", numeric=False),
    *(Column("A", "before", format_bytes), Column("B", "after", format_bytes), _RATIO),
]


def _label(row: Row) -> str:
    name = f"{row['base_name']} → {row['name']}" if row.get("base_name") else row["name"]
    own_config = row.get("config") not in (None, "default") and "base_config" not in row
    return f"{name} ({row['config']})" if own_config else str(name)


def _interval(row: Row) -> str | None:
    return f"{row['ratio_low']:.2f}-{row['ratio_high']:.2f}" if row.get("ratio") else None


def _too_slow(row: Row, result: Result) -> bool:
    return bool(row.get("verdict") == "slower" and row["ratio"] > 1 + result.settings["threshold"])


def _gate(row: Row, result: Result) -> str | None:
    for_memory = row.get("memory_verdict") == "larger" and not _too_slow(row, result)
    return None if not row["regression"] else "memory regression" if for_memory else "regression"


def _finding(result: Result) -> tuple[str, str]:
    rows, worse, limit = result.results, result.regressions, f"{100 * result.settings['threshold']:g}%"
    timed = [row for row in rows if row.get("ratio")]

    def subject(found: Sequence[Row]) -> str:
        return str(found[0]["name"]) if len(found) == 1 else f"{len(found):,} of {plural(len(rows), 'row')}"

    gain = ""
    if faster := [row for row in timed if row["verdict"] == "faster"]:
        how = "are faster" if faster[1:] else f"is {1 / faster[0]['ratio']:.2f} times as fast"
        gain = f"{subject(faster)} {how}"
    if worse:
        parts = []
        if broken := [row for row in worse if row.get("verdict") == "stopped verifying"]:
            parts.append(f"{subject(broken)} stopped verifying")
        if slower := [row for row in worse if _too_slow(row, result)]:
            ratio = slower[0]["ratio"]
            more = f"takes {ratio - 1:.0%} longer" if ratio < 1.5 else f"takes {ratio:.1f} times as long"
            parts.append(f"{subject(slower)} {f'take over {limit} longer' if slower[1:] else more}")
        if larger := [row for row in worse if row.get("memory_verdict") == "larger"]:
            parts.append(f"the peak memory of {subject(larger)} grew by over {limit}")
        return f"Regression: {'; '.join(parts) or subject(worse)}" + f", though {gain}" * (
            len(rows) == len(faster)
        ), "bad"
    if not timed:
        return "No times could be compared", "bad" if result.failed else "unsure"
    if unsure := sum(row["verdict"] == "cannot tell" for row in timed):
        which = "" if unsure == len(timed) else f" in {unsure:,} of {plural(len(timed), 'row')}"
        return f"No regression shows, but noise could hide one{which}" + f"; {gain}" * bool(gain), "unsure"
    return f"No regression past {limit}" + f", and {gain}" * bool(gain), "good"


def _details(result: Result) -> Iterator[str]:
    settings, summary, rows = result.settings, result.summary, result.results
    yield f"A is {settings['a']}, and B is {settings['b']}. A ratio over 1 means that B takes longer."
    if sum(bool(row.get("ratio")) for row in rows) > 1:
        yield f"Geometric mean: {summary['ratio']:.2f}x ({_interval(summary)}), {summary['verdict']}."  # type: ignore[arg-type]
    for key in ("stopped_verifying", "appeared", "vanished"):
        if names := summary.get(key):
            yield f"{key.replace('_', ' ').capitalize()}: {few(list(dict.fromkeys(names)))}."  # type: ignore[call-overload]
    for row in [row for row in rows if row.get("kernels") and row["verdict"] in ("slower", "faster")][:3]:
        top, whole_ns = _kernel_rows(row)[0], row["base_median_ns"] * (row["ratio"] - 1)
        if top["change_ns"] * whole_ns > 0:
            yield f"{top['name']} changed most: {_signed_ns(top['change_ns'])} of {_signed_ns(whole_ns)} a call."


def _notes(result: Result) -> Iterator[str]:
    rows, settings = result.results, result.settings
    for row in rows:
        if row["status"] in FAILED and row["verdict"] != "vanished":
            yield f"{_label(row)}, in B: {row['status']}: {row['reason']}"
        if row.get("base_status") in FAILED and row.get("base_reason"):
            yield f"{_label(row)}, in A: {row['base_status']}: {row['base_reason']}"
    if settings["method"] == "alternation":
        if agreed := sum(row["status"] == row.get("base_status") == "ok" for row in rows):
            yield "Timed in alternation. The outputs agree" + ("." if agreed == len(rows) else " where both are ok.")
        yield from (f"{row['name']}: unverified: {row['reason']}" for row in rows if row["status"] == "unverified")
        if any(row.get("inputs") == "made up" for row in rows):
            yield "The inputs were made up; --input gives real ones."
        if any(row["verdict"] == "cannot tell" for row in rows):
            yield "A longer --budget narrows the intervals."
    elif any(row.get("ratio") for row in rows):
        yield {
            "reference": "Saved runs: the intervals allow for the drift and noise that a reference workload showed.",
            "given": "Saved runs: the intervals allow for the noise between runs that was given.",
            "assumed": "Saved runs without a reference workload: the intervals assume a noisy machine (see --noise).",
        }[settings["noise_from"]]
        if any(row["verdict"] == "cannot tell" for row in rows):
            yield "To tell small changes apart, compare two .vmfb files, or use --flags-b or --iree-b."


def _kernel_rows(row: Row) -> list[Row]:
    return [
        kernel
        | {"change_ns": change_ns, "part": change_ns / row["base_median_ns"]}
        | {"call_counts": " → ".join(map(str, dict.fromkeys([kernel["base_calls"], kernel["calls"]])))}
        for kernel in row["kernels"]
        for change_ns in [kernel["total_ns"] - kernel["base_total_ns"]]
    ]


def _memory_table(result: Result) -> Table:
    rows = [
        {
            "name": f"{row['name']}: {where}",
            "before": before,
            "after": after,
            "ratio": after / before if before else None,  # type: ignore[operator]
        }
        for row in (*result.results, result.summary.get("memory", {}))
        for key, where in _PEAKS.items()
        if (before := row.get(f"base_{key}")) is not None and (after := row.get(key)) is not None
    ]
    unsure = any(
        row.get("memory_verdict") == "cannot tell" for row in (*result.results, result.summary.get("memory", {}))
    )
    return table_of(_MEMORY_COLUMNS, rows, ["A device's pools can vary by that much from run to run."] * unsure)


def view(result: Result) -> View:
    rows, summary = result.results, result.summary
    worst_first = sorted(rows, key=lambda row: (not row["regression"], row["verdict"] in ("same", "cannot tell")))
    shown = [
        row | {"label": _label(row), "interval": _interval(row), "gate": _gate(row, result)} for row in worst_first
    ]
    tables = [("Rows", table_of(_COLUMNS, shown, list(_notes(result))))]
    caveat = "Kernels are recorded in a run of their own: they explain a change, and prove none."
    for row in (row for row in rows if row.get("kernels")):
        tables.append((f"Kernels of {row['name']}", table_of(_KERNEL_COLUMNS, _kernel_rows(row), [caveat])))
    if (memory := _memory_table(result)).cells:
        tables.append(("Peak memory", memory))
    figures = []
    if summary.get("ratio"):
        name = "B over A" if len(rows) == 1 else "B over A, geometric mean"
        figures.append(Figure(name, f"{summary['ratio']:.2f}x", f"interval {_interval(summary)}"))  # type: ignore[arg-type]
    if len(rows) > 1:
        figures += [
            Figure(str(word).capitalize(), f"{n:,}") for word, n in Counter(r["verdict"] for r in shown).items()
        ]
    elif rows[0].get("ratio"):
        figures.append(
            Figure("One call", format_ns(rows[0]["median_ns"]), f"was {format_ns(rows[0]['base_median_ns'])}")
        )
        if (before := rows[0].get("base_peak_rss_bytes")) and (after := rows[0].get("peak_rss_bytes")):
            figures.append(Figure("Peak memory", format_bytes(after), f"was {format_bytes(before)}"))
    return View("Comparison", *_finding(result), list(_details(result)), figures, tables)


def _ratio_axis(rows: Sequence[Row], threshold: float) -> dict[str, object]:
    ends = [1 / (1 + threshold), 1 + threshold, *(row[key] for row in rows for key in ("ratio_low", "ratio_high"))]
    low, high = math.log10(min(ends)), math.log10(max(ends))
    if high - low > 0.9:
        return draw.log_axis("B's time over A's", ends) | {"ticktext": None, "ticksuffix": "x", "tickformat": "g"}
    room = 0.06 * (high - low) + 0.002
    step = next(step for step in (0.02, 0.05, 0.1, 0.25, 0.5, 1) if (max(ends) - min(ends)) / step <= 12 or step == 1)
    ticks = [round(step * count, 2) for count in range(1, int(max(ends) / step) + 2)]
    shown = {"tickvals": ticks, "ticktext": [f"{tick:g}x" for tick in ticks]}
    return draw.axis("B's time over A's", type="log", range=[low - room, high + room], **shown)


def _ratios(title: str, caption: str, rows: Sequence[Row], threshold: float, named: bool) -> Chart:
    traces = []
    for word, paint in _PAINTS.items():
        if not (own := [(place, row) for place, row in enumerate(rows) if row["verdict"] == word]):
            continue
        hover = [draw.text(_label(row), f"{row['ratio']:.3f}x ({_interval(row)}), {word}") for _, row in own]
        reach = {
            "array": [row["ratio_high"] - row["ratio"] for _, row in own],
            "arrayminus": [row["ratio"] - row["ratio_low"] for _, row in own],
        }
        whiskers = (
            {"error_x": {**reach, "symmetric": False, "color": paint, "thickness": 2, "width": 4}} if named else {}
        )
        x, y = [row["ratio"] for _, row in own], [place for place, _ in own]
        traces.append(draw.points(x, y, hover, paint, name=word, **whiskers))
    marks = [draw.guide("x", 1, dash="solid"), draw.guide("x", 1 + threshold, "$bad", name="threshold")]
    down = draw.names_axis(list(map(_label, rows))) if named else draw.axis("rows, slowest first", autorange="reversed")
    layout = {"xaxis": _ratio_axis(rows, threshold), "yaxis": down, "shapes": marks, "showlegend": True}
    return Chart(title, caption, traces, layout, 30 + draw.rows_height(len(rows)) if named else 360, wide=True)


def _explanation(row: Row) -> Chart:
    shown = _kernel_rows(row)[:_MOST_KERNELS]
    names, changes = [kernel["name"] for kernel in shown], [kernel["change_ns"] for kernel in shown]
    unit, size = draw.time_unit(list(map(abs, changes)))
    paints = ["$bad" if change > 0 else "$good" for change in changes]
    room = 0.15 * (max(0, *changes) - min(0, *changes)) or 1
    reach = [(min(0, *changes) - room) / size, (max(0, *changes) + room) / size]
    return Chart(
        f"Which kernels of {row['name']} explain the change",
        "B's time less A's, in one call of the model." + draw.some_of(len(shown), len(row["kernels"]), "largest"),
        [draw.bars([change / size for change in changes], list(map(_signed_ns, changes)), names, paints)],
        {
            "xaxis": draw.axis(f"change ({unit})", range=reach),
            "yaxis": draw.names_axis(names),
            "shapes": [draw.guide("x", 0, dash="solid")],
        },
        draw.rows_height(len(shown)),
        wide=True,
    )


def charts(result: Result) -> Iterator[Chart | None]:
    threshold = result.settings["threshold"]
    timed = sorted((row for row in result.results if row.get("ratio")), key=lambda row: -row["ratio"])
    if timed:
        telling = sorted(timed, key=lambda row: (not row["regression"], -abs(math.log(row["ratio"]))))[:_MOST_RATIOS]
        caption = "Left of 1 is faster. With 95% confidence, all the intervals hold at once."
        caption += draw.some_of(len(telling), len(timed), "largest changes")
        yield _ratios(
            "Ratios with their intervals", caption, sorted(telling, key=lambda r: -r["ratio"]), threshold, True
        )
    if len(timed) > _MOST_RATIOS:
        yield _ratios("All rows", "Point at a dot for its name and interval.", timed, threshold, False)
    yield from [_explanation(row) for row in timed if row.get("kernels")][:5]
