"""Sizes as the arguments of an executable, which can then serve all of a model's layers."""

from collections.abc import Mapping, Sequence

from tilegauge.ir.access import Access
from tilegauge.ir.sizes import Size, Symbol, size_of
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.executable import Executable, Index, offset

_RUNS = 3  # nests of up to so many loops get the same code


class AnySizes:
    """Gives a new symbol for each size. Where the compiler runs the code on constants, it is compiling that is dear."""

    def __init__(self) -> None:
        self.values: dict[Symbol, Size] = {}

    def of(self, size: Size) -> Size:
        symbol = Symbol(f"size{len(self.values)}")
        self.values[symbol] = size
        return size_of(symbol)

    def executable(self, inputs: Sequence[TensorType], result: TensorType, workgroups: Size) -> Executable:
        def row(elements: Size, dtype: DType) -> TensorType:
            return TensorType((self.of(elements),), dtype)

        rows = [row(type.elements, type.dtype) for type in inputs]
        return Executable(rows, [row(result.elements, result.dtype)], self.of(workgroups))

    def offset(self, access: Access, extents: Mapping[str, Size], position: Index) -> Index:
        """Returns how far the loops have moved through a buffer, after `position` iterations of them all."""
        runs = access.runs(extents)
        loops = {str(number): run for number, run in enumerate([(1, 0)] * (_RUNS - len(runs)) + runs)}
        strides = {loop: self.of(stride) for loop, (_, stride) in loops.items()}
        return offset(Access(strides), {loop: self.of(extent) for loop, (extent, _) in loops.items()}, position)
