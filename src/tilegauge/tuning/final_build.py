"""Builds a configuration with the very command that the user will run, and checks that binary.

`build` delivers the first such build, and `tune` starts from it. A rewrite that fails is named, and its match's next
best rewrite takes its place. What has none left, or is not applied by IREE, is left to IREE, and the rest is built.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.core.fewest import fewest
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.ahead import CompilesAhead
from tilegauge.measure.answers import DEFAULT_BUILD
from tilegauge.measure.verifier import Verdict, Verifier
from tilegauge.records.schema import DroppedRule
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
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
    """One problem's builds for delivery. Without `runs`, what compiles is `compiled`."""

    def __init__(
        self, session: Session, scenario: Scenario, budget: Budget, runs: bool = True, is_timed: bool = True
    ) -> None:
        session = session if runs else replace(session, target=session.target.unchecked())
        self._ahead = None if session.cluster else CompilesAhead(session.compiler, threads=3)
        self._session = replace(session, executor=replace(session.executor, ahead=self._ahead))
        self._scenario, self._budget, self.runs, self._is_timed = scenario, budget, runs, is_timed
        with budget.stage("planning"):
            self.space = session.space(scenario)
        self.rewrite_check = RewriteCheck(self._session, self.space, budget)
        self.dropped: list[DroppedRule] = []
        self._default: Config = self.space.stock()[0]
        self._compiled: dict[Build, Binary | Failure] = {}
        self._verdicts: dict[Config, Verdict] = {}

    @cached_property
    def verifier(self) -> Verifier:
        """Making it runs the framework, which `first` and `of` do while they wait for the compiler."""
        with self._budget.stage("verifying"):
            return self._session.executor.verifier(self._scenario)

    def first(self) -> FinalBuild:
        """Returns the build that needs no search."""
        built = self.of(next(iter(self.space.seeds()), self._default))
        if built.verdict.binary or isinstance(built.config, Plan) or built.config == self._default:
            return built
        self.drop("schedule", str(built.config), f"{built.verdict.status}: {built.verdict.reason}")
        return self.of(self._default)

    def of(self, config: Config) -> FinalBuild:
        """Returns the build of the configuration, with each of its choices that fails replaced or left out."""
        built = self._attempt(self._sound_alone(config))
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
            self._drop_culprit(_choices(built.config))
            return self.of(built.config)
        # The fault is the model's own, and it is the default build's reason that names a node.
        tells_less = default.status == "compile_failed" and built.verdict.status != "compile_failed"
        return built if tells_less else FinalBuild(self._default, default)

    def find_reference(self, build: Build) -> None:
        """Unless there are answers to hold the build to, takes them from the first stock build that works."""
        for stock in self.space.stock() if isinstance(self.compiled(build), Binary) else ():
            if not self.runs or self.verifier.checked_against:
                return
            verdict = self.default_verdict() if stock == self._default else self._verdict(stock)
            if verdict.status == "refused" or build == self._build(stock):
                return

    def default_verdict(self) -> Verdict:
        """Returns the verdict on IREE's default build, which is made only if no search has made it."""
        return (self.runs and self.verifier.default_verdict) or self._verdict(self._default)

    def compiled(self, build: Build) -> Binary | Failure:
        """Compiles a delivery once."""
        if new := self._uncompiled(build):
            with self._budget.stage("compiling"):
                self._compiled |= self._session.compile_all(new, self._budget.report_progress)
        return self._compiled[build]

    def judge(self, build: Build, is_default: bool = False) -> Verdict:
        """Compiles a delivery, and holds that binary to the answers that there are."""
        compiled = self.compiled(build)
        if not self.runs:
            return Verdict.of_compile(compiled)
        with self._budget.stage("verifying"):
            verdict = self.verifier.judge(build, compiled, self._session.settings.timeout_s, is_default)
            return self.verifier.by_layers(build, verdict, self._session.compile)

    def drop(self, rule: str, config: str, reason: str) -> None:
        if not self.reason_against(rule, config):
            self.dropped.append({"rule": rule, "config": config, "reason": reason})

    def reason_against(self, rule: str, config: object) -> str:
        """Returns why the rule's configuration was dropped, or nothing if it was not."""
        return next((one["reason"] for one in self.dropped if (one["rule"], one["config"]) == (rule, str(config))), "")

    def _build(self, config: Config) -> Build:
        build = self.space.build(config).for_delivery()
        return build if self._is_timed else replace(build, times_dispatches=False)

    def _uncompiled(self, build: Build) -> list[Build]:
        """Returns the build, and the default one where that will have to give the answers, unless they are compiled."""
        scenario = self._scenario
        has_answers = scenario.framework or scenario.facts.get("checked_against") != DEFAULT_BUILD
        needs_default = self.runs and not has_answers and not self.verifier.default_verdict
        builds = [build, self._build(self._default)] if needs_default else [build]
        return [one for one in dict.fromkeys(builds) if one not in self._compiled]

    def _verdict(self, config: Config) -> Verdict:
        if config not in self._verdicts:
            is_default = config == self._default and not (self.runs and self.verifier.default_verdict)
            self._verdicts[config] = self.judge(self._build(config), is_default)
        return self._verdicts[config]

    def _sound_alone(self, config: Config) -> Config:
        """Returns the configuration once each of its rewrites has passed alone. Its own compile runs meanwhile."""
        config = self._without_dropped(config)
        if not self.runs:
            return config
        with self._compiling(config):
            if not (faults := self.rewrite_check.faults(config)):
                self.compiled(self._build(config))
        while faults:
            config = self._dropping(config, faults)
            faults = self.rewrite_check.faults(config)
        return config

    @contextmanager
    def _compiling(self, config: Config) -> Iterator[None]:
        """Starts the compiles that the configuration needs, if there is room, and meanwhile works out the answers."""
        build, timeout_s = self._build(config), self._session.settings.timeout_s
        if not self._ahead or self._session.compiler.jobs_for(build) == 1:
            yield
            return
        # The model's compile takes longest, and most of it is serial, so it keeps a core to itself.
        has_third_core = self._session.compiler.jobs > 2
        try:
            self._ahead.start(self._uncompiled(build), timeout_s)
            if has_third_core:
                self._ahead.start(self.rewrite_check.builds(config), timeout_s)
            with self._budget.stage("verifying"):
                layers = [] if config in self._verdicts else self.verifier.layers.builds(build)
            self._ahead.start(layers, timeout_s)
            self.rewrite_check.prepare(config)
            if not has_third_core:
                self._ahead.start(self.rewrite_check.builds(config), timeout_s)
            yield
            self._ahead.take(layers, self._budget.report_progress)  # the check finds it in the cache
        finally:
            self._ahead.drop()

    def _without_dropped(self, config: Config) -> Config:
        choices = {rule: self._next_best(rule, own) for rule, own in _choices(config).items()}
        return config if choices == _choices(config) else Plan.of({rule: own for rule, own in choices.items() if own})

    def _next_best(self, rule: str, config: Config) -> Config | None:
        """Returns the choice, unless it has been dropped. Then it is the first seed of a layout that has not failed.

        A match with only one layout gets a second try with other tiles.
        """
        if not (reason := self.reason_against(rule, config)):
            return config
        if reason == NOT_APPLIED or not isinstance(self.space, PlanSpace) or rule not in self.space.rewrites:
            return None
        seeds: Sequence[Config] = self.space.rewrites[rule].fallbacks()
        failed = [seed for seed in seeds if self.reason_against(rule, seed)]
        others = [seed for seed in seeds if all(seed.layout != one.layout for one in failed)]
        if not others and len(failed) == 1:
            others = [seed for seed in seeds if seed not in failed]
        return next(iter(others), None)

    def _dropping(self, config: Config, reasons: Mapping[str, str]) -> Config:
        for rule, reason in reasons.items():
            self.drop(rule, str(_choices(config)[rule]), reason)
        return self._without_dropped(config)

    def _attempt(self, config: Config) -> FinalBuild:
        """Judges the configuration's build, once every choice in it is in force."""
        binary = self.compiled(self._build(config))
        idle: list[str] = []
        if isinstance(self.space, PlanSpace) and isinstance(config, Plan) and isinstance(binary, Binary):
            idle = self.space.not_in_force(config, binary)
        if idle:
            return self._attempt(self._dropping(config, dict.fromkeys(idle, NOT_APPLIED)))
        self.find_reference(self._build(config))
        return FinalBuild(config, self._verdict(config))

    def _drop_culprit(self, choices: Mapping[str, Config]) -> None:
        """Drops one of the fewest choices with which the model still fails."""

        def verdict_with(rules: Sequence[str]) -> Verdict:
            if self.runs:
                self.verifier.release_all_but([])  # each build of a model is as large as its weights
            return self._verdict(Plan.of({rule: choices[rule] for rule in rules}))

        def fails(rules: Sequence[str]) -> bool:
            return not verdict_with(rules).binary

        replaced = [rule for rule in choices if any(rule == one["rule"] for one in self.dropped)]
        culprits = fewest(replaced if replaced and fails(replaced) else list(choices), fails)
        verdict = verdict_with(culprits)
        self.drop(culprits[-1], str(choices[culprits[-1]]), f"{verdict.status}: {verdict.reason}")
