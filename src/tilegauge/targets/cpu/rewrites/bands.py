"""A depthwise convolution with the convolutions beside it, in one dispatch. A workgroup takes a band of the image.

The images between them are several times as large as those at either end. Here only a few of their rows exist at a
time, in the cache of the core that makes them. The rows at which two bands meet are computed by both.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tilegauge.ir.access import Access
from tilegauge.ir.matching.match import CHAIN, Match
from tilegauge.ir.sizes import ceil_div, fixed, is_open, name_of, product, typical
from tilegauge.ir.types import F32
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index
from tilegauge.targets.channels import ChannelsLast
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Block, Contraction
from tilegauge.targets.cpu.copies import padded_image, with_padding_applied
from tilegauge.targets.cpu.driver import multiply
from tilegauge.targets.cpu.finisher import Finisher, epilogue_arguments
from tilegauge.targets.cpu.microkernels.fma import Packed
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.rewrites.stencil import Stencil, StencilBuffers
from tilegauge.targets.cpu.sharing import dispatch_cycles, workgroup_counts
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.cpu.tiling import Rated

_PASSED_BYTES_PER_CYCLE = 4  # of an image that one dispatch writes and the next reads
# Layers that stay apart can each be given a cheaper precision, so a small gain is not taken.
_WORTH_JOINING = 0.85  # times the cycles of the layers apart
_LEAST_PASSED_BYTES = 128 << 10


def _row_kernel(cpu: Cpu, match: Match) -> tuple[float, Packed]:
    """Returns the cycles of one row of a dense convolution's result, and the micro-kernel for that."""
    whole, across = Contraction.of(with_padding_applied(match)), match.loops.parallel[2]
    assert whole
    row = replace(whole, m_loops={across: whole.m_loops[across]})
    kernel = Packed(replace(cpu, threads=1), row, CpuConfig(Packed.form, "n"))
    cycles, config = kernel.tiler.in_cache()
    return cycles, replace(kernel, config=config)


def _within_row(access: Access, match: Match) -> Access:
    """Returns the access to memory that holds only one row of the image."""
    return Access({loop: stride for loop, stride in access.strides.items() if loop not in match.loops.parallel[:2]})


def _passed_bytes(links: Sequence[Match]) -> int:
    return sum(typical(link.result_type.size_bytes) for link in links[:-1])


def _is_dense(match: Match) -> bool:
    contraction = Contraction.of(match)
    if not contraction or not match.constant_weights or contraction.n_loop != match.loops.parallel[-1]:
        return False
    return tuple(contraction.m_loops) == match.loops.parallel[:3] and not contraction.batch_loops


def _is_pointwise(match: Match) -> bool:
    image, result = match.loops.lhs.type.shape, match.loops.result.type.shape
    is_unpadded = with_padding_applied(match) is match
    return _is_dense(match) and is_unpadded and (*result[:3], match.loops.depth) == image


def _feeds(maker: Match, reader: Match) -> bool:
    """Says whether the two take the image between them for the same pixels, each with its channels together."""
    result, image = maker.loops.result, reader.loops.lhs
    extents = dict(zip(result.loops, result.type.shape, strict=True))
    if maker.result.runs(extents) != [(result.type.elements, 1)] or result.type.shape[:3] != image.type.shape[:3]:
        return False
    return all(loop in dict(axis.terms) for loop, axis in zip(reader.loops.parallel[:3], image.axes, strict=False))


class Bands(Rewrite):
    """A workgroup takes `workgroup_rows` rows of one image of the result. `vector_rows` are the stencil's pixels."""

    name = "bands"

    def __init__(self, cpu: Cpu, match: Match) -> None:
        super().__init__(cpu, match)
        self._at = at = 0 if Stencil(cpu, match.links[0]).seeds() else 1
        self._before, self._middle, self._after = match.links[:at], match.links[at], match.links[at + 1 :]
        self._images, self._height = self._middle.loops.result.type.shape[:2]

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.op == CHAIN

    @classmethod
    def pays(cls, cpu: Cpu, links: Sequence[Match]) -> bool:
        """Says whether it applies to matches that each feed the next, and should be much faster than they are apart."""
        if not all(link.is_plain and link.loops.windowed and len(link.loops.parallel) >= 4 for link in links):
            return False
        if _passed_bytes(links) < _LEAST_PASSED_BYTES:
            return False
        moved = [ChannelsLast(link) for link in links]
        bands = cls(cpu, replace(links[-1], links=tuple(one.match for one in moved)))
        if len({bool(one.moves) for one in moved}) > 1 or not bands._applies():
            return False
        return bands.seeds()[0][0] <= _WORTH_JOINING * bands._cycles_apart()

    def _applies(self) -> bool:
        links, middle = self.match.links, self._middle
        types = [operand.type for link in links for operand in (link.loops.lhs, link.loops.rhs, link.loops.result)]
        if any(type.dtype != F32 or is_open(*type.shape[1:]) for type in types):
            return False
        if any(link.result_type.dtype != F32 for link in links) or not all(map(_feeds, links, links[1:])):
            return False
        windows = [axis.loop is None for axis in middle.loops.lhs.axes]
        is_2d = windows[:3] == [False, True, True] and not any(windows[3:])
        is_stencil = is_2d and middle.constant_weights and bool(Stencil(self.cpu, middle).seeds())
        has_ends = len(self._after) <= 1 and all(map(_is_dense, self._before)) and all(map(_is_pointwise, self._after))
        return is_stencil and has_ends and self._ring_bytes <= self.cpu.l2_bytes // 2

    @cached_property
    def _window(self) -> tuple[int, int, int]:
        """The stencil's stride and padding down the image, and the rows from its first tap to its last."""
        loops = self._middle.loops
        axis, down = loops.lhs.axes[1], loops.parallel[1]
        return dict(axis.terms)[down], axis.pad, fixed(axis.reach({**loops.extents, down: 1}))

    @property
    def _ring_bytes(self) -> int:
        return self._window[2] * fixed(product(self._middle.loops.lhs.type.shape[2:])) * F32.size_bytes

    @cached_property
    def _row_cycles(self) -> list[float]:
        """For each link, the cycles of one row of its result."""
        stencil = Stencil(self.cpu, self._middle).row_cycles
        return [stencil if link is self._middle else _row_kernel(self.cpu, link)[0] for link in self.match.links]

    def _cycles(self, rows: int) -> float:
        stride, _, span = self._window
        workgroups = typical(self._images) * math.ceil(fixed(self._height) / rows)
        cycles = rows * sum(self._row_cycles[self._at :]) + ((rows - 1) * stride + span) * sum(
            self._row_cycles[: self._at]
        )
        weights = sum(typical(link.loops.rhs.type.size_bytes) for link in self.match.links)
        cold = (weights + self._ring_bytes) / self.cpu.chip.memory_share(min(workgroups, self.cpu.threads))
        return dispatch_cycles(self.cpu, workgroups, cycles + cold)

    def _cycles_apart(self) -> float:
        links, threads = self.match.links, self.cpu.threads
        rows = [typical(product(link.loops.result.type.shape[:2])) for link in links]
        passing = _passed_bytes(links) / _PASSED_BYTES_PER_CYCLE
        work = [count * cycles for count, cycles in zip(rows, self._row_cycles, strict=True)]
        return passing / threads + sum(dispatch_cycles(self.cpu, threads, cycles / threads) for cycles in work)

    def seeds(self) -> list[Rated]:
        height, images = fixed(self._height), typical(self._images)
        sizes = {math.ceil(height / math.ceil(count / images)) for count in workgroup_counts(self.cpu)}
        cycles, rows = min((self._cycles(rows), rows) for rows in sizes)
        stencil = Stencil(self.cpu, self._middle).seeds()[0][1]
        return [(cycles, replace(stencil, form=self.name, workgroup_rows=rows, workgroup_columns=0))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        sizes = math.ceil(config.workgroup_rows / 2), min(2 * config.workgroup_rows, fixed(self._height))
        return [replace(config, workgroup_rows=rows) for rows in sizes]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        links, middle, first = self.match.links, self._middle, self.match.links[0]
        kernels = [_row_kernel(self.cpu, link)[1] for link in (*self._before, *self._after)]
        own = replace(middle, result=_within_row(middle.result, middle)) if self._after else middle
        stencil = Stencil(self.cpu, own)
        operands = {number: arguments[number] for link in links for number in epilogue_arguments(link)}
        operands[first.lhs.argument] = arguments[first.lhs.argument]
        if self._before:
            operands[first.lhs.argument] = padded_image(fn, self.cpu, first, arguments)
        operands |= {kernel.contraction.rhs.argument: kernel.panels.packed(fn, arguments) for kernel in kernels}
        assert middle.rhs
        operands[middle.rhs.argument] = stencil.packed_weights(fn, arguments)

        height, bands = self._height, ceil_div(self._height, config.workgroup_rows)
        code = Executable([value.type for value in operands.values()], [self.match.result_type], self._images * bands)
        buffers = dict(zip(operands, code.inputs, strict=True))
        image, top = code.workgroup // bands, code.workgroup % bands * config.workgroup_rows
        (stride, pad, span), (_, rows_above, *row_shape) = self._window, middle.loops.lhs.type.shape
        source, result = buffers[first.lhs.argument], code.outputs[0]
        if self._before:
            source = code.workgroup_memory("ring", span * product(row_shape), F32)
        if self._after:
            result = code.workgroup_memory("row", product(middle.loops.result.type.shape[2:]), F32)

        with code.loop(top, code.least(top + config.workgroup_rows, height)) as row:
            if self._before:
                kept = code.least(row - top, 1) * max(0, span - stride)
                start, end = (code.most(row * stride + (at - pad), 0) for at in (kept, span))
                with code.loop(start, code.least(end, rows_above)) as above:
                    slot = source.moved(above % span * product(row_shape))
                    _multiply_row(code, kernels[0], buffers, image * rows_above + above, result=slot)
            finisher = Finisher(code, own, stencil.along, buffers, result)
            ring = span if self._before else 0
            stencil.write_row(
                code,
                StencilBuffers(source, buffers[middle.rhs.argument], finisher, ring),
                image * height + row,
                config.vector_rows,
            )
            if self._after:
                _multiply_row(code, kernels[-1], buffers, image * height + row, lhs=result)
        name = f"bands_{name_of(middle.loops.result.type.shape)}"
        return fn.dispatch(name, code, list(operands.values()), self.match.flops)[0]


def _multiply_row(
    code: Executable,
    kernel: Packed,
    buffers: Mapping[int, Buffer],
    row: Index,
    lhs: Buffer | None = None,
    result: Buffer | None = None,
) -> None:
    """Computes a row, as counted through all the images. `lhs` and `result` stand for one row of the match's own."""
    contraction, match = kernel.contraction, kernel.contraction.match
    if lhs:
        contraction = replace(contraction, lhs=replace(match.lhs, access=_within_row(match.lhs.access, match)))
    if result:
        match = replace(match, result=_within_row(match.result, match))
    rows = {loop: match.loops.extents[loop] for loop in match.loops.parallel[:2]}
    contraction = replace(contraction, match=match, batch_loops=rows)
    operands = lhs or buffers[match.lhs.argument], buffers[contraction.rhs.argument]
    finisher, pixels = Finisher(code, match, contraction.n_loop, buffers, result), fixed(contraction.m)
    multiply(kernel, Block(code, contraction, operands, finisher, row, 0, pixels, pixels, 0, contraction.n), True)
