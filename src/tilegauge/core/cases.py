"""One call's inputs, and the answer that they must give."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    import numpy as np

Array: TypeAlias = "np.ndarray[Any, Any]"
Outputs: TypeAlias = Mapping[str, Array]  # of one call, by name
ErrorFunction: TypeAlias = Callable[[Outputs, Outputs], float]  # takes a module's outputs, and the float model's
ON_CPU = "CPUExecutionProvider"
Edge: TypeAlias = Literal["zeros", "large", "indices", "nan", "empty"]  # the ways in which a case is made up


@dataclass(frozen=True)
class Band:
    """The values of an output that are of one order of magnitude. Its bounds are shares of its own norm."""

    norm: float = 0.0  # it also passes if its error is within this; infinity asks only for finite values
    needed_norm: float = math.inf  # its error must be within this, even if each element passes
    least_typical: float = 0.0  # values that are smaller count as this large in its norm


@dataclass(frozen=True)
class Expected:
    values: Array
    tolerance: Array | float  # absolute; 0 asks for equality, and infinity leaves an element out
    norm: float = 0.0  # each band also passes if its error's norm is within this share of its values' norm
    is_unstable: bool = False  # right answers differ so widely in some band that passing is no evidence
    bands: tuple[Band, ...] = (Band(),)
    band_numbers: Array | int = 0  # of each value
    # Where a value is not finite, the other must be the same one, must be any such, or may be anything.
    non_finite: Literal["same", "any", "ignored"] = "same"


@dataclass(frozen=True, eq=False)
class Case:
    """Inputs, and the answer that they must give."""

    name: str
    inputs: tuple[Array, ...]
    expected: tuple[Expected, ...] | None  # None: whatever the framework or the default build gives
    scalars: frozenset[int] = frozenset()  # positions of inputs that are passed as numbers, not as tensors
    only_checks: bool = False  # it is never timed
    dims: tuple[tuple[str, int], ...] = ()  # the values that it gives the open sizes
    edge: Edge | None = None  # only a framework's answer makes such a case a fair test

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
    before_jumps: tuple[tuple[str, Array], ...] = ()  # the constants that come last before a floor or a comparison
    provider: str = ON_CPU  # ONNX Runtime's, for a whole file
    torch_op: str = ""  # names a function of the worker's `torch_ops`, which then runs on the GPU with `options`
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return bool(self.torch_op) or self.provider != ON_CPU
