"""What a run holds open: the compiler, the worker and the trial store."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from tilegauge import __version__
from tilegauge.core.build import Failure
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import Machine, this_machine
from tilegauge.core.problem import Workload
from tilegauge.core.result import Interrupted, Result, Row
from tilegauge.core.settings import Settings
from tilegauge.core.space import Space
from tilegauge.engine import hostlock
from tilegauge.engine.device import Device
from tilegauge.engine.store import TrialStore
from tilegauge.ops.mlir_file import Mlir
from tilegauge.targets.cpu.space import CpuSpace
from tilegauge.targets.cpu.target import Cpu, detect_cpu
from tilegauge.toolchain.cache import BuildCache
from tilegauge.toolchain.compiler import Compiler
from tilegauge.toolchain.install import INSTALL_HINT, find_toolchain
from tilegauge.toolchain.outline import outline
from tilegauge.workflows.problems import Problem

TARGETS = ("cpu",)


@dataclass(frozen=True)
class Session:
    settings: Settings
    machine: dict[str, Any]
    cpu: Cpu
    cache: BuildCache
    compiler: Compiler
    device: Device
    store: TrialStore

    def workload(self, problem: Problem, runs: bool = True) -> Workload | Failure:
        if not isinstance(problem, Mlir):
            return problem.workload()
        with self.cache.scratch() as scratch, hostlock.busy():
            functions = outline(
                self.compiler.toolchain, problem.source, self.cpu.flags, scratch, self.settings.timeout_s
            )
        return functions if isinstance(functions, Failure) else problem.workload(functions, runs)

    def space(self, workload: Workload) -> Space:
        return CpuSpace(self.cpu, workload.program)

    def scope(self, verb: str, workload: Workload, *options: object) -> str:
        """Names a problem's part of the trial store."""
        toolchain = self.compiler.toolchain.identity
        return digest(verb, workload.identity, self.machine, toolchain, self.settings.recorded(), options)

    def collect(self, kind: str, rows: Iterable[Row], **options: Any) -> Result:
        settings = {**self.settings.recorded(), **options}
        finished: list[Row] = []
        try:
            for row in rows:
                finished.append(row)
        except KeyboardInterrupt:
            raise Interrupted(Result(kind, self.machine, settings, finished, interrupted=True)) from None
        return Result(kind, self.machine, settings, finished)


def _runtime_version() -> str:
    try:
        return metadata.version("iree-base-runtime")
    except metadata.PackageNotFoundError:
        raise TilegaugeError(f"IREE's runtime is not installed; {INSTALL_HINT}") from None


def describe_machine(host: Machine, **software: Any) -> dict[str, Any]:
    return {**asdict(host), **software, "tilegauge": __version__}


@contextmanager
def open_session(settings: Settings, runs: bool = True) -> Iterator[Session]:
    if settings.target not in TARGETS:
        raise TilegaugeError(f"target must be {' or '.join(TARGETS)}, not {settings.target!r}")
    host = this_machine()
    with ExitStack() as stack:
        device = stack.enter_context(closing(Device(settings.threads, host.last_cache_bytes, settings.cold)))
        if runs:
            device.launch()
        toolchain, cache = find_toolchain(), BuildCache(settings.cache)
        with cache.scratch() as scratch:
            cpu = detect_cpu(toolchain, settings, host, scratch)
        features = digest(cpu.name, cpu.triple, sorted(cpu.features))
        machine = describe_machine(
            host,
            arch=cpu.name,
            arch_features=features[:8],
            vector_bytes=cpu.vector_bytes,
            iree_compiler=toolchain.version,
            iree_runtime=_runtime_version(),
        )
        store = stack.enter_context(closing(TrialStore(settings.cache / "trials.sqlite")))
        yield Session(
            settings, machine, cpu, cache, Compiler(toolchain, cache, features, settings.compile_jobs), device, store
        )
