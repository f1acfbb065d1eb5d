"""What a budget of error bought: the error that was measured, the frontier, and each layer's precision."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from tilegauge.core.tables import Column, ShownTable, Values, table_of
from tilegauge.core.units import format_ns, plural
from tilegauge.records.schema import BudgetFields, CheckRow, FrontierBuild, OutputAgreement, TuneRow
from tilegauge.report import charts as draw
from tilegauge.report.account import Fact, Figure
from tilegauge.report.charts import Bars, Chart, Key, Lane, Mark, Plot
from tilegauge.report.peers import peer_name

_LAYERS_IN_TERMINAL = 12
_LOGITS, _EMBEDDINGS = ("logit", "prob", "score", "label", "class"), ("embed", "hidden", "pool", "feature")
_DELIVERED, _FLOAT = Key("delivered", "better"), Key("float build", draw.GREY)
_OTHER, _PEER, _BUDGET = Key("other builds", "series0"), "series1", Key("budget", "worse", "dash")


def shown_error(error: float, row: BudgetFields) -> str:
    """The values of the user's own function need not be shares."""
    if "error_function" in row:
        return f"{error:.3g}"
    return f"{100 * error:.3g}%" if error >= 1e-4 or not error else f"{100 * error:.4f}%"


def with_errors(answers: Fact, rows: Sequence[TuneRow] | Sequence[CheckRow]) -> Fact:
    """Returns the verdict on the answers, and after it the errors that were measured against a budget."""
    sentences = [f"{row['name']}: {own}" if rows[1:] else own for row in rows for own in _error_sentences(row)]
    return answers._replace(sentences=[*answers.sentences, *sentences])


def _error_sentences(row: BudgetFields) -> Iterator[str]:
    mean, largest, max_error = row.get("mean_error"), row.get("largest_error"), row.get("max_error")
    if mean is None or largest is None or max_error is None:
        return
    cases = plural(row.get("error_cases", 0), "held-out case" if "frontier" in row else "case")
    what = f"The error by {row['error_function']}" if "error_function" in row else "The error"
    figures = f"{shown_error(mean, row)} in the mean of {cases}, and at most {shown_error(largest, row)}"
    yield f"{what} is {figures}; the budget is {shown_error(max_error, row)}."
    yield from map(_agreement, row.get("agreements", ()))


def _agreement(output: OutputAgreement) -> str:
    """An output's name may tell whether it holds logits or embeddings. Otherwise the reader gets both figures."""
    name = output["name"].lower()
    top, cosine = f"the top label agrees in {output['same_top']:.1%}", f"the cosine is {output['cosine']:.5f}"
    if any(word in name for word in _LOGITS):
        return f"In {output['name']}, {top}."
    if any(word in name for word in _EMBEDDINGS):
        return f"In {output['name']}, {cosine}."
    return f"In {output['name']}, {cosine}, and {top}."


def _float_ns(row: TuneRow) -> float | None:
    return next((build.get("median_ns") for build in row.get("frontier", ()) if build["name"] == "f32"), None)


def _gain(row: TuneRow) -> float | None:
    """Returns the delivered build's speed over the float build's, if it is another one and both were timed."""
    delivered_ns = next((build.get("median_ns") for build in row.get("frontier", ()) if build["delivered"]), None)
    float_ns = _float_ns(row)
    return float_ns / delivered_ns if float_ns and delivered_ns and "mean_error" in row else None


def budget_headline(row: TuneRow) -> str:
    """Returns an empty headline unless precision was given up."""
    if "mean_error" not in row:
        return ""
    error, gain = f"at an error of {shown_error(row['mean_error'], row)}", _gain(row)
    if gain:
        return f"Tuned, {row['name']} runs {gain:.2f} times as fast as in f32, {error}"
    return f"{row['name']} was built {error}"


def budget_figures(row: TuneRow) -> Iterator[Figure]:
    if gain := _gain(row):
        yield Figure("Over our f32", f"{gain:.2f}x")
    if "mean_error" in row and "max_error" in row:
        yield Figure("Error", shown_error(row["mean_error"], row), f"of {shown_error(row['max_error'], row)} allowed")


def _frontier_lines(row: TuneRow) -> Iterator[Values]:
    builds: list[Values] = [{**one, "mark": "delivered" if one["delivered"] else ""} for one in row.get("frontier", ())]
    if "frontier_peer_ns" in row:
        builds.insert(0, {"name": peer_name(row), "error": 0.0, "median_ns": row["frontier_peer_ns"]})
    float_ns = _float_ns(row)
    for build in builds:
        own_ns = build.get("median_ns")
        yield {**build, "speedup": float_ns / own_ns if float_ns and isinstance(own_ns, int | float) else None}


def budget_tables(row: TuneRow) -> Iterator[ShownTable]:
    def error(title: str, key: str = "error") -> Column:
        return Column(title, key, lambda value: shown_error(value, row))

    frontier, layers = row.get("frontier", []), row.get("precisions", [])
    if not frontier[1:]:
        return
    name, precision = Column("build", "name", numeric=False), Column("precision", "precision", numeric=False)
    times = [Column("median", "median_ns", format_ns), Column("over f32", "speedup", "{:.2f}x".format)]
    mark = Column("outcome", "mark", numeric=False, tones={"delivered": "good"})
    notes = ["Errors are on the held-out cases. A build needs a margin for their spread to be within the budget."]
    columns = [name, error("mean error"), error("largest", "largest_error"), *times, mark]
    yield table_of(f"{row['name']}, time against error", columns, list(_frontier_lines(row)), notes)
    notes = [f"Layers: {_counts(row)}. A layer's error is at the model's outputs, with all other layers in f32."]
    columns = [Column("layer", "name", numeric=False), precision, error("error")]
    by_error = sorted(layers, key=lambda layer: -layer.get("error", 0))
    yield table_of(f"{row['name']}, each layer's precision", columns, by_error, notes, _LAYERS_IN_TERMINAL)


def _counts(row: TuneRow) -> str:
    counts = Counter(layer["precision"] for layer in row.get("precisions", ()))
    return ", ".join(f"{count} in {precision}" for precision, count in counts.most_common())


def budget_charts(row: TuneRow) -> Iterator[Chart]:
    if row.get("frontier", [])[1:]:
        yield _frontier_plot(row) if _float_ns(row) else _frontier_bars(row)
        yield _layers_plot(row)


def _key_of(build: FrontierBuild) -> Key:
    if build["delivered"]:
        return _DELIVERED
    return _FLOAT if build["name"] == "f32" else _OTHER


def _frontier_bars(row: TuneRow) -> Bars:
    lanes = [
        Lane(build["name"], [Mark(shown_error(build["error"], row), _key_of(build).paint, build["error"])])
        for build in row.get("frontier", ())
    ]
    caption = "The mean on the held-out cases. Only `tune` has their times."
    return Bars("Each build's error", caption, lanes, [_DELIVERED, _BUDGET], {row.get("max_error", 0): _BUDGET.paint})


def _error_axis(row: TuneRow, title: str) -> tuple[float, draw.Layout]:
    """Returns the factor by which errors are drawn, and their axis."""
    if "error_function" in row:
        return 1, draw.axis(title, rangemode="tozero")
    return 100, draw.axis(title, ticksuffix="%", rangemode="tozero")


def _frontier_plot(row: TuneRow) -> Plot:
    timed = [build for build in row.get("frontier", ()) if "median_ns" in build]
    dots = [(build["error"], build.get("median_ns", 0), build["name"], _key_of(build)) for build in timed]
    unit, size = draw.time_unit([ns for _, ns, _, _ in dots])
    scale, across = _error_axis(row, "mean error")
    corners: dict[float, float] = {}  # of the builds that no other beats in both
    for error, ns, _, _ in sorted(dots):
        if ns / size < min(corners.values(), default=math.inf):
            corners[scale * error] = ns / size
    traces = [draw.line(list(corners), list(corners.values()), "", draw.GREY, shape="hv", width=1)]
    legend = [_DELIVERED, _FLOAT, _OTHER, _BUDGET]
    if "frontier_peer_ns" in row:
        legend.insert(2, Key(peer_name(row), _PEER))
        dots.append((0, row["frontier_peer_ns"], peer_name(row), legend[2]))
    for error, ns, name, key in dots:
        hover = draw.text(name, shown_error(error, row), format_ns(ns))
        marker = {"size": 14 if key == _DELIVERED else 9}
        traces.append(draw.points([scale * error], [ns / size], [hover], key.paint, marker=marker, cliponaxis=False))
    budget = draw.guide("x", scale * row.get("max_error", 0), _BUDGET.paint, "dash")
    layout = {"xaxis": across, "yaxis": draw.axis(f"one call ({unit})", rangemode="tozero"), "shapes": [budget]}
    return Plot("Time against error", "The measured builds, all timed in alternation.", traces, layout, legend)


def _layers_plot(row: TuneRow) -> Plot:
    layers, (scale, up) = row.get("precisions", []), _error_axis(row, "error at the outputs")
    names = sorted({layer["precision"] for layer in layers} - {"f32"})
    legend = [Key("f32", draw.GREY), *(Key(name, draw.colour(number)) for number, name in enumerate(names))]
    legend = [key for key in legend if any(layer["precision"] == key.name for layer in layers)]
    traces = []
    for key in legend:
        own = {number: layer for number, layer in enumerate(layers, 1) if layer["precision"] == key.name}
        hover = [draw.text(layer["name"], key.name, shown_error(layer.get("error", 0), row)) for layer in own.values()]
        errors = [scale * layer.get("error", 0) for layer in own.values()]
        traces.append(draw.points(list(own), errors, hover, key.paint, cliponaxis=False))
    layout = {"xaxis": draw.axis("layers, in the model's order"), "yaxis": up}
    return Plot("Each layer's precision", f"{_counts(row)}.", traces, layout, legend)
