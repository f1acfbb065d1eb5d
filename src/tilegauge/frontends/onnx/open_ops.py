"""Writes the ops that make or change open shapes as functions in MLIR, which take the sizes straight from tensors.

IREE's own lowering reads shapes as data, tests each size for 0 and 1, and leaves nothing that a match can follow.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import SIGNLESS, Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import constant_of, dtype_of, first_input, optional_inputs, required_inputs
from tilegauge.frontends.onnx.shapes import SHAPE_RULES, Sizes, Unknown, cuts_of, pads_of
from tilegauge.ir import loops
from tilegauge.ir.sizes import Size, is_open
from tilegauge.ir.types import DType, TensorType
from tilegauge.ir.writing.emit import Function, Value


def over(dtype: DType, shape: Sequence[Size]) -> loops.Operand:
    """Returns an operand with a loop for each axis."""
    extents = {f"d{axis}": size for axis, size in enumerate(shape)}
    return loops.Operand.over(dtype, extents, extents)


def _open_shape(editor: Editor, node: ir.Node) -> Sizes:
    """Returns the node's shape. Raises `Unknown` unless its inputs tell that, and it or the first input's is open."""
    SHAPE_RULES[node.op_type](editor.call(node))
    shape = editor.sizes(node.outputs[0])
    if not is_open(*shape, *editor.sizes(first_input(node))) or dtype_of(node.outputs[0]) not in SIGNLESS:
        raise Unknown
    return shape


def _reshape(editor: Editor, node: ir.Node) -> Outputs:
    x, shape = first_input(node), _open_shape(editor, node)
    if not shape or not editor.sizes(x):
        return None
    return [editor.add_function([x], shape, dtype_of(x), lambda fn: fn.flattened(fn.arguments[0], shape))]


def _cut(editor: Editor, x: ir.Value, shape: Sizes, starts: Sequence[Size], steps: Sequence[int] = ()) -> ir.Value:
    return editor.add_function(
        [x], shape, dtype_of(x), lambda fn: fn.slice(fn.arguments[0], shape, starts, steps), starts
    )


def _slice(editor: Editor, node: ir.Node) -> Outputs:
    shape, cuts = _open_shape(editor, node), cuts_of(editor.call(node))
    if any(cut.step < 0 for cut in cuts):
        return None
    return [_cut(editor, first_input(node), shape, [cut.start for cut in cuts], [cut.step for cut in cuts])]


def _fixed_slice(editor: Editor, node: ir.Node) -> Outputs:
    """Gives constant bounds to a slice that takes the same whatever its open bounds are, so that it can be folded."""
    if all(constant_of(bound) is not None for bound in required_inputs(node, 1, 2)):
        return None
    cuts = cuts_of(editor.call(node))
    if any(is_open(cut.start, cut.size) or cut.step != 1 for cut in cuts):
        return None
    starts, ends = integers(*(cut.start for cut in cuts)), integers(*(cut.start + cut.size for cut in cuts))
    return [editor.add("Slice", first_input(node), starts, ends, np.arange(len(cuts)))]


def _pad(editor: Editor, node: ir.Node) -> Outputs:
    """Takes the padding whose amounts are open. A negative amount cuts."""
    x, shape, call = first_input(node), _open_shape(editor, node), editor.call(node)
    pads, (filler,) = pads_of(call), optional_inputs(node, 2)
    if not any(is_open(*pair) for pair in pads) or node.attributes.get_string("mode", "constant") != "constant":
        return None
    lows, highs = ([call.most(pair[side], 0) for pair in pads] for side in range(2))
    grown = tuple(low + size + high for low, size, high in zip(lows, editor.sizes(x), highs, strict=True))
    constant = constant_of(filler) if filler else np.zeros((), dtype_of(x))

    def body(fn: Function) -> Value:
        source, type = fn.arguments[0], TensorType(grown, fn.arguments[0].type.dtype)
        if constant is None:
            fill = fn.scalar("fill", f"tensor.extract {fn.arguments[1].name}[] : {fn.arguments[1].type}")
        else:
            bits = constant.reshape(()).view(f"u{constant.itemsize}").item()
            fill = fn.scalar("fill", f"arith.constant {bits:#x} : {type.dtype}")
        low, high = (", ".join(fn.size(n) if is_open(n) else str(n) for n in side) for side in (lows, highs))
        indices = ", ".join(f"%i{axis}: index" for axis in range(len(grown)))
        region = f"{{ ^bb0({indices}): tensor.yield {fill} : {type.dtype} }}"
        op = f"tensor.pad {source.name} low[{low}] high[{high}] {region} : {source.type} to {type}"
        return Value(fn.scalar("padded", op), type)

    inputs = [x, editor.reshape(filler)] if filler and constant is None else [x]
    padded = editor.add_function(inputs, grown, dtype_of(x), body, (*lows, *highs))
    starts = [low - before for low, (before, _) in zip(lows, pads, strict=True)]
    return [padded if grown == shape else _cut(editor, padded, shape, starts)]


def _broadcast(editor: Editor, x: Operand, shape: Sizes) -> Outputs:
    def body(fn: Function) -> Value:
        source = fn.arguments[0]
        result, sizes = over(source.type.dtype, shape), source.type.shape
        kept = tuple(
            axis for axis, size in zip(result.axes[len(shape) - len(sizes) :], sizes, strict=True) if size != 1
        )
        if len(kept) == len(shape):
            return fn.cast(source, shape)
        source, read = fn.regroup(source, [size for size in sizes if size != 1]), loops.Operand(result.dtype, kept)
        operands = [(fn.cast(source, read.type.shape), read), (fn.empty(result.type), result)]
        return fn.generic("spread", result.loops, operands, lambda element, _: element)

    value = editor.value(x)
    return [editor.add_function([value], shape, dtype_of(value), body)]


def _expand(editor: Editor, node: ir.Node) -> Outputs:
    return _broadcast(editor, first_input(node), _open_shape(editor, node))


def _fill(editor: Editor, node: ir.Node) -> Outputs:
    shape, value = _open_shape(editor, node), node.attributes.get_tensor("value")
    return _broadcast(editor, np.float32(0) if value is None else value.numpy().reshape(()), shape)


def _range(editor: Editor, node: ir.Node) -> Outputs:
    shape, call, (start, step) = _open_shape(editor, node), editor.call(node), required_inputs(node, 0, 2)
    result = over(SIGNLESS[dtype_of(start)], shape)

    def body(fn: Function) -> Value:
        def counted(_: str) -> str:
            return fn.scalar(
                "number", f"arith.index_cast {fn.scalar('at', 'linalg.index 0 : index')} : index to {result.dtype}"
            )

        return fn.generic("numbers", result.loops, [(fn.empty(result.type), result)], counted)

    numbers = editor.add_function([], shape, dtype_of(start), body)
    numbers = numbers if call.listed(2) == [1] else editor.add("Mul", numbers, step)
    return [numbers if call.listed(0) == [0] else editor.add("Add", numbers, start)]


FIXED_SLICES = {"Slice": Expansion(_fixed_slice, "data starts ends axes steps", is_optional=True)}
OPEN_OPS = {
    "Reshape": Expansion(_reshape, "data shape", "allowzero"),
    "Flatten": Expansion(_reshape, "input", "axis"),
    "Slice": Expansion(_slice, "data starts ends axes steps"),
    "Pad": Expansion(_pad, "data pads constant_value axes", "mode"),
    "Expand": Expansion(_expand, "input shape"),
    "ConstantOfShape": Expansion(_fill, "input", "value"),
    "Range": Expansion(_range, "start limit delta"),
}
