"""Turns the inputs that serve as attributes into constants, and has the module refuse any other value of them."""

from functools import partial

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.importer import Pins
from tilegauge.frontends.onnx.editor import Editor, write_assert
from tilegauge.frontends.onnx.nodes import dtype_of
from tilegauge.ir.types import I64, TensorType
from tilegauge.ir.writing.emit import Function, Value


def _pinned(model: ir.Model, pins: Pins) -> dict[ir.Value, Array]:
    inputs = (value for value in model.graph.inputs if value.name in pins)
    return {value: np.array(pins[str(value.name)], dtype_of(value)) for value in inputs}


def pin(model: ir.Model, pins: Pins) -> None:
    for value, array in _pinned(model, pins).items():
        constant = Editor(model).value(array)
        value.replace_all_uses_with(constant)


def guard_pins(model: ir.Model, pins: Pins) -> None:
    """This comes last, since a guard that is on no size would be taken for unused."""
    for value, array in _pinned(model, pins).items():
        if array.size:
            text = f"{value.name} serves as an attribute, and this module was built for {array.tolist()}"
            Editor(model).add_function([value], (), "int64", partial(_guard, array, text))
            model.graph.insert_before(model.graph[0], model.graph[-1])


def _guard(array: Array, text: str, fn: Function) -> Value:
    (given,) = fn.arguments
    dtype = given.type.dtype
    for place, element in np.ndenumerate(array):
        own = fn.scalar("element", f"tensor.extract {given.name}[{', '.join(map(fn.size, place))}] : {given.type}")
        wanted = fn.scalar("wanted", f"arith.constant {element.view(f'u{array.itemsize}').item():#x} : {dtype}")
        same = fn.scalar("same", f"arith.{'cmpf oeq' if dtype.is_float else 'cmpi eq'}, {own}, {wanted} : {dtype}")
        flag = fn.scalar("flag", f"arith.index_castui {same} : i1 to index")
        write_assert(fn, f"eq, {flag}, {fn.size(1)}", text)
    return fn.from_sizes([0], TensorType((), I64))
