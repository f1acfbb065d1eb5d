"""How a match's loops read a tensor, followed back through the ops that only move or map its elements."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilegauge.ir.access import Access, View, row_major
from tilegauge.ir.matching.epilogue import is_elementwise
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import Size, known_multiple

RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape")
_RELABELS = (
    "tensor.cast",
    "tensor.reshape",
    "tensor.bitcast",
    "flow.tensor.bitcast",
    "linalg.transpose",
    "linalg.copy",
)


def shape_of(value: Value) -> tuple[Size, ...]:
    return value.type.open_shape or tuple(size or 0 for size in value.type.shape)


def holds_bytes(value: Value) -> bool:
    return str(value.type.dtype) == "i8"


def holds_codes(value: Value) -> bool:
    """Says whether its elements are integers of at most a byte."""
    return str(value.type.dtype) in ("i2", "i4", "i8")


def constant_of(value: Value) -> Op | None:
    """Returns the op that gives the value, if that is one number throughout."""
    op = value.producer
    return op if op and op.name == "arith.constant" and op.number("value") is not None else None


def has_fixed_places(op: Op) -> bool:
    """Says whether a slice has offsets and strides that are no operands."""
    return min(*op.integers("static_offsets"), *op.integers("static_strides")) >= 0


def may_be_misaligned(value: Value, alignment_bytes: int) -> bool:
    """Says whether a tensor is a slice that IREE may read where it lies, at an offset that is no such multiple."""
    op = value.producer
    if not op or op.name not in (*RESHAPES, *_RELABELS, "tensor.extract_slice"):
        return False
    if op.name == "tensor.extract_slice":
        bits = value.type.dtype.bits if value.type.dtype else 1
        for start, distance in zip(op.integers("static_offsets"), row_major(shape_of(op.operands[0])), strict=True):
            # A negative start stands for one that is given at run time, and a distance of 0 for an unknown one.
            step_bits = (1 if distance == 0 else distance) * bits * (start if start >= 0 else 1)
            if start != 0 and not known_multiple(step_bits, 8 * alignment_bytes):
                return True
    return may_be_misaligned(op.operands[0], alignment_bytes)


def view_of(op: Op) -> View | None:
    """Returns where the elements of an op's result lie in its first operand, if the op only moves them."""
    if not op.operands or not op.operands[0].type.tensor or not op.results[0].type.tensor:
        return None
    source = shape_of(op.operands[0])
    if op.name in RESHAPES:
        return View(row_major(shape_of(op.results[0])))
    if op.name == "tensor.extract_slice" and has_fixed_places(op) and len(source) == len(shape_of(op.results[0])):
        steps, starts, distances = op.integers("static_strides"), op.integers("static_offsets"), row_major(source)
        strides = [step * distance for step, distance in zip(steps, distances, strict=True)]
        offset = sum(start * distance for start, distance in zip(starts, distances, strict=True))
        return View(strides, offset) if min(steps) > 0 and 0 not in distances else None
    maps = op.indexing_maps
    if len(maps) != 2 or len(op.body) != 1 or op.body[0].operands != op.arguments[:1]:
        return None
    view, written = View.of(maps[0], source), maps[1].loops
    if view is None or set(written) != set(range(maps[1].loop_count)):
        return None
    return View([view.strides[loop or 0] for loop in written], view.offset)


@dataclass(frozen=True)
class Read:
    """An operand of `user`, walked by loops of these `extents`."""

    user: Op
    operand: int
    access: Access
    extents: Mapping[str, Size]
    passed: tuple[Op, ...] = ()  # the ops between the match's own and this operand
    takes_views: bool = True  # an image under a window must lie in memory as its axes say

    @property
    def value(self) -> Value:
        return self.user.operands[self.operand]

    def behind_views(self, claimed: Collection[Op]) -> Read:
        """Returns the read of the furthest tensor that has the same elements. It passes no op in `claimed`."""
        producer = self.value.producer
        view = view_of(producer) if producer and producer not in claimed and self.takes_views else None
        access = view and self.access.through(self.extents, shape_of(self.value), view)
        if not producer or not access:
            return self
        return Read(producer, 0, access, self.extents, (*self.passed, producer)).behind_views(claimed)

    def of_producer(self, claimed: Collection[Op]) -> list[Read]:
        """Returns the reads of the inputs of the elementwise op that gives the tensor; none if there is no such op."""
        op, shape = self.value.producer, shape_of(self.value)
        if not op or op in claimed or not is_elementwise(op) or op.indexing_maps[-1].loops != tuple(range(len(shape))):
            return []
        reads = []
        for at, (value, indexing) in enumerate(zip(op.operands[:-1], op.indexing_maps, strict=False)):
            view = View.of(indexing, shape_of(value)) if value.type.tensor else None
            access = view and self.access.through(self.extents, shape, view)
            if not access:
                return []
            reads.append(replace(self, user=op, operand=at, access=access, passed=(*self.passed, op)))
        return reads
