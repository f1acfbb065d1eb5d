"""Spells a match's open sizes in symbols of its own, which a rewrite can read off the sizes of its arguments.

A rewrite then suits other places that have the same subgraph, whatever the sizes are called there, as long as the sizes
that it takes to be equal are equal there too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.matching.match import Match
from tilegauge.ir.matching.reads import shape_of
from tilegauge.ir.matching.region import Region
from tilegauge.ir.matching.subgraph import Subgraph, is_padded
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import (
    Basis,
    Factor,
    Size,
    is_open,
    known_equal,
    known_multiple,
    substituted,
    symbols_of,
    tells,
    with_sizes,
)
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
        starts += [(op, 1) for op in self._members if op.name == "linalg.fill"]  # it may be a view of an empty tensor
        # The size of a padded image follows from the others, and nothing needs it.
        needed = (value for _, _, value in operands if not is_padded(value))
        sizes = (self._basis.spelled(size) for value in needed for size in value.type.open_shape or ())
        for symbol in symbols_of(*sizes, *match.loops.extents.values()):
            uses = (use for use in (*region.inputs, *starts) if use[0].operands[use[1]].type.tensor)
            use = next((use for use in uses if any(tells(n, symbol) for n in self._shape(*use))), None)
            if use is None:
                return None
            region.inputs += [] if use in region.inputs else [use]
        subgraph = replace(Subgraph.of(region.chain, region.shared, region.inputs), weights=match.subgraph.weights)
        match = replace(match, first_reads=tuple(map(region.values.index, region.values)))
        return replace(match, arguments=tuple(map(self.type_of, region.values)), subgraph=subgraph)

    def hold_at(self, own: Sequence[Op], others: Sequence[Op]) -> bool:
        """Says whether the symbols have values that give the sizes of the other ops in place of the region's `own`."""
        pairs = dict.fromkeys(zip(map(self._basis.spelled, _sizes_of(own)), _sizes_of(others), strict=True))
        # Both may have symbols of one name, so theirs are put in only once all of ours have a value.
        values: dict[Factor, Size] = {}
        for ours, theirs in sorted(pairs, key=lambda pair: len(symbols_of(pair[0]))):
            unknown = [symbol for symbol in symbols_of(ours) if symbol not in values]
            rest = substituted(ours, lambda symbol: values.get(symbol, 1))
            if len(unknown) == 1 and rest != 0 and known_multiple(theirs, rest):
                values[unknown[0]] = theirs // rest
        are_told = values.keys() >= set(symbols_of(*(ours for ours, _ in pairs)))
        return are_told and all(known_equal(substituted(ours, values.get), theirs) for ours, theirs in pairs)

    def _shape(self, op: Op, operand: int) -> list[Size]:
        return list(map(self._basis.spelled, shape_of(op.operands[operand])))


def _sizes_of(ops: Sequence[Op]) -> list[Size]:
    return [size for op in ops for value in (*op.operands, *op.results) for size in shape_of(value)]
