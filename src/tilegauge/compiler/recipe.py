"""A build as a folder, from which stock iree-compile makes the module without tilegauge."""

from collections.abc import Mapping
from pathlib import Path

from tilegauge.compiler.build import Build
from tilegauge.compiler.flag_files import with_absolute_paths
from tilegauge.compiler.rewrites import REWRITE_FLAG
from tilegauge.compiler.spec import spec_flag, spec_text
from tilegauge.core.files import copy_whole, make_folder, write_whole
from tilegauge.core.flags import flags_text, read_flags
from tilegauge.ir.marks import REWRITES_FILE

MODULE = "tuned.vmfb"
SOURCES = ("source.mlir", "source.mlirbc")
WEIGHTS_FILE, WEIGHTS_SCOPE = "weights.irpa", "model"  # of a large import
ROUNDED_FILE, ROUNDED_SCOPE = "rounded.irpa", "rounded"  # the weights that were rounded with the help of cases
_IMPORT_FLAG = "--iree-parameter-import"
_BEFORE_DISPATCHES = (_IMPORT_FLAG, "--iree-preprocessing-")
_MOST_EMBEDDED_BYTES = 2 << 30  # a module with more reads its weights from their file as it loads
FLAGS_FILE, SPEC_FILE = "flags.txt", "spec.mlir"


def write_recipe(build: Build, folder: Path, link: bool = False) -> list[str]:
    """Returns the arguments that compile it, when run in the folder. With `link`, the user's file is not copied."""
    is_bytecode = isinstance(build.source, Path) and build.source.suffix.lower() == ".mlirbc"
    source = make_folder(folder) / SOURCES[is_bytecode]
    if isinstance(build.source, str):
        write_whole(source, build.source)
    elif link:
        source.symlink_to(build.source.absolute())
    else:
        copy_whole(build.source, source)
    for name, path in ((WEIGHTS_FILE, build.weights), (ROUNDED_FILE, build.rounded_weights)):
        if path and link:
            (folder / name).symlink_to(path.absolute())
        elif path:
            copy_whole(path, folder / name)
    if build.recipe:
        for name in (FLAGS_FILE, SPEC_FILE, REWRITES_FILE, ROUNDED_FILE):
            if (build.recipe / name).is_file():
                copy_whole(build.recipe / name, folder / name)
    else:
        _write_flags_and_specs(build, folder)
    return [f"@{FLAGS_FILE}", source.name, "-o", MODULE]


def write_kernel_recipe(source: str, model: Path, folder: Path) -> list[str]:
    """Writes the recipe of one kernel, with those flags and specs of the `model`'s recipe that act on a dispatch."""
    flags = [flag for flag in read_flags(model / FLAGS_FILE) if not flag.startswith(_BEFORE_DISPATCHES)]
    write_whole(folder / FLAGS_FILE, flags_text(flags))
    write_whole(folder / SOURCES[0], source)
    copy_whole(model / SPEC_FILE, folder / SPEC_FILE)
    return [f"@{FLAGS_FILE}", SOURCES[0], "-o", MODULE]


def weights_beside(source: Path) -> Path | None:
    """Returns the parameter file of a large import, or None for a source that holds its weights itself."""
    weights = source.with_name(WEIGHTS_FILE)
    return weights if weights.is_file() else None


def rebuild_of(folder: Path, source: Path) -> Build:
    """Returns the build of a source with a delivered folder's flags and specs."""
    return Build(source, (), delivery=True, weights=weights_beside(source), recipe=folder)


def reads_weights_file(folder: Path) -> bool:
    """Says whether a delivery's weights are too large to be in its module."""
    return (folder / WEIGHTS_FILE).is_file() and (folder / WEIGHTS_FILE).stat().st_size > _MOST_EMBEDDED_BYTES


def import_flags(files: Mapping[str, object]) -> list[str]:
    """Returns the flags that put parameter files, given by their scopes, into the module."""
    flags = [f"{_IMPORT_FLAG}={scope}={file}" for scope, file in files.items()]
    return [*flags, f"{_IMPORT_FLAG}-maximum-size={_MOST_EMBEDDED_BYTES}"] if files else []


def _write_flags_and_specs(build: Build, folder: Path) -> None:
    flags = list(map(with_absolute_paths, build.all_flags))
    if not any(flag.startswith(spec_flag(flags)) for flag in flags):
        flags.append(f"{spec_flag(flags)}={SPEC_FILE}")
    if build.rewrites:
        flags.append(f"{REWRITE_FLAG}={REWRITES_FILE}")
        write_whole(folder / REWRITES_FILE, build.rewrites)
    embedded = {WEIGHTS_SCOPE: WEIGHTS_FILE} if build.weights and not reads_weights_file(folder) else {}
    flags += import_flags(embedded | ({ROUNDED_SCOPE: ROUNDED_FILE} if build.rounded_weights else {}))
    write_whole(folder / SPEC_FILE, spec_text(build.rules))
    write_whole(folder / FLAGS_FILE, flags_text(flags))
