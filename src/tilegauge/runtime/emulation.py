"""Runs modules for another CPU under qemu-user, with IREE's own programs for that CPU."""

import os
import platform
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.compiler.install import runtime_version
from tilegauge.compiler.process import run
from tilegauge.core.digest import digest
from tilegauge.core.files import make_folder
from tilegauge.runtime.backend import CannotRun, Runtime
from tilegauge.runtime.client import one_line
from tilegauge.runtime.worker.runtime import bindings

_FETCH_S = 120
_PROGRAMS = "iree/_runtime_libs"  # in the runtime's wheel
# Debian's packages with the C and C++ libraries of each architecture that IREE has a wheel for.
_LIBRARIES = {"aarch64": "libstdc++6-arm64-cross", "x86_64": "libstdc++6-amd64-cross"}


def emulated(runtime: Runtime, architecture: str, cache: Path) -> Runtime:
    """Returns the runtime as it runs on a CPU of that architecture which has every feature that qemu knows.

    Raises CannotRun with what this machine lacks for that.
    """
    if architecture not in _LIBRARIES:
        raise CannotRun(f"IREE publishes no runtime for {architecture} that qemu could run")
    if not (qemu := shutil.which(f"qemu-{architecture}") or shutil.which(f"qemu-{architecture}-static")):
        raise CannotRun(f"qemu-{architecture}, from the package qemu-user, is not installed")
    if architecture == platform.machine():
        return replace(runtime, tools=Path(bindings().__file__).parent, emulator=(qemu, "-cpu", "max"))
    libraries = Path(os.environ.get("QEMU_LD_PREFIX") or f"/usr/{architecture}-linux-gnu")
    if not libraries.is_dir():
        raise CannotRun(f"qemu needs the libraries of the package {_LIBRARIES[architecture]}, or QEMU_LD_PREFIX")
    programs = _fetched_wheel(architecture, cache) / _PROGRAMS
    return replace(runtime, tools=programs, emulator=(qemu, "-cpu", "max", "-L", str(libraries)))


def wheel_folder(architecture: str, cache: Path) -> Path:
    """Returns where the cache keeps the installed release of IREE's runtime for another architecture."""
    return cache / "runtimes" / digest(architecture, runtime_version())


def _fetched_wheel(architecture: str, cache: Path) -> Path:
    folder = wheel_folder(architecture, cache)
    if folder.is_dir():
        return folder
    with TemporaryDirectory(dir=make_folder(folder.parent)) as scratch:
        fetched, package = Path(scratch, "wheel"), f"iree-base-runtime=={runtime_version()}"
        wanted = ["--no-deps", "--only-binary=:all:", f"--platform=manylinux_2_28_{architecture}", package]
        quietly = ["--quiet", "--no-input", "--disable-pip-version-check", "--retries=0"]
        child = run([sys.executable, "-P", "-m", "pip", "install", *quietly, f"--target={fetched}", *wanted], _FETCH_S)
        if child.status:
            cause = one_line(child.output.strip().rpartition("\n")[2]) or "it took too long"
            raise CannotRun(f"pip could not fetch {package} for {architecture} ({cause})")
        with suppress(OSError):  # another run was sooner
            fetched.rename(folder)
    return folder
