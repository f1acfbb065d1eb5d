"""The limits on what a build costs, and the verdict that `git bisect` needs."""

from collections.abc import Mapping, Sequence
from typing import Literal, TypeAlias

from tilegauge.api.comparing.rows import note_regression
from tilegauge.core.units import few
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import CompareRow

Limits: TypeAlias = Mapping[str, float]  # the share by which each figure of a build may grow, by its key in a row
Sought: TypeAlias = Literal["time", "answers", "build", "any"]


def _figures(row: CompareRow) -> dict[str, tuple[float | None, float | None]]:
    return {
        "compile_ns": (row.get("base_compile_ns"), row.get("compile_ns")),
        "module_bytes": (row.get("base_module_bytes"), row.get("module_bytes")),
        "dispatch_count": (row.get("base_dispatch_count"), row.get("dispatch_count")),
    }


def gate_builds(rows: Sequence[CompareRow], limits: Limits) -> list[str]:
    """Notes a regression in each row whose build has grown past a limit. Warns of the rows that lack a figure."""
    warnings = []
    for figure, limit in limits.items():
        unknown = []
        for row in (row for row in rows if row["verdict"] not in ("appeared", "vanished")):
            before, after = _figures(row)[figure]
            if before is None or after is None:
                unknown.append(row["name"])
            elif after > (1 + limit) * before:
                note_regression(row, figure)
        if unknown:
            warnings.append(
                f"{figure} is not known of both sides of {few(unknown)}, so its limit was not applied there"
            )
    return warnings


def is_bad(result: Result[CompareRow], sought: Sought) -> bool | None:
    """Says whether B has the fault that is sought, or returns None if that cannot be judged."""
    rows = [row for row in result.results if row["verdict"] != "appeared"]
    found = {what for row in rows for what in row.get("regressed_in", ())}
    limited = set(result.settings.get("limits", ()))
    kinds = {"time": {"time", "case"}, "answers": {"answers"}, "build": limited, "any": found}[sought]
    if found & kinds or (sought == "any" and result.regressions):
        return True
    if not rows or any(row["verdict"] == "vanished" or {row["status"], row["base_status"]} & FAILED for row in rows):
        return None
    is_known = all(None not in _figures(row)[figure] for row in rows for figure in limited)
    if sought == "build" or (sought == "any" and not is_known):
        return False if is_known else None
    if sought == "answers":
        return False if all(row["status"] == "ok" for row in rows) else None
    limit = 1 + result.settings.get("threshold", 0)
    timed = [one for row in rows for one in (row, *row.get("cases", ()))]
    is_cleared = all(one.get("verdict") == "same" or 0 < (one.get("ratio_high") or 0) <= limit for one in timed)
    return False if is_cleared else None
