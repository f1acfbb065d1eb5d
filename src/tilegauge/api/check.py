"""Says whether the folders that `tune` delivered still apply, to a model as it is now and to this IREE."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

from tilegauge.api.options import CheckOptions, Listener, Progress, refuse_unknown
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import BuildCache, using
from tilegauge.compiler.compiler import Compiler
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.recipe import FLAGS_FILE, SOURCES, SPEC_FILE, WEIGHTS_FILE
from tilegauge.compiler.rewrites import read_rewrites
from tilegauge.compiler.spec import dropped_entries, read_entries
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import RESULT_FILE, read_whole
from tilegauge.core.machine import this_machine
from tilegauge.core.settings import Settings, from_options
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.formats import is_source, needs_import
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.open_sizes import Dims
from tilegauge.ir.marks import REWRITES_FILE
from tilegauge.ir.ops import UnreadableIr
from tilegauge.records.result import Result, load
from tilegauge.records.schema import CheckRow, Status, untimed
from tilegauge.runtime import hostlock
from tilegauge.tuning.session import describe_machine

_FILES = (FLAGS_FILE, SPEC_FILE)


def check(
    folder: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    *,
    on_progress: Listener | None = None,
    **options: Unpack[CheckOptions],
) -> Result[CheckRow]:
    """Compiles `model`, or else the folder's own source, with the folder's flags and spec. Nothing is run.

    `folder` is one that `tune` delivered, or the one that holds several. Each gets a row, which has failed unless the
    model compiles with every rewrite and spec entry in force.
    """
    refuse_unknown("check", options, CheckOptions)
    settings = Settings.for_models(options)
    folders = _delivered(Path(folder))
    if model is not None:
        if not is_source(Path(model)) or not os.path.isfile(model):
            raise TilegaugeError(f"{os.fspath(model)} is not an .onnx, .mlir or .mlirbc file that can be read")
        if len(folders) > 1:
            folders = [path for path in folders if path.name == Path(model).stem]
        if len(folders) != 1:
            raise TilegaugeError(f"{os.fspath(folder)} holds several winners; give the folder of that model's own")
    toolchain, rows = find_toolchain(settings.bin_dir), list[CheckRow]()
    with using(settings.cache):
        compiler = Compiler(toolchain, BuildCache(settings.cache), target_identity="", jobs=1)
        for number, path in enumerate(folders):
            source = _source(path, Path(model) if model else None, options, settings)
            report = partial(on_progress or (lambda _: None), Progress(path.name, "compiling", number, len(folders)))
            weights = source.with_name(WEIGHTS_FILE)
            build = Build(source, (), delivery=True, weights=weights if weights.is_file() else None, recipe=path)
            with hostlock.busy():
                binary = compiler.compile([build], settings.timeout_s, on_poll=report)[build]
            rows.append(_row(path, os.fspath(model or source), binary))
            if isinstance(binary, Binary):
                compiler.discard(binary)
    return Result("check", describe_machine(this_machine(), iree_compiler=toolchain.version), {}, rows)


def _delivered(folder: Path) -> list[Path]:
    def is_one(path: Path) -> bool:
        return not path.name.endswith(".partial") and all((path / name).is_file() for name in _FILES)

    found = [folder] if is_one(folder) else sorted(filter(is_one, folder.iterdir())) if folder.is_dir() else []
    if not found:
        raise TilegaugeError(f"{folder} is not a folder that `tilegauge tune` wrote: it has no {' and '.join(_FILES)}")
    return found


def _source(folder: Path, model: Path | None, options: CheckOptions, settings: Settings) -> Path:
    if model:
        problem = from_options(Mlir, {**options, "path": model})
        if needs_import(model) and not (problem.dims or problem.inputs or problem.cases):
            problem = replace(problem, dims=_tuned_dims(folder))
        return import_file(problem, settings).source
    if not (own := [folder / name for name in SOURCES if (folder / name).is_file()]):
        raise TilegaugeError(f"{folder} has no source; give the model too")
    return own[0]


def _tuned_dims(folder: Path) -> Dims:
    parent = folder.resolve().parent
    rows = load(parent).results if (parent / RESULT_FILE).is_file() else []
    own = (row for row in rows if row.get("folder") == folder.resolve().name)
    return next(({**row.get("dims", {}), **row.get("open_dims", {})} for row in own), {})


def _row(folder: Path, model: str, binary: Binary | Failure) -> CheckRow:
    try:
        entries = read_entries(read_whole(folder / SPEC_FILE))
        rewrites = read_rewrites(read_whole(folder / REWRITES_FILE)) if (folder / REWRITES_FILE).is_file() else {}
    except UnreadableIr:
        if isinstance(binary, Binary):
            raise
        entries, rewrites = [], {}  # the compiler's own reason says more
    status: Status = "compiled"
    count, reason, stale = len(entries) + len(rewrites), "", []
    if isinstance(binary, Failure):
        status, reason = binary.status, binary.reason
    else:
        stale = [f"{name} ({op})" for name, op in rewrites.items() if name not in binary.rewritten]
        if entries:
            stale += dropped_entries(entries, binary.dispatches.values())
    if stale:
        status, reason = "compile_failed", f"{len(stale)} of {count} rules no longer match; tune again"
    row: CheckRow = {"name": folder.resolve().name, "path": model, **untimed(status, reason)}
    return row | {"rules": count, "stale_rules": stale}
