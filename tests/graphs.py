"""Small ONNX models, from ONNX's text form."""

import zlib
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime


def normal(*shape, dtype=np.float32):
    """The same values for the same shape."""
    return np.random.default_rng(zlib.crc32(repr(shape).encode())).standard_normal(shape).astype(dtype)


def onnx_model(text, opset=17, **weights):
    more = "".join(f', "{domain}": 1' for domain in ("com.microsoft", "local") if f"{domain}." in text)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{more}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def save_onnx(text, path="model.onnx", opset=17, **weights):
    onnx.save(onnx_model(text, opset, **weights), path)
    return Path(path)


def exact_session(path):
    """Without this setting, sums of bytes saturate on AVX2."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options)


def onnx_answers(path, inputs):
    session = exact_session(path)
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
