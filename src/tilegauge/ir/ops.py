"""Typed views of MLIR's ops, values, types and attributes, over IREE's Python bindings.

The bindings take a while to load, so they are imported when the first text is parsed.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.ir.sizes import Size
from tilegauge.ir.types import ELEMENT_TYPES, DType, Shape, TensorType

# With these flags the compiler prints IR that is quick to read.
WITHOUT_WEIGHTS = ("--mlir-elide-elementsattrs-if-larger=64", "--mlir-elide-resource-strings-if-larger=64")
ATTENTION_OPS = ("iree_linalg_ext.attention", "iree_linalg_ext.online_attention")


class UnreadableIr(TilegaugeError):
    """The text is not valid MLIR, or is that of a compiler whose ops the bindings do not know."""


@cache
def bindings(module: str = "ir") -> Any:
    return importlib.import_module(f"iree.compiler.{module}")


def parse(source: str | bytes | Path) -> Op:
    """Returns the module op of MLIR text or bytecode. Whatever is reached from it keeps the module alive."""
    content = read_whole(source) if isinstance(source, Path) else source
    module = _parsed(bindings().Module, content, _new_context())
    return Op(module.operation, _Module(module))


def parse_attribute(text: str) -> Any:
    """Returns the bindings' own attribute. Two spellings of one attribute give the same `str`."""
    return _parsed(bindings().Attribute, text, _attribute_context())


def _new_context() -> Any:
    context = bindings().Context()
    context.enable_multithreading(False)  # its threads would outlive the reading, and could disturb a timing
    return context


_attribute_context = cache(_new_context)


def _parsed(kind: Any, content: str | bytes, context: Any) -> Any:
    try:
        return kind.parse(content, context)
    except bindings().MLIRError as error:
        first = next((diagnostic.message for diagnostic in error.error_diagnostics), error.message)
        raise UnreadableIr(f"the installed iree-base-compiler cannot read this MLIR: {first}") from None


@dataclass(frozen=True)
class _Module:
    raw: Any
    open_shapes: dict[Any, tuple[Size, ...]] = field(default_factory=dict)  # by the bindings' own values


@dataclass(frozen=True)
class Type:
    """`str` gives MLIR's spelling."""

    raw: Any
    open_shape: tuple[Size, ...] | None = field(default=None, compare=False)  # with open sizes, if they were traced

    @property
    def shape(self) -> Shape:
        """The sizes of a tensor, memref or vector, with None for an open one. A scalar has none."""
        return tuple(size if size >= 0 else None for size in getattr(self.raw, "shape", ()))

    @property
    def dtype(self) -> DType | None:
        """The type of the elements, or of the scalar itself. It is None for one that is not in `ELEMENT_TYPES`."""
        name = str(getattr(self.raw, "element_type", self.raw))
        return ELEMENT_TYPES.get("i64" if name == "index" else name.removeprefix("s"))

    @property
    def tensor(self) -> TensorType | None:
        """The type, if it is a tensor without an encoding whose sizes are all fixed or traced."""
        known = self.open_shape or tuple(size for size in self.shape if size is not None)
        is_plain = isinstance(self.raw, bindings().RankedTensorType) and self.raw.encoding is None
        return TensorType(known, self.dtype) if is_plain and len(known) == len(self.shape) and self.dtype else None

    def __str__(self) -> str:
        return str(self.raw)


@dataclass(frozen=True)
class Index:
    """A linear result of an affine map: `constant` plus the sum of `loop * step` over `terms`."""

    terms: tuple[tuple[int, int], ...]
    constant: int = 0

    @property
    def loop(self) -> int | None:
        """The loop that this index is, if it is no more than one loop."""
        is_plain = len(self.terms) == 1 and self.terms[0][1] == 1 and not self.constant
        return self.terms[0][0] if is_plain else None


@dataclass(frozen=True)
class AffineMap:
    loop_count: int
    indices: tuple[Index | None, ...]  # None for one that is not linear

    @property
    def loops(self) -> tuple[int | None, ...]:
        """For each axis, the loop that is its index, or None where the index is anything else."""
        return tuple(index.loop if index else None for index in self.indices)


def _index(expression: Any) -> Index | None:
    ir = bindings()
    if isinstance(expression, ir.AffineDimExpr):
        return Index(((expression.position, 1),))
    if isinstance(expression, ir.AffineConstantExpr):
        return Index((), expression.value)
    if not isinstance(expression, (ir.AffineAddExpr, ir.AffineMulExpr)):
        return None
    left, right = _index(expression.lhs), _index(expression.rhs)
    if left is None or right is None:
        return None
    if isinstance(expression, ir.AffineAddExpr):
        return Index(left.terms + right.terms, left.constant + right.constant)
    # MLIR keeps the constant factor of a product on the right.
    return Index(tuple((loop, step * right.constant) for loop, step in left.terms), left.constant * right.constant)


@dataclass(frozen=True)
class Place:
    """One part of a location: a line of a file, or a name, such as that of an ONNX node."""

    name: str
    line: int | None = None


def _is_a(location: Any, kind: str, class_name: str) -> bool:
    # Earlier releases have one class of location, with a test for each kind.
    test = getattr(location, f"is_a_{kind}", None)
    return bool(test()) if test else isinstance(location, getattr(bindings(), class_name))


def _places(outermost: Any) -> Iterator[Place]:
    waiting = [outermost]  # a chain of call sites may be longer than Python can recurse
    while waiting:
        location = waiting.pop()
        if _is_a(location, "file", "FileLineColLoc"):
            yield Place(location.filename, location.start_line)
        elif _is_a(location, "name", "NameLoc"):
            yield Place(location.name_str)
            waiting.append(location.child_loc)
        elif _is_a(location, "callsite", "CallSiteLoc"):
            waiting += [location.caller, location.callee]
        elif _is_a(location, "fused", "FusedLoc"):
            waiting += reversed(location.locations)


@dataclass(frozen=True)
class Value:
    """An op's result or a block's argument."""

    raw: Any
    _module: _Module = field(compare=False, repr=False)

    @property
    def type(self) -> Type:
        shapes = self._module.open_shapes
        return Type(self.raw.type, shapes.get(self.raw) if shapes else None)

    def note_open_shape(self, shape: tuple[Size, ...]) -> None:
        self._module.open_shapes[self.raw] = shape

    @property
    def producer(self) -> Op | None:
        """The op whose result this is. A block's argument has none."""
        owner = getattr(self.raw.owner, "operation", None)
        return None if owner is None else Op(owner, self._module)

    @property
    def users(self) -> list[Op]:
        """An op is listed once for each operand of its own that is this value."""
        return [Op(use.owner.operation, self._module) for use in self.raw.uses]

    @property
    def argument_number(self) -> int | None:
        return None if self.producer else int(bindings().BlockArgument(self.raw).arg_number)


@dataclass(frozen=True)
class Op:
    """Two views of one op are equal. The getters of attributes give None, or nothing, for one that is absent."""

    raw: Any
    _module: _Module = field(compare=False, repr=False)

    @property
    def name(self) -> str:
        return str(self.raw.name)

    @property
    def symbol(self) -> str:
        """The name that the op defines, without its @. It is empty for an op that defines none."""
        return self.string("sym_name") or ""

    @property
    def operands(self) -> list[Value]:
        return [Value(value, self._module) for value in self.raw.operands]

    @property
    def results(self) -> list[Value]:
        return [Value(value, self._module) for value in self.raw.results]

    @property
    def parent(self) -> Op | None:
        parent = self.raw.parent
        return None if parent is None else Op(parent.operation, self._module)

    @property
    def arguments(self) -> list[Value]:
        """The arguments of the op's first block."""
        return [Value(value, self._module) for block in self._blocks[:1] for value in block.arguments]

    @property
    def block_arguments(self) -> list[Value]:
        """The arguments of all the op's blocks."""
        return [Value(value, self._module) for block in self._blocks for value in block.arguments]

    @property
    def body(self) -> list[Op]:
        """The ops directly inside this one, in order."""
        return [Op(op.operation, self._module) for block in self._blocks for op in block.operations]

    @property
    def blocks(self) -> list[list[Op]]:
        """The ops of each of its blocks."""
        return [[self.view(op.operation) for op in block.operations] for block in self._blocks]

    def view(self, raw: Any) -> Op:
        """Returns the view of another op of the same module."""
        return Op(raw, self._module)

    @property
    def _blocks(self) -> list[Any]:
        return [block for region in self.raw.regions for block in region.blocks]

    def walk(self, *names: str) -> Iterator[Op]:
        """Yields the ops at any depth inside this one, outer before inner. With `names`, only those so named."""
        for op in self.body:
            if not names or op.name in names:
                yield op
            yield from op.walk(*names)

    def symbols(self, *names: str) -> dict[str, Op]:
        """Returns the ops with one of `names` that are directly inside this one, by their symbols."""
        return {op.symbol: op for op in self.body if op.name in names}

    @property
    def places(self) -> list[Place]:
        """The parts of the op's location, with a callee before its callers."""
        return list(_places(self.raw.location))

    @property
    def attributes(self) -> dict[str, str]:
        """Every attribute as MLIR spells it, by name."""
        listed = (self.raw.attributes[at] for at in range(len(self.raw.attributes)))
        return {item.name: str(item.attr) for item in listed}

    def has(self, attribute: str) -> bool:
        return attribute in self.raw.attributes

    def raw_attribute(self, name: str) -> Any:
        return self.raw.attributes[name] if self.has(name) else None

    def attribute(self, name: str) -> str | None:
        """Returns the attribute as MLIR spells it."""
        return str(self.raw.attributes[name]) if self.has(name) else None

    def string(self, name: str) -> str | None:
        """Returns the text of a string, or the name in a reference to one symbol."""
        return str(self.raw.attributes[name].value) if self.has(name) else None

    def integer(self, name: str) -> int | None:
        return int(self.raw.attributes[name].value) if self.has(name) else None

    def integers(self, name: str) -> tuple[int, ...]:
        """Returns the items of an array, or of dense elements."""
        return tuple(int(getattr(item, "value", item)) for item in self.raw.attributes[name]) if self.has(name) else ()

    def number(self, name: str) -> float | None:
        """Returns the value of a scalar, or of dense elements that are all the same. Any other attribute has none."""
        ir, attribute = bindings(), self.raw_attribute(name)
        if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat:
            attribute = attribute.get_splat_value()
        return attribute.value if isinstance(attribute, (ir.FloatAttr, ir.IntegerAttr, ir.BoolAttr)) else None

    def numbers(self, name: str) -> set[float]:
        """Returns the distinct values of a scalar or of dense elements; none where the elements have been left out."""
        ir, attribute, number = bindings(), self.raw_attribute(name), self.number(name)
        if number is not None:
            return {number}
        return set(attribute) if isinstance(attribute, (ir.DenseIntElementsAttr, ir.DenseFPElementsAttr)) else set()

    @property
    def entry_point(self) -> tuple[str, str]:
        """The executable that a dispatch op calls, and the function within it."""
        path = self.raw.attributes["entry_points"][0].value
        return path[0], path[-1]

    @property
    def indexing_maps(self) -> list[AffineMap]:
        """A map for each operand of a structured linalg op, or of an attention. Any other op has none."""
        if self.name in ATTENTION_OPS:
            maps = self.raw.attributes["indexing_maps"]
        elif self.name.startswith("linalg.") and len(self.raw.regions):
            maps = bindings("dialects.linalg").get_indexing_maps(self.raw) or ()
        else:
            return []
        return [AffineMap(map.value.n_dims, tuple(_index(i) for i in map.value.results)) for map in maps]

    @property
    def extents(self) -> tuple[int | None, ...]:
        """How often each loop of a structured op runs, with None where that is not fixed."""
        return tuple(extent if isinstance(extent, int) else None for extent in self.traced_extents)

    @property
    def traced_extents(self) -> tuple[Size | None, ...]:
        """The `extents`, with open sizes where those were traced."""
        maps = self.indexing_maps
        known: dict[int | None, Size] = {}
        for value, map in zip(self.operands, maps, strict=False):
            shape: Sequence[Size | None] = value.type.open_shape or value.type.shape
            sizes = zip(map.loops, shape, strict=False)
            known |= {loop: size for loop, size in sizes if size is not None}
        return tuple(known.get(loop) for loop in range(maps[0].loop_count)) if maps else ()

    @property
    def reductions(self) -> list[int]:
        """The loops of a structured op that are not an axis of its result."""
        maps = self.indexing_maps
        return [loop for loop in range(maps[-1].loop_count) if loop not in maps[-1].loops] if maps else []

    def run_passes(self, names: Sequence[str]) -> None:
        """Changes the module. No view of an op inside it may be used afterwards."""
        pipeline = f"builtin.module({','.join(names)})"
        bindings("passmanager").PassManager.parse(pipeline, self.raw.context).run(self.raw)

    def text(self) -> str:
        """Returns the op as MLIR text that needs none of its module's aliases."""
        return str(self.raw.get_asm(use_local_scope=True))
