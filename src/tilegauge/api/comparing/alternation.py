"""Compares two modules, or two builds of the same problems, by running them in turns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from tilegauge.api.comparing.rows import compared_row, differences, summarise
from tilegauge.api.comparing.sides import Side
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import BATCH_SIZE
from tilegauge.compiler.eviction import using
from tilegauge.compiler.module import driver_for
from tilegauge.core.cases import Array, Expected
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import this_machine
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import Settings
from tilegauge.frontends.problems import Problem, Problems, gather
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import Tolerance, model_share
from tilegauge.measure.change import RISK, Change
from tilegauge.measure.paired import Arm, Terms, duel
from tilegauge.measure.rows import KEPT_SAMPLES
from tilegauge.measure.stats import thinned
from tilegauge.measure.verify import describe_mismatch
from tilegauge.records.result import Interrupted, Result, Row
from tilegauge.records.run import MachineRecord
from tilegauge.runtime import hostlock
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.runner import Runner, Runtime
from tilegauge.tuning.breakdown import record_kernels
from tilegauge.tuning.call import Call, Request, parameter_file
from tilegauge.tuning.model_file import SOURCE_SUFFIXES, Model, open_model
from tilegauge.tuning.session import Session, describe_machine, open_session


@dataclass
class _Entry:
    """One side of one row, from its module to its verdict."""

    side: Side
    name: str
    failure: Failure | None = None
    contender: Arm | None = None
    call: Call | None = None
    started: dict[str, Any] = field(default_factory=dict)
    outputs: list[Array] = field(default_factory=list)  # of the last case

    def row(self, checked: bool) -> Row:
        failure = self.failure or (self.contender and self.contender.failure)
        row: Row = {"name": self.name, "status": "ok", "reason": "", "median_ns": None, "samples_ns": []}
        if failure:
            return row | {"status": failure.status, "reason": failure.reason}
        if not checked:
            row |= {"status": "unverified", "reason": "the other side gave no answer to check against"}
        if self.contender and self.contender.blocks:
            samples = thinned(self.contender.samples_ns, KEPT_SAMPLES)
            row |= {"median_ns": self.contender.median_ns, "samples_ns": samples}
        return row


class Alternation:
    def __init__(self, threshold: float, budget_s: float, listener: Listener | None, options: dict[str, Any]) -> None:
        self._sides = Side.of("a", options), Side.of("b", options)
        self._filter = options.pop("filter", None)
        self._request, self._options = Request.take(options), options
        self._threshold, self._budget_s, self._listener = threshold, budget_s, listener
        self._rows: list[Row] = []
        self._changes: list[Change] = []
        self._total, self._simulated = 1, False

    def _tell(self, name: str, activity: str, part: float = 0.0) -> None:
        if self._listener:
            self._listener(Progress(name, activity, len(self._rows) + part, self._total))

    def of_problems(self, problems: Problems) -> Result:
        settings = Settings.of(self._options)
        gathered = gather(problems, self._filter, settings, runs=True)
        self._total = len(gathered)
        with open_session(settings, runs=False) as session:
            return self._collect(self._problem_rows(session, gathered), session.machine, settings, (None, None))

    def of_models(self, a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Result:
        settings = Settings.for_models(self._options)
        paths = Path(a).absolute(), Path(b).absolute()
        for side, path in zip(self._sides, paths, strict=True):
            if not path.is_file():
                raise TilegaugeError(f"cannot read {path}: no such file")
            needs_compiler = side.flags or (side.iree and not side.python)
            if path.suffix.lower() not in SOURCE_SUFFIXES and needs_compiler:
                raise TilegaugeError(f"{path.name} is compiled already; another compiler or its flags need its source")
        if (settings.compile_flags or settings.arch) and not any(p.suffix.lower() in SOURCE_SUFFIXES for p in paths):
            raise TilegaugeError("both modules are compiled already; compiler flags and --arch need their source")
        names = os.fspath(a), os.fspath(b)
        with using(settings.cache):
            return self._collect(self._model_rows(settings, paths), describe_machine(this_machine()), settings, names)

    def _collect(
        self, rows: Iterator[Row], machine: MachineRecord, settings: Settings, names: Sequence[str | None]
    ) -> Result:
        interrupted = False
        try:
            for row in rows:
                self._rows.append(row)
        except KeyboardInterrupt:
            interrupted = True
        a, b = self._sides
        recorded = {"method": "alternation", "a": a.label(names[0], b), "b": b.label(names[1], a)}
        terms = {"threshold": self._threshold, "budget_s": self._budget_s}
        warnings = differences(a.facts, b.facts)
        if any(row.get("crowded") for row in self._rows):
            warnings.append(
                "other programs kept the cores busy, which can hide a change; run it again when they are done"
            )
        if settings.cluster:
            warnings.append("both sides ran on this machine; an alternation makes no use of a cluster")
        if self._simulated:
            warnings.append("it ran on a simulator, whose times say nothing of the hardware's")
        summary = summarise(self._rows, self._changes, self._threshold, warnings)  # type: ignore[arg-type]
        result = Result(  # type: ignore[type-var]
            "compare",
            machine | b.facts,  # type: ignore[arg-type]
            recorded | terms | settings.recorded(),  # type: ignore[arg-type]
            self._rows,
            interrupted,
            summary,
        )
        if interrupted:
            raise Interrupted(result)
        return result

    def _problem_rows(self, session: Session, problems: Sequence[Problem]) -> Iterator[Row]:
        wave = session.settings.compile_jobs * BATCH_SIZE
        for start in range(0, len(problems), wave):
            group = [(problem.name, session.scenario(problem)) for problem in problems[start : start + wave]]
            spaces = [session.space(scenario) for _, scenario in group if isinstance(scenario, Scenario)]
            builds = [space.build(space.stock()[0]) for space in spaces]
            tell = partial(self._tell, group[0][0], "compiling")
            compiled = [iter(side.compile(session, builds, tell)) for side in self._sides]
            for name, scenario in group:
                if isinstance(scenario, Failure):
                    yield self._timed([_Entry(side, name, scenario) for side in self._sides], session.settings, False)
                else:
                    yield self._problem_row(name, scenario, [next(each) for each in compiled], session.settings)

    def _problem_row(
        self, name: str, scenario: Scenario, binaries: Sequence[Binary | Failure], settings: Settings
    ) -> Row:
        self._tell(name, "verifying")
        with hostlock.busy():
            cases = list(scenario.cases())
        entries = []
        for side, binary in zip(self._sides, binaries, strict=True):
            if isinstance(binary, Failure):
                entries.append(_Entry(side, name, binary))
            else:
                calls = [Call(binary.function, case, None, [], [], True) for case in cases]
                entries.append(self._entered(_Entry(side, name), binary.path, settings, partial(_given, calls)))
        known = cases[-1].expected is not None
        if not known and scenario.expect:
            _hold_to_a(entries, scenario.expect)
        facts = scenario.facts | {"flops": scenario.program.flops}
        row = self._timed(entries, settings, known) | facts
        return row | ({} if known else {"checked_against": "each other"})

    def _model_rows(self, settings: Settings, paths: Sequence[Path]) -> Iterator[Row]:
        entries = [self._model_entry(side, path, settings) for side, path in zip(self._sides, paths, strict=True)]
        a, b = (entry.call for entry in entries)
        if a and b and [(x.shape, x.dtype) for x in a.case.inputs] != [(x.shape, x.dtype) for x in b.case.inputs]:
            raise TilegaugeError(f"{paths[0].name} and {paths[1].name} take different inputs, so do different work")
        if a:
            _hold_to_a(entries, partial(self._expect, a.results))
        known = bool(self._request.expected_outputs)
        row = self._timed(entries, settings, known, whole_model=True)
        row |= {"op": "model", "checked_against": "expected output and each other" if known else "each other"}
        if b:
            row["inputs"] = "given" if self._request.inputs or not b.case.inputs else "made up"
        outputs = entries[1].outputs
        if row["status"] == "ok" and not known and not any(np.isfinite(x.astype(np.float64)).any() for x in outputs):
            row |= {"status": "unverified", "base_status": "unverified", "reason": "no output holds a finite number"}
        yield row

    def _expect(self, types: Sequence[str] | None, values: Array) -> Expected:
        share = model_share([values], types)
        return Tolerance(self._request.rtol, self._request.atol).around(values, share)

    def _model_entry(self, side: Side, path: Path, settings: Settings) -> _Entry:
        request, entry, model = self._request, _Entry(side, path.stem), Model(path)
        if path.suffix.lower() in SOURCE_SUFFIXES:
            if settings.target != "cpu":
                raise TilegaugeError(f"for {settings.target}, compile {path.name} first, and give the .vmfb")
            tell = partial(self._tell, path.stem, "compiling")
            tell()
            model = open_model(path, request.dims, request.inputs, settings)
            with open_session(settings, runs=False) as session:
                (binary,) = side.compile(session, [Build(model.path, session.cpu.flags)], tell)
            if isinstance(binary, Failure):
                return replace(entry, failure=binary)
            model = replace(model, path=binary.path)

        def calls(functions: Any) -> list[Call]:
            call = Call.of(model, functions, request)
            expected = tuple(self._expect(call.results, values) for values in call.expected)
            return [replace(call, case=replace(call.case, name="the inputs", expected=expected or None))]

        return self._entered(entry, model.path, settings, calls)

    def _entered(self, entry: _Entry, module: Path, settings: Settings, calls: Callable[[Any], list[Call]]) -> _Entry:
        """Checks the very module that will be timed on each call's case. The last call is the one to time."""
        request = self._request
        parameters = [parameter_file(text) for text in request.parameters]
        driver, python = request.device or driver_for(module), entry.side.python or None
        runtime = Runtime(driver, settings.threads, python, request.runtime_flags, request.tda, parameters)
        with closing(Runner(runtime, settings.timeout_s)) as runner, hostlock.busy():
            entry.started = runner.start()
            self._simulated |= entry.started["simulated"]
            entry.side.facts |= {"iree_runtime": entry.started["version"], "device": driver}
            for call in calls(runner.read(module)):
                entry.call = call
                call.set_up(runner)
                try:
                    entry.outputs = runner.first_call()[0]
                except WorkerLost as lost:
                    return replace(entry, failure=lost.failure)
                if call.case.expected and (mismatch := describe_mismatch(entry.outputs, call.case.expected)):
                    return replace(entry, failure=Failure("wrong", f"on {call.case.name}, {mismatch}"))
        return replace(entry, contender=Arm(runtime, module, call.set_up))

    def _timed(self, entries: Sequence[_Entry], settings: Settings, known: bool, whole_model: bool = False) -> Row:
        a, b = entries
        change = None
        if a.contender and b.contender and not (a.failure or b.failure):
            terms = Terms(self._threshold, RISK / self._total, self._budget_s, settings.timeout_s, whole_model)
            change = duel(a.contender, b.contender, terms, lambda part: self._tell(b.name, "timing", 0.9 * part))
        rows = [entry.row(known or bool(a.outputs and b.outputs)) for entry in entries]
        if not change:
            rows = [row | {"median_ns": None, "samples_ns": []} for row in rows]
            return compared_row(rows[0], rows[1], None, self._threshold)  # type: ignore[arg-type, return-value]
        if whole_model:
            self._tell(b.name, "recording the kernels", 0.9)
            rows = [
                row | _memory_and_kernels(entry, settings.timeout_s) for row, entry in zip(rows, entries, strict=True)
            ]
        self._changes.append(change)
        assert b.contender
        rounds = {"rounds": len(b.contender.blocks), "crowded": fmean(b.contender.crowded) >= 0.5}
        return compared_row(rows[0], rows[1], change, self._threshold) | rounds  # type: ignore[arg-type]


def _given(calls: list[Call], _functions: object) -> list[Call]:
    return calls


def _hold_to_a(entries: Sequence[_Entry], expect: Callable[[Array], Expected]) -> None:
    a, b = entries
    if not (a.failure or b.failure) and (mismatch := describe_mismatch(b.outputs, list(map(expect, a.outputs)))):
        b.failure = Failure("wrong", f"against A, {mismatch}")


def _memory_and_kernels(entry: _Entry, timeout_s: float) -> Row:
    contender, call = entry.contender, entry.call
    assert contender and call
    row: Row = {}
    with suppress(TilegaugeError):  # the times hold without their explanation
        row = record_kernels(contender.module, call, contender.runtime, entry.started, contender.median_ns, timeout_s)
    for key in ("peak_rss_bytes", "device_peak_bytes"):
        row[key] = min((peak for reading in contender.memory if (peak := reading.get(key))), default=None)
    if row["device_peak_bytes"] is not None:
        row["device_peak_bytes"] += row.get("pool_peak_bytes", 0)
    return row
