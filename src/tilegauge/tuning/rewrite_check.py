"""Checks each of a model's rewrites alone, and tightly. A whole model's bound is too loose to catch every bad kernel.

The reference is stock IREE's build of the very ops that the rewrite replaces. The inputs are such that no sum rounds,
whatever its order, so only the roundings of the epilogue are allowed for.
"""

from tilegauge.compiler.build import Build
from tilegauge.ir.types import F32
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.search import Search


class RewriteCheck:
    """Each configuration of each part is checked once."""

    def __init__(self, search: Search) -> None:
        self._search = search
        self._faults: dict[tuple[str, Config], str] = {}  # empty for one that passed

    def faults(self, plan: Config | None) -> dict[str, str]:
        """Returns what is wrong with each of the plan's rewrites that fails, by its name."""
        space = self._search.space
        if not isinstance(space, PlanSpace) or not isinstance(plan, Plan):
            return {}
        chosen = [(part, config) for part, config in plan.choices if part in space.rewrites]
        with self._search.budget.stage("checking each rewrite"):
            self._check(space, [choice for choice in chosen if choice not in self._faults])
        return {part: fault for part, config in chosen if (fault := self._faults[part, config])}

    def _check(self, space: PlanSpace, choices: list[tuple[str, Config]]) -> None:
        session, limit_s = self._search.session, self._search.session.settings.timeout_s
        pairs: dict[tuple[str, Config], tuple[Build, Build]] = {
            (part, config): (space.rewrites[part].alone(None), space.rewrites[part].alone(config))
            for part, config in choices
        }
        builds = [build for pair in pairs.values() for build in pair]
        compiled = session.executor.compile(builds, limit_s, on_poll=self._search.budget.report_progress)
        for (part, config), (stock, ours) in pairs.items():
            verifier = session.executor.verifier(exact_scenario(space.rewrites[part].match))
            reference = verifier.judge(stock, compiled[stock], limit_s, is_default=True)
            verdict = verifier.judge(ours, compiled[ours], limit_s) if reference.binary else reference
            fault = "" if verdict.binary else f"{verdict.status}: alone, {verdict.reason}"
            if not self._is_loosely_bound:
                fault = fault if reference.binary else ""  # the whole model's check is then tight enough
            elif verdict.binary and not verdict.is_evidence:
                fault = f"unverified: alone, {verdict.reason}"
            self._faults[part, config] = fault
            verifier.release_all_but([])

    @property
    def _is_loosely_bound(self) -> bool:
        tolerance = self._search.scenario.tolerance
        return tolerance.is_quantized or tolerance.norm > 0 or tolerance.roundoff > F32.roundoff
