"""Checks each of a model's rewrites alone, and tightly. A whole model's bound is too loose to catch every bad kernel.

The reference is the very ops that the rewrite replaces, as NumPy computes them. Where NumPy lacks an op or gives
another answer, stock IREE's build of those ops has the last word. The inputs are such that no sum rounds, whatever its
order, so only the roundings of the epilogue are allowed for. Where this check cannot tell, it finds no fault, and the
check of the whole model decides.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from tilegauge.compiler.build import Binary, Build, Failure, Outcomes
from tilegauge.compiler.rewrites import replaces
from tilegauge.core.cases import Array, Case
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.matching.match import Match
from tilegauge.ir.ops import parse
from tilegauge.ir.reading.evaluation import evaluate
from tilegauge.ir.reading.scalar_ops import NotEvaluated
from tilegauge.ir.sizes import fixed_shape, is_open
from tilegauge.measure.verifier import Verdict
from tilegauge.runtime import hostlock
from tilegauge.targets.channels import RESULT, ChannelsLast, Move
from tilegauge.targets.layers import precision_of
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config, Space
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.exact_inputs import exact_scenario
from tilegauge.tuning.session import Session

_STAGE = "checking each rewrite"
# None of these changes a kernel. The model's own compile runs the verifier on the same ones.
_UNNEEDED = ("--verify", "--iree-hal-memoization", "--iree-hal-indirect-command-buffers")
_MOST_PREPARED_BYTES = 256 << 20  # of the arguments of the matches whose answers wait for the compiler


class _Alone(NamedTuple):
    """A rewrite as a program of its own."""

    rule: str
    build: Build
    compiled: Binary | Failure
    moves: Mapping[int, Move]  # of the tensors that it takes and gives
    precision: str = ""


class RewriteCheck:
    """Checks a space's rewrites alone, and each configuration of each rule once."""

    def __init__(self, session: Session, space: Space, budget: Budget) -> None:
        self._session, self._space, self._budget = session, space, budget
        self._rewrites = space.rewrites if isinstance(space, PlanSpace) else {}
        self._verdicts: dict[tuple[str, Config], Verdict | None] = {}
        self._builds: dict[tuple[str, Config | None], Build] = {}
        self._blas = ThreadpoolController()
        self._prepared: dict[tuple[str, str], Scenario | None] = {}

    def _chosen(self, plan: Config | None) -> dict[str, tuple[str, Config]]:
        """Returns the rule and the configuration of each choice that is a rewrite, of a match or of a single layer."""
        if not (isinstance(plan, Plan) and isinstance(self._space, PlanSpace)):
            return {}
        chosen = {choice: (self._space.rule_of(choice), config) for choice, config in plan.choices}
        return {choice: (rule, config) for choice, (rule, config) in chosen.items() if rule in self._rewrites}

    def _unchecked(self, plan: Config | None) -> list[tuple[str, Config]]:
        return [one for one in dict.fromkeys(self._chosen(plan).values()) if one not in self._verdicts]

    def _alone(self, rule: str, config: Config | None) -> Build:
        if (rule, config) not in self._builds:
            build = self._rewrites[rule].alone(config, self._moves(rule))
            given = {flag.partition("=")[0] for flag in build.flags}
            quick = [f"{name}=false" for name in _UNNEEDED if config and name not in given]
            self._builds[rule, config] = replace(build, flags=(*build.flags, *quick), is_only_run=True)
        return self._builds[rule, config]

    def _moves(self, rule: str) -> Mapping[int, Move]:
        """Returns the transpositions that NumPy does for the rewrite. Each compiles as slowly as a kernel."""
        match = self._rewrites[rule].match
        return {} if is_open(*match.sizes) else ChannelsLast(match).moves

    def builds(self, plan: Config | None) -> list[Build]:
        """Returns what `faults` has yet to compile for the plan, for a caller that starts those compiles early."""
        return [self._alone(rule, config) for rule, config in self._unchecked(plan)]

    def prepare(self, plan: Config) -> None:
        """Works out answers that `faults` will need, for a caller who would otherwise wait for the compiler."""
        room = _MOST_PREPARED_BYTES
        with self._budget.stage(_STAGE):
            for rule, config in self._unchecked(plan):
                self._prepared[rule, precision_of(config)] = scenario = self._by_numpy(rule, precision_of(config))
                room -= sum(x.nbytes for case in scenario.cases() for x in case.inputs) if scenario else 0
                if room < 0:
                    break

    def verdicts(self, plan: Config | None) -> dict[str, Verdict | None]:
        """Returns the verdict on each of the plan's rewrites, by name. None means that no reference gave an answer."""
        unchecked, ours = self._unchecked(plan), []
        with self._budget.stage(_STAGE):
            compiled = self._compile(self.builds(plan))
            for rule, config in unchecked:
                build = self._alone(rule, config)
                ours.append(_Alone(rule, build, compiled[build], self._moves(rule), precision_of(config)))
            self._verdicts |= dict(zip(unchecked, self._judged(ours), strict=True))
        return {choice: self._verdicts[one] for choice, one in self._chosen(plan).items()}

    def faults(self, plan: Config | None) -> dict[str, str]:
        """Returns what is wrong with each of the plan's rewrites that fails, by its name."""
        return _faults(self.verdicts(plan))

    def faults_in(self, spec: bytes) -> dict[str, str]:
        """Returns the faults of the rewrites in a delivered folder's spec, as they are written there."""
        rules = [rule for rule, choices in self._rewrites.items() if replaces(spec, rule, choices.match)]
        if not rules:
            return {}
        functions = spec.decode().partition("transform.named_sequence")[0] + "}\n"
        source = functions.replace("util.func private @rewrite_", "util.func public @rewrite_")
        build = replace(self._alone(rules[0], None), source=source, function=rules[0], delivery=True)
        with self._budget.stage(_STAGE):
            if isinstance(module := self._compile([build])[build], Failure):
                return {}
            verdicts = self._judged([_Alone(rule, build, module.calling(rule), {}) for rule in rules])
        return _faults(dict(zip(rules, verdicts, strict=True)))

    def _compile(self, builds: Sequence[Build]) -> Outcomes:
        return self._session.compile_all(builds, self._budget.report_progress)

    def _judged(self, ours: Sequence[_Alone]) -> list[Verdict | None]:
        verdicts = []
        for alone in ours:
            key = alone.rule, alone.precision
            scenario = self._prepared.pop(key) if key in self._prepared else self._by_numpy(*key)
            verdicts.append(self._judge(scenario, alone) if scenario else None)
        doubtful = {at: ours[at] for at, verdict in enumerate(verdicts) if not verdict or verdict.status == "wrong"}
        stock = self._compile([self._alone(alone.rule, None) for alone in doubtful.values()])
        for at, alone in doubtful.items():
            if scenario := self._by_stock(alone.rule, alone.precision, stock):
                verdicts[at] = self._judge(scenario, alone)
        return verdicts

    def _judge(self, scenario: Scenario, alone: _Alone) -> Verdict:
        cases = [_moved(case, alone.moves) for case in scenario.cases()]
        verifier = self._session.executor.verifier(replace(scenario, cases=cases.copy))
        verdict = verifier.judge(alone.build, alone.compiled, self._session.settings.timeout_s)
        verifier.release_all_but([])
        return verdict

    def _by_numpy(self, rule: str, precision: str) -> Scenario | None:
        """Returns the match's scenario, with answers in its cases."""
        match = self._rewrites[rule].match
        with hostlock.busy(), self._blas.limit(limits=1):  # its idle threads would spin on the compiler's cores
            scenario, (function,) = exact_scenario(match, precision, is_reference=True), parse(match.source).body
            try:
                answers = {case: evaluate(function, case.inputs) for case in scenario.cases()}
            except NotEvaluated:
                return None
            cases = [replace(case, expected=(scenario.tolerance.around(x),)) for case, x in answers.items()]
            return _for_kernel(match, precision, scenario, cases)

    def _by_stock(self, rule: str, precision: str, compiled: Outcomes) -> Scenario | None:
        """Returns the match's scenario with the answers of its stock build, which `compiled` holds."""
        match, build = self._rewrites[rule].match, self._alone(rule, None)
        scenario = exact_scenario(match, precision, is_reference=True)
        verifier = self._session.executor.verifier(scenario)
        verdict = verifier.judge(build, compiled[build], self._session.settings.timeout_s, is_default=True)
        verifier.release_all_but([])
        if not verdict.binary:
            return None
        (answers,) = verifier.answers.by_source.values()
        cases = [replace(case, expected=tuple(x)) for case, x in zip(verifier.cases, answers, strict=True)]
        return _for_kernel(match, precision, scenario, cases)


def _for_kernel(match: Match, precision: str, reference: Scenario, cases: list[Case]) -> Scenario:
    """Takes the reference's cases with their answers. A kernel that rounds gets them as they were before rounding."""
    if not precision:
        return replace(reference, cases=cases.copy)
    scenario = exact_scenario(match, precision)
    pairs = zip(scenario.cases(), cases, strict=True)
    return replace(scenario, cases=[replace(case, expected=rounded.expected) for case, rounded in pairs].copy)


def _moved(case: Case, moves: Mapping[int, Move]) -> Case:
    def moved(x: Array, at: int) -> Array:
        if at not in moves:
            return x
        return np.ascontiguousarray(x.reshape(fixed_shape(moves[at].shape)).transpose(moves[at].order))

    (answer,) = case.expected or ()
    tolerance = moved(np.broadcast_to(answer.tolerance, answer.values.shape), RESULT)
    answer = replace(answer, values=moved(answer.values, RESULT), tolerance=tolerance)
    return replace(case, inputs=tuple(moved(x, at) for at, x in enumerate(case.inputs)), expected=(answer,))


def _faults(verdicts: Mapping[str, Verdict | None]) -> dict[str, str]:
    failed = {rule: verdict for rule, verdict in verdicts.items() if verdict and not verdict.binary}
    return {rule: f"{verdict.status}: alone, {verdict.reason}" for rule, verdict in failed.items()}
