"""Where each dispatch comes from and what it costs, read from a module that has been compiled as far as `flow`."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from tilegauge.ir.loops import is_contraction
from tilegauge.ir.marks import (
    BYTES_ATTRIBUTE,
    FLOPS_ATTRIBUTE,
    HALF_ATTRIBUTE,
    INTEGER_ATTRIBUTE,
    OPEN_COUNT,
    REWRITE_MARK,
    REWRITES_FILE,
)
from tilegauge.ir.ops import ATTENTION_OPS, Op, Place, Type, Value
from tilegauge.ir.types import Shape

_ARITHMETIC = ("math.", *(f"arith.{name}" for name in ("add", "sub", "mul", "div", "max", "min", "neg")))
EXECUTABLES = ("flow.executable", "stream.executable", "hal.executable.source", "hal.executable")
SOFTMAX_FLOPS = 5  # for each element: a maximum, a subtraction, an exponential, a sum and a division


@dataclass(frozen=True)
class Origin:
    """The work of one call of a dispatch, with None for what cannot be counted, and its places in the source."""

    flops: int | None
    bytes: int | None
    nodes: list[str]
    integer: bool = False  # it has a contraction of integers
    half: bool = False  # or one of 16-bit floats


def read_origins(
    flow: Op, nodes: Collection[str] | None, dilutions: Mapping[Place, int], linalg: Op | None = None
) -> dict[str, Origin]:
    """Returns the origin of each dispatch, by name.

    `nodes` are the names of an imported model's nodes. Without them, dispatches are traced to lines of the source.
    `dilutions` are those of `Usage`, and `linalg` is as for `nodes_by_call`.
    """
    sources = nodes_by_call(flow, nodes, linalg)
    executables = flow.symbols(*EXECUTABLES).values()
    functions = [(one, function) for one in executables for function in one.walk("func.func", "hal.executable.export")]
    return {
        function.symbol: Origin(
            *_work(executable, function, dilutions),
            list(dict.fromkeys(chain(*sources.get(function.symbol, ())))),
            _is_integer(function),
            _is_half(function),
        )
        for executable, function in functions
    }


def nodes_by_call(flow: Op, nodes: Collection[str] | None, linalg: Op | None = None) -> dict[str, list[list[str]]]:
    """Returns the nodes of each call of each dispatch. Locations inside a shared dispatch name only its first use.

    A rewrite's call lies at the last op that it replaces. `linalg`, the source at the `abi` phase, leads from there to
    the convolution or the matmul, where IREE's own dispatches lie.
    """
    calls, sources = list(_calls(flow)), defaultdict(list)
    ends = {_own_places(call) for call in calls}
    last_ops = {tuple(op.places): op for op in linalg.walk() if op.indexing_maps} if linalg else {}
    for call in calls:
        places = _own_places(call)
        if len(places) < len(call.places) and places in last_ops:
            places = tuple(_main_op(last_ops[places], ends).places)
        sources[call.entry_point[1]].append(source_names(places, nodes))
    return dict(sources)


def _own_places(op: Op) -> tuple[Place, ...]:
    """Leaves out a rewrite's own lines, which are not the user's."""
    return tuple(place for place in op.places if not _is_in_rewrite(place))


def _is_in_rewrite(place: Place) -> bool:
    return Path(place.name).name == REWRITES_FILE or place.name.startswith(REWRITE_MARK)


def _main_op(last: Op, ends: Collection[tuple[Place, ...]]) -> Op:
    """Returns the nearest op that reduces, among those before `last` that belong to no other call."""
    found = [last]
    for op in found:  # which grows meanwhile
        if op.reductions:
            return op
        for producer in filter(None, (value.producer for value in op.operands)):
            if producer not in found and (producer.places == last.places or tuple(producer.places) not in ends):
                found.append(producer)
    return last


def own_flops(flops: int, places: Iterable[Place], dilutions: Mapping[Place, int]) -> int:
    """Takes the products of inserted zeros out of the count of a contraction, which is known by its places."""
    return flops // max((dilutions.get(place, 1) for place in places), default=1)


def read_rewritten(flow: Op) -> dict[str, Counter[str]]:
    """Returns, for each rewrite that took effect, how often it calls each dispatch."""
    executables = flow.symbols("flow.executable")
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for call in _calls(flow):
        executable, dispatch = call.entry_point
        # Where an op of the model's is fused in, the call has that op's location, and the mark is inside.
        inside = executables[executable].walk() if executable in executables else ()
        names = (place.name for op in chain([call], inside) for place in op.places)
        if mark := next((name for name in names if name.startswith(REWRITE_MARK)), None):
            counts[mark.removeprefix(REWRITE_MARK)][dispatch] += 1
    return dict(counts)


def _calls(flow: Op) -> Iterator[Op]:
    for function in flow.symbols("util.func").values():
        yield from function.walk("flow.dispatch")


def source_names(places: Iterable[Place], nodes: Collection[str] | None) -> list[str]:
    """Returns the names of an op's nodes, or without `nodes` its line in the source."""
    if nodes is not None:
        return [place.name for place in places if place.name in nodes]
    # What follows the first place is the chain of calls that led to it.
    for place in places:
        if not _is_in_rewrite(place):
            return [place.name if place.line is None else f"{Path(place.name).name}:{place.line}"]
    return []


def _work(executable: Op, function: Op, dilutions: Mapping[Place, int]) -> tuple[int | None, int | None]:
    if executable.name not in ("flow.executable", "hal.executable"):
        work, size_bytes = function.integer(FLOPS_ATTRIBUTE), function.integer(BYTES_ATTRIBUTE)
        return (None, None) if OPEN_COUNT in (work, size_bytes) else (work, size_bytes)
    flops = [_flops(op, dilutions) for op in function.walk()]
    return _total(flops), _total([_bytes_moved(op) for op in function.walk()]) or None


def _is_integer(function: Op) -> bool:
    contractions = (op for op in function.walk() if is_contraction(op))
    return function.has(INTEGER_ATTRIBUTE) or any(not any(op.walk("arith.mulf")) for op in contractions)


def _is_half(function: Op) -> bool:
    products = (op for op in function.walk() if is_contraction(op) or op.name in ATTENTION_OPS)
    return function.has(HALF_ATTRIBUTE) or any(str(op.operands[0].type.dtype) in ("f16", "bf16") for op in products)


def _total(counts: list[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _product(sizes: Shape) -> int | None:
    return None if None in sizes else math.prod(size for size in sizes if size is not None)


def _flops(op: Op, dilutions: Mapping[Place, int]) -> int | None:
    """Returns the op's arithmetic. It is None for open sizes, and where it cannot be read off the op's loops."""
    if op.name == "linalg.softmax":
        iterations, each = _product(op.results[0].type.shape), SOFTMAX_FLOPS
    elif op.name in ATTENTION_OPS:
        queries, keys, values = (set(map.loops) for map in op.indexing_maps[:3])
        extents = dict(enumerate(op.extents))
        counts = [
            _product(tuple(extents[loop or 0] for loop in loops))
            for loops in (queries | keys, (queries - keys) | values)
        ]
        iterations, each = _total(counts), 2
    elif op.indexing_maps:
        each = sum(inner.name.startswith(_ARITHMETIC) and str(inner.results[0].type) != "index" for inner in op.walk())
        iterations = _product(op.extents) if each else 0
    else:
        return None if op.name.startswith(("iree_linalg_ext.", "scf.")) and op.body else 0
    if iterations and dilutions and is_contraction(op):
        return own_flops(iterations * each, op.places, dilutions)
    return None if iterations is None else iterations * each


def _bytes_moved(op: Op) -> int | None:
    if op.name.endswith("dispatch.tensor.store"):
        return _size_bytes(op.operands[0].type, _product(op.operands[0].type.shape))
    if op.name.endswith("dispatch.tensor.load"):
        return _size_bytes(op.results[0].type, _elements_read(op.results[0]))
    return 0


def _elements_read(tensor: Value) -> int | None:
    """Returns all of a tensor's elements, except that a gather reads only what it picks from its table."""
    elements = _product(tensor.type.shape)
    gathers = [user.parent for user in tensor.users if user.name == "tensor.extract"]
    picks = [_product(gather.extents) for gather in gathers if gather and gather.name == "linalg.generic"]
    if not elements or not picks or len(picks) < len(tensor.users):
        return elements
    return min(elements, sum(count or elements for count in picks))


def _size_bytes(type: Type, elements: int | None) -> int | None:
    return None if elements is None else math.ceil(elements * (type.dtype.bits if type.dtype else 64) / 8)
