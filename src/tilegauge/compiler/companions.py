"""The further modules by which a binary is timed on a GPU: one for a call's overhead, and one for each dispatch."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tilegauge.compiler.build import Binary, Build, DispatchBenchmark, Failure, Limit, Outcomes, seconds_for
from tilegauge.ir.ops import parse
from tilegauge.ir.reading.dispatch import dispatch_calls

RunCompiler: TypeAlias = Callable[[Sequence[Build], Limit], Outcomes]  # leaves out the builds that it has no time for


def with_companions(linked: Mapping[Build, Build | Failure], timeout_s: Limit, run: RunCompiler) -> Outcomes:
    """Compiles builds with their companions. `linked` has each with its Triton kernels in place."""
    needs = {build: _with_overhead_build(own) for build, own in linked.items() if isinstance(own, Build)}
    owners = {own: build for build, builds in needs.items() for own in builds}
    compiled = run(list(owners), lambda batch: seconds_for(timeout_s, [owners[own] for own in batch]))
    outcomes: Outcomes = {build: own for build, own in linked.items() if isinstance(own, Failure)}
    for build, builds in needs.items():
        found = [compiled[own] for own in builds if own in compiled]
        binaries = [one for one in found if isinstance(one, Binary)]
        if len(binaries) < len(found):
            outcomes[build] = next(one for one in found if isinstance(one, Failure))
        elif len(binaries) == len(builds):
            outcomes[build] = replace(binaries[0], overhead_binary=binaries[1]) if binaries[1:] else binaries[0]
    for build, binary in outcomes.items():
        if build.times_dispatches and isinstance(binary, Binary):
            alone = run(
                [Build(path, build.flags) for path in binary.benchmark_sources], seconds_for(timeout_s, [build])
            )
            outcomes[build] = replace(binary, benchmarks=_benchmarks(binary, alone))
    return outcomes


def _with_overhead_build(build: Build) -> list[Build]:
    if not build.overhead_launches:
        return [build]
    counts = build.launches, build.overhead_launches
    return [replace(build, launches=launches, overhead_launches=0) for launches in counts]


def _benchmarks(model: Binary, alone: Outcomes) -> tuple[DispatchBenchmark, ...]:
    binaries: dict[str, Binary] = {}
    for build, binary in alone.items():
        if isinstance(binary, Binary):
            module = parse(Path(build.source))
            functions = [name for name, op in module.symbols("util.func").items() if op.has("iree.abi.stub")]
            for export in module.walk("hal.executable.export"):
                # IREE names a function after the executable, the target, the dispatch and the workload.
                if own := next((name for name in functions if f"_{export.symbol}" in name), None):
                    binaries[export.symbol] = binary.calling(own)
    everything = model.ir("executable-configurations").symbols("util.func")
    public = (name for name, op in everything.items() if op.has("iree.abi.stub"))
    function = model.function if model.function in everything else next(public)
    called = dispatch_calls(everything[function], everything)
    calls = Counter(call.entry_point[1] for call in called)
    return tuple(DispatchBenchmark(name, count, binaries.get(name)) for name, count in calls.items())
