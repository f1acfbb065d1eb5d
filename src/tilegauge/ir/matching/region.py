"""The ops of a module that a match stands for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops
from tilegauge.ir.matching.epilogue import Epilogue, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.matching.subgraph import Subgraph
from tilegauge.ir.ops import Op, Value


@dataclass
class Region:
    chain: list[Op]  # the ops that only the match uses, in order
    shared: list[Op] = field(default_factory=list)  # the ops that feed those, and that others may use too
    inputs: list[tuple[Op, int]] = field(default_factory=list)  # for each argument, the op and operand that read it

    @property
    def values(self) -> list[Value]:
        return [user.operands[at] for user, at in self.inputs]

    @property
    def result(self) -> Value:
        return self.chain[-1].results[0]

    def members(self, order: Mapping[Op, int]) -> list[Op]:
        """`order` has the function's ops by position."""
        return sorted({*self.chain, *self.shared}, key=lambda member: order.get(member, -1))

    def match(self, op: str, loops: Loops, lhs: Input, result: Access, epilogue: Epilogue) -> Match:
        """Returns the region's match, as yet without its source."""
        result_type, *arguments = filter(None, (value.type.tensor for value in (self.result, *self.values)))
        subgraph = Subgraph.of(self.chain, self.shared, self.inputs)
        places = tuple(place for member in self.chain for place in member.places)
        numbers = tuple(value.argument_number for value in self.values)
        match = Match(op, loops, lhs, result, epilogue, tuple(arguments), result_type, subgraph, places, "", numbers)
        return replace(match, first_reads=tuple(map(self.values.index, self.values)))
