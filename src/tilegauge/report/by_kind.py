"""Hands a result to the module that knows its kind. Any other kind shows what every row has."""

from collections.abc import Callable
from dataclasses import replace

from tilegauge.core.tables import table_of
from tilegauge.core.units import few, plural
from tilegauge.records.result import Result
from tilegauge.report import columns
from tilegauge.report.account import Account
from tilegauge.report.answers import answers
from tilegauge.report.fitting_times import with_fitting_times
from tilegauge.report.kinds import bench, bisect, capture, check, compare, profile, reduce, tune
from tilegauge.report.short_names import shortened

_KINDS: dict[str, Callable[[Result], Account]] = {
    "bench": bench.account,
    "tune": tune.account,
    "profile": profile.account,
    "capture": capture.account,
    "compare": compare.account,
    "check": check.account,
    "reduce": reduce.account,
    "bisect": bisect.account,
}


def account_of(result: Result) -> Account:
    if not result.results and result.kind != "capture":
        return Account(title=result.kind.capitalize(), headline="Nothing was measured", tone="unsure")
    fitting, withheld = with_fitting_times(shortened(result))
    account = _KINDS.get(result.kind, _any_kind)(fitting)
    if withheld:
        gap = f"For {few(withheld)}, the other side's stored time does not fit the ratio, so only the JSON has it."
        return replace(account, unmeasured=[*account.unmeasured, gap])
    return account


def _any_kind(result: Result) -> Account:
    rows, failed = result.results, result.failed
    return Account(
        title=result.kind.capitalize(),
        headline=f"{len(failed) or 'None'} of {plural(len(rows), 'row')} failed",
        tone="bad" if failed else "",
        answers=answers(rows),
        exhibits=[table_of("Rows", columns.ANY_KIND, rows)],
    )
