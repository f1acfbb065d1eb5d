"""Finds a module's weights, and moves them to a parameter file or puts random ones in their place."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from tilegauge.core.cases import Array
from tilegauge.ir.editing.entry import valid_text
from tilegauge.ir.guards.building import Builder
from tilegauge.ir.ops import Op, Type, Value, bindings, parse
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import TensorType

_HOLDERS = ("value", "initial_value", "torch.onnx.value")  # the attributes of constants and globals
_LONGEST_SHAPE = 8  # so few integers are sizes or axes
_MOST_SEEN = 8192  # elements
_LEAST_MOVED_BYTES = 32 << 10  # a match may need to see a smaller constant


def _weights(module: Op) -> Iterator[tuple[Op, str, Type]]:
    """Yields each op that holds weights or names a parameter, with that attribute's name and type."""
    ir = bindings()
    for op in module.walk():
        for name in filter(op.has, _HOLDERS):
            attribute = op.raw_attribute(name)
            is_listed = isinstance(attribute, ir.DenseElementsAttr) and not attribute.is_splat
            if is_listed or _is_held_apart(attribute):
                type = Type(attribute.type)
                is_integer = type.dtype and not type.dtype.roundoff
                if not is_integer or math.prod(filter(None, type.shape)) > _LONGEST_SHAPE:
                    yield op, name, type


def _is_held_apart(attribute: Any) -> bool:
    """Says whether the attribute names a resource or a parameter. The bindings may give neither a class of its own."""
    if type(attribute) not in (bindings().Attribute, bindings().DenseResourceElementsAttr):
        return False
    return str(attribute).startswith("dense_resource<") or reads_parameters(str(attribute))


def is_weight(value: Value) -> bool:
    """Says whether a tensor of any dialect has so many elements that no lowering needs to see them."""
    sizes = re.match(r"(?:tensor<|!torch\.vtensor<\[)((?:\d+[x,\]])+)", str(value.type))
    return sizes is not None and math.prod(map(int, re.findall(r"\d+", sizes[1]))) > _MOST_SEEN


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


def move_to_file(module: Op, scope: str, path: Path) -> None:
    """Makes parameters of the large constants of a module in linalg, so that no compile has to carry them."""
    large = [(op, type) for op, _, type in _weights(module) if op.name == "arith.constant" and _is_large(type)]
    for number, (op, type) in enumerate(large):
        name = f"parameter_{number}"
        declared = {"sym_name": f'"{name}"', "sym_visibility": '"private"', "type": str(type)}
        held = Builder(module.body[0], op).op("util.global", [], [], 0, **declared)
        held.raw.attributes["initial_value"] = op.raw_attribute("value")
        loaded = Builder(op).value("util.global.load", [], type, is_immutable="unit", **{"global": f"@{name}"})
        op.results[0].raw.replace_all_uses_with(loaded.raw)
        op.raw.erase()
    if large:
        path.touch()  # IREE would make it for its owner and group alone
        quote = "'" if '"' in str(path) else '"'
        options = f"path={quote}{scope}={path}{quote} minimum-size={_LEAST_MOVED_BYTES}"
        module.run_passes([f"iree-io-export-parameters{{{options}}}"])


def _is_large(type: Type) -> bool:
    tensor = type.tensor
    return bool(tensor and tensor.dtype.bits >= 8 and fixed(tensor.size_bytes) >= _LEAST_MOVED_BYTES)
