"""Tries the changes that a kernel's causes point to, on that kernel alone, and checks and times each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilegauge.api.extract import extract
from tilegauge.api.options import ExtractOptions, ProfileOptions
from tilegauge.api.profiling.subject import Subject
from tilegauge.causes.module_code import read_code
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.recipe import SOURCES
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import write_whole
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.ir.editing.dispatch_function import dispatch_function
from tilegauge.ir.reading.dispatch import DispatchOp
from tilegauge.measure.executor import LocalExecutor
from tilegauge.measure.rows import rounded
from tilegauge.measure.timing import Timing, until_steady
from tilegauge.measure.verifier import Verdict, plain_build
from tilegauge.records.causes import CauseKind, Remedy
from tilegauge.records.schema import DispatchRow
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.targets.cpu.cross_flags import CPU_FLAG
from tilegauge.targets.plans import Plan, PlanSpace, if_in_force
from tilegauge.targets.space import Config
from tilegauge.targets.stock import FLAGS
from tilegauge.tuning.session import Session, open_session

_OF_WORKGROUPS: frozenset[CauseKind] = frozenset(["few_workgroups", "small_workgroups", "uneven_workers", "memory"])
_TILINGS, _REWRITES = 3, 2  # that are tried, of the likeliest
_FAR_FROM_ROOF_PERCENT = 70  # a kernel below it gets remedies even if no cause was found


@dataclass(frozen=True)
class _FlagRemedy:
    description: str
    flags: Sequence[str]
    causes: Sequence[CauseKind]
    changes_rounding: bool = False  # by its nature, even if some inputs do not show it
    suits: Callable[[DispatchOp], bool] = lambda op: True  # the kernel must have such an op


_FLAG_REMEDIES = (
    _FlagRemedy(
        "Let sums be reassociated",
        ["--iree-llvmcpu-reassociate-fp-reductions"],
        ["scalar", "dependence", "shuffles"],
        changes_rounding=True,
    ),
    _FlagRemedy(
        "Take maxima and minima that do not pass NaN on",
        ["--iree-llvmcpu-use-fast-min-max-ops"],
        ["scalar", "dependence", "library_calls"],
    ),
    _FlagRemedy("Compile for this CPU", [f"{CPU_FLAG}=host"], ["narrow_vectors", "library_calls", "conversions"]),
    _FlagRemedy(
        "Let LLVM vectorize what IREE left scalar",
        ["--iree-llvmcpu-loop-vectorization", "--iree-llvmcpu-slp-vectorization"],
        ["scalar", "narrow_vectors", "gathers", "bookkeeping"],
    ),
    _FlagRemedy("Peel the ragged ends off the loops", ["--iree-llvmcpu-vector-pproc-strategy=peel"], ["masks"]),
    _FlagRemedy(
        "Pack the operands, by data tiling",
        FLAGS["data_tiling"],
        ["scalar", "narrow_vectors", "dependence", "spills", "shuffles", "gathers", "conversions", "masks", "memory"],
        suits=lambda op: op.is_contraction and not op.slides,
    ),
    _FlagRemedy(
        "Pack the operands, and use IREE's micro-kernels",
        [*FLAGS["data_tiling"], *FLAGS["ukernels"]],
        ["scalar", "spills", "shuffles", "conversions"],
        suits=lambda op: op.is_contraction and not op.slides,
    ),
    _FlagRemedy(
        "Make the convolution a data-tiled matmul",
        [*FLAGS["data_tiling"], *FLAGS["im2col"]],
        ["scalar", "narrow_vectors", "spills", "shuffles", "gathers", "bookkeeping", "memory"],
        suits=lambda op: op.is_contraction and op.slides,
    ),
    _FlagRemedy(
        "Split the reduction among workgroups",
        ["--iree-dispatch-creation-enable-split-reduction"],
        ["few_workgroups"],
        changes_rounding=True,
    ),
    _FlagRemedy(
        "Make smaller workgroups", ["--iree-llvmcpu-distribution-size=16"], ["few_workgroups", "uneven_workers"]
    ),
    _FlagRemedy("Make larger workgroups", ["--iree-llvmcpu-distribution-size=256"], ["small_workgroups"]),
)


@dataclass(frozen=True)
class _Candidate:
    description: str
    build: Build
    flags: Sequence[str] = ()
    changes_rounding: bool = False
    plan: Plan | None = None  # of a tiling or a rewrite


def add_remedies(kernel: DispatchRow, subject: Subject, model: Mlir, options: ProfileOptions) -> None:
    """Adds the remedies, the fastest first, or the reason why there are none."""
    kernel["remedies"] = []
    is_far_from_roof = kernel.get("roof_percent", 100) < _FAR_FROM_ROOF_PERCENT
    if not (subject.module.binary and subject.module.build):
        kernel["remedies_reason"] = (
            "A remedy is another compile, so it needs a source file, not what was built from it."
        )
    elif not subject.settings.on_cpu:
        kernel["remedies_reason"] = "Remedies are tried on CPUs; `tune` searches a GPU kernel's tiles."
    elif not (kernel.get("causes") or is_far_from_roof):
        kernel["remedies_reason"] = "No cause points to one."
    else:
        subject.report("trying remedies", 0.95)
        try:
            with TemporaryDirectory() as scratch, open_session(subject.settings) as session:
                alone = _cut_out(subject.module.binary, kernel["name"], model, options, Path(scratch))
                kernel["remedies"] = _Trial(session, alone).remedies({one["kind"] for one in kernel.get("causes", ())})
        except (TilegaugeError, WorkerLost) as error:
            kernel["remedies_reason"] = f"The kernel cannot be run alone: {error}."
        if not (kernel["remedies"] or "remedies_reason" in kernel):
            kernel["remedies_reason"] = "No flag, tiling or rewrite that its causes point to changes its code."


def _cut_out(binary: Binary, name: str, model: Mlir, options: ProfileOptions, scratch: Path) -> Mlir:
    """Writes the kernel as a program: in linalg where that can be done, and else as the dispatch that it is."""
    if source := dispatch_function(binary.ir("flow"), name):
        write_whole(scratch / SOURCES[0], source)
    else:
        own: dict[str, Any] = {key: value for key, value in options.items() if key in ExtractOptions.__annotations__}
        extract(model.path, kernel=name, output=scratch, **own)
    return Mlir(scratch / SOURCES[0], name=name)


def _identity(binary: Binary) -> str:
    """Some flags change a module and leave its kernels as they were."""
    return "".join(code.assembly() for code in read_code(binary.path).values()) or binary.fingerprint


class _Trial:
    """The builds of one kernel alone. Each is held to its default build's answers, and timed beside that build."""

    def __init__(self, session: Session, kernel: Mlir) -> None:
        scenario = session.scenario(kernel)
        if isinstance(scenario, Failure):
            raise TilegaugeError(scenario.reason)
        space = session.space(scenario)
        assert isinstance(space, PlanSpace)
        self._session, self._scenario, self._space = session, scenario, space
        self._verifier = session.executor.verifier(scenario)
        self._build, timeout_s = space.build(space.stock()[0]), session.settings.timeout_s
        self._default = self._verifier.judge(self._build, session.compile(self._build), timeout_s, is_default=True)
        if not self._default.binary:
            raise TilegaugeError(self._default.reason)
        self._binary = self._default.binary

    def remedies(self, causes: set[CauseKind]) -> list[Remedy]:
        """Without a cause, it tries what changes the way through memory: packing, tiles and rewrites."""
        verifier, causes = self._verifier, causes or {"memory"}
        verdicts = self._judged([*self._flagged(causes), *self._tiled(causes), *self._rewritten()])
        default = verifier.timing(self._default)
        timings = {candidate: verifier.timing(verdict) for candidate, verdict in verdicts.items() if verdict.binary}
        verifier.race([default, *timings.values()], until_steady([default]), self._session.settings.timeout_s)
        if default.failure:
            raise TilegaugeError(default.failure.reason)
        remedies = [self._remedy(one, verdict, timings.get(one), default) for one, verdict in verdicts.items()]
        return sorted(remedies, key=lambda remedy: -(remedy["speedup"] or 0))

    def _judged(self, candidates: Sequence[_Candidate]) -> dict[_Candidate, Verdict]:
        """Compiles and checks them. One that comes out as the default's code, or as an earlier one's, is left out."""
        compiled = self._session.compile_all([candidate.build for candidate in candidates])
        verdicts, seen = {}, {_identity(self._binary)}
        for candidate in candidates:
            binary = compiled[candidate.build]
            if candidate.plan:
                binary = if_in_force(self._space, candidate.plan, binary)
            if isinstance(binary, Binary):
                if (identity := _identity(binary)) in seen:
                    continue
                seen.add(identity)
            verdicts[candidate] = self._verifier.judge(candidate.build, binary, self._session.settings.timeout_s)
        return verdicts

    def _remedy(self, candidate: _Candidate, verdict: Verdict, timing: Timing | None, default: Timing) -> Remedy:
        outcome = timing.failure if timing and timing.failure else verdict
        remedy: Remedy = {
            "description": candidate.description,
            "flags": list(candidate.flags),
            "status": outcome.status,
            "speedup": None,
            "changes_rounding": candidate.changes_rounding,
        }
        if outcome.reason:
            remedy["reason"] = outcome.reason
        if timing and verdict.binary and not timing.failure:
            remedy["speedup"], remedy["speedup_low"], remedy["speedup_high"] = rounded(timing.speed_against(default))
            remedy["changes_rounding"] |= self._bits(verdict.binary) != self._bits(self._binary)
        return remedy

    def _bits(self, binary: Binary) -> list[bytes]:
        """Returns the outputs of the timed case."""
        session, scenario = self._session, self._scenario
        assert isinstance(session.executor, LocalExecutor)
        case = scenario.timed(self._verifier.cases)[0]
        with hostlock.busy():
            outputs = session.executor.runner.outputs(scenario.callee(binary), case, session.settings.timeout_s)
        return [output.tobytes() for output in outputs]

    def _flagged(self, causes: set[CauseKind]) -> Iterator[_Candidate]:
        if plain := plain_build(self._build, self._session.settings):
            own = [flag for flag in self._build.flags if flag not in plain.flags]
            yield _Candidate(f"Leave out {' '.join(own)}", plain)
        ops = [op for dispatch in self._binary.dispatches.values() for op in dispatch.ops]
        for remedy in _FLAG_REMEDIES:
            if causes.intersection(remedy.causes) and any(map(remedy.suits, ops)):
                names = {flag.partition("=")[0] for flag in remedy.flags}
                kept = [flag for flag in self._build.flags if flag.partition("=")[0] not in names]
                build = replace(self._build, flags=(*kept, *remedy.flags))
                yield _Candidate(remedy.description, build, tuple(remedy.flags), remedy.changes_rounding)

    def _tiled(self, causes: set[CauseKind]) -> Iterator[_Candidate]:
        self._space.discover(self._binary)
        for rule, choices in self._space.schedules.items():
            seeds = [seed for seed in choices.seeds() if seed.vector][:_TILINGS]
            if causes & _OF_WORKGROUPS:
                seeds += [seed for seed in choices.seeds() if not seed.vector]  # these change only the workgroups
            for seed in seeds:
                yield self._planned(f"Tile it as {seed}", rule, seed)

    def _rewritten(self) -> Iterator[_Candidate]:
        for rule, choices in self._space.rewrites.items():
            for seed in choices.seeds()[:_REWRITES]:
                yield self._planned(f"Rewrite it as {seed}", rule, seed)

    def _planned(self, description: str, rule: str, config: Config) -> _Candidate:
        plan = Plan.of({rule: config})
        return _Candidate(description, self._space.build(plan), plan=plan)
