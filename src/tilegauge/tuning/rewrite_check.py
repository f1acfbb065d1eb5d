"""Checks each of a model's rewrites alone, and tightly. A whole model's bound is too loose to catch every bad kernel.

The reference is stock IREE's build of the very ops that the rewrite replaces. The inputs are such that no sum rounds,
whatever its order, so only the roundings of the epilogue are allowed for.
"""

import math

import numpy as np

from tilegauge.compiler.build import Build
from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import digest
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.match import ROWS, Match
from tilegauge.ir.program import Program
from tilegauge.ir.types import F32
from tilegauge.records.schema import ProblemFields
from tilegauge.targets.plans import Plan, PlanSpace
from tilegauge.targets.space import Config
from tilegauge.tuning.search import Search

_LARGEST = 4  # of the integers that an f32 operand holds; coarser types get -1, 0 and 1


def _case(match: Match, name: str, is_scaled: bool) -> Case:
    """With `is_scaled`, a power of two brings the sums near 1, where an epilogue such as a sigmoid is not flat."""
    rng, arrays = np.random.default_rng(is_scaled), list[Array]()
    operands = {match.lhs.argument, match.rhs.argument if match.rhs else None}
    largest = _LARGEST if match.loops.result.dtype.roundoff <= F32.roundoff else 1
    for at, type in enumerate(match.arguments):
        if type.dtype.bits == 1:
            values: Array = rng.integers(0, 2, type.shape)
        elif not type.dtype.is_float:
            # The scaled case has the largest sums that bytes can give, which shows one that saturates.
            values = rng.integers(64 if is_scaled else -128, 128, type.shape) | (0 if at in operands else 1)
        else:
            values = rng.integers(-largest, largest + 1, type.shape, np.int8).astype(np.float32)
            if is_scaled and at not in operands:
                values = (1 + np.abs(values)) / 4  # such as a variance, or a divisor
            elif is_scaled and at == match.lhs.argument and match.rhs:
                values /= 2 ** round(math.log2(largest * math.sqrt(match.loops.depth)))
        arrays.append(np.asarray(values).astype(type.dtype.numpy))
    return Case(name, tuple(arrays), None)


def _scenario(match: Match) -> Scenario:
    roundoff = max(value.dtype.roundoff for value in (match.loops.result, *match.epilogue))
    roundings = len(match.epilogue) + (match.loops.lhs.type.shape[-1] if match.op == ROWS else 0)
    tolerance = Tolerance(roundoff=roundoff, is_model=False, reduction_variance=roundings * roundoff**2, is_exact=True)
    program = Program(match.source, "main", match.arguments, (match.result_type,), match.loops, match.flops)
    cases = [_case(match, "small integers", False), _case(match, "scaled integers", True)]
    facts: ProblemFields = {"checked_against": "default build", "inputs": "made up"}
    return Scenario(program, digest(match.source), facts, cases.copy, tolerance=tolerance)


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
            verifier = session.executor.verifier(_scenario(space.rewrites[part].match))
            reference = verifier.judge(stock, compiled[stock], limit_s, is_default=True)
            verdict = verifier.judge(ours, compiled[ours], limit_s) if reference.binary else reference
            fault = "" if verdict.binary else f"{verdict.status}: alone, {verdict.reason}"
            if not reference.binary and not self._is_loosely_bound:
                fault = ""  # stock IREE cannot run these ops, and the whole model's check is tight enough
            self._faults[part, config] = fault
            verifier.release_all_but([])

    @property
    def _is_loosely_bound(self) -> bool:
        tolerance = self._search.scenario.tolerance
        return tolerance.is_quantized or tolerance.roundoff > F32.roundoff
