"""The calls that matter: what `tune`, `profile`, `compare` and `check` run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilegauge.core.cases import Array, Case, Expected, Peer
from tilegauge.ir.program import Program


@dataclass(frozen=True)
class Scenario:
    """A problem made ready to be compiled and checked. Its data is made on demand, since it is large."""

    program: Program
    identity: str  # changes with whatever changes the work or its check, but not with the name
    facts: dict[str, Any]  # goes into each of the problem's rows
    cases: Callable[[], Sequence[Case]]  # the last one is also timed
    peer: Callable[[], Peer] | None = None
    expect: Callable[[Array], Expected] | None = None  # for a case whose answer comes from the default build
