"""What a benchmark offers to `run.py`: a table of docs/performance.md, in parts that are measured one at a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

Row = Sequence[str]


@dataclass
class Run:
    """What `run.py` was asked for, which it sets before it measures a table."""

    deliveries: Path = Path("build/bench/deliveries/by hand")  # folders that several tables time, from this very code
    verb: str = "tune"  # or `build`, to time first builds alone


RUN = Run()


@dataclass(frozen=True)
class Workload:
    """A model, the inputs that it is tuned on, and others that it is timed on. Inputs are by name, in order."""

    model: Path
    cases: Sequence[Mapping]
    unseen: Sequence[Mapping]
    budget_s: float | None = None  # without one, `tune` ends by itself
    flags: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    columns: Row  # the first holds text; a later one that does too has a name that ends in a colon
    parts: Mapping[str, Callable[[], Iterable[Row]]]
    totals: Callable[[Sequence[Row]], Iterable[Row]] = lambda rows: ()  # further rows, from all of the parts'
    # For parts that time a delivered module, which another commit's module can then be timed in alternation with.
    workloads: Mapping[str, Callable[[], Workload]] = field(default_factory=dict)
    has_untuned_form: bool = False  # its parts go by `RUN.verb`
    is_summarized: bool = False  # the page gets only the totals, and the terminal all rows


def in_scratch(measure: Callable[..., Iterable[Row]], *arguments: object) -> Iterable[Row]:
    """Calls `measure` with the arguments, and then an empty folder."""
    with TemporaryDirectory() as scratch:
        yield from measure(*arguments, Path(scratch))


def markdown(columns: Row, rows: Iterable[Row]) -> str:
    rule = ["---", *("---" if name.endswith(":") else "--:" for name in columns[1:])]
    names = [name.removesuffix(":") for name in columns]
    header, *lines = ("|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (names, *rows))
    return "\n".join([header, f"|{'|'.join(rule)}|", *lines])
