"""A check of delivered folders: whether their rules are still in force, and their answers right."""

from tilegauge.core.units import plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import CheckRow
from tilegauge.report.account import Account, Fact, Facts, stopped
from tilegauge.report.answers import answers, with_doubt
from tilegauge.report.kinds.precisions import with_errors


def _rules(row: CheckRow) -> Fact:
    if row["status"] in FAILED:
        return Fact(row["name"], [stopped(row["reason"]), *row["stale_rules"]], "bad")
    count = row["rules"]
    few = {0: "It compiles, and has no rules.", 1: "Its one rule is in force."}
    return Fact(row["name"], [few.get(count, f"All {count} rules are in force.")])


def account(result: Result[CheckRow]) -> Account:
    rows, failed = result.results, result.failed
    headline = f"{len(failed) or len(rows):,} of {plural(len(rows), 'folder')} {'failed' if failed else 'passed'}"
    headline, tone = with_doubt(headline, "bad" if failed else "good", rows)
    exhibits = [Facts("Rules", [_rules(row) for row in rows])]
    return Account(
        title="Check", headline=headline, tone=tone, answers=with_errors(answers(rows), rows), exhibits=exhibits
    )
