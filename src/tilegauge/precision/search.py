"""Finds the fastest build of one model that holds a budget of error. The float build has been made and checked."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import TypeAlias

from tilegauge.compiler.build import Binary, Failure
from tilegauge.core.cases import Case
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.types import dtype_of
from tilegauge.measure.ahead import CompilesAhead
from tilegauge.measure.answers import GROSS_ERROR
from tilegauge.measure.verifier import Verdict
from tilegauge.precision.cases import CaseSplit
from tilegauge.precision.choice import (
    FLOAT,
    LEAST_GAIN,
    Choice,
    Option,
    Options,
    common_precisions,
    estimated_error,
    faster,
    fastest_within,
    gain,
    is_faster,
    likeliest,
    likely_to_hold,
    nearest_allowed,
    precisions_of,
    uniform_choices,
    with_careful_stems,
    with_times,
    without_spare_precisions,
)
from tilegauge.precision.error_budget import WORST_CALL, ErrorBudget
from tilegauge.precision.estimate import with_errors
from tilegauge.precision.gauge import Errors, Gauge, float_model_of
from tilegauge.precision.switched import MOST_BRANCHES, switched_build, switches
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.precisions import reads_samples
from tilegauge.targets.space import Config
from tilegauge.tuning.budget import Budget
from tilegauge.tuning.calibration import calibrate
from tilegauge.tuning.final_build import FinalBuild, FinalBuilds
from tilegauge.tuning.narrowing import Measurements
from tilegauge.tuning.session import Session

_LONGEST_ESTIMATE_S = 40.0
_AIMING_ROUNDS, _AIMING_CASES = 3, 8
# The share of the budget that each build aims at. Each miss makes the next more careful, so that few are needed.
_AIMS = (0.96, 0.96, 0.9, 0.75, 0.5)
_WELL_USED = 0.88  # of the budget; what is left is not worth another build
_LARGEST_STEP = 4.0  # by which an allowance is changed at once
_USUAL_ERROR = 0.05  # in the norm, for a guess where the budget is by the user's function
# Times, in first builds: what the whole choice may take, what it takes at least, and what one confirmation takes.
_BUILDS_AHEAD, _FEWEST_BUILDS_AHEAD, _BUILDS_TO_CONFIRM = 18, 6, 3
_CHECKED_CASES = 3
_MANY_VALUES = 512  # in so many outputs, one case shows a layer's error within a few percent
_CASES_FOR_FEW_VALUES = 3
_LARGEST_STEM = 0.2  # of the time; a larger first layer is the model itself, and the held-out cases judge it
_TIE_BREAK = 1e-3  # the user's function may be 0 for every single layer, and then the norm ranks them
_NONE_FASTER = "no layer has a precision that this CPU runs faster"

Simulation: TypeAlias = Callable[[Choice, Sequence[Case]], Errors]  # calls the switched module


class NoGain(Exception):
    """Says why the model stays in floats, as a clause."""


@dataclass(frozen=True)
class Workbench:
    """What `tune` or `build` has at hand for one model."""

    session: Session
    scenario: Scenario
    finals: FinalBuilds
    clock: Budget
    floats: FinalBuild
    measurements: Measurements | None = None  # without them, times come from the cost model


@dataclass(frozen=True)
class Measured:
    """A build, and its errors on the held-out cases."""

    plan: Plan
    choice: Choice
    errors: Errors
    verdict: Verdict | None = None  # on its checked delivery; without one, the switched module stood in for it


class PrecisionSearch:
    def __init__(self, bench: Workbench, space: PlanSpace, float_plan: Plan, budget: ErrorBudget) -> None:
        self._bench, self._space, self._float_plan, self._budget = bench, space, float_plan, budget
        self._clock, self._measurements = bench.clock, bench.measurements
        self._usual_error = _USUAL_ERROR if budget.function else budget.max_error
        self._candidates: Options = {}
        self._common: Sequence[str] = ()  # the precisions that get a build with them throughout
        self._options: Options = {}  # those that are faster than floats, with their errors
        self._stems: set[str] = set()
        self.gauge = Gauge(bench.session, bench.scenario, budget)
        self.held_out: Sequence[Case] = ()
        self.measured: list[Measured] = []
        self.times_ns: dict[Plan, float] = {}  # of whole builds, all from one alternation
        self.peer_ns: float | None = None

    def run(self, split: CaseSplit) -> None:
        """Fills `measured`. Raises NoGain if there is nothing to choose."""
        self._candidates = self._rated_options()
        self._common, self._stems = common_precisions(self._candidates), self._find_stems()
        if not (float_model := float_model_of(self._bench.scenario, self._bench.finals.verifier)):
            raise NoGain("neither a framework nor IREE's default build gives the float answers")
        with self._clock.stage("running the cases"):
            ranking, self.held_out = (self.gauge.load(own, float_model) for own in (split.ranking, split.held_out))
            calibration = self.gauge.load(split.calibration, float_model)
        outputs = self.gauge.float_outputs[ranking[0]][0].values()
        if not self._budget.function and not any(dtype_of(values).roundoff for values in outputs):
            raise NoGain("the model has no float output to measure an error on; in Python, give an error_function")
        seen = [*ranking, *calibration][:_AIMING_CASES]
        if self._measurements and not self._has_time_for(_BUILDS_AHEAD):
            self._secure_one(seen)
        if self._has_time_for(_FEWEST_BUILDS_AHEAD) or not self.best():
            self._confirm_steps(self._with_better_tiles(self._chosen(ranking, calibration, seen)))
        if self._measurements:
            self._race(self._measurements)

    def _has_time_for(self, builds: int) -> bool:
        return not self._measurements or self._clock.left_s > builds * self._measurements.delivery.first_s

    def _chosen(self, ranking: Sequence[Case], calibration: Sequence[Case], seen: Sequence[Case]) -> Choice:
        """Measures each layer's times and errors, and returns the choice that should fill the budget."""
        candidates = self._candidates = self._timed(self._candidates)
        with self._clock.until(time.monotonic() + self._clock.left_s / 3 if self._measurements else math.inf):
            self._calibrate(faster(candidates), calibration)
        switched = self._switched(candidates)

        def simulated(choice: Choice, cases: Sequence[Case], is_quick: bool = False) -> Errors:
            self._clock.report_progress()
            return self.gauge.errors(switched, cases, switches(choice, candidates), is_quick)

        with self._clock.stage("measuring errors"):
            options = self._with_errors(faster(candidates), partial(simulated, is_quick=True), ranking)
            self._options = with_careful_stems(options, self._stems, self._budget.max_error)
            choice = self._stepped_back(self._aimed(simulated, seen), simulated)
            for uniform in uniform_choices(candidates, self._common):
                if all(precisions_of(build.choice) != precisions_of(uniform) for build in self.measured):
                    self.measured.append(Measured(self._by_rule(uniform), uniform, simulated(uniform, self.held_out)))
        self.gauge.release()
        self._bench.session.compiler.discard(switched)
        return choice

    def best(self) -> Measured | None:
        """Returns the fastest delivery that holds the budget."""
        holding = [build for build in self.measured if build.verdict and self._used_by(build) <= 1]
        if all(build.plan in self.times_ns for build in holding):
            return min(holding, key=lambda build: self.times_ns[build.plan], default=None)
        return max(holding, key=lambda build: gain(build.choice, self._candidates), default=None)

    def _used_by(self, build: Measured) -> float:
        return self._budget.used_by(build.errors.by_budget)

    def _rated_options(self) -> Options:
        """Returns each layer's options, with their cycles by the cost model."""
        options: dict[str, list[Option]] = {}
        for layer, config in self._space.layer_configs(self._float_plan).items():
            rated = dict(self._space.rewrites[self._rule(layer)].precisions())
            if rated.keys() > {FLOAT}:
                options[layer] = [Option(FLOAT, config, rated.pop(FLOAT)[0])]
                options[layer] += [Option(precision, own, cycles) for precision, (cycles, own) in rated.items()]
        if not options:
            raise NoGain(_NONE_FASTER)
        return without_spare_precisions(likeliest(options, self._usual_error, MOST_BRANCHES), self._usual_error)

    def _find_stems(self) -> set[str]:
        """Returns the small layers that read raw inputs, whose contrast no norm has evened out and no case bounds."""
        space, total = self._space, sum(own[0].time for own in self._candidates.values())
        small = [layer for layer, own in self._candidates.items() if own[0].time <= _LARGEST_STEM * total]
        first = next(iter(space.layers))
        return {layer for layer in small if layer == first or reads_samples(space.rewrites[self._rule(layer)].match)}

    def _timed(self, options: Options) -> Options:
        """Returns the options in the precisions that are faster than floats in at least one layer."""
        if self._measurements:
            options = self._with_measured_times(options, self._measurements)
        if not (winners := {option.precision for own in faster(options).values() for option in own}):
            raise NoGain(_NONE_FASTER)
        return {layer: [one for one in own if one.precision in winners] for layer, own in options.items()}

    def _with_measured_times(self, options: Options, measurements: Measurements) -> dict[str, list[Option]]:
        """Profiles one build for each common precision. One whose build fails is never the faster."""
        self._bench.finals.verifier.narrow_call_error = math.inf  # a build that is far off still tells its times
        plans = [self._float_plan, *map(self._by_rule, uniform_choices(options, self._common))]
        times_ns: dict[tuple[str, Config], float] = {}
        for plan, by_rule in reversed(list(zip(plans, measurements.rule_times_ns(plans), strict=True))):
            times_ns |= {(rule, config): by_rule[rule] for rule, config in plan.choices if rule in by_rule}

        def timed(own: Sequence[Option], rule: str) -> list[Option]:
            count = self._space.rewrites[rule].match.count
            return with_times(own, [times_ns.get((rule, one.config), math.nan) / count for one in own], self._common)

        return {layer: timed(own, self._rule(layer)) for layer, own in options.items()}

    def _rule(self, layer: str) -> str:
        return self._space.layers[layer].rewrite

    def _by_rule(self, choice: Choice) -> Plan:
        """Returns the plan in which like layers all have the option that most of them have in the choice."""
        votes = Counter((self._rule(layer), option.config) for layer, option in choice.items())
        return Plan.of(dict(self._float_plan.choices) | dict(voted for voted, _ in reversed(votes.most_common())))

    def _calibrate(self, options: Options, cases: Sequence[Case]) -> None:
        session, scenario, clock = self._bench.session, self._bench.scenario, self._clock
        precisions = {layer: [option.precision for option in own] for layer, own in options.items()}
        with clock.stage("rounding the weights"):
            calibrate(session, scenario, self._space, self._float_plan, cases, precisions, clock.report_progress)

    def _secure_one(self, cases: Sequence[Case]) -> None:
        """Confirms a build with one precision throughout, by the cost model, in case the time runs out.

        The stems stay in floats, since their own errors are not known.
        """
        options = {layer: own for layer, own in self._candidates.items() if layer not in self._stems}
        choices = uniform_choices(options, likely_to_hold(self._common, self._usual_error))
        for choice in sorted(choices, key=lambda choice: -gain(choice, self._candidates)):
            self._confirm(choice, screening=cases)
            if secured := self.best():
                each = fmean(secured.errors.by_budget) / math.sqrt(len(secured.choice))
                shared = {layer: replace(option, error=each) for layer, option in secured.choice.items()}
                self.measured[-1] = replace(secured, choice=shared)
                return

    def _switched(self, options: Options) -> Binary:
        assert self._bench.floats.verdict.binary
        with self._clock.stage("compiling"):
            build = switched_build(self._space, self._float_plan, self._bench.floats.verdict.binary, options)
            binary = self._bench.session.compile(build, self._clock.report_progress)
        if isinstance(binary, Failure):
            raise NoGain(f"the module that measures each layer's error does not compile ({binary.reason})")
        return binary

    def _with_errors(self, options: Options, simulated: Simulation, cases: Sequence[Case]) -> Options:
        """Measures them on the hardest cases, so that the layers which make some inputs far worse count for more."""
        in_floats = {case: simulated({}, [case]).float_digest for case in cases}
        coarsest = simulated(fastest_within(math.inf, options), cases)
        hardness = dict(zip(cases, coarsest.by_budget, strict=True))
        outputs = self.gauge.float_outputs[cases[0]][0].values()
        has_many = all(values.size >= _MANY_VALUES for values in outputs if dtype_of(values).roundoff)
        enough = 1 if has_many and not self._budget.function else _CASES_FOR_FEW_VALUES

        def error_of(choice: Choice) -> float:
            """Returns infinity if no case shows anything of these layers, since other inputs may depend on them."""
            shown = []
            for case in sorted(cases, key=hardness.__getitem__, reverse=True):
                own = simulated(choice, [case])
                if not in_floats[case] or own.float_digest != in_floats[case]:
                    shown.append(math.hypot(own.by_budget[0], _TIE_BREAK * self._budget.max_error * own.in_norm[0]))
                if len(shown) == enough:
                    break
            return fmean(shown or [math.inf])

        limit_s = min(_LONGEST_ESTIMATE_S, self._clock.left_s / 4) if self._measurements else _LONGEST_ESTIMATE_S
        kinds = {layer: self._rule(layer) for layer in options}
        return with_errors(options, kinds, error_of, self._budget.max_error, time.monotonic() + limit_s)

    def _aimed(self, simulated: Simulation, cases: Sequence[Case]) -> Choice:
        """Returns a choice that about fills the budget on cases that are not held out. Errors add only roughly."""
        choice = fastest_within(self._budget.max_error, self._options)
        for _ in range(_AIMING_ROUNDS if choice else 0):
            rescaled = self._rescaled(choice, simulated(choice, cases), _AIMS[0])
            if not rescaled or rescaled == choice:
                break
            choice = rescaled
        return choice

    def _stepped_back(self, choice: Choice, simulated: Simulation) -> Choice:
        """Calibration flatters its own cases, so a step back is often needed, and here it takes no compile."""
        for number, aim in enumerate(_AIMS[:_AIMING_ROUNDS]):
            if not choice:
                break
            errors = simulated(choice, self.held_out)
            if number and self._budget.used_by(errors.by_budget) <= 1:
                break
            choice, earlier = self._rescaled(choice, errors, aim), choice
            if choice == earlier:
                break
        return choice

    def _rescaled(self, choice: Choice, errors: Errors, aim: float) -> Choice:
        """Returns the choice that should take the share `aim` of the budget, given the errors that this one has."""
        used = self._budget.used_by(errors.by_budget)
        if _WELL_USED <= used <= 1:
            return choice
        factor = aim / min(max(used, 1 / _LARGEST_STEP), _LARGEST_STEP)
        return fastest_within(factor * estimated_error(choice), self._options)

    def _with_better_tiles(self, choice: Choice) -> Choice:
        """Tunes the kernels that the choice uses most, with a third of the time that can be spared."""
        if not (self._measurements and choice):
            return choice
        plan, delivery = self._by_rule(choice), self._measurements.delivery
        spare_s = self._clock.left_s - delivery.needs_s() - _BUILDS_TO_CONFIRM * delivery.first_s
        tuned = dict(self._measurements.improved(plan, time.monotonic() + spare_s / 3).choices)
        better = {(rule, config): tuned[rule] for rule, config in plan.choices}

        def retiled(option: Option, layer: str) -> Option:
            return replace(option, config=better.get((self._rule(layer), option.config), option.config))

        self._options = {layer: [retiled(one, layer) for one in own] for layer, own in self._options.items()}
        return {layer: retiled(option, layer) for layer, option in choice.items()}

    def _confirm_steps(self, choice: Choice) -> None:
        """Builds the choice, and steps back until one holds. One that leaves much of the budget gets one step forward.

        All that the held-out cases tell the next choice is one number, so a few tries do not fit the choice to them.
        """
        tried: list[Choice] = []
        has_held = False
        for next_aim in (*_AIMS[1:], 0.0):
            if not choice or choice in tried:
                return
            tried.append(choice)
            if not (errors := self._confirm(choice)) or has_held:
                return
            has_held = self._budget.used_by(errors.by_budget) <= 1
            choice = self._rescaled(choice, errors, next_aim)
            if has_held and not is_faster(choice, tried[-1], self._options):
                return

    def _confirm(self, choice: Choice, screening: Sequence[Case] = ()) -> Errors | None:
        """Builds and checks a delivery, and runs that very binary on the held-out cases. None means no time is left.

        A build that is over the budget on the `screening` cases is given up before its checks, which take long.
        """
        wanted = self._float_plan.with_layers({layer: option.config for layer, option in choice.items()})
        for at, known in enumerate(self.measured):
            if known.verdict and known.plan == wanted:  # from `_secure_one`, which knew no layer's own error
                self.measured[at] = replace(known, choice=choice)
                return known.errors
        session = self._bench.session
        with closing(CompilesAhead(session.compiler)) as ahead:
            # Most of a model's compile is serial, so the one that checks the hand-overs runs beside the delivery's.
            if (apart := self._space.without_hand_overs(wanted)) and session.compiler.jobs_for(apart) > 1:
                ahead.start([apart], session.settings.timeout_s)
            if screening and not self._holds_on(screening, wanted):
                return Errors.infinite(len(self.held_out))
            if not (built := self._checked_delivery(wanted)):
                return None
            plan, binary = built.config, built.verdict.binary
            assert isinstance(plan, Plan)
            configs = self._space.layer_configs(plan)
            kept = {layer: option for layer, option in choice.items() if configs.get(layer) == option.config}
            if not (binary and kept):
                return Errors.infinite(len(self.held_out))
            with self._clock.stage("measuring errors"):
                errors = self.gauge.errors(binary, self.held_out)
            if holds := self._budget.used_by(errors.by_budget) <= 1:
                self._check_hand_overs(plan, errors, ahead)
        # It takes the place of any build in the same precisions, unless that is a delivery and this one does not hold.
        others = [build for build in self.measured if precisions_of(build.choice) != precisions_of(kept)]
        deliveries = [precisions_of(build.choice) for build in self.measured if build.verdict]
        if holds or precisions_of(kept) not in deliveries:
            self.measured = [*others, Measured(plan, kept, errors, built.verdict)]
        return errors

    def _holds_on(self, cases: Sequence[Case], plan: Plan) -> bool:
        """Compiles the plan's delivery, which its checks then need not do again."""
        binary = self._bench.finals.compiled(self._space.build(plan).for_delivery())
        if isinstance(binary, Failure):
            return False
        with self._clock.stage("measuring errors"):
            return self._budget.used_by(self.gauge.errors(binary, cases).by_budget) <= 1

    def _checked_delivery(self, plan: Plan) -> FinalBuild | None:
        finals, in_norm = self._bench.finals, self._budget.max_error
        if self._budget.function:  # which says nothing of the norm
            in_norm = max((error for build in self.measured for error in build.errors.in_norm), default=math.inf)
        finals.verifier.narrow_call_error = max(GROSS_ERROR, 2 * WORST_CALL * in_norm)
        return self._measurements.delivery.built(plan) if self._measurements else finals.of(plan)

    def _check_hand_overs(self, plan: Plan, errors: Errors, ahead: CompilesAhead) -> None:
        """No kernel's own check sees what layers hand each other. Without that, a build must give the very same."""
        if not (build := self._space.without_hand_overs(plan)):
            return
        session, on_poll = self._bench.session, self._clock.report_progress
        with self._clock.stage("checking each rewrite"):
            binary = ahead.take([build], on_poll).get(build) or session.compile(build, on_poll)
            if isinstance(binary, Failure):
                raise NoGain(f"the module that checks what layers hand over does not compile ({binary.reason})")
            apart = self.gauge.errors(binary, self.held_out[:_CHECKED_CASES]).in_norm
        self.gauge.release()
        session.compiler.discard(binary)
        if list(apart) != list(errors.in_norm[:_CHECKED_CASES]):
            raise NoGain("layers that hand each other rounded rows give other answers, which is a fault of tilegauge")

    def _race(self, measurements: Measurements) -> None:
        """Times every build. One precision throughout may hold too, and be faster than its layers' times add up to."""
        plans = [self._float_plan, *(build.plan for build in self.measured)]
        times_ns, self.peer_ns = measurements.times_ns(plans)
        self.times_ns = {plan: time_ns for plan, time_ns in zip(plans, times_ns, strict=True) if time_ns}
        holding = [build for build in self.measured if build.plan in self.times_ns and self._used_by(build) <= 1]
        best, fastest = self.best(), min(holding, key=lambda build: self.times_ns[build.plan], default=None)
        best_ns = self.times_ns.get(best.plan if best else self._float_plan, 0)
        if fastest and not fastest.verdict and LEAST_GAIN * self.times_ns[fastest.plan] < best_ns:
            choice = nearest_allowed(fastest.choice, self._options)
            self._confirm(choice)
            for build in self.measured:
                if precisions_of(build.choice) == precisions_of(choice):
                    self.times_ns.setdefault(build.plan, self.times_ns[fastest.plan])
