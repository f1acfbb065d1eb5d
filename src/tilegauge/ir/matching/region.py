"""The ops of a module that a match stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops
from tilegauge.ir.matching.epilogue import PASSED_ON, Epilogue, Input
from tilegauge.ir.matching.match import Match
from tilegauge.ir.matching.subgraph import Subgraph
from tilegauge.ir.ops import Op, Value


@dataclass
class Region:
    chain: list[Op]  # the ops that only the match uses, in order
    shared: list[Op] = field(default_factory=list)  # the ops that feed those, and that others may use too
    inputs: list[tuple[Op, int]] = field(default_factory=list)  # for each argument, the op and operand that read it

    @classmethod
    def joined(cls, regions: Sequence[Region]) -> Region:
        """Returns the region of matches that follow each other. The results between them are no inputs."""
        between = {one.result for one in regions[:-1]}
        uses = (use for one in regions for use in one.inputs if use[0].operands[use[1]] not in between)
        chain, shared = [op for one in regions for op in one.chain], [op for one in regions for op in one.shared]
        return cls(chain, shared, list(dict.fromkeys(uses)))

    def stage(self, match: Match, own: Region) -> Match:
        """Returns the match of one of the joined regions, with the numbers that its arguments have in this one."""

        def moved(input: Input) -> Input:
            use = own.inputs[input.argument]
            return replace(input, argument=self.inputs.index(use) if use in self.inputs else PASSED_ON)

        epilogue = tuple(moved(step) if isinstance(step, Input) else step for step in match.epilogue)
        return replace(match, lhs=moved(match.lhs), rhs=match.rhs and moved(match.rhs), epilogue=epilogue)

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


Found = tuple[Match, Region]
