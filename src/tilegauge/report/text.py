"""Any result as text for a terminal, or for a pipe."""

from collections.abc import Iterator

from rich.cells import cell_len
from rich.text import Text

from tilegauge.core.units import format_ns, plural, printable
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow, ProfileRow, TuneRow
from tilegauge.report import columns
from tilegauge.report.by_kind import view_of
from tilegauge.report.kinds.bench import result_table
from tilegauge.report.kinds.cases import case_tables, checked_note
from tilegauge.report.kinds.profile import dispatch_table, error_note, profile_facts, rest_note
from tilegauge.report.view import Table, table_of

_STYLES = {"good": "green", "unsure": "yellow", "bad": "bold red"}
_MOST_DISPATCHES = 12
_MOST_CHANGES = 8


def result_text(result: Result) -> Text:
    if result.kind == "profile":
        return _profile_text(result)
    if result.kind == "check":
        return _check_text(result)
    if result.kind in ("bench", "tune"):
        models = [_tuned_model_text(row) for row in result.results if "rewrites" in row]
        cases = [_titled(table) for row in result.results for table in case_tables(row)]
        return Text("\n\n").join([*models, *cases, _table_text(result_table(result))])
    view = view_of(result)
    parts = []
    for number, table in enumerate(view.tables):
        if number and not table.title.startswith("Cases") and (rest := table.lines[_MOST_CHANGES:]):
            notes = [f"{len(rest):,} more changed less; the JSON has all.", *table.notes]
            table = table._replace(lines=table.lines[:_MOST_CHANGES], notes=notes)
        parts.append(_table_text(table))
    # In a terminal, the last lines are the ones in view.
    closing = Text("".join(f"{printable(detail)}\n" for detail in view.details))
    closing.append(printable(f"{view.finding}."), "bold red" if view.tone == "bad" else "bold")
    return Text("\n\n").join([*parts, closing])


def _table_text(table: Table) -> Text:
    """Draws a table. Nothing is cut short or folded, so a line can be searched, and a figure is never lost."""
    lines = [table.header, *table.lines]
    widths = [max(cell_len(printable(cell.text)) for cell in column) for column in zip(*lines, strict=True)]
    text = Text()
    for line in lines:
        for cell, width in zip(line, widths, strict=True):
            shown = printable(cell.text)
            gap = " " * (width - cell_len(shown))
            style = "bold" if line is table.header else _STYLES.get(cell.tone, "")
            text.append(f"{gap}{shown}  " if cell.numeric else f"{shown}{gap}  ", style)
        text.rstrip()
        text.append("\n")
    text.append("".join(f"\n{printable(note)}" for note in table.notes))
    text.rstrip()
    return text


def _titled(table: Table) -> Text:
    return Text.assemble((printable(table.title), "bold"), "\n", _table_text(table))


def _profile_text(result: Result[ProfileRow]) -> Text:
    (row,) = result.results
    where = "Torq's simulator, whose times say nothing of an NPU's" if row.get("simulated") else row["device"]
    threads = result.settings.get("threads")
    if threads and row["device"] == "local-task":
        where += f", {plural(threads, 'thread')}"
    heading = printable(f"{row['path']}: {row.get('function', 'not run')} on {where}")
    facts = "\n".join(f"{label:<13}{printable(fact)}" for label, fact in profile_facts(row))
    parts = [Text(heading, "bold"), Text(facts), *map(_table_text, case_tables(row))]
    if row["kernels"]:
        parts.append(_table_text(dispatch_table(row, _MOST_DISPATCHES)))
    if row.get("next_steps"):
        parts.append(Text.assemble(("Next", "bold"), *(f"\n- {printable(step)}" for step in row["next_steps"])))
    return Text("\n\n").join(parts)


def _tuned_model_notes(row: TuneRow) -> Iterator[str]:
    kernels = row.get("kernels", [])
    if rest := kernels[_MOST_DISPATCHES:]:
        yield rest_note(rest, "result.json")
    has_spec_entries = any(kernel.get("rule") for kernel in kernels)
    if has_spec_entries and any(kernel.get("default_median_ns") for kernel in kernels):
        yield "Before is the same kernel with IREE's own tiles."
    for dropped in row.get("dropped_rules", ()):
        yield f"Dropped {dropped['rule']} ({dropped['config']}): {dropped['reason']}."
    if row["status"] == "ok":
        yield f"Its answers agree with {row['checked_against']}{error_note(row)}."
    if "checked_dims" in row:
        yield checked_note(row)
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


def _tuned_model_text(row: TuneRow) -> Text:
    # IREE starts the names of a function's dispatches alike. Those of our rewrites have no such start.
    kernels = [
        {**kernel, "name": kernel["name"].partition("_dispatch_")[2] or kernel["name"]}
        for kernel in row.get("kernels", [])[:_MOST_DISPATCHES]
    ]
    title = f"{row['name']}, by kernel"
    return _titled(table_of(title, columns.TUNED_DISPATCHES_IN_TERMINAL, kernels, _tuned_model_notes(row)))


def time_spent_text(row: TuneRow) -> Text:
    """Returns a table of the stages of one problem's tuning, and the time that each took."""
    total_s = sum(stage["seconds"] for stage in row["time_spent"])
    stages = [{**stage, "share": stage["seconds"] / (total_s or 1)} for stage in row["time_spent"]]
    return _titled(table_of(f"{row['name']}, where the tuning time went", columns.STAGES, stages)) + "\n"


def _check_text(result: Result[CheckRow]) -> Text:
    lines = []
    for row in result.results:
        count = f"all {row['rules']} rules are in force" if row["rules"] else "it compiles, and has no rules"
        lines.append(f"{row['name']}: {row['reason'] or count}")
        lines += [f"  {rule}" for rule in row["stale_rules"]]
    return Text("\n".join(map(printable, lines)))
