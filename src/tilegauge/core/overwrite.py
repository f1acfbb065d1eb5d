"""The one rule for the paths that users name: a verb replaces only what it wrote itself, as it wrote it.

A file of another kind, one that the user changed or made read-only, and another model's folder are refused, before the
work and again as it is written. A replaced file keeps its mode, and a kill or a full disk loses nothing.
"""

import ctypes
import glob
import os
import re
import shutil
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import msgspec

from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import (
    RESULT_FILE,
    locked,
    make_folder,
    remove_folder,
    remove_partial_files,
    replacing,
    write_whole,
)
from tilegauge.core.settings import cache_folder

RECORD_FILE = ".tilegauge.json"
_STAMP = "user.tilegauge.written"  # an extended attribute: the file's kind, and its digest as we wrote it
_ADVICE = "move it, or write elsewhere"
_START_BYTES = 1 << 20
_STAGING = ".delivery.partial"
_RENAME_EXCHANGE, _WORKING_FOLDER = 2, -100  # as Linux numbers them


@dataclass(frozen=True)
class Kind:
    """A kind of file that a verb writes."""

    name: str  # for messages, with its article
    start: bytes = b""  # a regular expression for how such a file begins

    def includes(self, path: Path) -> bool:
        with path.open("rb") as stream:
            return bool(re.match(self.start, stream.read(_START_BYTES), re.DOTALL))


CAPTURE = Kind("a capture", rb"IRPF|[^\n]*dispatch_name,[^\n]*timestamp_us")  # IREE's, or the trace of Torq


def _refusal(path: Path, cause: str) -> TilegaugeError:
    return TilegaugeError(f"{path} {cause}; {_ADVICE}")


def _refuse_read_only(path: Path) -> None:
    # The superuser has access to everything, but has marked the file all the same.
    if not (os.access(path, os.W_OK) and path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)):
        raise TilegaugeError(f"cannot write {path}: it is read-only")


def _stamp(kind: Kind, path: Path) -> bytes:
    return f"{kind.name}, {file_digest(path)}".encode()


def _stamp_copy(path: Path) -> Path:
    """Returns where the cache keeps the file's stamp too, since an editor that saves by renaming drops attributes."""
    return cache_folder() / "stamps" / digest(str(path.resolve()))


def _is_as_written(path: Path, kind: Kind) -> bool | None:
    """Returns None for a file without a stamp, such as one from another machine."""
    with suppress(OSError, AttributeError):
        return os.getxattr(path, _STAMP) == _stamp(kind, path)
    with suppress(OSError):
        return _stamp_copy(path).read_bytes() == _stamp(kind, path)
    return None


def check_replaceable(path: Path, kind: Kind, sources: Sequence[str] = (), adds: bool = False) -> None:
    """Raises TilegaugeError unless a file of this kind may be written at `path`.

    `sources` are the verb's inputs. With `adds`, the new file will hold all that the old one does, so edits do no harm.
    """
    failure = f"cannot {'append to' if adds else 'write'} {path}"
    with explained(failure):
        if path.is_dir():
            raise TilegaugeError(f"{failure}: it is a folder")
        if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
            return
        if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
            raise TilegaugeError(f"cannot write {path}: its folder is missing or read-only")
        if not path.exists():
            return
        inputs = [os.path.join(source, RESULT_FILE) if os.path.isdir(source) else source for source in sources]
        if any(os.path.exists(source) and path.samefile(source) for source in inputs):
            raise TilegaugeError(f"writing {path} would overwrite an input of this command")
        _refuse_read_only(path)
        is_as_written = _is_as_written(path, kind)
        if is_as_written or not path.stat().st_size:
            return
        if not kind.includes(path):
            raise TilegaugeError(f"{failure}: it is not {kind.name} that tilegauge wrote; {_ADVICE}")
        if is_as_written is False and not adds:
            raise TilegaugeError(f"{failure}: it has been changed since tilegauge wrote it; {_ADVICE}")


@contextmanager
def replacing_output(path: Path, kind: Kind, adds: bool = False) -> Iterator[BinaryIO]:
    """Yields a stream whose content replaces the file once the block ends, if `check_replaceable` allows that."""
    check_replaceable(path, kind, adds=adds)
    keeps_edits = adds and _is_as_written(path, kind) is False
    remove_partial_files(path.resolve().parent)
    with replacing(path) as stream:
        yield stream
        stream.flush()
        if not (written := Path(stream.name)).is_file():  # a pipe cannot be read back
            return
        stamp = b"edited" if keeps_edits else _stamp(kind, written)
        with suppress(OSError):
            _stamp_copy(path).unlink()  # after a kill, it would be that of the wrong file
        with suppress(OSError, AttributeError):
            os.setxattr(written, _STAMP, stamp)
    with suppress(TilegaugeError):  # a cache that cannot be written is no reason to fail
        make_folder(_stamp_copy(path).parent)
        write_whole(_stamp_copy(path), stamp)


def write_output(path: Path, kind: Kind, content: bytes | str, adds: bool = False) -> None:
    with replacing_output(path, kind, adds) as stream:
        stream.write(content.encode() if isinstance(content, str) else content)


@dataclass(frozen=True)
class Record:
    """What a verb wrote into a folder."""

    verb: str
    model_keys: list[str]  # see `model_keys`; none where the model is not known
    file_digests: list[str]


def model_keys(model: Path, output: Path) -> list[str]:
    """Returns what a folder knows its model again by. One key in common is enough.

    A model is its path, so it stays the same with new weights, in another format, and when it moves with `output`.
    """
    place = Path(os.path.abspath(model.parent), model.stem)
    return [digest(str(place)), digest(os.path.relpath(place.parent.resolve() / place.name, output.resolve()))]


@dataclass(frozen=True)
class Folder:
    """A folder in which the files that match the patterns `names` are a verb's, and all others are the user's."""

    path: Path
    names: Collection[str]
    derived: Collection[str] = ()  # those that the user may have built again from the others, and can once more

    def own_files(self) -> list[Path]:
        present = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [path for path in present if any(fnmatchcase(path.name, name) for name in self.names)]

    def check(self, earlier: Record | None, verb: str, keys: Collection[str]) -> None:
        """Raises TilegaugeError unless the verb may replace its files here with those of the model with these keys."""
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise _refusal(self.path, "is a file")
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        _refuse_read_only(nearest)
        for path in self.own_files():
            if not earlier or earlier.verb != verb or path.is_symlink() or not path.is_file():
                raise _refusal(path, f"is not known to be a file that `{verb}` wrote")
            if earlier.model_keys and keys and set(keys).isdisjoint(earlier.model_keys):
                raise _refusal(self.path, "is the folder of another model, or of one at another path")
            if path.name not in self.derived and file_digest(path) not in earlier.file_digests:
                raise _refusal(path, f"is not as `{verb}` wrote it")
            _refuse_read_only(path)

    def replace_files(self, files: Path, record_both: Callable[[], None]) -> None:
        """Puts copies of those in `files` in the place of the verb's own. The caller locks the parent folder.

        That takes one rename where the system allows, and elsewhere one for each file. Just before, `record_both` must
        record the old and the new files as the verb's, so that the next run knows whichever a kill has left.
        """
        folder = self.path.resolve()
        # Exchanged for another, the working folder would leave the user's shell in one that is gone.
        is_fixed = Path.cwd().is_relative_to(folder) or folder.is_mount() or not os.access(folder.parent, os.W_OK)
        staging = (folder if is_fixed else folder.parent) / _STAGING
        remove_folder(staging)  # a run that was killed may have left it
        try:
            make_folder(staging)
            for file in files.iterdir():
                shutil.copyfile(file, staging / file.name)
                shutil.copymode(old if (old := folder / file.name).exists() else file, staging / file.name)
            record_both()
            names, own = os.listdir(files), [path.name for path in self.own_files()]
            if not folder.exists():
                staging.rename(folder)
            elif is_fixed or not _is_exchanged(folder, staging, own):
                for name in names:
                    (staging / name).replace(folder / name)
                for name in set(own).difference(names):
                    (folder / name).unlink()
        finally:
            remove_folder(staging)


def _is_exchanged(folder: Path, staging: Path, left_out: Collection[str]) -> bool:
    """Links the user's files into `staging`, and swaps the two folders in one step, if the system can."""

    def ignore(parent: str, _: list[str]) -> Collection[str]:
        return left_out if Path(parent) == folder else ()

    if not (exchange := getattr(ctypes.CDLL(None), "renameat2", None)):
        return False
    try:
        shutil.copytree(folder, staging, symlinks=True, ignore=ignore, copy_function=os.link, dirs_exist_ok=True)
    except OSError:  # another user's file, or a file system without links
        return False
    return bool(exchange(_WORKING_FOLDER, bytes(staging), _WORKING_FOLDER, bytes(folder), _RENAME_EXCHANGE) == 0)


class OwnedFolder:
    """A folder that one verb fills, and which keeps its record in itself. It is checked as this object is made."""

    def __init__(
        self,
        path: Path,
        verb: str,
        names: Collection[str],
        models: Sequence[Path] = (),
        derived: Collection[str] = (),
        keys: Sequence[str] = (),
    ) -> None:
        """`names` and `derived` are as in `Folder`. The model is named by its files, or by `keys` that it has."""
        self.path, self._folder, self._verb = path, Folder(path, names, derived), verb
        self._keys = [*keys, *(key for model in models for key in model_keys(model, path))]
        with explained(f"cannot write to {path}"):
            self._checked_record()

    def _checked_record(self) -> Record | None:
        path, record = self.path, None
        with suppress(FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
            record = msgspec.json.decode((path / RECORD_FILE).read_bytes(), type=Record)
        others = [file for file in path.iterdir() if file.suffix != ".partial"] if path.is_dir() else []
        if others and not (record and record.verb == self._verb):
            raise TilegaugeError(f"the folder {path} holds other files, or an older tilegauge's; {_ADVICE}")
        self._folder.check(record, self._verb, self._keys)
        return record

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields an empty folder, whose files replace the verb's earlier ones once the block ends without an error."""
        path = self.path

        def write(digests: list[str]) -> None:
            write_whole(make_folder(path) / RECORD_FILE, msgspec.json.encode(Record(self._verb, self._keys, digests)))

        with TemporaryDirectory(prefix="tilegauge-") as scratch:
            yield (files := Path(scratch))
            with explained(f"cannot write to {path}"), locked(make_folder(path.resolve().parent)):
                # A file that the verb did not announce must not replace one of the user's either.
                self._folder = replace(self._folder, names=[*self._folder.names, *map(glob.escape, os.listdir(files))])
                earlier, digests = self._checked_record(), sorted(map(file_digest, files.iterdir()))
                self._folder.replace_files(files, partial(write, digests + (earlier.file_digests if earlier else [])))
                write(digests)
                remove_partial_files(path)
