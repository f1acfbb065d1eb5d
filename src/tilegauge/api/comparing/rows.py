"""The rows and the summary of a comparison, however its times were taken."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

from tilegauge.measure.change import Change, overall, regressed, verdict
from tilegauge.measure.kernel_changes import kernel_changes
from tilegauge.measure.rows import rounded
from tilegauge.measure.stats import Estimate
from tilegauge.records.result import FAILED
from tilegauge.records.schema import (
    BuildFields,
    CaseRow,
    CompareRow,
    MemoryChange,
    MemoryFields,
    RatioFields,
    SideRow,
    Summary,
    time_ns,
)

# Growth below these is the allocator's whim: a process' peak differs by some hundred KiB from run to run.
_PROCESS_SLACK_BYTES, _DEVICE_SLACK_BYTES = 2 << 20, 64 << 10
NOT_TIMED: RatioFields = {"ratio": None, "ratio_low": None, "ratio_high": None, "verdict": "not timed"}
_DIFFERENCES = {
    "the machine differs": ("cpu", "cores", "system", "host", "arch", "device"),
    "the threads differ": ("threads",),
    "the toolchain differs": ("iree_compiler", "iree_runtime", "compile_flags", "runtime_flags"),
    "the method differs": ("kind", "target", "cold"),
}


def is_timed(row: SideRow | None) -> bool:
    return bool(row and row["median_ns"] and row["status"] not in FAILED)


def judged(ratio: Estimate, threshold: float) -> RatioFields:
    value, low, high = rounded(ratio)
    return {"ratio": value, "ratio_low": low, "ratio_high": high, "verdict": verdict(ratio, threshold)}


def _side_by_side(a: SideRow | None, b: SideRow | None) -> CompareRow:
    known = b or a
    assert known
    row: CompareRow = {
        "name": known["name"],
        "status": known["status"],
        "reason": known["reason"],
        "base_status": a["status"] if a else None,
        "base_median_ns": a["median_ns"] if a else None,
        "median_ns": b["median_ns"] if b else None,
        "samples_ns": b["samples_ns"] if b else [],
        **NOT_TIMED,
        "regression": False,
        "regressed_in": [],
    }
    if "error" in known and "error_bound" in known and "error_kind" in known:
        row |= {"error": known["error"], "error_bound": known["error_bound"], "error_kind": known["error_kind"]}
    if known.get("op"):
        row["op"] = known["op"]
    if known.get("checked_against"):
        row["checked_against"] = known["checked_against"]
    if known.get("inputs"):
        row["inputs"] = known["inputs"]
    if known.get("config"):
        row["config"] = known["config"]
    for side, prefix in ((a, "base_"), (b, "")):
        figures = {prefix + key: value for key, value in (side or {}).items() if key in BuildFields.__annotations__}
        row.update(cast(CompareRow, figures))
    if a and a["name"] != known["name"]:
        row["base_name"] = a["name"]
    if a and a.get("config") and a["config"] != known.get("config"):
        row["base_config"] = a["config"]
    return row


def note_regression(row: CompareRow, what: str) -> None:
    row["regression"] = True
    row["regressed_in"] = list(dict.fromkeys([*row.get("regressed_in", ()), what]))


def compared_row(a: SideRow | None, b: SideRow | None, change: Change | None, threshold: float) -> CompareRow:
    """Joins the rows of A and B, of which one may be missing. There is a `change` if both were timed."""
    row = _side_by_side(a, b)
    if not (a and b):
        row["verdict"] = "vanished" if a else "appeared"
        return row
    if (a["status"], b["status"]) == ("ok", "unverified"):
        note_regression(row, "check")
    if not change:
        row["base_reason"] = a["reason"]
        if b["status"] in FAILED and a["status"] not in FAILED:
            row["verdict"] = "stopped verifying"
            note_regression(row, "answers")
        elif a["status"] in FAILED and b["status"] not in FAILED:
            row["verdict"] = "mended"
    else:
        row.update(judged(change.ratio, threshold))
        if change.drift != 1:
            row["drift_ratio"] = float(f"{change.drift:.4g}")
        if regressed(change.ratio, threshold):
            note_regression(row, "time")
        row.update(compared_memory(a, b, threshold))
        if row.get("memory_verdict") == "larger":
            note_regression(row, "memory")
        if "kernels" in a or "kernels" in b:
            _add_kernels(row, a, b)
    return row


def _add_kernels(row: CompareRow, a: SideRow, b: SideRow) -> None:
    if a.get("kernels") and b.get("kernels"):
        changes = kernel_changes(a["kernels"], b["kernels"], time_ns(a), time_ns(b))
        row["kernels"] = changes.rows
        row.update(changes.between)
    reasons = []
    for letter, side in (("A", a), ("B", b)):
        if not any("median_ns" in kernel for kernel in side.get("kernels", ())):
            reasons.append(f"in {letter}, {side.get('kernels_reason') or 'no kernels were recorded'}")
    if reasons:
        row["kernels_reason"] = "; ".join(reasons)


def add_cases(
    row: CompareRow, a: Sequence[CaseRow], b: Sequence[CaseRow], changes: Sequence[Change], threshold: float
) -> None:
    """A case that has become slower is a regression, whatever the others have gained."""
    row["cases"] = []
    for before, after, change in zip(a, b, changes, strict=True):
        case: CaseRow = {"name": after["name"], "dims": after["dims"], "median_ns": after["median_ns"]}
        row["cases"].append({**case, "base_median_ns": before["median_ns"], **judged(change.ratio, threshold)})
        if regressed(change.ratio, threshold):
            note_regression(row, "case")


def _growth(before: float, after: float, slack_bytes: float, threshold: float) -> str:
    if abs(after - before) <= max(slack_bytes, threshold * before):
        return "same"
    return "larger" if after > before else "smaller"


def compared_memory(a: MemoryFields, b: MemoryFields, threshold: float) -> MemoryChange:
    """Compares the peaks that both sides know. The worst of their verdicts stands for all."""
    change: MemoryChange = {}
    verdicts = set()
    before, after = a.get("peak_rss_bytes"), b.get("peak_rss_bytes")
    if before is not None and after is not None:
        change |= {"base_peak_rss_bytes": before, "peak_rss_bytes": after}
        verdicts.add(_growth(before, after, _PROCESS_SLACK_BYTES, threshold))
    before, after = a.get("device_peak_bytes"), b.get("device_peak_bytes")
    if before is not None and after is not None:
        change |= {"base_device_peak_bytes": before, "device_peak_bytes": after}
        # A call may start before the last one's buffers are back, so chance alone can double the pools' part.
        pools = a.get("pool_peak_bytes", 0), b.get("pool_peak_bytes", 0)
        by_chance = max(-min(pools), min(pools[1] - pools[0], min(pools)))
        found = _growth(before, after, _DEVICE_SLACK_BYTES, threshold)
        without_chance = _growth(before, after - by_chance, _DEVICE_SLACK_BYTES, threshold)
        verdicts.add(found if found in ("same", without_chance) else "cannot tell")
    if verdicts:
        change["memory_verdict"] = min(verdicts, key=("larger", "cannot tell", "smaller", "same").index)
    return change


def differences(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    """Warns of what, other than the work, may explain a change. Each side is its machine and its settings in one."""

    def shown(value: object) -> str:
        return (" ".join(map(str, value)) if isinstance(value, list) else str(value)) or "none"

    warnings = []
    for topic, keys in _DIFFERENCES.items():
        changed = [key for key in keys if None not in (a.get(key), b.get(key)) and a[key] != b[key]]
        # A page gets passed around, and a host's name is nobody else's business.
        facts = ["another host" if k == "host" else f"{k} {shown(a[k])} in A, {shown(b[k])} in B" for k in changed]
        if facts:
            warnings.append(f"{topic}: {'; '.join(facts)}")
    return warnings


def summarise(
    rows: Sequence[CompareRow], changes: Sequence[Change], threshold: float, warnings: Sequence[str]
) -> Summary:
    def names(wanted: str) -> list[str]:
        return [row["name"] for row in rows if row["verdict"] == wanted]

    unchecked = [row["name"] for row in rows if "check" in row.get("regressed_in", ())]
    mean = judged(overall(changes), threshold) if changes else NOT_TIMED
    summary: Summary = {**mean, "verdicts": dict(Counter(row["verdict"] for row in rows)), "warnings": list(warnings)}
    summary |= {"appeared": names("appeared"), "vanished": names("vanished"), "compared": len(changes)}
    return summary | {"stopped_verifying": names("stopped verifying") + unchecked, "unchecked": unchecked}
