"""What a runner and its two backends are asked, and what they answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple, TypeAlias, TypedDict

from tilegauge.compiler.build import Binary
from tilegauge.core.cases import Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.pace import KERNEL, Pace
from tilegauge.core.settings import Settings
from tilegauge.runtime.board import connected, is_remote
from tilegauge.runtime.worker.runtime import GPU_DRIVERS

Executable: TypeAlias = Binary | Peer

SHADER_COMPILE_S = 20  # a GPU's driver compiles a module's shaders during its first call


class CannotRun(TilegaugeError):
    """This machine lacks what a module needs, such as its device or its parameters. The module may still be right."""


@dataclass(frozen=True)
class Runtime:
    """Where and how modules run."""

    driver: str
    threads: int
    python: Sequence[str] | None = None  # the command for an interpreter other than ours
    flags: Sequence[str] = ()
    torq_allocator: str = "dmabuf"
    tools: Path | None = None  # a folder of IREE's programs, which then run modules in place of the worker
    cache_bytes: int = 0  # of the last level, for cold timing and for the roofs
    cold: bool = False
    dedicated: bool = False  # the process holds one module and no spare copies, so that its memory is the model's
    emulator: tuple[str, ...] = ()  # the command that runs `tools` which are for another CPU; they then time nothing

    @classmethod
    def of(cls, settings: Settings, cache_bytes: int = 0) -> Runtime:
        tools = None if settings.target == "torq" else settings.tools
        runtime = cls(settings.driver, settings.threads, settings.interpreter, tools=tools, cache_bytes=cache_bytes)
        return replace(runtime, cold=settings.cold)

    @property
    def is_gpu(self) -> bool:
        return self.driver.startswith(GPU_DRIVERS)

    @property
    def host_threads(self) -> int:
        """How many of this machine's cores the modules need: none, if they run on another machine or device."""
        return self.threads if self.driver.startswith("local") and not is_remote(self.python) else 0

    def placed(self, *paths: Path) -> list[str]:
        """Returns where the interpreter finds these files. They stay there while some `connected` block is open."""
        with connected(self.python) as board:
            return board.put(*paths)


class ParameterFile(NamedTuple):
    scope: str
    path: Path


@dataclass(frozen=True)
class Callee:
    """An executable, and how it is called."""

    executable: Executable
    parameters: tuple[ParameterFile, ...] = ()
    fed_back: tuple[tuple[int, int], ...] = ()  # pairs of an output and the input that it becomes
    device_io: bool = True  # otherwise each call copies its inputs to the device, and its outputs back
    pace: Pace = KERNEL
    changed_inputs: tuple[int, ...] = ()  # those that a call writes to; it gives their values after its outputs
    has_state: bool = False  # a call leaves something for the next, until `Runner.reset`
    in_session: bool = False  # a decoder's cache is written in place, if the module can do that

    def placed(self, runtime: Runtime) -> tuple[str, list[tuple[str, str]]]:
        """The module's path, and each parameter file's scope and path, as that runtime's interpreter finds them."""
        assert isinstance(self.executable, Binary)
        module, *paths = runtime.placed(self.executable.path, *(file.path for file in self.parameters))
        return module, [(file.scope, path) for file, path in zip(self.parameters, paths, strict=True)]


class CaseSamples(NamedTuple):
    name: str
    dims: tuple[tuple[str, int], ...]
    samples_ns: list[int]


@dataclass(frozen=True)
class Burst:
    """Calls timed back to back. Where cases differ in size, a sample is the geometric mean of one call of each."""

    samples_ns: list[int]
    cpu_ns: int
    npu_ns: int | None = None
    cases: Sequence[CaseSamples] = ()  # where they differ in size
    call_ns: int | None = None  # what a call costs beside the device's time, where the samples leave that out
    elapsed_ns: int = 0  # of the calls themselves, in that case
    is_pinned: bool = False  # each of IREE's workers had a core of its own

    @property
    def spent_ns(self) -> int:
        return sum(sum(case.samples_ns) for case in self.cases) or sum(self.samples_ns)


def on_device(many: Burst, many_launches: int, few: Burst, few_launches: int) -> Burst:
    """Returns the times of one launch, from calls of the same kernels that differ only in how often they launch them.

    A call takes `call_ns + launches * sample`. Where a stall hides the difference, a sample is its upper bound.
    """
    few_ns, samples_ns = median(few.samples_ns), []
    for many_ns in many.samples_ns:
        each_ns = (many_ns - few_ns) / (many_launches - few_launches) if many_ns > few_ns else math.inf
        samples_ns.append(max(1, round(min(each_ns, many_ns / many_launches))))
    call_ns = max(0, round(few_ns - few_launches * median(samples_ns)))
    return Burst(samples_ns, many.cpu_ns // many_launches, call_ns=call_ns, elapsed_ns=many.spent_ns + few.spent_ns)


def joined(cases: Sequence[Case], bursts: Sequence[Burst]) -> Burst:
    """Makes one burst of those of cases that differ in size. It has as many samples as the slowest gave."""
    count = min(len(burst.samples_ns) for burst in bursts)
    parts = ([median(burst.samples_ns[at::count]) for burst in bursts] for at in range(count))
    own = [CaseSamples(case.name, case.dims, burst.samples_ns) for case, burst in zip(cases, bursts, strict=True)]
    npu_ns = [burst.npu_ns for burst in bursts if burst.npu_ns is not None]
    means_ns, cpu_ns = [round(geometric_mean(part)) for part in parts], sum(burst.cpu_ns for burst in bursts)
    return Burst(means_ns, cpu_ns, sum(npu_ns) if npu_ns else None, own, is_pinned=bursts[0].is_pinned)


@dataclass(frozen=True)
class Export:
    """What a compiled module says of one of its functions."""

    declaration: str  # empty for a module from ONNX or PyTorch
    takes_nothing: bool
    cache_layout: str = ""  # in JSON, for a decoder's `step`


class RuntimeFacts(TypedDict):
    version: str
    tools: str  # the folder of IREE's programs
    scripts: str  # the folder of the interpreter
    flags: list[str]  # those in force
    simulated: bool
    device: str  # a GPU's name on the first line, and then what its driver says of it
