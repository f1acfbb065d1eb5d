"""Writes out recurrent layers, and unrolls the loops that IREE refuses.

IREE's own layers ignore most options. Its loops wait for the host in every iteration, so a short layer is unrolled.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.nodes import (
    Declined,
    constant_of,
    dtype_of,
    first_input,
    has_used_output,
    number,
    op_of,
    optional_inputs,
    producer_of,
    required_inputs,
    subgraphs_of,
)
from tilegauge.ir.sizes import Size, fixed, is_open
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value

_MOST_STEPS = 512  # the compiler takes about a second for twenty
_FEW_STEPS = 16
_USUAL_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATIONS = {"Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"}  # the others have parameters
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_GOES_BACK = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Layer:
    """A recurrent layer, whose directions step together. A state has the axes direction, batch and feature."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node, attributes = editor, node, node.attributes
        x, weights, recurrent = required_inputs(node, 0, 1, 2)
        bias, lengths, *starts, self._peepholes = optional_inputs(node, *range(3, 8))
        self._activations = _activations(node)
        self._starts = [start and self._swapped(start) for start in starts[: 2 if node.op_type == "LSTM" else 1]]
        x = self._swapped(x)
        for value, axis in ((lengths, 0), *((start, 1) for start in self._starts)):
            if value:
                editor.demands.require_equal(editor.sizes(x)[1], editor.sizes(value)[axis])
        (self._steps, self._batch, depth), self._size = editor.sizes(x), fixed(editor.sizes(recurrent)[2])
        self._goes_back = _GOES_BACK[attributes.get_string("direction", "forward")]
        self._directions = directions = len(self._goes_back)
        self._lengths = lengths and editor.reshape(editor.below(lengths, self._steps + 1), self._batch, 1)
        self._recurrent = editor.add("Transpose", recurrent, perm=[0, 2, 1])
        width = _GATES[node.op_type] * self._size
        columns = editor.add("Transpose", editor.reshape(weights, directions * width, -1))
        projected = editor.add("MatMul", editor.reshape(x, self._steps * self._batch, depth), columns)
        self._inner_bias = None  # what a GRU adds before its reset gate
        if bias:
            outer, inner = (editor.slice(bias, 1, at * width, (at + 1) * width) for at in range(2))
            if attributes.get_int("linear_before_reset", 0):
                self._inner_bias = editor.reshape(inner, directions, 1, width)
            else:
                outer = editor.add("Add", outer, inner)
            projected = editor.add("Add", projected, editor.reshape(outer, -1))
        by_time = editor.reshape(projected, self._steps, self._batch, directions, width)
        self._projected = self._reordered(editor.add("Transpose", by_time, perm=[0, 2, 1, 3]), width)

    def _swapped(self, value: ir.Value) -> ir.Value:
        is_batch_first = self._node.attributes.get_int("layout", 0)
        return self._editor.add("Transpose", value, perm=[1, 0, 2]) if is_batch_first else value

    def _times(self, steps: Operand, dtype: str) -> ir.Value:
        """Returns the time that each direction is at in these steps, along a new last axis."""
        editor, last = self._editor, self._editor.integer(self._steps - 1, dtype)
        steps = editor.cast(editor.add("Unsqueeze", steps, integers(-1)), dtype)
        return editor.add("Where", np.array(self._goes_back), editor.add("Sub", last, steps), steps)

    def _reordered(self, value: ir.Value, width: int) -> ir.Value:
        """Turns an order by time into that by step, or back. The first axis is of those and the directions."""
        editor, count = self._editor, self._directions
        rows = editor.reshape(value, self._steps * count, self._batch, width)
        if not any(self._goes_back):
            return rows
        firsts = editor.add("Mul", self._times(editor.count(self._steps), "int64"), np.int64(count))
        return editor.add("Gather", rows, editor.reshape(editor.add("Add", firsts, np.arange(count)), -1))

    def _gate(self, value: ir.Value, position: int) -> ir.Value:
        return self._editor.slice(value, 2, position * self._size, (position + 1) * self._size)

    def _activated(self, position: int, sums: ir.Value) -> ir.Value:
        if limit := self._node.attributes.get_float("clip"):
            sums = self._editor.add("Clip", sums, number(-limit, sums), number(limit, sums))
        return self._editor.add(self._activations[position], sums)

    def _peeping(self, position: int, sums: ir.Value, cell: ir.Value) -> ir.Value:
        """Returns one of an LSTM's first three gates."""
        editor = self._editor
        if self._peepholes:
            weights = self._gate(editor.reshape(self._peepholes, self._directions, 1, 3 * self._size), position)
            sums = editor.add("Add", sums, editor.add("Mul", weights, cell))
        return self._activated(0, sums)

    def _lstm(self, x: ir.Value, hidden: ir.Value, cell: ir.Value) -> list[ir.Value]:
        add, sums = self._editor.add, self._editor.add("MatMul", hidden, self._recurrent)
        enter, leave, forget, new = (add("Add", self._gate(sums, at), self._gate(x, at)) for at in range(4))
        enter, is_coupled = self._peeping(0, enter, cell), self._node.attributes.get_int("input_forget", 0)
        forget = add("Sub", number(1, enter), enter) if is_coupled else self._peeping(2, forget, cell)
        cell = add("Add", add("Mul", forget, cell), add("Mul", enter, self._activated(1, new)))
        return [add("Mul", self._peeping(1, leave, cell), add(self._activations[2], cell)), cell]

    def _gru(self, x: ir.Value, hidden: ir.Value) -> list[ir.Value]:
        add, resets_late = self._editor.add, self._node.attributes.get_int("linear_before_reset", 0)
        weights = self._recurrent if resets_late else self._editor.slice(self._recurrent, 2, 0, 2 * self._size)
        sums = add("MatMul", hidden, weights)
        sums = add("Add", sums, self._inner_bias) if self._inner_bias else sums
        keep, reset = (self._activated(0, add("Add", self._gate(sums, at), self._gate(x, at))) for at in range(2))
        if resets_late:
            recalled = add("Mul", reset, self._gate(sums, 2))
        else:
            recalled = add("MatMul", add("Mul", reset, hidden), self._gate(self._recurrent, 2))
        new = self._activated(1, add("Add", self._gate(x, 2), recalled))
        return [add("Add", add("Mul", add("Sub", number(1, keep), keep), new), add("Mul", keep, hidden))]

    def _step(self, step: Operand, x: ir.Value, states: Sequence[ir.Value]) -> list[ir.Value]:
        """Returns the step's output, and then the states after it. Past a sequence's length, they stand still."""
        editor = self._editor
        if self._node.op_type == "RNN":
            later = [self._activated(0, editor.add("Add", editor.add("MatMul", states[0], self._recurrent), x))]
        else:
            later = self._lstm(x, *states) if self._node.op_type == "LSTM" else self._gru(x, *states)
        if not self._lengths:
            return [later[0], *later]
        is_inside = editor.add("Less", editor.reshape(self._times(step, "int32"), -1, 1, 1), self._lengths)
        pairs = zip((later[0], *later), (editor.value(number(0, x)), *states), strict=True)
        return [editor.add("Where", is_inside, new, old) for new, old in pairs]

    def _zeros(self, rows: Size) -> ir.Value:
        shape = rows, self._batch, self._size
        if is_open(*shape) or rows != self._directions:
            return self._editor.add("Expand", number(0, self._recurrent), integers(*shape))
        return self._editor.value(np.zeros(list(map(fixed, shape)), dtype_of(self._recurrent)))

    def _unrolled(self, steps: int, states: list[ir.Value]) -> list[ir.Value]:
        editor, count, outputs = self._editor, self._directions, []
        for step in range(steps):
            x = editor.slice(self._projected, 0, step * count, (step + 1) * count)
            output, *states = self._step(np.int64(step), x, states)
            outputs.append(output)
        return [editor.add("Concat", *outputs, axis=0), *states]

    def _looped(self, states: list[ir.Value]) -> list[ir.Value]:
        editor = self._editor

        def iteration(step: ir.Value, carried: list[ir.Value]) -> list[ir.Value]:
            output, *later = self._step(step, _rows_at(editor, self._projected, step, self._directions), carried[1:])
            return [_with_rows_at(editor, carried[0], step, output), *later]

        return editor.add_loop(self._steps, [self._zeros(self._steps * self._directions), *states], iteration)

    def outputs(self) -> Outputs:
        editor, steps = self._editor, self._steps
        states = [start or self._zeros(self._directions) for start in self._starts]
        is_short = isinstance(steps, int) and 0 < steps <= _MOST_STEPS
        by_step, *states = self._unrolled(fixed(steps), states) if is_short else self._looped(states)
        if any(self._starts) and (self._lengths or not is_short):  # as in ONNX Runtime, no step at all gives zeros
            has_steps = editor.add("Greater", self._lengths or editor.integer(steps, "int32"), np.int32(0))
            states = [editor.add("Where", has_steps, state, number(0, state)) for state in states]
        by_time = None
        if has_used_output(self._node, 0):
            by_time = self._reordered(by_step, self._size)
            by_time = editor.reshape(by_time, steps, self._directions, self._batch, self._size)
            if self._node.attributes.get_int("layout", 0):
                by_time = editor.add("Transpose", by_time, perm=[2, 0, 1, 3])
        return [by_time, *map(self._swapped, states)]


def _activations(node: ir.Node) -> list[str]:
    usual = _USUAL_ACTIVATIONS[node.op_type]
    names = [name.title() for name in node.attributes.get_strings("activations", usual)]
    own = names[: len(usual)]
    if names not in (own, own * 2) or not _ACTIVATIONS.issuperset(own):
        raise Declined(f"has the attribute activations={','.join(names)}, which is not supported")
    return own


def _window(fn: Function, step: Value, rows: TensorType) -> str:
    """Spells where the rows of a step lie among those of all steps."""
    number = fn.scalar("step", f"tensor.extract {step.name}[] : {step.type}")
    index = fn.scalar("index", f"arith.index_cast {number} : i64 to index")
    first = fn.scalar("first", f"arith.muli {index}, {fn.size(rows.shape[0])} : index")
    return f"[{first}, 0, 0] [{', '.join(fn.size(n) if is_open(n) else str(n) for n in rows.shape)}] [1, 1, 1]"


def _rows_at(editor: Editor, whole: ir.Value, step: ir.Value, count: int) -> ir.Value:
    shape = count, *editor.sizes(whole)[1:]

    def body(fn: Function) -> Value:
        source, type = fn.arguments[0], TensorType(shape, fn.arguments[0].type.dtype)
        op = f"tensor.extract_slice {source.name}{_window(fn, fn.arguments[1], type)} : {source.type} to {type}"
        return Value(fn.scalar("rows", op), type)

    return editor.add_function([whole, step], shape, dtype_of(whole), body)


def _with_rows_at(editor: Editor, whole: ir.Value, step: ir.Value, rows: ir.Value) -> ir.Value:
    def body(fn: Function) -> Value:
        target, number, source = fn.arguments[:3]
        where = f"{target.name}{_window(fn, number, source.type)} : {source.type} into {target.type}"
        return Value(fn.scalar("whole", f"tensor.insert_slice {source.name} into {where}"), target.type)

    return editor.add_function([whole, step, rows], editor.sizes(whole), dtype_of(whole), body, editor.sizes(rows))


def _loop(editor: Editor, node: ir.Node) -> Outputs:
    """Leaves a loop its condition only if that can end it.

    One that has an output for each iteration is unrolled. So is a short one around weights, since a loop waits for the
    device after each iteration, and its weights are not packed ahead.
    """
    (body,), (count, condition) = subgraphs_of(node), optional_inputs(node, 0, 1)
    carried = [value for value in node.inputs[2:] if value]
    goes_on = body.outputs[0]
    while copy := producer_of(goes_on, "Identity"):
        goes_on = first_input(copy)
    may_end = not all(constant_of(value) for value in (condition, goes_on) if value and value is not body.inputs[1])
    node.replace_input_with(1, (condition or editor.value(np.True_)) if may_end else None)
    steps, most = constant_of(count), _MOST_STEPS
    if len(body.outputs) == 1 + len(carried):
        most = _FEW_STEPS if any(op_of(inner) in ("MatMul", "Gemm", "Conv") for inner in body) else 0
    if may_end or steps is None or not 0 < steps.item() <= most or any(map(subgraphs_of, body)):
        return None
    scanned = []
    for step in range(steps.item()):
        _, *outputs = editor.inline(body, [np.int64(step), np.bool_(True), *carried])
        carried, others = outputs[: len(carried)], outputs[len(carried) :]
        scanned.append([editor.add("Unsqueeze", value, integers(0)) for value in others])
    return [*carried, *(editor.add("Concat", *values, axis=0) for values in zip(*scanned, strict=True))]


def _layer(editor: Editor, node: ir.Node) -> Outputs:
    return _Layer(editor, node).outputs()


_INPUTS, _ATTRIBUTES = "X W R B sequence_lens initial_h", "activations clip direction hidden_size layout"
RECURRENCES = {
    "LSTM": Expansion(_layer, f"{_INPUTS} initial_c P", f"{_ATTRIBUTES} input_forget", "Y Y_h Y_c"),
    "GRU": Expansion(_layer, _INPUTS, f"{_ATTRIBUTES} linear_before_reset", "Y Y_h"),
    "RNN": Expansion(_layer, _INPUTS, _ATTRIBUTES, "Y Y_h"),
    "Loop": Expansion(_loop, "M cond ...", "body", "outputs ...", is_optional=True),
}
