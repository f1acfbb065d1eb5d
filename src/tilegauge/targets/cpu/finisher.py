"""Takes vectors of sums through a match's epilogue, and stores them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from tilegauge.ir.access import Access
from tilegauge.ir.matching.epilogue import (
    PASSED_ON,
    Count,
    Input,
    Step,
    byte_rounding,
    has_normal_reciprocal,
    is_continuous,
    is_shared,
    lower_clipping,
)
from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size
from tilegauge.ir.types import F32
from tilegauge.ir.writing.emit import Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Length, Vector
from tilegauge.targets.cpu import functions

_LINE_BYTES = 64
# Gives how far the loops have moved through a buffer at a vector's first lane.
Position: TypeAlias = Callable[[Access], Index]


def epilogue_arguments(match: Match) -> list[int]:
    return [step.argument for step in match.epilogue if isinstance(step, Input) and step.argument != PASSED_ON]


def epilogue_values(match: Match, arguments: Sequence[Value]) -> list[Value]:
    """Returns what the epilogue reads. A dispatch takes these as its last operands."""
    return [arguments[number] for number in epilogue_arguments(match)]


class Finisher:
    """The vectors lie along the loop `along`. Unless `result` is given, they go to the dispatch's first result.

    `buffers` has those of the match's arguments, by their numbers, where they are not the dispatch's last operands.
    """

    def __init__(
        self,
        code: Executable,
        match: Match,
        along: str,
        buffers: Mapping[int, Buffer] | None = None,
        result: Buffer | None = None,
    ) -> None:
        self._code, self._match, self._along, self.result = code, match, along, result or code.outputs[0]
        self._buffers = buffers or dict(zip(reversed(epilogue_arguments(match)), reversed(code.inputs), strict=False))

    def finish(self, sums: Vector, position: Position, count: Length) -> None:
        """Only the first `count` lanes hold results."""
        known = {0: self._code.convert(sums, self._match.loops.result.dtype)}
        for at, step in enumerate(self._match.epilogue, 1):  # whole numbers that were summed as floats
            if isinstance(step, Step) and (step.name, step.operands, step.dtype) == ("arith.sitofp", (0,), sums.dtype):
                known[at] = sums
        self.store(self.value(len(self._match.epilogue), known, position, count), position, count)

    def parameter(self, wanted: int, lanes: int, position: Position, count: Length) -> Vector:
        """Returns a value of the epilogue that does not come from the sums, such as a zero point."""
        return self.value(wanted, {0: Vector("", lanes, self._match.loops.result.dtype)}, position, count)

    def load_ahead(self, loops: Collection[str], lanes: int, position: Position, count: Length) -> None:
        """Reads the inputs that stay the same along the loops. A loop over those that follows reads them no more."""
        for wanted, step in enumerate(self._match.epilogue, 1):
            if isinstance(step, Input) and not any(map(step.access.moves, loops)):
                self.parameter(wanted, lanes, position, count)

    def prefetch(self, position: Position, lanes: int) -> None:
        """Asks for the result's memory there, and for the inputs that are as large, such as a residual."""
        match, places = self._match, [(self.result, self._match.result)]
        for step in match.epilogue:
            if isinstance(step, Input) and step.argument != PASSED_ON:
                places.append((self._buffers[step.argument], step.access))
        for buffer, access in places:
            if buffer.elements == match.result_type.elements and access.stride(self._along) == 1:
                for first in range(0, lanes, _LINE_BYTES // buffer.stored.size_bytes):
                    self._code.prefetch(buffer, position(access) + access.offset + first, buffer is self.result)

    def value(self, wanted: int, known: dict[int, Vector], position: Position, count: Length) -> Vector:
        """Returns the epilogue's value at `wanted`. It adds that to `known`, with those that it is made from."""
        if wanted in known:
            return known[wanted]
        code, lanes, step = self._code, known[0].lanes, self._match.epilogue[wanted - 1]
        if isinstance(step, Count):
            first, stride = position(step.access) + step.access.offset, step.access.stride(self._along)
            known[wanted] = code.counting(first, stride, lanes)
        elif isinstance(step, Input) and step.argument == PASSED_ON:
            known[wanted] = known[0]
        elif isinstance(step, Input):
            at, stride = position(step.access) + step.access.offset, step.access.stride(self._along)
            known[wanted] = code.load(self._buffers[step.argument], at, lanes, count, stride)
        elif step.name == "arith.constant":
            known[wanted] = code.constant(step.attributes["value"], lanes, step.dtype)
        elif rounding := byte_rounding(self._match.epilogue, wanted):
            x = self.value(rounding[0], known, position, count)
            known[wanted] = code.convert(functions.rounded_within(code, x, *rounding[1:]), step.dtype)
        elif clipping := lower_clipping(self._match.epilogue, step):
            x, bound = (self.value(operand, known, position, count) for operand in clipping)
            known[wanted] = code.apply("arith.select", code.compare("ogt", x, bound), x, bound)
        else:
            operands = [self.value(operand, known, position, count) for operand in step.operands]
            if step.name == "arith.divf" and step.dtype == F32 and self._may_invert(step.operands[1]):
                dividend, divisor = operands
                may_be_extreme = not has_normal_reciprocal(self._match.epilogue, step.operands[1])
                known[wanted] = functions.times_reciprocal(code, dividend, divisor, may_be_extreme)
            else:
                known[wanted] = functions.apply(
                    code, step.name, *operands, dtype=step.dtype, attributes=step.attributes
                )
        return known[wanted]

    def _may_invert(self, divisor: int) -> bool:
        """Says whether a division by that value may round twice. Before a floor or a cast, that could cost a step."""
        steps = [step for step in self._match.epilogue if isinstance(step, Step)]
        return is_shared(self._match.epilogue, divisor, self._along) and all(map(is_continuous, steps))

    def store(self, vector: Vector, position: Position, count: Length) -> None:
        """Puts the vector in the result as it is."""
        self._code.store(vector, self.result, position(self._match.result), count, self._result_stride)

    def load(self, position: Position, lanes: int, count: Length) -> Vector:
        """Reads back what `store` put there."""
        return self._code.load(self.result, position(self._match.result), lanes, count, self._result_stride)

    @property
    def _result_stride(self) -> Size:
        result = self._match.result
        return result.stride(self._along) if result.moves(self._along) else 1
