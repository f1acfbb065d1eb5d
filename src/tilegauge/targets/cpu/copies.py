"""The copies that come before a product: padding, im2col, widening and packing."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from tilegauge.compiler.build import SpecEntry
from tilegauge.ir.emit import Function, Value
from tilegauge.ir.loops import Axis, Operand
from tilegauge.ir.types import DType
from tilegauge.targets.cpu.pipelines import lowering_config, stock_pipeline
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import inner

_COPIED_VECTORS = 8
_WORKGROUPS_PER_THREAD = 8
# Packing reads this many rows side by side: few enough for a hardware prefetcher to follow them all.
_PACKED_ROWS = 16


def _own_loops(shape: Sequence[int]) -> dict[str, int]:
    return {f"i{index}": extent for index, extent in enumerate(shape)}


class Copier:
    """Writes copies into a function, and collects the rules that tile them."""

    def __init__(self, fn: Function, cpu: Cpu, kernels: bool = True) -> None:
        """Without `kernels`, IREE decides what each copy is fused with."""
        self._fn, self._cpu, self._kernels = fn, cpu, kernels
        self.rules: list[SpecEntry] = []

    def widen(self, value: Value, dtype: DType) -> Value:
        if value.type.dtype == dtype:
            return value
        fn, extents = self._fn, _own_loops(value.type.shape)
        both = Operand.over(dtype, extents, extents)
        operands = [(value, both), (fn.empty(both.type), both)]
        return fn.generic("widened", list(extents), operands, lambda x, _: fn.convert(x, value.type.dtype, dtype))

    def pad(self, value: Value, operand: Operand, dtype: DType) -> Value:
        """The operand with its padding, in `dtype` where that comes free."""
        if operand.axes[-1].pad:
            return self._fn.pad(value, operand)
        extents = _own_loops(operand.with_padding_applied().type.shape)
        axes = tuple(replace(axis, terms=((loop, 1),)) for loop, axis in zip(extents, operand.axes, strict=True))
        return self._gather("pad", value, axes, extents, dtype)

    def im2col(self, value: Value, operand: Operand, copied: Operand) -> Value:
        """Pads on the way, unless the padding would fall inside the vectors."""
        if operand.axes[-1].pad:
            value, operand = self._fn.pad(value, operand), operand.with_padding_applied()
        extents = dict(zip(copied.loops, copied.type.shape, strict=True))
        return self._gather("im2col", value, operand.axes, extents, copied.dtype)

    def _gather(self, step: str, value: Value, axes: Sequence[Axis], extents: Mapping[str, int], dtype: DType) -> Value:
        """One pass that writes each element once. IREE's own padding first clears the whole buffer."""
        pads = {number: axis.pad for number, axis in enumerate(axes) if axis.pad}
        return self.compute(
            step,
            extents,
            dtype,
            lambda at: self.read(value, [self.position(axis, at) for axis in axes], pads, dtype),
            _COPIED_VECTORS,
        )

    def position(self, axis: Axis, at: Mapping[str, str]) -> str:
        fn = self._fn
        terms = (at[loop] if by == 1 else fn.index("muli", at[loop], fn.constant(by)) for loop, by in axis.terms)
        return reduce(partial(fn.index, "addi"), terms)

    def read(
        self, value: Value, indices: Sequence[str], pads: Mapping[int, int], dtype: DType, outside: str | None = None
    ) -> str:
        """One element. Along the dimensions in `pads`, the index counts from the padding, which is `outside` or 0."""
        fn, indices, tests = self._fn, list(indices), []
        for dimension, pad in pads.items():
            # Unsigned, so that a position before the start is past the end too.
            shifted = fn.index("subi", indices[dimension], fn.constant(pad))
            indices[dimension] = fn.index("minui", shifted, fn.constant(value.type.shape[dimension] - 1))
            tests.append(fn.index("cmpi eq,", shifted, indices[dimension]))
        element = fn.scalar("element", f"tensor.extract {value.name}[{', '.join(indices)}] : {value.type}")
        element = fn.convert(element, value.type.dtype, dtype)
        if not tests:
            return element
        inside = reduce(lambda one, other: fn.scalar("inside", f"arith.andi {one}, {other} : i1"), tests)
        return fn.scalar("element", f"arith.select {inside}, {element}, {outside or fn.constant(0, dtype)} : {dtype}")

    def compute(
        self,
        step: str,
        extents: Mapping[str, int],
        dtype: DType,
        element: Callable[[Mapping[str, str]], str],
        vectors: int,
        order: Sequence[str] | None = None,
    ) -> Value:
        """A kernel that makes each element from its loops' counters, `vectors` at a time along the last loop.

        `order` is that of the result's axes, where it is not the loops' own.
        """
        fn, written = self._fn, Operand.over(dtype, extents, order or extents)
        *outer, last = extents
        width = min(extents[last], vectors * self._cpu.vector_bytes // dtype.size_bytes)
        vector = dict.fromkeys(outer, 1) | {last: width}
        tiles = lowering_config(list(extents), distribution=self._shares(extents), vector_common_parallel=vector)
        self.rules.append(SpecEntry(step, tiles, stock_pipeline("DoubleTilingExpert")))

        def body(_: str) -> str:
            return element({loop: fn.scalar(loop, f"linalg.index {at} : index") for at, loop in enumerate(extents)})

        def copied() -> Value:
            return fn.generic("copied", list(extents), [(fn.empty(written.type), written)], body, step)

        return fn.kernel(step, copied) if self._kernels else copied()

    def _shares(self, extents: Mapping[str, int]) -> dict[str, int]:
        """Splits the outermost loops until each thread has several workgroups to take."""
        wanted = _WORKGROUPS_PER_THREAD * self._cpu.threads
        tiles = {}
        for loop in list(extents)[:-1]:
            tiles[loop] = math.ceil(extents[loop] / wanted)
            if (wanted := wanted // extents[loop]) <= 1:
                break
        return tiles

    def pack(
        self, value: Value, operand: Operand, loop: str, tile: int, reductions: Sequence[str], dtype: DType
    ) -> tuple[Value, Operand]:
        """Lays the operand out in panels, `tile` iterations of `loop` wide, that run along the sums."""
        fn = self._fn
        position = operand.loops.index(loop)
        order = sorted(range(len(operand.axes)), key=lambda at: (operand.loops[at] in reductions, at == position))
        axes = [replace(axis, extent=-(-axis.extent // tile)) if axis.loop == loop else axis for axis in operand.axes]
        packed = Operand(dtype, (*(axes[at] for at in order), Axis(tile, ((inner(loop), 1),))))
        if value.type.dtype != dtype:
            # IREE fuses the two, and tiles them itself.
            return fn.pack(self.widen(value, dtype), order, position, tile), packed
        if not operand.contiguous_along(loop) or packed.loops[-2] not in reductions:
            return fn.pack(value, order, position, tile), packed
        # Left alone, IREE would walk down one panel at a time, and touch a new page for every few bytes.
        step = f"pack_{loop}"
        *outer, rows, _ = packed.loops
        shares = {name: 1 for name in outer if name != loop} | {rows: _PACKED_ROWS}
        tiles = lowering_config(
            packed.loops[:-1], distribution=shares, vector_common_parallel=dict.fromkeys(packed.loops, 1)
        )
        self.rules.append(SpecEntry(step, tiles, stock_pipeline("DataTiling", peel=False)))
        return fn.kernel("panels", lambda: fn.pack(value, order, position, tile, step)), packed
