"""Spans of time: which are valid, how long they cover together, and how their lengths are spread."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilegauge.capture.columns import Array, Groups, Table, check_total, total

HOST_SPAN = "start_host_time_ns end_host_time_ns"
_PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}


def _measure(start: Array, end: Array, valid: Array) -> Table:
    duration = end - start
    duration[~valid] = 0
    return {"start": start, "end": end, "valid": valid, "duration": duration}


def host_spans(events: Mapping[str, Array], fields: str = HOST_SPAN) -> Table:
    """`start`, `end`, `valid` and `duration` in nanoseconds. An invalid span lasts 0."""
    start, end = (events[name] for name in fields.split())
    return _measure(start, end, (start >= 0) & (end >= start))


def tick_spans(events: Mapping[str, Array]) -> Table:
    """The same in device ticks."""
    start, end = events["start_tick"], events["end_tick"]
    return _measure(start, end, (start != 0) & (end >= start))


class Coverage(NamedTuple):
    """The time inside at least one span, and the gaps between the first span and the last."""

    busy: int
    gaps: int
    total_gap: int
    max_gap: int


def coverage(spans: Mapping[str, Array]) -> Coverage:
    """Nested and overlapping spans count once."""
    start, end, valid = spans["start"], spans["end"], spans["valid"]
    if not valid.all():
        start, end = start[valid], end[valid]
    if not len(start):
        return Coverage(0, 0, 0, 0)
    # Spans are recorded as they end, so they are mostly in this order already.
    if (end[1:] < end[:-1]).any():
        order = np.argsort(end, kind="stable")
        start, end = start[order], end[order]
    next_start = np.minimum.accumulate(start[::-1])[::-1]
    idle = np.flatnonzero(next_start[1:] > end[:-1])
    gaps = next_start[idle + 1] - end[idle]
    total_gap = total(gaps)
    return Coverage(int(end[-1]) - int(next_start[0]) - total_gap, len(gaps), total_gap, int(gaps.max(initial=0)))


def coverages(groups: Groups, spans: Mapping[str, Array]) -> Table:
    """`coverage` of each group, as columns."""
    parts = zip(*(groups.split(spans[name]) for name in ("start", "end", "valid")), strict=True)
    found = [coverage({"start": start, "end": end, "valid": valid}) for start, end, valid in parts]
    return dict(zip(Coverage._fields, np.array(found, dtype=np.uint64).reshape(-1, 4).T, strict=True))


def span_totals(groups: Groups, spans: Mapping[str, Array]) -> Table:
    """For each group: `count`, `valid`, `invalid`, and over its valid spans `total`, `start`, `end` and `span`."""
    valid = spans["valid"]
    kept, start, end = groups.sum(valid), groups.min(spans["start"], valid), groups.max(spans["end"], valid)
    counts = {"count": groups.sizes, "valid": kept, "invalid": groups.sizes - kept}
    return counts | {"total": groups.sum(spans["duration"]), "start": start, "end": end, "span": end - start}


def _near_rounding_tie(value: float) -> bool:
    return abs(value * 1000 % 1 - 0.5) < 1e-6 + value * 1e-10


def _moments(values: Array) -> tuple[float, float]:
    """The mean, and the variance of a sample.

    iree-profile updates both one value at a time. That rounds differently, which shows in its three decimals
    only next to a tie; there, and where it is cheap anyway, the same slow way is taken.
    """
    if len(values) > 64:
        mean, variance = float(values.mean()), float(values.var(ddof=1))
        if not _near_rounding_tie(mean) and not _near_rounding_tie(math.sqrt(variance)):
            return mean, variance
    mean = squares = 0.0
    for seen, value in enumerate(values.astype(np.float64).tolist(), 1):
        step = value - mean
        mean += step / seen
        squares += step * (value - mean)
    return mean, max(squares, 0.0) / max(len(values) - 1, 1)


def _upstream_sqrt(variance: Array) -> Array:
    """iree-profile stops Newton's method after 32 steps, which is too few for a root above some 10^8."""
    root: Array = np.maximum(variance, 1.0)
    for _ in range(32):
        root = (root + variance / root) / 2
    return np.where(variance > 0, root, 0.0)


def _percentile(ordered: Array, fraction: float) -> float:
    below, weight = divmod(fraction * (len(ordered) - 1), 1)
    low = float(ordered[int(below)])
    return low + weight * (float(ordered[int(below) + 1]) - low) if weight else low


def spread(groups: Groups, values: Array, valid: Array | None = None) -> Table:
    """For each group, over its valid values: `count`, `total`, `min`, `max`, `avg`, `median`, `p90`, `p99`,
    `stddev` as iree-profile gives it, and `corrected_stddev`."""
    check_total(values)
    parts = groups.split(values)
    if valid is not None and not valid.all():
        parts = [part[keep] for part, keep in zip(parts, groups.split(valid), strict=True)]
    exact = np.zeros((3, len(parts)), dtype=values.dtype)
    real = np.zeros((2 + len(_PERCENTILES), len(parts)))
    for at, part in enumerate(parts):
        if len(part):
            moments = _moments(part)
            part.sort()
            exact[:, at] = part.sum(), part[0], part[-1]
            real[:, at] = *moments, *(_percentile(part, fraction) for fraction in _PERCENTILES.values())
    return {
        "count": np.array([len(part) for part in parts], dtype=np.int64),
        **dict(zip(("total", "min", "max"), exact, strict=True)),
        "avg": real[0],
        "stddev": _upstream_sqrt(real[1]),
        "corrected_stddev": np.sqrt(real[1]),
        **dict(zip(_PERCENTILES, real[2:], strict=True)),
    }
