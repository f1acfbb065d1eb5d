"""Recurrent layers and loops."""

import numpy as np
from onnx import TensorProto, helper

from fuzzing.graph import fixed
from fuzzing.nodes import port

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_ACTIVATIONS = {"LSTM": ["HardSigmoid", "Tanh", "Relu"], "GRU": ["Sigmoid", "Relu"], "RNN": ["Relu"]}


def recurrent_layer(g):
    op, direction = (
        g.pick("LSTM", "LSTM", "GRU", "GRU", "RNN"),
        g.pick("forward", "forward", "reverse", "bidirectional"),
    )
    x = g.operand(g.size(most=3) if g.chance(0.4) else g.between(1, 3), g.size(most=4), g.width(), dtype=np.float32)
    (steps, batch, depth), size, count = x.shape, g.pick(3, 8, 16), 2 if direction == "bidirectional" else 1
    if max(g.given(steps)) > 5:
        x = g.add("Slice", x, [0], [3], [0])  # each step costs compile time
        steps = x.shape[0]

    def weights(*shape, depth=1):
        return g.weights(count, *shape, dtype=np.float32, depth=depth)

    def lengths(rng, shape, sizes):
        return rng.integers(1, max(1, sizes.get(steps, steps)), shape, endpoint=True)

    width = _GATES[op] * size
    operands = [
        weights(width, depth, depth=fixed(depth)),
        weights(width, size, depth=size),
        g.optional(weights, 2 * width, share=0.7),
        g.optional(g.input, [batch], np.int32, lengths, steps, share=0.35),
        g.optional(g.input, [count, batch, size], np.float32),
    ]
    attributes = g.some(0.1, clip=0.8, activations=_ACTIVATIONS[op] * count)
    if op == "LSTM":
        operands += [g.optional(g.input, [count, batch, size], np.float32), g.optional(weights, 3 * size, share=0.25)]
        attributes |= g.some(0.1, input_forget=1)
    if op == "GRU":
        attributes |= g.some(0.6, linear_before_reset=1)
    wanted = g.pick([True], [True, True], [False, True]) + [g.chance()] * (op == "LSTM")
    y, *others = g.add_with_outputs(op, wanted, x, *operands, hidden_size=size, direction=direction, **attributes)
    g.outputs += others
    return y


def loop(g):
    """A loop of known length, which carries one value and may give another in each iteration."""
    x, scans, prefix = g.tensor(), g.chance(0.7), f"loop{len(g.nodes)}_"
    step, going, carried, still, squashed, later, scanned = (prefix + name for name in "igcstly")
    nodes = [
        helper.make_node("Identity", [going], [still]),
        helper.make_node("Tanh", [carried], [squashed]),
        helper.make_node("Add", [carried, squashed], [later]),
        *[helper.make_node("Neg", [squashed], [scanned])] * scans,
    ]
    shape = [None] * x.rank if g.sizes else x.shape
    inputs = [
        helper.make_tensor_value_info(step, TensorProto.INT64, []),
        port(going, bool, []),
        port(carried, x.dtype, shape),
    ]
    outputs = [port(still, bool, []), port(later, x.dtype, shape), *[port(scanned, x.dtype, shape)] * scans]
    body = helper.make_graph(nodes, "body", inputs, outputs)
    y, *others = g.add_with_outputs("Loop", [True, scans], g.between(1, 3), True, x, body=body)
    g.outputs += others
    return y
