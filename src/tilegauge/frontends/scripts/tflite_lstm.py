"""TFLite's fused LSTM, which the converter lacks. It passes through as a custom op, and then becomes a call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tilegauge.core.cases import Array
from tilegauge.ir.editing.loops import mark_recurrence
from tilegauge.ir.guards.building import Builder
from tilegauge.ir.loops import Operand
from tilegauge.ir.ops import Op, bindings
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import Size, Symbol, size_of
from tilegauge.ir.types import DTYPES
from tilegauge.ir.writing.emit import Function
from tilegauge.ir.writing.recurrence import recurrence_text

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_F32 = DTYPES["f32"]
_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES = 1, 5, 12  # among the op's inputs, where those of the four gates begin
_STATES = (18, 19)
_GATES = (0, 3, 1, 2)  # TFLite's number for each gate of a `Recurrence`
_OTHER_INPUTS = {"peepholes": (9, 10, 11), "a projection": (16, 17), "layer norms": (20, 21, 22, 23)}
_ACTIVATIONS = {schema.ActivationFunctionType.TANH: "Tanh", schema.ActivationFunctionType.RELU: "Relu"}


@dataclass(frozen=True)
class Lstm:
    layer: Recurrence
    is_time_major: bool
    weights: Array
    biases: Array
    recurrent_weights: Array


def why_declined(model: Any, graph: Any, op: Any) -> str | None:
    """Returns the end of a sentence about the op, if it is not taken."""
    given = {at: graph.tensors[index] for at, index in enumerate(op.inputs) if index >= 0}
    for name, places in _OTHER_INPUTS.items():
        if not given.keys().isdisjoint(places):
            return f"has {name}"
    if _WEIGHTS not in given or op.builtinOptions.diagonalRecurrentTensors:
        return "has coupled gates, or diagonal weights"
    if any(tensor.type != schema.TensorType.FLOAT32 for tensor in given.values()):
        return "is quantized"
    if op.builtinOptions.fusedActivationFunction not in _ACTIVATIONS:
        return "has another activation than tanh and ReLU"
    if any(model.buffers[tensor.buffer].data is None for at, tensor in given.items() if at not in (0, *_STATES)):
        return "has weights that are not constant"
    if any(sum(op.inputs[at] in other.inputs for other in graph.operators) > 1 for at in _STATES):
        return "shares its state with another op"
    return None


def read_lstm(model: Any, graph: Any, op: Any) -> Lstm:
    """Returns the layer of an op that `why_declined` has no word against."""

    def stacked(first: int) -> Array:
        tensors = (graph.tensors[op.inputs[first + gate]] for gate in _GATES)
        return np.concatenate([np.frombuffer(bytes(model.buffers[one.buffer].data), "<f4") for one in tensors])

    options, biases = op.builtinOptions, stacked(_BIASES)
    activations = ("Sigmoid", *[_ACTIVATIONS[options.fusedActivationFunction]] * 2)
    layer = Recurrence("LSTM", len(biases) // 4, "f32", (False,), activations, memory_clip=max(options.cellClip, 0))
    return Lstm(layer, bool(options.timeMajor), stacked(_WEIGHTS), biases, stacked(_RECURRENT_WEIGHTS))


def put_in(module: Op, custom: Op, lstm: Lstm, name: str) -> Any:
    """Replaces the custom op by a call. Returns a module that must outlive `module`, which has taken its ops."""
    ir, (sequence,), (result,) = bindings(), custom.operands, custom.results
    shape = [size or size_of(Symbol(f"n{axis}", ())) for axis, size in enumerate(sequence.type.shape)]
    parsed = ir.Module.parse(_functions_text(lstm, shape, name), module.raw.context)
    steps, whole = functions = list(parsed.body)
    for function in functions:
        module.raw.regions[0].blocks[0].append(function)
    for op in module.view(whole.operation).walk():
        op.raw.location = custom.raw.location
        if op.name == "util.call":
            mark_recurrence(lstm.layer, steps, op.raw)
    builder, (type,) = Builder(custom), whole.attributes["function_type"].value.results
    output = builder.value("util.call", [sequence], type, callee=f"@{name}")
    result.raw.replace_all_uses_with(builder.value("tensor.cast", [output], result.type).raw)
    custom.raw.erase()
    return parsed


def _functions_text(lstm: Lstm, shape: list[Size], name: str) -> str:
    """Returns the function of the steps, and then that of the whole op. Each call starts from a state of zeros."""
    layer, own_loops = lstm.layer, "tbk" if lstm.is_time_major else "btk"
    extents: dict[str, Size] = {**dict(zip(own_loops, shape, strict=True)), "n": len(lstm.biases)}
    steps, batch = extents["t"], extents["b"]
    types = layer.arguments(steps, batch)
    x, rows, row, sums = (Operand.over(_F32, extents, loops) for loops in (own_loops, "nk", "n", "tbn"))
    fn = Function([x.type, rows.type, row.type, types["weights"]], name)
    sequence, weights, biases, recurrent_weights = fn.arguments
    for position, array in enumerate((lstm.weights, lstm.biases, lstm.recurrent_weights), 1):
        fn.embed(position, array.tobytes())

    def add_product(left: str, right: str, total: str) -> str:
        return fn.arithmetic("add", total, fn.arithmetic("mul", left, right, _F32), _F32)

    def add_bias(total: str, bias: str, _: str) -> str:
        return fn.arithmetic("add", total, bias, _F32)

    products = fn.generic("product", "tbnk", [(sequence, x), (weights, rows), (fn.zeros(sums.type), sums)], add_product)
    inputs = fn.generic("inputs", "tbn", [(products, sums), (biases, row), (fn.empty(sums.type), sums)], add_bias)
    arguments = [fn.regroup(inputs, types["inputs"].shape), recurrent_weights, fn.zeros(types["starts"])]
    (whole,) = fn.call(f"{name}_steps", arguments, [layer.result(steps, batch)])
    outputs = fn.regroup(fn.slice(whole, (steps, 1, batch, layer.units)), (steps, batch, layer.units))
    own = fn.text(fn.transpose(outputs, [0, 1, 2] if lstm.is_time_major else [1, 0, 2]))
    return f"{recurrence_text(layer, steps, batch, f'{name}_steps')}\n{own}"
