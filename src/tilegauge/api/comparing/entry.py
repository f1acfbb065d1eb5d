"""One side of one row of an alternation."""

from dataclasses import dataclass

from tilegauge.api.comparing.sides import Side
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Check
from tilegauge.measure.calls import Checker
from tilegauge.measure.paired import TimedSide
from tilegauge.measure.rows import build_fields, error_fields
from tilegauge.records.schema import SideRow, untimed
from tilegauge.runtime.backend import Runtime

ALONE = Check("unverified", "the other side gave no answer to check against")


@dataclass
class Entry:
    """A side's build and what becomes of it, filled in on the way from its source to its verdict."""

    name: str
    side: Side
    build: Build | None = None  # without the side's own flags; None for a module that came compiled
    binary: Binary | None = None
    failure: Failure | None = None
    scenario: Scenario | None = None
    runtime: Runtime | None = None
    timing: TimedSide | None = None  # once it has passed its check
    checker: Checker | None = None  # A's, where it has answers for B; and the one that B was held to
    is_reference: bool = False  # those answers are A's own outputs
    check: Check = ALONE

    def row(self) -> SideRow:
        verdict = self.failure or (self.timing and self.timing.failure) or self.check
        row: SideRow = {"name": self.name, **untimed(verdict.status, verdict.reason), **build_fields(self.binary)}
        return {**row, **error_fields(self.check.deviation)} if self.check.deviation else row
