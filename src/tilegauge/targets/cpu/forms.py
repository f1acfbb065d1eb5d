"""Other ways to compute a model's ops. Whatever they do to the weights, the compiler does once, as it compiles."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from tilegauge.ir.contraction import accumulate
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.loops import Axis, Loops, Operand
from tilegauge.ir.matching import Match
from tilegauge.ir.types import DType
from tilegauge.targets.cpu import winograd
from tilegauge.targets.cpu.copies import Copier
from tilegauge.targets.cpu.model import lanes
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import inner
from tilegauge.targets.recast import accumulator

_MOST_TAPS = 49
_LARGEST_COPY_BYTES = 1 << 28
_SHORTEST_STRIP = 12  # pixels; register tiles fit a shorter row badly
_FEWEST_WINOGRAD_CHANNELS = 16


def forms(site: Match) -> list[str]:
    """Those that apply, the likeliest first.

    - packed: the weights lie in panels one register tile wide.
    - im2col, strips, winograd: likewise, after the image's windows are copied out whole, copied out along the width
      alone, or transformed.
    - stencil: each output is computed from its taps in one step, in vectors along the channels.
    """
    loops = site.loops
    if site.kind == "matmul":
        along = loops.parallel[-1]
        return (
            ["packed"] if along not in loops.lhs.loops and not loops.rhs.windowed and loops.extents[along] > 1 else []
        )
    if site.kind != "conv":
        return ["stencil"] if loops.depth <= _MOST_TAPS else []
    if _is_pointwise(site):
        return ["packed"]
    found = ["winograd"] * (winograd.applies(loops) and loops.extents["c"] >= _FEWEST_WINOGRAD_CHANNELS)
    found += ["strips"] * (loops.extents["w"] >= _SHORTEST_STRIP and loops.extents["y"] > 1)
    copied_bytes = loops.size("bhwyxc") * accumulator(loops).size_bytes
    return found + ["im2col"] * (copied_bytes <= _LARGEST_COPY_BYTES)


def _is_pointwise(site: Match) -> bool:
    loops = site.loops
    return loops.size("yx") == 1 and not site.padding and loops.lhs.type.shape[:3] == loops.result.type.shape[:3]


class FormWriter:
    def __init__(self, site: Match, cpu: Cpu) -> None:
        self._site, self._cpu, self._loops = site, cpu, site.loops
        self._fn = fn = Function(site.arguments)
        self._sum = accumulator(self._loops)
        # IREE folds only what is not yet a kernel into constants, and fuses only that with the ops that follow.
        self._apart, self._loose = Copier(fn, cpu), Copier(fn, cpu, kernels=False)

    def write(self, form: str) -> str:
        fn, site, loops = self._fn, self._site, self._loops
        lhs, rhs, *start = fn.arguments
        if site.kind == "matmul":
            total = self._product(loops.simplified(), lhs, rhs, loops)
        else:
            lhs = self._channels_last(lhs)
            if site.kind in ("conv", "depthwise"):
                order = [site.filter_layout.index(name) for name in "hwcf" if name in site.filter_layout]
                rhs = fn.transpose(rhs, order)
            total = getattr(self, f"_{form}")(lhs, rhs)
        total = self._finished(total, start[0] if start else None)
        if site.image_layout == "nchw":
            total = fn.move_channels_first(total)
        return fn.text(total)

    def _channels_last(self, image: Value) -> Value:
        return self._fn.move_channels_last(image) if self._site.image_layout == "nchw" else image

    def _finished(self, total: Value, start: Value | None) -> Value:
        fn, result = self._fn, self._loops.result
        if start is None:
            return self._loose.widen(total, result.dtype)
        added = Operand.over(result.dtype, self._loops.extents, "f") if self._site.bias else result

        def body(x: str, y: str, _: str) -> str:
            return fn.convert(
                fn.arithmetic("add", x, fn.convert(y, result.dtype, self._sum), self._sum), self._sum, result.dtype
            )

        start = start if self._site.bias else self._channels_last(start)
        return fn.generic(
            "finished", result.loops, [(total, result), (start, added), (fn.empty(result.type), result)], body
        )

    def _product(self, loops: Loops, lhs: Value, rhs: Value, shaped: Loops | None = None) -> Value:
        """With the weights in panels along the last loop. The result is shaped as `shaped`'s, or else the site's."""
        fn, along = self._fn, loops.parallel[-1]
        lhs = self._loose.widen(fn.regroup(lhs, loops.lhs.type.shape), self._sum)
        rhs = self._loose.widen(fn.regroup(rhs, loops.rhs.type.shape), self._sum)
        shape = (shaped or self._loops).result.type.shape
        columns, width = loops.extents[along], 2 * lanes(self._cpu, loops)
        position = loops.rhs.loops.index(along)
        order = sorted(
            range(len(loops.rhs.axes)), key=lambda at: (loops.rhs.loops[at] in loops.reductions, at == position)
        )
        if columns < 2 * width:
            # So few lie close enough together as they are.
            order.append(order.pop(order.index(position)))
            tiled = replace(loops, rhs=replace(loops.rhs, axes=tuple(loops.rhs.axes[at] for at in order)))
            start = fn.zeros(replace(loops.result.type, dtype=self._sum))
            return fn.regroup(accumulate(fn, tiled, lhs, fn.transpose(rhs, order), start), shape)
        parallel = {loop: loops.extents[loop] for loop in loops.parallel} | {
            along: -(-columns // width),
            inner(along): width,
        }
        extents = parallel | {loop: loops.extents[loop] for loop in loops.reductions}
        panels = Operand.over(self._sum, extents, [*(loops.rhs.loops[at] for at in order), inner(along)])
        tiled = Loops(extents, loops.lhs, panels, Operand.over(self._sum, extents, parallel))
        rhs = fn.pack(rhs, order, position, width)

        def product() -> Value:
            return accumulate(fn, tiled, lhs, rhs, fn.zeros(tiled.result.type))

        def trimmed() -> Value:
            return fn.unpack(product(), loops.result.type.shape, {len(loops.parallel) - 1: width})

        # Left to IREE, cutting off the last panel's padding would be a pass through memory of its own.
        total = fn.kernel("result", trimmed) if columns % width else product()
        if self._site.kind == "conv" and self._loops.size("yx") == 1 and not _is_pointwise(self._site):
            # A shortcut, whose result is added to another product's. Fused, that one would have to take its panels.
            return fn.reshape(total, shape)
        return fn.regroup(fn.regroup(total, loops.result.type.shape), shape)

    def _packed(self, image: Value, filters: Value) -> Value:
        # The pixels keep their own loops, or the reshape would keep IREE from fusing the product with what follows.
        extents = {loop: self._loops.extents[loop] for loop in "bhwf"} | {"k": self._loops.depth}
        return self._product(Loops.over(self._sum, extents, "bhwk", "kf", "bhwf"), image, filters)

    def _pixel(self, image: Value, indices: list[str], dtype: DType) -> str:
        padding = self._site.padding
        pads = {at: self._loops.lhs.axes[at].pad for at in (1, 2)} if padding else {}
        outside = self._fn.scalar("outside", f"arith.constant {padding.value}") if padding else None
        outside = outside and self._fn.convert(outside, image.type.dtype, dtype)
        return self._loose.read(image, indices, pads, dtype, outside)

    def _copied(self, image: Value, extents: Mapping[str, int], axes: tuple[Axis, ...]) -> Value:
        def element(at: Mapping[str, str]) -> str:
            return self._pixel(image, [self._apart.position(axis, at) for axis in axes], self._sum)

        return self._apart.compute("windows", extents, self._sum, element, vectors=1)

    def _im2col(self, image: Value, filters: Value) -> Value:
        loops = self._loops
        return self._packed(
            self._copied(image, {loop: loops.extents[loop] for loop in "bhwyxc"}, loops.lhs.axes), filters
        )

    def _strips(self, image: Value, filters: Value) -> Value:
        loops = self._loops
        images, rows, columns, channels = loops.lhs.axes
        sizes = {**loops.extents, "row": rows.reach(loops.extents), "k": loops.size("xc")}
        axes = images, replace(rows, terms=(("row", 1),)), columns, channels
        strips = self._copied(image, {loop: sizes[loop] for loop in ("b", "row", "w", "x", "c")}, axes)
        read = images, Axis(sizes["row"], rows.terms), *Operand.over(self._sum, sizes, "wk").axes
        product = Loops(
            {loop: sizes[loop] for loop in "bhwfyk"},
            Operand(self._sum, read),
            Operand.over(self._sum, sizes, "ykf"),
            Operand.over(self._sum, sizes, "bhwf"),
        )
        return self._product(product, strips, filters)

    def _winograd(self, image: Value, filters: Value) -> Value:
        # Without the bias, and in the sums' type: `_finished` sees to both.
        loops = replace(self._loops, result=replace(self._loops.result, dtype=self._sum))
        apart, loose = (winograd.Transforms(self._fn, copier, loops) for copier in (self._apart, self._loose))
        product = winograd.product_loops(loops)
        lhs = self._fn.reshape(apart.image(image), product.lhs.type.shape)
        return loose.result(self._product(product, lhs, loose.constant_filters(filters), product), None)

    def _stencil(self, image: Value, filters: Value) -> Value:
        fn, site, loops = self._fn, self._site, self._loops

        def tap(at: Mapping[str, str], y: int, x: int) -> str:
            at = {**at, "y": fn.constant(y), "x": fn.constant(x)}
            pixel = self._pixel(image, [self._loose.position(axis, at) for axis in loops.lhs.axes], self._sum)
            if site.kind != "depthwise":
                return pixel
            return fn.arithmetic(
                "mul", pixel, self._loose.read(filters, [at[loop] for loop in "yxf"], {}, self._sum), self._sum
            )

        def element(at: Mapping[str, str]) -> str:
            terms = [tap(at, y, x) for y in range(loops.extents["y"]) for x in range(loops.extents["x"])]
            if site.kind != "depthwise":
                terms.append(
                    fn.convert(fn.scalar("start", f"arith.constant {site.fill}"), loops.result.dtype, self._sum)
                )
            op = "maximum" if site.kind == "max" else "add"
            return reduce(lambda total, term: fn.arithmetic(op, total, term, self._sum), terms)

        # IREE takes a pooling that is left to it for cheap, and does it again in each kernel that reads its result.
        copier = self._loose if site.kind == "depthwise" else self._apart
        return copier.compute("stencil", {loop: loops.extents[loop] for loop in "bhwf"}, self._sum, element, vectors=1)
