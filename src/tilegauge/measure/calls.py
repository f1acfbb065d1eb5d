"""Runs a scenario's calls on a module or a framework, for their outputs."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.frontends.random_inputs import nudged_cases
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Answers, Outputs, is_worth_checking
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner

Call: TypeAlias = Callable[[Case], Sequence[Array]]  # raises WorkerLost

_BYTE_PRODUCTS = {
    "MatMulInteger",
    "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul",
    "QLinearMatMul",
    "QLinearConv",
    "QGemm",
}


def twins_of(scenario: Scenario, case: Case, call: Call, *others: Call) -> Outputs:
    """Returns other right outputs for a case: those of `call` on nudged inputs, and of `others` on the same."""
    twins, nudge = [], scenario.tolerance.nudge
    runs = [partial(call, twin) for twin in nudged_cases(case, nudge, scenario.usage)] if nudge else []
    for run in [*runs, *(partial(other, case) for other in others if nudge)]:
        with suppress(WorkerLost):
            twins.append(run())
    return twins


def plain_reference(framework: Peer, ops: Collection[str]) -> Peer:
    """Returns the framework without its optimizations, unless a model of these ops needs them for exact sums."""
    return replace(framework, is_optimized=not _BYTE_PRODUCTS.isdisjoint(ops), has_exact_sums=True)


def framework_answers(scenario: Scenario, runner: Runner, timeout_s: float) -> Answers:
    """Runs an imported model in its own framework, and again without the framework's optimizations.

    That run of a quantized model has some constants nudged. Its inputs may be only ids, which cannot be.
    """
    if not scenario.framework:
        return Answers()
    nudge = scenario.tolerance.nudge if scenario.tolerance.is_quantized else 0.0
    plain = plain_reference(scenario.framework, [node.op for node in (scenario.nodes or {}).values()])
    sums_bytes = scenario.tolerance.is_quantized or plain.is_optimized
    reference = replace(scenario.framework, has_exact_sums=True) if sums_bytes else scenario.framework
    callees = map(scenario.callee, (reference, replace(plain, nudge=nudge)))
    call, plainly = (partial(runner.outputs, callee, timeout_s=timeout_s) for callee in callees)
    cases, answers, twins, left_out = scenario.cases(), [], [], set()
    with hostlock.busy():
        for number, case in enumerate(cases):
            is_optional = case not in scenario.timed(cases)
            try:
                outputs = call(case)
            except WorkerLost as lost:
                if not is_optional:
                    return Answers(peer_reason=str(lost))
                outputs = []
            if is_optional and not is_worth_checking(outputs):
                left_out.add(number)
            else:
                answers.append(outputs)
                twins.append(twins_of(scenario, case, call, plainly))
    known = Answers(left_out=frozenset(left_out))
    return known.adding(scenario.framework.label, scenario, known.kept(cases), answers, twins)
