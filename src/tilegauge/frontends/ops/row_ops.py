"""Softmax and layer norm, along the rows of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.frontends.ops.float_op import FloatOp
from tilegauge.frontends.ops.generated import described, required
from tilegauge.ir.loops import Operand
from tilegauge.ir.reading.origins import SOFTMAX_FLOPS
from tilegauge.ir.types import F32
from tilegauge.ir.writing.emit import Function, Value

_EPSILON = 1e-5


@dataclass(frozen=True, kw_only=True)
class _RowOp(FloatOp):
    rows: int = required("rows, each of which is normalised alone")
    cols: int = required("length of a row")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_number("cols", 2, self.cols + 1)

    def _shape_name(self) -> str:
        return f"{self.rows}x{self.cols}"

    @property
    def _sum_length(self) -> int:
        return self.cols


@dataclass(frozen=True, kw_only=True)
class Softmax(_RowOp):
    """Takes and returns a matrix."""

    op: ClassVar[str] = "softmax"

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.rows, self.cols)]

    @property
    def flops(self) -> int:
        return SOFTMAX_FLOPS * self.rows * self.cols

    def _write(self, fn: Function) -> Value:
        return fn.softmax(fn.arguments[0])

    def reference(self, *inputs: Array) -> Array:
        import numpy as np

        weights = np.exp(inputs[0] - inputs[0].max(axis=1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    def _torch_peer(self, case: Case) -> Peer:
        return Peer("pytorch", case, torch_op="softmax")

    def _peer(self, case: Case) -> Peer:
        from tilegauge.frontends.ops.onnx_peer import node_peer

        return node_peer("Softmax", {}, case, variables=1)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(_RowOp):
    """Takes a matrix, and a gain and a bias for each column. An RMS norm takes no mean out, and has no bias."""

    op: ClassVar[str] = "layernorm"
    dtypes: ClassVar[tuple[str, ...]] = ("f32",)

    rms: int = described("1 for an RMS norm (default 0)", 0, low=0, high=1)

    def _shape_name(self) -> str:
        return super()._shape_name() + "_rms" * bool(self.rms)

    def shapes(self) -> list[tuple[int, ...]]:
        return [(self.rows, self.cols), *[(self.cols,)] * (2 - self.rms)]

    @property
    def flops(self) -> int:
        return (4 if self.rms else 7) * self.rows * self.cols

    def _write(self, fn: Function) -> Value:
        whole, row, column = (Operand.over(F32, {"r": self.rows, "c": self.cols}, loops) for loops in ("rc", "r", "c"))
        add, sub, mul = (partial(fn.arithmetic, op, dtype=F32) for op in ("add", "sub", "mul"))
        x, *vectors = fn.arguments

        def mapped(stem: str, body: Callable[..., str], *inputs: tuple[Value, Operand]) -> Value:
            out = inputs[0][1]
            return fn.generic(
                stem, out.loops, [*inputs, (fn.empty(out.type), out)], lambda *elements: body(*elements[:-1])
            )

        def total(value: Value) -> tuple[Value, Operand]:
            return fn.generic("sum", whole.loops, [(value, whole), (fn.zeros(row.type), row)], add), row

        def mean(total: str) -> str:
            return fn.scalar("mean", f"arith.divf {total}, {fn.constant(self.cols, F32)} : f32")

        def normed(element: str, squares: str, gain: str, *bias: str) -> str:
            epsilon = fn.scalar("epsilon", f"arith.constant {_EPSILON:e} : f32")
            scaled = mul(mul(element, fn.scalar("scale", f"math.rsqrt {add(mean(squares), epsilon)} : f32")), gain)
            return add(scaled, bias[0]) if bias else scaled

        if not self.rms:
            x = mapped("centred", lambda element, sum_: sub(element, mean(sum_)), (x, whole), total(x))
        squares = mapped("squares", lambda element: mul(element, element), (x, whole))
        return mapped("normed", normed, (x, whole), total(squares), *((vector, column) for vector in vectors))

    def reference(self, *inputs: Array) -> Array:
        x, gain, *bias = inputs
        x = x if self.rms else x - x.mean(axis=1, keepdims=True)
        result: Array = x / ((x * x).mean(axis=1, keepdims=True) + _EPSILON) ** 0.5 * gain + sum(bias)
        return result

    def _torch_peer(self, case: Case) -> Peer:
        return Peer("pytorch", case, torch_op="norm", options={"epsilon": _EPSILON})

    def _peer(self, case: Case) -> Peer:
        from tilegauge.frontends.ops.onnx_peer import node_peer

        return node_peer(
            "RMSNormalization" if self.rms else "LayerNormalization", {"epsilon": _EPSILON}, case, variables=1
        )
