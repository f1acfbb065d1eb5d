"""What the generated ops that are no product have in common: float arguments, and a reference in float64."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.errors import one_of
from tilegauge.frontends.ops.generated import Generated
from tilegauge.ir.program import Program
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import DTYPES, TensorType
from tilegauge.ir.writing.emit import Function, Value
from tilegauge.records.schema import ProblemFields

if TYPE_CHECKING:
    from tilegauge.frontends.scenario import Scenario


@dataclass(frozen=True, kw_only=True)
class FloatOp(Generated):
    """An op on floats, whose result has the type of its first argument."""

    dtypes: ClassVar[tuple[str, ...]] = ("f32", "f16", "bf16")
    # The first argument of one case is so many times as large, which an exponential taken too early cannot stand.
    harsh_scale: ClassVar[float] = 32

    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of the arguments."""

    @property
    @abstractmethod
    def flops(self) -> int: ...

    @property
    @abstractmethod
    def _sum_length(self) -> int:
        """How many terms are added up on the way to one result."""

    @abstractmethod
    def _write(self, fn: Function) -> Value: ...

    @abstractmethod
    def reference(self, *inputs: Array) -> Array: ...

    def __post_init__(self) -> None:
        self._check_numbers()
        if self.dtype not in self.dtypes:
            self._refuse(f"dtype must be {one_of(self.dtype, self.dtypes)}")
        self._set("name", self.name or self.own_name())

    def own_name(self) -> str:
        return f"{self.op}_{self._shape_name()}_{self.dtype}"

    @property
    def _types(self) -> tuple[TensorType, ...]:
        return tuple(TensorType(shape, DTYPES[self.dtype]) for shape in self.shapes())

    def memory_bytes(self) -> int:
        return 96 * sum(fixed(type.elements) for type in self._types)

    def scenario(self) -> "Scenario":
        from tilegauge.frontends.scenario import Scenario

        fn = Function(self._types)
        program = Program(fn.text(self._write(fn)), "main", self._types, self._types[:1], None, self.flops)
        facts: ProblemFields = {**self.fields(), "checked_against": "reference"}
        return Scenario(program, digest(self.fields()), facts, self._cases, self._float_peer, gpu_peer=self._gpu_peer)

    def _cases(self) -> list[Case]:
        return [self._case("large values", self.harsh_scale), self._case("random values", 1)]

    def _case(self, name: str, scale: float) -> Case:
        import numpy as np

        from tilegauge.frontends.tolerance import Tolerance

        rng, dtype = np.random.default_rng(0), DTYPES[self.dtype]
        arrays = [rng.standard_normal(shape, np.float32) for shape in self.shapes()]
        inputs = [array.astype(dtype.numpy) for array in (scale * arrays[0], *arrays[1:])]
        answer = self.reference(*(array.astype(float) for array in inputs)).astype(np.float32)
        # An error in an exponent grows with that exponent's size.
        variance = (self._sum_length + 16 * scale**2) * dtype.roundoff**2
        tolerance = Tolerance(roundoff=dtype.roundoff, has_model_bound=False, reduction_variance=variance)
        return Case(name, tuple(inputs), (tolerance.around(answer),))

    def _gpu_peer(self) -> Peer | None:
        return self._torch_peer(self._case("random values", 1))

    def _float_peer(self) -> Peer:
        self.check_peer()
        in_f32 = replace(self, dtype="f32")
        peer = in_f32._peer(in_f32._case("random values", 1))
        return peer if self.dtype == "f32" else replace(peer, label=f"{peer.label} f32")
