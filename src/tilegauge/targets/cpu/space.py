"""The CPU's configurations for one program: which layouts apply, in what order to try them, and their builds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tilegauge.compiler.build import Build
from tilegauge.ir.contraction import needs_finish
from tilegauge.ir.loops import Loops
from tilegauge.ir.program import Program
from tilegauge.targets.cpu import winograd
from tilegauge.targets.cpu.config import STOCK_FLAGS, CpuConfig
from tilegauge.targets.cpu.family import Family
from tilegauge.targets.cpu.layouts import LayoutWriter, prepared_loops
from tilegauge.targets.cpu.model import lanes
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import product_rules
from tilegauge.targets.recast import LANE, accumulator

_LARGEST_COPY_BYTES = 1 << 30
# Each further seed of a family counts as this much slower, so that other families get their turn.
_REPEAT_PENALTY = 0.12


def is_channels_last_convolution(loops: Loops) -> bool:
    """Of the two kinds that IREE's convolution pipeline vectorizes: dense and depthwise."""
    windows = [len(axis.terms) for axis in loops.lhs.axes] == [1, 2, 2, 1]
    return windows and len(loops.parallel) == 4 and loops.rhs.contiguous_along(loops.parallel[-1])


class CpuSpace:
    def __init__(self, cpu: Cpu, program: Program) -> None:
        self._cpu, self._program = cpu, program
        self._families: dict[tuple[str, str], Family] = {}
        self._untiled: list[CpuConfig] = []
        if program.loops:
            in_place = program.match is not None
            for loops, template in (self._in_place if in_place else self._layouts)(program.loops):
                self._families[template.layout, template.along] = Family(cpu, loops, template, in_place)

    def _in_place(self, loops: Loops) -> Iterator[tuple[Loops, CpuConfig]]:
        if is_channels_last_convolution(loops):
            yield loops, CpuConfig("direct", along=loops.parallel[-1])
        elif loops.parallel and loops.lhs.step(loops.parallel[-1]) <= 1:
            yield loops, CpuConfig("plain", along=loops.parallel[-1])

    def _layouts(self, given: Loops) -> Iterator[tuple[Loops, CpuConfig]]:
        windowed = given.simplified().windowed
        if windowed and is_channels_last_convolution(given):
            yield prepared_loops(given, "direct", ""), CpuConfig("direct", along=given.parallel[-1])
        for windows in ("", *["im2col"] * windowed, *["winograd"] * winograd.applies(given)):
            loops = prepared_loops(given, "plain", windows)
            if windows and loops.lhs.type.elements * accumulator(loops).size_bytes > _LARGEST_COPY_BYTES:
                continue
            yield from ((loops, replace(template, windows=windows)) for template in self._forms(loops))
            if windows and loops.lhs.dtype.size_bytes == 1:
                # Only IREE's own matmul kernels have the instructions that multiply and add pairs of small integers.
                self._untiled.append(CpuConfig("data_tiling", windows=windows))

    def _forms(self, loops: Loops) -> Iterator[CpuConfig]:
        operands = (loops.lhs, loops.rhs)
        one_sum = len(loops.reductions) == 1 and not loops.windowed
        width = lanes(self._cpu, loops)
        if one_sum and all(operand.contiguous_along(loops.reductions[0]) for operand in operands):
            widest = min(8 * width, 1 << loops.depth.bit_length() - 1)
            if widest >= width and loops.result.type.elements * widest <= max(o.type.elements for o in operands) * 2:
                yield CpuConfig("dot", along=LANE, vector_columns=widest)
        if not loops.parallel:
            return
        last = loops.parallel[-1]
        # IREE rebuilds two kinds of op, and loses their rules: a product without a sum, which it merges into its
        # epilogue, and a window over a single channel, which it takes for pooling.
        rebuilt = (
            not set(loops.parallel) & set(loops.rhs.loops)
            if loops.windowed
            else not loops.reductions and needs_finish(loops, accumulator(loops))
        )
        if not rebuilt and all(operand.contiguous_along(last) for operand in operands if last in operand.loops):
            yield CpuConfig("plain", along=last)
            slices = next(
                (n for n in range(max(2, self._cpu.threads), 8 * self._cpu.threads) if loops.depth % n == 0), 0
            )
            if one_sum and slices and 8 * slices * loops.result.type.elements <= max(o.type.elements for o in operands):
                yield CpuConfig("split_k", along=last, slices=slices)
        for wide, tall in (operands[::-1], operands):
            own = [loop for loop in loops.parallel if loop in wide.loops and loop not in tall.loops]
            if own and loops.reductions and not wide.windowed:
                yield CpuConfig("packed", along=own[-1])
                if not tall.windowed and Nest(loops, own[-1]).reuses_vectors:
                    yield CpuConfig("packed_both", along=own[-1])

    def stock(self) -> list[CpuConfig]:
        return [CpuConfig(name) for name in STOCK_FLAGS]

    def seeds(self) -> list[CpuConfig]:
        ranked = [
            (family.cycles(config) * (1 + _REPEAT_PENALTY * position), config)
            for family in self._families.values()
            for position, config in enumerate(family.seeds())
        ]
        ranked.sort(key=lambda pair: pair[0])
        # Likewise each way of treating a convolution's windows, which brings several families with it.
        earlier: Counter[str] = Counter()
        for position, (cycles, config) in enumerate(ranked):
            ranked[position] = cycles * (1 + _REPEAT_PENALTY * earlier[config.windows]), config
            earlier[config.windows] += 1
        return self._untiled + [config for _, config in sorted(ranked, key=lambda pair: pair[0])]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._families[config.layout, config.along].neighbours(config) if config.along else []

    def restore(self, knobs: Mapping[str, Any]) -> CpuConfig:
        return CpuConfig(**knobs)

    def build(self, config: CpuConfig) -> Build:
        program = self._program
        flags = tuple(dict.fromkeys([*self._cpu.flags, *STOCK_FLAGS.get(config.form, ())]))
        if config in self.stock():
            return Build(program.source, flags, function=program.function)
        if program.match is None:
            source, rules = LayoutWriter(program, self._cpu, config).write()
            return Build(source, flags, rules)
        nest = self._families[config.layout, config.along].nest(config)
        (rule,) = product_rules(self._cpu, config, nest, nest.loops, finishes=False)
        return Build(program.source, flags, (replace(rule, match=program.match),), program.function)
