"""What a decoder's function `step` says of its cache, which it writes in place.

`step` takes the inputs of `main`, and then the number of tokens that the cache holds. Each tensor of the cache has a
capacity in place of that length, the same for all, and must have room for the new tokens. `step` gives the outputs of
`main`, where the cache keeps its capacity. A call that fails has changed none of the tokens that the cache held.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

STEP_FUNCTION = "step"
CACHE_ATTRIBUTE = "tilegauge.cache"  # among that function's reflection attributes, a layout in JSON
_SPARE_TOKENS = 5


class CacheTensor(NamedTuple):
    output: int
    input: int
    axis: int  # along which it grows


@dataclass(frozen=True)
class CacheLayout:
    tensors: tuple[CacheTensor, ...]
    new_tokens: int | tuple[int, int]  # their number, or an input and the axis that tells it
    passed_on: tuple[tuple[int, int], ...] = ()  # an output and the input that it is, such as a cross-attention's keys

    @classmethod
    def from_json(cls, text: str) -> "CacheLayout":
        fields = json.loads(text)
        new_tokens = fields["new_tokens"]
        return cls(
            tuple(CacheTensor(*tensor) for tensor in fields["tensors"]),
            new_tokens if isinstance(new_tokens, int) else (new_tokens[0], new_tokens[1]),
            tuple((output, input) for output, input in fields["passed_on"]),
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def length_of(self, shapes: Sequence[Sequence[int]]) -> int:
        """Returns the length of the cache among the inputs of `main`, or its capacity among those of `step`."""
        return shapes[self.tensors[0].input][self.tensors[0].axis]

    def new_of(self, shapes: Sequence[Sequence[int]]) -> int:
        return self.new_tokens if isinstance(self.new_tokens, int) else shapes[self.new_tokens[0]][self.new_tokens[1]]

    def with_spare_room(self, shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        """Returns the shapes of a call of `main` as they are in a session, whose cache is seldom just full."""
        capacity, roomy = self.length_of(shapes) + self.new_of(shapes) + _SPARE_TOKENS, list(map(list, shapes))
        for tensor in self.tensors:
            roomy[tensor.input][tensor.axis] = capacity
        return tuple(map(tuple, roomy))
