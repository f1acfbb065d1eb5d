"""Runs ONNX graphs in ONNX Runtime, whole or a node at a time."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper

MICROSOFT = "com.microsoft"

onnxruntime.set_default_logger_severity(4)


class Refused(Exception):
    """ONNX Runtime does not run this graph, or not on these inputs."""


def model_of(nodes, inputs, outputs, constants, opset):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    graph = helper.make_graph(nodes, "g", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def opset_of(model):
    return next(opset.version for opset in model.opset_import if not opset.domain)


def port(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def attributes_of(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Session:
    def __init__(self, model, optimizes=False):
        options, levels = onnxruntime.SessionOptions(), onnxruntime.GraphOptimizationLevel
        options.intra_op_num_threads = 1
        options.graph_optimization_level = levels.ORT_ENABLE_ALL if optimizes else levels.ORT_DISABLE_ALL
        if optimizes:
            options.add_session_config_entry("session.x64quantprecision", "1")
        try:
            self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        except Exception as error:
            raise Refused(str(error)) from None

    def run(self, inputs):
        try:
            return self._session.run(None, inputs)
        except Exception as error:
            raise Refused(str(error)) from None


class SingleNode:
    """One node as a model. Its floats are all inputs, so that they can be nudged. Other constants stay constants."""

    def __init__(self, node, values, constants, opset):
        """`values` has an array for each operand, and `constants` the graph's initializers by name."""
        operands = list(dict.fromkeys(filter(None, node.input)))
        self.node, self.outputs = node, list(filter(None, node.output))
        # With scales that are no constants, some of ONNX Runtime's kernels for MatMulNBits give zeros.
        floats = [name for name in operands if values[name].dtype.kind == "f" and node.op_type != "MatMulNBits"]
        self.inputs = [name for name in operands if name not in constants or name in floats]
        self.model = model_of(
            [node],
            [port(name, values[name].dtype) for name in self.inputs],
            [onnx.ValueInfoProto(name=name) for name in self.outputs],
            [constants[name] for name in operands if name not in self.inputs],
            opset,
        )
        self._session = Session(self.model)

    def run(self, values):
        outputs = self._session.run({name: np.asarray(values[name]) for name in self.inputs})
        return dict(zip(self.outputs, outputs, strict=True))
