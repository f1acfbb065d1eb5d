"""The verifier on whole models."""

from dataclasses import replace

import psutil
import pytest
from kernels import sources
from kernels.conftest import session  # noqa: F401

from tilegauge import Matmul, Mlir
from tilegauge.compiler.build import Build, Failure
from tilegauge.measure.timing import until

pytestmark = pytest.mark.fast

MODEL = """!t = tensor<64xf32>
func.func @main(%a: !t) -> !t {{
  %b = math.{} %a : !t
  return %b : !t
}}"""


@pytest.fixture
def built(session):  # noqa: F811
    """Gives the scenario, the build and the binary of a model that applies one op."""

    def build(op):
        scenario = session.scenario(Mlir(sources.write(f"{op}.mlir", MODEL.format(op))))
        recipe = Build(scenario.program.source, session.target.flags)
        return scenario, recipe, session.executor.compile([recipe], 120)[recipe]

    return build


def is_mapped(binary):
    maps = (mapping for child in psutil.Process().children() for mapping in child.memory_maps())
    return any(mapping.path == str(binary.path.resolve()) for mapping in maps)


def test_a_module_stays_loaded_from_its_check_until_it_is_released(session, built):  # noqa: F811
    scenario, build, binary = built("exp")
    verifier = session.executor.verifier(scenario)
    verdict = verifier.judge(build, binary, 60, is_default=True)
    assert (verdict.status, len(scenario.cases()), verifier.checked_against) == ("unverified", 4, "default build")

    session.executor.verifier(Matmul(m=4, n=4, k=4).scenario()).release_all_but([])
    verifier.race([timing := verifier.timing(verdict)], until(0, 1), 60)
    verifier.release_all_but([verdict])
    assert is_mapped(binary) and timing.samples_ns
    (dispatch,) = verifier.profile(verdict)
    assert (dispatch.calls, dispatch.share) == (1, 1) and dispatch.median_ns > 0

    verifier.release_all_but([])
    assert not is_mapped(binary)


def test_only_a_stock_build_becomes_the_reference(session, built):  # noqa: F811
    (scenario, build, right), (_, _, other) = built("exp"), built("absf")
    verifier, rewritten = session.executor.verifier(scenario), replace(build, rewrites="module {}")
    verifier.judge(build, Failure("compile_failed", "unlucky"), 60, is_default=True)
    assert verifier.judge(rewritten, other, 60).status == "unverified" and verifier.checked_against == ""
    assert verifier.judge(build, right, 60).status == "unverified" and verifier.checked_against == "a stock build"
    assert verifier.judge(rewritten, right, 60).status == "ok"
    wrong = verifier.judge(rewritten, other, 60)
    assert (wrong.status, wrong.reproducer) == ("wrong", None) and "against a stock build" in wrong.reason


def test_agreeing_on_nothing_but_nan_proves_nothing(session, built):  # noqa: F811
    _, build, binary = built("sqrt")
    verifier = session.executor.verifier(session.scenario(Mlir("sqrt.mlir", inputs=["64xf32=-1"])))
    verifier.judge(build, binary, 60, is_default=True)
    verdict = verifier.judge(build, binary, 60)
    assert verdict.status == "unverified" and verdict.reason.startswith("the output holds no finite number")
