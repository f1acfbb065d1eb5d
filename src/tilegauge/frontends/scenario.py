"""The calls that matter: what `tune`, `profile`, `compare` and `check` run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilegauge.compiler.outline import Signature
from tilegauge.core.cases import Case, Peer
from tilegauge.core.pace import KERNEL, Pace
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.importer import Node
from tilegauge.frontends.open_sizes import Axis
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.ir.program import Program
from tilegauge.ir.reading.usage import Usage
from tilegauge.ir.types import F32
from tilegauge.records.schema import ProblemFields
from tilegauge.runtime.backend import Callee, Executable, ParameterFile

# Of an output's norm, with products in bf16. One contraction is off by about 0.2%, and a deep network by up to 2%.
_KERNEL_NORM, _MODEL_NORM = 0.01, 0.05


@dataclass(frozen=True)
class Scenario:
    """A problem made ready to be compiled and checked. Its data is made on demand, since it is large."""

    program: Program
    identity: str  # changes with whatever changes the work or its check, but not with the name
    facts: ProblemFields  # goes into each of the problem's rows
    cases: Callable[[], Sequence[Case]]  # all are checked
    peer: Callable[[], Peer] | None = None  # a vendor library, for a generated op
    tolerance: Tolerance = field(default_factory=Tolerance)  # around answers that the cases do not bring
    usage: Usage | None = None  # None where the source is not at hand
    pace: Pace = KERNEL
    framework: Peer | None = None  # an imported model's own runtime, which is its reference and its peer
    nodes: Mapping[str, Node] | None = None  # of an imported model
    parameters: tuple[ParameterFile, ...] = ()
    fed_back: tuple[tuple[int, int], ...] = ()  # pairs of an output and the input that it becomes; not a decoder's
    open_axes: tuple[Axis, ...] = ()
    decoder: Decoder | None = None  # where the cache of one has an open length
    device_io: bool = True  # otherwise each call copies its inputs to the device, and its outputs back
    signature: Signature = field(default_factory=Signature)  # of a file's function, as it is declared
    gpu_peer: Callable[[], Peer | None] = lambda: None  # a generated op in PyTorch, if that has it
    changed_inputs: tuple[int, ...] = ()  # positions of the inputs that a call writes to
    untimed_fed_back: tuple[tuple[int, int], ...] = ()  # further pairs, of open sizes, which only a check feeds back
    has_state: bool = False  # a call leaves something for the next
    call_error: float = 0.0  # see `Mlir`

    @property
    def is_random(self) -> bool:
        return self.facts.get("inputs") == "made up"

    @property
    def may_be_quantized(self) -> bool:
        """Whether it is a framework's model that may be quantized. One in integers throughout rounds no float."""
        takes_bytes = any(not type.dtype.roundoff and 8 <= type.dtype.bits <= 16 for type in self.program.arguments)
        return bool(self.framework) and (self.tolerance.is_quantized or takes_bytes)

    @property
    def may_have_layers(self) -> bool:
        """Whether it may be checked in a copy that is cut, where it is quantized or where its floats jump."""
        return self.may_be_quantized or bool(self.framework and self.framework.before_jumps)

    @property
    def all_fed_back(self) -> tuple[tuple[int, int], ...]:
        """Every pair of an output and the input that it becomes, whether or not that is timed."""
        return (*self.fed_back, *self.untimed_fed_back, *(self.decoder.cache if self.decoder else ()))

    def timed(self, cases: Sequence[Case]) -> Sequence[Case]:
        """A file's cases say whether they are timed. Of a generated op's the last is, and the others only check."""
        return [case for case in cases if not case.only_checks] if "inputs" in self.facts else cases[-1:]

    def callee(self, executable: Executable) -> Callee:
        callee = Callee(executable, self.parameters, self.fed_back, self.device_io, self.pace)
        in_session = bool(self.decoder) and self.device_io
        return replace(callee, changed_inputs=self.changed_inputs, has_state=self.has_state, in_session=in_session)


def in_bf16(scenario: Scenario) -> Scenario:
    """Returns the scenario with bounds that allow for products in bf16, unless the user has set the bounds."""
    is_generated = isinstance(scenario.program.source, str)
    if scenario.tolerance.is_given or (is_generated and scenario.program.arguments[0].dtype != F32):
        return scenario
    norm = _KERNEL_NORM if is_generated else _MODEL_NORM

    def loosened(case: Case) -> Case:
        """An answer that must be met exactly stays so."""
        expected = [
            replace(one, norm=max(one.norm, norm)) if np.any(one.tolerance) else one for one in case.expected or ()
        ]
        return replace(case, expected=tuple(expected) or None)

    return replace(
        scenario, cases=lambda: list(map(loosened, scenario.cases())), tolerance=replace(scenario.tolerance, norm=norm)
    )
