"""The parts of a choice of precisions that run no module."""

import math
from itertools import product

import numpy as np
import pytest

from tilegauge import TilegaugeError
from tilegauge.precision.cases import CaseSplit
from tilegauge.precision.choice import (
    Option,
    common_precisions,
    estimated_error,
    fastest_within,
    gain,
    is_faster,
    likeliest,
    likely_to_hold,
    nearest_allowed,
    with_careful_stems,
    with_times,
    without_spare_precisions,
)
from tilegauge.precision.error_budget import ErrorBudget, norm_error
from tilegauge.precision.estimate import with_errors

pytestmark = pytest.mark.fast


def layer(time, **narrow):
    """Each narrow option is a share of the time, and an error."""
    return [Option("f32", None, time), *(Option(name, None, time * share, e) for name, (share, e) in narrow.items())]


def precisions(choice):
    return {name: option.precision for name, option in choice.items()}


@pytest.mark.parametrize("given", ["2%", " 2 % ", "0.02", 0.02])
def test_a_budget_is_a_share(given):
    assert ErrorBudget.of({"max_error": given}).max_error == pytest.approx(0.02)


@pytest.mark.parametrize("given", ["0", "-1%", "100%", "2", 2, "nan", "inf", "", "two", "2%%", True])
def test_a_budget_that_is_no_share_is_refused(given):
    with pytest.raises(TilegaugeError, match="between 0 and 100%"):
        ErrorBudget.of({"max_error": given})


def test_a_function_needs_a_budget_and_must_return_an_error():
    outputs = {"y": np.ones(3, np.float32)}
    with pytest.raises(TilegaugeError, match="needs a max_error"):
        ErrorBudget.of({"error_function": max})
    with pytest.raises(TilegaugeError, match="must be a function"):
        ErrorBudget.of({"max_error": 1, "error_function": "cosine"})
    assert ErrorBudget.of({"max_error": 3, "error_function": lambda *_: 2}).error(outputs, outputs) == 2
    for returned in (None, -1, math.nan, np.ones(2)):
        with pytest.raises(TilegaugeError, match="must return one number"):
            ErrorBudget(1, lambda *_, returned=returned: returned).error(outputs, outputs)
    assert ErrorBudget(1, lambda *_: 0).error({"y": outputs["y"] * np.inf}, outputs) == math.inf


def test_a_calls_error_is_that_of_its_worst_float_output_and_no_mask_hides_it():
    exact = {"large": np.float32([300, 400]), "masked": np.float32([3, 4, -1e9, -np.inf]), "label": np.int64([7])}
    off = {"large": np.float32([300, 405]), "masked": np.float32([3, 4.5, -1e9, -np.inf]), "label": np.int64([900])}
    assert norm_error(off, exact) == pytest.approx(0.1) and norm_error(exact, exact) == 0
    for broken in ([3, np.nan, -1e9, -np.inf], [3, 4, -1e9, 0], [3, 4]):
        assert norm_error({**off, "masked": np.float32(broken)}, exact) == math.inf


@pytest.mark.parametrize("spread", [0.03, 0.3])
def test_a_build_that_just_passes_is_seldom_over_the_budget_on_other_inputs(spread):
    rng, misses, margins = np.random.default_rng(0), 0, []
    for _ in range(400):
        held_out, unseen = (rng.lognormal(0, spread, count) for count in (8, 16))
        least_budget = ErrorBudget(1).used_by(held_out)
        misses += unseen.mean() > least_budget or unseen.max() > 2 * least_budget
        margins.append(least_budget / unseen.mean())
    assert misses < 0.01 * 400 and np.median(margins) < 1.03 + 3 * spread
    assert ErrorBudget(1).used_by([0.5] * 31 + [2.0]) > 1


def test_cases_that_differ_much_in_their_errors_leave_more_room_for_the_worst_input():
    alike, varied = [0.8, 0.9] * 8, [0.3] * 12 + [0.9] * 4
    assert ErrorBudget(1).used_by(alike) < 1 < ErrorBudget(1.3).used_by(varied) and not ErrorBudget(1).used_by([0] * 4)


def test_a_stem_takes_only_a_small_share_of_the_budget_even_in_a_build_of_one_precision():
    options = {name: layer(1, int16=(0.5, 0.001), bf16=(0.45, 0.008), int8=(0.3, 0.02)) for name in ("stem", "body")}
    careful, everywhere = with_careful_stems(options, ["stem"], 0.05), fastest_within(0.05, options)
    assert precisions(everywhere) == {"stem": "int8", "body": "int8"}
    for choice in (fastest_within(0.05, careful), nearest_allowed(everywhere, careful)):
        assert precisions(choice) == {"stem": "int16", "body": "int8"}


def test_the_budget_goes_where_it_saves_the_most_time():
    options = {
        "slow": layer(100, bf16=(0.5, 0.001), int8=(0.25, 0.01)),
        "quick": layer(10, bf16=(0.5, 0.001), int8=(0.25, 0.01)),
        "sensitive": layer(100, bf16=(0.5, 0.003), int8=(0.25, 0.5)),
        "broken": layer(100, int8=(0.25, math.inf)),
    }
    assert precisions(fastest_within(0.011, options)) == {"slow": "int8", "quick": "bf16", "sensitive": "bf16"}
    assert fastest_within(0.0009, options) == {} and "broken" not in fastest_within(math.inf, options)
    # The best step for its error does not fit, and a smaller one takes what is left.
    assert precisions(fastest_within(0.01, {"a": layer(100, int8=(0.2, 0.02)), "b": layer(1, int8=(0.2, 0.009))})) == {
        "b": "int8"
    }


def test_the_choice_is_close_to_the_best_of_all():
    rng = np.random.default_rng(1)
    for _ in range(10):
        errors = rng.lognormal(-5, 0.7, 6)
        options = {str(e): layer(rng.uniform(1, 3), bf16=(0.5, e / 8), int8=(0.27, e)) for e in errors}
        choices = (dict(zip(options, own, strict=True)) for own in product(*options.values()))
        best = max(gain(choice, options) for choice in choices if estimated_error(choice) <= 0.01)
        choice = fastest_within(0.01, options)
        assert estimated_error(choice) <= 0.01 and gain(choice, options) > 0.93 * best


def test_a_deep_model_keeps_the_precisions_that_suit_its_budget():
    narrow = dict.fromkeys(("int16", "bf16", "int8_rotated", "int8", "int4_blocks"), (0.5, 0))
    options = {str(number): layer(1, **narrow) for number in range(10)}

    def grades(max_error, most):
        return {option.precision.partition("_")[0] for option in likeliest(options, max_error, most)["0"][1:]}

    assert likeliest(options, 0.1, 50) == options and grades(0.1, 20) == {"int8", "bf16"}
    assert grades(0.005, 5) == {"int16"} and grades(0.5, 20) == {"int8", "int4"}


def test_a_loose_budget_keeps_one_fine_precision_unless_another_is_far_faster():
    def kept(max_error, bf16=0.48, **coarse):
        options = {"a": layer(1, int16=(0.5, 0), int16_residual=(0.45, 0), bf16=(bf16, 0), **coarse)}
        return " ".join(option.precision for option in without_spare_precisions(options, max_error)["a"][1:])

    assert kept(0.05, int8=(0.3, 0), int8_rotated=(0.32, 0)) == "int16 int8 int8_rotated"
    assert kept(0.05, bf16=0.2, int8=(0.1, 0)) == "int16 bf16 int8"
    assert kept(0.01, int8=(0.3, 0)) == "int16 int16_residual bf16 int8" and kept(0.05) == "int16 int16_residual bf16"


def test_a_precision_of_few_layers_gets_no_build_and_a_time_from_the_nearest_measured_one():
    head = layer(4, int8=(0.5, 0), bf16=(0.75, 0), int4_blocks=(0.25, 0))
    common = common_precisions({"body": layer(100, int8=(0.3, 0), bf16=(0.5, 0)), "head": head})
    times = [option.time for option in with_times(head, [800, 600, math.nan, math.nan], common)]
    assert common == ["int8", "bf16"] and times == pytest.approx([800, 600, math.nan, 300], nan_ok=True)


def test_where_time_is_short_only_the_closest_of_each_grade_that_may_hold_is_tried():
    names = ["bf16", "int16", "int8", "int8_rotated", "int4_blocks"]
    assert likely_to_hold(names, 0.1) == ["int16", "int8_rotated"] and likely_to_hold(names, 1e-4) == ["int16"]


def test_a_small_gain_is_worth_no_further_build():
    options = {"large": layer(100, int8=(0.3, 0)), "small": layer(1, int8=(0.3, 0))}
    both = {name: own[1] for name, own in options.items()}
    assert not is_faster(both, {"large": both["large"]}, options) and is_faster(both, {"small": both["small"]}, options)


@pytest.mark.parametrize(("deadline", "expected"), [(math.inf, [0.001, 0.04, 0.001]), (0, [0.0231] * 3)])
def test_like_layers_are_told_apart_while_there_is_time(deadline, expected):
    true, calls = {"a": 0.001, "b": 0.04, "c": 0.001}, []

    def error_of(choice):
        calls.append(precisions(choice))
        return math.hypot(*(true[name] / (100 if one.precision == "bf16" else 1) for name, one in choice.items()))

    options = {name: layer(1, bf16=(0.5, 0), int8=(0.3, 0)) for name in true}
    found = with_errors(options, dict.fromkeys(true, "alike"), error_of, 0.02, deadline)
    assert [own[2].error for own in found.values()] == pytest.approx(expected, rel=0.01)
    assert sum("bf16" in call.values() for call in calls) == 1, "its error is too small to be worth a call a layer"


def test_held_out_cases_have_no_other_use_and_a_repeated_case_counts_once():
    cases = [{"x": np.full((1 + number % 5, 4), number), "y": np.zeros(2 + (number == 3))} for number in range(16)]
    split = CaseSplit.of([*cases, *({name: x.copy() for name, x in case.items()} for case in cases)])

    def numbers(own):
        return sorted(int(case["x"][0, 0]) for case in own)

    assert [len(own) for own in (split.calibration, split.ranking, split.held_out)] == [6, 2, 8]
    assert numbers([*split.calibration, *split.ranking, *split.held_out]) == list(range(split.count))
    assert numbers(CaseSplit.of(cases[::-1]).held_out) == numbers(split.held_out)
    assert {len(case["x"]) for case in split.typical} >= {1, 5} and 3 in numbers(split.typical)
    assert len(split.typical) == 4 and not CaseSplit.of(cases[:7] * 3).held_out
