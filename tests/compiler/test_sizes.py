"""Arithmetic on open sizes gives what the same arithmetic gives on their values."""

import operator

from hypothesis import assume, given
from hypothesis import strategies as st

from tilegauge.ir.sizes import Basis, Equalities, Symbol, ceil_div, is_open, least, most, sampled, size_of

SAMPLES = {"a": (1, 7, 40), "b": (0, 3, 40), "c": (5, 1, 16)}
A, B, C = (size_of(Symbol(name, samples)) for name, samples in SAMPLES.items())
OPS = [operator.add, operator.mul, operator.floordiv, operator.mod, ceil_div, least, most]
LEAVES = st.sampled_from([(size, SAMPLES[str(size)]) for size in (A, B, C)]) | st.integers(0, 9).map(
    lambda n: (n, (n,) * 3)
)


def applied(op, left, right):
    assume(op in (operator.add, operator.mul, least, most) or all(right[1]))
    return op(left[0], right[0]), tuple(map(op, left[1], right[1]))


@given(st.recursive(LEAVES, lambda inner: st.builds(applied, st.sampled_from(OPS), inner, inner), max_leaves=6))
def test_each_case_gets_its_own_value(expression):
    size, values = expression
    assert tuple(sampled(size, case) for case in range(3)) == values


def test_sizes_are_equal_only_if_they_always_are():
    assert int(A) == int(B) and A != B and A != 40
    assert (A + B) * C * 6 // (2 * B + 2 * A) == 3 * C
    assert not is_open(A * 4 % 2) and is_open(A % 2)


def test_a_demand_for_a_sum_removes_the_single_size():
    equalities = Equalities()
    equalities.require(A + B, C)
    assert equalities.resolved(2 * C) == 2 * A + 2 * B


def test_a_basis_makes_products_of_sums():
    basis = Basis([12 * A * (A + B), A, 3 * (A + B)])
    assert str(basis.spelled(12 * A * (A + B))) == "12*n0*n1"
    assert sampled(basis.spelled(A + B), 1) == 10
