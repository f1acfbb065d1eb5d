"""Compares two modules, or two builds of the same problems, by running them in turns."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import cast

from tilegauge.api.comparing.rows import compared_row, differences, summarise
from tilegauge.api.comparing.sides import Side
from tilegauge.api.model_file import Module, model_problem, model_runtime, module_scenario
from tilegauge.api.options import CompareOptions
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import BATCH_SIZE
from tilegauge.compiler.eviction import using
from tilegauge.compiler.module import driver_for
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import this_machine
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import Settings
from tilegauge.frontends.file_scenario import import_file
from tilegauge.frontends.formats import is_source
from tilegauge.frontends.problems import Problem, Problems, gather, with_file_options
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import Outputs, first_mismatch
from tilegauge.measure.breakdown import breakdown, with_pools
from tilegauge.measure.change import RISK, Change
from tilegauge.measure.paired import Arm, Terms, compare_in_turns
from tilegauge.measure.rows import KEPT_SAMPLES
from tilegauge.measure.stats import thinned
from tilegauge.measure.verify import any_finite, describe_mismatch
from tilegauge.records.result import Interrupted, Result
from tilegauge.records.schema import CompareRow, MachineRecord, MemoryFields, SettingsRecord, SideRow
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import Recording, calls_to_record
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session, describe_machine, open_session


@dataclass
class _Entry:
    """One side of one row, from its module to its verdict."""

    name: str
    failure: Failure | None = None
    scenario: Scenario | None = None
    arm: Arm | None = None  # once it has passed its check
    outputs: Outputs = ()

    def row(self, checked: bool) -> SideRow:
        failure = self.failure or (self.arm and self.arm.failure)
        row: SideRow = {"name": self.name, "status": "ok", "reason": "", "median_ns": None, "samples_ns": []}
        if failure:
            return row | {"status": failure.status, "reason": failure.reason}
        if not checked:
            row |= {"status": "unverified", "reason": "the other side gave no answer to check against"}
        return row


class Alternation:
    def __init__(self, threshold: float, budget_s: float, listener: Listener | None, options: CompareOptions) -> None:
        self._sides = Side.of("a", options), Side.of("b", options)
        self._options = options
        self._threshold, self._budget_s, self._listener = threshold, budget_s, listener
        self._rows: list[CompareRow] = []
        self._changes: list[Change] = []
        self._total, self._simulated = 1, False

    def _report(self, name: str, activity: str, part: float = 0.0) -> None:
        if self._listener:
            self._listener(Progress(name, activity, len(self._rows) + part, self._total))

    def of_problems(self, problems: Problems) -> Result[CompareRow]:
        settings = replace(Settings.of(self._options), python=None)  # each side has its own
        gathered = gather(problems, self._options.get("filter"), settings, runs=True)
        gathered = with_file_options(gathered, {"parameters": self._options.get("parameters")}, takes_models=True)
        self._total = len(gathered)
        with open_session(settings, runs=False) as session:
            return self._collect(self._problem_rows(session, gathered), session.machine, settings, (None, None))

    def of_models(self, a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Result[CompareRow]:
        settings = replace(Settings.for_models(self._options), python=None)
        paths = Path(a).absolute(), Path(b).absolute()
        for side, path in zip(self._sides, paths, strict=True):
            if not path.is_file():
                raise TilegaugeError(f"cannot read {path}: no such file")
            needs_compiler = side.flags or (side.iree and not side.python)
            if needs_compiler and not is_source(path):
                raise TilegaugeError(f"{path.name} is compiled already; another compiler or its flags need its source")
        if (settings.compile_flags or settings.arch) and not any(map(is_source, paths)):
            raise TilegaugeError("both modules are compiled already; compiler flags and --arch need their source")
        names = os.fspath(a), os.fspath(b)
        with using(settings.cache):
            return self._collect(self._model_rows(settings, paths), describe_machine(this_machine()), settings, names)

    def _collect(
        self, rows: Iterator[CompareRow], machine: Mapping[str, object], settings: Settings, names: Sequence[str | None]
    ) -> Result[CompareRow]:
        interrupted = False
        try:
            for row in rows:
                self._rows.append(row)
        except KeyboardInterrupt:
            interrupted = True
        a, b = self._sides
        recorded = cast(SettingsRecord, settings.recorded())
        recorded |= {"method": "alternation", "a": a.label(names[0], b), "b": b.label(names[1], a)}
        recorded |= {"threshold": self._threshold, "budget_s": self._budget_s}
        warnings = differences(a.facts, b.facts)
        if any(row.get("crowded") for row in self._rows):
            warnings.append(
                "other programs kept the cores busy, which can hide a change; run it again when they are done"
            )
        if settings.cluster:
            warnings.append("both sides ran on this machine; an alternation makes no use of a cluster")
        if self._simulated:
            warnings.append("it ran on a simulator, whose times say nothing of the hardware's")
        summary = summarise(self._rows, self._changes, self._threshold, warnings)
        described = cast(MachineRecord, {**machine, **b.facts})
        result = Result("compare", described, recorded, self._rows, interrupted, summary)
        if interrupted:
            raise Interrupted(result)
        return result

    def _problem_rows(self, session: Session, problems: Sequence[Problem]) -> Iterator[CompareRow]:
        wave = session.settings.compile_jobs * BATCH_SIZE
        for start in range(0, len(problems), wave):
            group = [(problem.name, session.kernel_scenario(problem)) for problem in problems[start : start + wave]]
            spaces = [session.space(scenario) for _, scenario in group if isinstance(scenario, Scenario)]
            builds = [space.build(space.stock()[0]) for space in spaces]
            on_poll = partial(self._report, group[0][0], "compiling")
            compiled = [iter(side.compile(session, builds, on_poll)) for side in self._sides]
            for name, scenario in group:
                if isinstance(scenario, Failure):
                    yield self._timed(_Entry(name, scenario), _Entry(name, scenario), session.settings, known=False)
                else:
                    yield self._problem_row(name, scenario, [next(each) for each in compiled], session.settings)

    def _problem_row(
        self, name: str, scenario: Scenario, binaries: Sequence[Binary | Failure], settings: Settings
    ) -> CompareRow:
        self._report(name, "verifying")
        with hostlock.busy():
            cases = scenario.cases()
        entries = []
        for side, binary in zip(self._sides, binaries, strict=True):
            if isinstance(binary, Failure):
                entries.append(_Entry(name, binary))
                continue
            with self._runner(side, binary.path, settings) as runner:
                callee = scenario.callee(binary)
                entries.append(self._checked(name, side, runner, scenario, callee, cases, settings.timeout_s))
        a, b = entries
        known = cases[-1].expected is not None
        if not known:
            _hold_to_a(a, b)
        row = self._timed(a, b, settings, known)
        row = {**row, **scenario.facts, "flops": scenario.program.flops}
        if not known:
            row["checked_against"] = "each other"
        return row

    def _model_rows(self, settings: Settings, paths: Sequence[Path]) -> Iterator[CompareRow]:
        a, b = (self._model_entry(side, path, settings) for side, path in zip(self._sides, paths, strict=True))
        if a.scenario and b.scenario and a.scenario.program.arguments != b.scenario.program.arguments:
            raise TilegaugeError(f"{paths[0].name} and {paths[1].name} take different inputs, so do different work")
        _hold_to_a(a, b)
        known = bool(self._options.get("expected_outputs"))
        row = self._timed(a, b, settings, known, whole_model=True)
        row |= {"op": "model", "checked_against": "expected output and each other" if known else "each other"}
        if b.scenario:
            row["inputs"] = b.scenario.facts["inputs"]
        if row["status"] == "ok" and not known and not any(map(any_finite, b.outputs)):
            row |= {"status": "unverified", "base_status": "unverified", "reason": "no output holds a finite number"}
        yield row

    def _model_entry(self, side: Side, path: Path, settings: Settings) -> _Entry:
        problem, module = model_problem(path, self._options), Module(path)
        if not is_source(path):
            imported = import_file(replace(problem, dims={}), settings)  # they may be for the other side
        elif not settings.on_cpu:
            raise TilegaugeError(f"for {settings.target}, compile {path.name} first, and give the .vmfb")
        else:
            on_poll = partial(self._report, path.stem, "compiling")
            on_poll()
            imported = import_file(problem, settings)
            with open_session(settings, runs=False) as session:
                (binary,) = side.compile(session, [Build(imported.source, session.target.flags)], on_poll)
            if isinstance(binary, Failure):
                return _Entry(path.stem, binary)
            module = Module(binary.path)
        with self._runner(side, module.path, settings) as runner:
            scenario, callee = module_scenario(imported, module, runner)
            cases = list(scenario.cases())
            if expected := cases[0].expected:
                values = [one.values for one in expected]
                expected = tuple(map(scenario.tolerance.for_outputs(values).around, values))
                cases = [replace(cases[0], name="the inputs", expected=expected)]
            return self._checked(path.stem, side, runner, scenario, callee, cases, settings.timeout_s)

    def _runner(self, side: Side, module: Path, settings: Settings) -> Runner:
        return Runner(model_runtime(self._options, driver_for(module), settings.threads, side.python or None))

    def _checked(
        self,
        name: str,
        side: Side,
        runner: Runner,
        scenario: Scenario,
        callee: Callee,
        cases: Sequence[Case],
        timeout_s: float,
    ) -> _Entry:
        """Runs the very module that will be timed on each case."""
        facts, outputs = runner.describe(), []
        self._simulated |= facts["simulated"]
        side.facts |= {"iree_runtime": facts["version"], "device": runner.runtime.driver}
        with hostlock.busy():
            runner.load(callee, cases)
            for case in cases:
                try:
                    outputs.append(runner.call(callee, case, timeout_s)[0])
                except WorkerLost as lost:
                    return _Entry(name, lost.failure, scenario)
                if case.expected and (mismatch := describe_mismatch(outputs[-1], case.expected)):
                    return _Entry(name, Failure("wrong", f"on {case.name}, {mismatch}"), scenario, outputs=outputs)
        return _Entry(name, None, scenario, Arm(runner.runtime, callee, scenario.timed(cases)), outputs)

    def _timed(self, a: _Entry, b: _Entry, settings: Settings, known: bool, whole_model: bool = False) -> CompareRow:
        change = None
        if a.arm and b.arm and not b.failure:
            terms = Terms(self._threshold, RISK / self._total, self._budget_s, settings.timeout_s, whole_model)
            change = compare_in_turns(a.arm, b.arm, terms, lambda part: self._report(b.name, "timing", 0.9 * part))
        rows = [entry.row(known or bool(a.outputs and b.outputs)) for entry in (a, b)]
        if not (change and a.arm and b.arm):
            return compared_row(rows[0], rows[1], None, self._threshold)
        for number, arm in enumerate((a.arm, b.arm)):
            rows[number] |= {"median_ns": arm.median_ns, "samples_ns": thinned(arm.samples_ns, KEPT_SAMPLES)}
            if whole_model:
                self._report(b.name, "recording the kernels", 0.9)
                rows[number] = _with_memory_and_dispatches(rows[number], arm, settings.timeout_s)
        self._changes.append(change)
        row = compared_row(rows[0], rows[1], change, self._threshold)
        return row | {"rounds": len(b.arm.blocks), "crowded": fmean(b.arm.crowded) >= 0.5}


def _hold_to_a(a: _Entry, b: _Entry) -> None:
    if a.scenario and a.arm and b.arm and (mismatch := first_mismatch(a.scenario, b.outputs, a.outputs, "A")):
        b.failure = Failure("wrong", mismatch)


def _with_memory_and_dispatches(row: SideRow, arm: Arm, timeout_s: float) -> SideRow:
    recording = Recording()
    with suppress(TilegaugeError), Runner(arm.runtime) as runner:  # the times hold without their explanation
        calls = calls_to_record(arm.median_ns)
        recording = runner.profile(arm.callee, arm.cases[0], calls, timeout_s)
    memory: MemoryFields = {
        "peak_rss_bytes": min(filter(None, (reading["peak_rss_bytes"] for reading in arm.memory)), default=None),
        "device_peak_bytes": min(filter(None, (reading["device_peak_bytes"] for reading in arm.memory)), default=None),
    }
    return {**row, **breakdown(recording, {}), **with_pools(memory, recording)}
