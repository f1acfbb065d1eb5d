"""Which thread runs a call, how the caller waits, and what memory it shares with the module. Times are replayed."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from graphs import normal, save_onnx

import tilegauge
from kernels import sources
from tilegauge.core import machine
from tilegauge.runtime.worker import placement
from tilegauge.runtime.worker.placement import LoadedModule, Route
from tilegauge.runtime.worker.runtime import HalDevice, as_array, as_value, mapped

pytestmark = pytest.mark.fast

ALIASES = """
util.global private @twos = dense<2.0> : tensor<16384xf32>
func.func @main(%x: tensor<16384xf32>) -> (tensor<16384xf32>, tensor<16384xf32>) {
  %twos = util.global.load @twos : tensor<16384xf32>
  %sum = arith.addf %x, %x : tensor<16384xf32>
  return RESULTS : tensor<16384xf32>, tensor<16384xf32>
}"""

# The guard on `v` lies in the second branch, so it fails while the first one's product is still queued.
LATE_GUARD = """net (float[n,512] x, float[m] v) => (float[n,512] y) {
  s = Size(v)  c = Greater(s, four)  d = Greater(s, five)
  a = If<then_branch = t () => (float[n,512] p) { p = MatMul(x, w) },
         else_branch = e () => (float[n,512] q) { q = Neg(x) }>(d)
  y = If<then_branch = t () => (float[n,512] r) { r = Add(a, v) },
         else_branch = e () => (float[n,512] u) { u = Abs(a) }>(c) }"""
UNMAPS_ITS_INPUT = """import mmap, numpy as np, tilegauge
network = tilegauge.load_model("out/net")
try:
    network(x=np.frombuffer(mmap.mmap(-1, 8 << 20), "f4").reshape(-1, 512), v=np.zeros(9, "f4"))
except ValueError as error:
    print(error)
print(network(x=np.zeros((1, 512), "f4"), v=np.ones(512, "f4"))["y"].sum())"""


def inline_calls(route, workers_ns, inline_ns, count):
    choices = []
    for _ in range(count):
        choices.append(route.is_inline)
        route.record(inline_ns if route.is_inline else workers_ns)
    return sum(choices)


@pytest.mark.parametrize(
    ("workers_ns", "inline_ns", "expected"), [(40_000, 8_000, 84), (90_000, 130_000, 16), (400_000, 1, 0)]
)
def test_a_tiny_call_goes_where_it_is_faster_and_a_long_one_is_never_tried_inline(workers_ns, inline_ns, expected):
    assert inline_calls(Route(None, None, False, False, 150_000), workers_ns, inline_ns, 100) == expected


def test_one_lucky_call_on_the_workers_does_not_keep_the_others_there():
    route = Route(None, None, False, False, 150_000)
    route.record(60_000)
    inline_calls(route, 90_000, 70_000, 20)
    assert inline_calls(route, 90_000, 70_000, 40) == 40


def test_a_choice_from_a_slow_spell_is_mended_and_so_is_one_that_the_values_undo():
    route = Route(None, None, False, False, 150_000)
    assert inline_calls(route, 140_000, 100_000, 5400) > 5300
    inline_calls(route, 70_000, 100_000, 200)
    assert inline_calls(route, 70_000, 100_000, 100) == 0
    route = Route(None, None, False, False, 150_000)
    inline_calls(route, 40_000, 8_000, 100)
    assert inline_calls(route, 5_000_000, 9_000_000, 100) == 1


@pytest.mark.parametrize(
    ("workers", "quota", "expected"),
    [
        (8, 8, math.inf),
        (8, 4, 0),
        (4, math.inf, 1_000_000),
        (4, 5, 1_000_000),
        (4, 4.5, 0),
        (1, math.inf, 0),
        (0, 8, 0),
    ],
)
def test_a_caller_polls_only_where_that_takes_no_time_from_others(monkeypatch, workers, quota, expected):
    monkeypatch.setattr(placement, "allowed_cpus", lambda: range(8))
    monkeypatch.setattr(placement, "cpu_quota", lambda: quota)
    assert placement._longest_polled_ns(workers) == expected


def test_only_a_model_with_every_core_is_pinned(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(machine, "_numa_nodes", lambda: 1)
    monkeypatch.setattr(machine, "_read", lambda path: "")
    assert [threads for threads in range(1, 12) if len(machine.thread_flags(threads)) == 1] == [8]


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    root, weights = tmp_path_factory.mktemp("layer"), normal(64, 64)
    model = save_onnx("net (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", root / "net.onnx", w=weights)
    tilegauge.build(model, output=root, dims={"n": [4, 12]}, threads=2, cache_dir=root / "cache")
    return root / "net", weights


@pytest.mark.parametrize("policy", [os.SCHED_OTHER, os.SCHED_BATCH])
def test_every_way_of_calling_gives_the_answer_and_leaves_the_callers_thread_as_it_was(layer, monkeypatch, policy):
    (folder, weights), x, schedules = layer, normal(5, 64), []
    monkeypatch.setattr(placement, "_QUICK_LOAD_NS", math.inf)
    device = HalDevice("local-task", max(2, machine.usable_cores()))  # beside one worker, longer calls run inline
    module = LoadedModule(device, mapped(folder / "tuned.vmfb"), {})
    monkeypatch.setattr(os, "sched_getscheduler", lambda _: policy)
    monkeypatch.setattr(os, "sched_setscheduler", lambda _, policy, priority: schedules.append(policy))
    allowed, route = os.sched_getaffinity(0), module.route("main", [x.shape], may_run_inline=True)
    assert route.queued_takes_fences and not route.takes_fences
    for module._polls_below_ns in (0, math.inf):
        for route.workers_ns, route.is_inline in ((math.inf, False), (5e6, False), (5e5, False), (2, False), (2, True)):
            route.tiny_calls = 100
            (item,) = device.items(module.call(route, [device.upload(as_value(x))]))
            np.testing.assert_allclose(as_array(device.download(item)), x @ weights, atol=1e-4)
            assert os.sched_getaffinity(0) == allowed
    del item
    assert module._inline_context
    assert schedules == [os.SCHED_BATCH, os.SCHED_OTHER] * 6 * (policy == os.SCHED_OTHER)


def test_an_interrupted_call_ends_only_once_the_device_has_read_its_inputs(layer, monkeypatch):
    device, waits = HalDevice("local-task", 2), []
    module = LoadedModule(device, mapped(layer[0] / "tuned.vmfb"), {})
    wait = device.rt.HalSemaphore.wait
    monkeypatch.setattr(device.rt.HalSemaphore, "wait", lambda *arguments: waits.append(wait(*arguments)))

    def invoke(*arguments):
        module._context.invoke(*arguments)
        raise KeyboardInterrupt

    item = device.upload(as_value(normal(5, 64)))
    with pytest.raises(KeyboardInterrupt):
        device.call(SimpleNamespace(invoke=invoke), module.route("main").queued_entry, [item], True)
    del item
    assert len(waits) == 1


def test_a_refused_call_ends_only_once_the_device_has_read_its_inputs():
    model = save_onnx(LATE_GUARD, "net.onnx", w=normal(512, 512), four=np.int64(4), five=np.int64(5))
    tilegauge.build(model, output="out", dims={"n": [4, 8], "m": [512, 3]}, threads=2)
    child = subprocess.run([sys.executable, "-c", UNMAPS_ITS_INPUT], capture_output=True, text=True, check=True)
    assert child.stdout.startswith("v.shape[0] must be 512") and child.stdout.endswith("512.0\n")


def test_an_input_is_read_wherever_it_lies_and_only_an_aligned_one_is_not_copied(layer):
    network, room = tilegauge.load_model(layer[0]), normal(70_000)
    start = -room.ctypes.data % 64 // 4
    aligned, unaligned = (room[start + shift :][: 512 * 64].reshape(512, 64) for shift in (0, 1))
    read_only, before = aligned.view(), room.copy()
    read_only.flags.writeable = False
    for number, x in enumerate([aligned, read_only, unaligned, aligned[::2], aligned.reshape(64, 512).T, aligned[:3]]):
        np.testing.assert_allclose(network(x=x)["y"], x @ layer[1], atol=1e-4)
        assert bool(network._instance().arrays._staged) == (number >= 2)
    assert network(x=aligned[:0])["y"].shape == (0, 64)
    np.testing.assert_array_equal(room, before)


@pytest.mark.parametrize("results", ["%x, %sum", "%sum, %sum", "%twos, %sum"])
def test_an_output_shares_no_memory_with_an_input_another_output_or_the_module(results):
    tilegauge.build(sources.write("net.mlir", ALIASES.replace("RESULTS", results)), output="out")
    network, room = tilegauge.load_model("out/net"), np.ones(17_000, np.float32)
    for shift in (0, 1):
        x = room[-room.ctypes.data % 64 // 4 + shift :][:16384]
        first, second = network(input0=x).values()
        assert (first == (1 if "%x" in results else 2)).all()
        first[:] = 7
        network(input0=np.zeros(16385, np.float32)[1:])
        assert (first == 7).all() and (second == 2).all() and (room == 1).all()
        del first, second


def test_an_array_in_the_place_of_an_earlier_one_is_read_with_its_own_values_and_shape(layer):
    network, room = tilegauge.load_model(layer[0]), normal(70_000)
    for rows in (512, 512, 256, 3, 512):
        room += 1
        x = room[-room.ctypes.data % 64 // 4 :][: rows * 64].reshape(rows, 64)
        np.testing.assert_allclose(network(x=x)["y"], x @ layer[1], atol=1e-3)


def test_a_row_says_whether_its_workers_were_pinned():
    problem, cores = tilegauge.Matmul(m=4, n=4, k=4), machine.usable_cores()
    for threads in (cores, cores + 1):
        is_pinned = len(machine.thread_flags(threads)) == 1
        assert tilegauge.bench(problem, threads=threads).results[0].get("pinned", False) == is_pinned
