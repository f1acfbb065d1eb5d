"""Finds the IREE that `--iree` names: a release, which is installed into the cache, an environment or a build."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import locked, make_folder, remove_folder
from tilegauge.core.units import printable

RELEASES_FOLDER = "releases"  # in the cache
_NUMBER = re.compile(r"v?(\d+\.\d+(?:\.\d+(?:rc\d+)?)?)")
_PACKAGES = ("iree-base-compiler", "iree-base-runtime")
_PROGRAM_FOLDERS = ("iree/compiler/_mlir_libs", "iree/_runtime_libs")  # in those
_RUNNERS = ("iree-run-module", "iree-benchmark-module", "iree-dump-module")
_UNFINISHED = "installing-"


@dataclass(frozen=True)
class Iree:
    """An IREE that the user named. Without a `bin_dir`, it is the one that is installed with us."""

    name: str  # as the user gave it
    bin_dir: Path | None = None  # has iree-compile
    python: tuple[str, ...] = ()  # the command for an interpreter that imports its runtime, if there is one

    @property
    def label(self) -> str:
        return f"IREE {self.name}" if _NUMBER.fullmatch(self.name) else self.name

    @property
    def has_runners(self) -> bool:
        """Whether `bin_dir` has the programs that run modules. A build may have only the compiler."""
        return bool(self.bin_dir and all(shutil.which(self.bin_dir / name) for name in _RUNNERS))


def find_iree(name: str | os.PathLike[str], cache: Path, flag: str = "--iree") -> Iree:
    """Installs a release that the cache lacks. `flag` is the one that gave the name."""
    if not isinstance(name, str | os.PathLike):
        raise TilegaugeError(f'{flag}: give a release as text, such as "3.10", not as {name!r}')
    if not (number := _release_number(name)):
        return _in_folder(os.fspath(name), flag)
    if _is_installed_with_us(number):
        return Iree(os.fspath(name))
    folder = release_folder(number, cache)
    if not folder.is_dir():
        with explained(f"cannot install IREE {number} into {folder.parent}"), locked(make_folder(folder.parent)):
            if not folder.is_dir():  # another run may have been sooner
                _install(number, folder)
    with suppress(OSError):
        os.utime(folder)  # the cache drops what has been unused for longest
    # Our own interpreter, with the release ahead of our IREE. So it needs no NumPy of its own.
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return Iree(os.fspath(name), folder / "bin", ("env", f"PYTHONPATH={search_path}", sys.executable))


def needs_install(name: str, cache: Path) -> bool:
    number = _release_number(name)
    return bool(number and not _is_installed_with_us(number) and not release_folder(number, cache).is_dir())


def release_folder(number: str, cache: Path) -> Path:
    return cache / RELEASES_FOLDER / f"iree-{number}-{sys.implementation.cache_tag}-{platform.machine()}"


def _release_number(name: str | os.PathLike[str]) -> str | None:
    """A folder that is named like a release is a folder."""
    found = _NUMBER.fullmatch(name) if isinstance(name, str) and not os.path.exists(name) else None
    return found[1] if found else None


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _is_installed_with_us(number: str) -> bool:
    return all(f"{installed_version(package)}.".startswith(f"{number}.") for package in _PACKAGES)


def _in_folder(name: str, flag: str) -> Iree:
    root, hint = Path(name).expanduser().absolute(), "give a release's number, a virtual environment or a build folder"
    if not name or not root.exists():
        raise TilegaugeError(f"{flag}: there is no {name or 'name'}; {hint}")
    folders = [root.parent] if root.is_file() else [root, root / "bin", root / "tools"]
    for folder in folders:
        if (folder / "python").is_file() and any(folder.glob("../lib/python*/site-packages/iree/runtime")):
            return Iree(name, folder, (str(folder / "python"), "-E"))  # PYTHONPATH may have another IREE
        if shutil.which(folder / "iree-compile"):
            return Iree(name, folder)
    raise TilegaugeError(f"{flag}: {name} has no iree-compile; {hint}")


def _install(number: str, folder: Path) -> None:
    """The folder appears whole or not at all. The caller holds the lock, so any other unfinished one is abandoned."""
    for abandoned in folder.parent.glob(f"{_UNFINISHED}*"):
        remove_folder(abandoned)
    scratch = Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=folder.parent))
    try:
        _fetch(number, fetched := scratch / "release", scratch)
        # The launchers that pip writes would start the programs of our own IREE.
        remove_folder(fetched / "bin")
        make_folder(fetched / "bin")
        for program in (path for inner in _PROGRAM_FOLDERS for path in (fetched / inner).glob("iree-*")):
            (fetched / "bin" / program.name).symlink_to(Path("..", program.relative_to(fetched)))
        folder.unlink(missing_ok=True)  # a link whose target is gone
        fetched.rename(folder)
    finally:
        remove_folder(scratch)


def _fetch(number: str, target: Path, scratch: Path) -> None:
    if find_spec("pip"):
        installer = [sys.executable, "-P", "-m", "pip", "install", "--no-input", "--disable-pip-version-check"]
        installer += ["--no-compile", "--no-user", "--retries=1"]
    elif uv := shutil.which("uv"):
        installer = [uv, "pip", "install", "--python", sys.executable]
    else:
        raise TilegaugeError(f"installing IREE {number} needs pip or uv; or give a virtual environment that has it")
    wanted = f"{number}.*" if number.count(".") == 1 else number
    command = [*installer, "--no-deps", "--only-binary=:all:", f"--target={target}"]
    command += [f"{package}=={wanted}" for package in _PACKAGES]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if done.returncode:
        raise TilegaugeError(_why_not(number, done.stderr.decode(errors="replace")))


def _why_not(number: str, log: str) -> str:
    if offered := re.search(r"from versions: (\d.*)\)", log):
        return f"there is no IREE {number} for this Python; the newest are {', '.join(offered[1].split(', ')[-5:])}"
    if "there is no version of" in log or re.search(r"only the following versions|only \S+ is available", log):
        return f"there is no IREE {number} for this Python"
    if re.search("from versions: none|Failed to fetch|not found in the", log):
        hint = "check the network and pip's settings, or give a virtual environment that has it"
        return (
            f"cannot install IREE {number}: the package index does not answer, or has no IREE for this Python; {hint}"
        )
    last_line = log.strip().rpartition("\n")[2]
    return f"cannot install IREE {number}: {printable(last_line[:200])}"
