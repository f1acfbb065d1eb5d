"""What a rewrite replaces: an op with the views before it and its epilogue."""

from dataclasses import dataclass, field

from tilegauge.ir.access import Access
from tilegauge.ir.loops import Loops
from tilegauge.ir.matching.epilogue import Epilogue, Input
from tilegauge.ir.matching.subgraph import Subgraph
from tilegauge.ir.ops import Place
from tilegauge.ir.recurrence import Recurrence
from tilegauge.ir.sizes import Size, sampled, with_sizes
from tilegauge.ir.types import TensorType

ROWS = "row_reduction"  # the `op` of a softmax or a norm
ATTENTION = "attention"
CHAIN = "chain"
RECURRENCE = "recurrence"
CONCATENATION = "tensor.concat"
CHANNEL_COPIES = (CONCATENATION, "tensor.extract_slice")


@dataclass(frozen=True)
class Blocks:
    """Weights that stand for `scale * (code - zero_point)`, where those two stay the same along the innermost loop.

    The match's right operand has the unsigned codes, and its argument holds them packed in bytes.
    """

    scale: Input
    zero_point: Input  # in unsigned bytes
    may_round: bool  # the left operand, to int8 with a scale for each block


@dataclass(frozen=True)
class Occurrence:
    """One place of a match. Each is known by the `position` of its last op, among the ops of the module."""

    position: int
    name: str  # of its main op's node, or else that op's line in the source
    producers: tuple[int | None, ...]  # for each argument, the position of the op that makes it
    has_other_readers: bool  # some op that is of no match reads its result


@dataclass(frozen=True)
class Match:
    """Stands for all the places in a module that have the same subgraph."""

    op: str
    loops: Loops  # a windowed operand's extents leave out its padding, and `pad` is that in front
    lhs: Input
    result: Access
    epilogue: Epilogue
    arguments: tuple[TensorType, ...]
    result_type: TensorType
    subgraph: Subgraph
    places: tuple[Place, ...]  # of its ops
    source: str  # its ops as a program of their own
    argument_numbers: tuple[int | None, ...]  # which of the function's arguments each of its own is, if it is one
    # For each argument, the first that is the same value in the first of those places. Elsewhere they may differ.
    first_reads: tuple[int, ...] = field(default=(), compare=False)
    combiner: str = ""  # the `arith` op that reduces
    rhs: Input | None = None  # pooling has no weights
    outside: str | None = None  # what padding holds, as a typed literal; None for an encoding's zero point
    constant_weights: bool = False
    blocks: Blocks | None = None
    # An attention is its second contraction, with these two before it: the scores, and the work along their rows.
    stages: tuple["Match", ...] = ()
    # A chain is all of these, which have its arguments. Each but the first reads what the one before passes on.
    links: tuple["Match", ...] = ()
    recurrence: Recurrence | None = None  # the layer, where the op is a call of its function
    first_channel: int = 0  # that a slice takes
    count: int = 1
    occurrences: tuple[Occurrence, ...] = field(default=(), compare=False)  # in the order of the module
    # Larger subgraphs that hold this one with sizes that do not suit it, each with the node that is its op there.
    unsuitable: tuple[tuple[Subgraph, int], ...] = ()
    misaligned: tuple[int, ...] = ()  # the arguments that, in some place, may not start at a multiple of `ALIGNMENT`
    is_traced: bool = False  # it was found after `RESOLVING_PASSES`
    is_nested: bool = False  # one of its places lies in a loop or a branch
    stated_flops: Size | None = None  # for one that a rewrite makes of another: that one's work, or 0 for none of it

    @property
    def flops(self) -> Size:
        """The op's own work, however a rewrite does it."""
        if self.stated_flops is not None:
            return self.stated_flops
        return self.loops.flops // self.loops.lhs.spread // (1 if self.rhs else 2) + (
            self.stages[0].flops if self.stages else 0
        )

    @property
    def sizes(self) -> list[Size]:
        """The sizes of all the match's arguments."""
        return [size for type in self.arguments for size in type.shape]

    def in_case(self, case: int) -> "Match":
        """Returns the match with the open sizes of the case of that number. Its source stays open."""
        return with_sizes(self, lambda size: sampled(size, case))

    @property
    def nodes(self) -> list[str]:
        """The names in its ops' locations, such as those of ONNX nodes."""
        return [place.name for place in self.places if place.line is None]

    @property
    def is_encoded(self) -> bool:
        return bool(self.blocks) or any(operand and operand.encoding for operand in (self.lhs, self.rhs))

    @property
    def is_transposed(self) -> bool:
        return self.loops.lhs.spread > 1

    @property
    def is_plain(self) -> bool:
        """Whether it is one reduction, of operands that stand for themselves, with no zeros between their elements."""
        is_other = self.stages or self.links or self.recurrence or self.op in CHANNEL_COPIES
        return not (self.is_encoded or self.is_transposed or is_other)

    def __str__(self) -> str:
        if self.links:
            return ", then ".join(map(str, self.links))
        operands = f"{self.loops.lhs.type.spelling} {self.loops.rhs.type.spelling}"
        strides = [axis.terms[0][1] for axis in self.loops.lhs.axes if len(axis.terms) > 1]
        stride = f" stride {'x'.join(map(str, strides))}" if max(strides, default=1) > 1 else ""
        return f"{self.op.removeprefix('linalg.')} {operands}{stride}"
