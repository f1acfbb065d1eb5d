"""Shares a model's time out among its nodes, beside the framework's time for each."""

from tilegauge.api.experiments import peer_by_node
from tilegauge.api.profiling.subject import Subject
from tilegauge.core.cases import Peer
from tilegauge.ir.origins import nodes_by_call
from tilegauge.measure.node_times import node_rows, spans_of
from tilegauge.records.schema import ProfileRow
from tilegauge.runtime.recording import Recording


def add_nodes(row: ProfileRow, subject: Subject, recording: Recording, peer: Peer | None) -> None:
    nodes, binary = subject.scenario.nodes, subject.module.binary
    if not (nodes and binary and recording.dispatches):
        return
    ours, theirs = spans_of(recording.dispatches, nodes_by_call(binary.ir("flow"), nodes)), []
    if peer and peer.label == "onnxruntime" and not peer.on_gpu and row.get("peer_percent"):
        theirs = peer_by_node(subject.runner, peer, subject.cases, row["peer_median_ns"], subject.settings.timeout_s)
    row["nodes"] = node_rows(nodes, list(ours), theirs)
