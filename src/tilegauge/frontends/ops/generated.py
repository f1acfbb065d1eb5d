"""What the ops whose source we write have in common: fields that check themselves, and a name made of them."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

from tilegauge.core.cases import Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.records.schema import ProblemFields

if TYPE_CHECKING:  # `--help` reads the fields, and must not wait for NumPy
    from tilegauge.frontends.scenario import Scenario

LARGEST_SIZE = 2**31 - 1


def described(help: str, default: Any = None, **metadata: Any) -> Any:
    """A field with a default. Its help text and bounds serve the flag, the CSV column and the check.

    One that is an `option` is left out of a row while it is 0, so that such a problem is the same in every release.
    """
    return field(default=default, metadata={"help": help, **metadata})


def required(help: str) -> Any:
    return field(metadata={"help": help})


def has_onnx() -> bool:
    return bool(find_spec("onnx") and find_spec("onnxruntime"))


@dataclass(frozen=True, kw_only=True)
class Generated(ABC):
    """A field left at None takes a value that follows from the others."""

    op: ClassVar[str]

    name: str = described("the problem's name (default: made from its fields)", text=True)
    dtype: str = described("type of the operands: f32 (default), f16, bf16, i8, u8 or i32", "f32", text=True)

    @abstractmethod
    def own_name(self) -> str: ...

    @abstractmethod
    def scenario(self) -> "Scenario": ...

    @abstractmethod
    def memory_bytes(self) -> int:
        """Roughly the most that a check holds: float64 references here, and two cases in both processes."""

    @abstractmethod
    def _shape_name(self) -> str: ...

    @abstractmethod
    def _peer(self, case: Case) -> Peer: ...

    @abstractmethod
    def _torch_peer(self, case: Case) -> Peer | None:
        """The op on a GPU, on the case's own inputs; None if PyTorch lacks it for these types."""

    @property
    def peer_needs_onnx(self) -> bool:
        return True

    def check_peer(self) -> None:
        if self.peer_needs_onnx and not has_onnx():
            self._refuse('its peer is ONNX Runtime; run `pip install onnx onnxruntime`, or install the "onnx" extra')

    def fields(self) -> ProblemFields:
        """The sizes come first."""
        specs = sorted(fields(self)[1:], key=lambda spec: spec.name in ("dtype", "result_dtype", "epilogue"))
        values = {
            spec.name: getattr(self, spec.name)
            for spec in specs
            if getattr(self, spec.name) or not spec.metadata.get("option")
        }
        return cast(ProblemFields, {"op": self.op, **values})

    def _check_numbers(self) -> None:
        for spec in fields(self):
            if not spec.metadata.get("text"):
                self._check_number(spec.name, spec.metadata.get("low", 1), spec.metadata.get("high", LARGEST_SIZE))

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
