"""The driver's end of a Dask cluster: its workers, and tasks that come to an end whatever happens to those."""

import io
import json
import logging
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import urlsplit

from tilegauge.compiler.process import kill_group, start
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes
from tilegauge.runtime import worker_state
from tilegauge.runtime.client import RESUMES
from tilegauge.runtime.transfer import send, stored_name
from tilegauge.runtime.worker.serve import end_with_parent
from tilegauge.runtime.worker_state import WorkerState, perform

COMPILE, DEVICE = "compile", "device"  # the workers' resources
_CONNECT_S = 5
_WAKE_S = 0.2
_LOOK_S = 1.0
RETURN_S = 20.0  # for a lost worker to be started again
# With no host named, Dask finds its own address by way of a public one, and serves HTTP on every interface.
LOOPBACK = ("--host=127.0.0.1", "--protocol=tcp", "--no-dashboard", "--dashboard-address=127.0.0.1:0")
QUIET = {"DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False"}  # its sampling thread would disturb timing
_START_S = 60
_PAUSE_SHARE = 0.8  # of its memory limit, at which Dask pauses a worker
_WORKER_BYTES = 200 << 20  # that it needs for itself
_LIMIT_HINT = "start it with --memory-limit 0"


class WorkerGone(Exception):
    """The worker that a task was meant for has left, or the task has been on too many that died."""


def _is_protected(address: str) -> bool:
    """Says whether nobody on the network can speak to a scheduler or a worker there. No name is looked up."""
    try:
        parts = urlsplit(address if "://" in address else f"tcp://{address}")
        if parts.scheme in ("tls", "wss"):
            return True
        is_plain = "@" not in parts.netloc and not (parts.path or parts.query or parts.fragment)
        return is_plain and (parts.hostname == "localhost" or ip_address(parts.hostname or "").is_loopback)
    except ValueError:
        return False


@dataclass(eq=False)
class Task:
    action: bytes
    files: Sequence[Path]
    resource: str
    worker: str | None
    future: Any = None
    reply: bytes = b""


class Cluster:
    """A connection to a Dask scheduler, which several threads may use at once."""

    def __init__(self, address: str, bin_dir: Path | None, is_insecure: bool = False) -> None:
        import dask
        from distributed import Client

        self.address, self._bin_dir, self._run = address, bin_dir, os.urandom(8).hex()
        self._is_insecure = is_insecure
        self._check_protected("the scheduler", address)
        self._releases = worker_state.releases(bin_dir)
        self._sending: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._news: dict[int, threading.Event] = defaultdict(threading.Event)  # for the thread that submitted
        self._interrupted: set[threading.Thread] = set()
        self._seen: tuple[float, dict[str, Any]] = 0.0, {}
        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # each fault gets one line of ours
        try:
            with dask.config.set({"distributed.comm.timeouts.connect": f"{_CONNECT_S}s"}):
                self._client = Client(address, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            cause = str(error).partition("\n")[0][:150]
            suspects = "--cluster, and the certificates in Dask's configuration" if "tls:" in address else "--cluster"
            raise TilegaugeError(f"no Dask scheduler answers at {address} ({cause}); check {suspects}") from error

    def _check_protected(self, what: str, address: str) -> None:
        """Tasks and their results are pickles, so whoever reaches a cluster can run code on it, and in our process."""
        if not (self._is_insecure or _is_protected(address)):
            cure = "use tls://, or on a network that you trust, --insecure-cluster"
            raise TilegaugeError(f"{what} at {address} is not on loopback, and has no TLS; {cure}")

    def close(self) -> None:
        with suppress(TilegaugeError), self._talking():
            self._client.run(worker_state.end_run, self._run, on_error="ignore", callback_timeout=_CONNECT_S)
        with suppress(Exception):
            self._client.close(timeout=2)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        lost = TilegaugeError(f"lost the scheduler at {self.address}; {RESUMES}")
        if self._client.status != "running":
            raise lost
        try:
            yield
        except (OSError, CancelledError, RuntimeError, AttributeError) as error:
            time.sleep(_WAKE_S)  # the client learns it a moment after the call that failed
            if self._client.status != "running":
                raise lost from error
            raise

    def workers(self, resource: str, fresh: bool = False) -> dict[str, Mapping[str, Any]]:
        """Returns the workers that offer the resource, by address."""
        if fresh or time.monotonic() - self._seen[0] > _LOOK_S:
            with self._talking():
                found = self._client.sync(self._client.scheduler.identity, n_workers=-1, callback_timeout=RETURN_S)
            for address, facts in found["workers"].items():  # a scheduler may listen on other interfaces too
                self._check_protected(f"the worker {facts['name']}", address)
            self._seen = time.monotonic(), found["workers"]
        return {address: facts for address, facts in sorted(self._seen[1].items()) if facts["resources"].get(resource)}

    def check_memory(self, address: str, needed_bytes: int) -> None:
        """Dask pauses a worker that nears its limit, and then kills it, which would pass for a crash of the kernel."""
        facts = self.workers(DEVICE).get(address, {})
        if 0 < _PAUSE_SHARE * (facts.get("memory_limit") or 0) < needed_bytes + _WORKER_BYTES:
            limit, needed = format_bytes(facts["memory_limit"]), format_bytes(needed_bytes + _WORKER_BYTES)
            raise TilegaugeError(f"the worker {facts['name']} may use {limit}, and this needs {needed}; {_LIMIT_HINT}")

    def _paused(self, task: Task) -> list[str]:
        """Returns the names of the workers that could take the task, if Dask has paused them all."""
        workers = [facts for at, facts in self.workers(task.resource).items() if task.worker in (None, at)]
        return [str(facts["name"]) for facts in workers] if all(f.get("status") == "paused" for f in workers) else []

    def require(self, resources: Sequence[str], wait_s: float) -> None:
        """Waits for a worker with each resource, and checks that all have our releases."""
        deadline = time.monotonic() + wait_s
        while absent := [resource for resource in resources if not self.workers(resource, fresh=True)]:
            if time.monotonic() > deadline:
                example = f'dask worker {self.address} --resources "{absent[0]}=1"'
                raise TilegaugeError(f"no worker offers the resource {absent[0]!r}; start one with: {example}")
            time.sleep(_WAKE_S)
        names = {address: facts["name"] for resource in resources for address, facts in self.workers(resource).items()}
        bin_dir = self._bin_dir

        def releases() -> Any:  # by value, so that a worker without tilegauge can say so
            from tilegauge.runtime.worker_state import releases

            return releases(bin_dir)

        with self._talking():
            replies = self._client.run(releases, workers=list(names), on_error="return")
        for address, reply in replies.items():
            if isinstance(reply, BaseException):
                raise TilegaugeError(f"the worker {names[address]} cannot take part ({reply}); install tilegauge there")
            worker_state.check_releases(str(names[address]), reply, self._releases)

    def submit(
        self, action: Callable[[WorkerState], Any], resource: str, files: Sequence[Path] = (), worker: str | None = None
    ) -> Task:
        """Wherever the action holds the path of one of `files`, it finds that of the worker's copy instead."""
        import cloudpickle

        run = self._run

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def reducer_override(self, item: object) -> Any:
                if isinstance(item, Path) and item in files:
                    return worker_state.stored_path, (run, stored_name(item))
                return super().reducer_override(item)

        pickled = io.BytesIO()
        Pickler(pickled).dump(action)
        task = Task(pickled.getvalue(), files, resource, worker)
        self._submit(task, worker)
        return task

    def _submit(self, task: Task, preferred: str | None) -> None:
        arguments = self._run, task.action, list(map(stored_name, task.files)), self._bin_dir, self._releases
        # A measurement takes all that its worker offers, so that nothing else measures beside it.
        facts = self.workers(DEVICE).get(task.worker or "") if task.resource == DEVICE else None
        resources = {task.resource: facts["resources"][DEVICE] if facts else 1}
        where = {"workers": preferred and [preferred], "allow_other_workers": bool(preferred and not task.worker)}
        with self._talking():
            task.future = self._client.submit(perform, *arguments, pure=False, resources=resources, **where)
            news = self._news[threading.get_ident()]
            task.future.add_done_callback(lambda _: news.set())

    def _send(self, files: Sequence[Path], address: str) -> None:
        def ask(op: str, **arguments: Any) -> Any:
            return self._client.run(worker_state.ask_store, self._run, op, arguments, workers=[address])[address]

        try:
            with self._sending[address], self._talking():
                send(files, ask)
        except (OSError, LookupError) as error:
            time.sleep(_LOOK_S)
            if any(address in self.workers(resource, fresh=True) for resource in (COMPILE, DEVICE)):
                raise TilegaugeError(f"cannot send files to the worker at {address} ({error})") from error

    def interrupt_other_threads(self) -> None:
        """Has every other thread raise KeyboardInterrupt when it next waits for a task."""
        self._interrupted = set(threading.enumerate()) - {threading.current_thread()}

    def finished(
        self, tasks: Collection[Task], deadline: float = math.inf, on_poll: Callable[[], None] = lambda: None
    ) -> Iterator[Task]:
        """Yields each task as it ends, until the monotonic clock reaches `deadline`. The rest are then given up."""
        waiting, had_workers, news = list(tasks), time.monotonic(), self._news[threading.get_ident()]
        try:
            while waiting and (left_s := deadline - time.monotonic()) > 0:
                if threading.current_thread() in self._interrupted:
                    self._interrupted.discard(threading.current_thread())
                    raise KeyboardInterrupt
                news.wait(min(_WAKE_S, left_s))
                news.clear()
                on_poll()
                for task in list(waiting):
                    if self._ended(task):
                        waiting.remove(task)
                        yield task
                if not waiting or (self.workers(waiting[0].resource) and not self._paused(waiting[0])):
                    had_workers = time.monotonic()
                elif time.monotonic() - had_workers > RETURN_S:
                    if paused := self._paused(waiting[0]):
                        raise TilegaugeError(f"Dask has paused the worker {paused[0]} for its memory; {_LIMIT_HINT}")
                    resource = waiting[0].resource
                    raise TilegaugeError(f"no worker with the resource {resource!r} is left; what was finished is kept")
        finally:
            for task in waiting:
                task.future.release()

    def _ended(self, task: Task) -> bool:
        with self._talking():
            status = task.future.status
        if status == "finished":
            with self._talking(), suppress(TimeoutError):  # the worker that holds the result may just have died
                reply = task.future.result(RETURN_S if not task.worker else _CONNECT_S)
                if isinstance(reply, bytes):
                    task.reply, task.future = reply, None
                    return True
                self._send(task.files, reply)
                self._submit(task, reply)
        elif status == "cancelled":
            time.sleep(_WAKE_S)
            self._submit(task, task.worker)
        # Dask would wait for ever for the one worker that may run it.
        return status == "error" or bool(task.worker and task.worker not in self.workers(task.resource))

    def result(self, task: Task) -> Any:
        """Returns what an ended task's action returned. Raises what it raised, or WorkerGone."""
        from distributed import KilledWorker

        if task.reply:
            return pickle.loads(task.reply)
        with self._talking():
            error = task.future.exception() if task.future.status == "error" else None
        task.future.release()
        raise WorkerGone if error is None or isinstance(error, KilledWorker) else error


@contextmanager
def _local_cluster(compile_jobs: int) -> Iterator[str]:
    """Starts a scheduler and one worker, on loopback, that end with us. Gives the scheduler's address.

    They are Dask's own programs. `LocalCluster` would start its processes by running the user's script again.
    """
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        log, address_file = Path(scratch, "log"), Path(scratch, "scheduler.json")

        file_flag = f"--scheduler-file={address_file}"
        env = {**os.environ, **QUIET, "DASK_TEMPORARY_DIRECTORY": scratch}

        def start_dask(program: str, *arguments: str) -> subprocess.Popen[bytes]:
            command = [sys.executable, "-P", "-m", f"distributed.cli.dask_{program}", *LOOPBACK, file_flag]
            with log.open("ab") as stream:
                process = start([*command, *arguments], stream, env=env, preexec_fn=end_with_parent)
            stack.callback(kill_group, process)
            return process

        scheduler, resources = start_dask("scheduler", "--port=0"), f"--resources=compile={compile_jobs},device=1"
        start_dask("worker", "--name=local", resources, f"--nthreads={compile_jobs + 1}", "--memory-limit=0")
        address, deadline = None, time.monotonic() + _START_S
        while not address:
            if scheduler.poll() is not None or time.monotonic() > deadline:
                last_words = log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
                raise TilegaugeError(f"the local cluster did not start ({last_words})")
            time.sleep(0.05)
            with suppress(OSError, ValueError):
                address = json.loads(address_file.read_bytes())["address"]
        yield address


@contextmanager
def open_cluster(settings: Settings, runs: bool) -> Iterator[Cluster]:
    assert settings.cluster
    if not find_spec("distributed"):
        raise TilegaugeError('--cluster needs the "cluster" extra; run `pip install dask distributed`')
    with ExitStack() as stack:
        own = settings.cluster == "local"
        address = stack.enter_context(_local_cluster(settings.compile_jobs)) if own else settings.cluster
        cluster = Cluster(address, settings.bin_dir, settings.insecure_cluster)
        stack.callback(cluster.close)
        cluster.require([COMPILE, DEVICE] if runs else [COMPILE], wait_s=60 if own else 2)
        yield cluster
