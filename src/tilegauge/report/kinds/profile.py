"""A model: how long a call takes, where that goes, and its memory."""

from collections.abc import Iterator
from itertools import accumulate

from tilegauge.core.tables import Table, table_of
from tilegauge.core.units import format_bytes, format_ns, format_rate, plural
from tilegauge.measure.stats import quantile
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import Error, ProfileRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.bench import peer_figure
from tilegauge.report.kinds.cases import case_tables
from tilegauge.report.kinds.nodes import node_chart, node_table, wrong_node_note
from tilegauge.report.view import Figure, View

_HISTOGRAM_BINS = 50
_FRAMEWORKS = {"onnxruntime": "ONNX Runtime", "pytorch": "PyTorch", "jax": "JAX", "litert": "LiteRT"}


def _memory_facts(row: ProfileRow) -> Iterator[tuple[str, str]]:
    resident = row.get("peak_rss_bytes"), row.get("avg_rss_bytes"), row.get("interpreter_rss_bytes")
    anonymous = row.get("peak_anon_bytes"), row.get("avg_anon_bytes"), row.get("interpreter_anon_bytes")
    for label, sizes in (("Memory", resident), ("  anonymous", anonymous)):
        named = zip(("peak", "average", "the interpreter's share"), sizes, strict=True)
        if known := [f"{name} {format_bytes(size)}" for name, size in named if size is not None]:
            yield label, ", ".join(known)
    if (peak := row.get("device_peak_bytes")) is not None:
        yield "  device", f"peak {format_bytes(peak)}"


def error_note(row: Error) -> str:
    """Returns the error that was measured and its bound, in brackets; nothing where the answer had to be exact."""
    if not row.get("error_bound"):
        return ""
    form = "{:.2%} in the norm" if row["error_kind"] == "norm" else "{:.2g}"
    return f" (off by {form.format(row['error'])}; {form.format(row['error_bound'])} allowed)"


def profile_facts(row: ProfileRow) -> Iterator[tuple[str, str]]:
    checked = f"agrees with {row['checked_against']}{error_note(row)}" if row["status"] == "ok" else row["reason"]
    yield "Answers", f"{row['status']}: {checked}"
    if "first_wrong_node" in row and "reproducer" in row:
        yield "Wrong node", f"{row['first_wrong_node']}; {wrong_node_note(row)}"
    if row.get("inputs") == "made up":
        yield "Inputs", "made up from the signature; --case or --input gives real ones"
    if row["median_ns"] is None:
        return
    yield "Start", f"load {format_ns(row['load_ns'])}, first call {format_ns(row['first_call_ns'])}"
    calls = plural(row["calls"], "call") + ("" if row["steady"] else ", not steady")
    times_ns = {"median": row["median_ns"], "mean": row["mean_ns"], "p90": row["p90_ns"], "p99": row["p99_ns"]}
    times = ", ".join(f"{name} {format_ns(ns)}" for name, ns in times_ns.items())
    yield "Time", f"{times}, spread ±{row['spread']:.0%} ({calls})"
    framework, space, where = row.get("peer", "").partition(" ")
    peer = _FRAMEWORKS.get(framework, framework) + space + where
    if "peer_median_ns" in row and row["peer_percent"] is None:
        yield "Peer", f"{peer} ran, but the host was too busy for a fair race"
    elif "peer_median_ns" in row:
        interval = f"{row['peer_percent_low']:.0f}% to {row['peer_percent_high']:.0f}%"
        share = f"{row['peer_percent']:.0f}% of its speed ({interval})"
        yield "Peer", f"{peer} takes {format_ns(row['peer_median_ns'])}; IREE runs at {share}"
    elif "peer_reason" in row:
        yield "Peer", f"{peer} failed: {row['peer_reason']}"
    yield from _memory_facts(row)
    yield "CPU", f"{row['cpu_percent']:.0f}%, where 100% is one core"
    if row["device"] == "torq":
        yield "NPU", "there is no counter to read" if row["npu_percent"] is None else f"{row['npu_percent']:.0f}%"
    if "kernels_reason" in row:
        yield "Kernels", f"unknown: {row['kernels_reason']}"


def _dispatch_notes(row: ProfileRow) -> Iterator[str]:
    kernels = row["kernels"]
    total_ns = sum(kernel["total_ns"] for kernel in kernels)
    total = f"The kernels add up to {format_ns(total_ns)} a call, in a run of their own"
    traced = sum(kernel["share"] for kernel in kernels if kernel.get("nodes"))
    yield f"{total}; {traced:.1%} of that is traced to the source." if traced else f"{total}."
    if roofs := row.get("roofs"):
        gflops, cache, memory = map(format_rate, (roofs["gflops"], roofs["cache_gbps"], roofs["memory_gbps"]))
        integers = f" and {format_rate(roofs['integer_gops'])} in int8" if "integer_gops" in roofs else ""
        half = f", {format_rate(roofs['half_gflops'])} in f16" if "half_gflops" in roofs else ""
        yield f"Roofs: {gflops} GFLOP/s in f32{half}{integers}; {cache} GB/s from cache, {memory} from memory."


def dispatch_table(row: ProfileRow) -> Table:
    kernels = [
        {**kernel, "roof": f"{kernel['roof_percent']:.0f}% {kernel['bound']:<7}" if "bound" in kernel else None}
        for kernel in row["kernels"]
    ]
    return table_of("Kernels", columns.PROFILED_DISPATCHES, kernels, _dispatch_notes(row), in_terminal=12)


def view(result: Result[ProfileRow]) -> View:
    row = result.results[0]
    facts = [
        {"what": what.strip() if what[0] != " " else f"Memory, {what.strip()}", "fact": fact}
        for what, fact in profile_facts(row)
    ]
    tables = [*case_tables(row), table_of("The run", columns.FACTS, facts)]
    if not row["median_ns"]:
        return View("Profile", f"{row['name']} did not run: {row['status']}", "bad", [row["reason"]], [], tables)
    finding, details = f"{row['name']} takes {format_ns(row['median_ns'])} a call", list(row.get("next_steps", ()))
    if row.get("nodes"):
        tables.insert(0, node_table(row))
    if kernels := row.get("kernels"):
        tables.insert(0, dispatch_table(row))
        if kernels[1:]:
            shares = list(accumulate(kernel["share"] for kernel in kernels))
            count = 1 + sum(share < 0.5 for share in shares[:-1])
            who = f"{count} of its {len(kernels)} kernels {'do' if count > 1 else 'does'}"
            finding += f", and {who} {shares[count - 1]:.0%} of the work"
    if row["status"] in FAILED:
        where = f", first at {row['first_wrong_node']}" if "first_wrong_node" in row else ""
        finding, details = f"{row['name']} gives a wrong answer{where}", [row["reason"], f"{finding}."]
    if row.get("simulated"):
        details.insert(0, "It ran on Torq's simulator, whose times say nothing of an NPU's.")
    checked = f"agree with {row.get('checked_against')}" if row["status"] == "ok" else ""
    figures = [Figure("Median", format_ns(row["median_ns"]), f"p99 {format_ns(row['p99_ns'])}"), *peer_figure([row])]
    if peak := row.get("peak_rss_bytes"):
        figures.append(Figure("Peak memory", format_bytes(peak), "of the whole process"))
    figures.append(Figure("CPU", f"{row['cpu_percent']:.0f}%", "100% is one core"))
    figures.append(Figure("Answers", row["status"], checked))
    return View("Profile", finding, "bad" if row["status"] in FAILED else "", details, figures, tables)


def _latency(row: ProfileRow) -> Chart | None:
    if not (samples := row["samples_ns"]):
        return None
    # A few stalls would squeeze all other calls into one bar.
    limit = max(quantile(samples, 0.99), 1.5 * time_ns(row))
    unit, size = draw.time_unit([time_ns(row)])
    shown = [sample / size for sample in samples if sample <= limit]
    count = min(_HISTOGRAM_BINS, 8 + len(shown) // 4)
    bins = {"type": "histogram", "x": shown, "nbinsx": count, "marker": {"color": draw.colour(0)}, "showlegend": False}
    marks = [draw.guide("x", time_ns(row) / size, "$text", "solid", "median")]
    if row.get("p90_ns"):
        marks.append(draw.guide("x", row["p90_ns"] / size, name="p90"))
    layout = {"xaxis": draw.axis(f"one call ({unit})"), "yaxis": draw.axis("calls"), "shapes": marks, "bargap": 0.08}
    caption = f"{plural(len(samples), 'timed call')}."
    if len(shown) < len(samples):
        caption += f" {plural(len(samples) - len(shown), 'slower one')} left out, of up to {format_ns(max(samples))}."
    return Chart("Latency distribution", caption, [bins], layout | {"showlegend": True})


def _calls(row: ProfileRow) -> Chart | None:
    if len(samples := row["samples_ns"]) < 2:
        return None
    unit, size = draw.time_unit([time_ns(row)])
    numbers = range(1, len(samples) + 1)
    dots = draw.points(numbers, [ns / size for ns in samples], list(map(format_ns, samples)), draw.colour(0))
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
    yield draw.ranked_dispatches(row.get("kernels", ()))
    yield node_chart(row)
    if roofs := row.get("roofs"):
        bandwidths = {"memory": roofs["memory_gbps"], "cache": roofs["cache_gbps"]}
        slopes = {f"{where} {format_rate(gbps)} GB/s": gbps for where, gbps in bandwidths.items()}
        caption = f"Dots are kernels, sized by their share. The roof is {format_rate(roofs['gflops'])} GFLOP/s."
        highest = max(roofs["gflops"], roofs.get("half_gflops", 0), roofs.get("integer_gops", 0))
        if highest > roofs["gflops"]:
            caption += f" The one drawn is that for narrow types, {format_rate(highest)}."
        yield draw.roofline(caption, row["kernels"], highest, slopes)
    yield from (_latency(row), _calls(row), _memory(row))
