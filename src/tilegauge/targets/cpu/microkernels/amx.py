"""Bytes and bf16 on Intel's AMX. Of its eight tile registers, four hold 32 x 32 sums, two the LHS and two the RHS.

A register has 16 rows of 64 bytes. One of the RHS holds 16 steps of the panel that the vector instructions read too, so
those take over for a few rows, and for all rows if Linux refuses the registers.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import ClassVar, Self

from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.sizes import typical
from tilegauge.ir.types import I8
from tilegauge.ir.writing.executable import Buffer
from tilegauge.targets.cpu.contraction import Block
from tilegauge.targets.cpu.microkernels.base import Tile
from tilegauge.targets.cpu.microkernels.dots import Bf16, Dots, Int8
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.tiling import Tiler

_ROWS, _ROW_BYTES = 16, 64  # of a register
_TILE = (2 * _ROWS, 2 * _ROWS)
_FIRST_LHS, _FIRST_RHS = 4, 6  # the registers after those of the sums
_FEW_ROWS = 4
_COST = 0.33  # of a vector's worth of products, in multiply-adds; measured on an Emerald Rapids Xeon
# What `ldtilecfg` reads: palette 1, then each register's bytes in a row, in 16 bits, and its rows.
_SHAPES = [1, *[0] * 15, *[_ROW_BYTES, 0] * 8, *[0] * 16, *[_ROWS] * 8, *[0] * 8]
# arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA), which gives 0 if the process may use the registers.
_REQUEST = "movl $$158, %eax; movl $$0x1023, %edi; movl $$18, %esi; syscall"


@dataclass(frozen=True)
class Amx(Dots):
    """Each workgroup asks for the registers, configures them on its thread, and releases them."""

    is_granted: bool | str = False  # the condition that Linux has said yes

    feature: ClassVar[str]
    product: ClassVar[str]  # the instruction on tiles
    counterpart: ClassVar[str]  # the one on vectors that takes the same operands
    takes_row_tails = True

    def applies(self) -> bool:
        cpu, instruction = self.cpu, self.best_instruction()
        has_tiles = cpu.may_use_amx and self.feature in cpu.features and cpu.vector_bytes == _ROW_BYTES
        has_vectors = instruction is not None and instruction.name == self.counterpart
        return has_tiles and has_vectors and typical(self.contraction.m) > _FEW_ROWS

    @property
    def name(self) -> str:
        return self.product

    @property
    def packs_rows(self) -> bool:
        """A register is loaded from rows that lie evenly apart, in whole, so each needs room after its end."""
        return True

    @cached_property
    def panels(self) -> Panels:
        return replace(super().panels, steps_at_once=_ROWS)

    @property
    def block_step(self) -> int:
        return 0

    @cached_property
    def tiler(self) -> Tiler:
        return replace(super().tiler, tiles=(_TILE,), rows_at_once=_ROWS, innermost=1, cost=_COST)

    def enter(self, block: Block) -> Self:
        if (self.config.vector_rows, self.config.vector_columns) != _TILE:
            raise TilegaugeError(f"{self.config}: the register tile of AMX is {_TILE[0]}x{_TILE[1]}")
        code, kernel = block.code, super().enter(block)
        shapes = code.stack_memory("tile_shapes", len(_SHAPES), I8)
        code.store(code.constant(str(_SHAPES), len(_SHAPES), I8), shapes, 0)
        is_granted = code.below(code.assembly_result(_REQUEST, "rax", ("rdi", "rsi", "rcx", "r11")), 1)
        code.branch(is_granted, partial(code.assembly, "ldtilecfg ($0)", shapes))
        return replace(kernel, is_granted=is_granted)

    def leave(self, block: Block) -> None:
        block.code.branch(self.is_granted, partial(block.code.assembly, "tilerelease"))

    def run_into(self, tile: Tile, target: Buffer) -> None:
        """Rows past the block's end have room among the packed rows. Their sums are never read."""
        code, rows = tile.code, tile.block.end_row - tile.row

        def on_tiles() -> None:
            code.branch(code.below(_ROWS, rows), *(partial(self._multiply, tile, target, high) for high in (2, 1)))

        def on_vectors() -> None:
            with code.loop(0, code.least(rows, tile.rows), _FEW_ROWS) as first:
                few = replace(tile, row=tile.row + first, rows=_FEW_ROWS)
                Dots.run_into(self, few, target.moved(first * self.panels.width))

        code.branch(code.both(self.is_granted, code.below(_FEW_ROWS, rows)), on_tiles, on_vectors)

    def _multiply(self, tile: Tile, target: Buffer, high: int) -> None:
        """Computes the sums of the tile's first `high` registers of rows."""
        code, panels, size = tile.code, self.panels, self.instruction.rhs.size_bytes
        cells = list(product(range(high), range(self.vectors(tile))))
        for down, across in cells:
            code.assembly(f"tilezero %tmm{2 * down + across}")
        with code.loop(0, self.packed_k // panels.group, _ROWS) as step:
            if tile.prefetch:
                tile.prefetch.write(code, step, _ROWS)
            for down, across in cells:
                lhs, rhs = f"%tmm{_FIRST_LHS + down}", f"%tmm{_FIRST_RHS + across}"
                if not across:
                    rows = self.packed_row(tile.block, tile.row + down * _ROWS).moved(step * panels.group)
                    code.assembly(f"tileloadd ($0,$1), {lhs}", rows, self.pitch * size)
                if not down:
                    columns = tile.panel.moved(step * panels.row_length + across * self.lanes * panels.group)
                    code.assembly(f"tileloadd ($0,$1), {rhs}", columns, panels.row_length * size)
                code.assembly(f"{self.product} {rhs}, {lhs}, %tmm{2 * down + across}")
        for down, across in cells:
            sums = target.moved(down * _ROWS * panels.width + across * self.lanes)
            code.assembly(f"tilestored %tmm{2 * down + across}, ($0,$1)", sums, panels.width * sums.dtype.size_bytes)


class AmxInt8(Amx, Int8):
    form = "amx_int8"
    feature = "amx-int8"
    product = "tdpbusd"
    counterpart = "vpdpbusd"


class AmxBf16(Amx, Bf16):
    form = "amx_bf16"
    feature = "amx-bf16"
    product = "tdpbf16ps"
    counterpart = "vdpbf16ps"
