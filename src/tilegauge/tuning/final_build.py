"""Builds a configuration with the very command that the user will run, and checks that binary.

`build` does this once, and `tune` for its winner. A rewrite or a schedule that fails, or that IREE does not apply, is
dropped and named, and the rest is built.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.measure.verifier import Verdict, Verifier
from tilegauge.records.schema import DroppedRule
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config, Space
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.rewrite_check import RewriteCheck
from tilegauge.tuning.session import Session

NOT_APPLIED = "IREE did not apply it"


class FinalBuild(NamedTuple):
    config: Config  # what is left of the one that was asked for
    verdict: Verdict  # has the binary, unless the model cannot be delivered


def _choices(config: Config) -> dict[str, Config]:
    return dict(config.choices) if isinstance(config, Plan) else {}


class FinalBuilds:
    """One problem's builds for delivery. Without a verifier nothing is run, and what compiles is `compiled`."""

    def __init__(
        self, session: Session, space: Space, verifier: Verifier | None, budget: Budget, is_timed: bool = True
    ) -> None:
        self._session, self._space, self._verifier, self._budget = session, space, verifier, budget
        self._is_timed = is_timed
        self.rewrite_check = RewriteCheck(session, space, budget)
        self.dropped: list[DroppedRule] = []
        self._default: Config = space.stock()[0]
        self._compiled: dict[Build, Binary | Failure] = {}
        self._verdicts: dict[Config, Verdict] = {}

    def of(self, config: Config) -> FinalBuild:
        """Returns the build of the configuration, less each of its choices that fails."""
        known = {(rule["rule"], rule["config"]) for rule in self.dropped}
        config = self._without(config, [part for part, own in _choices(config).items() if (part, str(own)) in known])
        if self._verifier:
            self.compiled(self._build(config), meanwhile=self.rewrite_check.builds(config))
            config = self._dropping(config, self.rewrite_check.faults(config))
        built = self._attempt(config)
        if built.verdict.binary or not _choices(built.config):
            return built
        # A search has not checked the default build's layers.
        default = self._verdict(self._default) if built.verdict.layer else self.default_verdict()
        if built.verdict.status == "refused":  # the default build has now shown which calls the model does not allow
            del self._verdicts[built.config]
            built = self._attempt(built.config)
        if built.verdict.binary:
            return built
        if default.binary:
            return self._attempt(Plan.of(self._sound_choices({}, _choices(built.config))))
        # The fault is the model's own, and it is the default build's reason that names a node.
        tells_less = default.status == "compile_failed" and built.verdict.status != "compile_failed"
        return built if tells_less else FinalBuild(self._default, default)

    def find_reference(self, build: Build) -> None:
        """Unless there are answers to hold the build to, takes them from the first stock build that works."""
        verifier = self._verifier
        for stock in self._space.stock() if isinstance(self.compiled(build), Binary) else ():
            if not verifier or verifier.checked_against:
                return
            verdict = self.default_verdict() if stock == self._default else self._verdict(stock)
            if verdict.status == "refused" or build == self._build(stock):
                return

    def default_verdict(self) -> Verdict:
        """Returns the verdict on IREE's default build, which is made only if no search has made it."""
        return (self._verifier and self._verifier.default_verdict) or self._verdict(self._default)

    def compiled(self, build: Build, meanwhile: Sequence[Build] = ()) -> Binary | Failure:
        """Compiles a delivery once. The builds of `meanwhile` go to the cache, on the cores that it leaves free."""
        builds = [build]
        if self._verifier and not (self._verifier.checked_against or self._verifier.default_verdict):
            builds.append(self._build(self._default))  # the reference
        if new := [one for one in dict.fromkeys(builds) if one not in self._compiled]:
            with self._budget.stage("building the winner" if self._is_timed else "compiling"):
                outcomes = self._session.compile_all([*new, *meanwhile], self._budget.report_progress)
            self._compiled |= {one: outcomes[one] for one in new}
        return self._compiled[build]

    def judge(self, build: Build, is_default: bool = False) -> Verdict:
        """Compiles a delivery, and holds that binary to the answers that there are."""
        compiled = self.compiled(build)
        if self._verifier:
            with self._budget.stage("verifying"):
                verdict = self._verifier.judge(build, compiled, self._session.settings.timeout_s, is_default)
                return self._verifier.by_layers(build, verdict, self._session.compile)
        return Verdict.of_compile(compiled)

    def drop(self, rule: str, config: str, reason: str) -> None:
        if all((known["rule"], known["config"]) != (rule, config) for known in self.dropped):
            self.dropped.append({"rule": rule, "config": config, "reason": reason})

    def _build(self, config: Config) -> Build:
        build = self._space.build(config).for_delivery()
        return build if self._is_timed else replace(build, times_dispatches=False)

    def _verdict(self, config: Config) -> Verdict:
        if config not in self._verdicts:
            is_default = config == self._default and not (self._verifier and self._verifier.default_verdict)
            self._verdicts[config] = self.judge(self._build(config), is_default)
        return self._verdicts[config]

    def _without(self, config: Config, parts: Collection[str]) -> Config:
        return Plan.of({part: own for part, own in _choices(config).items() if part not in parts}) if parts else config

    def _dropping(self, config: Config, reasons: Mapping[str, str]) -> Config:
        for part, reason in reasons.items():
            self.drop(part, str(_choices(config)[part]), reason)
        return self._without(config, reasons)

    def _attempt(self, config: Config) -> FinalBuild:
        """Judges the configuration's build, once every choice in it is in force."""
        binary = self.compiled(self._build(config))
        idle: list[str] = []
        if isinstance(self._space, PlanSpace) and isinstance(config, Plan) and isinstance(binary, Binary):
            idle = self._space.not_in_force(config, binary)
        if idle:
            return self._attempt(self._dropping(config, dict.fromkeys(idle, NOT_APPLIED)))
        self.find_reference(self._build(config))
        return FinalBuild(config, self._verdict(config))

    def _sound_choices(self, sound: dict[str, Config], suspects: dict[str, Config]) -> dict[str, Config]:
        """Adds to `sound` those of the suspects that work with it. It halves them until a culprit stands alone."""
        if self._verifier:
            self._verifier.release_all_but([])  # each build of a model is as large as its weights
        plan, verdict = self._attempt(Plan.of(sound | suspects))
        if verdict.binary:
            return _choices(plan)
        left = [choice for choice in _choices(plan).items() if choice[0] in suspects]
        sound = {part: own for part, own in _choices(plan).items() if part not in suspects}
        if len(left) <= 1:
            self._dropping(plan, {part: f"{verdict.status}: {verdict.reason}" for part, _ in left})
            return sound
        sound = self._sound_choices(sound, dict(left[: len(left) // 2]))
        return self._sound_choices(sound, dict(left[len(left) // 2 :]))
