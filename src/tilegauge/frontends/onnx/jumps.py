"""Finds where an ONNX model in floats turns the least rounding error into a large one."""

import math

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from tilegauge.core.cases import Array
from tilegauge.frontends.pieces import Dataflow

_JUMPING = {"Floor", "Ceil", "Round", "Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_PERIODIC = {"Sin", "Cos", "Tan"}
_LARGE_ANGLE = 100.0  # radians; its error is as many times that of a usual value
_CONSTANT_ELEMENTS = range(8, 2**16)  # fewer may be shapes, or scales of a Resize


def jumps_of(flow: Dataflow) -> dict[str, float]:
    """Returns `Dataflow.jumps`."""
    angles = {name: _LARGE_ANGLE for step in flow.steps if step.op in _PERIODIC for name in step.inputs}
    return angles | dict.fromkeys(_read_by_jumps(flow), 0.0)


def _read_by_jumps(flow: Dataflow) -> list[str]:
    return [name for step in flow.steps if step.op in _JUMPING for name in step.inputs if name in flow.varying]


def constants_before_jumps(model: onnx.ModelProto, flow: Dataflow) -> tuple[tuple[str, Array], ...]:
    """Returns the last weights on each way to a jump, by name.

    A jump may read a sum that cancels, as the phase of silence does. No input moves that, and these do.
    """
    floats = (one for one in model.graph.initializer if one.data_type == one.FLOAT and not one.external_data)
    weights = {one.name: one for one in floats if math.prod(one.dims) in _CONSTANT_ELEMENTS}
    ends = {name for step in flow.steps if not weights.keys().isdisjoint(step.inputs) for name in step.inputs}
    steps = flow.behind(_read_by_jumps(flow), ends).values()
    arrays = {name: to_array(weights[name]) for step in steps for name in step.inputs if name in weights}
    return tuple((name, array) for name, array in arrays.items() if not np.array_equal(array, array.round()))
