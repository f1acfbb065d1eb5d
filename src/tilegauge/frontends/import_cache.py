"""Keeps each model's import, so that it is made once."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path

from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.recipe import WEIGHTS_FILE
from tilegauge.core.digest import content_digest, digest
from tilegauge.core.errors import TilegaugeWarning
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends import guarded
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.importer import Graph, Sizes, waiting_process
from tilegauge.ir.editing.cache_step import Growth
from tilegauge.runtime import hostlock

_IMPORTED = "model.mlirbc"


@contextmanager
def import_started(path: Path, settings: Settings) -> Iterator[None]:
    """Starts the process for a `cached_import` within the block, unless this file has been imported before."""
    mark = make_folder(settings.cache / "imports") / digest(str(path), path.stat().st_mtime_ns)
    modules = [] if mark.exists() else IMPORTERS[path.suffix.lower()].slow_modules()
    with waiting_process(modules, settings.timeout_s) if modules else nullcontext():
        yield
    mark.touch()


def cached_import(
    path: Path, graph: Graph, shapes: Sequence[Sizes], settings: Settings, growth: Growth | None = None
) -> Path:
    """Returns the file of MLIR, in linalg and with its guards. A large model's weights lie beside it.

    It is bytecode, or text for a compiler of another release.

    Torq's compiler lowers a framework's ops in ways of its own, and gets them as they were imported.
    """
    toolchain, flags = find_toolchain(), guarded.lowering_flags(settings.compile_flags)
    lowering = (
        None if settings.target == "torq" else find_toolchain(settings.bin_dir) if settings.bin_dir else toolchain
    )
    releases = [graph.importer_release, toolchain.identity, lowering and [lowering.identity, guarded.REVISION, flags]]
    files = [path, *graph.weight_files]
    key = digest(list(map(content_digest, files)), shapes, releases, repr(growth), graph.pins)
    folder = make_folder(settings.cache / "imports" / key)
    source = folder / ("model.mlir" if lowering and lowering.is_foreign else _IMPORTED)
    proof, warning = folder / "digest", folder / "warning"
    parts = source, folder / WEIGHTS_FILE, warning

    def contents() -> str:
        return " ".join(content_digest(part) for part in parts if part.is_file())

    if not (source.is_file() and proof.is_file() and proof.read_bytes() == contents().encode()):
        with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
            IMPORTERS[path.suffix.lower()].write_mlir(path, shapes, scratch / _IMPORTED, settings.timeout_s, graph.pins)
            if lowering:
                names = [port.name for port in graph.inputs]
                files_of_import = scratch / _IMPORTED, scratch / source.name
                if text := guarded.write_guarded(*files_of_import, names, lowering, flags, settings.timeout_s, growth):
                    write_whole(scratch / warning.name, text)
            for part in (part for part in parts if (scratch / part.name).exists()):
                os.replace(scratch / part.name, part)
            write_whole(proof, contents())
    os.utime(folder)
    if warning.is_file():
        warnings.warn(warning.read_text(), TilegaugeWarning, stacklevel=1)
    return source
