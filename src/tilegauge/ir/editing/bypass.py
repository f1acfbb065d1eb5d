"""Takes single ops out of a function, at any depth. What read an op's result then reads another value of its type."""

from collections.abc import Iterator, Sequence

from tilegauge.ir.editing.entry import FUNCTIONS, entry_of, inner_ops, valid_text
from tilegauge.ir.ops import Op, Value, parse

_MOST_STAND_INS = 2  # that are tried for one op


def count_ops(text: str, name: str) -> int:
    function = entry_of(parse(text), name)
    return len(inner_ops(function)) if function else 0


def without_op(text: str, name: str, position: int, keeps_indices: bool) -> Iterator[str]:
    """Yields the module without that one of `inner_ops`, in each way that there is. A loop leaves its body, once.

    `keeps_indices` leaves the arithmetic on indices alone, without which a program might read outside its buffers.
    """
    for way in range(_MOST_STAND_INS):
        module = parse(text)
        function = entry_of(module, name)
        assert function
        op = inner_ops(function)[position]
        if keeps_indices and any(str(value.type) == "index" for value in op.results):
            return
        stand_ins = _unwrapped(op, way) if op.name in ("scf.for", "scf.if") else _stand_ins(op, way)
        if stand_ins is None:
            return
        for result, value in zip(op.results, stand_ins, strict=False):
            result.raw.replace_all_uses_with(value.raw)
        _erase(op)
        if (edited := valid_text(module)) and edited != text:
            yield edited


def _erase(op: Op) -> None:
    """Erases an op, and those that only it read."""
    waiting = [op]
    while waiting:
        op = waiting.pop()
        inside = [op, *op.walk()]
        producers = {value.producer for one in inside for value in one.operands}.difference(inside)
        op.raw.erase()
        waiting += [one for one in producers if one and not any(value.users for value in one.results)]


def _stand_ins(op: Op, way: int) -> Sequence[Value] | None:
    """Returns a value for each of the op's results: one of its operands, or else an argument of the op around it."""
    if not any(value.users for value in op.results):
        return None if way else ()
    # What an empty tensor holds is left to chance, and so is an argument for a result that nothing has read so far.
    operands = [value for value in op.operands if not (value.producer and value.producer.name == "tensor.empty")]
    around = (
        [value for value in op.parent.arguments if value.users] if op.parent and op.parent.name not in FUNCTIONS else []
    )
    choices = [[one for one in dict.fromkeys([*operands, *around]) if one.type == value.type] for value in op.results]
    return [own[way] for own in choices] if all(way < len(own) for own in choices) else None


def _unwrapped(op: Op, region: int) -> Sequence[Value] | None:
    """Moves the first iteration of a loop, or one branch, in front of the op, and returns what that yields."""
    if region >= len(op.blocks):
        return None
    for argument, value in zip(op.arguments, [op.operands[0], *op.operands[3:]], strict=False):
        argument.raw.replace_all_uses_with(value.raw)
    *body, last = op.blocks[region]
    for inner in body:
        inner.raw.move_before(op.raw)
    return last.operands
