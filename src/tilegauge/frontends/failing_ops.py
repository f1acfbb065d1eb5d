"""Finds every op of an import that IREE cannot lower to linalg. The compiler itself stops at the first."""

import time
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.build import Failure
from tilegauge.compiler.culprit import cause_of, error_places
from tilegauge.compiler.install import Toolchain
from tilegauge.core.files import write_whole
from tilegauge.frontends.guarded import lowered
from tilegauge.frontends.importer import FUNCTION
from tilegauge.ir.editing.slices import Slicer, is_tensor
from tilegauge.ir.editing.weights import is_weight
from tilegauge.ir.ops import Op, Value

_PLUMBING = ("torch.prim.", "torch.constant.")


@dataclass(frozen=True)
class FailingOp:
    places: tuple[str, ...]  # the names in its location, among which is its node's
    name: str  # as its dialect or its framework has it
    cause: str


def failing_ops(source: Path, toolchain: Toolchain, flags: Sequence[str], timeout_s: float) -> Iterator[FailingOp]:
    """Lowers the model without its weights, and again without each op that fails, until the rest passes.

    The list ends early at a failure that points to no op, such as a crash, or when the time is up.
    """
    slicer, deadline = Slicer(source, FUNCTION), time.monotonic() + timeout_s
    kept, weights = slicer.steps, list(filter(is_weight, slicer.constants))
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "rest.mlir")
        while kept and time.monotonic() < deadline and (rest := slicer.cut(kept, slicer.results_of(kept), weights)):
            write_whole(path, rest.text)
            failure = lowered(path, toolchain, flags, timeout_s)
            if not (isinstance(failure, Failure) and (culprit := _op_at(failure, kept))):
                return
            step, op = culprit
            form = _form(step)
            alike = [other for other in kept if other == step or (op == step and _form(other) == form)]
            for one in alike if op == step else [op]:
                yield FailingOp(_names(one), _own_name(one), cause_of(failure))
            kept = [other for other in kept if other not in alike]


def _names(op: Op) -> tuple[str, ...]:
    return tuple(place.name for place in op.places if place.line is None)


def _op_at(failure: Failure, steps: Sequence[Op]) -> tuple[Op, Op] | None:
    """Returns a step, and the op of it whose location is the first error's."""
    names, apart = {place.name for place in error_places(failure.log)}, set(steps)
    ops = [(step, op) for step in steps for op in _ops_of(step, apart) if _names(op) and names >= set(_names(op))]

    def likelihood(found: tuple[Op, Op]) -> tuple[int, bool, bool]:
        """One op of the model may have become several."""
        op = found[1]
        return len(_names(op)), not op.name.startswith(_PLUMBING), op.name in failure.log

    return max(ops, key=likelihood, default=None)


def _ops_of(op: Op, steps: Container[Op]) -> Iterator[Op]:
    """Yields the op, those within it, and those that make such of its operands as are no tensors."""
    yield from (op, *op.walk())
    for value in op.operands:
        if value.producer and value.producer not in steps and not is_tensor(value):
            yield from _ops_of(value.producer, steps)


def _own_name(op: Op) -> str:
    return (op.string("name" if op.name == "torch.operator" else "call_target_name") or op.name).removeprefix("torch.")


def _form(op: Op) -> object:
    """Returns what is equal for ops that differ only in the tensors that they work on."""

    def operand(value: Value) -> object:
        maker = value.producer
        if not maker or (is_tensor(value) and (maker.operands or is_weight(value))):
            return str(value.type)
        return _form(maker)

    if op.body:
        return op
    return op.name, op.attributes, list(map(operand, op.operands)), [str(result.type) for result in op.results]
