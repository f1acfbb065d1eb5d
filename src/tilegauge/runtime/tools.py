"""Runs modules with the programs of the user's own IREE build, which seldom has Python bindings."""

import json
import re
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import tool_in
from tilegauge.compiler.process import Child, describe_exit
from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.core.machine import thread_flags
from tilegauge.ir.types import parse_type
from tilegauge.records.schema import MemoryFields
from tilegauge.runtime.backend import SHADER_COMPILE_S, Burst, Callee, CannotRun, Export, Runtime, RuntimeFacts
from tilegauge.runtime.client import SETUP_TIMEOUT_S, Refused, WorkerLost, one_line
from tilegauge.runtime.commands import input_flags, module_flags
from tilegauge.runtime.worker.runtime import as_array

_START_S = 5  # allowed for a program to start and to load the module
_MOST_CALLS = 500  # in one run of a program
_SHORTEST_MODEL_RUN_NS = 200_000_000  # since each run has to load the model
_UNITS_NS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}


def cause_of(tool: str, status: int, output: str) -> str:
    """The line of a failed tool's output that says why."""
    lines = (line for line in output.splitlines() if "; " in line or "rror" in line)
    return one_line(next(lines, f"{tool} {describe_exit(status)}"))


class ToolBackend:
    """Starts one of IREE's programs for each request. They run in `scratch`, which holds the last case's inputs."""

    def __init__(self, runtime: Runtime, folder: Path, scratch: Path) -> None:
        self._runtime, self._folder, self._scratch = runtime, folder, scratch
        self._flags = [*thread_flags(runtime.threads, runtime.flags), *runtime.flags]
        self._inputs: tuple[Case, list[str]] | None = None  # that case, and the flags that name its files
        self._call_ns: dict[Callee, int] = {}
        self._peak_rss_bytes = 0

    def _run(self, tool: str, flags: Sequence[str], timeout_s: float, watch: bool = False) -> str:
        """Returns all that the program printed. With `watch`, its memory is sampled as it runs."""
        log = self._scratch / "log"
        child = Child([*self._runtime.emulator, tool_in(self._folder, tool), *flags], timeout_s, self._scratch, log)

        def note_memory() -> None:
            with suppress(psutil.Error):
                process = psutil.Process(child.pid)  # it may be a launcher, whose child does the work
                sizes = (each.memory_info().rss for each in (process, *process.children(recursive=True)))
                self._peak_rss_bytes = max(self._peak_rss_bytes, *sizes)

        child.wait(note_memory if watch else None)
        if self._runtime.emulator and child.timed_out:
            raise CannotRun(f"a call takes over {timeout_s:.3g} s under qemu; raise --timeout")
        if self._runtime.emulator and child.status == -signal.SIGILL:
            raise CannotRun("this qemu lacks one of the module's instructions")
        if child.timed_out:
            raise WorkerLost(Failure("timed_out", f"a call did not return in {timeout_s:.3g} s"))
        if child.status and (refusal := re.search(r"INVALID_ARGUMENT; guard: .*", child.output)):
            raise Refused(refusal[0])
        if child.status:
            raise WorkerLost(Failure("crashed", cause_of(tool, child.status, child.output)))
        return log.read_text(errors="replace")

    def describe(self) -> RuntimeFacts:
        driver = self._runtime.driver
        listing = self._run("iree-run-module", [f"--dump_devices={driver.partition('://')[0]}"], SETUP_TIMEOUT_S)
        if not (devices := listing.split("# --device=")[1:]):
            raise WorkerLost(Failure("crashed", "it finds no such device"))
        _, name, _, details = [*devices[0].split("\n", 3), "", "", ""][:4]
        stamp = Path(tool_in(self._folder, "iree-run-module")).stat().st_mtime_ns
        folder, device = str(self._folder), "" if driver.startswith("local") else f"{name.strip('# ')}\n{details}"
        version, flags = f"{folder} ({stamp:x})", self._flags
        return RuntimeFacts(version=version, tools=folder, scripts=folder, flags=flags, simulated=False, device=device)

    def exports(self, module: Path) -> dict[str, Export]:
        dump = self._run("iree-dump-module", [str(module.absolute())], SETUP_TIMEOUT_S)
        listing = dump.partition("Exported Functions:")[2].partition("\n\n")[0]
        exports = {}
        for name, arguments, data in re.findall(r"^ +\[ *\d+\] ([^(\n]+)\((.*)((?:\n {8}\S.*)*)", listing, re.M):
            if not name.startswith("__"):
                declaration = data.partition("iree.abi.declaration: ")[2].partition("\n")[0]
                exports[name] = Export(declaration, takes_nothing=arguments.startswith(")"))
        return exports

    def _calling(self, callee: Callee, case: Case) -> list[str]:
        """Returns the flags that make this call."""
        if callee.fed_back or not callee.device_io:
            raise TilegaugeError("--feed-back and --no-device-io need Python bindings; give --python the build's")
        if not self._inputs or self._inputs[0] is not case:
            self._inputs = None  # after Ctrl-C, the files would be of neither case
            self._inputs = case, input_flags(self._scratch, case)
        return [*module_flags(callee, self._runtime), *self._inputs[1], *self._flags]

    def _with_start(self, timeout_s: float) -> float:
        return timeout_s + _START_S + (SHADER_COMPILE_S if self._runtime.is_gpu else 0)

    def load(self, callee: Callee, cases: Sequence[Case]) -> int:
        """Returns the nanoseconds that loading takes, with the program's own start."""
        flags = self._calling(callee, cases[0])
        start = time.perf_counter_ns()
        self._run("iree-benchmark-module", [*flags, "--benchmark_list_tests"], SETUP_TIMEOUT_S)
        return time.perf_counter_ns() - start

    def call(self, callee: Callee, case: Case, timeout_s: float) -> tuple[list[Array], Burst]:
        outputs = self._outputs(callee, case, self._with_start(timeout_s))
        if self._runtime.emulator:
            return outputs, Burst([0], 0)
        return outputs, self._time(callee, case, 1, timeout_s, warm_up=self._runtime.is_gpu)

    def _outputs(self, callee: Callee, case: Case, timeout_s: float) -> list[Array]:
        """A first run prints the results' types, and a second writes their bytes: IREE's .npy files have no bf16."""
        flags = self._calling(callee, case)
        printed = self._run("iree-run-module", [*flags, "--output_max_element_count=0"], timeout_s)
        results = re.findall(r"^result\[\d+\]: (hal\.buffer_view\n)?((?:\d+x)*)s?(\w+)=(\S*)", printed, re.MULTILINE)
        files = [self._scratch / f"output{index}.bin" for index in range(len(results))]
        wanted = [f"--output=@{files[at].name}" if result[0] else "--output=" for at, result in enumerate(results)]
        self._run("iree-run-module", [*flags, *wanted], timeout_s)
        arrays = []
        for file, (is_tensor, sizes, name, number) in zip(files, results, strict=True):
            if not (type := parse_type(sizes + name)):
                raise TilegaugeError(f"outputs of type {name} are not supported")
            shape, dtype = type
            value = {"dtype": dtype.numpy_name, "shape": shape, "data": read_whole(file) if is_tensor else None}
            arrays.append(as_array(value, dtype.numpy) if is_tensor else np.array(float(number)).astype(dtype.numpy))
        return arrays

    def measure(
        self, callee: Callee, cases: Sequence[Case], duration_ns: int, timeout_s: float, warm_up: bool, most: int | None
    ) -> Burst:
        """Every process starts cold, so there is always a warm-up."""
        calls = self._calls_in(duration_ns, callee)
        each = -(-min(calls, most or calls) // len(cases))
        bursts = [self._time(callee, case, each, timeout_s) for case in cases]
        samples_ns = [sample for burst in bursts for sample in burst.samples_ns]
        return Burst(samples_ns, sum(burst.cpu_ns for burst in bursts))

    def memory(self, callee: Callee, cases: Sequence[Case], timeout_s: float) -> MemoryFields:
        self._time(callee, cases[0], self._calls_in(0, callee), timeout_s, watch=True)
        return {"peak_rss_bytes": self._peak_rss_bytes or None, "device_peak_bytes": None}

    def _calls_in(self, duration_ns: int, callee: Callee) -> int:
        if callee not in self._call_ns:
            return 1
        if callee.pace.holds_weights:
            duration_ns = max(duration_ns, _SHORTEST_MODEL_RUN_NS)
        return max(1, min(_MOST_CALLS, duration_ns // self._call_ns[callee]))

    def _time(
        self, callee: Callee, case: Case, calls: int, timeout_s: float, warm_up: bool = True, watch: bool = False
    ) -> Burst:
        flags = self._calling(callee, case)
        unused = 1 if warm_up else 0
        flags += ["--benchmark_min_time=1x", f"--benchmark_repetitions={calls + unused}", "--benchmark_out=times.json"]
        self._run("iree-benchmark-module", flags, self._with_start(timeout_s) * (1 + unused), watch)
        try:
            records = json.loads(read_whole(self._scratch / "times.json"))["benchmarks"]
            runs = [record for record in records if record["run_type"] == "iteration"][unused:]
            wall, cpu = ([round(r[key] * _UNITS_NS[r["time_unit"]]) for r in runs] for key in ("real_time", "cpu_time"))
            self._call_ns[callee] = max(1, min(wall))
        except (ValueError, LookupError) as error:
            raise WorkerLost(Failure("crashed", "iree-benchmark-module reported no times")) from error
        return Burst(wall, sum(cpu))
