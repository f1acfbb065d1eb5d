"""What a target knows of the program that it compiles."""

from dataclasses import dataclass
from pathlib import Path

from tilegauge.ir.loops import Loops
from tilegauge.ir.reading.open_shapes import Shapes
from tilegauge.ir.sizes import typical
from tilegauge.ir.types import TensorType


@dataclass(frozen=True)
class Weights:
    type: TensorType
    data: bytes


@dataclass(frozen=True)
class Program:
    """A problem as a target sees it."""

    source: str | Path  # MLIR that we generated, or the user's file
    function: str
    arguments: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    loops: Loops | None  # of the op worth tuning, if there is one
    flops: int | None
    match: str | None = None  # finds that op in the user's source, whose layout is not ours to change
    kernels: int = 1  # that the compiler makes of the user's source
    launches: int = 1  # of each dispatch in one call; ours start each reduction from zero, so the answer is the same
    overhead_launches: int = 0  # see `Build`
    weights: Weights | None = None  # a generated op's right operand, where that is a constant and no argument
    flags: tuple[str, ...] = ()  # that the compiler needs for this source, on any target
    precision: str = "f32"  # that the user allows for its products of f32
    weights_file: Path | None = None  # the parameters of a large import
    timed_shapes: tuple[Shapes, ...] = ()  # of the arguments, in each case that is timed
    untuned_shapes: tuple[Shapes, ...] = ()  # in the cases of other sizes, which are only checked

    @property
    def size_bytes(self) -> int:
        """An estimate, where sizes are open."""
        constant_bytes = len(self.weights.data) if self.weights else 0
        return sum(typical(tensor.size_bytes) for tensor in (*self.arguments, *self.results)) + constant_bytes
