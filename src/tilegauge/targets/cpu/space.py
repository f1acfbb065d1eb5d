"""The CPU's configurations: those of one match, of a generated kernel, which is one match alone, and of a file."""

from collections.abc import Sequence
from functools import cached_property, partial

from tilegauge.compiler.build import Build
from tilegauge.compiler.rewrites import REWRITE_FLAG, Swap
from tilegauge.ir.contraction import main_function
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.match import Match
from tilegauge.ir.matching import find_matches
from tilegauge.ir.ops import Op, parse
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType
from tilegauge.targets.cpu.channels import ChannelsLast
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.rewrites import REWRITES
from tilegauge.targets.cpu.schedules import schedules_of
from tilegauge.targets.cpu.stock import KERNEL_STOCK, model_stock, with_stock_flags
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.plans import REWRITTEN, PlanSpace
from tilegauge.targets.space import Knobs, mixed

_REPEAT_PENALTY = 0.12
_HOPELESS = 3.0  # times the cycles of the best seed


class MatchSpace:
    """Every rewrite that applies to a match, under each of its schedules."""

    def __init__(self, cpu: Cpu, match: Match) -> None:
        self.match, self._flags = match, cpu.flags
        self._channels = ChannelsLast(match)
        rewrites = [rewrite for rewrite in REWRITES if rewrite.takes(match)]
        self._rewrites = {rewrite.name: rewrite(cpu, self._channels.match) for rewrite in rewrites}

    @cached_property
    def _seeds(self) -> list[CpuConfig]:
        ranked = mixed((rewrite.seeds() for rewrite in self._rewrites.values()), _REPEAT_PENALTY)
        return [config for cycles, config in ranked if cycles <= _HOPELESS * ranked[0][0]]

    def seeds(self) -> list[CpuConfig]:
        return self._seeds

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = self._rewrites[config.form].neighbours(config) if config.along else []
        return [near for near in dict.fromkeys(moves) if near != config]

    def restore(self, knobs: Knobs) -> CpuConfig:
        return CpuConfig(**knobs)

    def write(self, fn: Function, config: CpuConfig, result: TensorType, arguments: Sequence[Value] = ()) -> str:
        """Fills a function, and returns its text. The match's `arguments` are by default the function's own."""
        value = self._rewrites[config.form].emit(fn, self._channels.arguments(fn, arguments or fn.arguments), config)
        return fn.text(fn.reshape(self._channels.restored(fn, value), result.shape))

    def alone(self, config: CpuConfig | None) -> Build:
        match = self.match
        source = self.write(Function(match.arguments), config, match.result_type) if config else match.source
        return Build(source, self._flags)

    def swap(self, config: CpuConfig, name: str) -> Swap:
        fn = Function(self.match.arguments, name)
        source = self.write(fn, config, self.match.result_type)
        return Swap(name, self.match, config.form, source, tuple(fn.executables))


class CpuSpace:
    """The builds of a generated kernel. A rewrite's function takes the place of its source."""

    def __init__(self, cpu: Cpu, program: Program) -> None:
        self._cpu, self._program = cpu, program

    @cached_property
    def _match(self) -> MatchSpace:
        (match,) = find_matches(parse(self._program.source))
        return MatchSpace(self._cpu, match)

    def stock(self) -> list[CpuConfig]:
        return [CpuConfig(name) for name in KERNEL_STOCK]

    def seeds(self) -> list[CpuConfig]:
        loops = self._program.loops
        # Under a dilated filter, the match starts after the image has been spread out, and so is not the whole op.
        return [] if loops and loops.lhs.spread != self._match.match.loops.lhs.spread else self._match.seeds()

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._match.neighbours(config)

    def restore(self, knobs: Knobs) -> CpuConfig:
        return CpuConfig(**knobs)

    def build(self, config: CpuConfig) -> Build:
        program = self._program
        if config.form in KERNEL_STOCK:
            flags = with_stock_flags(self._cpu, KERNEL_STOCK[config.form])
            return Build(program.source, flags, function=program.function, launches=program.launches)
        fn, numbers = main_function(program.arguments, program.weights), self._match.match.argument_numbers
        # A contraction's arguments are in the function's order, whatever lies between.
        arguments = [] if None in numbers else [fn.arguments[number or 0] for number in numbers]
        source = self._match.write(fn, config, program.results[0], arguments)
        flags = with_stock_flags(self._cpu, [REWRITTEN] if program.weights else [])
        return Build(source, flags, launches=program.launches)


def plan_space(cpu: Cpu, program: Program, module: Op | None) -> PlanSpace:
    """Returns the builds of a file. `module` is its IR in linalg, unless it does not compile that far."""
    # IREE takes one preprocessing spec, and the user's own comes first.
    takes_rewrites = not any(flag.startswith(REWRITE_FLAG) for flag in cpu.flags)
    cases = program.function, program.timed_shapes, program.probe_shapes
    rewrites = [MatchSpace(cpu, match) for match in find_matches(module, *cases)] if module and takes_rewrites else []
    return PlanSpace(program, partial(with_stock_flags, cpu), model_stock(module), rewrites, partial(schedules_of, cpu))
