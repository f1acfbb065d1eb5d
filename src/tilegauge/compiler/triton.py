"""Compiles the Triton kernels of builds, in parallel and through the cache, and puts their PTX into the builds."""

import functools
import json
import math
import sys
import time
from collections.abc import Collection, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tilegauge.compiler.build import Build, Failure, Poll
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import compile_failure
from tilegauge.compiler.process import Child
from tilegauge.core.digest import digest
from tilegauge.core.files import write_whole
from tilegauge.core.releases import installed_version
from tilegauge.ir.writing.external import KERNEL_FUNCTION, TritonKernel

_JOB = Path(__file__).with_name("triton_job.py")
_START_S = 30  # allowed for importing Triton
_PROGRESS_S = 0.05


@dataclass(frozen=True)
class _Compiled:
    ptx: str = ""
    shared_bytes: int = 0
    error: str = ""


@functools.cache
def triton_version() -> str | None:
    return installed_version("triton")


class Triton:
    def __init__(self, cache: BuildCache, jobs: int) -> None:
        self._cache, self._jobs = cache, jobs

    def linked(
        self, builds: Sequence[Build], timeout_s: float, deadline: float = math.inf, on_poll: Poll = lambda: None
    ) -> dict[Build, Build | Failure]:
        """Returns each build with its PTX in place. One whose kernels the deadline cuts off is left out."""
        kernels = {kernel.identity: kernel for build in builds for kernel in build.triton_kernels}
        compiled = {identity: found for identity, kernel in kernels.items() if (found := self._cached(kernel))}
        while (missing := [kernels[one] for one in kernels if one not in compiled]) and time.monotonic() < deadline:
            compiled |= self._compile(missing, timeout_s, deadline, on_poll)
        ready = (build for build in builds if all(kernel.identity in compiled for kernel in build.triton_kernels))
        return {build: _linked(build, compiled) for build in ready}

    def _path(self, kernel: TritonKernel) -> Path:
        return self._cache.ptx_path(digest(kernel.identity, triton_version()))

    def _cached(self, kernel: TritonKernel) -> _Compiled | None:
        try:
            return msgspec.json.decode(self._path(kernel).read_bytes(), type=_Compiled)
        except (OSError, msgspec.DecodeError):
            return None

    def _compile(
        self, kernels: Collection[TritonKernel], timeout_s: float, deadline: float, on_poll: Poll
    ) -> dict[str, _Compiled]:
        """Shares the kernels out among the jobs. Those that come after one that kills its job are left out."""
        with self._cache.scratch() as scratch:
            sources = {_written(kernel, scratch): kernel for kernel in kernels}
            shares = [list(sources)[first :: self._jobs] for first in range(min(self._jobs, len(sources)))]
            start = [sys.executable, "-P", str(_JOB)]
            running, compiled = dict[Child, list[Path]](), {}
            try:
                for share in shares:
                    running[Child([*start, *map(str, share)], _START_S + timeout_s * len(share))] = share
                while futures.wait([child.ended for child in running], _PROGRESS_S).not_done:
                    on_poll()
                    if time.monotonic() > deadline:
                        break
                for child, share in running.items():
                    unfinished = [source for source in share if not source.with_suffix(".json").exists()]
                    if unfinished and child.ended.done():
                        failure = compile_failure(child)
                        compiled[unfinished[0].stem] = _Compiled(error=failure.reason if failure else "it gave nothing")
            finally:
                for child in running:
                    child.stop()
            for outcome in (source.with_suffix(".json") for source in sources):
                if outcome.exists():
                    compiled[outcome.stem] = msgspec.json.decode(outcome.read_bytes(), type=_Compiled)
                    if not compiled[outcome.stem].error:
                        outcome.replace(self._path(sources[outcome.with_suffix(".py")]))
        return compiled


def _written(kernel: TritonKernel, folder: Path) -> Path:
    source, types = folder / f"{kernel.identity}.py", [*kernel.pointers, *["i32"] * 2 * len(kernel.symbols)]
    options = {"function": KERNEL_FUNCTION, "types": types, **kernel.options}
    write_whole(source, kernel.source)
    write_whole(source.with_suffix(".options"), json.dumps(options))
    return source


def _linked(build: Build, compiled: dict[str, _Compiled]) -> Build | Failure:
    source, rewrites = build.source, build.rewrites
    for kernel in build.triton_kernels:
        own = compiled[kernel.identity]
        if own.error:
            return Failure("compile_failed", f"Triton: {own.error[:200]}")
        if own.shared_bytes > kernel.most_shared_bytes:
            limit = f"sm_{kernel.capability} has {kernel.most_shared_bytes}"
            return Failure("compile_failed", f"it needs {own.shared_bytes} bytes of shared memory, and {limit}")
        rewrites = kernel.filled_in(rewrites, own.ptx, own.shared_bytes)
        source = kernel.filled_in(source, own.ptx, own.shared_bytes) if isinstance(source, str) else source
    return replace(build, source=source, rewrites=rewrites, triton_kernels=())
