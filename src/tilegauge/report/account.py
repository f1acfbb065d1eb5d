"""The account of a result: all that there is to say about it, whatever it is then drawn with."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from tilegauge.core.tables import ShownTable
from tilegauge.report.charts import Chart


class Fact(NamedTuple):
    label: str
    sentences: Sequence[str]
    tone: str = ""  # good, unsure or bad


class Facts(NamedTuple):
    title: str
    facts: Sequence[Fact]


class Listing(NamedTuple):
    """Preformatted text, such as assembly."""

    title: str
    lines: Sequence[str]


class Figure(NamedTuple):
    """A figure of the account that a page also shows in large type."""

    label: str
    value: str
    detail: str = ""


Exhibit: TypeAlias = ShownTable | Facts | Listing


@dataclass(frozen=True, kw_only=True)
class Account:
    """What a report says, in the order in which every format draws it. Backticks mark a command."""

    title: str  # the kind of result
    headline: str
    tone: str = ""  # good, unsure or bad
    summary: str = ""  # what explains the headline
    answers: Fact = Fact("Answers", ())  # noqa: RUF009
    speed: Sequence[str] = ()
    unmeasured: Sequence[str] = ()  # what was not measured, and why
    next_steps: Sequence[str] = ()
    explanations: Sequence[Exhibit] = ()
    figures: Sequence[Figure] = ()
    charts: Callable[[], Iterable[Chart | None]] = tuple  # only a page calls it
    exhibits: Sequence[Exhibit] = ()  # the measurements in full

    @property
    def facts(self) -> list[Fact]:
        rest = Fact("Speed", self.speed), Fact("Not measured", self.unmeasured), Fact("Next", self.next_steps)
        return [fact for fact in (self.answers, *rest) if fact.sentences]


def stopped(clause: str) -> str:
    """Ends a clause with a full stop, unless it has one."""
    return clause if clause.endswith((".", "?")) else f"{clause}."


def split_at_code(sentence: str) -> list[tuple[str, bool]]:
    """Returns the sentence in pieces, and for each whether it stood between backticks."""
    return [(piece, number % 2 == 1) for number, piece in enumerate(re.split("`([^`]+)`", sentence)) if piece]
