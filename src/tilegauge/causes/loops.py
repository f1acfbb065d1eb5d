"""Finds a function's loops, and how their integers move: the count of iterations, and the stride of each access."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from zlib import crc32

from tilegauge.causes.instruction import Instruction, Linear

# A value that only a run would tell is a made-up number far above this, and so is whatever depends on one.
LARGEST_KNOWN = 1 << 36
_PADDING = re.compile(r"nop|xchg ax, ax")


@dataclass(eq=False)
class Loop:
    """A natural loop, or the code of a function that lies outside all of its loops."""

    instructions: list[Instruction]  # of one iteration, without those of the loops inside it
    before: Sequence[Instruction]  # the function's code above it
    parent: Loop | None  # None for the code outside the loops
    is_innermost: bool = True
    # Left out when an iteration is followed: the shorter of two ways round, and the branches that do not end the loop.
    passed_over: set[Instruction] = field(default_factory=set)

    @cached_property
    def accesses(self) -> list[Instruction]:
        """The instructions that load or store, other than at a fixed place on the stack."""
        return [one for one in self.instructions if one.access and not one.access.on_stack]

    @cached_property
    def lookups(self) -> list[Instruction]:
        """The accesses that each take an address of their own from data: from a load, or from a vector's lane."""
        found, data = [], set[str]()
        for one in self.instructions if self.parent and self.is_innermost else ():
            is_data = one.work not in ("integer", "move") or not data.isdisjoint(one.reads)
            if one.access and not one.access.on_stack:
                if indices := data.intersection(register for register, _ in one.access.address.terms):
                    found.append(one)
                    data = data - indices
                is_data = is_data or self.strides[one] != 0
            data = data.union(one.writes) if is_data else data.difference(one.writes)
        return found

    @cached_property
    def _iterations(self) -> list[_Integers]:
        """The integers after each of the first three iterations."""
        states = [_Integers({}).after(self.before)]
        for _ in range(3):
            states.append(states[-1].after(self.instructions, self.passed_over))
        return states[1:]

    @cached_property
    def trips(self) -> int | None:
        """About how often it runs each time that it is entered, if constants decide that."""
        if not self.parent:
            return 1
        first, second = (state.compared for state in self._iterations[:2])
        if first is None or second is None or first == second or max(abs(first), abs(second)) > LARGEST_KNOWN:
            return None
        return 1 + round(abs(first / (second - first)))

    def iterations(self, guess: int = 0) -> int:
        """Returns how often it runs in one workgroup. Each count that is not known is taken to be `guess`."""
        return (self.trips or guess) * self.parent.iterations(guess) if self.parent else 1

    @property
    def addresses(self) -> Mapping[Instruction, int]:
        """The address of each access in one iteration. Only their differences mean anything."""
        return self._iterations[1].addresses

    @cached_property
    def strides(self) -> dict[Instruction, int | None]:
        """The bytes by which each access moves on in an iteration, or None where only a run would tell."""
        later = self._iterations[2].addresses
        steps = {one: later[one] - address for one, address in self.addresses.items()}
        return {one: step if abs(step) < LARGEST_KNOWN else None for one, step in steps.items()}


class _Integers:
    """The values of the general registers and of the stack's slots, as code runs straight through."""

    def __init__(self, values: Mapping[object, int]) -> None:
        self._values = dict(values)
        self.addresses: dict[Instruction, int] = {}
        self.compared: int | None = None  # what the last branch tested
        self._flags: int | None = None

    def after(self, instructions: Sequence[Instruction], passed_over: Collection[Instruction] = ()) -> _Integers:
        state = _Integers(self._values)
        for one in instructions:
            if one.access:
                state.addresses[one] = state._sum(one.access.address)
            if one not in passed_over:
                state._run(one)
        return state

    def _value(self, place: object) -> int:
        return self._values[place] if place in self._values else _made_up(place)

    def _sum(self, linear: Linear) -> int:
        return linear.constant + sum(factor * self._value(name) for name, factor in linear.terms)

    def _run(self, one: Instruction) -> None:
        address, result = self.addresses.get(one), None
        if one.advances:
            self._values[one.advances[0]] = self._value(one.advances[0]) + one.advances[1]
        if one.result:
            result = self._sum(one.result)
        elif one.access and one.access.on_stack and one.work == "move" and len(one.reads + one.writes) == 1:
            result = self._value(one.reads[0] if one.access.is_store else address)
            self._values[address] = result
        elif one.is_scalar or one.access or one.work == "shuffle":
            result = _made_up((one.address, address, *map(self._value, one.reads)))
        if result is not None:
            self._values.update(dict.fromkeys(one.writes, result))
        if one.sets_flags:
            self._flags = result
        if one.work == "branch":
            self.compared = self._flags


def _made_up(cause: object) -> int:
    return (1 + crc32(repr(cause).encode())) * LARGEST_KNOWN * 2


def find_loops(function: Sequence[Instruction]) -> list[Loop]:
    """Returns the code outside the loops, and then the loops, each after the one around it."""
    position = {one.address: at for at, one in enumerate(function)}
    successors: list[list[int]] = []
    for at, one in enumerate(function):
        successors.append([at + 1] if one.falls_through and at + 1 < len(function) else [])
        if one.work == "branch" and one.target in position:
            successors[-1].append(position[one.target])
    loops = [Loop([], (), None)]
    innermost = [loops[0]] * len(function)
    ways = _ways_round(successors)
    bodies = {header: set.union(*own) for header, own in ways.items()}
    for header, body in sorted(bodies.items(), key=lambda item: -len(item[1])):
        staying = {at for at in body if function[at].work == "branch" and body.issuperset(successors[at])}
        passed_over = {function[at] for at in (body - max(ways[header], key=len)) | staying}
        loops.append(Loop([], function[: min(body)], innermost[header], passed_over=passed_over))
        innermost[header].is_innermost = False
        for at in body:
            innermost[at] = loops[-1]
    for loop, one in zip(innermost, function, strict=True):
        if not _PADDING.search(one.text):
            loop.instructions.append(one)
    return loops


def _ways_round(successors: Sequence[Sequence[int]]) -> dict[int, list[set[int]]]:
    """Returns, by the position of each loop's header, the positions that lead to each of the edges back to it."""
    predecessors = defaultdict(list)
    for at, targets in enumerate(successors):
        for target in targets:
            predecessors[target].append(at)
    ways = defaultdict(list)
    for latch, header in _back_edges(successors):
        body, waiting = {header}, [latch]
        while waiting:
            if (at := waiting.pop()) not in body:
                body.add(at)
                waiting += predecessors[at]
        # A body that reaches the function's start has a second way in, and so is no natural loop.
        if header == 0 or 0 not in body:
            ways[header].append(body)
    return ways


def _back_edges(successors: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Yields the edges that return to the path of a depth-first search. Other branches backwards close no loop."""
    path = {0: iter(successors[0])} if successors else {}
    seen = {0}
    while path:
        at = next(reversed(path))
        target = next(path[at], None)
        if target is None:
            path.popitem()
        elif target in path:
            yield at, target
        elif target not in seen:
            seen.add(target)
            path[target] = iter(successors[target])
