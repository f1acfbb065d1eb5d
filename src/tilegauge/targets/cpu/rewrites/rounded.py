"""A float layer in a precision of whole numbers: its operands are rounded, and a micro-kernel for those takes them."""

from collections.abc import Sequence

from tilegauge.ir.matching.match import Match
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.microkernels import MICROKERNELS
from tilegauge.targets.cpu.microkernels.base import MicroKernel
from tilegauge.targets.cpu.microkernels.bounded import Int8Bounded
from tilegauge.targets.cpu.microkernels.words import Int16
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.rounded_layer import Layer, rounded_layer
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated
from tilegauge.targets.precisions import PRECISIONS, bounded_weights, word_weights

# Weights that only one micro-kernel takes. It relies on how they were rounded, so no other rewrite offers it.
_OWN_KERNELS: dict[object, type[MicroKernel]] = {bounded_weights: Int8Bounded, word_weights: Int16}


class Rounded(Rewrite):
    def __init__(self, cpu: Cpu, layer: Layer, kernel: type[MicroKernel]) -> None:
        super().__init__(cpu, layer.given)
        self.name, self._layer = kernel.form, layer
        self._product = Product(cpu, layer.match, kernel, layer.precision.name)
        self._product.kernels.pop("m", None)  # only weights in panels are packed once

    @classmethod
    def offers(cls, cpu: Cpu, match: Match, precision: str) -> Sequence[Rewrite]:
        scheme = PRECISIONS[precision or "f32"]
        if not scheme.columns or not (layer := rounded_layer(cpu, match, scheme)):
            return []
        own = _OWN_KERNELS.get(scheme.columns)
        kernels = [own] if own else [one for one in MICROKERNELS if "" in one.precisions and one.takes(layer.match)]
        rewrites = [cls(cpu, layer, kernel) for kernel in kernels]
        return [rewrite for rewrite in rewrites if rewrite._product.kernels]

    def seeds(self) -> list[Rated]:
        return [(cycles + self._layer.rounding_cycles, seed) for cycles, seed in self._product.seeds()]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        return self._product.neighbours(config)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        return self._product.emit(fn, self._layer.arguments(fn, arguments), config)
