"""What the ops whose source we write have in common: types, epilogue, and the way to a scenario."""

import operator
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError, one_of, suggestion
from tilegauge.ir.contraction import plain_source
from tilegauge.ir.loops import Loops, Operand
from tilegauge.ir.program import Program
from tilegauge.ir.types import DTYPES, TensorType
from tilegauge.records.schema import ProblemFields

if TYPE_CHECKING:  # `--help` reads the fields, and must not wait for NumPy
    from tilegauge.frontends.scenario import Scenario

RESULT_DTYPES = {"f32": ("f32",), "f16": ("f16", "f32"), "bf16": ("bf16", "f32"), "i8": ("i32", "i8"), "i32": ("i32",)}
EPILOGUES = ("bias", "relu", "gelu")
LARGEST_SIZE = 2**31 - 1


def described(help: str, default: Any = None, **metadata: Any) -> Any:
    """A field with a default. Its help text and bounds serve the flag, the CSV column and the check."""
    return field(default=default, metadata={"help": help, **metadata})


def required(help: str) -> Any:
    return field(metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Generated(ABC):
    """A field left at None takes a value that follows from the others."""

    op: ClassVar[str]

    name: str = described("the problem's name (default: made from its fields)", text=True)
    dtype: str = described(f"type of the operands: {', '.join(RESULT_DTYPES)} (default f32)", "f32", text=True)
    result_dtype: str = described("type of the sums and the result (default: i32 for i8, else the dtype)", text=True)
    epilogue: str = described("bias, relu and gelu joined by +, or none (default)", "none", text=True)

    @abstractmethod
    def _shape_name(self) -> str: ...

    @abstractmethod
    def shapes(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The shapes of the two operands and the result, as `main` takes and returns them."""

    @abstractmethod
    def _loops(self) -> tuple[Loops, tuple[str, ...]]:
        """The loops of the contraction alone, and those along which a bias runs."""

    @abstractmethod
    def _named_op(self) -> str | None:
        """The linalg op that has these loops, with its attributes."""

    @abstractmethod
    def reference(self, lhs: Array, rhs: Array) -> Array:
        """The contraction in float64, by means that share nothing with the loops."""

    @abstractmethod
    def _peer(self, case: Case) -> Peer: ...

    @property
    def peer_needs_onnx(self) -> bool:
        return True

    def __post_init__(self) -> None:
        self._default("result_dtype", RESULT_DTYPES.get(self.dtype, ("",))[0])
        self._set("epilogue", self.epilogue or "none")
        for spec in fields(self):
            if not spec.metadata.get("text"):
                self._check_number(spec.name, spec.metadata.get("low", 1), spec.metadata.get("high", LARGEST_SIZE))
        if self.dtype not in RESULT_DTYPES:
            self._refuse(f"dtype must be {one_of(self.dtype, RESULT_DTYPES)}")
        if self.result_dtype not in RESULT_DTYPES[self.dtype]:
            allowed = " or ".join(RESULT_DTYPES[self.dtype])
            self._refuse(f"the result_dtype of {self.dtype} must be {allowed}, not {self.result_dtype!r}")
        if not set(self.steps) <= set(EPILOGUES) or len(set(self.steps)) < len(self.steps):
            meant = next((suggestion(step, EPILOGUES) for step in self.steps if step not in EPILOGUES), "")
            form = "none, or bias, relu and gelu joined by +, each once"
            self._refuse(f"epilogue must be {form}; not {self.epilogue!r}{meant}")
        if "gelu" in self.steps and not DTYPES[self.dtype].is_float:
            self._refuse(f"gelu needs a floating-point type, not {self.dtype}")
        self._set("name", self.name or self.own_name())

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _default(self, name: str, value: Any) -> None:
        if getattr(self, name) is None:
            self._set(name, value)

    def _check_number(self, name: str, low: int, high: int) -> None:
        value = getattr(self, name)
        try:
            self._set(name, int(operator.index(value)))
        except TypeError:
            self._refuse(f"{name} must be a whole number, not {value!r}")
        if not low <= value <= high:
            self._refuse(f"{name} must be {f'at least {low}' if value < low else f'at most {high}'}, not {value}")

    def _refuse(self, reason: str) -> NoReturn:
        raise TilegaugeError(f"{self.name or self.own_name()}: {reason}")

    def own_name(self) -> str:
        types = dict.fromkeys(name for name in (self.dtype, self.result_dtype) if name)
        return "_".join([self.op, self._shape_name(), *types, *self.steps])

    @property
    def steps(self) -> tuple[str, ...]:
        return () if self.epilogue == "none" else tuple(self.epilogue.split("+"))

    def fields(self) -> ProblemFields:
        values = asdict(self)
        shared = {spec.name: values.pop(spec.name) for spec in fields(Generated)}
        del shared["name"]
        return cast(ProblemFields, {"op": self.op, **values, **shared})

    def loops(self) -> Loops:
        loops, channels = self._loops()
        bias = Operand.over(loops.result.dtype, loops.extents, channels) if "bias" in self.steps else None
        return replace(loops, bias=bias, epilogue=self.steps)

    def memory_bytes(self) -> int:
        """Roughly the most that a check holds: float64 references here, and two cases in both processes."""
        loops = self.loops()
        operands = loops.lhs.with_padding_applied().type.elements + loops.rhs.type.elements
        return operands * (20 + 6 * loops.lhs.dtype.size_bytes) + loops.result.type.elements * 64

    def check_peer(self) -> None:
        if self.peer_needs_onnx and not (find_spec("onnx") and find_spec("onnxruntime")):
            self._refuse('its peer is ONNX Runtime; run `pip install onnx onnxruntime`, or install the "onnx" extra')

    def scenario(self) -> "Scenario":
        from tilegauge.frontends.scenario import Scenario

        loops = self.loops()
        lhs, rhs, result = self.shapes()
        arguments = [TensorType(lhs, loops.lhs.dtype), TensorType(rhs, loops.rhs.dtype)]
        if loops.bias:
            arguments.append(TensorType((loops.bias.type.elements,), loops.bias.dtype))
        returned = TensorType(result, loops.result.dtype)
        source = plain_source(loops, arguments, returned, self._named_op())
        program = Program(source, "main", tuple(arguments), (returned,), loops, loops.flops)
        facts: ProblemFields = {**self.fields(), "checked_against": "reference"}
        return Scenario(program, digest(self.fields()), facts, self._cases, self._float_peer)

    def _cases(self) -> list[Case]:
        from tilegauge.frontends.ops.cases import exact_case, random_case

        return [make(self.loops(), self.shapes(), self.reference) for make in (exact_case, random_case)]

    def _float_peer(self) -> Peer:
        """Vendor libraries for CPUs compute in f32, so that is the work that stands for every type."""
        from tilegauge.frontends.ops.cases import random_case

        twin = replace(self, dtype="f32", result_dtype="f32")
        peer = twin._peer(random_case(twin.loops(), twin.shapes(), twin.reference))
        label = peer.label if self.dtype == "f32" else f"{peer.label} f32"
        return replace(peer, label=label)
