"""Finds the ops that rewrites take, each with the views before it and its epilogue.

They are contractions, pooling, and row reductions: a softmax or a norm, whose whole work is an epilogue of its input.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilegauge.ir.access import Access, View, row_major
from tilegauge.ir.epilogue import Epilogue, Input, RowReduction, Step, append_body, is_elementwise
from tilegauge.ir.loops import Axis, Loops, Operand, dilution, read_loops
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.subgraph import Subgraph, captured, function_text, way_to_constant
from tilegauge.ir.types import DTYPES, TensorType

_RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape")
_WIDENING = ("arith.extf", "arith.extsi")
_POOLING = ("arith.addf", "arith.maximumf")
ROWS = "row_reduction"  # the `op` of such a match
_PURE = ("arith.", "tensor.", "linalg.", "flow.tensor.constant")


@dataclass(frozen=True)
class Match:
    """Stands for all the places in a module that have the same subgraph."""

    op: str
    loops: Loops  # a windowed operand's extents leave out its padding, and `pad` is that in front
    lhs: Input
    result: Access
    epilogue: Epilogue
    arguments: tuple[TensorType, ...]
    result_type: TensorType
    subgraph: Subgraph
    nodes: tuple[str, ...]  # the names in its ops' locations, such as those of ONNX nodes
    source: str  # its ops as a program of their own
    combiner: str = ""  # the `arith` op that reduces
    rhs: Input | None = None  # pooling has no weights
    outside: str | None = None  # what padding holds, as a typed literal
    constant_weights: bool = False
    dilution: int = 1  # see the function of that name
    count: int = 1

    @property
    def flops(self) -> int:
        """The op's own work, however a rewrite does it."""
        return self.loops.flops // self.dilution // (1 if self.rhs else 2)

    def __str__(self) -> str:
        operands = f"{self.loops.lhs.type.spelling} {self.loops.rhs.type.spelling}"
        strides = [axis.terms[0][1] for axis in self.loops.lhs.axes if len(axis.terms) > 1]
        stride = f" stride {'x'.join(map(str, strides))}" if max(strides, default=1) > 1 else ""
        return f"{self.op.removeprefix('linalg.')} {operands}{stride}"


def find_matches(module: Op) -> list[Match]:
    """Returns the matches of static shape, in the order of their first use. The module must be in linalg."""
    frozen = {op.symbol for op in module.body if op.name == "util.global" and not op.has("is_mutable")}
    matches: dict[Subgraph, Match] = {}
    for function in (op for op in module.body if op.name in ("util.func", "func.func")):
        for match in _function_matches(function, frozen):
            if known := matches.get(match.subgraph):
                match = replace(known, nodes=known.nodes + match.nodes, count=known.count + 1)
            matches[match.subgraph] = match
    return list(matches.values())


def _function_matches(function: Op, frozen: set[str]) -> Iterator[Match]:
    order = {op: position for position, op in enumerate(function.body)}
    constants: set[Value] = set()
    claimed: set[Op] = set()
    for op in order:
        is_frozen = op.name == "util.global.load" and op.string("global") in frozen
        if is_frozen or (op.name.startswith(_PURE) and constants.issuperset([*op.operands, *captured(op)])):
            constants.update(op.results)
        elif (combiner := _combiner(op)) and (loops := _loops(op)):
            builder = _Builder(op, loops, order, claimed)
            match = builder.match(combiner, op.operands[1] in constants)
            claimed.update(builder.chain)
            yield match
        elif op not in claimed and (loops := _row_loops(op)):
            builder = _Builder(op, loops, order, claimed)
            if rows := builder.rows_match():
                claimed.update(builder.chain)
                yield rows


def _combiner(op: Op) -> str | None:
    """Returns the op that reduces, if `op` is a contraction or a pooling."""
    if len(op.operands) != 3 or len(op.results) != 1 or not op.indexing_maps or len(op.body) < 2:
        return None
    lhs, rhs, total = op.arguments
    *_, last, terminator = op.body
    if terminator.operands != last.results or len(last.operands) != 2 or total not in last.operands:
        return None

    def source(value: Value) -> Value:
        return value.producer.operands[0] if value.producer and value.producer.name in _WIDENING else value

    term = last.operands[1 - last.operands.index(total)]
    if source(term) == lhs and last.name in _POOLING and op.name.startswith("linalg.pooling"):
        return last.name
    product = term.producer
    if product and (product.name, last.name) in (("arith.mulf", "arith.addf"), ("arith.muli", "arith.addi")):
        return last.name if set(map(source, product.operands)) == {lhs, rhs} else None
    return None


def _loops(op: Op) -> Loops | None:
    """Returns the loops of an op of static shape whose result has one axis for each parallel loop."""
    loops = read_loops(op)
    if not loops or loops.rhs.windowed or loops.result.windowed:
        return None
    return loops if min(operand.dtype.bits for operand in (loops.lhs, loops.rhs, loops.result)) >= 8 else None


def _row_loops(op: Op) -> Loops | None:
    """Returns the loops over its one input, if the op takes the sum or the maximum along that input's last axis."""
    if op.name != "linalg.generic" or len(op.operands) != len(op.results) + 1:
        return None
    type, (read, written, *_) = op.operands[0].type.static, op.indexing_maps
    axes = tuple(range(read.loop_count))
    if not type or not type.elements or not axes or read.loops != axes or op.reductions != [axes[-1]]:
        return None
    last, start = op.body[-1].operands[0].producer, _fill(op.operands[1])
    if not last or not start or set(last.operands) != set(op.arguments[:2]) or written.loops[: axes[-1]] != axes[:-1]:
        return None
    if last.name != "arith.maximumf" and (last.name != "arith.addf" or start[1].number("value") != 0):
        return None
    extents = {f"d{axis}": extent for axis, extent in enumerate(type.shape)}
    whole = Operand.over(type.dtype, extents, extents)
    is_taken = type.dtype.name in DTYPES and type.shape[-1] > 1
    return Loops(extents, whole, replace(whole, axes=whole.axes[:-1]), whole) if is_taken else None


def _fill(value: Value) -> tuple[Op, Op] | None:
    """Returns the op that fills the tensor and the constant that it fills in, if there are such."""
    fill = value.producer
    constant = fill.operands[0].producer if fill and fill.name == "linalg.fill" else None
    if fill and constant and constant.name == "arith.constant" and constant.results[0].type.dtype == value.type.dtype:
        return fill, constant
    return None


def _shape(value: Value) -> tuple[int, ...]:
    return tuple(size or 0 for size in value.type.shape)


def _view(op: Op) -> View | None:
    """Returns where the elements of an op's result lie in its first operand, if the op only moves them."""
    if not op.operands or not op.operands[0].type.static or not op.results[0].type.static:
        return None
    source = _shape(op.operands[0])
    if op.name in _RESHAPES:
        return View(row_major(_shape(op.results[0])))
    if op.name == "tensor.extract_slice" and len(op.operands) == 1 and len(source) == len(_shape(op.results[0])):
        steps, starts, distances = op.integers("static_strides"), op.integers("static_offsets"), row_major(source)
        strides = [step * distance for step, distance in zip(steps, distances, strict=True)]
        offset = sum(start * distance for start, distance in zip(starts, distances, strict=True))
        return View(strides, offset) if min(strides) > 0 else None
    maps = op.indexing_maps
    if len(maps) != 2 or len(op.body) != 1 or op.body[0].operands != op.arguments[:1]:
        return None
    view, written = View.of(maps[0], source), maps[1].loops
    if view is None or set(written) != set(range(maps[1].loop_count)):
        return None
    return View([view.strides[loop or 0] for loop in written], view.offset)


def _literal(value: Value) -> str | None:
    constant = value.producer
    return constant.attribute("value") if constant and constant.name == "arith.constant" else None


def _comes_from_reduction(value: Value) -> bool:
    """Says whether the value may be part of another match's epilogue."""
    op = value.producer
    if op is None or len(value.users) > 1:
        return False
    return bool(_combiner(op)) or (is_elementwise(op) and any(map(_comes_from_reduction, op.operands[:-1])))


class _Builder:
    """Grows one match from its op: back through the views of its operands, and on through its epilogue."""

    def __init__(self, op: Op, loops: Loops, order: dict[Op, int], claimed: set[Op]) -> None:
        self._op, self._loops, self._order, self._claimed = op, loops, order, claimed
        self.chain = [op]
        self._is_rows = False
        self._shared: list[Op] = []
        self._inputs: list[tuple[Op, int]] = []
        self._steps: list[Step | Input] = []
        # For each result of the chain: its position among the steps, and how the loops walk it.
        self._values: dict[Value, tuple[int, Access]] = {}

    def match(self, combiner: str, constant_weights: bool) -> Match:
        op = self._op
        lhs, outside = self._image() if self._loops.windowed else (self._input(op, 0, Access.of(self._loops.lhs)), None)
        rhs = self._input(op, 1, Access.of(self._loops.rhs)) if op.arguments[1].users else None
        self._values[op.results[0]] = self._start(combiner), Access.of(self._loops.result)
        self._grow()
        match = replace(self._finished(op.name, lhs), combiner=combiner, rhs=rhs, outside=outside)
        if rhs and constant_weights:
            subgraph = replace(match.subgraph, weights=way_to_constant(*self._inputs[rhs.argument]))
            match = replace(match, subgraph=subgraph, constant_weights=True)
        return replace(match, dilution=dilution(op))

    def rows_match(self) -> Match | None:
        """Returns None unless the reduction leads back to a value for each element, as it does in a norm."""
        self._is_rows = True
        lhs = self._input(self._op, 0, Access.of(self._loops.lhs))
        self._add_reduction(self._op, 0)
        self._grow()
        return self._finished(ROWS, lhs) if self.chain[1:] else None

    def _finished(self, op: str, lhs: Input) -> Match:
        result = self.chain[-1].results[0]
        types = [value.type.static for value in (result, *(user.operands[at] for user, at in self._inputs))]
        result_type, *arguments = (type for type in types if type)
        access, epilogue = self._values[result][1], tuple(self._steps)
        subgraph = Subgraph.of(self.chain, self._shared, self._inputs)
        members = sorted({*self.chain, *self._shared}, key=lambda member: self._order.get(member, -1))
        source = function_text(members, self._inputs)
        nodes = tuple(place.name for member in self.chain for place in member.places if place.line is None)
        return Match(op, self._loops, lhs, access, epilogue, tuple(arguments), result_type, subgraph, nodes, source)

    def _input(self, user: Op, operand: int, access: Access, views: bool = True) -> Input:
        """Makes an operand an argument. With `views`, that is the furthest tensor that has its elements."""
        value = user.operands[operand]
        while views and (producer := value.producer) and producer not in self._claimed and (view := _view(producer)):
            behind = access.through(self._loops.extents, _shape(value), view)
            if behind is None:
                break
            self._shared.append(producer)
            user, operand, access, value = producer, 0, behind, producer.operands[0]
        self._inputs.append((user, operand))
        assert value.type.dtype
        return Input(len(self._inputs) - 1, value.type.dtype, access)

    def _image(self) -> tuple[Input, str | None]:
        """Takes the windowed operand from before its padding, and returns it with the padding's value."""
        user, outside = self._op, None
        low = (0,) * len(self._loops.lhs.axes)
        trim = user.operands[0].producer
        if trim and trim.name == "tensor.extract_slice" and _view(trim) == View(row_major(_shape(trim.operands[0]))):
            self._shared.append(user := trim)
        pad = user.operands[0].producer
        if pad and pad.name == "tensor.pad" and len(pad.operands) == 1 and pad.operands[0].type.static:
            widths = zip(self._loops.lhs.axes, pad.integers("static_low"), pad.integers("static_high"), strict=True)
            on_windows = all(min(pair) >= 0 if axis.loop is None else pair == [0, 0] for axis, *pair in widths)
            if on_windows and (outside := _literal(pad.body[-1].operands[0])):
                self._shared.append(user := pad)
                low = pad.integers("static_low")
        sizes = zip(self._loops.lhs.axes, _shape(user.operands[0]), low, strict=True)
        image = replace(self._loops.lhs, axes=tuple(Axis(extent, axis.terms, pad) for axis, extent, pad in sizes))
        self._loops = replace(self._loops, lhs=image)
        return self._input(user, 0, Access.of(image), views=False), outside

    def _start(self, combiner: str) -> int:
        """Adds the step that takes in what the op's result starts from, and returns the result's position."""
        dtype = self._loops.result.dtype
        if filled := _fill(self._op.operands[2]):
            self._shared += filled
            constant = filled[1]
            if constant.number("value") == 0 and combiner != "arith.maximumf":
                return 0
            self._steps.append(Step(constant.name, (), constant.attributes, dtype))
        else:
            self._steps.append(self._input(self._op, 2, Access.of(self._loops.result)))
        self._steps.append(Step(combiner, (0, 1), {}, dtype))
        return 2

    def _add_reduction(self, op: Op, position: int) -> None:
        combiner, filled = op.body[-1].operands[0].producer, _fill(op.operands[1])
        dtype = op.results[0].type.dtype
        assert combiner and filled and dtype
        self._shared += filled
        self._steps.append(RowReduction(combiner.name, (position,), {"start": filled[1].attributes["value"]}, dtype))
        self._values[op.results[0]] = len(self._steps), Access.of(self._loops.rhs)

    def _grow(self) -> None:
        """Takes the users in order while it can, and then goes back to where only the last result was used outside."""
        lists: tuple[list[Any], ...] = (self.chain, self._shared, self._inputs, self._steps)
        kept = [len(items) for items in lists]
        while users := [user for value in self._values for user in value.users if user not in self.chain]:
            if not all(user in self._order for user in users):
                break
            user = min(users, key=self._order.__getitem__)
            if user in self._claimed or not self._take(user):
                break
            self.chain.append(user)
            is_closed = all(other in self.chain for op in self.chain[:-1] for other in op.results[0].users)
            is_whole = math.prod(_shape(user.results[0])) == self._loops.result.type.elements
            is_computed = user.name not in _RESHAPES and self._values[user.results[0]][0] == len(self._steps)
            if is_closed and is_whole and is_computed:
                kept = [len(items) for items in lists]
        for items, length in zip(lists, kept, strict=True):
            del items[length:]

    def _take(self, op: Op) -> bool:
        """Adds a user of the chain to the epilogue, if it can be part of one."""
        if len(op.results) != 1 or not all(value.type.static for value in (*op.operands, *op.results)):
            return False
        if op.name in _RESHAPES:
            self._values[op.results[0]] = self._values[op.operands[0]]
            return True
        if not op.indexing_maps or op.operands[-1] in self._values:
            return False
        if self._is_rows and (loops := _row_loops(op)):
            position, access = self._values[op.operands[0]]
            self._add_reduction(op, position)
            is_alike = loops.lhs.type.shape[-1] == self._loops.lhs.type.shape[-1]
            return is_alike and access.runs(self._loops.extents) == [(self._loops.lhs.type.elements, 1)]
        if op.name == "linalg.transpose":
            return self._take_transposition(op)
        return is_elementwise(op) and self._take_elementwise(op)

    def _take_transposition(self, op: Op) -> bool:
        """The result can be stored where it is going, as long as its vectors stay whole."""
        position, access = self._values[op.operands[0]]
        order, distances = op.integers("permutation"), row_major(_shape(op.results[0]))
        view = View([distances[order.index(axis)] for axis in range(len(order))])
        moved = access.through(self._loops.extents, _shape(op.operands[0]), view)
        if moved is None or self._loops.windowed or order[-1] != len(order) - 1:
            return False
        self._values[op.results[0]] = position, moved
        return True

    def _take_elementwise(self, op: Op) -> bool:
        extents, shape = self._loops.extents, _shape(op.results[0])
        *inputs, _ = op.operands
        first = next(at for at, value in enumerate(inputs) if value in self._values)
        if any(map(_comes_from_reduction, inputs[:first])):
            return False  # of two matches that meet in one op, that of the earlier operand takes it
        if op.indexing_maps[-1].loops != tuple(range(len(shape))):
            return False
        own = self._values[inputs[first]][1]
        if _shape(inputs[first]) != shape:
            # Only a row's value may be broadcast, and only along its row.
            if not self._is_rows or math.prod(shape) != self._loops.result.type.elements:
                return False
            own = Access.of(self._loops.result)
        positions = []
        for at, (value, indexing) in enumerate(zip(inputs, op.indexing_maps, strict=False)):
            view = View.of(indexing, _shape(value))
            access = view and own.through(extents, shape, view)
            if not access or str(value.type.dtype) not in DTYPES:
                return False
            if value in self._values:
                position, known = self._values[value]
                if access != known.through(extents, _shape(value), View(row_major(_shape(value)))):
                    return False
            else:
                self._steps.append(self._input(op, at, access))
                position = len(self._steps)
            positions.append(position)
        self._values[op.results[0]] = append_body(op, positions, self._steps), own
        return True
