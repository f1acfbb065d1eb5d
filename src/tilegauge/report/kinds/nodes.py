"""A model's time by node, and where it loses to its peer."""

from tilegauge.core.tables import ShownTable, table_of
from tilegauge.core.units import few
from tilegauge.records.schema import ProfileRow
from tilegauge.report import charts as draw
from tilegauge.report import columns
from tilegauge.report.charts import Bars, Chart, Key, Lane
from tilegauge.report.peers import peer_name

_MOST_OPS = 5
_MOST_IN_TERMINAL = 8


def node_table(row: ProfileRow) -> ShownTable:
    nodes = [
        {
            **node,
            "loss_ns": node["median_ns"] - node["peer_ns"] if "peer_ns" in node else None,
            "ops": few([node["op"], *(other["op"] for other in node["fused"])], _MOST_OPS),
            "fused": ", ".join(f"{other['name']} ({other['op']})" for other in node["fused"]),
        }
        for node in row.get("nodes", ())
    ]
    note = "A time is that of the node and those fused with it, in one call of the model."
    has_peer = any("peer_ns" in node for node in row.get("nodes", ()))
    return table_of("Nodes", columns.NODES, nodes, [note], in_terminal=_MOST_IN_TERMINAL if has_peer else 0)


def node_chart(row: ProfileRow) -> Chart | None:
    if not (nodes := [(node, node["peer_ns"]) for node in row.get("nodes", ()) if "peer_ns" in node]):
        return None
    legend = [Key("IREE", draw.colour(0)), Key(peer_name(row), draw.GREY)]
    lanes = [
        Lane(node["name"], draw.time_marks(legend, node["median_ns"], peer_ns), node["op"])
        for node, peer_ns in nodes[: draw.MOST_KERNELS]
    ]
    caption = "The largest loss comes first." + draw.some_of(len(lanes), len(nodes), "first")
    return Bars(f"Beside {peer_name(row)}, by node", caption, lanes, legend)
