"""Takes a model from its file to `onnx_ir`, and back to protobuf, without a copy of its large weights."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import onnx
import onnx_ir as ir

from tilegauge.frontends.onnx.reading import read_model
from tilegauge.frontends.onnx.weights import load_weights, read_data, weight_files

LARGE_ELEMENTS = 8192  # no op needs to see a tensor with more than these as a constant


def load_model(path: Path) -> ir.Model:
    """A large weight that has a file of its own is read each time that its data is asked for."""
    proto = read_model(path)
    files = weight_files(proto, path)
    external = (tensor for tensor in proto.graph.initializer if tensor.data_location == tensor.EXTERNAL)
    large = {tensor.name: tensor for tensor in external if math.prod(tensor.dims) > LARGE_ELEMENTS}
    load_weights(proto, files, leaving=large)
    model = ir.serde.deserialize_model(proto)
    for name, tensor in large.items():
        dtype, shape = ir.DataType(tensor.data_type), ir.Shape(tensor.dims)
        lazy = ir.LazyTensor(partial(_read, tensor, files), dtype, shape, name=name)
        model.graph.initializers[name].const_value = lazy
    return model


def _read(external: onnx.TensorProto, files: Mapping[str, Path]) -> ir.TensorProtocol:
    data = read_data(external, files)
    return ir.serde.deserialize_tensor(
        onnx.TensorProto(dims=external.dims, data_type=external.data_type, raw_data=data)
    )


def large_weights(graph: ir.Graph) -> dict[ir.Value, ir.TensorProtocol]:
    tensors = ((value, value.const_value) for value in graph.initializers.values())
    return {value: tensor for value, tensor in tensors if tensor is not None and tensor.size > LARGE_ELEMENTS}


def data_of(tensor: ir.TensorProtocol) -> bytes:
    """Returns a tensor's bytes, of which a damaged file may hold fewer than its shape says."""
    data = tensor.tobytes()
    if len(data) < tensor.nbytes:
        raise ValueError(f"the data of {tensor.name} is cut short")
    return data[: tensor.nbytes]


def without_weights(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """Returns the model in protobuf, which holds at most 2 GB, and its large weights.

    Those pass for external tensors, and each one's location is its key.
    """
    weights = [item for graph in model.graphs() for item in large_weights(graph).items()]
    for number, (value, tensor) in enumerate(weights):
        shape = ir.Shape(tensor.shape.numpy())
        value.const_value = ir.ExternalTensor(str(number), None, None, tensor.dtype, shape=shape, name="")
    proto = ir.serde.serialize_model(model)
    for value, tensor in weights:
        value.const_value = tensor
    return proto, {str(number): tensor for number, (_, tensor) in enumerate(weights)}


def through_protobuf(model: ir.Model, change: Callable[[onnx.ModelProto], onnx.ModelProto]) -> ir.Model:
    """Returns what one of ONNX's own tools makes of the model."""
    proto, weights = without_weights(model)
    changed = ir.serde.deserialize_model(change(proto))
    for value in (value for graph in changed.graphs() for value in graph.initializers.values()):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = weights[str(value.const_value.location)]
    return changed
