"""The configurations of one match as Triton kernels."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tilegauge.ir.matching.match import Match
from tilegauge.ir.sizes import typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.external import MOST_ELEMENTS
from tilegauge.targets.channels import ChannelsLast
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import Gpu
from tilegauge.targets.gpu.triton.attention import Attention
from tilegauge.targets.gpu.triton.product import Product
from tilegauge.targets.gpu.triton.writer import Unsupported
from tilegauge.targets.matches import MatchChoices
from tilegauge.targets.space import Knobs, mixed

_TRANSPOSED = "nhwc"  # the `windows` of a configuration that moves an image's channels last, and back
_SEEDS_OF_A_LAYOUT = 6
_REPEAT_PENALTY = 0.05


class TritonSpace(MatchChoices):
    def __init__(self, gpu: Gpu, match: Match) -> None:
        super().__init__(gpu.flags, match)
        self._channels = ChannelsLast(match)
        seen = {_TRANSPOSED: self._channels.match} if self._channels.match != match else {}
        if not (seen and match.constant_weights):  # in a network, the transpositions between two layers cancel
            seen[""] = match
        is_small = all(typical(type.elements) < MOST_ELEMENTS for type in (*match.arguments, match.result_type))
        self.kernels: dict[str, Product | Attention] = {}  # by `windows`
        for kind in (Product, Attention):
            if gpu.triton and is_small and kind.takes(match):
                self.kernels = {windows: kind(gpu.triton, own) for windows, own in seen.items()}

    @cached_property
    def _seeds(self) -> list[GpuConfig]:
        families = []
        for windows, kernel in self.kernels.items():
            best = sorted(kernel.seeds(), key=lambda seed: seed[0])[:_SEEDS_OF_A_LAYOUT]
            families.append([(cycles, replace(config, windows=windows)) for cycles, config in best])
        seeds = [config for _, config in mixed(families, _REPEAT_PENALTY)]
        try:
            for config in seeds[:1]:
                self.alone(config)
        except Unsupported:
            return []
        return seeds

    def seeds(self) -> list[GpuConfig]:
        return self._seeds

    def neighbours(self, config: GpuConfig) -> list[GpuConfig]:
        kernel = self.kernels[config.windows]
        return [near for near in dict.fromkeys(kernel.neighbours(config)) if not kernel.misfit(near)]

    def restore(self, knobs: Knobs) -> GpuConfig:
        config = GpuConfig(**knobs)
        if config.windows not in self.kernels:
            raise KeyError(config)
        return config

    def emit(self, fn: Function, arguments: Sequence[Value], config: GpuConfig) -> Value:
        kernel = self.kernels[config.windows]
        if config.windows != _TRANSPOSED:
            return kernel.emit(fn, arguments, config)
        return self._channels.restored(fn, kernel.emit(fn, self._channels.arguments(fn, arguments), config))
