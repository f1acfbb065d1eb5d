"""The one way to run a module or a peer: here or on a board, in the worker or with IREE's programs."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from tilegauge.compiler.build import Binary
from tilegauge.core.cases import Array, Case, Peer
from tilegauge.records.schema import MemoryFields, Roofs
from tilegauge.runtime.backend import Block, Callee, Executable, Export, Runtime, RuntimeFacts
from tilegauge.runtime.board import connected, is_remote
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.hints import device_error, module_error
from tilegauge.runtime.recording import Recording, record
from tilegauge.runtime.tools import ToolBackend
from tilegauge.runtime.worker_backend import WorkerBackend

# Each has the methods of `Runner`, and raises WorkerLost from any that fails.
Backend: TypeAlias = WorkerBackend | ToolBackend


class Runner(ExitStack):
    """Loads, calls, times and profiles. What it has loaded stays until `keep_only` lets it go.

    `describe`, `exports` and `load` raise a TilegaugeError that says what to do. The methods that make calls load what
    they need themselves, and raise WorkerLost if it dies, hangs or fails. The runner can be used again after that.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self._worker = WorkerBackend(runtime)
        self._modules: Backend = ToolBackend(runtime, runtime.tools) if runtime.tools else self._worker
        self._backends = {self._worker, self._modules}
        self._facts: RuntimeFacts | None = None
        self._kept: dict[str, Collection[Executable | Case]] = {}
        self.enter_context(connected(runtime.python))
        self.callback(self.restart)

    def launch(self) -> None:
        """Returns at once, so that the worker can import its libraries while something else goes on."""
        if not self.runtime.tools:
            self._worker.launch()

    def restart(self) -> None:
        """Gives up all that is loaded, with whatever a faulty module may have done to the process."""
        self._worker.close()
        self._modules.close()

    def describe(self) -> RuntimeFacts:
        try:
            self._facts = self._facts or self._modules.describe()
        except WorkerLost as lost:
            raise device_error(self.runtime, str(lost)) from lost
        return self._facts

    def exports(self, module: Path) -> dict[str, Export]:
        self.describe()
        try:
            return self._modules.exports(module)
        except WorkerLost as lost:
            raise module_error(self.runtime, str(lost)) from lost

    @cached_property
    def _libraries(self) -> WorkerBackend:
        """A model's framework gets a process of its own, so that its memory is not counted as the model's."""
        python = self.runtime.python if is_remote(self.runtime.python) else None  # on this machine, they are ours
        worker = WorkerBackend(Runtime("", self.runtime.threads, python, cache_bytes=self.runtime.cache_bytes))
        self._backends.add(worker)
        return self.enter_context(closing(worker))

    def _backend(self, callee: Callee) -> Backend:
        if isinstance(callee.executable, Peer):
            return self._libraries if callee.is_model else self._worker
        self.describe()  # a missing device is no fault of the module's
        return self._modules

    def load(self, callee: Callee, cases: Sequence[Case]) -> int:
        """Returns the nanoseconds that it took."""
        try:
            return self._backend(callee).load(callee, cases)
        except WorkerLost as lost:
            raise module_error(self.runtime, str(lost)) from lost

    def call(self, callee: Callee, case: Case, timeout_s: float) -> tuple[list[Array], Block]:
        """The outputs of one call, and its time."""
        return self._backend(callee).call(callee, case, timeout_s)

    def measure(
        self,
        callee: Callee,
        cases: Sequence[Case],
        duration_ns: int,
        timeout_s: float,
        warm_up: bool = False,
        most: int | None = None,
    ) -> Block:
        """Times calls for about `duration_ns`, as many on each case, and at most `most`. None is a first call.

        Each sample is for one launch of the executable's dispatches.
        """
        block = self._backend(callee).measure(callee, cases, duration_ns, timeout_s, warm_up, most)
        launches = callee.executable.launches if isinstance(callee.executable, Binary) else 1
        samples_ns = [max(1, round(sample / launches)) for sample in block.samples_ns]
        return Block(samples_ns, block.cpu_ns // launches, block.npu_ns)

    def memory(self, callee: Callee, cases: Sequence[Case], timeout_s: float) -> MemoryFields:
        """Makes further calls while it watches, so it comes after the timing."""
        return self._backend(callee).memory(callee, cases, timeout_s)

    def profile(self, callee: Callee, case: Case, calls: int, timeout_s: float, keep: Path | None = None) -> Recording:
        """The time of each dispatch, over `calls` calls in a process of their own. `keep` gets the capture."""
        return record(self.runtime, self.describe(), callee, case, calls, timeout_s, keep)

    def roofs(self) -> Roofs:
        return self._libraries.roofs()

    def keep_only(self, items: Collection[Executable | Case], owner: str) -> None:
        """Unloads all that no owner needs. `items` is what this one does, and may grow afterwards."""
        self._kept[owner] = items
        needed = [item for kept in self._kept.values() for item in kept]
        for backend in self._backends:
            backend.keep_only(needed)
