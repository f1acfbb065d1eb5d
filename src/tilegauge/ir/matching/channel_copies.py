"""Matches a concatenation or a slice along an image's channels, where it lies before a convolution or a pooling."""

from dataclasses import replace

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.matching.epilogue import Input, is_elementwise
from tilegauge.ir.matching.match import CHANNEL_COPIES, CONCATENATION
from tilegauge.ir.matching.reads import RESHAPES, has_fixed_places, shape_of
from tilegauge.ir.matching.region import Found, Region
from tilegauge.ir.matching.roots import loops_of, reduction_of
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.sizes import is_open, known_le
from tilegauge.ir.types import TensorType

_LEAST_RANK, _FEWEST_CHANNELS = 4, 8
_MOST_PIECES = 24  # each is a binding of one dispatch
_PASSING = (*RESHAPES, *CHANNEL_COPIES, "tensor.cast", "tensor.pad", "tensor.insert_slice")


def channel_copy_match(op: Op) -> Found | None:
    """Its loops go over the result. The first and the last piece stand for its two operands."""
    is_joined = op.name == CONCATENATION
    pieces = op.operands if is_joined else op.operands[:1]
    types = [value.type.tensor for value in (*pieces, *op.results)]
    if len(pieces) > _MOST_PIECES or not all(map(_is_image, types)):
        return None
    if not (op.integer("dim") == 1 if is_joined else _cuts_only_channels(op)):
        return None
    *operands, whole = (_over(type) for type in types if type)
    if not known_le(_FEWEST_CHANNELS, whole.axes[1].extent) or not _is_convolved(op.results[0]):
        return None
    loops = Loops(dict(zip(whole.loops, whole.type.shape, strict=True)), operands[0], operands[-1], whole)
    region = Region([op], inputs=[(op, at) for at in range(len(pieces))])
    match = region.match(op.name, loops, Input(0, whole.dtype, Access.of(loops.lhs)), Access.of(whole), ())
    return replace(match, first_channel=0 if is_joined else op.integers("static_offsets")[1], stated_flops=0), region


def _is_image(type: TensorType | None) -> bool:
    if not type or len(type.shape) < _LEAST_RANK or type.elements == 0:
        return False
    return type.dtype.is_float and not is_open(type.shape[1])


def _cuts_only_channels(op: Op) -> bool:
    (batch, _, *sizes), (kept_batch, _, *kept) = shape_of(op.operands[0]), shape_of(op.results[0])
    is_dense = has_fixed_places(op) and set(op.integers("static_strides")) == {1}
    return is_dense and (batch, sizes) == (kept_batch, kept)


def _over(type: TensorType) -> Operand:
    extents = {f"d{axis}": size for axis, size in enumerate(type.shape)}
    return Operand.over(type.dtype, extents, extents)


def _is_convolved(image: Value) -> bool:
    """Says whether windows slide along the last axis of the image, or of one that is mapped or cut from it."""
    waiting, seen = [image], {image}
    for value in waiting:
        for op in value.users:
            if reduction_of(op) and (loops := loops_of(op)):
                if op.operands[0] == value and loops.lhs.windowed and loops.lhs.axes[-1].loop is None:
                    return True
            elif (op.name in _PASSING or is_elementwise(op)) and op.results[0] not in seen:
                seen.add(op.results[0])
                waiting += op.results if len(op.results[0].type.shape) >= _LEAST_RANK else []
    return False
