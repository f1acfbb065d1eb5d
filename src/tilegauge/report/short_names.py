"""Gives a result's kernels the names that people see."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tilegauge.core.kernel_names import short_names, with_short_names
from tilegauge.records.result import Result


def shortened(result: Result) -> Result:
    """Returns a copy for showing, with short names in its rows and in its sentences."""
    if result.kind != "capture":
        return replace(result, results=[_with_short_names(row, "kernels") for row in result.results])
    summary = _with_short_names({**result.summary, "rows": result.results}, "rows")
    if timeline := summary.get("timeline"):
        short = short_names(row["name"] for row in result.results)
        summary["timeline"] = {**timeline, "lanes": [short.get(lane, lane) for lane in timeline["lanes"]]}
    return replace(result, results=summary.pop("rows"), summary=summary)


def _with_short_names(record: Mapping[str, Any], key: str) -> Any:
    """`key` has the record's kernels."""
    copy, short = dict(record), short_names(kernel["name"] for kernel in record.get(key, ()))
    if key in record:
        copy[key] = [{**kernel, "name": short[kernel["name"]]} for kernel in record[key]]
    if "next_steps" in record:
        copy["next_steps"] = [with_short_names(step, short) for step in record["next_steps"]]
    if "kernels_reason" in record:
        copy["kernels_reason"] = with_short_names(record["kernels_reason"], short)
    return copy
