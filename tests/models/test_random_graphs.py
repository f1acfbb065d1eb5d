"""`profile --peer` on seeded ONNX graphs. benchmarks/verdicts.py runs hundreds."""

from pathlib import Path

import pytest
from random_graphs import judge

from tilegauge.measure.answers import Answers, Check


@pytest.mark.parametrize("seed", range(8))
def test_no_graph_ends_in_a_traceback_or_an_undeserved_ok(quick, tmp_path, seed):
    ops, status, reason, is_undeserved = judge(seed, tmp_path)
    assert not is_undeserved and (status == "ok") != bool(reason), (ops, status, reason)


def test_the_second_opinion_can_object(quick, unrepaired, monkeypatch):
    """Stock IREE takes unsigned bytes for signed in this graph."""
    monkeypatch.setattr(Answers, "check", lambda *_: Check("ok"))
    assert judge(4, Path())[3]
