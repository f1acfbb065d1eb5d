"""Says what got faster or slower from A to B, and picks the way to find out from what A and B are."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import TypeGuard, Unpack, cast

from tilegauge.api.comparing.saved import Saved, compare_saved
from tilegauge.api.options import NOT_IN_ALTERNATION, CompareOptions, Listener, SideOptions, refuse_unknown
from tilegauge.core.errors import TilegaugeError, TilegaugeWarning
from tilegauge.core.settings import FUNCTION_OPTIONS, Settings
from tilegauge.core.units import parse_seconds, parse_share
from tilegauge.frontends.delivered import is_delivery
from tilegauge.frontends.formats import SOURCE_SUFFIXES, refuse_other_model
from tilegauge.frontends.problems import Problems
from tilegauge.records.result import Result
from tilegauge.records.schema import CompareRow

_FOR_MODELS = ("feed_back", "cases", "dims", *FUNCTION_OPTIONS)


def names_a_model(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """A winner's own folder is a model. The folder above it, which holds the result, is a saved run."""
    if not isinstance(source, str | os.PathLike):
        return False
    refuse_other_model(path := Path(source))
    return path.suffix.lower() in (".vmfb", *SOURCE_SUFFIXES) or is_delivery(path)


def compare(
    a: Saved | Problems,
    b: Saved | None = None,
    *,
    threshold: float | str = "5%",
    noise: float | str | None = None,
    budget: float | str | None = None,
    compile_threshold: float | str | None = None,
    size_threshold: float | str | None = None,
    dispatch_threshold: float | str | None = None,
    reproducer: str | os.PathLike[str] | None = None,
    on_progress: Listener | None = None,
    **options: Unpack[CompareOptions],
) -> Result[CompareRow]:
    """Gives a row for each thing that A or B measured, with B's time over A's, an interval and a verdict.

    Two results or captures, or their paths, are compared as they were saved; `noise` then says by how much this
    machine's times vary from run to run. Two models (.vmfb, or a source such as .onnx) run in alternation, for up to
    `budget` a row. So is `a` alone, a model or problems as for `bench`, under two builds: give `flags_a`, `flags_b`,
    `iree_a`, `iree_b`, `python_a` or `python_b`. Other `options` are as for `bench` and `profile`.
    The result's `regressions` are what got worse past `threshold`. The compile time, the module's size and its count of
    dispatches count only if their own threshold is given. The folder `reproducer` gets what `reduce` makes of the worst
    regression of an alternation. Raises TilegaugeError on bad input.
    """
    refuse_unknown("compare", options, CompareOptions)
    limit = parse_share(threshold, "threshold")
    if isinstance(threshold, str) and "%" not in threshold and 0.1 < float(threshold) < 1:
        warnings.warn(f"a threshold of {threshold} means {limit:.0%}; did you mean {threshold}%?", TilegaugeWarning, 2)
    asked = {
        "compile_ns": ("compile-threshold", compile_threshold),
        "module_bytes": ("size-threshold", size_threshold),
        "dispatch_count": ("dispatch-threshold", dispatch_threshold),
    }
    limits = {figure: parse_share(share, name) for figure, (name, share) in asked.items() if share is not None}
    given = [name for name, value in options.items() if value not in (None, False, [], (), {})]
    if b is not None and not names_a_model(a) and not names_a_model(b):
        unused = [name.replace("_", "-") for name in given if name != "cache_dir"]
        unused += [name for name, value in (("budget", budget), ("reproducer", reproducer)) if value is not None]
        if unused:
            raise TilegaugeError(
                f"saved runs are compared as they are; `{unused[0]}` is for what is run in alternation"
            )
        return compare_saved(cast("Saved", a), b, limit, None if noise is None else parse_share(noise, "noise"), limits)

    if b is not None and not (names_a_model(a) and names_a_model(b)):
        raise TilegaugeError("compare two saved runs, or two models; `tilegauge profile -o` saves a model's run")
    if b is None and all(options.get(name) is None for name in SideOptions.__annotations__):
        raise TilegaugeError("give two things to compare, or one with --flags-b or --iree-b to say how B differs")
    if noise is not None:
        raise TilegaugeError("`noise` is for saved runs; an alternation measures its own")
    refused = NOT_IN_ALTERNATION if names_a_model(a) else (*NOT_IN_ALTERNATION, *_FOR_MODELS)
    if unused := [name.replace("_", "-") for name in given if name in refused]:
        raise TilegaugeError(f"this comparison takes no `{unused[0]}`; see `tilegauge compare --help`")

    from tilegauge.api.comparing.alternation import Alternation

    budget_s = parse_seconds("10s" if budget is None else budget, "budget")
    settings = Settings.for_models(options) if names_a_model(a) else Settings.of(options)
    folder = None if reproducer is None else Path(reproducer)
    alternation = Alternation(options, settings, limit, budget_s, limits, folder, on_progress)
    if names_a_model(a):
        return alternation.of_models(a, b if names_a_model(b) else a)
    return alternation.of_problems(cast("Problems", a))
