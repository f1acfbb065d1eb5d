"""A script finds subgraphs, and sees no open sizes. A rewrite must be right at every place that it reaches."""

import numpy as np
import pytest
from graphs import normal, onnx_answers, save_onnx
from kernels import sources

from tilegauge.targets.plans import Plan
from tuning.modules import outputs

pytestmark = pytest.mark.fast

DIMS = {"a": [5, 9], "b": [7, 12]}


def assert_right(binary, path, inputs):
    for ours, theirs in zip(outputs(binary.path, inputs), onnx_answers(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_rewrite_for_a_square_stays_out_of_a_larger_match_that_is_none(plans, build):
    """The last product demands that the first is square."""
    text = """g (float[a,8] x, float[8,a] t, float[8,b] u) => (float[a,a] square, float[a,b] y, float[8,8] z) {
        square = MatMul(x, t)  m = MatMul(x, u)  y = Relu(m)  z = MatMul(t, x)
    }"""
    space = plans(path := save_onnx(text), dims=DIMS)
    square, *_ = (Plan.of({name: rule.seeds()[0]}) for name, rule in space.rewrites.items())
    for plan, calls in ((square, [1]), (space.seeds()[0], [1, 1, 1])):
        binary = build(space, plan)
        assert [sum(own.values()) for own in binary.rewritten.values()] == calls
        assert_right(binary, path, [normal(3, 8), normal(8, 3), normal(8, 20)])


CUT_ROWS = """!whole = tensor<?x12xf32>
!t = tensor<?x8xf32>
func.func @main(%wide: !whole, %tall: !whole, %w: tensor<8x16xf32>) -> (tensor<?x16xf32>, tensor<?x16xf32>) {
  %first = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %wide, %first : !whole
  %empty = tensor.empty(%rows) : tensor<?x16xf32>
  %start = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x16xf32>) -> tensor<?x16xf32>
  %all = tensor.extract_slice %wide[0, 2] [%rows, 8] [1, 1] : !whole to !t
  %some = tensor.extract_slice %tall[0, 2] [%rows, 8] [1, 1] : !whole to !t
  %a = linalg.matmul ins(%all, %w : !t, tensor<8x16xf32>) outs(%start : tensor<?x16xf32>) -> tensor<?x16xf32>
  %b = linalg.matmul ins(%some, %w : !t, tensor<8x16xf32>) outs(%start : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %a, %b : tensor<?x16xf32>, tensor<?x16xf32>
}"""


def test_a_slice_of_all_rows_does_not_stand_for_one_of_some(plans, build):
    wide, tall, weights = normal(5, 12), normal(9, 12), normal(8, 16)
    space = plans(sources.write("rows.mlir", CUT_ROWS), inputs=[wide, tall, weights])
    binary = build(space, space.seeds()[0])
    assert [sum(own.values()) for own in binary.rewritten.values()] == [2]
    for ours, rows in zip(outputs(binary.path, [wide, tall, weights]), (wide, tall[:5]), strict=True):
        np.testing.assert_allclose(ours, rows[:, 2:10] @ weights, atol=1e-5)


def test_a_convolution_of_the_first_channels_reads_no_others(plans, build):
    text = "g (float[1,24,8,8] x) => (float[1,16,6,6] y) { some = Slice(x, start, end, one)  y = Conv(some, w) }"
    bounds = {"start": np.int64([0]), "end": np.int64([16]), "one": np.int64([1])}
    space = plans(path := save_onnx(text, w=normal(16, 16, 3, 3), **bounds))
    seeds = ((name, seed) for name, rule in space.rewrites.items() for seed in rule.seeds())
    name, winograd = next((name, seed) for name, seed in seeds if seed.layout == "winograd")
    assert_right(build(space, Plan.of({name: winograd})), path, [normal(1, 24, 8, 8)])


IN_A_BRANCH = """!t = tensor<?x?xf32>
func.func @main(%a: !t, %b: !t, %start: !t, %is_taken: tensor<i1>) -> !t {
  %condition = tensor.extract %is_taken[] : tensor<i1>
  %c = scf.if %condition -> !t {
    %product = linalg.matmul ins(%a, %b : !t, !t) outs(%start : !t) -> !t
    scf.yield %product : !t
  } else {
    scf.yield %b : !t
  }
  return %c : !t
}"""


def test_what_an_op_in_a_branch_demands_holds_only_there(plans, build):
    a, b, start = normal(5, 9), normal(9, 20), normal(5, 20)
    space = plans(sources.write("branch.mlir", IN_A_BRANCH), inputs=[a, b, start, np.array(True)])
    binary = build(space, plan := space.seeds()[0])
    assert space.not_in_force(plan, binary) == []
    np.testing.assert_allclose(outputs(binary.path, [a, b, start, np.array(True)])[0], a @ b + start, atol=1e-5)
    np.testing.assert_array_equal(outputs(binary.path, [a, a, b, np.array(False)])[0], a)


def test_an_image_may_have_open_channels_under_fixed_filters(plans, build):
    path = save_onnx("g (float[1,c,6,6] x) => (float[1,16,4,4] y) { y = Conv(x, w) }", w=normal(16, 16, 3, 3))
    space = plans(path, dims={"c": [16, 16]})
    assert_right(build(space, space.seeds()[0]), path, [normal(1, 16, 6, 6)])


@pytest.mark.parametrize(("steps", "calls"), [(3, 3), (17, 1)])
def test_a_short_loop_is_unrolled_and_a_long_one_packs_no_weights_in_its_steps(plans, build, steps, calls):
    text = """g (float[8,64] x) => (float[8,64] y) {
        y = Loop<body = b (int64 i, bool go, float[8,64] h) => (bool again, float[8,64] next) {
            again = Identity(go)  m = MatMul(h, w)  next = Tanh(m) }>(steps, yes, x) }"""
    space = plans(path := save_onnx(text, w=normal(64, 64) / 9, steps=np.int64(steps), yes=np.True_))
    binary = build(space, space.seeds()[0])
    (rewrite,) = space.rewrites.values()
    assert (rewrite.match.count, rewrite.match.constant_weights) == (calls, True)
    assert binary.dispatch_count == calls
    assert_right(binary, path, [normal(8, 64)])
