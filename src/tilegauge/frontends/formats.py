"""The formats that a model's source may have."""

from collections.abc import Sequence
from pathlib import Path

from tilegauge.core.files import copy_whole
from tilegauge.frontends.importer import Importer
from tilegauge.frontends.onnx_import import OnnxImporter


class MlirImporter:
    """The user's MLIR is never edited."""

    suffixes: tuple[str, ...] = (".mlir", ".mlirbc")

    def read(self, path: Path) -> None:
        return None

    def write_mlir(self, path: Path, shapes: Sequence[Sequence[int]], output: Path, timeout_s: float) -> None:
        copy_whole(path, output)


_MLIR = MlirImporter()
_IMPORTERS: tuple[Importer, ...] = (_MLIR, OnnxImporter())
_BY_SUFFIX = {suffix: importer for importer in _IMPORTERS for suffix in importer.suffixes}
SOURCE_SUFFIXES = tuple(_BY_SUFFIX)


def importer_for(path: Path) -> Importer:
    """A file of no known suffix goes to IREE as it is."""
    return _BY_SUFFIX.get(path.suffix.lower(), _MLIR)


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SOURCE_SUFFIXES


def needs_import(path: Path) -> bool:
    """Such a file is always a whole model, and its sizes may have names."""
    return importer_for(path) is not _MLIR
