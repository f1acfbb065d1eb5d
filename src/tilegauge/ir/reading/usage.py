"""How a function uses its arguments. That decides which random inputs suit it, and how far right answers may differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum

from tilegauge.ir.loops import dilution
from tilegauge.ir.marks import GUARDED_ATTRIBUTE, MAY_ROUND_ATTRIBUTE
from tilegauge.ir.ops import Op, Place, Value
from tilegauge.ir.reading.op_demands import is_guard
from tilegauge.ir.reading.open_shapes import body_of, cache_layout_of, inputs_of
from tilegauge.ir.sizes import fixed

SAFE_RANGE = range(2)  # 0 and 1 index any table worth indexing, and end any loop soon

_COPIES = (
    *("hal.tensor.import", "tensor.expand_shape", "tensor.collapse_shape", "tensor.extract_slice", "tensor.cast"),
    "flow.tensor.clone",
    *("tensor.extract", "arith.extsi", "arith.extui", "arith.trunci", "arith.index_cast", "arith.index_castui"),
)
_CONSTANTS = ("arith.constant", "flow.tensor.constant", "util.global.load")
_SIZES = ("tensor.dim", "hal.buffer_view.dim")
_CONTROLS = {"scf.for": 3, "scf.if": 1, "scf.condition": 1, "scf.index_switch": 1}  # how many operands steer it
_UNTRACED = ("util.call", "cf.br", "cf.cond_br", "cf.switch", "util.global.store")
_INDEXED_BY_SECOND = ("iree_linalg_ext.scatter", "iree_linalg_ext.gather")
_DIVISIONS = tuple(f"arith.{name}{sign}i" for name in ("div", "rem", "floordiv", "ceildiv") for sign in "su")
_SHIFTS = ("arith.shli", "arith.shrsi", "arith.shrui")
_TO_INTEGER = ("arith.fptosi", "arith.fptoui")
_CLAMPS = ("arith.minimumf", "arith.maximumf", "arith.minnumf", "arith.maxnumf", "arith.select")
_QUANTIZING = ("iree_linalg_ext.quantize_affine", "math.roundeven", "math.round")
_SIGNED_LESS_THAN = 2  # a predicate of arith.cmpi


@dataclass(frozen=True)
class Usage:
    # For an integer argument that may not take every value, those that it may. A float here must stay small.
    ranges: Mapping[int, range] = field(default_factory=dict)
    roundoff: float = 0.0  # of the coarsest float that is computed
    is_quantized: bool = False  # it rounds floats to a few levels, so the least difference can grow to a whole step
    constant_results: frozenset[int] = frozenset()  # that depend on no argument
    dilutions: Mapping[Place, int] = field(default_factory=dict)  # see `dilution`; by the op's place in the source
    may_round: bool = False  # some products may round their activations to bytes
    weight_bytes: int = 0  # of the constants that every call reads whole, as it does not read a table


class _Link(IntEnum):
    """How a value comes from an argument. Where two ways meet, the later in this list stands."""

    IS_NEGATIVE = 1  # the test `argument < 0`
    CHOSEN = 2  # through a comparison or a table, so its size does not follow the argument's
    COPIED = 3
    SHIFTED = 4  # the argument plus a constant
    COMPUTED = 5


Links = dict[int, _Link]  # by the argument's position


def read_usage(module: Op, name: str) -> Usage | None:
    """Follows a function's arguments through a module that has been compiled as far as `abi`."""
    function = body_of(module, name)
    if not function or not function.body:
        return None
    tracer = _Tracer(function, inputs_of(function)[: -1 if cache_layout_of(module, name) else None])
    returned = function.body[-1].operands
    constant = frozenset(at for at, value in enumerate(returned) if not tracer.links.get(value))
    diluted = {place: factor for op in function.body if (factor := dilution(op)) > 1 for place in op.places[:1]}
    usage = Usage(tracer.asserted | tracer.ranges, tracer.roundoff, tracer.is_quantized, constant, diluted)
    may_round = any(op.has(MAY_ROUND_ATTRIBUTE) for op in function.body)
    return replace(usage, may_round=may_round, weight_bytes=sum(map(_bytes_read_whole, function.body)))


def _bytes_read_whole(op: Op) -> int:
    type = op.results[0].type.tensor if op.name in _CONSTANTS else None
    return fixed(type.size_bytes) if type and any(user.name != "tensor.extract" for user in op.results[0].users) else 0


def _computed(sources: Iterable[Links]) -> Links:
    """Returns the links of a value that is worked out from values with these."""
    merged: Links = {}
    for links in sources:
        for argument, link in links.items():
            own = _Link.CHOSEN if link <= _Link.CHOSEN else _Link.COMPUTED
            merged[argument] = max(own, merged.get(argument, own))
    return merged


def _chosen(sources: Iterable[Links]) -> Links:
    return dict.fromkeys(_computed(sources), _Link.CHOSEN)


def _is_zero(value: Value) -> bool:
    return bool(value.producer and value.producer.name == "arith.constant" and value.producer.number("value") == 0)


def _is_clamped(value: Value, owner: Op | None) -> bool:
    """`owner` is the op in whose body the value is used. Rounding after the clamp does no harm."""
    number, op = value.argument_number, value.producer
    if op:
        return op.name in _CLAMPS or (op.name in _QUANTIZING and _is_clamped(op.operands[0], owner))
    source = owner.operands[number].producer if owner and number is not None and owner.indexing_maps else None
    return bool(source and source.name == "linalg.generic" and _is_clamped(source.body[-1].operands[0], source))


class _Tracer:
    def __init__(self, function: Op, inputs: Sequence[Value]) -> None:
        self.links: dict[Value, Links] = {value: {at: _Link.COPIED} for at, value in enumerate(inputs)}
        self.ranges: dict[int, range] = {}
        self.asserted: dict[int, range] = {}  # what an assertion tests is unknown, unless it is that of a table
        self.roundoff, self.is_quantized = 0.0, False
        self._trace(function.body)

    def _of(self, values: Iterable[Value]) -> list[Links]:
        return [self.links.get(value, {}) for value in values]

    def _trace(self, ops: Iterable[Op]) -> None:
        for op in ops:
            given = self._of(op.operands)
            if any(given) and not is_guard(op):
                self._note_limits(op, given)
            for result, links in zip(op.results, self._results(op, given), strict=False):
                self.links[result] = links
                if links and (dtype := result.type.dtype):
                    self.roundoff = max(self.roundoff, dtype.roundoff)
                    self.is_quantized |= op.name in _QUANTIZING or (op.name in _TO_INTEGER and dtype.bits <= 16)

    def _results(self, op: Op, given: Sequence[Links]) -> list[Links]:
        body = op.body
        if body and op.name.startswith("linalg."):
            self.links.update(zip(op.arguments, given, strict=False))
            self._trace(body)
            return self._of(body[-1].operands)
        if op.name == "hal.tensor.barrier":
            return list(given)
        links = self._result(op, given)
        # The second pass takes what one iteration of a loop leaves to the next.
        for _ in range(2 if body else 0):
            carried = op.block_arguments[1:] if op.name == "scf.for" else op.block_arguments
            self.links.update(dict.fromkeys([] if op.name.startswith("tensor.") else carried, links))
            self._trace(body)
            links = _computed([links, *self._of(value for last in body if not last.results for value in last.operands)])
        return [links] * len(op.results)

    def _result(self, op: Op, given: Sequence[Links]) -> Links:
        kinds = [set(links.values()) for links in given]
        if op.name in _SIZES:
            return {}
        if op.has(GUARDED_ATTRIBUTE):
            return given[1]
        if op.name in _COPIES:
            return _chosen(given[1:]) | given[0]
        if op.name == "arith.cmpi" and op.integer("predicate") == _SIGNED_LESS_THAN and _is_zero(op.operands[1]):
            return dict.fromkeys(given[0], _Link.IS_NEGATIVE)
        if op.name.startswith("arith.cmp"):
            return _chosen(given)
        if op.name == "arith.addi" and kinds == [{_Link.COPIED}, set()]:
            return dict.fromkeys(given[0], _Link.SHIFTED)
        if op.name == "arith.select" and kinds == [{_Link.IS_NEGATIVE}, {_Link.SHIFTED}, {_Link.COPIED}]:
            return given[2]  # a negative index counts from the end, and the others stay as they are
        return _computed(given)

    def _note_limits(self, op: Op, given: Sequence[Links]) -> None:
        if op.name in _CONTROLS or op.name in _UNTRACED:
            for links in given[: _CONTROLS.get(op.name)]:
                self.ranges |= dict.fromkeys(links, SAFE_RANGE)
        elif op.name == "cf.assert":
            self.asserted |= dict.fromkeys(given[0], SAFE_RANGE)
        elif op.name == "tensor.extract":
            for links, size in zip(given[1:], op.operands[0].type.shape, strict=True):
                self._limit(links, range(size or SAFE_RANGE.stop))
        elif op.name in _INDEXED_BY_SECOND:
            self._limit(given[1], SAFE_RANGE)
        elif op.name in _DIVISIONS:
            self._limit(given[1], range(1, 1 << 63), computed=range(1, 1 << 7))
        elif op.name in _SHIFTS and (dtype := op.operands[1].type.dtype):
            self._limit(given[1], range(dtype.bits))
        elif op.name in _TO_INTEGER:
            # A float that its integer type cannot hold has no defined value there.
            if not _is_clamped(op.operands[0], op.parent):
                self._limit(given[0], SAFE_RANGE)
        elif not op.name.startswith(("arith.", "affine.", "linalg.yield", "scf.yield", "util.return")):
            for links, value in zip(given, op.operands, strict=True):
                if str(value.type) == "index":
                    self._limit(links, SAFE_RANGE)

    def _limit(self, links: Links, allowed: range, computed: range = SAFE_RANGE) -> None:
        """Keeps a value within `allowed`. An argument of which it is no mere copy gets the range `computed`."""
        for argument, link in links.items():
            if link > _Link.CHOSEN:
                own = allowed if link == _Link.COPIED else computed
                known = self.ranges.get(argument, own)
                self.ranges[argument] = range(max(own.start, known.start), min(own.stop, known.stop)) or known
