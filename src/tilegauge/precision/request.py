"""A budget of error for one model, as `tune` and `build` see it: from the options to the row and the manifest."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from tilegauge.core.errors import TilegaugeError, TilegaugeWarning
from tilegauge.core.settings import Settings
from tilegauge.frontends.delivered import SpentBudget
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem
from tilegauge.precision.cases import FEWEST_CASES, CaseSplit
from tilegauge.precision.choice import FLOAT
from tilegauge.precision.error_budget import WORST_CALL, ErrorBudget
from tilegauge.precision.folders import record_budget
from tilegauge.precision.search import Measured, NoGain, PrecisionSearch, Workbench
from tilegauge.records.schema import FrontierBuild, LayerPrecision, OutputAgreement, TuneRow
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.contents import layer_precisions
from tilegauge.tuning.final_build import FinalBuild
from tilegauge.tuning.narrowing import Measurements


def checked_budget(options: Mapping[str, Any], settings: Settings, problems: Sequence[Problem]) -> ErrorBudget | None:
    """Returns the budget that a verb's options give, and refuses what cannot go with one."""
    if not (budget := ErrorBudget.of(options)):
        return None
    if settings.precision != FLOAT:
        raise TilegaugeError("--max-error chooses each layer's precision, so leave out --precision")
    if not settings.on_cpu or settings.cluster:
        raise TilegaugeError("--max-error is for a CPU, and without --cluster")
    if not all(isinstance(problem, Mlir) for problem in problems):
        raise TilegaugeError("--max-error is for a model, with real inputs in --case; a generated op takes --precision")
    return budget


class Request:
    """A request for a budget of error, and the `Narrowing` of `tune`. `build` calls `spend` in place of `choose`."""

    def __init__(self, budget: ErrorBudget, problem: Mlir) -> None:
        """`self.problem` is the one to build. It has only a few of the cases, so that checks and timing stay quick."""
        self._budget, self._split = budget, CaseSplit.of(problem.cases)
        self.problem = replace(problem, cases=self._split.typical)
        self._why_not = "it is not a model with layers, or the time ran out before they were tried"
        self._space: PlanSpace | None = None
        self._float_plan: Plan | None = None
        self._search: PrecisionSearch | None = None
        self._agreements: list[OutputAgreement] = []
        if self._split.count < FEWEST_CASES:
            needed = f"--max-error needs at least {FEWEST_CASES} different cases of real inputs, and better 16"
            self._why_not = f"{needed}; --case gave {self._split.count or 'none'}"
            warnings.warn(f"{problem.name} stays in f32: {self._why_not}", TilegaugeWarning, stacklevel=1)

    def choose(self, measurements: Measurements, floats: FinalBuild) -> Config:
        search = measurements.search
        bench = Workbench(search.session, search.scenario, search.finals, search.budget, floats, measurements)
        return self.spend(bench).config

    def spend(self, bench: Workbench) -> FinalBuild:
        """Returns the build to deliver, which may be the float one."""
        space, float_plan = bench.finals.space, bench.floats.config
        if not (isinstance(space, PlanSpace) and isinstance(float_plan, Plan)):
            return bench.floats
        self._space, self._float_plan = space, float_plan
        if self._split.count < FEWEST_CASES:
            return bench.floats
        if not bench.finals.runs:
            self._why_not = "this machine cannot run the module, and so cannot measure its error"
            return bench.floats
        search = self._search = PrecisionSearch(bench, space, float_plan, self._budget)
        self._why_not = "the time ran out first; give a larger --budget"
        with bench.clock.until(bench.clock.deadline - bench.measurements.closing_s if bench.measurements else math.inf):
            try:
                search.run(self._split)
                self._why_not = "no faster build stayed within the budget"
            except NoGain as reason:
                self._why_not = str(reason)
            except KeyboardInterrupt:
                self._why_not = "the run was interrupted before a faster build was confirmed"
                raise
        chosen = search.best()
        if chosen and chosen.verdict and chosen.verdict.binary:
            self._agreements = search.gauge.agreements(chosen.verdict.binary, search.held_out)
            self._why_not = "no build within the budget was clearly faster"
        search.gauge.release()
        return FinalBuild(chosen.plan, chosen.verdict) if chosen and chosen.verdict else bench.floats

    def best_so_far(self) -> Config | None:
        chosen = self._search.best() if self._search else None
        return chosen.plan if chosen else None

    def describe(self, row: TuneRow, delivered: Config, folder: Path) -> None:
        """Adds the outcome to the row, and to the folder's manifest."""
        budget, function = self._budget, self._budget.function_name
        chosen = self._search.best() if self._search and self.best_so_far() == delivered else None
        layers = self._precisions(chosen)
        row.update({"max_error": budget.max_error, "precisions": layers, "frontier": self._frontier(chosen)})
        if function:
            row["error_function"] = function
        if self._search and self._search.peer_ns and not row.get("crowded"):
            row["frontier_peer_ns"] = self._search.peer_ns
        if not chosen:
            row["note"] = f"No precision was given up: {self._why_not}."
            return
        errors, in_norm = chosen.errors.by_budget, chosen.errors.in_norm
        row.update({"mean_error": fmean(errors), "largest_error": max(errors), "error_cases": len(errors)})
        row["agreements"] = self._agreements
        call_error = WORST_CALL * (max(in_norm) if function else budget.max_error)
        bound = call_error if function else budget.max_error
        row.update({"error": fmean(in_norm), "error_bound": bound, "error_kind": "norm"})
        precisions = {layer["name"]: layer["precision"] for layer in layers}
        spent = SpentBudget(budget.max_error, fmean(errors), max(errors), len(errors), function, call_error, precisions)
        record_budget(folder, spent)

    def _precisions(self, chosen: Measured | None) -> list[LayerPrecision]:
        if not (self._space and self._float_plan):
            return []
        layers = layer_precisions(self._space, chosen.plan if chosen else self._float_plan)
        for layer in layers:
            option = chosen.choice.get(layer["name"]) if chosen else None
            layer["error"] = float(f"{option.error:.3g}") if option else 0.0
        return layers

    def _frontier(self, chosen: Measured | None) -> list[FrontierBuild]:
        """Returns the float build, and the others by their errors. One that failed has none, and is left out."""
        builds: list[FrontierBuild] = [{"name": FLOAT, "error": 0.0, "largest_error": 0.0, "delivered": not chosen}]
        plans = [self._float_plan]
        for one in sorted(self._search.measured if self._search else (), key=lambda one: fmean(one.errors.by_budget)):
            errors = one.errors.by_budget
            if max(errors) < 1e30:
                counts = Counter(option.precision for option in one.choice.values()).most_common()
                name = ", ".join(f"{count} {precision}" for precision, count in counts)
                builds.append(
                    {"name": name, "error": fmean(errors), "largest_error": max(errors), "delivered": one is chosen}
                )
                plans.append(one.plan)
        for build, plan in zip(builds, plans, strict=True):
            if self._search and plan in self._search.times_ns:
                build["median_ns"] = self._search.times_ns[plan]
        return builds
