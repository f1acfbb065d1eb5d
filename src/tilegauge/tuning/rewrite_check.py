"""Checks each of a model's rewrites alone, and tightly. A whole model's bound is too loose to catch every bad kernel.

The reference is stock IREE's build of the very ops that the rewrite replaces. The inputs are such that no sum rounds,
whatever its order, so only the roundings of the epilogue are allowed for. Where this check cannot tell, it finds no
fault, and the check of the whole model decides.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilegauge.compiler.build import Binary, Build, Failure, Outcomes
from tilegauge.compiler.rewrites import replaces
from tilegauge.measure.verifier import Verdict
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
        self._verdicts: dict[tuple[str, Config], Verdict | None] = {}

    def _chosen(self, plan: Config | None) -> dict[str, Config]:
        choices = plan.choices if isinstance(plan, Plan) else ()
        return {part: config for part, config in choices if part in self._rewrites}

    def _unchecked(self, plan: Config | None) -> dict[str, Config]:
        return {part: config for part, config in self._chosen(plan).items() if (part, config) not in self._verdicts}

    def builds(self, plan: Config) -> list[Build]:
        """Returns what `faults` has yet to compile for the plan, for a caller that compiles other builds anyway."""
        unchecked = self._unchecked(plan).items()
        return [self._rewrites[part].alone(own) for part, config in unchecked for own in (None, config)]

    def verdicts(self, plan: Config | None) -> dict[str, Verdict | None]:
        """Returns the verdict on each of the plan's rewrites, by name. None means that stock IREE gave no answer."""
        with self._budget.stage(_STAGE):
            unchecked = self._unchecked(plan)
            builds = {part: self._rewrites[part].alone(config) for part, config in unchecked.items()}
            compiled = self._compile([*builds.values(), *map(self._stock, builds)])
            for part, build in builds.items():
                self._verdicts[part, unchecked[part]] = self._judge(part, build, compiled[build], compiled)
        return {part: self._verdicts[part, config] for part, config in self._chosen(plan).items()}

    def faults(self, plan: Config | None) -> dict[str, str]:
        """Returns what is wrong with each of the plan's rewrites that fails, by its name."""
        return _faults(self.verdicts(plan))

    def faults_in(self, spec: bytes) -> dict[str, str]:
        """Does the same for the rewrites in a delivered folder's spec, as they are written there."""
        parts = [part for part, choices in self._rewrites.items() if replaces(spec, part, choices.match)]
        if not parts:
            return {}
        functions = spec.decode().partition("transform.named_sequence")[0] + "}\n"
        source = functions.replace("util.func private @rewrite_", "util.func public @rewrite_")
        build = replace(self._stock(parts[0]), source=source, function=parts[0], delivery=True)
        with self._budget.stage(_STAGE):
            compiled = self._compile([build, *map(self._stock, parts)])
            if isinstance(module := compiled[build], Failure):
                return {}
            return _faults({part: self._judge(part, build, module.calling(part), compiled) for part in parts})

    def _stock(self, part: str) -> Build:
        return self._rewrites[part].alone(None)

    def _compile(self, builds: list[Build]) -> Outcomes:
        return self._session.compile_all(builds, self._budget.report_progress)

    def _judge(self, part: str, build: Build, ours: Binary | Failure, compiled: Outcomes) -> Verdict | None:
        """`compiled` holds the part's stock build."""
        stock, limit_s = self._stock(part), self._session.settings.timeout_s
        verifier = self._session.executor.verifier(exact_scenario(self._rewrites[part].match))
        reference = verifier.judge(stock, compiled[stock], limit_s, is_default=True)
        verdict = verifier.judge(build, ours, limit_s) if reference.binary else None
        verifier.release_all_but([])
        return verdict


def _faults(verdicts: Mapping[str, Verdict | None]) -> dict[str, str]:
    failed = {part: verdict for part, verdict in verdicts.items() if verdict and not verdict.binary}
    return {part: f"{verdict.status}: alone, {verdict.reason}" for part, verdict in failed.items()}
