"""A tuned model's kernels, and the check of a delivered folder, as text."""

from collections.abc import Iterator

from rich.text import Text

from tilegauge.core.units import format_ns, printable
from tilegauge.records.result import Result
from tilegauge.records.schema import CheckRow, TuneRow
from tilegauge.report.profile import KERNELS_SHOWN, nodes_text, rest_note
from tilegauge.report.tables import Column, format_rate, table_of
from tilegauge.report.terminal import table_text

_COLUMNS = [
    Column("share", "share", "{:.1%}".format),
    Column("calls", "calls"),
    Column("before", "default_median_ns", format_ns),
    Column("after", "median_ns", format_ns),
    Column("GFLOP/s", "gflops", format_rate),
    Column("tried", "candidates"),
    Column("kernel", "kernel", numeric=False),
    Column("tiles", "config", numeric=False),
    Column("from", "nodes", nodes_text, numeric=False),
]
_STAGE_COLUMNS = [
    Column("stage", "stage", numeric=False),
    Column("seconds", "seconds", "{:.1f}".format),
    Column("share", "share", "{:.0%}".format),
]


def _notes(row: TuneRow) -> Iterator[str]:
    kernels = row.get("kernels", [])
    if rest := kernels[KERNELS_SHOWN:]:
        yield rest_note(rest, "result.json")
    has_spec_entries = any(kernel.get("rule") for kernel in kernels)
    if has_spec_entries and any(kernel.get("default_median_ns") for kernel in kernels):
        yield "Before is the same kernel with IREE's own tiles."
    for dropped in row.get("dropped_rules", ()):
        yield f"Dropped {dropped['rule']} ({dropped['config']}): {dropped['reason']}."
    if row["status"] == "ok":
        yield f"Its answers agree with {row['checked_against']}."
    stock_ns = row.get("stock_median_ns")
    if not row["rewrites"] and not has_spec_entries:
        yield f"Nothing was clearly faster than stock flags ({row['config']}), so those are delivered."
    elif stock_ns and row.get("stock_speedup"):
        yield (
            f"The best stock flags ({row['stock_config']}) take {format_ns(stock_ns)}; this is "
            f"{row['stock_speedup']:.2f}x as fast ({row['stock_speedup_low']:.2f}-{row['stock_speedup_high']:.2f})."
        )


def tuned_model_text(row: TuneRow) -> Text:
    # IREE starts the names of a function's dispatches alike. Those of our rewrites have no such start.
    kernels = [
        {**kernel, "kernel": kernel["name"].partition("_dispatch_")[2] or kernel["name"]}
        for kernel in row.get("kernels", [])[:KERNELS_SHOWN]
    ]
    heading = printable(f"{row['name']}, by kernel")
    return Text.assemble((heading, "bold"), "\n", table_text(table_of(_COLUMNS, kernels, list(_notes(row)))))


def time_spent_text(row: TuneRow) -> Text:
    """Returns a table of the stages of one problem's tuning, and the time that each took."""
    total_s = sum(stage["seconds"] for stage in row["time_spent"])
    stages = [{**stage, "share": stage["seconds"] / (total_s or 1)} for stage in row["time_spent"]]
    heading = printable(f"{row['name']}, where the tuning time went")
    return Text.assemble((heading, "bold"), "\n", table_text(table_of(_STAGE_COLUMNS, stages, [])), "\n")


def check_text(result: Result[CheckRow]) -> Text:
    lines = []
    for row in result.results:
        count = f"all {row['rules']} rules are in force" if row["rules"] else "it compiles, and has no rules"
        lines.append(f"{row['name']}: {row['reason'] or count}")
        lines += [f"  {rule}" for rule in row["stale_rules"]]
    return Text("\n".join(map(printable, lines)))
