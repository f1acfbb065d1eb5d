"""Says whether the folders that `tune` delivered still apply, to a model as it is now and to this IREE."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Failure
from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.eviction import using
from tilegauge.compiler.install import Toolchain, find_toolchain
from tilegauge.compiler.phases import compile_folders
from tilegauge.compiler.recipe import MODULE, SOURCES
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.compiler.spec import dropped_rules, read_rules
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, read_whole, write_whole
from tilegauge.core.machine import this_machine
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import Settings
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.ir.origins import read_rewritten
from tilegauge.records.result import Result, Row, load
from tilegauge.runtime import hostlock
from tilegauge.tuning.model_file import SOURCE_SUFFIXES, open_model
from tilegauge.tuning.session import describe_machine

_FILES = ("flags.txt", "spec.mlir")


def check(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    inputs: Sequence[Any] | None = None,
    on_progress: Listener | None = None,
    **options: Any,
) -> Result:
    """Compiles `model`, or else the folder's own source, with the folder's flags and spec. Nothing is run.

    `folder` is one that `tune` delivered, or the one that holds several. Each gets a row, which has failed unless the
    model compiles with every rule in force. `options` are `timeout`, `iree_bin_dir` and `cache_dir`.
    """
    settings = Settings.for_models(options)
    folders = _delivered(Path(folder))
    if model is not None:
        if Path(model).suffix.lower() not in SOURCE_SUFFIXES or not os.path.isfile(model):
            raise TilegaugeError(f"{os.fspath(model)} is not an .onnx, .mlir or .mlirbc file that can be read")
        if folders[1:] and len(folders := [path for path in folders if path.name == Path(model).stem]) != 1:
            raise TilegaugeError(f"{os.fspath(folder)} holds several winners; give the folder of that model's own")
    toolchain, rows = find_toolchain(settings.bin_dir), list[Row]()
    with using(settings.cache):
        for number, path in enumerate(folders):
            source = _source(path, Path(model) if model else None, dims, inputs or (), settings)
            progress = Progress(path.name, "compiling", number, len(folders))
            row: Row = {"name": path.resolve().name, "path": os.fspath(model or source), "median_ns": None}
            tell = partial(on_progress or (lambda _: None), progress)
            rows.append(row | {"samples_ns": []} | _verdict(toolchain, path, source, settings, tell))
    return Result("check", describe_machine(this_machine(), iree_compiler=toolchain.version), {}, rows)  # type: ignore[arg-type]


def _delivered(folder: Path) -> list[Path]:
    def is_one(path: Path) -> bool:
        return all((path / name).is_file() for name in _FILES)

    found = [folder] if is_one(folder) else sorted(filter(is_one, folder.iterdir())) if folder.is_dir() else []
    if not found:
        raise TilegaugeError(f"{folder} is not a folder that `tilegauge tune` wrote: it has no {' and '.join(_FILES)}")
    return found


def _source(
    folder: Path, model: Path | None, dims: Mapping[str, int] | None, inputs: Sequence[Any], settings: Settings
) -> Path:
    if model:
        sizes = dims or (_tuned_dims(folder) if model.suffix.lower() == ".onnx" and not inputs else {})
        return open_model(model, sizes, inputs, settings).path
    if not (own := [folder / name for name in SOURCES if (folder / name).is_file()]):
        raise TilegaugeError(f"{folder} has no source; give the model too")
    return own[0]


def _tuned_dims(folder: Path) -> dict[str, int]:
    parent = folder.resolve().parent
    rows = load(parent).results if (parent / RESULT_FILE).is_file() else []
    return next((dict(row.get("dims", {})) for row in rows if row.get("folder") == folder.resolve().name), {})


def _verdict(toolchain: Toolchain, folder: Path, source: Path, settings: Settings, tell: Callable[[], None]) -> Row:
    files = {name: read_whole(folder / name) for name in (*_FILES, REWRITES_FILE) if (folder / name).is_file()}
    spec, swaps = (files.get(name, b"").decode(errors="replace") for name in ("spec.mlir", REWRITES_FILE))
    rules, rewrites = read_rules(spec), read_rewrites(swaps)
    row: Row = {"rules": len(rules) + len(rewrites), "stale_rules": []}
    with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
        for name, content in files.items():
            write_whole(scratch / name, content)
        linked = SOURCES[source.suffix.lower() == ".mlirbc"]
        (scratch / linked).symlink_to(source.absolute())
        arguments = {scratch: ["@flags.txt", linked, "-o", MODULE]}
        phases = compile_folders(toolchain, arguments, 1, settings.timeout_s, math.inf, tell)[scratch]
    if isinstance(phases, Failure):
        return row | {"status": phases.status, "reason": phases.reason}
    applied = read_rewritten(phases.flow)
    stale = [f"{name} ({op})" for name, op in rewrites.items() if name not in applied]
    stale += [rule.step for rule in dropped_rules(rules, [phases.configured])]
    if not stale:
        return row | {"status": "compiled", "reason": ""}
    reason = f"{len(stale)} of {row['rules']} rules no longer match; tune again"
    return row | {"status": "compile_failed", "reason": reason, "stale_rules": stale}
