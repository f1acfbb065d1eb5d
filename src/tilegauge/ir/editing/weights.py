"""Finds a module's weights, and puts random ones in their place."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from tilegauge.core.cases import Array
from tilegauge.ir.editing.entry import valid_text
from tilegauge.ir.ops import Op, Type, bindings, parse
from tilegauge.ir.types import TensorType

_HOLDERS = ("value", "initial_value", "torch.onnx.value")  # the attributes of constants and globals
_LONGEST_SHAPE = 8  # so few integers are sizes or axes


def _weights(module: Op) -> Iterator[tuple[Op, str, Type]]:
    """Yields each op that holds weights or names a parameter, with that attribute's name and type."""
    ir = bindings()
    for op in module.walk():
        for name in filter(op.has, _HOLDERS):
            attribute = op.raw_attribute(name)
            is_listed = isinstance(attribute, ir.DenseElementsAttr) and not attribute.is_splat
            if is_listed or isinstance(attribute, ir.DenseResourceElementsAttr) or _is_parameter(attribute):
                type = Type(attribute.type)
                is_integer = type.dtype and not type.dtype.roundoff
                if not is_integer or math.prod(filter(None, type.shape)) > _LONGEST_SHAPE:
                    yield op, name, type


def _is_parameter(attribute: Any) -> bool:
    return type(attribute) is bindings().Attribute and reads_parameters(str(attribute))


def has_weights(text: str) -> bool:
    return any(_weights(parse(text)))


def reads_parameters(text: str) -> bool:
    return ".parameter." in text


def with_weights(text: str, values_for: Callable[[TensorType], Array]) -> str | None:
    """Returns the module with other values for all its weights, or None if some cannot be replaced."""
    module = parse(text)
    for op, name, type in _weights(module):
        if not (tensor := type.tensor) or (attribute := dense(values_for(tensor), type)) is None:
            return None
        op.raw.attributes[name] = attribute
    return valid_text(module)


def dense(array: Array, type: Type) -> Any:
    """Returns the array as an attribute of that type, or None if MLIR takes no such data."""
    ir, data = bindings(), array.tobytes()
    if type.dtype and type.dtype.bits == 1:
        return ir.DenseElementsAttr.get(array, context=type.raw.context)
    with suppress(ir.MLIRError):
        return ir.Attribute.parse(f'dense<"0x{data.hex()}"> : {type}', type.raw.context)
    return None
