"""Weights of a few bits as a micro-kernel reads them: block by block, with each column's codes in words of 32 bits."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.ir.matching.epilogue import Input
from tilegauge.ir.matching.match import Blocks
from tilegauge.ir.sizes import ceil_div, fixed, name_of
from tilegauge.ir.types import F32, I8, I32, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.executable import Executable, Index, Vector
from tilegauge.targets.cpu.contraction import Contraction

_WORD = I32.size_bytes


@dataclass(frozen=True)
class BlockPanels:
    """For each block, a panel has rows of `width` words, then the scales, and then the zero points if those differ.

    One shift and one mask take a step's `group` codes out of a word, each into an equal part of it. Places count bytes.
    """

    contraction: Contraction
    blocks: Blocks
    group: int
    width: int

    @property
    def bits(self) -> int:
        return self.contraction.wide.dtype.bits

    @property
    def shape(self) -> tuple[int, int]:
        """The number of blocks in a column, and of codes in a block."""
        extents, (blocks, members) = self.contraction.match.loops.extents, self.contraction.match.loops.reductions
        return fixed(extents[blocks]), fixed(extents[members])

    @property
    def codes_in_word(self) -> int:
        return I32.bits // self.bits

    @property
    def words(self) -> int:
        """Of one column in one block."""
        return self.shape[1] // self.codes_in_word

    @property
    def has_zero_points(self) -> bool:
        return any(stride != 0 for stride in self.blocks.zero_point.access.strides.values())

    @property
    def block_length(self) -> int:
        return self.width * (_WORD * (self.words + 1) + self.has_zero_points)

    def start(self, column: Index, block: Index) -> Index:
        return (column // self.width * self.shape[0] + block) * self.block_length

    def word(self, code: Executable, start: Index, word: Index, first: int, lanes: int) -> Vector:
        """Reads a word of the columns from `first` on. The panels are the dispatch's second operand."""
        return code.bitcast(code.load(code.inputs[1], start + (word * self.width + first) * _WORD, lanes * _WORD), I32)

    def codes(self, code: Executable, word: Vector, step: int) -> Vector:
        """Returns a word with only the codes of one step."""
        mask = sum((1 << self.bits) - 1 << member * I32.bits // self.group for member in range(self.group))
        shifted = code.apply("arith.shrui", word, code.constant(str(step * self.bits), word.lanes, I32))
        return code.apply("arith.andi", shifted, code.constant(hex(mask), word.lanes, I32))

    def scales(self, code: Executable, start: Index, first: int, lanes: int) -> Vector:
        return code.apply("arith.bitcast", self.word(code, start, self.words, first, lanes), dtype=F32)

    def zero_points(self, code: Executable, start: Index, first: int, lanes: int) -> Vector:
        """Reads them as f32. One for all is the dispatch's third operand."""
        if not self.has_zero_points:
            return code.convert(
                code.load(code.inputs[2], self.blocks.zero_point.access.offset, lanes, stride=0), F32, False
            )
        at = start + (self.words + 1) * self.width * _WORD + first
        return code.convert(code.load(code.inputs[1], at, lanes), F32, is_signed=False)

    def pack(self, fn: Function, arguments: Sequence[Value]) -> Value:
        """A workgroup makes one panel. The last column stands in for those past the end."""
        contraction, (blocks, size) = self.contraction, self.shape
        tables = contraction.wide, self.blocks.scale, self.blocks.zero_point
        operands, columns = [arguments[table.argument] for table in tables], contraction.sizes[2]
        count = ceil_div(columns, self.width)
        code = Executable(
            [value.type for value in operands], [TensorType((count, blocks, self.block_length), I8)], count
        )
        with code.loop(0, self.width) as within, code.loop(0, blocks) as block:
            column = code.least(code.workgroup * self.width + within, columns - 1)
            start = self.start(code.workgroup * self.width, block)

            def place(table: Input, member: Index = 0) -> Index:
                access, (outer, inner) = table.access, contraction.match.loops.reductions
                along_sum = block * access.stride(outer) + member * access.stride(inner)
                return column * access.stride(contraction.along) + along_sum + access.offset

            def put(word: Index, bits: Vector) -> None:
                code.store(code.bitcast(bits, I8), code.outputs[0], start + (word * self.width + within) * _WORD)

            with code.loop(0, self.words) as word:
                members = (word * self.codes_in_word + at for at in range(self.codes_in_word))
                put(word, self._joined(code, [place(tables[0], member) for member in members]))
            put(self.words, code.load(code.inputs[1], place(tables[1]), 1))
            if self.has_zero_points:
                at = start + (self.words + 1) * self.width * _WORD + within
                code.store(code.load(code.inputs[2], place(tables[2]), 1), code.outputs[0], at)
        return fn.dispatch(f"panels_{name_of([blocks * size, columns])}", code, operands)[0]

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
