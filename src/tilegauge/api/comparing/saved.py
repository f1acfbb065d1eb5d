"""Opens what was measured earlier, a result file or a capture, and compares two such."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tilegauge.api.comparing.gates import Limits, gate_builds
from tilegauge.api.comparing.rows import (
    add_cases,
    compared_memory,
    compared_row,
    differences,
    is_timed,
    judged,
    summarise,
)
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.measure.change import RISK, between_runs, noise_between, regressed
from tilegauge.measure.matching import Pair, match_by_name, match_rows
from tilegauge.records.result import Result, load
from tilegauge.records.schema import CaseRow, CompareRow, SettingsRecord, SideRow, Summary, untimed

if TYPE_CHECKING:
    from tilegauge.capture.tables import Capture

Saved: TypeAlias = "Result | Capture | str | os.PathLike[str]"
_CAPTURE_MAGIC = b"IRPF"
_WORK = ("op", "flops", "dtype", "result_dtype", "epilogue", "constant_weights", "function", "open_dims")


def _is_capture(path: Path) -> bool:
    if path.suffix.lower() in (".json", ".ireeprof") or not path.is_file():
        return path.suffix.lower() == ".ireeprof"
    with explained(f"cannot read {path}"), path.open("rb") as stream:
        return stream.read(len(_CAPTURE_MAGIC)) == _CAPTURE_MAGIC


def open_saved(source: Saved) -> Result:
    if isinstance(source, Result):
        return source
    if isinstance(source, str | os.PathLike) and not _is_capture(Path(source)):
        if Path(source).suffix.lower() in (".csv", ".html", ".md"):
            raise TilegaugeError(f"{source} lacks the samples; give a result that was saved with -o FILE.json")
        return load(source)
    from tilegauge.capture.overview import capture_result

    return capture_result(source)


def _pairs(a: Result[SideRow], b: Result[SideRow]) -> list[Pair[SideRow]]:
    if (a.kind == "capture") != (b.kind == "capture"):
        raise TilegaugeError("a capture times kernels and a result times calls; compare two of one or of the other")
    if a.kind == "capture":
        return match_by_name(a.results, b.results)
    models = [row for result in (a, b) if result.kind != "bench" for row in result.results if "kernels" in row]
    if len(a.results) == len(b.results) == 1 and len(models) == 2:
        return [(a.results[0], b.results[0])]  # a model is named after its file, and two files have two names
    return match_rows(a.results, b.results)


def _warnings(a: Result[SideRow], b: Result[SideRow], pairs: Sequence[Pair[SideRow]]) -> Iterator[str]:
    def circumstances(result: Result[SideRow]) -> dict[str, object]:
        device = {"device": result.results[0].get("device")} if result.results else {}
        return {**device, **result.settings, **result.machine, "kind": result.kind, "arch": result.machine.get("arch")}

    yield from differences(circumstances(a), circumstances(b))
    for label, result in (("A", a), ("B", b)):
        if result.interrupted:
            yield f"{label} was interrupted, so it may lack rows"
        if any(row.get("crowded") for row in result.results):
            yield f"{label} was timed while other programs kept the cores busy"
        if any(row.get("simulated") for row in result.results):
            yield f"{label} ran on a simulator, whose times say nothing of the hardware's"
        if result.kind == "capture":
            yield from (f"{label}: {warning}" for warning in result.summary.get("warnings", ()))
    matched = [(before, after) for before, after in pairs if before and after]
    if not matched:
        yield "the two runs have no row in common"
    if other := [after["name"] for before, after in matched if _other_work(before, after)]:
        yield f"the work differs under one name: {', '.join(other[:3])}{' and more' if len(other) > 3 else ''}"


def _other_work(a: SideRow, b: SideRow) -> bool:
    return any(a.get(key) and b.get(key) and a.get(key) != b.get(key) for key in _WORK)


def _case_pairs(a: SideRow, b: SideRow) -> list[tuple[CaseRow, CaseRow]]:
    """Cases are matched by their sizes, in order."""
    earlier = {tuple(case["dims"].values()): case for case in a.get("cases", ())}
    later = ((tuple(case["dims"].values()), case) for case in b.get("cases", ()))
    return [(earlier[sizes], case) for sizes, case in later if sizes in earlier]


def _as_row(row: SideRow, case: CaseRow) -> SideRow:
    return row | {"median_ns": case["median_ns"], "samples_ns": case.get("samples_ns", [])}


def _compared_call(a: Summary, b: Summary, noise: float | None, risk: float, threshold: float) -> Summary:
    """Holds all the kernels of one call in a capture against all those in another, whichever of them match."""
    if "call_ns" not in a or "call_ns" not in b:
        letter, side = ("B", b) if "call_ns" in a else ("A", a)
        return {"call_reason": f"in {letter}, {side.get('call_reason', 'the calls were not counted')}"}
    before_ns, after_ns = a["call_ns"], b["call_ns"]
    before, after = (untimed("unverified") | {"median_ns": call_ns} for call_ns in (before_ns, after_ns))
    ratio = between_runs(before, after, noise, risk, whole_calls=False).ratio
    figures, regression = judged(ratio, threshold), regressed(ratio, threshold)
    return {"call": {"base_total_ns": before_ns, "total_ns": after_ns, "regression": regression, **figures}}


def _label(side: Saved, letter: str) -> str:
    return os.fspath(side) if isinstance(side, str | os.PathLike) else letter


def compare_saved(a: Saved, b: Saved, threshold: float, noise: float | None, limits: Limits) -> Result[CompareRow]:
    before: Result[SideRow] = open_saved(a)
    after: Result[SideRow] = open_saved(b)
    pairs = _pairs(before, after)
    basis = "given"
    if noise is None:
        noise = noise_between(before.results, after.results)
        basis = "assumed" if noise is None else "reference"
    risk = RISK / max(1, sum(is_timed(x) and is_timed(y) for x, y in pairs))
    changes = [
        between_runs(x, y, noise, risk, after.kind != "capture") if x and y and is_timed(x) and is_timed(y) else None
        for x, y in pairs
    ]
    rows = [compared_row(x, y, change, threshold) for (x, y), change in zip(pairs, changes, strict=True)]
    for row, (x, y), change in zip(rows, pairs, changes, strict=True):
        if x and y and change and (cases := _case_pairs(x, y)):
            sides = [(_as_row(x, own), _as_row(y, other)) for own, other in cases]
            by_case = [between_runs(*pair, noise, risk / len(cases), whole_calls=True) for pair in sides]
            add_cases(row, [pair[0] for pair in cases], [pair[1] for pair in cases], by_case, threshold)
    warnings = [*_warnings(before, after, pairs), *gate_builds(rows, limits)]
    summary = summarise(rows, list(filter(None, changes)), threshold, warnings)
    if after.kind == "capture":
        for row, (x, y) in zip(rows, pairs, strict=True):
            row["base_calls"] = x.get("calls") if x else None
            row |= {"calls": y.get("calls") if y else None, "share": y.get("share") if y else None}
        if memory := compared_memory(before.summary, after.summary, threshold):
            has_grown = memory.get("memory_verdict") == "larger"
            summary["memory"] = {"name": "the capture", **memory, "regression": has_grown}
        summary |= _compared_call(before.summary, after.summary, noise, risk, threshold)
    settings: SettingsRecord = {"method": "saved", "a": _label(a, "A"), "b": _label(b, "B"), "threshold": threshold}
    settings |= {"noise": noise and round(noise, 4), "noise_from": basis, "threads": after.settings.get("threads")}
    if limits:
        settings["limits"] = {**limits}
    return Result("compare", after.machine, settings, rows, summary=summary)
