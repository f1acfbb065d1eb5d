"""The op that moves a cache's newest rows forward, to where a padded batch wants them."""

from tilegauge.ir.marks import MOVED_ROWS_ATTRIBUTE


def moved_rows(cache: str, first_rows: str, empty: str, type: str, past: str, count: str) -> str:
    """Spells an op that gives the cache with its `count` rows after the `past` ones at `first_rows`, and then zeros.

    The cache's axes are batch, head, row and feature. `first_rows` has an i32 for each batch, from 0 to `past`.
    """
    batches, *_, element = type.removeprefix("tensor<").removesuffix(">").split("x")
    loops, kinds = "(b, h, r, f)", ", ".join(['"parallel"'] * 4)
    return f"""linalg.generic {{indexing_maps = [affine_map<{loops} -> (b)>, affine_map<{loops} -> {loops}>],
    iterator_types = [{kinds}]}} ins({first_rows} : tensor<{batches}xi32>) outs({empty} : {type})
    attrs = {{{MOVED_ROWS_ATTRIBUTE}}} {{
^bb0(%first_word: i32, %unread: {element}):
  %batch = linalg.index 0 : index
  %head = linalg.index 1 : index
  %row = linalg.index 2 : index
  %feature = linalg.index 3 : index
  %first_row = arith.index_cast %first_word : i32 to index
  %number = arith.subi %row, %first_row : index
  %is_new = arith.cmpi ult, %number, {count} : index
  %is_old = arith.cmpi slt, %row, %first_row : index
  %appended = arith.addi {past}, %number : index
  %source = arith.select %is_new, %appended, %row : index
  %element = tensor.extract {cache}[%batch, %head, %source, %feature] : {type}
  %is_kept = arith.ori %is_new, %is_old : i1
  %nothing = arith.constant 0.0 : {element}
  %chosen = arith.select %is_kept, %element, %nothing : {element}
  linalg.yield %chosen : {element}
}} -> {type}"""
