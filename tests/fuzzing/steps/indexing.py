"""Gathers and scatters, whose indices are inputs."""

import numpy as np

from fuzzing.graph import require


def _index_type(g):
    return g.pick(np.int64, np.int64, np.int32)


def embedding(g):
    require(not g.last)
    rows = g.between(2, 40)
    return g.add("Gather", g.weights(rows, g.width()), g.indices([g.size(most=3), g.size()], rows, _index_type(g)))


def gather(g):
    x = g.tensor(kinds="fiub")
    axis = g.axis(x)
    if g.chance(0.35):
        return g.add("Gather", x, g.pick(0, -1, 2, [1, 0, -1], [[0, 2], [-2, 1]]), axis=axis)
    shape = [g.size(most=4) for _ in range(g.between(0, 2))]
    return g.add("Gather", x, g.indices(shape, x.shape[axis], _index_type(g)), axis=axis)


def _shape_of_indices(g, x, axis):
    shape = [g.total(size) if g.chance(0.2) else size for size in x.shape]
    shape[axis] = g.between(1, 3)
    return shape


def gather_elements(g):
    x = g.tensor(kinds="fiub")
    axis = g.axis(x)
    return g.add(
        "GatherElements", x, g.indices(_shape_of_indices(g, x, axis), x.shape[axis], _index_type(g)), axis=axis
    )


def _coordinates(g, outer, limits):
    def draw(rng, shape, sizes):
        return rng.integers(0, [max(1, sizes.get(limit, limit)) for limit in limits], shape)

    for limit in limits:
        g.given(limit)
    return g.input([*outer, len(limits)], np.int64, draw, limits[0])


def gather_nd(g):
    x, batches = g.tensor(2), g.pick(0, 0, 1)
    limits = x.shape[batches : batches + g.pick(1, 2)]
    indices = _coordinates(g, [*x.shape[:batches], g.size(most=4)], limits)
    return g.add("GatherND", x, indices, **({"batch_dims": 1} if batches else {}))


def _reduction(g):
    return g.some(0.5, reduction=g.pick("add", "add", "mul", "max", "min"))


def scatter_elements(g):
    x = g.tensor()
    axis = g.axis(x)
    shape, limit, attributes = _shape_of_indices(g, x, axis), x.shape[axis], _reduction(g)

    def distinct(rng, shape, sizes):
        return (np.indices(shape)[axis] + rng.integers(100)) % max(1, sizes.get(limit, limit))

    require(attributes or shape[axis] <= min(g.given(limit)))
    indices = g.indices(shape, limit, _index_type(g)) if attributes else g.input(shape, np.int64, distinct, limit)
    return g.add("ScatterElements", x, indices, g.input(shape, x.dtype), axis=axis, **attributes)


def scatter_nd(g):
    x, attributes = g.tensor(2), _reduction(g)
    depth, count = g.pick(1, 2), g.size(most=4) if attributes else g.pick(1, 1, 2)
    updates = g.input([count, *x.shape[depth:]], x.dtype)
    return g.add("ScatterND", x, _coordinates(g, [count], x.shape[:depth]), updates, **attributes)


def grid_sample(g):
    x = g.operand(g.size(most=2), g.between(1, 4), g.size(2), g.size(2), dtype=np.float32)
    grid = g.input([x.shape[0], g.size(most=4), g.between(1, 4), 2], np.float32)
    attributes = g.some(align_corners=1, padding_mode=g.pick("zeros", "border", "reflection")) | g.some(
        0.2, mode="nearest"
    )
    return g.add("GridSample", x, grid, **attributes)
