"""Matrix multiplication."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.frontends.ops.generated import described, required
from tilegauge.frontends.ops.product import Product
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.sizes import fixed_shape
from tilegauge.ir.writing.emit import indexing_map


@dataclass(frozen=True, kw_only=True)
class Matmul(Product):
    """MxK (KxM if `trans_a`) times KxN (NxK if `trans_b`), under a batch dimension when `batch` is over 1."""

    op: ClassVar[str] = "matmul"

    m: int = required("rows of the result")
    n: int = required("columns of the result")
    k: int = required("length of each sum")
    batch: int = described("number of independent products or images (default 1)", 1)
    trans_a: int = described("1 if the left operand is KxM (default 0)", 0, low=0, high=1)
    trans_b: int = described("1 if the right operand is NxK (default 0)", 0, low=0, high=1)

    def _shape_name(self) -> str:
        sizes = [self.m, self.n, self.k] if self.batch == 1 else [self.batch, self.m, self.n, self.k]
        transposes = f"_{'t' if self.trans_a else 'n'}{'t' if self.trans_b else 'n'}"
        return "x".join(map(str, sizes)) + ("" if transposes == "_nn" else transposes)

    def _loops(self) -> tuple[Loops, tuple[str, ...]]:
        batch = "b" if self.batch > 1 else ""
        extents = {**dict.fromkeys(batch, self.batch), "m": self.m, "n": self.n, "k": self.k}
        lhs = Operand.over(self.operand_dtype, extents, batch + ("km" if self.trans_a else "mk"))
        rhs = Operand.over(self.operand_dtype, extents, batch + ("nk" if self.trans_b else "kn"))
        return Loops(extents, lhs, rhs, Operand.over(self.sum_dtype, extents, batch + "mn")), ("n",)

    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        loops = self.loops()
        lhs, rhs, result = (fixed_shape(operand.type.shape) for operand in (loops.lhs, loops.rhs, loops.result))
        return lhs, rhs, result

    def _named_op(self) -> str:
        op = "linalg.batch_matmul" if self.batch > 1 else "linalg.matmul"
        if not (self.trans_a or self.trans_b):
            return op
        loops = self.loops()
        maps = (indexing_map(loops.extents, operand) for operand in (loops.lhs, loops.rhs, loops.result))
        return f"{op} indexing_maps = [{', '.join(maps)}]"

    def reference(self, lhs: Array, rhs: Array) -> Array:
        product: Array = (lhs.mT if self.trans_a else lhs) @ (rhs.mT if self.trans_b else rhs)
        return product

    @property
    def peer_needs_onnx(self) -> bool:
        """NumPy would take a pass over the result for each step of an epilogue, which no user would accept."""
        return bool(self.steps or self.loops().quantization)

    def _torch_peer(self, case: Case) -> Peer | None:
        if not self.operand_dtype.is_float:
            # cuBLAS multiplies bytes only in single matrices of certain sizes.
            is_taken = self.batch == 1 and self.m > 16 and self.n % 8 == self.k % 8 == 0
            if (self.dtype, self.result_dtype) != ("i8", "i32") or not is_taken:
                return None
        options = {"transposed": [self.trans_a, self.trans_b], "result": self.sum_dtype.numpy_name, "steps": self.steps}
        return Peer("cublas", case, torch_op="matmul", options=options)

    def _peer(self, case: Case) -> Peer:
        if self.dtype == "f32" and not self.peer_needs_onnx:
            return Peer("numpy", case, transposed=(bool(self.trans_a), bool(self.trans_b)))
        from tilegauge.frontends.ops.onnx_peer import integer_peer, onnx_peer

        lhs, rhs, *bias = case.inputs
        inputs = (lhs.mT if self.trans_a else lhs, rhs.mT if self.trans_b else rhs, *bias)
        if self.dtype != "f32":
            return integer_peer("MatMul", {}, self.loops(), replace(case, inputs=inputs))
        return onnx_peer("MatMul", {}, self.steps, replace(case, inputs=inputs))
