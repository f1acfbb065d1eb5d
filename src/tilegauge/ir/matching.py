"""The ops of a model that could be laid out otherwise: products with constant weights, and pooling."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

from tilegauge.ir.lift import nested, read_operand, static_type, symbol
from tilegauge.ir.loops import Axis, Loops, Operand
from tilegauge.ir.types import TensorType

_WINDOWED = re.compile(
    r"linalg\.(?:(conv)_2d_(nchw|nhwc)_(fchw|hwcf|fhwc)|(depthwise)_conv_2d_(nchw|nhwc)_(chw|hwc)"
    r"|(pooling)_(nchw|nhwc)_(max|sum))"
)
_MATMULS = ("linalg.matmul", "linalg.batch_matmul")
_OWN_ATTRIBUTES = ("strides", "dilations", "indexing_maps")


@dataclass(frozen=True)
class Padding:
    """A `tensor.pad` of the image's height and width, in front of the op."""

    source: TensorType
    low: tuple[int, ...]
    high: tuple[int, ...]
    value: str  # a typed literal


@dataclass(frozen=True)
class Match:
    """All ops that are equal in these fields get the same treatment."""

    op: str
    attributes: tuple[tuple[str, str], ...]
    types: tuple[TensorType, ...]  # of the two operands and the result
    kind: str  # matmul, conv, depthwise, max or sum
    image_layout: str = ""  # nchw or nhwc
    filter_layout: str = ""
    steps: tuple[int, ...] = ()  # the strides, then the dilations
    maps: tuple[str, ...] = ()  # of a matmul
    padding: Padding | None = None
    fill: str | None = None  # a typed literal that the result starts from
    bias: bool = False  # it starts from a broadcast along the channels; with neither, from any tensor

    @property
    def arguments(self) -> tuple[TensorType, ...]:
        """Of a function that does the op's work, from before the padding."""
        lhs, rhs, result = self.types
        start = replace(result, shape=(self.loops.result.type.shape[-1],)) if self.bias else result
        return (self.padding.source if self.padding else lhs, rhs, *[start] * (self.fill is None))

    @property
    def loops(self) -> Loops:
        """With channels last and filters as height, width, input, output. `pad` is that in front of an axis."""
        lhs, rhs, result = self.types
        if self.kind == "matmul":
            operands = [read_operand(str(type), map) for type, map in zip(self.types, self.maps, strict=True)]
            left, right, out = (operand for operand in operands if operand)
            return Loops({str(axis.loop): axis.extent for axis in (*out.axes, *left.axes)}, left, right, out)
        image = dict(zip(self.image_layout, (self.padding.source if self.padding else lhs).shape, strict=True))
        low = dict(zip(self.image_layout, self.padding.low if self.padding else (0,) * 4, strict=True))
        filters, made = (
            dict(zip(self.filter_layout, rhs.shape, strict=True)),
            dict(zip(self.image_layout, result.shape, strict=True)),
        )
        channel = "c" if self.kind == "conv" else "f"
        extents = {"b": made["n"], "h": made["h"], "w": made["w"], "f": made["c"], "y": filters["h"], "x": filters["w"]}
        extents[channel] = image["c"]
        stride_h, stride_w, dilation_h, dilation_w = self.steps
        axes = (
            Axis(image["n"], (("b", 1),)),
            Axis(image["h"], (("h", stride_h), ("y", dilation_h)), low["h"]),
            Axis(image["w"], (("w", stride_w), ("x", dilation_w)), low["w"]),
            Axis(image["c"], ((channel, 1),)),
        )
        taps = {"conv": "yxcf", "depthwise": "yxf"}.get(self.kind, "yx")
        return Loops(
            extents,
            Operand(lhs.dtype, axes),
            Operand.over(rhs.dtype, extents, taps),
            Operand.over(result.dtype, extents, "bhwf"),
        )

    def __str__(self) -> str:
        strides = f" stride {self.steps[0]}x{self.steps[1]}" if max(self.steps[:2], default=1) > 1 else ""
        return f"{self.op.removeprefix('linalg.')} {self.arguments[0].spelling} {self.types[1].spelling}{strides}"


def find_matches(text: str) -> list[Match]:
    """Those of floats and of static shape, in the order of their first use. `text` is compiled as far as `abi`."""
    from iree.compiler import ir

    with ir.Context():
        module = ir.Module.parse(text)
        tops = [op.operation for op in module.body.operations]
        frozen = {symbol(op) for op in tops if op.name == "util.global" and "is_mutable" not in op.attributes}
        sites = []
        for function in (op for op in tops if op.name == "util.func"):
            constants: set[Any] = set()
            for op in (inner.operation for block in function.regions[0].blocks for inner in block.operations):
                if _is_constant(op, constants, frozen):
                    constants.update(op.results)
                elif site := _site(op, constants):
                    sites.append(site)
        return list(dict.fromkeys(sites))


def _is_constant(op: Any, constants: set[Any], frozen: set[str]) -> bool:
    if op.name == "util.global.load":
        return op.attributes["global"].value in frozen
    pure = op.name.startswith(("arith.", "tensor.", "linalg.", "flow.tensor.constant"))
    read = [*op.operands, *(inner.operands[0] for inner in nested(op) if inner.name == "tensor.extract")]
    return pure and all(value in constants for value in read)


def _producer(value: Any, name: str) -> Any:
    owner = getattr(value.owner, "operation", None)  # a block has none
    return owner if owner is not None and owner.name == name else None


def _literal(value: Any) -> str | None:
    constant = _producer(value, "arith.constant")
    return None if constant is None else str(constant.attributes["value"])


def is_zero(literal: str) -> bool:
    return bool(re.match(r"-?0\.0+e\+00 ", literal))


def _numbers(attribute: Any) -> tuple[int, ...]:
    return tuple(int(number) for number in attribute)


def _site(op: Any, constants: set[Any]) -> Match | None:
    from iree.compiler.dialects import linalg

    windowed = _WINDOWED.fullmatch(op.name)
    if not windowed and op.name not in _MATMULS:
        return None
    types = tuple(type for value in op.operands if (type := static_type(str(value.type))) and type.dtype.is_float)
    if len(types) != 3 or not all(type.elements for type in types) or op.operands[1] not in constants:
        return None
    attributes = tuple((name, str(op.attributes[name])) for name in _OWN_ATTRIBUTES if name in op.attributes)
    if windowed:
        kind, image, filters = (part for part in windowed.groups() if part)
        if not {"strides", "dilations"} <= dict(attributes).keys():
            return None
        steps = (*_numbers(op.attributes["strides"]), *_numbers(op.attributes["dilations"]))
        kind, filters = (filters, "hw") if kind == "pooling" else (kind, filters)
        site = Match(op.name, attributes, types, kind, image, filters, steps)
    else:
        site = Match(op.name, attributes, types, "matmul", maps=tuple(map(str, linalg.get_indexing_maps(op))))
    pools = site.kind in ("max", "sum")

    fill, broadcast = (_producer(op.operands[2], name) for name in ("linalg.fill", "linalg.broadcast"))
    if fill is not None and (value := _literal(fill.operands[0])) and (pools or is_zero(value)):
        site = replace(site, fill=value)
    elif pools:
        return None
    elif broadcast is not None and windowed:
        site = replace(site, bias=_numbers(broadcast.attributes["dimensions"]) == bias_dimensions(site))
    padding = _padding(_producer(op.operands[0], "tensor.pad"), site.image_layout) if windowed else None
    return replace(site, padding=padding) if padding and (pools or is_zero(padding.value)) else site


def bias_dimensions(site: Match) -> tuple[int, ...]:
    return tuple(at for at, name in enumerate(site.image_layout) if name != "c")


def _padding(pad: Any, layout: str) -> Padding | None:
    if pad is None or not (source := static_type(str(pad.operands[0].type))):
        return None
    low, high = _numbers(pad.attributes["static_low"]), _numbers(pad.attributes["static_high"])
    value = _literal(list(nested(pad))[-1].operands[0])
    in_plane = all(
        min(pair) >= 0 if name in "hw" else pair == [0, 0] for name, *pair in zip(layout, low, high, strict=True)
    )
    return Padding(source, low, high, value) if value and in_plane else None
