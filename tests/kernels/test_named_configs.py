"""`bench --config` takes back what any verb prints."""

from contextlib import contextmanager
from itertools import islice

import pytest
from graphs import normal, save_onnx

import tilegauge
from kernels import sources
from tilegauge import Attention, Conv2d, Matmul, Mlir, Softmax
from tilegauge.core.settings import Settings
from tilegauge.targets.space import walk
from tilegauge.tuning.named_configs import config_named
from tilegauge.tuning.session import open_session

CONV = Conv2d(in_h=14, in_c=32, out_c=32, kernel_h=3, pad_h=1)
ON_CPU = [Matmul(m=96, n=100, k=2048), Matmul(m=33, n=64, k=64, dtype="i8"), CONV, Softmax(rows=64, cols=100)]
ON_GPU = [Matmul(m=128, n=128, k=1024, dtype="f16"), CONV, Attention(heads=2, seq=128, head_dim=64)]


@contextmanager
def space_of(problem, **options):
    with open_session(Settings.of(options), runs=False) as session:
        yield session, session.space(session.scenario(problem, as_kernel=True))


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        *((problem, {}) for problem in (*ON_CPU, ON_GPU[2])),
        *((problem, {"target": "cuda", "arch": "sm_80"}) for problem in ON_GPU),
        (ON_GPU[0], {"target": "rocm", "arch": "gfx942"}),
    ],
)
def test_every_name_gives_its_configuration_back(problem, options):
    with space_of(problem, **options) as (session, space):
        configs = list(islice(walk(space), 0, 400, 7))
        assert len(configs) > 1
        assert [config_named(session, space, str(config), "") for config in configs] == configs


def test_a_printed_configuration_and_an_edited_one_are_verified_and_timed(cli):
    line = "bench matmul --m 48 --n 64 --k 32 --format json"
    printed = next(row for row in cli(f"{line} --configs 6").rows if "wg=" in row["config"])
    edited = printed["config"].replace(f":{printed['knobs']['vector_rows']}x", ":1x")
    rows = cli(line, "--config", printed["config"], f"--config= {edited}").rows
    assert [(row["config"], row["status"]) for row in rows] == [(printed["config"], "ok"), (edited, "ok")]
    assert rows[0]["knobs"] == printed["knobs"] and all(row["speedup"] for row in rows)
    assert edited in cli(f"{line} --dry-run --config", edited).out

    for text in ("winograd n:6x16x1 wg=6x16", "packed n:0x0x0 wg=0x0", "plain n:4x16x1 wg=8x24", "", "fast"):
        outcome = cli(line, "--config", text)
        assert outcome.status == 2 and "'default'" in outcome.err and outcome.err.count("\n") == 1
    assert "leave one out" in cli(f"{line} --configs 3 --config default").err


def test_the_configurations_of_a_file(cli):
    path = sources.write("kernel.mlir", sources.matmul(32, 48, 64))
    with space_of(Mlir(path)) as (session, space):
        plan = space.seeds()[0]
        ((_, own),) = plan.choices
        assert config_named(session, space, str(plan), "") == config_named(session, space, str(own), "") == plan
    (row,) = cli("bench kernel.mlir --format json --config", "v=4x16x1 wg=16x16").rows
    assert (row["status"], row["config"]) == ("ok", "rewritten (1 schedule) v=4x16x1 wg=16x16")


def test_the_builds_that_tuning_a_model_prints(brief):
    text = "g (float[8,32] x) => (float[8,16] y) { a = MatMul(x, w)  t = Tanh(a)  y = MatMul(t, v) }"
    path = save_onnx(text, "net.onnx", w=normal(32, 64), v=normal(64, 16))
    (row,) = tilegauge.tune(path, budget="1h", output="out", fresh=True).results
    names = [trial["config"] for trial in row["trials"] if trial["status"] == "ok"][-2:]
    again = tilegauge.bench("out/net/source.mlirbc", config=names, compile_only=True).results
    assert "#" in "".join(names) and [(row["config"], row["status"]) for row in again] == [
        (n, "compiled") for n in names
    ]
