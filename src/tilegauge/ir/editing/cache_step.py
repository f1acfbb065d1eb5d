"""Has a decoder write its cache in place, in a function `step` that `core/cache_layout.py` describes.

A cache is an input that is only concatenated with new rows, to give an output. The model's ops become the body of
`step`, and `main` copies the cache to tensors with room for the new tokens and calls that. So they are compiled once.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.core.cache_layout import CACHE_ATTRIBUTE, STEP_FUNCTION, CacheLayout, CacheTensor
from tilegauge.ir.guards.building import INVALID_ARGUMENT, Builder, quoted_message, set_operand
from tilegauge.ir.guards.module import INLINING
from tilegauge.ir.marks import MOVED_ROWS_ATTRIBUTE, STEP_BODY
from tilegauge.ir.ops import Op, Type, Value, bindings
from tilegauge.ir.reading.op_demands import demands_of
from tilegauge.ir.reading.open_shapes import inputs_of
from tilegauge.ir.reading.size_reader import SizeReader
from tilegauge.ir.sizes import Demands, Size, Symbol, size_of
from tilegauge.ir.writing.moved_rows import moved_rows

_VIEW, _OPEN = "!hal.buffer_view", -(2**63)
_ROOM_GUARD, _MOVE = "tilegauge_require_room", "tilegauge_move_rows"


@dataclass(frozen=True)
class _Cache:
    """The ops through which one tensor of the cache goes."""

    tensor: CacheTensor
    imported: Op
    concat: Op
    exported: Op
    first_rows: Value | None  # for each batch, where the new rows belong, if that may be before the end of the old

    @property
    def type(self) -> Type:
        return self.imported.results[0].type


@dataclass(frozen=True)
class Growth:
    """What the names of a model's inputs and outputs say of its cache."""

    pairs: tuple[tuple[int, int], ...]  # an output, and the input that it becomes
    new_tokens: int | tuple[int, int]  # as in `CacheLayout`


def find_cache(module: Op, entry: str, growth: Growth) -> CacheLayout | None:
    """Returns those of the pairs that can be written in place, if any can.

    The module is in linalg, and has yet to get its guards. What its ops demand is taken to hold.
    """
    module.run_passes(INLINING)
    pairs, new_tokens = growth.pairs, growth.new_tokens
    functions = module.symbols("util.func")
    function = functions.get(f"{entry}$async")
    if not function or STEP_FUNCTION in functions or len(function.blocks) > 1:
        return None
    inputs, known, symbols = inputs_of(function), Demands(), dict[tuple[Value, int | None], Size]()

    def unknown(value: Value, axis: int | None) -> Size:
        symbol = Symbol(f"size{len(symbols)}", is_guess=value not in inputs, is_signed=axis is None)
        return symbols.setdefault((value, axis), size_of(symbol))

    sizes = SizeReader(unknown, known)
    for op in function.body:
        for demand in list(demands_of(op, sizes)):
            known.require(demand)
    new = new_tokens if isinstance(new_tokens, int) else unknown(inputs[new_tokens[0]], new_tokens[1])

    def are_equal(value: Value, axis: int, size: Size) -> bool:
        return known.resolved(sizes.shape(value)[axis]) == known.resolved(size)

    found = filter(None, (_cache_at(function, output, input) for output, input in pairs))
    caches = [cache for cache in found if are_equal(cache.concat.operands[1], cache.tensor.axis, new)]
    if not caches:
        return None
    past = sizes.shape(caches[0].imported.results[0])[caches[0].tensor.axis]
    caches = [cache for cache in caches if are_equal(cache.imported.results[0], cache.tensor.axis, past)]
    sources = [_source_of(value).producer for value in function.body[-1].operands]
    passed_on = tuple(
        (output, inputs.index(op.operands[0]))
        for output, op in enumerate(sources)
        if op and op.name == "hal.tensor.import"
    )
    return CacheLayout(tuple(cache.tensor for cache in caches), new_tokens, passed_on)


def _behind_casts(value: Value) -> Value:
    op = value.producer
    return _behind_casts(op.operands[0]) if op and op.name == "tensor.cast" else value


def _source_of(result: Value) -> Value:
    """Returns the tensor that a function's result hands over."""
    export = result.producer
    barrier = export.operands[0].producer if export and export.name == "hal.tensor.export" else None
    if not export or not barrier or barrier.name != "hal.tensor.barrier":
        return result
    return _behind_casts(barrier.operands[barrier.results.index(export.operands[0])])


def _cache_at(function: Op, output: int, input: int) -> _Cache | None:
    result = function.body[-1].operands[output]
    concat, first_rows = _source_of(result).producer, None
    if concat and concat.has(MOVED_ROWS_ATTRIBUTE):
        first_rows, concat = concat.operands[0], _behind_casts(next(concat.walk("tensor.extract")).operands[0]).producer
    if not concat or concat.name != "tensor.concat" or len(concat.operands) != 2 or not result.producer:
        return None
    past, axis = concat.operands[0], concat.integer("dim") or 0
    imported = past.producer
    if not imported or imported.name != "hal.tensor.import" or imported.operands[0] != inputs_of(function)[input]:
        return None
    is_read_once = [user for user in past.users if user.name != "tensor.dim"] == [concat]
    is_open = past.type.shape[axis] is None and past.type == result.producer.operands[0].type
    has_whole_bytes = past.type.dtype and past.type.dtype.bits >= 8
    if not (is_read_once and is_open and has_whole_bytes and len(result.users) == 1):
        return None
    return _Cache(CacheTensor(output, input, axis), imported, concat, result.producer, first_rows)


def write_step(module: Op, entry: str, layout: CacheLayout) -> None:
    """Changes a module that has its guards by now. Their messages still speak of the inputs of `main`."""
    function = module.symbols("util.func")[f"{entry}$async"]
    caches = list(filter(None, (_cache_at(function, output, input) for output, input, _ in layout.tensors)))
    assert len(caches) == len(layout.tensors)
    inputs, end = inputs_of(function), function.body[-1]
    counts = len(inputs), len(end.operands)
    with function.raw.context, function.raw.location:
        ir, block = bindings(), function.raw.regions[0].blocks[0]
        # An argument can only be appended, so the fences move up by one.
        old_wait, old_signal = list(block.arguments)[-2:]
        old_signal.replace_all_uses_with(block.add_argument(old_signal.type, function.raw.location))
        old_wait.replace_all_uses_with(old_signal)
        old_wait.set_type(ir.IntegerType.get_signless(64))
    start, first = Builder(function.body[0], function), layout.tensors[0]
    past, capacity = start.cast(function.arguments[-3], "index"), start.dim(inputs[first.input], first.axis)
    if isinstance(layout.new_tokens, int):
        new = start.constant(layout.new_tokens, "index")
    else:
        new = start.dim(inputs[layout.new_tokens[0]], layout.new_tokens[1])
    start.op("util.call", [past, new, capacity], callee=f"@{_ROOM_GUARD}")
    total = start.value("arith.addi", [past, new], "index")
    first_rows = list(dict.fromkeys(cache.first_rows for cache in caches if cache.first_rows))
    wrappers = _Wrappers(entry, layout, caches, *counts, first_rows).text()
    for cache in caches:
        _write_in_place(cache, past, new, total, capacity)
    for output, input in layout.passed_on:
        set_operand(end, output, inputs[input])
    _give_also(end, first_rows)
    _make_private(function)
    module.symbols("util.func")[entry].raw.erase()
    parsed = bindings().Module.parse(wrappers, module.raw.context)
    for op in list(parsed.body.operations)[1:]:  # the first only declares the body
        module.raw.regions[0].blocks[0].append(op)


def _write_in_place(cache: _Cache, past: Value, new: Value, total: Value, capacity: Value) -> None:
    room, view, axis = cache.imported.results[0], cache.imported.operands[0], cache.tensor.axis
    for op in (*view.users, *room.users):
        is_length = op.name == "hal.buffer_view.dim" and op.integer("index") == axis and op.results[0] != capacity
        if op.name == "tensor.dim" and (constant := op.operands[1].producer):
            is_length = constant.integer("value") == axis
        if is_length:
            op.results[0].raw.replace_all_uses_with(past.raw)
    set_operand(cache.imported, 1 + room.type.shape[:axis].count(None), capacity)
    cache.imported.raw.attributes["consume"] = bindings().UnitAttr.get(cache.imported.raw.context)

    builder, rows = Builder(cache.concat), cache.concat.operands[1]
    sizes = [builder.dim(room, at) for at, size in enumerate(room.type.shape) if size is None]

    def sliced(name: str, tensors: list[Value], offset: Value | None, length: Value) -> Value:
        lengths = [length if at == axis else builder.dim(room, at) for at, n in enumerate(room.type.shape) if n is None]
        offsets, rank = [offset] if offset else [], len(room.type.shape)
        return builder.value(
            name,
            [*tensors, *offsets, *lengths],
            room.type,
            operandSegmentSizes=_array([*[1] * len(tensors), len(offsets), len(lengths), 0], "i32"),
            static_offsets=_array([_OPEN if offset and at == axis else 0 for at in range(rank)]),
            static_sizes=_array([_OPEN if size is None else size for size in room.type.shape]),
            static_strides=_array([1] * rank),
        )

    written = sliced("tensor.insert_slice", [builder.value("tensor.cast", [rows], room.type), room], past, new)
    present = sliced("tensor.extract_slice", [written], None, total)
    (result,) = cache.concat.results
    result.raw.replace_all_uses_with(builder.value("tensor.cast", [present], result.type).raw)
    barrier = cache.exported.operands[0].producer
    assert barrier
    segments = _array([1, len(sizes), 1, 0], "i32")
    kept = Builder(barrier, cache.concat).value(
        "hal.tensor.alias", [written, *sizes, view], room.type, operandSegmentSizes=segments
    )
    set_operand(barrier, barrier.results.index(cache.exported.operands[0]), kept)
    for at, size in enumerate(sizes, 1):
        set_operand(cache.exported, at, size)
    cache.concat.raw.erase()


def _array(numbers: Sequence[int], type: str = "i64") -> str:
    return f"array<{type}: {', '.join(map(str, numbers))}>"


def _give_also(end: Op, tensors: Sequence[Value]) -> None:
    """Adds results to the function that `end` returns from. They are ready when the others are."""
    barrier = next(op for op in reversed(end.parent.body if end.parent else []) if op.name == "hal.tensor.barrier")
    builder, count = Builder(barrier), len(barrier.results)
    sizes = [
        [builder.dim(tensor, at) for at, size in enumerate(tensor.type.shape) if size is None] for tensor in tensors
    ]
    joined = [*barrier.operands[:count], *tensors]
    wider = builder.op("hal.tensor.barrier", [*joined, *barrier.operands[count:]], [str(one.type) for one in joined])
    for old, result in zip(barrier.results, wider.results, strict=False):
        old.raw.replace_all_uses_with(result.raw)
    views = [
        builder.value("hal.tensor.export", [result, *own], _VIEW, source_encoding=str(result.type))
        for result, own in zip(wider.results[count:], sizes, strict=True)
    ]
    Builder(end).op("util.return", [*end.operands, *views])
    end.raw.erase()
    barrier.raw.erase()


def _make_private(function: Op) -> None:
    ir, attributes = bindings(), function.raw.attributes
    with function.raw.context:
        takes, gives = ([value.raw.type for value in own] for own in (function.arguments, function.body[-1].operands))
        attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(takes, gives))
        attributes["sym_name"], attributes["sym_visibility"] = map(ir.StringAttr.get, (STEP_BODY, "private"))
    for name in ("arg_attrs", "res_attrs", "tied_operands", "iree.abi.model", "iree.abi.stub", "iree.reflection"):
        if function.has(name):
            del attributes[name]


class _Wrappers:
    """Writes the functions around the model's own ops."""

    def __init__(
        self,
        entry: str,
        layout: CacheLayout,
        caches: Sequence[_Cache],
        inputs: int,
        outputs: int,
        first_rows: Sequence[Value],
    ) -> None:
        self._entry, self._layout, self._caches, self._first_rows = entry, layout, caches, first_rows
        self._inputs, self._outputs = [f"%x{at}" for at in range(inputs)], [f"%y{at}" for at in range(outputs)]
        self._takes, self._gives = (", ".join([_VIEW] * count) for count in (inputs, outputs))
        self._declared = ", ".join(f"{name}: {_VIEW}" for name in self._inputs)
        self._body_gives = ", ".join([_VIEW] * (outputs + len(first_rows)))

    def text(self) -> str:
        body = f"util.func private @{STEP_BODY}({self._takes}, i64, !hal.fence, !hal.fence) -> ({self._body_gives})"
        moves = [self._move()] if self._first_rows else []
        return "\n".join([body, self._main(), self._main_async(), self._step_function(), *moves, _room_guard()])

    def _new_tokens(self) -> str:
        new = self._layout.new_tokens
        return (
            f"%new = arith.constant {new} : index" if isinstance(new, int) else f"%new = {_dim(f'%x{new[0]}', new[1])}"
        )

    def _main(self) -> str:
        first, arguments, lines = self._layout.tensors[0], list(self._inputs), []
        copies, exports = [], []  # apart, so that the copies are one submission
        for cache in self._caches:
            view, axis, type = self._inputs[cache.tensor.input], cache.tensor.axis, cache.type
            lines += _open_sizes(view, type)
            old, room = (_sizes(view, type, {axis: length}) for length in ("%past", "%total"))
            place = f"{[0] * len(old)} [{', '.join(old)}] {[1] * len(old)}"
            lines.append(f"{view}_old = hal.tensor.import {view} : {_VIEW} -> {type}{{{_only_open(old)}}}")
            copies += [
                f"{view}_room = tensor.empty({_only_open(room)}) : {type}",
                f"{view}_copy = tensor.insert_slice {view}_old into {view}_room{place} : {type} into {type}",
            ]
            exports.append(f"{view}_view = hal.tensor.export {view}_copy : {type}{{{_only_open(room)}}} -> {_VIEW}")
            arguments[cache.tensor.input] = f"{view}_view"
        outputs, body = ", ".join(self._outputs), "\n".join([*lines, *copies, *exports])
        return f"""util.func public @{self._entry}({self._declared}) -> ({self._gives}) attributes {{{_ENTRY}}} {{
%past = {_dim(f"%x{first.input}", first.axis)}
{self._new_tokens()}
%total = arith.addi %past, %new : index
{body}
%held = arith.index_cast %past : index to i64
{outputs} = util.call @{STEP_FUNCTION}({", ".join(arguments)}, %held) : ({self._takes}, i64) -> ({self._gives})
util.return {outputs} : {self._gives}
}}"""

    def _main_async(self) -> str:
        outputs, fences = ", ".join(self._outputs), "%wait: !hal.fence, %signal: !hal.fence"
        return f"""util.func public @{self._entry}$async({self._declared}, {fences}) -> ({self._gives})
    attributes {{iree.abi.model = "coarse-fences", iree.abi.stub}} {{
{_awaited("%wait")}
{outputs} = util.call @{self._entry}({", ".join(self._inputs)}) : ({self._takes}) -> ({self._gives})
hal.fence.signal<%signal : !hal.fence>
util.return {outputs} : {self._gives}
}}"""

    def _step_function(self) -> str:
        reflection = f"iree.reflection = {{{CACHE_ATTRIBUTE} = {json.dumps(self._layout.to_json())}}}"
        firsts, outputs = [f"%first{at}" for at in range(len(self._first_rows))], list(self._outputs)
        call = f"util.call @{STEP_BODY}({', '.join(self._inputs)}, %held, %none, %done)"
        return f"""util.func public @{STEP_FUNCTION}({self._declared}, %held: i64) -> ({self._gives})
    attributes {{{_ENTRY}, {reflection}}} {{
%none = util.null : !hal.fence
%c0 = arith.constant 0 : index
%device = hal.devices.get %c0 : !hal.device
%done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
{", ".join([*outputs, *firsts])} = {call} : ({self._takes}, i64, !hal.fence, !hal.fence) -> ({self._body_gives})
{_awaited("%done")}
{self._moved_if_needed(firsts) if firsts else f"util.return {', '.join(outputs)} : {self._gives}"}
}}"""

    def _moved_if_needed(self, firsts: Sequence[str]) -> str:
        """The host looks where the new rows belong. In a padded batch that is before the end of the old ones."""
        lines = ["%c1 = arith.constant 1 : index", "%c4 = arith.constant 4 : index", "%moves0 = arith.constant false"]
        for at, first in enumerate(firsts):
            lines.append(f"""%batches{at} = {_dim(first, 0)}
%buffer{at} = hal.buffer_view.buffer<{first} : {_VIEW}> : !hal.buffer
%moves{at + 1} = scf.for %batch = %c0 to %batches{at} step %c1 iter_args(%so_far = %moves{at}) -> i1 {{
  %offset = arith.muli %batch, %c4 : index
  %row = hal.buffer.load<%buffer{at} : !hal.buffer>[%offset] : i32
  %wide = arith.extsi %row : i32 to i64
  %differs = arith.cmpi ne, %wide, %held : i64
  %any = arith.ori %so_far, %differs : i1
  scf.yield %any : i1
}}""")
        outputs, moved = ", ".join(self._outputs), ", ".join(f"{name}_moved" for name in self._outputs)
        call = f"util.call @{_MOVE}({outputs}, {', '.join(firsts)}, %past, %new)"
        return (
            "\n".join(lines)
            + f"""
%results:{len(self._outputs)} = scf.if %moves{len(firsts)} -> ({self._gives}) {{
  %past = arith.index_cast %held : i64 to index
  {self._new_tokens()}
  {moved} = {call} : ({self._body_gives}, index, index) -> ({self._gives})
  scf.yield {moved} : {self._gives}
}} else {{
  scf.yield {outputs} : {self._gives}
}}
util.return {", ".join(f"%results#{at}" for at in range(len(self._outputs)))} : {self._gives}"""
        )

    def _move(self) -> str:
        """The rows move in a copy, which takes the cache's place."""
        firsts, results, lines = [f"%first{at}" for at in range(len(self._first_rows))], list(self._outputs), []
        for name, value in zip(firsts, self._first_rows, strict=True):
            lines += _imported(name, value.type)
        for cache in self._caches:
            if not cache.first_rows:
                continue
            view, type = self._outputs[cache.tensor.output], cache.type
            first, sizes = firsts[self._first_rows.index(cache.first_rows)], _only_open(_sizes(view, type, {}))
            operands = f"{view}_tensor", f"{first}_tensor", f"{view}_room"
            lines += [
                *_imported(view, type),
                f"{view}_room = tensor.empty({sizes}) : {type}",
                f"{view}_moved = {moved_rows(*operands, str(type), '%past', '%new')}",
                f"{view}_view = hal.tensor.export {view}_moved : {type}{{{sizes}}} -> {_VIEW}",
            ]
            results[cache.tensor.output] = f"{view}_view"
        declared, body = ", ".join(f"{name}: {_VIEW}" for name in (*self._outputs, *firsts)), "\n".join(lines)
        return f"""util.func private @{_MOVE}({declared}, %past: index, %new: index) -> ({self._gives})
    attributes {{inlining_policy = #util.inline.never}} {{
{body}
util.return {", ".join(results)} : {self._gives}
}}"""


_ENTRY = "iree.abi.stub, inlining_policy = #util.inline.never"


def _dim(view: str, axis: int) -> str:
    return f"hal.buffer_view.dim<{view} : {_VIEW}>[{axis}] : index"


def _open_sizes(view: str, type: Type) -> list[str]:
    return [f"{view}_size{at} = {_dim(view, at)}" for at, size in enumerate(type.shape) if size is None]


def _sizes(view: str, type: Type, given: dict[int, str]) -> list[str]:
    """Spells each size of a view, after its `_open_sizes`."""
    return [given.get(at, f"{view}_size{at}") if size is None else str(size) for at, size in enumerate(type.shape)]


def _only_open(sizes: Sequence[str]) -> str:
    return ", ".join(size for size in sizes if size.startswith("%"))


def _imported(view: str, type: Type) -> list[str]:
    sizes = _only_open(_sizes(view, type, {}))
    sized = f"{type}{{{sizes}}}" if sizes else type
    return [*_open_sizes(view, type), f"{view}_tensor = hal.tensor.import {view} : {_VIEW} -> {sized}"]


def _awaited(fence: str) -> str:
    return f"""%forever = arith.constant -1 : i32
%status = hal.fence.await until([{fence}]) timeout_millis(%forever) flags("None") : i32
util.status.check_ok %status"""


def _room_guard() -> str:
    message = quoted_message("the cache must have room for the tokens that it holds, and for the new ones")
    lines = ["%none = arith.constant 0 : index", "%total = arith.addi %past, %new : index"]
    lines.append(f"%refused = arith.constant {INVALID_ARGUMENT} : i32")
    for at, sides in enumerate(("%none, %past", "%past, %capacity", "%total, %capacity")):
        lines.append(f"%holds{at} = arith.cmpi sle, {sides} : index")
        lines.append(f"scf.if %holds{at} {{}} else {{ util.status.check_ok %refused, {message} }}")
    head = f"util.func private @{_ROOM_GUARD}(%past: index, %new: index, %capacity: index) {{"
    return "\n".join([head, *lines, "util.return", "}"])
