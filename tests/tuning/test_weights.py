"""How a model's weights reach its kernels."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

import tilegauge
from tilegauge.compiler.rewrites import folds_at_once
from tilegauge.core.cases import Case
from tilegauge.ir.ops import parse
from tilegauge.runtime.backend import Callee
from tilegauge.targets.plans import Plan

NETWORK = """
net (float[8,96] x) => (float[8,72] y) {
    [up] a = MatMul (x, w0)
    b = Tanh (a)
    [down] c = MatMul (b, w1)
    d = Tanh (c)
    [head] y = MatMul (d, w2)
}
"""
SHAPES = (96, 160), (160, 128), (128, 72)


def network(path, scale=0.1):
    return save_onnx(NETWORK, path, **{f"w{at}": normal(*shape) * scale for at, shape in enumerate(SHAPES)})


def rebuilt(folder, tools, *flags):
    command = ["iree-compile", "@flags.txt", "source.mlirbc", "-o", "tuned.vmfb", *flags]
    return subprocess.run(command, cwd=folder, env=tools, capture_output=True, text=True, check=True).stderr


def test_a_stock_rebuild_packs_whatever_weights_the_source_has_in_one_function(stock_tools):
    tilegauge.build(network("net.onnx"), output="out")
    tilegauge.build(network("next.onnx", scale=0.05), output="out")
    shutil.copy("out/next/source.mlirbc", "out/net")
    log = rebuilt("out/net", stock_tools, "--iree-consteval-jit-debug")
    assert log.count("::: Invoking") == 1
    (expected,) = onnx_answers("next.onnx", [normal(8, 96)])
    np.testing.assert_allclose(tilegauge.load_model("out/net")(x=normal(8, 96))["y"], expected, atol=1e-5)
    module = Path("out/net/tuned.vmfb").read_bytes()
    assert not any((normal(*shape) * 0.05).tobytes() in module for shape in SHAPES)


@pytest.mark.fast
@pytest.mark.parametrize(
    ("type", "is_folded"), [("4x4xf32", True), ("4x4xi8", True), ("4x4xi4", False), ("16384x8192xf32", False)]
)
def test_constants_are_folded_at_once_only_if_iree_can_fold_them_all_and_has_the_room(type, is_folded):
    body = f"%w = arith.constant dense_resource<w> : tensor<{type}>\n return %w : tensor<{type}>"
    function = f"func.func @main() -> tensor<{type}> {{ {body} }}"
    assert folds_at_once(parse(function)) == is_folded
    assert not folds_at_once(parse(f'util.global private @p = #flow.parameter.named<"p"> : tensor<4xf32> {function}'))


@pytest.mark.parametrize("form", ["packed", "winograd"])
def test_layers_of_all_sizes_share_their_packers(plans, build, session, form):
    layers = " ".join(f"x{at + 1} = Conv <pads = [1, 1, 1, 1]> (x{at}, w{at})" for at in range(3))
    weights = {f"w{at}": normal(*sizes, 3, 3) / 16 for at, sizes in enumerate([(21, 16), (37, 21), (19, 37)])}
    space = plans(save_onnx(f"g (float[1,16,9,9] x0) => (float[1,19,9,9] x3) {{ {layers} }}", **weights))
    seeds = {name: [seed for seed in rule.seeds() if seed.form == form] for name, rule in space.rewrites.items()}
    plan = Plan.of({name: own[0] for name, own in seeds.items()})
    assert space.build(plan).rewrites.count("stream.executable private @shared_") == 1
    x = normal(1, 16, 9, 9)
    outputs = session.executor.runner.outputs(Callee(build(space, plan)), Case("", (x,), None), 60)
    np.testing.assert_allclose(outputs, onnx_answers("model.onnx", [x]), atol=1e-4)
