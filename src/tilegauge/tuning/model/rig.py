"""Runs whole-model builds. All here is called on the device's host, with `locate` to find the files there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilegauge.compiler.build import Binary, Failure
from tilegauge.core.cases import Array, Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.measure.executor import Locate
from tilegauge.measure.timing import StopCriterion, Timing, alternate, progress_of
from tilegauge.records.result import Row
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import Disconnected, WorkerLost
from tilegauge.runtime.device import Block, Subject
from tilegauge.runtime.runner import Runner, Runtime, open_runner
from tilegauge.tuning.breakdown import invocations_for, record_capture

_TURN_NS = 40_000_000
# After another model's turn the caches hold that one's data. A long call makes up for it by itself.
_WARM_UP_BELOW_NS = 150_000_000


class _Stable:
    """Models that are loaded, each in its own worker."""

    def __init__(self) -> None:
        self.runners: dict[int, tuple[Runner, bool]] = {}

    def measure(self, subject: Subject, case: Case, duration_ns: int, warm_up: bool, timeout_s: float) -> Block:
        runner, quick = self.runners[id(subject)]
        if quick:
            runner.measure(0)
        return runner.measure(_TURN_NS)


@dataclass(frozen=True)
class Rig:
    runtime: Runtime
    function: str
    cases: Sequence[Case]  # the first is the one that is timed
    patience_s: float
    onnx: Path | None
    input_names: Sequence[str]

    @property
    def files(self) -> list[Path]:
        """What every build needs."""
        return [Path(path) for _, path in self.runtime.parameters]

    def _runtime(self, locate: Locate) -> Runtime:
        parameters = [(scope, str(locate(Path(path)))) for scope, path in self.runtime.parameters]
        return replace(self.runtime, parameters=parameters)

    @contextmanager
    def _runner(self, module: Path, locate: Locate) -> Iterator[Runner]:
        with closing(open_runner(self._runtime(locate), self.patience_s)) as runner:
            runner.start()
            runner.read(locate(module))
            yield runner

    def _first_call(self, runner: Runner, case: Case) -> tuple[list[Array], int]:
        runner.give(case.inputs, case.scalars, resident=True, fed_back=())
        runner.load(self.function)
        outputs, block = runner.first_call()
        return outputs, block.samples_ns[0]

    def answers(self, module: Path, strict: bool, locate: Locate) -> list[tuple[list[Array], int]] | Failure:
        """The outputs for each case, and the call's time. With `strict`, a module that does not load is an error."""
        try:
            with hostlock.busy(), self._runner(module, locate) as runner:
                return [self._first_call(runner, case) for case in self.cases]
        except WorkerLost as lost:
            return lost.failure
        except TilegaugeError as error:
            if strict or isinstance(error, Disconnected):
                raise
            return Failure("crashed", str(error))

    @contextmanager
    def peer(self, case: Case, runtime: Runtime, locate: Locate) -> Iterator[Runner]:
        assert self.onnx
        with closing(Runner(runtime, self.patience_s)) as runner:
            runner.load_onnx(locate(self.onnx), self.input_names, case.inputs)
            yield runner

    def race(self, timings: Sequence[Timing], rule: StopCriterion, locate: Locate) -> list[dict[str, Any]]:
        case, stable = self.cases[0], _Stable()
        with ExitStack() as stack:
            for timing in timings:
                try:
                    with hostlock.busy():
                        if isinstance(timing.subject, Binary):
                            runner = stack.enter_context(self._runner(timing.subject.path, locate))
                            self._first_call(runner, case)
                        else:
                            runner = stack.enter_context(self.peer(case, self.runtime.for_libraries(), locate))
                            runner.first_call()
                    stable.runners[id(timing.subject)] = runner, timing.call_ns < _WARM_UP_BELOW_NS
                except WorkerLost as lost:
                    timing.failure = lost.failure
            alternate(stable, timings, rule, self.patience_s, self.runtime.reference_threads)
        return list(map(progress_of, timings))

    def describe(self, locate: Locate) -> dict[str, Any]:
        with closing(open_runner(self._runtime(locate), self.patience_s)) as runner:
            return runner.start()

    def profile(self, module: Path, call_ns: int, started: dict[str, Any], locate: Locate) -> list[Row]:
        what = locate(module), self.function, self.cases[0], self._runtime(locate), started
        row = record_capture(*what, invocations_for(max(1, call_ns)), self.patience_s)
        kernels: list[Row] = row.get("kernels", [])
        return kernels

    def roofs(self, cache_bytes: int, locate: Locate) -> dict[str, float]:
        with closing(Runner(self.runtime.for_libraries(), self.patience_s)) as runner, hostlock.alone():
            return runner.roofs(cache_bytes)
