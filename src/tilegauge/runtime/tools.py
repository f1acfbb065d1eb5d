"""Runs modules with the programs of the user's own IREE build, which seldom has Python bindings."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tilegauge.compiler.build import Failure
from tilegauge.compiler.install import tool_in
from tilegauge.compiler.process import Child, describe_exit
from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole
from tilegauge.ir.types import DTYPES
from tilegauge.runtime.board import Finished
from tilegauge.runtime.client import WorkerLost, one_line
from tilegauge.runtime.commands import input_flags

_SETUP_TIMEOUT_S = 300
_MOST_CALLS = 500  # in one run of the tool
_UNITS_NS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}


def cause_of(child: Child | Finished) -> str:
    """The line of a failed tool's output that says why."""
    lines = (line for line in child.output.splitlines() if "; " in line or "rror" in line)
    return one_line(next(lines, f"{Path(child.program).name} {describe_exit(child.status)}"))


def _peak_rss_bytes(pid: int | str) -> int:
    """Of the process or of a child of it, since the program may be a launcher."""
    peaks = [0]
    with suppress(OSError):
        peaks += [int(kb) << 10 for kb in re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())]
        peaks += map(_peak_rss_bytes, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return max(peaks)


class Tools:
    """Each call is a process of its own. One that fails raises WorkerLost. Cases are known by name."""

    def __init__(self, folder: Path, driver: str, threads: int, flags: Sequence[str] = ()) -> None:
        self._folder, self._driver = folder, driver
        self._flags = [f"--task_topology_group_count={threads}", *flags]
        self._scratch: TemporaryDirectory[str] | None = None
        self._inputs: dict[str, tuple[Path, list[str]]] = {}
        self._call_ns: dict[tuple[Path, str], int] = {}
        self.peak_rss_bytes = 0

    @property
    def _run(self) -> str:
        return tool_in(self._folder, "iree-run-module")

    @property
    def _benchmark(self) -> str:
        return tool_in(self._folder, "iree-benchmark-module")

    def close(self) -> None:
        """Forgets the cases. It can still be used."""
        if self._scratch:
            self._scratch.cleanup()
        self._scratch = None
        self._inputs.clear()

    def _work(self) -> Path:
        self._scratch = self._scratch or TemporaryDirectory()
        return Path(self._scratch.name)

    def _child(self, command: Sequence[str], timeout_s: float, cwd: Path | None = None, watch: bool = False) -> str:
        """All that it printed."""
        child = Child(command, timeout_s, cwd, log := self._work() / "log")

        def note_memory() -> None:
            if watch:
                self.peak_rss_bytes = max(self.peak_rss_bytes, _peak_rss_bytes(child.pid))

        child.wait(note_memory)
        if child.timed_out:
            raise WorkerLost(Failure("timed_out", f"a call did not return in {timeout_s:.3g} s"))
        if child.status:
            raise WorkerLost(Failure("crashed", cause_of(child)))
        return log.read_text(errors="replace")

    def describe(self) -> dict[str, Any]:
        """As the worker describes its runtime."""
        listing = self._child([self._run, f"--dump_devices={self._driver.partition('://')[0]}"], _SETUP_TIMEOUT_S)
        if not (devices := listing.split("# --device=")[1:]):
            raise WorkerLost(Failure("crashed", "it finds no such device"))
        _, name, _, details = [*devices[0].split("\n", 3), "", "", ""][:4]
        device = "" if self._driver.startswith("local") else f"{name.strip('# ')}\n{details}"
        folder, stamp = str(self._folder), Path(self._run).stat().st_mtime_ns
        facts = {"version": f"{folder} ({stamp:x})", "tools": folder, "scripts": folder, "flags": self._flags}
        return {**facts, "simulated": False, "device": device}

    def functions(self, module: Path) -> dict[str, dict[str, str]]:
        """The reflection data of each."""
        dump = self._child([tool_in(self._folder, "iree-dump-module"), str(module)], _SETUP_TIMEOUT_S)
        exports = dump.partition("Exported Functions:")[2].partition("\n\n")[0]
        found = re.findall(r"^ +\[ *\d+\] ([^(\n]+)\((.*)((?:\n {8}\S.*)*)", exports, re.MULTILINE)
        return {
            name: {**dict(re.findall(r"^ +(\S+): (.*)", data, re.MULTILINE)), "repr": "(0v_" * rest.startswith(")")}
            for name, rest, data in found
            if not name.startswith("__")
        }

    def _calling(self, module: Path, function: str, case: Case) -> tuple[list[str], Path]:
        if case.name not in self._inputs:
            folder = make_folder(self._work() / str(len(self._inputs)))
            self._inputs[case.name] = folder, input_flags(folder, case)
        folder, inputs = self._inputs[case.name]
        # The tools cannot call an importer's asynchronous twin. The plain function runs the same kernels.
        flags = [f"--module={module}", f"--device={self._driver}", f"--function={function.removesuffix('$async')}"]
        return [*flags, "--module_mode=mmap", *inputs, *self._flags], folder

    def load(self, module: Path, function: str, case: Case) -> None:
        flags, folder = self._calling(module, function, case)
        self._child([self._benchmark, *flags, "--benchmark_list_tests"], _SETUP_TIMEOUT_S, folder)

    def outputs(self, module: Path, function: str, case: Case, timeout_s: float) -> list[Array]:
        """A first run prints the results' types, and a second writes their bytes: IREE's .npy files have no bf16."""
        flags, folder = self._calling(module, function, case)
        printed = self._child([self._run, *flags, "--output_max_element_count=0"], timeout_s, folder)
        results = re.findall(r"^result\[\d+\]: (hal\.buffer_view\n)?((?:\d+x)*)s?(\w+)=(\S*)", printed, re.MULTILINE)
        files = [folder / f"output{index}.bin" for index in range(len(results))]
        wanted = [
            f"--output=@{file.name}" if result[0] else "--output=" for file, result in zip(files, results, strict=True)
        ]
        self._child([self._run, *flags, *wanted], timeout_s, folder)
        arrays = []
        for file, (is_tensor, sizes, dtype, number) in zip(files, results, strict=True):
            if dtype not in DTYPES:
                raise TilegaugeError(f"outputs of type {dtype} are not supported")
            data = np.frombuffer(read_whole(file), DTYPES[dtype].numpy) if is_tensor else np.array(float(number))
            arrays.append(data.astype(DTYPES[dtype].numpy).reshape([int(size) for size in sizes.split("x")[:-1]]))
        return arrays

    def calls_in(self, duration_ns: int, module: Path, function: str) -> int:
        return max(1, min(_MOST_CALLS, duration_ns // self._call_ns.get((module, function), duration_ns or 1)))

    def time(
        self, module: Path, function: str, case: Case, calls: int, warm_up: bool, timeout_s: float, watch: bool = False
    ) -> tuple[list[int], int]:
        """The wall time of each call, and their CPU time together."""
        flags, folder = self._calling(module, function, case)
        flags += ["--benchmark_min_time=1x", f"--benchmark_repetitions={calls + warm_up}", "--benchmark_out=times.json"]
        self._child([self._benchmark, *flags], timeout_s * (1 + warm_up), folder, watch)
        try:
            records = json.loads(read_whole(folder / "times.json"))["benchmarks"]
            runs = [record for record in records if record["run_type"] == "iteration"][warm_up:]
            wall, cpu = ([round(r[key] * _UNITS_NS[r["time_unit"]]) for r in runs] for key in ("real_time", "cpu_time"))
            self._call_ns[module, function] = max(1, min(wall))
        except (ValueError, LookupError) as error:
            raise WorkerLost(Failure("crashed", "iree-benchmark-module reported no times")) from error
        return wall, sum(cpu)
