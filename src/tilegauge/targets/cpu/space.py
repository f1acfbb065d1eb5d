"""The CPU's configurations: those of one match, of a generated kernel, which is one match alone, and of a file."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from tilegauge.compiler.build import Build
from tilegauge.compiler.rewrites import folds_at_once
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.matching.match import Match
from tilegauge.ir.ops import Op, parse
from tilegauge.ir.program import Program
from tilegauge.ir.sizes import Size, case_counts, is_open, sampled
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.channels import RESULT, ChannelsLast
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.hand_over import Form
from tilegauge.targets.cpu.rewrites import REWRITES
from tilegauge.targets.cpu.rewrites.bands import Bands
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.schedules import schedules_of
from tilegauge.targets.cpu.stock import KERNEL_STOCK, model_stock
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated
from tilegauge.targets.matches import MatchChoices, matches_of
from tilegauge.targets.plans import REWRITTEN, PlanSpace
from tilegauge.targets.precisions import PRECISIONS
from tilegauge.targets.space import Knobs, mixed
from tilegauge.targets.stock import with_stock_flags

_REPEAT_PENALTY = 0.12
_HOPELESS = 3.0  # times the cycles of the best seed
_WORTH_ROUNDING = 0.88  # times the cycles of a finer precision
_LARGE_RESULT_BYTES = 2 << 20  # its layer takes far longer than a further command buffer
_MOST_HELD_BYTES = 32 << 20  # in one command buffer; padding and the ops that are left to IREE come on top


class MatchSpace(MatchChoices):
    """Every rewrite that applies to a match, under each of its schedules."""

    def __init__(self, cpu: Cpu, match: Match, precision: str = "f32", submits: bool = False) -> None:
        """Seeds are in the model's own precision, and in that one. With `submits`, a command buffer ends after it."""
        super().__init__(cpu.flags, match)
        self._cpu, self._channels, self._submits = cpu, ChannelsLast(match), submits
        self._precisions = [""] if precision == "f32" else ["", precision]
        self._rewrites: dict[str, dict[str, Rewrite]] = {}

    def rewrites(self, precision: str) -> dict[str, Rewrite]:
        """Returns the rewrites of one precision, by their forms."""
        if precision not in self._rewrites:
            offers = (one for kind in REWRITES for one in kind.offers(self._cpu, self._channels.match, precision))
            self._rewrites[precision] = {rewrite.name: rewrite for rewrite in offers}
        return self._rewrites[precision]

    @cached_property
    def _ranked(self) -> list[Rated]:
        rewrites = [rewrite for precision in self._precisions for rewrite in self.rewrites(precision).values()]
        return mixed((rewrite.seeds() for rewrite in rewrites), _REPEAT_PENALTY)

    def seeds(self) -> list[CpuConfig]:
        return [config for cycles, config in self._ranked if cycles <= _HOPELESS * self._ranked[0][0]]

    def fallbacks(self) -> list[CpuConfig]:
        return [config for _, config in self._ranked]

    def precisions(self) -> dict[str, Rated]:
        """Returns the best seed in f32, and in each precision that should be faster than all of a higher grade."""
        best = {}
        for name in PRECISIONS:
            rewrites = self.rewrites("" if name == "f32" else name).values()
            if seeds := [seed for rewrite in rewrites for seed in rewrite.seeds()]:
                best[name] = min(seeds, key=lambda seed: seed[0])

        def is_worth(name: str) -> bool:
            finer = [cycles for other, (cycles, _) in best.items() if PRECISIONS[other].grade > PRECISIONS[name].grade]
            return best[name][0] <= _WORTH_ROUNDING * min(finer, default=math.inf)

        return {name: best[name] for name in filter(is_worth, best)} if "f32" in best else {}

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = self.rewrites(config.precision)[config.form].neighbours(config) if config.along else []
        return [near for near in dict.fromkeys(moves) if near != config]

    def restore(self, knobs: Knobs) -> CpuConfig:
        config = CpuConfig(**knobs)
        # Trials that were stored before configurations had a precision say it only by their form.
        is_rounded = config.form == "bf16" and config.form not in self.rewrites("")
        return replace(config, precision="bf16") if is_rounded else config

    def _is_moved(self, tensor: int, type: TensorType) -> bool | None:
        """Says whether an argument or the result has its channels moved last; None if it is also reshaped."""
        move = self._channels.moves.get(tensor)
        return None if move and move.shape != type.shape else bool(move)

    def wanted(self, config: CpuConfig) -> Mapping[int, Form]:
        forms = self.rewrites(config.precision)[config.form].wanted
        moved = {at: self._is_moved(at, self.match.arguments[at]) for at in forms}
        return {at: replace(forms[at], is_moved=is_moved) for at, is_moved in moved.items() if is_moved is not None}

    def can_give(self, config: CpuConfig, forms: Sequence[Any]) -> bool:
        is_alike = {form.is_moved for form in forms} == {self._is_moved(RESULT, self.match.result_type)}
        return is_alike and self.rewrites(config.precision)[config.form].can_give(config, forms)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        fn.claiming_threads = self._cpu.threads if self._cpu.threads > 1 and self._cpu.architecture == "x86_64" else 0
        value = self.rewrites(config.precision)[config.form].emit(fn, self._channels.arguments(fn, arguments), config)
        if self._submits:
            value = fn.submitted(value)
        return self._channels.restored(fn, value)


def _timed_sizes(size: Size) -> list[int]:
    return [sampled(size, case) for case in range(max(1, case_counts(size)[0]))]


def _submitting(matches: Sequence[Match]) -> set[int]:
    """Returns the numbers of the matches after which a command buffer should end.

    A command buffer's temporaries are one allocation. IREE pools none over 64 MiB, so a larger one takes a page fault
    for each of its pages, in every call. And temporaries of different open sizes have no memory in common.
    """
    results = [match.result_type.size_bytes for match in matches]
    # Where even the smallest case is large, a submission costs little, and serves sizes past the largest.
    chosen = {at for at, size in enumerate(results) if is_open(size) and min(_timed_sizes(size)) >= _LARGE_RESULT_BYTES}
    places = sorted((one.position, number) for number, match in enumerate(matches) for one in match.occurrences)
    layers, held = {position for position, _ in places}, dict[int, int]()
    for _, number in places:
        match = matches[number]
        weights = match.rhs.argument if match.rhs and match.constant_weights else None
        sizes, producers = [type.size_bytes for type in match.arguments], match.occurrences[0].producers
        if is_open(results[number]):  # what an earlier layer gave has been counted
            taken = [size for size, one in zip(sizes, producers, strict=True) if is_open(size) and one not in layers]
        else:
            taken = [size for at, size in enumerate(sizes) if at != weights and match.first_reads[at] == at]
            held = {other: size for other, size in held.items() if is_open(results[other])}
        held[number] = sum(max(_timed_sizes(size)) for size in (results[number], *taken))
        if number in chosen or sum(held.values()) > _MOST_HELD_BYTES:
            chosen.add(number)
            held.clear()
    return chosen


class CpuSpace:
    """The builds of a generated kernel. A rewrite's function takes the place of its source."""

    def __init__(self, cpu: Cpu, program: Program) -> None:
        self._cpu, self._program = cpu, program

    @cached_property
    def _match(self) -> MatchSpace:
        (match,) = find_matches(parse(self._program.source))
        return MatchSpace(self._cpu, match, self._program.precision)

    def stock(self) -> list[CpuConfig]:
        return [CpuConfig(name) for name in KERNEL_STOCK]

    def seeds(self) -> list[CpuConfig]:
        loops = self._program.loops
        # Under a dilated filter, the match starts after the image has been spread out, and so is not the whole op.
        return [] if loops and loops.lhs.spread != self._match.match.loops.lhs.spread else self._match.seeds()

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._match.neighbours(config)

    def restore(self, knobs: Knobs) -> CpuConfig:
        return CpuConfig(**knobs) if knobs["form"] in KERNEL_STOCK else self._match.restore(knobs)

    def build(self, config: CpuConfig) -> Build:
        program = self._program
        if config.form in KERNEL_STOCK:
            flags = with_stock_flags(self._cpu.flags, KERNEL_STOCK[config.form])
            return Build(program.source, flags, function=program.function, launches=program.launches)
        build = self._match.in_place_of(program, config)
        flags = with_stock_flags(build.flags, [REWRITTEN] if program.weights else [])
        return replace(build, flags=flags, launches=program.launches)


def plan_space(cpu: Cpu, program: Program, module: Op | None) -> PlanSpace:
    """Returns the builds of a file. `module` is its IR in linalg, unless it does not compile that far."""
    matches = matches_of(program, module, cpu.flags, partial(Bands.pays, cpu))
    submitting = _submitting(matches)
    rewrites = [MatchSpace(cpu, match, program.precision, at in submitting) for at, match in enumerate(matches)]
    at_once = bool(module and folds_at_once(module))
    return PlanSpace(program, cpu.flags, model_stock(module), rewrites, partial(schedules_of, cpu), False, at_once)
