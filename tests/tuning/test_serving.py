"""A loaded model under threads and forks. Each program runs in a process of its own, which must also exit cleanly."""

import json
import pickle
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from iree import runtime
from kernels import sources

import tilegauge
from tilegauge.core.machine import usable_cores

SERVER = Path(__file__).parents[2] / "benchmarks/server.py"
NETWORK = "net (int64[n] ids) => (float[n,64] y) { x = Gather(table, ids) y = MatMul(x, w) }"
COUNTER = """
util.global private mutable @total = dense<0.0> : tensor<4xf32>
util.global private @step = #flow.parameter.named<"model"::"step"> : tensor<4xf32>
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %total = util.global.load @total : tensor<4xf32>
  %step = util.global.load @step : tensor<4xf32>
  %added = arith.mulf %x, %step : tensor<4xf32>
  %sum = arith.addf %total, %added : tensor<4xf32>
  util.global.store %sum, @total : tensor<4xf32>
  return %sum : tensor<4xf32>
}"""
PRELUDE = """
import os, runpy, shutil, signal, sys, threading, time
from pathlib import Path
import numpy as np
import numpy.testing
sys.modules["tilegauge"] = None
signal.alarm(60)

def load(threads=None, folder="net"):
    return runpy.run_path(f"{folder}/model.py")["load"](threads)

def right(network, length=7):
    ids = np.arange(length) % 10
    np.testing.assert_allclose(network(ids=ids)["y"], ROWS[ids], atol=1e-4)

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0

def workers():
    time.sleep(0.3)  # a thread names itself as it starts
    names = Path("/proc/self/task").glob("*/comm")
    return [int(name.parent.name) for name in names if "iree-worker" in name.read_text()]

ROWS = np.load("rows.npy")
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    model = save_onnx(NETWORK, root / "net.onnx", table=normal(10, 32), w=normal(32, 64))
    tilegauge.build(model, output=root, dims={"n": [4, 12]}, threads=2, cache_dir=root / "cache")
    np.save(root / "rows.npy", onnx_answers(model, [np.arange(10)])[0])
    return root


@pytest.fixture
def runs(built):
    shutil.copytree(built / "net", "net")
    shutil.copy(built / "rows.npy", ".")

    def run(program):
        child = subprocess.run(
            [sys.executable, "-c", PRELUDE + textwrap.dedent(program)], capture_output=True, text=True
        )
        said = [line for line in child.stderr.splitlines() if "fork()" not in line]  # Python's own warning
        assert (child.returncode, said) == (0, [])

    return run


@pytest.mark.fast
def test_a_child_calls_drops_or_ignores_its_parents_model_and_loads_its_own(runs):
    runs("""
        in_child(lambda: right(load()))
        held, local = [load()], threading.local()
        right(held[0])
        shutil.move("net", "moved")
        in_child(lambda: (right(held[0]), in_child(lambda: right(held[0]))))
        in_child(lambda: None)
        in_child(lambda: (held.clear(), right(load(folder="moved"))))

        def own_model():
            local.network = load(folder="moved")
            loaded.set()
            time.sleep(100)

        loaded = threading.Event()
        threading.Thread(target=own_model, daemon=True).start()
        loaded.wait()
        in_child(lambda: None)  # Python drops another thread's locals as it forks
        right(held[0])
    """)


def test_forks_come_while_other_threads_call_and_load_and_the_exit_while_they_call(runs):
    runs("""
        network, loads = load(), [lambda: right(load())]

        def repeat(works):
            while works:
                for work in works:
                    work()

        calls = [lambda: right(network, 3000)], [lambda: right(network)]
        threads = [threading.Thread(target=repeat, args=[works], daemon=True) for works in (loads, *calls)]
        for thread in threads:
            thread.start()
        for _ in range(10):
            time.sleep(0.01)
            in_child(lambda: (right(network), right(load())))
        loads.clear()
        threads[0].join()
    """)


def test_each_model_has_its_own_threads_and_frees_them_with_its_memory(runs):
    runs(f"""
        one = load(1)
        (lone,) = workers()
        assert os.sched_getaffinity(lone) == os.sched_getaffinity(0)  # or every server's workers would share a core
        five = load(5)
        assert len(workers()) == 6
        right(one), right(five)
        del one, five
        full = load({usable_cores()})
        assert len(workers()) == {usable_cores()}
        del full

        def held_after(loads):
            for _ in range(loads):
                right(load(), 5000)
            return int(Path("/proc/self/statm").read_text().split()[1]) * 4096, os.listdir("/proc/self/fd"), workers()

        before, after = held_after(10), held_after(30)
        assert after[0] - before[0] < 20 << 20 and after[1:] == (before[1], [])
    """)


def test_no_call_of_a_state_is_lost_among_threads_and_a_child_never_starts_over_unasked(runs):
    runtime.save_archive_file({"step": np.full(4, 2, np.float32)}, "step.irpa")
    tilegauge.build(sources.write("counter.mlir", COUNTER), parameters=["model=step.irpa"], output="out")
    runs("""
        from concurrent.futures import ThreadPoolExecutor
        counter, other = load(folder="out/counter"), load()
        count = lambda _=None: counter(input0=np.ones(4, np.float32))["output0"][0]
        in_child(lambda: np.testing.assert_equal([count(), count(), right(other)], [2, 4, None]))
        with ThreadPoolExecutor(8) as pool:
            assert sorted(pool.map(count, range(400))) == list(range(2, 802, 2))

        def after_calls():
            np.testing.assert_raises_regex(RuntimeError, "stays in the parent", count)
            counter.reset()
            assert count() == 2

        in_child(after_calls)
        assert count() == 802
        first, second = counter.session(), counter.session()
        counts = [one(input0=np.ones(4, np.float32))["output0"][0] for one in (first, second, first, counter)]
        first.reset()
        assert [*counts, first(input0=np.ones(4, np.float32))["output0"][0]] == [2, 2, 4, 804, 2]
    """)


def test_forked_workers_answer_right_among_bad_calls_and_do_not_grow(built):
    def served(requests, calls):
        Path("requests").write_bytes(pickle.dumps(requests))
        command = [sys.executable, "-P", SERVER, built / "net", "requests", str(calls)]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout)

    rows, inputs = np.load(built / "rows.npy"), [np.arange(length) % 10 for length in (1, 5, 64, 333)]
    good = [({"ids": ids}, {"y": rows[ids]}) for ids in inputs]
    bad = [({"ids": ids}, None) for ids in (inputs[3] + 1, inputs[0].astype(np.int32))]
    for report in served(good + bad, 2400):
        first, *_, last = report["memory_bytes"]
        assert (report["calls"], report["bad"]) == (1200, 400) and report["error"] < 1e-5 and last - first < 4 << 20
    for misjudged in [(good[1][0], {"y": rows[1:6]}), (good[1][0], None), (bad[0][0], good[3][1])]:
        assert all(report["error"] > 0.1 for report in served([misjudged], 8))


@pytest.mark.fast
def test_an_output_that_is_kept_never_changes_and_outlives_its_model_in_a_child_too(runs):
    runs("""
        network, lengths = load(), [3000, 5, 3000, 2000, 3000, 3000]
        inputs = [(np.arange(length) + shift) % 10 for shift, length in enumerate(lengths)]
        kept = [network(ids=ids)["y"] for ids in inputs]
        assert [y.flags.owndata for y in kept] == [False, True, False, True, True, True]
        kept = [y[1:] for y in kept]
        for _ in range(20):
            right(network, 3000), right(network, 5)
        del network

        def check_and_drop():
            for ids in inputs:
                np.testing.assert_allclose(kept.pop(0), ROWS[ids[1:]], atol=1e-4)

        in_child(check_and_drop)
        check_and_drop()
        assert workers() == []
        kept = load()(ids=inputs[0])  # until the exit
    """)


@pytest.mark.fast
def test_an_idle_model_sleeps(runs):
    runs("""
        network = load()
        for _ in range(30):
            right(network, 3000)
        states = lambda: {Path(f"/proc/self/task/{worker}/stat").read_text().split()[2] for worker in workers()}
        while states() != {"S"}:  # the alarm ends this
            pass
    """)


@pytest.mark.fast
def test_load_model_runs_none_of_the_folders_python_and_needs_only_two_files(built):
    Path("net").mkdir()
    for name in ("manifest.json", "tuned.vmfb"):
        shutil.copy(built / "net" / name, "net")
    Path("net/model.py").write_text("open('ran', 'w')")
    network = tilegauge.load_model("net", threads=3)
    np.testing.assert_allclose(network(ids=np.arange(10))["y"], np.load(built / "rows.npy"), atol=1e-4)
    assert network.threads == 3 and not Path("ran").exists()
    with pytest.raises(ValueError, match="ids: an index lies outside an axis of size 10"):
        network(ids=np.array([10]))
    with pytest.raises(ValueError, match="between 1 and 256"):
        tilegauge.load_model("net", threads=-1)
    with pytest.raises(tilegauge.TilegaugeError, match="is no folder"):
        tilegauge.load_model("net/tuned.vmfb")
    Path("net/tuned.vmfb").unlink()
    Path("net/tuned.vmfb").write_bytes((built / "net/tuned.vmfb").read_bytes()[:2000])
    with pytest.raises(tilegauge.Unsupported, match="cannot load this module"):
        tilegauge.load_model("net")
