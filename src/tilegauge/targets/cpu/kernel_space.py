"""The tiles of one kernel of a model, whose loops are as the compiler has formed them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilegauge.compiler.build import Build, DispatchEntry
from tilegauge.ir.dispatch import Dispatch, DispatchOp
from tilegauge.ir.marks import LIFTED
from tilegauge.targets.cpu.family import even_tile
from tilegauge.targets.cpu.kernel_seeds import Seeder
from tilegauge.targets.cpu.pipelines import lowering_config, own_pipeline, stock_pipeline
from tilegauge.targets.cpu.target import Cpu

_MOST_UNROLL = 16
_MOST_VECTORS = 32  # in one step; beyond, it only spills and takes long to compile


@dataclass(frozen=True)
class Tiles:
    """A size for each loop of the root op. Without `vector` IREE's vector tiles stay, and without either, all do."""

    workgroup: tuple[int, ...] = ()
    vector: tuple[int, ...] = ()

    @property
    def layout(self) -> str:
        return "tiles" if self.vector else "workgroups" if self.workgroup else "default"

    def knobs(self) -> dict[str, Any]:
        return {name: list(sizes) for name, sizes in vars(self).items() if sizes}

    def __str__(self) -> str:
        parts = (("v", self.vector), ("wg", [size for size in self.workgroup if size]))
        return " ".join(f"{name}={'x'.join(map(str, sizes))}" for name, sizes in parts if sizes) or "default"


DEFAULT = Tiles()


def is_tunable(kernel: Dispatch) -> bool:
    if kernel.root is None:
        return False
    root = kernel.ops[kernel.root]
    return any(root.parallel) and len(root.levels["distribution"]) == len(root.extents)


class KernelSpace:
    def __init__(self, cpu: Cpu, kernel: Dispatch, source: str, flags: Sequence[str], dynamic_size: int) -> None:
        """`source` is the kernel's own module. `dynamic_size` stands for each extent that is not known."""
        assert kernel.root is not None
        self._cpu, self._kernel, self._source, self._flags = cpu, kernel, source, tuple(flags)
        self._at, self._root = kernel.root, kernel.ops[kernel.root]
        self._extents = tuple(extent or dynamic_size or 1 for extent in self._root.extents)
        self._seeder = Seeder(cpu, self._root, self._extents)
        self._windowed = self._root.slides
        # The other pipelines, such as that of mmt4d, have their vector tiles fixed by the layout.
        self._retiles = "DoubleTilingExpert" in kernel.translation_info or self._windowed
        self._hints: list[Tiles] = []

    def hint(self, winners: Sequence[Mapping[str, Any]]) -> None:
        """The knobs that won for relatives become seeds, the likeliest first."""
        configs = (self.restore(knobs) for knobs in winners)
        usable = (config for config in configs if config.workgroup and (self._retiles or not config.vector))
        self._hints = [self._fitted(config) for config in usable if len(config.workgroup) == len(self._extents)]

    def stock(self) -> list[Tiles]:
        return [DEFAULT]

    def first_guess(self) -> Tiles:
        """What the kernel gets before anything is measured: IREE's own choice, unless that is known to be poor."""
        poor = self._root.product or self._windowed or self._root.pattern.gathers
        return self._own_seeds()[0] if poor and self._retiles else DEFAULT

    def _own_seeds(self) -> list[Tiles]:
        seeds = [Tiles(workgroup, vector) for workgroup, vector in self._seeder.seeds()] if self._retiles else []
        stock = [Tiles(workgroup) for workgroup in self._seeder.workgroups(self._steps(DEFAULT))]
        return [self._fitted(config) for config in (*seeds[:4], *stock, *seeds[4:])]

    def seeds(self) -> list[Tiles]:
        first, *others = self._own_seeds()
        return list(dict.fromkeys([first, *self._hints, *others]))

    def _steps(self, config: Tiles) -> tuple[int, ...]:
        stock = self._root.levels.get("vector_common_parallel", (1,) * len(self._extents))
        return config.vector or tuple(max(1, size) for size in stock)

    def _fitted(self, config: Tiles) -> Tiles:
        """The nearest tiles that nest properly. Requests that mean the same come out equal."""
        vector = tuple(max(1, min(size, extent)) for size, extent in zip(config.vector, self._extents, strict=False))
        if self._windowed and vector:
            vector = tuple(size if loop in self._seeder.vector_loops else 1 for loop, size in enumerate(vector))
        steps = self._steps(replace(config, vector=vector))
        sizes = zip(self._extents, config.workgroup, steps, self._root.parallel, strict=True)
        workgroup = tuple(
            even_tile(extent, max(1, size), step, exact=self._windowed, loose=bool(vector)) if parallel else 0
            for extent, size, step, parallel in sizes
        )
        return Tiles(workgroup, vector)

    def neighbours(self, config: Tiles) -> list[Tiles]:
        moves = map(self._fitted, self._moves(config)) if config.workgroup else ()
        return [near for near in dict.fromkeys(moves) if near != config and self._fits_registers(near)]

    def _fits_registers(self, config: Tiles) -> bool:
        held = 1
        for size, parallel in zip(config.vector, self._root.parallel, strict=False):
            if self._root.product and not parallel and size > _MOST_UNROLL:
                return False
            held *= size if parallel or not self._root.product else 1
        vectors = self._cpu.registers if self._root.product else _MOST_VECTORS
        return held * self._root.element_bytes <= vectors * self._cpu.vector_bytes

    def _moves(self, config: Tiles) -> Iterator[Tiles]:
        """Those that tend to matter most come first."""

        def scaled(sizes: tuple[int, ...], factors: Mapping[int, float]) -> tuple[int, ...]:
            return tuple(round(size * factors.get(loop, 1)) for loop, size in enumerate(sizes))

        shared = [loop for loop, parallel in enumerate(self._root.parallel) if parallel and self._extents[loop] > 1]
        others = [replace(config, vector=vector) for vector in self._seeder.vectors()] if config.vector else []
        yield from others[:3]
        for factor in (2, 1 / 2):
            yield from (replace(config, workgroup=scaled(config.workgroup, {loop: factor})) for loop in shared)
            for loop in self._seeder.vector_loops if config.vector else ():
                yield replace(config, vector=scaled(config.vector, {loop: 1 / factor}))
        for larger, smaller in ((one, other) for one in shared for other in shared if one != other):
            yield replace(config, workgroup=scaled(config.workgroup, {larger: 3, smaller: 1 / 3}))
        yield from others[3:]
        for factor in (4, 1 / 4):
            yield from (replace(config, workgroup=scaled(config.workgroup, {loop: factor})) for loop in shared)

    def restore(self, knobs: Mapping[str, Any]) -> Tiles:
        return Tiles(tuple(knobs.get("workgroup", ())), tuple(knobs.get("vector", ())))

    def build(self, config: Tiles) -> Build:
        rules = () if config == DEFAULT else (replace(self.rule(config, LIFTED), lifted=True),)
        return Build(self._source, self._flags, rules)

    def rule(self, config: Tiles, step: str) -> DispatchEntry:
        kernel, root = self._kernel, self._root
        if config.vector:
            sizes = list(zip(config.vector, root.parallel, strict=True))
            levels = {"vector_common_parallel": tuple(size * parallel for size, parallel in sizes)}
            if not all(root.parallel):
                levels["vector_reduction"] = tuple(size * (not parallel) for size, parallel in sizes)
            others = [(at, self._like_root(op, config)) for at, op in enumerate(kernel.ops)]
        else:
            levels = {level: sizes for level, sizes in root.levels.items() if level != "cache_parallel"}
            others = [(at, op.lowering_config) for at, op in enumerate(kernel.ops)]
        return DispatchEntry(
            step,
            _spelled({**levels, "distribution": config.workgroup}),
            self._pipeline(config) if config.vector else kernel.translation_info,
            kernel.patterns,
            self._at,
            tuple((at, text) for at, text in others if text and at != self._at),
        )

    def _like_root(self, op: DispatchOp, config: Tiles) -> str | None:
        """The other passes of a softmax or a norm, over the same loops, get the root's sizes at their own levels."""
        if op.extents != self._root.extents or not op.levels or all(self._root.parallel):
            return None
        return _spelled(
            {
                level: tuple(size * bool(own) for size, own in zip(config.vector, sizes, strict=True))
                for level, sizes in op.levels.items()
                if level.startswith("vector")
            }
        )

    def _pipeline(self, config: Tiles) -> str:
        if self._seeder.direct:
            return stock_pipeline("ConvTileAndDecomposeExpert")
        if self._windowed:
            return own_pipeline(self._cpu, cache_parallel=False, cache_reduction=False, fold_unit_loops=True)
        sizes = zip(self._root.extents, config.workgroup, config.vector, strict=True)
        ragged = any(extent is None or extent % size or tile % size for extent, tile, size in sizes)
        return stock_pipeline("DoubleTilingExpert", peel=bool(self._root.product) or ragged)


def _spelled(levels: Mapping[str, Sequence[int]]) -> str:
    loops = [f"d{loop}" for loop in range(len(next(iter(levels.values()))))]
    return lowering_config(loops, **{level: dict(zip(loops, sizes, strict=True)) for level, sizes in levels.items()})
