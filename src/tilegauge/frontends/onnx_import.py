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
from tilegauge.core.version import VERSION
from tilegauge.frontends.importer import FUNCTION, Graph, Port
from tilegauge.frontends.onnx_weights import load_weights, weight_files
from tilegauge.ir.types import IO_TYPES

OPSET = 17  # IREE imports older models quietly, and then fails to compile some of their ops
_REVISION = 2  # of what the import writes; a cached import of another revision is not used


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


def _dims(value: Any) -> Any:
    return value.type.tensor_type.shape.dim


def require_onnx() -> None:
    if not find_spec("onnx"):
        raise TilegaugeError('ONNX files need the "onnx" extra; run `pip install onnx onnxruntime`')


def read_graph(path: Path) -> Graph:
    require_onnx()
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
        dtype = next((dtype.name for dtype in IO_TYPES.values() if dtype.numpy_name == numpy_name), None)
        sizes = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim)
        return Port(value.name, dtype, tuple(sizes))

    weights = tuple(sorted(weight_files(model, path).items()))
    names = frozenset(node.name for node in model.graph.node)
    inputs, outputs = tuple(map(port, _inputs(model))), tuple(map(port, model.graph.output))
    framework = Peer("onnxruntime", model=path, input_names=tuple(input.name for input in inputs), weights=weights)
    return Graph(inputs, outputs, names, framework, f"{metadata.version('onnx')} {VERSION} {_REVISION}")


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

    from tilegauge.frontends.onnx_qoperators import expand_qoperators
    from tilegauge.frontends.onnx_quantization import expand_quantization

    model = _load(path)
    declared = [[dim.dim_value for dim in _dims(value)] for value in model.graph.output]
    was_fixed = all(dim.dim_value > 0 for value in _inputs(model) for dim in _dims(value))
    for value, shape in zip(_inputs(model), shapes, strict=True):
        for dim, size in zip(_dims(value), shape, strict=False):
            dim.dim_value = size
    # Sizes that the exporter worked out may be those of its own example, and would stand in the way of the true ones.
    del model.graph.value_info[:]
    for dim in (dim for value in model.graph.output for dim in _dims(value)):
        dim.Clear()
    # Shape inference reads small constants. The large ones come last, since protobuf holds no more than 2 GB.
    load_weights(model, path, most_axes=1)
    if any(opset.domain in ("", "ai.onnx") and opset.version < OPSET for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, OPSET)
    expand_qoperators(model.graph)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=OPSET)
    if expand_quantization(model.graph, opset):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    for value, sizes in zip(model.graph.output, declared, strict=True):
        for dim, size in zip(_dims(value), sizes, strict=False):
            if was_fixed and size > 0 and not dim.HasField("dim_value"):
                dim.dim_value = size
    load_weights(model, path)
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
