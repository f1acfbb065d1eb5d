"""A sweep: what failed, how fast the rest is, and how that goes with size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from tilegauge.core.units import format_ns, plural
from tilegauge.records.result import Result, Row
from tilegauge.report import charts as draw
from tilegauge.report.charts import Chart
from tilegauge.report.tables import few, format_rate, result_table
from tilegauge.report.view import Figure, View

_SIZES = ("m", "n", "k", "batch", "in_h", "in_w", "in_c", "out_c", "kernel_h", "kernel_w", "groups")
_VARIANTS = ("op", "dtype", "result_dtype", "epilogue", "layout", "trans_a", "trans_b", "stride_h", "dilation_h")
_MOST_SERIES = 8


def peer_figure(rows: Sequence[Row]) -> list[Figure]:
    if not (raced := [row for row in rows if row.get("peer_percent")]):
        return []
    peers = " and ".join(dict.fromkeys(str(row.get("peer")) for row in raced))
    return [Figure("Of the peer's speed", f"{geometric_mean(row['peer_percent'] for row in raced):.0f}%", peers)]


def _best(rows: Sequence[Row]) -> list[Row]:
    """Of each problem. Only speed-ups hold from one wave of configurations to the next."""
    best: dict[str, Row] = {}
    for row in sorted(rows, key=lambda row: (-(row.get("speedup") or 0), row["median_ns"])):
        best.setdefault(row["name"], row)
    return [best[name] for name in dict.fromkeys(row["name"] for row in rows)]


def view(result: Result) -> View:
    rows, failed = result.results, result.failed
    timed = [row for row in rows if row["median_ns"]]
    best, verified = _best(timed), sum(row["status"] == "ok" for row in rows)
    figures = [Figure("Verified", f"{verified:,} of {len(rows):,}", plural(len({r["name"] for r in rows}), "problem"))]
    finding = f"{plural(len(timed), 'kernel')} timed" if timed else f"{plural(len(rows), 'kernel')} compiled"
    if rated := [row for row in best if row.get("gflops")]:
        top, mean = max(rated, key=lambda row: row["gflops"]), geometric_mean(row["gflops"] for row in rated)
        figures.append(Figure("Fastest", f"{format_rate(top['gflops'])} GFLOP/s", top["name"]))
        figures += [Figure("Typical", f"{format_rate(mean)} GFLOP/s", "geometric mean")] * (len(rated) > 1)
        finding = f"{plural(len(rated), 'problem')} run at up to {format_rate(top['gflops'])} GFLOP/s"
    if len(best) == 1:
        finding = f"{best[0]['name']} takes {format_ns(best[0]['median_ns'])}"
    if peer := peer_figure(best):
        finding += f", {'typically ' * (len(best) > 1)}at {peer[0].value} of the peer's speed"
    if gains := [row["speedup"] for row in best if row.get("speedup")]:
        figures.append(Figure("Best configuration", f"{geometric_mean(gains):.2f}x", "the default's speed"))
    details = []
    if failed:
        details = [f"Failed: {few(list(dict.fromkeys(row['name'] for row in failed)))}."]
        finding = f"{len(failed):,} of {plural(len(rows), 'kernel')} failed"
    tone = "bad" if failed else "good" if verified == len(rows) else ""
    return View("Sweep", finding, tone, details, figures + peer, [("Kernels", result_table(result))])


def _varying(rows: Sequence[Row], keys: Sequence[str]) -> list[str]:
    """Without those that only follow an earlier one, as a width follows the height."""
    found: list[str] = []
    for key in keys:
        values = [str(row.get(key)) for row in rows]
        follows = any(
            len({(str(row.get(lead)), value) for row, value in zip(rows, values, strict=True)})
            == len({str(row.get(lead)) for row in rows})
            and (key.endswith("_w") or key == "result_dtype")
            for lead in found
        )
        if len(set(values)) > 1 and not follows:
            found.append(key)
    return found


def _series(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        parts = (row[key] if isinstance(row.get(key), str) else f"{key}={row.get(key)}" for key in keys)
        groups[" ".join(parts) or "IREE"].append(row)
    return groups


def _speed_against_size(rows: Sequence[Row]) -> Chart | None:
    """Against the size that was swept, with a line for each value of the rest; for a list of layers, against work."""
    if not (rows := [row for row in rows if row.get("gflops") and row.get("flops")]):
        return None
    sizes = [
        key for key in _varying(rows, _SIZES) if all(isinstance(row.get(key), int) and row[key] > 0 for row in rows)
    ]
    along = max(sizes, key=lambda key: len({row[key] for row in rows}), default="flops")
    groups = _series(rows, [key for key in _varying(rows, (*_VARIANTS, *_SIZES)) if key != along])
    if not (swept := along != "flops" and len(groups) <= min(_MOST_SERIES, len(rows) // 2)):
        along, groups = "flops", _series(rows, _varying(rows, ("op", "dtype")))
    traces = []
    for number, (name, members) in enumerate(groups.items()):
        members.sort(key=lambda row: row[along])
        paint, mode = draw.colour(number), "lines+markers" if swept else "markers"
        hover = [
            draw.text(row["name"], f"{format_rate(row['gflops'])} GFLOP/s, {format_ns(row['median_ns'])}")
            for row in members
        ]
        x, y = [row[along] for row in members], [row["gflops"] for row in members]
        traces.append(draw.points(x, y, hover, paint, name=draw.label(name), mode=mode, line={"color": paint}))
        if raced := [row for row in members if row.get("peer_median_ns")]:
            x, y = [row[along] for row in raced], [row["flops"] / row["peer_median_ns"] for row in raced]
            hover = [
                draw.text(r["name"], f"{r['peer']}: {format_rate(at)} GFLOP/s") for r, at in zip(raced, y, strict=True)
            ]
            peer = "peer" if len({row["peer"] for row in raced}) > 1 else str(raced[0]["peer"])
            style = {"line": {"color": paint, "dash": "dot", "width": 1.5}, "marker": {"symbol": "diamond-open"}}
            title = draw.label(peer if len(groups) == 1 else f"{name}: {peer}")
            traces.append(draw.points(x, y, hover, paint, name=title, mode=mode, **style))
    values = sorted({row[along] for row in rows})
    across = draw.log_axis("FLOPs in one call" if along == "flops" else along, values)
    if swept and len(values) <= 12:
        across |= {"tickvals": values, "ticktext": list(map(str, values))}
    layout = {"xaxis": across, "yaxis": draw.axis("GFLOP/s", rangemode="tozero")}
    caption = "Higher is faster." + " Each problem in its best configuration." * any("speedup" in row for row in rows)
    return Chart("Speed against size", caption, traces, layout)


def _configurations(rows: Sequence[Row]) -> Chart | None:
    raced = sorted((row for row in rows if row.get("speedup")), key=lambda row: -row["speedup"])
    if not (top := raced[: draw.MOST_BARS]):
        return None
    several = len({row["name"] for row in raced}) > 1
    names = [f"{row['name']}: " * several + str(row.get("config")) for row in top]
    gains = [row["speedup"] for row in top]
    paints = ["$muted" if row.get("config") == "default" else draw.colour(0) for row in top]
    return Chart(
        "Configurations",
        "Speed-up over IREE's default, timed in turns with it." + draw.some_of(len(top), len(raced), "best"),
        [draw.bars(gains, [f"{gain:.2f}x" for gain in gains], names, paints)],
        {"xaxis": draw.bars_axis("speed-up", gains), "yaxis": draw.names_axis(names), "shapes": [draw.guide("x", 1)]},
        draw.rows_height(len(top)),
        wide=True,
    )


def _latencies(rows: Sequence[Row]) -> Chart | None:
    sampled = [row for row in rows if any(row["samples_ns"])]
    if not (shown := sorted(sampled, key=lambda row: -row["median_ns"])[: draw.MOST_BARS]):
        return None
    unit, size = draw.time_unit([row["median_ns"] for row in shown])
    x, y = zip(*((ns / size, place) for place, row in enumerate(shown) for ns in row["samples_ns"] if ns), strict=True)
    style = {"marker": {"color": draw.colour(0), "size": 3}, "line": {"color": draw.colour(0), "width": 1.5}}
    return Chart(
        "Latency distribution",
        "A box holds half of the calls." + draw.some_of(len(shown), len(sampled), "slowest"),
        [{"type": "box", "orientation": "h", "x": x, "y": y, "hoverinfo": "skip", **style}],
        {"xaxis": draw.log_axis(f"one call ({unit})", x), "yaxis": draw.names_axis([row["name"] for row in shown])},
        draw.rows_height(len(shown), 24),
        wide=True,
    )


def charts(result: Result) -> Iterator[Chart | None]:
    timed = [row for row in result.results if row["median_ns"]]
    best = _best(timed)
    if len(best) > 1:
        yield _speed_against_size(best)
        gflops, gbps = (max(row.get(key) or 0 for row in best) for key in ("gflops", "gbps"))
        caption = "The roof is the best that this sweep reached, not the machine's limit."
        yield draw.roofline(caption, best, gflops, {f"{format_rate(gflops)} GFLOP/s, {format_rate(gbps)} GB/s": gbps})
    yield _configurations(timed)
    yield _latencies(best)
