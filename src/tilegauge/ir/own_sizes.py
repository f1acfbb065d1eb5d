"""Spells a match's open sizes in symbols of its own, which a rewrite can read off the sizes of its arguments.

A rewrite then suits every place that has the same subgraph, whatever the sizes are called there.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilegauge.ir.match import Match
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reads import shape_of
from tilegauge.ir.region import Region
from tilegauge.ir.sizes import Basis, Factor, Size, is_open, size_of, substituted, symbols_of, tells, with_sizes
from tilegauge.ir.subgraph import Subgraph
from tilegauge.ir.types import TensorType


class OwnSizes:
    def __init__(self, region: Region, order: Mapping[Op, int]) -> None:
        self._region, self._members = region, region.members(order)
        values = (value for op in self._members for value in (*op.operands, *op.results))
        self._sizes = [size for value in values for size in value.type.open_shape or ()]
        self._basis = Basis(self._sizes)

    def type_of(self, value: Value) -> TensorType:
        assert value.type.tensor
        return with_sizes(value.type.tensor, self._basis.spelled)

    def match(self, match: Match) -> Match | None:
        """Returns None if a size cannot be told. The region gains an input for each that only a result's start has."""
        if not is_open(*self._sizes):
            return match
        try:
            match = with_sizes(match, self._basis.spelled)
        except KeyError:
            return None
        region = self._region
        operands = [(op, at, value) for op in self._members for at, value in enumerate(op.operands)]
        starts = [(op, at) for op, at, value in operands if value.producer and value.producer.name == "tensor.empty"]
        # The size of a padded image follows from the others, and nothing needs it.
        needed = (value for _, _, value in operands if not (value.producer and value.producer.name == "tensor.pad"))
        sizes = (self._basis.spelled(size) for value in needed for size in value.type.open_shape or ())
        for symbol in symbols_of(*sizes, *match.loops.extents.values()):
            uses = (use for use in (*region.inputs, *starts) if use[0].operands[use[1]].type.tensor)
            use = next((use for use in uses if any(tells(n, symbol) for n in self._shape(*use))), None)
            if use is None:
                return None
            region.inputs += [] if use in region.inputs else [use]
        subgraph = replace(Subgraph.of(region.chain, region.shared, region.inputs), weights=match.subgraph.weights)
        return replace(match, arguments=tuple(map(self.type_of, region.values)), subgraph=subgraph)

    def _shape(self, op: Op, operand: int) -> list[Size]:
        return list(map(self._basis.spelled, shape_of(op.operands[operand])))


def covers(wide: Match, narrow: Match) -> bool:
    """Says whether a rewrite for one match suits another of the same subgraph, in which more sizes may be equal."""
    if not is_open(*wide.sizes):
        return True
    values: dict[Factor, Size] = {
        symbol: theirs // (ours // size_of(symbol))
        for ours, theirs in zip(wide.sizes, narrow.sizes, strict=False)
        for symbol in symbols_of(ours)
        if tells(ours, symbol)
    }
    return with_sizes(_work(wide), lambda size: substituted(size, values.get)) == _work(narrow)


def _work(match: Match) -> tuple[object, ...]:
    return (
        match.loops,
        match.lhs,
        match.rhs,
        match.result,
        match.epilogue,
        match.blocks,
        tuple(map(_work, match.stages)),
    )
