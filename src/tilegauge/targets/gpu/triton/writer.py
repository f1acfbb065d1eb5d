"""Writes the Python source of a Triton kernel. All its values are matrices, or broadcast to them."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilegauge.ir.access import Access
from tilegauge.ir.sizes import Derived, Factor, OpenSize, Size, Symbol, is_open, known_multiple, product
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.ir.writing.external import HALF_SIZE, KERNEL_FUNCTION, MOST_BINDINGS, TritonKernel
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.target import TritonCard

# Triton's `//` and `%` round towards zero, as C's do.
_DERIVED = {
    "divsi": "({0} // {1})",
    "floordivsi": "(({0} - ({0} % {1} + {1}) % {1}) // {1})",
    "minsi": "tl.minimum({0}, {1})",
    "maxsi": "tl.maximum({0}, {1})",
}


class Unsupported(Exception):
    """The match has an op, a type or a number of operands that we do not write for Triton."""


def type_of(dtype: DType) -> str:
    """Returns Triton's type. MLIR's integers have no sign, and are held as signed ones."""
    if dtype.is_float and dtype.bits > 32:
        raise Unsupported(dtype.name)
    return f"tl.{dtype.numpy_name}" if dtype.is_float else f"tl.int{dtype.bits}"


def _pointer_to(dtype: DType) -> str:
    if not dtype.is_float:
        return f"*i{max(8, dtype.bits)}"
    return "*bf16" if dtype.name == "bf16" else f"*fp{dtype.bits}"


@dataclass(frozen=True)
class Span:
    """Some loops, counted as one. `index` has that count for each row or each column of a tile, or for all of it."""

    index: str
    extents: Mapping[str, Size]  # outermost first
    mask: str = ""  # true where the count is within the loops, if it may not be

    @property
    def size(self) -> Size:
        return product(self.extents.values())

    def over(self, extents: Mapping[str, Size]) -> "Span":
        """Returns the same count, taken apart into other loops."""
        return replace(self, extents=extents)


class Writer:
    def __init__(self, arguments: Sequence[Value], misaligned: Sequence[int]) -> None:
        """The kernel takes those of the `arguments` that it reads. `misaligned` is as in their `Match`."""
        self._arguments, self._misaligned, self._read = arguments, misaligned, list[int]()
        self._symbols: list[Symbol] = []
        self._lines: list[str] = []
        self._depth = 1
        self._uses = Counter[str]()
        # An open size has no limit, so all that follows from one is counted in 64 bits. A guard would cost more, since
        # IREE ends its command buffer at each.
        is_wide = is_open(*(size for value in arguments for size in value.type.shape))
        self.program = "tl.program_id(0).to(tl.int64)" if is_wide else "tl.program_id(0)"

    def write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def _fresh(self, stem: str) -> str:
        self._uses[stem] += 1
        return stem if self._uses[stem] == 1 else f"{stem}_{self._uses[stem]}"

    def let(self, stem: str, expression: str) -> str:
        self.write(f"{(name := self._fresh(stem))} = {expression}")
        return name

    @contextmanager
    def loop(self, start: str, end: str, step: int) -> Iterator[str]:
        self.write(f"for {(first := self._fresh('first'))} in range({start}, {end}, {step}):")
        self._depth += 1
        yield first
        self._depth -= 1

    def size(self, size: Size) -> str:
        if not isinstance(size, OpenSize):
            return str(size)
        terms = sorted(" * ".join([str(count), *map(self._factor, factors)]) for factors, count in size.terms.items())
        return f"({' + '.join(term.removeprefix('1 * ') for term in terms)})"

    def _factor(self, factor: Factor) -> str:
        if isinstance(factor, Derived):
            return _DERIVED[factor.op].format(self.size(factor.left), self.size(factor.right))
        if factor not in self._symbols:
            self._symbols.append(factor)
        return factor.name

    def span(self, stem: str, extents: Mapping[str, Size], first: str, tile: int, axis: int) -> Span:
        """Counts `tile` iterations from `first` on, which is a multiple of it, along that axis of a matrix."""
        span = Span(self.let(stem, f"({first} + tl.arange(0, {tile})){('[:, None]', '[None, :]')[axis]}"), extents)
        return (
            span if known_multiple(span.size, tile) else replace(span, mask=f"({span.index} < {self.size(span.size)})")
        )

    def _offset(self, access: Access, span: Span) -> list[str]:
        runs, terms = access.runs(span.extents), []
        for at, (extent, stride) in enumerate(runs):
            inner = product(size for size, _ in runs[at + 1 :])
            digit = span.index if inner == 1 else f"{span.index} // {self.size(inner)}"
            digit = f"{digit} % {self.size(extent)}" if at else digit
            if stride != 0:
                terms.append(digit if stride == 1 else f"{digit} * {self.size(stride)}")
        return terms

    def position(self, access: Access, spans: Sequence[Span], fills_tile: bool = False) -> str:
        """Returns where the loops are in a buffer. It is broadcast along a span that they do not move in."""
        terms = []
        for span in spans:
            terms += self._offset(access, span) or [f"0 * {span.index}"] * fills_tile
        return " + ".join([*terms, *[self.size(access.offset)] * (access.offset != 0)]) or "0"

    def load(
        self,
        argument: int,
        access: Access,
        spans: Sequence[Span],
        fills_tile: bool = False,
        masks: Sequence[str] = (),
        outside: str = "0",
    ) -> str:
        """Returns what reads a tile. That is `outside` past the spans' ends, and where a mask is false."""
        if argument not in self._read:
            self._read.append(argument)
        own = [span.mask for span in spans if span.mask and (fills_tile or self._offset(access, span))]
        mask = f", {' & '.join([*own, *masks])}, {outside}" if own or masks else ""
        return f"tl.load(input{argument} + ({self.position(access, spans, fills_tile)}){mask})"

    def store(self, value: str, dtype: DType, access: Access, spans: Sequence[Span]) -> None:
        masks = " & ".join(span.mask for span in spans if span.mask)
        stored = f"{value}.to({type_of(dtype) if dtype.bits > 1 else 'tl.int8'})"
        self.write(f"tl.store(result + ({self.position(access, spans, True)}), {stored}, {masks or None})")

    def launch(
        self,
        fn: Function,
        stem: str,
        card: TritonCard,
        config: GpuConfig,
        programs: Size,
        result: TensorType,
        flops: Size,
    ) -> Value:
        """Ends the kernel, and has the function call it."""
        operands = [self._arguments[number] for number in self._read]
        if len(operands) + 1 > MOST_BINDINGS:
            raise Unsupported(f"{len(operands)} operands")
        names, sizes = [*(f"input{number}" for number in self._read), "result"], []
        for size in (symbol.name for symbol in self._symbols):
            names += [f"{size}_high", f"{size}_low"]
            sizes.append(f"    {size} = {size}_high.to(tl.int64) * {HALF_SIZE} + {size}_low")
        head = ["import triton", "import triton.language as tl", "@triton.jit"]
        source = "\n".join([*head, f"def {KERNEL_FUNCTION}({', '.join(names)}):", *sizes, *self._lines, ""])
        pointers = tuple(_pointer_to(type.dtype) for type in (*(value.type for value in operands), result))
        options = card.capability, config.warps, config.stages, card.shared_bytes
        misaligned = tuple(at for at, number in enumerate(self._read) if number in self._misaligned)
        kernel = TritonKernel(source, pointers, tuple(self._symbols), *options, misaligned)
        return fn.launch(stem, kernel, programs, operands, result, flops)
