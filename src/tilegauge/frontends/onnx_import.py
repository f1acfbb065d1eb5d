"""ONNX to MLIR in one step. Run as a script, this file does the import, away from our own process."""

import json
import sys
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tilegauge.compiler.process import describe_exit, run
from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.importer import FUNCTION, Graph, Port
from tilegauge.ir.types import DTYPES

OPSET = 17  # IREE imports older models quietly, and then fails to compile some of their ops


def _load(path: Path) -> Any:
    """Reads the model without its external weights, and names every node so that dispatches can be traced to it."""
    import onnx

    model = onnx.load(path, load_external_data=False)
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    return model


def _inputs(model: Any) -> list[Any]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def read_graph(path: Path) -> Graph:
    if not find_spec("onnx"):
        raise TilegaugeError('ONNX models need the "onnx" extra; run `pip install onnx onnxruntime`')
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = _load(path)
    except DecodeError:
        model = None
    if model is None or not model.graph.output:
        raise TilegaugeError(f"{path} is not an ONNX model, or is damaged")

    def port(value: Any) -> Port:
        tensor = value.type.tensor_type
        numpy_name = tensor.elem_type and onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name
        dtype = next((dtype.name for dtype in DTYPES.values() if dtype.numpy_name == numpy_name), None)
        sizes = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim)
        return Port(value.name, dtype, tuple(sizes))

    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = tuple(sorted({path.parent / entry.value for entry in entries if entry.key == "location"}))
    if missing := [file for file in files if not file.is_file()]:
        raise TilegaugeError(f"{path} keeps its weights in {missing[0]}, which is missing; put it beside the model")
    names = frozenset(node.name for node in model.graph.node)
    inputs, outputs = tuple(map(port, _inputs(model))), tuple(map(port, model.graph.output))
    framework = Peer("onnxruntime", model=path, input_names=tuple(input.name for input in inputs))
    return Graph(inputs, outputs, names, files, framework, metadata.version("onnx"))


def write_mlir(path: Path, shapes: Sequence[Sequence[int]], output: Path, timeout_s: float) -> None:
    child = run([sys.executable, "-P", "-m", __name__, str(path), str(output), json.dumps(shapes)], timeout_s)
    if child.timed_out:
        raise TilegaugeError(f"importing {path} took over {timeout_s:.3g} s; raise --timeout")
    if child.status:
        cause = child.output.strip().rpartition("\n")[2][:300] or describe_exit(child.status)
        raise TilegaugeError(f"cannot import {path} ({cause}); export it with opset {OPSET} or newer, and standard ops")


def _main(path: Path, output: Path, shapes: Sequence[Sequence[int]]) -> None:
    import onnx
    from iree.compiler import ir
    from iree.compiler.extras import onnx_importer

    model = _load(path)
    for value, shape in zip(_inputs(model), shapes, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, shape, strict=False):
            dim.dim_value = size
    # Sizes that were worked out for the open model would stand in the way of the fixed ones.
    del model.graph.value_info[:]
    for dim in (dim for value in model.graph.output for dim in value.type.tensor_type.shape.dim):
        if dim.dim_value <= 0:
            dim.Clear()
    # Shape inference reads small constants. The large ones come last, since protobuf holds no more than 2 GB.
    external = [tensor for tensor in model.graph.initializer if onnx.external_data_helper.uses_external_data(tensor)]
    for tensor in external:
        if len(tensor.dims) <= 1:
            onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    if any(opset.domain in ("", "ai.onnx") and opset.version < OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, OPSET)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    onnx.load_external_data_for_model(model, str(path.parent))
    model.graph.name = FUNCTION

    # IREE's own import tool prints without locations, which are what carries the nodes' names.
    info = onnx_importer.ModelInfo(model)
    module = info.create_module(context=ir.Context())
    onnx_importer.NodeImporter.define_function(info.main_graph, module.operation).import_all()
    with output.open("wb") as stream:
        module.operation.write_bytecode(stream)


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
