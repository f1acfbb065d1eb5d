"""A model that cannot be built: all its faults in one run, and the limits of size and nesting."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import onnx_model, save_onnx

from tilegauge import TilegaugeError
from tilegauge.frontends.onnx.importer import read_graph
from tilegauge.frontends.onnx.limits import MOST_LEVELS, MOST_NODES
from tilegauge.frontends.onnx.prepare import prepared
from tilegauge.frontends.unsupported import OpFault, UnsupportedOps, refusal

FAULTY = """g (float[2,8] x) => (float[2,8] y) {
    [query] a = com.microsoft.MatMulBnb4<K=8, N=8, block_size=16, quant_type=1>(x, codes, scales)
    [innocent] b = com.microsoft.FastGelu(a)
    [value] c = com.microsoft.MatMulBnb4<K=8, N=8, block_size=16, quant_type=1>(b, codes, scales)
    [pick] d = Gather<axis=1>(x, far)  [noise] e = Dropout(x, half, on)  [odd] f = com.microsoft.Unheard(x)
    [unused] g = com.microsoft.Unread(x)  y = Sum(c, d, e, f) }"""


def test_one_run_lists_every_node_at_fault_and_no_other(cli):
    constants = {"codes": np.zeros(32, np.uint8), "scales": np.ones(4, np.float32), "far": np.int64([9])}
    outcome = cli("build", save_onnx(FAULTY, **constants, half=np.float32(0.5), on=True))
    heading, *lines = outcome.err.splitlines()
    assert outcome.status == 2 and "for 5 nodes" in heading and len(lines) == 4
    assert "query (MatMulBnb4) is not supported (likewise value); export the model in floats" in lines[0]
    assert "pick (Gather) has an index outside" in lines[1] and "noise (Dropout) is in training" in lines[2]
    assert "odd (Unheard)" in lines[3]


@pytest.mark.fast
def test_strings_are_refused_by_name():
    path = save_onnx("g (string[2] x) => (bool[2] y) { [same] y = Equal(x, x) }", opset=19)
    with pytest.raises(UnsupportedOps, match=r"same \(Equal\) works on strings"):
        prepared(path, [[2]])


@pytest.mark.fast
def test_a_type_that_iree_lacks_is_refused_by_name():
    path = save_onnx("g (float[2] x) => (float[2] y) { [narrow] a = Cast<to=23>(x)  y = Cast<to=1>(a) }", opset=23)
    with pytest.raises(UnsupportedOps, match=r"narrow \(Cast\) works on the type FLOAT4E2M1"):
        prepared(path, [[2]])


@pytest.mark.fast
def test_a_list_of_any_length_fits_into_a_line_and_keeps_its_ops():
    faults = [OpFault(f"\n{'x' * 999}{n}", f"Op{n % 100}") for n in range(20_000)]
    line = UnsupportedOps(faults).as_line()
    text = str(refusal("model.onnx", line, "try again"))
    assert len(line) < 1 << 15 and "for 20,000 nodes" in text and "Op99" in text and "\nx" not in text


def with_functions(levels, calls, is_recursive=False):
    """Each function calls the next so often."""
    names = [f"local.f{level}" for level in range(levels)] + ["local.f0" if is_recursive else "Relu"]
    text = "g (float[2] x) => (float[2] y) { y = local.f0(x) }"
    for level in range(levels):
        steps = "  ".join(f"v{n + 1} = {names[level + 1]}(v{n})" for n in range(calls))
        text += f'<domain: "local", opset_import: ["": 17, "local": 1]> f{level} (v0) => (v{calls}) {{ {steps} }}'
    return save_onnx(text)


def with_branches(levels):
    model = onnx_model("g (bool x) => (bool y) { y = Not(x) }")
    graph = model.graph
    for _ in range(levels):
        graph = graph.node.add(op_type="If", input=["x"]).attribute.add(name="then_branch").g
        graph.name = "branch"
    Path("model.onnx").write_bytes(onnx.ModelProto.SerializeToString(model))
    return Path("model.onnx")


@pytest.mark.fast
def test_a_model_past_a_limit_is_refused_as_it_is_read():
    assert read_graph(with_functions(5, 10)) and read_graph(with_branches(MOST_LEVELS))
    with pytest.raises(TilegaugeError, match=f"has {10**20:,} nodes once its functions are inlined.* {MOST_NODES:,}"):
        read_graph(with_functions(20, 10))
    for write in (
        lambda: with_functions(2, 1, is_recursive=True),
        lambda: with_branches(MOST_LEVELS + 1),
        lambda: with_branches(60),
    ):
        with pytest.raises(TilegaugeError, match=f"more than {MOST_LEVELS} levels deep"):
            read_graph(write())
