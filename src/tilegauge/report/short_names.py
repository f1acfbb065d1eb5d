"""Gives a result's kernels the names that people see."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tilegauge.core.kernel_names import short_names, with_short_names
from tilegauge.records.result import Result

_SENTENCES = ("kernels_reason", "causes_reason", "first_wrong_dispatch")


def shortened(result: Result) -> Result:
    """Returns a copy for showing, with short names in its rows and in its sentences."""
    if result.kind != "capture":
        rows = [_with_short_names(row) if row.keys() & {"kernels", *_SENTENCES} else row for row in result.results]
        return replace(result, results=rows)
    summary = _with_short_names({**result.summary, "kernels": result.results})
    if timeline := summary.get("timeline"):
        short = short_names(row["name"] for row in result.results)
        summary["timeline"] = {**timeline, "lanes": [short.get(lane, lane) for lane in timeline["lanes"]]}
    return replace(result, results=summary.pop("kernels"), summary=summary)


def _with_short_names(record: Mapping[str, Any]) -> Any:
    names = [kernel["name"] for kernel in record.get("kernels", ())]
    if "first_wrong_dispatch" in record:
        names.append(record["first_wrong_dispatch"])
    copy, short = dict(record), short_names(names)
    for key in record.keys() & {"kernels", "kernel_changes"}:
        copy[key] = _renamed(record[key])
    if "next_steps" in record:
        copy["next_steps"] = [with_short_names(step, short) for step in record["next_steps"]]
    for key in record.keys() & _SENTENCES:
        copy[key] = with_short_names(record[key], short)
    return copy


def _renamed(kernels: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """In a comparison, a kernel also lists those of each side that do its work."""
    short = short_names(name for kernel in kernels for name in (kernel["name"], *kernel.get("names", ())))
    base = short_names(name for kernel in kernels for name in kernel.get("base_names", ()))
    return [
        {
            **kernel,
            "name": short[kernel["name"]],
            "names": [short[name] for name in kernel.get("names", ())],
            "base_names": [base[name] for name in kernel.get("base_names", ())],
        }
        for kernel in kernels
    ]
