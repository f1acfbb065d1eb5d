"""What a run holds open: the compiler, the worker and the trial store."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack, cast

from tilegauge.compiler.build import Binary, Build, Failure, Outcomes, Poll
from tilegauge.compiler.cache import STORE, BuildCache, using
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.exchange import readable_by
from tilegauge.compiler.install import Toolchain, find_toolchain, runtime_version
from tilegauge.compiler.outline import Signature, outline
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError, TilegaugeWarning
from tilegauge.core.machine import Machine, last_cache_bytes
from tilegauge.core.settings import Settings
from tilegauge.core.version import VERSION
from tilegauge.frontends.file_scenario import file_scenario
from tilegauge.frontends.imported import COPIES_TO_TUNE, import_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.model_scenario import as_model, at_any_sizes, is_one_kernel
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario, in_bf16
from tilegauge.ir.ops import Op, UnreadableIr
from tilegauge.measure.ahead import CompilesAhead
from tilegauge.measure.executor import Executor, LocalExecutor
from tilegauge.records.result import Interrupted, Result
from tilegauge.records.schema import BaseRow, MachineRecord, SettingsRecord
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.board import connected, machine_of
from tilegauge.runtime.cluster import Cluster
from tilegauge.runtime.runner import Runner
from tilegauge.targets.registry import TARGETS
from tilegauge.targets.space import Space
from tilegauge.targets.target import Host, Target, TargetKind
from tilegauge.tuning.store import TrialStore

R = TypeVar("R", bound=BaseRow)


@dataclass(frozen=True)
class Session:
    settings: Settings
    machine: MachineRecord
    target: Target
    compiler: Compiler
    executor: Executor
    store: TrialStore
    cluster: Cluster | None = None

    @property
    def kind(self) -> TargetKind[Any]:
        return TARGETS[self.settings.target]

    def scenario(self, problem: Problem, runs: bool = True, as_kernel: bool = False) -> Scenario | Failure:
        """A file that holds more than one contraction of its arguments is a whole model, unless `as_kernel` is set.

        With `runs` false the inputs need not be known.
        """
        if not isinstance(problem, Mlir):
            return self._in_precision(problem.scenario())
        if (self.settings.launches or 1) > 1:
            raise TilegaugeError(f"{problem.name}: --launches is for generated problems; yours may add to its output")
        imported = import_file(problem, self.settings, COPIES_TO_TUNE)
        reader = self._with_flags(imported.flags)._reader()
        functions: Mapping[str, Signature] | Failure = imported.declared
        if not imported.graph:
            try:
                functions = reader._outline(imported.source)
            except UnreadableIr:
                functions = reader.with_toolchain(find_toolchain())._outline(imported.source)
        if isinstance(functions, Failure):
            return functions
        linalg = reader.linalg(imported.source, ()) if runs else None
        if isinstance(linalg, Failure):
            return imported.diagnosed(linalg, self.settings)
        scenario = self._in_precision(file_scenario(imported, functions, linalg, runs))
        if as_kernel or not (linalg and self.kind.plan_space) or is_one_kernel(scenario):
            return scenario
        return at_any_sizes(as_model(scenario), linalg)

    def _in_precision(self, scenario: Scenario) -> Scenario:
        return in_bf16(scenario) if self.settings.precision == "bf16" else scenario

    def _outline(self, source: Path) -> Mapping[str, Signature] | Failure:
        toolchain, cache = self.compiler.toolchain, self.compiler.cache
        with cache.scratch() as scratch, hostlock.busy():
            readable = readable_by(toolchain, source, cache.root)
            return outline(toolchain, readable, self.target.flags, scratch, self.settings.timeout_s)

    def _with_flags(self, flags: Sequence[str]) -> Self:
        return replace(self, target=replace(self.target, flags=(*self.target.flags, *flags)))

    def _reader(self) -> Self:
        """Returns a session whose compiler's IR we can read. Signatures and loops are the same on any target."""
        if not self.kind.has_own_compiler:
            return self
        flags = ("--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host")
        return replace(self.with_toolchain(find_toolchain()), target=Target(flags, "host"))

    def with_toolchain(self, toolchain: Toolchain) -> Self:
        """Returns a session in which another IREE compiles."""
        compiler = Compiler(toolchain, self.compiler.cache, self.machine.get("arch_features", ""), self.compiler.jobs)
        return replace(self, compiler=compiler, executor=replace(self.executor, compiler=compiler))

    def compile_all(self, builds: Sequence[Build], on_poll: Poll = lambda: None) -> Outcomes:
        return self.executor.compile(builds, self.settings.timeout_s, on_poll=on_poll)

    def compile(self, build: Build, on_poll: Poll = lambda: None) -> Binary | Failure:
        return self.compile_all([build], on_poll)[build]

    def linalg(self, source: Path, flags: Sequence[str]) -> Op | Failure:
        """Compiles a file as far as `abi`. Its builds resume from that stage, so its import to linalg is done once."""
        binary = self.compile(Build(source, (*self.target.flags, *flags), stop_at="abi"))
        return binary.ir("abi") if isinstance(binary, Binary) else binary

    def space(self, scenario: Scenario) -> Space:
        program, kind = replace(scenario.program, precision=self.settings.precision), self.kind
        target = self._with_flags(program.flags).target
        if usual := target.launches(program):
            launches = self.settings.launches or (usual if isinstance(program.source, str) else 1)
            program = replace(program, launches=launches, overhead_launches=1 if launches > 1 else usual)
        else:
            program = replace(program, launches=self.settings.launches or 1)
        if kind.plan_space and isinstance(program.source, Path):
            linalg = self.linalg(program.source, program.flags)
            space = kind.plan_space if scenario.pace.by_dispatch else kind.file_space or kind.plan_space
            return space(target, program, None if isinstance(linalg, Failure) else linalg)
        return kind.space(target, program)

    def scope(self, verb: str, scenario: Scenario, *options: object) -> str:
        """Names a problem's part of the trial store."""
        toolchain = self.compiler.toolchain.identity
        return digest(verb, scenario.identity, self.machine, toolchain, recorded_settings(self.settings), options)

    def collect(self, kind: str, rows: Iterable[R], **options: Unpack[SettingsRecord]) -> Result[R]:
        """Gathers the rows into a result. Ctrl-C raises Interrupted, which holds those that were finished."""
        settings = recorded_settings(self.settings) | options
        finished: list[R] = []
        try:
            for row in rows:
                finished.append(row)
        except KeyboardInterrupt:
            raise Interrupted(Result(kind, self.machine, settings, finished, interrupted=True)) from None
        return Result(kind, self.machine, settings, finished)


def recorded_settings(settings: Settings) -> SettingsRecord:
    """Returns the settings that change what is measured."""
    record: SettingsRecord = {"target": settings.target, "arch": settings.arch, "threads": settings.threads}
    record |= {"cold": settings.cold, "compile_flags": list(settings.compile_flags)}
    # Left out when unset, so that trials stored before these existed are still found.
    if settings.python:
        record["python"] = settings.python
    if settings.iree_bin_dir:
        record["iree_bin_dir"] = str(settings.bin_dir)
    if settings.launches:
        record["launches"] = settings.launches
    if settings.named_iree.name:
        record["iree"] = settings.named_iree.name
    if settings.no_triton:
        record["no_triton"] = True
    if settings.precision != "f32":
        record["precision"] = settings.precision
    return record


def describe_machine(machine: Machine, **facts: Unpack[MachineRecord]) -> MachineRecord:
    return cast(MachineRecord, {**asdict(machine), **facts, "tilegauge": VERSION})


def _runtime(settings: Settings, runner: Runner, runs: bool) -> Mapping[str, Any]:
    """Asks the device about itself, but only where that matters, since the worker takes a while to start."""
    kind, is_our_runtime = TARGETS[settings.target], not (settings.interpreter or settings.tools)
    if kind.has_own_compiler or (runs and not (settings.on_cpu and is_our_runtime)):
        return runner.describe()
    if kind.asks_device(settings) or settings.named_iree.python:
        with suppress(TilegaugeError):  # compiling needs no card, but suits one that is there
            return runner.describe()
    return {}


@contextmanager
def open_session(settings: Settings, runs: bool = True) -> Iterator[Session]:
    with using(settings.cache), ExitStack() as stack:
        python = settings.interpreter
        found = stack.enter_context(connected(python)).facts if python else {}
        host = machine_of(python)
        settings = settings.on(host)
        cpuinfo = found["cpuinfo"] if found.get("remote") else None
        runner = stack.enter_context(Runner(Runtime.of(settings, last_cache_bytes(vars(host)))))
        if runs:
            runner.launch()
        cache, runtime = BuildCache(settings.cache), _runtime(settings, runner, runs)
        toolchain, target = TARGETS[settings.target].detect(settings, Host(host, runtime, cpuinfo))
        if settings.precision == "bf16" and not target.multiplies_bf16:
            lacking = f"{target.name} has no instructions for it" if settings.on_cpu else "it is for CPUs"
            warnings.warn(f"--precision bf16 has no effect: {lacking}", TilegaugeWarning, stacklevel=1)
            settings = replace(settings, precision="f32")
        facts = target.facts()
        facts.update({"iree_compiler": toolchain.version, "iree_runtime": runtime.get("version") or runtime_version()})
        store = stack.enter_context(closing(TrialStore(settings.cache / STORE)))
        compiler = Compiler(toolchain, cache, facts.get("arch_features", ""), settings.compile_jobs)
        ahead = stack.enter_context(closing(CompilesAhead(compiler))) if runs and runner.is_card else None
        executor = LocalExecutor(compiler, runner, settings, ahead)
        yield Session(settings, describe_machine(host, **facts), target, compiler, executor, store)
