"""The figures of a GPU: on lavapipe, and from what real cards recorded."""

import json
import threading
from collections import defaultdict
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx

import tilegauge
from tilegauge import Attention, Conv2d, LayerNorm, Matmul, Softmax
from tilegauge.api.profiling.gpu_roofs import gpu_roofs
from tilegauge.compiler.compiler import Compiler
from tilegauge.core.machine import this_machine
from tilegauge.core.settings import Settings
from tilegauge.frontends.model_scenario import as_model
from tilegauge.ir.types import numpy_dtype
from tilegauge.measure.deviation import describe_mismatch
from tilegauge.measure.peers import peer_of
from tilegauge.measure.verifier import Verifier
from tilegauge.runtime.backend import Burst, Callee, Runtime, on_device
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker.meters import DeviceMemory
from tilegauge.runtime.worker.peers import onnx_model_on, onnx_session
from tilegauge.runtime.worker.runtime import as_array, as_value
from tilegauge.runtime.worker.torch_ops import downloaded, prepared
from tilegauge.runtime.worker_backend import WorkerBackend
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.targets.gpu.target import Gpu, detect_gpu
from tilegauge.targets.space import walk
from tilegauge.targets.target import Host
from tilegauge.tuning.session import open_session

NETWORK = """
net (float[1,4,8,8] image) => (float[8,32] y) {
    rows = Constant <value = int64[2] {8, 64}> ()
    features = Conv <pads = [1, 1, 1, 1]> (image, filters)
    active = Relu (features)
    flat = Reshape (active, rows)
    hidden = MatMul (flat, first)
    squashed = Tanh (hidden)
    y = MatMul (squashed, second)
}
"""


def network():
    return save_onnx(NETWORK, filters=normal(8, 4, 3, 3) / 6, first=normal(64, 64) / 8, second=normal(64, 32))


def test_the_cost_of_a_call_is_taken_out():
    """The H200's calls of one kernel, with 1 and 100 launches."""
    burst = on_device(Burst([12_300_000], 0), 100, Burst([414_000], 0), 1)
    assert (burst.samples_ns, burst.call_ns) == ([120_061], 293_939)
    # A stall in the short call must not make the kernel look free, nor one in the long call the call.
    assert on_device(Burst([900], 0), 10, Burst([1000], 0), 1).samples_ns == [90]
    assert on_device(Burst([2000], 0), 10, Burst([100], 0), 1).call_ns == 0


def test_all_verbs_give_the_devices_time_whatever_a_call_costs(lavapipe, cli, monkeypatch, short_search):
    def card(self, callee, cases, *_):
        return Burst([1_200_000 + 7_900 * callee.executable.launches] * 3, 0)

    monkeypatch.setattr(WorkerBackend, "measure", card)
    problem = Matmul(m=8, n=16, k=32)
    Path("own.mlir").write_text(problem.scenario().program.source)
    rows = [
        *tilegauge.bench([problem, "own.mlir"], target="vulkan").results,
        *tilegauge.bench(problem, target="vulkan", launches=7).results,
        *tilegauge.tune(problem, target="vulkan", budget="1h").results,
    ]
    for row in rows:
        assert (row["median_ns"], row["device_ns"], row["call_ns"], row["gflops"]) == (7900, 7900, 1_200_000, 1.037)
    sizes = "--problem-m=8 --problem-n=16 --problem-k=32 --dispatches=8x16x32_f32t*default"
    assert "Runtime(ms)   : 0.0079\n" in cli(f"dispatch-profiler profile --device=vulkan {sizes}").out


@pytest.mark.parametrize("counts_frees", [False, True])
def test_device_memory_is_one_calls_peak(counts_frees):
    counts = defaultdict(int)

    def hold(*sizes):
        for size in sizes:
            counts["device_bytes_allocated" if size > 0 else "device_bytes_freed"] += abs(size) * (
                size > 0 or counts_frees
            )
            live = counts["device_bytes_allocated"] - counts["device_bytes_freed"]
            counts["device_bytes_peak"] = max(counts["device_bytes_peak"], live)

    memory = DeviceMemory(lambda: counts)
    hold(18)
    memory.loaded()
    with memory.one_call():
        hold(7, -7)
    hold(*[7, -7] * 3202)
    assert memory.call_peak_bytes == 25


def test_a_peer_on_the_cpu_says_so(lavapipe, cli):
    outcome = cli("bench matmul --m 8 --n 16 --k 8,16 --target vulkan --peer -o out.html -o out.json")
    assert {row["peer"] for row in tilegauge.load("out.json").results} == {"numpy (CPU)"}
    assert "CPU peer's speed" in outcome.out and "CPU peer" in Path("out.html").read_text()


def test_a_peer_on_the_cpu_does_not_share_a_process_with_a_gpus_driver():
    peer = Matmul(m=8, n=8, k=8).scenario().peer()
    with Runner(Runtime("no_such_gpu", 1)) as runner, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runtime, "is_gpu", True)
        assert describe_mismatch(runner.outputs(Callee(peer), peer.case, 60), peer.case.expected) is None
        assert list(runner._workers) == [True]


def test_a_library_on_the_same_gpu_is_the_peer(monkeypatch):
    monkeypatch.setattr(Runner, "gpu_libraries", lambda self: ["torch", "CUDAExecutionProvider"])
    half, wide = Matmul(m=8, n=8, k=8, dtype="f16").scenario(), Matmul(m=8, n=8, k=8, dtype="i32").scenario()
    model = replace(
        as_model(half), peer=None, gpu_peer=lambda: None, framework=replace(wide.peer(), label="onnxruntime")
    )
    with Runner(Runtime("cuda", 1)) as runner:
        peers = [peer_of(scenario, runner) for scenario in (half, wide, model)]
    assert [(peer.label, peer.on_gpu) for peer in peers] == [
        ("cublas (GPU)", True),
        ("numpy f32 (CPU)", False),
        ("onnxruntime (GPU)", True),
    ]


@pytest.mark.parametrize(
    "problem",
    [
        Matmul(m=9, n=8, k=16, trans_b=1, dtype="bf16", epilogue="bias+gelu"),
        Matmul(batch=2, m=9, n=8, k=16, trans_a=1, epilogue="relu+bias"),
        Matmul(m=24, n=8, k=16, dtype="i8"),
        Conv2d(in_h=7, in_c=4, out_c=6, groups=2, kernel_h=3, stride_h=2, pad_h=1, epilogue="bias+relu"),
        Conv2d(in_h=7, in_c=4, out_c=6, kernel_h=3, dilation_h=2, layout="nchw"),
        Attention(heads=4, kv_heads=2, seq=9, kv_seq=12, head_dim=8, causal=1),
        Softmax(rows=3, cols=9),
        LayerNorm(rows=3, cols=9),
        LayerNorm(rows=3, cols=9, rms=1),
    ],
    ids=lambda problem: problem.name,
)
def test_pytorch_does_the_same_work(problem, torch):
    peer = problem.scenario().gpu_peer()
    options = json.loads(json.dumps(peer.options))
    value = downloaded(prepared(peer.torch_op, options, list(map(as_value, peer.case.inputs)), "cpu")())
    assert describe_mismatch([as_array(value, numpy_dtype(value["dtype"]))], peer.case.expected) is None


def test_onnx_runtime_is_called_with_its_values_on_the_device():
    path, image = network(), normal(1, 4, 8, 8)
    (output,) = onnx_model_on("cpu", onnx_session(str(path), 1), ["image"], [image])()
    np.testing.assert_allclose(output.numpy(), onnx_answers(path, [image])[0], atol=1e-5)


def test_without_a_capture_each_dispatch_is_timed_alone(lavapipe, cli, monkeypatch, quick):
    line = f"profile {network()} --target vulkan --arch host --peer --format json"
    (captured,) = cli(line).rows
    monkeypatch.setattr(Gpu, "records_captures", False)
    monkeypatch.setattr("tilegauge.runtime.runner.record", None)
    (row,) = cli(line).rows
    assert (row["status"], row["peer"]) == ("ok", "onnxruntime (CPU)") and "kernels_reason" not in row
    ours, theirs = ({one["name"]: (one["calls"], one["flops"]) for one in own["kernels"]} for own in (row, captured))
    assert ours == theirs and len(ours) > 2 and sum(one["share"] for one in row["kernels"]) == pytest.approx(1)
    assert all(one["median_ns"] > 0 and "roof_percent" in one for one in row["kernels"]) and row["roofs"]["gflops"] > 0


def test_the_roofs_are_measured_once(lavapipe, own_cache, monkeypatch):
    monkeypatch.setattr("tilegauge.api.profiling.gpu_roofs._SOFTWARE_SIDE", 32)
    monkeypatch.setattr("tilegauge.targets.gpu.target._SOFTWARE_CACHE_BYTES", 64 << 10)
    with open_session(settings := Settings(target="vulkan", arch="host"), runs=False) as session:
        roofs = gpu_roofs(settings, session.target, [])
    monkeypatch.setattr("tilegauge.api.profiling.gpu_roofs.bench", None)
    assert set(roofs) == {"gflops", "cache_gbps", "memory_gbps"} and min(roofs.values()) > 0
    assert gpu_roofs(settings, session.target, []) == roofs


@pytest.mark.parametrize("records_captures", [True, False])
def test_a_whole_model_is_tuned(lavapipe, brief, cli, monkeypatch, records_captures):
    monkeypatch.setattr(Gpu, "records_captures", records_captures)
    for name, value in {"tuner._IDLE_WAVES": 1, "tuner._STOCK_SPREAD": 1e3}.items():
        monkeypatch.setattr(f"tilegauge.tuning.{name}", value)
    outcome = cli(f"tune {network()} --target vulkan --arch host --budget 1h --fresh -o out")
    (row,) = tilegauge.load("out").results
    assert (outcome.status, row["status"], row["checked_against"]) == (0, "ok", "onnxruntime and default build")
    assert any(trial["config"].startswith("rewritten") and trial["status"] == "ok" for trial in row["trials"])
    assert sum(kernel["candidates"] > 0 for kernel in row["kernels"]) >= 2 and not row["dropped_rules"]
    assert cli("check out model.onnx").status == 0


def test_compiles_go_on_while_a_card_measures(lavapipe, brief, monkeypatch):
    monkeypatch.setattr(Runner, "is_card", True)
    monkeypatch.setattr("tilegauge.api.bench._MOST_AT_ONCE", 2)
    monkeypatch.setattr("tilegauge.tuning.strategy._LARGEST_WAVE", 2)
    compile, race, racing, overlaps = Compiler.compile, Verifier.race, threading.Event(), []

    def compile_during_a_race(self, builds, *arguments):
        if threading.current_thread() is not threading.main_thread() and builds and not builds[0].delivery:
            overlaps.append(racing.wait(20))
        return compile(self, builds, *arguments)

    monkeypatch.setattr(Compiler, "compile", compile_during_a_race)
    monkeypatch.setattr(Verifier, "race", lambda *args, **options: (racing.set(), race(*args, **options)))
    rows = tilegauge.bench(Matmul(m=16, n=16, k=8), target="vulkan", configs=4, launches=2).results
    assert [row["status"] for row in rows] == ["ok"] * 4 and overlaps == [True]
    (row,) = tilegauge.tune(Matmul(m=16, n=16, k=8), target="vulkan", budget="1h", launches=2, fresh=True).results
    assert row["status"] == "ok" and row["candidates"] == 6 and overlaps == [True] * 3


def recorded(shared, target):
    """Yields each problem's space on the H200, and the outcome of each configuration there."""
    device = (shared / f"gpu/h200_{target}_device.txt").read_text()
    _, gpu = detect_gpu(Settings(target=target, arch="host"), Host(this_machine(), {"device": device}))
    by_name = defaultdict(list)
    for row in tilegauge.load(shared / f"gpu/h200_{target}_matmuls.json").results:
        by_name[row["name"]].append(row)
    for rows in by_name.values():
        problem = Matmul(**{field.name: rows[0][field.name] for field in fields(Matmul) if field.name in rows[0]})
        yield problem, GpuSpace(gpu, problem.scenario().program), {GpuConfig(**row["knobs"]): row for row in rows}


@pytest.mark.parametrize("target", ["cuda", "vulkan"])
def test_the_first_eight_seeds_come_near_the_best_that_the_h200_ran(shared, target):
    for problem, space, rows in recorded(shared, target):
        times_ns = {config: row.get("device_ns", row["median_ns"]) for config, row in rows.items() if row["median_ns"]}
        first_ns = min(times_ns.get(seed, np.inf) for seed in space.seeds()[:8])
        assert first_ns <= 1.1 * min(times_ns.values()), (problem.name, list(map(str, space.seeds()[:8])))


def test_what_failed_on_the_h200_is_no_longer_proposed(shared):
    for problem, space, rows in recorded(shared, "vulkan"):
        proposed = set(islice(walk(space), 200))
        for config, row in rows.items():
            # The others that crashed only shared a module with one of these.
            if row["status"] in ("wrong", "compile_failed") or "F32" in config.instruction:
                assert row["status"] != "ok" and config not in proposed, (problem.name, config)


def test_vulkans_seeds_build_alone_and_multiply_only_what_a_driver_has():
    with open_session(Settings(target="vulkan", arch="turing"), runs=False) as session:
        space = session.space(Matmul(m=512, n=512, k=256, dtype="f16", epilogue="bias").scenario())
        builds = [replace(space.build(seed), launches=1, overhead_launches=0) for seed in space.seeds()[:3]]
        modules = [binary.path.read_bytes() for binary in session.compiler.compile(builds, 120).values()]
    assert len(set(modules)) == 3 and b"SPV_KHR_cooperative_matrix" in modules[0]
    assert {family.instruction for family in space.families} == {"", "NV_WMMA_F16_16x16x16_F16"}


def test_bytes_keep_their_signs_in_every_seed(lavapipe):
    rows = tilegauge.bench(Matmul(m=16, n=40, k=192, dtype="i8"), target="vulkan", arch="host", configs=6).results
    assert {row["status"] for row in rows} == {"ok"} and any("split_k" in row["config"] for row in rows)
