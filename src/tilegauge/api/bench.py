"""Compiles, verifies and times kernels."""

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Unpack, cast

from tilegauge.api.options import BenchOptions, refuse_unknown
from tilegauge.api.side_by_side import side_by_side
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.compiler import BATCH_SIZE
from tilegauge.compiler.recipe import write_recipe
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.progress import Listener, Progress
from tilegauge.core.settings import Settings
from tilegauge.frontends.problems import Problem, Problems, gather
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import outcome, peer_fields, problem_fields, ratio_fields, unprepared_row, with_rates
from tilegauge.measure.timing import until_steady
from tilegauge.measure.verifier import Verdict, Verifier
from tilegauge.records.result import Result
from tilegauge.records.schema import BenchRow, DeviceFields, Outcome, PeerFields, SpeedupFields
from tilegauge.runtime.commands import program, run_flags
from tilegauge.targets.space import Config, Space, walk
from tilegauge.tuning.cluster_session import open_sessions
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.session import Session, open_session

# One more at a time would leave the other compile jobs idle; and no wave should take long to interrupt.
_MOST_AT_ONCE = 64
_Compiled = dict[Build, Binary | Failure]


class _Measured(Outcome, PeerFields, SpeedupFields, DeviceFields):
    """The part of a row that comes from running its build."""


def bench(
    problems: Problems,
    *,
    configs: int | Literal["default"] = "default",
    compile_only: bool = False,
    filter: str | None = None,
    on_progress: Listener | None = None,
    **options: Unpack[BenchOptions],
) -> Result[BenchRow]:
    """Gives a row for each problem in the compiler's own configuration, or in each of `configs` distinct ones.

    `problems` are Matmul, Conv2d or Mlir objects, or paths of .csv and .mlir files. `options` are `threads`,
    `compile_jobs`, `target`, `arch`, `compile_flags`, `peer`, `cold`, `timeout`, `fresh`, `cache_dir`, `python`,
    `iree_bin_dir`, `launches` and `cluster`. Raises TilegaugeError on bad input, and Interrupted, which holds the
    finished rows, on Ctrl-C.
    """
    refuse_unknown("bench", options, BenchOptions)
    settings, count = Settings.of(options), _count(configs)
    gathered = gather(problems, filter, settings, runs=not compile_only)
    # A second lane compiles while the first has the device.
    with open_sessions(settings, not compile_only, per_device=2, most=len(gathered)) as sessions:
        rows = _rows(sessions, gathered, count, compile_only, _Tally(len(gathered), on_progress))
        return sessions[0].collect("bench", rows, configs=configs, compile_only=compile_only)


def commands(
    problems: Problems, configs: int | str, compile_only: bool, filter: str | None, options: BenchOptions
) -> Iterator[str]:
    """Yields shell lines that build and time each configuration with IREE's tools, and writes the files they name."""
    settings, count = Settings.of(options), _count(configs)
    gathered = gather(problems, filter, settings, runs=False)
    with open_session(settings, runs=False) as session:
        for problem in gathered:
            scenario = session.kernel_scenario(problem, runs=not compile_only)
            if isinstance(scenario, Failure):
                raise TilegaugeError(f"{problem.name}: {scenario.reason}")
            space = session.space(scenario)
            for config in itertools.islice(walk(space), count):
                build = space.build(config)
                folder = settings.cache / "recipes" / session.compiler.key(build)[:12]
                source = write_recipe(build, folder)[1:]
                flags = shlex.split((folder / "flags.txt").read_text())
                steps = [["cd", str(folder)], [program("iree-compile", settings), *flags, *source]]
                if not compile_only:
                    inputs = [f"--input={type.spelling}=1" for type in scenario.program.arguments]
                    if build.launches > 1:
                        inputs.append(f"--batch_size={build.launches}")
                    tool = program("iree-benchmark-module", settings)
                    steps.append([tool, *run_flags(build.function, settings), *inputs])
                yield f"# {problem.name!r}: {config}"
                yield f"({' && '.join(map(shlex.join, steps))})"


def _count(configs: int | str) -> int:
    if configs == "default":
        return 1
    if not isinstance(configs, int) or configs < 1:
        raise TilegaugeError(f"configs must be `default` or a number from 1 up, not {configs!r}")
    return configs


@dataclass
class _Tally:
    total: int
    listener: Listener | None
    done: int = 0
    scopes: list[str] = field(default_factory=list)


def _wave(session: Session) -> int:
    return min(session.settings.compile_jobs * BATCH_SIZE, _MOST_AT_ONCE)


def _rows(
    sessions: Sequence[Session], problems: Sequence[Problem], count: int, compile_only: bool, tally: _Tally
) -> Iterator[BenchRow]:
    """Yields all rows. They stay in the store until the sweep is done, so only an interrupted sweep is resumed."""
    # Small problems fill one wave of compiles between them, but leave some for the other lanes.
    together = max(1, min(_wave(sessions[0]) // count, math.ceil(len(problems) / len(sessions))))
    groups = [problems[start : start + together] for start in range(0, len(problems), together)]
    yield from side_by_side(
        sessions, groups, lambda session, group: _Sweep(session, count, compile_only, tally).rows(group)
    )
    for scope in tally.scopes:
        sessions[0].store.forget(scope)


class _Sweep:
    def __init__(self, session: Session, count: int, compile_only: bool, tally: _Tally) -> None:
        self._session, self._count, self._compile_only, self._tally = session, count, compile_only, tally
        self._wave, self._part = _wave(session), 0.0

    def _report(self, name: str, activity: str) -> None:
        if self._tally.listener:
            self._tally.listener(Progress(name, activity, self._tally.done + self._part, self._tally.total))

    def _compile(self, name: str, builds: Sequence[Build]) -> _Compiled:
        session = self._session
        return session.executor.compile(
            builds, session.settings.timeout_s, on_poll=lambda: self._report(name, "compiling")
        )

    def rows(self, problems: Sequence[Problem]) -> Iterator[BenchRow]:
        session = self._session
        group = [(problem, session.kernel_scenario(problem, not self._compile_only)) for problem in problems]
        spaces = [session.space(scenario) for _, scenario in group if isinstance(scenario, Scenario)]
        first = [s.build(config) for s in spaces for config in itertools.islice(walk(s), min(self._count, self._wave))]
        compiled = self._compile(problems[0].name, first)
        for problem, scenario in group:
            if isinstance(scenario, Failure):
                yield unprepared_row(problem, scenario)
            else:
                yield from map(with_rates, self._problem(problem.name, scenario, compiled))
            self._tally.done, self._part = self._tally.done + 1, 0.0

    def _waves(self, name: str, space: Space, compiled: _Compiled) -> Iterator[dict[Config, Build]]:
        """Compiles configurations a wave at a time, until enough of them have given distinct binaries."""
        configs, fingerprints, left = walk(space), set(), self._count
        while wave := {config: space.build(config) for config in itertools.islice(configs, min(left, self._wave))}:
            compiled |= self._compile(name, [build for build in wave.values() if build not in compiled])
            distinct = {}
            for config, build in wave.items():
                binary = compiled[build]
                if isinstance(binary, Binary):
                    if binary.fingerprint in fingerprints:
                        continue
                    fingerprints.add(binary.fingerprint)
                distinct[config] = build
            yield distinct
            left -= len(distinct)
            self._part = 1 - left / self._count

    def _problem(self, name: str, scenario: Scenario, compiled: _Compiled) -> Iterator[BenchRow]:
        session, settings = self._session, self._session.settings
        space, start = session.space(scenario), problem_fields(name, scenario)
        scope = session.scope("bench", scenario, name, settings.peer, settings.timeout_s, self._compile_only)
        self._tally.scopes.append(scope)
        stored = {} if settings.fresh else session.store.read(scope)
        verifier = session.executor.verifier(scenario)
        default: Verdict | None = None
        for wave in self._waves(name, space, compiled):
            fresh: dict[Config, Build] = {}
            for config, build in wave.items():
                if record := stored.get(session.compiler.key(build)):
                    yield {**start, **cast(BenchRow, record), "resumed": True}
                else:
                    fresh[config] = build
            if not fresh:
                continue
            if self._compile_only:
                outcomes = {config: _compile_outcome(compiled[build]) for config, build in fresh.items()}
            else:
                if default is None:
                    self._report(name, "verifying")
                    build = space.build(space.stock()[0])
                    default = verifier.judge(build, compiled[build], settings.timeout_s, is_default=True)
                outcomes = self._measure(name, verifier, fresh, compiled, default)
            rows: list[BenchRow] = []
            for config, build in fresh.items():
                row: BenchRow = {**start, "config": str(config), "knobs": config.knobs(), **outcomes[config]}
                row.update(device_fields(session, scenario, verifier, compiled[build], row))
                session.store.write(scope, session.compiler.key(build), dict(row))
                rows.append(row)
            yield from rows

    def _measure(
        self, name: str, verifier: Verifier, builds: dict[Config, Build], compiled: _Compiled, default: Verdict
    ) -> dict[Config, _Measured]:
        """Verifies and times one wave. The default is timed in each, so that speed-ups hold across the waves."""
        timeout_s = self._session.settings.timeout_s
        verdicts = {
            config: default if config.layout == "default" else verifier.judge(build, compiled[build], timeout_s)
            for config, build in builds.items()
        }
        timings = {config: verifier.timing(verdict) for config, verdict in verdicts.items() if verdict.binary}
        base = next((timing for timing in timings.values() if timing.executable == default.binary), None)
        if timings and default.binary and not base:
            base = verifier.timing(default)
        peer = verifier.peer_timing() if timings else None
        references = [timing for timing in (base, peer) if timing]
        self._report(name, "timing")
        entrants = list(dict.fromkeys([*timings.values(), *references]))
        verifier.race(entrants, until_steady(references), timeout_s, with_reference=True)
        verifier.release_all_but([default])

        outcomes = {}
        for config, verdict in verdicts.items():
            timing = timings.get(config)
            measured: _Measured = {**outcome(verdict, timing), **self._session.executor.provenance()}
            if timing and not timing.failure:
                measured.update(peer_fields(timing, peer))
                if self._count > 1 and base and not base.failure:
                    measured.update(ratio_fields("speedup", timing.speed_against(base)))
            outcomes[config] = measured
        return outcomes


def _compile_outcome(result: Binary | Failure) -> _Measured:
    return {**outcome(Verdict("compiled") if isinstance(result, Binary) else Verdict(result.status, result.reason))}
