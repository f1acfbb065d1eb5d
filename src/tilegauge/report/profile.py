"""A profile as text."""

from collections.abc import Iterator

from rich.text import Text

from tilegauge.core.units import format_bytes, format_ns, plural, printable
from tilegauge.records.result import Result
from tilegauge.records.schema import DispatchRow, ProfileRow
from tilegauge.report.tables import Column, Table, format_rate, table_of
from tilegauge.report.terminal import table_text

KERNELS_SHOWN = 12


def nodes_text(names: list[str]) -> str:
    return ", ".join(names[:1]) + (f" and {len(names) - 1} more" if names[1:] else "")


_KERNEL_COLUMNS = [
    Column("share", "share", "{:.1%}".format),
    Column("calls", "calls"),
    Column("each", "median_ns", format_ns),
    Column("threads", "threads_used", "{:.1f}".format),
    Column("on NPU", "npu_share", "{:.0%}".format),
    Column("GFLOP/s", "gflops", format_rate),
    Column("bytes", "bytes", format_bytes),
    Column("of roof", "roof", order="roof_percent"),
    Column("kernel", "name", numeric=False),
    Column("from", "nodes", nodes_text, numeric=False),
]


def _memory_facts(row: ProfileRow) -> Iterator[tuple[str, str]]:
    resident = row.get("peak_rss_bytes"), row.get("avg_rss_bytes"), row.get("interpreter_rss_bytes")
    anonymous = row.get("peak_anon_bytes"), row.get("avg_anon_bytes"), row.get("interpreter_anon_bytes")
    for label, sizes in (("Memory", resident), ("  anonymous", anonymous)):
        named = zip(("peak", "average", "the interpreter's share"), sizes, strict=True)
        if known := [f"{name} {format_bytes(size)}" for name, size in named if size is not None]:
            yield label, ", ".join(known)
    if (peak := row.get("device_peak_bytes")) is not None:
        yield "  device", f"peak {format_bytes(peak)}"


def profile_facts(row: ProfileRow) -> Iterator[tuple[str, str]]:
    checked = f"agrees with {row['checked_against']}" if row["status"] == "ok" else row["reason"]
    yield "Answers", f"{row['status']}: {checked}"
    if row.get("inputs") == "made up":
        yield "Inputs", "made up from the signature; --input gives real ones"
    if row["median_ns"] is None:
        return
    yield "Start", f"load {format_ns(row['load_ns'])}, first call {format_ns(row['first_call_ns'])}"
    calls = plural(row["calls"], "call") + ("" if row["steady"] else ", not steady")
    times_ns = {"median": row["median_ns"], "mean": row["mean_ns"], "p90": row["p90_ns"], "p99": row["p99_ns"]}
    times = ", ".join(f"{name} {format_ns(ns)}" for name, ns in times_ns.items())
    yield "Time", f"{times}, spread ±{row['spread']:.0%} ({calls})"
    if "peer_median_ns" in row:
        interval = f"{row['peer_percent_low']:.0f}% to {row['peer_percent_high']:.0f}%"
        share = f"{row['peer_percent']:.0f}% of its speed ({interval})"
        yield "Peer", f"ONNX Runtime takes {format_ns(row['peer_median_ns'])}; IREE runs at {share}"
    elif "peer_reason" in row:
        yield "Peer", f"ONNX Runtime failed: {row['peer_reason']}"
    yield from _memory_facts(row)
    yield "CPU", f"{row['cpu_percent']:.0f}%, where 100% is one core"
    if row["device"] == "torq":
        yield "NPU", "there is no counter to read" if row["npu_percent"] is None else f"{row['npu_percent']:.0f}%"
    if "kernels_reason" in row:
        yield "Kernels", f"unknown: {row['kernels_reason']}"


def rest_note(rest: list[DispatchRow], where: str) -> str:
    share = sum(kernel["share"] for kernel in rest)
    return f"{plural(len(rest), 'more kernel')} {'take' if rest[1:] else 'takes'} {share:.1%}; {where} has all."


def _kernel_notes(row: ProfileRow, most: int) -> Iterator[str]:
    kernels = row["kernels"]
    if rest := kernels[most:]:
        yield rest_note(rest, "the JSON")
    total_ns = sum(kernel["total_ns"] for kernel in kernels)
    total = f"The kernels add up to {format_ns(total_ns)} a call, in a run of their own"
    traced = sum(kernel["share"] for kernel in kernels if kernel.get("nodes"))
    yield f"{total}; {traced:.1%} of that is traced to the source." if traced else f"{total}."
    if roofs := row.get("roofs"):
        gflops, cache, memory = map(format_rate, (roofs["gflops"], roofs["cache_gbps"], roofs["memory_gbps"]))
        yield f"Roofs: {gflops} GFLOP/s in f32; {cache} GB/s from cache, {memory} from memory."


def kernel_table(row: ProfileRow, most: int) -> Table:
    kernels = [
        {**kernel, "roof": f"{kernel['roof_percent']:.0f}% {kernel['bound']:<7}" if "bound" in kernel else None}
        for kernel in row["kernels"][:most]
    ]
    return table_of(_KERNEL_COLUMNS, kernels, list(_kernel_notes(row, most)))


def profile_text(result: Result[ProfileRow]) -> Text:
    (row,) = result.results
    where = "Torq's simulator, whose times say nothing of an NPU's" if row.get("simulated") else row["device"]
    threads = result.settings.get("threads")
    if threads and row["device"] == "local-task":
        where += f", {plural(threads, 'thread')}"
    text = Text()
    text.append(printable(f"{row['path']}: {row.get('function', 'not run')} on {where}"), "bold")
    text.append("\n" + "".join(f"\n{label:<13}{printable(fact)}" for label, fact in profile_facts(row)))
    if row["kernels"]:
        text.append("\n\n")
        text.append(table_text(kernel_table(row, KERNELS_SHOWN)))
    if row.get("next_steps"):
        text.append("\n\nNext", "bold")
        text.append("".join(f"\n- {printable(step)}" for step in row["next_steps"]))
    return text
