"""One model's budget, from the race of plans to the folder that is delivered."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilegauge.compiler.build import Failure
from tilegauge.core.units import format_ns
from tilegauge.frontends.scenario import Scenario
from tilegauge.measure.rows import outcome, problem_fields
from tilegauge.measure.verifier import Verdict
from tilegauge.records.result import Row
from tilegauge.tuning.deliver import NO_GAIN
from tilegauge.tuning.model.finish import deliver, timing_s
from tilegauge.tuning.model.in_place import Trial
from tilegauge.tuning.model.kernels import share_out
from tilegauge.tuning.model.race import Race
from tilegauge.tuning.model.repair import repaired
from tilegauge.tuning.model.workshop import Candidate, Workshop
from tilegauge.tuning.session import Session

SPENT = "seconds spent"  # a record of the store, beside the trials
_WINNERS = "the winners in place"
_RACE_SHARE = 0.45  # of the budget, at most
_IN_PLACE_SHARE = 0.3  # of what the race leaves
_MOST_PLACES = 5
_PROFILING_SHARE, _LONGEST_PROFILING_S = 0.06, 40.0


@dataclass(frozen=True)
class _Schedule:
    build_s: float
    profiling_s: float
    places: int  # of each kernel's ranking, that are tried in the model
    in_place: float  # when the search of the kernels ends, by the monotonic clock
    last_build: float  # when the winners are built


class ModelJob:
    def __init__(
        self,
        session: Session,
        scenario: Scenario,
        started: float,
        budget_s: float,
        tell: Callable[[str], None],
    ) -> None:
        self._session, self._scenario = session, scenario
        self._started, self._budget_s, self._listener = started, budget_s, tell
        self._scope = session.scope("tune model", scenario)
        if session.settings.fresh:
            session.store.forget(self._scope)
        self._records = session.store.read(self._scope)
        self._before_s = self._records.get(SPENT, {"seconds": 0.0})["seconds"]
        self._saved = started
        self._race: Race | None = None
        self._gains: dict[str, float] = {}

    def _tell(self, activity: str) -> None:
        if time.monotonic() - self._saved > 1:
            self._save_time()
        if (race := self._race) and (best := race.best) and (time_ns := race.time_ns(best)) < math.inf:
            activity += f"; best so far {format_ns(time_ns)}"
            if (default_ns := race.time_ns(race.default)) < math.inf:
                activity += f", {default_ns / time_ns:.2f}x the default"
        self._listener(activity)

    def _save_time(self) -> None:
        # What a rerun spends on getting back to where it was is not counted past the budget.
        self._saved = time.monotonic()
        spent_s = min(self._before_s + self._saved - self._started, max(self._before_s, self._budget_s))
        self._session.store.write(self._scope, SPENT, {"seconds": spent_s})

    def run(self, name: str, folder: Path | None) -> Iterator[Row]:
        """Yields the model's row. After Ctrl-C that is the best so far, and the interrupt is raised again."""
        row = problem_fields(name, self._scenario) | {"config": "default", "candidates": 0} | NO_GAIN
        row["budget_s"] = self._budget_s
        with self._session.cache.scratch():
            workshop = Workshop(self._session, self._scenario, self._tell)
            if isinstance(module := workshop.look(), Failure):
                yield row | outcome(Verdict(module.status, module.reason))
                return
            race = self._race = Race(workshop, self._scope, self._records)
            end, interrupted = self._started + self._budget_s - self._before_s, False
            try:
                convolves = "linalg.conv_" in module or "linalg.depthwise_conv_" in module
                race.run(convolves, end - (1 - _RACE_SHARE) * self._budget_s, end - timing_s(race, self._budget_s))
                tuned = self._tune(workshop, race, end) or race.best
                row |= deliver(
                    workshop, race, tuned, self._gains, folder, self._started + 0.99 * self._budget_s, self._budget_s
                )
                self._before_s = max(self._before_s, self._budget_s)
                self._save_time()
            except KeyboardInterrupt:
                if not race.best:
                    raise
                self._tell("delivering the best so far; Ctrl-C again gives up")
                row |= deliver(workshop, race, race.best, {}, folder, 0, self._budget_s)
                interrupted = True
        yield row | self._counts(race) | {"elapsed_s": round(time.monotonic() - self._started, 2)}
        if interrupted:
            raise KeyboardInterrupt

    def _counts(self, race: Race) -> Row:
        searched = [job for jobs in race.jobs.values() for job in jobs.values() if job.searched]
        return {
            "candidates": len(race.trials) + sum(len(job.search.trials()) for job in searched),
            "resumed_candidates": race.resumed + sum(job.resumed for job in searched),
            "trials": [
                {key: t[key] for key in ("config", "status", "reason", "rated_ns")} for t in race.trials.values()
            ],
        }

    def _schedule(self, workshop: Workshop, race: Race, compile_s: float, end: float) -> _Schedule:
        """Backwards from the end."""
        build_s = 1.15 * compile_s + workshop.check_s
        profiling_s = min(_PROFILING_SHARE * self._budget_s, _LONGEST_PROFILING_S)
        last_build = end - timing_s(race, self._budget_s) - 1.3 * build_s
        waves = max(1, int(_IN_PLACE_SHARE * (last_build - time.monotonic()) / build_s))
        places = max(1, min(_MOST_PLACES, waves * workshop.jobs - 1))
        in_place = last_build - profiling_s - math.ceil((places + 1) / workshop.jobs) * build_s
        return _Schedule(build_s, profiling_s, places, in_place, last_build)

    def _tune(self, workshop: Workshop, race: Race, end: float) -> Candidate | None:
        """The build with the best tiles, if there is a plan whose kernels take any, and time to find them."""
        if not (base := race.best_to_tune) or not base.phases:
            return None
        jobs, dropped = race.jobs[base.plan], race.dropped.setdefault(base.plan, [])
        schedule = self._schedule(workshop, race, base.phases.compile_s, end)
        earlier = self._records.get(_WINNERS, {})
        earlier = earlier if earlier.get("plan") == base.plan.knobs() else {}
        # A run that was stopped may have left trials that were never tried in place.
        worth_it = time.monotonic() < schedule.in_place or (race.resumed and not earlier)
        profile = self._profile(workshop, base) if worth_it else []
        trial = Trial(workshop, base, jobs, dropped)
        if is_new := bool(profile) and (share_out(jobs, base, profile, schedule.in_place) or not earlier):
            now, profiling_s = time.monotonic(), schedule.profiling_s
            trial.build(schedule.places, max(schedule.last_build - profiling_s / 3, now + 2 * schedule.build_s))
            trial.measure(min(schedule.last_build, time.monotonic() + 1.5 * profiling_s))
            choices = trial.winners()
        elif earlier:
            tiles = {key: jobs[key].space.restore(knobs) for key, knobs in earlier["tiles"].items() if key in jobs}
            choices, dropped[:] = trial.choices(tiles), earlier["dropped"]
        else:
            return None

        tuned = next((build for build in trial.builds if build.choices == choices and build.binary), None)
        for candidate in trial.builds[1:]:
            race.record(candidate)
            if candidate is not tuned:
                workshop.discard(candidate)
        if not tuned:
            workshop.build([tuned := Candidate(base.plan, choices, "winners")], math.inf)
            tuned = repaired(workshop, tuned, jobs, max(end, time.monotonic() + 2 * schedule.build_s), dropped)
        if tuned is not base:
            race.enter([tuned], math.inf)
        if not tuned.binary:
            return None
        self._gains = trial.gains(tuned) if is_new else earlier["gains"]
        knobs = {key: choice.tiles.knobs() for key, choice in tuned.choices.items()}
        record = {"plan": base.plan.knobs(), "tiles": knobs, "dropped": dropped, "gains": self._gains}
        self._session.store.write(self._scope, _WINNERS, record)
        return tuned

    def _profile(self, workshop: Workshop, base: Candidate) -> Sequence[Row]:
        return workshop.profile(base)
