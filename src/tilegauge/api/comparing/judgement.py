"""Says whether a comparison's row shows a change, for better or worse, and of which kind."""

import math
from dataclasses import dataclass

from tilegauge.records.result import FAILED
from tilegauge.records.schema import CaseRow, CompareRow

CHANGES = ("compile", "answer", "speed")
_FIGURES = ("dispatch_count", "module_bytes", "compile_ns")  # of a build; each counts only if it was given a limit


@dataclass(frozen=True)
class Judgement:
    change: str  # one of CHANGES; or `none`, `cannot tell` or `unsupported`
    is_worse: bool = False  # in B
    ratio: float = 1.0  # B's time over A's, if the speed has changed
    figure: str = ""  # the one that has grown, if the compile has changed and both sides compile
    may_be_noise: bool = False  # another comparison may say otherwise

    def is_like(self, other: "Judgement") -> bool:
        return (self.change, self.is_worse, self.figure) == (other.change, other.is_worse, other.figure)


def judge(row: CompareRow, threshold: float, least: float, only: str | None) -> Judgement:
    """Returns the first kind of change that shows, or only the kind that is asked for.

    A change in speed must be proven past `threshold`, and measured past `least`, which is no smaller.
    """
    found = {"compile": _of_compile(row), "answer": _of_answer(row), "speed": _of_speed(row, threshold, least)}
    if only:
        return found[only]
    if changed := [one for one in found.values() if one.change in CHANGES]:
        return changed[0]
    fails_alike = row["status"] in FAILED and row["base_status"] in FAILED
    return Judgement("none") if fails_alike else found["speed"]


def _compiles(row: CompareRow) -> tuple[bool, bool]:
    """Says of A and of B whether there is a module, as there is none if the compiler fails or hangs."""
    a = row["base_status"] not in FAILED or "base_module_bytes" in row
    return a, row["status"] not in FAILED or "module_bytes" in row


def _of_compile(row: CompareRow) -> Judgement:
    a, b = _compiles(row)
    if a != b:
        return Judgement("compile", is_worse=a)
    if figure := next((figure for figure in _FIGURES if figure in row.get("regressed_in", ())), None):
        return Judgement("compile", is_worse=True, figure=figure, may_be_noise=figure == "compile_ns")
    return Judgement("none")


def _of_answer(row: CompareRow) -> Judgement:
    if not all(_compiles(row)):
        return Judgement("cannot tell")
    a_fails, b_fails = row["base_status"] in FAILED, row["status"] in FAILED
    if a_fails == b_fails:
        return Judgement("none")
    return Judgement("answer", is_worse=b_fails, may_be_noise="timed_out" in (row["base_status"], row["status"]))


def _of_speed(row: CompareRow, threshold: float, least: float) -> Judgement:
    """A change may show in the row or in one case. No change needs every interval within `least`."""
    if not row["ratio"]:
        return Judgement("cannot tell")
    timed: list[CompareRow | CaseRow] = [row, *row.get("cases", ())]
    limit, intervals = 1 + threshold, [(one.get("ratio_low") or 0, one.get("ratio_high") or math.inf) for one in timed]
    for one, (low, high) in zip(timed, intervals, strict=True):
        ratio = one.get("ratio") or 1
        if (low > limit or high < 1 / limit) and max(ratio, 1 / ratio) > 1 + least:
            return Judgement("speed", is_worse=low > limit, ratio=ratio, may_be_noise=True)
    if all(1 / (1 + least) <= low and high <= 1 + least for low, high in intervals):
        return Judgement("none")
    return Judgement("cannot tell", may_be_noise=True)
