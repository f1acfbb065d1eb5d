"""The edits with which `reduce` makes a function smaller."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilegauge.core.fewest import fewest
from tilegauge.ir.editing.bypass import count_ops, without_op
from tilegauge.ir.editing.entry import plain_text
from tilegauge.ir.editing.resizing import dimensions, resized, resizings
from tilegauge.ir.editing.slices import Slicer
from tilegauge.ir.editing.weights import has_weights, with_weights

pytestmark = pytest.mark.fast


@given(
    st.integers(1, 60).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), min_size=1, max_size=4)))
)
def test_fewest_finds_just_the_items_that_are_needed(problem):
    count, needed = problem
    assert fewest(range(count), needed.issubset) == sorted(needed)


def function(arguments, body, result):
    return f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %y : {result} }}"


def shrunk(text, old, new, keeps_tables=True):
    """Returns the function for each dimension of the old size that can have the new one."""
    found, all = [], dimensions(text, "main", (), keeps_tables)
    for chosen in (one for one in all if one.size == old):
        ways = ({axis: size for one, size in way.items() for axis in one.axes} for way in resizings(all, chosen, new))
        found += [*filter(None, (resized(text, "main", way) for way in ways))][:1]
    return list(map(plain_text, found))


def test_the_equal_sizes_of_a_matmul_shrink_apart():
    square = "tensor<8x8xf32>"
    body = f"%y = linalg.matmul ins(%a, %b : {square}, {square}) outs(%c : {square}) -> {square}"
    texts = shrunk(function(f"%a: {square}, %b: {square}, %c: {square}", body, square), 8, 3)
    assert sorted(text.partition("ins(%arg0, %arg1 : ")[2].partition(")")[0] for text in texts) == [
        "tensor<3x8xf32>, tensor<8x8xf32>",
        "tensor<8x3xf32>, tensor<3x8xf32>",
        "tensor<8x8xf32>, tensor<8x3xf32>",
    ]


def test_a_reshape_and_a_slice_follow_a_size():
    body = """%a = tensor.expand_shape %x [[0, 1]] output_shape [4, 6] : tensor<24xf32> into tensor<4x6xf32>
        %y = tensor.extract_slice %a[0, 0] [2, 6] [1, 1] : tensor<4x6xf32> to tensor<2x6xf32>"""
    (text,) = shrunk(function("%x: tensor<24xf32>", body, "tensor<2x6xf32>"), 6, 3)
    assert "tensor<12xf32> into tensor<4x3xf32>" in text and "[2, 3] [1, 1]" in text


def test_a_table_keeps_its_size_where_a_stray_index_would_mislead():
    text = function("%t: tensor<10xf32>, %i: index", "%y = tensor.extract %t[%i] : tensor<10xf32>", "f32")
    assert not shrunk(text, 10, 2) and shrunk(text, 10, 2, keeps_tables=False)


def test_the_body_that_a_named_op_implies_is_no_op_to_take_out():
    type = "tensor<4x4xf32>"
    text = function(f"%x: {type}", f"%y = linalg.matmul ins(%x, %x : {type}, {type}) outs(%x : {type}) -> {type}", type)
    assert count_ops(text, "main") == 1
    assert ["linalg" in one for one in without_op(text, "main", 0, keeps_indices=True)] == [False]


def test_a_slice_has_only_the_weights_and_the_metadata_that_it_needs():
    text = """module attributes {exporter.author = "me"} {
      util.global private @w = dense<[1.5, 2.5]> : tensor<2xf32>
      func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {
        %w = util.global.load @w : tensor<2xf32>
        %a = arith.addf %x, %w : tensor<2xf32>
        %y = math.tanh %a : tensor<2xf32>
        return %y : tensor<2xf32> } }"""
    slicer = Slicer(text, "main")
    add, tanh = ([step] for step in slicer.steps)
    assert has_weights(slicer.cut(add, slicer.results_of(add)).text)
    for slice in (slicer.cut(add, slicer.results_of(add), slicer.constants), slicer.cut(tanh, slicer.outputs)):
        assert not has_weights(slice.text) and plain_text(slice.text).count("\n") == 4


@pytest.mark.parametrize("type", ["f32", "bf16", "i8", "i1"])
def test_weights_of_each_type_are_replaced(type):
    values = {"f32": "1.0, 2.0", "bf16": "1.0, 2.0", "i8": "1, 2", "i1": "true, false"}[type]
    tensor = f"tensor<10x{type}>"
    text = function("", f"%y = arith.constant dense<[{', '.join([values] * 5)}]> : {tensor}", tensor)
    assert has_weights(text) and not has_weights(with_weights(text, lambda one: np.ones(one.shape, one.dtype.numpy)))
