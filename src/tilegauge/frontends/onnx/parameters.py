"""Moves a large model's weights into a parameter file, so that no candidate's compile has to carry them."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from tilegauge.compiler.recipe import WEIGHTS_SCOPE
from tilegauge.frontends.onnx.editor import FUNCTION_NAME, SIGNLESS
from tilegauge.frontends.onnx.inference import FUNCTION_OP, OURS, Formula
from tilegauge.frontends.onnx.nodes import dtype_of
from tilegauge.frontends.onnx.serialization import data_of, large_weights
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function


def move_to_file(model: ir.Model, path: Path, least_bytes: int) -> None:
    """Does nothing unless the weights have at least so many bytes. A parameter's name is a number."""
    from iree.runtime import ParameterIndex

    graph, index = model.graph, ParameterIndex()
    large = large_weights(graph).items()
    moved = [(value, tensor) for value, tensor in large if dtype_of(value) in SIGNLESS.keys() - {"bool"}]
    if not moved or sum(tensor.nbytes for _, tensor in moved) < least_bytes:
        return
    first = graph[0]
    for number, (value, tensor) in enumerate(moved):
        index.add_buffer(str(number), np.frombuffer(data_of(tensor), np.uint8))
        shape, fn = tuple(tensor.shape.numpy()), Function([], FUNCTION_NAME)
        source = fn.text(fn.parameter(WEIGHTS_SCOPE, str(number), TensorType(shape, SIGNLESS[dtype_of(value)])))
        loaded = ir.Value(name=value.name, type=value.type, shape=value.shape)
        node = ir.node(FUNCTION_OP, [], domain=OURS, outputs=[loaded], name="")
        node.meta[FUNCTION_OP] = Formula(source, [], dtype_of(value), shape)
        graph.insert_before(first, node)
        value.replace_all_uses_with(loaded, replace_graph_outputs=True)
        del graph.initializers[str(value.name)]
    path.touch()  # IREE would make it for its owner and group alone
    index.create_archive_file(str(path))
