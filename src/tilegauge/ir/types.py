"""Element types under their MLIR names, and tensor types made of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    numpy_name: str
    size_bytes: int
    precision_bits: int  # every integer up to 2 ** precision_bits is held exactly

    @property
    def is_float(self) -> bool:
        return "float" in self.numpy_name

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.precision_bits if self.is_float else 0.0

    @property
    def numpy(self) -> np.dtype[Any]:
        import numpy as np

        if self.name == "bf16":
            import ml_dtypes  # noqa: F401  # teaches NumPy the name; it is slow to import
        return np.dtype(self.numpy_name)

    def __str__(self) -> str:
        return self.name


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("f64", "float64", 8, 53),
        DType("f32", "float32", 4, 24),
        DType("f16", "float16", 2, 11),
        DType("bf16", "bfloat16", 2, 8),
        DType("i1", "bool", 1, 0),
        *(DType(f"i{bits}", f"int{bits}", bits // 8, bits - 1) for bits in (8, 16, 32, 64)),
        *(DType(f"ui{bits}", f"uint{bits}", bits // 8, bits) for bits in (8, 16, 32, 64)),
    )
}
F32 = DTYPES["f32"]


def dtype_of(array: np.ndarray[Any, Any]) -> DType:
    return next(dtype for dtype in DTYPES.values() if dtype.numpy_name == array.dtype.name)


@dataclass(frozen=True)
class TensorType:
    shape: tuple[int, ...]
    dtype: DType

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.dtype.size_bytes

    @property
    def spelling(self) -> str:
        """As IREE's tools write it: `2x4xf32`."""
        return "x".join([*map(str, self.shape), self.dtype.name])

    def __str__(self) -> str:
        return f"tensor<{self.spelling}>"
