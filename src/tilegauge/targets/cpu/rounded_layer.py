"""A float layer as a product of whole numbers: the match that is left once its operands are rounded."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.matching.epilogue import Encoding, Epilogue, Input, Step
from tilegauge.ir.matching.match import Blocks, Match
from tilegauge.ir.sizes import Size, ceil_div, fixed, is_open, known_le, known_multiple, product, round_up, typical
from tilegauge.ir.types import ELEMENT_TYPES, F32, I8, I16, I32, DType, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.copies import with_padding_applied
from tilegauge.targets.cpu.hand_over import Form, ImageRange, RoundedRows
from tilegauge.targets.cpu.instructions import (
    DotInstruction,
    byte_instruction,
    code_instruction,
    saturating_instruction,
    word_instruction,
)
from tilegauge.targets.cpu.rounded_operands import SLACK, Matrix, rounded_images, rounded_rows, rounded_weights
from tilegauge.targets.cpu.rounding import BoundedWeights, Nibbles, Ranged, Symmetric, WordWeights
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE
from tilegauge.targets.precisions import (
    BLOCK,
    LARGEST_WORD,
    Precision,
    bounded_weights,
    column_loops,
    depth_loops,
    has_window,
    nibbles,
    rereads_operand,
    residual_of,
    word_weights,
    words,
)

_LONGEST = 2**31 // (255 * 128)  # of K, so that an i32 holds every sum of bytes
_SLOTS_FOR_A_THREAD = 16  # more than it takes workgroups
_UNHIDDEN = 0.25  # of the time in memory, behind the products
_TENSORS_IN_CACHE = 3  # as large as a result: itself, the residual, and the operands together
_COPY_CYCLES = 3  # for an element that is read alone
_MOST_UNREAD = 4  # times as many rows as the layer reads are rounded, if that lets it share them with other layers


def _is_float_layer(match: Match) -> bool:
    """Says whether the match multiplies f32 by constant weights of a fixed shape, with only zeros for padding."""
    loops = match.loops
    if not match.rhs or not match.constant_weights or match.is_encoded or match.is_transposed or match.stages:
        return False
    if {match.lhs.dtype, match.rhs.dtype, loops.result.dtype} != {F32} or is_open(loops.size(column_loops(match))):
        return False
    if loops.windowed:
        batch, *others = (axis.loop for axis in loops.lhs.axes)
        has_channels = sum(loop in loops.reductions for loop in others) == 1
        is_zero_padded = (match.outside or "0").partition(" : ")[0].strip("-+0.e") == ""
        if batch not in loops.parallel or match.rhs.access.moves(batch) or not has_channels or not is_zero_padded:
            return False
    return not is_open(loops.depth) and known_le(loops.depth, _LONGEST) and not rereads_operand(match)


def _moved(steps: Epilogue, first: int, distance: int) -> Epilogue:
    """Returns the steps as they are once the values from position `first` on have moved by that distance."""

    def moved(step: Step) -> Step:
        return replace(step, operands=tuple(at + distance if at >= first else at for at in step.operands))

    return tuple(moved(step) if isinstance(step, Step) else step for step in steps)


def _plain_loops(given: Loops, depth: Mapping[str, Size], lhs: Input, rhs: Input, result: DType) -> Loops:
    """Returns the loops without any window or padding, which are left to the operands' accesses."""
    extents = {**{loop: given.extents[loop] for loop in given.parallel}, **depth}
    # Weights may have been spread over an open batch.
    own = [loop for loop in given.rhs.loops if loop in given.parallel]
    columns = [loop for loop in own if rhs.access.moves(loop) or extents[loop] == 1]
    return Loops(
        extents,
        Operand.over(lhs.dtype, extents, filter(lhs.access.moves, extents)),
        Operand.over(rhs.dtype, extents, [*columns, *depth]),
        replace(given.result, dtype=result),
    )


@dataclass(frozen=True)
class RoundedLayer(ABC):
    """The float match `given`, and the `match` that a micro-kernel takes in its place."""

    cpu: Cpu
    given: Match
    precision: Precision

    @property
    @abstractmethod
    def match(self) -> Match: ...

    @abstractmethod
    def arguments(self, fn: Function, given: Sequence[Value]) -> list[Value]:
        """Rounds the operands, and returns the arguments of `match`."""

    @property
    def rounding_cycles(self) -> float:
        """The cost of the dispatches that round the activations."""
        return 0.0

    @property
    def wanted(self) -> Mapping[int, Form]:
        """What the layers that make its arguments could hand over."""
        return {}

    @cached_property
    def _depth(self) -> dict[str, Size]:
        return {loop: self.given.loops.extents[loop] for loop in depth_loops(self.given)}

    @cached_property
    def _weights(self) -> Matrix:
        """The weights, with a row for each column."""
        loops, rhs = self.given.loops, self.given.rhs
        assert rhs
        columns = {loop: loops.extents[loop] for loop in loops.parallel if rhs.access.moves(loop)}
        return Matrix(rhs.access, columns, self._depth)


@dataclass(frozen=True)
class BlockLayer(RoundedLayer):
    """Each block of a column has a scale. The micro-kernel rounds the rows itself, if they are rounded."""

    @property
    def _rounding(self) -> Symmetric:
        return Nibbles() if self.precision.columns is nibbles else Symmetric(shift=128)

    @cached_property
    def match(self) -> Match:
        """The match's further arguments are the blocks' scales and zero points."""
        given, first, rounding = self.given, len(self.given.arguments), self._rounding
        assert given.rhs
        depth = {"block": given.loops.depth // BLOCK, "member": BLOCK}
        columns = self._weights.rows
        rows = {loop: given.lhs.access.stride(loop) for loop in given.loops.parallel}
        lhs = replace(given.lhs, access=Access({**rows, "block": BLOCK, "member": 1}, given.lhs.access.offset))
        rhs = Input(given.rhs.argument, ELEMENT_TYPES[f"i{rounding.bits}"], Access.dense({**columns, **depth}))
        tables = Access.dense({**columns, "block": depth["block"]})
        zero_points = Input(first + 1, I8, tables if isinstance(rounding, Ranged) else Access({}))
        blocks = Blocks(Input(first, F32, tables), zero_points, may_round=bool(self.precision.rows))
        loops = _plain_loops(given.loops, depth, lhs, rhs, F32)
        return replace(given, loops=loops, lhs=lhs, rhs=rhs, blocks=blocks, outside=None)

    def arguments(self, fn: Function, given: Sequence[Value]) -> list[Value]:
        assert self.given.rhs
        values, rhs, weights = list(given), self.given.rhs.argument, self._weights
        values[rhs], *tables = rounded_weights(fn, self.cpu, given[rhs], weights, self._rounding, has_blocks=True)
        return [*values, *tables]


@dataclass(frozen=True)
class RowLayer(RoundedLayer):
    """Each column has a scale, and so has each row, or under a window each image."""

    instruction: DotInstruction

    @cached_property
    def rows(self) -> Symmetric:
        if self.precision.rows is words:
            return Symmetric(I16, LARGEST_WORD)
        return Ranged(shift=-128 * (self.instruction.lhs == I8), rotation=self.precision.is_rotated / BLOCK)

    @cached_property
    def columns(self) -> Symmetric:
        if self.precision.columns is word_weights:
            return WordWeights(I16, depth=fixed(self.given.loops.depth))
        kind = BoundedWeights if self.precision.columns is bounded_weights else Symmetric
        return kind(rotation=float(self.precision.is_rotated))

    @property
    def rounding_cycles(self) -> float:
        if has_window(self.given):
            blocks = ceil_div(self.given.loops.lhs.type.elements, BLOCK)
            return 2 * share(self.cpu, blocks, self.rows.block_cycles(self.cpu))[0]
        depth, matrix = self.given.loops.depth, self.activations
        copying = 0 if matrix.is_contiguous else _COPY_CYCLES * typical(depth)
        return share(self.cpu, product(matrix.rows.values()), self.rows.cycles(self.cpu, depth) + copying)[0]

    @cached_property
    def _padded_depth(self) -> dict[str, Size]:
        """A window over few channels gets weights of zero at its end, so that its rows are whole groups."""
        if not has_window(self.given):
            return self._depth
        access, axes = with_padding_applied(self.given).lhs.access, self.given.loops.lhs.axes
        last = next(axis for axis in reversed(axes) if axis.loop is None)
        taps = [loop for loop, step in last.terms if loop in self._depth and step == 1]
        pixel = access.stride(taps[0]) if taps else 0
        is_run = pixel in (1, self._depth[depth_loops(self.given)[-1]])
        if not (taps and is_run and known_le(pixel * self.instruction.group, SLACK)):
            return self._depth
        together = self.instruction.group // math.gcd(self.instruction.group, fixed(pixel))
        return {**self._depth, taps[0]: math.ceil(fixed(self._depth[taps[0]]) / together) * together}

    @cached_property
    def is_whole(self) -> bool:
        """Says whether all rows of the argument are rounded as they lie, which other layers can then read too."""
        access, loops = self.given.lhs.access, self.given.loops
        elements = self.given.arguments[self.given.lhs.argument].elements
        read = loops.size(filter(access.moves, loops.parallel)) * loops.depth
        starts = [elements, access.offset, *(access.stride(loop) for loop in loops.parallel)]
        return (
            not has_window(self.given)
            and access.runs(self._depth) == [(loops.depth, 1)]
            and all(known_multiple(start, loops.depth) for start in starts)
            and typical(elements) <= _MOST_UNREAD * typical(read)
        )

    @cached_property
    def activations(self) -> Matrix:
        """The rows that are rounded, unless there is a window."""
        access, loops = self.given.lhs.access, self.given.loops
        if self.is_whole:
            rows = {"row": self.given.arguments[self.given.lhs.argument].elements // loops.depth}
            return Matrix(Access.dense(rows | self._depth), rows, self._depth)
        rows = {loop: loops.extents[loop] for loop in loops.parallel if access.moves(loop)}
        return Matrix(access, rows, self._depth)

    @property
    def wanted(self) -> Mapping[int, Form]:
        loops, lhs = self.given.loops, self.given.lhs.argument
        if not has_window(self.given):
            return {lhs: RoundedRows(self.rows, fixed(loops.depth))} if self.is_whole else {}
        images, *_, channels = loops.lhs.type.shape
        if images != 1 or is_open(channels):
            return {}
        slots = round_up(_SLOTS_FOR_A_THREAD * self.cpu.threads, BLOCK)
        return {lhs: ImageRange(self.rows, fixed(channels), slots=slots)}

    def _handed(self, fn: Function, given: Sequence[Value], argument: int) -> list[Value]:
        form = self.wanted.get(argument)
        return fn.handed_over(argument, form.types(given[argument].type.elements)) if form else []

    def _lhs_accesses(self) -> tuple[Access, Access]:
        """Returns how the loops walk the codes, and their scales."""
        access, loops = self.given.lhs.access, self.given.loops
        if has_window(self.given):
            return with_padding_applied(self.given).lhs.access, Access({loops.lhs.axes[0].terms[0][0]: 1})
        if self.is_whole:
            strides = {loop: access.stride(loop) // loops.depth for loop in loops.parallel}
            return access, Access(strides, access.offset // loops.depth)
        return Access.dense({**self.activations.rows, **self._depth}), Access.dense(self.activations.rows)

    @cached_property
    def match(self) -> Match:
        """The match's further arguments are the rows' scales and zero points, and the columns' scales."""
        given, first = self.given, len(self.given.arguments)
        assert given.rhs
        (codes, scales), weights = self._lhs_accesses(), self._weights
        scaling: Epilogue = (
            Input(first + 1, I32, scales),
            Input(first, F32, scales),
            Input(first + 2, F32, Access.dense(weights.rows)),
            Step("arith.sitofp", (0,), {}, F32),
            # The product of the two scales could leave the range of f32 where the result does not.
            Step("arith.mulf", (4, 3), {}, F32),
            Step("arith.mulf", (5, 2), {}, F32),
        )
        has_zero_points = isinstance(self.rows, Ranged)
        encoding = Encoding(bool(self.rows.shift), zero_point=1) if has_zero_points else None
        lhs = Input(given.lhs.argument, self.rows.dtype, codes, encoding)
        rhs = Input(given.rhs.argument, self.columns.dtype, Access.dense({**weights.rows, **self._padded_depth}))
        loops = _plain_loops(given.loops, self._padded_depth, lhs, rhs, I32)
        arguments = (*given.arguments, *(TensorType((1,), dtype) for dtype in (F32, I32, F32)))
        match = replace(given, loops=loops, lhs=lhs, rhs=rhs, arguments=arguments, stated_flops=given.flops)
        epilogue = (*scaling, *_moved(given.epilogue, 0, len(scaling)))
        return replace(match, epilogue=epilogue, combiner="arith.addi", outside=None)

    def arguments(self, fn: Function, given: Sequence[Value]) -> list[Value]:
        cpu, match, values = self.cpu, self.given, list(given)
        assert match.rhs
        lhs, rhs = match.lhs.argument, match.rhs.argument
        handed = self._handed(fn, given, lhs)
        if has_window(match):
            values[lhs], *row_steps = rounded_images(fn, cpu, match, given[lhs], self.rows, handed)
        else:
            values[lhs], *row_steps = handed or rounded_rows(fn, cpu, given[lhs], self.activations, self.rows)
        values[rhs], scales, _ = rounded_weights(fn, cpu, given[rhs], self._weights, self.columns)
        if self._padded_depth != self._depth:  # only now, so that zeros do not move the terms of a scale's sum
            extents = {"column": scales.type.elements, **self._depth}
            codes = Operand.over(self.columns.dtype, extents, extents)
            padded = [extents["column"], *self._padded_depth.values()]
            values[rhs] = fn.spread(fn.reshape(values[rhs], codes.type.shape), codes, padded)
        return [*values, *row_steps, scales]


class ResidualLayer(RowLayer):
    """Reads its residual in codes too. The layer that makes that then need not store floats at all."""

    @cached_property
    def _residual(self) -> Input:
        residual = residual_of(self.given)
        assert residual
        return residual

    @property
    def _columns(self) -> int:
        return fixed(self.given.loops.size(column_loops(self.given)))

    @property
    def rounding_cycles(self) -> float:
        """Counts on the hand-over, which saves one pass that writes floats and another that reads them."""
        saved = 2 * typical(self.given.result_type.size_bytes) / COPIED_BYTES_PER_CYCLE / self.cpu.threads
        return super().rounding_cycles - _UNHIDDEN * saved

    @property
    def wanted(self) -> Mapping[int, Form]:
        return {**super().wanted, self._residual.argument: RoundedRows(self.rows, self._columns)}

    @cached_property
    def match(self) -> Match:
        """Two more arguments are the scales and the zero points of the residual's rows."""
        match, residual = super().match, self._residual
        first, before = len(match.arguments), match.epilogue.index(residual)
        rows = Access({loop: stride // self._columns for loop, stride in residual.access.strides.items()})
        is_unsigned = isinstance(self.rows, Ranged) and not self.rows.shift
        decoding: Epilogue = (
            replace(residual, dtype=self.rows.dtype),
            Input(first + 1, I32, rows),
            Input(first, F32, rows),
            Step("arith.extui" if is_unsigned else "arith.extsi", (before + 1,), {}, I32),
            Step("arith.subi", (before + 4, before + 2), {}, I32),
            Step("arith.sitofp", (before + 5,), {}, F32),
            Step("arith.mulf", (before + 6, before + 3), {}, F32),
        )
        later = _moved(match.epilogue[before + 1 :], before + 1, len(decoding) - 1)
        return replace(match, epilogue=(*match.epilogue[:before], *decoding, *later))

    def arguments(self, fn: Function, given: Sequence[Value]) -> list[Value]:
        values, at = super().arguments(fn, given), self._residual.argument
        rows, depth = {"row": given[at].type.elements // self._columns}, {"column": self._columns}
        matrix = Matrix(Access.dense(rows | depth), rows, depth)
        values[at], *row_steps = self._handed(fn, given, at) or rounded_rows(fn, self.cpu, given[at], matrix, self.rows)
        return [*values, *row_steps]


def _has_large_residual(cpu: Cpu, match: Match) -> bool:
    """Says whether it has one whose rows lie in one piece, and that is too large to stay in the threads' caches."""
    residual, columns = residual_of(match), column_loops(match)
    is_large = _TENSORS_IN_CACHE * typical(match.result_type.size_bytes) > cpu.l2_bytes * cpu.threads
    return bool(residual and len(columns) == 1 and residual.access.stride(columns[0]) == 1 and is_large)


def rounded_layer(cpu: Cpu, match: Match, precision: Precision) -> RoundedLayer | None:
    """Returns None unless the layer can be computed in that precision, on an instruction that is made for it."""
    if not _is_float_layer(match) or (precision.rounds_residual and not _has_large_residual(cpu, match)):
        return None
    loops, depth = match.loops, {loop: match.loops.extents[loop] for loop in depth_loops(match)}
    run = loops.depth
    if loops.windowed:
        channels = depth_loops(match)[-1]
        run = depth[channels] if match.lhs.access.stride(channels) == 1 else 1
    is_bounded = precision.columns is bounded_weights
    if not known_multiple(run, BLOCK if precision.has_blocks or precision.is_rotated else 8 if is_bounded else 1):
        return None
    if precision.has_blocks:
        is_contiguous = not has_window(match) and match.lhs.access.runs(depth) == [(loops.depth, 1)]
        has_instruction = not precision.rows or code_instruction(cpu, 4 if precision.columns is nibbles else 8)
        return BlockLayer(cpu, match, precision) if is_contiguous and has_instruction else None
    instruction = byte_instruction(cpu, is_signed=False)
    if is_bounded:
        own = saturating_instruction(cpu)
    elif precision.columns is word_weights:
        own = word_instruction(cpu)
    else:
        own = instruction if instruction.rhs == I8 else None
    kind = ResidualLayer if precision.rounds_residual else RowLayer
    return kind(cpu, match, precision, own) if own else None
