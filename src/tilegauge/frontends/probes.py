"""Cases of other sizes than those that are timed. They show that a module takes any value of its open sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilegauge.core.units import round_up
from tilegauge.frontends.decoder import Decoder
from tilegauge.frontends.open_sizes import Axis, resized, spelled_dims, with_dims, with_values
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.open_shapes import Shapes, Trace
from tilegauge.ir.ops import Op

Values = tuple[int, ...]  # of one size, in each timed case
# Each takes a size's values, and a number that keeps unrelated sizes apart.
_KINDS: tuple[Callable[[Values, int], int], ...] = (
    lambda values, apart: min(1, *values),
    lambda values, apart: 7 + 4 * apart,
    lambda values, apart: ((min(values) + max(values)) // 3 | 3) + 4 * apart,
    lambda values, apart: (max(values) + max(values) // 16 | 1) + 2 + 2 * apart,
)


def with_probes(scenario: Scenario, linalg: Op) -> Scenario:
    """`linalg` is the source at the `abi` phase, and is changed. Sizes that its ops do not allow are left out."""
    cases, axes, decoder = list(scenario.cases()), scenario.open_axes, scenario.decoder
    timed = scenario.timed(cases)
    known = [case.shapes for case in timed]
    choices = list(_of_decoder(decoder, axes, known) if decoder else _of_any(axes, known))
    trace = Trace(linalg, scenario.program.function, known, [shapes for own in choices for shapes in own])
    numbers = itertools.count(len(known))
    allowed = [[shapes for shapes in own if trace.allows(next(numbers))] for own in choices]
    chosen = [shapes for shapes in dict.fromkeys(own[0] for own in allowed if own) if shapes not in known]
    for shapes in chosen:
        probe = with_dims(resized(timed, shapes), axes)
        probe = replace(probe, name=f"untuned sizes ({spelled_dims(probe)})", only_checks=True)
        cases.append(decoder.in_order(probe) if decoder else probe)
    return replace(scenario, cases=cases.copy, program=replace(scenario.program, probe_shapes=tuple(chosen)))


def _of_decoder(decoder: Decoder, axes: Sequence[Axis], known: Sequence[Shapes]) -> Iterator[list[Shapes]]:
    is_new_open, longest = any(axis.name == decoder.new for axis in axes), max(map(decoder.past_of, known))
    batch = [axis for axis in axes if axis.name not in decoder.lengths]
    for number, (new, past) in enumerate([(1, 0), (7, 0), (1, 1), (3, 18), (1, longest + longest // 16 + 3)]):
        like = with_values(known[0], dict.fromkeys(batch, 1 + number % 3))
        yield [decoder.shapes(like, new if is_new_open else decoder.new_of(like), past)]


def _of_any(axes: Sequence[Axis], known: Sequence[Shapes]) -> Iterator[list[Shapes]]:
    """Yields the choices for each probe, the most ragged first. Sizes that go together in all cases still do."""
    groups = sorted({axis.values(known) for axis in axes})
    for kind in _KINDS:
        choices = []
        for is_rounded in (False, True):
            sizes: dict[Values, int] = {}
            for apart, values in enumerate(groups):
                size = round_up(kind(values, apart), math.gcd(*values, 64) if is_rounded else 1)
                sizes[values] = _following(values, sizes, size)
            choices.append(with_values(known[0], {axis: sizes[axis.values(known)] for axis in axes}))
        yield choices


def _following(values: Values, sizes: dict[Values, int], otherwise: int) -> int:
    """Returns the size, if in several cases it is the sum of two others, or another plus a number."""
    for other, size in sizes.items() if len(set(values)) > 1 else ():
        gaps = tuple(own - theirs for own, theirs in zip(values, other, strict=True))
        if gaps in sizes and gaps != other:
            return size + sizes[gaps]
        if len(set(gaps)) == 1:
            return size + gaps[0]
    return otherwise
