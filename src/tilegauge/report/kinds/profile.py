"""A model: how long a call takes, where that goes, and its memory."""

import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import PurePath

from tilegauge.core.tables import ShownTable, table_of
from tilegauge.core.units import format_bytes, format_ns, format_rate, plural
from tilegauge.measure.stats import quantile
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import DispatchRow, ProfileRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.account import Account, Exhibit, Fact, Facts, Figure, stopped
from tilegauge.report.answers import answers, reproducer_note, with_doubt
from tilegauge.report.charts import Bars, Chart, Key, Lane, Mark, Plot
from tilegauge.report.kinds.cases import case_tables
from tilegauge.report.kinds.causes import best_remedies, cause_exhibits, cause_tables
from tilegauge.report.kinds.nodes import node_chart, node_table
from tilegauge.report.peers import FRAMEWORKS, peer_figure, peer_gaps, peer_name, peer_speed

_HISTOGRAM_BINS = 50
_MOST_EXPLAINED = 3  # kernels
_NEAR_THE_ROOF_PERCENT = 80
_SHORT_CALL_NS = 200_000  # under this, IREE's own cost of a call can be most of it


def _headline(row: ProfileRow) -> tuple[str, str]:
    name = row["name"]
    if row["status"] == "wrong":
        where = f", first at {row['first_wrong_node']}" if "first_wrong_node" in row else ""
        return f"{name} gives a wrong answer{where}", "bad"
    if row["status"] in FAILED:
        return f"{name} did not run{' to the end' if row['median_ns'] else ''}: {row['status']}", "bad"
    if not row["median_ns"]:
        return f"{name} was compiled, and not run", ""
    peer = f", at {row['peer_percent']:.0f}% of {peer_name(row)}'s speed" if row.get("peer_percent") else ""
    return with_doubt(f"{name} takes {format_ns(row['median_ns'])} a call{peer}", "", [row])


def _roof(kernel: DispatchRow) -> str:
    percent = kernel.get("roof_percent", 0)
    return f"{percent:.0f}%" if percent >= 1 else "under 1%"


def _slowest(row: ProfileRow, kernels: Sequence[DispatchRow]) -> tuple[str, DispatchRow]:
    """Returns a clause on what is slowest and how far that is from the peer and the roof, and the kernel meant."""
    kernel = kernels[0]
    if nodes := row.get("nodes"):
        node = max(nodes, key=lambda node: node["median_ns"])
        clause = f"The slowest node is {node['name']} ({node['op']}), at {format_ns(node['median_ns'])}"
        if "peer_ns" in node:
            clause += f" to {peer_name(row)}'s {format_ns(node['peer_ns'])}"
        own = next((one for one in kernels if node["name"] in one.get("nodes", ())), None)
        if own:
            kernel = own
            others = len(own.get("nodes", ())) - 1 if own.get("calls", 1) > 1 else 0
            whose = f"the kernel that it shares with {plural(others, 'other')}" if others else "its kernel"
            clause += f"; {whose}, {own['name']},"
        else:
            clause += f"; the slowest kernel, {kernel['name']},"
    else:
        origin = draw.origin(kernel)
        clause = f"The slowest kernel, {kernel['name']}{f' ({origin})' if origin else ''},"
    clause += f" takes {kernel.get('share', 0):.0%} of the kernel time"
    if "bound" in kernel:
        clause += f" at {_roof(kernel)} of the {kernel['bound']} roof"
    return clause, kernel


def _opening(row: ProfileRow) -> tuple[str, list[str]]:
    """Returns what is slowest and what to try, and the steps that are left after that."""
    steps = row.get("next_steps", [])
    if row["status"] == "compile_failed":
        return "", ["`tilegauge reduce` with the same flags and `-o DIR` cuts it down to a report to file."]
    if row["status"] in FAILED:
        return "", [note for note in (reproducer_note(row), *steps) if note]
    if not (row.get("kernels") and row["median_ns"]):
        return "", steps
    clause, kernel = _slowest(row, row["kernels"])
    if kernel.get("causes") and "remedies" not in kernel and not row.get("causes"):
        deeper = f"`--kernel {shlex.quote(kernel['name'])}` shows its hot loop"
        has_source = "nodes" in kernel and not row.get("path", "").endswith(".vmfb")  # that of a folder does
        steps = [f"{deeper}, and times remedies.", *steps] if has_source else [*steps, f"{deeper}."]
    steps = [*best_remedies(row["kernels"]), *steps]
    if causes := row.get("causes") or kernel.get("causes"):
        return " ".join([f"{clause}.", causes[0]["message"], *steps[:1]]), steps[1:]
    if steps:
        return f"{clause}. {steps[0]}", steps[1:]
    if kernel.get("roof_percent", 0) >= _NEAR_THE_ROOF_PERCENT:
        return f"{clause}, so little is left to gain in it.", []
    if row["device"] == "torq":  # whose compiler has nothing to tune
        return f"{clause}.", []
    kernels_ns = sum(one.get("total_ns", 0) for one in row["kernels"])
    if 0 < 3 * kernels_ns < time_ns(row) < _SHORT_CALL_NS:
        return f"{clause}. The kernels take only {format_ns(kernels_ns)} of the call, so tuning can gain little.", []
    return f"{clause}; try `tilegauge tune` on the model's source.", []


def _speed(row: ProfileRow) -> Iterator[str]:
    if not row["median_ns"]:
        return
    if row.get("simulated"):
        yield "It ran on Torq's simulator, whose times say nothing of an NPU's."
    times_ns = {
        "Median": row["median_ns"],
        "mean": row.get("mean_ns"),
        "p90": row.get("p90_ns"),
        "p99": row.get("p99_ns"),
    }
    times = [f"{name} {format_ns(ns)}" for name, ns in times_ns.items() if ns]
    if "spread" in row:
        times.append(f"spread ±{row['spread']:.0%}")
    calls = plural(row.get("calls", len(row["samples_ns"])), "call")
    yield f"{', '.join(times)} ({calls}{'' if row.get('steady', True) else ', not steady'})."
    yield from peer_speed([row])
    if len(kernels := row.get("kernels", [])) > 2:
        shares = list(accumulate(kernel.get("share", 0) for kernel in kernels))
        count = 1 + sum(share < 0.5 for share in shares[:-1])
        who = f"{count} of its {len(kernels)} kernels {'take' if count > 1 else 'takes'}"
        yield f"{who} {shares[count - 1]:.0%} of the kernel time."


def _unmeasured(row: ProfileRow) -> Iterator[str]:
    yield from peer_gaps([row])
    if "causes_reason" in row:
        yield row["causes_reason"]
    if not row["median_ns"]:
        return
    framework = next((name for label, name in FRAMEWORKS.items() if label in row.get("checked_against", "")), "")
    if framework and "peer" not in row:
        yield f"{framework} was not timed; `--peer` does that."
    if "nodes_reason" in row:
        yield stopped(f"{peer_name(row)} was not timed by node: {row['nodes_reason']}")
    if "kernels_reason" in row:
        yield stopped(f"The kernels are unknown: {row['kernels_reason']}")
    elif kernels := row.get("kernels"):
        if not any("nodes" in kernel or "flops" in kernel for kernel in kernels):
            yield "No roofs: a compiled module does not say how much work its kernels do."
        elif all(kernel.get("flops") is None for kernel in kernels):
            yield "No roofs: work is not counted where sizes are open, nor for ops such as scans and sorts."
        elif row.get("crowded") and not row.get("roofs"):
            yield "No roofs: the host was too busy to measure them."
    if row["device"] == "torq" and row.get("npu_percent") is None:
        yield "The NPU's load is unknown: there is no counter to read."


def _run_facts(row: ProfileRow) -> Iterator[Fact]:
    # A page gets passed around, and the folders above the file are nobody else's business.
    yield Fact("Model", [f"{PurePath(row.get('path', row['name'])).name}: {row.get('function')} on {row['device']}"])
    if "compile_ns" in row and "module_bytes" in row:
        count = f", with {plural(row['dispatch_count'], 'dispatch')}" if "dispatch_count" in row else ""
        yield Fact(
            "Build", [f"compiled in {format_ns(row['compile_ns'])} to {format_bytes(row['module_bytes'])}{count}"]
        )
    if "load_ns" in row and "first_call_ns" in row:
        yield Fact("Start", [f"load {format_ns(row['load_ns'])}, first call {format_ns(row['first_call_ns'])}"])
    resident = row.get("peak_rss_bytes"), row.get("avg_rss_bytes"), row.get("interpreter_rss_bytes")
    anonymous = row.get("peak_anon_bytes"), row.get("avg_anon_bytes"), row.get("interpreter_anon_bytes")
    device, memory = (row.get("device_peak_bytes"), None, None), []
    for label, sizes in (("resident", resident), ("anonymous", anonymous), ("device", device)):
        named = zip(("peak", "average", "the interpreter's share"), sizes, strict=True)
        if known := [f"{name} {format_bytes(size)}" for name, size in named if size is not None]:
            memory.append(f"{label}: {', '.join(known)}")
    if memory:
        yield Fact("Memory", memory)
    if row.get("cpu_percent") is not None:
        yield Fact("CPU", [f"{row['cpu_percent']:.0f}%, where 100% is one core"])
    if row.get("npu_percent") is not None:
        yield Fact("NPU", [f"{row['npu_percent']:.0f}%"])


def _dispatch_notes(row: ProfileRow) -> Iterator[str]:
    kernels = row.get("kernels", [])
    total_ns = sum(kernel.get("total_ns", 0) for kernel in kernels)
    total = f"The kernels add up to {format_ns(total_ns)} a call, in a run of their own"
    traced = sum(kernel.get("share", 0) for kernel in kernels if kernel.get("nodes"))
    yield f"{total}; {traced:.1%} of that is traced to the source." if traced else f"{total}."
    if roofs := row.get("roofs"):
        gflops, cache, memory = map(format_rate, (roofs["gflops"], roofs["cache_gbps"], roofs["memory_gbps"]))
        integers = f" and {format_rate(roofs['integer_gops'])} in int8" if "integer_gops" in roofs else ""
        half = f", {format_rate(roofs['half_gflops'])} in f16" if "half_gflops" in roofs else ""
        yield f"Roofs: {gflops} GFLOP/s in f32{half}{integers}; {cache} GB/s from cache, {memory} from memory."


def _dispatch_table(row: ProfileRow) -> ShownTable:
    kernels = [
        {**kernel, "roof": f"{kernel.get('roof_percent', 0):.0f}% {kernel['bound']:<7}" if "bound" in kernel else None}
        for kernel in row.get("kernels", ())
    ]
    return table_of("Kernels", columns.PROFILED_DISPATCHES, kernels, _dispatch_notes(row), draw.MOST_KERNELS)


def _exhibits(row: ProfileRow) -> Iterator[Exhibit]:
    yield from cause_tables(row, _MOST_EXPLAINED)
    if not row["median_ns"]:
        return
    yield from case_tables(row)
    if row.get("kernels"):
        yield _dispatch_table(row)
    if row.get("nodes"):
        yield node_table(row)
    yield Facts("The run", list(_run_facts(row)))


def _figures(row: ProfileRow) -> Iterator[Figure]:
    if row["median_ns"]:
        yield Figure(
            "Median", format_ns(row["median_ns"]), f"p99 {format_ns(row['p99_ns'])}" if "p99_ns" in row else ""
        )
    yield from peer_figure([row])
    if peak := row.get("peak_rss_bytes"):
        yield Figure("Peak memory", format_bytes(peak), "of the whole process")
    if load := row.get("cpu_percent"):
        yield Figure("CPU", f"{load:.0f}%", "100% is one core")


def account(result: Result[ProfileRow]) -> Account:
    row = result.results[0]
    headline, tone = _headline(row)
    summary, next_steps = _opening(row)
    return Account(
        title="Profile",
        headline=headline,
        tone=tone,
        summary=summary,
        answers=answers([row]),
        speed=list(_speed(row)),
        unmeasured=list(_unmeasured(row)),
        next_steps=next_steps,
        explanations=list(cause_exhibits(row, most=_MOST_EXPLAINED)),
        figures=list(_figures(row)),
        charts=partial(_charts, row),
        exhibits=list(_exhibits(row)),
    )


def _latency(row: ProfileRow) -> Chart | None:
    if not (samples := row["samples_ns"]):
        return None
    # A few stalls would squeeze all other calls into one bar.
    limit = max(quantile(samples, 0.99), 1.5 * time_ns(row))
    unit, size = draw.time_unit([time_ns(row)])
    shown = [sample / size for sample in samples if sample <= limit]
    count = min(_HISTOGRAM_BINS, 8 + len(shown) // 4)
    bins = {"type": "histogram", "x": shown, "nbinsx": count, "marker": {"color": draw.colour(0)}}
    marks = [draw.guide("x", time_ns(row) / size, "series1", "solid"), draw.guide("x", quantile(samples, 0.9) / size)]
    legend = [Key("median", "series1", "solid"), Key("p90", draw.GREY, "dot")]
    layout = {"xaxis": draw.axis(f"one call ({unit})"), "yaxis": draw.axis("calls"), "shapes": marks, "bargap": 0.08}
    caption = f"{plural(len(samples), 'timed call')}."
    if len(shown) < len(samples):
        caption += f" {plural(len(samples) - len(shown), 'slower one')} left out, of up to {format_ns(max(samples))}."
    return Plot("Latency distribution", caption, [bins], layout, legend)


def _calls(row: ProfileRow) -> Chart | None:
    if len(samples := row["samples_ns"]) < 2:
        return None
    unit, size = draw.time_unit([time_ns(row)])
    numbers = range(1, len(samples) + 1)
    dots = draw.points(numbers, [ns / size for ns in samples], list(map(format_ns, samples)), draw.colour(0))
    layout = {"xaxis": draw.axis("sample"), "yaxis": draw.axis(f"one call ({unit})", rangemode="tozero")}
    return Plot("Calls in order", "Steps and slopes are the machine's drift.", [dots], layout)


def _memory(row: ProfileRow) -> Chart | None:
    """Draws the memory over time, or bars of its summary for a run that has no series of readings."""
    caption = "The whole process, read every millisecond during some more calls."
    readings = row.get("memory_series_bytes", ())
    peak, interpreter = row.get("peak_rss_bytes"), row.get("interpreter_rss_bytes")
    marks = {"peak": peak, "interpreter alone": interpreter}
    if chart := draw.memory_over_time(caption, readings, ("resident", "anonymous"), marks):
        return chart
    levels = {"interpreter alone": interpreter, "average": row.get("avg_rss_bytes"), "peak": peak}
    lanes = [Lane(name, [Mark(format_bytes(size), draw.colour(0), size)]) for name, size in levels.items() if size]
    return Bars("Memory", "Resident, of the whole process.", lanes) if lanes else None


def _charts(row: ProfileRow) -> Iterator[Chart | None]:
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
        yield draw.roofline(caption, row.get("kernels", ()), highest, slopes)
    yield from (_latency(row), _calls(row), _memory(row))
