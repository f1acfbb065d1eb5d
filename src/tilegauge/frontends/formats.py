"""The formats that a model's source may have. A file of any other suffix goes to IREE as it is."""

from pathlib import Path

from tilegauge.frontends import onnx_import
from tilegauge.frontends.importer import Importer

IMPORTERS: dict[str, Importer] = {".onnx": onnx_import}
SOURCE_SUFFIXES = (".mlir", ".mlirbc", *IMPORTERS)


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SOURCE_SUFFIXES


def needs_import(path: Path) -> bool:
    """Such a file is always a whole model, and its sizes may have names."""
    return path.suffix.lower() in IMPORTERS
