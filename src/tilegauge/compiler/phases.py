"""Compiles a model's folder with the user's own command, and keeps the IR of some phases on the way."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import Toolchain, compile_failure
from tilegauge.compiler.process import POLL_S, Child
from tilegauge.core.files import remove_folder
from tilegauge.ir.configured import read_kernels
from tilegauge.ir.dispatch import Dispatch
from tilegauge.ir.reading import WITHOUT_WEIGHTS

_DUMPS = "phases"


@dataclass(frozen=True)
class Phases:
    """The IR, without the weights."""

    abi: str
    flow: str
    configured: str
    elapsed_s: float

    @cached_property
    def kernels(self) -> dict[str, Dispatch]:
        return read_kernels(self.configured)


def compile_folders(
    toolchain: Toolchain,
    arguments: Mapping[Path, Sequence[str]],
    jobs: int,
    timeout_s: float,
    deadline: float,
    on_poll: Callable[[], None],
) -> dict[Path, Phases | Failure]:
    """In the order given. Those not finished when the monotonic clock reaches `deadline` are left out."""
    # Unlike the flags that dump single kernels, these leave the module's bytes as they would be.
    dumps = [f"--dump-compilation-phases-to={_DUMPS}", "--mlir-print-debuginfo", *WITHOUT_WEIGHTS]
    waiting, done = deque(arguments), dict[Path, Phases | Failure]()
    running: dict[Child, tuple[Path, float]] = {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < jobs:
                folder = waiting.popleft()
                child = Child([toolchain.compiler, *dumps, *arguments[folder]], timeout_s, folder)
                running[child] = folder, time.monotonic()
            time.sleep(POLL_S)
            on_poll()
            for child in [child for child in running if child.finished()]:
                folder, started = running.pop(child)
                done[folder] = compile_failure(child) or _read(folder / _DUMPS, time.monotonic() - started)
                remove_folder(folder / _DUMPS)
    finally:
        for child in running:
            child.stop()
    return done


def _read(folder: Path, elapsed_s: float) -> Phases:
    def text(phase: str) -> str:
        return "".join(path.read_text(errors="replace") for path in folder.glob(f"*.{phase}.mlir"))

    return Phases(text("abi"), text("flow"), text("executable-configurations"), elapsed_s)
