"""A profiler and autotuner for IREE. The names in `__all__` are the public API; the rest is private."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilegauge.capture.tables import Capture, read_capture
    from tilegauge.core.errors import TilegaugeError

__version__ = "0.1.0"

__all__ = ["Capture", "TilegaugeError", "read_capture"]

# Resolved on first use, so that importing the package loads neither NumPy nor IREE.
_HOMES = {
    "Capture": "capture.tables",
    "read_capture": "capture.tables",
    "TilegaugeError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilegauge' has no attribute {name!r}")
    return getattr(import_module(f"tilegauge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
