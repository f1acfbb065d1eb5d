"""Runs cases through a float model to see what its layers get, and rounds their weights to suit that."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
from threadpoolctl import threadpool_limits

from tilegauge.compiler.build import PACK_AT_LOAD_FLAG, Failure, Poll
from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeWarning
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import fixed, is_open, typical
from tilegauge.measure.executor import LocalExecutor
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner
from tilegauge.targets.activations import sampled_rows
from tilegauge.targets.compensation import Moments, can_compensate, compensated
from tilegauge.targets.layers import Layer, RoundedWeights, checksum, trace_key
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.precisions import PRECISIONS, columns_view
from tilegauge.tuning.session import Session

_ROWS = 2048  # of a layer's input, from all cases together
_MOST_TRACED_BYTES = 256 << 20  # in one call


@dataclass(eq=False)
class _Watched:
    """A layer whose weights are to be rounded, and what has been seen of it."""

    layer: Layer
    match: Match
    precisions: Collection[str]
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    moments: Moments | None = None
    weights: Array | None = None

    @property
    def arguments(self) -> tuple[int, int]:
        """The numbers of the match's arguments that hold the activations and the weights."""
        assert self.match.rhs
        return self.match.lhs.argument, self.match.rhs.argument

    @property
    def keys(self) -> list[str]:
        return [trace_key(self.layer, argument) for argument in self.arguments]

    def see(self, traced: Mapping[str, Array], most_rows: int) -> None:
        """A call that does not reach the layer traces nothing of it."""
        activations, weights = map(traced.get, self.keys)
        if weights is not None:
            self.weights = weights
        if activations is not None:
            self.moments = self.moments or Moments(fixed(self.match.loops.depth))
            self.moments.add(sampled_rows(self.match, activations, most_rows, self.rng))

    def rounded(self) -> dict[tuple[str, str], RoundedWeights]:
        """Returns its weights in each precision, and lets go of what it has seen."""
        weights, moments, self.weights, self.moments = self.weights, self.moments, None, None
        if weights is None or not moments or not self.match.rhs or not np.isfinite(weights).all():
            return {}
        columns = columns_view(self.match, self.match.rhs, weights).reshape(-1, fixed(self.match.loops.depth))
        made: dict[object, RoundedWeights] = {}  # precisions may differ in their activations alone
        rounded, own_checksum = {}, checksum(weights)
        for name in self.precisions:
            precision = PRECISIONS[name]
            kind = precision.columns, precision.has_blocks, precision.is_rotated
            if kind not in made:
                made[kind] = RoundedWeights(compensated(columns, precision, moments), own_checksum)
            rounded[self.layer.name, name] = made[kind]
        return rounded


def calibrate(
    session: Session,
    scenario: Scenario,
    space: PlanSpace,
    plan: Plan,
    cases: Sequence[Case],
    precisions: Mapping[str, Collection[str]],
    on_poll: Poll = lambda: None,
) -> None:
    """From now on the space's builds have careful weights for these `precisions`, which are by layer.

    `plan` is one in floats. The cases must have no part in judging the builds, whose errors are least on them.
    """
    watched = []
    for name, own in precisions.items():
        match = space.rewrites[space.layers[name].rewrite].match
        coarse = [precision for precision in own if can_compensate(PRECISIONS[precision])]
        if (
            coarse
            and match.rhs
            and match.constant_weights
            and not is_open(match.arguments[match.rhs.argument].elements)
        ):
            watched.append(_Watched(space.layers[name], match, coarse))
    executor = session.executor
    if not (watched and cases and isinstance(executor, LocalExecutor)) or executor.runner.runtime.tools:
        return  # only our own worker keeps traces
    build = space.tracing(plan, {one.layer.name: one.arguments for one in watched})
    # The module holds the weights as they are, to trace them, so it had best pack them as it loads.
    binary = session.compile(replace(build, flags=(*build.flags, PACK_AT_LOAD_FLAG)), on_poll)
    if isinstance(binary, Failure):
        return _warn(binary.reason)
    try:
        rounded = _rounded(session, executor.runner, scenario.callee(binary), watched, cases, on_poll)
    except WorkerLost as lost:
        return _warn(str(lost))
    finally:
        session.compiler.discard(binary)
    return space.use_rounded(rounded, session.compiler.cache.new_folder())


def _warn(reason: str) -> None:
    message = f"weights are rounded without regard to the cases, since the layers' inputs could not be traced: {reason}"
    warnings.warn(message, TilegaugeWarning, stacklevel=1)


def _rounded(
    session: Session, runner: Runner, callee: Callee, watched: Sequence[_Watched], cases: Sequence[Case], on_poll: Poll
) -> dict[tuple[str, str], RoundedWeights]:
    rounded: dict[tuple[str, str], RoundedWeights] = {}
    pool = ThreadPoolExecutor(session.compiler.jobs)
    with hostlock.busy(), threadpool_limits(1):
        try:
            for group in _groups(watched):
                others = [key for one in watched if one not in group for key in one.keys]
                for case in cases:
                    on_poll()
                    known = [one.keys[1] for one in group if one.weights is not None]
                    traced = runner.trace(callee, case, session.settings.timeout_s, [*others, *known])
                    for one in group:
                        one.see(traced, math.ceil(_ROWS / len(cases)))
                for own in pool.map(_Watched.rounded, group):
                    on_poll()
                    rounded |= own
        finally:
            pool.shutdown(cancel_futures=True)
    return rounded


def _groups(watched: Sequence[_Watched]) -> Iterator[list[_Watched]]:
    """Yields as many layers at a time as there is room for."""
    group: list[_Watched] = []
    size_bytes = 0
    for one in watched:
        own_bytes = sum(typical(one.match.arguments[argument].size_bytes) for argument in one.arguments)
        if group and size_bytes + own_bytes > _MOST_TRACED_BYTES:
            yield group
            group, size_bytes = [], 0
        group.append(one)
        size_bytes += own_bytes
    yield group
