"""Shares a model's time out among its nodes, beside the framework's time for each."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.api.profiling.subject import Subject
from tilegauge.core.cases import Case, Peer
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import write_whole
from tilegauge.frontends.mlir_pieces import Function
from tilegauge.frontends.open_sizes import with_names
from tilegauge.frontends.pieces import ScriptedExcerpts, excerpts_of
from tilegauge.ir.reading.origins import nodes_by_call
from tilegauge.measure.node_times import KernelRun, node_rows, runs_of
from tilegauge.records.schema import ProfileRow
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import is_remote
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.recording import Recording, calls_to_record

_MOST_PROFILED_CALLS = 20  # ONNX Runtime writes a kilobyte for each node in each


def add_nodes(row: ProfileRow, subject: Subject, recording: Recording, peer: Peer | None) -> None:
    module, scenario, nodes = subject.module, subject.scenario, subject.scenario.nodes
    if not (module.binary and module.linalg and recording.dispatches):
        return
    if nodes is None and not module.build:  # a folder that was made from MLIR, or by an earlier release
        nodes = Function(module.linalg, scenario.program.function, None).nodes()
    if not nodes:
        return
    calls = nodes_by_call(module.binary.ir("flow"), scenario.nodes, module.linalg)
    ours, theirs = [run for run in runs_of(recording.dispatches, calls) if run.nodes[0] in nodes], []
    if peer:
        try:
            theirs = _peer_runs(row, subject, peer)
        except (TilegaugeError, WorkerLost) as error:
            row["nodes_reason"] = str(error)
    row["nodes"] = node_rows(nodes, ours, theirs)


def _peer_runs(row: ProfileRow, subject: Subject, peer: Peer) -> list[KernelRun]:
    """Shares out the framework's time for a call as a run of its profiler does, which is slower."""
    if peer.on_gpu:
        raise TilegaugeError("the framework ran on a GPU")
    if not row.get("peer_percent") or "peer_median_ns" not in row:
        raise TilegaugeError("the host was too busy to compare the times")
    assert isinstance(peer.model, Path)
    scenario, runtime, call_ns = subject.scenario, subject.runner.runtime, row["peer_median_ns"]
    cases = list({case.shapes: case for case in subject.cases}.values())
    calls = min(_MOST_PROFILED_CALLS, calls_to_record(call_ns))
    excerpts = excerpts_of(peer.model, with_names(cases[0].shapes, scenario.open_axes), subject.settings.timeout_s)
    if not isinstance(excerpts, ScriptedExcerpts):
        runs = _onnx_runtime_runs(subject, peer, cases, calls)
    elif is_remote(runtime.python):
        raise TilegaugeError("the framework ran on another machine")
    else:
        with hostlock.alone():
            times_ns = excerpts.node_times([case.inputs for case in cases], runtime.threads, calls)
        runs = [KernelRun([name], time_ns) for name, time_ns in times_ns.items() if name in (scenario.nodes or ())]
    if not (total_ns := sum(run.time_ns for run in runs)):
        raise TilegaugeError("the framework's profiler named none of them")
    return [KernelRun(run.nodes, run.time_ns * call_ns / total_ns) for run in runs]


def _onnx_runtime_runs(subject: Subject, peer: Peer, cases: list[Case], calls: int) -> list[KernelRun]:
    """ONNX Runtime times the nodes of its own, optimized graph, each of which stands for some of the model's."""
    from tilegauge.frontends.onnx.optimized import sources_of
    from tilegauge.frontends.onnx.reading import read_model

    assert isinstance(peer.model, Path)
    model, runs = read_model(peer.model), []
    with TemporaryDirectory() as scratch:
        named = replace(peer, model=Path(scratch, "named.onnx"))  # its profile needs names, which the file may lack
        write_whole(Path(scratch, "named.onnx"), model.SerializeToString())
        for case in cases:
            graph, times_ns = subject.runner.node_times(named, case, calls, subject.settings.timeout_s)
            runs += [KernelRun(own, times_ns.get(name, 0)) for name, own in sources_of(graph, model).items() if own]
    return runs
