"""A model's time by node, and where it loses to its peer."""

import shlex

from tilegauge.core.tables import Table, table_of
from tilegauge.records.schema import NodeRow, Outcome, ProfileRow
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Chart

_MOST_BARS = 12


def _loss_ns(node: NodeRow) -> float | None:
    return node["median_ns"] - node["peer_ns"] if "peer_ns" in node else None


def node_table(row: ProfileRow) -> Table:
    nodes = []
    for node in row["nodes"]:
        fused = ", ".join(f"{other['name']} ({other['op']})" for other in node["fused"])
        nodes.append({**node, "loss_ns": _loss_ns(node), "fused": fused})
    note = "A time is that of the node and those fused with it, in one call of the model."
    has_peer = any("peer_ns" in node for node in row["nodes"])
    return table_of("Nodes", columns.NODES, nodes, [note], in_terminal=8 if has_peer else 0)


def node_chart(row: ProfileRow) -> Chart | None:
    if not (nodes := [node for node in row.get("nodes", ()) if "peer_ns" in node]):
        return None
    shown = nodes[:_MOST_BARS]
    series = {"ONNX Runtime": [node["peer_ns"] for node in shown], "IREE": [node["median_ns"] for node in shown]}
    caption = "The largest loss comes first." + draw.some_of(len(shown), len(nodes), "first")
    return draw.before_and_after("Beside ONNX Runtime, by node", caption, [node["name"] for node in shown], series)


def wrong_node_note(row: Outcome) -> str:
    return f"{shlex.quote(row['reproducer'])} holds it as node.onnx; run that with `--case inputs.npz --peer`."
