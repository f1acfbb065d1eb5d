"""Inputs for one match, on which no sum rounds, whatever its order, and its epilogue is neither flat nor clipped."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from tilegauge.core.cases import Array, Case
from tilegauge.core.digest import digest
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.matching.epilogue import Input, RowReduction, Step, is_continuous, is_costly
from tilegauge.ir.matching.match import ATTENTION, ROWS, Match
from tilegauge.ir.program import Program
from tilegauge.ir.sizes import case_counts, fixed, fixed_shape, is_open, typical
from tilegauge.ir.types import F32, TensorType
from tilegauge.records.schema import ProblemFields
from tilegauge.targets.precisions import rereads_operand, rounded_arguments, unmodelled_error

_LARGEST = 4  # of the integers that an f32 operand holds; coarser types get -1, 0 and 1
# In a longer row, the squares of a few distinct numbers would round the same way so often that the errors add up.
_LONG_ROW = 1024
# A larger case is left out where there is a much smaller one. A few guessed sizes together would fill any memory.
_MOST_BYTES = 1 << 30
_TYPICAL_BITS = 5  # of a sum that has been scaled for a byte
_MULTIPLIER_BITS = 30  # of a scale in fixed point
_FEW_STEPS = 3e-3  # of the norm of bytes of which a few have been rounded the other way
_REMEMBERED_STEPS = 16
_OFF_CENTRE = 0.5  # standard deviations
_CASTS = ("arith.ext", "arith.trunc", "arith.sitofp", "arith.uitofp", "arith.fptosi")


def exact_scenario(match: Match, precision: str = "", is_reference: bool = False) -> Scenario:
    """A kernel in a cheaper `precision` gets full mantissas instead, and its reference what it should make of those."""
    stages = match.links or (*match.stages, match)
    steps = [step for stage in stages for step in stage.epilogue if isinstance(step, Step)]
    makes_bytes = any(step.dtype.bits == 8 and step.operands for step in steps)
    roundoff = max([match.loops.result.dtype.roundoff, *(step.dtype.roundoff for step in steps)])
    roundings = len(steps) + sum(typical(stage.loops.lhs.type.shape[-1]) for stage in stages if stage.op == ROWS)
    roundings += sum(typical(link.loops.depth) for link in match.links[1:])  # of sums of what an epilogue has rounded
    if match.recurrence:  # its sums do round, and each step hands its errors on
        roundings = _REMEMBERED_STEPS * fixed(match.loops.depth)
    variance = roundings * roundoff**2
    if precision:
        variance += typical(match.loops.depth) * roundoff**2 + unmodelled_error(match, precision) ** 2
    norm = _FEW_STEPS if not all(map(is_continuous, steps)) and (precision or _must_round(match)) else 0.0
    tolerance = Tolerance(
        roundoff=roundoff, has_model_bound=False, reduction_variance=variance, is_exact=True, norm=norm
    )
    timed, untuned = case_counts(*match.sizes)
    by_sizes = {fixed_shape(one.sizes): one for one in map(match.in_case, range(timed - 1, timed + untuned))}
    filled = [one for sizes, one in by_sizes.items() if min(sizes, default=1) > 0 or len(by_sizes) == 1]
    most_bytes = max(_MOST_BYTES, 2 * min(map(_size_bytes, filled), default=0))
    cases = []
    for one in (one for one in filled if _size_bytes(one) <= most_bytes):
        shapes = f" ({', '.join(type.spelling for type in one.arguments[:2])})" if is_open(*match.sizes) else ""
        own = _cases(one, makes_bytes)
        if precision:
            own = [_with_full_mantissas(one, own[-1], precision if is_reference or rereads_operand(match) else "f32")]
        cases += [replace(case, name=case.name + shapes) for case in own]
    program = Program(match.source, "main", match.arguments, (match.result_type,), match.loops, typical(match.flops))
    facts: ProblemFields = {"checked_against": "default build", "inputs": "made up"}
    return Scenario(program, digest(match.source, precision, is_reference), facts, cases.copy, tolerance=tolerance)


def _size_bytes(match: Match) -> int:
    return sum(fixed(type.size_bytes) for type in (*match.arguments, match.result_type))


def _shape(type: TensorType) -> tuple[int, ...]:
    return fixed_shape(type.shape)


def _cases(match: Match, makes_bytes: bool) -> list[Case]:
    if match.stages:
        return [_attention_case(match)]
    if match.links:
        return [_chain_case(match)]
    if match.recurrence:
        return [_recurrent_case(match)]
    if match.blocks:
        return [_blocked_case(match)]
    if match.is_encoded or makes_bytes:
        return [_QuantizedCase(match, 3).case("small integers"), _QuantizedCase(match, 8).case("bytes of every size")]
    return [_plain_case(match, "small integers", False), _plain_case(match, "scaled integers", True)]


def _with_full_mantissas(match: Match, case: Case, precision: str) -> Case:
    """Fills the operands with numbers of the case's size. They lie off centre, so that a zero point counts."""
    rng, arrays = np.random.default_rng(0), list(case.inputs)
    first = match.stages[0] if match.stages else match
    for operand in filter(None, (first.lhs, first.rhs, match.rhs if match.stages else None)):
        given = arrays[operand.argument]
        size = np.abs(given.reshape(-1)[:_LONG_ROW].astype(np.float32)).mean() if given.size else 0
        middle = _OFF_CENTRE if operand is first.lhs else 0
        values = (rng.standard_normal(given.shape, np.float32) + middle) * np.float32(size or 1)
        arrays[operand.argument] = values.astype(given.dtype)
    return Case("full mantissas", tuple(rounded_arguments(match, precision, arrays)), None)


def _must_round(match: Match) -> bool:
    """Says whether right builds differ in the last place on any inputs, as they do where a scale is no argument."""
    scales = [operand.encoding.scale for operand in (match.lhs, match.rhs) if operand and operand.encoding]
    has_literal_scale = any(scale and isinstance(match.epilogue[scale - 1], Step) for scale in scales)
    return match.op in (ROWS, ATTENTION) or is_costly(match.epilogue) or has_literal_scale


def _plain_case(match: Match, name: str, is_scaled: bool) -> Case:
    """With `is_scaled`, a power of two brings the sums near 1, where an epilogue such as a sigmoid is not flat."""
    rng, arrays = np.random.default_rng(is_scaled), list[Array]()
    operands = {match.lhs.argument, match.rhs.argument if match.rhs else None}
    largest = _LARGEST if match.loops.result.dtype.roundoff <= F32.roundoff else 1
    for at, type in enumerate(match.arguments):
        if type.dtype.bits == 1:
            values: Array = rng.integers(0, 2, _shape(type))
        elif not type.dtype.is_float:
            # The scaled case has the largest sums that bytes can give, which shows one that saturates.
            values = rng.integers(64 if is_scaled else -128, 128, _shape(type)) | (0 if at in operands else 1)
        elif is_scaled and match.op == ROWS and at in operands:
            # The extremes of long rows of integers are all alike.
            values = rng.standard_normal(_shape(type), np.float32)
        else:
            values = rng.integers(-largest, largest + 1, _shape(type), np.int8).astype(np.float32)
            if match.op == ROWS and values.ndim and values.shape[-1] > _LONG_ROW:
                values += rng.random(values.shape, np.float32) - 0.5
            if is_scaled and at not in operands:
                values = (1 + np.abs(values)) / 4  # such as a variance, or a divisor
            elif is_scaled and at == match.lhs.argument and match.rhs:
                values /= 2 ** round(math.log2(largest * math.sqrt(fixed(match.loops.depth))))
        arrays.append(np.asarray(values).astype(type.dtype.numpy))
    if match.op == ROWS:
        # Each read of a row is an argument of its own. If those differed, or an epsilon were not positive, a variance
        # could come out near 0, where right builds differ widely.
        own = match.first_reads[match.lhs.argument]
        arrays = [arrays[match.lhs.argument if first == own else first] for first in match.first_reads]
        arrays = [np.asarray(np.abs(x) + 1, x.dtype) if not x.ndim and x.dtype.kind == "f" else x for x in arrays]
        if (length := fixed(match.loops.lhs.type.shape[-1])) > _LONG_ROW:  # a mean far off makes the terms all alike
            arrays = [np.full_like(x, length) if at in _counts(match) else x for at, x in enumerate(arrays)]
    return Case(name, tuple(arrays), None)


def _counts(match: Match) -> set[int]:
    """Returns the arguments in f32 that a row's sum is divided by."""
    steps = [None, *match.epilogue]
    divisions = (step.operands for step in steps if isinstance(step, Step) and step.name == "arith.divf")
    divisors = (steps[divisor] for dividend, divisor in divisions if isinstance(steps[dividend], RowReduction))
    return {one.argument for one in divisors if isinstance(one, Input) and one.dtype == F32}


def _blocked_case(match: Match) -> Case:
    """Each block of a row is whole numbers up to 127 times a power of two, which rounding to bytes leaves as it is."""
    assert match.blocks and match.rhs
    rng, arrays = np.random.default_rng(0), list(_plain_case(match, "", True).inputs)
    codes, size = 2**match.rhs.dtype.bits, fixed(match.loops.extents[match.loops.reductions[-1]])
    lhs = arrays[match.lhs.argument]
    rows = rng.integers(-_LARGEST, _LARGEST + 1, (math.ceil(lhs.size / size), size))
    peaks, powers = rng.integers(0, size, len(rows)), np.exp2(rng.integers(0, 2, (len(rows), 1)))
    is_sliced = lhs.size % fixed(match.loops.depth) or typical(match.lhs.access.offset) % size
    if is_sliced or (lhs.shape[-1] > size and lhs.shape[-1] % size):
        peaks[:], powers[:] = 0, 1  # a slice's blocks may begin anywhere, and each must still hold one peak
    rows[np.arange(len(rows)), peaks] = rng.choice([-127, 127], len(rows))
    typical_bits = round(math.log2(127 * codes * math.sqrt(fixed(match.loops.depth) / size)))
    makers: dict[int, Callable[[tuple[int, ...]], Array]] = {
        match.lhs.argument: lambda shape: np.resize(rows * powers, shape),
        match.rhs.argument: lambda shape: rng.integers(0, 256, shape, np.uint8),
        match.blocks.scale.argument: lambda shape: np.exp2(rng.integers(0, 2, shape) - typical_bits),
        match.blocks.zero_point.argument: lambda shape: rng.integers(1, codes, shape),
    }
    for at, make in makers.items():
        arrays[at] = np.asarray(make(arrays[at].shape)).astype(arrays[at].dtype)
    return Case("small integers", tuple(arrays), None)


def _chain_case(match: Match) -> Case:
    """A power of two in each link's weights keeps its sums near the size of the image's integers."""
    rng, arrays = np.random.default_rng(0), list[Array]()
    depths = {link.rhs.argument: fixed(link.loops.depth) for link in match.links if link.rhs}
    for at, type in enumerate(match.arguments):
        values: Array = rng.integers(-_LARGEST, _LARGEST + 1, _shape(type), np.int8).astype(np.float32)
        if at in depths:
            values /= 2 ** round(math.log2(_LARGEST / 2 * math.sqrt(depths[at])))
        elif at != match.links[0].lhs.argument:
            values = (1 + np.abs(values)) / 4 if type.dtype.is_float else values > 0
        arrays.append(np.asarray(values).astype(type.dtype.numpy))
    return Case("scaled integers", tuple(arrays), None)


def _recurrent_case(match: Match) -> Case:
    """The weights are so small that an error dies away within a few steps."""
    rng, dtype = np.random.default_rng(0), match.result_type.dtype.numpy
    inputs, weights, *others = (rng.uniform(-1, 1, _shape(type)) for type in match.arguments)
    arrays = inputs, weights / math.sqrt(fixed(match.loops.depth)), *others
    return Case("small numbers", tuple(x.astype(dtype) for x in arrays), None)


def _attention_case(match: Match) -> Case:
    """The scores are exact and near 1, so that every key counts. Most of a mask of booleans is true."""
    rng, scores, arrays = np.random.default_rng(0), match.stages[0], list[Array]()
    for at, type in enumerate(match.arguments):
        if type.dtype.bits == 1:
            values: Array = rng.random(_shape(type)) < 0.75
        elif type.dtype.is_float and type.elements == 1:
            values = np.full(_shape(type), rng.choice([0.5, 1]))
        else:
            values = rng.integers(-1 if type.dtype.is_float else 0, 2, _shape(type), np.int8).astype(np.float32)
        if at == scores.lhs.argument:
            values /= 2 ** round(math.log2(math.sqrt(fixed(scores.loops.depth)) / 2))
        arrays.append(np.asarray(values).astype(type.dtype.numpy))
    return Case("small integers", tuple(arrays), None)


class _QuantizedCase:
    """Operands of so many `bits` lie around their zero points. Scales are powers of two; the first fits the sums."""

    def __init__(self, match: Match, bits: int) -> None:
        self._match, self._rng = match, np.random.default_rng(bits)
        self._half = 2 ** (bits - 1) if match.lhs.dtype.bits == 8 else _LARGEST
        spread = self._half / math.sqrt(3)
        spread = spread**2 * math.sqrt(fixed(match.loops.depth)) if match.rhs else spread
        self._excess_bits = round(math.log2(spread)) - _TYPICAL_BITS
        self._scales = 0

    def case(self, name: str) -> Case:
        match, values = self._match, dict[int, Array]()
        for operand in filter(None, (match.lhs, match.rhs)):
            middle = 128 if operand.encoding and not operand.encoding.is_signed else 0
            values[operand.argument] = self._around(middle, self._half, operand)
            if operand.encoding and (zero_point := self._source(operand.encoding.zero_point)):
                values[zero_point.argument] = self._around(middle, 1 + self._half // 16, zero_point) | 1
        for step in match.epilogue:
            if isinstance(step, Input) and step.argument not in values:
                values[step.argument] = self._parameter(step, match.arguments[step.argument])
        arrays = (
            np.asarray(values.get(at, np.zeros(_shape(type)))).astype(type.dtype.numpy)
            for at, type in enumerate(match.arguments)
        )
        return Case(name, tuple(arrays), None)

    def _around(self, middle: int, half: int, operand: Input) -> Array:
        return self._rng.integers(
            middle - half, middle + half, _shape(self._match.arguments[operand.argument]), np.int16
        )

    def _source(self, position: int) -> Input | None:
        """Returns the input that the epilogue's value is, but for its type."""
        step = self._match.epilogue[position - 1] if position else None
        if isinstance(step, Step):
            return self._source(step.operands[0]) if step.name.startswith(_CASTS) else None
        return step

    def _is_operand(self, input: Input, ops: Collection[str], sides: Collection[int] = (0, 1)) -> bool:
        steps = [step for step in self._match.epilogue if isinstance(step, Step) and step.name in ops]
        return any(self._source(step.operands[side]) is input for step in steps for side in sides)

    def _parameter(self, input: Input, type: TensorType) -> Array:
        rng, match = self._rng, self._match
        if self._is_operand(input, ("arith.shli", "arith.shrsi", "arith.shrui"), sides=[1]):
            return _MULTIPLIER_BITS + self._excess_bits + rng.integers(0, 2, _shape(type))
        if type.dtype.bits == 32 and self._is_operand(input, ["arith.muli"]):
            return rng.integers(2**_MULTIPLIER_BITS, 2 ** (_MULTIPLIER_BITS + 1), _shape(type))
        is_divisor = self._is_operand(input, ["arith.divf"], sides=[1])
        is_pooling_scale = match.lhs.encoding and self._source(match.lhs.encoding.scale) is input
        if type.dtype.is_float and (is_divisor or is_pooling_scale or self._is_operand(input, ["arith.mulf"])):
            self._scales += 1
            # Later ones take turns to halve and to double.
            bits = -self._excess_bits if self._scales == 1 else self._scales % 2 * 2 - 1
            powers = np.full(_shape(type), bits) + rng.integers(0, 2, _shape(type)) * (type.elements != 1)
            return np.asarray(np.exp2(-powers if is_divisor else powers))
        if type.dtype.bits == 1:
            return rng.integers(0, 2, _shape(type))
        is_residual = type.dtype.bits == 8 and type.elements == match.result_type.elements
        return rng.integers(-8, 64, _shape(type)) if is_residual else rng.integers(1, 32, _shape(type))
