"""A profiler and autotuner for IREE. The names in `__all__` are the public API; the rest is private."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilegauge.core.notebook import ShownInNotebooks as _ShownInNotebooks
from tilegauge.core.version import VERSION

if TYPE_CHECKING:
    from tilegauge.api.bench import bench
    from tilegauge.api.build import build
    from tilegauge.api.compare import compare
    from tilegauge.api.extract import extract
    from tilegauge.api.options import Progress
    from tilegauge.api.profile import profile
    from tilegauge.api.tune import tune
    from tilegauge.capture.tables import Capture, read_capture
    from tilegauge.core.errors import TilegaugeError
    from tilegauge.frontends.mlir_file import Mlir
    from tilegauge.frontends.ops.attention import Attention
    from tilegauge.frontends.ops.convolution import Conv1d, Conv2d, Conv3d
    from tilegauge.frontends.ops.matmul import Matmul
    from tilegauge.frontends.ops.row_ops import LayerNorm, Softmax
    from tilegauge.records.result import Interrupted, Result, load

__version__ = VERSION

__all__ = [
    "Attention",
    "Capture",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "Interrupted",
    "LayerNorm",
    "Matmul",
    "Mlir",
    "Progress",
    "Result",
    "Softmax",
    "TilegaugeError",
    "bench",
    "build",
    "compare",
    "extract",
    "load",
    "profile",
    "read_capture",
    "tune",
]

# Resolved on first use, so that importing the package loads neither NumPy nor IREE.
_HOMES = {
    "Capture": "capture.tables",
    "read_capture": "capture.tables",
    "TilegaugeError": "core.errors",
    "Progress": "api.options",
    "Interrupted": "records.result",
    "Result": "records.result",
    "load": "records.result",
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), "frontends.ops.convolution"),
    **dict.fromkeys(("LayerNorm", "Softmax"), "frontends.ops.row_ops"),
    "Attention": "frontends.ops.attention",
    "Matmul": "frontends.ops.matmul",
    "Mlir": "frontends.mlir_file",
    "bench": "api.bench",
    "build": "api.build",
    "compare": "api.compare",
    "extract": "api.extract",
    "profile": "api.profile",
    "tune": "api.tune",
}


def _draw_html(record: Any) -> str:
    from tilegauge.report.notebook import record_html

    return record_html(record)


_ShownInNotebooks.draw_html = _draw_html


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tilegauge' has no attribute {name!r}")
    return getattr(import_module(f"tilegauge.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
