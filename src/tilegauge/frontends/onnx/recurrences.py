"""Writes a recurrent layer as one product for the inputs of all its steps, and a call of the function that takes them.

IREE's own layers ignore most options.
"""

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import SIGNLESS, Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Outputs
from tilegauge.frontends.onnx.fused_ops import widened
from tilegauge.frontends.onnx.nodes import Declined, dtype_of, first_input, number, optional_inputs, required_inputs
from tilegauge.ir.recurrence import ACTIVATIONS, NEW_GATE, Recurrence
from tilegauge.ir.sizes import Size, fixed, known_le

_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GOES_BACK = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def _activations(node: ir.Node) -> tuple[str, ...]:
    usual = _USUAL_ACTIVATIONS[node.op_type]
    names = [name.title() for name in node.attributes.get_strings("activations", usual)]
    own = names[: len(usual)]
    if names not in (own, own * 2) or not ACTIVATIONS.issuperset(own):
        raise Declined(f"has the attribute activations={','.join(names)}, which is not supported")
    return tuple(own)


def _record(editor: Editor, node: ir.Node, dtype: str) -> Recurrence:
    (recurrent,), (lengths, peepholes) = required_inputs(node, 2), optional_inputs(node, 4, 7)
    attributes = node.attributes
    return Recurrence(
        cell=node.op_type,
        units=fixed(editor.sizes(recurrent)[2]),
        dtype=SIGNLESS[dtype].name,
        goes_back=_GOES_BACK[attributes.get_string("direction", "forward")],
        activations=_activations(node),
        clip=attributes.get_float("clip", 0.0),
        has_peepholes=bool(peepholes),
        couples_gates=bool(attributes.get_int("input_forget", 0)),
        resets_early=node.op_type == "GRU" and not attributes.get_int("linear_before_reset", 0),
        has_lengths=bool(lengths),
    )


def _biases(editor: Editor, node: ir.Node, layer: Recurrence, dtype: str) -> tuple[ir.Value, ir.Value | None]:
    """Returns what is added to the inputs' product, and the layer's `parameters`."""
    (bias, peepholes), directions, units = optional_inputs(node, 3, 7), len(layer.goes_back), layer.units
    both = editor.cast(bias or np.zeros((directions, 2 * layer.gates * units), dtype), dtype)
    both = editor.reshape(both, directions, 2 * layer.gates, units)
    outer, inner = (editor.slice(both, 1, at * layer.gates, (at + 1) * layer.gates) for at in range(2))
    parameters = peepholes and editor.reshape(editor.cast(peepholes, dtype), directions, layer.parameters, units)
    if layer.parameters and not peepholes:
        parameters = editor.slice(inner, 1, NEW_GATE, NEW_GATE + 1)
        inner = editor.pad(editor.slice(inner, 1, 0, NEW_GATE), {1: (0, 1)})
    return editor.reshape(editor.add("Add", outer, inner), -1), parameters


def _layer(editor: Editor, node: ir.Node) -> Outputs:
    add, is_batch_first = editor.add, node.attributes.get_int("layout", 0)

    def swapped(value: ir.Value) -> ir.Value:
        return add("Transpose", value, perm=[1, 0, 2]) if is_batch_first else value

    def shaped(value: ir.Value, *shape: Size) -> ir.Value:
        for own, wanted in zip(editor.sizes(value), shape, strict=True):
            editor.demands.require_equal(wanted, own)
        return editor.cast(value, dtype)

    x, (weights, recurrent) = swapped(widened(editor, first_input(node))), required_inputs(node, 1, 2)
    (steps, batch, depth), dtype = editor.sizes(x), dtype_of(x)
    layer = _record(editor, node, dtype)
    directions, gates, units = len(layer.goes_back), layer.gates, layer.units
    bias, parameters = _biases(editor, node, layer, dtype)
    rows = editor.reshape(shaped(weights, directions, gates * units, depth), directions * gates * units, depth)
    inputs = add("Add", add("MatMul", editor.reshape(x, steps * batch, depth), add("Transpose", rows)), bias)
    state, (lengths, *given) = (directions, batch, units), optional_inputs(node, *range(4, 5 + layer.states))
    starts = [shaped(swapped(one), *state) if one else add("Expand", number(0, x), integers(*state)) for one in given]
    arguments = [
        editor.reshape(inputs, steps, batch, directions, gates, units),
        editor.reshape(shaped(recurrent, directions, gates * units, units), directions, gates, units, units),
        editor.reshape(add("Concat", *starts, axis=0), layer.states, *state),
        *filter(None, [parameters]),
    ]
    if lengths:
        lengths = shaped(editor.below(lengths, steps + 1), batch)
        arguments.append(add("Sub", lengths, editor.cast(editor.column(editor.count(steps)), dtype)))
    whole = editor.add_recurrence(layer, arguments)
    by_time = editor.slice(whole, 0, 0, steps)
    ends = [editor.reshape(editor.slice(whole, 0, steps + at, steps + at + 1), *state) for at in range(layer.states)]
    if any(given) and (lengths or not known_le(1, steps)):  # as in ONNX Runtime, no step at all gives zeros
        counts = editor.column(lengths) if lengths else editor.cast(editor.integer(steps), dtype)
        ends = [add("Where", add("Greater", counts, number(0, x)), end, number(0, x)) for end in ends]
    outputs = add("Transpose", by_time, perm=[2, 0, 1, 3]) if is_batch_first else by_time, *map(swapped, ends)
    return [editor.cast(output, dtype_of(first_input(node))) for output in outputs]


_INPUTS, _ATTRIBUTES = "X W R B sequence_lens initial_h", "activations clip direction hidden_size layout"
RECURRENCES = {
    "LSTM": Expansion(_layer, f"{_INPUTS} initial_c P", f"{_ATTRIBUTES} input_forget", "Y Y_h Y_c"),
    "GRU": Expansion(_layer, _INPUTS, f"{_ATTRIBUTES} linear_before_reset", "Y Y_h"),
    "RNN": Expansion(_layer, _INPUTS, _ATTRIBUTES, "Y Y_h"),
}
