"""The search and its statistics, on made-up timings."""

import itertools
import math
import random
import time

import pytest

from kernels.test_rewrites import AVX2
from tilegauge import Matmul
from tilegauge.measure.stats import estimate
from tilegauge.measure.timing import Timing, alternate, knockout, until_steady
from tilegauge.runtime.backend import Burst
from tilegauge.targets.cpu.space import CpuSpace
from tilegauge.tuning.nearby import propose
from tilegauge.tuning.ratings import Rating, Ratings

pytestmark = pytest.mark.fast


@pytest.fixture
def short_timings():
    """Made-up timings cost nothing, so they run under the product's own limits."""


def race(subjects, rule):
    """Each subject is a function from the number of the burst to a time."""

    def time_burst(timing):
        number = next(numbers)
        return Burst([round(timing.executable(number)) for _ in range(5)], 0)

    timings, numbers = [Timing(subject, 0) for subject in subjects], itertools.count(1)
    alternate(timings, time_burst, rule)
    return timings


def test_timing_stops_once_it_is_steady():
    noise = random.Random(0)
    calm, noisy = race([lambda _: noise.gauss(1e6, 5e3), lambda _: noise.uniform(0.2e6, 1.8e6)], until_steady())
    assert calm.steady and len(calm.bursts) == 6
    assert not noisy.steady and 40 <= len(noisy.bursts) <= 60


def test_alternation_cancels_drift():
    fast, slow = race([lambda burst: 1e6 * 1.02**burst, lambda burst: 1.3e6 * 1.02**burst], until_steady())
    ratio = fast.speed_against(slow)
    assert ratio.low <= 1.3 <= ratio.high and ratio.high - ratio.low < 0.06


def test_clear_losers_leave_a_race_early():
    rule = knockout((2, 1.5, 1.2, 1.2), time.monotonic() + 600)
    timings = race([lambda _, ns=ns: ns for ns in (100, 110, 140, 500)], rule)
    assert [len(timing.bursts) for timing in timings] == [5, 5, 3, 1]


@pytest.mark.parametrize("count", [6, 10, 30])
def test_the_interval_covers_the_median_19_times_in_20(count):
    noise = random.Random(count)
    estimates = [estimate([noise.lognormvariate(0, 1) for _ in range(count)]) for _ in range(2000)]
    assert 0.945 <= sum(estimate.low <= 1 <= estimate.high for estimate in estimates) / 2000 < 0.9995


def test_ratings_hold_across_a_slowdown():
    ratings = Ratings()
    ratings.update({"old": Rating(100, 5), "poor": Rating(120, 5)})
    ratings.update({"old": Rating(200, 5), "new": Rating(180, 5)})
    assert ratings.ranking() == ["new", "old", "poor"] and ratings.of["new"].time_ns == pytest.approx(90)


def test_the_search_walks_from_the_seeds_to_an_optimum_that_none_of_them_is():
    space = CpuSpace(AVX2, Matmul(m=768, n=1024, k=512).scenario().program)

    def cost(config):
        distance = abs(math.log2(config.unroll / 8)) + abs(math.log2(config.workgroup_columns / 256))
        return 1 + 0.1 * distance + 0.3 * (config.layout != "plain")

    times = {}
    for _ in range(8):
        wave = propose(space, times, times, 10)
        assert len(set(wave)) == (10 if times else len(space.seeds())) and not set(wave) & set(times)
        assert times or wave[: len(space.seeds())] == space.seeds()
        times |= {config: cost(config) for config in wave}
    assert min(map(cost, space.seeds())) > 1.25 and min(times.values()) < 1.11


def test_the_search_ends_when_the_space_does():
    space = CpuSpace(AVX2, Matmul(m=2, n=2, k=2).scenario().program)
    times = {}
    while wave := propose(space, times, times, 10):
        times |= dict.fromkeys(wave, 1.0)
        assert len(times) < 500
    assert set(space.seeds()) <= set(times)
