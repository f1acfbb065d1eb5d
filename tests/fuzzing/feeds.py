"""The calls that a graph gets: sizes, values and indices that its build never saw."""

from dataclasses import dataclass, field

import numpy as np

_LONG = 33, 80


@dataclass(frozen=True)
class Feed:
    label: str
    arrays: dict = field(repr=False)
    may_raise: str = ""  # why a ValueError is right too, where the framework answers


def feeds_for(graph, names):
    """`names` are the inputs that the model has kept. The last feed is ordinary, and so follows every error."""
    inputs, rng = [one for one in graph.inputs if one.value.name in names], graph.rng
    free = {name: size for name, size in graph.sizes.items() if not size.terms}

    def sizes_with(**chosen):
        sizes = {name: graph.between(*size.given) for name, size in free.items()} | chosen
        for name, size in graph.sizes.items():
            sizes.setdefault(name, sum(sizes.get(term, term) for term in size.terms))
        return sizes

    def feed(label, sizes, may_raise=""):
        spelled = " ".join(f"{name}={size}" for name, size in sizes.items())
        arrays = {one.value.name: one.array(rng, sizes) for one in inputs}
        return Feed(f"{label} {spelled}".strip(), arrays, may_raise)

    feeds = [feed("fresh", sizes_with())]
    feeds += [feed("sizes", sizes_with(**chosen)) for chosen in _edge_sizes(graph, free)]
    for name, size in graph.sizes.items():
        if size.terms:
            sizes = sizes_with()
            feeds.append(feed("unequal", sizes | {name: sizes[name] + 1}))
            feeds.append(feed("unequal", sizes | {name: 1}, "an open size of 1 meets a larger one"))
            feeds.append(feed("unequal", sizes_with(**dict.fromkeys(free, 1)) | {name: 4}, feeds[-1].may_raise))
    data = [one.value.name for one in inputs if one.is_data]
    for label, change in _EDGE_VALUES.items() if data else ():
        made = feed(label, sizes_with())
        for name in data if label in ("zeros", "large") else [graph.pick(*data)]:
            change(rng, made.arrays[name])
        feeds.append(made)
    for one in (one for one in inputs if one.limit is not None):
        sizes = sizes_with()
        for index in _edge_indices(sizes.get(one.limit, one.limit), one.value.dtype):
            feeds.append(feed(f"{one.value.name}[0]={index}", sizes))
            feeds[-1].arrays[one.value.name].flat[0] = index
    return [*feeds, feed("last", sizes_with())]


def _edge_sizes(graph, free):
    if free:
        yield dict.fromkeys(free, 1)
        for parity in (0, 1):
            yield {
                name: max(size.given) // 2 * 2 - 2 + parity if max(size.given) > 5 else 4 + parity
                for name, size in free.items()
            }
    for name, size in free.items():
        limits = [size.limit, size.limit + 1] if size.limit else []
        for value in (0, 1, 2, 3, max(size.given) + 1, graph.between(*_LONG), *limits):
            yield {name: value}


def _edge_indices(limit, dtype):
    # The last two are in range once they are cut to 32 bits.
    return [
        0,
        limit - 1,
        limit,
        limit + 1,
        -1,
        -limit,
        -limit - 1,
        10**7,
        *([2**32, -(2**32)] if dtype == np.int64 else []),
    ]


def _extreme(array, sign=1):
    """Returns a huge value. For f32 its square is finite, so that no answer depends on the order of an overflow."""
    if array.dtype.kind == "f":
        return sign * (200 if array.dtype == np.float16 else 1e15)
    if array.dtype.kind == "b":
        return sign > 0
    return np.iinfo(array.dtype).max if sign > 0 else np.iinfo(array.dtype).min


def _zeros(_, array):
    array[...] = 0


def _zero_row(rng, array):
    array[tuple(rng.integers(size) for size in array.shape[:-1])] = 0


def _large(rng, array):
    if array.dtype.kind == "f":
        array *= 12 if array.dtype == np.float16 else 100
    elif array.dtype.itemsize == 1:
        array[...] = np.where(rng.random(array.shape) < 0.8, _extreme(array), _extreme(array, -1))


def _halves(rng, array):
    """Gives ties, and values that lie exactly between two integers."""
    if array.dtype.kind == "f":
        array[...] = rng.integers(-6, 7, array.shape) / 2


def _one_of(value):
    def change(rng, array):
        if array.dtype.kind == "f":
            array.flat[rng.integers(array.size)] = value(array)

    return change


_EDGE_VALUES = {
    "zeros": _zeros,
    "zero row": _zero_row,
    "large": _large,
    "halves": _halves,
    "huge": _one_of(_extreme),
    "minus huge": _one_of(lambda array: _extreme(array, -1)),
    "NaN": _one_of(lambda _: np.nan),
    "infinity": _one_of(lambda _: np.inf),
    "minus infinity": _one_of(lambda _: -np.inf),
}
