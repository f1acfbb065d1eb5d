"""The flags that say where a result goes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilegauge.core.errors import TilegaugeError


def add_output_flag(group: Any) -> None:
    group.add_argument(
        "-o", "--output", type=Path, action="append", default=[], metavar="FILE", help="also write a .json or .csv file"
    )


def check_outputs(results: Sequence[Path], sources: Sequence[str], also: Sequence[Path] = ()) -> None:
    """Finds out now, and not after an hour's work, that a file cannot be written."""
    for path in results:
        if path.suffix.lower() not in (".json", ".csv"):
            raise TilegaugeError(f"-o takes a file that ends in .json or .csv, not {path}")
    for path in (*results, *also):
        if path.is_dir() or not os.access(path.parent, os.W_OK):
            raise TilegaugeError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
        if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
            raise TilegaugeError(f"writing {path} would overwrite what is being measured")
