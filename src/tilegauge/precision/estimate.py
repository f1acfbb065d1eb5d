"""Measures what each layer's precisions cost in error at the model's outputs, by calls of a switched module."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from tilegauge.precision.choice import Choice, Options

_NEGLIGIBLE = 0.1  # of the budget; as a square, a hundredth of it


def with_errors(
    options: Options, kinds: Mapping[str, str], error_of: Callable[[Choice], float], max_error: float, deadline: float
) -> Options:
    """Returns the options with their errors. `kinds` has the same name for layers of the same ops and sizes.

    Like layers are first measured together, and share that error. Until the monotonic clock reaches the deadline they
    are then measured one by one, the most harmful group first, since a few layers often cause most of a group's error.
    """
    groups: dict[tuple[str, str], Choice] = defaultdict(dict)
    for layer, (_, *narrow) in options.items():
        for option in narrow:
            groups[kinds[layer], option.precision] = {**groups[kinds[layer], option.precision], layer: option}
    together = {key: error_of(group) for key, group in groups.items()}
    errors = {
        (layer, option.precision): together[key] / math.sqrt(len(group))
        for key, group in groups.items()
        for layer, option in group.items()
    }

    def urgency(key: tuple[str, str]) -> tuple[bool, float]:
        is_affordable = together[key] / math.sqrt(len(groups[key])) < max_error
        return is_affordable, together[key] if is_affordable else -together[key]

    for key in sorted(groups, key=urgency, reverse=True):
        if len(groups[key]) > 1 and together[key] > _NEGLIGIBLE * max_error and time.monotonic() < deadline:
            for layer, option in groups[key].items():
                errors[layer, option.precision] = error_of({layer: option})
    return {
        layer: [replace(option, error=errors.get((layer, option.precision), 0.0)) for option in own]
        for layer, own in options.items()
    }
