"""A matmul or a convolution on one micro-kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu import driver
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Contraction
from tilegauge.targets.cpu.copies import COPY_CYCLES, padded_image, recoded, with_padding_applied
from tilegauge.targets.cpu.hand_over import Form, Giving
from tilegauge.targets.cpu.microkernels import MICROKERNELS
from tilegauge.targets.cpu.microkernels.base import MicroKernel
from tilegauge.targets.cpu.recoding import Recoding
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import COPIED_BYTES_PER_CYCLE, Rated

_SCATTER_CYCLES = 1.5  # for each element that is stored alone


class Product(Rewrite):
    """Vectors lie along the match's N. Where that is short they may lie along its M, with the operands swapped."""

    def __init__(self, cpu: Cpu, match: Match, kernel: type[MicroKernel], precision: str = "") -> None:
        super().__init__(cpu, match)
        self.name = kernel.form
        self.kernels: dict[str, MicroKernel] = {}  # by their side
        for side in "n" if match.loops.windowed else "nm":
            if contraction := Contraction.of(with_padding_applied(match), side):
                own = kernel(cpu, contraction, CpuConfig(self.name, side, precision=precision))
                if own.applies() and (side == "n" or typical(contraction.m) < 2 * own.lanes):
                    self.kernels[side] = own

    @classmethod
    def offers(cls, cpu: Cpu, match: Match, precision: str) -> Sequence[Rewrite]:
        kernels = [kernel for kernel in MICROKERNELS if precision in kernel.precisions and kernel.takes(match)]
        products = [cls(cpu, match, kernel, precision) for kernel in kernels]
        return [product for product in products if product.kernels]

    def _other_cycles(self, kernel: MicroKernel) -> float:
        """Returns the cost of recoding the LHS, and of vectors of results that do not lie in one piece."""
        lhs, cycles = kernel.contraction.lhs, 0.0
        if kernel.lhs_dtype and Recoding.of(lhs, kernel.lhs_dtype).is_needed:
            cycles += typical(self.match.arguments[lhs.argument].size_bytes) / COPIED_BYTES_PER_CYCLE
        if not self.match.result.is_unbroken(kernel.contraction.n_loop):
            cycles += typical(self.match.result_type.elements) * _SCATTER_CYCLES
        return cycles / self.cpu.threads

    def seeds(self) -> list[Rated]:
        return [
            (cycles + self._other_cycles(one), seed) for one in self.kernels.values() for cycles, seed in one.seeds()
        ]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self.kernels[config.along].neighbours(config)

    def _giving(self, config: CpuConfig, forms: Sequence[Any]) -> CpuConfig | None:
        """Returns the configuration that hands the forms over. Its workgroups take whole rows if that is what pays."""
        kernel = self.kernels[config.along]
        contraction = kernel.contraction
        if contraction.batches != 1 or not all(form.suits(self.match, contraction.n_loop) for form in forms):
            return None
        if all(form.fits(contraction, config) for form in forms):
            return config
        more_cycles, whole = kernel.tiler.in_whole_rows(config)
        saved_cycles = share(self.cpu, self.match.result_type.elements, COPY_CYCLES / self.lanes)[0]
        return whole if more_cycles < saved_cycles and all(form.fits(contraction, whole) for form in forms) else None

    def can_give(self, config: CpuConfig, forms: Sequence[Form]) -> bool:
        return self._giving(config, forms) is not None

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        giving = Giving(self.match, fn.wiring)
        kernel, values = self.prepared(fn, arguments, self._giving(config, fn.wiring.gives) or config)
        return giving.hand_over(fn, driver.dispatch(fn, kernel, values, giving))

    def prepared(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> tuple[MicroKernel, list[Value]]:
        """Returns the configuration's micro-kernel, and the arguments with the LHS that it reads after them.

        That is padded and recoded. The match's own stays, since the epilogue or the RHS may be the same argument.
        """
        kernel = self.kernels[config.along]
        lhs = kernel.contraction.lhs
        value = arguments[lhs.argument]
        if config.along == "n":
            value = padded_image(fn, self.cpu, self.match, arguments, kernel.lhs_dtype)
        elif kernel.lhs_dtype:
            value = recoded(fn, self.cpu, value, Recoding.of(lhs, kernel.lhs_dtype))
        contraction = replace(kernel.contraction, lhs=replace(lhs, argument=len(arguments)))
        return replace(kernel, contraction=contraction, config=config), [*arguments, value]
