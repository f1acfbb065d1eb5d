"""Hands a comparison's worst regression to `reduce`, which writes the folder to file with IREE."""

from collections.abc import Sequence
from pathlib import Path

from tilegauge.api.options import CompareOptions, Listener
from tilegauge.api.reduce import ReduceRequest, reproduce
from tilegauge.core.units import format_ns
from tilegauge.frontends.problems import Problem
from tilegauge.records.result import Result
from tilegauge.records.schema import CompareRow

_MOST_KERNELS = 3


def notes_of(row: CompareRow) -> list[str]:
    """Returns paragraphs of Markdown on what changed in the whole program, for a report to file."""
    notes = []
    if name := row.get("first_wrong_dispatch"):
        notes.append(f"In the whole program, the first dispatch whose result differs is `{name}`.")
    if names := row.get("uncompared_dispatches"):
        notes.append(f"The fault may lie just before it, in `{'`, `'.join(names)}`: A has no result of the same op.")
    for kernel in [kernel for kernel in row.get("kernels", ()) if kernel.get("changes")][:_MOST_KERNELS]:
        before_ns, after_ns = kernel["base_total_ns"], kernel["total_ns"]
        times = (
            f" went from {format_ns(before_ns)} to {format_ns(after_ns)} a call, and" if before_ns and after_ns else ""
        )
        lines = [f"- {one['what']}: `{one['a']}` in A, `{one['b']}` in B" for one in kernel.get("changes", ())]
        notes.append("\n".join([f"In the whole program, `{kernel['name']}`{times} changed so:", "", *lines]))
    return notes


def add_reproducer(
    result: Result[CompareRow],
    sources: Sequence[tuple[Problem, Problem]],
    output: Path,
    threshold: float,
    options: CompareOptions,
    listener: Listener | None,
) -> None:
    """Writes that of the first row that stopped verifying, or else of the slowest. `sources` are each row's A and B."""
    rows, warnings = list(zip(result.results, sources, strict=True)), result.summary.setdefault("warnings", [])
    broken = [pair for pair in rows if "answers" in pair[0].get("regressed_in", ())]
    slower = sorted(
        (pair for pair in rows if "time" in pair[0].get("regressed_in", ())), key=lambda pair: -(pair[0]["ratio"] or 0)
    )
    if not (broken or slower):
        warnings.append(f"nothing failed or got slower, so no reproducer was written to {output}")
        return
    row, (a, b) = (broken or slower)[0]
    problem_a = None if a == b else a
    request = ReduceRequest(b, output, options, threshold, ratio=row["ratio"], problem_a=problem_a, notes=notes_of(row))
    reduced = reproduce(request, listener)
    if "reproducer" in reduced:
        row["reproducer"] = reduced["reproducer"]
    else:
        warnings.append(f"no reproducer of {row['name']} was written: {reduced['reason']}")
