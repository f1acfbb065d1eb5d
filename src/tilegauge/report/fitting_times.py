"""Keeps a time from standing beside a ratio that it does not give.

Earlier releases stored a ratio of paired bursts beside medians of all samples, or of another race. The ratio is the one
with an interval and a verdict, so it stays, and the other side's time is left out.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilegauge.records.result import Result


def with_fitting_times(result: Result) -> tuple[Result, list[str]]:
    """Returns a copy for showing, and the names of the rows that lost a time."""
    if result.kind == "bench" and result.results[1:]:  # a sweep shows only its share of the peer's speed
        return result, []
    rows = [_fitting(row) for row in result.results]
    names = [row["name"] for row, stored in zip(rows, result.results, strict=True) if row != stored]
    return replace(result, results=rows), names


def _fits(ratio: float | None, over_ns: float | None, under_ns: float | None) -> bool:
    """Ratios are shown in hundredths, and times with three digits."""
    return not (ratio and over_ns and under_ns) or math.isclose(ratio, over_ns / under_ns, rel_tol=0.01, abs_tol=0.005)


def _fitting(row: Mapping[str, Any]) -> dict[str, Any]:
    own_ns, share = row.get("median_ns"), (row.get("peer_percent") or 0) / 100
    fits = {
        "default_median_ns": _fits(row.get("speedup"), row.get("default_median_ns"), own_ns),
        "stock_median_ns": _fits(row.get("stock_speedup"), row.get("stock_median_ns"), own_ns),
        "peer_median_ns": _fits(share, row.get("peer_median_ns"), row.get("beside_peer_ns", own_ns)),
        "base_median_ns": _fits(row.get("ratio"), own_ns, row.get("base_median_ns")),
    }
    copy = {key: value for key, value in row.items() if fits.get(key, True)}
    if "cases" in row:
        copy["cases"] = [_fitting(case) for case in row["cases"]]
    return copy
