"""Finds the fewest of a stock winner's flags that earn its gain."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tilegauge.compiler.build import Binary
from tilegauge.compiler.process import run
from tilegauge.core.fewest import fewest
from tilegauge.measure.timing import STEADY_ROUNDS, Timing, until
from tilegauge.measure.verifier import Verdict
from tilegauge.records.schema import TuneRow
from tilegauge.runtime import hostlock
from tilegauge.tuning.budget import OutOfTime
from tilegauge.tuning.deliver import Winner
from tilegauge.tuning.search import Search

_LEVEL = "--iree-opt-level=O"
# In `iree-compile --help`, the lines after a flag's own say what each level makes of it.
_SET_BY_A_LEVEL = re.compile(
    r"^ +(--[\w-]+) .*\n(?: +At optimization.*\n)*? +At optimization level O([1-3]) .* is true", re.M
)
_ENOUGH = 0.85  # of the gain, in logarithms; the rest is within the noise of a short race


def spelled_out(flags: Sequence[str], compiler_help: str) -> list[str]:
    """Replaces an optimization level by the flags that the compiler says it turns on."""
    level = next((flag.removeprefix(_LEVEL) for flag in flags if flag.startswith(_LEVEL)), "0")
    implied = [flag for flag, least in _SET_BY_A_LEVEL.findall(compiler_help) if least <= level]
    return list(dict.fromkeys([*implied, *(flag for flag in flags if not flag.startswith(_LEVEL))]))


def add_needed_flags(row: TuneRow, search: Search, winner: Winner) -> None:
    """Adds nothing unless stock flags have beaten the default, or if the budget ends first."""
    speedup = row.get("speedup")
    if winner.config not in search.stock[1:] or not speedup or speedup <= 1:
        return
    default_flags = search.space.build(search.default).flags
    flags = [flag for flag in search.space.build(winner.config).flags if flag not in default_flags]
    trials = _Trials(search, search.verdicts.get(winner.config, winner.verdict), speedup)
    with search.budget.until(search.budget.deadline), search.budget.stage("finding the fewest flags"):
        if any(flag.startswith(_LEVEL) for flag in flags):
            with hostlock.busy():
                implied = spelled_out(flags, run([search.session.compiler.toolchain.compiler, "--help"], 60).output)
            flags = implied if trials.earn_the_gain(implied) else flags
        row["needed_flags"] = needed = fewest(flags, trials.earn_the_gain)
        row["needed_flags_speedup"] = trials.speedups.get(tuple(needed), trials.speedup)


class _Trials:
    """Builds of some of the winner's flags, each checked and timed in alternation with the winner and the default."""

    def __init__(self, search: Search, winner: Verdict, speedup: float) -> None:
        self._search, self._winner, self.speedup = search, winner, speedup
        self._default = search.verdicts[search.default]
        self._call_s = self._default.call_ns / 1e9
        self.speedups: dict[tuple[str, ...], float] = {}  # over the default, of the flags that earn the gain
        assert winner.binary and self._default.binary
        self._by_code: dict[str, float | None] = {winner.binary.fingerprint: speedup}  # None where it is not earned
        self._by_code[self._default.binary.fingerprint] = None

    def earn_the_gain(self, flags: Sequence[str]) -> bool:
        search = self._search
        default = search.space.build(search.default)
        build = replace(default, flags=(*default.flags, *flags))
        compiled = search.session.executor.compile([build], search.session.settings.timeout_s, search.budget.deadline)
        calls = len(search.verifier.cases) + 3 * STEADY_ROUNDS
        if build not in compiled or calls * self._call_s > search.budget.left_s:
            raise OutOfTime
        if not isinstance(binary := compiled[build], Binary):
            return False
        if binary.fingerprint not in self._by_code:
            verdict = search.verifier.judge(build, binary, search.call_limit_s(self._call_s))
            self._by_code[binary.fingerprint] = self._speedup_if_enough(verdict) if verdict.binary else None
            search.verifier.release_all_but([self._default, self._winner])
            if search.scenario.pace.holds_weights:
                search.session.compiler.discard(binary)
        if speedup := self._by_code[binary.fingerprint]:
            self.speedups[tuple(flags)] = speedup
        return bool(speedup)

    def _speedup_if_enough(self, verdict: Verdict) -> float | None:
        search, verdicts = self._search, (verdict, self._winner, self._default)
        timings: list[Timing] = list(map(search.verifier.timing, verdicts))
        search.verifier.race(timings, until(0, STEADY_ROUNDS), search.session.settings.timeout_s)
        if any(timing.failure for timing in timings):
            return None
        ours, winner, default = timings
        gain, whole_gain = (default.undisturbed_ns / timing.undisturbed_ns for timing in (ours, winner))
        return round(ours.speed_against(default).value, 3) if gain >= max(1, whole_gain) ** _ENOUGH else None
