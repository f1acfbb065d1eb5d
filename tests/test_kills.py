"""A few of the kills that benchmarks/kills.py makes, and proof that its checks can fail."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def kills(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("kills")


@pytest.mark.parametrize("verb", ["tune", "build", "extract", "bench"])
def test_a_killed_verb_loses_nothing(kills, tmp_path, verb):
    assert kills.survived(verb, 3, 0, tmp_path).total() == 3


@pytest.mark.fast
@pytest.mark.parametrize(
    ("sizes", "notes", "fault"),
    [("94456", "notes", "rows added"), ("945", "notes", "rows added"), ("9456", "", "user's has changed")],
)
def test_a_row_twice_a_lost_row_and_a_changed_file_are_seen(kills, sizes, notes, fault):
    for folder, rows, text in ((Path("earlier"), "9", "notes"), (Path("work"), sizes, notes)):
        folder.mkdir()
        (folder / "log.csv").write_text("\n".join(["m", *rows]))
        (folder / "mine.txt").write_text(text)
    with pytest.raises(AssertionError, match=fault):
        kills.check_finished("bench", Path("earlier"), Path("earlier"), Path("work"), was_over=False)
