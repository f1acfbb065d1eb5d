"""A PyTorch module's folder behaves as the exported module does: its state, the inputs that it changes, its limits."""

import json
import platform
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graphs import normal
from needs import require

import tilegauge
from tilegauge.tuning import run_here


def saved(torch, module, example, shapes=None):
    tensors = {name: torch.tensor(array) for name, array in example.items()}
    torch.export.save(torch.export.export(module, (), tensors, dynamic_shapes=shapes), "net.pt2")
    return torch.export.load("net.pt2").module()


def built(**options):
    (row,) = tilegauge.build("net.pt2", output="out", **options).results
    assert (row["status"], row.get("checked_against"), row.get("dropped_rules")) == ("ok", "pytorch", []), row["reason"]
    return runpy.run_path("out/net/model.py")["load"]()


def assert_same_call(torch, module, network, inputs):
    ours, theirs = {name: x.copy() for name, x in inputs.items()}, {name: torch.tensor(x) for name, x in inputs.items()}
    with torch.no_grad():
        answers = torch.utils._pytree.tree_leaves(module(**theirs))
    for output, answer in zip(network(**ours).values(), answers, strict=True):
        np.testing.assert_allclose(output, answer.numpy(), rtol=1e-4, atol=1e-5, strict=True)
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name].numpy(), rtol=1e-4, atol=1e-5)


def test_buffers_are_kept_from_call_to_call(torch, quick):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 8)
            self.first = torch.nn.Parameter(torch.randn(1, 8))
            self.register_buffer("cache", torch.zeros(10, 8))
            self.register_buffer("filled", torch.tensor(0), persistent=False)
            self.register_buffer("previous", torch.ones(2, 8))
            self.register_buffer("seen", torch.zeros(8, dtype=torch.bool))
            self.register_buffer("ramp", torch.arange(8.0), persistent=False)

        def forward(self, x, picks):
            self.cache.index_copy_(0, self.filled + torch.arange(2), self.linear(x + self.ramp))
            self.cache.index_add_(0, torch.tensor([0]), x[:1])
            change = x - self.previous
            with torch.no_grad():
                self.filled += 2
                self.previous.copy_(x)
            self.seen |= (x[0] > 0.5) & (x[1] < 1)
            rows = torch.cat([self.first, self.cache])[picks]
            return rows, change + self.seen, self.norm(self.cache) + self.norm.running_var, self.cache

    def inputs(step, pick=1):
        return {"x": normal(7, 2, 8)[step], "picks": np.array([0, pick])}

    module = saved(torch, Stateful().train(), inputs(0))
    network = built(cases=[inputs(0), inputs(1)])
    assert json.loads(Path("out/net/manifest.json").read_text())["has_state"]
    for step in range(5):
        with pytest.raises(ValueError, match=r"picks: an index lies outside an axis of size 11"):
            network(**inputs(6, pick=11))
        assert_same_call(torch, module, network, inputs(step))
    with pytest.raises(ValueError, match="an index lies outside an axis of size 10"):
        network(**inputs(5))  # the cache is full
    (row,) = tilegauge.profile("net.pt2", cases=[inputs(0)], repeat=12, peer=True).results
    assert (row["status"], row["calls"]) == ("ok", 12) and row["peer_median_ns"] and row["kernels"]


def test_state_that_cannot_be_seen_is_not_called_ok(torch, untimed_tools, monkeypatch):
    require(platform.machine() == "x86_64" and shutil.which("qemu-x86_64"), "qemu-user on x86")
    own = run_here._own_target
    monkeypatch.setattr(run_here, "_own_target", lambda session: replace(own(session), features=frozenset()))
    saved(torch, torch.nn.BatchNorm1d(8).train(), {"input": normal(4, 8)})
    (row,) = tilegauge.build("net.pt2", output="out", arch="x86-64-v3").results
    assert row["status"] == "unverified" and "show no state" in row["reason"]


def test_a_changed_input_is_changed_in_the_callers_array(torch, quick):
    class InPlace(torch.nn.Linear):
        def forward(self, x, y, ids):
            before = x.clone()
            x.copy_(super().forward(x).flip(0))
            y[1:, :4].mul_(2)
            y[ids[:1]] = self.bias
            rows = self.weight[ids]
            ids += 1
            return rows, before, x, y.view(-1)

    def inputs(rows, id=5):
        return {"x": normal(rows, 8), "y": normal(3, 8), "ids": np.array([0, id])}

    module = saved(torch, InPlace(8, 8), inputs(4), {"x": {0: torch.export.Dim("n")}, "y": None, "ids": None})
    network = built(cases=[inputs(4), inputs(40)])
    assert json.loads(Path("out/net/manifest.json").read_text())["changed_inputs"] == ["x", "y", "ids"]
    for rows in (0, 1, 300):
        assert_same_call(torch, module, network, inputs(rows))
    strided = inputs(4) | {"y": np.asfortranarray(normal(3, 8))}
    network(**strided)
    np.testing.assert_array_equal(strided["y"][1:, :4], 2 * normal(3, 8)[1:, :4])

    with pytest.raises(ValueError, match="ids: an index"):
        network(**(refused := inputs(4, id=8)))
    np.testing.assert_equal(refused, inputs(4, id=8))
    with pytest.raises(ValueError, match="changes y, so that must be a NumPy array that can be written to"):
        network(**inputs(4) | {"y": np.broadcast_to(np.float32(0), (3, 8))})
    with pytest.raises(ValueError, match="must not share its memory with y"):
        network(**inputs(3) | dict.fromkeys("xy", normal(3, 8)))
    # Each timed call gets the case's own ids, or they would soon leave the table.
    (row,) = tilegauge.profile("out/net", cases=[inputs(4)], repeat=10).results
    assert (row["status"], row["calls"]) == ("ok", 10)


def test_sizes_are_refused_just_where_pytorch_refuses_them(torch):
    class Limited(torch.nn.Module):
        def forward(self, x, twice, longer, free, count):
            torch._assert_async((x < 1e6).all(), "x is too large")
            number = count.item()
            torch._check(number <= 4)
            scale = 2 if free.shape[0] % 3 == 1 else 3
            return x + 1, twice + 1, longer + 1, free * scale + number

    def inputs(x=4, twice=8, longer=5, free=4, count=2):
        sizes = {"x": x, "twice": twice, "longer": longer, "free": free}
        return {name: normal(size) for name, size in sizes.items()} | {"count": np.array(count)}

    size = torch.export.Dim("size", min=3, max=9)
    shapes = {"x": {0: size}, "twice": {0: 2 * size}, "longer": {0: size + 1}, "free": {0: torch.export.Dim.AUTO}}
    module = saved(torch, Limited(), inputs(), shapes | {"count": None})
    network = built(cases=[inputs(), inputs(6, 12, 7, 7)])
    refusals = {
        r"x.shape\[0\] must be at least 3 and at most 9.*; the shapes are x \[10\]": inputs(10, 20, 11),
        r"x.shape\[0\] must be at least 3": inputs(2, 4, 3),
        r"twice.shape\[0\]": inputs(twice=10),
        r"longer.shape\[0\]": inputs(longer=4),
        r"free.shape\[0\] % 3 == 1": inputs(free=5),
        "count": inputs(count=5),
        "x is too large": inputs() | {"x": np.full(4, 2e6, np.float32)},
    }
    for message, refused in refusals.items():
        with pytest.raises((AssertionError, RuntimeError)):
            module(**{name: torch.tensor(array) for name, array in refused.items()})
        with pytest.raises(ValueError, match=message):
            network(**refused)
    for taken in (inputs(3, 6, 4, 1), inputs(9, 18, 10, 10, count=4)):
        assert_same_call(torch, module, network, taken)


def test_a_size_of_1_is_refused_where_it_would_change_a_rank(torch):
    class Squeezing(torch.nn.Module):
        def forward(self, x):
            return x.squeeze() + 1, x.squeeze(0).squeeze(1) * 2

    module = saved(torch, Squeezing(), {"x": normal(4, 1, 3)}, {"x": {0: torch.export.Dim.AUTO}})
    network = built(dims={"x_0": [4, 6]})
    for rows in (0, 2):
        assert_same_call(torch, module, network, {"x": normal(rows, 1, 3)})
    with pytest.raises(ValueError, match=r"x.shape\[0\] != 1"):
        network(x=normal(1, 1, 3))


def test_an_index_that_is_written_to_may_be_negative_just_where_pytorch_allows(torch):
    class Writing(torch.nn.Module):
        def forward(self, x, rows, columns, places):
            whole, single = x.clone(), x.clone()
            whole[rows[:1]] = x[0] * 2
            single[rows, columns] = 7.0
            return whole, single, x.index_copy(1, places[:1], x[:, :1]), x.index_add(0, places, x[:2], alpha=3)

    def inputs(rows=(0, 2), columns=(1, 3), places=(2, 0)):
        return {"x": normal(3, 4), "rows": np.array(rows), "columns": np.array(columns), "places": np.array(places)}

    module = saved(torch, Writing(), inputs())
    network = built(cases=[inputs()])
    assert_same_call(torch, module, network, inputs(rows=(-3, -1), columns=(-1, -4), places=(1, 1)))
    for name, values in [
        ("rows", (3, 0)),
        ("rows", (0, -4)),
        ("columns", (0, 4)),
        ("columns", (-5, 0)),
        ("places", (-1, 0)),
    ]:
        with pytest.raises(ValueError, match=name):
            network(**inputs(**{name: values}))


def test_one_index_into_an_axis_of_one_is_looked_at(torch):
    class Selecting(torch.nn.Module):
        def forward(self, x, at):
            return x.index_select(0, at) * 2

    module = saved(torch, Selecting(), inputs := {"x": normal(1, 4), "at": np.array([0])})
    assert_same_call(torch, module, network := built(cases=[inputs]), inputs)
    with pytest.raises(ValueError, match="at: an index lies outside an axis of size 1"):
        network(x=normal(1, 4), at=np.array([1]))


def test_a_nan_is_kept_and_nothing_overflows(torch):
    functional = torch.nn.functional

    class Bounded(torch.nn.Module):
        def forward(self, x, y):
            clamps = x.clamp(-0.5, 0.5), x.clamp_min(0), x.clamp_max(y), torch.maximum(x, y), torch.minimum(y, x)
            others = functional.relu6(x), functional.hardtanh(x), functional.hardsigmoid(x), functional.logsigmoid(x)
            return torch.stack([*clamps, *others]), torch.logsumexp(torch.stack([x, y]), 0)

    module = saved(torch, Bounded(), {"x": normal(6), "y": normal(6)})
    x, y = np.array([[np.nan, 1, -200, 300, 0.25, np.inf], [1, np.nan, 0, 300, -1, 2]], np.float32)
    assert_same_call(torch, module, built(), {"x": x, "y": y})
