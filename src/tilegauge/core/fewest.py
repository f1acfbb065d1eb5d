"""Delta debugging: the fewest of some items for which something still holds."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")


def fewest(items: Sequence[T], holds: Callable[[list[T]], bool]) -> list[T]:
    """Returns items, in their order, of which no single one can be left out. `holds` must be true of them all.

    The result is the last list that `holds` was true of. It is never asked about the empty list.
    """
    kept, count = list(items), 2
    while len(kept) > 1:
        count = min(count, len(kept))
        ends = [len(kept) * number // count for number in range(count + 1)]
        spans = list(pairwise(ends))
        rests = (kept[:start] + kept[end:] for start, end in (spans if count > 2 else ()))
        if part := next(filter(holds, (kept[start:end] for start, end in spans)), None):
            kept, count = part, 2
        elif rest := next(filter(holds, rests), None):
            kept, count = rest, max(2, count - 1)
        elif count == len(kept):
            break
        else:
            count *= 2
    return kept
