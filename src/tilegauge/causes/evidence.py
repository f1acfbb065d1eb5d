"""What is known of a kernel beside its code, and what is found in one of its loops."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loop_times import LoopTime
from tilegauge.core.units import plural
from tilegauge.records.causes import CauseKind

# The time of a cycle of the estimates: on the fastest core, and on one that does half as much in each.
FAST_CYCLE_NS, SLOW_CYCLE_NS = 0.22, 0.6


@dataclass(frozen=True)
class Context:
    """What is known of a kernel beside its code."""

    vector_bytes: int  # of the widest vectors that it could use
    is_sampled: bool = False
    workgroups: int = 0
    data_bytes: int = 0  # no fewer than those of its operands
    workgroup_ns: float | None = None  # of one workgroup, where that was measured on a calm host
    roof_percent: float | None = None

    def iteration_ns(self, time: LoopTime) -> float | None:
        """Returns the measured time of a loop's iteration, if the code tells how many a workgroup has."""
        iterations = time.loop.iterations()
        return time.of_all * self.workgroup_ns / iterations if iterations and self.workgroup_ns else None


class Finding(NamedTuple):
    kind: CauseKind
    share: float  # of the kernel's time
    evidence: str  # what the loop does, to follow its name in a sentence


def counted(instructions: Sequence[Instruction], noun: str) -> str:
    """Gives their count, and the commonest two of their mnemonics."""
    mnemonics = Counter(one.mnemonic for one in instructions).most_common(2)
    return f"{plural(len(instructions), noun)} ({', '.join(name for name, _ in mnemonics)})"
