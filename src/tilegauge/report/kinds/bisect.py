"""A bisection: where a program first changes, how, and what each step of the search showed."""

import shlex
from collections.abc import Iterator

from tilegauge.core.tables import Column, table_of
from tilegauge.core.units import few, format_interval, format_ns, plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import BisectRow
from tilegauge.report.account import Account, Facts, stopped
from tilegauge.report.answers import answers
from tilegauge.report.kinds.kernel_changes import difference_facts

_MOST_KERNELS = 5
_FIGURES = {
    "dispatch_count": "has more dispatches",
    "module_bytes": "gets larger",
    "compile_ns": "compiles more slowly",
}
_COLUMNS = (
    Column("tried", "name", numeric=False),
    Column("change", "change", numeric=False, tones={"cannot tell": "unsure", "unsupported": "unsure"}),
    Column("status", "status", numeric=False),
    Column("before", "base_median_ns", format_ns, if_narrow="drop"),
    Column("after", "median_ns", format_ns, if_narrow="drop"),
    Column("ratio", "ratio", "{:.3g}x".format),
    Column("interval", "interval", if_narrow="drop first"),
)


def _what_happens(row: BisectRow) -> str:
    if row["change"] == "speed":
        ratio = row.get("ratio") or 1
        return f"takes {ratio:.3g} times as long" if ratio > 1 else f"is {1 / ratio:.3g} times as fast"
    if row["status"] in FAILED:
        failures = {"wrong": "gives another answer", "crashed": "crashes", "timed_out": "hangs"}
        return "stops compiling" if row["change"] == "compile" else failures.get(row["status"], "fails")
    if row.get("base_status") in FAILED:
        return "starts to compile" if row["change"] == "compile" else "stops failing"
    return next((words for figure, words in _FIGURES.items() if figure in row.get("regressed_in", ())), "changes")


def _speed(row: BisectRow) -> Iterator[str]:
    if (before_ns := row.get("base_median_ns")) and row["median_ns"] and (interval := _interval(row)):
        times = f"{format_ns(before_ns)} to {format_ns(row['median_ns'])}"
        yield f"A call goes from {times}: {row.get('ratio') or 1:.3g}x the time ({interval})."


def _interval(row: BisectRow) -> str | None:
    return format_interval(row.get("ratio_low"), row.get("ratio_high"))


def _gaps(result: Result[BisectRow]) -> Iterator[str]:
    if result.interrupted:
        yield "The search was stopped early."
    if unsure := [row["name"] for row in result.results if row["change"] == "cannot tell"]:
        hint = "A longer `--budget` or a larger `--threshold` tells apart times that are near it."
        yield f"Whether it changes with {few(unsure)} could not be told. {hint}"
    for row in result.results:
        if row["change"] == "unsupported":
            yield stopped(f"{row['name']} was left out: {row['reason']}")


def account(result: Result[BisectRow]) -> Account:
    rows, summary, candidates = result.results, result.summary, result.settings.get("candidates", [])
    program, first = summary.get("program", "The program"), summary.get("first_change")
    is_of_flags = result.settings.get("method") == "flags"
    base = "the build without these flags" if is_of_flags else few(candidates[:1])
    lines = [{**row, "interval": _interval(row)} for row in rows]
    exhibits = [table_of(f"Each, against {base}", _COLUMNS, lines)]
    name = " ".join(first) if isinstance(first, list) else first
    if not (row := next((row for row in rows if row["name"] == name), None)):
        among = f"with {plural(len(candidates), 'flag')}" if is_of_flags else f"after {base}"
        headline = f"No change in {program} shows {among}"
        return Account(
            title="Bisection", headline=headline, tone="unsure", unmeasured=list(_gaps(result)), exhibits=exhibits
        )
    if isinstance(first, list):
        headline = f"{program} {_what_happens(row)} with {name}"
        context = f"That takes {len(first)} of {plural(len(candidates), 'flag')}."
    else:
        headline = f"{program} first changes with {name}, where it {_what_happens(row)}"
        context = f"The last IREE that is known to be without the change is {summary.get('last_unchanged', base)}."
    verdict = answers([row])
    if row.get("base_status") in FAILED:
        before = stopped(f"Before, {row.get('base_status')}: {row.get('base_reason')}")
        verdict = verdict._replace(sentences=[before, *verdict.sentences])
    if dispatch := row.get("first_wrong_dispatch"):
        verdict = verdict._replace(sentences=[*verdict.sentences, f"The first dispatch that differs is {dispatch}."])
    changes = difference_facts(row)[:_MOST_KERNELS]
    next_step = "`-o DIR` writes a reproducer, with a report to file."
    if folder := summary.get("reproducer"):
        next_step = f"`sh {shlex.quote(f'{folder}/run.sh')}` shows it, and {folder}/issue.md is ready to paste."
    return Account(
        title="Bisection",
        headline=headline,
        summary=context,
        answers=verdict,
        speed=list(_speed(row)),
        unmeasured=list(_gaps(result)),
        next_steps=[next_step],
        explanations=[Facts("What changed", changes)] if changes else [],
        exhibits=exhibits,
    )
