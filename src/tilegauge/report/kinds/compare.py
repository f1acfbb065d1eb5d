"""A comparison: whether anything got worse, by how much, and why."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tilegauge.core.tables import Table, Values, table_of
from tilegauge.core.units import few, format_bytes, format_change_ns, format_ns, plural
from tilegauge.measure.stats import Estimate
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import CompareRow, DispatchChange, MemoryChange, RatioFields, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.cases import MEAN_NOTE, with_sizes
from tilegauge.report.view import Figure, View

_PAINTS = {"slower": "$bad", "faster": "$good", "same": "$series0", "cannot tell": "$muted"}
_MOST_RATIOS = 30
_MOST_DISPATCHES = 10


def _label(row: CompareRow) -> str:
    name = f"{row['base_name']} → {row['name']}" if row.get("base_name") else row["name"]
    own_config = row.get("config") not in (None, "default") and "base_config" not in row
    return f"{name} ({row['config']})" if own_config else name


def _ratio(row: RatioFields) -> Estimate:
    """Returns B's time over A's, which is 0 unless both were timed."""
    return Estimate(row["ratio"] or 0, row["ratio_low"] or 0, row["ratio_high"] or 0)


def _interval(row: RatioFields) -> str | None:
    return f"{row['ratio_low']:.2f}-{row['ratio_high']:.2f}" if row.get("ratio") else None


def _change_ns(kernel: DispatchChange) -> float:
    return kernel["total_ns"] - kernel["base_total_ns"]


def _too_slow(row: CompareRow, result: Result[CompareRow]) -> bool:
    return row.get("verdict") == "slower" and _ratio(row).value > 1 + result.settings["threshold"]


def _gate(row: CompareRow, result: Result[CompareRow]) -> str | None:
    if not row["regression"]:
        return None
    return "memory regression" if row.get("memory_verdict") == "larger" and not _too_slow(row, result) else "regression"


def _which_rows(found: Sequence[CompareRow], result: Result[CompareRow]) -> str:
    return found[0]["name"] if len(found) == 1 else f"{len(found):,} of {plural(len(result.results), 'row')}"


def _what_regressed(result: Result[CompareRow], limit: str) -> str:
    worse: list[CompareRow] = result.regressions
    parts = []
    if broken := [row for row in worse if row.get("verdict") == "stopped verifying"]:
        parts.append(f"{_which_rows(broken, result)} stopped verifying")
    slower = [row for row in worse if _too_slow(row, result)]
    if len(slower) > 1:
        parts.append(f"{_which_rows(slower, result)} take over {limit} longer")
    elif slower:
        ratio = _ratio(slower[0]).value
        more = f"{ratio - 1:.0%} longer" if ratio < 1.5 else f"{ratio:.1f} times as long"
        parts.append(f"{slower[0]['name']} takes {more}")
    if larger := [row for row in worse if row.get("memory_verdict") == "larger"]:
        parts.append(f"the peak memory of {_which_rows(larger, result)} grew by over {limit}")
    return "; ".join(parts) or _which_rows(worse, result)


def _finding(result: Result[CompareRow]) -> tuple[str, str]:
    """Returns the comparison's headline and its tone."""
    rows, limit = result.results, f"{100 * result.settings['threshold']:g}%"
    timed = [row for row in rows if row.get("ratio")]
    gain = ""
    if faster := [row for row in timed if row["verdict"] == "faster"]:
        how = "are faster" if len(faster) > 1 else f"is {1 / _ratio(faster[0]).value:.2f} times as fast"
        gain = f"{_which_rows(faster, result)} {how}"
    if result.regressions:
        though = f", though {gain}" if len(faster) == len(rows) else ""
        return f"Regression: {_what_regressed(result, limit)}{though}", "bad"
    if not timed:
        return "No times could be compared", "bad" if result.failed else "unsure"
    if unsure := sum(row["verdict"] == "cannot tell" for row in timed):
        which = "" if unsure == len(timed) else f" in {unsure:,} of {plural(len(timed), 'row')}"
        return f"No regression shows, but noise could hide one{which}" + (f"; {gain}" if gain else ""), "unsure"
    return f"No regression past {limit}" + (f", and {gain}" if gain else ""), "good"


def _details(result: Result[CompareRow]) -> Iterator[str]:
    settings, summary, rows = result.settings, result.summary, result.results
    yield f"A is {settings['a']}, and B is {settings['b']}. A ratio over 1 means that B takes longer."
    if sum(bool(row.get("ratio")) for row in rows) > 1:
        yield f"Geometric mean: {summary['ratio']:.2f}x ({_interval(summary)}), {summary['verdict']}."
    changed = summary.get("stopped_verifying"), summary.get("appeared"), summary.get("vanished")
    for title, names in zip(("Stopped verifying", "Appeared", "Vanished"), changed, strict=True):
        if names:
            yield f"{title}: {few(list(dict.fromkeys(names)))}."
    for row in [row for row in rows if row.get("kernels") and row["verdict"] in ("slower", "faster")][:3]:
        top, whole_ns = row["kernels"][0], (row["base_median_ns"] or 0) * (_ratio(row).value - 1)
        if _change_ns(top) * whole_ns > 0:
            part, whole = format_change_ns(_change_ns(top)), format_change_ns(whole_ns)
            yield f"{top['name']} changed most: {part} of {whole} a call."


def _notes(result: Result[CompareRow]) -> Iterator[str]:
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


def _case_table(row: CompareRow) -> Table:
    cases = [{**with_sizes(case), "interval": _interval(case)} for case in row["cases"]]
    return table_of(f"Cases of {row['name']}", columns.COMPARED_CASES, cases, [MEAN_NOTE])


def _dispatch_table(row: CompareRow) -> Table:
    kernels = []
    for kernel in row["kernels"]:
        counts = " → ".join(map(str, dict.fromkeys([kernel["base_calls"], kernel["calls"]])))
        part = _change_ns(kernel) / (row["base_median_ns"] or math.inf)
        kernels.append({**kernel, "change_ns": _change_ns(kernel), "part": part, "call_counts": counts})
    caveat = "Kernels are recorded in a run of their own: they explain a change, and prove none."
    return table_of(f"Kernels of {row['name']}", columns.COMPARED_DISPATCHES, kernels, [caveat], in_terminal=8)


def _memory_table(result: Result[CompareRow]) -> Table:
    rows: list[CompareRow | MemoryChange] = [*result.results, result.summary.get("memory", {})]
    lines: list[Values] = []
    for row in rows:
        for where, before, after in (
            ("process", row.get("base_peak_rss_bytes"), row.get("peak_rss_bytes")),
            ("device", row.get("base_device_peak_bytes"), row.get("device_peak_bytes")),
        ):
            if before is not None and after is not None:
                ratio = after / before if before else None
                lines.append({"name": f"{row['name']}: {where}", "before": before, "after": after, "ratio": ratio})
    unsure = any(row.get("memory_verdict") == "cannot tell" for row in rows)
    notes = ["A device's pools can vary by that much from run to run."] if unsure else []
    return table_of("Peak memory", columns.COMPARED_MEMORY, lines, notes)


def _figures(result: Result[CompareRow], worst_first: Sequence[CompareRow]) -> Iterator[Figure]:
    summary, row = result.summary, worst_first[0]
    if summary.get("ratio"):
        name = "B over A" if len(worst_first) == 1 else "B over A, geometric mean"
        yield Figure(name, f"{summary['ratio']:.2f}x", f"interval {_interval(summary)}")
    if len(worst_first) > 1:
        for verdict, count in Counter(row["verdict"] for row in worst_first).items():
            yield Figure(verdict.capitalize(), f"{count:,}")
    elif row.get("ratio"):
        yield Figure("One call", format_ns(time_ns(row)), f"was {format_ns(row['base_median_ns'] or 0)}")
        before, after = row.get("base_peak_rss_bytes"), row.get("peak_rss_bytes")
        if before and after:
            yield Figure("Peak memory", format_bytes(after), f"was {format_bytes(before)}")


def view(result: Result[CompareRow]) -> View:
    rows = sorted(result.results, key=lambda row: (not row["regression"], row["verdict"] in ("same", "cannot tell")))
    shown = [{**row, "label": _label(row), "interval": _interval(row), "gate": _gate(row, result)} for row in rows]
    tables = [table_of("Rows", columns.COMPARE, shown, _notes(result))]
    tables += [_case_table(row) for row in result.results if row.get("cases")]
    tables += [_dispatch_table(row) for row in result.results if row.get("kernels")]
    memory = _memory_table(result)
    if memory.lines:
        tables.append(memory)
    return View("Comparison", *_finding(result), list(_details(result)), list(_figures(result, rows)), tables)


def _ratio_axis(rows: Sequence[CompareRow], threshold: float) -> draw.Part:
    ends = [1 / (1 + threshold), 1 + threshold, *(end for r in map(_ratio, rows) for end in (r.low, r.high))]
    low, high = math.log10(min(ends)), math.log10(max(ends))
    if high - low > 0.9:
        return draw.log_axis("B's time over A's", ends) | {"ticktext": None, "ticksuffix": "x", "tickformat": "g"}
    room = 0.06 * (high - low) + 0.002
    step = next(step for step in (0.02, 0.05, 0.1, 0.25, 0.5, 1) if (max(ends) - min(ends)) / step <= 12 or step == 1)
    ticks = [round(step * count, 2) for count in range(1, int(max(ends) / step) + 2)]
    shown = {"tickvals": ticks, "ticktext": [f"{tick:g}x" for tick in ticks]}
    return draw.axis("B's time over A's", type="log", range=[low - room, high + room], **shown)


def _ratios(title: str, caption: str, rows: Sequence[CompareRow], threshold: float, named: bool) -> Chart:
    traces = []
    for word, paint in _PAINTS.items():
        own = {place: row for place, row in enumerate(rows) if row["verdict"] == word}
        if not own:
            continue
        hover = [draw.text(_label(row), f"{row['ratio']:.3f}x ({_interval(row)}), {word}") for row in own.values()]
        ratios = list(map(_ratio, own.values()))
        reach = {"array": [r.high - r.value for r in ratios], "arrayminus": [r.value - r.low for r in ratios]}
        style = {"symmetric": False, "color": paint, "thickness": 2, "width": 4}
        whiskers = {"error_x": {**reach, **style}} if named else {}
        x, y = [ratio.value for ratio in ratios], list(own)
        traces.append(draw.points(x, y, hover, paint, name=word, **whiskers))
    marks = [draw.guide("x", 1, dash="solid"), draw.guide("x", 1 + threshold, "$bad", name="threshold")]
    down = draw.names_axis(list(map(_label, rows))) if named else draw.axis("rows, slowest first", autorange="reversed")
    layout = {"xaxis": _ratio_axis(rows, threshold), "yaxis": down, "shapes": marks, "showlegend": True}
    return Chart(title, caption, traces, layout, 30 + draw.rows_height(len(rows)) if named else 360, wide=True)


def _explanation(row: CompareRow) -> Chart:
    shown = row["kernels"][:_MOST_DISPATCHES]
    names, changes = [kernel["name"] for kernel in shown], list(map(_change_ns, shown))
    unit, size = draw.time_unit(list(map(abs, changes)))
    paints = ["$bad" if change > 0 else "$good" for change in changes]
    room = 0.15 * (max(0, *changes) - min(0, *changes)) or 1
    reach = [(min(0, *changes) - room) / size, (max(0, *changes) + room) / size]
    title = f"Which kernels of {row['name']} explain the change"
    caption = "B's time less A's, in one call of the model." + draw.some_of(len(shown), len(row["kernels"]), "largest")
    bars = draw.bars([change / size for change in changes], list(map(format_change_ns, changes)), names, paints)
    across = draw.axis(f"change ({unit})", range=reach)
    return draw.by_name(title, caption, names, bars, across, draw.guide("x", 0, dash="solid"))


def charts(result: Result[CompareRow]) -> Iterator[Chart | None]:
    threshold = result.settings["threshold"]
    timed = sorted((row for row in result.results if row.get("ratio")), key=lambda row: -_ratio(row).value)
    if timed:
        by_interest = sorted(timed, key=lambda row: (not row["regression"], -abs(math.log(_ratio(row).value))))
        shown = sorted(by_interest[:_MOST_RATIOS], key=lambda row: -_ratio(row).value)
        caption = "Left of 1 is faster. With 95% confidence, all the intervals hold at once."
        caption += draw.some_of(len(shown), len(timed), "largest changes")
        yield _ratios("Ratios with their intervals", caption, shown, threshold, named=True)
    if len(timed) > _MOST_RATIOS:
        yield _ratios("All rows", "Point at a dot for its name and interval.", timed, threshold, named=False)
    yield from [_explanation(row) for row in timed if row.get("kernels")][:5]
