"""AMX: who may choose it, what is emitted, and what happens when it fails. The sums are in test_microkernels.py."""

import json
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx
from tuning.test_precisions import LAYERS, SHAPES, defined, distance, result

import tilegauge
from kernels.amx_stand_in import stand_in
from kernels.test_microkernels import AMX
from tilegauge import Matmul, Mlir, TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.ir.sizes import fixed_shape
from tilegauge.runtime.backend import CannotRun
from tilegauge.targets.space import named
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.usefixtures("untimed_tools")
XEON = {"arch": "sapphirerapids", "compile_flags": ["--iree-llvmcpu-target-triple=x86_64-unknown-linux-gnu"]}


def on_a_host(monkeypatch, has_amx):
    monkeypatch.setattr("tilegauge.targets.cpu.target.offers_amx", lambda: has_amx)


def forms(row):
    return [rewrite["form"] for rewrite in row["rewrites"]]


def layer(rows):
    text = f"""g (float[{rows},200] x) => (int32[{rows},90] y) {{
        q = QuantizeLinear(x, scale, zero)
        y = MatMulInteger(q, w, zero)
    }}"""
    return save_onnx(text, w=(normal(200, 90) * 30).astype(np.int8), scale=np.float32(2**-5), zero=np.uint8(120))


@pytest.mark.parametrize(("dtype", "instruction"), [("u8", "tdpbusd"), ("f32", "tdpbf16ps")])
def test_a_xeon_takes_tiles_for_many_rows_and_vectors_for_few(monkeypatch, dtype, instruction):
    on_a_host(monkeypatch, has_amx=True)
    flags = [*XEON["compile_flags"], f"--iree-hal-dump-executable-intermediates-to={Path.cwd()}"]
    settings = Settings(arch=XEON["arch"], compile_flags=flags, precision="bf16")
    with open_session(settings, runs=False) as session:
        few, many = (
            session.space(Matmul(m=m, n=384, k=512, dtype=dtype, constant_weights=1).scenario()) for m in (4, 128)
        )
        assert not any(seed.form.startswith("amx") for seed in few.seeds()) and many.seeds()[0].form.startswith("amx")
        session.compiler.compile([many.build(many.seeds()[0])], 120)
        with pytest.raises(TilegaugeError, match="the register tile of AMX is 32x32"):
            many.build(named(many, f"{many.seeds()[0].form} n:8x48x1 wg=64x96"))
    words = "".join(path.read_text() for path in Path().glob("*.s")).split()
    assert {"syscall", "ldtilecfg", "tilezero", "tileloadd", instruction, "tilestored", "tilerelease"} <= set(words)


@pytest.mark.parametrize("has_amx", [False, True])
def test_a_build_that_nothing_checks_takes_vectors(monkeypatch, has_amx):
    def cannot_run(session):
        raise CannotRun("it lacks a feature")

    on_a_host(monkeypatch, has_amx)
    monkeypatch.setattr("tilegauge.api.build.able_to_run", cannot_run)
    (row,) = tilegauge.build(layer(128), output="out", **XEON).results
    assert (row["status"], forms(row)) == ("compiled", ["int8"])
    assert {"amx-tile", "amx-int8", "amx-bf16"} <= set(
        json.loads(Path("out/model/manifest.json").read_text())["cpu_features"]
    )


@pytest.mark.parametrize("fault", ["", "crashed", "wrong"])
def test_a_faulty_amx_gives_way_to_the_vector_instructions(monkeypatch, fault):
    settings = AMX.settings(runs=True)
    on_a_host(monkeypatch, has_amx=True)
    monkeypatch.setattr("tilegauge.tuning.run_here._is_native", lambda *_: True)
    stand_in(monkeypatch)
    if fault == "crashed":
        monkeypatch.setattr("tilegauge.targets.cpu.microkernels.amx._SHAPES", [0] * 64)
    if fault == "wrong":
        monkeypatch.setattr("tilegauge.targets.cpu.microkernels.amx._FIRST_RHS", 5)
    options = {"arch": settings.arch, "compile_flags": settings.compile_flags}
    (row,) = tilegauge.build(layer(77), output="out", **options).results
    assert (row["status"], forms(row)) == ("ok", ["int8" if fault else "amx_int8"])
    assert [rule["reason"].partition(":")[0] for rule in row["dropped_rules"]] == ([fault] if fault else [])


@pytest.mark.parametrize("form", ["bf16", "amx_bf16"])
def test_three_products_of_bf16_keep_sixteen_bits(monkeypatch, form):
    """The operands have full mantissas, so without either low half the error would be 2**-9."""
    on_a_host(monkeypatch, has_amx=True)
    stand_in(monkeypatch)
    path, rng = save_onnx(LAYERS, **{name: normal(*shape) for name, shape in SHAPES.items()}), np.random.default_rng(0)
    with open_session(AMX.settings(runs=True)) as session:
        layers = session.space(session.scenario(Mlir(path, dims={"R": [5, 13]}))).rewrites.values()
        builds = {layer: layer.alone(layer.rewrites("bf16x3")[form].seeds()[0][1]) for layer in layers}
        compiled = session.compiler.compile(list(builds.values()), 300)
    for layer, build in builds.items():
        match = layer.match.in_case(0)
        arguments = [np.float32(rng.standard_normal(fixed_shape(type.shape)) / 8) for type in match.arguments]
        assert distance(result(compiled[build], arguments), defined(match, "f32", arguments)) < 2**-16, match


@pytest.mark.parametrize("has_amx", [False, True])
def test_three_products_are_a_candidate_only_on_amx(monkeypatch, has_amx):
    on_a_host(monkeypatch, has_amx)
    path = save_onnx("g (float[128,384] x) => (float[128,1536] y) { y = MatMul(x, w) }", w=normal(384, 1536))
    with open_session(Settings(threads=2, **XEON), runs=False) as session:
        (layer,) = session.space(session.scenario(Mlir(path))).rewrites.values()
    assert ("bf16x3" in layer.precisions()) == has_amx
