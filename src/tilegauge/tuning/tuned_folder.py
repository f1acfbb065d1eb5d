"""The folder that `tune` writes: a delivery for each problem, and the result file that lists them all.

A delivery is replaced whole or not at all, several runs may share the folder, and no file of the user's is lost.
"""

import filecmp
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, ROUNDED_FILE, SOURCES, SPEC_FILE, WEIGHTS_FILE
from tilegauge.core.digest import digest, file_digest
from tilegauge.core.errors import TilegaugeError, explained
from tilegauge.core.files import RESULT_FILE, locked, make_folder
from tilegauge.core.overwrite import Folder, Record, check_replaceable, model_keys, write_output
from tilegauge.frontends.delivered import LOADER_FILE, MANIFEST_FILE
from tilegauge.frontends.formats import needs_import
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.records.result import JSON_FILE, Result, listing_of, load
from tilegauge.records.schema import TuneRow

_RECIPE = (FLAGS_FILE, SPEC_FILE, REWRITES_FILE, WEIGHTS_FILE, ROUNDED_FILE, *SOURCES)
_OUR_NAMES = (*_RECIPE, MODULE, MANIFEST_FILE, LOADER_FILE)
_VERB = "tune"  # and `build`, which writes the same files


class TunedFolder:
    def __init__(self, root: Path, problems: Sequence[Problem], rules: Path | None = None) -> None:
        """Finds out now, and not after the search, whether these problems can be delivered.

        `rules` is a delivery that they are built from, which makes them its model, perhaps with other weights.
        """
        self._root, self._has_written = make_folder(root), False
        inherited = _keys_of_delivery(rules) if rules else []
        self._keys = {problem.name: sorted({*keys_of(problem, root), *inherited}) for problem in problems}
        with explained(f"cannot write to {root}"), locked(root.resolve()):
            rows = _listed(root).results
            check_replaceable(root / RESULT_FILE, JSON_FILE, adds=True)
            for problem in problems:
                folder, record = self._checked(problem.name, rows)
                if record and folder.own_files() and (other := _other_function(problem, rows)):
                    raise TilegaugeError(f"{folder.path} is the folder of the function {other}; write elsewhere")

    def _checked(self, name: str, rows: Sequence[TuneRow]) -> tuple[Folder, Record | None]:
        """Returns the folder of a problem that may be delivered, and the record of what is there now."""
        folder = Folder(self._root / _folder_name(name, rows), _OUR_NAMES, derived=[MODULE])
        row = _row_of(name, rows)
        record = _record_of(row, folder) if row else None
        folder.check(record, _VERB, self._keys[name])
        return folder, record

    def _write(self, result: Result[TuneRow]) -> None:
        write_output(self._root / RESULT_FILE, JSON_FILE, result.to_json(), adds=True)
        self._has_written = True

    def save(self, run: Result[TuneRow], row: TuneRow, files: Path | None, is_finished: bool) -> TuneRow:
        """Delivers `files` and lists their row, unless an earlier delivery is to stay. Returns the row as it then is.

        `run` says what the row was measured on.
        """
        with explained(f"cannot write to {self._root}"), locked(self._root.resolve()):
            name, earlier = row["name"], _listed(self._root)
            before = _row_of(name, earlier.results)
            path = self._root / _folder_name(name, earlier.results)
            is_delivered = (path / FLAGS_FILE).exists()
            if before and files and _had_less_time(row, before) and _is_same_setup(run, earlier, before):
                is_finished = is_finished and not _holds_same_model(path, files)
            if before and is_delivered and not (files and (is_finished or _is_faster(row, before))):
                if self._has_written:
                    self._write(replace(earlier, interrupted=run.interrupted))
                return row | {"stopped": f"{row.get('stopped', '')} The earlier delivery stays.".strip()}
            if not files:
                self._write(_with_row(earlier, run, row))
                return row
            folder, record = self._checked(name, earlier.results)
            digests, keys = sorted(map(file_digest, files.iterdir())), self._keys[name]
            row = row | {"folder": folder.path.name, "file_digests": digests, "model_keys": keys}
            if before and is_delivered and "trials" in before and "trials" not in row:
                row.setdefault("note", "It replaces a tuned build; `tune` finds that again from its stored trials.")
            after = _with_row(earlier, run, row)
            # Wherever a kill comes, the next run must know for ours whichever files it finds.
            meanwhile = replace(after, interrupted=True)
            if before and record and folder.own_files():
                before["file_digests"], meanwhile = record.file_digests + digests, earlier
            folder.replace_files(files, partial(self._write, meanwhile))
            self._write(after)
            return row


def keys_of(problem: Problem, output: Path) -> list[str]:
    """Returns the `model_keys` by which the folder `output` knows a problem again."""
    if not isinstance(problem, Mlir):
        return [digest(problem.op)]
    if problem.identity:
        return [digest(problem.identity)]
    return model_keys(problem.source, output) + _keys_of_delivery(problem.source.parent)


def _keys_of_delivery(path: Path) -> list[str]:
    """A delivery stands for the model that it was made from. Any other folder has no keys."""
    listing = listing_of(path)
    return _keys_in(listing[1], path.resolve().parent) if listing else []


def _keys_in(row: TuneRow, root: Path) -> list[str]:
    """The rows of release 0.2.0 and before have only a path, which says nothing once it leads nowhere."""
    if "model_keys" in row:
        return row["model_keys"]
    path = Path(row.get("path", ""))
    return model_keys(path, root) if path.is_file() else []


def _other_function(problem: Problem, rows: Sequence[TuneRow]) -> str | None:
    """Each function of an MLIR file is a model of its own, though all get the file's name."""
    if not isinstance(problem, Mlir) or not problem.function or needs_import(problem.source):
        return None
    earlier = next((row.get("function") for row in rows if row["name"] == problem.name), None)
    return earlier if earlier != problem.function else None


def _record_of(row: TuneRow, folder: Folder) -> Record | None:
    if "folder" not in row:
        return None
    # The first releases listed no digests, so the files in the folder that a row names are taken as they are.
    digests = row.get("file_digests") or [file_digest(path) for path in folder.own_files() if path.is_file()]
    return Record(_VERB, _keys_in(row, folder.path.parent), digests)


def _listed(root: Path) -> Result[TuneRow]:
    if not (path := root / RESULT_FILE).exists():
        return Result("tune", {}, {})
    with suppress(TilegaugeError):
        if (result := load(path)).kind == "tune":
            return result
    raise TilegaugeError(f"{path} is not a result of `tune`; move it, or choose another folder")


def _row_of(name: str, rows: Sequence[TuneRow]) -> TuneRow | None:
    return next((row for row in rows if row["name"] == name), None)


def _folder_name(name: str, rows: Sequence[TuneRow]) -> str:
    """A name is the user's text: it must not lead out of the folder, or onto another's, on any file system."""
    taken = {RESULT_FILE, *(row["folder"].casefold() for row in rows if "folder" in row and row["name"] != name)}
    safe = re.sub(r"[^\w .,+=@()-]", "_", name).encode()[:200].decode(errors="ignore")
    stem = re.sub(r"^[.-]|[. ]$", "_", safe)
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(choice for choice in itertools.chain([stem], numbered) if choice.casefold() not in taken)


def _is_faster(row: TuneRow, before: TuneRow) -> bool:
    """Times from two runs do not compare, but their speed-ups over the default do."""
    return row["status"] == before["status"] and row.get("speedup_low", 0) > before.get("speedup_high", 1)


def _had_less_time(row: TuneRow, before: TuneRow) -> bool:
    """Says whether a search's budget was too small to get as far as the earlier one, even from its stored trials."""
    return "trials" in row and row.get("budget_s", 0) < min(before.get("budget_s", 0), before.get("elapsed_s", 0))


def _is_same_setup(run: Result[TuneRow], earlier: Result[TuneRow], before: TuneRow) -> bool:
    then = before.get("run") or {"machine": earlier.machine, "settings": earlier.settings}
    return run.machine == then["machine"] and {**run.settings, "budget_s": 0} == {**then["settings"], "budget_s": 0}


def _holds_same_model(path: Path, files: Path) -> bool:
    """Says whether a delivery differs from `files` only in what a search chooses."""
    fixed = [file.name for file in files.iterdir() if file.name not in (FLAGS_FILE, SPEC_FILE, REWRITES_FILE, MODULE)]
    return (path / MODULE).exists() and filecmp.cmpfiles(path, files, fixed, shallow=False)[0] == fixed


def _with_row(earlier: Result[TuneRow], run: Result[TuneRow], row: TuneRow) -> Result[TuneRow]:
    """Returns the run's result with every row of the folder. Those of unlike runs keep what they were measured on."""
    then, now = ({"machine": one.machine, "settings": one.settings, "tags": one.tags} for one in (earlier, run))
    rows = {
        other["name"]: other if then == now or "run" in other else other | {"run": then} for other in earlier.results
    }
    return replace(run, results=list((rows | {row["name"]: row}).values()))
