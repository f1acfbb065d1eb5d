"""The steps of a reduction, in their order. Each tries to make the best candidate smaller in one way."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tilegauge.api.reducing.cutting import fewer_constants, fewer_ops, one_output
from tilegauge.api.reducing.privacy import holds_own_weights, random_values
from tilegauge.api.reducing.reduction import Reduction
from tilegauge.api.reducing.trials import Candidate
from tilegauge.core.fewest import fewest
from tilegauge.ir.editing.bypass import count_ops, without_op
from tilegauge.ir.editing.entry import entry_of
from tilegauge.ir.editing.resizing import Dimension, dimensions, resized, resizings
from tilegauge.ir.editing.weights import has_weights
from tilegauge.ir.ops import UnreadableIr, parse


def bypass_ops(reduction: Reduction) -> None:
    """Takes out single ops, also from the bodies of others, from the last to the first."""
    position = count_ops(reduction.best.source, reduction.best.function)
    while (position := position - 1) >= 0:
        best = reduction.best
        sources = without_op(best.source, best.function, position, keeps_indices=not reduction.may_stray)
        if any(reduction.attempt(replace(best, source=source), drops_ops=True) for source in sources):
            position = min(position, count_ops(reduction.best.source, best.function))


def smaller_sizes(reduction: Reduction) -> None:
    """Tries all sizes at 1, and then bisects each."""

    def now() -> list[Dimension]:
        best = reduction.best
        return dimensions(best.source, best.function, best.case.shapes if best.case else (), not reduction.may_stray)

    def shrinks(number: int, size: int) -> bool:
        own = now()
        return number < len(own) and size < own[number].size and _resizes(reduction, resizings(own, own[number], size))

    if reduction.fault.kind == "slower":  # a timing is dear and noisy, so sizes are only halved
        for number, dimension in enumerate(now()):
            size = dimension.size // 2
            while size and shrinks(number, size):
                size //= 2
        return
    if (ones := {one: 1 for one in now() if one.size > 1}) and _resizes(reduction, [ones]):
        return
    for number, dimension in enumerate(now()):
        passing, failing = 0, 1 if shrinks(number, 1) else dimension.size
        while failing - passing > 1:
            middle = (passing + failing) // 2
            passing, failing = (passing, middle) if shrinks(number, middle) else (middle, failing)


def _resizes(reduction: Reduction, ways: Iterable[Mapping[Dimension, int]]) -> bool:
    """Tries the first way that the ops allow, with the start of the inputs and with their end."""
    best = reduction.best
    for way in ways:
        sizes = {axis: size for dimension, size in way.items() for axis in dimension.axes}
        if source := resized(best.source, best.function, sizes):
            if holds_own_weights(best) and not has_weights(source):  # what is left of them would pass for a scalar
                return False
            ends = (False, True) if best.case and reduction.fault.kind != "slower" else (False,)
            return any(reduction.attempt(_cropped(replace(best, source=source), sizes, at_end)) for at_end in ends)
    return False


def _cropped(candidate: Candidate, sizes: Mapping[tuple[int, int], int], at_end: bool) -> Candidate:
    if not candidate.case:
        return candidate
    inputs = []
    for at, array in enumerate(candidate.case.inputs):
        own = [sizes.get((at, axis), size) for axis, size in enumerate(array.shape)]
        inputs.append(array[(..., *(slice(-size, None) if at_end else slice(size) for size in own))].copy())
    return replace(candidate, case=replace(candidate.case, inputs=tuple(inputs)))


def user_flags(reduction: Reduction) -> list[str]:
    """Returns the flags of either side, less those that name the target."""
    best, trials = reduction.best, reduction.trials
    sides = [(best.flags, trials.b), *([(best.flags_a, trials.a)] if trials.a else [])]
    return list(dict.fromkeys(flag for flags, builder in sides for flag in flags if flag not in builder.target_flags))


def fewer_flags(reduction: Reduction) -> None:
    best, flags = reduction.best, user_flags(reduction)

    def keeps(kept: Sequence[str]) -> bool:
        dropped = set(flags).difference(kept)
        b, a = (tuple(flag for flag in own if flag not in dropped) for own in (best.flags, best.flags_a))
        return reduction.attempt(replace(best, flags=b, flags_a=a))

    if flags and not keeps([]):
        fewest(flags, keeps)


def steps_for(reduction: Reduction) -> dict[str, Callable[[Reduction], None]]:
    """Returns the steps that the best candidate allows, each under what a progress line says of it."""
    best = reduction.best
    if best.source_a or not is_editable(best):
        return {"dropping flags": fewer_flags}
    if reduction.has_fixed_answer:
        return {"cutting ops": one_output, "dropping flags": fewer_flags}
    return {
        "cutting ops": fewer_ops,
        "dropping flags": fewer_flags,
        "dropping constants": fewer_constants,
        "trying random values": random_values,
        "bypassing ops": bypass_ops,
        "shrinking sizes": smaller_sizes,
    }


def is_editable(candidate: Candidate) -> bool:
    """A source may be no valid MLIR, or have no function to call."""
    with suppress(UnreadableIr):
        return bool(entry_of(parse(candidate.source), candidate.function))
    return False
