"""Gives each layer one of its options, by gain in time for each unit of error."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeAlias

import numpy as np

from tilegauge.targets.precisions import PRECISIONS
from tilegauge.targets.space import Config

FLOAT = "f32"
LEAST_GAIN = 1.03  # in speed, for one option or build to count as faster than another
_MODEL_OVER_LAYER = 12  # a precision suits a budget of about so many times its error in one product
_LEAST_OVER_LAYER = 4  # and throughout a model it seldom holds one of fewer times that error
_RARE = 0.1  # of the time in the layers that have the commonest precision
# On a picture with flat areas, a stem's error can be over ten times that on a detailed one.
_STEM_SHARE = 1 / 8  # of the budget
_FAR_FASTER = 1.2  # by more than the cost model is usually wrong


@dataclass(frozen=True)
class Option:
    """One way to compute a layer. A layer's first option is its float one."""

    precision: str
    config: Config
    time: float  # in any unit that all layers share
    error: float = 0.0  # at the model's outputs, with all other layers in floats


Options: TypeAlias = Mapping[str, Sequence[Option]]  # by the layer's name
Choice: TypeAlias = Mapping[str, Option]  # likewise; a layer that is left out stays in floats


def estimated_error(choice: Choice) -> float:
    """Layers' errors are nearly independent, and so add as squares."""
    return float(np.linalg.norm([option.error for option in choice.values()]))


def gain(choice: Choice, options: Options) -> float:
    """Returns the time that the choice's precisions save among these options. What has not been timed saves none."""
    saved = [
        options[layer][0].time - option.time
        for layer, chosen in choice.items()
        for option in options[layer]
        if option.precision == chosen.precision
    ]
    return float(np.nansum(saved))


def is_faster(choice: Choice, other: Choice, options: Options) -> bool:
    """Says whether the layers together take clearly less time with the choice than with the other."""
    in_floats = sum(own[0].time for own in options.values())
    return LEAST_GAIN * (in_floats - gain(choice, options)) < in_floats - gain(other, options)


def fastest_within(allowance: float, options: Options) -> Choice:
    """Returns a fast choice whose `estimated_error` is within the allowance.

    Each step moves one layer to a faster option. Of the steps that still fit, it is the one that saves the most time
    for the squared error that it adds.
    """
    shape = len(options), max(map(len, options.values()))
    times, squares = np.full(shape, np.inf), np.full(shape, np.inf)
    for row, own in enumerate(options.values()):
        times[row, : len(own)] = [option.time for option in own]
        squares[row, : len(own)] = [option.error**2 for option in own]
    rows, chosen = np.arange(len(options)), np.zeros(len(options), int)
    while True:
        saved, added = times[rows, chosen, None] - times, squares - squares[rows, chosen, None]
        fits = (saved > 0) & (added < np.inf) & (added <= allowance**2 - squares[rows, chosen].sum())
        if not fits.any():
            return {layer: own[at] for (layer, own), at in zip(options.items(), chosen, strict=True) if at}
        worth = np.divide(saved, np.maximum(added, 1e-30), out=np.zeros(shape), where=fits)
        row, column = np.unravel_index(worth.argmax(), shape)
        chosen[row] = column


def precisions_of(choice: Choice) -> dict[str, str]:
    return {layer: option.precision for layer, option in choice.items()}


def common_precisions(options: Options) -> list[str]:
    """Returns the precisions that are options for enough of the model to be worth a whole build of their own."""
    times: dict[str, float] = {}
    for first, *narrow in options.values():
        for option in narrow:
            times[option.precision] = times.get(option.precision, 0) + first.time
    return [name for name, time in times.items() if time >= _RARE * max(times.values())]


def uniform_choices(options: Options, precisions: Sequence[str]) -> list[Choice]:
    """Returns for each precision the choice that has it wherever it is an option, and elsewhere its fallback."""
    by_layer = {layer: {one.precision: one for one in narrow} for layer, (_, *narrow) in options.items()}
    choices: list[Choice] = []
    for name in precisions:
        if any(name in own for own in by_layer.values()):
            nearest = {layer: own.get(name) or own.get(PRECISIONS[name].fallback) for layer, own in by_layer.items()}
            choices.append({layer: option for layer, option in nearest.items() if option})
    return choices


def likely_to_hold(precisions: Sequence[str], max_error: float) -> list[str]:
    """Returns the closest precision of each grade that may hold the budget throughout a model, or else the closest."""
    closest: dict[int, str] = {}
    for name in sorted(precisions, key=_product_error):
        if not closest or _LEAST_OVER_LAYER * _product_error(name) <= max_error:
            closest.setdefault(PRECISIONS[name].grade, name)
    return list(closest.values())


def with_times(options: Sequence[Option], measured: Sequence[float], common: Sequence[str]) -> list[Option]:
    """Gives one layer's options their measured times, among which NaN stands for none.

    No build had a precision that is not common, so the cost model scales its time from that of the nearest option.
    """
    known = [(option.time, time) for option, time in zip(options, measured, strict=True) if not math.isnan(time)]

    def scaled(option: Option) -> float:
        if option.precision in (FLOAT, *common) or not known:
            return math.nan
        cost, time = min(known, key=lambda pair: abs(pair[0] - option.time))
        return option.time * time / cost

    pairs = zip(options, measured, strict=True)
    return [replace(option, time=scaled(option) if math.isnan(time) else time) for option, time in pairs]


def faster(options: Mapping[str, Sequence[Option]]) -> Options:
    """Keeps the options that are clearly faster than floats, and the layers that have any."""
    kept = {
        layer: [first, *(option for option in narrow if LEAST_GAIN * option.time < first.time)]
        for layer, (first, *narrow) in options.items()
    }
    return {layer: own for layer, own in kept.items() if own[1:]}


def with_careful_stems(options: Options, stems: Collection[str], max_error: float) -> Options:
    """Takes from the stems each option whose error, were it many times as large, would break the budget."""

    def is_allowed(layer: str, option: Option) -> bool:
        return layer not in stems or option.error <= _STEM_SHARE * max_error

    return {layer: [option for option in own if is_allowed(layer, option)] for layer, own in options.items()}


def nearest_allowed(choice: Choice, options: Options) -> Choice:
    """Returns the choice among these options. A layer that lacks its precision gets the fastest that it has."""
    allowed = {}
    for layer in filter(options.__contains__, choice):
        narrow = {one.precision: one for one in options[layer][1:] if one.error < math.inf}
        if narrow:
            allowed[layer] = narrow.get(choice[layer].precision) or min(narrow.values(), key=lambda one: one.time)
    return allowed


def likeliest(options: Options, max_error: float, most: int) -> dict[str, list[Option]]:
    """Leaves about so many narrow options in all: those of the precisions that usually suit the budget.

    One of each grade comes first, so that there is a choice for the layers that turn out sensitive.
    """
    counts = Counter(option.precision for own in options.values() for option in own[1:])
    kept = set(counts)
    if counts.total() > most:
        common = [name for name, count in counts.items() if 2 * count > max(counts.values())]
        common.sort(key=lambda name: abs(math.log(_MODEL_OVER_LAYER * _product_error(name) / max_error)))
        grades = [PRECISIONS[name].grade for name in common]
        ranked = sorted(common, key=lambda name: grades[: common.index(name)].count(PRECISIONS[name].grade))
        kept = set(ranked[: max(1, most // len(options))])
    return {layer: [first, *(one for one in own if one.precision in kept)] for layer, (first, *own) in options.items()}


def without_spare_precisions(options: Options, max_error: float) -> Options:
    """Where bytes are on offer, and even bf16 is closer than the budget needs, thins out the precisions of 16 bits.

    Those are then only for the few layers that turn out sensitive, and each would cost a build. A layer keeps the
    closest, and any that is far faster.
    """
    fine = [name for name, precision in PRECISIONS.items() if precision.grade >= PRECISIONS["bf16"].grade]
    if max_error < _MODEL_OVER_LAYER * _product_error("bf16") or set(common_precisions(options)) <= set(fine):
        return options
    kept = {}
    for layer, (first, *narrow) in options.items():
        own = sorted((one for one in narrow if one.precision in fine), key=lambda one: _product_error(one.precision))
        spare = [option for option in own[1:] if _FAR_FASTER * option.time > own[0].time]
        kept[layer] = [first, *(option for option in narrow if option not in spare)]
    return kept


@cache
def _product_error(name: str) -> float:
    """Returns a precision's error in one product, whose activations have a few outliers."""
    rng, precision = np.random.default_rng(0), PRECISIONS[name]
    x, w = rng.standard_t(3, (16, 512)).astype(np.float32), rng.standard_normal((16, 512), np.float32)
    return float(np.linalg.norm(precision.lhs(x) @ precision.rhs(w).T - x @ w.T) / np.linalg.norm(x @ w.T))
