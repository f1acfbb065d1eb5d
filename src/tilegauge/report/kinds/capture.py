"""A capture: its kernels, and when they ran."""

from collections.abc import Iterator

from tilegauge.core.tables import table_of
from tilegauge.core.units import format_bytes, format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import CaptureRow, Timeline
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.view import Figure, View

_FIRST_IN_VIEW = 100  # dispatches
_FEWEST_STRETCHES = 10


def view(result: Result[CaptureRow]) -> View:
    rows, summary = result.results, result.summary
    details, figures = list(summary.get("next_steps", ())), []
    if peak := summary.get("device_peak_bytes"):
        figures.append(Figure("Peak memory", format_bytes(peak), "on the device, without inputs"))
    if not rows:
        details = ["Record host-execution on a CPU, or dispatch-events on a GPU."]
        return View("Capture", "No timed kernel was found", "unsure", details, figures)
    total_ns, calls = sum(row["total_ns"] for row in rows), sum(row["calls"] for row in rows)
    figures[:0] = [
        Figure("In kernels", format_ns(total_ns), f"by the {summary.get('timed_on')}'s clock"),
        Figure("Dispatches", f"{calls:,}", f"of {plural(len(rows), 'kernel')}"),
    ]
    finding = f"{rows[0]['name']} takes {rows[0]['share']:.0%} of the kernel time"
    details = [detail for detail in details if not detail.startswith(f"{rows[0]['name']} takes ")]
    return View("Capture", finding, "", [], figures, [table_of("Kernels", columns.CAPTURE, rows, details, 12)])


def _whole_run(timeline: Timeline) -> Chart:
    edges = timeline["edges"]
    unit, size = draw.time_unit(edges)
    times, traces = [edge / size for edge in edges], []
    for number, (name, busy) in enumerate(zip(timeline["lanes"], timeline["busy"], strict=True)):
        paint = draw.colour(number)
        steps = draw.line(times, [100 * part for part in (*busy, busy[-1])], "", paint, shape="hv", width=0)
        steps |= {"name": draw.label(name), "stackgroup": "all", "fillcolor": paint, "hoverinfo": "y+name"}
        traces.append(steps)
    up = draw.axis("time in kernels", ticksuffix="%", hoverformat=".1f")
    layout = {"xaxis": draw.axis(f"time ({unit})"), "yaxis": up, "showlegend": True, "legend": {"traceorder": "normal"}}
    caption = f"The part of each {format_ns(edges[1] - edges[0])} in which a kernel ran."
    return Chart("Timeline of the whole run", caption, traces, layout, 400, wide=True)


def _dispatches(timeline: Timeline, calls: int) -> Chart:
    spans, lanes = timeline["spans"], timeline["lanes"]
    middle = max(0, (len(spans) - _FIRST_IN_VIEW) // 2)
    in_view = spans[middle : middle + _FIRST_IN_VIEW]
    first, last = in_view[0][1], max(start + duration for _, start, duration in in_view)
    unit, size = draw.time_unit([last - first])
    traces = []
    for number, name in enumerate(lanes):
        starts = [(start - first) / size for lane, start, _ in spans if lane == number]
        durations_ns = [duration for lane, _, duration in spans if lane == number]
        places = {"base": starts, "x": [ns / size for ns in durations_ns], "y": [number] * len(starts)}
        hover = {"hovertext": list(map(format_ns, durations_ns)), "hoverinfo": "text+name", "name": draw.label(name)}
        # The outline keeps a dispatch visible that is narrower than a pixel.
        marker = {"color": draw.colour(number), "line": {"color": draw.colour(number), "width": 1}}
        traces.append({"type": "bar", "orientation": "h", "width": 0.7, "marker": marker, **places, **hover})
    span = (last - first) / size
    across = draw.axis(f"{unit} from {format_ns(first)} into the capture", range=[-0.01 * span, 1.01 * span])
    layout = {"xaxis": across, "yaxis": draw.names_axis(lanes), "barmode": "overlay", "showlegend": False}
    caption = "Drag to zoom in; double-click to see all."
    if calls > len(spans):
        caption += f" It holds the middle {len(spans):,} of {calls:,}; a Perfetto export has every one."
    return Chart("Timeline of dispatches", caption, traces, layout, draw.rows_height(len(lanes), 28), wide=True)


def charts(result: Result[CaptureRow]) -> Iterator[Chart | None]:
    summary = result.summary
    yield draw.ranked_dispatches([{"name": row["name"], "share": row["share"]} for row in result.results])
    if timeline := summary.get("timeline"):
        calls = sum(row["calls"] for row in result.results)
        yield _dispatches(timeline, calls)
        if len(timeline["edges"]) > _FEWEST_STRETCHES:
            yield _whole_run(timeline)
    peak = summary.get("device_peak_bytes")
    caption = "On the device; in a long run, the peak of each stretch."
    if peak is None:
        caption = "No frees were recorded, so this is all that was ever allocated."
    yield draw.memory_over_time(caption, summary.get("memory_series_bytes", ()), ["in use"], {"peak": peak})
