"""The libraries that our modules are timed against. Each function prepares one call, which gives a list of arrays."""

from functools import partial
from typing import Any

import numpy as np

from tilegauge.runtime.worker.runtime import Call


def onnx_session(model: bytes | str, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_model(session: Any, names: list[str], arrays: list[Any]) -> Call:
    return partial(session.run, None, dict(zip(names, arrays, strict=True)))


def onnx_op(session: Any, arrays: list[Any]) -> Call:
    """The output is bound beforehand, so that a small op's time is not that of allocating it."""
    (output,) = session.run(None, {"input": arrays[0]})
    binding = session.io_binding()
    binding.bind_cpu_input("input", arrays[0])
    binding.bind_output("output", "cpu", 0, np.float32, output.shape, output.ctypes.data)

    def run(keep_alive: Any = arrays) -> Any:
        session.run_with_iobinding(binding)
        return [output]

    return run


def numpy_matmul(transposed: list[bool], arrays: list[Any]) -> Call:
    lhs, rhs = (array.swapaxes(-1, -2) if flip else array for array, flip in zip(arrays, transposed, strict=True))
    output = np.matmul(lhs, rhs)
    return lambda: [np.matmul(lhs, rhs, out=output)]
