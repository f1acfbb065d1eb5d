"""The differential test for PyTorch: random modules with open sizes, state and changed inputs, on runs of calls."""

import pytest
from fuzzing.child import Child
from fuzzing.outcome import Kind

SEEDS = range(8)


@pytest.fixture
def programs(torch):
    from fuzzing import programs

    return programs


@pytest.fixture(scope="module")
def caller():
    with Child(timeout_s=60) as process:
        yield process


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_module_behaves_as_in_pytorch(programs, caller, seed):
    program = programs.random_program(seed)
    outcome = programs.examine_program(caller, program)
    assert (outcome.kind, outcome.reason) == (Kind.RIGHT, ""), (outcome.feed, program.text())
    assert outcome.calls - len(outcome.allowances) > 10


def test_the_seeds_have_every_statement(programs):
    used = {statement for seed in SEEDS for statement in programs.random_program(seed).statements}
    assert used == {*programs.LAYERS, *programs.EFFECTS}


def test_a_state_that_is_not_kept_is_found(programs, caller, monkeypatch):
    deliver = programs.delivered

    def forgetful(*arguments, **options):
        built, folder = deliver(*arguments, **options)
        with (folder / "model.py").open("a") as stream:
            stream.write("\nanew = load\ndef load():\n    return lambda **inputs: anew()(**inputs)\n")
        return built, folder

    monkeypatch.setattr(programs, "delivered", forgetful)
    program = programs.Program(0, ("self.calls += 1; y = y * self.calls",), "(y,)", is_open=False)
    outcome = programs.examine_program(caller, program)
    assert (outcome.kind, outcome.feed) == (Kind.WRONG, f"picks[0]={programs.ROWS - 1}")
