"""Divides the user's cases by their use, so that the error is confirmed on cases that had no part in the choice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from tilegauge.core.digest import digest
from tilegauge.frontends.values import CaseSource, read_cases

FEWEST_CASES = 8  # different ones; under four that are held out, their spread is unknown
_MOST_HELD_OUT, _MOST_CALIBRATION = 32, 32
_FEWEST_RANKING, _MOST_RANKING = 2, 8


class _Summary(NamedTuple):
    """What is kept of a case while all are gone through, since their arrays need not fit into memory together."""

    elements: int
    digest: str
    shapes: Mapping[str, tuple[int, ...]]
    source: CaseSource


def _distinct(sources: Sequence[CaseSource]) -> list[_Summary]:
    """Returns each different case once, in an order that follows from their values, and not from their names."""
    found = {}
    for source in sources:
        arrays = dict(sorted(read_cases([source])[0].arrays.items()))
        key = digest(*(part for x in arrays.values() for part in (x.shape, x.tobytes())))
        shapes = {name: x.shape for name, x in arrays.items()}
        found[key] = _Summary(sum(x.size for x in arrays.values()), key, shapes, source)
    return [found[key] for key in sorted(found)]


def _typical(cases: Sequence[_Summary]) -> list[CaseSource]:
    """Returns the smallest, a middling and the largest case, and more until every size differs that differs in all."""

    def sizes(case: _Summary) -> set[tuple[str, int, int]]:
        return {(name, axis, size) for name, shape in case.shapes.items() for axis, size in enumerate(shape)}

    def differing(case: _Summary) -> set[tuple[str, int]]:
        return {(name, axis) for name, axis, _ in sizes(case) ^ sizes(by_size[0])}

    by_size = sorted(cases, key=lambda case: case.elements)
    kept = [by_size[0], by_size[len(by_size) // 2], by_size[-1]]
    for case in by_size:
        if differing(case).difference(*map(differing, kept)):
            kept.append(case)
    return [case.source for case in kept]


@dataclass(frozen=True)
class CaseSplit:
    """The user's cases, by their use. With too few of them, only `typical` has any."""

    count: int  # of different cases
    typical: Sequence[CaseSource]  # those that the float build is checked on, and whose sizes are timed
    calibration: Sequence[CaseSource] = ()  # weights are rounded to suit them
    ranking: Sequence[CaseSource] = ()  # each layer's error is measured on the hardest of them
    held_out: Sequence[CaseSource] = ()

    @classmethod
    def of(cls, sources: Sequence[CaseSource]) -> Self:
        cases = _distinct(sources)
        if len(cases) < FEWEST_CASES:
            return cls(len(cases), sources)
        # Every other one by size, so that both halves have short and long inputs, or prompts and steps of a decoder.
        cases.sort(key=lambda case: case.elements)
        held_out, seen = (sorted(half, key=lambda case: case.digest) for half in (cases[::2], cases[1::2]))
        ranking = min(max(len(seen) // 4, _FEWEST_RANKING), _MOST_RANKING)
        return cls(
            len(cases),
            _typical(cases),
            calibration=[case.source for case in seen[ranking:][:_MOST_CALIBRATION]],
            ranking=[case.source for case in seen[:ranking]],
            held_out=[case.source for case in held_out[:_MOST_HELD_OUT]],
        )


def distinct_cases(sources: Sequence[CaseSource]) -> list[CaseSource]:
    return [case.source for case in _distinct(sources)]
