"""One call's inputs, and the answer that they must give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
ON_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class Expected:
    values: Array
    tolerance: Array | float  # absolute; 0 asks for equality, and infinity leaves an element out
    norm: float = 0.0  # an output also passes if its error's norm is within this share of the values' norm
    is_unstable: bool = False  # right answers differ widely here, so a mismatch proves nothing


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs, and the answer that they must give."""

    name: str
    inputs: tuple[Array, ...]
    expected: tuple[Expected, ...] | None  # None: whatever the framework or the default build gives
    scalars: frozenset[int] = frozenset()  # positions of inputs that are passed as numbers, not as tensors
    only_checks: bool = False  # it is never timed
    dims: tuple[tuple[str, int], ...] = ()  # the values that it gives the open sizes

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(array.shape for array in self.inputs)


@dataclass(frozen=True, eq=False)
class Peer:
    """The same work for a vendor library, or for the framework that a model came from."""

    label: str
    case: Case | None = None  # in the library's own layout; None where it takes the scenario's cases
    model: bytes | Path | None = None  # one op for ONNX Runtime, or a model's file; None for NumPy's matmul
    transposed: tuple[bool, bool] = (False, False)
    input_names: tuple[str, ...] = ()  # of a whole file
    weights: tuple[tuple[str, Path], ...] = ()  # the files that it names, each with that name
    is_optimized: bool = True  # otherwise its nodes run one by one, and so round in other places
    has_exact_sums: bool = False  # by default, ONNX Runtime's sums of bytes saturate on an x86 CPU without VNNI
    vectors: tuple[tuple[str, Array], ...] = ()  # a few of its constants, such as biases, by name
    nudge: float = 0.0  # the share by which those are moved
    provider: str = ON_CPU  # ONNX Runtime's, for a whole file
    torch_op: str = ""  # names a function of the worker's `torch_ops`, which then runs on the GPU with `options`
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return bool(self.torch_op) or self.provider != ON_CPU
