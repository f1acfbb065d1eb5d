"""Says what got faster or slower from A to B, and picks the way to find out from what A and B are."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.progress import Listener
from tilegauge.core.settings import FUNCTION_OPTIONS
from tilegauge.core.units import parse_seconds, parse_share
from tilegauge.records.result import Result

if TYPE_CHECKING:
    from tilegauge.api.comparing.saved import Saved
    from tilegauge.frontends.problems import Problems

SIDE_OPTIONS = ("flags_a", "flags_b", "iree_a", "iree_b", "python_a", "python_b")
NOT_IN_ALTERNATION = ("peer", "cold", "launches", "iree_bin_dir")
_FOR_MODELS = ("dims", "feed_back", *FUNCTION_OPTIONS)
_MODEL_SUFFIXES = (".vmfb", ".mlir", ".mlirbc", ".onnx")


def is_model(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _MODEL_SUFFIXES


def compare(
    a: Saved | Problems,
    b: Saved | None = None,
    *,
    threshold: float | str = "5%",
    noise: float | str | None = None,
    budget: float | str | None = None,
    on_progress: Listener | None = None,
    **options: Any,
) -> Result:
    """Gives a row for each thing that A or B measured, with B's time over A's, an interval and a verdict.

    Two results or captures, or their paths, are compared as they were saved; `noise` then says by how much this
    machine's times vary from run to run. Two models (.vmfb, .mlir, .mlirbc, .onnx) are run in alternation, for up to
    `budget` a row. So is `a` alone, a model or problems as for `bench`, under two builds: give `flags_a`, `flags_b`,
    `iree_a`, `iree_b`, `python_a` or `python_b`. Other `options` are as for `bench` and `profile`.
    The result's `regressions` are what got worse past `threshold`. Raises TilegaugeError on bad input.
    """
    limit = parse_share(threshold, "threshold")
    given = [name for name, value in options.items() if value not in (None, False, [], (), {})]
    if b is not None and not (is_model(a) or is_model(b)):
        from tilegauge.api.comparing.saved import compare_saved

        if unused := [name for name in given if name != "cache_dir"] + ["budget"] * (budget is not None):
            what = unused[0].replace("_", "-")
            raise TilegaugeError(f"saved runs are compared as they are; `{what}` is for what is run in alternation")
        return compare_saved(a, b, limit, None if noise is None else parse_share(noise, "noise"))  # type: ignore[arg-type]

    if b is not None and not (is_model(a) and is_model(b)):
        raise TilegaugeError("compare two saved runs, or two models; `tilegauge profile -o` saves a model's run")
    if b is None and not any(options.get(name) is not None for name in SIDE_OPTIONS):
        raise TilegaugeError("give two things to compare, or one with --flags-b or --iree-b to say how B differs")
    if noise is not None:
        raise TilegaugeError("`noise` is for saved runs; an alternation measures its own")
    if unused := [name for name in given if name in (*NOT_IN_ALTERNATION, *(() if is_model(a) else _FOR_MODELS))]:
        raise TilegaugeError(
            f"this comparison takes no `{unused[0].replace('_', '-')}`; see `tilegauge compare --help`"
        )

    from tilegauge.api.comparing.alternation import Alternation

    alternation = Alternation(limit, parse_seconds("10s" if budget is None else budget, "budget"), on_progress, options)
    if is_model(a):
        return alternation.of_models(a, b or a)  # type: ignore[arg-type]
    return alternation.of_problems(a)  # type: ignore[arg-type]
