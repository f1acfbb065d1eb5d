"""A sample of ONNX's own node tests. `make bench` runs them all."""

import random
import re
from dataclasses import replace
from itertools import islice

from conformance import LEAST_PASSED, Status, in_groups, judged, node_tests, outcomes, passes_in_onnx_runtime
from fuzzing.child import Child

SAMPLE = 40


def test_a_sample_of_the_node_tests_that_onnx_runtime_passes():
    tests = [test for _, test in sorted(node_tests().items()) if not test.has_strings]
    random.Random(0).shuffle(tests)
    found = {}
    with Child(600) as process:
        for group in in_groups(islice(filter(passes_in_onnx_runtime, tests), SAMPLE)):
            found |= outcomes(group, process)
    failed = {name: outcome for name, outcome in found.items() if outcome[0] != Status.PASSED}
    assert len(found) == SAMPLE and len(failed) <= (1 - LEAST_PASSED) * SAMPLE, failed
    assert all(status == Status.REFUSED for status, _ in failed.values()), failed


def test_the_hardest_forms_of_newer_ops():
    pattern = "test_(gemm_high_rank.*|gelu_tanh_2|geglu_tanh|(expm1|log1p)_small.*64|quantizelinear_e.m.*)"
    pattern += "|test_cast(like)?_FLOAT_to_FLOAT8E4M3FN"
    tests = [test for name, test in node_tests().items() if re.fullmatch(pattern, name) and "_expanded" not in name]
    with Child(600) as process:
        found = {name: outcome for group in in_groups(tests) for name, outcome in outcomes(group, process).items()}
    assert {status for status, _ in found.values()} == {Status.PASSED}, found


def test_a_wrong_answer_and_a_refusal_are_told_from_their_neighbours():
    right, disputed, unknown = (node_tests()[f"test_{name}"] for name in ("abs", "neg", "exp"))
    disputed = replace(disputed, outputs=[1.01 * disputed.outputs[0]])
    unknown = replace(unknown, model=type(unknown.model).FromString(unknown.model.SerializeToString()))
    unknown.model.graph.node[0].op_type = "Unheard"
    with Child(600) as process:
        found = outcomes([right, disputed, unknown], process)
    statuses = [found[test.name][0] for test in (right, disputed, unknown)]
    assert statuses == [Status.PASSED, Status.DISPUTED, Status.REFUSED]
    assert judged(right, [1.01 * right.outputs[0]])[0] == Status.WRONG
