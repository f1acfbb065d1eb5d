"""Estimates the cycles of a loop's iteration, on a core that stands for any current one.

Only ratios of these estimates are used, and samples decide among the instructions, so the numbers may be rough.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tilegauge.causes.instruction import Instruction, Work
from tilegauge.causes.loops import Loop

_ISSUE_CYCLES = 0.25
_LOAD_CYCLES, _STORE_CYCLES = 0.5, 1.0
_PIPE_CYCLES: dict[Work, float] = {
    "arithmetic": 0.5,
    "shuffle": 0.5,
    "conversion": 0.5,
    "broadcast": 0.5,
    "mask": 0.5,
    "gather": 1,
    "division": 5,
    "call": 25,
}
_GATHER_CYCLES_PER_BYTE = 0.3
_LATENCIES: dict[Work, int] = {"division": 12, "conversion": 4, "shuffle": 2, "gather": 3, "move": 0}
# Products, and other arithmetic on floats. That on integers takes one cycle.
_ARITHMETIC_LATENCIES = {r"v?p?dp|.*(mul|madd|msub|ml[as]|dot)": 4, r"f|v?[^pv].*[ps][hsd]$": 3}
_FORWARDING_LATENCY = 6  # from a store to the load of what it stored
_SETTLING_ITERATIONS = 2
_WINDOW_INSTRUCTIONS = 200  # that a core runs ahead of the oldest unfinished one


def pipe_cycles(one: Instruction) -> float:
    """Returns how long an instruction holds the vector units."""
    if one.work == "broadcast" and one.access:
        return 0  # the load does it
    if one.work == "gather" and one.access and ("gather" in one.mnemonic or "scatter" in one.mnemonic):
        return _GATHER_CYCLES_PER_BYTE * one.width_bytes
    return _PIPE_CYCLES.get(one.work, 0)


def _access_cycles(one: Instruction) -> float:
    if not one.access:
        return 0
    return _STORE_CYCLES if one.access.is_store else _LOAD_CYCLES


def own_cycles(one: Instruction) -> float:
    """Returns how long an instruction holds whatever it holds longest."""
    return max(_ISSUE_CYCLES, pipe_cycles(one), _access_cycles(one))


def throughput_cycles(instructions: Sequence[Instruction]) -> float:
    """Returns the cycles that the busiest unit needs for them, if none waits for another."""
    stores = sum(_access_cycles(one) for one in instructions if one.access and one.access.is_store)
    loads = sum(map(_access_cycles, instructions)) - stores
    return max(_ISSUE_CYCLES * len(instructions), sum(map(pipe_cycles, instructions)), loads, stores)


def streamed_bytes(loop: Loop) -> int:
    """Returns how many of the bytes that an iteration loads or stores are new in it."""
    moving = [one for one, stride in loop.strides.items() if stride != 0 and loop.parent]
    return sum({loop.addresses[one]: one.access.size_bytes for one in moving if one.access}.values())


class Chain(NamedTuple):
    """Instructions of which each waits for the one before, and the first for the last of the iteration before."""

    cycles: float
    instructions: Sequence[Instruction]


class _Result(NamedTuple):
    """When an instruction's result is ready, and the operand that it waited longest for."""

    cycle: int
    instruction: Instruction | None = None
    waited_for: "_Result | None" = None


def longest_chain(loop: Loop) -> Chain:
    """Returns the chain that holds back a loop's iterations the most."""
    if not (loop.parent and loop.is_innermost):
        return Chain(0, ())
    ready: dict[object, _Result] = {}
    for iteration in range(_SETTLING_ITERATIONS):
        _run(loop, iteration, ready)
    before = dict(ready)
    _run(loop, _SETTLING_ITERATIONS, ready)
    place = max(before, key=lambda place: ready[place].cycle - before[place].cycle, default=None)
    if place is None:
        return Chain(0, ())
    links, link = [], ready[place]
    while link.instruction and link.waited_for:
        links.append(link.instruction)
        link = link.waited_for
    # What a chain feeds is passed once on the way back, and the chain itself in each iteration.
    members = [one for one, count in Counter(links).items() if count > 1]
    # A short loop's chain overlaps with that of the next time that the loop is entered.
    overlapping = max(1, _WINDOW_INSTRUCTIONS / (loop.trips * len(loop.instructions))) if loop.trips else 1
    return Chain((ready[place].cycle - before[place].cycle) / overlapping, members[::-1])


def _latency(one: Instruction) -> int:
    if one.work != "arithmetic":
        return _LATENCIES.get(one.work, 1)
    return next((cycles for pattern, cycles in _ARITHMETIC_LATENCIES.items() if re.match(pattern, one.mnemonic)), 1)


def _run(loop: Loop, iteration: int, ready: dict[object, _Result]) -> None:
    """Runs one iteration on a core without limits. `ready` is by register, or by address."""
    for one in (one for one in loop.instructions if one not in loop.passed_over):
        reads, writes, latency = list[object](one.reads), list[object](one.writes), _latency(one)
        if one.access and (stride := loop.strides[one]) is not None:
            address = loop.addresses[one] + iteration * stride
            if one.access.is_store:
                writes.append(address)
                latency += _FORWARDING_LATENCY
            else:
                reads.append(address)
        operands = [ready[place] for place in reads if place in ready]
        latest = max(operands, key=lambda operand: operand.cycle, default=_Result(0))
        ready.update(dict.fromkeys(writes, _Result(latest.cycle + latency, one, latest)))
