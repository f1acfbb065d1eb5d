"""Finds a way to run a target's modules on this machine: as they are, or under qemu-user."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from tilegauge.compiler.install import runtime_version
from tilegauge.core.cpu_features import this_architecture
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import this_machine
from tilegauge.core.units import few
from tilegauge.measure.executor import LocalExecutor
from tilegauge.runtime.backend import CannotRun
from tilegauge.runtime.emulation import emulated
from tilegauge.runtime.runner import Runner
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.target import Host, Target
from tilegauge.tuning.manifest import cpu_features
from tilegauge.tuning.session import Session

_NOT_IN_QEMU = ("avx512", "avx10", "avxvnni", "avxifma", "avxneconvert", "amx", "egpr")  # how such features start


@contextmanager
def able_to_run(session: Session) -> Iterator[Session]:
    """Yields the session with a runner for its target's modules. Raises CannotRun if there is none."""
    executor, target = session.executor, session.target
    assert isinstance(executor, LocalExecutor)
    if isinstance(target, Cpu) and not _is_native(session, target):
        if session.compiler.toolchain.version.split(".")[:2] != runtime_version().split(".")[:2]:
            raise CannotRun("qemu would run the installed runtime, which is of another release than the compiler")
        with Runner(emulated(executor.runner.runtime, target.architecture, session.settings.cache)) as runner:
            _require_device(runner)
            yield replace(session, executor=replace(executor, runner=runner))
        return
    executor.runner.launch()
    if session.settings.tools or not isinstance(target, Cpu):
        _require_device(executor.runner)
    if not isinstance(target, Cpu) and session.settings.arch not in (None, "host"):
        here = _own_target(session, executor.runner)
        if here.arch != target.arch:
            raise CannotRun(f"it is for {target.arch}, and the device here is {here.arch}")
    yield session


def _require_device(runner: Runner) -> None:
    try:
        runner.describe()
    except TilegaugeError as error:
        raise CannotRun(str(error).rpartition("; ")[0] or str(error)) from error


def _own_target(session: Session, runner: Runner | None = None) -> Target:
    settings = replace(session.settings, arch="host", compile_flags=())
    try:
        _, target = session.kind.detect(settings, Host(this_machine(), runner.describe() if runner else {}))
    except TilegaugeError as error:
        raise CannotRun(f"the device here is not known to be {session.target.arch}") from error
    return cast(Target, target)


def _is_native(session: Session, target: Cpu) -> bool:
    """Says whether this CPU has all that the target's code may use. Raises CannotRun if qemu lacks it too."""
    if not (session.settings.arch or session.settings.compile_flags):
        return True
    lacking = set(cpu_features(target))
    is_own_family = target.architecture == this_architecture()
    if is_own_family:
        lacking -= set(cpu_features(_own_target(session)))
    if unknown := sorted(name for name in lacking if name.startswith(_NOT_IN_QEMU)):
        raise CannotRun(f"neither this CPU nor qemu has {few(unknown)}")
    return is_own_family and not lacking
