"""What the ops whose source we write have in common: types, epilogue, and the way to a scenario."""

import operator
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, fields, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError, one_of, suggestion
from tilegauge.ir.contraction import main_function, plain_source
from tilegauge.ir.loops import Loops, Operand, Quantization
from tilegauge.ir.program import Program, Weights
from tilegauge.ir.types import DTYPES, F32, I8, I32, DType, TensorType
from tilegauge.records.schema import ProblemFields

if TYPE_CHECKING:  # `--help` reads the fields, and must not wait for NumPy
    from tilegauge.frontends.scenario import Scenario

RESULT_DTYPES = {"f32": ("f32",), "f16": ("f16", "f32"), "bf16": ("bf16", "f32"), "i32": ("i32",)}
RESULT_DTYPES |= {"i8": ("i32", "i8"), "u8": ("i32", "u8")}
EPILOGUES = ("bias", "relu", "gelu", "requantize")
_BYTES = {"i8": range(-128, 128), "u8": range(256)}
_ZERO_POINTS = ("zero_point", "weight_zero_point", "result_zero_point")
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
    result_dtype: str = described(
        "type of the result (default: i32 for bytes that are not requantized, else the dtype)", text=True
    )
    epilogue: str = described("bias, relu, gelu and requantize joined by +, or none (default)", "none", text=True)
    zero_point: int = described("of the left operand's bytes (default 0)", 0, low=-128, high=255)
    weight_zero_point: int = described("of the weights' bytes, which are signed (default 0)", 0, low=-128, high=127)
    result_zero_point: int = described("of a requantized result (default 0)", 0, low=-128, high=255)
    constant_weights: int = described("1 if the right operand is a constant (default 0)", 0, low=0, high=1)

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
        self._set("epilogue", self.epilogue or "none")
        if self.result_dtype == self.dtype == "u8" and not self.is_requantized:
            self._set("epilogue", "+".join([*self.steps, "requantize"]))
        self._default("result_dtype", self.dtype if self.is_requantized else RESULT_DTYPES.get(self.dtype, ("",))[0])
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
            form = "none, or bias, relu, gelu and requantize joined by +, each once"
            self._refuse(f"epilogue must be {form}; not {self.epilogue!r}{meant}")
        if "gelu" in self.steps and not self.operand_dtype.is_float:
            self._refuse(f"gelu needs a floating-point type, not {self.dtype}")
        self._check_quantization()
        self._set("name", self.name or self.own_name())

    def _check_quantization(self) -> None:
        given = [name for name in _ZERO_POINTS if getattr(self, name)]
        if self.dtype not in _BYTES and (given or self.is_requantized):
            self._refuse(f"{[*given, 'requantize'][0]} needs the dtype i8 or u8, not {self.dtype}")
        if self.is_requantized and (self.steps[-1] != "requantize" or self.result_dtype != self.dtype):
            self._refuse(f"requantize must be the epilogue's last step, and gives {self.dtype}")
        if not self.is_requantized and (self.result_zero_point or (given and self.result_dtype == "i8")):
            self._refuse("a result in bytes with zero points needs requantize in the epilogue")
        for name in ("zero_point", "result_zero_point"):
            if name in given:
                self._check_number(name, _BYTES[self.dtype].start, _BYTES[self.dtype].stop - 1)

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
        zero_points = "x".join(str(getattr(self, name)) for name in _ZERO_POINTS)
        marks = [f"z{zero_points}"] * (zero_points != "0x0x0") + ["const"] * bool(self.constant_weights)
        return "_".join([self.op, self._shape_name(), *types, *self.steps, *marks])

    @property
    def is_requantized(self) -> bool:
        return "requantize" in self.steps

    @property
    def operand_dtype(self) -> DType:
        """MLIR's integers have no sign."""
        return DTYPES[self.dtype.replace("u", "i")]

    @property
    def sum_dtype(self) -> DType:
        return I32 if self.is_requantized else DTYPES[self.result_dtype]

    @property
    def steps(self) -> tuple[str, ...]:
        return () if self.epilogue == "none" else tuple(self.epilogue.split("+"))

    def fields(self) -> ProblemFields:
        values = asdict(self)
        shared = {spec.name: values.pop(spec.name) for spec in fields(Generated)}
        # An option that is off is left out, so that such a problem is the same one in every release.
        for name in ("name", *(name for name in (*_ZERO_POINTS, "constant_weights") if not shared[name])):
            del shared[name]
        return cast(ProblemFields, {"op": self.op, **values, **shared})

    def loops(self) -> Loops:
        loops, channels = self._loops()
        bias = Operand.over(loops.result.dtype, loops.extents, channels) if "bias" in self.steps else None
        loops = replace(loops, bias=bias, epilogue=tuple(step for step in self.steps if step != "requantize"))
        zero_points = self.zero_point, self.weight_zero_point, self.result_zero_point
        if self.dtype != "u8" and not any(zero_points) and not self.is_requantized:
            return loops
        scales = Operand.over(F32, loops.extents, channels) if self.is_requantized else None
        return replace(loops, quantization=Quantization(self.dtype == "i8", *zero_points, scales))

    def memory_bytes(self) -> int:
        """Roughly the most that a check holds: float64 references here, and two cases in both processes."""
        loops = self.loops()
        operands = loops.lhs.with_padding_applied().type.elements + loops.rhs.type.elements
        return operands * (20 + 6 * loops.lhs.dtype.size_bytes) + loops.result.type.elements * 64

    def check_peer(self) -> None:
        if (self.peer_needs_onnx or self.loops().quantization) and not _has_onnx():
            self._refuse('its peer is ONNX Runtime; run `pip install onnx onnxruntime`, or install the "onnx" extra')

    def scenario(self) -> "Scenario":
        from tilegauge.frontends.ops.cases import constant_weights
        from tilegauge.frontends.scenario import Scenario

        loops = self.loops()
        lhs, rhs, result = self.shapes()
        arguments = [TensorType(lhs, loops.lhs.dtype), TensorType(rhs, loops.rhs.dtype)]
        vectors = [loops.bias, loops.quantization.scales if loops.quantization else None]
        arguments += [TensorType((vector.type.elements,), vector.dtype) for vector in vectors if vector]
        returned, weights = TensorType(result, I8 if self.is_requantized else loops.result.dtype), None
        if self.constant_weights:
            weights = Weights(arguments.pop(1), constant_weights(loops, self.shapes()).tobytes())
        source = plain_source(main_function(arguments, weights), loops, returned, self._named_op())
        program = Program(source, "main", tuple(arguments), (returned,), loops, loops.flops, weights=weights)
        facts: ProblemFields = {**self.fields(), "checked_against": "reference"}
        peer = self._integer_peer if self.dtype in _BYTES and _has_onnx() else self._float_peer
        return Scenario(program, digest(self.fields()), facts, self._cases, peer)

    def _cases(self) -> list[Case]:
        from tilegauge.frontends.ops.cases import cases_of

        return cases_of(self.loops(), self.shapes(), self.reference, bool(self.constant_weights))

    def _integer_peer(self) -> Peer:
        from tilegauge.frontends.ops.quantized_cases import peer_case

        return self._peer(peer_case(self.loops(), self.shapes(), self.reference))

    def _float_peer(self) -> Peer:
        """Vendor libraries for CPUs compute in f32, so that is the work that stands for the other floats."""
        from tilegauge.frontends.ops.cases import random_case

        twin = replace(self, dtype="f32", result_dtype="f32")
        peer = twin._peer(random_case(twin.loops(), twin.shapes(), twin.reference))
        label = peer.label if self.dtype == "f32" else f"{peer.label} f32"
        return replace(peer, label=label)


def _has_onnx() -> bool:
    return bool(find_spec("onnx") and find_spec("onnxruntime"))
