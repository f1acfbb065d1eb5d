"""Attention, softmax, norms and the relatives of conv2d: each rewrite is right, and so is each peer."""

from dataclasses import replace

import pytest

import tilegauge
from kernels.test_rewrites import failures
from tilegauge import Attention, Conv1d, Conv2d, Conv3d, LayerNorm, Softmax
from tilegauge.core.settings import Settings
from tilegauge.ir.ops import parse
from tilegauge.tuning.session import open_session

PROBLEMS = [
    (Attention(heads=2, seq=37, head_dim=24), "attention"),
    (Attention(batch=2, heads=6, kv_heads=2, seq=19, kv_seq=70, head_dim=80, causal=1), "attention"),
    (Attention(heads=3, seq=1, kv_seq=33, head_dim=16, dtype="f16"), "attention"),
    (Softmax(rows=7, cols=700), "rows"),
    (Softmax(rows=9, cols=5, dtype="bf16"), "rows"),
    (LayerNorm(rows=13, cols=70), "rows"),
    (LayerNorm(rows=1, cols=600, rms=1), "rows"),
    (Conv1d(in_w=30, in_c=5, out_c=20, kernel_w=3, dilation_w=3, pad_w=3, layout="nchw", epilogue="bias"), "packed"),
    (Conv1d(in_w=30, in_c=20, out_c=20, groups=20, kernel_w=5, stride_w=2, dtype="u8", zero_point=9), "stencil"),
    (Conv3d(in_h=5, in_d=4, in_c=6, out_c=18, kernel_h=3, pad_h=1, stride_d=2, groups=2), "packed"),
    (Conv1d(batch=2, in_w=9, in_c=7, out_c=33, kernel_w=16, stride_w=8, pad_w=4, transposed=1), "polyphase"),
    (Conv1d(in_w=9, in_c=4, out_c=6, groups=2, kernel_w=2, stride_w=3, transposed=1, dtype="f16"), "polyphase"),
    (
        Conv2d(
            in_h=5,
            in_c=3,
            out_c=17,
            kernel_h=3,
            stride_h=2,
            pad_h=1,
            output_pad_h=1,
            transposed=1,
            layout="nchw",
            epilogue="bias+relu",
        ),
        "polyphase",
    ),
    (Conv3d(in_h=3, in_c=4, out_c=5, kernel_h=2, stride_h=2, stride_d=1, transposed=1), "polyphase"),
]


@pytest.mark.parametrize(("problem", "layout"), PROBLEMS, ids=lambda value: getattr(value, "name", ""))
def test_the_default_and_the_rewrite_are_right(session, problem, layout):
    space = session.space(problem.scenario())
    seed = next(config for config in space.seeds() if config.layout == layout)
    assert failures(session, problem, [space.stock()[0], seed, *space.neighbours(seed)[:1]]) == {}


def test_each_peer_gives_our_references_answer():
    with open_session(Settings(peer=True)) as session:
        for problem, _ in PROBLEMS:
            assert session.executor.verifier(problem.scenario()).peer_timing().failure is None, problem


def test_a_softmax_that_takes_no_maximum_out_is_wrong(session, monkeypatch):
    monkeypatch.setattr("tilegauge.targets.cpu.row_passes._greater", lambda code, x, _: code.zeros(x.lanes, x.dtype))
    for problem in (Softmax(rows=7, cols=700), Attention(heads=2, seq=64, head_dim=64)):
        (reason,) = failures(session, problem, session.space(problem.scenario()).seeds()[:1]).values()
        assert reason.startswith("on large values")


@pytest.mark.parametrize("causal", [0, 1])
def test_the_memory_of_attention_grows_with_the_tokens_alone(session, causal):
    def size_bytes(tokens):
        space = session.space(Attention(heads=4, seq=tokens, head_dim=64, causal=causal).scenario())
        calls = parse(space.build(space.seeds()[0]).source).walk("flow.dispatch")
        return sum(value.type.tensor.size_bytes for call in calls for value in (*call.operands, *call.results))

    assert size_bytes(8192) < 10 * size_bytes(1024) < 4 * 8192**2 * 4


def test_a_transposed_convolution_counts_only_its_own_products(session):
    problem = Conv2d(in_h=8, in_c=4, out_c=16, kernel_h=4, stride_h=2, pad_h=1, transposed=1)
    assert problem.scenario().program.flops == 2 * 8 * 8 * 4 * 16 * 4 * 4
    dilated = replace(problem, dilation_h=2)
    assert session.space(dilated.scenario()).seeds() == [] and tilegauge.bench(dilated).results[0]["status"] == "ok"


def test_from_the_command_line(cli):
    rows = cli("bench attention softmax --heads 2 --seq 8,16 --head-dim 8 --rows 3 --cols 9 --format json").rows
    assert [(row["name"], row["flops"], row["status"]) for row in rows] == [
        ("attention_1x2x8x8_f32", 4096, "ok"),
        ("attention_1x2x16x8_f32", 16384, "ok"),
        ("softmax_3x9_f32", 135, "ok"),
    ]
    assert (
        "kv_heads (3) must divide heads (4)" in cli("bench attention --heads 4 --kv-heads 3 --seq 8 --head-dim 8").err
    )
    assert "dtype must be" in cli("bench layernorm --rows 4 --cols 8 --dtype i8").err
