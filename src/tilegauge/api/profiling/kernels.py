"""Lists a profiled model's kernels: their times, their work, and how near their roofs they run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tilegauge.api.profiling.gpu_roofs import gpu_roofs
from tilegauge.api.profiling.subject import Subject
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.matching.finder import find_matches
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.origins import source_names
from tilegauge.measure.host_load import watching_load
from tilegauge.measure.kernel_facts import add_facts
from tilegauge.measure.rows import breakdown
from tilegauge.records.schema import DispatchRow, ProfileRow, Roofs
from tilegauge.runtime import hostlock
from tilegauge.runtime.recording import Recording
from tilegauge.runtime.runner import Runner
from tilegauge.targets.cpu.instructions import byte_speed
from tilegauge.targets.cpu.space import MatchSpace
from tilegauge.targets.cpu.target import Cpu
from tilegauge.targets.gpu.target import Gpu


def add_kernels(row: ProfileRow, subject: Subject, recording: Recording) -> None:
    module, scenario, runtime = subject.module, subject.scenario, subject.runner.runtime
    origins = module.binary.origins(scenario.nodes, scenario.usage) if module.binary else {}
    row |= {**breakdown(recording, origins)}
    if not (origins and recording.dispatches):
        return
    subject.report("measuring the roofs", 0.9)
    if isinstance(module.target, Gpu):
        roofs = _gpu_roofs(subject, module.target, row.get("kernels", []))
        row |= {**breakdown(recording, origins, roofs, module.target.cache_bytes)}
    elif runtime.driver.startswith("local") and not row.get("crowded"):
        roofs = _cpu_roofs(subject, row.get("kernels", []))
        row["crowded"] = roofs is None
        row |= {**breakdown(recording, origins, roofs, runtime.cache_bytes)}
    if module.binary:
        add_facts(row.get("kernels", []), module.binary, scenario)
    if isinstance(module.target, Cpu) and module.linalg:
        _mark_rewrites(row.get("kernels", []), module.target, module.linalg, scenario)


def _cpu_roofs(subject: Subject, kernels: Sequence[DispatchRow]) -> Roofs | None:
    """Returns None on a busy host, where they cannot be measured."""
    runtime, target = subject.runner.runtime, subject.module.target
    threads = 1 if runtime.driver == "local-sync" else runtime.threads
    watching = watching_load(min(threads, runtime.host_threads))
    with Runner(replace(runtime, threads=threads)) as runner, hostlock.alone(), watching as load:
        roofs = runner.roofs()
    if load.is_crowded:
        return None
    # No dispatch runs above its roof, so a faster one shows that BLAS met a slow spell.
    of_floats = [kernel.get("gflops") or 0 for kernel in kernels if not kernel.get("integer")]
    of_integers = [kernel.get("gflops") or 0 for kernel in kernels if kernel.get("integer")]
    roofs["gflops"] = round(max([roofs["gflops"], *of_floats]), 1)
    if isinstance(target, Cpu) and of_integers:
        roofs["integer_gops"] = round(max(roofs["gflops"] * byte_speed(target), *of_integers), 1)
    return roofs


def _gpu_roofs(subject: Subject, gpu: Gpu, kernels: Sequence[DispatchRow]) -> Roofs | None:
    rates: dict[str, float] = {}  # the best of the dispatches under each roof, which none of them runs above
    for kernel in kernels:
        roof = "integer_gops" if kernel.get("integer") else "half_gflops" if kernel.get("half") else "gflops"
        rates[roof] = max(rates.get(roof, 0), kernel.get("gflops") or 0)
    roofs = gpu_roofs(subject.settings, gpu, rates.keys() - {"gflops"})
    return roofs and cast(Roofs, {name: max(cast(float, rate), rates.get(name, 0)) for name, rate in roofs.items()})


def _mark_rewrites(kernels: Sequence[DispatchRow], cpu: Cpu, linalg: Op, scenario: Scenario) -> None:
    found = find_matches(linalg, scenario.program.function, scenario.program.timed_shapes)
    places = [place for match in found if MatchSpace(cpu, match).seeds() for place in match.places]
    rewritten = {name for place in places for name in source_names([place], scenario.nodes)}
    for kernel in kernels:
        if nodes := kernel.get("nodes"):
            kernel["has_rewrite"] = not rewritten.isdisjoint(nodes)
