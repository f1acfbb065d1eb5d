"""A .tflite file of one signature, which Arm's converter writes in TOSA."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils
from tosa_converter_for_tflite import TosaConverterDebugInfo, TosaConverterOutputFormat, tflite_flatbuffer_to_tosa_mlir

from tilegauge.frontends.importer import FUNCTION, Node, Port, Sizes
from tilegauge.frontends.scripted import Description, serve
from tilegauge.frontends.scripts import tflite_lstm
from tilegauge.frontends.scripts.tflite_lstm import LSTM
from tilegauge.frontends.unsupported import OpFault, UnsupportedOps
from tilegauge.ir.guards.building import Builder
from tilegauge.ir.ops import UnreadableIr, parse
from tilegauge.ir.types import io_name

_ROUND = "math.roundeven"
_WITHOUT_OP = "convert the model with other ops in its place, or run it outside the model"
_UNFUSED = "convert it in float, or with the layer unrolled"
_FRESH_STATE = "each call starts this model's LSTMs from zeros, as LiteRT does only after reset_all_variables()"


def read_model(path: Path) -> Any:
    content = bytearray(path.read_bytes())
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a TFLite model")
    model = flatbuffer_utils.read_model_from_bytearray(content)
    if getattr(model, "externalBuffers", None):
        raise ValueError("it keeps weights in other files")
    return model


def keep_subgraph(model: Any, index: int) -> None:
    """Makes a subgraph the first, and drops the subgraphs and the weights that it does not use."""
    kept = [index]

    def renumbered(old: int) -> int:
        if old not in kept:
            kept.append(old)
        return kept.index(old)

    for op in (op for at in kept for op in model.subgraphs[at].operators):  # `kept` grows meanwhile
        for options in filter(None, (op.builtinOptions, op.builtinOptions2)):
            for field, value in vars(options).items():
                if field.endswith("SubgraphIndex"):
                    setattr(options, field, renumbered(value))
                elif field.endswith("SubgraphIndices"):
                    setattr(options, field, list(map(renumbered, value or ())))
    model.subgraphs, model.metadata, model.metadataBuffer = [model.subgraphs[at] for at in kept], None, None
    used = {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors}
    for at in set(range(len(model.buffers))) - used:
        model.buffers[at].data = None


def load(path: Path) -> Any:
    """Each op's result gets the op's name, which the converter puts into its locations."""
    model = read_model(path)
    graph, counts = model.subgraphs[0], Counter[str]()
    for op in graph.operators:
        tensor = graph.tensors[op.outputs[0]] if len(op.outputs) else None
        if tensor and op.outputs[0] not in graph.outputs:
            # The result of fused ops has all their names, with semicolons between.
            name = (tensor.name or b"").decode().partition(";")[0] or op_name(model, op)
            counts[name] += 1
            tensor.name = (name if counts[name] == 1 else f"{name}#{counts[name]}").encode()
    for signature in (one for one in model.signatureDefs or () if one.subgraphIndex == 0):
        for port in (*signature.inputs, *signature.outputs):
            graph.tensors[port.tensorIndex].name = port.name
    model.signatureDefs, graph.name = None, FUNCTION.encode()
    _unpack_weights(model)
    if faults := list(_declined(model)):  # before LiteRT can run a custom op
        with suppress(Exception):
            faults += _not_converted(model)
        raise UnsupportedOps(faults)
    return model


def _unpack_weights(model: Any) -> None:
    """Has LiteRT work out the weights that are stored sparse or in f16. The ops that did so are dropped."""
    graph, unpacking = model.subgraphs[0], []
    constants = {at for at, tensor in enumerate(graph.tensors) if model.buffers[tensor.buffer].data is not None}
    for op in graph.operators:
        name = op_name(model, op)
        is_half = name == "DEQUANTIZE" and graph.tensors[op.inputs[0]].type == schema.TensorType.FLOAT16
        if (is_half or name == "DENSIFY") and op.inputs[0] in constants and op.outputs[0] not in graph.outputs:
            unpacking.append(op)
            constants.add(op.outputs[0])
    if not unpacking:
        return
    results = [op.outputs[0] for op in unpacking]
    used = {op.opcodeIndex for op in unpacking}
    codes = [code if at in used else schema.OperatorCodeT() for at, code in enumerate(model.operatorCodes)]
    alone = schema.SubGraphT(tensors=graph.tensors, inputs=[], outputs=results, operators=unpacking)
    interpreter = _interpreter(schema.ModelT(model.version, codes, [alone], buffers=model.buffers))
    interpreter.allocate_tensors()
    interpreter.invoke()
    for at in results:
        graph.tensors[at].buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data=np.frombuffer(interpreter.get_tensor(at).tobytes(), np.uint8)))
    graph.operators = [op for op in graph.operators if op not in unpacking]


def _interpreter(model: Any) -> Any:
    content = bytes(flatbuffer_utils.convert_object_to_bytearray(model))
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return Interpreter(model_content=content, experimental_op_resolver_type=kernels)


def _ops(model: Any, name: str) -> list[tuple[Any, Any]]:
    """Returns each op of that name, after its subgraph."""
    return [(graph, op) for graph in model.subgraphs for op in graph.operators or () if op_name(model, op) == name]


def _declined(model: Any) -> Iterator[OpFault]:
    def node(graph: Any, op: Any) -> str:
        return (graph.tensors[op.outputs[0]].name or b"").decode() if op.outputs else ""

    for graph, op in _ops(model, "CUSTOM"):
        code = (model.operatorCodes[op.opcodeIndex].customCode or b"").decode()
        yield OpFault(node(graph, op), code, "is a custom op")
    for graph, op in _ops(model, LSTM):
        if reason := tflite_lstm.why_declined(model, graph, op):
            yield OpFault(node(graph, op), LSTM, reason, _UNFUSED)


def _converted(model: Any, format: Any) -> bytes:
    with TemporaryDirectory() as scratch, chdir(scratch):  # the file's name goes into every location
        Path("model.tflite").write_bytes(flatbuffer_utils.convert_object_to_bytearray(model))
        tflite_flatbuffer_to_tosa_mlir("model.tflite", "model.mlir", format, TosaConverterDebugInfo.Enable)
        return Path("model.mlir").read_bytes()


def _not_converted(model: Any) -> list[OpFault]:
    """Returns the ops that the converter leaves in TFLite's dialect, which only its text shows."""
    text = _converted(model, TosaConverterOutputFormat.Text).decode(errors="replace")
    nodes = dict(re.findall(r'(?m)^(#loc\d+) = loc\("(.*)"\(', text))
    left = re.findall(r'(?m)= "tfl\.(\w+)"\(%.* loc\((#loc\d*)\)$', text)
    faults = (OpFault(nodes.get(place, ""), op.upper(), "has no form in TOSA", _WITHOUT_OP) for op, place in left)
    return [fault for fault in faults if fault.op != LSTM]


def op_name(model: Any, op: Any) -> str:
    return str(flatbuffer_utils.opcode_to_name(model, op.opcodeIndex))


def _declared_sizes(tensor: Any) -> list[int]:
    """An open size is -1."""
    return list(map(int, tensor.shapeSignature or tensor.shape or ()))


def described(model: Any) -> Description:
    """An open size is named after its input and axis, as in `image_0`. The file gives it a default."""
    graph, defaults = model.subgraphs[0], {}

    def port(index: int, is_input: bool) -> Port:
        tensor, sizes = graph.tensors[index], list[int | str]()
        name = (tensor.name or b"").decode() or f"tensor{index}"
        for axis, size in enumerate(_declared_sizes(tensor)):
            sizes.append(size if size >= 0 else f"{name}_{axis}" if is_input else "")
            if is_input and size < 0:
                defaults[f"{name}_{axis}"] = int(tensor.shape[axis])
        return Port(name, io_name(flatbuffer_utils.type_to_name(tensor.type).lower()), tuple(sizes))

    inputs, outputs = tuple(port(at, True) for at in graph.inputs), tuple(port(at, False) for at in graph.outputs)
    names = [(tensor.name or b"").decode() for tensor in graph.tensors]
    nodes = {
        names[op.outputs[0]]: Node(op_name(model, op), tuple(names[at] for at in op.inputs if at >= 0))
        for op in graph.operators
        if len(op.outputs) and names[op.outputs[0]]
    }
    return Description(inputs, outputs, nodes, defaults, warning=_FRESH_STATE if _ops(model, LSTM) else "")


def _fix_sizes(model: Any, shapes: Sequence[Sizes]) -> None:
    """Gives every tensor the shape that it has in a run of LiteRT. Some are known only once that has run."""
    graph, interpreter = model.subgraphs[0], _interpreter(model)
    for index, shape in zip(graph.inputs, shapes, strict=True):
        interpreter.resize_tensor_input(index, shape)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], np.zeros(port["shape"], port["dtype"]))
    interpreter.invoke()
    for found in interpreter.get_tensor_details():
        if found["index"] < len(graph.tensors) and -1 in _declared_sizes(tensor := graph.tensors[found["index"]]):
            tensor.shape, tensor.shapeSignature = found["shape"].tolist(), None


def _hide(model: Any, op: Any, name: str) -> None:
    """Makes the op a custom one of its first input, which the converter passes on under that name."""
    custom = schema.BuiltinOperator.CUSTOM
    op.opcodeIndex, op.inputs, op.intermediates = len(model.operatorCodes), op.inputs[:1], None
    op.builtinOptions, op.builtinOptionsType = None, schema.BuiltinOptions.NONE
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=custom, builtinCode=custom, customCode=name))


def write_module(model: Any, shapes: Sequence[Sizes], output: Path) -> None:
    graph = model.subgraphs[0]
    if any(isinstance(size, str) for shape in shapes for size in shape):
        for index, shape in zip(graph.inputs, shapes, strict=True):
            graph.tensors[index].shapeSignature = [-1 if isinstance(size, str) else size for size in shape]
    elif any(-1 in _declared_sizes(tensor) for tensor in graph.tensors):
        _fix_sizes(model, shapes)
    lstms = {}
    for at, (own_graph, op) in enumerate(_ops(model, LSTM)):
        lstms[f"lstm_{at}"] = tflite_lstm.read_lstm(model, own_graph, op)
        _hide(model, op, f"lstm_{at}")
    roundings = _ops(model, "ROUND")
    for _, op in roundings:  # the converter would round ties up
        _hide(model, op, _ROUND)
    converted = _converted(model, TosaConverterOutputFormat.Bytecode)
    try:
        module = parse(converted)
    except UnreadableIr:
        if faults := _not_converted(model):
            raise UnsupportedOps(faults) from None
        raise
    if not (lstms or roundings):
        output.write_bytes(converted)  # Torq's compiler reads this bytecode, and not IREE's
        return
    parsed = []
    for custom in list(module.walk("tosa.custom")):
        if (name := custom.string("operator_name") or "") in lstms:
            parsed.append(tflite_lstm.put_in(module, custom, lstms[name], name))
        elif name == _ROUND:
            (result,) = custom.results
            result.raw.replace_all_uses_with(Builder(custom).value(_ROUND, custom.operands, result.type).raw)
            custom.raw.erase()
    with output.open("wb") as stream:
        module.raw.write_bytecode(stream)


if __name__ == "__main__":
    serve(load, described, write_module)
