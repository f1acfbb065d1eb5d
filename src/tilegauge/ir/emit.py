"""Writes MLIR functions out of linalg and tensor ops. Nothing that a user typed ever reaches this text."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilegauge.ir.loops import Operand
from tilegauge.ir.marks import step_attribute
from tilegauge.ir.types import DType, TensorType


@dataclass(frozen=True)
class Value:
    name: str
    type: TensorType

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


def _list(items: Iterable[object]) -> str:
    return f"[{', '.join(map(str, items))}]"


def _step(step: str | None) -> str:
    return f" {{{step_attribute(step)}}}" if step else ""


def indexing_map(loops: Iterable[str], operand: Operand) -> str:
    indices = (
        " + ".join(loop if step == 1 else f"{loop} * {step}" for loop, step in axis.terms) for axis in operand.axes
    )
    return f"affine_map<({', '.join(loops)}) -> ({', '.join(indices)})>"


def _grouping(fine: Sequence[int], coarse: Sequence[int]) -> str:
    """Which dimensions of `fine` make up each dimension of `coarse`."""
    groups: list[list[int]] = []
    start = 0
    for position, extent in enumerate(coarse):
        end = len(fine) if position == len(coarse) - 1 else start + 1
        while math.prod(fine[start:end]) < extent:
            end += 1
        groups.append(list(range(start, end)))
        start = end
    return _list(map(_list, groups))


class Function:
    """The function `@main`, written an op at a time. A `step` marks an op for a rule of the tuning spec."""

    def __init__(self, arguments: Sequence[TensorType]) -> None:
        self.arguments = [
            Value(f"%{name}", type) for name, type in zip(("lhs", "rhs", "bias"), arguments, strict=False)
        ]
        self._lines: list[str] = []
        self._depth = 1
        self._uses = Counter(argument.name[1:] for argument in self.arguments)

    def text(self, result: Value) -> str:
        head = f"func.func @main({', '.join(f'{value.name}: {value.type}' for value in self.arguments)})"
        return "\n".join([f"{head} -> {result.type} {{", *self._lines, f"  return {result}", "}", ""])

    def _fresh(self, stem: str) -> str:
        self._uses[stem] += 1
        return f"%{stem}" if self._uses[stem] == 1 else f"%{stem}_{self._uses[stem]}"

    def _write(self, line: str) -> None:
        self._lines.append("  " * self._depth + line)

    def scalar(self, stem: str, op: str) -> str:
        name = self._fresh(stem)
        self._write(f"{name} = {op}")
        return name

    def _tensor(self, stem: str, op: str, type: TensorType) -> Value:
        return Value(self.scalar(stem, op), type)

    def constant(self, value: float, dtype: DType | None = None) -> str:
        """An `index` unless `dtype` is given."""
        literal = repr(float(value)) if dtype and dtype.is_float else int(value)
        return self.scalar("constant" if value else "zero", f"arith.constant {literal} : {dtype or 'index'}")

    def table(self, rows: Sequence[Sequence[float]], dtype: DType) -> Value:
        type = TensorType((len(rows), len(rows[0])), dtype)
        return self._tensor(
            "table", f"arith.constant dense<{_list(_list(map(float, row)) for row in rows)}> : {type}", type
        )

    def convert(self, scalar: str, source: DType, target: DType) -> str:
        if source == target:
            return scalar
        wider = target.size_bytes > source.size_bytes
        op = ("extf" if wider else "truncf") if target.is_float else ("extsi" if wider else "trunci")
        return self.scalar("converted", f"arith.{op} {scalar} : {source} to {target}")

    def arithmetic(self, op: str, left: str, right: str, dtype: DType) -> str:
        """`op` is `add` or `mul`, or for floats `maximum`."""
        return self.scalar(op, f"arith.{op}{'f' if dtype.is_float else 'i'} {left}, {right} : {dtype}")

    def index(self, op: str, left: str, right: str) -> str:
        return self.scalar("at", f"arith.{op} {left}, {right} : index")

    def empty(self, type: TensorType) -> Value:
        return self._tensor("empty", f"tensor.empty() : {type}", type)

    def zeros(self, type: TensorType, step: str | None = None) -> Value:
        zero, empty = self.constant(0, type.dtype), self.empty(type)
        return self._tensor(
            "zeros", f"linalg.fill{_step(step)} ins({zero} : {type.dtype}) outs({empty}) -> {type}", type
        )

    def regroup(self, value: Value, shape: Sequence[int]) -> Value:
        """Splits dimensions or joins them, in the ops that importers use, so that IREE may move it about."""
        type = TensorType(tuple(shape), value.type.dtype)
        if type == value.type:
            return value
        if len(shape) < len(value.type.shape):
            op = f"tensor.collapse_shape {value.name} {_grouping(value.type.shape, shape)}"
        else:
            op = f"tensor.expand_shape {value.name} {_grouping(shape, value.type.shape)} output_shape {_list(shape)}"
        return self._tensor("view", f"{op} : {value.type} into {type}", type)

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """Any view of the same memory. IREE leaves it where it is."""
        type = TensorType(tuple(shape), value.type.dtype)
        return value if type == value.type else self._tensor("view", f"flow.tensor.reshape {value} -> {type}", type)

    def slice(self, value: Value, shape: Sequence[int], last_start: int = 0) -> Value:
        """Starts at the beginning of every dimension but the last."""
        type = TensorType(tuple(shape), value.type.dtype)
        if type == value.type:
            return value
        where = f"{_list([*[0] * len(shape[1:]), last_start])} {_list(shape)} {_list([1] * len(shape))}"
        return self._tensor("slice", f"tensor.extract_slice {value.name}{where} : {value.type} to {type}", type)

    def pad(self, value: Value, operand: Operand) -> Value:
        """Applies the padding of the operand's axes."""
        type = operand.with_padding_applied().type
        if type == value.type:
            return value
        zero, widths = self.constant(0, type.dtype), _list(axis.pad for axis in operand.axes)
        padded = self._tensor("padded", f"tensor.pad {value.name} low{widths} high{widths} {{", type)
        self._write(f"^bb0({', '.join(self._fresh('i') + ': index' for _ in type.shape)}):")
        self._write(f"  tensor.yield {zero} : {type.dtype}")
        self._write(f"}} : {value.type} to {type}")
        return padded

    def pack(self, value: Value, order: Sequence[int], axis: int, tile: int, step: str | None = None) -> Value:
        """Reorders the axes, and moves tiles of `axis` innermost. The last tile is filled with zeros."""
        outer = [-(-extent // tile) if index == axis else extent for index, extent in enumerate(value.type.shape)]
        type = TensorType((*(outer[index] for index in order), tile), value.type.dtype)
        padding = ""
        if value.type.shape[axis] % tile:
            padding = f" padding_value({self.constant(0, type.dtype)} : {type.dtype})"
        layout = f"outer_dims_perm = {_list(order)} inner_dims_pos = [{axis}] inner_tiles = [{tile}]"
        into = f"into {self.empty(type).name}{_step(step)} : {value.type} -> {type}"
        return self._tensor("packed", f"linalg.pack {value.name}{padding} {layout} {into}", type)

    def unpack(self, value: Value, shape: Sequence[int], tiles: Mapping[int, int]) -> Value:
        type = TensorType(tuple(shape), value.type.dtype)
        layout = f"inner_dims_pos = {_list(tiles)} inner_tiles = {_list(tiles.values())}"
        into = f"into {self.empty(type).name} : {value.type} -> {type}"
        return self._tensor("unpacked", f"linalg.unpack {value.name} {layout} {into}", type)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        type = TensorType(tuple(value.type.shape[index] for index in order), value.type.dtype)
        op = f"linalg.transpose ins({value}) outs({self.empty(type)}) permutation = {_list(order)}"
        return self._tensor("transposed", op, type)

    def move_channels_last(self, image: Value) -> Value:
        """As a pack, which cancels against the unpack of `move_channels_first`."""
        images, channels, *plane = image.type.shape
        type = TensorType((images, 1, *plane, channels), image.type.dtype)
        into = f"into {self.empty(type).name} : {image.type} -> {type}"
        op = f"linalg.pack {image.name} inner_dims_pos = [1] inner_tiles = [{channels}] {into}"
        return self.regroup(self._tensor("image", op, type), (images, *plane, channels))

    def move_channels_first(self, image: Value) -> Value:
        images, *plane, channels = image.type.shape
        return self.unpack(
            self.regroup(image, (images, 1, *plane, channels)), (images, channels, *plane), {1: channels}
        )

    def named(self, op: str, lhs: Value, rhs: Value, out: Value) -> Value:
        operands = f"ins({lhs.name}, {rhs.name} : {lhs.type}, {rhs.type}) outs({out})"
        return self._tensor("product", f"{op} {operands} -> {out.type}", out.type)

    def generic(
        self,
        stem: str,
        loops: Sequence[str],
        operands: Sequence[tuple[Value, Operand]],
        body: Callable[..., str],
        step: str | None = None,
    ) -> Value:
        """The last operand is the output. `body` takes an element of each operand, and returns the new one."""
        *ins, (out, written) = operands
        kinds = _list('"parallel"' if loop in written.loops else '"reduction"' for loop in loops)
        result = self._tensor(stem, "linalg.generic {", out.type)
        self._write(f"    indexing_maps = {_list(indexing_map(loops, operand) for _, operand in operands)},")
        self._write(f"    iterator_types = {kinds}}}")
        reads = f"ins({', '.join(v.name for v, _ in ins)} : {', '.join(str(v.type) for v, _ in ins)}) " if ins else ""
        self._write(f"    {reads}outs({out}){' attrs =' + _step(step) if step else ''} {{")
        elements = {self._fresh("x"): value.type.dtype for value, _ in operands}
        self._write(f"^bb0({', '.join(f'{name}: {dtype}' for name, dtype in elements.items())}):")
        self._depth += 1
        self._write(f"linalg.yield {body(*elements)} : {out.type.dtype}")
        self._depth -= 1
        self._write(f"}} -> {out.type}")
        return result

    def kernel(self, stem: str, body: Callable[[], Value]) -> Value:
        """Makes the ops of `body` one dispatch, which IREE neither splits nor fuses with another."""
        header = len(self._lines)
        self._depth += 1
        inner = body()
        self._write(f"flow.return {inner}")
        self._depth -= 1
        result = self._tensor(stem, f"flow.dispatch.region -> ({inner.type}) {{", inner.type)
        self._lines.insert(header, self._lines.pop())
        self._write("}")
        return result
