"""Charts as plain data. A paint is the name of a colour in the page's style sheet.

A chart with a line for each name is `Bars`, which the page lays out as text, so that names wrap and stay whole at any
width. One with two numeric axes is a `Plot`, which plotly.js draws.
"""

import html
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from tilegauge.core.units import few, format_ns, printable
from tilegauge.records.schema import BenchRow, DispatchRow

Trace: TypeAlias = dict[str, Any]
Layout: TypeAlias = dict[str, Any]  # or a part of one, such as an axis or a guide line
SERIES = 10  # colours in the style sheet; the last is grey
GREY = f"series{SERIES - 1}"
MOST_BARS = 20
MOST_KERNELS = 12
_MOST_TICKS = 5  # which a phone has room for


class Key(NamedTuple):
    """One entry of a legend."""

    name: str
    paint: str
    shape: str = "box"  # or a line that is `solid`, `dot` or `dash`


class Mark(NamedTuple):
    """A bar from `start` to `end`; with a `middle`, a range around that value."""

    text: str
    paint: str
    end: float
    start: float = 0
    middle: float | None = None


class Lane(NamedTuple):
    name: str
    marks: Sequence[Mark]
    detail: str = ""


@dataclass(frozen=True)
class Bars:
    title: str
    caption: str
    lanes: Sequence[Lane]
    legend: Sequence[Key] = ()
    guides: Mapping[float, str] = field(default_factory=dict)  # lines across all lanes, with their paints
    ticks: Mapping[float, str] = field(default_factory=dict)  # with them, the scale is logarithmic

    @cached_property
    def _ends(self) -> tuple[float, float]:
        values = [*self.guides, *(end for lane in self.lanes for mark in lane.marks for end in (mark.start, mark.end))]
        return min(values), max(values)

    def at(self, value: float) -> float:
        """Returns where a value lies across the chart, in percent."""
        low, high = self._ends
        if low == high:
            return 50 if self.ticks else 0
        if self.ticks:
            return round(4 + 92 * math.log(value / low) / math.log(high / low), 2)
        return round(100 * (value - low) / (high - low), 2)


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    traces: Sequence[Trace]
    layout: Layout
    legend: Sequence[Key] = ()
    height: int = 300
    wide: bool = False


Chart: TypeAlias = Bars | Plot


def text(*lines: str) -> str:
    """Escapes and joins lines for plotly.js, which reads tags, links among them, in any label."""
    return "<br>".join(html.escape(printable(line), quote=False).replace("%{", "%&#123;") for line in lines)


def colour(number: int) -> str:
    return f"series{number % SERIES}"


def time_unit(times_ns: Sequence[float]) -> tuple[str, float]:
    """Returns the unit that suits the longest time, and the nanoseconds in it."""
    longest = max(times_ns, default=0)
    return next(((unit, size) for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)) if longest >= size), ("ns", 1))


def axis(title: str, **more: Any) -> Layout:
    return {"title": {"text": title}, **more}


def round_values(low: float, high: float) -> list[float]:
    """Returns a few round values from `low` to `high`, for the ticks of a logarithmic scale."""
    powers = range(math.floor(math.log10(low)) - 3, math.ceil(math.log10(high)) + 1)
    values = [step * 10.0**power for power in powers for step in ((1,) if high > 100 * low else (1, 2, 5))]
    if high < 3 * low:
        stride = next(value for value in values if value * (_MOST_TICKS - 1) >= high - low)
        values = [stride * count for count in range(int(low / stride), int(high / stride) + 2)]
    inside = [float(f"{value:.6g}") for value in values if low <= value <= high] or [low]
    return inside[:: math.ceil(len(inside) / _MOST_TICKS)]


def log_axis(title: str, values: Sequence[float]) -> Layout:
    """Returns a logarithmic axis with its ticks written out; plotly's own show a bare `2` for 200."""
    low, high = min(values) / 1.4, max(values) * 1.4
    ticks = round_values(low, high)
    sizes = (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))
    names = [next((f"{tick / size:g}{unit}" for unit, size in sizes if tick >= size), f"{tick:g}") for tick in ticks]
    return axis(title, type="log", range=[math.log10(low), math.log10(high)], tickvals=ticks, ticktext=names)


def points(x: Sequence[float], y: Sequence[float], hover: Sequence[str], paint: str, **more: Any) -> Trace:
    marker = {"color": paint, "size": 8 if len(x) < 300 else 4, **more.pop("marker", {})}
    data = {"x": list(x), "y": list(y), "hovertext": list(hover), "hoverinfo": "text"}
    return {"type": "scatter", "mode": "markers", **data, "marker": marker, **more}


def line(x: Sequence[float], y: Sequence[float], name: str, paint: str, **style: Any) -> Trace:
    drawn = {"line": {"color": paint, "width": 2, **style}, "name": text(name), "hoverinfo": "skip"}
    return {"type": "scatter", "mode": "lines", "x": list(x), "y": list(y), **drawn}


def guide(along: str, value: float, paint: str = GREY, dash: str = "dot") -> Layout:
    """Returns a line across a plot, where `along` (x or y) has that value."""
    other = "y" if along == "x" else "x"
    place = {f"{along}0": value, f"{along}1": value, f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    return {"type": "line", **place, "line": {"color": paint, "width": 1.5, "dash": dash}}


def some_of(shown: int, total: int, which: str) -> str:
    return f" The {shown} {which} of {total:,}; the table has all." if total > shown else ""


def origin(kernel: DispatchRow) -> str:
    """Says what a kernel came from. One that is called several times does not belong to its first node."""
    nodes, calls = kernel.get("nodes", []), kernel.get("calls", 1)
    if calls > 1 and nodes[1:]:
        return f"{calls:g} calls, shared by {len(nodes):,} nodes such as {nodes[0]}"
    return few(nodes, 2)


def ranked_dispatches(kernels: Sequence[DispatchRow]) -> Chart | None:
    top = sorted(((kernel["share"], kernel) for kernel in kernels if kernel.get("share")), key=lambda pair: -pair[0])
    lanes = [
        Lane(kernel["name"], [Mark(f"{share:.1%}", colour(0), share)], origin(kernel))
        for share, kernel in top[:MOST_KERNELS]
    ]
    caption = "Each kernel's share of the time in all kernels." + some_of(len(lanes), len(kernels), "hottest")
    return Bars("Where the time goes", caption, lanes) if lanes else None


def time_marks(legend: Sequence[Key], *times_ns: float) -> list[Mark]:
    """Returns a bar for each entry of the legend."""
    return [Mark(format_ns(ns), key.paint, ns) for key, ns in zip(legend, times_ns, strict=True)]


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
    legend = [Key(name, GREY, dash) for name, dash in zip(slopes, ("solid", "dot"), strict=False)]
    traces = [
        line([left / 2, knee, right * 2], [left / 2 * gbps, gflops, gflops], key.name, GREY, dash=key.shape)
        for key, gbps, knee in zip(legend, slopes.values(), knees, strict=True)
    ]
    sizes = {} if shares[0] is None else {"size": [7 + 22 * math.sqrt(min(1, share or 0)) for share in shares]}
    traces.append(points(x, y, hover, colour(0), marker={"opacity": 0.75, **sizes}))
    layout = {"xaxis": log_axis("FLOPs a byte", [left, right]), "yaxis": log_axis("GFLOP/s", [*y, gflops, gflops / 4])}
    return Plot("Roofline", caption, traces, layout, legend)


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
    legend = [Key(name, colour(number), "solid") for number, name in enumerate(names)]
    guides = []
    for (name, level), dash in zip(levels.items(), ("dot", "dash"), strict=False):
        if level:
            guides.append(guide("y", level / scale, dash=dash))
            legend.append(Key(name, GREY, dash))
    return Plot("Memory over time", caption, traces, layout | {"shapes": guides}, legend)
