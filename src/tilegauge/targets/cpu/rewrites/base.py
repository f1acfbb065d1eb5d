"""What a rewrite is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from tilegauge.ir.emit import Function, Value
from tilegauge.ir.matching import Match
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated


class Rewrite(ABC):
    """One way to compute a match, with the schedules that it can take. Images have their channels last."""

    name: ClassVar[str]  # the `form` of its configurations

    def __init__(self, cpu: Cpu, match: Match) -> None:
        self.cpu, self.match = cpu, match
        self.dtype = match.loops.accumulator
        self.lanes = cpu.vector_bytes // self.dtype.size_bytes

    @abstractmethod
    def seeds(self) -> list[Rated]:
        """Returns the configurations to start from, with their estimated cycles; none if it does not apply."""

    @abstractmethod
    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        """Returns the configurations that are one change away, the most promising first."""

    @abstractmethod
    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        """Writes the dispatches that compute the match from its arguments, and returns the result."""
