"""Tries each part of the installation, and says what would mend those that do not work."""

import os
import platform
import re
import shlex
import shutil
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge import __version__
from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import INSTALL, find_toolchain, untried
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import this_machine
from tilegauge.core.releases import installed_version
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes
from tilegauge.frontends.ops.matmul import Matmul
from tilegauge.targets.registry import TARGETS
from tilegauge.tuning.session import open_session


@dataclass(frozen=True)
class HealthCheck:
    name: str
    ok: bool
    detail: str
    cure: str = ""  # the command that mends it, under its released JSON key


def _software(settings: Settings) -> Iterator[HealthCheck]:
    host = this_machine()
    yield HealthCheck("tilegauge", True, f"{__version__}, on Python {platform.python_version()}")
    caches = ", ".join(map(format_bytes, (host.l1_bytes, host.l2_bytes, host.l3_bytes)))
    yield HealthCheck("CPU", True, f"{host.cpu}; {host.cores} cores; caches of {caches}; {host.system}")
    release = None
    try:
        toolchain = find_toolchain(settings.bin_dir)
        yield HealthCheck(
            "IREE compiler", True, f"{untried(toolchain.version) or toolchain.version} ({toolchain.compiler})"
        )
        release = re.match(r"\d+\.\d+\.", toolchain.version)
    except TilegaugeError as error:
        yield HealthCheck("IREE compiler", False, str(error).partition(";")[0], INSTALL)
    if settings.tools or settings.named_iree.python or settings.iree_bin_dir:
        yield HealthCheck("IREE runtime", True, f"the programs in {settings.bin_dir}")
    elif not (runtime := installed_version("iree-base-runtime")):
        yield HealthCheck("IREE runtime", False, "it is not installed", INSTALL)
    elif release and not runtime.startswith(release[0]):
        hint = f"pip install 'iree-base-runtime=={release[0]}*'"
        yield HealthCheck("IREE runtime", False, f"{runtime}, which is not the compiler's release", hint)
    else:
        yield HealthCheck("IREE runtime", True, runtime)
    existing = next(folder for folder in (settings.cache, *settings.cache.parents) if folder.exists())
    if existing.is_dir() and os.access(existing, os.W_OK):
        yield HealthCheck("cache", True, str(settings.cache))
    else:
        yield HealthCheck(
            "cache", False, f"cannot write to {settings.cache}", "export TILEGAUGE_CACHE_DIR=$(mktemp -d)"
        )


def _attempt(settings: Settings, runs: bool) -> tuple[bool, str]:
    """Compiles a small matmul, and with `runs` also checks its answers."""
    scenario = Matmul(m=32, n=32, k=32, dtype=TARGETS[settings.target].native_dtype).scenario()
    try:
        with open_session(settings, runs) as session:
            space = session.space(scenario)
            build = space.build(space.stock()[0])
            binary = session.compile(build)
            if isinstance(binary, Failure):
                return False, binary.reason
            if not runs:
                return True, f"for {session.target.name}"
            verdict = session.executor.verifier(scenario).judge(build, binary, settings.timeout_s)
            device = "the simulator" if session.machine.get("simulated") else session.machine.get("device")
            return verdict.status == "ok", verdict.reason or f"on {device or settings.driver}"
    except TilegaugeError as error:
        return False, str(error).rpartition("; ")[0] or str(error)


def _target(settings: Settings) -> Iterator[HealthCheck]:
    target, kind = settings.target, TARGETS[settings.target]
    compiles, detail = _attempt(settings, runs=False)
    if not compiles:
        hint = kind.install_hint if kind.has_own_compiler else INSTALL
        if settings.bin_dir:
            hint = f"cmake -DIREE_TARGET_BACKEND_{kind.cmake_backend}=ON . && cmake --build .  # in that build"
        yield HealthCheck(f"{target}: compile", False, detail, hint)
        yield HealthCheck(f"{target}: run", False, "there is nothing to run", hint)
        return
    yield HealthCheck(f"{target}: compile", True, detail)
    runs, detail = _attempt(settings, runs=True)
    yield HealthCheck(f"{target}: run", runs, detail, "" if runs else kind.install_hint)


def _extras() -> Iterator[HealthCheck]:
    packages = defaultdict(list)
    for requirement in (metadata.requires("tilegauge") or ()) if installed_version("tilegauge") else ():
        if (found := re.match(r"([\w.-]+).*extra == .(\w+)", requirement)) and found[2] not in ("all", "dev"):
            packages[found[2]].append(found[1])
    for extra, names in packages.items():
        if missing := [name for name in names if not installed_version(name)]:
            yield HealthCheck(
                f"extra {extra}", False, f"it lacks {', '.join(missing)}", f"pip install {' '.join(missing)}"
            )
        else:
            yield HealthCheck(f"extra {extra}", True, ", ".join(f"{name} {installed_version(name)}" for name in names))


def examine(settings: Settings) -> Iterator[HealthCheck]:
    """Yields each check as it is made. `settings.python` is for a target with a compiler of its own."""
    named = settings.named_iree
    yield from _software(settings)
    with TemporaryDirectory() as scratch:  # an empty cache, so that each target really compiles
        for target, kind in TARGETS.items():
            own = replace(settings, python=shlex.join(named.python) or None, iree=None, iree_bin_dir=settings.bin_dir)
            if kind.has_own_compiler:
                own = replace(settings, iree=None, iree_bin_dir=None)
            yield from _target(replace(own, target=target, cache_dir=Path(scratch)))
    if ptxas := shutil.which("ptxas"):
        yield HealthCheck("ptxas", True, ptxas)
    else:
        hint = "conda install -c conda-forge cuda-nvcc-tools"
        yield HealthCheck("ptxas", False, "without it, CUDA's registers and spills are not reported", hint)
    yield from _extras()
