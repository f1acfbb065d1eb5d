"""What a rewrite is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import Size
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.hand_over import Form
from tilegauge.targets.cpu.sharing import even_rows
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated


class Rewrite(ABC):
    """One way to compute a match, with the schedules that it can take. Images have their channels last."""

    name: str  # the `form` of its configurations

    def __init__(self, cpu: Cpu, match: Match) -> None:
        self.cpu, self.match = cpu, match
        self.dtype = match.loops.accumulator
        self.lanes = cpu.vector_bytes // self.dtype.size_bytes

    @classmethod
    def takes(cls, match: Match) -> bool:
        """Says whether the match is of a kind that the rewrite knows. Most know only one op on plain operands."""
        return match.is_plain

    @classmethod
    def offers(cls, cpu: Cpu, match: Match, precision: str) -> Sequence["Rewrite"]:
        """Returns the class's rewrites of the match in that precision. Most have one, in the model's own."""
        return [cls(cpu, match)] if not precision and cls.takes(match) else []

    @abstractmethod
    def seeds(self) -> list[Rated]:
        """Returns the configurations to start from, with their estimated cycles; none if it does not apply."""

    @abstractmethod
    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        """Returns the configurations that are one change away, the most promising first. Repeats do no harm."""

    @abstractmethod
    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        """Writes the dispatches that compute the match from its arguments, and returns the result."""

    @property
    def wanted(self) -> Mapping[int, Form]:
        """The form in which it would like the layers before it to hand arguments over."""
        return {}

    def can_give(self, config: CpuConfig, forms: Sequence[Form]) -> bool:
        """Says whether it can hand its result over in these forms, for less than it costs the readers to make them."""
        return False

    def executable(
        self, operands: Sequence[Value], rows: Size, config: CpuConfig, more_results: Sequence[TensorType] = ()
    ) -> tuple[Executable, Index, Index]:
        """Starts a dispatch whose workgroups share out `rows`. Returns it with a workgroup's first row and its end."""
        count, each = even_rows(rows, config.workgroup_rows, config.vector_rows, self.cpu.threads)
        code = Executable([value.type for value in operands], [self.match.result_type, *more_results], count)
        return code, code.workgroup * each, code.least(code.workgroup * each + each, rows)
