"""ONNX to MLIR in one step. Run as a script, this file does the import, away from our own process."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tilegauge.compiler.process import run
from tilegauge.compiler.recipe import WEIGHTS_FILE
from tilegauge.core.cases import Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.version import VERSION
from tilegauge.frontends.importer import LARGE_BYTES, NO_PINS, Graph, Pins, Port, Sizes, run_import
from tilegauge.frontends.onnx.weights import weight_files
from tilegauge.frontends.unsupported import UnsupportedOps
from tilegauge.ir.types import io_name

_REVISION = 49  # of what the import writes; a cached import of another revision is not used
_PACKAGES = ("onnx", "onnx_ir", "onnxscript")  # that an import rests on
_VECTORS, _SHORTEST_VECTOR = 64, 8  # shorter ones may hold shapes or scales of a Resize


def require_onnx() -> None:
    if not all(map(find_spec, _PACKAGES)):
        raise TilegaugeError('ONNX files need the "onnx" extra; run `pip install onnx onnxruntime onnxscript`')


def read_graph(path: Path) -> Graph:
    require_onnx()
    import onnx
    from google.protobuf.message import DecodeError

    from tilegauge.frontends.onnx.attribute_inputs import attribute_inputs
    from tilegauge.frontends.onnx.caches import cache_pairs, head_sizes
    from tilegauge.frontends.onnx.dataflow import dataflow_of, nodes_of
    from tilegauge.frontends.onnx.jumps import constants_before_jumps
    from tilegauge.frontends.onnx.limits import require_within_limits, too_deep
    from tilegauge.frontends.onnx.reading import inputs_of_model, read_model

    try:
        model = read_model(path)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep(path) from None
        model = None
    if model is None or not model.graph.output:
        raise TilegaugeError(f"{path} is not an ONNX model, or is damaged")
    require_within_limits(model, path)

    def port(value: onnx.ValueInfoProto) -> Port:
        tensor = value.type.tensor_type
        dtype = io_name(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name) if tensor.elem_type else None
        sizes = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in tensor.shape.dim)
        return Port(value.name, dtype, tuple(sizes))

    weights = tuple(sorted(weight_files(model, path).items()))
    inputs, outputs = tuple(map(port, inputs_of_model(model))), tuple(map(port, model.graph.output))
    framework = Peer("onnxruntime", model=path, input_names=tuple(input.name for input in inputs), weights=weights)
    tensors = (one for one in model.graph.initializer if one.data_type == one.FLOAT and not one.external_data)
    vectors = [one for one in tensors if len(one.dims) == 1 and one.dims[0] >= _SHORTEST_VECTOR][:_VECTORS]
    framework = replace(framework, vectors=tuple((one.name, onnx.numpy_helper.to_array(one)) for one in vectors))
    framework = replace(framework, before_jumps=constants_before_jumps(model, dataflow_of(model)))
    return Graph(
        inputs,
        outputs,
        nodes_of(model),
        framework,
        " ".join([*map(metadata.version, _PACKAGES), VERSION, str(_REVISION)]),
        default_dims=head_sizes(model),
        caches=cache_pairs(model),
        attribute_inputs=attribute_inputs(model),
    )


def slow_modules() -> list[str]:
    """Once `onnx` is loaded, the graph is read at once."""
    return [] if "onnx" in sys.modules else [f"{__package__}.{name}" for name in ("parameters", "prepare", "to_mlir")]


def write_mlir(path: Path, shapes: Sequence[Sizes], output: Path, timeout_s: float, pins: Pins = NO_PINS) -> None:
    remedy = "export it with other ops or options, in opset 17 or newer"
    run_import(
        __name__, path, [str(output), json.dumps(shapes), json.dumps(pins)], timeout_s, remedy, takes_waiting=True
    )


def cut_out(path: Path, shapes: Sequence[Sizes], node: str, folder: Path, timeout_s: float) -> str | None:
    arguments = str(path), json.dumps(shapes), node, str(folder / "node.onnx")
    child = run([sys.executable, "-P", "-m", "tilegauge.frontends.onnx.reproducer", *arguments], timeout_s)
    return None if child.status or child.timed_out else child.output.strip().rpartition("\n")[2]


def _main(path: Path, output: Path, shapes: Sequence[Sizes], pins: Pins = NO_PINS) -> None:
    from tilegauge.frontends.onnx.parameters import move_to_file
    from tilegauge.frontends.onnx.prepare import prepared
    from tilegauge.frontends.onnx.to_mlir import write_module

    model = prepared(path, shapes, pins)
    move_to_file(model, output.with_name(WEIGHTS_FILE), LARGE_BYTES)
    write_module(model, output)


if __name__ == "__main__":
    try:
        _main(Path(sys.argv[1]), Path(sys.argv[2]), json.loads(sys.argv[3]), json.loads(sys.argv[4]))
    except UnsupportedOps as error:
        sys.exit(error.as_line())
    except TilegaugeError as error:
        sys.exit(" ".join(str(error).split()))
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
