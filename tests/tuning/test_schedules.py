"""The schedules of the dispatches that IREE forms itself, and the spec entries that come of them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tilegauge.compiler.spec import dropped_entries
from tilegauge.targets.cpu.schedules import Schedule
from tilegauge.targets.plans import Plan
from tuning.modules import ADD, RELU, Module, outputs

pytestmark = pytest.mark.fast

DYNAMIC = """
func.func @main(%x: tensor<?x32xf32>, %w: tensor<32x48xf32>, %acc: tensor<?x48xf32>) -> tensor<?x48xf32> {
  %y = linalg.matmul ins(%x, %w : tensor<?x32xf32>, tensor<32x48xf32>) outs(%acc : tensor<?x48xf32>) -> tensor<?x48xf32>
  return %y : tensor<?x48xf32>
}
"""


def first_seeds(space, build, count):
    """The default build, and for each of the first places a build with that seed of every dispatch."""
    space.discover(stock := build(space, space.stock()[0]))
    plans = [Plan.of({name: rule.seeds()[place] for name, rule in space.schedules.items()}) for place in range(count)]
    binaries = [build(space, plan) for plan in plans]
    assert [space.not_in_force(*pair) for pair in zip(plans, binaries, strict=True)] == [[]] * count
    return stock, binaries


def test_each_kind_of_dispatch_takes_its_schedules(plans, build):
    m = Module()
    y, type = m.argument([24, 64])
    empty, _ = m.empty([24, 64])
    m.results.append(m.op(f"linalg.softmax dimension(1) ins({y} : {type}) outs({empty} : {type}) -> {type}", type))
    m.results.append(m.transposed(m.argument([40, 48]), [1, 0]))
    m.results.append(m.elementwise(ADD, m.argument([7, 100]), m.argument([7, 100])))
    space = plans(m.write("kinds.mlir"))
    stock, binaries = first_seeds(space, build, 3)
    assert [name.split("_")[2] for name in space.schedules] == ["softmax", "transpose", "elementwise"]
    for binary in binaries:
        for ours, theirs in zip(outputs(binary.path, m.inputs()), outputs(stock.path, m.inputs()), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_a_contraction_of_dynamic_shape_gets_register_tiles(plans, build):
    Path("dynamic.mlir").write_text(DYNAMIC)
    x, w, acc = (np.random.default_rng(0).integers(-3, 4, size).astype("f") for size in ((21, 32), (32, 48), (21, 48)))
    space = plans(Path("dynamic.mlir"), inputs=[x, w, acc])
    _, binaries = first_seeds(space, build, 2)
    assert next(iter(space.schedules.values())).seeds()[0].vector[0] > 1
    for binary in binaries:
        np.testing.assert_equal(outputs(binary.path, [x, w, acc.copy()]), [x @ w + acc])


def test_an_entry_matches_its_own_dispatch_and_its_equals_alone(plans, build):
    m = Module()
    for rows, body in ((12, RELU), (12, ADD), (12, None), (18, RELU), (12, RELU)):
        y = m.named("matmul", m.argument([rows, 8]), m.argument([8, 32]), m.filled([rows, 32]))
        m.results.append(m.elementwise(body, y, *[m.argument([rows, 32])] * (body == ADD)) if body else y)
    space = plans(m.write("alike.mlir"))
    default = space.stock()[0]
    space.discover(stock := build(space, default))
    assert len(space.schedules) == 4, "IREE itself merges the equal two"

    entry = next(iter(space.schedules.values())).entry(Schedule((6, 16, 0), (3, 16, 2)), "first")
    tuned = build(space, default, rules=(entry,))
    assert [not dropped_entries([entry], [one]) for one in tuned.dispatches.values()] == [True, False, False, False]
    np.testing.assert_equal(outputs(tuned.path, m.inputs()), outputs(stock.path, m.inputs()))

    # One more op in the epilogue's body makes it another dispatch, and the entry is then reported.
    *others, last = entry.patterns
    other = build(space, default, rules=(replace(entry, patterns=(*others, replace(last, body=last.body[:-1]))),))
    assert other.dropped == ("first",)
