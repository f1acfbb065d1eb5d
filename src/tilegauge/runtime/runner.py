"""Runs one whole model in a worker of its own, whose memory is then the model's."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime.board import connected, is_remote
from tilegauge.runtime.client import WorkerLost, WorkerProcess
from tilegauge.runtime.device import Block, decode_values, encode_values
from tilegauge.runtime.tools import Tools

_SETUP_TIMEOUT_S = 600
_SHORTEST_RUN_NS = 200_000_000  # of a tool, which has to load the model each time


@dataclass(frozen=True)
class Runtime:
    """Where and how a module runs."""

    driver: str
    threads: int
    python: Sequence[str] | None = None
    flags: Sequence[str] = ()
    torq_allocator: str = "dmabuf"
    parameters: Sequence[tuple[str, str]] = ()  # scope and path
    tools: Path | None = None  # a folder of IREE's programs, which then run the module; see `open_runner`

    @property
    def parameter_flags(self) -> list[str]:
        return [f"--parameters={f'{scope}=' if scope else ''}{path}" for scope, path in self.parameters]

    @property
    def reference_threads(self) -> int:
        """The reference workload runs on this machine's CPU, and says nothing of another device."""
        return self.threads if self.driver.startswith("local") and not is_remote(self.python) else 0

    def for_libraries(self, threads: int | None = None) -> Runtime:
        """For NumPy and ONNX Runtime on the same machine. On this one, they are ours."""
        return Runtime("", threads or self.threads, self.python if is_remote(self.python) else None)

    def placed(self, *paths: Path) -> list[str]:
        """Where the interpreter finds these files. They stay there while some `connected` block is open."""
        if not self.python:
            return list(map(str, paths))
        with connected(self.python) as board:
            return board.put(*paths)

    def with_parameters_placed(self) -> Runtime:
        places = self.placed(*(Path(path) for _, path in self.parameters))
        return replace(self, parameters=[(scope, at) for (scope, _), at in zip(self.parameters, places, strict=True)])


class Runner:
    """Faults in setting up are TilegaugeErrors. A model that dies, hangs or fails as it runs raises WorkerLost."""

    def __init__(self, runtime: Runtime, timeout_s: float) -> None:
        self._runtime, self._timeout_s = runtime, timeout_s
        self._worker = WorkerProcess("model", runtime.threads, runtime.python)
        self._connection = ExitStack()
        if runtime.python:
            self._connection.enter_context(connected(runtime.python))

    def close(self) -> None:
        self._worker.close()
        self._connection.close()

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        try:
            yield
        except WorkerLost as lost:
            raise TilegaugeError(self._explained(str(lost))) from lost

    def _set_up(self, op: str, **fields: Any) -> dict[str, Any]:
        with self._setting_up():
            return self._worker.request(op, _SETUP_TIMEOUT_S, **fields)[0]

    def _explained(self, reason: str) -> str:
        driver = self._runtime.driver
        torq_cure = "give --python the interpreter of an environment that has torq-runtime"
        cures = {
            r"version mismatch|required module features|signature mismatch|import .* not (registered|found)": (
                "the module was compiled by another release of IREE than this runtime; compile it again, or give "
                "--python an interpreter whose iree-base-runtime (or torq-runtime) is of the compiler's release"
            ),
            r"io_parameters|no provider registered|no parameter found": (
                "the module needs its parameters; give --parameters SCOPE=FILE.irpa, under the scope that it names"
            ),
            r"no driver of that name": f"this runtime has no driver {driver!r}; "
            + (torq_cure if driver == "torq" else "choose another with -d"),
            r"UNAVAILABLE|loader library not found|no Vulkan|finds no such device": (
                f"there is no {driver!r} device here; `tilegauge doctor` says what it needs"
            ),
            r"No module named|GLIBC": "that interpreter needs NumPy, and an IREE or Torq runtime that loads here",
            r"not found or unavailable|INCOMPATIBLE": (
                f"the module has no code for the device {driver!r}; leave out -d, or compile it for that device"
            ),
            r"FlatBuffer|[Zz][Ii][Pp] ": "the module is damaged or cut short; compile or copy it again",
            r"Unsupported TorqHw": "there is no such Torq hardware here; leave out --torq_hw_type for the simulator",
            r"flag '": "the runtime does not take one of --runtime-flags",
        }
        cure = next((cure for pattern, cure in cures.items() if re.search(pattern, reason)), None)
        return f"{cure} ({reason})" if cure else f"cannot set up the model on {driver!r}: {reason}"

    def start(self) -> dict[str, Any]:
        """The runtime's `version`, its `tools` and `scripts` folders, the `flags` in force, and `simulated`.

        `device` has a GPU's name on its first line, and then what the driver says of it.
        """
        runtime = self._runtime
        return self._set_up(
            "open_device",
            driver=runtime.driver,
            threads=runtime.threads,
            flags=list(runtime.flags),
            torq_allocator=runtime.torq_allocator,
        )

    def read(self, module: Path) -> dict[str, dict[str, str]]:
        """The reflection data of each function."""
        functions: dict[str, dict[str, str]] = self._set_up("read_module", path=self._runtime.placed(module)[0])[
            "functions"
        ]
        return functions

    def give(
        self, inputs: Sequence[Array], scalars: Collection[int], resident: bool, fed_back: Sequence[tuple[int, int]]
    ) -> None:
        values, blobs = encode_values(inputs, scalars)
        self._set_up("set_inputs", blobs=blobs, values=values, resident=resident, fed_back=fed_back)

    def load(self, function: str) -> int:
        """The time that loading took."""
        parameters = self._runtime.with_parameters_placed().parameters
        return int(self._set_up("load_model", function=function, parameters=parameters)["load_ns"])

    def load_onnx(self, model: Path, names: Sequence[str], inputs: Sequence[Array]) -> None:
        values, blobs = encode_values(inputs, ())
        fields = {
            "path": self._runtime.placed(model)[0],
            "names": names,
            "values": values,
            "threads": self._runtime.threads,
        }
        self._worker.request("load_onnx", _SETUP_TIMEOUT_S, blobs, **fields)

    def first_call(self) -> tuple[list[Array], Block]:
        reply, blobs = self._worker.request("first_call", self._timeout_s)
        return decode_values(reply["values"], blobs), Block(reply["samples_ns"], reply["cpu_ns"], reply["npu_ns"])

    def measure(self, duration_ns: int, most: int | None = None) -> Block:
        """At least one call, and at most `most`."""
        reply, _ = self._worker.request(
            "time_model", self._timeout_s + duration_ns / 1e9, duration_ns=duration_ns, most=most
        )
        return Block(reply["samples_ns"], reply["cpu_ns"], reply["npu_ns"])

    def memory(self) -> dict[str, int | None]:
        """Makes further calls while it watches, so it comes after the timing."""
        reply, _ = self._worker.request("watch_memory", self._timeout_s + 1)
        return {key: value for key, value in reply.items() if key.endswith("_bytes")}

    def roofs(self, cache_bytes: int) -> dict[str, float]:
        reply, _ = self._worker.request("measure_roofs", _SETUP_TIMEOUT_S, cache_bytes=cache_bytes)
        return {key: float(f"{reply[key]:.3g}") for key in ("gflops", "cache_gbps", "memory_gbps")}

    def finish(self) -> None:
        """Torq writes its trace only as the process exits."""
        self._worker.finish(self._timeout_s)


class ToolRunner(Runner):
    """Runs the model with the programs of the user's own build. It has no worker, and so no peer and no roofs."""

    def __init__(self, runtime: Runtime, timeout_s: float) -> None:
        assert runtime.tools
        self._runtime, self._timeout_s = runtime, timeout_s
        self._tools = Tools(runtime.tools, runtime.driver, runtime.threads, [*runtime.flags, *runtime.parameter_flags])

    def close(self) -> None:
        self._tools.close()

    finish = close

    def start(self) -> dict[str, Any]:
        with self._setting_up():
            facts = self._tools.describe()
        return facts | {"flags": [flag for flag in facts["flags"] if flag not in self._runtime.parameter_flags]}

    def read(self, module: Path) -> dict[str, dict[str, str]]:
        self._module = module
        with self._setting_up():
            return self._tools.functions(module)

    def give(
        self, inputs: Sequence[Array], scalars: Collection[int], resident: bool, fed_back: Sequence[tuple[int, int]]
    ) -> None:
        if fed_back or not resident:
            raise TilegaugeError(
                "--feed-back and --no-device-io need Python bindings; give --python those of the build"
            )
        self._tools.close()
        self._case = Case("inputs", tuple(inputs), None, frozenset(scalars))

    def load(self, function: str) -> int:
        """The time includes the tool's own start."""
        self._target, start = (self._module, function, self._case), time.perf_counter_ns()
        with self._setting_up():
            self._tools.load(*self._target)
        return time.perf_counter_ns() - start

    def first_call(self) -> tuple[list[Array], Block]:
        first = Block(*self._tools.time(*self._target, 1, False, self._timeout_s))
        return self._tools.outputs(*self._target, self._timeout_s), first

    def _timed(self, duration_ns: int, most: int | None, watch: bool) -> Block:
        calls = self._tools.calls_in(max(duration_ns, _SHORTEST_RUN_NS), *self._target[:2])
        return Block(*self._tools.time(*self._target, min(calls, most or calls), True, self._timeout_s, watch))

    def measure(self, duration_ns: int, most: int | None = None) -> Block:
        return self._timed(duration_ns, most, watch=False)

    def memory(self) -> dict[str, int | None]:
        self._timed(0, None, watch=True)
        return {"peak_rss_bytes": self._tools.peak_rss_bytes or None, "device_peak_bytes": None}


def open_runner(runtime: Runtime, timeout_s: float) -> Runner:
    return (ToolRunner if runtime.tools else Runner)(runtime, timeout_s)
