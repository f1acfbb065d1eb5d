"""Unrolls recurrent layers, and the loops that IREE refuses. IREE's own loops wait for the host in every iteration."""

from typing import Any

import numpy as np

from tilegauge.frontends.onnx.editor import Editor, Expansion, Operand, inputs_of
from tilegauge.frontends.onnx.inference import attributes_of, subgraphs
from tilegauge.ir.sizes import fixed, fixed_shape

_MOST_STEPS = 512  # the compiler takes about a second for twenty
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


class _Layer:
    """Both directions take their steps together. A state has the axes direction, batch and feature."""

    def __init__(self, editor: Editor, node: Any) -> None:
        self._editor, self._op, self._attributes = editor, node.op_type, attributes_of(node)
        x, weights, recurrent, bias, self._lengths, *starts = inputs_of(node, 7)
        self._is_batch_first = bool(self._attributes.get("layout"))
        x, *self._starts = (name and self._swapped(name) for name in (x, *starts))
        (self._steps, self._batch, _), (self._directions, _, self._size) = (
            fixed_shape(editor.sizes(one)) for one in (x, recurrent)
        )
        self._recurrent = editor.add("Transpose", recurrent, perm=[0, 2, 1])
        forwards = np.arange(self._steps)
        orders = {"forward": [forwards], "reverse": [forwards[::-1]], "bidirectional": [forwards, forwards[::-1]]}
        self._times = np.stack(orders[self._attributes.get("direction", "forward")], axis=1)  # by step and direction
        width = _GATES[self._op] * self._size
        columns = editor.add("Transpose", editor.reshape(weights, self._directions * width, -1))
        projected = editor.add("MatMul", editor.reshape(x, self._steps * self._batch, -1), columns)
        self._inner_bias = ""  # what a GRU adds before its reset gate
        if bias:
            outer, inner = (editor.slice(bias, 1, at * width, (at + 1) * width) for at in range(2))
            if self._attributes.get("linear_before_reset"):
                self._inner_bias = editor.reshape(inner, self._directions, 1, width)
            else:
                outer = editor.add("Add", outer, inner)
            projected = editor.add("Add", projected, editor.reshape(outer, -1))
        by_time = editor.reshape(projected, self._steps, self._batch, self._directions, width)
        self._projected = self._reordered(editor.add("Transpose", by_time, perm=[0, 2, 1, 3]), width)

    def _swapped(self, value: str) -> str:
        return self._editor.add("Transpose", value, perm=[1, 0, 2]) if self._is_batch_first else value

    def _reordered(self, value: str, width: int) -> str:
        """Turns an order by time into that by step, or back. The first axis is of those and the directions."""
        rows = self._editor.reshape(value, self._steps * self._directions, self._batch, width)
        order = (self._times * self._directions + np.arange(self._directions)).ravel()
        return rows if np.all(np.diff(order) > 0) else self._editor.add("Gather", rows, order)

    def _gate(self, value: str, number: int) -> str:
        return self._editor.slice(value, 2, number * self._size, (number + 1) * self._size)

    def _lstm(self, x: str, hidden: str, cell: str) -> list[str]:
        add, sums = self._editor.add, self._editor.add("MatMul", hidden, self._recurrent)
        enter, leave, forget, new = (add("Add", self._gate(sums, at), self._gate(x, at)) for at in range(4))
        cell = add("Add", add("Mul", add("Sigmoid", forget), cell), add("Mul", add("Sigmoid", enter), add("Tanh", new)))
        return [add("Mul", add("Sigmoid", leave), add("Tanh", cell)), cell]

    def _gru(self, x: str, hidden: str) -> list[str]:
        add, resets_late = self._editor.add, self._attributes.get("linear_before_reset")
        weights = self._recurrent if resets_late else self._editor.slice(self._recurrent, 2, 0, 2 * self._size)
        sums = add("MatMul", hidden, weights)
        sums = add("Add", sums, self._inner_bias) if self._inner_bias else sums
        keep, reset = (add("Sigmoid", add("Add", self._gate(sums, at), self._gate(x, at))) for at in range(2))
        if resets_late:
            recalled = add("Mul", reset, self._gate(sums, 2))
        else:
            recalled = add("MatMul", add("Mul", reset, hidden), self._gate(self._recurrent, 2))
        new = add("Tanh", add("Add", self._gate(x, 2), recalled))
        return [add("Add", new, add("Mul", keep, add("Sub", hidden, new)))]

    def _rnn(self, x: str, hidden: str) -> list[str]:
        add = self._editor.add
        return [add("Tanh", add("Add", add("MatMul", hidden, self._recurrent), x))]

    def outputs(self) -> list[Operand]:
        editor, count = self._editor, self._directions
        zeros = editor.named(np.zeros((count, self._batch, self._size), editor.dtype(self._recurrent)))
        states = [start or zeros for start in self._starts[: 2 if self._op == "LSTM" else 1]]
        step: Any = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}[self._op]
        outputs = []
        for number, times in enumerate(self._times.astype(np.int32)):
            later = step(editor.slice(self._projected, 0, number * count, (number + 1) * count), *states)
            outputs.append(later[0])
            if self._lengths:
                is_inside = editor.add("Less", times[:, None, None], editor.reshape(self._lengths, -1, 1))
                outputs[-1] = editor.add("Where", is_inside, later[0], zeros)
                later = [editor.add("Where", is_inside, new, old) for new, old in zip(later, states, strict=True)]
            states = later
        by_time = self._reordered(editor.add("Concat", *outputs, axis=0), self._size)
        by_time = editor.reshape(by_time, self._steps, count, self._batch, self._size)
        by_time = editor.add("Transpose", by_time, perm=[2, 0, 1, 3]) if self._is_batch_first else by_time
        return [by_time, *map(self._swapped, states)]


def _recurrent_layer(editor: Editor, node: Any) -> list[Operand] | None:
    attributes, usual = attributes_of(node), _ACTIVATIONS[node.op_type]
    activations = [name.decode().title() for name in attributes.get("activations", ())]
    is_plain = (
        activations in ([], usual, usual * 2) and not attributes.get("clip") and not attributes.get("input_forget")
    )
    if not is_plain or any(node.input[7:]) or not editor.are_static(*node.input):
        return None
    steps = fixed(editor.sizes(node.input[0])[attributes.get("layout", 0)])
    return _Layer(editor, node).outputs() if 0 < steps <= _MOST_STEPS else None


def _scanning_loop(editor: Editor, node: Any) -> list[Operand] | None:
    """Takes a loop that has an output for each iteration, if it runs a known number of times."""
    (body,), (count, condition, *carried) = subgraphs(node), node.input
    steps, goes_on = editor.constant(count), body.output[0].name
    while (copy := editor.producers.get(goes_on)) and copy.op_type == "Identity":
        goes_on = copy.input[0]
    conditions = [name for name in (condition, goes_on) if condition and name != body.input[1].name]
    if len(node.output) == len(carried) or steps is None or not 0 < steps.item() <= _MOST_STEPS:
        return None
    if not all(editor.constant(name) for name in conditions) or any(map(subgraphs, body.node)):
        return None
    scanned = []
    for step in range(steps.item()):
        _, *outputs = editor.inline(body, [np.int64(step), np.bool_(True), *carried])
        carried, others = outputs[: len(carried)], outputs[len(carried) :]
        scanned.append([editor.add("Unsqueeze", value, np.array([0])) for value in others])
    return [*carried, *(editor.add("Concat", *values, axis=0) for values in zip(*scanned, strict=True))]


RECURRENCES: dict[str, Expansion] = {**dict.fromkeys(_GATES, _recurrent_layer), "Loop": _scanning_loop}
