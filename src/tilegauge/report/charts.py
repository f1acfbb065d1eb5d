"""Charts as the plain data that plotly.js takes. A colour is a name from the page's style sheet, after a `$`."""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilegauge.core.units import format_ns, printable
from tilegauge.records.schema import BenchRow, DispatchRow

Trace: TypeAlias = dict[str, Any]
Part: TypeAlias = dict[str, Any]  # of a layout, such as an axis or a guide line
SERIES = 10  # colours in the style sheet; the last is grey
MOST_BARS = 20
_LABEL_LENGTH = 48


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    traces: Sequence[Trace]
    layout: Mapping[str, Any] = field(default_factory=dict)
    height: int = 340
    wide: bool = False


def text(*lines: str) -> str:
    """Escapes and joins lines for plotly.js, which reads tags, links among them, in any label."""
    return "<br>".join(html.escape(printable(line), quote=False).replace("%{", "%&#123;") for line in lines)


def label(name: str) -> str:
    """Fits a name to a chart. Names differ at either end, so a long one loses its middle."""
    half = _LABEL_LENGTH // 2
    return text(name if len(name) <= _LABEL_LENGTH else f"{name[: half - 1]}…{name[-half:]}")


def colour(number: int) -> str:
    return f"$series{number % SERIES}"


def time_unit(times_ns: Sequence[float]) -> tuple[str, float]:
    """Returns the unit that suits the longest time, and the nanoseconds in it."""
    longest = max(times_ns, default=0)
    return next(((unit, size) for unit, size in (("s", 1e9), ("ms", 1e6), ("µs", 1e3)) if longest >= size), ("ns", 1))


def axis(title: str, **more: Any) -> Part:
    return {"title": {"text": title}, **more}


def log_axis(title: str, values: Sequence[float]) -> Part:
    """Returns a logarithmic axis with ticks at 1, 2 and 5 written out; plotly's own show a bare `2` for 200."""
    low, high = math.log10(min(values)) - 0.15, math.log10(max(values)) + 0.15
    steps: Sequence[float] = (1, 1.5, 2, 3, 4, 5, 7)
    if high - low > 0.9:
        steps = (1,) if high - low > 3 else (1, 2, 5)
    ticks = [step * 10.0**power for power in range(math.floor(low), math.ceil(high) + 1) for step in steps]
    sizes = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))
    names = [next((f"{tick / size:g}{unit}" for unit, size in sizes if tick >= size), f"{tick:g}") for tick in ticks]
    return axis(title, type="log", range=[low, high], tickvals=ticks, ticktext=names)


def names_axis(names: Sequence[str]) -> Part:
    """Returns an axis of names. Rows go by position, so two whose labels are cut to the same text stay apart."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": list(map(label, names))}
    return {**ticks, "range": [len(names) - 0.4, -0.6], "showgrid": False, "fixedrange": True}


def rows_height(count: int, each: int = 26) -> int:
    return max(150, 100 + each * count)


def points(x: Sequence[float], y: Sequence[float], hover: Sequence[str], paint: str, **more: Any) -> Trace:
    marker = {"color": paint, "size": 8 if len(x) < 300 else 4, **more.pop("marker", {})}
    data = {"x": list(x), "y": list(y), "hovertext": list(hover), "hoverinfo": "text"}
    return {"type": "scatter", "mode": "markers", **data, "marker": marker, **more}


def line(x: Sequence[float], y: Sequence[float], name: str, paint: str, **style: Any) -> Trace:
    drawn = {"line": {"color": paint, "width": 2, **style}, "name": text(name), "hoverinfo": "skip"}
    return {"type": "scatter", "mode": "lines", "x": list(x), "y": list(y), **drawn}


def bars(values: Sequence[float | None], shown: Sequence[str], names: Sequence[str], paint: Any, **more: Any) -> Trace:
    """Returns horizontal bars, to go with `names_axis`."""
    data = {"x": list(values), "y": list(range(len(values))), "text": list(shown), "marker": {"color": paint}}
    hover = {"hovertext": [text(*pair) for pair in zip(names, shown, strict=True)], "hoverinfo": "text"}
    outside = {"textposition": "outside", "cliponaxis": False, "constraintext": "none"}
    return {"type": "bar", "orientation": "h", **data, **hover, **outside, **more}


def bars_axis(title: str, values: Sequence[float | None], **more: Any) -> Part:
    """Returns an axis with room for the text at the end of the longest bar."""
    return axis(title, range=[0, 1.22 * max(filter(None, values), default=1)], **more)


def guide(along: str, value: float, paint: str = "$muted", dash: str = "dot", name: str = "") -> Part:
    """Returns a line across the chart, where `along` (x or y) has that value."""
    other = "y" if along == "x" else "x"
    place = {f"{along}0": value, f"{along}1": value, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    legend = {"showlegend": True, "name": name} if name else {}
    return {"type": "line", **place, "line": {"color": paint, "width": 1.5, "dash": dash}, **legend}


def some_of(shown: int, total: int, which: str) -> str:
    return f" The {shown} {which} of {total:,}; the table has all." if total > shown else ""


def by_name(title: str, caption: str, names: Sequence[str], trace: Trace, across: Part, *guides: Part) -> Chart:
    """Returns a wide chart with a row for each name. `across` is its other axis."""
    layout = {"xaxis": across, "yaxis": names_axis(names), **({"shapes": guides} if guides else {})}
    return Chart(title, caption, [trace], layout, rows_height(len(names)), wide=True)


def ranked_dispatches(kernels: Sequence[DispatchRow]) -> Chart | None:
    top = sorted((kernel for kernel in kernels if kernel.get("share")), key=lambda kernel: -kernel["share"])[:12]
    if not top:
        return None
    names = [f"{kernel['name']} · {kernel['nodes'][0]}" if kernel.get("nodes") else kernel["name"] for kernel in top]
    shares = [100 * kernel["share"] for kernel in top]
    caption = "Each kernel's share of the time in all kernels." + some_of(len(top), len(kernels), "hottest")
    trace = bars(shares, [f"{share:.1f}%" for share in shares], names, colour(0))
    across = bars_axis("share of kernel time", shares, ticksuffix="%")
    return by_name("Where the time goes", caption, names, trace, across)


def before_and_after(
    title: str, caption: str, names: Sequence[str], series: Mapping[str, Sequence[float | None]]
) -> Chart | None:
    """Draws grouped bars of times in nanoseconds, with the stress on the last series."""
    known = [time_ns for times in series.values() for time_ns in times if time_ns]
    if not known:
        return None
    unit, size = time_unit(known)
    paints = [*("$muted", colour(1))[: len(series) - 1], colour(0)]
    traces = [
        bars([t and t / size for t in times], [format_ns(t) if t else "" for t in times], names, paint, name=name)
        for (name, times), paint in zip(series.items(), paints, strict=True)
    ]
    layout = {"xaxis": bars_axis(f"time ({unit})", [max(known) / size]), "yaxis": names_axis(names)}
    return Chart(title, caption, traces, layout, 30 + rows_height(len(names), 12 + 16 * len(series)), wide=True)


def roofline(
    caption: str, rows: Sequence[BenchRow | DispatchRow], gflops: float, slopes: Mapping[str, float]
) -> Chart | None:
    """Draws the rows under a roof of `gflops`, and of the bandwidths `slopes`, in GB/s. A dot's size is its share."""
    x, y, hover, shares = [], [], [], list[Any]()
    for row in rows:
        flops, size_bytes, rate = row.get("flops"), row.get("bytes"), row.get("gflops")
        if flops and size_bytes and rate:
            x.append(flops / size_bytes)
            y.append(rate)
            hover.append(text(row["name"], f"{rate:.3g} GFLOP/s, {x[-1]:.3g} FLOP/byte"))
            shares.append(row.get("share"))
    if not x or not gflops or not all(slopes.values()):
        return None
    knees = [gflops / gbps for gbps in slopes.values()]
    left, right = min(*x, *knees) / 2, max(*x, *knees) * 2
    traces = [
        line([left / 2, knee, right * 2], [left / 2 * gbps, gflops, gflops], name, "$muted", dash=dash)
        for (name, gbps), knee, dash in zip(slopes.items(), knees, ("solid", "dot"), strict=False)
    ]
    sizes = {} if shares[0] is None else {"size": [7 + 22 * math.sqrt(min(1, share or 0)) for share in shares]}
    traces.append(points(x, y, hover, colour(0), marker={"opacity": 0.75, **sizes}, showlegend=False))
    layout = {"xaxis": log_axis("FLOPs a byte", [left, right]), "yaxis": log_axis("GFLOP/s", [*y, gflops, gflops / 4])}
    return Chart("Roofline", caption, traces, layout | {"showlegend": True})


def memory_over_time(
    caption: str, readings: Sequence[Sequence[float]], names: Sequence[str], levels: Mapping[str, float | None]
) -> Chart | None:
    """Draws readings, each of which is a time, and then bytes for each of `names`."""
    readings = [reading for reading in readings if len(reading) > len(names)]
    if not readings:
        return None
    unit, size = time_unit([reading[0] for reading in readings])
    top = max(0, *filter(None, levels.values()), *(max(reading[1:]) for reading in readings))
    scale, bytes_unit = (2**20, "MiB") if top >= 2**20 else (2**10, "KiB")
    times = [reading[0] / size for reading in readings]
    traces = [
        line(times, [reading[number] / scale for reading in readings], name, colour(number - 1), shape="hv", width=1.5)
        | {"hoverinfo": "y+name"}
        for number, name in enumerate(names, 1)
    ]
    layout = {"xaxis": axis(f"time ({unit})"), "yaxis": axis(bytes_unit, range=[0, 1.1 * top / scale or 1])}
    dashes = zip(levels.items(), ("dot", "dash"), strict=False)
    marks = [guide("y", level / scale, dash=dash, name=name) for (name, level), dash in dashes if level]
    return Chart("Memory over time", caption, traces, layout | {"shapes": marks, "showlegend": True})
