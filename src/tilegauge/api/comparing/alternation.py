"""Compares two modules, or two builds of the same problems, by running them in alternation."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from tilegauge.api.comparing.compile_times import time_compiles
from tilegauge.api.comparing.entry import ALONE, Entry
from tilegauge.api.comparing.explanation import explained_rows
from tilegauge.api.comparing.gates import Limits, gate_builds
from tilegauge.api.comparing.reproducer import add_reproducer
from tilegauge.api.comparing.rows import add_cases, compared_row, differences, summarise
from tilegauge.api.comparing.sides import Side
from tilegauge.api.comparing.wrong_dispatch import first_wrong_dispatch
from tilegauge.api.model_file import (
    CompiledModel,
    model_problem,
    model_runtime,
    module_of,
    module_scenario,
    usual_driver,
    with_tuned_threads,
)
from tilegauge.api.options import CompareOptions, Listener, report_progress
from tilegauge.api.reduce import check_reproducible
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.cache import using
from tilegauge.compiler.compiler import BATCH_SIZE
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import this_machine
from tilegauge.core.settings import Settings
from tilegauge.frontends.formats import is_source
from tilegauge.frontends.imported import import_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.problems import Problem, Problems, gather, with_file_options
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.answers import DEFAULT_BUILD, PLAIN_BUILD, Check
from tilegauge.measure.calls import CallFailed, Checker
from tilegauge.measure.change import RISK, Change, paired_change, regressed, typical_times, verdict
from tilegauge.measure.paired import Terms, TimedSide, compare_paired, fast_ends_ns
from tilegauge.measure.rows import case_rows
from tilegauge.measure.stats import thinned
from tilegauge.measure.timing import KEPT_SAMPLES, Series
from tilegauge.records.result import Result
from tilegauge.records.schema import CompareRow, MachineRecord, SideRow, Times
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Callee
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session, describe_machine, open_session, recorded_settings

_CROWDED = "other programs kept the cores busy, which can hide a change; run it again when they are done"
_FEW_ROWS = 8  # up to which every change is explained by its kernels; of more, only the regressions


class Alternation:
    def __init__(
        self,
        options: CompareOptions,
        settings: Settings,
        threshold: float,
        budget_s: float,
        limits: Limits,
        reproducer: Path | None,
        listener: Listener | None,
    ) -> None:
        self._limits, self._reproducer = limits, reproducer
        self._sides = Side.pair(options)
        self._options, self._settings = options, replace(settings, python=None)  # each side has its own interpreter
        self._threshold, self._budget_s, self._listener = threshold, budget_s, listener
        self._rows: list[CompareRow] = []
        self._changes: list[Change] = []
        self._total, self._simulated = 1, False
        self._stack = ExitStack()

    @cached_property
    def _session(self) -> Session:
        """Opened at its first use, since two compiled modules need no compiler."""
        return self._stack.enter_context(open_session(self._settings, runs=False))

    def _report(self, name: str, activity: str, share: float = 0.0) -> None:
        report_progress(self._listener, name, activity, len(self._rows) + share, self._total)

    def of_problems(self, problems: Problems) -> Result[CompareRow]:
        gathered = gather(problems, self._options.get("filter"), self._settings, runs=True)
        gathered = with_file_options(gathered, {"parameters": self._options.get("parameters")})
        self._total = len(gathered)
        self._check_reproducer(gathered)
        with self._stack:
            result = self._collect(self._problem_rows(gathered), self._session.machine)
        return self._with_reproducer(result, [(problem, problem) for problem in gathered])

    def of_models(self, a: str | os.PathLike[str], b: str | os.PathLike[str]) -> Result[CompareRow]:
        models = [model_problem(a, self._options), model_problem(b, self._options)]
        in_bf16 = any(model.in_bf16 for model in models)  # both are held to the same bounds, so to the looser
        call_error = sum(model.call_error for model in models)
        models = [replace(model, in_bf16=in_bf16, call_error=call_error) for model in models]
        paths = [model.source for model in models]
        self._settings = with_tuned_threads(with_tuned_threads(self._settings, models[1]), models[0])
        for side, path in zip(self._sides, paths, strict=True):
            needs_compiler = side.flags or (side.iree and side.iree.bin_dir and not (side.python or side.tools))
            if needs_compiler and not is_source(path):
                raise TilegaugeError(f"{path.name} is compiled already; another compiler or its flags need its source")
        if (self._settings.compile_flags or self._settings.arch) and not any(map(is_source, paths)):
            raise TilegaugeError("both modules are compiled already; compiler flags and --arch need their source")
        self._check_reproducer(models[::-1])
        with using(self._settings.cache), self._stack:
            machine = describe_machine(this_machine())
            result = self._collect(self._model_rows(models), machine, os.fspath(a), os.fspath(b))
        return self._with_reproducer(result, [(models[0], models[1])])

    def _check_reproducer(self, problems: Sequence[Problem]) -> None:
        """Refuses a reproducer that could not be written, before anything is measured."""
        if self._reproducer:
            for problem in problems:
                check_reproducible(problem, self._reproducer)

    def _with_reproducer(
        self, result: Result[CompareRow], sources: Sequence[tuple[Problem, Problem]]
    ) -> Result[CompareRow]:
        if self._reproducer:
            add_reproducer(result, sources, self._reproducer, self._threshold, self._options, self._listener)
        return result

    def _collect(
        self, rows: Iterator[CompareRow], machine: MachineRecord, model_a: str = "", model_b: str = ""
    ) -> Result[CompareRow]:
        interrupted = False
        try:
            for row in rows:
                self._rows.append(row)
        except KeyboardInterrupt:
            interrupted = True
        a, b = self._sides
        recorded = recorded_settings(self._settings)
        recorded |= {"method": "alternation", "a": a.label(model_a, b), "b": b.label(model_b, a)}
        recorded |= {"threshold": self._threshold, "budget_s": self._budget_s}
        if self._limits:
            recorded["limits"] = {**self._limits}
        warnings = [*differences(a.facts, b.facts), *gate_builds(self._rows, self._limits)]
        if any(row.get("crowded") for row in self._rows):
            warnings.append(_CROWDED)
        if self._settings.cluster:
            warnings.append("both sides ran on this machine; an alternation makes no use of a cluster")
        if self._simulated:
            warnings.append("it ran on a simulator, whose times say nothing of the hardware's")
        summary = summarise(self._rows, self._changes, self._threshold, warnings)
        return Result("compare", machine | b.facts, recorded, self._rows, interrupted, summary).unless_interrupted()

    def _problem_rows(self, problems: Sequence[Problem]) -> Iterator[CompareRow]:
        session = self._session
        wave = session.settings.compile_jobs * BATCH_SIZE
        for start in range(0, len(problems), wave):
            group = [(one.name, session.scenario(one, as_kernel=True)) for one in problems[start : start + wave]]
            spaces = [session.space(scenario) for _, scenario in group if isinstance(scenario, Scenario)]
            builds = [replace(space.build(space.stock()[0]), alone=bool(self._limits)) for space in spaces]
            on_poll = partial(self._report, group[0][0], "compiling")
            compiled = zip(builds, *(side.compile(session, builds, on_poll) for side in self._sides), strict=True)
            for name, scenario in group:
                if isinstance(scenario, Failure):
                    a, b = (Entry(name, side, failure=scenario) for side in self._sides)
                    yield self._compared(a, b, None)
                else:
                    yield self._problem_row(name, scenario, *next(compiled))

    def _problem_row(self, name: str, scenario: Scenario, build: Build, *binaries: Binary | Failure) -> CompareRow:
        self._report(name, "verifying")
        a, b = (Entry(name, side, build, scenario=scenario) for side in self._sides)
        checker = self._new_checker(scenario)
        for entry, binary in zip((a, b), binaries, strict=True):
            if isinstance(binary, Failure):
                entry.failure = binary
                continue
            entry.binary = binary
            with self._runner(entry.side, binary.path) as runner:
                self._check(entry, runner, scenario.callee(binary), checker)
        _share_verdict(a, b)
        facts = scenario.facts.copy()
        if facts.get("checked_against") == DEFAULT_BUILD:
            facts["checked_against"] = PLAIN_BUILD if checker.sources == PLAIN_BUILD else "each other"
        return {**self._compared(a, b, checker), **facts, "flops": scenario.program.flops}

    def _model_rows(self, models: Sequence[Mlir]) -> Iterator[CompareRow]:
        a = self._model_entry(self._sides[0], models[0])
        b = self._model_entry(self._sides[1], models[1], a)
        if a.scenario and b.scenario and a.scenario.program.arguments != b.scenario.program.arguments:
            names = " and ".join(model.source.name for model in models)
            raise TilegaugeError(f"{names} take different inputs, so do different work")
        _share_verdict(a, b)
        row = self._compared(a, b, b.checker, whole_model=True)
        row["op"] = "model"
        row["checked_against"] = "each other"
        if self._options.get("expected_outputs"):
            row["checked_against"] = "expected output and each other"
        elif a.checker and not a.is_reference:
            row["checked_against"] = PLAIN_BUILD
        if b.scenario and "inputs" in b.scenario.facts:
            row["inputs"] = b.scenario.facts["inputs"]
        yield row

    def _model_entry(self, side: Side, problem: Mlir, a: Entry | None = None) -> Entry:
        """With `a`, the other side's entry, it gets the same calls and is held to the same answers, where it can be."""
        settings, path, module = self._settings, problem.source, CompiledModel(problem.source)
        entry, on_poll = Entry(problem.name, side), partial(self._report, problem.name, "compiling")
        if not is_source(path):  # a plain module has no names of sizes, so any that are given are for the other side
            imported = import_file(problem if problem.is_delivered else replace(problem, dims={}), settings)
        elif not settings.on_cpu:
            raise TilegaugeError(f"for {settings.target}, compile {path.name} first, and give the .vmfb")
        else:
            on_poll()
            imported = import_file(problem, side.for_import(settings))
            linalg = self._session.linalg(imported.source, imported.flags)
            entry.build = Build(imported.source, (*self._session.target.flags, *imported.flags))
            (binary,) = side.compile(self._session, [entry.build], on_poll)
            if isinstance(binary, Failure):
                return replace(entry, failure=binary)
            module = CompiledModel(binary.path, binary, None if isinstance(linalg, Failure) else linalg)
        with self._runner(side, module.path) as runner:
            rebuilt = module_of(imported, settings, runner, on_poll) if problem.is_delivered else None
            if isinstance(rebuilt, CompiledModel):
                module = rebuilt
            entry.binary = module.binary or Binary(path, "", "", module_bytes=path.stat().st_size)
            entry.scenario, callee = module_scenario(imported, module, runner)
            checker = self._new_checker(entry.scenario)
            if a and a.checker and a.scenario and a.scenario.program.arguments == entry.scenario.program.arguments:
                checker = a.checker
            self._check(entry, runner, callee, checker)
        if a:
            entry.checker = checker
        return entry

    def _new_checker(self, scenario: Scenario) -> Checker:
        """Both sides get the same calls. If either runs on IREE's programs, those can show no state."""
        return Checker(scenario, self._settings.timeout_s, has_worker=not any(side.tools for side in self._sides))

    def _runner(self, side: Side, module: Path) -> Runner:
        runtime = model_runtime(self._options, usual_driver(module), self._settings.threads, side.python or None)
        return Runner(replace(runtime, tools=side.tools))

    def _check(self, entry: Entry, runner: Runner, callee: Callee, checker: Checker) -> None:
        """Makes the checker's calls on the very module that will be timed, and gives the entry its verdict.

        A's outputs become answers for B. If A has flags that are under test, both are held to its build without them.
        """
        side, scenario, facts = entry.side, entry.scenario, runner.describe()
        assert scenario
        entry.runtime = runner.runtime
        self._simulated |= facts["simulated"]
        side.facts |= {"iree_runtime": facts["version"], "device": runner.runtime.driver}
        if side.letter == "a" and entry.build and not checker.sources:
            self._add_plain_answers(entry, entry.build, runner, callee, checker)
        with hostlock.busy():
            cases = scenario.timed(checker.cases)
            runner.load(callee, cases)
            try:
                run = checker.run(runner, callee, self._settings.timeout_s)
            except CallFailed as failed:
                entry.failure = failed.failure
                return
            entry.check = checker.check(run) if checker.sources else ALONE
            if entry.check.status == "wrong":
                return
            entry.timing = TimedSide(runner.runtime, callee, cases)
            if side.letter == "a" and not entry.checker and (scenario.pace.has_second_reference or not checker.sources):
                checker.add_reference("A", runner, callee, run)
                entry.checker, entry.is_reference = checker, True

    def _add_plain_answers(self, a: Entry, build: Build, runner: Runner, callee: Callee, checker: Checker) -> None:
        assert a.scenario
        if binary := a.side.plain_binary(self._session, build):
            callee = replace(callee, executable=binary.calling(a.scenario.program.function))
            with Runner(runner.runtime) as own:
                checker.ask_build(PLAIN_BUILD, own, callee)
            a.checker = checker if checker.sources else a.checker

    def _compared(self, a: Entry, b: Entry, checker: Checker | None, whole_model: bool = False) -> CompareRow:
        """Times the sides if both have passed. `checker` is the one that B was held to."""
        if "compile_ns" in self._limits and (a.build or b.build):
            time_compiles(self._session, (a, b), partial(self._report, b.name, "timing the compiler"))
        change = None
        if a.timing and b.timing:
            terms = Terms(self._threshold, RISK / self._total, self._budget_s, self._settings.timeout_s, whole_model)
            change = compare_paired(
                a.timing, b.timing, terms, lambda share: self._report(b.name, "timing", 0.9 * share)
            )
        if not (change and a.timing and b.timing):
            row = compared_row(a.row(), b.row(), None, self._threshold)
            if checker and a.timing and a.build and b.build and b.check.status == "wrong":
                self._report(b.name, "looking for the wrong dispatch", 0.5)
                if wrong := first_wrong_dispatch(self._session, a, b, checker.calls[b.check.case]):
                    row["first_wrong_dispatch"], row["uncompared_dispatches"] = wrong
            return row

        self._changes.append(change)
        rows = self._side_rows(a, b, change, whole_model)
        rows = [{**side, **times} for side, times in zip(rows, _times(a.timing, b.timing), strict=True)]
        row = compared_row(rows[0], rows[1], change, self._threshold)
        if cases := case_rows(b.timing):
            base_cases, changes = case_rows(a.timing), []
            for before, after, own_a, own_b in zip(base_cases, cases, a.timing.by_case, b.timing.by_case, strict=True):
                before["median_ns"], after["median_ns"] = typical_times(fast_ends_ns(own_a), fast_ends_ns(own_b))
                changes.append(paired_change(fast_ends_ns(own_a), fast_ends_ns(own_b), RISK / len(cases)))
            add_cases(row, base_cases, cases, changes, self._threshold)
        return row | {"rounds": len(b.timing.bursts), "crowded": b.timing.is_crowded}

    def _side_rows(self, a: Entry, b: Entry, change: Change, whole_model: bool) -> list[SideRow]:
        """A model always gets its kernels. Any other row gets them where there is a change to explain."""
        has_changed = verdict(change.ratio, self._threshold) in ("slower", "faster") and self._total <= _FEW_ROWS
        if not (whole_model or has_changed or regressed(change.ratio, self._threshold)):
            return [a.row(), b.row()]
        self._report(b.name, "recording the kernels", 0.9)
        if not whole_model:
            a, b = self._built_alone(a), self._built_alone(b)
        return explained_rows(a, b, self._settings.timeout_s)

    def _built_alone(self, entry: Entry) -> Entry:
        """Builds that share a module keep no IR, and their kernels have other names."""
        assert entry.build and entry.timing and entry.scenario and entry.binary
        if entry.binary.phases:
            return entry
        (binary,) = entry.side.compile(self._session, [replace(entry.build, alone=True)], lambda: None)
        if isinstance(binary, Failure):
            return entry
        return replace(entry, binary=binary, timing=replace(entry.timing, callee=entry.scenario.callee(binary)))


def _share_verdict(a: Entry, b: Entry) -> None:
    """Where B was held to A, their agreement is A's verdict too. If they differ, B is the one that is wrong."""
    if a.is_reference and not b.failure:
        a.check = Check("ok") if b.check.status == "wrong" else b.check


def _times(a: Series, b: Series) -> list[Times]:
    """Returns each side's time and samples, which are those that their ratio comes from."""
    ends_ns = fast_ends_ns(a), fast_ends_ns(b)
    return [
        {"median_ns": round(typical_ns), "samples_ns": thinned(own_ns, KEPT_SAMPLES)}
        for typical_ns, own_ns in zip(typical_times(*ends_ns), ends_ns, strict=True)
    ]
