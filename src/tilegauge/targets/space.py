"""The configurations of one problem on one target, as a search sees them."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, Protocol, TypeAlias, TypeVar

from tilegauge.compiler.build import Build

C = TypeVar("C")
Knobs: TypeAlias = dict[str, Any]  # a configuration as JSON; each kind has keys of its own


class Config(Hashable, Protocol):
    """One configuration of a problem or of a rule. `str` gives the name shown to users."""

    @property
    def layout(self) -> str:
        """What a configuration has in common with those that differ from it only in sizes."""

    def knobs(self) -> Knobs: ...

    def with_sizes(self, text: str) -> "Config":
        """Returns the configuration with the sizes that a name holds, or as it is if that has none of its kind."""


class Choices(Protocol):
    """The configurations of a whole problem, or of one rule of a model."""

    def seeds(self) -> Sequence[Any]:
        """Returns configurations derived from the machine, the most promising first."""

    def neighbours(self, config: Any) -> Sequence[Any]:
        """Returns the configurations that are one change away."""

    def restore(self, knobs: Knobs) -> Config:
        """Returns the configuration that has these knobs."""


class Space(Choices, Protocol):
    """Choices that can each be built."""

    def stock(self) -> Sequence[Any]:
        """Returns IREE's default, and then the sets of its own flags that can win, the likeliest first."""

    def build(self, config: Any) -> Build: ...


def mixed(families: Iterable[Iterable[tuple[float, C]]], penalty: float) -> list[tuple[float, C]]:
    """Ranks seeds by their cost. Each further one of a family counts as `penalty` slower, to give others their turn."""
    ranked = [enumerate(sorted(family, key=lambda seed: seed[0])) for family in families]
    seeds = [(cost * (1 + penalty * place), config) for family in ranked for place, (cost, config) in family]
    return sorted(seeds, key=lambda seed: seed[0])


def walk(space: Space) -> Iterator[Config]:
    """Yields every configuration once: stock, then seeds, then outwards from the seeds."""
    yield from space.stock()
    wave = list(dict.fromkeys(space.seeds()))
    seen = {*space.stock(), *wave}
    while wave:
        yield from wave
        wave = list(dict.fromkeys(near for known in wave for near in space.neighbours(known) if near not in seen))
        seen.update(wave)


def named(choices: Choices, text: str) -> Config | None:
    """Returns the configuration that is printed as `text`. It may have any sizes, in a form that suits the problem."""
    seeds = choices.seeds()
    known = chain(seeds, (near for seed in seeds for near in choices.neighbours(seed)))
    return next((config for config in (one.with_sizes(text) for one in known) if str(config) == text), None)
