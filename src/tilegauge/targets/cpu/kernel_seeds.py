"""Where to start with a kernel's tiles, from its loops and the machine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.ir.dispatch import DispatchOp
from tilegauge.targets.cpu.model import register_tiles
from tilegauge.targets.cpu.nest import Nest
from tilegauge.targets.cpu.space import is_channels_last_convolution
from tilegauge.targets.cpu.target import Cpu

Sizes = tuple[int, ...]

_REGISTER_TILES_TRIED = 5
_UNROLL = 4
# A kernel ends when its last workgroup does, so each thread gets several.
_WORKGROUPS_PER_THREAD = 8


class Seeder:
    """Loops are known by their position."""

    def __init__(self, cpu: Cpu, root: DispatchOp, extents: Sizes) -> None:
        self._cpu, self._root, self._extents = cpu, root, extents
        self._lanes = cpu.vector_bytes // root.element_bytes
        self._parallel = [loop for loop, parallel in enumerate(root.parallel) if parallel]
        self._wanted = _WORKGROUPS_PER_THREAD * cpu.threads if cpu.threads > 1 else 1
        self._nest = None
        if (product := root.product) and product.parallel:
            sized = replace(product, extents=dict(zip(product.extents, extents, strict=True)))
            self._nest = Nest(sized, product.parallel[-1])
        self.pools = root.slides and not root.product
        # Whether it goes through IREE's convolution pipeline, which alone fills registers from rows a stride apart.
        self.direct = self.pools or bool(root.product and is_channels_last_convolution(root.product))

    @property
    def vector_loops(self) -> list[int]:
        """Those whose vector tile may be over 1."""
        if nest := self._nest:
            last = nest.unrolled or nest.loops.reductions[-1]
            return [_position(loop) for loop in (last, nest.across, nest.along) if loop]
        return list(dict.fromkeys([*self._root.fastest, *self._parallel[:-3:-1]]))

    def _sizes(self, chosen: Mapping[int, int]) -> Sizes:
        return tuple(min(chosen.get(loop, 1), extent) for loop, extent in enumerate(self._extents))

    def vectors(self) -> list[Sizes]:
        """The likeliest first."""
        tiles = self._register_tiles(self._nest) if self._nest else self._plain_tiles()
        return list(dict.fromkeys(map(self._sizes, tiles)))

    def _register_tiles(self, nest: Nest) -> Iterator[dict[int, int]]:
        strided = nest.across and nest.loops.lhs.step(nest.across) > 1 and not self.direct
        unrolled, *_ = self.vector_loops
        depth = self._extents[unrolled]
        unroll = 1 if nest.elementwise else next((n for n in (_UNROLL, 3, 2, 5, 7) if depth % n == 0), _UNROLL)
        tiles = register_tiles(self._cpu, nest, 1 if strided else self._cpu.registers, padded=False)
        for rows, columns in tiles[:_REGISTER_TILES_TRIED]:
            across = {_position(nest.across): rows} if nest.across else {}
            yield {unrolled: unroll, **across, _position(nest.along): columns}

    def _plain_tiles(self) -> Iterator[dict[int, int]]:
        lanes, (along, *others) = self._lanes, self._root.fastest or self._parallel[-1:]
        if others and not self.pools:
            # A transposition, or a sum along the rows.
            for rows, vectors in ((lanes, 1), (lanes // 2, 2), (1, 4), (lanes, 2), (2, 4), (1, 1)):
                yield {along: rows, others[0]: vectors * lanes}
            return
        # A step that divides the row leaves no ragged end.
        extent = self._extents[along]
        counts = sorted((4, 2, 8, 3, 6, 1), key=lambda count: extent % min(extent, count * lanes) > 0)
        yield from ({along: count * lanes} for count in counts)
        if extent < lanes:
            yield {}

    def seeds(self) -> list[tuple[Sizes, Sizes]]:
        """Workgroup and vector tiles: the best vector tile under each way of sharing out, then the others."""
        best, *others = self.vectors()
        first = [(workgroup, best) for workgroup in self.workgroups(best)]
        return [*first, *((self.workgroups(vector)[0], vector) for vector in others)]

    def workgroups(self, vector: Sizes) -> list[Sizes]:
        if not (nest := self._nest):
            # Whole rows. The fewest that keep all threads busy cost least to hand out.
            whole = {loop: self._extents[loop] for loop in self._parallel}
            return [
                self._shared_out(whole, vector, self._parallel, count) for count in (self._wanted, self._cpu.threads)
            ]
        wide, tall = nest.wide.loops, nest.tall.loops
        rows = [_position(loop) for loop in nest.loops.parallel if loop not in wide]
        columns = [_position(loop) for loop in nest.loops.parallel if loop in wide and loop not in tall]
        columns = columns or [_position(nest.along)]
        # How many rows or columns of an operand, each as long as a sum, fill half of the L2 cache.
        resident = max(1, self._cpu.l2_bytes // 2 // (nest.loops.depth * self._root.element_bytes))
        every = math.prod(self._extents)
        # Either the columns stay in the cache while rows stream past, or one panel of them meets all rows that fit.
        block = self._shared_out(self._spread(rows, every) | self._spread(columns, resident), vector, rows + columns)
        panel = self._shared_out(
            self._spread(rows, 4 * resident) | {loop: vector[loop] for loop in columns}, vector, rows
        )
        fits = math.prod(self._extents[loop] for loop in columns) <= resident
        return [block, panel] if fits else [panel, block]

    def _spread(self, loops: Sequence[int], count: int) -> dict[int, int]:
        """From the innermost loop out."""
        tiles = {}
        for loop in reversed(loops):
            tiles[loop] = max(1, min(count, self._extents[loop]))
            count //= self._extents[loop]
        return tiles

    def _shared_out(self, tiles: Mapping[int, int], vector: Sizes, order: Sequence[int], wanted: int = 0) -> Sizes:
        """Cuts the loops of `order`, one after the other, until there are enough workgroups."""
        sizes = list(self._sizes(tiles))
        for loop in order:
            count = math.prod(-(-self._extents[other] // sizes[other]) for other in self._parallel)
            sizes[loop] = max(vector[loop], math.ceil(sizes[loop] / math.ceil((wanted or self._wanted) / count)))
        return tuple(sizes)


def _position(loop: str) -> int:
    return int(loop[1:])
