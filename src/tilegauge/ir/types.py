"""Element types under their MLIR names, and tensor types made of them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from tilegauge.ir.sizes import Size, product, spelled

if TYPE_CHECKING:
    import numpy as np

Shape: TypeAlias = tuple[int | None, ...]  # None is a size that stays open


@dataclass(frozen=True)
class DType:
    name: str
    numpy_name: str
    bits: int
    precision_bits: int  # every integer up to 2 ** precision_bits is held exactly

    @property
    def size_bytes(self) -> int:
        """The size of an element in an array of NumPy's, which gives each at least a byte."""
        return math.ceil(self.bits / 8)

    @property
    def is_float(self) -> bool:
        return "float" in self.numpy_name

    @property
    def is_complex(self) -> bool:
        return "complex" in self.numpy_name

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.precision_bits if self.is_float or self.is_complex else 0.0

    @property
    def minus_infinity(self) -> str:
        """As MLIR spells it, for a float."""
        return f"0x{(1 << self.bits) - (1 << self.precision_bits - 1):X}"

    @property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.numpy_name)

    def __str__(self) -> str:
        return self.name


_KNOWN = (
    *(DType(f"f{bits}", f"float{bits}", bits, precision) for bits, precision in ((64, 53), (32, 24), (16, 11))),
    DType("bf16", "bfloat16", 16, 8),
    *(DType(f"f8{kind}", f"float8_{kind.lower()}", 8, 4) for kind in ("E4M3FN", "E4M3FNUZ")),
    *(DType(f"f8{kind}", f"float8_{kind.lower()}", 8, 3) for kind in ("E5M2", "E5M2FNUZ")),
    DType("f4E2M1FN", "float4_e2m1fn", 4, 2),
    DType("complex<f32>", "complex64", 64, 24),
    DType("complex<f64>", "complex128", 128, 53),
    DType("i1", "bool", 1, 0),
    *(DType(f"i{bits}", f"int{bits}", bits, bits - 1) for bits in (2, 4, 8, 16, 32, 64)),
    *(DType(f"ui{bits}", f"uint{bits}", bits, bits) for bits in (2, 4, 8, 16, 32, 64)),
)
ELEMENT_TYPES = {dtype.name: dtype for dtype in _KNOWN}
# The types that a function's arguments and results may have. The others are only found inside a module.
IO_TYPES = {name: dtype for name, dtype in ELEMENT_TYPES.items() if name not in ("i2", "ui2", "f4E2M1FN")}
# The types that our own code computes with.
DTYPES = {name: dtype for name, dtype in IO_TYPES.items() if re.fullmatch(r"i1|u?i8|(b?f|u?i)(16|32|64)", name)}
F32, BF16, I64, I32, I16, I8, U8 = (DTYPES[name] for name in ("f32", "bf16", "i64", "i32", "i16", "i8", "ui8"))
_OTHER_NAMES = {"index": "i64", "cf32": "complex<f32>", "cf64": "complex<f64>"}  # the last two in IREE's tools


def numpy_dtype(name: str) -> np.dtype[Any]:
    import numpy as np

    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401  # teaches NumPy the name; it is slow to import
    return np.dtype(name)


def io_name(numpy_name: str) -> str | None:
    """Returns MLIR's name for one of NumPy's types, if a function may take it."""
    return next((dtype.name for dtype in IO_TYPES.values() if dtype.numpy_name == numpy_name), None)


def dtype_of(array: np.ndarray[Any, Any]) -> DType:
    return next(dtype for dtype in IO_TYPES.values() if dtype.numpy_name == array.dtype.name)


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Size, ...]
    dtype: DType

    @property
    def elements(self) -> Size:
        return product(self.shape)

    @property
    def size_bytes(self) -> Size:
        return self.elements * self.dtype.size_bytes

    @property
    def spelling(self) -> str:
        """As IREE's tools write it: `2x4xf32`."""
        return "x".join([*spelled(self.shape), re.sub(r"complex<(.*)>", r"c\1", self.dtype.name)])

    @property
    def name(self) -> str:
        """As in the name of a dispatch."""
        return self.spelling.replace("?", "D")

    def __str__(self) -> str:
        return f"tensor<{'x'.join([*spelled(self.shape), self.dtype.name])}>"


def parse_type(text: str) -> tuple[Shape, DType] | None:
    """Reads `tensor<2x?xf32>`, `2x4xf32` or `f32`. An open size is None."""
    inner = text.removeprefix("tensor<")
    found = re.fullmatch(r"((?:(?:\d+|\?)x)*)s?([\w<>]+)", inner if inner == text else inner.removesuffix(">"))
    dtype = found and IO_TYPES.get(_OTHER_NAMES.get(found[2], found[2]))
    if not found or not dtype:
        return None
    return tuple(None if size == "?" else int(size) for size in found[1].split("x")[:-1]), dtype
