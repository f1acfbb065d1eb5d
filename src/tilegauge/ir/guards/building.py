"""Adds ops to a module that has been read."""

from collections.abc import Mapping, Sequence

from tilegauge.ir.ops import Op, Value, bindings

INVALID_ARGUMENT = 3  # among IREE's status codes
MESSAGE_START = "guard: "  # by which the loader finds the message in what the runtime reports


def quoted_message(message: str) -> str:
    """Returns a guard's message as a string in MLIR. The runtime separates the parts of its report with semicolons."""
    text = " ".join(f"{MESSAGE_START}{message}".replace(";", ",").split())
    return (
        '"'
        + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
        + '"'
    )


class Builder:
    """Writes ops before `place`, with the location of `origin`. Types and attributes are given as MLIR spells them."""

    def __init__(self, place: Op, origin: Op | None = None) -> None:
        self._place, self._origin = place, origin or place

    def op(
        self, name: str, operands: Sequence[Value], types: Sequence[str] = (), regions: int = 0, **attributes: str
    ) -> Op:
        ir, context = bindings(), self._place.raw.context
        with context, self._origin.raw.location, ir.InsertionPoint(self._place.raw):
            parsed = {key: ir.Attribute.parse(text) for key, text in attributes.items()}
            results, values = [ir.Type.parse(type) for type in types], [operand.raw for operand in operands]
            return self._place.view(ir.Operation.create(name, results, values, parsed, regions=regions).operation)

    def value(self, name: str, operands: Sequence[Value], type: object, **attributes: str) -> Value:
        return self.op(name, operands, [str(type)], 0, **attributes).results[0]

    def constant(self, number: int, type: object) -> Value:
        return self.value("arith.constant", [], type, value=f"{number} : {type}")

    def compare(self, predicate: int, left: Value, right: Value) -> Value:
        return self.value("arith.cmpi", [left, right], "i1", predicate=f"{predicate} : i64")

    def select(self, condition: Value, chosen: Value, otherwise: Value, **attributes: str) -> Value:
        return self.value("arith.select", [condition, chosen, otherwise], chosen.type, **attributes)

    def cast(self, value: Value, type: str) -> Value:
        """Converts an index to an integer, or an integer to an index."""
        name = "arith.index_castui" if str(value.type) == "i1" else "arith.index_cast"
        return value if str(value.type) == type else self.value(name, [value], type)

    def dim(self, value: Value, axis: int) -> Value:
        """Returns a size of a tensor or of a buffer view."""
        if str(value.type) == "!hal.buffer_view":
            return self.value("hal.buffer_view.dim", [value], "index", index=f"{axis} : index")
        if (size := value.type.shape[axis]) is not None:
            return self.constant(size, "index")
        return self.value("tensor.dim", [value, self.constant(axis, "index")], "index")

    def empty(self, axes: Sequence[tuple[Value, int]], element: object) -> Value:
        """Returns a tensor each of whose sizes is that of an axis of another."""
        sizes = [value.type.shape[axis] for value, axis in axes]
        given = [self.dim(*axis) for axis, size in zip(axes, sizes, strict=True) if size is None]
        spelled = "".join(f"{'?' if size is None else size}x" for size in sizes)
        return self.value("tensor.empty", given, f"tensor<{spelled}{element}>")

    def generic(self, operands: Sequence[Value]) -> Op:
        """Returns an elementwise `linalg.generic` whose last operand is its start. Its body yields that at first."""
        loops = ", ".join(f"d{loop}" for loop in range(len(operands[0].type.shape)))
        maps = ", ".join([f"affine_map<({loops}) -> ({loops})>"] * len(operands))
        kinds = ", ".join("#linalg.iterator_type<parallel>" for _ in operands[0].type.shape)
        attributes = {"indexing_maps": f"[{maps}]", "iterator_types": f"[{kinds}]"}
        attributes["operandSegmentSizes"] = f"array<i32: {len(operands) - 1}, 1>"
        op = self.op("linalg.generic", operands, [str(operands[-1].type)], 1, **attributes)
        return _with_body(op, [operand.raw.type.element_type for operand in operands], "linalg.yield")

    def loop(self, start: Value, end: Value, step: Value, carried: Value) -> Op:
        """Returns an `scf.for` that carries one value. Its body yields that as it is, at first."""
        op = self.op("scf.for", [start, end, step, carried], [str(carried.type)], 1)
        return _with_body(op, [start.raw.type, carried.raw.type], "scf.yield")

    def copy(self, op: Op, values: Mapping[Value, Value]) -> Op:
        """Writes a copy of the op, in which each of the `values` takes the place of its key."""
        copy = op.view(op.raw.clone(bindings().InsertionPoint(self._place.raw)).operation)
        for inner in (copy, *copy.walk()):
            for at, operand in enumerate(inner.operands):
                set_operand(inner, at, values.get(operand, operand))
        return copy


def set_operand(op: Op, at: int, value: Value) -> None:
    op.raw.operands[at] = value.raw


def _with_body(op: Op, types: Sequence[object], end: str) -> Op:
    ir = bindings()
    with op.raw.context, op.raw.location:
        block = op.raw.regions[0].blocks.append(*types)
        ir.Operation.create(end, [], [block.arguments[len(types) - 1]], ip=ir.InsertionPoint(block))
    return op
