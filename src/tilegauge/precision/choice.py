"""Gives each layer one of its options, by gain in time for each unit of error."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilegauge.targets.precisions import PRECISIONS
from tilegauge.targets.space import Config

FLOAT = "f32"
LEAST_GAIN = 1.03  # in speed, for one option or build to count as faster than another
_MODEL_OVER_LAYER = 12  # a precision suits a budget of about so many times its error in one product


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
    """Returns the time that the choice saves. A layer that has not been timed saves none."""
    return float(np.nansum([options[layer][0].time - option.time for layer, option in choice.items()]))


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


def uniform_choices(options: Options) -> list[Choice]:
    """Returns for each precision the choice that has it wherever it is an option, and elsewhere its fallback."""
    by_layer = {layer: {one.precision: one for one in narrow} for layer, (_, *narrow) in options.items()}
    choices: list[Choice] = []
    for name in dict.fromkeys(name for own in by_layer.values() for name in own):
        nearest = {layer: own.get(name) or own.get(PRECISIONS[name].fallback) for layer, own in by_layer.items()}
        choices.append({layer: option for layer, option in nearest.items() if option})
    return choices


def faster(options: Mapping[str, Sequence[Option]]) -> Options:
    """Keeps the options that are clearly faster than floats, and the layers that have any."""
    kept = {
        layer: [first, *(option for option in narrow if LEAST_GAIN * option.time < first.time)]
        for layer, (first, *narrow) in options.items()
    }
    return {layer: own for layer, own in kept.items() if own[1:]}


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


def _product_error(name: str) -> float:
    """Returns a precision's error in one product, whose activations have a few outliers."""
    rng, precision = np.random.default_rng(0), PRECISIONS[name]
    x, w = rng.standard_t(3, (16, 512)).astype(np.float32), rng.standard_normal((16, 512), np.float32)
    return float(np.linalg.norm(precision.lhs(x) @ precision.rhs(w).T - x @ w.T) / np.linalg.norm(x @ w.T))
