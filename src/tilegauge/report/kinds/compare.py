"""A comparison: whether anything got worse, by how much, and why."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from tilegauge.core.tables import ShownTable, Values, table_of
from tilegauge.core.units import few, format_bytes, format_change_ns, format_interval, format_ns, format_ratio, plural
from tilegauge.measure.stats import Estimate
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import (
    CaptureMemory,
    CaseRow,
    CompareRow,
    DispatchChange,
    RatioFields,
    Summary,
    time_ns,
)
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.account import Account, Exhibit, Fact, Facts, Figure, stopped
from tilegauge.report.answers import answers, reasons, row_label
from tilegauge.report.charts import Bars, Chart, Key, Lane, Mark, Plot
from tilegauge.report.kinds.cases import MEAN_NOTE, with_sizes
from tilegauge.report.kinds.kernel_changes import (
    BETWEEN,
    change_line,
    change_ns,
    crowding_notes,
    difference_facts,
    group_name,
    is_recorded,
    replaced,
    with_between,
)

_PAINTS = {"slower": "worse", "faster": "better", "same": "series0", "cannot tell": draw.GREY}
_MOST_RATIOS, _MOST_BUILDS = 30, 200
_MOST_EXPLAINED = 3  # rows
# What can regress, in the headline's order: its word in a table, and how one row and several are said to have.
_GATES = {
    "answers": ("regression", "{rows} stopped verifying", "{rows} stopped verifying"),
    "time": ("regression", "{rows} takes {longer}", "{rows} take over {limit} longer"),
    "case": ("a case regressed", "a case of {rows} takes over {limit} longer", "cases of {rows} take longer"),
    "check": ("not checked", "{rows} is no longer checked", "{rows} are no longer checked"),
    "memory": ("memory regression", *["the peak memory of {rows} grew by over {limit}"] * 2),
    "compile_ns": ("compile time", "{rows} takes longer to compile", "{rows} take longer to compile"),
    "module_bytes": ("module size", "the module of {rows} grew", "the modules of {rows} grew"),
    "dispatch_count": ("dispatches", "{rows} has more dispatches", "{rows} have more dispatches"),
}
_NOISE = {
    "reference": "Saved runs: the intervals allow for the drift and noise that a reference workload showed.",
    "given": "Saved runs: the intervals allow for the noise between runs that was given.",
    "assumed": "Saved runs without a reference workload: the intervals assume a noisy machine (see `--noise`).",
}


def _label(row: CompareRow) -> str:
    return f"{row['base_name']} → {row_label(row)}" if row.get("base_name") else row_label(row)


def _ratio(row: RatioFields | CaseRow | Summary) -> Estimate:
    """Returns B's time over A's, which is 0 unless both were timed."""
    ratio = row.get("ratio") or 0
    return Estimate(ratio, row.get("ratio_low") or ratio, row.get("ratio_high") or ratio)


def _interval(row: RatioFields | CaseRow | Summary) -> str | None:
    ratio = _ratio(row)
    return format_interval(ratio.low, ratio.high)


def _threshold(result: Result[CompareRow]) -> float:
    return result.settings.get("threshold", 0)


def _regressed_in(row: CompareRow, threshold: float) -> list[str]:
    """Earlier releases stored only that a row had regressed, and a capture's memory has no list either."""
    if "regressed_in" in row or not row["regression"]:
        return row.get("regressed_in", [])
    found = {
        "answers": row.get("verdict") == "stopped verifying",
        "time": row.get("verdict") == "slower" and _ratio(row).value > 1 + threshold,
        "memory": row.get("memory_verdict") == "larger",
    }
    return [gate for gate, has_regressed in found.items() if has_regressed] or ["case"]


def _is_unchecked(row: CompareRow) -> bool:
    return (row["base_status"], row["status"]) == ("ok", "unverified")


def _which_rows(found: Sequence[CompareRow], result: Result[CompareRow]) -> str:
    return found[0]["name"] if len(found) == 1 else f"{len(found):,} of {plural(len(result.results), 'row')}"


def _longer(ratio: float) -> str:
    return f"{ratio - 1:.0%} longer" if ratio < 1.5 else f"{ratio:.1f} times as long"


def _what_regressed(result: Result[CompareRow], limit: str) -> Iterator[str]:
    threshold, call = _threshold(result), result.summary.get("call")
    worse = [row for row in result.regressions if row is not call]
    if call and call["regression"]:
        yield f"the kernels of a call take {_longer(_ratio(call).value)}"
    for gate, (_, of_one, of_several) in _GATES.items():
        if found := [row for row in worse if gate in _regressed_in(row, threshold)]:
            words = {"rows": _which_rows(found, result), "limit": limit, "longer": _longer(_ratio(found[0]).value)}
            yield (of_several if found[1:] else of_one).format_map(words)


def _headline(result: Result[CompareRow]) -> tuple[str, str]:
    rows, limit = result.results, f"{100 * _threshold(result):g}%"
    timed = [row for row in rows if row.get("ratio")]
    counted = f"{len(timed):,} of {len(rows):,} compared"
    count, gain = f" ({counted})" if rows[1:] else "", ""
    if faster := [row for row in timed if row["verdict"] == "faster"]:
        how = "are faster" if faster[1:] else f"is {1 / _ratio(faster[0]).value:.2f} times as fast"
        gain = f"{_which_rows(faster, result)} {how}"
    if result.regressions:
        though = f", though {gain}" if len(faster) == len(rows) else ""
        return f"Regression: {'; '.join(_what_regressed(result, limit))}{though}{count}", "bad"
    if not timed:
        what = "kernel's times" if "call" in result.summary else "times"
        return f"No {what} could be compared{count}", "bad" if result.failed else "unsure"
    finding, tone = f"No regression past {limit}" + (f", and {gain}" if gain else ""), "good"
    if unsure := sum(row["verdict"] == "cannot tell" for row in timed):
        which = "" if unsure == len(timed) else f" in {unsure:,} of {plural(len(timed), 'row')}"
        finding = f"No regression shows, but noise could hide one{which}" + (f"; {gain}" if gain else "")
    if unsure or result.failed or any(map(_is_unchecked, rows)):
        tone = "unsure"
    if len(timed) < len(rows):
        return f"Only {counted}. {finding}", "unsure"
    return finding + count, tone


def _may_be_renamed(row: CompareRow) -> bool:
    """Earlier releases matched kernels by name, so one that vanished may be one that appeared."""
    kernels = row.get("kernels", [])
    has_both = any(one.get("calls") == 0 for one in kernels) and any(one.get("base_calls") == 0 for one in kernels)
    return has_both and not any(one.get("names") or one.get("base_names") for one in kernels)


def _changes(row: CompareRow) -> list[DispatchChange]:
    """Returns the parts of a call, with the largest change first. Kernels that may have been renamed share a row."""
    kernels = row.get("kernels", [])
    if not _may_be_renamed(row):
        return with_between(kernels, row)
    gone = [kernel for kernel in kernels if kernel.get("calls") == 0]
    new = [kernel for kernel in kernels if kernel.get("base_calls") == 0]
    pooled: DispatchChange = {
        "name": new[0]["name"],
        "names": [kernel["name"] for kernel in new],
        "base_names": [kernel["name"] for kernel in gone],
        "total_ns": sum(kernel["total_ns"] or 0 for kernel in new),
        "base_total_ns": sum(kernel["base_total_ns"] or 0 for kernel in gone),
    }
    return with_between([pooled, *(kernel for kernel in kernels if kernel not in (*gone, *new))], row)


def _culprit(row: CompareRow) -> str:
    """Names the part of a call that moved most in the direction of the whole."""
    whole_ns = time_ns(row) * (1 - 1 / _ratio(row).value)
    top = max(_changes(row), key=lambda part: change_ns(part) * whole_ns)
    if change_ns(top) * whole_ns <= 0:
        return ""
    name = "The time between kernels" if top["name"] == BETWEEN else group_name(top)
    if top["name"] == BETWEEN and row.get("crowded"):
        name += ", which on this busy host holds what other programs took,"
    part, whole, rest = map(format_change_ns, (change_ns(top), whole_ns, whole_ns - change_ns(top)))
    if abs(change_ns(top)) > 1.02 * abs(whole_ns):
        return f"{name} changed most, by {part}; with {rest} in the rest, a call changed by {whole}."
    return f"{name} changed most: {part} of {whole} a call."


def _summary(result: Result[CompareRow]) -> str:
    moved = [
        row
        for row in result.results
        if row.get("kernels") and row.get("ratio") and row["verdict"] in ("slower", "faster")
    ]
    sentences = [_culprit(row) for row in moved[:_MOST_EXPLAINED]]
    if call := result.summary.get("call"):
        times = f"{format_ns(call['total_ns'])} in B and {format_ns(call['base_total_ns'])} in A"
        ratio = f"{format_ratio(_ratio(call).value)}x ({_interval(call)})"
        sentences.append(f"All the kernels of one call take {times}: {ratio}.")
    sides = f"A is {result.settings.get('a')}, and B is {result.settings.get('b')}."
    return " ".join([*filter(None, sentences), sides])


def _answers(rows: Sequence[CompareRow]) -> Fact:
    """Gives B's verdicts, and says where they are not A's."""
    present = [row for row in rows if row["verdict"] != "vanished"]
    fact = answers(present)
    sentences = list(fact.sentences)
    if sentences and any(row["base_status"] != row["status"] for row in present):
        sentences[0] = f"In B, {sentences[0]}"
    changes = {
        "Stopped verifying": [row for row in rows if row["verdict"] == "stopped verifying"],
        "Checked in A, but not in B": list(filter(_is_unchecked, rows)),
        "Failed in A": [row for row in rows if row["base_status"] in FAILED],
    }
    sentences += [f"{title}: {few(list(map(_label, own)))}." for title, own in changes.items() if own]
    located = [(row, row["first_wrong_dispatch"]) for row in rows if "first_wrong_dispatch" in row]
    for row, first in located[:_MOST_EXPLAINED]:
        sentences.append(f"The first dispatch of {row['name']} that differs is {first}.")
        if before := row.get("uncompared_dispatches"):
            sentences.append(f"The fault may lie just before it, in {few(before)}: A has no result of the same op.")
    return fact._replace(sentences=sentences)


def _speed(result: Result[CompareRow]) -> Iterator[str]:
    timed, summary = [row for row in result.results if row.get("ratio")], result.summary
    if timed[1:]:
        mean = f"{format_ratio(_ratio(summary).value)}x ({_interval(summary)}), {summary.get('verdict')}"
        yield f"Geometric mean of B's time over A's, in the {len(timed):,} compared: {mean}."
    elif timed:
        (row,) = timed
        before = f" and A {format_ns(row['base_median_ns'] or 0)}" if row.get("base_median_ns") else ""
        ratio = f"{format_ratio(_ratio(row).value)}x A's time ({_interval(row)}), {row['verdict']}"
        yield f"B takes {format_ns(time_ns(row))}{before}: {ratio}."
    if timed:
        yield _NOISE.get(result.settings.get("noise_from", ""), "Timed in alternation.")


def _unmeasured(result: Result[CompareRow]) -> Iterator[str]:
    rows = result.results
    untimed = {"vanished": "Vanished", "appeared": "Appeared", "mended": "Mended", "not timed": "Not timed"}
    why = {"vanished": "only A has", "appeared": "only B has", "mended": "A has no time for"}
    for verdict, title in untimed.items():
        if names := [_label(row) for row in rows if row["verdict"] == verdict]:
            yield f"{title}: {few(names)}, which {why.get(verdict, 'one side or both did not run')}."
    if "call_reason" in result.summary:
        yield stopped(f"A whole call was not compared: {result.summary['call_reason']}")
    for row in [row for row in rows if "kernels" in row or "kernels_reason" in row][:_MOST_EXPLAINED]:
        kernels_ns = sum(kernel["total_ns"] or 0 for kernel in row.get("kernels", ()))
        if "kernels_reason" in row:
            yield stopped(f"The kernels of {row['name']} were not compared in time: {row['kernels_reason']}")
        elif _may_be_renamed(row):
            yield f"The kernels of {row['name']} were matched by name, so those without a match share a row."
        elif "between_ns" not in row and kernels_ns < 0.9 * time_ns(row):
            yield f"The kernels of {row['name']} make only {format_ns(kernels_ns)} of a call; the rest is unknown."


def _explanations(rows: Sequence[CompareRow]) -> Iterator[Exhibit]:
    for row in rows:
        if facts := difference_facts(row):
            yield Facts(f"What changed in {row['name']}, from A to B", facts)


def _next_steps(result: Result[CompareRow]) -> Iterator[str]:
    for folder in [row["reproducer"] for row in result.results if "reproducer" in row][:_MOST_EXPLAINED]:
        yield f"`sh {shlex.quote(f'{folder}/run.sh')}` shows the fault."
    if any(row["verdict"] == "cannot tell" for row in result.results):
        if result.settings.get("method") == "alternation":
            yield "A longer `--budget` narrows the intervals."
        else:
            yield "To tell small changes apart, compare two .vmfb files, or use `--flags-b` or `--iree-b`."


def _row_table(rows: Sequence[CompareRow], threshold: float) -> ShownTable:
    lines = []
    for row in rows:
        gates = dict.fromkeys(_GATES[gate][0] if gate in _GATES else gate for gate in _regressed_in(row, threshold))
        lines.append({**row, "name": _label(row), "interval": _interval(row), "gate": ", ".join(gates)})
    notes = list(reasons([row for row in rows if row["verdict"] != "vanished"]))
    for row in rows:
        if row["base_status"] in FAILED and row.get("base_reason"):
            notes.append(f"{_label(row)}, in A: {row['base_status']}: {row['base_reason']}")
    return table_of("Rows", columns.COMPARE, lines, [*notes, "A ratio over 1 means that B takes longer."])


def _case_table(row: CompareRow) -> ShownTable:
    cases = [{**with_sizes(case), "interval": _interval(case)} for case in row.get("cases", ())]
    return table_of(f"Cases of {row['name']}", columns.COMPARED_CASES, cases, [MEAN_NOTE])


def _dispatch_table(row: CompareRow) -> ShownTable:
    base_ns = time_ns(row) / (row.get("ratio") or math.inf)
    kernels = [
        {**change_line(kernel), "part": change_ns(kernel) / base_ns if base_ns and is_recorded(kernel) else None}
        for kernel in _changes(row)
    ]
    caveat = "Kernels are recorded in a run of their own: they explain a change, and prove none."
    return table_of(
        f"Kernels of {row['name']}", columns.COMPARED_DISPATCHES, kernels, [caveat, *crowding_notes(row)], in_terminal=8
    )


def _memory_table(result: Result[CompareRow]) -> ShownTable:
    of_captures = [result.summary["memory"]] if "memory" in result.summary else []
    rows: list[CompareRow | CaptureMemory] = [*result.results, *of_captures]
    lines: list[Values] = []
    for row in rows:
        for where, before, after in (
            ("process", row.get("base_peak_rss_bytes"), row.get("peak_rss_bytes")),
            ("device", row.get("base_device_peak_bytes"), row.get("device_peak_bytes")),
        ):
            if before is not None and after is not None:
                ratio = after / before if before else None
                lines.append({"name": f"{row['name']}: {where}", "before": before, "after": after, "ratio": ratio})
    unsure = any(row.get("memory_verdict") == "cannot tell" for row in rows)
    notes = ["A device's pools can vary by that much from run to run."] if unsure else []
    return table_of("Peak memory", columns.COMPARED_MEMORY, lines, notes)


def _figures(result: Result[CompareRow], worst_first: Sequence[CompareRow]) -> Iterator[Figure]:
    summary, row = result.summary, worst_first[0]
    if summary.get("ratio"):
        name = "B over A" if len(worst_first) == 1 else "B over A, geometric mean"
        yield Figure(name, f"{format_ratio(_ratio(summary).value)}x", f"interval {_interval(summary)}")
    if call := summary.get("call"):
        yield Figure("A call's kernels", format_ns(call["total_ns"]), f"were {format_ns(call['base_total_ns'])}")
    if len(worst_first) > 1:
        for verdict, count in Counter(row["verdict"] for row in worst_first).items():
            yield Figure(verdict.capitalize(), f"{count:,}")
    elif row.get("ratio"):
        before_ns = row.get("base_median_ns")
        yield Figure("One call", format_ns(time_ns(row)), f"was {format_ns(before_ns)}" if before_ns else "")
        before, after = row.get("base_peak_rss_bytes"), row.get("peak_rss_bytes")
        if before and after:
            yield Figure("Peak memory", format_bytes(after), f"was {format_bytes(before)}")


def _exhibits(result: Result[CompareRow], worst_first: Sequence[CompareRow]) -> Iterator[Exhibit]:
    yield _row_table(worst_first, _threshold(result))
    yield from (_case_table(row) for row in result.results if row.get("cases"))
    yield from (_dispatch_table(row) for row in result.results if row.get("kernels"))
    if (memory := _memory_table(result)).lines:
        yield memory
    if built := [row for row in worst_first if "base_module_bytes" in row]:
        lines = [{**row, "name": _label(row)} for row in built[:_MOST_BUILDS]]
        notes = [f"The first {_MOST_BUILDS} of {len(built):,}; the JSON has all."] if built[len(lines) :] else []
        yield table_of("Builds", columns.COMPARED_BUILDS, lines, notes, in_terminal=8)


def account(result: Result[CompareRow]) -> Account:
    rows = sorted(result.results, key=lambda row: (not row["regression"], row["verdict"] in ("same", "cannot tell")))
    headline, tone = _headline(result)
    return Account(
        title="Comparison",
        headline=headline,
        tone=tone,
        summary=_summary(result),
        answers=_answers(result.results),
        speed=list(_speed(result)),
        unmeasured=list(_unmeasured(result)),
        next_steps=list(_next_steps(result)),
        explanations=list(_explanations(result.results)),
        figures=list(_figures(result, rows)),
        charts=partial(_charts, result),
        exhibits=list(_exhibits(result, rows)),
    )


def _ticks(rows: Sequence[CompareRow], threshold: float) -> dict[float, str]:
    ends = [1, 1 + threshold, *(end for ratio in map(_ratio, rows) for end in (ratio.low, ratio.high))]
    return {tick: f"{tick:g}x" for tick in draw.round_values(min(ends), max(ends))}


def _legend(rows: Sequence[CompareRow]) -> list[Key]:
    verdicts = {row["verdict"] for row in rows}
    return [
        *(Key(word, paint) for word, paint in _PAINTS.items() if word in verdicts),
        Key("threshold", "worse", "dash"),
    ]


def _ratios(timed: Sequence[CompareRow], threshold: float) -> Chart:
    by_interest = sorted(timed, key=lambda row: (not row["regression"], -abs(math.log(_ratio(row).value))))
    shown, lanes = sorted(by_interest[:_MOST_RATIOS], key=lambda row: -_ratio(row).value), []
    for row in shown:
        ratio, paint = _ratio(row), _PAINTS.get(row["verdict"], draw.GREY)
        mark = Mark(f"{format_ratio(ratio.value)}x", paint, ratio.high, ratio.low, ratio.value)
        lanes.append(Lane(_label(row), [mark]))
    caption = "B's time over A's: left of 1 is faster. With 95% confidence, all the intervals hold at once."
    caption += draw.some_of(len(shown), len(timed), "largest changes")
    guides = {1: draw.GREY, 1 + threshold: "worse"}
    return Bars("Ratios with their intervals", caption, lanes, _legend(shown), guides, _ticks(shown, threshold))


def _all_ratios(timed: Sequence[CompareRow], threshold: float) -> Chart:
    traces, slowest_first = [], sorted(timed, key=lambda row: -_ratio(row).value)
    for word, paint in _PAINTS.items():
        own = {place: row for place, row in enumerate(slowest_first) if row["verdict"] == word}
        hover = [draw.text(_label(row), f"{row['ratio']:.3f}x ({_interval(row)}), {word}") for row in own.values()]
        traces.append(draw.points([_ratio(row).value for row in own.values()], list(own), hover, paint))
    ticks = _ticks(timed, threshold)
    layout = {
        "xaxis": draw.axis("B's time over A's", type="log", tickvals=list(ticks), ticktext=list(ticks.values())),
        "yaxis": draw.axis("rows, slowest first", autorange="reversed"),
        "shapes": [draw.guide("x", 1, dash="solid"), draw.guide("x", 1 + threshold, "worse", "dash")],
    }
    return Plot("All rows", "Point at a dot for its name and interval.", traces, layout, _legend(timed))


def _explanation(row: CompareRow) -> Chart | None:
    kernels, lanes = list(filter(is_recorded, _changes(row))), []
    for kernel in kernels[: draw.MOST_KERNELS]:
        change = change_ns(kernel)
        mark = Mark(format_change_ns(change), "worse" if change > 0 else "better", max(0, change), min(0, change))
        lanes.append(Lane(group_name(kernel), [mark], replaced(kernel) and f"in place of {replaced(kernel)}"))
    caption = "B's time less A's, in one call of the model." + draw.some_of(len(lanes), len(kernels), "largest")
    title = f"Which kernels of {row['name']} explain the change"
    return Bars(title, caption, lanes, guides={0: draw.GREY}) if lanes else None


def _charts(result: Result[CompareRow]) -> Iterator[Chart | None]:
    threshold, timed = _threshold(result), [row for row in result.results if row.get("ratio")]
    if timed:
        yield _ratios(timed, threshold)
    if len(timed) > _MOST_RATIOS:
        yield _all_ratios(timed, threshold)
    yield from [_explanation(row) for row in timed if row.get("kernels")][:5]
