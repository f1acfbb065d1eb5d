"""Turns a dispatch back into a function in linalg, so that it can be compiled under other flags, tiles and rewrites."""

import math
import re

import numpy as np

from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import fixed_shape

_BINDING = re.compile(r"!\w+\.dispatch\.tensor<(\w+):(tensor<[\dx]*\w+>)>")
_SLICE = r"offsets = (\[.*?\]), sizes = (\[.*?\]), strides = (\[.*?\])"
_LOAD = re.compile(rf"\w+\.dispatch\.tensor\.load (%\w+), {_SLICE} : {_BINDING.pattern} ->")
_STORE = re.compile(rf"\w+\.dispatch\.tensor\.store (%\S+), (%\w+), {_SLICE} : (.*) -> {_BINDING.pattern}")
_MOST_EMBEDDED_ELEMENTS = 1 << 24


def dispatch_function(flow: Op, name: str) -> str | None:
    """Returns a module whose `main` does the work of one dispatch, with random constants for its weights.

    There is none for a dispatch that takes a number, a tensor of open size or one with an encoding, and for ours.
    """
    executables = flow.symbols("flow.executable").values()
    function = next((op for one in executables for op in one.walk("func.func") if op.symbol == name), None)
    call = next((op for op in flow.walk("flow.dispatch") if op.entry_point[1] == name), None)
    if not (function and call):
        return None
    bindings = [found for value in function.arguments if (found := _BINDING.fullmatch(str(value.type)))]
    body = function.text().split("\n")[1:-2]  # without its signature, its return and its brace
    if len(bindings) < len(function.arguments) or any("__elided__" in line for line in body):
        return None

    operands = call.operands[call.integers("operandSegmentSizes")[0] :]
    arguments, lines = [], []
    results: dict[str, tuple[str, str]] = {}  # the latest value of each binding that is written, and its type
    for position, (access, type) in enumerate(binding.groups() for binding in bindings):
        if access == "writeonly":
            lines.append(f"%arg{position} = tensor.empty() : {type}")
        elif access == "readonly" and (weights := _weights_like(operands[position])):
            lines.append(f'%arg{position} = arith.constant dense<"0x{weights.hex()}"> : {type}')
        else:
            arguments.append(f"%arg{position}: {type}")
    for number, line in enumerate(body):
        if store := _STORE.search(line):
            value, binding, offsets, sizes, strides, stored, _, whole = store.groups()
            target = results.get(binding, (binding, whole))[0]
            line = f"%stored{number} = tensor.insert_slice {value} into {target}{offsets}{sizes}{strides}"
            line += f" : {stored} into {whole}"
            results[binding] = f"%stored{number}", whole
        lines.append(_LOAD.sub(r"tensor.extract_slice \1\2\3\4 : \6 to", line))
    if not results:
        return None
    values, types = (", ".join(column) for column in zip(*results.values(), strict=True))
    return "\n".join(
        [f"func.func @main({', '.join(arguments)}) -> ({types}) {{", *lines, f"return {values} : {types}", "}"]
    )


def _weights_like(operand: Value) -> bytes | None:
    """Returns random elements for a constant matrix or filter, which a build may pack once and for all."""
    producer, type = operand.producer, operand.type.tensor
    while producer and producer.name == "flow.tensor.reshape":
        producer = producer.operands[0].producer
    is_constant = producer and (producer.name.endswith(".constant") or producer.has("is_immutable"))
    if not (is_constant and type and len(type.shape) > 1 and (type.dtype.is_float or type.dtype.bits == 8)):
        return None
    count, scale = math.prod(fixed_shape(type.shape)), 1 if type.dtype.is_float else 30
    if count > _MOST_EMBEDDED_ELEMENTS:
        return None
    return (scale * np.random.default_rng(0).standard_normal(count)).astype(type.dtype.numpy).tobytes()
