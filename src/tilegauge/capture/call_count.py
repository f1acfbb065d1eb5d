"""Counts the calls of the module that a capture holds. IREE does not mark where one begins."""

import math
from collections.abc import Sequence

import numpy as np

from tilegauge.capture.critical_path import AT_LOADING
from tilegauge.capture.tables import Capture
from tilegauge.records.schema import CaptureRow, Summary, time_ns


def one_call(capture: Capture, rows: Sequence[CaptureRow]) -> Summary:
    """Returns the time of all the kernels of one call, or why that is not known.

    Every call launches the same kernels in the same submissions, so their number divides all those counts.
    """
    kernels = {row["name"]: row for row in rows if not row["name"].startswith(AT_LOADING)}
    if not any(map(time_ns, kernels.values())):
        return {"call_reason": "it has no times of kernels"}
    if capture.dropped_records or not capture.complete:
        return {"call_reason": "it lacks records, so its calls cannot be counted"}
    if len({name.partition("_dispatch_")[0] for name in kernels if "_dispatch_" in name and name[0] != "_"}) > 1:
        return {"call_reason": "it holds the kernels of several functions"}
    dispatches = capture["dispatches"]
    is_in_a_call = np.array([key in kernels for key in dispatches["key"].tolist()])
    submissions = len(np.unique(dispatches["submission_id"][is_in_a_call]))
    calls = math.gcd(submissions, *(row["calls"] for row in kernels.values()))
    return {"call_ns": sum(time_ns(row) * row["calls"] / calls for row in kernels.values())}
