"""The steps of a .tflite file, some of them as a file of their own, and LiteRT's time for each.

A tensor's name is its number in the file, since TFLite's own names may be empty or repeated.
"""

import time
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from pathlib import Path
from statistics import median
from typing import Any

from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils

from tilegauge.core.cases import Array
from tilegauge.frontends.importer import Port
from tilegauge.frontends.pieces import Dataflow, Excerpt, Rounding, Step, given_name, serve
from tilegauge.frontends.scripts.tflite import keep_subgraph, load, op_name

_ARRAY_TYPES = ("FLOAT", "INT", "UINT", "BOOL")
_QUANTIZED_TYPES = ("INT8", "UINT8", "INT16")
_VIEWS = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "PAD"}
_ELEMENTWISE = {
    *("QUANTIZE", "DEQUANTIZE", "ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM", "CONCATENATION"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "LOGISTIC", "TANH", "HARD_SWISH", "GELU"),
}


def _names(tensors: Sequence[int] | None) -> tuple[str, ...]:
    """An input that an op leaves out is -1."""
    return tuple(str(at) for at in tensors or () if at >= 0)


def dataflow(model: Any) -> Dataflow:
    graph, steps, roundings = model.subgraphs[0], [], {}
    for op in graph.operators:
        results = [graph.tensors[at] for at in op.outputs or ()]
        nodes = tuple(tensor.name.decode() for tensor in results[:1] if tensor.name)
        is_array = all(flatbuffer_utils.type_to_name(tensor.type).startswith(_ARRAY_TYPES) for tensor in results)
        name, outputs = op_name(model, op), _names(op.outputs)
        mixes = name not in _VIEWS | _ELEMENTWISE
        steps.append(Step(nodes, _names(op.inputs), outputs, is_array, name != "SHAPE", op=name, mixes=mixes))
        # A view or a padding rounds nothing, and is part of the rewrite that reads it.
        for output in (at for at in outputs if name not in _VIEWS and _is_quantized(graph.tensors[int(at)])):
            roundings[output] = Rounding(steps=2 if name == "SOFTMAX" else 1)
    return Dataflow(_names(graph.inputs), _names(graph.outputs), tuple(steps), roundings)


def _is_quantized(tensor: Any) -> bool:
    has_scale = tensor.quantization is not None and tensor.quantization.scale is not None
    return has_scale and flatbuffer_utils.type_to_name(tensor.type) in _QUANTIZED_TYPES


def _serialized(whole: Any, excerpt: Excerpt) -> bytes:
    model, source = copy(whole), whole.subgraphs[0]
    graph, numbers = copy(source), dict[int, int]()
    model.subgraphs, model.buffers = [graph, *deepcopy(whole.subgraphs[1:])], list(map(copy, whole.buffers))
    graph.tensors, graph.operators = [], [deepcopy(source.operators[at]) for at in excerpt.steps]

    def added(at: int) -> int:
        graph.tensors.append(copy(source.tensors[at]))
        return len(graph.tensors) - 1

    def own(at: int) -> int:
        if at >= 0 and at not in numbers:
            numbers[at] = added(at)
        return numbers.get(at, at)

    given = {int(port.name): added(int(port.name)) for port in excerpt.inputs}
    for port, tensor in zip(excerpt.inputs, graph.tensors, strict=True):
        tensor.name = given_name(port.name).encode()
        if port.sizes and all(isinstance(size, int) for size in port.sizes):
            tensor.shape = list(port.sizes)
    for op in graph.operators:
        op.inputs = [given[at] if at in given else own(at) for at in op.inputs or ()]
        op.outputs, op.intermediates = list(map(own, op.outputs or ())), list(map(own, op.intermediates or ()))
    graph.inputs, graph.outputs = list(given.values()), [own(int(port.name)) for port in excerpt.outputs]
    keep_subgraph(model, 0)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def write(model: Any, excerpt: Excerpt, output: Path) -> None:
    output.write_bytes(_serialized(model, excerpt))


def _invoked(model: Any, excerpt: Excerpt, values: Mapping[str, Array], threads: int) -> Any:
    interpreter = Interpreter(model_content=_serialized(model, excerpt), num_threads=threads)
    interpreter.allocate_tensors()
    for port, found in zip(excerpt.inputs, interpreter.get_input_details(), strict=True):
        interpreter.set_tensor(found["index"], values[port.name])
    interpreter.invoke()
    return interpreter


def node_times(model: Any, inputs: list[Array], threads: int, repeats: int) -> Mapping[str, float]:
    """Python cannot reach LiteRT's profiler, so each op is timed alone, on the inputs that it has in the model."""
    flow, times_ns = dataflow(model), dict[str, float]()
    values = dict(zip(flow.inputs, inputs, strict=True))
    for piece in flow.pieces({node for step in flow.steps for node in step.nodes}):
        ports = {name: Port(name, None, values[name].shape) for name in piece.inputs}
        interpreter = _invoked(model, Excerpt.of([piece], ports, piece.inputs), values, threads)
        values[piece.output], samples_ns = interpreter.get_tensor(interpreter.get_output_details()[0]["index"]), []
        for _ in range(repeats):
            start = time.perf_counter_ns()
            interpreter.invoke()
            samples_ns.append(time.perf_counter_ns() - start)
        times_ns |= dict.fromkeys(piece.nodes[-1:], median(samples_ns))
    return times_ns


if __name__ == "__main__":
    serve(lambda path, _: load(path), dataflow, write, node_times)
