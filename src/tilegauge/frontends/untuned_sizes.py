"""Cases of other sizes than those that are timed. They show that a module takes any value of its open sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.open_sizes import Axis, resized, spelled_dims, with_dims, with_values
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.open_shapes import Shapes, Trace
from tilegauge.ir.sizes import round_up

Values = tuple[int, ...]  # of one size, in each timed case
Kind = Callable[[Values, int], int]  # takes a size's values, and a number that keeps unrelated sizes apart

_MOST_VARIED_APART = 3  # of the open sizes


def _one(values: Values, apart: int) -> int:
    return min(1, *values)


def _small(values: Values, apart: int) -> int:
    """Returns a small size, odd and even alternately."""
    return 7 + 5 * apart


def _even_between(values: Values, apart: int) -> int:
    """Returns a size below the largest that is no multiple of 4, as the timed sizes mostly are."""
    return ((min(values) + max(values)) // 3 | 3) - 1 + 4 * apart


def _odd_beyond(values: Values, apart: int) -> int:
    return (max(values) + max(values) // 16 | 1) + 2 + 2 * apart


def with_untuned_sizes(scenario: Scenario, linalg: Op) -> Scenario:
    """`linalg` is the source at the `abi` phase, and is changed. Sizes that its ops do not allow are left out."""
    cases, axes, decoder = list(scenario.cases()), scenario.open_axes, scenario.decoder
    timed = scenario.timed(cases)
    known = [case.shapes for case in timed]
    choices = list(_of_decoder(decoder, axes, known) if decoder else _of_any(axes, known, bool(scenario.framework)))
    trace = Trace(linalg, scenario.program.function, known, [shapes for own in choices for shapes in own])
    numbers = itertools.count(len(known))
    allowed = [[shapes for shapes in own if trace.allows(next(numbers))] for own in choices]
    chosen = [shapes for shapes in dict.fromkeys(own[0] for own in allowed if own) if shapes not in known]
    for shapes in chosen:
        case = with_dims(resized(timed, shapes), axes)
        case = replace(case, name=f"untuned sizes ({spelled_dims(case)})", only_checks=True)
        if not decoder and any(axis.values([shapes]) == (0,) and min(axis.values(known)) for axis in axes):
            case = replace(case, edge="empty")
        cases.append(decoder.in_order(case) if decoder else case)
    return replace(scenario, cases=cases.copy, program=replace(scenario.program, untuned_shapes=tuple(chosen)))


def _of_decoder(decoder: Decoder, axes: Sequence[Axis], known: Sequence[Shapes]) -> Iterator[list[Shapes]]:
    is_new_open, longest = any(axis.name == decoder.new for axis in axes), max(map(decoder.past_of, known))
    batch = [axis for axis in axes if axis.name not in decoder.lengths]
    for number, (new, past) in enumerate([(1, 0), (7, 0), (1, 1), (3, 18), (2, 5), (1, longest + longest // 16 + 3)]):
        like = with_values(known[0], dict.fromkeys(batch, 1 + number % 3))
        yield [decoder.shapes(like, new if is_new_open else decoder.new_of(like), past)]


def _of_any(axes: Sequence[Axis], known: Sequence[Shapes], has_framework: bool) -> Iterator[list[Shapes]]:
    """Yields the choices for each untuned case, the most ragged first.

    Sizes that go together in all cases still do. Only a framework can tell whether they need to, or may be 0.
    """
    groups = sorted({axis.values(known) for axis in axes})

    def shapes(kind: Kind, is_rounded: bool = False, pinned: Mapping[Values, int] = {}) -> Shapes:
        sizes: dict[Values, int] = {}
        for apart, values in enumerate(groups):
            size = round_up(kind(values, apart), math.gcd(*values, 64) if is_rounded else 1)
            sizes[values] = pinned.get(values, _following(values, sizes, size))
        return with_values(known[0], {axis: sizes[axis.values(known)] for axis in axes})

    for kind in (_one, _small, _even_between, _odd_beyond):
        yield [shapes(kind), shapes(kind, is_rounded=True)]
    names = list(dict.fromkeys(axis.name for axis in axes))
    for name, size in itertools.product(names[:_MOST_VARIED_APART] if has_framework else (), (1, 0)):
        own = [axis for axis in axes if axis.name == name]
        bases = [shapes(_small), shapes(_even_between), shapes(_even_between, is_rounded=True)]
        alone = [with_values(base, dict.fromkeys(own, size)) for base in bases]
        yield [*alone, shapes(_small, pinned={own[0].values(known): size})]
    # Sizes that the cases happen to keep equal, as the sides of square images are.
    for values in groups if has_framework else ():
        equal = list(dict.fromkeys(axis.name for axis in axes if axis.values(known) == values))
        sizes = {axis: min(values) + 1 + equal.index(axis.name) for axis in axes if axis.name in equal}
        if equal[1:]:
            yield [with_values(known[0], sizes)]


def _following(values: Values, sizes: dict[Values, int], otherwise: int) -> int:
    """Returns the size, if in several cases it is the sum of two others, or another plus a number."""
    for other, size in sizes.items() if len(set(values)) > 1 else ():
        gaps = tuple(own - theirs for own, theirs in zip(values, other, strict=True))
        if gaps in sizes and gaps != other:
            return size + sizes[gaps]
        if len(set(gaps)) == 1:
            return max(0, size + gaps[0])
    return otherwise
