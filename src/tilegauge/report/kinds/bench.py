"""A sweep: what failed, how fast the rest is, and how that goes with size."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean

from tilegauge.core.tables import Table, Values, table_of
from tilegauge.core.units import few, format_ns, format_rate, plural
from tilegauge.records.result import FAILED, Result
from tilegauge.records.schema import BenchRow, PeerFields, TuneRow, time_ns
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.kinds.nodes import wrong_node_note
from tilegauge.report.view import Figure, View

_SIZES = ["m", "n", "k", "batch", "in_h", "in_w", "in_d", "in_c", "out_c", "kernel_h", "kernel_w", "groups"]
_SIZES += ["heads", "seq", "kv_seq", "head_dim", "rows", "cols"]
_VARIANTS = ["op", "dtype", "result_dtype", "epilogue", "layout", "trans_a", "trans_b", "stride_h", "dilation_h"]
_VARIANTS += ["zero_point", "weight_zero_point", "constant_weights", "transposed", "causal", "rms"]
_MOST_SERIES = 8


def result_table(result: Result) -> Table:
    """Returns the main table of a result of `bench` or `tune`."""
    rows: list[TuneRow] = result.results  # which has every key of a BenchRow
    notes = [*(note for row in rows for note in _row_notes(row)), *_closing_notes(rows)]
    title, chosen = ("Winners", columns.TUNE) if result.kind == "tune" else ("Kernels", columns.BENCH)
    return table_of(title, chosen, [{**row, "range": _range(row)} for row in rows], notes)


def _range(row: TuneRow) -> str | None:
    low, high = row.get("speedup_low"), row.get("speedup_high")
    return f"{low:.2f}-{high:.2f}" if low != high else None


def _row_notes(row: TuneRow) -> Iterator[str]:
    name = row["name"]
    if row["reason"]:
        yield f"{name} ({row.get('config', 'default')}): {row['status']}: {row['reason']}"
    if "first_wrong_node" in row and "reproducer" in row:
        yield wrong_node_note(row)
    elif "reproducer" in row and row["status"] != "compile_failed":
        yield f"  to reproduce it: {row['reproducer']}/run.sh"
    if "peer_reason" in row:
        lack = "was not timed" if row["median_ns"] else "gave no answers"
        yield f"{name}: {row['peer']} {lack}: {row['peer_reason']}"
    if failed := Counter(trial["status"] for trial in row.get("trials", ()) if trial["status"] in FAILED):
        counts = ", ".join(f"{count} {status}" for status, count in failed.items())
        yield f"{name}: candidates left out: {counts} (see `trials` in the result file)"
    is_tuned_kernel = "trials" in row and "rewrites" not in row
    if is_tuned_kernel and row.get("config") == "default" and row["status"] not in FAILED:
        yield f"{name}: nothing was clearly faster than IREE's default, so that is the winner"
    if row["status"] == "ok" and "dropped_rules" not in row and row.get("error_kind") == "norm":
        yield f"{name} ({row.get('config', 'default')}): off by {row['error']:.2%} in the norm"
    if row.get("stopped"):
        yield f"{name}: {row['stopped']}"


def _closing_notes(rows: Sequence[TuneRow]) -> Iterator[str]:
    def names(wanted: Callable[[TuneRow], object]) -> str:
        return few(list(dict.fromkeys(row["name"] for row in rows if wanted(row))))

    if any(row.get("simulated") and row["median_ns"] for row in rows):
        yield "These times are from Torq's simulator, and say nothing of an NPU's."
    yield from dict.fromkeys(row["note"] for row in rows if "note" in row)
    if random := names(lambda row: row.get("inputs") == "made up" and row["status"] != "compiled"):
        yield f"The inputs were made up for {random}; --input gives real ones."
    if unanchored := names(lambda row: row.get("checked_against") == "default build" and row["status"] == "ok"):
        yield f"Checked against the default build, not against a known answer: {unanchored}."
    if resumed := names(lambda row: row.get("resumed") or row.get("resumed_candidates")):
        yield f"Carried on from an earlier run: {resumed}. --fresh starts over."
    if len({row["name"] for row in rows}) < len(rows):
        return  # a mean over one problem's configurations says nothing
    speedups = [speedup for row in rows if (speedup := row.get("speedup"))]
    if len(speedups) > 1:
        yield f"Geometric mean speed-up: {geometric_mean(speedups):.2f}x."
    percents = [percent for row in rows if (percent := row.get("peer_percent"))]
    if len(percents) > 1:
        yield f"Geometric mean share of the {_peer_word(rows)}'s speed: {geometric_mean(percents):.0f}%."


def _peer_word(rows: Sequence[PeerFields]) -> str:
    return "CPU peer" if any(row.get("peer", "").endswith("(CPU)") for row in rows) else "peer"


def peer_figure(rows: Sequence[PeerFields]) -> list[Figure]:
    """Returns one figure, or none if no row was timed beside a peer."""
    if not (timed := [row for row in rows if row.get("peer_percent")]):
        return []
    peers = " and ".join(dict.fromkeys(str(row.get("peer")) for row in timed))
    mean = geometric_mean(row["peer_percent"] or 0 for row in timed)
    return [Figure(f"Of the {_peer_word(timed)}'s speed", f"{mean:.0f}%", peers)]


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


def view(result: Result[BenchRow]) -> View:
    rows, failed = result.results, result.failed
    timed = [row for row in rows if row["median_ns"]]
    best, verified = _best(timed), sum(row["status"] == "ok" for row in rows)
    figures = [Figure("Verified", f"{verified:,} of {len(rows):,}", plural(len({r["name"] for r in rows}), "problem"))]
    finding = f"{plural(len(timed), 'kernel')} timed" if timed else f"{plural(len(rows), 'kernel')} compiled"
    if rated := [row for row in best if row.get("gflops")]:
        top, mean = max(rated, key=_gflops), geometric_mean(map(_gflops, rated))
        figures.append(Figure("Fastest", f"{format_rate(_gflops(top))} GFLOP/s", top["name"]))
        if len(rated) > 1:
            figures.append(Figure("Typical", f"{format_rate(mean)} GFLOP/s", "geometric mean"))
        finding = f"{plural(len(rated), 'problem')} run at up to {format_rate(_gflops(top))} GFLOP/s"
    if len(best) == 1:
        finding = f"{best[0]['name']} takes {format_ns(time_ns(best[0]))}"
    if peer := peer_figure(best):
        finding += f", {'typically ' if len(best) > 1 else ''}at {peer[0].value} of the {_peer_word(best)}'s speed"
    if gains := [_speedup(row) for row in best if row.get("speedup")]:
        figures.append(Figure("Best configuration", f"{geometric_mean(gains):.2f}x", "the default's speed"))
    details = []
    if failed:
        details = [f"Failed: {few(list(dict.fromkeys(row['name'] for row in failed)))}."]
        finding = f"{len(failed):,} of {plural(len(rows), 'kernel')} failed"
    tone = "bad" if failed else "good" if verified == len(rows) else ""
    return View("Sweep", finding, tone, details, figures + peer, [result_table(result)])


def _varying(rows: Sequence[Values], keys: Sequence[str]) -> list[str]:
    """Returns the keys whose values differ, but for those that only follow an earlier one, as a width the height."""

    def distinct(*together: str) -> int:
        return len({tuple(str(row.get(key)) for key in together) for row in rows})

    found: list[str] = []
    for key in keys:
        may_follow = key.endswith(("_w", "_d")) or key in ("result_dtype", "kv_seq")
        follows = may_follow and any(distinct(lead, key) == distinct(lead) for lead in found)
        if distinct(key) > 1 and not follows:
            found.append(key)
    return found


def _series(rows: Sequence[BenchRow], keys: Sequence[str]) -> dict[str, list[BenchRow]]:
    groups = defaultdict(list)
    for row in rows:
        values = {key: row.get(key) for key in keys}
        parts = (value if isinstance(value, str) else f"{key}={value}" for key, value in values.items())
        groups[" ".join(parts) or "IREE"].append(row)
    return groups


def _peer_trace(rows: Sequence[BenchRow], along: str, prefix: str, paint: str, mode: str) -> draw.Trace:
    x, y = [_size(row, along) for row in rows], [_size(row, "flops") / row["peer_median_ns"] for row in rows]
    hover = [draw.text(r["name"], f"{r['peer']}: {format_rate(at)} GFLOP/s") for r, at in zip(rows, y, strict=True)]
    peer = _peer_word(rows) if len({row["peer"] for row in rows}) > 1 else rows[0]["peer"]
    style = {"line": {"color": paint, "dash": "dot", "width": 1.5}, "marker": {"symbol": "diamond-open"}}
    return draw.points(x, y, hover, paint, name=draw.label(prefix + peer), mode=mode, **style)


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
    traces = []
    for number, (name, members) in enumerate(groups.items()):
        members.sort(key=lambda row: _size(row, along))
        paint, mode = draw.colour(number), "lines+markers" if swept else "markers"
        hover = [draw.text(r["name"], f"{format_rate(_gflops(r))} GFLOP/s, {format_ns(time_ns(r))}") for r in members]
        x, y = [_size(row, along) for row in members], list(map(_gflops, members))
        traces.append(draw.points(x, y, hover, paint, name=draw.label(name), mode=mode, line={"color": paint}))
        if with_peer := [row for row in members if row.get("peer_percent")]:
            traces.append(_peer_trace(with_peer, along, f"{name}: " if len(groups) > 1 else "", paint, mode))
    values = sorted({_size(row, along) for row in rows})
    across = draw.log_axis("FLOPs in one call" if along == "flops" else along, values)
    if swept and len(values) <= 12:
        across |= {"tickvals": values, "ticktext": list(map(str, values))}
    layout = {"xaxis": across, "yaxis": draw.axis("GFLOP/s", rangemode="tozero")}
    caption = "Higher is faster."
    if any("speedup" in row for row in rows):
        caption += " Each problem in its best configuration."
    return Chart("Speed against size", caption, traces, layout)


def _configurations(rows: Sequence[BenchRow]) -> Chart | None:
    ranked = sorted((row for row in rows if row.get("speedup")), key=lambda row: -_speedup(row))
    if not (top := ranked[: draw.MOST_BARS]):
        return None
    several = len({row["name"] for row in ranked}) > 1
    names = [f"{row['name']}: {row.get('config')}" if several else str(row.get("config")) for row in top]
    gains = list(map(_speedup, top))
    paints = ["$muted" if row.get("config") == "default" else draw.colour(0) for row in top]
    caption = "Speed-up over IREE's default, timed in turns with it." + draw.some_of(len(top), len(ranked), "best")
    bars = draw.bars(gains, [f"{gain:.2f}x" for gain in gains], names, paints)
    return draw.by_name("Configurations", caption, names, bars, draw.bars_axis("speed-up", gains), draw.guide("x", 1))


def _latencies(rows: Sequence[BenchRow]) -> Chart | None:
    sampled = [row for row in rows if any(row["samples_ns"])]
    if not (shown := sorted(sampled, key=lambda row: -time_ns(row))[: draw.MOST_BARS]):
        return None
    unit, size = draw.time_unit(list(map(time_ns, shown)))
    x, y = zip(*((ns / size, place) for place, row in enumerate(shown) for ns in row["samples_ns"] if ns), strict=True)
    style = {"marker": {"color": draw.colour(0), "size": 3}, "line": {"color": draw.colour(0), "width": 1.5}}
    boxes = {"type": "box", "orientation": "h", "x": x, "y": y, "hoverinfo": "skip", **style}
    caption = "A box holds half of the calls." + draw.some_of(len(shown), len(sampled), "slowest")
    layout = {"xaxis": draw.log_axis(f"one call ({unit})", x), "yaxis": draw.names_axis([row["name"] for row in shown])}
    return Chart("Latency distribution", caption, [boxes], layout, draw.rows_height(len(shown), 24), wide=True)


def charts(result: Result[BenchRow]) -> Iterator[Chart | None]:
    timed = [row for row in result.results if row["median_ns"]]
    best = _best(timed)
    if len(best) > 1:
        yield _speed_against_size(best)
        gflops, gbps = max(map(_gflops, best)), max(row.get("gbps") or 0 for row in best)
        caption = "The roof is the best that this sweep reached, not the machine's limit."
        slopes = {f"{format_rate(gflops)} GFLOP/s, {format_rate(gbps)} GB/s": gbps}
        yield draw.roofline(caption, best, gflops, slopes)
    yield _configurations(timed)
    yield _latencies(best)
