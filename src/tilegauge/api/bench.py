"""Compiles, verifies and times kernels."""

import math
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Literal, Self, Unpack, cast

from tilegauge.api.options import BenchOptions, Listener, refuse_unknown, report_progress
from tilegauge.api.side_by_side import side_by_side
from tilegauge.compiler.build import Binary, Build, Failure, Outcomes
from tilegauge.compiler.compiler import BATCH_SIZE
from tilegauge.compiler.recipe import FLAGS_FILE, write_recipe
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.flags import read_flags
from tilegauge.core.settings import Settings
from tilegauge.frontends.ops.generated import Generated
from tilegauge.frontends.problems import Problem, Problems, gather
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import add_default, add_peer, outcome, problem_fields, unprepared_row, with_rates
from tilegauge.measure.timing import until_steady
from tilegauge.measure.verifier import Verdict, Verifier
from tilegauge.records.result import Result
from tilegauge.records.schema import BenchRow
from tilegauge.runtime.commands import program, run_flags
from tilegauge.targets.plans import if_in_force
from tilegauge.targets.space import Config, Space, walk
from tilegauge.tuning.cluster_session import open_sessions
from tilegauge.tuning.device_rows import device_fields
from tilegauge.tuning.named_configs import config_named
from tilegauge.tuning.session import Session, open_session

# One more at a time would leave the other compile jobs idle; and no wave should take long to interrupt.
_MOST_AT_ONCE = 64
_MOST_REPEATS = 32  # binaries in a row that have been seen before; a space may have endless names for one


def bench(
    problems: Problems,
    *,
    configs: int | Literal["default"] = "default",
    config: str | Sequence[str] | None = None,
    compile_only: bool = False,
    causes: bool = False,
    filter: str | None = None,
    on_progress: Listener | None = None,
    **options: Unpack[BenchOptions],
) -> Result[BenchRow]:
    """Gives a row for each problem in the compiler's own configuration, or in each of `configs` distinct ones.

    `config` names one or more instead, as results print them. With `causes`, a row says why its kernels are slow.
    `problems` are Matmul, Conv2d or Mlir objects, or paths of .csv and .mlir files. `options` are `threads`,
    `compile_jobs`, `target`, `arch`, `compile_flags`, `peer`, `cold`, `timeout`, `fresh`, `cache_dir`, `python`,
    `iree_bin_dir`, `launches`, `cluster`, `precision` and `no_triton`. Raises TilegaugeError on bad input, and
    Interrupted, which holds the finished rows, on Ctrl-C.
    """
    refuse_unknown("bench", options, BenchOptions)
    with swept(problems, configs, config, compile_only, causes, filter, options, on_progress) as result:
        return result


@contextmanager
def swept(
    problems: Problems,
    configs: int | str,
    config: str | Sequence[str] | None,
    compile_only: bool,
    causes: bool,
    filter: str | None,
    options: BenchOptions,
    on_progress: Listener | None,
) -> Iterator[Result[BenchRow]]:
    """Yields the result of `bench`. Until the block has saved it, the same sweep is resumed and not run afresh."""
    settings, chosen = Settings.of(options), _Chosen.of(configs, config)
    gathered = gather(problems, filter, settings, runs=not compile_only)
    sweep = _Sweep(chosen, compile_only, causes, len(gathered), on_progress)
    # A second session compiles while the first has the device.
    with open_sessions(settings, not compile_only, per_device=2, most=len(gathered)) as sessions:
        rows = sweep.rows(sessions, gathered)
        result = sessions[0].collect("bench", rows, configs=configs, compile_only=compile_only)
    with closing(sessions[0].store) as store:
        try:
            yield result
        except BrokenPipeError:  # the reader has seen all that it wanted
            store.forget(*sweep.scopes)
            raise
        store.forget(*sweep.scopes)


def commands(
    problems: Problems,
    configs: int | str,
    texts: Sequence[str],
    compile_only: bool,
    filter: str | None,
    options: BenchOptions,
) -> Iterator[str]:
    """Yields shell lines that build and time each configuration with IREE's tools, and writes the files they name."""
    settings, chosen = Settings.of(options), _Chosen.of(configs, texts)
    gathered = gather(problems, filter, settings, runs=False)
    with open_session(settings, runs=False) as session:
        for problem in gathered:
            scenario = session.scenario(problem, runs=not compile_only, as_kernel=True)
            if isinstance(scenario, Failure):
                raise TilegaugeError(f"{problem.name}: {scenario.reason}")
            space = session.space(scenario)
            for config in islice(chosen.among(session, space, problem.name), chosen.count):
                build = space.build(config)
                folder = settings.cache / "recipes" / session.compiler.key(build)[:12]
                linked = session.compiler.triton.linked([build], settings.timeout_s)[build]
                if isinstance(linked, Failure):
                    yield f"# {problem.name!r}: {config}: {linked.reason}"
                    continue
                source = write_recipe(linked, folder)[1:]
                flags = read_flags(folder / FLAGS_FILE)
                steps = [["cd", str(folder)], [program("iree-compile", settings), *flags, *source]]
                if not compile_only:
                    inputs = [f"--input={type.spelling}=1" for type in scenario.program.arguments]
                    if build.launches > 1:
                        inputs.append(f"--batch_size={build.launches}")
                    tool = program("iree-benchmark-module", settings)
                    steps.append([tool, *run_flags(build.function, settings), *inputs])
                yield f"# {problem.name!r}: {config}"
                yield f"({' && '.join(map(shlex.join, steps))})"


@dataclass(frozen=True)
class _Chosen:
    """Which configurations each problem gets: those that `texts` name, or else the first `count` distinct ones."""

    count: int
    texts: Sequence[str] = ()

    @classmethod
    def of(cls, configs: int | str, config: str | Sequence[str] | None) -> Self:
        if texts := [config] if isinstance(config, str) else config:
            if configs != "default":
                raise TilegaugeError("config and configs both choose the configurations; leave one out")
            return cls(len(texts), texts)
        if configs == "default":
            return cls(1)
        if not isinstance(configs, int) or configs < 1:
            raise TilegaugeError(f"configs must be `default` or a number from 1 up, not {configs!r}")
        return cls(configs)

    def among(self, session: Session, space: Space, problem: str) -> Iterator[Config]:
        return iter([config_named(session, space, text, problem) for text in self.texts]) if self.texts else walk(space)


def _wave_size(session: Session) -> int:
    return min(session.settings.compile_jobs * BATCH_SIZE, _MOST_AT_ONCE)


@dataclass
class _Sweep:
    """One run of `bench`, which all its sessions share."""

    chosen: _Chosen
    compile_only: bool
    causes: bool
    problems: int
    listener: Listener | None
    problems_done: int = 0
    share_done: float = 0.0  # of the problem at hand
    scopes: list[str] = field(default_factory=list)  # in the trial store

    def rows(self, sessions: Sequence[Session], problems: Sequence[Problem]) -> Iterator[BenchRow]:
        # Small problems fill one wave of compiles between them, but leave some for the other sessions.
        together = max(1, min(_wave_size(sessions[0]) // self.chosen.count, math.ceil(len(problems) / len(sessions))))
        groups = [problems[start : start + together] for start in range(0, len(problems), together)]
        pairs = list(zip(groups, [*groups[1:], ()], strict=True))
        return side_by_side(sessions, pairs, lambda session, pair: self._group(session, *pair))

    def _report(self, name: str, activity: str) -> None:
        report_progress(self.listener, name, activity, self.problems_done + self.share_done, self.problems)

    def _compile(self, session: Session, name: str, builds: Sequence[Build]) -> Outcomes:
        return session.compile_all(builds, partial(self._report, name, "compiling"))

    def _first_wave(self, session: Session, group: Iterable[tuple[Problem, Scenario | Failure]]) -> list[Build]:
        most, builds = min(self.chosen.count, _wave_size(session)), list[Build]()
        for problem, scenario in group:
            if isinstance(scenario, Scenario):
                space = session.space(scenario)
                builds += map(space.build, islice(self.chosen.among(session, space, problem.name), most))
        return builds

    def _group(self, session: Session, problems: Sequence[Problem], upcoming: Sequence[Problem]) -> Iterator[BenchRow]:
        group = [(problem, session.scenario(problem, not self.compile_only, as_kernel=True)) for problem in problems]
        compiled = self._compile(session, problems[0].name, self._first_wave(session, group))
        if ahead := session.executor.ahead:
            generated = ((one, session.scenario(one, as_kernel=True)) for one in upcoming if isinstance(one, Generated))
            ahead.start(self._first_wave(session, generated), session.settings.timeout_s, math.inf)
        for problem, scenario in group:
            if isinstance(scenario, Failure):
                yield unprepared_row(problem, scenario)
            else:
                yield from map(with_rates, self._problem(session, problem.name, scenario, compiled))
            self.problems_done, self.share_done = self.problems_done + 1, 0.0

    def _waves(self, session: Session, name: str, space: Space, compiled: Outcomes) -> Iterator[dict[Config, Build]]:
        """Compiles configurations a wave at a time, until enough of them have given distinct binaries."""
        configs, fingerprints, left = self.chosen.among(session, space, name), set(), self.chosen.count

        def next_wave() -> dict[Config, Build]:
            return {config: space.build(config) for config in islice(configs, min(left, _wave_size(session)))}

        wave, repeats = next_wave(), 0
        while wave and repeats < _MOST_REPEATS:
            compiled |= self._compile(session, name, [build for build in wave.values() if build not in compiled])
            distinct = {}
            for config, build in wave.items():
                binary = compiled[build] = if_in_force(space, config, compiled[build])
                if isinstance(binary, Binary) and not self.chosen.texts:
                    if binary.fingerprint in fingerprints:
                        continue
                    fingerprints.add(binary.fingerprint)
                distinct[config] = build
            left -= len(distinct)
            repeats = 0 if distinct else repeats + len(wave)
            if (wave := next_wave()) and (ahead := session.executor.ahead):
                ahead.start(list(wave.values()), session.settings.timeout_s, math.inf)
            yield distinct
            self.share_done = 1 - left / self.chosen.count

    def _problem(self, session: Session, name: str, scenario: Scenario, compiled: Outcomes) -> Iterator[BenchRow]:
        settings, space, start = session.settings, session.space(scenario), problem_fields(name, scenario)
        scope = session.scope(
            "bench", scenario, name, settings.peer, settings.timeout_s, self.compile_only, self.causes
        )
        self.scopes.append(scope)
        stored = {} if settings.fresh else session.store.read(scope)
        verifier = session.executor.verifier(scenario)
        default: Verdict | None = None
        for wave in self._waves(session, name, space, compiled):
            rows: dict[Build, BenchRow] = {}
            for config, build in wave.items():
                if record := stored.get(session.compiler.key(build)):
                    yield {**start, **cast(BenchRow, record), "resumed": True}
                else:
                    rows[build] = {**start, "config": str(config), "knobs": config.knobs()}
            if self.compile_only:
                for build, row in rows.items():
                    row.update(outcome(Verdict.of_compile(compiled[build])))
            elif rows:
                stock = space.build(space.stock()[0])
                if default is None:
                    if stock not in compiled:
                        compiled |= self._compile(session, name, [stock])
                    self._report(name, "verifying")
                    default = verifier.judge(stock, compiled[stock], settings.timeout_s, is_default=True)
                verdicts = [
                    default if build == stock else verifier.judge(build, compiled[build], settings.timeout_s)
                    for build in rows
                ]
                self._report(name, "timing")
                self._time(session, verifier, list(rows.values()), verdicts, default)
            for build, row in rows.items():
                row.update(device_fields(session, scenario, compiled[build], row))
                if self.causes and isinstance(compiled[build], Binary):
                    from tilegauge.api.profiling.causes import add_bench_causes  # its decoders are slow to import

                    add_bench_causes(row, session, scenario, build)
                session.store.write(scope, session.compiler.key(build), dict(row))
            yield from rows.values()

    def _time(
        self, session: Session, verifier: Verifier, rows: list[BenchRow], verdicts: list[Verdict], default: Verdict
    ) -> None:
        """Times one wave, and fills in its rows. The default is timed in each, so that speed-ups hold across waves."""
        timings = [verifier.timing(verdict) if verdict.binary else None for verdict in verdicts]
        passed = [timing for timing in timings if timing]
        base = next((timing for timing in passed if timing.executable == default.binary), None)
        if passed and default.binary and not base:
            base = verifier.timing(default)
        peer = verifier.peer_timing() if passed else None
        references = [timing for timing in (base, peer) if timing]
        entrants = list(dict.fromkeys([*passed, *references]))
        verifier.race(entrants, until_steady(references), session.settings.timeout_s, with_reference=True)
        verifier.release_all_but([default])
        for row, verdict, timing in zip(rows, verdicts, timings, strict=True):
            row.update(outcome(verdict, timing))
            row.update(session.executor.provenance())
            if verifier.checked_against:
                row["checked_against"] = verifier.checked_against
            if timing and not timing.failure:
                add_peer(row, timing, peer)
                if (self.chosen.count > 1 or self.chosen.texts) and base and not base.failure:
                    add_default(row, timing, base)
