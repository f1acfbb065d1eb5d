"""The check on answers: that it passes right kernels, and that it catches wrong ones."""

import itertools
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilegauge
from tilegauge import Conv2d, Matmul
from tilegauge.core.cases import Expected
from tilegauge.frontends.ops.product import RESULT_DTYPES
from tilegauge.measure.deviation import describe_mismatch

pytestmark = pytest.mark.fast

TYPES = [(dtype, result) for dtype, results in RESULT_DTYPES.items() for result in results if dtype != "u8"]


@dataclass(frozen=True, kw_only=True)
class Sabotaged(Matmul):
    """A matmul whose source has been changed behind the checker's back."""

    def edit(self, source):
        raise NotImplementedError

    def scenario(self):
        scenario = super().scenario()
        source = self.edit(scenario.program.source)
        assert source != scenario.program.source
        return replace(scenario, program=replace(scenario.program, source=source))


class SkipsEdgeTile(Sabotaged):
    def edit(self, source):
        return source.replace(
            "  return %product",
            """  %edge = tensor.extract_slice %zeros[32, 48] [3, 2] [1, 1] : tensor<35x50xf32> to tensor<3x2xf32>
  %holed = tensor.insert_slice %edge into %product[32, 48] [3, 2] [1, 1] : tensor<3x2xf32> into tensor<35x50xf32>
  return %holed""",
        )


class RoundsItsSums(Sabotaged):
    def edit(self, source):
        return f"""
func.func @main(%a: tensor<16x{self.k}xf32>, %b: tensor<{self.k}x16xf32>) -> tensor<16x16xf32> {{
  %zeros = arith.constant dense<0.0> : tensor<16x16xf16>
  %c = linalg.matmul ins(%a, %b : tensor<16x{self.k}xf32>, tensor<{self.k}x16xf32>) outs(%zeros : tensor<16x16xf16>)
    -> tensor<16x16xf16>
  %wide = arith.extf %c : tensor<16x16xf16> to tensor<16x16xf32>
  return %wide : tensor<16x16xf32>
}}"""


class RoundsItsOperands(Sabotaged):
    """Small integers pass through bf16 unharmed, so only the random values can show this."""

    def edit(self, source):
        type = f"tensor<{self.m}x{self.k}x"
        rounding = f"""  %narrow = arith.truncf %lhs : {type}f32> to {type}bf16>
  %kept = util.optimization_barrier %narrow : {type}bf16>
  %rounded = arith.extf %kept : {type}bf16> to {type}f32>
  %zero ="""
        return source.replace("  %zero =", rounding).replace("ins(%lhs,", "ins(%rounded,")


def test_wrong_kernels_are_caught_and_the_sweep_goes_on(stock_tools):
    problems = [
        SkipsEdgeTile(m=35, n=50, k=20),
        RoundsItsSums(m=16, n=16, k=512),
        RoundsItsOperands(m=16, n=16, k=2048),
        Matmul(name="right", m=35, n=50, k=20),
    ]
    edge, sums, operands, right = tilegauge.bench(problems).results
    assert [row["status"] for row in (edge, sums, operands, right)] == ["wrong", "wrong", "wrong", "ok"]
    assert "on exact integers, 6 of 1750 values are wrong, within [32:35, 48:50]" in edge["reason"]
    assert "is 0, not " in edge["reason"] and "off by" in edge["reason"]
    assert "on exact integers" in sums["reason"] and "on random values" in operands["reason"]
    assert edge["median_ns"] is None and edge["samples_ns"] == []

    reproduced = subprocess.run([Path(edge["reproducer"], "run.sh")], env=stock_tools, capture_output=True, text=True)
    assert reproduced.returncode != 0 and "does not match the expected" in reproduced.stdout


@settings(max_examples=60)
@given(
    st.sampled_from(TYPES),
    st.integers(1, 40),
    st.integers(1, 40),
    st.integers(1, 6000),
    st.sampled_from(["none", "bias+relu"]),
)
def test_integer_inputs_keep_every_partial_sum_exact(types, m, n, k, epilogue):
    problem = Matmul(m=m, n=n, k=k, dtype=types[0], result_dtype=types[1], epilogue=epilogue)
    case = problem.scenario().cases()[0]
    lhs, rhs, *bias = (array.astype(np.float64) for array in case.inputs)
    largest_sum = np.abs(lhs) @ np.abs(rhs) + (np.abs(bias[0]) if bias else 0)
    assert largest_sum.max() < 2 ** problem.loops().result.dtype.precision_bits
    assert case.expected[0].tolerance == 0
    if min(m, n) >= 8:
        assert np.count_nonzero(case.expected[0].values) > 0.5 * m * n
    if max(m, n) * 100 >= k:
        assert np.all(np.abs(lhs).sum(0) * np.abs(rhs).sum(1) > 0), "a term counts in no sum"


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("k", [1, 50, 3000])
def test_the_bound_admits_the_worst_honest_order_of_summation(dtype, k):
    case = Matmul(m=40, n=40, k=k, dtype=dtype).scenario().cases()[1]
    lhs, rhs = case.inputs
    total = np.zeros((40, 40), lhs.dtype)
    for term in range(k):
        total += lhs[:, term, None] * rhs[term]
    assert describe_mismatch([total], case.expected) is None


def test_the_convolution_reference_matches_its_definition():
    conv = Conv2d(
        batch=2,
        in_h=7,
        in_w=6,
        in_c=4,
        out_c=6,
        groups=2,
        kernel_h=3,
        kernel_w=2,
        stride_h=2,
        stride_w=1,
        pad_h=1,
        pad_w=2,
        dilation_w=2,
    )
    image, filters = (np.random.default_rng(0).normal(size=shape) for shape in conv.shapes()[:2])
    wanted = np.zeros(conv.shapes()[2])
    for b, h, w, f, y, x, c in itertools.product(*map(range, (*wanted.shape, 3, 2, 2))):
        row, column = 2 * h + y - 1, w + 2 * x - 2
        if 0 <= row < 7 and 0 <= column < 6:
            wanted[b, h, w, f] += image[b, row, column, f // 3 * 2 + c] * filters[y, x, c, f]
    np.testing.assert_allclose(conv.reference(image, filters), wanted, atol=1e-12)


def test_nans_and_shapes():
    values = np.array([1, np.nan, np.inf], np.float32)
    assert describe_mismatch([values], [Expected(values, 0.1)]) is None
    assert "[0] is nan, not 1" in describe_mismatch([np.float32([np.nan, np.nan, np.inf])], [Expected(values, 0.1)])
    assert "the shape is [2], not [3]" in describe_mismatch([values[:2]], [Expected(values, 0.1)])
    assert "2 outputs" in describe_mismatch([values, values], [Expected(values, 0.1)])
