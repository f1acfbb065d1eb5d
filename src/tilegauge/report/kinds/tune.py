"""A search: what it gained, and how it got there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import geometric_mean

from tilegauge.core.units import format_ns, plural
from tilegauge.records.result import Result, Row
from tilegauge.report import charts as draw
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.bench import peer_figure
from tilegauge.report.tables import Column, Table, few, result_table, table_of
from tilegauge.report.view import Figure, View

_MOST_SEARCHES = 8
_KERNEL_COLUMNS = [
    Column("kernel", "name", numeric=False),
    Column("share", "share", "{:.1%}".format),
    Column("calls", "calls"),
    Column("before", "default_median_ns", format_ns),
    Column("after", "median_ns", format_ns),
    Column("speed-up", "speedup", "{:.2f}x".format),
    Column("config", "config", numeric=False),
]
_TRIAL_COLUMNS = [
    Column("number", "number"),
    Column("config", "config", numeric=False),
    Column("verdict", "status", numeric=False),
    Column("rated", "rated_ns", format_ns),
    Column("reason", "reason", numeric=False),
]


def _kernel_table(row: Row) -> Table:
    def gain(kernel: Row) -> Row:
        before, after = kernel.get("default_median_ns"), kernel.get("median_ns")
        return {"speedup": before / after} if before and after else {}

    return table_of(_KERNEL_COLUMNS, [kernel | gain(kernel) for kernel in row["kernels"]], ["Times are of one call."])


def view(result: Result) -> View:
    rows, failed = result.results, result.failed
    gained, only = [row for row in rows if row.get("speedup")], rows[0] if len(rows) == 1 else None
    figures, finding, tone = [], "Nothing was clearly faster than IREE's default", ""
    if gained:
        mean = geometric_mean(row["speedup"] for row in gained)
        detail = "geometric mean"
        if only and only.get("speedup_low") and only.get("speedup_high"):
            detail = f"95% range {only['speedup_low']:.2f} to {only['speedup_high']:.2f}"
        figures.append(Figure("Over IREE's default", f"{mean:.2f}x", detail))
        if mean > 1:
            subject = f"{only['name']} runs" if only else f"{plural(len(gained), 'problem')} typically run"
            finding, tone = f"Tuned, {subject} {mean:.2f} times as fast", "good"
    if only and only["median_ns"] and only.get("default_median_ns"):
        figures.append(Figure("One call", format_ns(only["median_ns"]), f"was {format_ns(only['default_median_ns'])}"))
    if stock := [row["stock_speedup"] for row in rows if row.get("stock_speedup")]:
        figures.append(Figure("Over the best stock flags", f"{geometric_mean(stock):.2f}x"))
    figures += [*peer_figure(rows), Figure("Builds tried", f"{sum(row.get('candidates') or 0 for row in rows):,}")]
    details = [f"The winner: {only['config']}"] if only and tone and only.get("config") else []
    if failed:
        details = [f"Failed: {few([row['name'] for row in failed])}.", *[f"{finding}."] * bool(gained)]
        finding, tone = f"{len(failed):,} of {plural(len(rows), 'problem')} could not be tuned", "bad"
    tables = [("Winners", result_table(result))]
    tables += [(f"Kernels of {row['name']}", _kernel_table(row)) for row in rows if row.get("kernels")]
    if only and only.get("trials"):
        trials = [
            {"number": n, **trial, "reason": trial.get("reason") or None} for n, trial in enumerate(only["trials"], 1)
        ]
        tables.append(("Builds tried", table_of(_TRIAL_COLUMNS, trials, ["A rating is for ranking only."])))
    return View("Tuning", finding, tone, details, figures, tables)


def _gains(rows: Sequence[Row]) -> Chart | None:
    timed = [row for row in rows if row["median_ns"]]
    shown = sorted(timed, key=lambda row: -(row.get("default_median_ns") or 0))[: draw.MOST_BARS]
    keys = {"IREE's default": "default_median_ns", "best stock flags": "stock_median_ns", "tuned": "median_ns"}
    series = {name: [row.get(key) for row in shown] for name, key in keys.items() if any(row.get(key) for row in shown)}
    caption = "One call, timed in turns after the search." + draw.some_of(len(shown), len(timed), "slowest")
    return draw.before_and_after("Before and after", caption, [row["name"] for row in shown], series)


def _kernel_gains(row: Row) -> Chart | None:
    def total(kernel: Row, key: str) -> float:
        return float((kernel.get(key) or 0) * (kernel.get("calls") or 1))

    keys = {"before": "default_median_ns", "after": "median_ns"}
    shown = sorted(row["kernels"], key=lambda kernel: -max(total(kernel, key) for key in keys.values()))[:12]
    return draw.before_and_after(
        f"Kernels of {row['name']}, before and after",
        "All of a kernel's calls in one call of the model." + draw.some_of(len(shown), len(row["kernels"]), "hottest"),
        [kernel["name"] for kernel in shown],
        {name: [total(kernel, key) or None for kernel in shown] for name, key in keys.items()},
    )


def _progress(rows: Sequence[Row]) -> Chart | None:
    searches = [row for row in rows if any(trial.get("rated_ns") for trial in row.get("trials", ()))]
    traces = []
    for number, row in enumerate(shown := searches[:_MOST_SEARCHES]):
        rated = [(place, trial) for place, trial in enumerate(row["trials"], 1) if trial.get("rated_ns")]
        first = next((trial for _, trial in rated if trial.get("config") == "default"), rated[0][1])
        x, y = [place for place, _ in rated], [first["rated_ns"] / trial["rated_ns"] for _, trial in rated]
        hover = [draw.text(row["name"], str(trial.get("config")), format_ns(trial["rated_ns"])) for _, trial in rated]
        paint, group = draw.colour(number), {"legendgroup": str(number)}
        traces.append(draw.points(x, y, hover, paint, marker={"opacity": 0.45}, showlegend=False, **group))
        name = "best so far" if len(shown) == 1 else row["name"][:40]
        traces.append(draw.line(x, list(accumulate(y, max)), name, paint, shape="hv") | group)
    if not traces:
        return None
    longest = max(len(row["trials"]) for row in shown)
    across = draw.axis("builds tried", **({"dtick": 1} if longest < 12 else {}))
    layout = {"xaxis": across, "yaxis": draw.axis("speed over the default's", rangemode="tozero", ticksuffix="x")}
    caption = "A dot is a build's quick rating, which is rougher than the final timing."
    caption += draw.some_of(len(shown), len(searches), "first")
    layout_marks = {"shapes": [draw.guide("y", 1)], "showlegend": True}
    return Chart("The search's progress", caption, traces, layout | layout_marks, wide=True)


def charts(result: Result) -> Iterator[Chart | None]:
    yield _gains(result.results)
    yield from [_kernel_gains(row) for row in result.results if row.get("kernels")][:_MOST_SEARCHES]
    yield _progress(result.results)
