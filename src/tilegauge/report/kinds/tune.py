"""A search: what it gained, and how it got there. A build that was not timed is a search without trials."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from statistics import geometric_mean
from typing import cast

from tilegauge.core.tables import ShownTable, Values, table_of
from tilegauge.core.units import few, format_interval, format_ns, plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import DispatchChange, DispatchRow, Trial, TuneRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.account import Account, Exhibit, Figure, stopped
from tilegauge.report.answers import answers, with_doubt
from tilegauge.report.charts import Bars, Chart, Key, Lane, Mark, Plot
from tilegauge.report.kinds.bench import row_notes, run_notes
from tilegauge.report.kinds.cases import case_tables, checked_note
from tilegauge.report.kinds.kernel_changes import (
    change_line,
    crowding_notes,
    group_name,
    is_recorded,
    replaced,
    with_between,
)
from tilegauge.report.kinds.precisions import budget_charts, budget_figures, budget_headline, budget_tables, with_errors
from tilegauge.report.peers import peer_figure, peer_gaps, peer_speed

_MOST_SEARCHES = 8
_DEFAULT, _STOCK, _TUNED = Key("IREE's default", draw.GREY), Key("best stock flags", "series1"), Key("tuned", "series0")


def _is_ours(trial: Trial) -> bool:
    return trial["config"].startswith("rewritten")


def _rivals(row: TuneRow) -> list[Trial]:
    """Returns the builds other than the default that were timed."""
    return [trial for trial in row.get("trials", ()) if trial["config"] != "default" and trial["rated_ns"]]


def _is_build(rows: Sequence[TuneRow]) -> bool:
    """Whether the rows are of `build`, or of a `tune` whose budget ended before anything was timed."""
    return all("candidates" not in row or not (row["median_ns"] or row["status"] in FAILED) for row in rows)


def _is_untuned(row: TuneRow) -> bool:
    return row.get("config") == "default" and "trials" in row and bool(row["median_ns"]) and not _rivals(row)


def _lacks_stock_flags(row: TuneRow) -> bool:
    """Whether the search of a model timed no stock flags but the default."""
    return "rewrites" in row and "trials" in row and bool(row["median_ns"]) and all(map(_is_ours, _rivals(row)))


def _compared(row: TuneRow) -> TuneRow:
    """Returns the row without any comparison of a build with itself, or with the default under another name."""
    left_out: list[str] = []
    if row.get("config") == "default":
        left_out += ["default_median_ns", "speedup", "speedup_low", "speedup_high", "kernel_changes"]
    if row.get("stock_config", "") in ("default", row.get("config")) or row.get("config") == "default":
        left_out += ["stock_median_ns", "stock_speedup", "stock_speedup_low", "stock_speedup_high"]

    def without(record: Values) -> dict[str, object]:
        return {key: value for key, value in record.items() if key not in left_out}

    return cast(TuneRow, without(row) | {"cases": list(map(without, row.get("cases", ())))})


def _gain(speedup: float, low: float | None, high: float | None) -> str:
    return f"{speedup:.2f}x as fast" + (f" (95% range {format_interval(low, high)})" if low and high else "")


def _speed(row: TuneRow) -> Iterator[str]:
    if not row["median_ns"]:
        return
    takes = f"The winner, {row.get('config')}, takes {format_ns(row['median_ns'])}"
    if speedup := row.get("speedup"):
        default_ns, gain = row.get("default_median_ns"), _gain(speedup, row.get("speedup_low"), row.get("speedup_high"))
        yield f"{takes}, and IREE's default {format_ns(default_ns)}: {gain}." if default_ns else f"{takes}: {gain}."
    else:
        yield f"IREE's default takes {format_ns(row['median_ns'])}." if row.get("config") == "default" else f"{takes}."
    if flags := row.get("needed_flags"):
        alone = f", {row['needed_flags_speedup']:.2f}x without the others" if "needed_flags_speedup" in row else ""
        yield f"The fewest flags that earn the gain: `{shlex.join(flags)}`{alone}."
    if speedup := row.get("stock_speedup"):
        stock_ns = row.get("stock_median_ns")
        gain = _gain(speedup, row.get("stock_speedup_low"), row.get("stock_speedup_high"))
        best = f"The best stock flags tried ({row.get('stock_config', 'not named')})"
        yield f"{best} take {format_ns(stock_ns)}; this is {gain}." if stock_ns else f"{best} lose; this is {gain}."
    elif row.get("stock_config") == "default" != row.get("config") and not _lacks_stock_flags(row):
        yield "The best stock flags tried are IREE's default."


def _outcome(row: TuneRow) -> Iterator[str]:
    """Says why none of our builds is delivered, if others were timed."""
    config, has_own = row.get("config"), row.get("rewrites") or any(one.get("rule") for one in row.get("kernels", ()))
    if row["status"] in FAILED or not _rivals(row) or has_own:
        return
    if "rewrites" not in row and config == "default":
        yield "Nothing was clearly faster than IREE's default, so that is the winner."
    elif "rewrites" in row and any(map(_is_ours, _rivals(row))):
        yield f"Nothing was clearly faster than stock flags ({config}), so those are delivered."
    elif "rewrites" in row:
        yield f"Only stock flags were timed, and the best ({config}) are delivered."


def _unmeasured(row: TuneRow) -> Iterator[str]:
    trials = row.get("trials", [])
    ours = [trial for trial in trials if _is_ours(trial)]
    if ours and not any(trial["rated_ns"] for trial in ours):
        if reason := next((trial["reason"] for trial in ours if trial["reason"]), ""):
            yield stopped(f"No build of ours passed and was timed: {reason}")
        else:
            yield "No build of ours was timed."
    if failed := Counter(trial["status"] for trial in trials if trial["status"] in FAILED):
        counts = ", ".join(f"{count} {status}" for status, count in failed.items())
        yield f"Candidates left out: {counts}; see `trials` in the result file."
    if _lacks_stock_flags(row):
        has_default = row.get("config") == "default" or row.get("speedup")
        yield "No stock flags but IREE's default were timed." if has_default else "No stock flags were timed."
    if "kernels_reason" in row and row["median_ns"]:
        yield stopped(f"The kernels are not all known: {row['kernels_reason']}")
    count = len(row.get("kernels", ()))
    unknown = count - len(_retiled(row))
    if unknown and row.get("speedup") and "kernel_changes" not in row:
        yield f"No time before tuning is known for {unknown:,} of {plural(count, 'kernel')}."


def _notes(row: TuneRow) -> Iterator[str]:
    for dropped in row.get("dropped_rules", ()):
        yield f"Dropped {dropped['rule']} ({dropped['config']}): {stopped(dropped['reason'])}"
    if row.get("stopped"):
        yield row["stopped"]


def _has_before(kernel: DispatchRow) -> bool:
    """For a kernel that kept IREE's tiles, the stored time before is only a copy of that after."""
    return bool(kernel.get("default_median_ns") and kernel.get("median_ns")) and kernel.get("config") != "default"


def _retiled(row: TuneRow) -> list[DispatchChange]:
    """Returns the kernels that were timed both with IREE's tiles and with ours, for a row without `kernel_changes`."""
    return [
        {
            "name": kernel["name"],
            "base_total_ns": before_ns * kernel.get("calls", 1),
            "total_ns": kernel["median_ns"] * kernel.get("calls", 1),
        }
        for kernel in row.get("kernels", ())
        if _has_before(kernel) and "median_ns" in kernel and (before_ns := kernel.get("default_median_ns"))
    ]


def _kernel_tables(row: TuneRow) -> Iterator[ShownTable]:
    changes = row.get("kernel_changes")
    if changes:
        lines = list(map(change_line, with_between(changes, row)))
        notes = ["Before is the same work in IREE's default build. Times are of one call of the model."]
        notes += crowding_notes(row)
        yield table_of(f"{row['name']}, before and after", columns.CHANGED_DISPATCHES, lines, notes, 8)
    if row.get("kernels"):
        kernels = [
            one if _has_before(one) and not changes else {**one, "default_median_ns": None} for one in row["kernels"]
        ]
        notes = ["Before is the same kernel with IREE's own tiles."] if _retiled(row) and not changes else []
        yield table_of(f"{row['name']}, by kernel", columns.TUNED_DISPATCHES, kernels, notes, draw.MOST_KERNELS)


def _exhibits(rows: Sequence[TuneRow]) -> Iterator[Exhibit]:
    lines = [{**row, "range": format_interval(row.get("speedup_low"), row.get("speedup_high"))} for row in rows]
    notes = list(row_notes(rows))
    for row in rows:
        own = [*_outcome(row), *_unmeasured(row), *_notes(row)] if rows[1:] else _notes(row)
        notes += [f"{row['name']}: {note}" for note in own]
    for row in rows:
        yield from budget_tables(row)
    yield table_of("Winners" if "candidates" in rows[0] else "Builds", columns.TUNE, lines, notes)
    for row in rows:
        yield from case_tables(row)
        yield from _kernel_tables(row)
    if len(rows) == 1 and rows[0].get("trials"):
        trials = [{"number": number, **trial} for number, trial in enumerate(rows[0]["trials"], 1)]
        yield table_of("Builds tried", columns.TRIALS, trials, ["A rating is for ranking only."], in_terminal=0)


def _speedups(rows: Sequence[TuneRow]) -> list[float]:
    """A problem whose winner is the default counts too, or the mean would be of the lucky ones."""
    timed = (row for row in rows if row["median_ns"] and (row.get("speedup") or row.get("config") == "default"))
    return [row.get("speedup") or 1 for row in timed]


def _headline(rows: Sequence[TuneRow]) -> tuple[str, str]:
    failed, speedups = sum(row["status"] in FAILED for row in rows), _speedups(rows)
    is_build = _is_build(rows)
    who = f"{failed or len(rows):,} of {plural(len(rows), 'problem')}" if rows[1:] else rows[0]["name"]
    if failed:
        return f"{who} could not be {'built' if is_build else 'tuned'}", "bad"
    if not rows[1:] and (headline := budget_headline(rows[0])):
        return headline, "good"
    if is_build:
        return f"{who} {'were' if rows[1:] else 'was'} built", "good" if rows[0]["status"] == "ok" else ""
    if speedups and geometric_mean(speedups) > 1:
        runs = f"{len(speedups):,} of {plural(len(rows), 'problem')} typically run" if rows[1:] else f"{who} runs"
        headline = f"Tuned, {runs} {geometric_mean(speedups):.2f} times as fast"
        is_clear = any(row.get("speedup_low", row.get("speedup") or 0) > 1 for row in rows)
        return (headline, "good") if is_clear else (f"{headline}, which may be noise", "unsure")
    if all(map(_is_untuned, rows)):
        return f"{who} could not be made faster, since only IREE's default was timed", "unsure"
    if not speedups:
        return f"Tuned, {who} {'have' if rows[1:] else 'has'} no time of IREE's default to beat", "unsure"
    return "Nothing was clearly faster than IREE's default" + (f", in {who}" if rows[1:] else ""), ""


def _figures(rows: Sequence[TuneRow]) -> Iterator[Figure]:
    first, speedups = rows[0], _speedups(rows)
    if not rows[1:]:
        yield from budget_figures(first)
    if speedups and any(row.get("speedup") for row in rows):
        detail = f"geometric mean of {len(speedups):,}" if rows[1:] else ""
        if not rows[1:] and first.get("speedup_low") and first.get("speedup_high"):
            detail = f"95% range {first['speedup_low']:.2f} to {first['speedup_high']:.2f}"
        yield Figure("Over IREE's default", f"{geometric_mean(speedups):.2f}x", detail)
    if not rows[1:] and first["median_ns"]:
        before_ns = first.get("default_median_ns")
        yield Figure("One call", format_ns(first["median_ns"]), f"was {format_ns(before_ns)}" if before_ns else "")
    if stock := [row["stock_speedup"] for row in rows if row.get("stock_speedup")]:
        detail = f"in {len(stock):,} of {len(rows):,}" if rows[1:] else first.get("stock_config") or ""
        yield Figure("Over the best stock flags", f"{geometric_mean(stock):.2f}x", detail)
    yield from peer_figure(rows)
    if tried := sum(row.get("candidates", 0) for row in rows):
        yield Figure("Builds tried", f"{tried:,}")


def account(result: Result[TuneRow]) -> Account:
    rows = list(map(_compared, result.results))
    only, speedups = rows[0], _speedups(rows)
    headline, tone = with_doubt(*_headline(rows), rows)
    verdict = with_errors(answers(rows), rows)
    sizes = list(filter(None, map(checked_note, rows)))
    speed, unmeasured, next_steps = list[str](), list[str](), list[str]()
    if not rows[1:]:
        speed, unmeasured = [*_speed(only), *_outcome(only)], list(_unmeasured(only))
        if only.get("stopped") and (_is_untuned(only) or _lacks_stock_flags(only)):
            next_steps = [only.pop("stopped")]
    elif speedups and any(row.get("speedup") for row in rows):
        over = f"{len(speedups):,} of {plural(len(rows), 'problem')}"
        speed = [f"Geometric mean speed-up: {geometric_mean(speedups):.2f}x, over {over}."]
    if rows[1:] and (untuned := [row["name"] for row in rows if _is_untuned(row)]):
        unmeasured.append(f"Only IREE's default was timed for {few(untuned)}.")
    if is_build := _is_build(rows):
        way_out = "a larger --budget" if "candidates" in only else "`tilegauge tune`"
        unmeasured.append(f"Nothing was timed; {way_out} does that.")
    else:
        speed += [*peer_speed(rows), *run_notes(rows)]
    return Account(
        title="Tuning" if "candidates" in only else "Build",
        headline=headline,
        tone=tone,
        summary=" ".join(run_notes(rows)) if is_build else "",
        answers=verdict._replace(sentences=[*verdict.sentences, *sizes]),
        speed=speed,
        unmeasured=[*unmeasured, *peer_gaps(rows)],
        next_steps=next_steps,
        figures=list(_figures(rows)),
        charts=partial(_charts, rows),
        exhibits=list(_exhibits(rows)),
    )


def _gains(rows: Sequence[TuneRow]) -> Chart | None:
    """A bar's length is its share of the default's time, so problems of any size fit one chart."""

    def marks(row: TuneRow) -> Iterator[Mark]:
        tuned = 1 / (row.get("speedup") or 1)
        if row.get("speedup"):
            default_ns = row.get("default_median_ns")
            yield Mark(format_ns(default_ns) if default_ns else "1.00x", _DEFAULT.paint, 1)
        if stock_ns := row.get("stock_median_ns"):
            yield Mark(format_ns(stock_ns), _STOCK.paint, tuned * stock_ns / time_ns(row))
        gain = f", {row['speedup']:.2f}x" if row.get("speedup") else ""
        paint = (_DEFAULT if row.get("config") == "default" else _TUNED).paint
        yield Mark(format_ns(time_ns(row)) + gain, paint, tuned)

    timed = sorted((row for row in rows if row["median_ns"]), key=lambda row: -time_ns(row) * (row.get("speedup") or 1))
    lanes = [Lane(row["name"], list(marks(row)), row.get("config") or "") for row in timed[: draw.MOST_BARS]]
    paints = {mark.paint for lane in lanes for mark in lane.marks}
    legend = [key for key in (_DEFAULT, _STOCK, _TUNED) if key.paint in paints]
    caption = "One call, timed in alternation after the search." + draw.some_of(len(lanes), len(timed), "slowest")
    return Bars("Before and after", caption, lanes, legend) if lanes else None


def _kernel_gains(row: TuneRow) -> Chart | None:
    legend = [Key("before", _DEFAULT.paint), Key("after", _TUNED.paint)]
    caption = "The same work in IREE's default build and in the winner, in one call of the model."
    if "kernel_changes" in row:
        kernels = list(filter(is_recorded, with_between(row["kernel_changes"], row)))
    else:
        kernels, caption = _retiled(row), "Only the kernels that were timed both with IREE's tiles and with ours."
    lanes = []
    for kernel in kernels[: draw.MOST_KERNELS]:
        marks = draw.time_marks(legend, kernel["base_total_ns"] or 0, kernel["total_ns"] or 0)
        lanes.append(Lane(group_name(kernel), marks, replaced(kernel) and f"in place of {replaced(kernel)}"))
    caption += draw.some_of(len(lanes), len(kernels), "largest changes")
    return Bars(f"Kernels of {row['name']}, before and after", caption, lanes, legend) if lanes else None


def _progress(rows: Sequence[TuneRow]) -> Chart | None:
    searches = [row for row in rows if _rivals(row)]
    shown, traces, legend = searches[:_MOST_SEARCHES], [], []
    for number, row in enumerate(shown):
        configs = {place: trial["config"] for place, trial in enumerate(row.get("trials", ()), 1)}
        rated = {place: ns for place, trial in enumerate(row.get("trials", ()), 1) if (ns := trial["rated_ns"])}
        default = next((place for place in rated if configs[place] == "default"), min(rated))
        x, y = list(rated), [rated[default] / ns for ns in rated.values()]
        hover = [draw.text(row["name"], configs[place], format_ns(ns)) for place, ns in rated.items()]
        legend.append(Key(row["name"] if shown[1:] else "best so far", draw.colour(number), "solid"))
        traces.append(draw.points(x, y, hover, draw.colour(number), marker={"opacity": 0.45}))
        traces.append(draw.line(x, list(accumulate(y, max)), "", draw.colour(number), shape="hv"))
    if not traces:
        return None
    longest = max(len(row.get("trials", ())) for row in shown)
    across = draw.axis("builds tried", **({"dtick": 1} if longest < 12 else {}))
    up = draw.axis("speed over the default's", rangemode="tozero", ticksuffix="x")
    caption = "A dot is a build's quick rating, which is rougher than the final timing."
    caption += draw.some_of(len(shown), len(searches), "first")
    layout = {"xaxis": across, "yaxis": up, "shapes": [draw.guide("y", 1)]}
    return Plot("The search's progress", caption, traces, layout, legend)


def _charts(rows: Sequence[TuneRow]) -> Iterator[Chart | None]:
    for row in rows[:_MOST_SEARCHES]:
        yield from budget_charts(row)
    yield _gains(rows)
    yield from list(filter(None, map(_kernel_gains, rows)))[:_MOST_SEARCHES]
    yield _progress(rows)
