"""What ONNX leaves to an implementation: how each op rounds, what it makes of a NaN, and where it has no answer."""

import numpy as np
from onnx import helper

from fuzzing.judge import nudged, rounding_step
from fuzzing.nodes import attributes_of


def _ops(names):
    return frozenset(names.split())


_EXACT = _ops("""
    Abs ArgMax ArgMin Cast Ceil Clip Concat ConstantOfShape DepthToSpace Equal Expand Flatten Floor Gather
    GatherElements GatherND GlobalMaxPool Greater GreaterOrEqual Identity Less LessOrEqual Max MaxPool Min Neg Pad
    ReduceMax ReduceMin Relu Reshape Round Shape Sign Size Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu
    Unsqueeze Where
""")
# These compute a value near 1 on the way, so a small result is no more exact than that.
_NEAR_ONE = _ops("Sigmoid Tanh Erf Softplus Elu Selu LogSoftmax ReduceLogSumExp HardSigmoid RNN Loop")
# The same, and then they multiply that by their operand.
_GATES = _ops("Gelu BiasGelu FastGelu QuickGelu Swish Mish HardSwish")
# An error in a position moves the result by a share of the whole image.
_INTERPOLATING = _ops("Resize GridSample")
_UNDERFLOWING = _ops("Exp Softmax")
_SELECTING = _ops(
    "MaxPool GlobalMaxPool ReduceMax ReduceMin ArgMax ArgMin TopK ScatterElements ScatterND QuantizeLinear"
)
_BROADCASTING = _ops("Add Sub Mul Div Max Min Mod Pow Where Equal Greater GreaterOrEqual Less LessOrEqual Expand")
_WINDOWED = _ops("Conv ConvInteger QLinearConv MaxPool AveragePool QLinearAveragePool")
_SCALE_STEP = 2.0**-14  # moves a quantized value across a tie, and never further than to the next integer
_BYTE_STEP = 1 / 127


def _floats(names, values):
    return [name for name in names if name and values[name].dtype.kind == "f"]


def _largest(array, **axes):
    return np.max(np.abs(array), where=np.isfinite(array), initial=0, **axes).astype(np.float64)


def _rounds_to_bytes(node):
    return node.op_type == "MatMulNBits" and attributes_of(node).get("accuracy_level") == 4


def _may_use_winograd(node, values):
    """That method adds a filter's taps to each other, and neighbouring pixels too."""
    return node.op_type == "Conv" and values[node.input[1]].shape[2:] == (3, 3)


def nudged_outputs(rng, single, values, has_edges):
    """Runs a node as another right implementation might, with each of its roundings a little off.

    `has_edges` says that some value of the graph is not finite.
    """
    node, op = single.node, single.node.op_type
    others = _other_readings(single, values) if has_edges else []
    if others and rng.random() < 0.75:
        outputs = others[rng.integers(len(others))]
        return outputs if op in _EXACT else _with_nudges(rng, node, values, outputs)
    if op in _EXACT:
        return single.run(values)
    operands = dict(values)
    for name in _floats(node.input[:1] if op == "Resize" else node.input[: 1 if op == "Pow" else None], values):
        is_scale = op.startswith(("QLinear", "QGemm"))
        operands[name] = nudged(rng, values[name], _SCALE_STEP if is_scale else rounding_step(values[name].dtype))
    if _may_use_winograd(node, values):
        weights = values[node.input[1]]
        operands[node.input[1]] = nudged(rng, weights, rounding_step(weights.dtype), _largest(weights))
    if _rounds_to_bytes(node):
        x = values[node.input[0]]
        operands[node.input[0]] = nudged(rng, x, _BYTE_STEP / 2, _largest(x, axis=-1, keepdims=True))
    return _with_nudges(rng, node, values, single.run(operands))


def _with_nudges(rng, node, values, outputs):
    for name in _floats(outputs, outputs):
        step = rounding_step(outputs[name].dtype)
        outputs[name] = nudged(rng, outputs[name], step, _floor(node, values, outputs[name].dtype, step))
        if outputs[name].dtype == np.float32 and rng.random() < 0.5:
            outputs[name][np.abs(outputs[name]) < np.finfo(np.float32).tiny] = 0  # IREE flushes subnormal numbers
    return outputs


def _floor(node, values, dtype, step):
    op, x = node.op_type, values[node.input[0]]
    if op in _GATES:
        return np.nan_to_num(np.abs(x.astype(np.float64)), posinf=0) + len(node.input[1:])
    if op in _INTERPOLATING:
        return _largest(x)
    if op == "InstanceNormalization" and x.size:  # ONNX Runtime scales x and its mean apart, and then subtracts
        wide = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
        variance = wide.var(tuple(range(2, x.ndim)), keepdims=True) + attributes_of(node).get("epsilon", 1e-5)
        return np.abs(wide) / np.sqrt(variance) * _largest(values[node.input[1]])
    if op in ("LSTM", "GRU"):  # the error of a gate is multiplied by a state
        return max([1.0, *(_largest(values[name]) for name in node.input[5:7] if name)])
    if op in _UNDERFLOWING and dtype == np.float32:
        return 4 * float(np.finfo(dtype).tiny) / step
    return 1.0 if op in _NEAR_ONE else 0.0


def _other_readings(single, values):
    """Returns other right outputs of a node that meets a value which is not finite."""
    node = single.node
    mode = attributes_of(node).get("mode", b"nearest" if node.op_type == "Resize" else b"linear")
    if node.op_type in _INTERPOLATING and mode != b"nearest" and not np.isfinite(values[node.input[0]]).all():
        return _neighbours_read_or_not(single, values)
    if node.op_type.endswith("Attention"):
        outputs, result = single.run(values), single.outputs[0]
        may_be_nan = np.isinf(outputs[result])  # a subnormal weight is flushed to 0
        if node.op_type == "GroupQueryAttention":  # ONNX Runtime gives zeros where all of a row's scores are NaN
            may_be_nan |= outputs[result] == 0
        return [outputs | {result: np.where(may_be_nan, np.nan, outputs[result])}]
    if node.op_type == "Pow" and np.all(values[node.input[1]] == 0.5):  # of -inf, `pow` and `sqrt` differ
        with np.errstate(invalid="ignore"):
            return [{single.outputs[0]: np.sqrt(values[node.input[0]])}]
    return _nan_ordered_either_way(single, values)


def _neighbours_read_or_not(single, values):
    """A neighbour with a weight of 0 may be left out, or be multiplied, which makes a NaN of an infinity."""
    name, (result,) = single.node.input[0], single.outputs
    image, is_edge = values[name], ~np.isfinite(values[name])
    zeroed, huge = (single.run(values | {name: np.where(is_edge, fill, image)})[result] for fill in (0, 1e30))
    near = is_edge
    for axis in range(2, image.ndim):
        places = np.arange(image.shape[axis])
        near = near | near.take(np.minimum(places + 1, places[-1]), axis) | near.take(np.maximum(places - 1, 0), axis)
    is_reached = np.isnan(single.run(values | {name: np.where(near, np.nan, image)})[result])
    signed = single.run(values | {name: np.clip(image, -1e30, 1e30)})[result]
    left_out = np.where(
        np.abs(huge - zeroed) < 1e24, zeroed, np.where(np.isnan(signed), signed, np.copysign(np.inf, signed))
    )
    return [{result: left_out}, {result: np.where(is_reached, np.nan, zeroed)}]


def _nan_ordered_either_way(single, values):
    """Returns other right outputs of an op that selects among values, one of which is a NaN.

    ONNX does not order NaN, and ONNX Runtime's choice depends on where in a vector it lies.
    """
    node = single.node
    names = [name for name in _floats(node.input, values) if np.isnan(values[name]).any()]
    if not names or node.op_type not in _SELECTING:
        return []
    if node.op_type.startswith("Scatter") and attributes_of(node).get("reduction") not in (b"max", b"min"):
        return []

    def taken_for(number):
        return single.run(values | {name: np.where(np.isnan(values[name]), number, values[name]) for name in names})

    low, high = taken_for(-np.inf), taken_for(np.inf)
    kept = {name: np.where(low[name] == high[name], low[name], np.nan) for name in _floats(low, low)}
    return [low, high, high | kept, *([taken_for(0)] if node.op_type == "QuantizeLinear" else [])]


def why_undefined(node, values):
    """Returns why ONNX gives this node no value on these operands, if it does not."""
    op, operands = node.op_type, [values[name] for name in node.input if name]
    if op == "Cast" and operands[0].dtype.kind == "f":
        dtype = helper.tensor_dtype_to_np_dtype(attributes_of(node)["to"])
        wide = operands[0].astype(np.float64)
        if dtype.kind in "iu" and not np.all((wide > np.iinfo(dtype).min - 1) & (wide < np.iinfo(dtype).max + 1)):
            return "a float is cast to an integer that cannot hold it"
    if (op.startswith("DynamicQuantize") or _rounds_to_bytes(node)) and not np.isfinite(operands[0]).all():
        return "a range that is not finite is quantized"
    if (op.endswith("Normalization") or op == "ReduceL2") and _has_extreme_square(operands[0], op):
        return "a square is out of the range of f32"
    if op == "Attention" and not node.domain and _is_one_causal_query_of_many_keys(node, values):
        return "ONNX Runtime drops the causal mask of one query after a cache, and ONNX does not"
    if _is_mean_of_nothing(node, values):
        return "a mean of no values"
    if b"Relu" in attributes_of(node).get("activations", ()) and not all(np.isfinite(x).all() for x in operands):
        return "a recurrent layer's Relu meets a NaN, which ONNX Runtime drops there and keeps elsewhere"
    if op == "GridSample" and not np.all(np.abs(operands[1]) < 2**22):
        return "a grid's position is no number, or too large for a fraction"
    if op.startswith("Scatter") and "reduction" not in attributes_of(node) and _has_duplicates(node, *operands[:2]):
        return "a scatter writes one element twice"
    return ""


def _is_mean_of_nothing(node, values):
    return node.op_type == "ReduceMean" and not values[node.input[0]].size and values[node.output[0]].size > 0


def _has_overlong_mask(node, values):
    keys = sum(values[name].shape[-2] for name in (node.input[1], *node.input[4:5]) if name)
    return any(values[name].shape[-1] > keys for name in node.input[3:4] if name)


def _has_extreme_square(array, op):
    """A tiny one matters only where no epsilon is added."""
    sizes = np.abs(array[np.isfinite(array) & (array != 0)].astype(np.float64))
    return bool(np.any(sizes > 1e18) or (op in ("LpNormalization", "ReduceL2") and np.any(sizes < 1e-18)))


def _is_one_causal_query_of_many_keys(node, values):
    queries, keys = (values[name].shape[-2] for name in node.input[:2])
    return bool(attributes_of(node).get("is_causal")) and any(node.input[4:5]) and queries == 1 < keys


def _has_duplicates(node, data, indices):
    if node.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % np.maximum(1, data.shape[: indices.shape[-1]])
        return len(np.unique(places, axis=0)) < len(places)
    axis = attributes_of(node).get("axis", 0)
    return bool((np.diff(np.sort(indices % max(1, data.shape[axis]), axis), axis=axis) == 0).any())


def why_refusable(node, values, built_values):
    """Returns why a module may refuse this node's sizes, though ONNX Runtime takes them.

    `built_values` are the graph's values in each of the cases that the build saw.
    """
    op, result = node.op_type, values[next(filter(None, node.output))].shape
    if op in _BROADCASTING or op in ("MatMul", "Gemm", "Einsum", "QLinearAdd", "QLinearMul", "QLinearWhere"):
        for name in filter(None, node.input[2:] if op == "Gemm" else node.input[: 1 if op == "Expand" else None]):
            shape = values[name].shape
            for axis in range(-min(len(shape), len(result)), -2 if op == "MatMul" else 0):
                if shape[axis] == 1 != result[axis] and any(case[name].shape[axis] != 1 for case in built_values):
                    return "an open size of 1 meets a larger one"
    if op == "Reshape" and _copies_a_size(values[node.input[1]], built_values[0][node.input[1]], result):
        return "an open size of 0 in the shape of a Reshape stands for another size"
    if _is_mean_of_nothing(node, values):
        return "a mean of no values"
    if op == "Attention" and not node.domain and _has_overlong_mask(node, values):
        return "a mask is longer than the keys, which ONNX does not allow"
    if op in _WINDOWED and _is_under_kernel(node, values):
        return "an image is smaller than its kernel"
    return ""


def _copies_a_size(shape, built_shape, result):
    return bool(np.any((shape == 0) & (built_shape != 0) & (np.array(result) != 0)))


def _is_under_kernel(node, values):
    attributes, shape = attributes_of(node), values[node.input[0]].shape
    kernel = np.array(attributes.get("kernel_shape") or values[node.input[1]].shape[2:])
    sizes = np.array(shape[1:-1] if attributes.get("channels_last") else shape[2:])
    if attributes.get("auto_pad", b"").startswith(b"SAME"):
        return not sizes.all()
    pads = np.reshape(attributes.get("pads", [0] * 2 * len(kernel)), (2, -1)).sum(axis=0)
    return bool(np.any(sizes + pads < (kernel - 1) * attributes.get("dilations", 1) + 1))
