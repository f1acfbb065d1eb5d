"""Ordinary files and machines: caches of models, other tools' data, users who are not root, containers, Windows."""

import fcntl
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_model, save_onnx
from kernels import sources
from needs import require
from tuning.modules import stock_compile

import tilegauge
from tilegauge.core import machine
from tilegauge.core.settings import Settings
from tilegauge.frontends.lists.reader import read_list
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.runner import Runner
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.tuning.store import TrialStore

pytestmark = [pytest.mark.fast, pytest.mark.usefixtures("quick")]

DENSE = "g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }"
FORMATS = Path(__file__).parent / "formats/1"
NOBODY = 65534


def with_external_weights(folder):
    Path(folder).mkdir(parents=True)
    onnx.save(onnx_model(DENSE, w=normal(64, 64)), f"{folder}/model.onnx", save_as_external_data=True, location="data")


def test_weights_behind_the_links_of_hugging_faces_cache(cli):
    with_external_weights("hub/blobs")
    Path("hub/snapshots/abc").mkdir(parents=True)
    for name, blob in (("model.onnx", "1111"), ("data", "2222")):
        os.rename(f"hub/blobs/{name}", f"hub/blobs/{blob}")
        os.symlink(f"../../blobs/{blob}", f"hub/snapshots/abc/{name}")
    assert cli("profile hub/snapshots/abc/model.onnx --peer --format json").rows[0]["status"] == "ok"


def test_a_link_to_weights_anywhere_else_is_refused(cli):
    with_external_weights("model")
    os.rename("model/data", "secret")
    os.symlink("../secret", "model/data")
    outcome = cli("profile model/model.onnx")
    assert outcome.status == 2 and "outside its folder" in outcome.err


def test_inputs_as_onnx_and_numpy_save_them(cli):
    x, line = normal(8, 64), f"profile {save_onnx(DENSE, w=normal(64, 64))} --format json"
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(x @ normal(64, 64)), "y.pb")
    np.save("x.npy", x.astype(np.float64))
    np.savez("case.npz", x=x.astype(np.float64))
    assert cli(f"{line} --input @x.pb --expected-output @y.pb").rows[0]["status"] == "ok"
    for flag in ("--input @x.npy", "--case case.npz"):
        outcome = cli(f"{line} {flag} --expected-output @y.pb")
        assert outcome.rows[0]["status"] == "ok" and outcome.err.count("is float64, and was converted to float32") == 1

    np.save("huge.npy", np.full((8, 64), 1e300))
    assert cli(f"{line} --input @huge.npy").status == 2
    for name in ("case.npz", "x.npy", "x.pb"):
        whole = Path(name).read_bytes()
        for length in (3, 40, len(whole) // 2):
            Path(f"cut_{name}").write_bytes(whole[:length])
            for outcome in (cli(f"{line} --input @cut_{name}"), cli(f"{line} --case cut_{name}")):
                assert outcome.status == 2 and f"cut_{name}" in outcome.err


MIOPEN = "./bin/MIOpenDriver conv -n 1 -c 8 -H 16 -W 16 -k 8 -y 3 -x 3 -m {} -F 1\n"


@pytest.mark.parametrize(
    ("text", "skipped"),
    [
        ('mb1ic16ih14oc16oh14kh3ph1n"flat"\n--deconv ic8ih4oc8oh11kh2sh2n"uneven"\n', "line 2: uneven"),
        (MIOPEN.format("conv -z same") + MIOPEN.format("conv"), "line 1: --pad_mode"),
        ("--attr-post-ops=sum 8x4:4x8\n--reset 8x16:16x4\n", "line 1: --attr-post-ops"),
        ("--dt=f8_e4m3 8x4:4x8\n--dt=f32 8x16:16x4\n", "line 1: dtype"),
        ("op,m,n,k\nmatmul,8,8,8\npooling,8,8,8\n", "line 3: op must be"),
    ],
)
def test_a_row_that_we_have_no_op_for_is_skipped_and_named(cli, text, skipped):
    Path("list.txt").write_text(text)
    outcome = cli("bench list.txt --dry-run")
    assert (
        outcome.status == 0 and outcome.out.count("iree-compile") == 1 and f"skipped list.txt, {skipped}" in outcome.err
    )


@pytest.mark.parametrize(
    ("tag", "sizes", "is_transposed"),
    [("axb", "8x16:16x4", 0), ("ba", "8x16:16x4", 1), ("abx", "2x8x16:2x16x4", 0), ("axb", "2x8x16:2x16x4", 1)],
)
def test_benchdnns_tags(tag, sizes, is_transposed):
    Path("list.txt").write_text(f"--stag={tag}\n{sizes}\n")
    assert read_list(Path("list.txt"), {})[0].trans_a == is_transposed


@pytest.fixture
def as_a_user(monkeypatch):
    """Runs tilegauge as a user who is not root, in a folder that anyone may write to."""
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o777)
    monkeypatch.chdir(folder)
    env = {**os.environ, "HOME": str(folder), "TILEGAUGE_CACHE_DIR": "cache", "TILEGAUGE_LOCK_DIR": str(folder)}
    prefix = []
    if os.geteuid() == 0:
        require(shutil.which("setpriv"), "setpriv on PATH")
        # The interpreter may lie in root's home, so the user may read everything. Writing is as for any other user.
        prefix = f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups".split()
        prefix += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]

    def run(line):
        command = [*prefix, sys.executable, "-m", "tilegauge", *line.split()]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    yield run
    subprocess.run(["chmod", "-R", "u+w", folder], check=False)
    shutil.rmtree(folder)


def test_a_user_who_is_not_root_profiles_a_read_only_module(as_a_user):
    stock_compile(sources.write("m.mlir", sources.matmul()), "--iree-hal-target-backends=llvm-cpu", "-o", "m.vmfb")
    Path("m.vmfb").chmod(0o444)
    done = as_a_user("profile m.vmfb -r 3 --format json")
    assert done.returncode == 0 and json.loads(done.stdout)["results"][0]["kernels"], done.stderr


def test_a_user_who_is_not_root_tunes_and_is_told_of_a_read_only_folder(as_a_user):
    line = "tune matmul --m 8 --n 8 --k 8 --name m --budget 1s -o out"
    assert as_a_user(line).returncode == 0
    Path("out/m/notes.txt").write_text("another user's")
    assert as_a_user(line).returncode == 0 and Path("out/m/notes.txt").read_text() == "another user's"
    Path("out").chmod(0o555)
    refused = as_a_user(line)
    assert refused.returncode == 2 and "read-only" in refused.stderr and Path("out/m/tuned.vmfb").exists()


def test_the_store_needs_neither_a_new_sqlite_nor_shared_memory():
    shutil.copy(FORMATS / "trials.sqlite", "trials.sqlite")
    store, statements = TrialStore(Path("trials.sqlite")), []
    store._connection.set_trace_callback(statements.append)
    for value in (1, 2):
        store.write("scope", "name", {"value": value})
    assert store.read("scope") == {"name": {"value": 2}}
    assert not any(re.search(r"CONFLICT\s+DO", statement) for statement in statements), "that takes SQLite 3.35"
    assert sqlite3.connect("trials.sqlite").execute("PRAGMA journal_mode").fetchone() == ("delete",)


def test_a_cache_on_a_network_file_system_is_locked_in_a_way_that_works_there(cli, monkeypatch, own_cache):
    flock, locked = fcntl.flock, []

    def as_on_nfs(descriptor, mode):
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(own_cache)):
            locked.append(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE)
            if not has_locks:
                raise OSError(37, "No locks available")
        flock(descriptor, mode)

    monkeypatch.setattr(fcntl, "flock", as_on_nfs)
    line, has_locks = "bench matmul --m 8 --n 8 --k 8 --compile-only", True
    assert cli(line).status == 0 and set(locked) == {os.O_RDWR}
    has_locks = False
    refused = cli(line)
    assert refused.status == 2 and "No locks available" in refused.err and "--cache-dir" in refused.err


@pytest.mark.parametrize(
    "files",
    [
        {
            "/proc/self/cgroup": "0::/pod/box/job\n",
            "/sys/fs/cgroup/pod/box/job/cpu.max": "max 100000\n",
            "/sys/fs/cgroup/pod/box/cpu.max": "200000 100000\n",
            "/sys/fs/cgroup/pod/box/job/memory.max": "max\n",
            "/sys/fs/cgroup/pod/memory.max": "1048576\n",
        },
        {
            "/proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n",
            "/sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
            "/sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            "/sys/fs/cgroup/memory/docker/1/memory.limit_in_bytes": "1048576\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_hold(monkeypatch, files):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(96)))
    monkeypatch.setattr(machine, "_read", lambda path: "")
    assert Settings().threads == 96
    monkeypatch.setattr(machine, "_read", lambda path: files.get(str(path), ""))
    assert (Settings().threads, Settings().compile_jobs, machine.usable_memory_bytes()) == (2, 2, 1 << 20)


def test_threads_go_up_to_irees_limit(cli):
    assert cli("bench matmul --m 8 --n 8 --k 8 -j 96 --format json").rows[0]["status"] == "ok"
    assert "between 1 and 256" in cli("bench matmul --m 8 --n 8 --k 8 -j 257").err


@pytest.mark.parametrize(
    ("threads", "flags", "is_pinned"), [(1, [], True), (200, [], False), (200, ["--task_topology_favor=latency"], True)]
)
def test_threads_are_pinned_as_in_a_deployment_and_the_users_topology_stands(threads, flags, is_pinned):
    on_one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), sys.executable]
    with Runner(Runtime("local-task", threads, on_one_core, flags)) as runner:
        facts = runner.describe()
    command = [Path(facts["tools"], "iree-run-module"), *facts["flags"], "--dump_task_topologies"]
    assert ("(unspecified)" not in subprocess.run(command, capture_output=True, text=True).stdout) == is_pinned


def test_on_windows_saved_files_open_and_the_rest_is_refused_in_a_line():
    def run(line):
        start = "import sys; sys.modules.update(fcntl=None); from tilegauge.cli.main import run; run()"
        return subprocess.run([sys.executable, "-c", start, *line.split()], capture_output=True, text=True)

    saved = FORMATS / "bench.json"
    tilegauge.profile(sources.write("m.mlir", sources.matmul()), capture="run.ireeprof")
    for line in (f"report {saved} -o page.html -o rows.csv", f"compare {saved} {saved}", "inspect run.ireeprof"):
        assert run(line).returncode == 0, line
    for line in (
        "bench m.mlir",
        "tune m.mlir",
        "profile m.mlir",
        "compare m.mlir m.mlir",
        "check out",
        "cache",
        "doctor",
    ):
        done = run(line)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "needs Linux" in done.stderr, done.stderr


def test_a_dry_run_of_the_default_looks_for_no_tiles(cli, monkeypatch):
    monkeypatch.delattr(MatchSpace, "seeds")
    assert cli("bench matmul --m 1:201 --n 32 --k 32 --dry-run").out.count("iree-compile") == 200
