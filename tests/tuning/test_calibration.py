"""Weights that are rounded to suit the activations of some cases."""

import shutil
import subprocess

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from kernels.test_microkernels import FOR_BYTES

from tilegauge import Mlir
from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import write_recipe
from tilegauge.core.cases import Case
from tilegauge.runtime.client import WorkerLost
from tilegauge.targets.compensation import Moments, can_compensate, compensated
from tilegauge.targets.precisions import BLOCK, PRECISIONS, nibbles, rotated
from tilegauge.tuning.calibration import calibrate
from tilegauge.tuning.session import open_session

COARSE = [name for name, precision in PRECISIONS.items() if can_compensate(precision)]
LAYERS = """g (float[R,64] x, float[1,32,9,9] image, float[1,3,12,12] photo)
    => (float[R,24] a, float[R,24] b, float[1,19,5,5] c, float[1,17,12,12] d) {
    a = MatMul(x, first)
    b = MatMul(x, second)
    c = Conv<pads=[1,1,1,1], strides=[2,2]>(image, window)
    d = Conv<pads=[1,1,1,1]>(photo, stem)
}"""


def correlated(rng, rows, channels):
    """Activations that lie near a space of few dimensions, as real ones do."""
    noise = 0.05 * rng.standard_normal((rows, channels))
    return (rng.standard_normal((rows, 4)) @ normal(4, channels) + noise).astype(np.float32)


def careful(weights, name, seen):
    """Returns the values that the kernels of a precision multiply in the place of the weights, and the codes."""
    precision, moments = PRECISIONS[name], Moments(weights.shape[1])
    moments.add(seen)
    codes, scales, zero_points = compensated(weights, precision, moments)
    if precision.columns is nibbles:
        codes = np.stack([codes & 15, codes >> 4], -1)
    steps = codes.reshape(*scales.shape, -1).astype(np.float32) - zero_points[..., None]
    values = (steps * scales[..., None]).reshape(weights.shape)
    return (rotated(values / BLOCK) if precision.is_rotated else values), codes


@pytest.mark.fast
@pytest.mark.parametrize("name", COARSE)
def test_errors_cancel_on_other_activations_of_the_kind_and_stay_small_on_any(name):
    rng, weights = np.random.default_rng(0), normal(48, 416)
    seen, unseen = correlated(rng, 200, 416), correlated(rng, 200, 416)
    seen[0, 0], seen[1], seen[2] = np.nan, 0, 1e30
    errors, plain = careful(weights, name, seen)[0] - weights, PRECISIONS[name].rhs(weights) - weights
    assert np.linalg.norm(unseen @ errors.T) < 0.4 * np.linalg.norm(unseen @ plain.T)
    assert np.linalg.norm(errors) < 1.5 * np.linalg.norm(plain)


@pytest.mark.fast
def test_a_channel_that_was_dead_keeps_its_plain_weights():
    seen, weights = correlated(np.random.default_rng(0), 200, 70), normal(16, 70)
    seen[:, 5] = 0
    plain = PRECISIONS["int8"].rhs(weights)
    values, _ = careful(weights, "int8", seen)
    assert np.array_equal(values[:, 5], plain[:, 5]) and not np.array_equal(values[:, 6], plain[:, 6])
    assert np.array_equal(careful(weights, "int8", seen[:0])[0], plain)


@pytest.mark.fast
def test_clipping_alone_lowers_the_error_of_nibbles():
    weights = normal(64, 64)
    errors = careful(weights, "int4_blocks", np.zeros((0, 64), np.float32))[0] - weights
    assert np.linalg.norm(errors) < 0.98 * np.linalg.norm(PRECISIONS["int4_blocks"].rhs(weights) - weights)


@pytest.mark.fast
def test_no_sum_of_four_bounded_weights_can_saturate():
    weights = np.abs(normal(64, 64)) / 100 + np.sign(normal(64, 1))  # every sum is near the bound
    _, codes = careful(weights, "int8_bounded", correlated(np.random.default_rng(0), 50, 64) ** 3)
    for side in (codes.astype(int), -codes.astype(int)):
        assert np.maximum(side, 0).reshape(64, -1, 2, 2, 2).sum((2, 4)).max() <= 128


def layers(path, scale=1):
    weights = {"first": normal(64, 24), "second": normal(24, 64).T * scale}
    return save_onnx(LAYERS, path, **weights, window=normal(19, 32, 3, 3), stem=normal(17, 3, 3, 3))


def case(rng, rows):
    image, photo = correlated(rng, 81, 32).T.reshape(1, 32, 9, 9), np.full((1, 3, 12, 12), rng.uniform(1, 2), "f")
    return Case("", (correlated(rng, rows, 64), np.ascontiguousarray(image), photo), None)


@pytest.mark.parametrize(
    ("processor", "precision", "count", "holder"),
    [
        ("avx2", "int4_blocks", 2, "source.mlirbc"),
        ("avx2", "int8_weights", 2, "weights.irpa"),
        ("avx_vnni", "int8", 4, "source.mlirbc"),
    ],
)
def test_a_module_has_each_layers_careful_weights_and_refuses_others(
    processor, precision, count, holder, stock_tools, tmp_path, own_cache, monkeypatch
):
    if holder == "weights.irpa":
        monkeypatch.setattr("tilegauge.frontends.onnx.importer.LARGE_BYTES", 1000)
        monkeypatch.setattr("tilegauge.frontends.onnx.serialization.LARGE_ELEMENTS", 1000)
    rng = np.random.default_rng(0)
    with open_session(FOR_BYTES[processor].settings(runs=True)) as session:
        scenario, other = (session.scenario(Mlir(layers(f"{n}.onnx", n), dims={"R": [9, 30]})) for n in (1, 1.001))
        space, unseen = session.space(scenario), case(rng, 20)
        offers = {name: space.rewrites[layer.rewrite].rewrites(precision) for name, layer in space.layers.items()}
        configs = {name: rewrite.seeds()[0][1] for name, own in offers.items() for rewrite in own.values()}
        plan = space.seeds()[0].with_layers(configs)

        def outputs(binary):
            return session.executor.runner.outputs(scenario.callee(binary), unseen, 60)

        def errors(binary):
            answers = onnx_answers("1.onnx", unseen.inputs)
            return np.array(
                [np.linalg.norm(ours - theirs) for ours, theirs in zip(outputs(binary), answers, strict=True)]
            )

        plain = errors(session.compile(space.build(plan)))
        cases = [case(rng, rows) for rows in (40, 57, 3)]
        calibrate(session, scenario, space, space.seeds()[0], cases, dict.fromkeys(configs, (precision,)))
        delivery = session.compile(space.build(plan).for_delivery())
        assert np.array_equal(errors(delivery), errors(session.compile(space.build(plan))))
        assert len(configs) == count and all(errors(delivery)[:count] < 0.95 * plain[:count])
        assert normal(64, 24).tobytes() not in delivery.path.read_bytes()
        assert not any(delivery.ir("flow").walk("util.initializer", "flow.tensor.load"))

        command = ["iree-compile", *write_recipe(space.build(plan).for_delivery(), tmp_path / "folder")]
        subprocess.run(command, cwd="folder", env=stock_tools, check=True)
        assert (tmp_path / "folder/tuned.vmfb").read_bytes() == delivery.path.read_bytes()
        changed = other.program.source if holder == "source.mlirbc" else other.program.source.with_name(holder)
        shutil.copy(changed, tmp_path / "folder" / holder)
        subprocess.run(command, cwd="folder", env=stock_tools, check=True)
        with pytest.raises(WorkerLost, match="build the model again with its cases"):
            outputs(Binary(tmp_path / "folder/tuned.vmfb", "main", "other"))
