"""Fixtures that save time. They shorten timings and searches; every compile, call and check is still real."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from tilegauge.capture import invocations
from tilegauge.core.pace import MODEL
from tilegauge.frontends.importer import NO_PINS
from tilegauge.frontends.onnx import importer
from tilegauge.runtime.backend import Burst
from tilegauge.runtime.runner import Runner
from tilegauge.runtime.worker_backend import WorkerBackend
from tilegauge.targets.cpu import target
from tilegauge.targets.cpu.chips import named_chip
from tilegauge.targets.cpu.cross_flags import CPU_FLAG

LEAST_ROOFS = {"gflops": 50, "cache_gbps": 50, "memory_gbps": 25}


def pytest_addoption(parser):
    parser.addoption("--noisy-clock", metavar="SEED", help="stretch measured times, to find tests that lean on them")
    parser.addoption("--host-cpu", metavar="NAME", help="choose tiles as for this CPU, to find tests that lean on ours")


@pytest.fixture(scope="session", autouse=True)
def other_host(request):
    """The cost model takes `host` for a CPU such as znver3. Its instructions must be among this one's."""
    name, try_flags, chip = request.config.getoption("host_cpu"), target.try_flags, target._chip

    def try_other_flags(toolchain, flags):
        return try_flags(toolchain, [f"{CPU_FLAG}={name}" if flag == f"{CPU_FLAG}=host" else flag for flag in flags])

    with pytest.MonkeyPatch.context() as patch:
        if name:
            patch.setattr(target, "try_flags", try_other_flags)
            patch.setattr(target, "_chip", lambda own, *more: named_chip(own) if own == name else chip(own, *more))
        yield


@pytest.fixture(autouse=True)
def noisy_clock(request, monkeypatch):
    """A test that is not `idle` must pass on a host that stalls: here each burst and kernel by up to 20 times."""
    seed = request.config.getoption("noisy_clock")
    if seed is None or request.node.get_closest_marker("idle"):
        return
    chance, measure, ranked = random.Random(seed + request.node.nodeid), WorkerBackend.measure, invocations._ranked

    def stretched(times_ns):
        factor = 20 ** (chance.random() ** 2)
        return [round(factor * time_ns) for time_ns in times_ns]

    def noisy_measure(*arguments, **options):
        burst = measure(*arguments, **options)
        return replace(burst, samples_ns=stretched(burst.samples_ns))

    def noisy_ranked(durations, *more):
        return ranked({name: stretched(times_ns) for name, times_ns in durations.items()}, *more)

    monkeypatch.setattr(WorkerBackend, "measure", noisy_measure)
    monkeypatch.setattr(invocations, "_ranked", noisy_ranked)


@pytest.fixture(scope="session")
def measured_roofs():
    return {}


@pytest.fixture(autouse=True)
def short_timings(request, monkeypatch, measured_roofs):
    """Only `idle` tests depend on a time. The others take few samples, and share this machine's roofs."""
    if request.node.get_closest_marker("idle"):
        return
    for name, value in {
        "measure.timing.STEADY_LIMIT_NS": 20_000_000,
        "measure.timing._MODEL_LIMITS": ((0.02, 10), (3, 3)),
        "api.profiling.timing._BURST_NS": 10_000_000,
        "api.experiments._PEER_BURST_NS": 1_000_000,
        "api.experiments._DRIVER_BURST_NS": 1_000_000,
        "api.profiling.causes._SAMPLING_S": 0.05,
        "api.profiling.causes._DEEP_SAMPLING_S": 0.05,
        "runtime.recording._MOST_CALLS": 10,
    }.items():
        monkeypatch.setattr(f"tilegauge.{name}", value)
    monkeypatch.setitem(vars(MODEL), "burst_ns", 1_000_000)
    measure = Runner.roofs

    def roofs(runner):
        if (key := str(runner.runtime.python)) not in measured_roofs:
            # Beside other tests BLAS may stall, and under so low a roof a slow kernel would get no cause.
            found = measure(runner)
            measured_roofs[key] = found | {name: max(found[name], least) for name, least in LEAST_ROOFS.items()}
        return dict(measured_roofs[key])

    monkeypatch.setattr(Runner, "roofs", roofs)


@pytest.fixture(autouse=True)
def imports_here(request, monkeypatch):
    """ONNX models are imported in this process, since a new one spends over a second on loading its libraries.

    An import that fails is repeated as a user gets it, and so is every import of a test that is marked `own_process`.
    """
    in_own_process = importer.write_mlir

    def write_mlir(path, shapes, output, timeout_s, pins=NO_PINS):
        with suppress(Exception):
            return importer._main(path, output, shapes, pins)
        return in_own_process(path, shapes, output, timeout_s, pins)

    if not request.node.get_closest_marker("own_process"):
        monkeypatch.setattr(importer, "write_mlir", write_mlir)


@pytest.fixture
def quick(monkeypatch):
    """For tests of verdicts, where a profile's times do not matter."""
    monkeypatch.setattr("tilegauge.api.experiments._PEER_ROUNDS", 1)
    monkeypatch.setattr("tilegauge.api.profiling.timing.model_is_timed", lambda series: bool(series.bursts))
    monkeypatch.setattr("tilegauge.api.profiling.timing._BURST_NS", 1)
    monkeypatch.setattr(Runner, "roofs", lambda self: {"gflops": 100, "cache_gbps": 100, "memory_gbps": 10})
    monkeypatch.setattr("tilegauge.api.profiling.kernels.gpu_roofs", lambda *_: Runner.roofs(None))


@pytest.fixture
def untimed_tools(monkeypatch):
    """IREE's programs give answers alone. Under qemu-user, a further run for each case's time says nothing."""
    monkeypatch.setattr("tilegauge.runtime.tools.ToolBackend._time", lambda *_, **__: Burst([1], 0))


@pytest.fixture
def short_delivery(monkeypatch):
    monkeypatch.setattr("tilegauge.tuning.deliver._LONGEST_TIMING_S", 0.1)


@pytest.fixture
def short_search(short_delivery, monkeypatch):
    """A kernel's search ends after three seeds, so a test can give a budget that no slow machine runs out of."""

    def three_seeds(space, times_ns, tried, count):
        return [config for config in space.seeds()[:3] if config not in tried][:count]

    monkeypatch.setattr("tilegauge.tuning.nearby.propose", three_seeds)


@pytest.fixture
def brief(short_delivery, monkeypatch):
    """The same for a model's search, which ends after two waves."""
    monkeypatch.setattr("tilegauge.tuning.tuner._IDLE_WAVES", 2)
    monkeypatch.setattr("tilegauge.tuning.tuner._LEAST_GAIN", 100)
    monkeypatch.setattr("tilegauge.tuning.selection._PROFILE_ROUNDS", 1)


@pytest.fixture
def no_waves(brief, monkeypatch):
    """Only the default and the first build are tried."""
    monkeypatch.setattr("tilegauge.tuning.tuner.Tuner._refine", lambda self: "It was cut short.")
    monkeypatch.setattr("tilegauge.tuning.selection.HELPS", 1e6)


@pytest.fixture
def ours_wins(no_waves, monkeypatch):
    """The first build with our rewrites is delivered, however fast it is on so small a model."""
    monkeypatch.setattr("tilegauge.tuning.deliver._is_clearly_faster", lambda ours, theirs: True)
    monkeypatch.setattr("tilegauge.tuning.tuner._STOCK_SPREAD", 1e6)
