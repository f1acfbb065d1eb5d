"""Lifts a kernel out of a model, into a module of its own that takes its operands and returns its results."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilegauge.ir.loops import Axis, Operand
from tilegauge.ir.marks import LIFTED, step_attribute
from tilegauge.ir.types import DTYPES, TensorType
from tilegauge.ir.values import parse_type, random_array

_NAME = "main_dispatch_0"
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "floordiv": operator.floordiv,
    "ceildiv": lambda top, bottom: -(-top // bottom),
    "rem": operator.mod,
    "mod": operator.mod,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Lifted:
    source: str
    arguments: tuple[TensorType, ...]
    dynamic_size: int  # the largest, or 0


class _Unknown(Exception):
    """A number that only running the model would give."""


def lift_kernels(flow: str, function: str, shapes: Sequence[Sequence[int]]) -> dict[str, Lifted]:
    """By name, each at the sizes of its first call when the arguments have `shapes`. Some cannot be lifted."""
    from iree.compiler import ir

    lifted = {}
    with ir.Context():
        module = ir.Module.parse(flow)
        tops = {symbol(op): op.operation for op in module.body.operations if "sym_name" in op.attributes}
        for name, top in tops.items():
            given = shapes if name in (function, f"{function}$async") else ()
            for op in nested(top) if top.name == "util.func" else ():
                entry = op.attributes["entry_points"][0].value if op.name == "flow.dispatch" else None
                if entry and entry[-1] not in lifted and tops[entry[0]].name == "flow.executable":
                    try:
                        lifted[entry[-1]] = _lift(op, tops[entry[0]], entry, given)
                    except _Unknown:
                        continue
    return lifted


def _lift(dispatch: Any, executable: Any, entry: Sequence[str], shapes: Sequence[Sequence[int]]) -> Lifted:
    workload, count, _, _ = dispatch.attributes["operandSegmentSizes"]
    values = list(dispatch.operands)
    lines, parameters, arguments = [], [], []
    sizes = [_evaluate(value, shapes) for value in values[workload + count :]]
    unread = iter(sizes)
    for number, value in enumerate(values):
        type = str(value.type)
        if type.startswith("tensor<"):
            if not (parsed := parse_type(type)):
                raise _Unknown
            arguments.append(TensorType(tuple(next(unread) if size is None else size for size in parsed[0]), parsed[1]))
            parameters.append(f"%v{number}: {type}")
        else:
            literal = _evaluate(value, shapes) if type.startswith("i") else "1.0"
            # Behind a barrier, or the compiler would fold it into the kernel, which it cannot do in the model.
            lines.append(f"%c{number} = arith.constant {literal} : {type}")
            lines.append(f"%v{number} = util.optimization_barrier %c{number} : {type}")
    results = [str(value.type) for value in dispatch.results]
    if not results or not all(map(parse_type, results)):
        raise _Unknown
    kept = {
        name: dispatch.attributes[name]
        for name in ("operandSegmentSizes", "tied_operands")
        if name in dispatch.attributes
    }
    properties = "".join(f", {name} = {value}" for name, value in kept.items())
    names = ", ".join(f"%r{number}" for number in range(len(results)))
    lines.append(
        f'{names} = "flow.dispatch"({", ".join(f"%v{number}" for number in range(len(values)))}) '
        f"<{{entry_points = [@{_NAME}::@{_NAME}_kernel]{properties}}}> "
        f": ({', '.join(str(value.type) for value in values)}) -> ({', '.join(results)})"
    )
    lines.append(f"return {names} : {', '.join(results)}")
    body = "".join(f"  {line}\n" for line in lines)
    main = f"func.func @main({', '.join(parameters)}) -> ({', '.join(results)}) {{\n{body}}}\n"
    return Lifted(f"{_executable_text(executable)}\n{main}", tuple(arguments), max(sizes, default=0))


def _executable_text(executable: Any) -> str:
    """Under a name that says nothing of its place in the model, so that equal kernels of any model come out equal."""
    text = str(executable.get_asm(use_local_scope=True))
    name = r'@(?:"(?:[^"\\]|\\.)*"|[\w$.-]+)'
    text = re.sub(rf"(flow\.executable \w+ ){name}", rf"\1@{_NAME}", text)
    text = re.sub(rf"(flow\.executable\.export \w+ ){name}", rf"\1@{_NAME}_kernel", text)
    # The attribute keeps the copies in a batch apart, for their rules and from IREE's search for duplicates.
    tag = f" attributes {{{step_attribute(LIFTED)}}} {{"
    text = re.sub(rf"(func\.func ){name}(.*) \{{$", rf"\1@{_NAME}_kernel\2{tag}", text, flags=re.M)

    def stand_in(found: re.Match[str]) -> str:
        if not (type := static_type(found[1])):
            raise _Unknown
        values = random_array(type, np.random.default_rng(0))
        literal = str(values.tolist()).lower() if type.dtype.name == "i1" else f'"0x{values.tobytes().hex()}"'
        return f"dense<{literal}> : {type}"

    return re.sub(r"dense_resource<[^>]*> : (tensor<[^>]*>)", stand_in, text)


def _evaluate(value: Any, shapes: Sequence[Sequence[int]]) -> int:
    """Follows the arithmetic on sizes back to constants and to the arguments' shapes."""
    op = getattr(value.owner, "operation", None)
    if op is None:
        raise _Unknown
    if op.name == "arith.constant":
        return int(op.attributes["value"].value)
    if op.name == "hal.buffer_view.dim":
        if (number := getattr(op.operands[0], "arg_number", len(shapes))) >= len(shapes):
            raise _Unknown
        return int(shapes[number][op.attributes["index"].value])
    if op.name in (
        "util.assume.int",
        "arith.index_cast",
        "arith.index_castui",
        "arith.extsi",
        "arith.extui",
        "arith.trunci",
    ):
        return _evaluate(op.operands[value.result_number], shapes)
    if op.name in ("affine.apply", "affine.min", "affine.max"):
        map = op.attributes["map"].value
        names = [*(f"d{at}" for at in range(map.n_dims)), *(f"s{at}" for at in range(map.n_symbols))]
        known = {name: _evaluate(operand, shapes) for name, operand in zip(names, op.operands, strict=True)}
        return (min if op.name == "affine.min" else max)(_affine(result, known) for result in map.results)
    if (found := re.fullmatch(r"arith\.(\w+?)[su]?i", op.name)) and found[1] in _ARITHMETIC:
        return _ARITHMETIC[found[1]](*(_evaluate(operand, shapes) for operand in op.operands))
    raise _Unknown


def _affine(expression: Any, known: Mapping[str, int]) -> int:
    from iree.compiler import ir

    if (text := str(expression)) in known or re.fullmatch(r"-?\d+", text):
        return known[text] if text in known else int(text)
    for kind in ("Add", "Mul", "Mod", "FloorDiv", "CeilDiv"):
        try:
            binary = getattr(ir, f"Affine{kind}Expr")(expression)
        except ValueError:
            continue
        return _ARITHMETIC[kind.lower()](_affine(binary.lhs, known), _affine(binary.rhs, known))
    raise _Unknown


def static_type(text: str) -> TensorType | None:
    """Of a tensor whose sizes are all known."""
    found = re.fullmatch(r"tensor<((?:\d+x)*)(\w+)>", text)
    if not found or found[2] not in DTYPES:
        return None
    return TensorType(tuple(map(int, found[1].split("x")[:-1])), DTYPES[found[2]])


def symbol(op: Any) -> str:
    return str(op.attributes["sym_name"].value)


def nested(op: Any) -> Iterator[Any]:
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from nested(inner.operation)


def read_operand(type: str, map: str) -> Operand | None:
    if not type.startswith("tensor<") or not (parsed := parse_type(type)):
        return None
    axes = []
    indices = map.rpartition("-> (")[2].removesuffix(")>").split(", ")
    for extent, index in zip(parsed[0], indices, strict=False):
        terms = [re.fullmatch(r"(d\d+)(?: \* (\d+))?", term) for term in index.split(" + ")]
        if not all(terms):
            return None
        axes.append(Axis(-1 if extent is None else extent, tuple((t[1], int(t[2] or 1)) for t in terms if t)))
    return Operand(parsed[1], tuple(axes))
