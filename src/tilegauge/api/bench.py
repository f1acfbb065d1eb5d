"""Compiles, verifies and times kernels."""

from __future__ import annotations

import itertools
import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Unpack

from tilegauge.api.lanes import in_lanes
from tilegauge.api.options import BenchOptions, refuse_unknown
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
from tilegauge.records.result import Result, Row
from tilegauge.records.rows import BenchRow
from tilegauge.runtime.commands import program, run_flags
from tilegauge.targets.space import Config, walk
from tilegauge.tuning.cluster_session import open_sessions
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.session import Session, open_session

# One more at a time would leave the other compile jobs idle; and no wave should take long to interrupt.
_MOST_AT_ONCE = 64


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
        return sessions[0].collect("bench", rows, configs=configs, compile_only=compile_only)  # type: ignore[arg-type]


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
) -> Iterator[Row]:
    """Finished rows wait in the store until the whole sweep is done, so only an interrupted one is resumed."""
    # Small problems fill one wave of compiles between them, but leave some for the other lanes.
    together = max(1, min(_wave(sessions[0]) // count, math.ceil(len(problems) / len(sessions))))
    groups = [problems[start : start + together] for start in range(0, len(problems), together)]
    yield from in_lanes(
        sessions, groups, lambda session, group: _Sweep(session, count, compile_only, tally).rows(group)
    )
    for scope in tally.scopes:
        sessions[0].store.forget(scope)


class _Sweep:
    def __init__(self, session: Session, count: int, compile_only: bool, tally: _Tally) -> None:
        self._session, self._count, self._compile_only, self._tally = session, count, compile_only, tally
        self._wave, self._part = _wave(session), 0.0

    def _tell(self, name: str, activity: str) -> None:
        if self._tally.listener:
            self._tally.listener(Progress(name, activity, self._tally.done + self._part, self._tally.total))

    def _compile(self, name: str, builds: Sequence[Build]) -> dict[Build, Binary | Failure]:
        session = self._session
        return session.executor.compile(
            builds, session.settings.timeout_s, on_poll=lambda: self._tell(name, "compiling")
        )

    def rows(self, problems: Sequence[Problem]) -> Iterator[Row]:
        session = self._session
        group = [(problem, session.kernel_scenario(problem, not self._compile_only)) for problem in problems]
        spaces = [session.space(scenario) for _, scenario in group if isinstance(scenario, Scenario)]
        first = [s.build(config) for s in spaces for config in itertools.islice(walk(s), min(self._count, self._wave))]
        compiled = self._compile(problems[0].name, first)
        for problem, scenario in group:
            if isinstance(scenario, Failure):
                yield unprepared_row(problem, scenario)  # type: ignore[misc]
            else:
                fields = problem_fields(problem.name, scenario)
                yield from (with_rates(fields | row) for row in self._problem(problem.name, scenario, compiled))  # type: ignore[type-var]
            self._tally.done, self._part = self._tally.done + 1, 0.0

    def _problem(self, name: str, scenario: Scenario, compiled: dict[Build, Binary | Failure]) -> Iterator[Row]:
        session, settings = self._session, self._session.settings
        space = session.space(scenario)
        scope = session.scope("bench", scenario, name, settings.peer, settings.timeout_s, self._compile_only)
        self._tally.scopes.append(scope)
        stored = {} if settings.fresh else session.store.read(scope)
        verifier = session.executor.verifier(scenario)
        configs, seen, left = walk(space), set(), self._count
        default: Verdict | None = None
        while left and (
            wave := {config: space.build(config) for config in itertools.islice(configs, min(left, self._wave))}
        ):
            compiled |= self._compile(name, [build for build in wave.values() if build not in compiled])
            fresh: dict[Config, Build] = {}
            for config, build in wave.items():
                binary = compiled[build]
                if isinstance(binary, Binary) and binary.fingerprint in seen:
                    continue
                seen.add(binary.fingerprint if isinstance(binary, Binary) else None)
                left -= 1
                if record := stored.get(session.compiler.key(build)):
                    yield record | {"resumed": True}
                else:
                    fresh[config] = build
            if fresh and not default and not self._compile_only:
                self._tell(name, "verifying")
                build = space.build(space.stock()[0])
                default = verifier.judge(build, compiled[build], settings.timeout_s, is_default=True)
            rows = self._measure(name, verifier, fresh, compiled, default)
            for config, row in rows.items():
                row |= device_fields(session, scenario, verifier, compiled[fresh[config]], row)  # type: ignore[arg-type]
                session.store.write(scope, session.compiler.key(fresh[config]), row)
            self._part += len(wave) / self._count * (left > 0)
            yield from rows.values()

    def _measure(
        self,
        name: str,
        verifier: Verifier,
        builds: dict[Config, Build],
        compiled: dict[Build, Binary | Failure],
        default: Verdict | None,
    ) -> dict[Config, Row]:
        """The default takes its turns in every wave, so that speed-ups hold across the waves."""
        settings = self._session.settings
        labels = {config: {"config": str(config), "knobs": config.knobs()} for config in builds}
        if default is None or not builds:
            results = {config: compiled[build] for config, build in builds.items()}
            return {
                config: labels[config]
                | outcome(Verdict("compiled") if isinstance(result, Binary) else Verdict(result.status, result.reason))
                for config, result in results.items()
            }
        verdicts = {
            config: default
            if config.layout == "default"
            else verifier.judge(build, compiled[build], settings.timeout_s)
            for config, build in builds.items()
        }
        timings = {config: verifier.timing(verdict) for config, verdict in verdicts.items() if verdict.binary}
        base = next((timing for timing in timings.values() if timing.executable == default.binary), None)
        if timings and default.binary and not base:
            base = verifier.timing(default)
        peer = verifier.peer_timing() if timings else None
        references = [timing for timing in (base, peer) if timing]
        self._tell(name, "timing")
        entrants = list(dict.fromkeys([*timings.values(), *references]))
        verifier.race(entrants, until_steady(references), settings.timeout_s, with_reference=True)
        verifier.release_all_but([default])

        rows = {}
        for config, verdict in verdicts.items():
            rows[config] = labels[config] | outcome(verdict, timing := timings.get(config))
            rows[config] |= self._session.executor.provenance()
            if timing and not timing.failure:
                rows[config] |= peer_fields(timing, peer)
                if self._count > 1 and base and not base.failure:
                    rows[config] |= ratio_fields("speedup", timing.speed_against(base))
        return rows
