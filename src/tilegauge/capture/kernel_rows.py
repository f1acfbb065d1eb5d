"""A capture's kernels as the rows of a result, which its page and its CSV show."""

from collections.abc import Sequence

import numpy as np

from tilegauge.capture.columns import Groups, Table, concatenate, pick, take
from tilegauge.capture.query import Query
from tilegauge.capture.spans import spread
from tilegauge.records.schema import CaptureRow

_KEPT_SAMPLES = 100
_GOLDEN_RATIO = 0.6180339887
_REASON = "a capture holds no answers"


def timed_spans(dispatches: Sequence[Table], query: Query) -> Table:
    """Returns the chosen dispatches in order of time: those timed on a device if there are any, else the host's."""
    spans = concatenate([pick(table, "key timed_on valid start_ns duration_ns") for table in dispatches])
    on_device = spans["valid"] & (spans["timed_on"] == "device")
    chosen = np.flatnonzero((on_device if on_device.any() else spans["valid"]) & query.matches(spans["key"]))
    return take(spans, chosen[np.argsort(spans["start_ns"][chosen], kind="stable")])


def kernel_rows(spans: Table) -> list[CaptureRow]:
    """Returns a row for each name, the hottest first."""
    keys, durations = spans["key"].tolist(), spans["duration_ns"]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    groups = Groups(np.fromiter(map(numbers.get, keys), np.int64, len(keys)))
    times = {name: column.tolist() for name, column in spread(groups, durations).items()}
    whole_ns, rows = sum(times["total"]) or 1, list[CaptureRow]()
    for (name, at), part in zip(numbers.items(), groups.split(durations), strict=True):
        if len(part) > _KEPT_SAMPLES:  # an even stride could meet the same call of each invocation
            part = part[sorted({int(step * _GOLDEN_RATIO % 1 * len(part)) for step in range(_KEPT_SAMPLES)})]
        rows.append(
            {
                "name": name,
                "status": "unverified",
                "reason": _REASON,
                "median_ns": times["median"][at],
                "calls": times["count"][at],
                "total_ns": times["total"][at],
                "share": times["total"][at] / whole_ns,
                "p90_ns": times["p90"][at],
                "p99_ns": times["p99"][at],
                "max_ns": times["max"][at],
                "samples_ns": part.tolist(),
            }
        )
    return sorted(rows, key=lambda row: -row["total_ns"])
