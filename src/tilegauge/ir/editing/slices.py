"""Cuts some ops out of a function, as a function of their own. What they read from the others become its arguments."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegauge.ir.editing.entry import FUNCTIONS, entry_of, valid_text
from tilegauge.ir.ops import Op, Place, Value, bindings, parse
from tilegauge.ir.reading.open_shapes import inputs_of

FUNCTION = "main"  # of every slice
_IMPORT, _EXPORT = "hal.tensor.import", "hal.tensor.export"
_HANDING_OVER = ("hal.tensor.barrier", "hal.tensor.alias")  # their first operands are their results
_IREE_DIALECTS = ("iree", "flow.", "stream.", "hal.", "vm.", "util.")  # a module's other attributes are an exporter's
_WITHOUT_WORK = ("tensor.empty", "linalg.fill", "tensor.splat")


@dataclass(frozen=True)
class Slice:
    text: str
    arguments: list[Value]  # each as the whole function has it


def is_tensor(value: Value) -> bool:
    return str(value.type).startswith(("tensor<", "!torch.vtensor<"))


def _is_step(op: Op) -> bool:
    """Constants, fills and arithmetic on sizes are no steps, and go wherever they are needed."""
    if op.name in (_IMPORT, _EXPORT, *_HANDING_OVER, *_WITHOUT_WORK):
        return False
    return bool(op.body) or not op.results or (bool(op.operands) and any(map(is_tensor, op.results)))


def _reads(op: Op) -> Iterator[Value]:
    """Yields the values that an op takes from outside itself, also within its regions."""
    ops = [op, *op.walk()]
    own = {value for one in ops for value in (*one.block_arguments, *one.results)}
    return (value for one in ops for value in one.operands if value not in own)


class Slicer:
    """One function of a module. Its steps are the ops that do its work, of which a slice keeps some."""

    def __init__(self, source: str | Path, name: str) -> None:
        self._module = parse(source)
        if any(self._module.walk("func.call", "util.call")):
            self._module.run_passes(["inline{default-pipeline=}"])
        function = entry_of(self._module, name)
        assert function
        self._function, self._entry_names = function, (name, function.symbol)
        for op in function.walk(*_HANDING_OVER):
            for result, operand in zip(op.results, op.operands, strict=False):
                result.raw.replace_all_uses_with(operand.raw)
        self.inputs = [_as_tensor(argument) for argument in inputs_of(function)]
        self.outputs = [_exported(value) for value in function.body[-1].operands]
        self._ops = [op for block in function.blocks for op in block[:-1]]
        self._reads = {op: list(dict.fromkeys(_reads(op))) for op in self._ops}
        self.steps = list(filter(_is_step, self._ops))
        self._steps = set(self.steps)

    @property
    def constants(self) -> list[Value]:
        """The tensors that no step makes and no caller gives: weights, fills, and empty ones of open sizes."""
        ops = (op for op in self._ops if op not in self._steps and op.name != _IMPORT)
        made = (value for op in ops if op.operands or op.name != "tensor.empty" for value in op.results)
        return [value for value in made if is_tensor(value) and value.users]

    def steps_at(self, places: Collection[Place]) -> list[Op]:
        """Returns the steps that come from one of these places, or that hold an op that does."""
        return [
            step for step in self.steps if any(one in places for op in (step, *step.walk()) for one in op.places[:1])
        ]

    def behind(self, values: Iterable[Value], known: Collection[Value] = (), depth: int | None = None) -> list[Op]:
        """Returns the steps that make these values from the known ones, or only the last `depth` on each path."""
        found, level, steps_back = set[Op](), list(values), 0
        while level and steps_back != depth:
            steps = [op for op in self._needed(level, known, ())[0] if op not in found]
            found.update(steps)
            level, steps_back = [value for op in steps for value in self._reads[op]], steps_back + 1
        return [step for step in self.steps if step in found]

    def _needed(
        self, values: Iterable[Value], given: Collection[Value], kept: Collection[Op]
    ) -> tuple[set[Op], set[Op], list[Value]]:
        """Follows values back as far as steps. Returns those not `kept`, the other ops passed, and the open ends."""
        steps, passed, ends, waiting = set[Op](), set[Op](), dict[Value, None](), list(values)[::-1]
        while waiting:
            op = (value := waiting.pop()).producer
            if not op or op.name == _IMPORT or value in given:
                ends[value] = None
            elif op in self._steps and op not in kept:
                steps.add(op)
                ends[value] = None
            elif op not in self._steps and op not in passed:
                passed.add(op)
                waiting += self._reads[op][::-1]
        return steps, passed, list(ends)

    def results_of(self, kept: Sequence[Op]) -> list[Value]:
        """Returns what these steps make that the function gives, that other ops read, or that nothing reads."""
        inside = set(kept)
        read = {value for op in kept for value in self._reads[op]}
        others = (op for op in self.steps if op not in inside)
        wanted = {*self.outputs, *(value for op in others for value in self._reads[op])}
        wanted.update(value for op in kept if read.isdisjoint(op.results) for value in op.results)
        return [
            value for op in kept for value in op.results if value in wanted and (is_tensor(value) or value.type.dtype)
        ]

    def cut(self, kept: Sequence[Op], results: Sequence[Value], freed: Collection[Value] = ()) -> Slice | None:
        """Returns a module whose function has just these steps, or None if there can be none.

        The constants that are `freed` become arguments too.
        """
        reads = [*(value for op in kept for value in self._reads[op]), *results]
        inside = set(kept)
        _, passed, arguments = self._needed(reads, freed, inside)
        module = self._shell(arguments, results)
        function = module.body[-1]
        copies = {old.raw: new.raw for old, new in zip(arguments, function.arguments, strict=True)}
        ir, block = bindings(), function.raw.regions[0].blocks[0]
        for op in self._ops:
            if op in inside or op in passed:
                _copy(op, function, copies)
        returned = [copies[value.raw] for value in results]
        ir.Operation.create("func.return", operands=returned, loc=function.raw.location, ip=ir.InsertionPoint(block))
        with suppress(ir.MLIRError):
            module.run_passes(["symbol-dce"])
        return Slice(text, arguments) if (text := valid_text(module)) else None

    def _shell(self, arguments: Sequence[Value], results: Sequence[Value]) -> Op:
        """Returns a module with the other symbols of ours, and last an empty function of these types."""
        ir, context = bindings(), self._module.raw.context
        with context, ir.Location.unknown():
            module = self._module.view(ir.Operation.create("builtin.module", regions=1))
            for name in self._module.attributes:
                if name.startswith(_IREE_DIALECTS):
                    module.raw.attributes[name] = self._module.raw_attribute(name)
            with ir.InsertionPoint(module.raw.regions[0].blocks.append()):
                for op in self._module.body:
                    if op.symbol not in (*self._entry_names, FUNCTION):
                        copy = op.raw.clone()
                        if op.symbol and (op.name in FUNCTIONS or op.name.endswith((".global", ".executable"))):
                            copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
                types = [value.type.raw for value in arguments], [value.type.raw for value in results]
                # PyTorch's dialect keeps an ONNX model's opset on the function.
                own = (name for name in self._function.attributes if name.startswith("torch."))
                attributes = {name: self._function.raw_attribute(name) for name in own}
                attributes["sym_name"] = ir.StringAttr.get(FUNCTION)
                attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))
                ir.Operation.create("func.func", attributes=attributes, regions=1).regions[0].blocks.append(*types[0])
        return module


def _copy(op: Op, function: Op, copies: dict[Any, Any]) -> None:
    """Adds an op to the end of the function. `copies` has the bindings' values there, by those that they stand for."""
    copy = function.view(op.raw.clone(ip=bindings().InsertionPoint(function.raw.regions[0].blocks[0])).operation)
    for one in (copy, *copy.walk()):
        for at, value in enumerate(one.operands):
            if value.raw in copies:
                one.raw.operands[at] = copies[value.raw]
    for old, new in zip(op.results, copy.results, strict=True):
        copies.setdefault(old.raw, new.raw)


def _as_tensor(argument: Value) -> Value:
    """Returns the tensor that an argument is imported as, whose sizes are from now on read from that tensor."""
    if not (imports := [op for op in argument.users if op.name == _IMPORT]):
        return argument
    ir, (tensor,) = bindings(), imports[0].results
    for op in argument.users:
        if op.name == "hal.buffer_view.dim":
            index, place = op.results[0].type.raw, {"loc": op.raw.location, "ip": ir.InsertionPoint(op.raw)}
            axis = ir.Operation.create("arith.constant", [index], [], {"value": op.raw_attribute("index")}, **place)
            size = ir.Operation.create("tensor.dim", [index], [tensor.raw, axis.result], **place)
            size.move_after(imports[0].raw)
            for use in list(op.results[0].raw.uses):
                if use.owner.operation.name != _IMPORT:
                    use.owner.operands[use.operand_number] = size.result
    return tensor


def _exported(value: Value) -> Value:
    """Returns the tensor behind a function's result, as a step has made it."""
    return value.producer.operands[0] if value.producer and value.producer.name == _EXPORT else value
