"""A profile as text."""

from __future__ import annotations

from collections.abc import Iterator

from rich.text import Text

from tilegauge.core.units import format_bytes, format_ns, plural, printable
from tilegauge.records.result import Result, Row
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


def profile_facts(row: Row) -> Iterator[tuple[str, str]]:
    checked = f"agrees with {row['checked_against']}" if row["status"] == "ok" else row["reason"]
    yield "Answers", f"{row['status']}: {checked}"
    if row.get("inputs") == "made up":
        yield "Inputs", "made up from the signature; --input gives real ones"
    if row["median_ns"] is None:
        return

    def times(*keys: str) -> str:
        return ", ".join(f"{key} {format_ns(row[f'{key}_ns'])}" for key in keys)

    yield "Start", f"load {format_ns(row['load_ns'])}, first call {format_ns(row['first_call_ns'])}"
    calls = plural(row["calls"], "call") + ("" if row["steady"] else ", not steady")
    yield "Time", f"{times('median', 'mean', 'p90', 'p99')}, spread ±{row['spread']:.0%} ({calls})"
    if "peer_median_ns" in row:
        share = "{peer_percent:.0f}% of its speed ({peer_percent_low:.0f}% to {peer_percent_high:.0f}%)".format(**row)
        yield "Peer", f"ONNX Runtime takes {format_ns(row['peer_median_ns'])}; IREE runs at {share}"
    elif "peer_reason" in row:
        yield "Peer", f"ONNX Runtime failed: {row['peer_reason']}"
    for label, kind in (("Memory", "rss"), ("  anonymous", "anon")):
        sizes = {
            "peak": f"peak_{kind}_bytes",
            "average": f"avg_{kind}_bytes",
            "the interpreter's share": f"interpreter_{kind}_bytes",
        }
        if known := [f"{name} {format_bytes(row[key])}" for name, key in sizes.items() if row.get(key) is not None]:
            yield label, ", ".join(known)
    if row.get("device_peak_bytes") is not None:
        yield "  device", f"peak {format_bytes(row['device_peak_bytes'])}"
    yield "CPU", f"{row['cpu_percent']:.0f}%, where 100% is one core"
    if row["device"] == "torq":
        yield "NPU", "there is no counter to read" if row["npu_percent"] is None else f"{row['npu_percent']:.0f}%"
    if "kernels_reason" in row:
        yield "Kernels", f"unknown: {row['kernels_reason']}"


def rest_note(rest: list[Row], where: str) -> str:
    share = sum(kernel["share"] for kernel in rest)
    return f"{plural(len(rest), 'more kernel')} {'take' if rest[1:] else 'takes'} {share:.1%}; {where} has all."


def _kernel_notes(row: Row, most: int) -> Iterator[str]:
    kernels = row["kernels"]
    if rest := kernels[most:]:
        yield rest_note(rest, "the JSON")
    total_ns = sum(kernel["total_ns"] for kernel in kernels)
    total = f"The kernels add up to {format_ns(total_ns)} a call, in a run of their own"
    traced = sum(kernel["share"] for kernel in kernels if kernel.get("nodes"))
    yield f"{total}; {traced:.1%} of that is traced to the source." if traced else f"{total}."
    if roofs := row.get("roofs"):
        rates = {key: format_rate(value) for key, value in roofs.items()}
        yield "Roofs: {gflops} GFLOP/s in f32; {cache_gbps} GB/s from cache, {memory_gbps} from memory.".format(**rates)


def kernel_table(row: Row, most: int) -> Table:
    kernels = [
        kernel | ({"roof": f"{kernel['roof_percent']:.0f}% {kernel['bound']:<7}"} if "bound" in kernel else {})
        for kernel in row["kernels"][:most]
    ]
    return table_of(_KERNEL_COLUMNS, kernels, list(_kernel_notes(row, most)))


def profile_text(result: Result) -> Text:
    (row,) = result.results
    where = "Torq's simulator, whose times say nothing of an NPU's" if row.get("simulated") else row["device"]
    threads = f", {plural(result.settings['threads'], 'thread')}" * (row["device"] == "local-task")  # type: ignore[arg-type]
    text = Text()
    text.append(printable(f"{row['path']}: {row.get('function', 'not run')} on {where}{threads}"), "bold")
    text.append("\n" + "".join(f"\n{label:<13}{printable(fact)}" for label, fact in profile_facts(row)))
    if row["kernels"]:
        text.append("\n\n")
        text.append(table_text(kernel_table(row, KERNELS_SHOWN)))
    if row.get("next_steps"):
        text.append("\n\nNext", "bold")
        text.append("".join(f"\n- {printable(step)}" for step in row["next_steps"]))
    return text
