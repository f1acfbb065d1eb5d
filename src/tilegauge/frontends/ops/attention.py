"""Scaled dot-product attention."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.frontends.ops.float_op import FloatOp
from tilegauge.frontends.ops.generated import described, required
from tilegauge.ir.loops import Operand
from tilegauge.ir.types import DTYPES
from tilegauge.ir.writing.emit import Function, Value

_REFERENCE_ROWS = 256  # at once, which keeps the check's own memory linear in the tokens


@dataclass(frozen=True, kw_only=True)
class Attention(FloatOp):
    """softmax(Q K^T / sqrt(head_dim)) V. Each has the axes batch, head, token and feature."""

    op: ClassVar[str] = "attention"

    batch: int = described("number of independent products or images (default 1)", 1)
    heads: int = required("heads of the queries")
    kv_heads: int = described("heads of the keys and values, which groups of queries share (default: heads)")
    seq: int = required("tokens of the queries")
    kv_seq: int = described("tokens of the keys and values (default: seq)")
    head_dim: int = required("features of each head")
    causal: int = described("1 if a query sees only the keys up to its own position (default 0)", 0, low=0, high=1)

    def __post_init__(self) -> None:
        self._default("kv_heads", self.heads)
        self._default("kv_seq", self.seq)
        super().__post_init__()
        if self.heads % self.kv_heads:
            self._refuse(f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})")

    def _shape_name(self) -> str:
        parts = [f"{self.batch}x{self.heads}x{self.seq}x{self.head_dim}"]
        parts += [f"kv{self.kv_heads}x{self.kv_seq}"] * ((self.kv_heads, self.kv_seq) != (self.heads, self.seq))
        return "_".join(parts + ["causal"] * bool(self.causal))

    def shapes(self) -> list[tuple[int, ...]]:
        keys = self.batch, self.kv_heads, self.kv_seq, self.head_dim
        return [(self.batch, self.heads, self.seq, self.head_dim), keys, keys]

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.seq * self.kv_seq * self.head_dim

    @property
    def _sum_length(self) -> int:
        return self.kv_seq + self.head_dim

    def _write(self, fn: Function) -> Value:
        # b: batch and head of the keys; g: head in its group; m, t: token of a query and a key; k, n: feature.
        extents = {"b": self.batch * self.kv_heads, "g": self.heads // self.kv_heads, "m": self.seq}
        extents |= {"n": self.head_dim, "k": self.head_dim, "t": self.kv_seq}
        dtype, rows = DTYPES[self.dtype], "bgm" if extents["g"] > 1 else "bm"
        *ins, out = (Operand.over(dtype, extents, loops) for loops in (f"{rows}k", "btk", "btn", f"{rows}n"))
        operands = [(fn.flattened(value, one.type.shape), one) for value, one in zip(fn.arguments, ins, strict=True)]

        def is_seen(_: str) -> str:
            query, key = (fn.scalar("position", f"linalg.index {axis} : index") for axis in range(2))
            return fn.scalar("seen", f"arith.cmpi sge, {query}, {key} : index")

        if self.causal:
            mask = Operand.over(DTYPES["i1"], extents, "mt")
            operands.append((fn.generic("mask", mask.loops, [(fn.empty(mask.type), mask)], is_seen), mask))
        result = fn.attention([*rows, *"nkt"], [*operands, (fn.empty(out.type), out)], 1 / math.sqrt(self.head_dim))
        return fn.flattened(result, self.shapes()[0])

    def reference(self, *inputs: Array) -> Array:
        import numpy as np

        (queries, keys, values), group = inputs, self.heads // self.kv_heads
        result = np.empty(queries.shape)
        for image, head in np.ndindex(self.batch, self.heads):
            for first in range(0, self.seq, _REFERENCE_ROWS):
                rows = slice(first, min(first + _REFERENCE_ROWS, self.seq))
                scores = queries[image, head, rows] @ keys[image, head // group].T / math.sqrt(self.head_dim)
                if self.causal:
                    scores[np.arange(self.seq)[rows, None] < np.arange(self.kv_seq)] = -np.inf
                weights = np.exp(scores - scores.max(axis=1, keepdims=True))
                result[image, head, rows] = weights @ values[image, head // group] / weights.sum(axis=1, keepdims=True)
        return result

    def _torch_peer(self, case: Case) -> Peer:
        return Peer("pytorch", case, torch_op="attention", options={"causal": bool(self.causal)})

    def _peer(self, case: Case) -> Peer:
        from tilegauge.frontends.ops.onnx_peer import node_peer

        return node_peer("Attention", {"is_causal": self.causal}, case, variables=3)
