"""Arithmetic on open sizes gives what the same arithmetic gives on their values, and what is proved always holds."""

import itertools
import math
import operator
from fractions import Fraction

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tilegauge.ir.sizes import (
    Basis,
    Demand,
    Demands,
    Symbol,
    ceil_div,
    is_never_negative,
    is_open,
    known_equal,
    known_le,
    known_multiple,
    least,
    most,
    sampled,
    size_of,
    truncated_div,
    typical,
    written,
)
from tilegauge.ir.writing.executable import Ragged

pytestmark = pytest.mark.fast

# Two sizes, and a number that may be negative, in every combination.
POINTS = list(itertools.product((0, 1, 2, 3, 7, 40), (0, 1, 4, 40), (-5, -1, 0, 2)))
VALUES = dict(zip("abc", zip(*POINTS, strict=True), strict=True))
A, B, C = (size_of(Symbol(name, values, is_signed=name == "c")) for name, values in VALUES.items())
CASES = range(len(POINTS))

# Each op, with what it means on numbers. A division by 0 has no value.
MEANINGS = {
    **{op: op for op in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)},
    truncated_div: lambda left, right: math.trunc(Fraction(left, right)),
    ceil_div: lambda left, right: math.ceil(Fraction(left, right)) if right > 0 else None,
    least: min,
    most: max,
}
ARITH = {"addi": operator.add, "muli": operator.mul, "minsi": min, "maxsi": max, "floordivsi": operator.floordiv}
ARITH["divsi"] = MEANINGS[truncated_div]


def meaning(op, left, right):
    try:
        return None if None in (left, right) else op(left, right)
    except ZeroDivisionError:
        return None


def applied(op, left, right):
    values = tuple(meaning(MEANINGS[op], *pair) for pair in zip(left[1], right[1], strict=True))
    assume(set(values) != {None})
    return op(left[0], right[0]), values


NUMBERS = st.integers(-4, 9).map(lambda number: (number, (number,) * len(POINTS)))
LEAVES = st.sampled_from([(size, VALUES[str(size)]) for size in (A, B, C)]) | NUMBERS
EXPRESSIONS = st.recursive(
    LEAVES, lambda inner: st.builds(applied, st.sampled_from(list(MEANINGS)), inner, inner), max_leaves=6
)


def as_written(size, case):
    """Works out the ops that a rewrite would hold."""

    def write(op):
        name, *operands = op.removeprefix("arith.").removesuffix(" : index").replace(",", "").split()
        return operands[0] if name == "constant" else str(ARITH[name](*map(int, operands)))

    return int(written(size, write, lambda symbol: str(symbol.samples[case])))


@given(EXPRESSIONS)
@settings(max_examples=200)
def test_each_case_gets_its_own_value(expression):
    size, values = expression
    for case in (case for case in CASES if values[case] is not None):
        assert sampled(size, case) == as_written(size, case) == values[case]


@given(EXPRESSIONS, EXPRESSIONS)
@settings(max_examples=300)
def test_what_is_proved_holds_at_every_size(left, right):
    pairs = [pair for pair in zip(left[1], right[1], strict=True) if None not in pair]
    assume(pairs)
    # The nearest claim that is false: one that fails by 1 somewhere.
    slack = min(second - first for first, second in pairs)
    assert not known_le(left[0] + slack + 1, right[0])
    assert not known_equal(left[0], right[0]) or all(first == second for first, second in pairs)
    if right[0] != 0 and known_multiple(left[0], right[0]):
        assert all(first % second == 0 for first, second in pairs if second)


@given(st.lists(st.tuples(EXPRESSIONS, st.booleans(), EXPRESSIONS), max_size=3), EXPRESSIONS)
def test_what_follows_from_demands_holds_wherever_they_do(pairs, expression):
    demands, (size, values) = Demands(), expression
    cases = [case for case in CASES if values[case] is not None]
    for (left, lefts), is_equal, (right, rights) in pairs:
        (demands.require_equal if is_equal else demands.require_le)(left, right)
        cases = [case for case in cases if None not in (lefts[case], rights[case])]
        held = [case for case in cases if (operator.eq if is_equal else operator.le)(lefts[case], rights[case])]
        assert held == [case for case in cases if all(demand.holds(case) for demand in demands.recorded)]
        cases = held
    assert all(sampled(demands.resolved(size), case) == values[case] for case in cases)
    assert not cases or not demands.known_le(min(values[case] for case in cases) + 1, size)


@pytest.mark.parametrize("size", [A, Ragged(8, A)])
@pytest.mark.parametrize("use", [int, range, float, lambda n: n < 2, lambda n: min(n, 2), lambda n: n / 2])
def test_no_estimate_passes_for_a_size(size, use):
    with pytest.raises(TypeError):
        use(size)


def test_an_open_size_may_be_zero():
    with pytest.raises(TypeError):
        bool(A)
    assert not known_le(1, A) and known_le(0, A) and not known_le(0, C)


def test_a_clamp_is_kept_until_it_is_proved_idle():
    start = least(A - 16, 100)
    assert not is_never_negative(start) and not is_never_negative((A - 3) // 2)
    assert sampled(most(start, 0), 0) == 0
    assert least(least(A, 5), 7) == least(A, 5) and most((A - 1) // 2 + 1, 0) == (A - 1) // 2 + 1
    assert known_le(least(A, 3) - least(A, 2), 1) and known_le(A % 8, 7) and not known_le(A % 8, 6)


def test_sizes_are_equal_only_if_they_always_are():
    assert typical(A) == typical(B) and not known_equal(A, B) and not known_equal(A, 40)
    assert (A + B) * C * 6 // (2 * B + 2 * A) == 3 * C
    assert not is_open(A * 4 % 2) and is_open(A % 2)


def test_a_demand_for_a_sum_removes_the_single_size():
    demands = Demands()
    demands.require_equal(A + B, C)
    assert demands.resolved(2 * C) == 2 * A + 2 * B


def test_only_a_demand_that_is_not_proved_is_recorded():
    demands = Demands()
    for left, right in ((A, A + B), (3, A), (1, A)):
        demands.require_le(left, right)
    assert demands.recorded == [Demand(3, "<=", A)]
    assert demands.known_le(2, A + B) and not demands.known_le(4, A)


def test_a_basis_makes_products_of_sums():
    basis = Basis([12 * A * (A + B), A, 3 * (A + B)])
    assert str(basis.spelled(12 * A * (A + B))) == "12*n0*n1"
    assert sampled(basis.spelled(A + B), POINTS.index((7, 4, 0))) == 11
