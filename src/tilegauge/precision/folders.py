"""Records a budget of error in a delivered folder, and holds such a folder to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from tilegauge.compiler.build import Binary
from tilegauge.frontends.delivered import SpentBudget, open_delivery
from tilegauge.frontends.values import CaseSource
from tilegauge.precision.cases import distinct_cases
from tilegauge.precision.error_budget import FEW_INPUTS, WORST_CALL
from tilegauge.precision.gauge import Gauge
from tilegauge.records.result import FAILED
from tilegauge.records.schema import CheckRow
from tilegauge.runtime.backend import Executable
from tilegauge.tuning.manifest import write_manifest

MIXED = "mixed"  # the manifest's `precision`


def record_budget(folder: Path, spent: SpentBudget) -> None:
    write_manifest(folder, replace(open_delivery(folder).manifest, precision=MIXED, error_budget=spent))


def hold_to_budget(
    row: CheckRow,
    spent: SpentBudget,
    gauge: Gauge,
    sources: Sequence[CaseSource],
    module: Binary,
    float_model: Executable | None,
) -> None:
    """Measures the error of a folder's module on the cases, and adds that to its row. It may change the verdict."""
    row["max_error"] = spent.max_error
    shown = "{:.3g}".format if spent.error_function else "{:.2%}".format
    budget = f"the budget of {shown(spent.max_error)}"
    if spent.error > spent.max_error:
        row.update({"status": "wrong", "reason": f"its manifest has an error of {shown(spent.error)}, over {budget}"})
    if row["status"] in FAILED or not sources:
        return
    if spent.error_function and not gauge.budget.function:
        reason = f"its budget is by the function {spent.error_function}; in Python, give that as error_function"
        row.update({"status": "unverified", "reason": reason})
        return
    if not float_model:
        row.update({"status": "unverified", "reason": "no float model gives the answers to measure its error by"})
        return
    errors = _case_errors(gauge, sources, module, float_model)
    worst, mean = max(errors, key=errors.__getitem__), fmean(errors.values())
    if mean < math.inf:
        row.update({"mean_error": mean, "largest_error": errors[worst], "error_cases": len(errors)})
    if spent.error_function:
        row["error_function"] = spent.error_function
    if errors[worst] > WORST_CALL * spent.max_error:
        reason = f"on {worst}, the error is {shown(errors[worst])}, over twice {budget}"
        row.update({"status": "wrong", "reason": reason})
    elif mean > spent.max_error and len(errors) >= FEW_INPUTS:
        row.update({"status": "wrong", "reason": f"the mean error of the cases is {shown(mean)}, over {budget}"})


def _case_errors(
    gauge: Gauge, sources: Sequence[CaseSource], module: Binary, float_model: Executable
) -> dict[str, float]:
    """Returns each different case's error, by its name. They are read one at a time, since there may be any number."""
    errors = {}
    for number, source in enumerate(distinct_cases(sources), 1):
        cases = gauge.load([source], float_model)
        name = f"case {number}" if isinstance(source, Mapping) else cases[0].name
        (errors[name],) = gauge.errors(module, cases).by_budget
        gauge.float_outputs.clear()
    return errors
