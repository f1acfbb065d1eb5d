"""A model's time by node, and where it loses to its peer."""

import shlex
from collections.abc import Iterator

from tilegauge.core.units import few, format_change_ns, plural
from tilegauge.records.schema import NodeRow, Outcome, ProfileRow
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart
from tilegauge.report.view import Table, table_of

_MOST_BARS = 12
_MOST_OPS = 6


def _loss_ns(node: NodeRow) -> float | None:
    return node["median_ns"] - node["peer_ns"] if "peer_ns" in node else None


def _notes(nodes: list[NodeRow], most: int) -> Iterator[str]:
    if rest := nodes[most:]:
        loss = format_change_ns(sum(_loss_ns(node) or 0 for node in rest))
        yield f"In {plural(len(rest), 'more node')} the loss is {loss}; the JSON has all."
    yield "A time is that of the node and those fused with it, in one call of the model."


def node_table(row: ProfileRow, most: int | None = None) -> Table:
    """A table of only the `most` first has the ops of the fused nodes. The whole one has their names too."""

    def fused(node: NodeRow) -> str:
        if most:
            return few([other["op"] for other in node["fused"]], _MOST_OPS)
        return ", ".join(f"{other['name']} ({other['op']})" for other in node["fused"])

    nodes = [{**node, "loss_ns": _loss_ns(node), "fused": fused(node)} for node in row["nodes"][:most]]
    return table_of("Nodes", columns.NODES, nodes, _notes(row["nodes"], most or len(nodes)))


def node_chart(row: ProfileRow) -> Chart | None:
    if not (nodes := [node for node in row.get("nodes", ()) if "peer_ns" in node]):
        return None
    shown = nodes[:_MOST_BARS]
    series = {"ONNX Runtime": [node["peer_ns"] for node in shown], "IREE": [node["median_ns"] for node in shown]}
    caption = "The largest loss comes first." + draw.some_of(len(shown), len(nodes), "first")
    return draw.before_and_after("Beside ONNX Runtime, by node", caption, [node["name"] for node in shown], series)


def wrong_node_note(row: Outcome) -> str:
    return f"{shlex.quote(row['reproducer'])} holds it as node.onnx; run that with `--case inputs.npz --peer`."
