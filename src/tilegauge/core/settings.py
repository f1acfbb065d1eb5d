"""The options that `bench` and `tune` share."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_cores

MAX_THREADS = 64  # IREE's limit for one task executor


@dataclass(frozen=True)
class Settings:
    target: str = "cpu"
    arch: str | None = None
    threads: int = field(default_factory=lambda: min(usable_cores(), MAX_THREADS))
    compile_jobs: int = field(default_factory=usable_cores)
    compile_flags: Sequence[str] = ()
    peer: bool = False
    cold: bool = False
    timeout: float | str = 120.0  # for one compile or one call
    fresh: bool = False
    cache_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.threads <= MAX_THREADS:
            raise TilegaugeError(f"threads must be between 1 and {MAX_THREADS}, not {self.threads}")
        if self.compile_jobs < 1:
            raise TilegaugeError(f"compile jobs must be 1 or more, not {self.compile_jobs}")
        if isinstance(self.compile_flags, str) or any("\n" in flag for flag in self.compile_flags):
            raise TilegaugeError("compile flags must be a list, with one flag on one line in each item")
        parse_seconds(self.timeout, "timeout")

    @classmethod
    def of(cls, options: dict[str, Any]) -> Settings:
        """None stands for an option's default."""
        return cls(**{name: value for name, value in options.items() if value is not None})

    @property
    def timeout_s(self) -> float:
        return parse_seconds(self.timeout, "timeout")

    @property
    def cache(self) -> Path:
        chosen = self.cache_dir or os.environ.get("TILEGAUGE_CACHE_DIR") or user_cache_path("tilegauge")
        return Path(chosen).expanduser().absolute()

    def recorded(self) -> dict[str, Any]:
        """The settings that change what is measured."""
        return {
            "target": self.target,
            "arch": self.arch,
            "threads": self.threads,
            "cold": self.cold,
            "compile_flags": list(self.compile_flags),
        }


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
