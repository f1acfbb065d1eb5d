"""How a running workflow tells its caller where it stands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class Progress:
    problem: str
    activity: str
    problems_done: float  # with a fraction for the problem at hand
    problems: int


Listener: TypeAlias = Callable[[Progress], None]
