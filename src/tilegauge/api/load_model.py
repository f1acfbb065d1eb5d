"""Loads a delivered model into this process."""

import os
from dataclasses import asdict
from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.delivered import delivery_at
from tilegauge.runtime.loader import Model


def load_model(folder: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Returns what the folder's `model.load()` gives, and runs none of the folder's Python.

    Raises Unsupported if this machine cannot run the module.
    """
    if not (delivered := delivery_at(Path(folder))):
        raise TilegaugeError(f"{os.fspath(folder)} is no folder; give one that `tilegauge build` or `tune` wrote")
    return Model(delivered.folder, asdict(delivered.manifest), threads)
