"""What became of one model."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

LEAST_BUILT = 0.9


class Kind(StrEnum):
    RIGHT = "right"  # `build` said `ok`, and every call was right
    UNVERIFIED = "unverified"  # every call was right, but `build` could not tell
    DECLINED = "declined"  # `build` delivered nothing, and said why
    WRONG = "wrong"
    CRASHED = "crashed"
    HUNG = "hung"


@dataclass(frozen=True)
class Outcome:
    kind: Kind
    reason: str = ""
    feed: str = ""  # the label of the call that failed
    calls: int = 0  # that were judged
    allowances: tuple[str, ...] = ()  # for each call that was not held to the framework's answer, why not
    note: str = ""  # what `build` said of a delivery, such as a rewrite that it dropped

    @property
    def is_find(self):
        return self.kind in (Kind.WRONG, Kind.CRASHED, Kind.HUNG)


def built_share(outcomes):
    return sum(outcome.kind != Kind.DECLINED for outcome in outcomes) / len(outcomes)


def have_passed(outcomes):
    return bool(outcomes) and built_share(outcomes) >= LEAST_BUILT and not any(one.is_find for one in outcomes)


def grouped(reasons):
    """Counts the reasons, taking those that differ only in numbers, paths and a node's attributes for one."""
    reasons = (re.sub(r"the node \S+ \((\w+)(,.*?)?\)(?=[: ] ?[a-z'])", r"\1", reason) for reason in reasons)
    general = (re.sub(r"(?<![a-zA-Z\d])\d+", "N", re.sub(r"/\S+", "PATH", reason))[:200] for reason in reasons)
    return Counter(general).most_common()
