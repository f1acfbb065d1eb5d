"""The libraries that our modules are timed against. Each function prepares one call, which gives a list of arrays."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tilegauge.runtime.worker.runtime import Call

CUDA_PROVIDER = "CUDAExecutionProvider"  # of ONNX Runtime


@contextmanager
def beside_its_weights(path: str, weights: dict[str, str]) -> Iterator[str]:
    """Yields the model's path, in a folder where its weights have their names. A file store names them by hash."""
    folder = Path(path).parent
    if all((folder / name).exists() and (folder / name).samefile(file) for name, file in weights.items()):
        yield path
        return
    with TemporaryDirectory(dir=folder) as scratch:
        for name, file in {Path(path).name: path, **weights}.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, Path(scratch, name))
        yield str(Path(scratch, Path(path).name))


def with_unshared_bytes(path: str) -> bytes:
    """Returns the ONNX model with a copy of each int8 constant, and of its DequantizeLinear, for each reader."""
    import onnx
    import onnx_ir as ir
    from onnx_ir.passes.common import LiftConstantsToInitializersPass

    def is_signed_bytes(value: Any) -> bool:
        return value is not None and value.is_initializer() and value.const_value.dtype == ir.DataType.INT8

    model, numbers = ir.from_proto(onnx.load(path, load_external_data=False)), count()
    LiftConstantsToInitializersPass(size_limit=0)(model)
    for graph in list(model.graphs()):
        for node in [node for node in graph if node.op_type == "DequantizeLinear" and is_signed_bytes(node.inputs[0])]:
            for use in list(node.outputs[0].uses())[1:]:
                result = ir.Value(name=f"{node.outputs[0].name}/copy{next(numbers)}")
                attributes = node.attributes.values()
                graph.insert_after(node, ir.Node(node.domain, node.op_type, node.inputs, attributes, outputs=[result]))
                use.node.replace_input_with(use.idx, result)
        for value in list(filter(is_signed_bytes, graph.initializers.values())):
            for use in list(value.uses())[1:]:
                own = ir.Value(name=f"{value.name}/copy{next(numbers)}", const_value=copy(value.const_value))
                graph.register_initializer(own)
                use.node.replace_input_with(use.idx, own)
    return bytes(ir.to_proto(model).SerializeToString())


def onnx_session(
    model: bytes | str,
    threads: int,
    is_optimized: bool = True,
    has_exact_sums: bool = False,
    constants: dict[str, Any] | None = None,
    provider: str = "CPUExecutionProvider",
    options: Any = None,
) -> Any:
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.x64quantprecision", str(int(has_exact_sums)))
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (constants or {}).items()}
    for name, value in values.items():
        options.add_initializer(name, value)
    settings = {"use_tf32": 0} if provider == CUDA_PROVIDER else {}
    start = partial(onnxruntime.InferenceSession, sess_options=options, providers=[(provider, settings)])
    try:
        session = start(model)
    except Exception:
        # For exact sums it makes signed weights unsigned, and names the result alike for each of their readers.
        if not (has_exact_sums and isinstance(model, str)):
            raise
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(Path(model).parent)
        )
        session = start(with_unshared_bytes(model))
    if provider not in session.get_providers():
        raise RuntimeError(f"ONNX Runtime cannot start its {provider}")
    session.constants = values  # it reads their memory, and does not keep them alive
    return session


def onnx_model(session: Any, names: list[str], arrays: list[Any]) -> Call:
    return partial(session.run, None, dict(zip(names, arrays, strict=True)))


def onnx_node_times(path: str, threads: int, inputs: dict[str, Any], calls: int) -> tuple[bytes, dict[str, float]]:
    """Returns the graph as ONNX Runtime optimizes it, and the median nanoseconds that each of its nodes takes."""
    import onnxruntime

    options, samples_us = onnxruntime.SessionOptions(), defaultdict(list)
    with TemporaryDirectory() as scratch:
        options.enable_profiling, options.profile_file_prefix = True, f"{scratch}/profile"
        options.optimized_model_filepath = f"{scratch}/optimized.onnx"
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
        session = onnx_session(path, threads, options=options)
        for _ in range(1 + calls):
            session.run(None, inputs)
        for event in json.loads(Path(session.end_profiling()).read_bytes()):
            if event["name"].endswith("_kernel_time"):
                samples_us[event["name"].removesuffix("_kernel_time")].append(event["dur"])
        times_ns = {name: 1000 * median(own[1:] or own) for name, own in samples_us.items()}
        return Path(options.optimized_model_filepath).read_bytes(), times_ns


def onnx_model_on(device: str, session: Any, names: list[str], arrays: list[Any]) -> Call:
    """Inputs and outputs stay on the device, as ours do. A call gives ONNX Runtime's own values, and takes them too."""
    from onnxruntime import OrtValue

    binding = session.io_binding()
    values = [x if isinstance(x, OrtValue) else OrtValue.ortvalue_from_numpy(x, device, 0) for x in arrays]
    for name, value in zip(names, values, strict=True):
        binding.bind_ortvalue_input(name, value)
    for port in session.get_outputs():
        binding.bind_output(port.name, device)

    def run(keep_alive: Any = values) -> Any:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding.get_outputs()

    return run


def gpu_libraries(card: str) -> list[str]:
    """Says which of `torch` and ONNX Runtime's providers find a GPU, which must be `card` if that is given."""
    found = []
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available() and card in ("", torch.cuda.get_device_name()):
            found.append("torch")
    with suppress(ImportError):
        import onnxruntime

        if CUDA_PROVIDER in onnxruntime.get_available_providers() and (found or not card):
            found.append(CUDA_PROVIDER)
    return found


def onnx_op(session: Any, arrays: list[Any]) -> Call:
    """The output is bound beforehand, so that a small op's time is not that of allocating it."""
    inputs = {port.name: array for port, array in zip(session.get_inputs(), arrays, strict=True)}
    (output,), binding = session.run(None, inputs), session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("output", "cpu", 0, output.dtype, output.shape, output.ctypes.data)

    def run(keep_alive: Any = arrays) -> Any:
        session.run_with_iobinding(binding)
        return [output]

    return run


def numpy_matmul(transposed: list[bool], arrays: list[Any]) -> Call:
    lhs, rhs = (array.swapaxes(-1, -2) if flip else array for array, flip in zip(arrays, transposed, strict=True))
    output = np.matmul(lhs, rhs)
    return lambda: [np.matmul(lhs, rhs, out=output)]
