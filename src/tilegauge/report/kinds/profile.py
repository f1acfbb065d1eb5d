"""A model: how long a call takes, where that goes, and its memory."""

from collections.abc import Iterator
from itertools import accumulate

from tilegauge.core.units import format_bytes, format_ns, plural
from tilegauge.measure.stats import quantile
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import ProfileRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.bench import peer_figure
from tilegauge.report.profile import kernel_table, profile_facts
from tilegauge.report.tables import Column, format_rate, table_of
from tilegauge.report.view import Figure, View

_FACT_COLUMNS = [Column("what", "what", numeric=False), Column("measured", "fact", numeric=False)]
_HISTOGRAM_BINS = 50


def view(result: Result[ProfileRow]) -> View:
    row = result.results[0]
    facts = [
        {"what": what.strip() if what[0] != " " else f"Memory, {what.strip()}", "fact": fact}
        for what, fact in profile_facts(row)
    ]
    tables = [("The run", table_of(_FACT_COLUMNS, facts, []))]
    if not row["median_ns"]:
        return View("Profile", f"{row['name']} did not run: {row['status']}", "bad", [row["reason"]], [], tables)
    finding, details = f"{row['name']} takes {format_ns(row['median_ns'])} a call", list(row.get("next_steps", ()))
    if kernels := row.get("kernels"):
        tables.insert(0, ("Kernels", kernel_table(row, len(kernels))))
        if kernels[1:]:
            shares = list(accumulate(kernel["share"] for kernel in kernels))
            count = 1 + sum(share < 0.5 for share in shares[:-1])
            who = f"{count} of its {len(kernels)} kernels {'do' if count > 1 else 'does'}"
            finding += f", and {who} {shares[count - 1]:.0%} of the work"
    if row["status"] in FAILED:
        finding, details = f"{row['name']} gives a wrong answer", [row["reason"], f"{finding}."]
    if row.get("simulated"):
        details.insert(0, "It ran on Torq's simulator, whose times say nothing of an NPU's.")
    checked = f"agree with {row.get('checked_against')}" if row["status"] == "ok" else ""
    figures = [Figure("Median", format_ns(row["median_ns"]), f"p99 {format_ns(row['p99_ns'])}"), *peer_figure([row])]
    if peak := row.get("peak_rss_bytes"):
        figures.append(Figure("Peak memory", format_bytes(peak), "of the whole process"))
    figures += [
        Figure("CPU", f"{row['cpu_percent']:.0f}%", "100% is one core"),
        Figure("Answers", row["status"], checked),
    ]
    return View("Profile", finding, "bad" if row["status"] in FAILED else "", details, figures, tables)


def _latency(row: ProfileRow) -> Chart | None:
    if not (samples := row["samples_ns"]):
        return None
    # A few stalls would squeeze all other calls into one bar.
    limit = max(quantile(samples, 0.99), 1.5 * time_ns(row))
    unit, size = draw.time_unit([time_ns(row)])
    shown = [sample / size for sample in samples if sample <= limit]
    bins = {
        "type": "histogram",
        "x": shown,
        "nbinsx": min(_HISTOGRAM_BINS, 8 + len(shown) // 4),
        "marker": {"color": draw.colour(0)},
    }
    marks = [draw.guide("x", time_ns(row) / size, "$text", "solid", "median")]
    if row.get("p90_ns"):
        marks.append(draw.guide("x", row["p90_ns"] / size, name="p90"))
    layout = {"xaxis": draw.axis(f"one call ({unit})"), "yaxis": draw.axis("calls"), "shapes": marks, "bargap": 0.08}
    caption = f"{plural(len(samples), 'timed call')}."
    if len(shown) < len(samples):
        caption += f" {plural(len(samples) - len(shown), 'slower one')} left out, of up to {format_ns(max(samples))}."
    return Chart("Latency distribution", caption, [bins | {"showlegend": False}], layout | {"showlegend": True})


def _calls(row: ProfileRow) -> Chart | None:
    if len(samples := row["samples_ns"]) < 2:
        return None
    unit, size = draw.time_unit([time_ns(row)])
    dots = draw.points(
        range(1, len(samples) + 1), [ns / size for ns in samples], list(map(format_ns, samples)), draw.colour(0)
    )
    layout = {"xaxis": draw.axis("sample"), "yaxis": draw.axis(f"one call ({unit})", rangemode="tozero")}
    return Chart("Calls in order", "Steps and slopes are the machine's drift.", [dots], layout)


def _memory(row: ProfileRow) -> Chart | None:
    """Draws the memory over time, or bars of its summary for a run that has no series of readings."""
    caption = "The whole process, read every millisecond during some more calls."
    readings = row.get("memory_series_bytes", ())
    peak, interpreter = row.get("peak_rss_bytes"), row.get("interpreter_rss_bytes")
    marks = {"peak": peak, "interpreter alone": interpreter}
    if chart := draw.memory_over_time(caption, readings, ("resident", "anonymous"), marks):
        return chart
    levels = {"interpreter alone": interpreter, "average": row.get("avg_rss_bytes"), "peak": peak}
    known = {name: level for name, level in levels.items() if level}
    if not known:
        return None
    names, sizes = list(known), [size / 2**20 for size in known.values()]
    trace = draw.bars(sizes, list(map(format_bytes, known.values())), names, draw.colour(0))
    layout = {"xaxis": draw.bars_axis("MiB", sizes), "yaxis": draw.names_axis(names)}
    return Chart("Memory", "Resident, of the whole process.", [trace], layout)


def charts(result: Result[ProfileRow]) -> Iterator[Chart | None]:
    row = result.results[0]
    if not row["median_ns"]:
        return
    yield draw.ranked_kernels(row.get("kernels", ()))
    if roofs := row.get("roofs"):
        bandwidths = {"memory": roofs["memory_gbps"], "cache": roofs["cache_gbps"]}
        slopes = {f"{where} {format_rate(gbps)} GB/s": gbps for where, gbps in bandwidths.items()}
        dots = [draw.Dot.of(kernel, kernel.get("share")) for kernel in row["kernels"]]
        caption = f"Dots are kernels, sized by their share. The roof is {format_rate(roofs['gflops'])} GFLOP/s."
        yield draw.roofline(caption, dots, roofs["gflops"], slopes)
    yield from (_latency(row), _calls(row), _memory(row))
