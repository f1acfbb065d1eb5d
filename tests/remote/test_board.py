"""`--python 'ssh ...'` through a real sshd on loopback, into an environment with only NumPy and IREE's runtime."""

import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import normal, onnx_model
from kernels import sources
from needs import require
from tuning.modules import two_layers

import tilegauge
from remote.conftest import essentials, free_port, is_running, wait_for
from tilegauge.compiler.process import kill_group
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime import board as boards
from tilegauge.runtime.transfer import send, stored_name
from tilegauge.runtime.worker.file_store import FileStore
from tilegauge.targets.cpu.cross_flags import board_flags

PROBLEMS = [tilegauge.Matmul(m=m, n=32, k=16) for m in (6, 12, 18, 24)]
PI_5 = "Features\t: fp asimd asimdhp asimddp\nCPU implementer\t: 0x41\nCPU part\t: 0xd0b\n"


@dataclass
class Board:
    python: str
    folder: Path
    sshd: int

    def below(self, pid=None):
        """The processes of all connections."""
        with suppress(OSError):
            children = Path(f"/proc/{pid or self.sshd}/task/{pid or self.sshd}/children").read_text().split()
            return [found for child in map(int, children) for found in (child, *self.below(child))]
        return []

    def workers(self):
        return [pid for pid in self.below() if b"-i" in Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")]

    def cut(self):
        """Ends our own ssh clients, and gives the workers that they had started."""
        workers = self.workers()
        for thread in Path(f"/proc/{os.getpid()}/task").iterdir():
            for child in map(int, (thread / "children").read_text().split()):
                if Path(f"/proc/{child}/comm").read_text() == "ssh\n":
                    os.kill(child, signal.SIGKILL)
        return workers

    def is_clean(self, workers=()):
        return not any(map(is_running, [*workers, *self.below()])) and not list((self.folder / "tmp").iterdir())


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    require(sshd, "sshd (Debian's openssh-server)")
    folder, port = tmp_path_factory.mktemp("board"), free_port()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
    ours, theirs = Path(sysconfig.get_path("purelib")), next(folder.glob("env/lib/*/site-packages"))
    (theirs / "iree").mkdir()
    for pattern in ("numpy*", "onnxruntime*", "iree/_runtime*", "iree/runtime", "iree_base_runtime*"):
        for path in ours.glob(pattern):
            (theirs / path.relative_to(ours)).symlink_to(path)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "tmp").mkdir()
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        f"StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        f"UsePAM {'no' if os.geteuid() else 'yes'}\n"
        f"SetEnv TMPDIR={folder}/tmp HOME={folder}\n"
    )
    with suppress(OSError):
        os.mkdir("/run/sshd")  # sshd wants it when it runs as root
    server = subprocess.Popen([sshd, "-D", "-f", folder / "config", "-E", folder / "log"], start_new_session=True)

    def answers():
        with closing(socket.socket()) as endpoint:
            return endpoint.connect_ex(("127.0.0.1", port)) == 0

    wait_for(answers)
    options = f"-F none -o BatchMode=yes -o IdentitiesOnly=yes -o UserKnownHostsFile={folder}/known -i {folder}/user"
    # A login that prints something is common.
    yield Board(
        f"ssh {options} -p {port} {getpass.getuser()}@127.0.0.1 echo welcome ; {folder}/env/bin/python",
        folder,
        server.pid,
    )
    kill_group(server)


def test_the_board_has_neither_tilegauge_nor_the_compiler(board):
    for module in ("tilegauge", "iree.compiler"):
        done = subprocess.run([*shlex.split(board.python), "-m", module], capture_output=True, text=True)
        assert "No module named" in done.stderr


@pytest.mark.fast
def test_bench_compiles_here_for_the_boards_cpu_and_measures_there(board, cli):
    crash = tilegauge.Mlir(sources.write("gather.mlir", sources.GATHER), inputs=["10xf32=1", f"64xi64={1 << 44}"])
    far, near = (
        tilegauge.bench([PROBLEMS[0], crash], **where) for where in ({"python": board.python, "peer": True}, {})
    )
    assert essentials(far.results) == essentials(near.results)
    fine, crashed = far.results
    assert fine["peer_percent"] and "reference_ns" not in fine and "segmentation fault" in crashed["reason"]
    assert far.machine["arch"] != near.machine["arch"] and far.machine["vector_bytes"] == near.machine["vector_bytes"]
    wait_for(board.is_clean, 10)


def test_profile_and_tune(board, brief, short_search, monkeypatch):
    monkeypatch.setattr("tilegauge.tuning.selection._LEAST_SHARE", 1)
    model = two_layers().write("model.mlir")
    (row,) = tilegauge.profile(model, python=board.python, repeat=3, capture="run.ireeprof").results
    assert (
        len(row["kernels"]) == 2 and row["peak_rss_bytes"] and row["roofs"] and tilegauge.read_capture("run.ireeprof")
    )
    kernel, whole = tilegauge.tune([PROBLEMS[3], model], python=board.python, budget="1h", output="out").results
    assert kernel["status"] == "ok" and kernel["candidates"] >= 4 and whole["kernels"]
    assert "target-cpu=host" not in Path("out/model/flags.txt").read_text()
    wait_for(board.is_clean, 10)


def test_a_dropped_connection_loses_nothing_finished_and_leaves_nothing_there(board, own_cache):
    def listen(progress):
        if progress.problems_done >= 2 and progress.activity == "timing" and not workers:
            workers.extend(board.cut())

    workers = []
    with pytest.raises(TilegaugeError, match="lost the connection"):
        tilegauge.bench(PROBLEMS, python=board.python, on_progress=listen)
    assert len(workers) == 2
    wait_for(lambda: board.is_clean(workers), 10)
    rows = tilegauge.bench(PROBLEMS, python=board.python).results
    assert [(row["status"], row.get("resumed", False)) for row in rows] == [("ok", True)] * 2 + [("ok", False)] * 2


def test_a_kernel_that_hangs_does_not_outlive_its_connection(board):
    def cut_once_it_spins():
        def spins(pid):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
            return int(fields[11]) > 1.5 * os.sysconf("SC_CLK_TCK")

        wait_for(lambda: any(map(spins, board.workers())))
        workers.extend(board.cut())

    workers, cutter = [], threading.Thread(target=cut_once_it_spins)
    cutter.start()
    with pytest.raises(TilegaugeError, match="lost the connection"):
        tilegauge.profile(sources.write("spin.mlir", sources.ENDLESS), python=board.python, inputs=["4xf32=1"])
    cutter.join()
    assert workers
    wait_for(lambda: board.is_clean(workers), 10)


def test_a_board_that_does_not_answer(cli):
    outcome = cli("bench matmul --m 4 --n 4 --k 4 --python", f"ssh -F none -p {free_port()} 127.0.0.1 python3")
    assert outcome.status == 2 and "Connection refused" in outcome.err and "check --python" in outcome.err


def test_cross_compiling_for_an_arm_board(monkeypatch, own_cache):
    """As far as the binary. The board's own description is all that is made up."""
    machine = {"host": "pi", "system": "Linux aarch64", "cpu": "aarch64", "cores": 4}
    machine |= {"l1_bytes": 64 << 10, "l2_bytes": 512 << 10, "l3_bytes": 2 << 20}
    monkeypatch.setattr(boards.Board, "facts", {"remote": True, "machine": machine, "cpuinfo": PI_5})
    result = tilegauge.bench(PROBLEMS[3], python="ssh pi python3", compile_only=True, configs=5)
    assert [row["status"] for row in result.results] == ["compiled"] * 5
    assert (result.machine["arch"], result.machine["vector_bytes"], result.settings["threads"]) == ("cortex-a76", 16, 4)
    for module in (own_cache / "modules").iterdir():
        data = module.read_bytes()
        assert data[data.index(b"\x7fELF") + 18] == 183, "e_machine is EM_AARCH64"


def test_only_what_every_core_has_is_used():
    little = "Features\t: fp asimd asimdhp\nCPU implementer\t: 0x41\nCPU part\t: 0xd05\n"
    assert [flag.partition("=")[2] for flag in board_flags("Linux aarch64", PI_5 + little, None)[1:]] == [
        "generic",
        "+fullfp16",
    ]
    with pytest.raises(TilegaugeError, match="name its CPU with --arch"):
        board_flags("Linux riscv64", "", None)


def test_weights_travel_once_wherever_they_lie_in_a_module():
    weights, sent = np.random.default_rng(0).bytes(8 << 20), []

    def ask(op, **arguments):
        if op == "append":
            sent.extend(len(content) for _, content in arguments["chunks"])
        return getattr(store, op)(**arguments)

    with closing(FileStore(".")) as store:
        for name, code, least, most in (
            ("a", b"a" * 640, 8 << 20, 9 << 20),
            ("b", b"b" * 6400, 1, 2 << 20),
            ("b", None, 0, 0),
        ):
            if code:
                Path(name).write_bytes(code + weights)
            sent.clear()
            send([Path(name)], ask)
            (there,) = store.locate([stored_name(Path(name))])
            assert Path(there).read_bytes() == Path(name).read_bytes() and least <= sum(sent) <= most


def test_the_peer_on_a_board_gets_the_models_external_weights(board, quick):
    model = onnx_model("g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="model.data")
    (row,) = tilegauge.profile("model.onnx", python=board.python, peer=True).results
    assert (row["status"], row["checked_against"]) == ("ok", "onnxruntime") and row["peer_median_ns"]
