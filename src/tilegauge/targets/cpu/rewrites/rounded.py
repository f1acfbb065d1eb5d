"""A float layer in a precision of whole numbers: its operands are rounded, and a micro-kernel for those takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.hand_over import Form
from tilegauge.targets.cpu.microkernels import MICROKERNELS
from tilegauge.targets.cpu.microkernels.base import MicroKernel
from tilegauge.targets.cpu.microkernels.bounded import Int8Bounded
from tilegauge.targets.cpu.microkernels.words import Int16
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.product import Product
from tilegauge.targets.cpu.rounded_layer import RoundedLayer, rounded_layer
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated
from tilegauge.targets.precisions import PRECISIONS, bounded_weights, word_weights

_STRIP_TILES = 2
_MOST_OF_L2 = 0.6
_WORTH_WHOLE_ROWS = 1.12  # times the cycles; the cost model leaves out that other rows cross between cores
_SHORT_RUN = 6  # steps, as under a window over a photograph's three channels; a loop over so few costs a third
# Weights that only one micro-kernel takes. It relies on how they were rounded, so no other rewrite offers it.
_OWN_KERNELS: dict[object, type[MicroKernel]] = {bounded_weights: Int8Bounded, word_weights: Int16}


class Rounded(Rewrite):
    def __init__(self, cpu: Cpu, layer: RoundedLayer, kernel: type[MicroKernel]) -> None:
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

    def _in_strips(self, config: CpuConfig, has_strips: bool) -> CpuConfig:
        rows = _STRIP_TILES * config.vector_rows
        if has_strips and config.workgroup_rows > 2 * rows:
            return replace(config, cache_rows=rows, prefetch=False)
        return replace(config, cache_rows=0)

    def _in_whole_rows(self, seeds: Sequence[Rated]) -> list[Rated]:
        """Returns the seeds in which a core can take whole rows, which then stay in its cache from layer to layer."""
        tiler, found = self._product.kernels["n"].tiler, []
        for cycles, seed in seeds:
            more_cycles, whole = (0, seed) if seed.workgroup_columns >= tiler.columns else tiler.in_whole_rows(seed)
            if cycles + more_cycles <= _WORTH_WHOLE_ROWS * seeds[0][0]:
                found.append((cycles + more_cycles, whole))
        return sorted(found, key=lambda seed: seed[0])

    def seeds(self) -> list[Rated]:
        """Cheap products wait for memory. Where the weights stay in the cache, strips read and write rows in order."""
        kernel, seeds = self._product.kernels["n"], self._product.seeds()
        weight_bytes = typical(kernel.panels.type.size_bytes)
        stay = weight_bytes <= _MOST_OF_L2 * self.cpu.l2_bytes
        if stay:
            seeds = self._in_whole_rows(seeds) or seeds
        # Nothing fetches a strip's weights ahead, so strips pay only where a thread's results are larger than those.
        has_strips = stay and weight_bytes <= typical(self.match.result_type.size_bytes) / self.cpu.threads
        *outer, innermost = kernel.levels
        if outer and 0 < typical(innermost.extent) <= _SHORT_RUN:
            seeds = [(cycles, replace(seed, unroll=typical(innermost.extent))) for cycles, seed in seeds]
        return [(cycles + self._layer.rounding_cycles, self._in_strips(seed, has_strips)) for cycles, seed in seeds]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = [self._in_strips(near, bool(config.cache_rows)) for near in self._product.neighbours(config)]
        return [*moves[:2], self._in_strips(replace(config, prefetch=True), not config.cache_rows), *moves[2:]]

    @property
    def wanted(self) -> Mapping[int, Form]:
        return self._layer.wanted

    def can_give(self, config: CpuConfig, forms: Sequence[Form]) -> bool:
        return self._product.can_give(config, forms)

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        return self._product.emit(fn, self._layer.arguments(fn, arguments), config)
