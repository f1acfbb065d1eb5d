"""A capture: its kernels, and when they ran."""

import textwrap
from collections.abc import Iterator
from functools import partial

from tilegauge.core.tables import table_of
from tilegauge.core.units import format_bytes, format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import CaptureRow, Timeline
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.account import Account, Fact, Figure
from tilegauge.report.charts import Chart, Key, Plot

_FIRST_IN_VIEW = 100  # dispatches
_FEWEST_STRETCHES = 10
_NAME_LETTERS = 42  # in a line, on a phone


def account(result: Result[CaptureRow]) -> Account:
    rows, summary = result.results, result.summary
    memory = []
    if peak := summary.get("device_peak_bytes"):
        memory = [Figure("Peak memory", format_bytes(peak), "on the device, without inputs")]
    if not rows:
        step = "Record host-execution on a CPU, or dispatch-events on a GPU."
        return Account(
            title="Capture", headline="No timed kernel was found", tone="unsure", next_steps=[step], figures=memory
        )
    total, calls = format_ns(sum(row.get("total_ns", 0) for row in rows)), sum(row.get("calls", 0) for row in rows)
    clock, kernels = f"by the {summary.get('timed_on')}'s clock", f"of {plural(len(rows), 'kernel')}"
    hottest = f"{rows[0]['name']} takes {rows[0].get('share', 0):.0%} of the kernel time"
    return Account(
        title="Capture",
        headline=hottest,
        answers=Fact("Answers", ["unverified: a capture holds no answers."]),
        speed=[f"{plural(calls, 'dispatch')} {kernels} took {total}, {clock}."],
        figures=[Figure("In kernels", total, clock), Figure("Dispatches", f"{calls:,}", kernels), *memory],
        charts=partial(_charts, result),
        exhibits=[table_of("Kernels", columns.CAPTURE, rows, summary.get("next_steps", ()), draw.MOST_KERNELS)],
    )


def _whole_run(timeline: Timeline) -> Chart:
    edges = timeline["edges"]
    unit, size = draw.time_unit(edges)
    times, traces = [edge / size for edge in edges], []
    for number, (name, busy) in enumerate(zip(timeline["lanes"], timeline["busy"], strict=False)):
        paint = draw.colour(number)
        steps = draw.line(times, [100 * part for part in (*busy, busy[-1])], "", paint, shape="hv", width=0)
        steps |= {"name": draw.text(name), "stackgroup": "all", "fillcolor": paint, "hoverinfo": "y+name"}
        traces.append(steps)
    up = draw.axis("time in kernels", ticksuffix="%", hoverformat=".1f")
    layout = {"xaxis": draw.axis(f"time ({unit})"), "yaxis": up}
    legend = [Key(name, draw.colour(number)) for number, name in enumerate(timeline["lanes"])]
    caption = f"The part of each {format_ns(edges[1] - edges[0])} in which a kernel ran."
    return Plot("Timeline of the whole run", caption, traces, layout, legend, wide=True)


def _dispatches(timeline: Timeline, calls: int) -> Chart:
    spans, lanes = timeline["spans"], timeline["lanes"]
    middle = max(0, (len(spans) - _FIRST_IN_VIEW) // 2)
    in_view = spans[middle : middle + _FIRST_IN_VIEW]
    first, last = in_view[0][1], max(start + duration for _, start, duration in in_view)
    unit, size = draw.time_unit([last - first])
    traces, labels, row = [], [], 0.0
    for number, name in enumerate(lanes):
        # A name stands above its lane, where it has the plot's whole width.
        lines = textwrap.wrap(name, _NAME_LETTERS)
        row += len(lines) + 1.2
        place = {"xref": "paper", "x": 0, "xanchor": "left", "y": row - 0.4, "yanchor": "bottom", "align": "left"}
        labels.append({"text": draw.text(*lines), "showarrow": False, "borderpad": 0, **place})
        starts = [(start - first) / size for lane, start, _ in spans if lane == number]
        durations_ns = [duration for lane, _, duration in spans if lane == number]
        places = {"base": starts, "x": [ns / size for ns in durations_ns], "y": [row] * len(starts)}
        hover = {"hovertext": list(map(format_ns, durations_ns)), "hoverinfo": "text+name", "name": draw.text(name)}
        # The outline keeps a dispatch visible that is narrower than a pixel.
        marker = {"color": draw.colour(number), "line": {"color": draw.colour(number), "width": 1}}
        traces.append({"type": "bar", "orientation": "h", "width": 0.8, "marker": marker, **places, **hover})
    span = (last - first) / size
    across = draw.axis(f"{unit} from {format_ns(first)} into the capture", range=[-0.01 * span, 1.01 * span])
    down = {"range": [row + 0.8, 0.4], "visible": False, "fixedrange": True}
    layout = {"xaxis": across, "yaxis": down, "barmode": "overlay", "annotations": labels}
    caption = "A bar is one dispatch."
    if len(in_view) < len(spans):
        caption += f" It opens on the middle {len(in_view)} of {calls:,}; zoom out, or double-click, for more."
    if calls > len(spans):
        caption += f" It holds the middle {len(spans):,} of {calls:,}; a Perfetto export has every one."
    return Plot("Timeline of dispatches", caption, traces, layout, height=round(90 + 16 * row), wide=True)


def _charts(result: Result[CaptureRow]) -> Iterator[Chart | None]:
    summary = result.summary
    yield draw.ranked_dispatches([{"name": row["name"], "share": row.get("share", 0)} for row in result.results])
    if (timeline := summary.get("timeline")) and timeline["spans"]:
        calls = sum(row.get("calls", 0) for row in result.results)
        yield _dispatches(timeline, calls)
        if len(timeline["edges"]) > _FEWEST_STRETCHES:
            yield _whole_run(timeline)
    peak = summary.get("device_peak_bytes")
    caption = "On the device; in a long run, the peak of each stretch."
    if peak is None:
        caption = "No frees were recorded, so this is all that was ever allocated."
    yield draw.memory_over_time(caption, summary.get("memory_series_bytes", ()), ["in use"], {"peak": peak})
