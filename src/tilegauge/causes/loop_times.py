"""Shares out a kernel's time among its loops and their instructions: by samples, or else by estimates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from tilegauge.causes.cycles import own_cycles, throughput_cycles
from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loops import Loop
from tilegauge.causes.module_code import KernelCode
from tilegauge.causes.sampler import Samples

_GUESSED_TRIPS = 16
_ESTIMATE_SAMPLES = 10  # the estimate counts for as much as these, so it decides where there are few or none


@dataclass(frozen=True, eq=False)
class LoopTime:
    """All shares are of the kernel's time."""

    loop: Loop
    running: Mapping[Instruction, float]  # a call's share includes the function that it calls
    in_faults: float = 0.0

    @cached_property
    def share(self) -> float:
        return self.of_all + self.in_faults

    @cached_property
    def of_all(self) -> float:
        """The share of all its instructions."""
        return sum(self.running.values())

    def of(self, instructions: Iterable[Instruction]) -> float:
        return sum(self.running[one] for one in instructions)


def loop_times(code: KernelCode, samples: Samples | None) -> list[LoopTime]:
    """Returns the hottest first."""
    samples = samples or Samples()
    estimates = {loop: _estimated_cycles(loop) for loop in code.loops if loop.instructions}
    whole_cycles, whole_samples = sum(estimates.values()), samples.total + _ESTIMATE_SAMPLES
    times = []
    for loop, cycles in estimates.items():
        instructions = loop.instructions
        per_cycle = _ESTIMATE_SAMPLES * cycles / whole_cycles / sum(map(own_cycles, instructions))
        # A thread stops after the instruction that held it up, and so before the next one.
        counts = {one: samples.before[after.address] for one, after in pairwise([*instructions, instructions[0]])}
        running = {
            one: (count + samples.in_call[one.address] + per_cycle * own_cycles(one)) / whole_samples
            for one, count in counts.items()
        }
        in_faults = sum(samples.in_fault[one.address] for one in instructions) / whole_samples
        times.append(LoopTime(loop, running, in_faults))
    return sorted(times, key=lambda time: -time.share)


def _estimated_cycles(loop: Loop) -> float:
    return loop.iterations(_GUESSED_TRIPS) * throughput_cycles(loop.instructions)
