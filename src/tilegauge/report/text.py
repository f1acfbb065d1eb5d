"""Any result as text for a terminal, or for a pipe."""

from collections.abc import Iterator

from rich.text import Text

from tilegauge.core.terminal import wrapped
from tilegauge.core.units import format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow, ProfileRow, TuneRow
from tilegauge.report import columns
from tilegauge.report.by_kind import view_of
from tilegauge.report.kinds.bench import result_table
from tilegauge.report.kinds.cases import case_tables, checked_note
from tilegauge.report.kinds.nodes import node_table
from tilegauge.report.kinds.profile import dispatch_table, error_note, profile_facts, rest_note
from tilegauge.report.short_names import shortened
from tilegauge.report.terminal_table import table_text
from tilegauge.report.view import Table, View, table_of

_MOST_DISPATCHES = 12
_MOST_CHANGES = 8


def result_text(result: Result, width: int | None = None) -> Text:
    """The result comes first, and then what explains it. With a `width`, the text is fitted to so many columns."""
    if result.kind == "profile":
        parts = _profile_parts(shortened(result), width)
    elif result.kind == "check":
        return _check_text(result, width)
    elif result.kind in ("bench", "tune"):
        parts = _measured_parts(shortened(result), width)
    else:
        parts = _view_parts(view_of(result), width)
    return Text("\n\n").join(parts)


def _finding(view: View, width: int | None) -> Text:
    return Text(wrapped(f"{view.finding}.", width), "bold red" if view.tone == "bad" else "bold")


def _titled(table: Table, width: int | None) -> Text:
    return Text.assemble((wrapped(table.title, width), "bold"), "\n", table_text(table, width))


def _view_parts(view: View, width: int | None) -> Iterator[Text]:
    yield Text.assemble(_finding(view, width), *(f"\n{wrapped(detail, width)}" for detail in view.details))
    for number, table in enumerate(view.tables):
        if number and not table.title.startswith("Cases") and (rest := table.lines[_MOST_CHANGES:]):
            notes = [f"{len(rest):,} more changed less; the JSON has all.", *table.notes]
            table = table._replace(lines=table.lines[:_MOST_CHANGES], notes=notes)
        yield table_text(table, width)


def _measured_parts(result: Result[TuneRow], width: int | None) -> Iterator[Text]:
    yield table_text(result_table(result), width)
    for row in result.results:
        yield from (_titled(table, width) for table in case_tables(row))
        if "rewrites" in row and "trials" in row:
            kernels, notes = row.get("kernels", [])[:_MOST_DISPATCHES], _tuned_model_notes(row)
            yield _titled(
                table_of(f"{row['name']}, by kernel", columns.TUNED_DISPATCHES_IN_TERMINAL, kernels, notes), width
            )
        elif "dropped_rules" in row and (checks := list(_check_notes(row))):
            yield Text("\n".join(wrapped(note, width) for note in checks))


def _profile_parts(result: Result[ProfileRow], width: int | None) -> Iterator[Text]:
    (row,) = result.results
    where = "Torq's simulator, whose times say nothing of an NPU's" if row.get("simulated") else row["device"]
    threads = result.settings.get("threads")
    if threads and row["device"] == "local-task":
        where += f", {plural(threads, 'thread')}"
    place = wrapped(f"{row['path']}: {row.get('function', 'not run')} on {where}", width)
    yield Text.assemble(_finding(view_of(result), width), "\n", place)
    yield Text("\n".join(wrapped(fact, width, f"{label:<13}") for label, fact in profile_facts(row)))
    yield from (table_text(table, width) for table in case_tables(row))
    if any("peer_ns" in node for node in row.get("nodes", ())):
        yield table_text(node_table(row, _MOST_CHANGES), width)
    if row["kernels"]:
        yield table_text(dispatch_table(row, _MOST_DISPATCHES), width)
    if row.get("next_steps"):
        yield Text.assemble(("Next", "bold"), *(f"\n{wrapped(step, width, '- ')}" for step in row["next_steps"]))


def _check_notes(row: TuneRow) -> Iterator[str]:
    for dropped in row.get("dropped_rules", ()):
        yield f"Dropped {dropped['rule']} ({dropped['config']}): {dropped['reason']}."
    if row["status"] == "ok":
        yield f"Its answers agree with {row['checked_against']}{error_note(row)}."
    if "checked_dims" in row:
        yield checked_note(row)


def _tuned_model_notes(row: TuneRow) -> Iterator[str]:
    kernels = row.get("kernels", [])
    if rest := kernels[_MOST_DISPATCHES:]:
        yield rest_note(rest, "result.json")
    has_spec_entries = any(kernel.get("rule") for kernel in kernels)
    if has_spec_entries and any(kernel.get("default_median_ns") for kernel in kernels[:_MOST_DISPATCHES]):
        yield "Before is the same kernel with IREE's own tiles."
    yield from _check_notes(row)
    stock_ns = row.get("stock_median_ns")
    ours = [trial for trial in row.get("trials", ()) if trial["config"].startswith("rewritten")]
    if not row["rewrites"] and not has_spec_entries and ours and all(trial["status"] != "ok" for trial in ours):
        yield f"No build of ours passed ({ours[0]['reason']}), so stock flags ({row['config']}) are delivered."
    elif not row["rewrites"] and not has_spec_entries and not ours:
        yield f"Only stock flags were tried, and the best ({row['config']}) are delivered."
    elif not row["rewrites"] and not has_spec_entries:
        yield f"Nothing was clearly faster than stock flags ({row['config']}), so those are delivered."
    elif stock_ns and row.get("stock_speedup"):
        gain = f"{row['stock_speedup']:.2f}x as fast ({row['stock_speedup_low']:.2f}-{row['stock_speedup_high']:.2f})"
        yield f"The best stock flags tried ({row['stock_config']}) take {format_ns(stock_ns)}; this is {gain}."


def time_spent_text(row: TuneRow) -> Text:
    """Returns a table of the stages of one problem's tuning, and the time that each took."""
    total_s = sum(stage["seconds"] for stage in row["time_spent"])
    stages = [{**stage, "share": stage["seconds"] / (total_s or 1)} for stage in row["time_spent"]]
    return _titled(table_of(f"{row['name']}, where the tuning time went", columns.STAGES, stages), None) + "\n"


def _check_text(result: Result[CheckRow], width: int | None) -> Text:
    lines = []
    for row in result.results:
        count = f"all {row['rules']} rules are in force" if row["rules"] else "it compiles, and has no rules"
        lines.append(wrapped(f"{row['name']}: {row['reason'] or count}", width))
        lines += [wrapped(rule, width, "  ") for rule in row["stale_rules"]]
    return Text("\n".join(lines))
