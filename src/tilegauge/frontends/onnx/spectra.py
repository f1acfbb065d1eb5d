"""Writes Fourier transforms as products with tables of waves. A last axis has each number's one or two components."""

import math

import numpy as np
import onnx_ir as ir

from tilegauge.core.cases import Array
from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import Declined, constant_of, dtype_of, first_input, number, optional_inputs
from tilegauge.ir.sizes import Size, fixed, least, product

_LONGEST_TABLE = 512  # a longer transform is split in two, if its length has factors
_LONGEST_PRIME = 8192  # its table takes 512 MiB
_LIFT = 2.0**-40
_AXIS_AS_INPUT = 20  # the opset


def _turns(rows: int, columns: int, length: int) -> Array:
    """Returns the cosine and the negative sine of each `row * column / length` of a turn. Their zeros are exact.

    An exported `atan2` gives -pi on the negative axis, where PyTorch gives pi. Unless the length is a power of two,
    ONNX Runtime's roundings lift a real bin off that axis. Here it is lifted to the side of pi, by far less.
    """
    angles = np.outer(np.arange(rows), np.arange(columns)) % length * (2 * math.pi / length)
    waves = np.stack([np.cos(angles), -np.sin(angles)], axis=-1)
    waves[np.abs(waves) < 1e-15] = 0
    if length.bit_count() > 1:
        is_real = 2 * np.arange(columns) % length == 0
        waves[:, is_real, 1] = -_LIFT * waves[:, is_real, 0]
    return waves


def _waves(editor: Editor, count: Size, bins: Size, length: Size, dtype: str) -> ir.Value:
    """Is `_turns`, for sizes that may be open."""
    if isinstance(count, int) and isinstance(bins, int) and isinstance(length, int):
        return editor.value(_turns(count, bins, length).astype(dtype))
    add, whole = editor.add, editor.integer(length)
    steps = add("Mod", add("Mul", editor.column(editor.count(count)), editor.count(bins)), whole)
    shares = editor.reshape(add("Div", editor.cast(steps, dtype), editor.cast(whole, dtype)), count, bins, 1)
    angles = add("Mul", shares, np.array(-2 * math.pi, dtype))
    return add("Concat", add("Cos", angles), add("Sin", angles), axis=2)


def _times_i(editor: Editor, x: ir.Value) -> ir.Value:
    swapped = editor.add("Gather", x, np.array([1, 0], np.int64), axis=-1)
    return editor.add("Mul", swapped, np.array([-1, 1], dtype_of(x)))


def _table(editor: Editor, count: Size, components: Size, bins: Size, length: Size, dtype: str) -> ir.Value:
    """Returns the matrix that takes the components of so many numbers to those of the first bins."""
    waves = editor.reshape(_waves(editor, count, bins, length, dtype), count, 1, bins, 2)
    if components == 2:
        waves = editor.add("Concat", waves, _times_i(editor, waves), axis=1)
    return editor.reshape(waves, count * components, bins * 2)


def _transformed(editor: Editor, x: ir.Value, length: Size, bins: Size) -> ir.Value:
    """Returns the first bins of each row's transform. A row that is shorter than `length` ends in zeros."""
    rows, count, components = editor.sizes(x)
    if isinstance(length, int) and length > _LONGEST_TABLE:
        factor = next(factor for factor in range(math.isqrt(length), 0, -1) if length % factor == 0)
        if factor > 1:
            return editor.slice(_in_two_steps(editor, editor.pad(x, {1: (0, length - count)}), factor), 1, 0, bins)
        if length > _LONGEST_PRIME:
            raise Declined(f"has a length with the prime factor {length}, and none over {_LONGEST_PRIME} is supported")
    table = _table(editor, count, components, bins, length, dtype_of(x))
    return editor.reshape(editor.add("MatMul", editor.reshape(x, rows, count * components), table), rows, bins, 2)


def _in_two_steps(editor: Editor, x: ir.Value, outer: int) -> ir.Value:
    """One step of Cooley and Tukey's: transforms of length `outer`, twiddle factors, and transforms across those."""
    rows, length, components = editor.sizes(x)
    inner, add = fixed(length) // outer, editor.add

    def down_columns(matrices: ir.Value, height: int, width: int) -> ir.Value:
        columns = editor.reshape(add("Transpose", matrices, perm=[0, 2, 1, 3]), rows * width, height, -1)
        return editor.reshape(_transformed(editor, columns, height, height), rows, width, height, 2)

    y = down_columns(editor.reshape(x, rows, outer, inner, components), outer, inner)
    real, imaginary = np.split(_turns(inner, outer, fixed(length)).astype(dtype_of(x)), 2, axis=-1)
    y = add("Add", add("Mul", y, real.copy()), add("Mul", _times_i(editor, y), imaginary.copy()))
    return editor.reshape(add("Transpose", down_columns(y, inner, outer), perm=[0, 2, 1, 3]), rows, length, 2)


def _components(editor: Editor, x: ir.Value) -> int:
    if (count := editor.sizes(x)[-1]) not in (1, 2):
        raise Declined(f"needs its input's last size to be fixed at 1 or 2, and it is {count}")
    return fixed(count)


def _length(editor: Editor, given: ir.Value | None, usual: Size) -> Size:
    (length,) = editor.sizes_in(given) if given else (usual,)
    editor.demands.require_le(1, length)
    return length


def _inverse(editor: Editor, x: ir.Value, length: Size, is_real: bool) -> ir.Value:
    """The inverse is the conjugate of the conjugate's transform. A real signal's bin stands for its mirror too."""
    add, dtype, mirrored = editor.add, dtype_of(x), np.array([1, -1], dtype_of(x))
    x = add("Mul", x, mirrored) if editor.sizes(x)[2] == 2 else x
    if is_real:
        doubled = add("Mul", editor.column(editor.count(editor.sizes(x)[1])), np.int64(2))
        is_own_mirror = add("Equal", add("Mod", doubled, editor.integer(length)), np.int64(0))
        x = add("Mul", x, add("Where", is_own_mirror, number(1, x), number(2, x)))
    y = _transformed(editor, x, length, length)
    y = editor.slice(y, 2, 0, 1) if is_real else add("Mul", y, mirrored)
    return add("Div", y, editor.cast(editor.integer(length), dtype))


def _dft(editor: Editor, node: ir.Node) -> Outputs:
    x, (given_length, given_axis) = first_input(node), optional_inputs(node, 1, 2)
    is_inverse, is_onesided = (bool(node.attributes.get_int(name, 0)) for name in ("inverse", "onesided"))
    shape, components = editor.sizes(x), _components(editor, x)
    axis = node.attributes.get_int("axis", 1 if editor.opset < _AXIS_AS_INPUT else -2)
    if given_axis:
        if (constant := constant_of(given_axis)) is None:
            raise Declined("has an axis that follows from the data, which is not supported")
        axis = int(constant.item())
    axis %= len(shape)
    others = [at for at in range(len(shape) - 1) if at != axis]
    order, outer = [*others, axis, len(shape) - 1], [shape[at] for at in others]
    rows = editor.add("Transpose", widened(editor, x), perm=order)
    rows = editor.reshape(rows, product(outer), shape[axis], components)
    length = _length(editor, given_length, 2 * shape[axis] - 2 if is_inverse and is_onesided else shape[axis])
    bins = length // 2 + 1 if is_onesided else length
    rows = editor.slice(rows, 1, 0, least(shape[axis], bins if is_inverse else length))
    y = _inverse(editor, rows, length, is_onesided) if is_inverse else _transformed(editor, rows, length, bins)
    y = editor.reshape(editor.cast(y, dtype_of(x)), *outer, *editor.sizes(y)[1:])
    return [editor.add("Transpose", y, perm=list(map(order.index, range(len(order)))))]


def _stft(editor: Editor, node: ir.Node) -> Outputs:
    """Short frames are a convolution with the windowed waves. A real signal may lack its last axis."""
    signal, (given_step, window, given_length) = first_input(node), optional_inputs(node, 1, 2, 3)
    batch, samples, *rest = editor.sizes(signal)
    components = _components(editor, signal) if rest else 1
    x = editor.reshape(widened(editor, signal), batch, samples, components)
    step, length = _length(editor, given_step, 1), _length(editor, given_length, samples)
    if window:
        if given_length:
            editor.demands.require_equal(length, editor.sizes(window)[0])
        (length,) = editor.sizes(window)
        window = editor.reshape(editor.cast(window, dtype_of(x)), length, 1)
    editor.demands.require_le(length, samples)
    frames = (samples - length) // step + 1
    bins = length // 2 + 1 if node.attributes.get_int("onesided", 1) else length
    if isinstance(step, int) and isinstance(length, int) and length <= _LONGEST_TABLE:
        table = editor.reshape(_table(editor, length, components, bins, length, dtype_of(x)), length, -1)
        filters = editor.reshape(editor.add("Mul", table, window) if window else table, length, components, 2 * bins)
        filters, channels = editor.add("Transpose", filters, perm=[2, 1, 0]), editor.add("Transpose", x, perm=[0, 2, 1])
        y = editor.add("Transpose", editor.add("Conv", channels, filters, strides=[step]), perm=[0, 2, 1])
        editor.demands.require_equal(frames, editor.sizes(y)[1])
    else:
        starts = editor.add("Mul", editor.column(editor.count(frames)), editor.integer(step))
        rows = editor.add("Gather", x, editor.add("Add", starts, editor.count(length)), axis=1)
        rows = editor.reshape(editor.add("Mul", rows, window) if window else rows, batch * frames, length, components)
        y = _transformed(editor, rows, length, bins)
    return [editor.add("Reshape", editor.cast(y, dtype_of(signal)), integers(batch, frames, bins, 2), allowzero=1)]


SPECTRA = {
    "DFT": Expansion(_dft, "input dft_length axis", "axis inverse onesided"),
    "STFT": Expansion(_stft, "signal frame_step window frame_length", "onesided"),
}
