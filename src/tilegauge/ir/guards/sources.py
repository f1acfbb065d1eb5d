"""Which of a function's inputs each of its values depends on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reading.open_shapes import inputs_of

_MOST_NAMES = 3
_SIZE_OPS = ("tensor.dim", "hal.buffer_view.dim")


@dataclass(frozen=True)
class Sources:
    """Inputs, by their positions."""

    data: frozenset[int] = frozenset()  # whose elements matter
    sizes: frozenset[int] = frozenset()  # whose shapes do
    has_state: bool = False  # it may also differ from one call, or one step of a loop, to the next

    @property
    def vary(self) -> bool:
        return bool(self.data or self.sizes or self.has_state)


def joined(parts: Iterable[Sources]) -> Sources:
    parts = list(parts)
    data, sizes = (n for part in parts for n in part.data), (n for part in parts for n in part.sizes)
    return Sources(frozenset(data), frozenset(sizes), any(part.has_state for part in parts))


class Dependence:
    def __init__(self, function: Op, names: Sequence[str]) -> None:
        self._names = names
        self._of: dict[Value, Sources] = {}
        for at, value in enumerate(inputs_of(function)):
            self._of[value] = Sources(frozenset([at]), frozenset([at]))
        self._follow(function)

    def of(self, *values: Value) -> Sources:
        return joined(self._of[value] for value in values if value in self._of)

    def named(self, sources: Sources) -> str:
        """Names the inputs whose elements matter, or else those whose shapes do."""
        names = [self._names[at] for at in sorted(sources.data or sources.sizes) if at < len(self._names)]
        more = [f"{len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
        return ", ".join([*names[:_MOST_NAMES], *more]) or "the model's own values"

    def _follow(self, holder: Op) -> None:
        for op in holder.body:
            sources = self.of(*op.operands, *(operand for inner in op.walk() for operand in inner.operands))
            if op.name in _SIZE_OPS:
                sources = replace(sources, data=frozenset())
            elif op.name == "util.global.load" and not op.has("is_immutable"):
                sources = Sources(has_state=True)
            elif op.name.startswith("scf."):
                self._of |= dict.fromkeys(op.block_arguments, joined([sources, Sources(has_state=True)]))
                self._follow(op)
            self._of |= dict.fromkeys(op.results, sources)
