"""A build for many threads has the workgroups to fill them. Nothing here is timed."""

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

from tilegauge import Mlir
from tilegauge.core.settings import Settings
from tilegauge.tuning.session import open_session
from tuning.modules import outputs

WINDOWS = """g (float[1,40,{h},{w}] x, float[1,20,{n}] sound) => (
        float[1,40,?,?] a, float[1,80,?,?] b, float[1,20,?,?] c, float[1,40,?,?] d,
        float[1,40,1,1] e, float[1,24,?] f, float[1,24,?] t) {{
    fours = Conv<pads=[1,1,1,1], group=10>(x, of_fours, bias)  a = Add(fours, x)
    b = Conv<pads=[0,3,0,3], strides=[1,2], dilations=[1,2], group=40>(x, doubling)
    c = Conv<group=20>(x, halving)
    d = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(x)
    e = GlobalMaxPool(x)
    f = Conv<pads=[9,9], dilations=[3]>(sound, long)
    t = ConvTranspose<strides=[4], pads=[2,2]>(sound, spreading)
}}"""
FILTERS = {"of_fours": normal(40, 4, 3, 3), "bias": normal(40), "doubling": normal(80, 1, 1, 4)}
FILTERS |= {"halving": normal(20, 2, 2, 2), "long": normal(24, 20, 7), "spreading": normal(20, 24, 8)}


@pytest.mark.parametrize("is_open", [False, True])
def test_windows_are_right_where_workgroups_share_rows_and_channels(is_open, monkeypatch):
    """With workgroups and barriers free, even so little work is cut into as many pieces as can be."""
    for cost in ("_WORKGROUP_CYCLES", "_BARRIER_CYCLES"):
        monkeypatch.setattr(f"tilegauge.targets.cpu.sharing.{cost}", 0)
    sizes = {"h": 3, "w": 27, "n": 50}
    path = save_onnx(WINDOWS.format(**({name: name for name in sizes} if is_open else sizes)), **FILTERS)
    with open_session(Settings(threads=16, arch="x86-64-v3")) as session:
        dims = {name: [size, size + 2] for name, size in sizes.items() if is_open}
        space = session.space(session.scenario(Mlir(path, dims=dims)))
        plan = space.seeds()[0]
        binary = session.compile(space.build(plan))
    grouped = [config for name, config in plan.choices if len(space.rewrites[name].match.loops.parallel) == 5]
    assert [config.form for config in grouped] == ["stencil"] * 3 and not space.not_in_force(plan, binary)
    for h, w, n in [(3, 27, 50), (2, 2, 1), (9, 40, 333)] if is_open else [sizes.values()]:
        inputs = [normal(1, 40, h, w), normal(1, 20, n)]
        for ours, theirs in zip(outputs(binary.path, inputs), onnx_answers(path, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4)
