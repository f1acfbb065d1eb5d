"""The configurations of one problem on one target, as a search sees them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from tilegauge.compiler.build import Build


class Config(Hashable, Protocol):
    """`str` gives the name shown to users."""

    @property
    def layout(self) -> str: ...

    def knobs(self) -> dict[str, Any]:
        """JSON that `Space.restore` takes."""
        ...


class Space(Protocol):
    def stock(self) -> Sequence[Any]:
        """What IREE's own flags give, with the default first."""
        ...

    def seeds(self) -> Sequence[Any]:
        """Configurations derived from the machine, the most promising first."""
        ...

    def neighbours(self, config: Any) -> Sequence[Any]:
        """Configurations one change away."""
        ...

    def build(self, config: Any) -> Build: ...

    def restore(self, knobs: Mapping[str, Any]) -> Config: ...


def walk(space: Space) -> Iterator[Config]:
    """Every configuration once: stock, then seeds, then outwards from the seeds."""
    queue = list(dict.fromkeys([*space.stock(), *space.seeds()]))
    seen = set(queue)
    for position, config in enumerate(queue):
        yield config
        if position + 1 == len(queue):
            found = dict.fromkeys(near for known in queue for near in space.neighbours(known) if near not in seen)
            seen.update(found)
            queue.extend(found)
