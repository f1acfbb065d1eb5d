"""The folder that `tune` writes: a delivery for each problem, and the result file that lists them all.

A delivery is replaced whole or not at all, several runs may share the folder, and no file of the user's is lost.
"""

import ctypes
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, SOURCES, SPEC_FILE, WEIGHTS_FILE
from tilegauge.core.digest import file_digest
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import RESULT_FILE, locked, make_folder, remove_folder, replacing, write_whole
from tilegauge.frontends.delivered import LOADER_FILE, MANIFEST_FILE, read_manifest
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.records.result import Result, load
from tilegauge.records.schema import TuneRow

_OUR_NAMES = (FLAGS_FILE, SPEC_FILE, REWRITES_FILE, MODULE, WEIGHTS_FILE, MANIFEST_FILE, LOADER_FILE, *SOURCES)
_STAGING = ".delivery.partial"
_RENAME_EXCHANGE, _WORKING_FOLDER = 2, -100  # as Linux numbers them


class TunedFolder:
    def __init__(self, root: Path, names: Iterable[str]) -> None:
        """Finds out now, and not after the search, whether the problems with these names can be delivered."""
        self._root, self._has_written = make_folder(root).resolve(), False
        with explained(f"cannot write to {root}"), locked(self._root):
            rows = self._earlier().results
            for name in names:
                self._refuse_foreign_files(self._root / _folder_name(name, rows), _row_of(name, rows))
        if not os.access(self._root, os.W_OK):
            raise TilegaugeError(f"cannot write to {root}: it is read-only")

    def _earlier(self) -> Result[TuneRow]:
        path = self._root / RESULT_FILE
        if not path.exists():
            return Result("tune", {}, {})
        with suppress(TilegaugeError):
            if (result := load(path)).kind == "tune":
                return result
        raise TilegaugeError(f"{path} is not a result of `tune`; move it, or choose another folder")

    def _refuse_foreign_files(self, folder: Path, row: TuneRow | None) -> None:
        if folder.exists() and not folder.is_dir():
            raise TilegaugeError(f"{folder} is a file; move it, or choose another folder with -o")
        present = [folder / name for name in _OUR_NAMES if os.path.lexists(folder / name)]
        if foreign := [path for path in present if not _is_ours(path, row)]:
            raise TilegaugeError(f"{foreign[0]} is not as `tune` wrote it; move it, or choose another folder with -o")

    def save(self, run: Result[TuneRow], row: TuneRow, files: Path | None, is_finished: bool) -> TuneRow:
        """Delivers `files` and lists their row, unless an earlier delivery is to stay. Returns the row as it then is.

        `run` says what the row was measured on.
        """
        with explained(f"cannot write to {self._root}"), locked(self._root):
            earlier = self._earlier()
            before = _row_of(row["name"], earlier.results)
            folder = self._root / _folder_name(row["name"], earlier.results)
            is_delivered = bool(before and "folder" in before and (folder / FLAGS_FILE).exists())
            if before and is_delivered and not (files and (is_finished or _is_faster(row, before))):
                if self._has_written:
                    write_whole(self._root / RESULT_FILE, replace(earlier, interrupted=run.interrupted).to_json())
                return row | {"stopped": f"{row.get('stopped', '')} The earlier delivery stays.".strip()}
            self._has_written = True
            if not files:
                write_whole(self._root / RESULT_FILE, _with_row(earlier, run, row).to_json())
                return row
            self._refuse_foreign_files(folder, before)
            row = row | {"folder": folder.name, "file_digests": sorted(map(file_digest, files.iterdir()))}
            self._deliver(files, folder.resolve(), earlier, before, _with_row(earlier, run, row), row["file_digests"])
            return row

    def _deliver(
        self, files: Path, folder: Path, earlier: Result, before: TuneRow | None, after: Result, digests: list[str]
    ) -> None:
        staging = folder.with_name(_STAGING)
        remove_folder(staging)  # a run that was killed may have left it
        with ExitStack() as stack:
            stack.callback(remove_folder, staging)
            if folder.is_dir():
                shutil.copytree(folder, staging, symlinks=True, copy_function=_link)
            for name in _OUR_NAMES:
                (make_folder(staging) / name).unlink(missing_ok=True)
            for file in files.iterdir():
                shutil.copyfile(file, staging / file.name)
            if before and "file_digests" in before:
                # If we are killed between the two renames below, the next run must still know the files for ours.
                before["file_digests"] += digests
                write_whole(self._root / RESULT_FILE, earlier.to_json())
            with replacing(self._root / RESULT_FILE) as stream:
                stream.write(after.to_json().encode())
                stream.flush()
                _exchange(staging, folder)


def _row_of(name: str, rows: Sequence[TuneRow]) -> TuneRow | None:
    return next((row for row in rows if row["name"] == name), None)


def _folder_name(name: str, rows: Sequence[TuneRow]) -> str:
    """A name is the user's text: it must not lead out of the folder, or onto another's, on any file system."""
    taken = {RESULT_FILE, *(row["folder"].casefold() for row in rows if "folder" in row and row["name"] != name)}
    safe = re.sub(r"[^\w .,+=@()-]", "_", name).encode()[:200].decode(errors="ignore")
    stem = re.sub(r"^[.-]|[. ]$", "_", safe)
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(choice for choice in itertools.chain([stem], numbered) if choice.casefold() not in taken)


def _is_ours(path: Path, row: TuneRow | None) -> bool:
    """A row lists the digests of its files. A delivery without such a row is known by being whole."""
    folder = path.parent
    if path.is_symlink() or not path.is_file():
        return False
    if row and "file_digests" in row:
        # The user may have built the module again, and it can be built once more.
        return path.name == MODULE or file_digest(path) in row["file_digests"]
    if path.name in (MANIFEST_FILE, LOADER_FILE):
        return all(map(Path.is_file, (folder / MANIFEST_FILE, folder / LOADER_FILE))) and _has_manifest(folder)
    is_whole = all((folder / name).is_file() for name in (FLAGS_FILE, SPEC_FILE, MODULE))
    if not is_whole or not any((folder / name).is_file() for name in SOURCES):
        return False
    return path.name != REWRITES_FILE or REWRITES_FILE.encode() in (folder / FLAGS_FILE).read_bytes()


def _has_manifest(folder: Path) -> bool:
    with suppress(TilegaugeError):
        return bool(read_manifest(folder))
    return False


def _is_faster(row: TuneRow, before: TuneRow) -> bool:
    """Times from two runs do not compare, but their speed-ups over the default do."""
    return row["status"] == before["status"] and row.get("speedup_low", 0) > before.get("speedup_high", 1)


def _with_row(earlier: Result[TuneRow], run: Result[TuneRow], row: TuneRow) -> Result[TuneRow]:
    """Returns the run's result with every row of the folder. Those of unlike runs keep what they were measured on."""
    then, now = ({"machine": one.machine, "settings": one.settings, "tags": one.tags} for one in (earlier, run))
    rows = {
        other["name"]: other if then == now or "run" in other else other | {"run": then} for other in earlier.results
    }
    return replace(run, results=list((rows | {row["name"]: row}).values()))


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another user's file, or a file system without links
        shutil.copy2(source, target)


def _exchange(new: Path, folder: Path) -> None:
    """Puts `new` in the folder's place. Where the file system cannot do that in one step, the old one stands aside."""
    if not folder.exists():
        new.rename(folder)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if not exchange or exchange(_WORKING_FOLDER, bytes(new), _WORKING_FOLDER, bytes(folder), _RENAME_EXCHANGE):
        aside = folder.rename(folder.with_name(f"{folder.name}.before-{os.urandom(4).hex()}"))
        new.rename(folder)
        aside.rename(new)
