"""Takes one dispatch out of a module at the `flow` phase, and has that module trace what it reads and writes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.ir.ops import Op, Type, Value, bindings, parse
from tilegauge.ir.reading.origins import EXECUTABLES


def _is_tensor(type: Type) -> bool:
    return isinstance(type.raw, bindings().RankedTensorType)


def _is_encoded(type: Type) -> bool:
    return _is_tensor(type) and type.raw.encoding is not None


def _plain(type: Type) -> str:
    """Spells a type without the encoding that data tiling has given it."""
    return f"{str(type).partition(',')[0]}>" if _is_encoded(type) else str(type)


def _is_counters(value: Value) -> bool:
    """Says whether a tensor is a row of zeros in i32, such as the one in which our workgroups claim their numbers."""
    splat = value.producer
    if not (splat and splat.name == "flow.tensor.splat" and re.fullmatch(r"tensor<\d+xi32>", str(value.type))):
        return False
    number = splat.operands[0].producer
    return bool(number and number.number("value") == 0)


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


class LoneDispatch:
    """The first call of a dispatch. Its values are its operands and then its results, and go by their position.

    A tensor that data tiling has packed is traced, taken and given in its plain layout.
    """

    def __init__(self, flow: Op, name: str) -> None:
        calls = (call for function in flow.symbols("util.func").values() for call in function.walk("flow.dispatch"))
        call = next(call for call in calls if call.entry_point[1] == name)
        self._flow, self._call, self._values = flow, call, [*call.operands, *call.results]
        self.types = [value.type for value in self._values]
        if odd := [type for type in self.types if not type.dtype]:
            raise TilegaugeError(f"{name} cannot stand alone, since it takes or gives a {odd[0]}")
        workload, arguments, *_ = call.integers("operandSegmentSizes")
        sizes = iter(range(workload + arguments, len(call.operands)))
        self._open_sizes = [[next(sizes) for size in type.shape if size is None] for type in self.types]
        tensors = [at for at, value in enumerate(call.operands) if _is_tensor(value.type)]
        self.counters = [at for at in tensors if _is_counters(self._values[at])]  # no other values will do
        self.inputs = [at for at in tensors if at not in self.counters]
        self.outputs = list(range(len(call.operands), len(self.types)))
        self.scratch = [at for at in self.outputs if not self._values[at].users]  # what they hold is left to chance
        self.constants = {  # the numbers that the compiler knows
            at: number
            for at, value in enumerate(call.operands)
            if at not in tensors and value.producer and (number := value.producer.number("value")) is not None
        }

    def _shaped(self, at: int, is_plain: bool = True) -> str:
        type = _plain(self.types[at]) if is_plain else str(self.types[at])
        sizes = _listed(f"%v{size}" for size in self._open_sizes[at])
        return f"{type}{{{sizes}}}" if sizes else type

    def _packing(self, at: int) -> str:
        """Returns the line that makes an operand of `%plain`."""
        op = "encode" if _is_encoded(self.types[at]) else "reshape"
        return f"%v{at} = flow.tensor.{op} %plain{at} : {self._shaped(at)} -> {self._shaped(at, is_plain=False)}"

    def _unpacking(self, at: int) -> str:
        op = "encode" if _is_encoded(self.types[at]) else "reshape"
        return f"%plain{at} = flow.tensor.{op} %v{at} : {self._shaped(at, is_plain=False)} -> {self._shaped(at)}"

    def traced(self) -> Op:
        """Changes the module so that it traces each value as a tensor, under its position, and returns it whole."""
        operands = [at for at in range(len(self._call.operands)) if at not in self.counters]
        self._insert([self._trace(at) for at in operands], is_before=True)
        self._insert(list(map(self._trace, self.outputs)), is_before=False)
        return self._flow

    def _trace(self, at: int) -> str:
        type, number, lines = self.types[at], f"%v{at}", []
        if _is_tensor(type):
            return f'{self._unpacking(at)}\nflow.tensor.trace "{at}" = [%plain{at} : {self._shaped(at)}]'
        if str(type) == "index":
            lines, number = [f"%n{at} = arith.index_cast %v{at} : index to i64"], f"%n{at}"
        lines.append(f"%t{at} = flow.tensor.splat {number} : tensor<{type.dtype}>")
        return "\n".join([*lines, f'flow.tensor.trace "{at}" = [%t{at} : tensor<{type.dtype}>]'])

    def _parsed(self, lines: Iterable[str]) -> Any:
        return bindings().Module.parse("\n".join(lines), self._flow.raw.context)

    def _insert(self, lines: Sequence[str], is_before: bool) -> None:
        arguments = _listed(f"%v{at}: {type}" for at, type in enumerate(self.types))
        module = self._parsed([f"util.func @traces({arguments}) {{", *lines, "util.return }"])
        block = module.body.operations[0].regions[0].blocks[0]
        for argument, value in zip(block.arguments, self._values, strict=True):
            argument.replace_all_uses_with(value.raw)
        ops = list(block.operations)[:-1]
        for op in ops if is_before else reversed(ops):
            (op.move_before if is_before else op.move_after)(self._call.raw)

    def source(self, shapes: Mapping[int, Sequence[int]], numbers: Mapping[int, float]) -> Op:
        """Returns a module whose `main` makes just this call, on tensors of these shapes and on these numbers."""
        fixed = {at: f"tensor<{'x'.join(map(str, [*shapes[at], self.types[at].raw.element_type]))}>" for at in shapes}
        results = _listed(fixed[at] for at in self.outputs)
        executable = self._flow.symbols(*EXECUTABLES)[self._call.entry_point[0]]
        lines = [
            executable.text(),
            f"util.func public @main({_listed(f'%in{at}: {fixed[at]}' for at in self.inputs)}) -> ({results}) {{",
            *(self._number(at, number) for at, number in numbers.items()),
            *(f"%plain{at} = flow.tensor.reshape %in{at} : {fixed[at]} -> {self._shaped(at)}" for at in self.inputs),
            *map(self._packing, self.inputs),
            "%zero = arith.constant 0 : i32",
            *(f"%v{at} = flow.tensor.splat %zero : {self.types[at]}" for at in self.counters),
            self._call_text(),
            *map(self._unpacking, self.outputs),
            *(f"%out{at} = flow.tensor.reshape %plain{at} : {self._shaped(at)} -> {fixed[at]}" for at in self.outputs),
            f"util.return {_listed(f'%out{at}' for at in self.outputs)} : {results} }}",
        ]
        module = self._parsed(lines)
        parsed = module.body.operations[0]  # its text has lost the data of any constant that is a resource
        executable.raw.clone(ip=bindings().InsertionPoint(parsed))
        parsed.operation.erase()
        tidy = bindings("passmanager").PassManager.parse("builtin.module(util.func(canonicalize))", module.context)
        tidy.run(module.operation)
        return parse(str(module))

    def _number(self, at: int, number: float) -> str:
        """The kernel must not be specialised for a number that the model learns only as it runs."""
        op, dtype = "arith.constant" if at in self.constants else "util.unfoldable_constant", self.types[at].dtype
        literal = f"{number:.17e}" if dtype and dtype.is_float else int(number)
        return f"%v{at} = {op} {literal} : {self.types[at]}"

    def _call_text(self) -> str:
        """Returns the call in MLIR's generic form, without the device that the model gave it."""
        count, names = len(self._call.operands), [f"%v{at}" for at in range(len(self.types))]
        attributes = _listed(f"{key} = {text}" for key, text in self._call.attributes.items() if "affinity" not in key)
        type = f"({_listed(self.types[:count])}) -> ({_listed(self.types[count:])})"
        return f'{_listed(names[count:])} = "flow.dispatch"({_listed(names[:count])}) {{{attributes}}} : {type}'
