"""A row that is well formed, but names work that we have no op for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Unsupported:
    """A reader gives this in place of the row's fields. The row is skipped, and the rest of the list stands."""

    reason: str


BACKWARD = Unsupported("only forward passes are run")
