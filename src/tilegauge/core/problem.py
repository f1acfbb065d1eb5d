"""What every op provides, whether we generate its source or the user brings it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tilegauge.core.dtypes import TensorType
from tilegauge.core.loops import Loops

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"


@dataclass(frozen=True)
class Program:
    """A problem as a target sees it."""

    source: str | Path  # MLIR that we generated, or the user's file
    function: str
    arguments: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    loops: Loops | None  # of the op worth tuning, if there is one
    flops: int | None
    match: str | None = None  # finds that op in the user's source, whose layout is not ours to change
    kernels: int = 1  # that the compiler makes of the user's source

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in (*self.arguments, *self.results))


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


@dataclass(frozen=True)
class Workload:
    """A problem made ready to be compiled and checked. Its data is made on demand, since it is large."""

    program: Program
    identity: str  # changes with whatever changes the work or its check, but not with the name
    facts: dict[str, Any]  # goes into each of the problem's rows
    cases: Callable[[], Sequence[Case]]  # the last one is also timed
    peer: Callable[[], Peer] | None = None
    expect: Callable[[Array], Expected] | None = None  # for a case whose answer comes from the default build
