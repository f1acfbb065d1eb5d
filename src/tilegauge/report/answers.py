"""The start of every account: the verdict on the answers, what they were held to, and how far off they were."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilegauge.core.units import few
from tilegauge.records.result import FAILED
from tilegauge.records.schema import BaseRow, Outcome, ProblemFields
from tilegauge.report.account import Fact, stopped


class Checked(BaseRow, ProblemFields):
    """A row of any kind."""


def answers(rows: Sequence[Checked]) -> Fact:
    sentences = []
    for status, own in _by_status(rows).items():
        verdict = f"{len(own):,} of {len(rows):,} {status}" if rows[1:] else status
        if status == "ok":
            sentences.append(f"{verdict}. {_agreement(own)}")
            continue
        if rows[1:] and len(own) < len(rows):
            verdict += f" ({few([row_label(row) for row in own])})"
        reason = own[0]["reason"] if _have_one_reason(own) else ""
        if status == "compiled" and not reason:
            reason = "not run, so not checked"
        sentences.append(stopped(f"{verdict}: {reason}" if reason else verdict))
        if status == "wrong" and (references := _references(own)):
            sentences.append(f"Compared with {references}{error_note(own[0]) if len(own) == 1 else ''}.")
    sentences += _limits(rows)
    statuses = {row["status"] for row in rows}
    return Fact("Answers", sentences, "bad" if statuses & FAILED else "good" if statuses == {"ok"} else "unsure")


def _by_status(rows: Sequence[Checked]) -> dict[str, list[Checked]]:
    """Groups the rows, with the failures first and `ok` last."""
    groups: dict[str, list[Checked]] = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row["status"] not in FAILED, row["status"] == "ok")):
        groups[row["status"]].append(row)
    return groups


def _have_one_reason(rows: Sequence[Checked]) -> bool:
    return len({row["reason"] for row in rows}) == 1


def _references(rows: Sequence[Checked]) -> str:
    named = dict.fromkeys(row["checked_against"] for row in rows if row.get("checked_against"))
    return re.sub(r"\b(reference|expected output|default build)", r"the \1", ", or with ".join(named))


def _agreement(rows: Sequence[Checked]) -> str:
    references = _references(rows) or "a reference that this file does not name"
    if bounded := [(row, bound) for row in rows if (bound := row.get("error_bound"))]:
        worst, _ = max(bounded, key=lambda pair: (pair[0].get("error") or 0) / pair[1])
        which = f"; {row_label(worst)} is nearest to its bound" if rows[1:] else ""
        return f"The outputs agree with {references}{which}{error_note(worst)}."
    is_exact = all(row.get("error") == 0 for row in rows)
    return f"The outputs agree with {references}{', exactly' if is_exact else ''}."


def _limits(rows: Sequence[Checked]) -> Iterator[str]:
    """Says what an `ok` is worth less for."""

    def which(found: Sequence[Checked]) -> str:
        return f" ({few(list(dict.fromkeys(row['name'] for row in found)))})" if len(found) < len(rows) else ""

    # Known answers are named before the builds.
    builds = ("default build", "a stock build")
    if found := [row for row in rows if row["status"] == "ok" and row.get("checked_against", "").startswith(builds)]:
        yield f"Checked against {_references(found)}, not against a known answer{which(found)}."
    if found := [row for row in rows if row.get("inputs") == "made up" and row["status"] != "compiled"]:
        yield f"The inputs were made up{which(found)}; `--case` or `--input` gives real ones."


def error_note(row: Outcome) -> str:
    """Returns the error that was measured and its bound, in brackets; nothing where the answer had to be exact."""
    error, bound = row.get("error"), row.get("error_bound")
    if error is None or not bound:
        return ""
    if row.get("error_kind") == "norm":
        return f" (off by {_percent(error)} in the norm; {_percent(bound)} allowed)"
    return f" (off by {error:.2g}; {bound:.2g} allowed)"


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.1 else f"{share:,.0%}"


def row_label(row: Checked) -> str:
    config = row.get("config")
    is_one_of_several = config not in (None, "default") and not row.keys() & {"folder", "base_config"}
    return f"{row['name']} ({config})" if is_one_of_several else row["name"]


def reasons(rows: Sequence[Checked]) -> Iterator[str]:
    """Gives each row's reason, where `answers` has none that holds for all rows of its status."""
    for status, own in _by_status(rows).items():
        if not _have_one_reason(own):
            yield from (f"{row_label(row)}: {status}: {row['reason']}" for row in own if row["reason"])


def reproducer_note(row: Checked) -> str:
    """Says how to see a row's fault again, if its reason does not."""
    folder = row.get("reproducer")
    if not folder or row["status"] == "compile_failed":
        return ""
    if "first_wrong_node" not in row:
        return f"To reproduce it, run `sh {shlex.quote(f'{folder}/run.sh')}`."
    held = f"The first wrong node is {row['first_wrong_node']}; {shlex.quote(folder)} holds it"
    return f"{held} as a model of its own, to profile with `--case inputs.npz`."


def with_doubt(headline: str, tone: str, rows: Sequence[Checked]) -> tuple[str, str]:
    """Returns the headline and its tone, which must not cheer while answers are unverified."""
    if tone == "bad" or not (count := sum(row["status"] == "unverified" for row in rows)):
        return headline, tone
    whose = f"the answers of {count:,} of {len(rows):,}" if rows[1:] else "its answers"
    return f"{headline}; {whose} are unverified", "unsure"
