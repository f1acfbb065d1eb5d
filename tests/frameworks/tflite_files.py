"""Writes .tflite files op by op, without TensorFlow."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils


class File:
    def __init__(self):
        self.graph = schema.SubGraphT(tensors=[], operators=[])
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[schema.BufferT()])

    def tensor(self, name, shape, dtype="float32", **fields):
        type = getattr(schema.TensorType, dtype.upper())
        self.graph.tensors.append(schema.TensorT(shape=list(shape), type=type, name=name, **fields))
        return len(self.graph.tensors) - 1

    def constant(self, array):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(array.tobytes(), np.uint8)))
        return self.tensor("", array.shape, array.dtype.name, buffer=len(self.model.buffers) - 1)

    def op(self, name, inputs, output, options=None):
        """A name that is no built-in op's makes a custom op."""
        number = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number)
        code.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        op = schema.OperatorT(opcodeIndex=len(self.model.operatorCodes), inputs=inputs, outputs=[output])
        if options:
            op.builtinOptions, op.builtinOptionsType = (
                options,
                getattr(schema.BuiltinOptions, type(options).__name__[:-1]),
            )
        self.model.operatorCodes.append(code)
        self.graph.operators.append(op)
        return output

    def save(self, path, inputs, outputs):
        self.graph.inputs, self.graph.outputs = inputs, outputs
        flatbuffer_utils.write_model(self.model, path)
