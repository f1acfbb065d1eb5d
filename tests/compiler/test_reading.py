"""The typed views of MLIR, on IREE's own bindings."""

import gc

import pytest

from tilegauge.ir.ops import Index, Place, UnreadableIr, parse

pytestmark = pytest.mark.fast

SOURCE = r"""
func.func @main(%a: tensor<?x9x4xf8E4M3FN>, %b: tensor<3x4x8xi4>, %c: tensor<?x4x8xf32>) -> tensor<?x4x8xf32> {
  %r = linalg.generic {
      indexing_maps = [affine_map<(n, w, f, x, c) -> (n, w * 2 + x, c)>,
                       affine_map<(n, w, f, x, c) -> (x, c, f)>,
                       affine_map<(n, w, f, x, c) -> (n, w + 1, c floordiv 2)>,
                       affine_map<(n, w, f, x, c) -> (n, w, f)>],
      iterator_types = ["parallel", "parallel", "parallel", "reduction", "reduction"]}
      ins(%a, %b, %a : tensor<?x9x4xf8E4M3FN>, tensor<3x4x8xi4>, tensor<?x9x4xf8E4M3FN>) outs(%c : tensor<?x4x8xf32>) {
  ^bb0(%x: f8E4M3FN, %y: i4, %z: f8E4M3FN, %sum: f32):
    linalg.yield %sum : f32
  } -> tensor<?x4x8xf32> loc(fused["a \"node\"\\é", callsite("model.py":3:1 at "main.py":9:1)])
  return %r : tensor<?x4x8xf32>
}
"""


def test_an_op_outlives_the_text_that_it_was_read_from():
    op, end = parse(SOURCE).symbols("func.func")["main"].body
    gc.collect()
    assert op.results[0].users == [end] and {end.operands[0].producer} == {op}
    assert [value.argument_number for value in op.operands] == [0, 1, 0, 2]
    assert op.places == [Place('a "node"\\é'), Place("model.py", 3), Place("main.py", 9)]


def test_loops_and_types_of_any_width():
    (op,) = parse(SOURCE).walk("linalg.generic")
    image, filters, *_ = (value.type for value in op.operands)
    assert (image.shape, image.dtype.bits, image.tensor) == ((None, 9, 4), 8, None)
    assert (filters.tensor.spelling, filters.dtype.bits) == ("3x4x8xi4", 4)
    assert op.extents == (None, 4, 8, 3, 4) and op.reductions == [3, 4]
    assert op.indexing_maps[0].indices[1] == Index(((1, 2), (3, 1)))
    assert op.indexing_maps[2].indices[1:] == (Index(((1, 1),), 1), None)
    assert op.indexing_maps[2].loops == (0, None, None)


def test_what_is_not_mlir_is_a_short_error():
    with pytest.raises(UnreadableIr, match="'nonesuch' is unknown"):
        parse("nonesuch")
