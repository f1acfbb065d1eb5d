"""A sweep: what failed, how fast the rest is, and how that goes with size."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import geometric_mean

from tilegauge.core.tables import Values, table_of
from tilegauge.core.units import few, format_ns, format_rate, plural
from tilegauge.measure.stats import quantile
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import BenchRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.account import Account, Figure
from tilegauge.report.answers import answers, error_note, reasons, reproducer_note, row_label, with_doubt
from tilegauge.report.charts import Bars, Chart, Key, Lane, Mark, Plot
from tilegauge.report.kinds.causes import cause_exhibits
from tilegauge.report.peers import peer_figure, peer_gaps, peer_name, peer_speed, peer_word

_SIZES = ["m", "n", "k", "batch", "in_h", "in_w", "in_d", "in_c", "out_c", "kernel_h", "kernel_w", "groups"]
_SIZES += ["heads", "seq", "kv_seq", "head_dim", "rows", "cols"]
_VARIANTS = ["op", "dtype", "result_dtype", "epilogue", "layout", "trans_a", "trans_b", "stride_h", "dilation_h"]
_VARIANTS += ["zero_point", "weight_zero_point", "constant_weights", "transposed", "causal", "rms"]
_MOST_SERIES = 8


def row_notes(rows: Sequence[BenchRow]) -> Iterator[str]:
    """Gives what stands under the main table of `bench` or `tune`."""
    yield from reasons(rows)
    for row in rows:
        if note := reproducer_note(row):
            yield f"{row_label(row)}: {note}"
        if rows[1:] and row["status"] == "ok" and row.get("error_kind") == "norm":
            yield f"{row_label(row)}: ok{error_note(row)}."
    if resumed := [row["name"] for row in rows if row.get("resumed") or row.get("resumed_candidates")]:
        yield f"Carried on from an earlier run: {few(list(dict.fromkeys(resumed)))}. `--fresh` starts over."


def run_notes(rows: Sequence[BenchRow]) -> Iterator[str]:
    """Says what the device's times are worth."""
    if any(row.get("simulated") and row["median_ns"] for row in rows):
        yield "These times are from Torq's simulator, and say nothing of an NPU's."
    yield from dict.fromkeys(row["note"] for row in rows if "note" in row)


def _gflops(row: BenchRow) -> float:
    return row.get("gflops") or 0


def _speedup(row: BenchRow) -> float:
    return row.get("speedup") or 0


def _size(row: Values, key: str) -> float:
    """Returns one of a problem's sizes, or 0 if it has none of that name."""
    size = row.get(key)
    return size if isinstance(size, int | float) else 0


def _best(rows: Sequence[BenchRow]) -> list[BenchRow]:
    """Returns each problem's best row, by speed-up, since times do not hold from one wave of builds to the next."""
    best: dict[str, BenchRow] = {}
    for row in sorted(rows, key=lambda row: (-_speedup(row), time_ns(row))):
        best.setdefault(row["name"], row)
    return [best[name] for name in dict.fromkeys(row["name"] for row in rows)]


def _headline(rows: Sequence[BenchRow], best: Sequence[BenchRow]) -> tuple[str, str]:
    problems, rated = len({row["name"] for row in rows}), [row for row in best if row.get("gflops")]
    if failed := sum(row["status"] in FAILED for row in rows):
        return f"{failed:,} of {plural(len(rows), 'kernel')} failed", "bad"
    if not best:
        return f"{plural(len(rows), 'kernel')} compiled", ""
    counted = plural(problems, "problem") if len(best) == problems else f"{len(best):,} of {problems:,} problems"
    if problems == 1:
        headline = f"{best[0]['name']} takes {format_ns(time_ns(best[0]))}"
    elif rated:
        headline = f"{counted} run at up to {format_rate(max(map(_gflops, rated)))} GFLOP/s"
    else:
        headline = f"{counted} timed"
    if raced := [row for row in best if row.get("peer_percent")]:
        which = f" {len(raced):,} of them" if len(raced) < len(best) else ""
        how = f"{' typically' * (len(raced) > 1)} at {peer_figure(raced)[0].value}"
        headline += f",{which}{how} of the {peer_word(raced)}'s speed"
    return headline, "good" if all(row["status"] == "ok" for row in rows) else ""


def _figures(rows: Sequence[BenchRow], best: Sequence[BenchRow]) -> Iterator[Figure]:
    verified, problems = sum(row["status"] == "ok" for row in rows), len({row["name"] for row in rows})
    yield Figure("Verified", f"{verified:,} of {len(rows):,}", plural(problems, "problem"))
    if rated := [row for row in best if row.get("gflops")]:
        top, mean = max(rated, key=_gflops), geometric_mean(map(_gflops, rated))
        yield Figure("Fastest", f"{format_rate(_gflops(top))} GFLOP/s", top["name"])
        if rated[1:]:
            yield Figure("Typical", f"{format_rate(mean)} GFLOP/s", f"geometric mean of {len(rated):,}")
    if gains := [_speedup(row) for row in best if row.get("speedup")]:
        yield Figure("Best configuration", f"{geometric_mean(gains):.2f}x", "the default's speed")
    yield from peer_figure(best)


def _speed(best: Sequence[BenchRow]) -> Iterator[str]:
    if len(rates := [_gflops(row) for row in best if row.get("gflops")]) > 1:
        least, mean, most = map(format_rate, (min(rates), geometric_mean(rates), max(rates)))
        yield f"From {least} to {most} GFLOP/s over {plural(len(rates), 'problem')}, with a geometric mean of {mean}."
    if gains := [_speedup(row) for row in best if row.get("speedup")]:
        which = "each problem's best configuration, as a geometric mean," if gains[1:] else "the best configuration"
        yield f"In alternation with IREE's default, {which} is {geometric_mean(gains):.2f}x as fast."
    yield from peer_speed(best)


def account(result: Result[BenchRow]) -> Account:
    rows = result.results
    timed = [row for row in rows if row["median_ns"]]
    best = _best(timed)
    headline, tone = with_doubt(*_headline(rows, best), rows)
    unmeasured = list(peer_gaps([*best, *(row for row in rows if not row["median_ns"])]))
    if compiled := sum(row["status"] == "compiled" for row in rows):
        unmeasured.insert(0, f"No time was taken of {plural(compiled, 'kernel')}, which only the compiler saw.")
    unmeasured += dict.fromkeys(row["causes_reason"] for row in rows if "causes_reason" in row)
    return Account(
        title="Sweep",
        headline=headline,
        tone=tone,
        answers=answers(rows),
        speed=[*_speed(best), *run_notes(rows)],
        unmeasured=unmeasured,
        explanations=[one for row in rows for one in cause_exhibits(row, f"Causes in {row_label(row)}")],
        figures=list(_figures(rows, best)),
        charts=partial(_charts, timed, best),
        exhibits=[table_of("Kernels", columns.BENCH, rows, row_notes(rows))],
    )


def _varying(rows: Sequence[Values], keys: Sequence[str]) -> list[str]:
    """Returns the keys whose values differ, but for those that only follow an earlier one, as a width the height."""
    values = {key: [row.get(key) for row in rows] for key in keys}
    counts = {key: len(set(own)) for key, own in values.items()}
    found: list[str] = []
    for key in (key for key in keys if counts[key] > 1):
        may_follow = key.endswith(("_w", "_d")) or key in ("result_dtype", "kv_seq")
        pairs = ((lead, set(zip(values[lead], values[key], strict=True))) for lead in found)
        if not (may_follow and any(len(together) == counts[lead] for lead, together in pairs)):
            found.append(key)
    return found


def _series(rows: Sequence[BenchRow], keys: Sequence[str]) -> dict[str, list[BenchRow]]:
    groups = defaultdict(list)
    for row in rows:
        values = {key: row.get(key) for key in keys}
        parts = (value if isinstance(value, str) else f"{key}={value}" for key, value in values.items())
        groups[" ".join(parts) or "IREE"].append(row)
    return groups


def _peer_trace(rows: Sequence[BenchRow], along: str, paint: str, mode: str) -> draw.Trace:
    x, y = [_size(row, along) for row in rows], [100 * _gflops(row) / (row.get("peer_percent") or 100) for row in rows]
    hover = [draw.text(r["name"], f"{peer_name(r)}: {format_rate(at)} GFLOP/s") for r, at in zip(rows, y, strict=True)]
    style = {"line": {"color": paint, "dash": "dot", "width": 1.5}, "marker": {"symbol": "diamond-open"}}
    return draw.points(x, y, hover, paint, mode=mode, **style)


def _speed_against_size(best: Sequence[BenchRow]) -> Chart | None:
    """Draws speed against the size that was swept, a line for each value of the rest; for a list, against work."""
    rows = [row for row in best if row.get("gflops") and row.get("flops")]
    if not rows:
        return None
    sizes = [key for key in _varying(rows, _SIZES) if all(_size(row, key) > 0 for row in rows)]
    along = max(sizes, key=lambda key: len({_size(row, key) for row in rows}), default="flops")
    groups = _series(rows, [key for key in _varying(rows, (*_VARIANTS, *_SIZES)) if key != along])
    swept = along != "flops" and len(groups) <= min(_MOST_SERIES, len(rows) // 2)
    if not swept:
        along, groups = "flops", _series(rows, _varying(rows, ("op", "dtype")))
    traces, legend = [], []
    for number, (name, members) in enumerate(groups.items()):
        members.sort(key=lambda row: _size(row, along))
        paint, mode = draw.colour(number), "lines+markers" if swept else "markers"
        hover = [draw.text(r["name"], f"{format_rate(_gflops(r))} GFLOP/s, {format_ns(time_ns(r))}") for r in members]
        x, y = [_size(row, along) for row in members], list(map(_gflops, members))
        traces.append(draw.points(x, y, hover, paint, mode=mode, line={"color": paint}))
        legend.append(Key(name, paint, "solid"))
        if with_peer := [row for row in members if row.get("peer_percent")]:
            traces.append(_peer_trace(with_peer, along, paint, mode))
            peer = peer_name(with_peer[0]) if len({row.get("peer") for row in with_peer}) == 1 else peer_word(with_peer)
            legend.append(Key(f"{name}: {peer}" if len(groups) > 1 else peer, paint, "dot"))
    values = sorted({_size(row, along) for row in rows})
    across = draw.log_axis("FLOPs in one call" if along == "flops" else along, values)
    if swept and len(values) <= 8:
        across |= {"tickvals": values, "ticktext": list(map(str, values))}
    layout = {"xaxis": across, "yaxis": draw.axis("GFLOP/s", rangemode="tozero")}
    caption = "Higher is faster."
    if any("speedup" in row for row in rows):
        caption += " Each problem in its best configuration."
    return Plot("Speed against size", caption, traces, layout, legend)


def _configurations(rows: Sequence[BenchRow]) -> Chart | None:
    ranked = sorted((row for row in rows if row.get("speedup")), key=lambda row: -_speedup(row))
    if not (top := ranked[: draw.MOST_BARS]):
        return None
    several, lanes = len({row["name"] for row in ranked}) > 1, []
    for row in top:
        mark = Mark(f"{_speedup(row):.2f}x", draw.GREY if row.get("config") == "default" else "series0", _speedup(row))
        lanes.append(Lane(str(row.get("config")), [mark], row["name"] if several else ""))
    caption = "Speed-up over IREE's default, timed in alternation." + draw.some_of(len(top), len(ranked), "best")
    return Bars("Configurations", caption, lanes, guides={1: draw.GREY})


def _latencies(rows: Sequence[BenchRow]) -> Chart | None:
    sampled = [row for row in rows if any(row["samples_ns"])]
    if not (shown := sorted(sampled, key=lambda row: -time_ns(row))[: draw.MOST_BARS]):
        return None
    lanes, ends = [], list[float]()
    for row in shown:
        samples = [sample for sample in row["samples_ns"] if sample]
        low, high = quantile(samples, 0.1), quantile(samples, 0.9)
        lanes.append(Lane(row["name"], [Mark(format_ns(time_ns(row)), "series0", high, low, time_ns(row))]))
        ends += [low, high]
    caption = "The median call, and the range from p10 to p90." + draw.some_of(len(shown), len(sampled), "slowest")
    ticks = {tick: re.sub(r"\.0+ ", " ", format_ns(tick)) for tick in draw.round_values(min(ends), max(ends))}
    return Bars("Latency distribution", caption, lanes, ticks=ticks)


def _charts(timed: Sequence[BenchRow], best: Sequence[BenchRow]) -> Iterator[Chart | None]:
    if len(best) > 1:
        yield _speed_against_size(best)
        gflops, gbps = max(map(_gflops, best)), max(row.get("gbps") or 0 for row in best)
        caption = "The roof is the best that this sweep reached, not the machine's limit."
        slopes = {f"{format_rate(gflops)} GFLOP/s, {format_rate(gbps)} GB/s": gbps}
        yield draw.roofline(caption, best, gflops, slopes)
    yield _configurations(timed)
    yield _latencies(best)
