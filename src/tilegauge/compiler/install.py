"""Finds IREE's compiler, and puts its failures into one line."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.process import Child, describe_exit, run
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.releases import installed_version

# Before 3.12 the compiler cannot read our tuning specs, and the runtime records no capture.
OLDEST_RELEASE, NEWEST_TRIED = (3, 12), (3, 14)
_RELEASES = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_RELEASE, NEWEST_TRIED))
INSTALL = "pip install --upgrade iree-base-compiler iree-base-runtime"
INSTALL_HINT = f"run `{INSTALL}`"
_REASON_LIMIT = 200
_IN_WHEEL = "compiler/_mlir_libs"  # where the package `iree` has the compiler


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    version: str
    identity: str  # tells two builds of one version apart
    is_foreign: bool = False  # it may be of another release than our bindings, which read and write MLIR

    @property
    def is_older(self) -> bool:
        """Whether it is known to be of an earlier release than our bindings."""
        return self.is_foreign and () < _release(self.version) < _release(_version_of_bindings())

    @property
    def is_too_old(self) -> bool:
        """Whether it is of a release that can compile a source as it is, but cannot be tuned for."""
        return () < _release(self.version) < OLDEST_RELEASE


class UnsupportedRelease(TilegaugeError):
    """tilegauge cannot do this with that release of IREE, which is not at fault."""


def tool_in(folder: Path, name: str) -> str:
    """Returns the path of a program in the user's own build."""
    if path := shutil.which(str(folder / name)):
        return path
    raise TilegaugeError(f"{folder} has no {name}; give --iree-bin-dir the `tools` folder of a build that has it")


def _wheel_folders() -> list[str]:
    """Returns where the bindings have their own compiler, which starts 0.4 s sooner than pip's launcher."""
    root = find_spec("iree")
    return [f"{location}/{_IN_WHEEL}" for location in (root and root.submodule_search_locations) or ()]


def _compiler_in(folders: Sequence[str]) -> str:
    if path := shutil.which("iree-compile", path=os.pathsep.join(folders)):
        return os.path.abspath(path)
    raise TilegaugeError(f"iree-compile is not installed; {INSTALL_HINT}")


@cache
def _version_of_bindings() -> str:
    return _described(_compiler_in(_wheel_folders()), INSTALL_HINT, is_installed=True).version


def find_toolchain(bin_dir: Path | None = None) -> Toolchain:
    """Returns the installed compiler, or the one in `bin_dir`, which may be of any release."""
    if bin_dir:
        # A virtual environment's launcher would start whichever IREE comes first in PYTHONPATH.
        wheels = bin_dir.glob(f"../lib/python*/site-packages/iree/{_IN_WHEEL}") if (bin_dir / "python").exists() else ()
        compiler = tool_in(next(iter(wheels), bin_dir), "iree-compile")
        toolchain = _described(compiler, "give an IREE whose compiler does", is_installed=False)
    else:
        # The same search as IREE's own Python tools.
        chosen = [folder for folder in os.environ.get("IREE_TOOL_PATH", "").split(os.pathsep) if folder]
        toolchain = _described(_compiler_in([*chosen, *_wheel_folders()]), INSTALL_HINT, is_installed=True)
        if toolchain.is_too_old:
            too_old = f"IREE {toolchain.version} is too old, as tilegauge works with {_RELEASES}"
            raise TilegaugeError(f"{too_old}; {INSTALL_HINT}")
        if not chosen:
            return toolchain
    return replace(toolchain, is_foreign=toolchain.version == "unknown" or toolchain.version != _version_of_bindings())


def require_specs(toolchain: Toolchain) -> None:
    """Refuses a compiler that is too old for our tuning specs, which every tuned, built or extracted folder has."""
    if toolchain.is_too_old:
        uses = "it serves only `profile`, `bench` of the default build, `compare`, `bisect` and `reduce`"
        raise UnsupportedRelease(f"IREE {toolchain.version} cannot read the tuning specs of tilegauge, so {uses}")


def _described(compiler: str, hint: str, is_installed: bool) -> Toolchain:
    child = run([compiler, "--version"], 60)
    if failure := compile_failure(child):
        raise TilegaugeError(f"{compiler} does not run ({failure.reason}); {hint}")
    found = re.search(r"compiler version (\d+\.\d+\S*)", child.output)
    # A build from source reports no version, and changes with every rebuild.
    stamp = None if found and is_installed else _build_stamp(Path(compiler))
    return Toolchain(compiler, found[1] if found else "unknown", digest(child.output, stamp))


def _release(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a version. A build from source has none."""
    return tuple(map(int, found.groups())) if (found := re.match(r"(\d+)\.(\d+)", version)) else ()


def untried(version: str) -> str | None:
    """Returns a warning, if the compiler is newer than any that we know."""
    if _release(version) <= NEWEST_TRIED:
        return None
    return f"IREE {version} is newer than those tried, {_RELEASES}; answers are checked, but tiles may not compile"


def try_flags(toolchain: Toolchain, flags: Sequence[str]) -> Child:
    """Compiles an empty module, which prints the targets that the flags stand for."""
    return run([toolchain.compiler, *flags, "--compile-to=preprocessing", os.devnull], 60)


def runtime_version() -> str:
    if not (version := installed_version("iree-base-runtime")):
        raise TilegaugeError(f"IREE's runtime is not installed; {INSTALL_HINT}")
    return version


def _build_stamp(compiler: Path) -> int:
    """Returns when the compiler was built. In a build tree the program is a stub, and only its library changes."""
    libraries = compiler.resolve().parent.glob("../lib*/libIREECompiler*")
    return max(path.stat().st_mtime_ns for path in (compiler, *filter(Path.exists, libraries)))


def compile_failure(child: Child) -> Failure | None:
    if child.status and (full := re.search("No space left on device|Disk quota exceeded", child.output)):
        # Not a fault of the build, and must not be remembered as one.
        raise TilegaugeError(f"the compiler cannot write its files: {full[0].lower()}; free some, or use --cache-dir")
    if child.timed_out:
        return Failure("timed_out", f"the compiler did not finish in {child.timeout_s:.3g} s")
    # Some errors, such as an unknown preprocessing pass, leave the exit status at 0.
    error = re.search(r"^(?:(?:\S*/)?([^/\n]*?):(\d+):\d+: |\S+: |LLVM )?(?:error|ERROR): (.+)", child.output, re.M)
    if child.status == 0 and not error:
        return None
    if child.status < 0:
        text = f"the compiler {describe_exit(child.status)}" + (f": {error[3]}" if error else "")
    elif error:
        text = f"line {error[2]}: {error[3]}" if error[2] and error[2] != "0" else error[3]
    else:
        text = child.output.strip().partition("\n")[0] or f"the compiler {describe_exit(child.status)}"
    text = " ".join(text.replace(f"{child.program}: ", "").split())
    return Failure(
        "compile_failed", text if len(text) <= _REASON_LIMIT else text[: _REASON_LIMIT - 3] + "...", child.output
    )
