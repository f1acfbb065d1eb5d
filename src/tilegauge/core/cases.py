"""One call's inputs, and the answer that they must give."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"


@dataclass(frozen=True)
class Expected:
    values: Array
    tolerance: Array | float  # absolute; 0 asks for equality


@dataclass(frozen=True)
class Case:
    """Inputs, and the answer that they must give."""

    name: str
    inputs: tuple[Array, ...]
    expected: tuple[Expected, ...] | None  # None: whatever the default build gives
    scalars: frozenset[int] = frozenset()  # positions of inputs that are passed as numbers, not as tensors


@dataclass(frozen=True)
class Peer:
    """The same work for a vendor library."""

    label: str
    case: Case  # in the library's own layout
    onnx_model: bytes | None = None  # None: NumPy's matmul of the two inputs
    transposed: tuple[bool, bool] = (False, False)
