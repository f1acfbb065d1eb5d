"""Where a match's rewrite goes: into a program of its own, a model's spec, or a generated kernel's source."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from tilegauge.compiler.build import Build
from tilegauge.compiler.rewrites import REWRITE_FLAG, Swap
from tilegauge.ir.matching.chains import Chains
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.matching.match import Match
from tilegauge.ir.ops import Op
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.contraction import main_function
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.channels import RESULT, Move
from tilegauge.targets.space import Choices
from tilegauge.targets.stock import with_stock_flags


def matches_of(
    program: Program, module: Op | None, flags: Sequence[str], chains: Chains = lambda _: False
) -> list[Match]:
    """Returns the matches of a file. `module` is its IR in linalg, unless it does not compile that far."""
    # IREE takes one preprocessing spec, and the user's own comes first.
    if not module or any(flag.startswith(REWRITE_FLAG) for flag in flags):
        return []
    return find_matches(module, program.function, program.timed_shapes, program.untuned_shapes, chains)


class MatchChoices(Choices):
    """A target's rewrites of one match, under each of their schedules."""

    def __init__(self, flags: tuple[str, ...], match: Match) -> None:
        self.match, self._flags = match, flags

    def fallbacks(self) -> Sequence[Any]:
        """Returns the seeds, with those that are worth a try only once the faster ones have failed."""
        return self.seeds()

    @abstractmethod
    def emit(self, fn: Function, arguments: Sequence[Value], config: Any) -> Value:
        """Writes the dispatches that compute the match from its arguments, and returns the result."""

    def alone(self, config: Any, moves: Mapping[int, Move] = {}) -> Build:
        """Returns the match as a program of its own: rewritten, or for None as IREE compiles it.

        With `moves`, a rewrite takes and gives those tensors moved. Its own transpositions then cancel, as in a model.
        """
        if not config:
            return Build(self.match.source, self._flags)
        types = self.match.arguments
        moved = {at: move for at, move in moves.items() if at != RESULT}
        shapes = [moved[at].moved_shape if at in moved else type.shape for at, type in enumerate(types)]
        fn = Function([TensorType(shape, type.dtype) for shape, type in zip(shapes, types, strict=True)])
        arguments = list(fn.arguments)
        for at, move in moved.items():
            arguments[at] = fn.reshape(move.undo(fn, arguments[at]), types[at].shape)
        result = fn.reshape(self.emit(fn, arguments, config), self.match.result_type.shape)
        source = fn.text(moves[RESULT].do(fn, result) if moves else result)
        return Build(source, self._flags, triton_kernels=tuple(fn.triton_kernels))

    def in_place_of(self, program: Program, config: Any) -> Build:
        """Returns the build of a generated kernel, all of which is this match."""
        fn, numbers = main_function(program.arguments, program.weights), self.match.argument_numbers
        # A contraction's arguments are in the function's order, whatever lies between.
        arguments = fn.arguments if None in numbers else [fn.arguments[number or 0] for number in numbers]
        source = fn.text(fn.reshape(self.emit(fn, arguments, config), program.results[0].shape))
        flags = with_stock_flags(self._flags, ["serial"] * fn.has_scratch)
        return Build(source, flags, triton_kernels=tuple(fn.triton_kernels))

    def precisions(self) -> Mapping[str, tuple[float, Any]]:
        """Returns the estimated cycles and the best configuration of f32, and of each precision that is faster."""
        return {}

    def wanted(self, config: Any) -> Mapping[int, Hashable]:
        """Returns the form in which it would like arguments to be handed over by the layers that make them."""
        return {}

    def can_give(self, config: Any, forms: Sequence[Hashable]) -> bool:
        """Says whether it can hand its result over in all of these forms."""
        return False

    def swap(self, config: Any, name: str) -> Swap:
        return self.written(Function(self.match.arguments, name), config, name)

    def written(self, fn: Function, config: Any, name: str) -> Swap:
        """Fills the function of that name, which takes the match's arguments."""
        result = fn.reshape(self.emit(fn, fn.arguments, config), self.match.result_type.shape)
        symbols, kernels = fn.symbols(result), tuple(fn.triton_kernels)
        return Swap(name, self.match, config.form, symbols, kernels, has_scratch=fn.has_scratch)
