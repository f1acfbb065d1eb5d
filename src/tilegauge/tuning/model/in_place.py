"""Tries each kernel's finalists in the model, where caches and neighbours differ, and keeps those that help there."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilegauge.measure.stats import quantile
from tilegauge.records.result import Row
from tilegauge.targets.cpu.kernel_space import DEFAULT, Tiles
from tilegauge.tuning.model.kernels import KernelJob
from tilegauge.tuning.model.repair import dropped_row, repaired
from tilegauge.tuning.model.workshop import Candidate, Choice, Workshop

_MOST_ROUNDS = 12
_FEWEST_ROUNDS = 2
_HELPS = 1.02  # times as fast as IREE's own tiles
# Places further down the ranking must be this much faster in the model, for each place, to be believed.
_PER_PLACE = 0.005
_HOPELESS = 2.0  # times the fastest build


def tiles_of(candidate: Candidate, identity: str) -> Tiles:
    return candidate.choices[identity].tiles if identity in candidate.choices else DEFAULT


class Trial:
    """A model's kernels do not disturb each other's tiles, so one build tries one finalist of every kernel."""

    def __init__(self, workshop: Workshop, base: Candidate, jobs: Mapping[str, KernelJob], dropped: list[Row]) -> None:
        self._workshop, self._base, self._jobs, self._dropped = workshop, base, jobs, dropped
        self._times_ns: dict[str, dict[Tiles, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.builds = [base]

    def choices(self, tiles: Mapping[str, Tiles]) -> dict[str, Choice]:
        return {key: self._jobs[key].choice(chosen) for key, chosen in tiles.items() if chosen != DEFAULT}

    def _finalists(self, identity: str) -> list[Tiles]:
        given = tiles_of(self._base, identity)
        return [tiles for tiles in self._jobs[identity].ranking() if tiles not in (given, DEFAULT)] or [given]

    def build(self, places: int, deadline: float) -> None:
        """One build for each of the first places, and one with IREE's own tiles."""
        base, jobs = self._base, self._jobs
        finalists = {identity: self._finalists(identity) for identity in jobs}
        wanted = [
            (f"finalists {place + 1}", {key: found[min(place, len(found) - 1)] for key, found in finalists.items()})
            for place in range(places)
        ]
        wanted.insert(1, ("needed", {key: tiles_of(base, key) for key, job in jobs.items() if job.default_fails}))
        candidates: list[Candidate] = []
        for label, tiles in wanted:
            if all(self.choices(tiles) != other.choices for other in (base, *candidates)):
                candidates.append(Candidate(base.plan, self.choices(tiles), label))
        self._workshop.build(candidates, deadline)
        self.builds += [repaired(self._workshop, candidate, jobs, deadline, self._dropped) for candidate in candidates]

    def measure(self, deadline: float) -> None:
        """Profiles the builds in turns."""
        active = [candidate for candidate in self.builds if candidate.binary]
        for number in range(1, _MOST_ROUNDS + 1):
            started, totals_ns = time.monotonic(), [self._profile(candidate) for candidate in active]
            if number >= _FEWEST_ROUNDS:
                if 2 * time.monotonic() - started > deadline:
                    return
                active = [c for c, total in zip(active, totals_ns, strict=True) if total <= _HOPELESS * min(totals_ns)]
            active.append(active.pop(0))

    def _profile(self, candidate: Candidate) -> float:
        assert candidate.phases
        totals_ns: dict[str, float] = defaultdict(float)
        for row in self._workshop.profile(candidate):
            if kernel := candidate.phases.dispatches.get(row["name"]):
                totals_ns[kernel.identity] += row["total_ns"]
        for identity, total_ns in totals_ns.items():
            self._times_ns[identity][tiles_of(candidate, identity)].append(total_ns)
        return sum(totals_ns.values())

    def _time_ns(self, identity: str, tiles: Tiles) -> float | None:
        times_ns = self._times_ns[identity].get(tiles)
        return quantile(times_ns, 0.25) if times_ns else None

    def gains(self, candidate: Candidate) -> dict[str, float]:
        """For each kernel, how many times as fast it is as with IREE's own tiles."""
        pairs = {key: (self._time_ns(key, DEFAULT), self._time_ns(key, tiles_of(candidate, key))) for key in self._jobs}
        return {identity: before / after for identity, (before, after) in pairs.items() if before and after}

    def winners(self) -> dict[str, Choice]:
        chosen = {}
        for identity, job in self._jobs.items():
            order: Sequence[Tiles] = list(dict.fromkeys([*job.ranking(), *self._times_ns[identity]]))
            tried = [
                (tiles, time_ns) for tiles in order if tiles != DEFAULT and (time_ns := self._time_ns(identity, tiles))
            ]
            if not tried:
                continue
            _, (best, best_ns) = min(enumerate(tried), key=lambda entry: entry[1][1] * (1 + _PER_PLACE * entry[0]))
            if (default_ns := self._time_ns(identity, DEFAULT)) and default_ns < _HELPS * best_ns:
                reason = f"it did not help in the model: {default_ns / best_ns:.2f} times the speed of IREE's own tiles"
                self._dropped.append(dropped_row(job.choice(best), reason))
            else:
                chosen[identity] = best
        return self.choices(chosen)
