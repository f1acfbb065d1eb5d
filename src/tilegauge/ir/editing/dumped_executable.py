"""Makes a program of an executable that iree-compile dumped, as a source, a configuration or a benchmark.

The executable stays as it is, with its target and its tiles. The program's `main` calls it once, on tensors.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.types import parse_type

OPEN_SIZE = 128  # for a size that the dump does not tell, as far as its bounds allow
_SUBSPAN = "hal.interface.binding.subspan"
_PASSED_ON = ("arith.index_cast", "arith.extui", "arith.trunci", "iree_tensor_ext.dispatch.workload.ordinal")
_SHAPED = re.compile(r"(?:tensor|memref)<((?:[\d?]+x)*)(\w+)[,>]")
_PACKING = re.compile(r"innerDimsPos = \[([\d, ]+)\], innerTileSizes = \[([\d, ]+)\]")
_WORD_BITS = 32  # of a push constant


@dataclass(frozen=True)
class Caller:
    """A program that calls a dumped executable."""

    text: str
    backend: str  # as IREE names it, such as llvm-cpu
    guesses: Sequence[str]  # what the dump does not tell, and what stands in for it


@dataclass(frozen=True)
class _Span:
    """The part of a binding that holds one tensor."""

    shape: tuple[int, ...]
    element: str
    bits: int  # of an element
    offset_bytes: int
    is_read: bool
    is_written: bool

    @property
    def end_bytes(self) -> int:
        return self.offset_bytes + math.ceil(math.prod(self.shape) * self.bits / 8)


def is_benchmark(module: Op) -> bool:
    return any("iree.benchmark" in (op.attribute("iree.reflection") or "") for op in module.body)


def caller_of(module: Op) -> Caller | None:
    """Returns None for a module that is no such dump."""
    executables = list(module.symbols("hal.executable").values())
    if len(executables) != 1 or (module.body[1:] and not is_benchmark(module)):
        return None
    (executable,) = executables
    variant = next(executable.walk("hal.executable.variant"), None)
    exports = list(variant.walk("hal.executable.export")) if variant else []
    functions = {function.symbol: function for function in executable.walk("func.func")}
    if not (variant and len(exports) == 1 and exports[0].symbol in functions):
        raise TilegaugeError("only a dumped source, configuration or benchmark of one dispatch can be run alone")
    call = _Call(exports[0], functions[exports[0].symbol])
    main = call.function(f"@{executable.symbol}::@{variant.symbol}::@{exports[0].symbol}")
    text = str(executable.raw.get_asm(enable_debug_info=True, use_local_scope=True))
    # An executable is dumped without the data of its resources.
    text, constants = re.subn(r"dense_resource<[^>]*> : (\w+<([^>]*)>)", _made_up_constant, text)
    guesses = [f"a size of {size} for one that is open" for size in sorted(call.open_sizes)]
    guesses += ["made-up values for its constants"] if constants else []
    backend = re.findall(r'"([^"]*)"', variant.attribute("target") or "")[0]
    return Caller(f"{text}\n{main}\n", backend, guesses)


def _made_up_constant(found: re.Match[str]) -> str:
    if not (type := parse_type(found[2])):
        return found[0]
    shape, dtype = type
    # Any float whose bytes are all of these is an ordinary number.
    data = bytes(0x3C + at % 3 for at in range(math.prod(filter(None, shape)) * dtype.bits // 8))
    return f'dense<"0x{data.hex()}"> : {found[1]}' if dtype.is_float else f"dense<0> : {found[1]}"


def _tensor(shape: Sequence[int], element: str) -> str:
    return f"tensor<{'x'.join(map(str, [*shape, element]))}>"


class _Call:
    """Works out the push constants, the workload and the buffers that a dispatch needs, from its own code."""

    def __init__(self, export: Op, function: Op) -> None:
        self._name, layout = export.symbol, export.attribute("layout") or ""
        self._location = str(function.raw.location)
        self._constants = [0] * sum(map(int, re.findall(r"constants = (\d+)", layout)))
        self._assumed: dict[Value, int] = {}
        self.open_sizes: set[int] = set()
        for op in function.walk("util.assume.int"):
            self._assume(op)
        ordinals = {op.integer("ordinal"): op for op in function.walk("iree_tensor_ext.dispatch.workload.ordinal")}
        count = len(export.arguments[1:])  # the first is the device
        self._workload = [self._number(ordinals[at].results[0]) if at in ordinals else 1 for at in range(count)]
        self._is_read_only = ["ReadOnly" in one for one in re.findall(r"#hal\.pipeline\.binding<([^>]*)>", layout)]
        self._spans: dict[int, list[_Span]] = defaultdict(list)
        for op in function.walk(_SUBSPAN):
            self._spans[op.integer("binding") or 0].append(self._span(op))

    def _assume(self, op: Op) -> None:
        """A kernel that several calls share lists the bounds of each, and gets those of the first."""
        for operand, result, rows in zip(op.operands, op.results, op.raw_attribute("assumptions"), strict=True):
            bounds = {name: int(number) for name, number in re.findall(r"(\w+) = (\d+)", str(rows[0]))}
            low, high, step = bounds.get("umin", 0), bounds.get("umax", math.inf), bounds.get("udiv") or 1
            number = int(min(high, math.ceil(max(low, OPEN_SIZE) / step) * step))
            if low != high:
                self.open_sizes.add(number)
            self._assumed[result] = number
            self._set_constants(operand, number)

    def _set_constants(self, value: Value, number: int) -> None:
        """An index comes as one word, or as two that are shifted together."""
        if not (op := value.producer):
            return
        if op.name == "hal.interface.constant.load":
            self._constants[op.integer("ordinal") or 0] = number % 2**_WORD_BITS
        elif op.name == "arith.shli":
            self._set_constants(op.operands[0], number >> _WORD_BITS)
        elif op.name.startswith((*_PASSED_ON, "arith.ori")):
            for operand in op.operands:
                self._set_constants(operand, number)

    def _number(self, value: Value) -> int:
        if value in self._assumed:
            return self._assumed[value]
        if (op := value.producer) and (number := op.number("value")) is not None:
            return int(number)
        if op and op.name.startswith(_PASSED_ON):
            return self._number(op.operands[0])
        raise TilegaugeError(f"only its model tells the sizes of {self._name}; give that model to `tilegauge extract`")

    def _span(self, op: Op) -> _Span:
        type, (has_offset, _) = str(op.results[0].type), op.integers("operandSegmentSizes")
        numbers = map(self._number, op.operands)
        offset_bytes = next(numbers) if has_offset else 0
        if not ((found := _SHAPED.search(type)) and (bits := re.search(r"\d+", found[2].replace("index", "64")))):
            raise TilegaugeError(f"{self._name} cannot stand alone, since it takes or gives a {type}")
        shape = [next(numbers) if size == "?" else int(size) for size in found[1].split("x")[:-1]]
        if packing := _PACKING.search(type):
            for axis, tile in zip(*(map(int, listed.split(",")) for listed in packing.groups()), strict=True):
                shape[axis] += -shape[axis] % tile
        is_written = "readonly:" not in type and not self._is_read_only[op.integer("binding") or 0]
        # A memref does not say whether it is read.
        is_read = not is_written or "readwrite:" in type or _is_loaded(op)
        return _Span(tuple(shape), found[2], int(bits[0]), offset_bytes, is_read, is_written)

    def _buffer(self, binding: int) -> tuple[tuple[int, ...], str]:
        """Returns a binding's shape and element type: its tensor's, or flat if it holds more than that."""
        if not (spans := self._spans[binding]):
            return (1,), "i32"
        if len(spans) == 1 and not spans[0].offset_bytes:
            return spans[0].shape, spans[0].element
        return (math.ceil(8 * max(span.end_bytes for span in spans) / spans[0].bits),), spans[0].element

    def function(self, entry_point: str) -> str:
        """Returns a `main` that takes each binding that is read, and gives what is written."""
        bindings = range(len(self._is_read_only))
        types = [_tensor(*self._buffer(at)) for at in bindings]
        written = [at for at in bindings if any(span.is_written for span in self._spans[at])]
        # IREE binds a call's operands in their order, and then those results that are not written in place.
        last_read = [at for at in bindings if at not in written or any(span.is_read for span in self._spans[at])][-1:]
        inputs = range(last_read[0] + 1 if last_read else 0)
        lines = [f"%w{at} = arith.constant {size} : index" for at, size in enumerate(self._workload)]
        lines += [f"%p{at} = arith.constant {word} : i32" for at, word in enumerate(self._constants)]
        operands = {f"%p{at}": "i32" for at in range(len(self._constants))} | {f"%in{at}": types[at] for at in inputs}
        workload = f"[{', '.join(f'%w{at}' for at in range(len(self._workload)))}]" if self._workload else ""
        results = {f"%out{at}": f"%in{at}" if at in inputs else types[at] for at in written}
        call = f"flow.dispatch {entry_point}{workload}({', '.join(operands)})"
        signature = f"({', '.join(operands.values())}) -> ({', '.join(results.values())})"
        lines.append(f"{', '.join(results)} = {call} : {signature} {self._location}")
        returned: dict[str, str] = {}
        for at in written:
            returned |= self._outputs(at, types[at], lines) if at not in inputs else {f"%out{at}": types[at]}
        arguments, gives = ", ".join(f"%in{at}: {types[at]}" for at in inputs), ", ".join(returned.values())
        lines.append(f"util.return {', '.join(returned)} : {gives}")
        return "\n  ".join([f"util.func public @main({arguments}) -> ({gives}) {{", *lines]) + "\n}"

    def _outputs(self, binding: int, type: str, lines: list[str]) -> dict[str, str]:
        """Adds the lines that cut what was written out of a result, whose other bytes are left to chance."""
        spans, outputs = self._spans[binding], {}
        if len(spans) == 1 and not spans[0].offset_bytes:
            return {f"%out{binding}": type}
        for at, span in enumerate(spans):
            start, end = (8 * place // spans[0].bits for place in (span.offset_bytes, span.end_bytes))
            name, own = f"%part{binding}_{at}", _tensor([end - start], spans[0].element)
            lines.append(f"{name} = tensor.extract_slice %out{binding}[{start}] [{end - start}] [1] : {type} to {own}")
            outputs[name] = own
        return outputs


def _is_loaded(op: Op) -> bool:
    """Says whether anything but a store reaches a buffer, through any views of it."""
    users = [user for user in op.results[0].users if user.results]
    views = [user for user in users if "memref" in str(user.results[0].type)]
    return len(views) < len(users) or any(map(_is_loaded, views))
