"""The rows and the summary of a comparison, however its times were taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tilegauge.api.comparing.matching import match_kernels
from tilegauge.measure.change import Change, overall, regressed, verdict
from tilegauge.measure.rows import ratio_fields
from tilegauge.records.result import FAILED, Row

# Growth below these is the allocator's whim: a process' peak differs by some hundred KiB from run to run.
_MEMORY_SLACK_BYTES = {"peak_rss_bytes": 2 << 20, "device_peak_bytes": 64 << 10}
_MOSTLY_KERNELS = 0.6  # of a call's time
_DIFFERENCES = {
    "machine": ("cpu", "cores", "system", "host", "arch", "device"),
    "threads": ("threads",),
    "toolchain": ("iree_compiler", "iree_runtime", "compile_flags", "runtime_flags"),
    "method": ("kind", "target", "cold"),
}


def is_timed(row: Row | None) -> bool:
    return bool(row and row["median_ns"] and row["status"] not in FAILED)


def compared_row(a: Row | None, b: Row | None, change: Change | None, threshold: float) -> Row:
    """The usual keys describe B, and those that start with `base_` describe A."""
    known = b or a or {}
    row: Row = {"name": known["name"], **{key: known[key] for key in ("op", "config") if known.get(key)}}
    row |= {"status": known["status"], "reason": known["reason"], "base_status": a and a["status"]}
    row |= {"base_median_ns": a and a["median_ns"], "median_ns": b and b["median_ns"]}
    row |= {"samples_ns": b["samples_ns"] if b else [], "ratio": None, "ratio_low": None, "ratio_high": None}
    if not (a and b):
        return row | {"verdict": "vanished" if a else "appeared", "regression": False}
    row |= {f"base_{key}": a[key] for key in ("name", "config") if a.get(key) and a[key] != b.get(key)}
    if not change:
        broke, mended = (one["status"] in FAILED and other["status"] not in FAILED for one, other in ((b, a), (a, b)))
        outcome = "stopped verifying" if broke else "mended" if mended else "not timed"
        return row | {"verdict": outcome, "regression": broke, "base_reason": a["reason"]}
    row |= ratio_fields("ratio", change.ratio) | {"verdict": verdict(change.ratio, threshold)}
    if change.drift != 1:
        row["drift_ratio"] = float(f"{change.drift:.4g}")
    memory = compared_memory(a, b, threshold)
    row |= memory | {"regression": regressed(change.ratio, threshold) or memory.get("regression", False)}
    if a.get("kernels") and b.get("kernels"):
        row["kernels"] = _kernels(a, b, change.ratio.value)
    return row


def _growth(before: float, after: float, slack_bytes: float, threshold: float) -> str:
    moved = abs(after - before) > max(slack_bytes, threshold * before)
    return "same" if not moved else "larger" if after > before else "smaller"


def compared_memory(a: Mapping[str, Any], b: Mapping[str, Any], threshold: float) -> Row:
    row: Row = {}
    verdicts = set()
    for key, slack in _MEMORY_SLACK_BYTES.items():
        if (before := a.get(key)) is None or (after := b.get(key)) is None:
            continue
        row |= {f"base_{key}": before, key: after}
        found = _growth(before, after, slack, threshold)
        if key == "device_peak_bytes" and found != "same":
            # A call may start before the last one's buffers are back, so chance alone can double the pools' part.
            pools = [side.get("pool_peak_bytes") or 0 for side in (a, b)]
            by_chance = max(-min(pools), min(pools[1] - pools[0], min(pools)))
            found = found if found == _growth(before, after - by_chance, slack, threshold) else "cannot tell"
        verdicts.add(found)
    worst = next((word for word in ("larger", "cannot tell", "smaller", "same") if word in verdicts), None)
    return row | {"memory_verdict": worst, "regression": worst == "larger"} if worst else {}


def _kernel_ns(kernel: Row | None) -> float:
    """In one call of the model."""
    return float(kernel.get("total_ns") or (kernel.get("median_ns") or 0) * (kernel.get("calls") or 1)) if kernel else 0


def _kernels(a: Row, b: Row, ratio: float) -> list[Row]:
    """Those that changed most come first.

    Kernels are recorded in a run of their own, when the machine had another speed. Their shares hold all the same,
    so each side's kernels are scaled to add up to its time. Not so where most of a call is spent outside them.
    """
    totals = [sum(map(_kernel_ns, side["kernels"])) for side in (a, b)]
    scales = [1.0, 1.0]
    if all(total > _MOSTLY_KERNELS * side["median_ns"] for total, side in zip(totals, (a, b), strict=True)):
        scales = [a["median_ns"] / totals[0], a["median_ns"] * ratio / totals[1]]
    rows = []
    for before, after in match_kernels(a["kernels"], b["kernels"]):
        known = after or before or {}
        row = {"name": known["name"], "base_name": before and before["name"]}
        for prefix, kernel, scale in (("base_", before, scales[0]), ("", after, scales[1])):
            row[f"{prefix}calls"] = kernel.get("calls") or 1 if kernel else 0
            row[f"{prefix}total_ns"] = round(_kernel_ns(kernel) * scale)
        rows.append(row | ({"nodes": known["nodes"]} if known.get("nodes") else {}))
    return sorted(rows, key=lambda row: -abs(row["total_ns"] - row["base_total_ns"]))


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    """What else than the work may explain a change. Each side is its machine and its settings in one."""

    def shown(value: Any) -> str:
        return (" ".join(map(str, value)) if isinstance(value, list) else str(value)) or "none"

    warnings = []
    for topic, keys in _DIFFERENCES.items():
        changed = [key for key in keys if None not in (a.get(key), b.get(key)) and a[key] != b[key]]
        # A page gets passed around, and a host's name is nobody else's business.
        facts = [
            "another host" if key == "host" else f"{key} {shown(a[key])} in A, {shown(b[key])} in B" for key in changed
        ]
        if facts:
            warnings.append(f"the {topic} differ{'s' * (topic != 'threads')}: {'; '.join(facts)}")
    return warnings


def summarise(rows: Sequence[Row], changes: Sequence[Change], threshold: float, warnings: Sequence[str]) -> Row:
    def names(wanted: str) -> list[str]:
        return [row["name"] for row in rows if row["verdict"] == wanted]

    summary: Row = {"ratio": None, "ratio_low": None, "ratio_high": None, "verdict": "not timed"}
    if changes:
        mean = overall(changes)
        summary = ratio_fields("ratio", mean) | {"verdict": verdict(mean, threshold)}
    unchecked = [row["name"] for row in rows if (row["base_status"], row["status"]) == ("ok", "unverified")]
    return summary | {
        "verdicts": dict(Counter(row["verdict"] for row in rows)),
        "appeared": names("appeared"),
        "vanished": names("vanished"),
        "stopped_verifying": names("stopped verifying") + unchecked,
        "warnings": list(warnings),
    }
