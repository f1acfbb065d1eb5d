"""How a problem's builds are timed and searched. A kernel's builds are small and quick, and a whole model's are not."""

from dataclasses import dataclass

BURST_NS = 6_000_000  # long enough to settle into, and short next to the drift of a shared machine


@dataclass(frozen=True)
class Pace:
    """How long builds are timed, and what margins they get in a search. The defaults are a kernel's."""

    name: str = "kernel"  # a runner keeps the modules of one problem for each name
    budget_s: float = 30.0  # of `tune`, unless the user gives one
    burst_ns: int = BURST_NS
    # A burst starts with another build's data in the caches. A longer call makes up for that by itself.
    warm_up_below_ns: int = 10_000_000
    # How far behind the fastest a candidate may be after each round of a race, and still get another.
    margins: tuple[float, ...] = (3.0, 2.0, 1.6, 1.4, 1.3, 1.25, 1.2, 1.2, 1.15, 1.15, 1.1)
    leaders: int = 2  # the fastest builds, which run in every race
    rivals: int = 1  # the best builds of other layouts, which do too
    stock_margin: float = 1.25  # further sets of stock flags are tried while one comes this close to the best build
    by_dispatch: bool = False  # each dispatch has choices of its own, which a profile tells apart
    holds_weights: bool = False  # and perhaps state; such a build is slow to load, and never copied or kept for long
    has_second_reference: bool = False  # the default build gives answers even where something else does


KERNEL = Pace()
MODEL = Pace(
    name="model",
    budget_s=300.0,
    burst_ns=40_000_000,
    warm_up_below_ns=150_000_000,
    margins=(2.0, 1.5),
    leaders=1,
    rivals=0,
    stock_margin=1.05,
    by_dispatch=True,
    holds_weights=True,
    has_second_reference=True,
)
