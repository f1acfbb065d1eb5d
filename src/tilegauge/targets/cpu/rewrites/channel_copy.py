"""Joins or cuts images whose channels lie last, a pixel at a time. The layers around it then need no transposition."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tilegauge.ir.matching.match import CHANNEL_COPIES, Match
from tilegauge.ir.sizes import Size, least, product, typical
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Index, Length
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.copies import COPY_CYCLES
from tilegauge.targets.cpu.rewrites.base import Rewrite
from tilegauge.targets.cpu.sharing import share
from tilegauge.targets.cpu.tiling import Rated, even_tile


class ChannelCopy(Rewrite):
    """A workgroup's rows are pixels."""

    name = "channel_copy"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.op in CHANNEL_COPIES

    @property
    def _pixels(self) -> Size:
        return product(self.match.result_type.shape[:-1])

    def seeds(self) -> list[Rated]:
        channels = typical(self.match.result_type.shape[-1])
        cycles, each = share(self.cpu, self._pixels, channels / self.lanes * COPY_CYCLES)
        return [(cycles, CpuConfig(self.name, "c", 1, self.lanes, 1, each, channels))]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        pixels, each = max(1, typical(self._pixels)), config.workgroup_rows
        return [replace(config, workgroup_rows=even_tile(pixels, size, 1)) for size in (2 * each, each // 2)]

    def emit(self, fn: Function, arguments: Sequence[Value], config: CpuConfig) -> Value:
        match, room = self.match, self.match.result_type.shape[-1]
        code, first, end = self.executable(arguments, self._pixels, config)

        def copy(source: Buffer, target: Buffer, at: Index, count: Length) -> None:
            code.store(code.load(source, at, self.lanes, count), target, at, count)

        with code.loop(first, end) as pixel:
            target = code.outputs[0].moved(pixel * room)
            for piece, buffer in zip(arguments, code.inputs, strict=True):
                channels = piece.type.shape[-1]
                source = buffer.moved(pixel * channels + match.first_channel)
                code.in_vectors(least(channels, room), self.lanes, partial(copy, source, target))
                target = target.moved(channels)
        return fn.dispatch(f"{self.name}_{match.result_type.name}", code, arguments)[0]
