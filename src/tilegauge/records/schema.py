"""What the values in a result file must look like. Keys that we do not know pass, since later releases add some."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

_LARGEST = 1e30  # so that no product or ratio of two values overflows


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < _LARGEST


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_object(value: object) -> bool:
    return isinstance(value, dict)


def _list_of(fits: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(map(fits, value))


_AMOUNT_ENDINGS = ("_ns", "_bytes", "_percent", "_low", "_high", "flops", "gbps", "speedup", "share", "ratio")
_AMOUNTS = ("bytes", "calls", "candidates", "cores_used", "spread", "threads", "threads_used", "threshold")
_SHAPES: dict[str, tuple[str, Callable[[object], bool]]] = {
    **dict.fromkeys(("kind", "name", "status", "reason", "config", "verdict"), ("text", _is_text)),
    **dict.fromkeys(("machine", "settings", "summary", "tags", "roofs", "memory"), ("an object", _is_object)),
    **dict.fromkeys(("results", "kernels", "trials"), ("a list of objects", _list_of(_is_object))),
    **dict.fromkeys(("samples_ns", "reference_ns"), ("a list of times", _list_of(_is_amount))),
    **dict.fromkeys(("nodes", "next_steps", "warnings"), ("a list of text", _list_of(_is_text))),
    "memory_series_bytes": ("a list of readings", _list_of(_list_of(_is_amount))),
}
_NEEDED = {"": ("kind", "machine", "results"), "results": ("name", "status"), "kernels": ("name",)}
_CHECKED_WITHIN = ("results", "kernels", "trials", "roofs", "summary", "settings", "memory")


def _faults(record: dict[str, Any], part: str, place: str) -> Iterator[str]:
    yield from (f"{place}{key} is missing" for key in _NEEDED.get(part, ()) if key not in record)
    for key, value in record.items():
        if shape := _SHAPES.get("samples_ns" if key.endswith("samples_ns") else key):
            wanted, fits = shape
            if not fits(value) and not (value is None and key == "config"):
                yield f"{place}{key} is not {wanted}"
            elif key in _CHECKED_WITHIN and isinstance(value, dict):
                yield from _faults(value, key, f"{place}{key}.")
            elif key in _CHECKED_WITHIN:
                for number, item in enumerate(value):
                    yield from _faults(item, key, f"{place}{key}[{number}].")
        elif (key in _AMOUNTS or key.endswith(_AMOUNT_ENDINGS)) and not (value is None or _is_amount(value)):
            yield f"{place}{key} is not a number from 0 up"


def first_fault(data: dict[str, Any]) -> str | None:
    return next(_faults(data, "", ""), None)
