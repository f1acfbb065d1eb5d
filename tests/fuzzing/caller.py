"""Calls a delivered folder through its own model.py. These functions run in a `Child`."""

import runpy
from dataclasses import dataclass, field
from pathlib import Path

_loaded = {}


@dataclass(frozen=True)
class Reply:
    """What one call gave: its outputs, or else an error."""

    outputs: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=dict)  # as the call left them
    error: str = ""
    is_value_error: bool = False


def load(folder):
    """Replaces the loaded model. Returns the error, if there is one."""
    _loaded.clear()
    try:
        _loaded["model"] = runpy.run_path(str(Path(folder, "model.py")))["load"]()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""


def call(inputs):
    try:
        return Reply(dict(_loaded["model"](**inputs)), inputs)
    except Exception as error:
        return Reply(error=f"{type(error).__name__}: {error}", is_value_error=isinstance(error, ValueError))
