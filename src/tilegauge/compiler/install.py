"""Finds IREE's compiler, and puts its failures into one line."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.compiler.process import Child, describe_exit, run
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError

# Before 3.12 the compiler cannot read our tuning specs, and the runtime records no capture.
OLDEST_RELEASE, NEWEST_TRIED = (3, 12), (3, 14)
_RELEASES = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST_RELEASE, NEWEST_TRIED))
INSTALL = "pip install --upgrade iree-base-compiler iree-base-runtime"
INSTALL_HINT = f"run `{INSTALL}`"
_REASON_LIMIT = 200


@dataclass(frozen=True)
class Toolchain:
    compiler: str
    version: str
    identity: str  # tells two builds of one version apart


def tool_in(folder: Path, name: str) -> str:
    """Returns the path of a program in the user's own build."""
    if path := shutil.which(str(folder / name)):
        return path
    raise TilegaugeError(f"{folder} has no {name}; give --iree-bin-dir the `tools` folder of a build that has it")


def _compiler_path() -> str:
    # The same search as IREE's own Python tools. The wheel's native binary starts 0.4 s sooner than pip's launcher.
    folders = [folder for folder in os.environ.get("IREE_TOOL_PATH", "").split(os.pathsep) if folder]
    if (root := find_spec("iree")) and root.submodule_search_locations:
        folders += [f"{location}/compiler/_mlir_libs" for location in root.submodule_search_locations]
    if path := shutil.which("iree-compile", path=os.pathsep.join(folders)):
        return os.path.abspath(path)
    raise TilegaugeError(f"iree-compile is not installed; {INSTALL_HINT}")


def find_toolchain(bin_dir: Path | None = None) -> Toolchain:
    """Returns the installed compiler, or the one in `bin_dir`."""
    hint = "check --iree-bin-dir" if bin_dir else INSTALL_HINT
    toolchain = _described(tool_in(bin_dir, "iree-compile") if bin_dir else _compiler_path(), hint, not bin_dir)
    if toolchain.version != "unknown" and _release(toolchain.version) < OLDEST_RELEASE:
        raise TilegaugeError(f"IREE {toolchain.version} is too old, as tilegauge works with {_RELEASES}; {hint}")
    return toolchain


def _described(compiler: str, hint: str, is_installed: bool) -> Toolchain:
    child = run([compiler, "--version"], 60)
    if failure := compile_failure(child):
        raise TilegaugeError(f"{compiler} does not run ({failure.reason}); {hint}")
    found = re.search(r"compiler version (\d+\.\d+\S*)", child.output)
    # A build from source reports no version, and changes with every rebuild.
    stamp = None if found and is_installed else _build_stamp(Path(compiler))
    return Toolchain(compiler, found[1] if found else "unknown", digest(child.output, stamp))


def _program_folders(root: Path) -> list[Path]:
    """Returns where a virtual environment, an installation and a build tree keep their programs."""
    root = root.absolute()
    return [root.parent] if root.is_file() else [root, root / "bin", root / "tools"]


def compiler_of(root: Path) -> Toolchain:
    """Returns the compiler of another IREE than the one installed with us. Any release will do."""
    hint = "give a virtual environment or a build folder that has"
    if path := shutil.which("iree-compile", path=os.pathsep.join(map(str, _program_folders(root)))):
        return _described(path, f"{hint} one that does", is_installed=False)
    raise TilegaugeError(f"{root} has no iree-compile; {hint}")


def interpreter_of(root: Path) -> str | None:
    """Returns the interpreter at `root`, if that is a virtual environment with IREE's runtime."""
    for folder in _program_folders(root):
        if (folder / "python").is_file() and any(folder.glob("../lib/python*/site-packages/iree/runtime")):
            return str(folder / "python")
    return None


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
    try:
        return metadata.version("iree-base-runtime")
    except metadata.PackageNotFoundError:
        raise TilegaugeError(f"IREE's runtime is not installed; {INSTALL_HINT}") from None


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
