"""A build's kernels as problems of their own, and the sharing of time among them."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

from tilegauge.core.cases import Case
from tilegauge.core.digest import digest
from tilegauge.frontends.scenario import Scenario
from tilegauge.frontends.signature import input_values
from tilegauge.ir.dispatch import Dispatch
from tilegauge.ir.lift import Lifted, lift_kernels
from tilegauge.ir.program import Program
from tilegauge.records.result import FAILED, Row
from tilegauge.targets.cpu.kernel_space import DEFAULT, KernelSpace, Tiles, is_tunable
from tilegauge.tuning.model.workshop import Candidate, Choice, Workshop
from tilegauge.tuning.search import Search

_COMPILE_BUDGET_S = 30.0  # sets how long the compile of a candidate may take
_HINTS = 3
_LEAST_SHARE = 0.002  # of the model's time; what a smaller kernel could win, no timing would show
# Even a kernel at the roof has this much to win, since the roof is only what BLAS reached.
_LEAST_HEADROOM = 0.12
_FIRST_WAVE_S = 2.0


def _cases(name: str, program: Program) -> list[Case]:
    return [Case(f"made-up inputs of {name}", tuple(input_values(list(map(str, program.arguments)), ())), None)]


class KernelJob:
    """One kernel, which stands for all that are equal to it."""

    def __init__(self, workshop: Workshop, kernel: Dispatch, lifted: Lifted, flags: Sequence[str], name: str) -> None:
        self._session, self._tell, self._lifted = workshop.session, workshop.tell, lifted
        self.kernel, self.name = kernel, name
        self.space = KernelSpace(self._session.cpu, kernel, lifted.source, flags, lifted.dynamic_size)
        self.spent_s, self.exhausted = 0.0, False
        self._started = False
        program = Program(lifted.source, "main", lifted.arguments, (), None, None)
        identity = digest(lifted.source, [type.spelling for type in lifted.arguments], flags)
        self._scenario = Scenario(program, identity, {}, partial(_cases, f"{name} {identity[:6]}", program))
        self._relatives = self._session.scope("relatives", replace(self._scenario, identity=kernel.shape_class))

    def choice(self, tiles: Tiles) -> Choice:
        return Choice(tiles, self.space.rule(tiles, self.name))

    @cached_property
    def search(self) -> Search:
        session, scope = self._session, self._session.scope("tune", self._scenario)
        if session.settings.fresh:
            session.store.forget(scope)
        search = Search(
            session,
            self._scenario,
            scope,
            _COMPILE_BUDGET_S,
            lambda doing: self._tell(f"{self.name}: {doing}"),
            self.space,
        )
        search.restore(session.store.read(scope).values())
        self.resumed = len(search.trials())
        return search

    @property
    def searched(self) -> bool:
        return "search" in vars(self)

    def _start(self) -> None:
        if not self._started:
            self.search.start()
        self._started = True

    def wave(self, deadline: float, tuned: set[str]) -> None:
        """`tuned` has the kernels of this run, which are all that a fresh one may learn from."""
        started, session = time.monotonic(), self._session
        extents = [extent or self._lifted.dynamic_size for extent in self.kernel.ops[self.kernel.root or 0].extents]

        def distance(record: Row) -> float:
            return sum(abs(math.log(max(1, a) / max(1, b))) for a, b in zip(extents, record["extents"], strict=False))

        records = session.store.read(self._relatives)
        known = [record for identity, record in records.items() if identity in tuned or not session.settings.fresh]
        self.space.hint([record["knobs"] for record in sorted(known, key=distance)[:_HINTS]])
        self._start()
        # Where IREE's own tiles fail, nothing says what the answer is.
        self.exhausted = self.default_fails or not self.search.wave(deadline, deadline)
        if best := self.ranking()[:1]:
            session.store.write(self._relatives, self.kernel.identity, {"extents": extents, "knobs": best[0].knobs()})
            tuned.add(self.kernel.identity)
        self.spent_s += time.monotonic() - started

    @property
    def default_fails(self) -> bool:
        verdict = self.search.verdicts.get(DEFAULT) if self.searched else None
        return bool(verdict and not verdict.binary)

    def ranking(self) -> list[Tiles]:
        return (
            [config for config in self.search.ratings.ranking() if isinstance(config, Tiles)] if self.searched else []
        )

    def gain(self, incumbent: Tiles) -> float:
        """How many times as fast the best is, alone."""
        rated = self.search.ratings.of if self.searched else {}
        return rated[incumbent].time_ns / rated[self.ranking()[0]].time_ns if incumbent in rated else 1.0

    def fault(self, tiles: Tiles) -> str | None:
        """Why these tiles fail when the kernel stands alone, if they do."""
        self._start()
        verdict = self.search.check(tiles)
        return f"{verdict.status}: {verdict.reason}" if verdict and verdict.status in FAILED else None


def kernel_jobs(workshop: Workshop, candidate: Candidate) -> dict[str, KernelJob]:
    """By identity, for each kernel that can be lifted and tiled."""
    assert candidate.phases
    shapes = [type.shape for type in workshop.scenario.program.arguments]
    lifted = lift_kernels(candidate.phases.phases["flow"].read_text(), workshop.scenario.program.function, shapes)
    jobs: dict[str, KernelJob] = {}
    for kernel in candidate.phases.dispatches.values():
        if kernel.identity not in jobs and kernel.name in lifted and is_tunable(kernel):
            name = re.sub(r"[^A-Za-z0-9_]", "_", f"dispatch_{kernel.name.partition('_dispatch_')[2]}")[:80]
            name += f"_{len(jobs)}" * any(job.name == name for job in jobs.values())
            jobs[kernel.identity] = KernelJob(
                workshop, kernel, lifted[kernel.name], workshop.flags(candidate.plan), name
            )
    return jobs


def first_guesses(jobs: Mapping[str, KernelJob]) -> dict[str, Choice]:
    guesses = {identity: job.space.first_guess() for identity, job in jobs.items()}
    return {identity: jobs[identity].choice(tiles) for identity, tiles in guesses.items() if tiles != DEFAULT}


def faults(workshop: Workshop, jobs: Mapping[str, KernelJob], choices: Mapping[str, Choice]) -> dict[str, str]:
    """The choices that fail even when their kernel stands alone, with the reasons."""
    session = workshop.session
    builds = [jobs[key].space.build(tiles) for key, choice in choices.items() for tiles in (DEFAULT, choice.tiles)]
    session.executor.compile(builds, session.settings.timeout_s)  # in batches; each job then finds its own cached
    return {key: reason for key, choice in choices.items() if (reason := jobs[key].fault(choice.tiles))}


def share_out(jobs: Mapping[str, KernelJob], base: Candidate, profile: Sequence[Row], deadline: float) -> bool:
    """Gives each wave to the kernel with the most to win for the time that it has had. False if none got one."""
    assert base.phases
    times_ns, floors_ns = dict.fromkeys(jobs, 0.0), dict.fromkeys(jobs, 0.0)
    for row in profile:
        if (kernel := base.phases.dispatches.get(row["name"])) and kernel.identity in jobs:
            times_ns[kernel.identity] += row["total_ns"]
            floors_ns[kernel.identity] += row["total_ns"] * row.get("roof_percent", 0) / 100
    whole_ns = sum(row["total_ns"] for row in profile)
    hot = [identity for identity, time_ns in times_ns.items() if time_ns > _LEAST_SHARE * whole_ns]
    for identity in hot:
        jobs[identity].search  # noqa: B018  # brings back the trials of earlier runs

    def promise(identity: str) -> float:
        job, choice = jobs[identity], base.choices.get(identity)
        time_ns = times_ns[identity] / job.gain(choice.tiles if choice else DEFAULT)
        return max(time_ns - floors_ns[identity], _LEAST_HEADROOM * time_ns) / (_FIRST_WAVE_S + job.spent_s)

    tuned: set[str] = set()
    while time.monotonic() < deadline and (waiting := [identity for identity in hot if not jobs[identity].exhausted]):
        jobs[max(waiting, key=promise)].wave(deadline, tuned)
    return bool(tuned)
