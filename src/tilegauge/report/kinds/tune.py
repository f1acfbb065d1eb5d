"""A search: what it gained, and how it got there."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from statistics import geometric_mean

from tilegauge.core.tables import Table, table_of
from tilegauge.core.units import few, format_ns, plural
from tilegauge.records.result import Result
from tilegauge.records.schema import DispatchRow, TuneRow
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.bench import peer_figure, result_table
from tilegauge.report.kinds.cases import case_tables, checked_note
from tilegauge.report.kinds.profile import error_note
from tilegauge.report.view import Figure, View

_MOST_SEARCHES = 8


def _check_notes(row: TuneRow) -> Iterator[str]:
    for dropped in row.get("dropped_rules", ()):
        yield f"Dropped {dropped['rule']} ({dropped['config']}): {dropped['reason']}."
    if row["status"] == "ok":
        yield f"Its answers agree with {row['checked_against']}{error_note(row)}."
    if "checked_dims" in row:
        yield checked_note(row)


def _tuned_model_notes(row: TuneRow) -> Iterator[str]:
    kernels = row.get("kernels", [])
    has_spec_entries = any(kernel.get("rule") for kernel in kernels)
    if has_spec_entries and any(kernel.get("default_median_ns") for kernel in kernels):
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


def _dispatch_table(row: TuneRow) -> Table:
    notes = _tuned_model_notes(row) if "rewrites" in row else ()
    return table_of(f"{row['name']}, by kernel", columns.TUNED_DISPATCHES, row.get("kernels", ()), notes, 12)


def _figures(rows: Sequence[TuneRow], speedups: Sequence[float]) -> Iterator[Figure]:
    first, alone = rows[0], len(rows) == 1
    if speedups:
        detail = "geometric mean"
        if alone and first.get("speedup_low") and first.get("speedup_high"):
            detail = f"95% range {first['speedup_low']:.2f} to {first['speedup_high']:.2f}"
        yield Figure("Over IREE's default", f"{geometric_mean(speedups):.2f}x", detail)
    before_ns, after_ns = first.get("default_median_ns"), first["median_ns"]
    if alone and before_ns and after_ns:
        yield Figure("One call", format_ns(after_ns), f"was {format_ns(before_ns)}")
    if stock := [row["stock_speedup"] for row in rows if row.get("stock_speedup")]:
        yield Figure("Over the best stock flags", f"{geometric_mean(stock):.2f}x")
    yield from peer_figure(rows)
    yield Figure("Builds tried", f"{sum(row.get('candidates', 0) for row in rows):,}")


def view(result: Result[TuneRow]) -> View:
    rows, failed = result.results, result.failed
    only = rows[0] if len(rows) == 1 else None
    speedups = [speedup for row in rows if (speedup := row.get("speedup"))]
    finding, tone, details = "Nothing was clearly faster than IREE's default", "", []
    if only and "candidates" not in only:
        finding = f"{only['name']} was built and not timed; it is {only['status']}"
        details = [only["reason"]] if only["reason"] else []
        details += _check_notes(only)
    if speedups and geometric_mean(speedups) > 1:
        who_runs = f"{only['name']} runs" if only else f"{plural(len(speedups), 'problem')} typically run"
        finding, tone = f"Tuned, {who_runs} {geometric_mean(speedups):.2f} times as fast", "good"
        if only and only.get("config"):
            details = [f"The winner: {only['config']}"]
    if failed:
        details = [f"Failed: {few([row['name'] for row in failed])}."]
        if speedups:
            details.append(f"{finding}.")
        finding, tone = f"{len(failed):,} of {plural(len(rows), 'problem')} could not be tuned", "bad"
    tables = [
        result_table(result),
        *(table for row in rows for table in case_tables(row)),
        *(_dispatch_table(row) for row in rows if "kernels" in row),
    ]
    if only and only.get("trials"):
        trials = [{"number": number, **trial} for number, trial in enumerate(only["trials"], 1)]
        tables.append(table_of("Builds tried", columns.TRIALS, trials, ["A rating is for ranking only."], 0))
    return View("Tuning", finding, tone, details, list(_figures(rows, speedups)), tables)


def _gains(rows: Sequence[TuneRow]) -> Chart | None:
    timed = [row for row in rows if row["median_ns"]]
    shown = sorted(timed, key=lambda row: -(row.get("default_median_ns") or 0))[: draw.MOST_BARS]
    before = {"IREE's default": [row.get("default_median_ns") for row in shown]}
    before["best stock flags"] = [row.get("stock_median_ns") for row in shown]
    series = before | {"tuned": [row["median_ns"] for row in shown]}
    known = {name: times for name, times in series.items() if any(times)}
    caption = "One call, timed in turns after the search." + draw.some_of(len(shown), len(timed), "slowest")
    return draw.before_and_after("Before and after", caption, [row["name"] for row in shown], known)


def _dispatch_gains(row: TuneRow) -> Chart | None:
    def before(kernel: DispatchRow) -> float:
        return (kernel.get("default_median_ns") or 0) * kernel.get("calls", 1)

    def after(kernel: DispatchRow) -> float:
        return kernel.get("median_ns", 0) * kernel.get("calls", 1)

    shown = sorted(row["kernels"], key=lambda kernel: -max(before(kernel), after(kernel)))[:12]
    caption = "A kernel's calls in one call of the model." + draw.some_of(len(shown), len(row["kernels"]), "hottest")
    series = {"before": [before(one) or None for one in shown], "after": [after(one) or None for one in shown]}
    title = f"Kernels of {row['name']}, before and after"
    return draw.before_and_after(title, caption, [kernel["name"] for kernel in shown], series)


def _progress(rows: Sequence[TuneRow]) -> Chart | None:
    searches = [row for row in rows if any(trial.get("rated_ns") for trial in row.get("trials", ()))]
    shown, traces = searches[:_MOST_SEARCHES], []
    for number, row in enumerate(shown):
        configs = {place: str(trial.get("config")) for place, trial in enumerate(row["trials"], 1)}
        rated = {place: ns for place, trial in enumerate(row["trials"], 1) if (ns := trial.get("rated_ns"))}
        default = next((place for place in rated if configs[place] == "default"), min(rated))
        x, y = list(rated), [rated[default] / ns for ns in rated.values()]
        hover = [draw.text(row["name"], configs[place], format_ns(ns)) for place, ns in rated.items()]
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


def charts(result: Result[TuneRow]) -> Iterator[Chart | None]:
    yield _gains(result.results)
    yield from [_dispatch_gains(row) for row in result.results if row.get("kernels")][:_MOST_SEARCHES]
    yield _progress(result.results)
