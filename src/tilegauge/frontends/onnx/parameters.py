"""Moves a large model's weights into a parameter file, so that no candidate's compile has to carry them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from tilegauge.compiler.recipe import WEIGHTS_SCOPE
from tilegauge.frontends.onnx.editor import FUNCTION_OP, OURS
from tilegauge.frontends.onnx.open_ops import FUNCTION_NAME, SIGNLESS
from tilegauge.ir.emit import Function
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import TensorType

_LEAST_ELEMENTS = 8192  # of a tensor that moves; an op may need a smaller one to be a constant


def move_to_file(model: Any, path: Path, least_bytes: int) -> None:
    """Does nothing unless the weights have at least so many bytes. A parameter's name is a number."""
    from iree.runtime import ParameterIndex

    graph, index, moved = model.graph, ParameterIndex(), {}
    for at, tensor in enumerate(graph.initializer):
        dtype = SIGNLESS.get(helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
        if dtype and dtype.bits >= 8 and math.prod(tensor.dims) > _LEAST_ELEMENTS and tensor.HasField("raw_data"):
            moved[at] = TensorType(tuple(tensor.dims), dtype)
    if not moved or sum(fixed(type.size_bytes) for type in moved.values()) < least_bytes:
        return
    for at, type in reversed(moved.items()):
        tensor, fn = graph.initializer[at], Function([], FUNCTION_NAME)
        index.add_buffer(str(at), np.frombuffer(tensor.raw_data, np.uint8))
        source = fn.text(fn.parameter(WEIGHTS_SCOPE, str(at), type))
        graph.node.insert(0, helper.make_node(FUNCTION_OP, [], [tensor.name], domain=OURS, source=source))
        graph.value_info.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        for value in [value for value in graph.input if value.name == tensor.name]:
            graph.input.remove(value)
        del graph.initializer[at]
    index.create_archive_file(str(path))
