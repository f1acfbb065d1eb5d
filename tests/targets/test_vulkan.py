"""On lavapipe. The layouts that run here are written by the same code for CUDA and ROCm."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, save_onnx

import tilegauge
from tilegauge import Conv2d, Matmul
from tilegauge.core.settings import Settings
from tilegauge.runtime.backend import Burst, on_device
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.tuning.session import open_session

pytestmark = pytest.mark.usefixtures("lavapipe")
SMALL = Matmul(m=8, n=16, k=8)


def config(form, *sizes, **more):
    return GpuConfig(form, **dict(zip(("tile_m", "tile_n", "tile_k", "part_m", "part_n"), sizes, strict=True)), **more)


def test_i8_is_right_by_default_and_wrong_on_irees_own_default_target(cli, stock_tools):
    line = "bench matmul --m 16 --n 32 --k 16 --dtype i8 --target vulkan --format json"
    outcome = cli(f"{line} --arch vp_android_baseline_2022")
    (row,) = outcome.rows
    assert (outcome.status, row["status"], row["median_ns"]) == (1, "wrong", None) and "--arch host" in row["note"]
    again = subprocess.run([f"{row['reproducer']}/run.sh"], env=stock_tools, capture_output=True, text=True)
    assert again.returncode != 0 and "[FAILED] result[0]" in again.stdout
    (row,) = cli(line).rows
    assert row["status"] == "ok" and row["median_ns"] > 0 and row["device_ns"] > 0


@pytest.mark.fast
def test_every_layout_gives_the_right_answer():
    conv = Conv2d(batch=2, in_h=8, in_c=4, out_c=8, kernel_h=3, stride_h=2, pad_h=1, epilogue="bias+relu")
    cases = {
        Matmul(batch=2, m=19, n=13, k=128, trans_b=1, dtype="f16", epilogue="bias"): [
            config("simt", 8, 8, 2, 2, 2),
            config("shared", 16, 16, 16, 4, 2),
        ],
        Matmul(batch=2, m=16, n=16, k=128, dtype="f16", epilogue="bias"): [
            config("shared", 16, 16, 16, 4, 2, slices=2)
        ],
        conv: [config("simt", 2, 8, 2, 1, 2), config("simt", 8, 8, 2, 2, 2, windows="im2col")],
        Conv2d(in_h=6, in_c=16, out_c=8, kernel_h=3, layout="nchw"): [
            config("shared", 8, 16, 8, 2, 4, windows="im2col", slices=2)
        ],
    }
    with open_session(Settings(target="vulkan", arch="host")) as session:
        for problem, configs in cases.items():
            space, verifier = (
                session.space(work := problem.scenario()),
                session.executor.verifier(work),
            )
            assert not any(space.tiling(chosen).misfit() for chosen in configs)
            for build, binary in session.compiler.compile([space.build(chosen) for chosen in configs], 120).items():
                verdict = verifier.judge(build, binary, 60)
                assert (verdict.status, verdict.reason) == ("ok", "")


def test_a_sample_is_one_launch_and_never_a_first_call(monkeypatch):
    with open_session(Settings(target="vulkan", launches=4)) as session:
        space, runner = session.space(scenario := SMALL.scenario()), session.executor.runner
        (binary,) = session.compiler.compile([space.build(space.stock()[0])], 120).values()
        replies, request = [], runner._worker().request

        def spy(op, *arguments, **fields):
            replies.append((op, reply := request(op, *arguments, **fields)))
            return reply

        monkeypatch.setattr(runner._worker(), "request", spy)
        for _ in range(2):
            burst = runner.measure(scenario.callee(binary), scenario.cases()[-1:], 0, 60)
    assert [op for op, _ in replies if op in ("call", "measure")] == ["call", "measure"] * 2 + ["measure"] * 2
    assert burst == on_device(Burst(**replies[-2][1]), 4, Burst(**replies[-1][1]), 1)


def test_a_tuned_winner_is_rebuilt_by_stock_iree_and_profiled(cli, stock_tools, monkeypatch):
    chosen = config("simt", 4, 8, 2, 2, 2)
    monkeypatch.setattr("tilegauge.tuning.nearby.propose", lambda space, _, tried, count: [*{chosen} - {*tried}])
    monkeypatch.setattr("tilegauge.tuning.search.Search.best", lambda self: chosen if chosen in self.verdicts else None)
    monkeypatch.setattr("tilegauge.tuning.deliver.CLEARLY_FASTER", 0)
    monkeypatch.setattr("tilegauge.tuning.deliver._LONGEST_TIMING_S", 0.1)
    (row,) = tilegauge.tune(SMALL, target="vulkan", launches=3, budget="10m", output="out", fresh=True).results
    assert (row["status"], row["config"], row["launches"]) == ("ok", str(chosen), 3) and row["device_ns"] > 0

    folder = Path("out", row["folder"])
    rebuild = ["iree-compile", "@flags.txt", "source.mlir", "-o", "again.vmfb"]
    subprocess.run(rebuild, cwd=folder, env=stock_tools, check=True)
    line = f"profile {folder}/again.vmfb -r 2 --input 8x8xf32=1 --input 8x16xf32=2 --expected-output 8x16xf32=16"
    (row,) = cli(f"{line} --no-device-io --capture run.ireeprof --format json").rows
    (kernel,) = row["kernels"]
    assert (row["status"], row["device"], kernel["calls"]) == ("ok", "vulkan", 1) and kernel["median_ns"] > 0
    # The device itself says how the kernel was launched: four workgroups of 4 by 2 threads.
    events = cli("inspect dispatch --format=jsonl --dispatch_events run.ireeprof").out.replace(" ", "")
    assert '"workgroup_size":[4,2,1]' in events and '"workgroup_count":[4,1,1]' in events


def test_a_source_is_profiled_and_its_own_op_is_tiled(cli, quick):
    Path("m.mlir").write_text(SMALL.scenario().program.source)
    wrong = np.zeros((8, 16), np.float32)
    result = tilegauge.profile("m.mlir", target="vulkan", repeat=2, expected_outputs=[wrong])
    (row,) = result.results
    assert row["status"] == "wrong" and "llvmpipe" in result.machine["device"]
    assert row["kernels"][0]["flops"] == 2 * 8 * 16 * 8
    rows = cli("bench m.mlir --target vulkan --configs 2 --format json").rows
    assert [(row["status"], row["knobs"]["form"]) for row in rows] == [("unverified", "default"), ("ok", "simt")]


def test_without_a_driver_the_cure_is_named(cli, monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", "none.json")
    monkeypatch.setenv("VK_DRIVER_FILES", "none.json")
    outcome = cli("bench matmul --m 8 --n 16 --k 8 --target vulkan")
    assert outcome.status == 2 and "mesa-vulkan-drivers" in outcome.err


def test_the_guards_hold_on_a_gpu():
    text = """g (int64[1,S] ids) => (float[1,S,32] y) { e = Gather(table, ids)  n = Shape<start=1>(ids)
      p = Slice(positions, zero, n, zero)  y = Add(e, p) }"""
    path = save_onnx(text, table=normal(100, 32), positions=normal(64, 32), zero=[0])
    cases = [{"ids": np.arange(count)[None]} for count in (8, 32)]
    tilegauge.build(path, cases=cases, target="vulkan", arch="host", output="out")
    script = """if True:
        import os, numpy as np, model
        network = model.load()
        for count, word in ((65, 1), (5, 100), (5, 2**32 + 1), (5, 99)):
            try:
                print(network(ids=np.full((1, count), word))["y"].shape, flush=True)
            except ValueError:
                print("refused", flush=True)
        os._exit(0)"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd="out/model", text=True)
    assert printed.splitlines() == ["refused", "refused", "refused", "(1, 5, 32)"]
