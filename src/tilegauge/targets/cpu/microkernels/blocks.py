"""Weights of a few bits that have a scale for each block along K. They are widened only in registers."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TypeAlias

from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Blocks, Match
from tilegauge.ir.sizes import fixed, fixed_shape, is_open, name_of, typical
from tilegauge.ir.types import F32, I8, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Buffer, Executable, Index, Vector
from tilegauge.targets.cpu.config import CpuConfig
from tilegauge.targets.cpu.contraction import Block
from tilegauge.targets.cpu.instructions import DotInstruction, code_instruction
from tilegauge.targets.cpu.microkernels.base import LINE_BYTES, MicroKernel, Sums, Tile
from tilegauge.targets.cpu.panels import Panels
from tilegauge.targets.cpu.tiling import Rated, Tiler

_WORD = I32.size_bytes
_LARGEST_BYTE = 127
_PREFETCH_BYTES = 2048  # ahead of the block that is read
_UNROLLED_WORDS = 4
_MOST_ROWS = 12
_SCALING = 3  # instructions for each block's sums
_ROUNDING_CYCLES = 25  # for a block of a row
_FRACTION_BITS = 23  # of an f32
_DECODED_IN_PLACE_BITS = 16  # of a word, so that one shift serves for all its codes
# Takes a place in the block, each vector's word there, the step within that word, and the sums. Returns the next sums.
Step: TypeAlias = Callable[[Index, Sequence[Vector], int, Sums], Sums]


class BlockPanels(Panels):
    """For each block, a panel has rows of `width` words, then the scales, and then the zero points if those differ.

    `runs` are the number of blocks and their size. One shift and one mask take a step's `group` codes out of a word,
    each into an equal share of it. Places count bytes.
    """

    @property
    def blocks(self) -> Blocks:
        assert self.contraction.match.blocks
        return self.contraction.match.blocks

    @property
    def sources(self) -> Sequence[Input]:
        return self.contraction.rhs, self.blocks.scale, self.blocks.zero_point

    @property
    def bits(self) -> int:
        return self.contraction.rhs.dtype.bits

    @property
    def codes_in_word(self) -> int:
        return I32.bits // self.bits

    @property
    def words(self) -> int:
        """The words of one column in one block."""
        return fixed(self.runs[1]) // self.codes_in_word

    @property
    def has_zero_points(self) -> bool:
        return any(stride != 0 for stride in self.blocks.zero_point.access.strides.values())

    @property
    def block_length(self) -> int:
        return self.width * (_WORD * (self.words + 1) + self.has_zero_points)

    @property
    def used_length(self) -> int:
        return fixed(self.runs[0]) * self.block_length

    @property
    def type(self) -> TensorType:
        return TensorType((self.count, self.length), I8)

    def word(self, code: Executable, block: Buffer, word: Index, first: int) -> Vector:
        """Reads a word of the columns from `first` on."""
        return code.bitcast(code.load(block, (word * self.width + first) * _WORD, self.lanes * _WORD), I32)

    def codes(self, code: Executable, word: Vector, step: int) -> Vector:
        """Returns a word with only the codes of one step."""
        mask = sum((1 << self.bits) - 1 << member * I32.bits // self.group for member in range(self.group))
        shifted = code.apply("arith.shrui", word, code.constant(str(step * self.bits), word.lanes, I32))
        return code.apply("arith.andi", shifted, code.constant(hex(mask), word.lanes, I32))

    def scales(self, code: Executable, block: Buffer, first: int) -> Vector:
        return code.apply("arith.bitcast", self.word(code, block, self.words, first), dtype=F32)

    def zero_points(self, code: Executable, block: Buffer, first: int) -> Vector:
        at = (self.words + 1) * self.width * _WORD + first
        return code.convert(code.load(block, at, self.lanes), F32, is_signed=False)

    def packed(self, fn: Function, arguments: Sequence[Value]) -> Value:
        """A workgroup makes one panel. The last column stands in for those past the end."""
        contraction, (blocks, size), tables = self.contraction, self.runs, self.sources
        operands = [arguments[table.argument] for table in tables]
        code = Executable([value.type for value in operands], [self.type], self.count)
        with code.loop(0, self.width) as within, code.loop(0, blocks) as block:
            column = code.least(code.workgroup * self.width + within, contraction.n - 1)
            start = code.workgroup * self.length + block * self.block_length

            def place(table: Input, member: Index = 0) -> Index:
                access, (outer, inner) = table.access, contraction.match.loops.reductions
                along_sum = block * access.stride(outer) + member * access.stride(inner)
                return column * access.stride(contraction.n_loop) + along_sum + access.offset

            def put(word: Index, bits: Vector) -> None:
                code.store(code.bitcast(bits, I8), code.outputs[0], start + (word * self.width + within) * _WORD)

            with code.loop(0, self.words) as word:
                members = (word * self.codes_in_word + at for at in range(self.codes_in_word))
                put(word, self._joined(code, [place(tables[0], member) for member in members]))
            put(self.words, code.load(code.inputs[1], place(tables[1]), 1))
            if self.has_zero_points:
                at = start + (self.words + 1) * self.width * _WORD + within
                code.store(code.load(code.inputs[2], place(tables[2]), 1), code.outputs[0], at)
        return fn.dispatch(f"panels_{name_of([blocks * size, contraction.n])}", code, operands, of_weights=True)[0]

    def _joined(self, code: Executable, places: Sequence[Index]) -> Vector:
        """Returns the word that holds the codes at these places of the dispatch's first operand."""
        word, in_byte = code.zeros(1, I32), I8.bits // self.bits
        for number, place in enumerate(places):
            byte = code.convert(code.load(code.inputs[0], place // in_byte, 1), I32, is_signed=False)
            bits = code.apply("arith.shrui", byte, code.as_vector(place % in_byte * self.bits))
            bits = code.apply("arith.andi", bits, code.as_vector((1 << self.bits) - 1))
            step, member = divmod(number, self.group)
            shift = code.as_vector(member * I32.bits // self.group + step * self.bits)
            word = code.apply("arith.ori", word, code.apply("arith.shli", bits, shift))
        return word


class _Blocked(MicroKernel):
    """Goes through the blocks along K, and adds each one's products to sums in f32."""

    form = "blocked"

    @classmethod
    def takes(cls, match: Match) -> bool:
        return match.blocks is not None

    @cached_property
    def byte_instruction(self) -> DotInstruction | None:
        """The instruction for rows that are rounded to bytes, where the model allows that and the CPU has one."""
        blocks = self.contraction.match.blocks
        return code_instruction(self.cpu, self.contraction.rhs.dtype.bits) if blocks and blocks.may_round else None

    def applies(self) -> bool:
        contraction, loops = self.contraction, self.contraction.match.loops
        if self.config.along != "n" or contraction.batches != 1 or is_open(*loops.rhs.type.shape):
            return False
        is_shared = not any(table.access.moves(loop) for table in self.panels.sources for loop in contraction.m_loops)
        runs = contraction.lhs.access.runs({loop: loops.extents[loop] for loop in loops.reductions})
        return is_shared and runs == [(contraction.k, 1)] and self._size % self.panels.codes_in_word == 0

    @cached_property
    def panels(self) -> BlockPanels:
        loops, group = self.contraction.match.loops, self.byte_instruction.group if self.byte_instruction else 1
        runs = fixed_shape(loops.extents[loop] for loop in loops.reductions)
        return BlockPanels(self.contraction, I8, self.config.vector_columns or self.lanes, self.lanes, runs, group)

    @property
    def _size(self) -> int:
        """The codes in a block."""
        return fixed(self.panels.runs[1])

    @property
    def packs_ahead(self) -> bool:
        return True

    @property
    def more_inputs(self) -> Sequence[Input]:
        return () if self.panels.has_zero_points else (self.panels.blocks.zero_point,)

    @property
    def block_step(self) -> int:
        return 0

    @cached_property
    def tiler(self) -> Tiler:
        panels, constant = self.panels, self.contraction.has_constant_rhs
        share = panels.block_length / (panels.width * _WORD * self._size / panels.group)
        return Tiler(self.cpu, super().tiler.sizes, _WORD, panels.words, _MOST_ROWS, 0, constant, rhs_share=share)

    def seeds(self) -> list[Rated]:
        unroll = _UNROLLED_WORDS if self.byte_instruction else 1
        return [(cycles, replace(seed, prefetch=True, unroll=unroll)) for cycles, seed in super().seeds()]

    def neighbours(self, config: CpuConfig) -> list[CpuConfig]:
        moves = [replace(near, unroll=config.unroll) for near in super().neighbours(config)]
        return [
            near if near.vector_columns == config.vector_columns else replace(near, prefetch=config.prefetch)
            for near in moves
        ]

    def run(self, tile: Tile) -> Sums:
        code, length = tile.code, self.panels.block_length

        def add_block(number: Index, totals: Sums) -> Sums:
            block = tile.panel.moved(number * length)
            for line in range(0, length, LINE_BYTES) if self.config.prefetch else ():
                code.prefetch(block, _PREFETCH_BYTES + line)
            return self._add_block(replace(tile, panel=block), number, totals)

        zeros = [code.zeros(self.lanes, F32)] * tile.rows * self.vectors(tile)
        return code.fold((0, self.panels.runs[0], 1), zeros, add_block)

    @abstractmethod
    def _add_block(self, tile: Tile, number: Index, totals: Sums) -> Sums:
        """The tile's panel starts at the block."""

    def _firsts(self, tile: Tile) -> range:
        """Returns the first column of each of the tile's vectors."""
        return range(0, self.vectors(tile) * self.lanes, self.lanes)

    def _shared_zero_point(self, block: Block, lanes: int) -> Vector:
        byte = block.code.load(block.operands[2], self.panels.blocks.zero_point.access.offset, lanes, stride=0)
        return block.code.convert(byte, F32, is_signed=False)

    def _through_words(self, tile: Tile, sums: Sums, step: Step) -> Sums:
        code, panels, most = tile.code, self.panels, min(self.config.unroll, _UNROLLED_WORDS)
        together = max(count for count in range(1, most + 1) if panels.words % count == 0)

        def add_words(first_word: Index, sums: Sums) -> Sums:
            for word in (first_word + ahead for ahead in range(together)):
                words = [panels.word(code, tile.panel, word, first) for first in self._firsts(tile)]
                for at in range(panels.codes_in_word // panels.group):
                    member = word * panels.codes_in_word + at * panels.group
                    sums = step(member, words, at, sums)
            return sums

        if together == panels.words:
            return add_words(0, sums)
        return code.fold((0, panels.words, together), sums, add_words)


class DecodedBlocks(_Blocked):
    """Turns the codes into f32, and multiplies those."""

    def applies(self) -> bool:
        return not self.byte_instruction and super().applies()

    @property
    def name(self) -> str:
        return f"int{self.panels.bits}"

    @cached_property
    def tiler(self) -> Tiler:
        return replace(super().tiler, spare_registers=4, unpacking=3)

    def _decoded(self, code: Executable, word: Vector, at: int, zero_point: Vector) -> Vector:
        """Returns a code less its zero point. Under the right exponent, its bits are a float's whole part as they lie.

        Each place in the word needs constants of its own, so fewer serve where the zero points need registers too.
        """
        bits, lanes = self.panels.bits, self.lanes
        first_bit = at * bits % (bits if self.panels.has_zero_points else _DECODED_IN_PLACE_BITS)
        shifted = code.apply("arith.shrui", word, code.constant(str(at * bits - first_bit), lanes, I32))
        own = code.apply("arith.andi", shifted, code.constant(str((1 << bits) - 1 << first_bit), lanes, I32))
        offset = code.constant(f"{1 << _FRACTION_BITS - first_bit}.0", lanes, F32)
        raised = code.apply("arith.ori", own, code.apply("arith.bitcast", offset, dtype=I32))
        raised_zero_point = code.apply("arith.addf", offset, zero_point)
        return code.apply("arith.subf", code.apply("arith.bitcast", raised, dtype=F32), raised_zero_point)

    def _add_block(self, tile: Tile, number: Index, totals: Sums) -> Sums:
        code, panels, lanes = tile.code, self.panels, self.lanes
        scales = [panels.scales(code, tile.panel, first) for first in self._firsts(tile)]
        if panels.has_zero_points:
            zero_points = [panels.zero_points(code, tile.panel, first) for first in self._firsts(tile)]
        else:
            zero_points = [self._shared_zero_point(tile.block, lanes)] * len(scales)
        starts = [start + number * self._size for start in self.row_starts(tile)]
        scales_sums = 2 * len(totals) <= self.cpu.registers // 2  # once a block, if they fit beside the totals

        def step(member: Index, words: Sequence[Vector], at: int, sums: Sums) -> Sums:
            weights = [self._decoded(code, word, at, zero) for word, zero in zip(words, zero_points, strict=True)]
            if not scales_sums:
                weights = [code.apply("arith.mulf", *pair) for pair in zip(weights, scales, strict=True)]
            cells = product((code.load(self.lhs(tile.block), row + member, lanes, stride=0) for row in starts), weights)
            return [code.multiply_add(x, weight, total) for (x, weight), total in zip(cells, sums, strict=True)]

        if not scales_sums:
            return self._through_words(tile, totals, step)
        sums = self._through_words(tile, [code.zeros(lanes, F32)] * len(totals), step)
        return [code.multiply_add(*terms) for terms in zip(sums, scales * tile.rows, totals, strict=True)]


class RoundedBlocks(_Blocked):
    """A workgroup first rounds its rows to bytes, with a scale for each block. A block's sum is then one of integers.

    The codes are the instruction's unsigned operand. The sum of each block of bytes takes care of their zero points.
    """

    def applies(self) -> bool:
        return bool(self.byte_instruction) and super().applies()

    @property
    def instruction(self) -> DotInstruction:
        assert self.byte_instruction
        return self.byte_instruction

    @property
    def name(self) -> str:
        return f"int{self.panels.bits}_{self.instruction.name}"

    @property
    def is_integer(self) -> bool:
        return True

    @property
    def packs_rows(self) -> bool:
        return True

    @property
    def _shift(self) -> int:
        """What the codes lose, where they have eight bits and the instruction takes only signed bytes."""
        return 128 if self.instruction.lhs == I8 and self.panels.bits == 8 else 0

    @cached_property
    def tiler(self) -> Tiler:
        rounding = typical(self.contraction.m * self.panels.runs[0]) * _ROUNDING_CYCLES
        cost = self.instruction.cost + _SCALING * self.instruction.group / self._size
        spare = 1 + self.instruction.spare_registers
        return replace(
            super().tiler, lhs_copy_cycles=rounding, spare_registers=spare, unpacking=2, sums_each=2, cost=cost
        )

    def _rounded_row(self, block: Block, row: Index) -> tuple[Buffer, Buffer, Buffer]:
        """Returns a row's bytes, and the scale and the sum of each of its blocks."""
        count = self.panels.runs[0]
        bytes_ = block.row_memory("bytes", row, self.contraction.k, self.instruction.rhs)
        return bytes_, block.row_memory("scales", row, count, F32), block.row_memory("byte_sums", row, count, I32)

    def pack_row(self, block: Block, row: Index) -> None:
        code, lanes = block.code, math.gcd(self.lanes, self._size)
        bytes_, scales, byte_sums = self._rounded_row(block, row)
        largest, least_scaled = (code.constant(number, lanes, F32) for number in (f"{_LARGEST_BYTE}.0", "1.0e-36"))
        with code.loop(0, self.panels.runs[0]) as number:
            start = block.lhs_start(row) + number * self._size
            vectors = [code.load(block.operands[0], start + at, lanes) for at in range(0, self._size, lanes)]
            # Sizes are ordered as their bits are, with NaN last, so a NaN makes the scale one.
            sizes = [code.apply("arith.bitcast", code.apply("math.absf", one), dtype=I32) for one in vectors]
            most = code.apply("arith.bitcast", code.across(partial(code.apply, "arith.maxsi"), sizes), dtype=F32)
            factor = code.apply("arith.divf", largest, code.apply("arith.maxnumf", most, least_scaled))
            scaled = [code.apply("arith.mulf", one, factor) for one in vectors]
            rounded = [code.convert(code.apply("math.roundeven", one), I32) for one in scaled]
            for at, vector in enumerate(rounded):
                code.store(vector, bytes_, number * self._size + at * lanes)
            code.store(code.apply("arith.divf", most, largest), scales, number, 1)
            total = code.across(partial(code.apply, "arith.addi"), rounded)
            if not self.panels.has_zero_points:  # a block's sum then starts from the whole correction
                less = self._negated(code, self._shared_zero_point(block, lanes))
                total = code.apply("arith.muli", total, code.convert(less, I32))
            code.store(total, byte_sums, number, 1)

    def _negated(self, code: Executable, zero_points: Vector) -> Vector:
        return code.apply("arith.subf", code.constant(f"{self._shift}.0", zero_points.lanes, F32), zero_points)

    def _add_block(self, tile: Tile, number: Index, totals: Sums) -> Sums:
        code, panels, lanes, instruction = tile.code, self.panels, self.lanes, self.instruction
        rows = [self._rounded_row(tile.block, tile.row + at) for at in range(tile.rows)]
        byte_sums = [code.load(sums, number, lanes, stride=0) for _, _, sums in rows]

        def group(row: Buffer, member: Index) -> Vector:
            word = code.bitcast(code.load(row, number * self._size + member, panels.group), I32)
            return code.bitcast(code.shuffle(word, word, [0] * lanes), instruction.rhs)

        def step(member: Index, words: Sequence[Vector], at: int, sums: Sums) -> Sums:
            weights = [code.bitcast(panels.codes(code, word, at), instruction.rhs) for word in words]
            if self._shift:
                weights = [code.apply("arith.xori", one, code.constant("-128", one.lanes, I8)) for one in weights]
            cells = product((group(bytes_, member) for bytes_, _, _ in rows), weights)
            return [instruction.write(code, weight, x, total) for (x, weight), total in zip(cells, sums, strict=True)]

        starts = [code.zeros(lanes, I32)] * tile.rows if panels.has_zero_points else byte_sums
        sums = self._through_words(tile, [start for start in starts for _ in self._firsts(tile)], step)
        updated: list[Vector] = []
        for ((_, scales, _), byte_sum), first in product(zip(rows, byte_sums, strict=True), self._firsts(tile)):
            total = code.convert(sums[len(updated)], F32)
            if panels.has_zero_points:
                less = self._negated(code, panels.zero_points(code, tile.panel, first))
                total = code.multiply_add(code.convert(byte_sum, F32), less, total)
            own_scale = code.load(scales, number, lanes, stride=0)
            scale = code.apply("arith.mulf", own_scale, panels.scales(code, tile.panel, first))
            updated.append(code.multiply_add(total, scale, totals[len(updated)]))
        return updated
