"""The tiles of a dispatch that IREE formed itself, such as a softmax, a norm or a contraction of dynamic shape."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilegauge.compiler.build import SpecEntry
from tilegauge.ir.reading.dispatch import Dispatch, DispatchOp
from tilegauge.ir.sizes import round_up
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.space import Knobs

Sizes = tuple[int, ...]

_OPEN_EXTENT = 256  # stands for a size that is not known
_WORKGROUPS_PER_THREAD = 8
_MOST_VECTORS = 32  # in one step; beyond, it only spills and takes long to compile
_PIPELINE = "DoubleTilingExpert"


@dataclass(frozen=True)
class Schedule:
    """A size for each loop of the root op. Without `vector`, IREE's own vector tiles stay."""

    workgroup: Sizes
    vector: Sizes = ()

    @property
    def layout(self) -> str:
        return "tiles" if self.vector else "workgroups"

    def knobs(self) -> Knobs:
        return {"workgroup": list(self.workgroup), "vector": list(self.vector)}

    def with_sizes(self, text: str) -> Schedule:
        """A schedule's name leaves out the loops that workgroups do not share out."""
        if not (found := re.fullmatch(r"(?:v=(\d+(?:x\d+)*) ?)?(?:wg=(\d+(?:x\d+)*))?", text)):
            return self
        vector, shared = (tuple(map(int, sizes.split("x"))) if sizes else () for sizes in found.groups())
        if len(vector) not in (0, len(self.workgroup)) or len(shared) != sum(map(bool, self.workgroup)):
            return self
        sizes = iter(shared)
        return Schedule(tuple(size and next(sizes) for size in self.workgroup), vector)

    def __str__(self) -> str:
        parts = (("v", self.vector), ("wg", [size for size in self.workgroup if size]))
        return " ".join(f"{name}={'x'.join(map(str, sizes))}" for name, sizes in parts if sizes)


def schedules_of(cpu: Cpu, dispatch: Dispatch) -> ScheduleSpace | None:
    if dispatch.root is None:
        return None
    root = dispatch.ops[dispatch.root]
    is_tiled = any(root.parallel) and len(root.levels["distribution"]) == len(root.extents)
    return ScheduleSpace(cpu, dispatch, dispatch.root) if is_tiled else None


class ScheduleSpace:
    """Loops are known by their position."""

    def __init__(self, cpu: Cpu, dispatch: Dispatch, root: int) -> None:
        self.dispatch, self._cpu, self._at, self._root = dispatch, cpu, root, dispatch.ops[root]
        self._extents = tuple(extent or _OPEN_EXTENT for extent in self._root.extents)
        self._parallel = [loop for loop, parallel in enumerate(self._root.parallel) if parallel]
        self._lanes = cpu.vector_bytes // self._root.element_bytes

    def _vectors(self) -> list[Sizes]:
        """Returns vector tiles, the likeliest first. Other pipelines than the usual have theirs fixed by the layout."""
        if _PIPELINE not in self.dispatch.translation_info or self._root.slides:
            return []
        tiles = self._register_tiles() if self._root.is_contraction else self._plain_tiles()
        sizes = (tuple(min(tile.get(at, 1), extent) for at, extent in enumerate(self._extents)) for tile in tiles)
        return list(dict.fromkeys(sizes))

    def _register_tiles(self) -> Iterator[dict[int, int]]:
        *others, along = self._parallel
        summed = {len(self._extents) - 1: 4} if not self._root.parallel[-1] else {}
        across = max(others[-2:], key=self._extents.__getitem__, default=along)
        # IREE's vectors run several times slower unless their width is a power of two.
        tiles = ((6, 2), (4, 2), (8, 1)) if self._cpu.registers < 32 else ((8, 2), (6, 4), (4, 4), (12, 2))
        for rows, vectors in tiles:
            yield {**summed, across: rows, along: vectors * self._lanes}

    def _plain_tiles(self) -> Iterator[dict[int, int]]:
        lanes, (along, *others) = self._lanes, self._root.fastest or self._parallel[-1:]
        if others:
            # A transposition, or a reduction along the rows.
            for rows, vectors in ((1, 4), (lanes, 1), (lanes // 2, 2), (2, 4), (lanes, 2), (1, 1)):
                yield {along: rows, others[0]: vectors * lanes}
            return
        # A step that divides the row leaves no ragged end.
        extent = self._extents[along]
        for count in sorted((4, 8, 2, 3, 6, 1), key=lambda count: extent % min(extent, count * lanes) > 0):
            yield {along: count * lanes}

    def _shared_out(self, vector: Sizes, wanted: int) -> Schedule:
        """Cuts the parallel loops, outermost first, until there are about `wanted` workgroups."""
        sizes = list(self._extents)
        # A contraction's panel of columns stays in the cache while its rows go by.
        for loop in reversed(self._parallel) if self._root.is_contraction else self._parallel:
            count = math.prod(math.ceil(self._extents[other] / sizes[other]) for other in self._parallel)
            sizes[loop] = max(self._steps(vector)[loop], math.ceil(sizes[loop] / math.ceil(wanted / count)))
        return self._fitted(Schedule(tuple(sizes), vector))

    def seeds(self) -> list[Schedule]:
        many = _WORKGROUPS_PER_THREAD * self._cpu.threads
        vectors = self._vectors()
        seeds = [self._shared_out(vector, many) for vector in (*vectors[:3], (), *vectors[3:])]
        return list(dict.fromkeys([*seeds, self._shared_out((), self._cpu.threads)]))

    def _steps(self, vector: Sizes) -> Sizes:
        stock = self._root.levels.get("vector_common_parallel", (1,) * len(self._extents))
        return vector or tuple(max(1, size) for size in stock)

    def _fitted(self, schedule: Schedule) -> Schedule:
        """Returns the nearest tiles that nest. Workgroups must be equal, or all sizes in them would be dynamic."""
        vector = tuple(max(1, min(size, extent)) for size, extent in zip(schedule.vector, self._extents, strict=False))
        workgroup = [0] * len(self._extents)
        for loop in self._parallel:
            extent, step, wanted = self._root.extents[loop], self._steps(vector)[loop], max(1, schedule.workgroup[loop])
            sizes = [round_up(wanted, step)]
            if extent:
                sizes = [extent, *(size for size in range(step, min(extent, 4 * wanted), step) if extent % size == 0)]
            workgroup[loop] = min(sizes, key=lambda size: abs(math.log(size / wanted)))
        return Schedule(tuple(workgroup), vector)

    def neighbours(self, config: Schedule) -> list[Schedule]:
        def scaled(sizes: Sizes, loop: int, factor: float) -> Sizes:
            return tuple(round(size * factor) if at == loop else size for at, size in enumerate(sizes))

        moves = [replace(config, vector=vector) for vector in self._vectors()[:3] if config.vector]
        for factor in (2, 1 / 2, 4, 1 / 4):
            moves += [replace(config, vector=scaled(config.vector, loop, factor)) for loop in self._root.fastest]
            moves += [replace(config, workgroup=scaled(config.workgroup, loop, factor)) for loop in self._parallel]
        fitted = dict.fromkeys(map(self._fitted, moves))
        return [near for near in fitted if near != config and self._fits_registers(near.vector)]

    def _fits_registers(self, vector: Sizes) -> bool:
        if not self._root.is_contraction:
            return math.prod(vector) <= _MOST_VECTORS * self._lanes
        sums = math.prod(size for loop, size in enumerate(vector) if loop in self._parallel)
        return sums <= self._cpu.registers * self._lanes and math.prod(vector) <= 16 * sums

    def restore(self, knobs: Knobs) -> Schedule:
        return Schedule(tuple(knobs["workgroup"]), tuple(knobs["vector"]))

    def entry(self, config: Schedule, step: str) -> SpecEntry:
        dispatch, root, pipeline = self.dispatch, self._root, self.dispatch.translation_info
        levels = {level: sizes for level, sizes in root.levels.items() if level != "cache_parallel"}
        others = [op.lowering_config for op in dispatch.ops]
        if config.vector:
            parallel = tuple(size if loop in self._parallel else 0 for loop, size in enumerate(config.vector))
            levels = {"vector_common_parallel": parallel}
            if parallel != config.vector:
                levels["vector_reduction"] = tuple(map(operator.sub, config.vector, parallel))
            others = [self._like_root(op, config.vector) for op in dispatch.ops]
            sizes = zip(root.extents, config.vector, strict=True)
            peels = root.is_contraction or any(extent is None or extent % size for extent, size in sizes)
            options = ", {enable_loop_peeling}" if peels else ""
            pipeline = f"#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<{_PIPELINE}>{options}>"
        listed = tuple((at, text) for at, text in enumerate(others) if text and at != self._at)
        tiles = _lowering_config({**levels, "distribution": config.workgroup})
        return SpecEntry(step, tiles, pipeline, patterns=dispatch.patterns, root=self._at, other_configs=listed)

    def _like_root(self, op: DispatchOp, vector: Sizes) -> str | None:
        """The other passes of a softmax or a norm, over the same loops, get the root's sizes at their own levels."""
        if op.extents != self._root.extents or not op.levels or all(self._root.parallel):
            return None
        levels = {level: zip(vector, own, strict=True) for level, own in op.levels.items() if "vector" in level}
        return _lowering_config({level: [size if own else 0 for size, own in pairs] for level, pairs in levels.items()})


def _lowering_config(levels: Mapping[str, Sequence[int]]) -> str:
    listed = ", ".join(f"{level} = {list(sizes)}" for level, sizes in sorted(levels.items()))
    return f"#iree_cpu.lowering_config<{listed}>"
