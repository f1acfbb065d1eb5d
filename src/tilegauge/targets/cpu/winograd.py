"""Winograd's F(2x2, 3x3): 16 multiplications for each 2x2 tile of output, where the plain convolution takes 36.

Its transforms only add, subtract and halve, so small integers still come out exact. The larger variants, which
divide by 3, would not pass the exact check.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from tilegauge.ir.contraction import accumulate, finish_element
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.loops import Loops
from tilegauge.ir.types import F32
from tilegauge.targets.cpu.copies import Copier

# Along one dimension, point p of a transformed tile is input[FIRST[p]] + SIGN[p] * input[SECOND[p]].
_FIRST, _SECOND, _SIGN = (0, 1, 2, 1), (2, 2, 1, 3), (-1, 1, -1, -1)
# Point p of a transformed filter is the sum over taps y of WEIGHT[y][p] * filter[y].
_WEIGHT = ((1, 0.5, 0.5, 0), (0, 0.5, -0.5, 0), (0, 0.5, 0.5, 1))
# IREE loads all that a step needs before it adds any of it, so wider steps spill.
_VECTORS = 2


def applies(loops: Loops) -> bool:
    """To dense channels-last convolutions of floats, with 3x3 filters and neither stride nor dilation."""
    windows = [axis.terms for axis in loops.lhs.axes[1:3]]
    dense = len(loops.parallel) == 4 and len(loops.reductions) == 3 and loops.lhs.dtype.is_float
    return dense and all(
        [(loops.extents[loop], step) for loop, step in terms[1:]] == [(3, 1)] and terms[0][1] == 1 for terms in windows
    )


def _tiles(loops: Loops) -> dict[str, int]:
    images, height, width, _ = loops.result.type.shape
    return {"image": images, "down": -(-height // 2), "right": -(-width // 2)}


def product_loops(loops: Loops) -> Loops:
    """A matmul for each of the 16 points of a transformed tile."""
    tiles = _tiles(loops)
    channels, filters = loops.rhs.type.shape[2:]
    extents = {"point": 16, "tile": tiles["image"] * tiles["down"] * tiles["right"], "f": filters, "c": channels}
    return Loops.over(F32, extents, *(["point", *loops] for loops in (("tile", "c"), "cf", ("tile", "f")))).simplified()


class Transforms:
    """Each is one pass, in vectors along the channels."""

    def __init__(self, fn: Function, copier: Copier, loops: Loops) -> None:
        self._fn, self._copier, self._loops = fn, copier, loops
        self._add, self._mul = (partial(fn.arithmetic, op, dtype=F32) for op in ("add", "mul"))

    def _pick(self, table: Sequence[float], at: str, is_index: bool = False) -> str:
        """`table[at]`, without a load."""
        fn, dtype = self._fn, None if is_index else F32
        picked = fn.constant(table[0], dtype)
        for position, value in enumerate(table):
            if value != table[0]:
                here = fn.index("cmpi eq,", at, fn.constant(position))
                picked = fn.scalar(
                    "picked", f"arith.select {here}, {fn.constant(value, dtype)}, {picked} : {dtype or 'index'}"
                )
        return picked

    def image(self, image: Value) -> Value:
        fn, axes = self._fn, self._loops.lhs.axes
        # A row of tiles is written as 16 unbroken runs, while its four rows of pixels stay in the cache.
        extents = {"image": 0, "down": 0, "p": 4, "q": 4, **_tiles(self._loops), "c": axes[3].extent}

        def pair(tile: str, point: str, read: Callable[[str], str]) -> str:
            corner = fn.index("muli", tile, fn.constant(2))
            first, second = (
                read(fn.index("addi", corner, self._pick(table, point, True))) for table in (_FIRST, _SECOND)
            )
            return self._add(first, self._mul(self._pick(_SIGN, point), second))

        def element(at: Mapping[str, str]) -> str:
            def pixel(row: str, column: str) -> str:
                return self._copier.read(
                    image, [at["image"], row, column, at["c"]], {1: axes[1].pad, 2: axes[2].pad}, F32
                )

            return pair(at["down"], at["p"], lambda row: pair(at["right"], at["q"], partial(pixel, row)))

        return self._copier.compute(
            "winograd_image", extents, F32, element, _VECTORS, ["p", "q", "image", "down", "right", "c"]
        )

    def filters(self, filters: Value) -> Value:
        fn = self._fn
        extents = {"c": filters.type.shape[2], "p": 4, "q": 4, "f": filters.type.shape[3]}

        def weighted(point: str, read: Callable[[str], str]) -> str:
            terms = (
                self._mul(self._pick(weights, point), read(fn.constant(tap))) for tap, weights in enumerate(_WEIGHT)
            )
            return reduce(self._add, terms)

        def element(at: Mapping[str, str]) -> str:
            def tap(y: str, x: str) -> str:
                return self._copier.read(filters, [y, x, at["c"], at["f"]], {}, F32)

            return weighted(at["p"], lambda y: weighted(at["q"], partial(tap, y)))

        return self._copier.compute("winograd_filters", extents, F32, element, _VECTORS, ["p", "q", "c", "f"])

    def constant_filters(self, filters: Value) -> Value:
        """As a small matmul. IREE's own tiles, which are all that it has while it folds constants, suit that better."""
        fn = self._fn
        extents = {"point": 16, "weight": filters.type.elements // 9, "tap": 9}
        loops = Loops.over(F32, extents, ("point", "tap"), ("tap", "weight"), ("point", "weight"))
        table = [[y[p] * x[q] for y in _WEIGHT for x in _WEIGHT] for p in range(4) for q in range(4)]
        taps = fn.regroup(self._copier.widen(filters, F32), loops.rhs.type.shape)
        points = accumulate(fn, loops, fn.table(table, F32), taps, fn.zeros(loops.result.type))
        return fn.regroup(points, (16, *filters.type.shape[2:]))

    def result(self, products: Value, bias: Value | None) -> Value:
        """Along one dimension, the two outputs of a tile are m0 + (m1 + m2) and m1 - (m2 + m3)."""
        fn, loops = self._fn, self._loops
        images, rows, columns, filters = loops.parallel
        products = fn.reshape(products, (4, 4, *_tiles(loops).values(), loops.extents[filters]))

        def output(pixel: str, read: Callable[[str, str], str]) -> str:
            tile, odd = fn.index("shrui", pixel, fn.constant(1)), fn.index("andi", pixel, fn.constant(1))
            first, second, third = (read(fn.index("addi", odd, fn.constant(offset)), tile) for offset in range(3))
            return self._add(first, self._mul(self._pick((1, -1), odd), self._add(second, third)))

        def element(at: Mapping[str, str]) -> str:
            def point(p: str, down: str, q: str, right: str) -> str:
                return self._copier.read(products, [p, q, at[images], down, right, at[filters]], {}, F32)

            total = output(at[rows], lambda p, down: output(at[columns], partial(point, p, down)))
            offset = self._copier.read(bias, [at[filters]], {}, bias.type.dtype) if bias else None
            return finish_element(fn, loops, total, F32, offset)

        extents = {loop: loops.extents[loop] for loop in loops.parallel}
        return self._copier.compute("winograd_result", extents, loops.result.dtype, element, _VECTORS)
