"""Gives each layer one of its options, by gain in time for each unit of error."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tilegauge.targets.space import Config

FLOAT = "f32"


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
    return sum(options[layer][0].time - option.time for layer, option in choice.items())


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
