"""Finds attention: a contraction, work along the rows of its result, and a contraction of those rows.

It is written out as three matches that follow each other, or as IREE's own op.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.matching.epilogue import PASSED_ON, Input, Step
from tilegauge.ir.matching.growth import Growth, literal
from tilegauge.ir.matching.match import ATTENTION, ROWS, Match
from tilegauge.ir.matching.reads import constant_of
from tilegauge.ir.matching.region import Found, Region
from tilegauge.ir.matching.splitting import split_extents, split_operand, splits_of
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import Size, known_lt
from tilegauge.ir.types import DTYPES, F32, TensorType

_FEWEST_QUERIES = 8  # with fewer, packing the keys and values costs more than the scores' way through memory


def with_attention(found: Sequence[Found]) -> Iterator[Found]:
    """Yields the matches, with each three that make up an attention as one."""
    makers = {region.result: (match, region) for match, region in found}
    fused: dict[Value, Found | None] = {}  # by the result of each of the three; the last one's has the attention
    for mix in found:
        rows = makers.get(mix[1].values[mix[0].lhs.argument])
        scores = rows and makers.get(rows[1].values[rows[0].lhs.argument])
        is_free = rows and scores and not fused.keys() & {rows[1].result, scores[1].result}
        if rows and scores and is_free and (attention := _fused(scores, rows, mix)):
            fused |= {scores[1].result: None, rows[1].result: None, mix[1].result: attention}
    yield from filter(None, (fused.get(region.result, (match, region)) for match, region in found))


def _fused(scores: Found, rows: Found, mix: Found) -> Found | None:
    region = Region.joined([scores[1], rows[1], mix[1]])
    if any(user not in (*region.chain, *region.shared) for _, own in (scores, rows) for user in own.result.users):
        return None
    first, along, last = (region.stage(*one) for one in (scores, rows, mix))
    along, last = _with_weights_unrounded(along, last)
    if not _is_attention(first, along, last):
        return None
    *outer, _ = first.loops.parallel
    assert first.rhs
    queries = first.loops.size(loop for loop in outer if not first.rhs.access.moves(loop))
    if known_lt(queries, _FEWEST_QUERIES):
        return None
    match = region.match(ATTENTION, last.loops, last.lhs, last.result, last.epilogue)
    return replace(match, combiner=last.combiner, rhs=last.rhs, stages=(first, along)), region


def _with_weights_unrounded(rows: Match, mix: Match) -> tuple[Match, Match]:
    """A model in halves rounds the result of its softmax. An attention keeps that in f32, as IREE's own op does."""
    last = rows.epilogue[-1] if rows.epilogue else None
    is_rounding = isinstance(last, Step) and last.name == "arith.truncf" and last.operands == (len(rows.epilogue) - 1,)
    if not (is_rounding and rows.lhs.dtype == F32 and mix.lhs.dtype == rows.result_type.dtype):
        return rows, mix
    loops = replace(mix.loops, lhs=replace(mix.loops.lhs, dtype=F32))
    return (
        replace(rows, epilogue=rows.epilogue[:-1], result_type=TensorType(rows.result_type.shape, F32)),
        replace(mix, loops=loops, lhs=replace(mix.lhs, dtype=F32)),
    )


def _is_dense(access: Access, extents: Mapping[str, Size]) -> bool:
    return access.offset == 0 and [stride for _, stride in access.runs(extents)] == [1]


def _is_attention(scores: Match, rows: Match, mix: Match) -> bool:
    """Says whether all three see the scores as the same rows, one after another, with those of a batch together."""
    if rows.op != ROWS or rows.result_type.elements != rows.loops.lhs.type.elements or not (scores.rhs and mix.rhs):
        return False
    if scores.constant_weights or mix.constant_weights:
        return False  # these are dense layers around a norm, which have better rewrites of their own
    if any(one.loops.windowed or one.is_encoded or one.loops.accumulator != F32 for one in (scores, rows, mix)):
        return False
    if len(mix.loops.reductions) != 1 or rows.result_type.dtype != rows.lhs.dtype or not scores.loops.parallel:
        return False
    seen = [scores.loops.parallel, (*mix.loops.parallel[:-1], *mix.loops.reductions)]
    shapes = []
    for match, loops, access in zip((scores, mix), seen, (scores.result, mix.lhs.access), strict=True):
        *outer, keys = loops
        assert match.rhs
        batch = [loop for loop in outer if match.rhs.access.moves(loop) and match.loops.extents[loop] != 1]
        queries = [loop for loop in outer if loop not in batch]
        if not _is_dense(access, {loop: match.loops.extents[loop] for loop in (*batch, *queries, keys)}):
            return False
        shapes.append((match.loops.size(batch), match.loops.size(queries), match.loops.extents[keys]))
    passed_on = [step for step in (rows.lhs, *rows.epilogue) if isinstance(step, Input) and step.argument == PASSED_ON]
    others = [step for step in (mix.rhs, *mix.epilogue) if isinstance(step, Input)]
    return (
        shapes[0] == shapes[1]
        and shapes[0][2] == rows.loops.lhs.type.shape[-1]
        and not scores.lhs.access.moves(scores.loops.parallel[-1])
        and not mix.lhs.access.moves(mix.loops.parallel[-1])
        and all(_is_dense(access, rows.loops.extents) for access in (rows.result, *(one.access for one in passed_on)))
        and all(step.argument != PASSED_ON for step in others)
        and all(step.access.is_unbroken(rows.loops.parallel[-1]) for step in rows.epilogue if isinstance(step, Input))
    )


def attention_op(op: Op, order: Mapping[Op, int], claimed: set[Op]) -> Found | None:
    """Returns the match of `iree_linalg_ext.attention`, if its shapes are known and it does not change its scores."""
    scale, maps = constant_of(op.operands[3]), op.indexing_maps
    tensors = [at for at in range(len(op.operands)) if at != 3]
    is_known = all(op.operands[at].type.tensor and None not in maps[at].loops for at in tensors)
    is_plain = op.body[0].operands == op.arguments and set(op.attributes) <= {"indexing_maps", "operandSegmentSizes"}
    if not (scale and is_known and is_plain) or any(str(op.operands[at].type.dtype) not in DTYPES for at in tensors):
        return None
    whole = {f"d{loop}": 0 if extent is None else extent for loop, extent in enumerate(op.traced_extents)}
    types = [op.operands[at].type.dtype or F32 for at in tensors]
    joined = [
        Operand.over(dtype, whole, [f"d{loop}" for loop in maps[at].loops])
        for dtype, at in zip(types, tensors, strict=True)
    ]
    splits = splits_of(list(zip(joined, [*(op.operands[at] for at in tensors[:-1]), op.results[0]], strict=True)))
    extents = split_extents(whole.items(), splits)
    queries, keys, values, *mask, result = (split_operand(operand, splits) for operand in joined)
    along = [loop for loop in keys.loops if loop in values.loops and loop not in result.loops]
    weights = Operand.over(F32, extents, [*result.loops[:-1], *along])

    def stage(lhs: Operand, rhs: Operand, result: Operand) -> Growth:
        own = {loop: extent for loop, extent in extents.items() if loop in (*lhs.loops, *rhs.loops)}
        return Growth(region, Loops(own, lhs, rhs, result), order, claimed)

    region = Region([op], [scale])
    first = stage(queries, keys, weights)
    lhs, rhs = (first.input(first.read(op, at, Access.of(operand))) for at, operand in enumerate((queries, keys)))
    position = first.add(
        Step("arith.mulf", (0, _in_f32(first, first.add(literal(scale, op.operands[3].type.dtype or F32)))), {}, F32)
    )
    if mask:
        _add_mask(first, position, first.operand(first.read(op, 4, Access.of(mask[0]))))
    by_row = dict(zip(weights.loops, weights.type.shape, strict=True))
    rows = Growth(region, Loops(by_row, weights, replace(weights, axes=weights.axes[:-1]), weights), order, claimed)
    rows.add_softmax(F32, may_be_empty=bool(mask))
    mix, passed_on = stage(weights, values, result), Input(PASSED_ON, F32, Access.of(weights))
    mixed = mix.input(mix.read(op, 2, Access.of(values)))
    match = replace(mix.grown(ATTENTION, passed_on, 0), combiner="arith.addf", rhs=mixed)
    between = replace(match, result=passed_on.access, result_type=TensorType(weights.type.shape, F32))
    scores = replace(between, loops=first.loops, lhs=lhs, rhs=rhs, epilogue=tuple(first.steps))
    softmax = replace(between, op=ROWS, loops=rows.loops, rhs=None, epilogue=tuple(rows.steps))
    is_taken = len(along) == 1 and _is_attention(scores, softmax, match)
    return (replace(match, stages=(scores, softmax)), region) if is_taken else None


def _in_f32(growth: Growth, position: int) -> int:
    is_narrow = growth.steps[position - 1].dtype != F32
    return growth.add(Step("arith.extf", (position,), {}, F32)) if is_narrow else position


def _add_mask(growth: Growth, scores: int, mask: int) -> None:
    """A mask of floats is added. One of integers adds minus infinity where it is zero, so it hides no NaN."""
    dtype = growth.steps[mask - 1].dtype
    if dtype.is_float:
        growth.add(Step("arith.addf", (scores, _in_f32(growth, mask)), {}, F32))
        return
    keeps = mask if dtype.bits == 1 else growth.add(Step("arith.trunci", (mask,), {}, DTYPES["i1"]))
    zero, hidden = (growth.add(Step("arith.constant", (), {"value": own}, F32)) for own in ("0.0", F32.minus_infinity))
    growth.add(Step("arith.addf", (scores, growth.add(Step("arith.select", (keeps, zero, hidden), {}, F32))), {}, F32))
