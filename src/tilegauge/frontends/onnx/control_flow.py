"""Takes the one branch of an If that can run, and writes Scan and Loop as loops that only carry their values."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from tilegauge.frontends.onnx.editor import Editor, integers, misfit_in
from tilegauge.frontends.onnx.expansion import Expansion, Operand, Outputs
from tilegauge.frontends.onnx.inference import Misfit
from tilegauge.frontends.onnx.nodes import (
    Declined,
    constant_of,
    dtype_of,
    first_input,
    number,
    op_of,
    optional_inputs,
    producer_of,
    required_inputs,
    subgraphs_of,
)
from tilegauge.ir.sizes import Size, fixed, is_open, symbols_of
from tilegauge.ir.types import TensorType
from tilegauge.ir.writing.emit import Function, Value

_FEW_STEPS = 16
_PRODUCTS = ("MatMul", "Gemm", "Conv")


def _branches(node: ir.Node) -> list[ir.Graph]:
    """Returns an If's graphs by the value of its condition."""
    return [node.attributes[name].as_graph() for name in ("else_branch", "then_branch")]


def _if(editor: Editor, node: ir.Node) -> Outputs:
    """A branch that fails for all inputs of these shapes becomes a guard, as it is an error in ONNX Runtime too."""
    condition, branches = first_input(node), _branches(node)
    if (known := editor.elements(condition)) is not None and not is_open(known.item()):
        return editor.inline(branches[int(known.item())], [])
    misfits = list(map(misfit_in, branches))
    if all(misfits):
        raise Misfit(f"can take neither branch: {misfits[1]}")
    if not any(misfits):
        return None
    taken, (chosen,) = misfits.index(""), editor.sizes_in(condition)
    editor.require_equal(chosen, taken, f"it leads to a branch in which {misfits[1 - taken]}")
    return editor.inline(branches[taken], [])


def _with_one_rank(editor: Editor, node: ir.Node) -> Outputs:
    for pair in zip(*(branch.outputs for branch in _branches(node)), strict=True):
        ranks = sorted({len(shape) for shape in map(editor.shape, pair) if shape is not None})
        if ranks[1:]:
            raise Declined(f"gives a tensor of rank {ranks[0]} or {ranks[1]}, so fixed sizes must decide its condition")
    return None


def _window(fn: Function, step: Value, row: TensorType) -> str:
    """Spells where the row of a step lies among those of all steps."""
    index = fn.scalar("step", f"tensor.extract {step.name}[] : {step.type}")
    offsets = [fn.scalar("index", f"arith.index_cast {index} : i64 to index"), *["0"] * (len(row.shape) - 1)]
    sizes = [fn.size(size) if is_open(size) else str(size) for size in row.shape]
    return " ".join(f"[{', '.join(numbers)}]" for numbers in (offsets, sizes, ["1"] * len(sizes)))


def _row_at(editor: Editor, whole: ir.Value, step: Operand) -> ir.Value:
    shape = 1, *editor.sizes(whole)[1:]

    def body(fn: Function) -> Value:
        source, type = fn.arguments[0], TensorType(shape, fn.arguments[0].type.dtype)
        op = f"tensor.extract_slice {source.name}{_window(fn, fn.arguments[1], type)} : {source.type} to {type}"
        return Value(fn.scalar("row", op), type)

    return editor.reshape(editor.add_function([whole, step], shape, dtype_of(whole), body), *shape[1:])


def _with_row_at(editor: Editor, whole: ir.Value, step: ir.Value, row: ir.Value) -> ir.Value:
    def body(fn: Function) -> Value:
        target, index, source = fn.arguments[:3]
        where = f"{target.name}{_window(fn, index, source.type)} : {source.type} into {target.type}"
        return Value(fn.scalar("whole", f"tensor.insert_slice {source.name} into {where}"), target.type)

    return editor.add_function([whole, step, row], editor.sizes(whole), dtype_of(whole), body, editor.sizes(row))


def _outer_shape(editor: Editor, body: ir.Graph, value: ir.Value) -> list[Size | None]:
    """Returns the shape of a value of a loop's body, with None for each size that is not known before the loop."""
    graphs = {body, *body.subgraphs()}
    inner = {symbol for symbol in symbols_of(*editor.sizes(value)) if editor.origins[symbol][0].graph in graphs}
    return [size if inner.isdisjoint(symbols_of(size)) else None for size in editor.sizes(value)]


def _stack(editor: Editor, body: ir.Graph, row: ir.Value, count: Size) -> ir.Value:
    """Returns room for so many of the values that each iteration puts out."""
    if None in _outer_shape(editor, body, row):
        raise Declined(f"puts out {row.name} in each iteration, at a size that is not known before the loop")
    return editor.add("Expand", number(0, row), integers(count, *editor.sizes(row)))


def _carried(editor: Editor, node: ir.Node, starts: Sequence[ir.Value]) -> list[tuple[ir.Value, Sequence[Size | None]]]:
    """Pairs the starts of a Loop or a Scan with the shapes that its body takes them in."""
    (body,) = subgraphs_of(node)
    held = body.inputs[2:] if node.op_type == "Loop" else body.inputs
    return [(start, _outer_shape(editor, body, value)) for start, value in zip(starts, held, strict=False)]


def _as_row(editor: Editor, value: ir.Value) -> ir.Value:
    return editor.add("Unsqueeze", value, integers(0))


def _counted(
    editor: Editor,
    node: ir.Node,
    steps: Size,
    carried: Sequence[ir.Value],
    iteration: Callable[[Operand, Sequence[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Runs `iteration` so often. That gives the carried values, and then the other outputs, which are stacked."""
    (body,), count = subgraphs_of(node), len(carried)
    if _is_short(steps, body):
        stacks = []
        for step in range(fixed(steps)):
            outputs = iteration(np.int64(step), carried)
            carried = outputs[:count]
            stacks.append([_as_row(editor, value) for value in outputs[count:]])
        return [*carried, *(editor.add("Concat", *values, axis=0) for values in zip(*stacks, strict=True))]

    def step_of_loop(step: ir.Value, goes_on: ir.Value, held: Sequence[ir.Value]) -> list[ir.Value]:
        outputs = iteration(step, held[:count])
        pairs = zip(held[count:], outputs[count:], strict=True)
        return [
            goes_on,
            *outputs[:count],
            *(_with_row_at(editor, one, step, _as_row(editor, new)) for one, new in pairs),
        ]

    empty = [_stack(editor, body, row, steps) for row in body.outputs[count + (node.op_type == "Loop") :]]
    starts = [*_carried(editor, node, carried), *((stack, editor.sizes(stack)) for stack in empty)]
    return editor.add_loop(editor.integer(steps), None, starts, step_of_loop)


def _is_short(steps: Size, body: ir.Graph) -> bool:
    """Says whether to unroll. A loop waits for the device after each iteration."""
    return isinstance(steps, int) and 0 < steps <= _FEW_STEPS and not any(map(subgraphs_of, body))


def _may_end(node: ir.Node, body: ir.Graph) -> bool:
    """Says whether a Loop's condition can end it."""
    goes_on = body.outputs[0]
    while copy := producer_of(goes_on, "Identity"):
        goes_on = first_input(copy)
    conditions = *optional_inputs(node, 1), goes_on
    return not all(constant_of(value) for value in conditions if value and value is not body.inputs[1])


def _loop(editor: Editor, node: ir.Node) -> Outputs:
    """Leaves a loop that only carries values as it is, but for a short one around weights."""
    (body,), (limit, condition) = subgraphs_of(node), optional_inputs(node, 0, 1)
    carried, may_end = [value for value in node.inputs[2:] if value], _may_end(node, body)
    node.replace_input_with(1, (condition or editor.value(np.True_)) if may_end else None)
    rows, count = list(body.outputs[1 + len(carried) :]), len(carried)
    if not editor.are_known(*node.inputs, *body.outputs):
        return None
    if not rows:
        steps, has_weights = constant_of(limit), any(op_of(inner) in _PRODUCTS for inner in body)
        if may_end or steps is None or not (has_weights and _is_short(steps.item(), body)):
            return None
    if limit and not may_end:
        (total,) = editor.sizes_in(editor.add("Max", limit, np.int64(0)))
        return _counted(editor, node, total, carried, lambda at, held: editor.inline(body, [at, np.True_, *held])[1:])

    def growing(step: ir.Value, goes_on: ir.Value, held: Sequence[ir.Value]) -> list[ir.Value]:
        outputs = editor.inline(body, [step, goes_on, *held[:count]])
        pairs = zip(held[count:], outputs[1 + count :], strict=True)
        return [*outputs[: 1 + count], *(editor.add("Concat", one, _as_row(editor, new), axis=0) for one, new in pairs)]

    # Each stack starts with a row too many, since IREE takes no constant without elements.
    stacks = [(_stack(editor, body, row, 1), [None, *editor.sizes(row)]) for row in rows]
    ends = editor.add_loop(limit, node.inputs[1], [*_carried(editor, node, carried), *stacks], growing)
    return [*ends[:count], *(editor.slice(stack, 0, 1, editor.sizes(stack)[0]) for stack in ends[count:])]


def _moved(editor: Editor, x: ir.Value, source: int, target: int) -> ir.Value:
    order = list(range(rank := len(editor.sizes(x))))
    order.insert(target % rank, order.pop(source))
    return x if order == sorted(order) else editor.add("Transpose", x, perm=order)


def _reversed(editor: Editor, x: ir.Value) -> ir.Value:
    return editor.add("Slice", x, integers(-1), integers(-(2**63)), integers(0), integers(-1))


def _scan(editor: Editor, node: ir.Node) -> Outputs:
    (body,), inputs = subgraphs_of(node), required_inputs(node)
    if not editor.are_known(*inputs, *body.outputs):
        return None
    count = len(inputs) - node.attributes["num_scan_inputs"].as_int()

    def orders(side: str, values: Sequence[ir.Value]) -> list[tuple[ir.Value, int, int]]:
        """Returns each value with its axis, and with 1 if it goes backwards."""
        lists = (node.attributes.get_ints(f"scan_{side}_{name}", [0] * len(values)) for name in ("axes", "directions"))
        return list(zip(values, *lists, strict=True))

    scanned = []
    for value, axis, goes_back in orders("input", inputs[count:]):
        moved = _moved(editor, value, axis, 0)
        scanned.append(_reversed(editor, moved) if goes_back else moved)
        editor.demands.require_equal(editor.sizes(scanned[0])[0], editor.sizes(moved)[0])

    def iteration(step: Operand, held: Sequence[ir.Value]) -> list[ir.Value]:
        return editor.inline(body, [*held, *(_row_at(editor, whole, step) for whole in scanned)])

    ends = _counted(editor, node, editor.sizes(scanned[0])[0], inputs[:count], iteration)
    stacks = orders("output", ends[count:])
    return [*ends[:count], *(_moved(editor, _reversed(editor, x) if back else x, 0, axis) for x, axis, back in stacks)]


_ORDERS = "scan_input_axes scan_input_directions scan_output_axes scan_output_directions"
CONTROL_FLOW = {
    "If": Expansion(_if, "cond", "then_branch else_branch", "outputs ...", is_optional=True),
    "Loop": Expansion(_loop, "M cond ...", "body", "outputs ...", is_optional=True),
    "Scan": Expansion(_scan, "inputs ...", f"body num_scan_inputs {_ORDERS}", "outputs ..."),
}
# For the branches that are left once all shapes are known.
BRANCHES = {"If": Expansion(_with_one_rank, "cond", "then_branch else_branch", "outputs ...")}
