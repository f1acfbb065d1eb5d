"""Edits the loops of an import that run on the host."""

from typing import Any

from tilegauge.ir.guards.building import Builder, set_operand
from tilegauge.ir.marks import RECURRENCE_ATTRIBUTE
from tilegauge.ir.ops import Op, bindings
from tilegauge.ir.reading.open_shapes import statements
from tilegauge.ir.recurrence import Recurrence


def hide_carried_offsets(module: Op) -> None:
    """Hides where each tensor that a loop carries lies in its buffer, in a module in linalg.

    IREE would give the first iteration the offset of the later ones. A recurrent layer's function hides its own.
    """
    functions = [one for one in module.symbols("util.func").values() if not one.has(RECURRENCE_ATTRIBUTE)]
    on_host = (op for function in functions for op in statements(function))
    for loop in [op for op in on_host if op.name in ("scf.for", "scf.while")]:
        for op in (loop, *(block[-1] for block in loop.blocks)):
            builder = Builder(op)
            for at, value in enumerate(op.operands):
                if isinstance(value.type.raw, bindings().RankedTensorType):
                    sizes = [builder.dim(value, axis) for axis, size in enumerate(value.type.shape) if size is None]
                    hidden = builder.value("util.optimization_barrier", [value], value.type)
                    set_operand(op, at, builder.value("flow.tensor.tie_shape", [hidden, *sizes], value.type))


def mark_recurrence(layer: Recurrence, function: Any, call: Any) -> None:
    """Marks a layer's function and its one call, which are the bindings' own ops.

    The function is kept from being inlined, so its ops get the call's location here.
    """
    ir = bindings()

    def locate(op: Any) -> Any:
        op.location = call.location
        return ir.WalkResult.ADVANCE

    for op in (function, call):
        op.attributes[RECURRENCE_ATTRIBUTE] = ir.Attribute.parse(layer.attribute, call.context)
    function.attributes["inlining_policy"] = ir.Attribute.parse("#util.inline.never", call.context)
    function.operation.walk(locate)
