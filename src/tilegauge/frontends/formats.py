"""The formats that a model's source may have. A file of any other suffix goes to IREE as it is."""

from pathlib import Path

from tilegauge.frontends.importer import Importer
from tilegauge.frontends.onnx import importer as onnx_importer
from tilegauge.frontends.pytorch import importer as pytorch_importer

IMPORTERS: dict[str, Importer] = {".onnx": onnx_importer, ".pt2": pytorch_importer}
SOURCE_SUFFIXES = (".mlir", ".mlirbc", *IMPORTERS)


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SOURCE_SUFFIXES


def needs_import(path: Path) -> bool:
    """Such a file is always a whole model, and its sizes may have names."""
    return path.suffix.lower() in IMPORTERS
