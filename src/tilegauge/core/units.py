"""Quantities as people read and write them."""

import math
import re
from collections.abc import Iterable, Sequence

from tilegauge.core.errors import TilegaugeError


def _three_digits(value: float) -> str:
    if abs(value) >= 99.95:
        return f"{value:.0f}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def format_ns(ns: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(ns) >= size * 0.9995:
            return f"{_three_digits(ns / size)} {unit}"
    return f"{ns:.0f} ns"


def format_change_ns(change_ns: float) -> str:
    return f"{'+' if change_ns > 0 else ''}{format_ns(change_ns)}"


def format_ratio(ratio: float) -> str:
    """Keeps two digits of a ratio that is far under 1."""
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:#.2g}"


def format_interval(low: float | None, high: float | None) -> str | None:
    """Returns the two ends of a ratio's interval, if both are known."""
    return f"{format_ratio(low)}-{format_ratio(high)}" if low and high else None


def format_rate(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def format_bytes(count: float) -> str:
    for unit, size in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= size:
            return f"{_three_digits(count / size)} {unit}"
    return f"{count:.0f} B"


def parse_bytes(text: str, what: str) -> int:
    """Reads `4096`, `500M` or `1.5GiB`, in powers of 1,024."""
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower())):
        raise TilegaugeError(f"{what} must be a size such as 500M or 10G, not {text!r}")
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " "))


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a user's file cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def parse_seconds(value: float | str, what: str) -> float:
    """Reads `90`, `30s`, `10m` or `1.5h`."""
    text = str(value).strip().lower()
    scale = {"s": 1, "m": 60, "h": 3600}.get(text[-1:])
    try:
        seconds = float(text[:-1]) * scale if scale else float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < 1e7:
        raise TilegaugeError(f"{what} must be a positive time such as 30s, 10m or 1h, not {value!r}")
    return seconds


def parse_share(value: float | str, what: str) -> float:
    """Reads `5%`, `0.05` or `5`."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number <= 10_000:
        raise TilegaugeError(f"{what} must be a percentage such as 5%, not {value!r}")
    return number / 100 if text.endswith("%") or number >= 1 else number


def plural(amount: int, noun: str) -> str:
    ending = "es" if noun.endswith("ch") else "s"
    return f"{amount:,} {noun}{'' if amount == 1 else ending}"


def few(names: Sequence[str], most: int = 3) -> str:
    """Lists the first names, and says how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def either(choices: Iterable[str]) -> str:
    """Lists the choices as `a, b or c`."""
    *others, last = choices
    return f"{', '.join(others)} or {last}" if others else last
