"""A result's rows as CSV."""

from __future__ import annotations

import csv
import io

from tilegauge.core.result import Result

_NESTED = ("samples_ns", "knobs", "trials", "kernels", "roofs", "next_steps")  # only the JSON file has these
_FIRST = ("name", "op", "config", "status", "reason", "median_ns")


def _cell(value: object) -> object:
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def result_csv(result: Result) -> str:
    found = dict.fromkeys(key for row in result.results for key in row if key not in _NESTED)
    keys = dict.fromkeys([*(key for key in _FIRST if key in found), *found])
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(keys)
    writer.writerows([_cell(row.get(key)) for key in keys] for row in result.results)
    return text.getvalue()
