"""A real Dask scheduler, and workers in processes of their own, on loopback."""

import _thread
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from kernels import sources
from needs import require
from tuning.modules import two_layers

import tilegauge
from remote.conftest import essentials, free_port, wait_for
from tilegauge.compiler.build import Build
from tilegauge.compiler.process import kill_group
from tilegauge.core.settings import Settings
from tilegauge.runtime.cluster import COMPILE, LOOPBACK, Cluster
from tilegauge.tuning.cluster_session import open_sessions

PROBLEMS = [tilegauge.Matmul(m=m, n=32, k=16) for m in (6, 12, 18, 24, 30, 36)]


class Dask:
    """Started as users start it."""

    def __init__(self, folder, protocol="tcp"):
        self._folder, self._protocol, self.processes = folder, protocol, {}
        self.address = f"{protocol}://127.0.0.1:{free_port()}"
        self._start("scheduler", "scheduler", f"--port={self.address.rpartition(':')[2]}")

    def _start(self, name, program, *arguments):
        # A task is given up after two deaths, not Dask's four, since each takes a restart.
        env = {
            **os.environ,
            "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
            "PYTHONPATH": os.pathsep.join(str(Path(file).parents[1]) for file in (__file__, tilegauge.__file__)),
        }
        with (self._folder / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "dask", program, *LOOPBACK, f"--protocol={self._protocol}", *arguments]
            self.processes[name] = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                env=env | {"DASK_TEMPORARY_DIRECTORY": str(self._folder)},
                start_new_session=True,
            )

    def add(self, *names, resources="compile=1,device=1", nanny=False, memory=0):
        for name in names:
            options = [
                f"--name={name}",
                f"--resources={resources}",
                "--nthreads=3",
                f"--memory-limit={memory}",
                "--nanny" if nanny else "--no-nanny",
            ]
            self._start(name, "worker", self.address, *options)
        for name in names:
            wait_for(lambda name=name: "Registered to" in (self._folder / f"{name}.log").read_text())
        return self

    def kill(self, *names):
        for name in names or list(self.processes):
            kill_group(self.processes.pop(name))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    yield (dask := Dask(tmp_path_factory.mktemp("dask")).add("one", "two"))
    dask.kill()


@pytest.fixture
def dask(tmp_path):
    yield (own := Dask(tmp_path))
    own.kill()


def test_the_rows_are_those_of_a_local_run(pair, tmp_path):
    own = tilegauge.Mlir(sources.write("own.mlir", sources.matmul()))
    wrong = tilegauge.Mlir("own.mlir", expected_outputs=["24x32xf32=1"], name="wrong")
    broken = sources.write("broken.mlir", "func.func @main(")
    run = partial(tilegauge.bench, [*PROBLEMS[:2], own, wrong, broken], configs=2, peer=True)
    far, near = run(cluster=pair.address, cache_dir=tmp_path / "far"), run()
    assert essentials(far.results) == essentials(near.results)
    assert {row["status"] for row in far.results} == {"ok", "unverified", "wrong", "compile_failed"}
    assert far.results[0]["peer"] == near.results[0]["peer"] and far.results[1]["speedup"]
    names = {row["machine"] for row in far.results if "machine" in row}
    assert names == {f"{near.machine['host']} ({name})" for name in ("one", "two")}
    assert {**far.machine, "host": ""} == {**near.machine, "host": ""}
    reproducer = Path(next(row["reproducer"] for row in far.results if row["status"] == "wrong"))
    assert (
        reproducer.is_relative_to(tmp_path / "far") and "target-cpu=host" not in (reproducer / "flags.txt").read_text()
    )


def _nap(_):
    start = time.monotonic()
    time.sleep(0.15)
    return os.getpid(), start, time.monotonic(), "MALLOC_TRIM_THRESHOLD_" in os.environ


def _overlaps(naps):
    return [(a, b) for a, b in itertools.combinations(naps, 2) if a[0] == b[0] and a[1] < b[2] and b[1] < a[2]]


@pytest.mark.idle
def test_a_model_compiled_on_a_worker_has_its_ir_and_its_folder_here(pair, own_cache):
    source = sources.write("own.mlir", sources.matmul())
    with open_sessions(Settings(cluster=pair.address), False, 1, 1) as (session,):
        builds = [Build(Path(source).absolute(), session.target.flags, delivery=kind) for kind in (False, True)]
        cached, delivered = map(session.executor.compile(builds, 120).get, builds)
        assert cached.dispatches.keys() == delivered.dispatches.keys() != set()
        assert session.compiler.cached(builds) == {builds[0]: cached}
        assert delivered.path.read_bytes() == session.compiler.compile(builds, 120)[builds[1]].path.read_bytes()
        assert (delivered.folder / "flags.txt").is_file()


def test_two_measurements_on_one_device_never_overlap(pair):
    """Not even those of two drivers, though each worker has threads to spare."""
    naps, settings = [], Settings(cluster=pair.address)
    with open_sessions(settings, True, 2, 4) as ours, open_sessions(settings, True, 2, 4) as theirs:
        measure = [lambda s=s: naps.append(s.executor.run_task(_nap, [])) for s in (*ours, *theirs)]
        for thread in (threads := [threading.Thread(target=target) for target in measure]):
            thread.start()
        for thread in threads:
            thread.join()
        assert len(naps) == 8 and len({nap[0] for nap in naps}) == 2 and not _overlaps(naps)

        # The same check sees a compile beside a measurement, which only the host's lock keeps apart.
        cluster, executor = ours[0].cluster, ours[0].executor
        tasks = [cluster.submit(_nap, resource, worker=executor.worker) for resource in (COMPILE, "device")]
        assert _overlaps([cluster.result(task) for task in cluster.finished(tasks)])


def test_tuning_kernels_side_by_side_and_a_model(pair, brief, short_search, own_cache, stock_tools):
    problems = [PROBLEMS[3], tilegauge.Mlir(two_layers().write("model.mlir"))]
    kernel, model = tilegauge.tune(problems, cluster=pair.address, budget="1h", output="out").results
    assert (kernel["status"], model["status"] in ("ok", "unverified")) == ("ok", True)
    assert kernel["candidates"] >= 4 and kernel["machine"] != model["machine"]
    assert (
        any(trial["status"] == "ok" and "rewritten" in trial["config"] for trial in model["trials"])
        and model["kernels"]
    )
    subprocess.run(
        ["iree-compile", "@flags.txt", "source.mlir", "-o", "again"], cwd="out/model", env=stock_tools, check=True
    )
    assert Path("out/model/again").read_bytes() == Path("out/model/tuned.vmfb").read_bytes()


def test_losing_a_worker_loses_no_row_and_losing_the_scheduler_no_finished_one(dask, pair, own_cache):
    def after(count, victim):
        def listen(progress):
            if progress.problems_done >= count and progress.activity == "timing" and victim in dask.processes:
                dask.kill(victim)

        return listen

    dask.add("doomed", "survivor")
    rows = tilegauge.bench(PROBLEMS, cluster=dask.address, on_progress=after(0, "doomed")).results
    assert "doomed" not in dask.processes
    assert [(row["name"], row["status"]) for row in rows] == [(problem.name, "ok") for problem in PROBLEMS]

    with pytest.raises(tilegauge.TilegaugeError, match="lost the scheduler"):
        tilegauge.bench(PROBLEMS, cluster=dask.address, on_progress=after(2, "scheduler"))
    rows = tilegauge.bench(PROBLEMS, cluster=pair.address).results
    assert [row["status"] for row in rows] == ["ok"] * 6 and 2 <= sum("resumed" in row for row in rows) < 6


def test_ctrl_c_stops_every_executor_and_keeps_the_finished_rows(pair, own_cache):
    def listen(progress):
        if progress.problems_done >= 1 and once.acquire(blocking=False):
            _thread.interrupt_main()

    once, before = threading.Lock(), set(threading.enumerate())
    with pytest.raises(tilegauge.Interrupted) as stop:
        tilegauge.bench(PROBLEMS, cluster=pair.address, on_progress=listen)
    assert {row["status"] for row in stop.value.result.results} == {"ok"}
    assert not [thread for thread in set(threading.enumerate()) - before if "cluster executor" in thread.name]


def test_a_task_that_keeps_killing_workers_becomes_a_row(dask, wrap_compiler):
    wrap_compiler("if '12x16xf32' in source:\n    os.kill(os.getppid(), signal.SIGKILL)")
    dask.add("phoenix", resources="compile=1", nanny=True)
    rows = tilegauge.bench(PROBLEMS[1:2], cluster=dask.address, compile_only=True).results
    assert [(row["status"], row["reason"]) for row in rows] == [("crashed", "each worker that took it on died")]


def test_mistakes_are_prompt_and_clear(cli, dask, wrap_compiler, monkeypatch):
    line = "bench matmul --m 4 --n 4 --k 4 --cluster"
    monkeypatch.setattr("tilegauge.runtime.cluster._CONNECT_S", 1)
    assert "no Dask scheduler answers at" in cli(f"{line} tcp://127.0.0.1:{free_port()}").err
    with monkeypatch.context() as theirs:
        theirs.setenv("IREE_TOOL_PATH", "")
        wrap_compiler("if '--version' in args:\n    sys.exit(print('IREE compiler version 3.99.0'))")
        dask.add("newer", resources="compile=1")
    monkeypatch.delenv("IREE_TOOL_PATH", raising=False)
    assert "no worker offers the resource 'device'" in cli(f"{line} {dask.address}").err
    outcome = cli(f"{line} {dask.address} --compile-only")
    assert outcome.status == 2 and "the worker newer has IREE's compiler 3.99.0" in outcome.err


@pytest.mark.fast
def certified(name):
    """Returns the environment in which Dask takes a new certificate for every role, and trusts no other."""
    key, certificate = (str(Path(f"{name}.{suffix}").absolute()) for suffix in ("key", "pem"))
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1", "-subj", f"/CN={name}"]
    subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"CA_FILE": certificate}
    for role in ("SCHEDULER", "WORKER", "CLIENT"):
        settings |= {f"{role}__KEY": key, f"{role}__CERT": certificate}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{setting}": path for setting, path in settings.items()}


def test_a_cluster_with_tls_serves_only_those_who_have_its_certificate(tmp_path, monkeypatch):
    require(shutil.which("openssl"), "openssl")
    ours, strangers = certified("ours"), certified("strangers")
    with monkeypatch.context() as theirs:
        for name, path in ours.items():
            theirs.setenv(name, path)
        dask = Dask(tmp_path, "tls").add("one")
    line = f"-m tilegauge bench matmul --m 4 --n 4 --k 4 --format json --cluster {dask.address}"
    try:
        served, *refused = (
            subprocess.run([sys.executable, *line.split()], env=os.environ | own, capture_output=True, text=True)
            for own in (ours, strangers, {})
        )
    finally:
        dask.kill()
    assert json.loads(served.stdout)["results"][0]["status"] == "ok"
    assert [(one.returncode, "certificates in Dask's configuration" in one.stderr) for one in refused] == [
        (2, True)
    ] * 2


class Connects(Exception):
    """Stands for Dask's client, so that nothing is reached."""


@pytest.mark.fast
def test_off_loopback_plain_tcp_is_refused_before_any_connection_or_lookup(cli, monkeypatch):
    def connect(*_, **__):
        raise Connects

    for way in ("distributed.Client", "socket.getaddrinfo", "socket.gethostbyname", "socket.socket.connect"):
        monkeypatch.setattr(way, connect)
    outcome = cli("bench matmul --m 4 --n 4 --k 4 --cluster tcp://0.0.0.0:1")
    assert outcome.status == 2 and "has no TLS" in outcome.err and "--insecure-cluster" in outcome.err
    with pytest.raises(Connects):
        tilegauge.bench(PROBLEMS[0], cluster="tcp://0.0.0.0:1", insecure_cluster=True)
    disguised = ["localhost.invalid:1", "127.0.0.1.invalid:1", "a.invalid@127.0.0.1:1", "127.0.0.1:1://a.invalid:1"]
    for address in ["0.0.0.0:1", "ws://[::]:1", "tcp://a.invalid:1", "tcp://:1", "tcp://[:1", *disguised]:
        with pytest.raises(tilegauge.TilegaugeError, match="has no TLS"):
            Cluster(address, None)
    for address in ["localhost:1", "127.0.0.2:1", "tcp://[::1]:1", "tls://a.invalid:1"]:
        with pytest.raises(Connects):
            Cluster(address, None)


def test_a_scheduler_on_loopback_does_not_vouch_for_its_workers(pair, monkeypatch):
    with closing(Cluster(pair.address, None)) as cluster, monkeypatch.context() as patch:
        patch.setattr(cluster._client, "sync", lambda *_, **__: {"workers": {"tcp://0.0.0.0:1": {"name": "far"}}})
        with pytest.raises(tilegauge.TilegaugeError, match=r"the worker far at .* has no TLS"):
            cluster.workers(COMPILE, fresh=True)


def test_a_local_cluster_starts_and_ends_with_the_run(stock_tools):
    line = "tilegauge bench matmul --m 4 --n 4 --k 4 --cluster local --format json"
    done = subprocess.run(line.split(), env=stock_tools | {"MARK": str(Path.cwd())}, capture_output=True, text=True)
    (row,) = json.loads(done.stdout)["results"]
    assert (done.returncode, row["status"]) == (0, "ok") and row["machine"].endswith("(local)")
    assert "Traceback" not in done.stderr

    def marked(path):
        try:
            return f"MARK={Path.cwd()}".encode() in path.read_bytes()
        except OSError:
            return False

    wait_for(lambda: not any(map(marked, Path("/proc").glob("[0-9]*/environ"))), 10)


def test_a_worker_with_too_little_memory_is_named_and_never_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("tilegauge.runtime.cluster.RETURN_S", 2)
    dask = Dask(tmp_path)
    try:
        dask.add("small", memory="600MB")
        with pytest.raises(tilegauge.TilegaugeError, match=r"small may use .* --memory-limit 0"):
            tilegauge.bench(tilegauge.Matmul(m=4096, n=4096, k=8), cluster=dask.address)
        dask.kill("small")
        dask.add("full", memory="30MB")  # less than it needs for itself, so Dask pauses it
        with pytest.raises(tilegauge.TilegaugeError, match=r"paused the worker full .* --memory-limit 0"):
            tilegauge.bench(PROBLEMS[0], cluster=dask.address)
    finally:
        dask.kill()
