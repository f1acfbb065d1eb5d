"""Finds the first dispatch of B whose result is not that of A's dispatch for the same op of the source."""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tilegauge.api.comparing.entry import Entry
from tilegauge.compiler.build import Failure
from tilegauge.core.cases import Array, Case
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.ops import UnreadableIr
from tilegauge.measure.deviation import deviation
from tilegauge.measure.kernel_facts import computed_by
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session

_TRACE_FLAG = "--iree-flow-trace-dispatch-tensors"
Results: TypeAlias = dict[str, dict[str, Array]]  # by the op that gives a dispatch's result, then by the dispatch


class WrongDispatch(NamedTuple):
    name: str
    uncompared: list[str]  # since the last that agreed; A has no result of the same op, so the fault may lie in them


def first_wrong_dispatch(session: Session, a: Entry, b: Entry, case: Case) -> WrongDispatch | None:
    """Returns None where a side cannot be traced, or where no dispatch that both sides have shows the fault."""
    assert b.scenario
    try:
        right, suspect = _results(session, a, case), _results(session, b, case)
    except (WorkerLost, UnreadableIr):
        return None
    uncompared: list[str] = []
    for op, results in suspect.items():
        # One node may take several dispatches, of which only the last is sure to have its counterpart.
        *earlier, name = results
        answers = [answer for answer in right.get(op, {}).values() if _is_alike(answer, results[name])]
        if not answers:
            uncompared += results
        elif any(_agrees(results[name], answer, b.scenario.tolerance) for answer in answers):
            uncompared = []
        else:
            return WrongDispatch(name, [*uncompared, *earlier])
    return None


def _results(session: Session, entry: Entry, case: Case) -> Results:
    """Builds the side again with a trace of every dispatch, and returns the result of each one's first call."""
    scenario, build = entry.scenario, entry.build
    assert scenario and build and entry.runtime
    build = replace(build, flags=(*build.flags, _TRACE_FLAG), launches=1, overhead_launches=0, alone=True)
    (binary,) = entry.side.compile(session, [build], lambda: None)
    if isinstance(binary, Failure):
        return {}
    computed = computed_by(binary, scenario)
    with hostlock.busy(), Runner(entry.runtime) as runner:
        callee = scenario.callee(binary.calling(scenario.program.function))
        traced = runner.trace(callee, case, session.settings.timeout_s)
    results: Results = defaultdict(dict)
    for key, tensor in traced.items():
        name = key.rpartition("::")[2].removesuffix(" outputs")
        if name in computed and computed[name].last:
            results[computed[name].last][name] = tensor
    return results


def _is_alike(one: Array, other: Array) -> bool:
    return one.size == other.size and one.dtype == other.dtype


def _agrees(result: Array, answer: Array, tolerance: Tolerance) -> bool:
    """A result of another shape may be in another layout, so only its values are held to the answer's."""
    if result.shape != answer.shape:
        result, answer = np.sort(result, axis=None), np.sort(answer, axis=None)
    return not deviation(result, tolerance.around(answer)).mismatch
