"""What we leave in the IR, to find an op again once the compiler has worked on it."""

STEP_ATTRIBUTE = "tilegauge.step"
# A dispatch that we wrote ourselves states its work, since it has no linalg ops to read that from.
FLOPS_ATTRIBUTE, BYTES_ATTRIBUTE = "tilegauge.flops", "tilegauge.bytes"
OPEN_COUNT = -1  # for work that depends on an open size
INTEGER_ATTRIBUTE = "tilegauge.integer"  # on one whose products are of integers
HALF_ATTRIBUTE = "tilegauge.half"  # on one for a GPU whose products are of 16-bit floats
MAY_ROUND_ATTRIBUTE = "tilegauge.may_round"  # on a contraction whose left operand may be rounded to int8, by block
GUARDED_ATTRIBUTE = "tilegauge.guarded"  # on a select that lets a good index or divisor through, and replaces a bad one
RECURRENCE_ATTRIBUTE = "tilegauge.recurrence"  # on a function that is a whole recurrent layer, and on its call
RESERVED_ATTRIBUTE = "tilegauge.reserved"  # on an op of a large match, whose sizes do not suit a smaller one's rewrite
MOVED_ROWS_ATTRIBUTE = "tilegauge.moved_rows"  # on the op that moves a cache's new rows forward in a padded batch
STEP_BODY = "step$async"  # the function that has a decoder's ops, where `main` only copies its cache and calls `step`
SHARED_PREFIX = "shared_"  # of an executable or a function that several others call, and that is named by its content
REWRITES_FILE = "rewrites.mlir"
REWRITE_MARK = "tilegauge.rewrite:"  # with the rewrite's name after it, the location of an op that it wrote


def step_attribute(step: str) -> str:
    return f'{STEP_ATTRIBUTE} = "{step}"'
