"""ONNX models. Only `importer` and `weights` may be loaded without the `onnx` extra."""
