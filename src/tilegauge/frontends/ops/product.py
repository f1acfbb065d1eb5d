"""What matmuls and convolutions have in common: types, quantization, epilogue, and the way to a scenario."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.digest import digest
from tilegauge.core.errors import one_of, suggestion
from tilegauge.frontends.ops.generated import Generated, described, has_onnx
from tilegauge.ir.loops import Loops, Operand, Quantization
from tilegauge.ir.program import Program, Weights
from tilegauge.ir.sizes import fixed
from tilegauge.ir.types import DTYPES, F32, I8, I32, DType, TensorType
from tilegauge.ir.writing.contraction import main_function, plain_source
from tilegauge.records.schema import ProblemFields

if TYPE_CHECKING:  # `--help` reads the fields, and must not wait for NumPy
    from tilegauge.frontends.scenario import Scenario

RESULT_DTYPES = {"f32": ("f32",), "f16": ("f16", "f32"), "bf16": ("bf16", "f32"), "i32": ("i32",)}
RESULT_DTYPES |= {"i8": ("i32", "i8"), "u8": ("i32", "u8")}
EPILOGUES = ("bias", "relu", "gelu", "requantize")
_BYTES = {"i8": range(-128, 128), "u8": range(256)}
_ZERO_POINTS = ("zero_point", "weight_zero_point", "result_zero_point")


@dataclass(frozen=True, kw_only=True)
class Product(Generated):
    result_dtype: str = described(
        "type of the result (default: i32 for bytes that are not requantized, else the dtype)", text=True
    )
    epilogue: str = described("bias, relu, gelu and requantize joined by +, or none (default)", "none", text=True)
    zero_point: int = described("of the left operand's bytes (default 0)", 0, low=-128, high=255, option=True)
    weight_zero_point: int = described(
        "of the weights' bytes, which are signed (default 0)", 0, low=-128, high=127, option=True
    )
    result_zero_point: int = described("of a requantized result (default 0)", 0, low=-128, high=255, option=True)
    constant_weights: int = described("1 if the right operand is a constant (default 0)", 0, low=0, high=1, option=True)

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

    def __post_init__(self) -> None:
        self._set("epilogue", self.epilogue or "none")
        if self.result_dtype == self.dtype == "u8" and not self.is_requantized:
            self._set("epilogue", "+".join([*self.steps, "requantize"]))
        self._default("result_dtype", self.dtype if self.is_requantized else RESULT_DTYPES.get(self.dtype, ("",))[0])
        self._check_numbers()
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
        loops = self.loops()
        operands = loops.lhs.with_padding_applied().type.elements + loops.rhs.type.elements
        return fixed(operands * (20 + 6 * loops.lhs.dtype.size_bytes) + loops.result.type.elements * 64)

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
        program = Program(
            source,
            "main",
            tuple(arguments),
            (returned,),
            loops,
            fixed(loops.flops) // loops.lhs.spread,
            weights=weights,
        )
        facts: ProblemFields = {**self.fields(), "checked_against": "reference"}
        peer = self._integer_peer if self.dtype in _BYTES and has_onnx() else self._float_peer
        return Scenario(program, digest(self.fields()), facts, self._cases, peer, gpu_peer=self._gpu_peer)

    def _cases(self) -> list[Case]:
        from tilegauge.frontends.ops.cases import cases_of

        return cases_of(self.loops(), self.shapes(), self.reference, bool(self.constant_weights))

    def _gpu_peer(self) -> Peer | None:
        from tilegauge.frontends.ops.cases import random_case

        loops = self.loops()
        return None if loops.quantization else self._torch_peer(random_case(loops, self.shapes(), self.reference))

    def _integer_peer(self) -> Peer:
        from tilegauge.frontends.ops.quantized_cases import peer_case

        return self._peer(peer_case(self.loops(), self.shapes(), self.reference))

    def _float_peer(self) -> Peer:
        """Vendor libraries for CPUs compute in f32, so that is the work that stands for the other floats."""
        from tilegauge.frontends.ops.cases import random_case

        self.check_peer()
        in_f32 = replace(self, dtype="f32", result_dtype="f32")
        peer = in_f32._peer(random_case(in_f32.loops(), in_f32.shapes(), in_f32.reference))
        label = peer.label if self.dtype == "f32" else f"{peer.label} f32"
        return replace(peer, label=label)
