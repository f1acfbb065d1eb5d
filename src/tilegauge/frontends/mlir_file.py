"""The user's own MLIR."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.ops.cases import ROUNDING_MARGIN
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import (
    Tolerance,
    choose_function,
    coarsest_roundoff,
    expected_values,
    input_values,
    is_scalar,
)
from tilegauge.ir.program import Program
from tilegauge.ir.types import TensorType, dtype_of
from tilegauge.ir.values import parse_type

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
        Tolerance(self.rtol, self.atol)

    @property
    def source(self) -> Path:
        return Path(self.path).absolute()

    @property
    def is_onnx(self) -> bool:
        """`tune` imports such a file first."""
        return self.source.suffix.lower() == ".onnx"

    def fields(self) -> dict[str, Any]:
        return {"op": self.op, "path": os.fspath(self.path), "function": self.function}

    def scenario(self, functions: Mapping[str, Signature], runs: bool) -> Scenario:
        """With `runs` false it is only compiled, so the inputs need not be known."""
        try:
            signature = functions[function := choose_function(list(functions), self.function)]
            inputs = input_values(signature.arguments, self.inputs) if runs else []
            expected = expected_values(signature.results, self.expected_outputs)
        except TilegaugeError as error:
            raise TilegaugeError(f"{self.name}: {error}") from None
        declared = map(parse_type, signature.results or ())
        contractions = sorted(signature.contractions, key=lambda found: -found.calls * found.loops.flops)
        program = Program(
            self.source,
            function,
            tuple(TensorType(array.shape, dtype_of(array)) for array in inputs),
            tuple(TensorType(tuple(size or 0 for size in found[0]), found[1]) for found in declared if found),
            contractions[0].loops if contractions else None,
            sum(found.calls * found.loops.flops for found in contractions) or None,
            contractions[0].match if contractions else None,
            signature.kernels,
        )
        facts = {
            **self.fields(),
            "function": function,
            "inputs": "given" if self.inputs or not inputs else "made up",
            "checked_against": "expected output" if expected else "default build",
        }
        expect = partial(self._expect, signature)
        scalars = frozenset(index for index, text in enumerate(signature.arguments or ()) if is_scalar(text))
        case = Case(f"{facts['inputs']} inputs", tuple(inputs), tuple(map(expect, expected)) or None, scalars)
        data = [digest(array.shape, array.dtype.name, array.tobytes()) for array in (*inputs, *expected)]
        identity = digest(file_digest(self.source), function, data, self.rtol, self.atol)
        return Scenario(program, identity, facts, lambda: [case], expect=expect)

    def _expect(self, signature: Signature, values: Array) -> Expected:
        """Unless the user gave one, the tolerance follows from the accumulators' types and the sums' lengths."""
        roundoff = coarsest_roundoff(values, signature.results)
        variance = _UNCOUNTED_ROUNDINGS * roundoff**2 if roundoff < 1e-6 else roundoff**2
        for found in signature.contractions:
            variance += found.calls * found.loops.depth * found.loops.result.dtype.roundoff**2
        return Tolerance(self.rtol, self.atol).around(values, ROUNDING_MARGIN * math.sqrt(variance))
