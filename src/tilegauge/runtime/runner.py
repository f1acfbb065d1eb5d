"""The one way to run a module or a peer: here or on a board, in the worker or with IREE's programs."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeAlias

from tilegauge.compiler.build import Binary
from tilegauge.compiler.install import INSTALL_HINT
from tilegauge.core.cache_layout import STEP_FUNCTION, CacheLayout
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.records.schema import MemoryFields, Roofs
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import (
    Burst,
    Callee,
    CannotRun,
    Executable,
    Export,
    Runtime,
    RuntimeFacts,
    joined,
    on_device,
)
from tilegauge.runtime.board import connected, is_remote
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.dispatches_alone import launch_ns, recording_of
from tilegauge.runtime.recording import Recording, blended, record
from tilegauge.runtime.steps import Steps
from tilegauge.runtime.tools import ToolBackend
from tilegauge.runtime.worker_backend import WorkerBackend

# Each has the methods of `Runner`, and raises WorkerLost from any that fails.
Backend: TypeAlias = WorkerBackend | ToolBackend
_DEVICE_HINTS = {
    "vulkan": "install a Vulkan driver (Debian's mesa-vulkan-drivers needs no GPU), or use `bench --compile-only`",
    "cuda": "it needs an NVIDIA GPU and its driver, and without them only `bench --compile-only` works",
    "hip": "it needs an AMD GPU and ROCm, and without them only `bench --compile-only` works",
    "torq": "give --python the interpreter of an environment that has torq-runtime and torq-compiler",
}
_FLAG_HINTS = {
    r"Unsupported TorqHw": "there is no such Torq hardware here; leave out --torq_hw_type for the simulator",
    r"flag '": "the runtime does not take one of --runtime-flags",
}
_MODULE_HINTS = {
    r"version mismatch|required module features|signature mismatch|import .* not (registered|found)": (
        "the module was compiled by another release of IREE than this runtime; compile it again, or give "
        "--python an interpreter whose iree-base-runtime (or torq-runtime) is of the compiler's release"
    ),
    r"io_parameters|no provider registered|no parameter found": (
        "the module needs its parameters; give --parameters SCOPE=FILE.irpa, under the scope that it names"
    ),
    r"not found or unavailable|INCOMPATIBLE": (
        "the module has no code for this device; leave out -d, or compile it for that device"
    ),
    r"FlatBuffer|[Zz][Ii][Pp] ": "the module is damaged or cut short; compile or copy it again",
}


class Runner(ExitStack):
    """Loads, calls, times and profiles. What it has loaded stays until `keep_only` lets it go.

    `describe`, `exports` and `load` raise a TilegaugeError that says what to do. The methods that make calls load what
    they need themselves, and raise WorkerLost if it dies, hangs or fails. The runner can be used again after that.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self._workers: dict[bool, WorkerBackend] = {}  # by whether it is the one for libraries
        self._tools = None
        if runtime.tools:
            self._tools = ToolBackend(runtime, runtime.tools, Path(self.enter_context(TemporaryDirectory())))
        self._facts: RuntimeFacts | None = None
        self._kept: dict[str, Collection[Executable | Case]] = {}
        self._alone_ns: dict[Binary, int | None] = {}  # builds of a model share most of their dispatches
        self._layouts: dict[Path, CacheLayout | None] = {}  # by the module
        self._steps: dict[CacheLayout, Steps] = {}
        self.enter_context(connected(runtime.python))
        self.callback(self.restart)

    def launch(self) -> None:
        """Returns at once, so that the worker can import its libraries while something else goes on."""
        self._modules()

    def restart(self) -> None:
        """Gives up all that is loaded, with whatever a faulty module may have done to the process."""
        for worker in self._workers.values():
            worker.close()

    def describe(self) -> RuntimeFacts:
        try:
            self._facts = self._facts or self._modules().describe()
        except WorkerLost as lost:
            raise _device_error(self.runtime, str(lost)) from lost
        return self._facts

    @property
    def is_card(self) -> bool:
        """Whether the device is a GPU that leaves the host's cores free, as lavapipe does not."""
        return self.runtime.is_gpu and "type: cpu" not in self.describe()["device"]

    def checking(self) -> AbstractContextManager[None]:
        """The lock to hold while modules are called for their answers."""
        return hostlock.on_card() if self.is_card else hostlock.busy()

    def timing(self) -> AbstractContextManager[None]:
        """The lock to hold while modules are timed."""
        return hostlock.on_card() if self.is_card else hostlock.alone()

    def gpu_libraries(self) -> list[str]:
        """Says which of `torch` and ONNX Runtime's providers run on the modules' own GPU."""
        if not self.is_card:
            return []
        # Vulkan may drive another card than CUDA's first.
        card = self.describe()["device"].partition("\n")[0] if self.runtime.driver.startswith("vulkan") else ""
        try:
            return self._worker(for_libraries=True).gpu_libraries(card)
        except WorkerLost:
            return []

    def exports(self, module: Path) -> dict[str, Export]:
        self.describe()
        try:
            return self._modules().exports(module)
        except WorkerLost as lost:
            raise _module_error(self.runtime, str(lost)) from lost

    def _worker(self, for_libraries: bool = False) -> WorkerBackend:
        """Starts one where there is none, or where a candidate has killed it."""
        if for_libraries not in self._workers or self._workers[for_libraries].is_closed:
            self._workers[for_libraries] = WorkerBackend(self._libraries_runtime() if for_libraries else self.runtime)
        return self._workers[for_libraries]

    def _libraries_runtime(self) -> Runtime:
        runtime = self.runtime
        python = runtime.python if is_remote(runtime.python) else None  # on this machine, they are ours
        return Runtime("", runtime.threads, python, cache_bytes=runtime.cache_bytes)

    def _modules(self) -> Backend:
        return self._tools or self._worker()

    def _backend(self, callee: Callee) -> Backend:
        if isinstance(callee.executable, Peer):
            # A model's framework gets a process of its own, so that its memory is not counted as the model's. So does
            # any peer of a GPU, whose driver may keep a thread spinning, which the peer would await after each burst.
            return self._worker(callee.pace.holds_weights or callee.executable.on_gpu or self.runtime.is_gpu)
        self.describe()  # a missing device is no fault of the module's
        return self._modules()

    def _steps_of(self, callee: Callee) -> Steps | None:
        binary = callee.executable
        if not (callee.in_session and isinstance(binary, Binary) and binary.function == "main"):
            return None
        if binary.path not in self._layouts:
            step = self._backend(callee).exports(binary.path).get(STEP_FUNCTION)
            self._layouts[binary.path] = (
                CacheLayout.from_json(step.cache_layout) if step and step.cache_layout else None
            )
        layout = self._layouts[binary.path]
        return self._steps.setdefault(layout, Steps(layout)) if layout else None

    def _as_in_session(self, callee: Callee, cases: Sequence[Case]) -> tuple[Callee, Sequence[Case]]:
        """Returns the calls of a decoder's `step`, which a session makes in place of those of `main`."""
        if not (steps := self._steps_of(callee)):
            return callee, cases
        assert isinstance(callee.executable, Binary)
        return replace(callee, executable=callee.executable.calling(STEP_FUNCTION)), list(map(steps.case, cases))

    def load(self, callee: Callee, cases: Sequence[Case]) -> int:
        """Returns the nanoseconds that it took."""
        try:
            return self._backend(callee).load(*self._as_in_session(callee, cases))
        except WorkerLost as lost:
            raise _module_error(self.runtime, str(lost)) from lost

    def reset(self, callee: Callee) -> None:
        """Gives a module or a framework's model the state that it had when it was loaded."""
        if isinstance(backend := self._backend(callee), WorkerBackend):  # IREE's programs load it for each call
            backend.reset(callee)

    def call(self, callee: Callee, case: Case, timeout_s: float) -> tuple[list[Array], Burst]:
        """Returns the outputs of one call, and its time."""
        steps, (called, (given,)) = self._steps_of(callee), self._as_in_session(callee, [case])
        outputs, burst = self._backend(called).call(called, given, timeout_s)
        return steps.outputs(case, outputs) if steps else outputs, burst

    def outputs(self, callee: Callee, case: Case, timeout_s: float) -> list[Array]:
        return self.call(callee, case, timeout_s)[0]

    def measure(
        self, callee: Callee, cases: Sequence[Case], burst_ns: int, limit_s: float, warm_up: bool = False, most: int = 0
    ) -> Burst:
        """Times calls of the cases for about `burst_ns`, and gives at most `most` samples. No first call counts.

        Each sample is for one launch of the executable's dispatches. An `overhead_binary` takes the call's cost out.
        """
        if len({case.shapes for case in cases}) > 1:
            each_ns = burst_ns // len(cases)
            return joined(cases, [self.measure(callee, [case], each_ns, limit_s, warm_up, most) for case in cases])

        def timed(executable: Executable, duration_ns: int) -> Burst:
            own, given = self._as_in_session(replace(callee, executable=executable), cases)
            return self._backend(own).measure(own, given, duration_ns, limit_s, warm_up, most or None)

        if isinstance(callee.executable, Binary) and callee.executable.overhead_binary:
            binaries = callee.executable, callee.executable.overhead_binary
            few, many = sorted(binaries, key=lambda binary: binary.launches)
            return on_device(timed(many, burst_ns), many.launches, timed(few, burst_ns // 2), few.launches)
        burst = timed(callee.executable, burst_ns)
        launches = callee.executable.launches if isinstance(callee.executable, Binary) else 1
        samples_ns = [max(1, round(sample / launches)) for sample in burst.samples_ns]
        return replace(burst, samples_ns=samples_ns, cpu_ns=burst.cpu_ns // launches)

    def generate(self, callee: Callee, first: Case, later: Sequence[Case], timeout_s: float) -> list[int]:
        """Times a call on each case in turn. What is fed back comes from the call before, and only `first` holds it.

        An array that all cases share is handed over once. IREE's programs cannot do that, and give no times.
        """
        backend = self._backend(callee)
        return backend.generate(callee, first, later, timeout_s) if isinstance(backend, WorkerBackend) else []

    def trace(self, callee: Callee, case: Case, timeout_s: float, skipped: Sequence[str] = ()) -> dict[str, Array]:
        """Makes one call, and returns the first tensor that the module traces under each key that is not `skipped`."""
        return self._worker().trace(callee, case, timeout_s, skipped)

    def memory(self, callee: Callee, cases: Sequence[Case], timeout_s: float) -> MemoryFields:
        """Makes further calls while it watches, so it comes after the timing."""
        return self._backend(callee).memory(*self._as_in_session(callee, cases), timeout_s)

    def profile(
        self, callee: Callee, cases: Sequence[Case], calls: int, timeout_s: float, keep: Path | None = None
    ) -> Recording:
        """Times each dispatch, over `calls` calls of the first case of each size, in a process of their own.

        `keep` gets the capture of the first case.
        """
        if isinstance(callee.executable, Binary) and (benchmarks := callee.executable.benchmarks) and not self._tools:
            with self.timing():
                return recording_of(benchmarks, [self._time_alone(one.binary, timeout_s) for one in benchmarks])
        recordings: dict[object, Recording] = {}
        originals, (callee, cases) = cases, self._as_in_session(callee, cases)
        for original, case in zip(originals, cases, strict=True):
            if original.shapes not in recordings:
                kept = None if recordings else keep
                recording = record(self.runtime, self.describe(), callee, case, calls, timeout_s, kept)
                if not recording.dispatches and calls > 1 and (callee.has_state or callee.changed_inputs):
                    # IREE's program repeats a call without a reset, so a cache may have filled up.
                    recording = record(self.runtime, self.describe(), callee, case, 1, timeout_s, kept)
                recordings[original.shapes] = recording
        return blended(list(recordings.values()))

    def _time_alone(self, binary: Binary | None, timeout_s: float) -> int | None:
        if binary and binary not in self._alone_ns:
            self._alone_ns[binary] = launch_ns(self._worker(), binary, timeout_s)
            self.keep_only([], owner="dispatch")
        return self._alone_ns[binary] if binary else None

    def node_times(self, peer: Peer, case: Case, calls: int, timeout_s: float) -> tuple[bytes, dict[str, float]]:
        """Returns an ONNX model's graph as ONNX Runtime optimizes it, and the nanoseconds of each of those nodes."""
        with hostlock.alone():
            return self._worker(for_libraries=True).node_times(peer, case, calls, timeout_s)

    def roofs(self) -> Roofs:
        """A roof is the best that the CPU can do, so BLAS may not be held to the kernels of an older one."""
        with closing(WorkerBackend(self._libraries_runtime(), unset=["OPENBLAS_CORETYPE"])) as worker:
            return worker.roofs()

    def keep_only(self, items: Collection[Executable | Case], owner: str) -> None:
        """Unloads all that no owner needs. `items` is what this one does, and may grow afterwards."""
        self._kept[owner] = items
        needed = [item for kept in self._kept.values() for item in kept]
        cases = [item for item in needed if isinstance(item, Case)]
        needed += [steps.made[case] for steps in self._steps.values() for case in cases if case in steps.made]
        for worker in self._workers.values():
            worker.keep_only(needed)


def _matching(hints: dict[str, str], reason: str) -> str | None:
    return next((hint for pattern, hint in hints.items() if re.search(pattern, reason)), None)


def _device_error(runtime: Runtime, reason: str) -> TilegaugeError:
    """Says what to do about a runtime that does not start, or cannot open its device."""
    driver = runtime.driver.partition("://")[0]
    if hint := _matching(_FLAG_HINTS, reason):
        return TilegaugeError(f"{hint} ({reason})")
    if driver in _DEVICE_HINTS:
        return TilegaugeError(f"there is no {runtime.driver} device ({reason}); {_DEVICE_HINTS[driver]}")
    if "no driver of that name" in reason:
        return TilegaugeError(f"this runtime has no driver {driver!r}; choose another with -d ({reason})")
    if runtime.tools:
        return TilegaugeError(f"that build opens no {driver} device ({reason}); check --iree-bin-dir")
    hint = "check --python: it needs NumPy, and an IREE runtime that loads there" if runtime.python else INSTALL_HINT
    return TilegaugeError(f"IREE's runtime does not start ({reason}); {hint}")


def _module_error(runtime: Runtime, reason: str) -> TilegaugeError:
    """Says what to do about a module that does not load."""
    hint = _matching(_MODULE_HINTS | _FLAG_HINTS, reason)
    if hint:
        return CannotRun(f"{hint} ({reason})")
    return TilegaugeError(f"cannot set up the model on {runtime.driver!r}: {reason}")
