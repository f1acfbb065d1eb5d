"""The user's own MLIR."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np

from tilegauge.core.digest import digest, file_digest
from tilegauge.core.dtypes import DType, TensorType, dtype_of
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.problem import Array, Case, Expected, Program, Workload
from tilegauge.core.units import format_bytes
from tilegauge.ops.cases import ROUNDING_MARGIN
from tilegauge.toolchain.outline import Signature
from tilegauge.toolchain.values import parse_type, parse_value

# However long the sums, a tolerance past this share of a typical output would let real faults through.
LOOSEST_TOLERANCE = 0.1
# Stands for the roundings that we cannot count: those of every op but the contractions.
_UNCOUNTED_ROUNDINGS = 64


@dataclass(frozen=True)
class Mlir:
    """A function in a .mlir or .mlirbc file. Values are arrays, or strings as IREE's tools take them.

    Without `inputs` they are made up from the signature. Without `expected_outputs`, the default build gives them.
    """

    op: ClassVar[str] = "mlir"

    path: str | os.PathLike[str]
    function: str | None = None
    inputs: Sequence[Any] = ()
    expected_outputs: Sequence[Any] = ()
    rtol: float | None = None
    atol: float | None = None
    name: str = ""

    def __post_init__(self) -> None:
        if not os.path.isfile(self.path) or not os.access(self.path, os.R_OK):
            raise TilegaugeError(f"cannot read {os.fspath(self.path)}: no such file, or no permission")
        object.__setattr__(self, "name", self.name or self.source.stem)
        if not all(0 <= value < math.inf for value in (self.rtol or 0, self.atol or 0)):
            self._refuse("rtol and atol must be 0 or more")

    @property
    def source(self) -> Path:
        return Path(self.path).absolute()

    def fields(self) -> dict[str, Any]:
        return {"op": self.op, "path": os.fspath(self.path), "function": self.function}

    def _refuse(self, reason: str) -> NoReturn:
        raise TilegaugeError(f"{self.name}: {reason}")

    def workload(self, functions: Mapping[str, Signature], runs: bool) -> Workload:
        """With `runs` false it is only compiled, so the inputs need not be known."""
        function = self.function or ("main" if "main" in functions or len(functions) != 1 else next(iter(functions)))
        if function not in functions:
            self._refuse(f"it has no function {function!r}; give --function, one of: {', '.join(functions) or 'none'}")
        signature = functions[function]
        inputs = self._inputs(signature) if runs else []
        declared = [parse_type(text) for text in signature.results or ()]
        expected = [
            self._value(value, declared[index] if index < len(declared) else None)
            for index, value in enumerate(self.expected_outputs)
        ]
        if expected and declared and len(expected) != len(declared):
            self._refuse(f"{function} returns {len(declared)} values, and --expected-output gives {len(expected)}")

        contractions = sorted(signature.contractions, key=lambda found: -found.calls * found.loops.flops)
        program = Program(
            self.source,
            function,
            tuple(TensorType(array.shape, dtype_of(array)) for array in inputs),
            tuple(TensorType(tuple(size or 0 for size in found[0]), found[1]) for found in declared if found),
            contractions[0].loops if contractions else None,
            sum(found.calls * found.loops.flops for found in contractions) or None,
            contractions[0].match if contractions else None,
        )
        facts = {
            **self.fields(),
            "function": function,
            "inputs": "given" if self.inputs or not inputs else "made up",
            "checked_against": "expected output" if expected else "default build",
        }
        expect = partial(self._expect, signature)
        scalars = frozenset(index for index, text in enumerate(signature.arguments or ()) if "<" not in text)
        case = Case(f"{facts['inputs']} inputs", tuple(inputs), tuple(map(expect, expected)) or None, scalars)
        data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in (*inputs, *expected)]
        identity = digest(file_digest(self.source), function, data, self.rtol, self.atol)
        return Workload(program, identity, facts, lambda: [case], expect=expect)

    def _value(self, value: Any, declared: tuple[tuple[int | None, ...], DType] | None) -> Array:
        text_or_array = parse_value(value, declared[1] if declared else None) if isinstance(value, str) else value
        return np.asarray(text_or_array, order="C")

    def _inputs(self, signature: Signature) -> list[Array]:
        if signature.arguments is None:
            if not self.inputs:
                self._refuse("the module does not declare its arguments; give each with --input")
            return [self._value(value, None) for value in self.inputs]
        if self.inputs and len(self.inputs) != len(signature.arguments):
            self._refuse(f"the function takes {len(signature.arguments)} inputs, and --input gives {len(self.inputs)}")
        rng = np.random.default_rng(0)
        arrays = []
        for index, text in enumerate(signature.arguments):
            if not (declared := parse_type(text)):
                self._refuse(f"input {index} has the type {text}, which is not supported")
            if self.inputs:
                arrays.append(self._checked(index, text, self._value(self.inputs[index], declared), *declared))
            elif None in declared[0]:
                self._refuse(f"input {index} is {text}; give its size with --input, such as --input=8x4xf32=1")
            else:
                arrays.append(self._made_up(TensorType(tuple(size or 0 for size in declared[0]), declared[1]), rng))
        return arrays

    def _checked(self, index: int, text: str, array: Array, shape: Sequence[int | None], dtype: DType) -> Array:
        if "<" not in text and array.ndim == 0:
            return array.astype(dtype.numpy)
        fits = array.ndim == len(shape) and all(
            size in (None, given) for size, given in zip(shape, array.shape, strict=True)
        )
        if not fits or array.dtype != dtype.numpy:
            self._refuse(f"input {index} must be {text}, and is {array.dtype.name} of shape {list(array.shape)}")
        return array

    def _made_up(self, type: TensorType, rng: np.random.Generator) -> Array:
        if 8 * type.size_bytes > usable_memory_bytes():
            self._refuse(f"an input of {format_bytes(type.size_bytes)} is too large for this machine's memory")
        if type.dtype.is_float:
            return np.asarray(2 * rng.random(type.shape, np.float32) - 1).astype(type.dtype.numpy)
        # An integer may be an index, and IREE checks none: 0 and 1 are in range of any table worth indexing.
        return np.asarray(rng.integers(0, 2, type.shape, np.int8)).astype(type.dtype.numpy)

    def _expect(self, signature: Signature, values: Array) -> Expected:
        """Unless the user gave one, the tolerance follows from the accumulators' types and the sums' lengths."""
        if self.rtol is None and self.atol is None and values.dtype.kind in "iub":
            return Expected(values, 0.0)
        size = np.nan_to_num(np.abs(values.astype(np.float64)), posinf=0)
        if self.rtol is not None or self.atol is not None:
            return Expected(values, (self.atol or 0) + (self.rtol or 0) * size)
        # A float64 golden file for an f32 function is no reason to ask for more than f32 can give.
        declared = (parse_type(text) for text in signature.results or ())
        roundoff = max([dtype_of(values).roundoff, *(found[1].roundoff for found in declared if found)])
        variance = _UNCOUNTED_ROUNDINGS * roundoff**2 if roundoff < 1e-6 else roundoff**2
        for found in signature.contractions:
            variance += found.calls * found.loops.depth * found.loops.result.dtype.roundoff**2
        typical = math.sqrt(np.mean(size**2)) if size.size else 0.0
        return Expected(values, min(ROUNDING_MARGIN * math.sqrt(variance), LOOSEST_TOLERANCE) * (size + typical))
