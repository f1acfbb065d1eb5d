"""Each band of an output has a bound of its own, which catches a fault there and passes honest rounding."""

import numpy as np
import pytest

from tilegauge.core.cases import Case
from tilegauge.frontends.bands import bands_of
from tilegauge.frontends.tolerance import Tolerance
from tilegauge.measure.deviation import deviation

pytestmark = pytest.mark.fast

ROWS, COLUMNS = np.indices((48, 64))
SCATTERED = np.random.default_rng(1).random(ROWS.shape)
HUGE = {
    "one element": (ROWS == 3) & (COLUMNS == 5),
    "a column": COLUMNS == 5,
    "a row": ROWS == 3,
    "a row and a column": (ROWS == 3) | (COLUMNS == 5),
    "all columns but one": COLUMNS != 5,
    "a triangle": COLUMNS > ROWS,
    "a few scattered": SCATTERED < 0.02,
    "most, scattered": SCATTERED < 0.95,
}
# Each has the type of the output, and how far right runs differ.
REGIMES = {
    "f32": (Tolerance(), np.float32, 1e-6),
    "f16": (Tolerance(roundoff=2**-11), np.float16, 1e-3),
    "bf16 inside": (Tolerance(roundoff=2**-8), np.float32, 8e-3),
    "bf16 products": (Tolerance(norm=0.05), np.float32, 5e-3),
    "quantized": (Tolerance(is_quantized=True), np.float32, 1e-2),
    "steps": (Tolerance(), np.float32, 5e-3),
}
MADE_UP = Case("made up", (), None, only_checks=True)


def runs(exact, scales, noise, dtype, count=4):
    """Right answers, each of which is off by a share of the size of the values around it."""
    rng = np.random.default_rng(2)
    return [(exact + noise * scales * rng.standard_normal(exact.shape)).astype(dtype) for _ in range(count)]


@pytest.mark.parametrize("regime", REGIMES)
@pytest.mark.parametrize("where", HUGE)
@pytest.mark.parametrize("is_mask", [True, False], ids=["masked", "large"])
def test_huge_values_hide_no_fault_in_the_others(regime, where, is_mask):
    (tolerance, dtype, noise), is_huge = REGIMES[regime], HUGE[where]
    values, huge = np.random.default_rng(0).standard_normal(ROWS.shape), 1e4 if dtype is np.float16 else 1e9
    exact = np.where(is_huge, -huge if is_mask else huge * (1 + np.abs(values)) / 2, values)
    answer, ours, *reruns = runs(exact, np.where(is_huge, 0 if is_mask else huge / 10, 1), noise, dtype, 5)
    expected = tolerance.around(answer, reruns)
    assert not expected.is_unstable and not deviation(ours, expected).mismatch
    assert deviation(np.where(is_huge, ours, 1.1 * ours).astype(dtype), expected).mismatch


@pytest.mark.parametrize("regime", REGIMES)
def test_boxes_hide_no_fault_in_the_scores_beside_them(regime):
    """Some corners lie near 0, and are as noisy as the others."""
    (tolerance, dtype, noise), rng = REGIMES[regime], np.random.default_rng(0)
    exact = np.concatenate([rng.uniform(-5, 640, (1, 2000, 4)), rng.uniform(0, 1, (1, 2000, 1))], axis=-1)
    answer, ours, *reruns = runs(exact, np.array([300] * 4 + [0.5]), noise, dtype, 5)
    expected = tolerance.around(answer, reruns)
    assert not expected.is_unstable and not deviation(ours, expected).mismatch
    assert deviation((ours * [1, 1, 1, 1, 1.1]).astype(dtype), expected).mismatch


@pytest.mark.parametrize("values", [[-1e9, 1.2, 0.5], [-1e9, 0.7], [[0, -1e9], [0, 0]], [1e30, 3e8, 2e8, 2.0, -1.0]])
def test_the_last_of_a_few_values_is_checked_without_reruns(values):
    answer = np.float32(values)
    ours = answer.copy()
    ours.flat[-1] = 1.1 * ours.flat[-1] or 0.1
    assert deviation(ours, Tolerance().around(answer)).mismatch


@pytest.mark.parametrize("shape", [(3,), (1000,), (2, 1000), (7, 10), (1, 512, 7, 7), (128, 384)])
def test_values_that_are_small_by_chance_stay_with_the_others(shape):
    for seed in range(20):
        values = np.random.default_rng(seed).standard_normal(shape)
        repeated = np.broadcast_to(values[:1], shape)
        for one in (values, np.maximum(values, 0), np.maximum(values - 2, 0), repeated):
            assert not bands_of(np.abs(one), 0).any()


@pytest.mark.parametrize("is_dead", [COLUMNS % 30 == 7, SCATTERED < 0.05], ids=["columns", "scattered"])
def test_dead_values_draw_no_live_ones_into_their_band(is_dead):
    is_dead = np.tile(is_dead, (8, 2))
    values = np.abs(np.random.default_rng(0).standard_normal(is_dead.shape))
    bands = bands_of(np.where(is_dead, 1e-20 * values, values), 1e-6)
    np.testing.assert_array_equal(bands, is_dead)


def test_the_tail_of_an_approximation_is_no_fault():
    logits = np.random.default_rng(0).normal(-12, 4, (80, 500))
    exact = (1 / (1 + np.exp(-logits))).astype(np.float32)
    by_tanh = np.float32(0.5) + np.float32(0.5) * np.tanh(logits / 2).astype(np.float32)
    assert not deviation(by_tanh, Tolerance().around(exact)).mismatch


def test_a_noisy_tail_leaves_the_check_its_evidence():
    logits, tolerance = 3 * np.random.default_rng(0).standard_normal((8, 1000)), Tolerance(norm=0.05)
    noisy = runs(logits, np.where(logits < 0, 1, 0.1), 0.03, float)
    answer, ours, *reruns = (np.float32(np.exp(one) / np.exp(one).sum(-1, keepdims=True)) for one in noisy)
    expected = tolerance.around(answer, reruns)
    assert expected.bands[1:] and not expected.is_unstable and not deviation(ours, expected).mismatch


def test_a_band_in_which_right_runs_differ_widely_is_no_evidence():
    values, is_huge = np.random.default_rng(0).standard_normal(ROWS.shape), HUGE["a column"]
    answer, ours, *reruns = runs(np.where(is_huge, -1e9, values), ~is_huge, 0.05, np.float32, 5)
    expected = Tolerance(is_quantized=True).around(answer, reruns)
    assert expected.is_unstable and not deviation(ours, expected).mismatch
    assert deviation(np.where(is_huge, ours, -ours), expected).mismatch, "it can still show a gross fault"


@pytest.mark.parametrize("regime", REGIMES)
def test_an_output_is_finite_where_the_answer_is_and_only_there(regime):
    tolerance, dtype, _ = REGIMES[regime]
    answer = np.array([1, 2, np.nan, np.inf], dtype)

    def is_right(ours, case=MADE_UP, reruns=()):
        return not deviation(np.array(ours, dtype), tolerance.around(answer, reruns, case)).mismatch

    assert is_right([1, 2, np.nan, np.inf]) and is_right([1, 2, np.nan, np.nan])
    assert not any(map(is_right, ([1, 2, 0, np.inf], [1, 2, np.nan, 9], [1, np.nan, np.nan, np.inf])))
    assert not is_right([1, 2, np.nan, -np.inf], case=None)
    assert is_right([1, 2, 0, np.inf], reruns=[np.array([1, 2, 0, np.inf], dtype)]), "right runs differ there"


def test_values_that_are_near_zero_by_chance_in_a_chaotic_output_are_not_judged():
    answer, ours, *reruns = np.random.default_rng(0).standard_normal((5, 4000), np.float32)
    for run in (answer, *reruns):
        run[:100] = 1e-5
    expected = Tolerance().around(answer, reruns)
    assert expected.is_unstable and expected.bands[1:] and not deviation(ours, expected).mismatch
