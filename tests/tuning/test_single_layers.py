"""Like layers with configurations, weights and hand-overs of their own."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_answers, onnx_model

from tilegauge.compiler.build import Failure
from tilegauge.core.cases import Case
from tilegauge.runtime.backend import Callee

NAMES = ["first", 'a "second"', "third", "last"]
X = normal(5, 32)


def chain(path="chain.onnx", layers=4, rows="5"):
    lines = [f"p{at} = MatMul (x{at}, w{at})\n x{at + 1} = Tanh (p{at})" for at in range(layers)]
    text = f"g (float[{rows},32] x0) => (float[{rows},32] x{layers}, float[{rows},32] x1) {{ {' '.join(lines)} }}"
    weights = {f"w{at}": normal(layers, 32, 32)[at] / 4 for at in range(layers)}
    model = onnx_model(text, **weights)
    for node, name in zip(model.graph.node[::2], NAMES, strict=False):
        node.name = name
    onnx.save(model, path)
    return path


@pytest.fixture
def outputs(session):
    return lambda binary: session.executor.runner.outputs(Callee(binary), Case("", (X,), None), 60)


def test_like_layers_take_configurations_of_their_own_and_equal_ones_share_an_executable(plans, build, outputs):
    space = plans(chain())
    assert list(space.layers) == NAMES and list(space.rewrites) == ["rewrite_0"]
    assert [layer.has_other_readers for layer in space.layers.values()] == [True, False, False, True]
    plain, (best, other, *_) = space.seeds()[0], space.rewrites["rewrite_0"].seeds()
    plan = plain.with_layers({NAMES[1]: other, "last": other})
    assert space.restore(plan.knobs()) == plan and list(space.layer_configs(plan).values()) == [best, other] * 2
    binary = build(space, plan)
    assert list(binary.rewritten["rewrite_0"].values()) == [2, 2] and not space.not_in_force(plan, binary)
    np.testing.assert_allclose(outputs(binary), onnx_answers("chain.onnx", [X]), atol=1e-5)


def test_single_layers_do_not_compile_for_a_model_with_other_layers(plans, session):
    space, shorter = plans(chain()), plans(chain("shorter.onnx", layers=3))
    plan = space.seeds()[0].with_layers({"first": space.rewrites["rewrite_0"].seeds()[1]})
    assert isinstance(
        session.compile(replace(space.build(plan), source=shorter.build(space.stock()[0]).source)), Failure
    )
