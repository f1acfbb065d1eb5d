"""The differential test on a few dozen graphs, and proof that it can fail. benchmarks/differential.py runs 2,000."""

import shutil

import numpy as np
import onnx
import pytest
from fuzzing.caller import Reply
from fuzzing.examiner import Examiner, delivered
from fuzzing.feeds import Feed, feeds_for
from fuzzing.graph import Graph, OpenSize
from fuzzing.outcome import Kind, Outcome, grouped, have_passed
from fuzzing.reference import Reference
from fuzzing.shrinker import shrunk
from fuzzing.steps import OPENINGS
from fuzzing.trial import Trial
from graphs import onnx_answers, onnx_model

import tilegauge

BLOCK = 10  # so one graph of each may be declined

# Each wraps a delivered model, whose one output is a product of the rows that `x0` picks from a table of 9.
PLANTED = {
    "one value at even sizes": (Kind.WRONG, "y = run(x0); y[:1, 0] *= 1 + 1e-3 * (len(x0) == 2)"),
    "an index is clamped": (Kind.WRONG, "y = run(np.minimum(x0, 8))"),
    "an index is cut to 32 bits": (Kind.WRONG, "y = run(x0.astype(np.int32).astype(np.int64))"),
    "a negative index is refused": (Kind.WRONG, "y = run(np.where(x0 < 0, 9, x0))"),
    "an empty input fails": (Kind.WRONG, "y = run(x0); 1 / len(x0)"),
    "an error lasts": (Kind.WRONG, "seen.append(x0.max(initial=0)); y = run(x0 + 9 * (max(seen) > 8))"),
    "a crash": (Kind.CRASHED, "y = run(x0) if len(x0) != 1 else os.kill(os.getpid(), 9)"),
    "a hang": (Kind.HUNG, "y = run(x0) if len(x0) != 1 else time.sleep(600)"),
}
WRAPPER = """
import os, time
import numpy as np
loaded, seen = load(), []
def run(x0):
    return loaded(x0=x0)["v1"]
def planted(x0):
    {statement}
    return dict(v1=y)
def load():
    return planted
"""


@pytest.fixture(scope="module")
def examiner():
    with Examiner() as examiner:
        yield examiner


def lookup_trial(*epilogues):
    graph = Graph(np.random.default_rng(0))
    graph.floats, graph.opset, graph.sizes = np.dtype(np.float32), 19, {"N": OpenSize((5, 7))}
    graph.last = graph.add(
        "MatMul", graph.add("Gather", graph.weights(9, 8), graph.indices(["N"], 9)), graph.weights(8, 8)
    )
    for op in epilogues:
        graph.last = graph.add(op, graph.last)
    return Trial(graph.model(), [{"x0": case["x0"]} for case in graph.cases], feeds_for(graph, ["x0"]))


@pytest.mark.parametrize("first_seed", range(0, 3 * BLOCK, BLOCK))
def test_random_graphs_build_and_answer_like_onnx_runtime(examiner, first_seed):
    seeds = range(first_seed, first_seed + BLOCK)
    outcomes = {seed: examiner.examine(examiner.random_trial(seed)) for seed in seeds}
    assert have_passed(list(outcomes.values())), {seed: one for seed, one in outcomes.items() if one.kind != Kind.RIGHT}
    assert sum(outcome.calls - len(outcome.allowances) for outcome in outcomes.values()) > 10 * BLOCK


@pytest.mark.fast
def test_each_step_gives_graphs_and_a_seed_gives_the_same_one(examiner):
    trials = [examiner.random_trial(seed) for seed in range(len(OPENINGS))]
    assert len({op for trial in trials for op in trial.ops.split()}) > 70
    assert 0.3 < np.mean([len(trial.cases) == 2 for trial in trials]) < 0.7
    again = examiner.random_trial(3)
    assert again.model == trials[3].model
    np.testing.assert_equal([feed.arrays for feed in again.feeds], [feed.arrays for feed in trials[3].feeds])


@pytest.mark.fast
def test_refused_graphs_fail_the_run(examiner, monkeypatch):
    def refuse(*_, **__):
        raise tilegauge.TilegaugeError("no graph of 3 nodes is taken")

    monkeypatch.setattr(tilegauge, "build", refuse)
    outcomes = [examiner.examine(examiner.random_trial(seed)) for seed in range(2)]
    assert grouped(outcome.reason for outcome in outcomes) == [("no graph of N nodes is taken", 2)]
    assert not have_passed(outcomes) and not have_passed([])
    assert not have_passed([*outcomes, *[Outcome(Kind.RIGHT)] * 17])
    assert have_passed([*outcomes, *[Outcome(Kind.RIGHT)] * 18])
    assert not have_passed([Outcome(Kind.WRONG), *[Outcome(Kind.RIGHT)] * 99])


def test_each_fault_that_is_planted_in_a_folder_is_found(examiner, tmp_path, monkeypatch):
    trial = lookup_trial()
    onnx.save(trial.model, "model.onnx")
    built, folder = delivered("model.onnx", str(tmp_path), cases=trial.cases)
    assert examiner.examine_folder(trial, folder, built).kind == Kind.RIGHT
    found = {}
    for name, (kind, statement) in PLANTED.items():
        planted = shutil.copytree(folder, tmp_path / name)
        with (planted / "model.py").open("a") as stream:
            stream.write(WRAPPER.format(statement=statement))
        if kind == Kind.HUNG:
            examiner.examine_folder(trial, folder, built)  # starts the process, which may take longer than the limit
            monkeypatch.setattr(examiner.caller, "timeout_s", 2)
        found[name] = examiner.examine_folder(trial, planted, built).kind
    assert found == {name: kind for name, (kind, _) in PLANTED.items()}


def test_a_module_without_guards_is_found_and_shrunk(examiner, own_cache, monkeypatch):
    monkeypatch.setattr("tilegauge.frontends.guarded.add_guards", lambda *_: None)
    trial = lookup_trial("Tanh", "Neg")
    outcome = examiner.examine(trial)
    assert outcome.is_find and outcome.feed.startswith("x0[0]=9")
    smaller, own = shrunk(examiner, trial, outcome)
    assert (smaller.ops, own.kind, len(smaller.feeds)) == ("Gather", outcome.kind, 1)
    smaller.save(own_cache / "find")
    assert "Gather" in Trial.load(own_cache / "find").text()


def faults_of(text, x, changes):
    """Returns for each change of ONNX Runtime's answer whether the judge objects."""
    model = onnx_model(text)
    (answer,) = onnx_answers(model.SerializeToString(), [x])
    reference = Reference(model, [{"x": x}])
    return [
        bool(reference.verdict(Feed("", {"x": x}), Reply({"y": change(answer.copy())})).fault) for change in changes
    ]


def changed(at, change):
    def apply(y):
        y[at] = change(y[at])
        return y

    return apply


@pytest.mark.fast
def test_the_judge_holds_each_value_to_its_own_size():
    x = np.float32([1e30, 1e-3, np.nan, np.inf])
    right = [lambda y: y, changed(1, lambda y: np.nextafter(y, 1))]
    wrong = [changed(1, lambda y: y * 1.0001), changed(1, lambda _: np.nan), changed(2, lambda _: 0)]
    wrong += [changed(3, lambda _: 3e38), changed(3, lambda y: -y), lambda y: y[None], lambda y: y.astype(np.float64)]
    faults = faults_of("g (float[4] x) => (float[4] y) { y = Add(x, x) }", x, [*right, *wrong])
    assert faults == [False] * len(right) + [True] * len(wrong)


@pytest.mark.fast
def test_the_judge_allows_a_step_only_at_a_tie_and_an_error_only_where_terms_cancel():
    text = "g (float[2] x) => (float[2] y) { t = Add(x, x)  y = Floor(t) }"
    steps = [changed(at, lambda y: y - 1) for at in range(2)]
    assert faults_of(text, np.float32([1.5, 1.7]), steps) == [False, True]
    text = "g (float[2,2] x) => (float[2] y) { y = ReduceMean<axes=[1], keepdims=0>(x) }"
    errors = [changed(at, lambda y: y + 1e-3) for at in range(2)]
    assert faults_of(text, np.float32([[1e4, -1e4], [1, -1]]), errors) == [False, True]
