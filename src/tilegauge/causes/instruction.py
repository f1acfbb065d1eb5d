"""One machine instruction, in terms that are the same for every instruction set."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

Work: TypeAlias = Literal[
    "arithmetic",  # on floats, or on vectors of integers
    "division",  # or a square root
    "move",  # a plain load, store or copy
    "broadcast",
    "shuffle",
    "conversion",
    "gather",  # or a scatter, or the load or store of one lane
    "mask",
    "integer",  # on general registers: mostly indices and counters
    "branch",
    "call",
]


class Linear(NamedTuple):
    """A constant, plus registers that are each multiplied by a factor."""

    terms: tuple[tuple[str, int], ...]
    constant: int = 0


class Access(NamedTuple):
    """An instruction's load or store."""

    address: Linear
    size_bytes: int
    is_store: bool
    on_stack: bool  # at a fixed place in the function's frame, where the compiler keeps what no register holds


@dataclass(frozen=True, eq=False, slots=True)
class Instruction:
    """Registers go by the name of their widest form."""

    address: int
    text: str
    work: Work
    width_bytes: int = 0  # of the vector or the scalar that it works on
    is_scalar: bool = False
    reads: tuple[str, ...] = ()  # as data, and not as part of an address
    writes: tuple[str, ...] = ()
    access: Access | None = None
    target: int | None = None  # of a direct branch or call
    falls_through: bool = True
    result: Linear | None = None  # of integer arithmetic; a comparison's is the difference of its operands
    sets_flags: bool = False
    advances: tuple[str, int] | None = None  # an address register that the access moves on, and by how much

    @property
    def mnemonic(self) -> str:
        return self.text.partition(" ")[0]
