"""Attention's other way, for when its queries turn out to be few, as in a decoder's step.

A head is then one workgroup's work. Where that would leave threads idle, each head's keys are shared out instead, in
two dispatches that come before the attention's own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size, ceil_div, known_lt, known_multiple, round_up, typical
from tilegauge.ir.types import F32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index
from tilegauge.targets.cpu import few_queries
from tilegauge.targets.cpu.contraction import Block, Contraction
from tilegauge.targets.cpu.few_queries import MOST_QUERIES
from tilegauge.targets.cpu.finisher import Finisher, epilogue_arguments
from tilegauge.targets.cpu.target import Cpu

_MOST_PARTS, _FEWEST_SHARED_KEYS = 8, 256
_WORTH_SHARING = 0.8  # of the time for whole heads
Buffers: TypeAlias = Mapping[int, Buffer]  # by the numbers of the match's arguments


@dataclass(frozen=True)
class _Share:
    """A workgroup's keys: those of one head, from `first_key` on."""

    code: Executable
    buffers: Buffers
    head: Index
    first_key: Index = 0


@dataclass(frozen=True)
class Decoding:
    cpu: Cpu
    lanes: int
    match: Match
    scores: Contraction
    mix: Contraction
    pitch: Size  # of the rows of scores
    along_rows: Callable[[Block, Buffers, Buffer], None]  # turns a block's scores into weights

    @property
    def is_possible(self) -> bool:
        """Whether a few queries may meet many keys, as they never do in an encoder."""
        queries, keys = self.scores.m, self.scores.n
        may_be_few = not (known_multiple(queries, keys) or known_lt(MOST_QUERIES, queries))
        return may_be_few and few_queries.suits(self.scores, self.mix)

    def is_taken(self, code: Executable) -> bool | str:
        return code.below(self.scores.m, MOST_QUERIES + 1)

    @cached_property
    def _parts(self) -> int:
        """The number of workgroups that share a head's keys."""
        heads, threads = typical(self.scores.batches), self.cpu.threads
        times = {parts: math.ceil(heads * parts / threads) / parts for parts in range(1, _MOST_PARTS + 1)}
        best = min(times, key=times.__getitem__)
        is_worth_it = times[best] < _WORTH_SHARING * times[1] and not known_lt(self.scores.n, _FEWEST_SHARED_KEYS)
        return best if is_worth_it else 1

    @property
    def _span(self) -> Size:
        return round_up(ceil_div(self.scores.n, self._parts), self.lanes)

    @property
    def _head_scores(self) -> Size:
        return MOST_QUERIES * self.pitch

    @property
    def _part_sums(self) -> int:
        return few_queries.sums_length(self.mix, self.lanes)

    def more_operands(self, fn: Function, arguments: Sequence[Value]) -> list[Value]:
        """Returns the sums of each part of the keys, if those are shared out. The attention takes them last."""
        if self._parts == 1:
            return []
        heads, (first, rows) = self.scores.batches, self.match.stages

        def dispatch(
            stem: str, numbers: list[int], more: list[Value], result: TensorType, body: Callable[[_Share], None]
        ) -> Value:
            operands = {number: arguments[number] for number in numbers}
            values = [*operands.values(), *more]
            code = Executable([value.type for value in values], [result], heads * self._parts)
            buffers, part = dict(zip(operands, code.inputs, strict=False)), code.workgroup % self._parts
            share = _Share(code, buffers, code.workgroup // self._parts, part * self._span)
            code.branch(self.is_taken(code), partial(body, share))
            return fn.dispatch(f"attention_{stem}_{self.scores.spelling}", code, values)[0]

        of_scores = [self.scores.lhs.argument, self.scores.rhs.argument, *epilogue_arguments(first)]
        of_mix = [self.mix.rhs.argument, *epilogue_arguments(rows)]
        all_scores = TensorType((heads * self._head_scores,), first.result_type.dtype)
        all_sums = TensorType((heads * self._parts * self._part_sums,), F32)
        scores = dispatch("scores", of_scores, [], all_scores, self._write_shared_scores)
        return [dispatch("mix", of_mix, [scores], all_sums, self._write_shared_mix)]

    def write_head(self, code: Executable, buffers: Buffers, head: Index) -> None:
        share = _Share(code, buffers, head)
        if self._parts > 1:
            sums = code.inputs[-1].moved(head * (self._parts * self._part_sums))
        else:
            scores, sums = self._own_scores(code), code.stack_memory("mixed", self._part_sums, F32)
            self._write_scores(share, scores)
            self._write_mix(share, scores, sums)
        few_queries.finish_mix(self._block(share, self.mix, sums), self.lanes, sums, self._parts)

    def _write_shared_scores(self, share: _Share) -> None:
        self._write_scores(share, share.code.outputs[0].moved(share.head * self._head_scores))

    def _write_shared_mix(self, share: _Share) -> None:
        """Each workgroup of a head works along all of its rows, and so needs a copy of them."""
        code = share.code
        given, scores = code.inputs[-1].moved(share.head * self._head_scores), self._own_scores(code)
        with code.loop(0, self.scores.m * self.pitch, self.lanes) as at:
            code.store(code.load(given, at, self.lanes), scores, at)
        self._write_mix(share, scores, code.outputs[0].moved(code.workgroup * self._part_sums))

    def _write_scores(self, share: _Share, scores: Buffer) -> None:
        block = self._block(share, self.scores, share.buffers[self.scores.lhs.argument], scores)
        few_queries.write_scores(block, self.lanes, share.first_key, self._span)

    def _write_mix(self, share: _Share, scores: Buffer, sums: Buffer) -> None:
        block = self._block(share, self.mix, scores)
        self.along_rows(block, share.buffers, scores)
        few_queries.write_mix(block, self.lanes, self.cpu.registers, sums, share.first_key, self._span)

    def _own_scores(self, code: Executable) -> Buffer:
        return code.workgroup_memory("few_scores", self._head_scores, self.match.stages[0].result_type.dtype)

    def _block(self, share: _Share, product: Contraction, lhs: Buffer, result: Buffer | None = None) -> Block:
        """Returns all of a head's rows in one of the two products."""
        finisher = Finisher(share.code, product.match, product.n_loop, share.buffers, result)
        operands = lhs, share.buffers[product.rhs.argument]
        return Block(share.code, product, operands, finisher, share.head, 0, product.m, MOST_QUERIES, 0, product.n)
