"""Runs an op on channels-first images with the channels last, where they lie along the vectors.

The rewrite transposes on the way in and out. Between two rewrites the transpositions cancel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Operand
from tilegauge.ir.matching.epilogue import PASSED_ON, Input, Step
from tilegauge.ir.matching.match import CHANNEL_COPIES, Match
from tilegauge.ir.sizes import Size, product, typical
from tilegauge.ir.writing.emit import Function, Value

_FEW_CHANNELS = 8  # an image with fewer, such as a photograph, is read where it lies, unless its bytes go in groups
RESULT = PASSED_ON - 1  # among the positions of arguments


@dataclass(frozen=True)
class Move:
    """Views a tensor in `shape`, and then puts its axes in `order`."""

    shape: tuple[Size, ...]
    order: tuple[int, ...]

    @classmethod
    def of_channels(cls, shape: tuple[Size, ...]) -> "Move":
        """Returns the move that puts the second axis last."""
        return cls(shape, (0, *range(2, len(shape)), 1))

    @property
    def moved_shape(self) -> tuple[Size, ...]:
        return tuple(self.shape[axis] for axis in self.order)

    def do(self, fn: Function, value: Value) -> Value:
        return fn.transpose(fn.reshape(value, self.shape), self.order)

    def undo(self, fn: Function, value: Value) -> Value:
        return fn.transpose(fn.reshape(value, self.moved_shape), list(map(self.order.index, range(len(self.order)))))


class ChannelsLast:
    """The transpositions around one match. `match` is the op as the rewrite sees it, between them."""

    def __init__(self, given: Match) -> None:
        self.match = self._given = given
        self.moves: dict[int, Move] = {}  # of the arguments that are transposed, and of the result
        if given.links:
            links = [ChannelsLast(link) for link in given.links]
            self.moves = {at: move for link in links for at, move in link.moves.items() if at != PASSED_ON}
            self.match = replace(
                given, result_type=links[-1].match.result_type, links=tuple(one.match for one in links)
            )
            return
        if given.op in CHANNEL_COPIES:
            types = {**dict(enumerate(given.arguments)), RESULT: given.result_type}
            self.moves = {at: Move.of_channels(type.shape) for at, type in types.items()}
            self.match = replace(given, result_type=replace(given.result_type, shape=self.moves[RESULT].moved_shape))
            return
        loops, image = given.loops, given.loops.lhs
        self._spatial = {loop for axis in image.axes if axis.loop is None for loop, _ in axis.terms}
        result = self._reordered(loops.result)
        if result == loops.result:
            return
        self.moves[RESULT] = self._move(loops.result)
        channels = [axis.loop for axis in image.axes[1:] if axis.loop]
        is_few = set(channels) <= set(loops.reductions) and typical(loops.size(channels)) < _FEW_CHANNELS
        if not is_few or image.dtype.bits == 8:
            self.moves[given.lhs.argument] = self._move(image)
            image = self._reordered(image)
        epilogue = tuple(map(self._step, given.epilogue))
        result_type = replace(result.type, dtype=given.result_type.dtype)
        match = replace(given, result=Access.of(result), result_type=result_type)
        match = replace(match, loops=replace(loops, lhs=image, result=result), epilogue=epilogue)
        self.match = replace(match, lhs=replace(given.lhs, access=Access.of(image)))

    def _order(self, operand: Operand) -> list[int]:
        """Returns the axes' positions with the batch first, then the spatial axes, then the channels."""
        is_spatial = [any(loop in self._spatial for loop, _ in axis.terms) for axis in operand.axes]
        return sorted(range(len(is_spatial)), key=lambda at: at > 0 and not is_spatial[at])

    def _reordered(self, operand: Operand) -> Operand:
        return replace(operand, axes=tuple(operand.axes[at] for at in self._order(operand)))

    def _step(self, step: Step | Input) -> Step | Input:
        """An input that lies as the result does, such as a residual, is transposed too."""
        result = self._given.loops.result
        if not isinstance(step, Input) or self._given.arguments[step.argument].elements != result.type.elements:
            return step
        extents = {loop: self._given.loops.extents[loop] for loop in result.loops}
        if step.access.runs(extents) != [(result.type.elements, 1)]:
            return step
        self.moves[step.argument] = self.moves[RESULT]
        return replace(step, access=Access.of(self._reordered(result)))

    def _move(self, operand: Operand) -> Move:
        """Takes the groups and their channels as one axis, since transpositions cancel only if their shapes agree."""
        order, shape = self._order(operand), operand.type.shape
        if order == sorted(order):
            return Move(shape, tuple(order))
        channels = order[1] - 1
        return Move.of_channels((shape[0], product(shape[1 : 1 + channels]), *shape[1 + channels :]))

    def arguments(self, fn: Function, given: Sequence[Value]) -> list[Value]:
        return [self.moves[at].do(fn, value) if at in self.moves else value for at, value in enumerate(given)]

    def restored(self, fn: Function, result: Value) -> Value:
        return self.moves[RESULT].undo(fn, result) if self.moves else result
