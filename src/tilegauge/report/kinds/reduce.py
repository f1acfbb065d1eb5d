"""A reduction: the fault, how little of the program still shows it, and where that lies."""

import shlex
from collections.abc import Iterator

from tilegauge.core.kernel_names import short_names
from tilegauge.core.units import few, format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import ReduceRow
from tilegauge.report.account import Account, Fact, Facts, stopped

_FAULTS = {
    "compile_failed": "does not compile",
    "crashed": "crashes",
    "timed_out": "hangs",
    "wrong": "gives a wrong answer",
    "slower": "is slower in B",
}


def _what_is_left(row: ReduceRow) -> Iterator[Fact]:
    size = [f"{plural(row['ops'], 'op')} of {row['base_ops']:,}"] if "ops" in row and "base_ops" in row else []
    if "dispatch_count" in row:
        size.append(plural(row["dispatch_count"], "dispatch"))
    if "lines" in row:
        size.append(plural(row["lines"], "line"))
    yield Fact("Source", [f"{', '.join(size)}."])
    if flags := row.get("flags"):
        yield Fact("Flags", [f"{len(flags)} of {len(row.get('base_flags', flags))}: `{shlex.join(flags)}`"])
    elif row.get("base_flags"):
        yield Fact("Flags", [f"None of your {plural(len(row['base_flags']), 'flag')} is needed."])
    if "dispatch" in row:
        yield Fact("Dispatch", [*short_names([row["dispatch"]]).values()])
    if row.get("nodes"):
        yield Fact("From", [few(row["nodes"], 5)])
    if data := row.get("user_data"):
        yield Fact("Your data", [f"It still holds {few(data, 5)}; look before you publish it."], "unsure")
    else:
        yield Fact("Your data", ["It holds no weight or input of yours."])


def _speed(row: ReduceRow) -> Iterator[str]:
    if ratio := row.get("ratio"):
        after_ns, before_ns = row["median_ns"], row.get("base_median_ns")
        times = f": {format_ns(after_ns)} to {format_ns(before_ns)}" if after_ns and before_ns else ""
        yield f"Reduced, B takes {ratio:.2f}x A's time{times}."


def account(result: Result[ReduceRow]) -> Account:
    row = result.results[0]
    verdict = [stopped(f"{row['status']}: {row['reason']}" if row["reason"] else row["status"])]
    if "fault" not in row:
        headline = f"Nothing fails in {row['name']}, so there is nothing to reduce"
        return Account(title="Reduction", headline=headline, tone="unsure", answers=Fact("Answers", verdict))
    lines = f", and {plural(row['lines'], 'line')} show it" if "lines" in row and row["lines"] > 1 else ""
    folder = row.get("reproducer", ".")
    return Account(
        title="Reduction",
        headline=f"{row['name']} {_FAULTS.get(row['fault'], row['fault'])}{lines}",
        answers=Fact(
            "Answers" if row["fault"] == "slower" else "Fault", verdict, "" if row["fault"] == "slower" else "bad"
        ),
        speed=list(_speed(row)),
        unmeasured=[] if row.get("finished", True) else ["It was stopped early; a larger `--budget` may cut more."],
        next_steps=[
            f"`sh {shlex.quote(f'{folder}/run.sh')}` shows the fault, and {folder}/issue.md is ready to paste."
        ],
        explanations=[Facts("What is left", list(_what_is_left(row)))],
    )
