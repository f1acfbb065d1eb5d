"""Keeps each model's import, so that it is made once."""

import os
from collections.abc import Sequence
from pathlib import Path

from tilegauge.compiler.cache import BuildCache
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.recipe import WEIGHTS_FILE
from tilegauge.core.digest import content_digest, digest, file_digest
from tilegauge.core.files import make_folder, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends import guarded
from tilegauge.frontends.formats import IMPORTERS
from tilegauge.frontends.importer import Graph, Sizes
from tilegauge.runtime import hostlock


def cached_import(path: Path, graph: Graph, shapes: Sequence[Sizes], settings: Settings) -> Path:
    """Returns the file of MLIR, in linalg and with its guards. A large model's weights lie beside it.

    Torq's compiler lowers a framework's ops in ways of its own, and gets them as they were imported.
    """
    toolchain, flags = find_toolchain(), guarded.lowering_flags(settings.compile_flags)
    lowering = (
        None if settings.target == "torq" else find_toolchain(settings.bin_dir) if settings.bin_dir else toolchain
    )
    releases = [graph.importer_release, toolchain.identity, lowering and [lowering.identity, guarded.REVISION, flags]]
    files = [path, *graph.weight_files]
    folder = make_folder(settings.cache / "imports" / digest(list(map(file_digest, files)), shapes, releases))
    source, proof = folder / "model.mlirbc", folder / "digest"
    parts = source, folder / WEIGHTS_FILE

    def contents() -> str:
        return " ".join(content_digest(part) for part in parts if part.is_file())

    if not (source.is_file() and proof.is_file() and proof.read_bytes() == contents().encode()):
        with BuildCache(settings.cache).scratch() as scratch, hostlock.busy():
            IMPORTERS[path.suffix.lower()].write_mlir(path, shapes, scratch / source.name, settings.timeout_s)
            if lowering:
                names = [port.name for port in graph.inputs]
                guarded.guard_import(scratch / source.name, names, lowering, flags, settings.timeout_s)
            for part in (part for part in parts if (scratch / part.name).exists()):
                os.replace(scratch / part.name, part)
            write_whole(proof, contents())
    os.utime(folder)
    return source
