"""Checks each of a model's rewrites alone, and tightly. A whole model's bound is too loose to catch every bad kernel.

The reference is stock IREE's build of the very ops that the rewrite replaces. The inputs are such that no sum rounds,
whatever its order, so only the roundings of the epilogue are allowed for. Where this check cannot tell, it finds no
fault, and the check of the whole model decides.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config, Space
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.session import Session

_STAGE = "checking each rewrite"


class RewriteCheck:
    """Each configuration of each part is checked once."""

    def __init__(self, session: Session, space: Space, budget: Budget) -> None:
        self._session, self._budget = session, budget
        self._rewrites = space.rewrites if isinstance(space, PlanSpace) else {}
        self._faults: dict[tuple[str, Config], str] = {}  # empty for one that passed

    def _chosen(self, plan: Config | None) -> dict[str, Config]:
        choices = plan.choices if isinstance(plan, Plan) else ()
        return {part: config for part, config in choices if part in self._rewrites}

    def _unchecked(self, plan: Config | None) -> dict[str, Config]:
        return {part: config for part, config in self._chosen(plan).items() if (part, config) not in self._faults}

    def builds(self, plan: Config) -> list[Build]:
        """Returns what `faults` has yet to compile for the plan, for a caller that compiles other builds anyway."""
        unchecked = self._unchecked(plan).items()
        return [self._rewrites[part].alone(own) for part, config in unchecked for own in (None, config)]

    def faults(self, plan: Config | None) -> dict[str, str]:
        """Returns what is wrong with each of the plan's rewrites that fails, by its name."""
        with self._budget.stage(_STAGE):
            unchecked = self._unchecked(plan)
            builds = {part: self._rewrites[part].alone(config) for part, config in unchecked.items()}
            compiled = self._compile([*builds.values(), *map(self._stock, builds)])
            for part, build in builds.items():
                self._faults[part, unchecked[part]] = self._fault(part, build, compiled[build], compiled)
        return {part: fault for part, config in self._chosen(plan).items() if (fault := self._faults[part, config])}

    def faults_in(self, spec: bytes) -> dict[str, str]:
        """Does the same for the rewrites in a delivered folder's spec, as they are written there."""
        described = read_rewrites(spec)
        parts = [part for part, choices in self._rewrites.items() if described.get(part) == str(choices.match)]
        if not parts:
            return {}
        functions = spec.decode().partition("transform.named_sequence")[0] + "}\n"
        source = functions.replace("util.func private @rewrite_", "util.func public @rewrite_")
        build = replace(self._stock(parts[0]), source=source, function=parts[0], delivery=True)
        with self._budget.stage(_STAGE):
            compiled = self._compile([build, *map(self._stock, parts)])
            if isinstance(module := compiled[build], Failure):
                return {}
            faults = {part: self._fault(part, build, module.calling(part), compiled) for part in parts}
        return {part: fault for part, fault in faults.items() if fault}

    def _stock(self, part: str) -> Build:
        return self._rewrites[part].alone(None)

    def _compile(self, builds: list[Build]) -> Mapping[Build, Binary | Failure]:
        limit_s = self._session.settings.timeout_s
        return self._session.executor.compile(builds, limit_s, on_poll=self._budget.report_progress)

    def _fault(
        self, part: str, build: Build, ours: Binary | Failure, compiled: Mapping[Build, Binary | Failure]
    ) -> str:
        """`compiled` holds the part's stock build."""
        session, stock = self._session, self._stock(part)
        verifier = session.executor.verifier(exact_scenario(self._rewrites[part].match))
        fault = ""
        if verifier.judge(stock, compiled[stock], session.settings.timeout_s, is_default=True).binary:
            verdict = verifier.judge(build, ours, session.settings.timeout_s)
            fault = "" if verdict.binary else f"{verdict.status}: alone, {verdict.reason}"
        verifier.release_all_but([])
        return fault
