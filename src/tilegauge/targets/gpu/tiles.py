"""The tiles that IREE's own code takes for one contraction: which forms apply, their sizes, and what to try first."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from tilegauge.ir.loops import Loops
from tilegauge.ir.sizes import fixed, fixed_shape
from tilegauge.targets.gpu.config import GpuConfig, either_side
from tilegauge.targets.gpu.layouts import product_loops
from tilegauge.targets.gpu.model import cycles
from tilegauge.targets.gpu.target import Gpu
from tilegauge.targets.gpu.tiling import Family, Tiling
from tilegauge.targets.space import Knobs, mixed

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_ENOUGH_POWERS = 32  # a multiple of this has no need of other divisors
_SLICES = (2, 3, 4, 8, 16, 32)
_SHORTEST_SLICE = 64
_LARGEST_COPY_BYTES = 1 << 30
_MOST_SUBGROUPS = 16  # in a seed
_SEEDS_OF_A_FAMILY = 4
_REPEAT_PENALTY = 0.25


class TileSpace:
    """The tilings of one contraction, by family. A family is a configuration without its sizes."""

    def __init__(self, gpu: Gpu, loops: Loops | None, in_place: bool) -> None:
        """With `in_place` the op is tiled where it stands, with no copy before it and no second kernel after it."""
        self._gpu, self._given, self._in_place = gpu, loops, in_place
        self._loops: dict[tuple[str, int], Loops] = {}
        self._neighbours: dict[GpuConfig, list[GpuConfig]] = {}

    def _product(self, config: GpuConfig) -> Loops:
        given, key = self._given, (config.windows, config.slices)
        assert given
        if key not in self._loops:
            self._loops[key] = given if self._in_place else product_loops(given, *key)
        return self._loops[key]

    def restore(self, knobs: Knobs) -> GpuConfig:
        return GpuConfig(**knobs)

    def family(self, config: GpuConfig) -> Family:
        return Family(self._gpu, self._product(config), config, self._in_place)

    def tiling(self, config: GpuConfig) -> Tiling:
        return Tiling(self._gpu, self._product(config), config, self._in_place)

    @cached_property
    def families(self) -> list[GpuConfig]:
        loops = self._given
        if not loops or loops.quantization or loops.lhs.spread > 1:
            return []
        plain = self._product(GpuConfig("simt"))
        if not (plain.parallel and plain.reductions):
            return []
        ways = [""]
        if plain.windowed and set(plain.parallel) - set(plain.lhs.loops):  # a depthwise convolution is no matmul
            if not self._gpu.is_spirv and _reductions_are_contiguous(plain):
                ways.append("igemm")
            if not self._in_place:
                copy = self._product(GpuConfig("simt", "im2col"))
                if max(fixed(copy.lhs.type.size_bytes), fixed(copy.rhs.type.size_bytes)) <= _LARGEST_COPY_BYTES:
                    ways.append("im2col")
        return [family for windows in ways for family in self._forms(windows)]

    def _forms(self, windows: str) -> Iterator[GpuConfig]:
        loops = self._product(shared := GpuConfig("shared", windows))
        if windows != "igemm":
            yield GpuConfig("simt", windows)
        sides = self.family(shared)
        if not (sides.rows and sides.columns) or (loops.windowed and windows != "igemm"):
            return
        if self._gpu.is_spirv and (*sides.rows, *sides.columns) != loops.parallel[-2:]:
            return
        if not (self._gpu.is_spirv and loops.lhs.dtype.size_bytes == 1):  # IREE fails to pack bytes into words there
            yield shared
        totals = {loops.result.dtype} if self._in_place else {loops.result.dtype, loops.accumulator}
        if self._gpu.is_spirv:
            # For wider sums IREE converts the operands' cooperative matrices too, to a type that no driver multiplies.
            totals &= {loops.lhs.dtype}
        for instruction in self._gpu.instructions:
            if instruction.operand == loops.lhs.dtype == loops.rhs.dtype and instruction.accumulator in totals:
                yield GpuConfig("mma", windows, instruction.name, prefetch=self._gpu.target == "rocm")

    def _slices(self, family: GpuConfig) -> list[int]:
        loops = self._product(replace(family, slices=0))
        if self._in_place or loops.windowed or loops.reductions[1:]:
            return [0]
        if self._gpu.is_spirv and family.instruction:
            return [0]  # IREE finds no cooperative matrices in a sliced operand
        depth, elements = fixed(loops.depth), fixed(loops.result.type.elements)
        most = min(depth // _SHORTEST_SLICE, _LARGEST_COPY_BYTES // (4 * elements))
        return [0, *(count for count in _SLICES if depth % count == 0 and count <= most)]

    def choices(self, config: GpuConfig) -> dict[str, list[Any]]:
        """Returns the values, in order, that each knob takes in this family. Not all their combinations fit."""
        family = self.family(config)
        m, n, k = family.granules
        sizes = fixed_shape([family.loops.size(family.rows), family.loops.size(family.columns), family.depth])
        # SPIR-V has no ragged tiles, so there a divisor of any kind may save padding the operands.
        divides = self._gpu.is_spirv and config.form == "simt"

        def ladder(size: int, least: int, most: int, odd: bool = False) -> list[int]:
            steps = {step for step in _POWERS if least <= step <= most and step < 2 * max(size, least)}
            odd &= size % _ENOUGH_POWERS > 0
            return sorted(steps | {step for step in range(least, most + 1) if odd and size % step == 0})

        staged = 1 if config.form == "simt" else 8
        largest_subtile = 128 if family.instruction else 8
        return {
            "tile_m": ladder(sizes[0], max(m, staged), 256, divides),
            "tile_n": ladder(sizes[1], max(n, staged), 256, divides),
            "tile_k": ladder(sizes[2], max(k, staged), 8 if config.form == "simt" else max(64, 8 * k)),
            "part_m": ladder(sizes[0], m, largest_subtile, divides),
            "part_n": ladder(sizes[1], n, largest_subtile),
            "slices": self._slices(config),
            "prefetch": [False, True] if self._gpu.target == "rocm" and family.instruction else [False],
        }

    def _family_seeds(self, family: GpuConfig) -> list[tuple[float, GpuConfig]]:
        """Returns the family's best configurations by the cost model, one for each size of tile, with their costs."""
        choices, simt = self.choices(family), not family.instruction
        if simt:
            choices |= {name: choices[name][-3:] for name in ("part_m", "part_n") if family.form == "shared"}
        choices["tile_k"] = [size for size in choices["tile_k"] if size <= (16 if simt else 64)]
        extent = self.family(family).depth
        dividing = [size for size in choices["tile_k"] if extent % size == 0]
        depths = dict.fromkeys([*choices["tile_k"][-2:], *dividing[-1:]])
        best: dict[tuple[int, int], tuple[float, GpuConfig]] = {}
        for m, n, part_m, part_n in itertools.product(*(choices[k] for k in ("tile_m", "tile_n", "part_m", "part_n"))):
            subtiles = m // part_m * (n // part_n)
            if m % part_m or n % part_n or subtiles > (min(256, self._gpu.max_threads) if simt else _MOST_SUBGROUPS):
                continue
            for k in depths:
                config = replace(family, tile_m=m, tile_n=n, tile_k=k, part_m=part_m, part_n=part_n)
                tiling = self.tiling(config)
                if not tiling.misfit() and (time := cycles(tiling)) < best.get((m, n), (math.inf,))[0]:
                    best[m, n] = time, config
        ranked = sorted(best.values(), key=lambda pair: pair[0])
        # Slices let large tiles fill the device, so they are tried on more than the best.
        bests = [config for _, config in ranked[: 4 * _SEEDS_OF_A_FAMILY]]
        sliced = [self.tiling(replace(config, slices=count)) for config in bests for count in choices["slices"][1:]]
        split = sorted(
            ((cycles(tiling), tiling.config) for tiling in sliced if not tiling.misfit()), key=lambda p: p[0]
        )
        return [*ranked[:_SEEDS_OF_A_FAMILY], *split[:1]]

    @cached_property
    def _tile_seeds(self) -> list[GpuConfig]:
        return [config for _, config in mixed(map(self._family_seeds, self.families), _REPEAT_PENALTY)]

    def seeds(self) -> list[GpuConfig]:
        return self._tile_seeds

    def neighbours(self, config: GpuConfig) -> list[GpuConfig]:
        if config.tile_m and config not in self._neighbours:
            near = {n: self.tiling(n) for n in self._moves(config)}
            fitting = [n for n, tiling in near.items() if n != config and not tiling.misfit()]
            self._neighbours[config] = sorted(fitting, key=lambda n: cycles(near[n]))
        return self._neighbours.get(config, [])

    def _moves(self, config: GpuConfig) -> Iterator[GpuConfig]:
        choices = self.choices(config)
        for name, values in choices.items():
            now = getattr(config, name)
            if subtile := {"tile_m": "part_m", "tile_n": "part_n"}.get(name):
                # With its subtile, a tile changes size on the same threads.
                for size in {now // 2, now * 2} & set(values):
                    if (scaled := getattr(config, subtile) * size // now) in choices[subtile]:
                        yield replace(config, **{name: size, subtile: scaled})
                values = [value for value in values if value % getattr(config, subtile) == 0]
            yield from either_side(config, name, values)


def _reductions_are_contiguous(loops: Loops) -> bool:
    """Says whether the filter's reduction axes lie together, in which case IREE makes one loop of them."""
    return "".join("s" if loop in loops.reductions else " " for loop in loops.rhs.loops).strip().isalpha()
