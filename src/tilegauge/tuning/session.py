"""What a run holds open: the compiler, the worker and the trial store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Any, TypeAlias

from tilegauge.compiler.build import Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.eviction import STORE, using
from tilegauge.compiler.install import Toolchain, find_toolchain, runtime_version
from tilegauge.compiler.outline import outline
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import Machine, last_cache_bytes
from tilegauge.core.settings import Settings, split_command
from tilegauge.core.version import VERSION
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.executor import Executor, LocalExecutor
from tilegauge.records.result import Interrupted, Result, Row
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import connected, machine_of
from tilegauge.runtime.cluster import Cluster
from tilegauge.runtime.device import Device, open_device
from tilegauge.targets.cpu.elsewhere import board_flags
from tilegauge.targets.cpu.space import CpuSpace
from tilegauge.targets.cpu.target import Cpu, detect_cpu
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.targets.gpu.target import Gpu, detect_gpu
from tilegauge.targets.launches import Launched, launches_for
from tilegauge.targets.space import Space
from tilegauge.targets.torq import Torq, TorqSpace, detect_torq
from tilegauge.tuning.store import TrialStore

Target: TypeAlias = Cpu | Gpu | Torq


@dataclass(frozen=True)
class Session:
    settings: Settings
    machine: dict[str, Any]
    target: Target
    cache: BuildCache
    compiler: Compiler
    executor: Executor
    store: TrialStore
    cluster: Cluster | None = None

    @property
    def cpu(self) -> Cpu:
        if not isinstance(self.target, Cpu):
            raise TilegaugeError(f"this works only on the CPU, not with --target {self.settings.target}")
        return self.target

    @property
    def cache_bytes(self) -> int:
        return last_cache_bytes(self.machine)

    def scenario(self, problem: Problem, runs: bool = True) -> Scenario | Failure:
        if not isinstance(problem, Mlir):
            return problem.scenario()
        if (self.settings.launches or 1) > 1:
            raise TilegaugeError(f"{problem.name}: --launches is for generated problems; yours may add to its output")
        toolchain, flags = self.compiler.toolchain, self.target.flags
        if isinstance(self.target, Torq):
            # Torq's compiler prints ops that only it can read. Signatures and loops are the same on any target.
            toolchain, flags = (
                find_toolchain(),
                ("--iree-hal-target-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"),
            )
        with self.cache.scratch() as scratch, hostlock.busy():
            functions = outline(toolchain, problem.source, flags, scratch, self.settings.timeout_s)
        return functions if isinstance(functions, Failure) else problem.scenario(functions, runs)

    def space(self, scenario: Scenario) -> Space:
        program, target = scenario.program, self.target
        space: Space
        if isinstance(target, Gpu):
            space = GpuSpace(target, program)
        else:
            space = CpuSpace(target, program) if isinstance(target, Cpu) else TorqSpace(target, program)
        launches = self.settings.launches or 1
        if not self.settings.launches and self.settings.target in ("cuda", "rocm") and isinstance(program.source, str):
            launches = launches_for(program)
        return Launched(space, launches) if launches > 1 else space

    def scope(self, verb: str, scenario: Scenario, *options: object) -> str:
        """Names a problem's part of the trial store."""
        toolchain = self.compiler.toolchain.identity
        return digest(verb, scenario.identity, self.machine, toolchain, self.settings.recorded(), options)

    def collect(self, kind: str, rows: Iterable[Row], **options: Any) -> Result:
        settings = {**self.settings.recorded(), **options}
        finished: list[Row] = []
        try:
            for row in rows:
                finished.append(row)
        except KeyboardInterrupt:
            raise Interrupted(Result(kind, self.machine, settings, finished, interrupted=True)) from None  # type: ignore[arg-type]
        return Result(kind, self.machine, settings, finished)  # type: ignore[arg-type]


def describe_machine(host: Machine, **software: Any) -> dict[str, Any]:
    return {**asdict(host), **software, "tilegauge": VERSION}


def _runtime(settings: Settings, device: Device, runs: bool) -> Mapping[str, Any]:
    """What the device says of itself. It is asked only where that matters, since the worker takes a while to start."""
    if settings.target == "torq" or (runs and (settings.target != "cpu" or settings.python or settings.tools)):
        return device.describe()
    if settings.target == "vulkan" or (settings.target != "cpu" and settings.arch in (None, "host")):
        with suppress(TilegaugeError):  # compiling needs no card, but suits one that is there
            return device.describe()
    return {}


def _detect(
    settings: Settings, host: Machine, runtime: Mapping[str, Any], board: Sequence[str]
) -> tuple[Toolchain, Target, dict[str, Any]]:
    """With what a result says of the target."""
    if settings.target == "torq":
        toolchain, torq = detect_torq(settings, runtime)
        return toolchain, torq, {"arch": torq.name, "simulated": runtime["simulated"]}
    toolchain = find_toolchain(settings.bin_dir)
    if settings.target == "cpu":
        cpu = detect_cpu(toolchain, settings, host, board)
        facts = {"arch": cpu.name, "arch_features": target_identity(cpu)[:8], "vector_bytes": cpu.vector_bytes}
        return toolchain, cpu, facts
    gpu = detect_gpu(toolchain, settings, description := runtime.get("device", ""))
    return toolchain, gpu, {"arch": gpu.name, "device": description.partition("\n")[0] or None}


def target_identity(target: Target) -> str:
    """What the flags leave unsaid."""
    return digest(target.name, target.triple, sorted(target.features)) if isinstance(target, Cpu) else target.name


@contextmanager
def open_session(settings: Settings, runs: bool = True) -> Iterator[Session]:
    with using(settings.cache), ExitStack() as stack:
        python = split_command(settings.python)
        found = stack.enter_context(connected(python)).facts if python else {}
        host = machine_of(python)
        settings = settings.on(host)
        on_board = found.get("remote") and settings.target == "cpu"
        board = board_flags(host.system, found["cpuinfo"], settings.arch) if on_board else ()
        device = stack.enter_context(closing(open_device(settings, last_cache_bytes(vars(host)))))
        if runs and not settings.tools:
            device.launch()
        cache, runtime = BuildCache(settings.cache), _runtime(settings, device, runs)
        toolchain, target, facts = _detect(settings, host, runtime, board)
        versions = {"iree_compiler": toolchain.version, "iree_runtime": runtime.get("version") or runtime_version()}
        store = stack.enter_context(closing(TrialStore(settings.cache / STORE)))
        compiler = Compiler(toolchain, cache, target_identity(target), settings.compile_jobs)
        executor = LocalExecutor(compiler, device, settings)
        yield Session(settings, describe_machine(host, **facts, **versions), target, cache, compiler, executor, store)
