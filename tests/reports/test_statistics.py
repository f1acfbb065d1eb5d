"""The intervals, on simulated machines whose true ratios are known."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilegauge
from reports import made
from tilegauge.core.units import parse_share
from tilegauge.measure.change import paired_change, regressed, settled, typical_times, verdict
from tilegauge.measure.rows import add_default
from tilegauge.measure.stats import Estimate, estimate, fewest_for
from tilegauge.measure.timing import Series
from tilegauge.runtime.backend import Burst

pytestmark = pytest.mark.fast


def rounds(rng, count, ratio):
    """The machine drifts for both sides, and each process falls into a slow state and stays there for a while."""
    drift, slow, times = 1.0, [False, False], ([], [])
    for _ in range(count):
        drift *= math.exp(rng.gauss(0, 0.03))
        for side, work in enumerate((1, ratio)):
            slow[side] ^= rng.random() < (0.3 if slow[side] else 0.1)
            times[side].append(work * drift * (1.5 if slow[side] else 1) * math.exp(rng.gauss(0, 0.03)))
    return times


def test_alternation_is_rarely_fooled_and_catches_ten_percent():
    rng = random.Random(0)
    same, slower = ([paired_change(*rounds(rng, 200, ratio), 0.05).ratio for _ in range(100)] for ratio in (1, 1.1))
    assert sum(regressed(ratio, 0) for ratio in same) <= 2
    assert sum(regressed(ratio, 0.05) for ratio in slower) >= 95
    assert sum(ratio.low <= 1.1 <= ratio.high for ratio in slower) >= 95


def test_a_ratio_is_that_of_the_times_beside_it():
    a_ns, b_ns = rounds(random.Random(2), 30, 3.0)
    a_ns[4] *= 100  # a stall
    before, after = typical_times(a_ns, b_ns)
    assert paired_change(a_ns, b_ns, 0.05).ratio.value == after / before == pytest.approx(3, rel=0.1)
    assert min(a_ns) < before < sorted(a_ns)[-2]

    # The default is timed for longer than a candidate that is soon steady, and meanwhile the machine slows down.
    ours = Series(bursts=[Burst([ns] * 3, 0) for ns in (100, 140, 110, 90, 130, 100)])
    default = Series(bursts=[Burst([ns] * 3, 0) for ns in (290, 300, 340, 280, 420, 330, *[900] * 9)])
    row = {"median_ns": ours.kept_median_ns}
    add_default(row, ours, default)
    assert (row["default_median_ns"], row["speedup"]) == (315, 3.0) and row["speedup_low"] < 3 < row["speedup_high"]


def test_rounds_that_come_in_spells_count_for_less():
    spells = [1.2 if number // 20 % 3 else 0.9 for number in range(120)]
    spells = [value + number * 1e-6 for number, value in enumerate(spells)]
    mixed = random.Random(0).sample(spells, len(spells))
    assert [verdict(paired_change([1] * 120, b, 0.05).ratio, 0.05) for b in (mixed, spells)] == [
        "slower",
        "cannot tell",
    ]


@given(st.integers(1, 300), st.sampled_from([0.05, 0.01, 1e-3, 1e-5]))
def test_the_sign_interval_misses_no_more_often_than_it_says(more, risk):
    count = fewest_for(risk) + more - 1
    outside = estimate(range(count), risk).low
    assert 2 * sum(math.comb(count, below) for below in range(outside + 1)) / 2**count <= 1.05 * risk


def test_many_rows_of_identical_work_raise_no_alarm():
    rng = random.Random(1)

    def run():
        rows = [made.row(f"row{number}", 1e6 * math.exp(rng.gauss(0, 0.05))) for number in range(60)]
        return tilegauge.Result("bench", {}, {}, rows)

    results = [tilegauge.compare(run(), run(), noise="5%") for _ in range(10)]
    assert sum(bool(result.regressions) for result in results) <= 1
    # Judged one at a time, such rows would have.
    alone = math.exp(1.96 * 0.05 * math.sqrt(2))
    assert sum(any(row["ratio"] > alone for row in result.results) for result in results) >= 5


@pytest.mark.parametrize(
    ("ratio", "word", "gates", "enough"),
    [
        ((1.0, 0.98, 1.03), "same", False, True),
        ((1.02, 1.01, 1.04), "same", False, True),
        ((1.04, 1.01, 1.08), "slower", False, False),
        ((1.10, 1.02, 1.18), "slower", True, False),
        ((1.10, 1.07, 1.13), "slower", True, True),
        ((1.30, 0.99, 1.70), "cannot tell", False, False),
        ((0.50, 0.30, 0.80), "faster", False, False),
    ],
)
def test_verdicts(ratio, word, gates, enough):
    ratio = Estimate(*ratio)
    assert (verdict(ratio, 0.05), regressed(ratio, 0.05), settled(ratio, 0.05)) == (word, gates, enough)


def test_a_lenient_threshold_hides_no_proven_change():
    assert [verdict(Estimate(*ratio), 0.5) for ratio in ((1.0, 0.9, 1.1), (1.2, 1.1, 1.3))] == ["same", "slower"]


def test_a_threshold_may_be_written_in_three_ways():
    assert [parse_share(text, "it") for text in ("5%", "5", 0.05, "0.5%", 0)] == [0.05, 0.05, 0.05, 0.005, 0]


def test_a_quantile_s_interval_holds_the_true_one_as_often_as_it_says():
    rng = random.Random(0)
    found = [estimate([rng.random() for _ in range(100)], fraction=0.2) for _ in range(400)]
    assert 0.94 <= sum(one.low <= 0.2 <= one.high for one in found) / 400 < 1
    assert max(one.high - one.low for one in found) < 0.35
