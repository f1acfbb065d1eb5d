"""Finds the quantized tensors of a .tflite file, and cuts it there. `ScriptedCutter` runs this as a script.

A tensor's name is its number in the file, since TFLite's own names may be empty or repeated.
"""

import copy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from ai_edge_litert.tools import flatbuffer_utils

from tilegauge.frontends.importer import Port
from tilegauge.frontends.layers import Operation, QuantizedGraph, Rounding, given_name
from tilegauge.frontends.scripts.tflite import load

_VIEWS = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "PAD"}
_ELEMENTWISE = {
    *("QUANTIZE", "DEQUANTIZE", "ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM", "CONCATENATION"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "LOGISTIC", "TANH", "HARD_SWISH", "GELU"),
}
_QUANTIZED_TYPES = ("INT8", "UINT8", "INT16")


def read(model: Any) -> QuantizedGraph:
    graph, operations, roundings = model.subgraphs[0], [], {}
    varying = set(graph.inputs)
    for operator in graph.operators:
        op, inputs = str(flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)), _numbers(operator.inputs)
        if op == "SHAPE" or varying.isdisjoint(inputs) or not (outputs := _numbers(operator.outputs)):
            continue
        name, mixes = (graph.tensors[outputs[0]].name or b"").decode() or op, op not in _VIEWS | _ELEMENTWISE
        operations.append(Operation(name, op, _names([at for at in inputs if at in varying]), _names(outputs), mixes))
        varying.update(outputs)
        # A view or a padding rounds nothing, and is part of the rewrite that reads it.
        for at in (at for at in outputs if op not in _VIEWS and _is_quantized(graph.tensors[at])):
            roundings[str(at)] = Rounding(steps=2 if op == "SOFTMAX" else 1)
    return QuantizedGraph(_names(graph.inputs), _names(graph.outputs), tuple(operations), roundings)


def _numbers(tensors: Sequence[int] | None) -> list[int]:
    return [] if tensors is None else list(map(int, tensors))


def _names(tensors: Sequence[int]) -> tuple[str, ...]:
    return tuple(map(str, _numbers(tensors)))


def _is_quantized(tensor: Any) -> bool:
    has_scale = tensor.quantization is not None and tensor.quantization.scale is not None
    return has_scale and flatbuffer_utils.type_to_name(tensor.type) in _QUANTIZED_TYPES


def write(model: Any, cut: Sequence[Port], exposed: Sequence[str], output: Path) -> None:
    graph, given = model.subgraphs[0], {}
    for port in cut:
        given[int(port.name)] = len(graph.tensors)
        graph.tensors.append(tensor := copy.copy(graph.tensors[int(port.name)]))
        tensor.name = given_name(port.name).encode()
    for operator in graph.operators:
        operator.inputs = [given.get(at, at) for at in _numbers(operator.inputs)]
    graph.inputs = [*_numbers(graph.inputs), *given.values()]
    graph.outputs = [*_numbers(graph.outputs), *map(int, exposed)]
    output.write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))


if __name__ == "__main__":
    path, job, file = Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    if job == "read":
        file.write_bytes(msgspec.json.encode(read(load(path))))
    else:
        write(load(path), *msgspec.json.decode(file.read_bytes(), type=tuple[list[Port], list[str]]), file)
