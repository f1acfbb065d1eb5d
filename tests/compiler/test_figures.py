"""A binary's compile time, size and count of dispatches."""

from dataclasses import replace
from pathlib import Path

import pytest

from tilegauge.compiler.build import Build
from tilegauge.core.settings import Settings
from tilegauge.tuning.session import open_session


def chain(size, dispatches):
    """Returns a function with that many calls of one dispatch."""
    type = f"tensor<{size}xf32>"
    steps = (
        f"%t{at} = math.tanh %x{at} : {type}\n%x{at + 1} = util.optimization_barrier %t{at} : {type}"
        for at in range(dispatches)
    )
    return "\n".join([f"func.func @main(%x0: {type}) -> {type} {{", *steps, f"return %x{dispatches} : {type} }}"])


@pytest.fixture
def session(own_cache):
    with open_session(Settings(compile_jobs=1), runs=False) as session:
        yield session


def figures(binary):
    return binary.compile_ns, binary.module_bytes, binary.dispatch_count


def test_the_builds_of_a_batch_have_their_own_figures_also_from_the_cache(session):
    builds = [Build(chain(64, count), session.target.flags) for count in (1, 3)]
    one, three = map(session.compile_all(builds).get, builds)
    assert one.path == three.path and (one.dispatch_count, three.dispatch_count) == (1, 3)
    assert one.module_bytes + three.module_bytes == pytest.approx(one.path.stat().st_size, abs=1)
    assert one.compile_ns + three.compile_ns == pytest.approx(one.compile_s * 1e9)
    assert figures(session.compile(builds[1])) == figures(three)

    alone = session.compile(replace(builds[1], alone=True))
    assert (alone.module_bytes, alone.dispatch_count) == (alone.path.stat().st_size, 3) and alone.path != three.path


def test_a_compile_that_resumes_counts_the_time_of_its_first_stage(session):
    Path("two.mlir").write_text(chain(64, 2))
    build = Build(Path("two.mlir").absolute(), session.target.flags)
    stage, binary = session.compile(replace(build, stop_at="abi")), session.compile(build)
    assert binary.compile_ns == pytest.approx(stage.compile_ns + binary.compile_s * 1e9)
    assert binary.dispatch_count == 2
