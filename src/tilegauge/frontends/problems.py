"""Gathers a run's problems, and refuses those that cannot be run before any work starts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.settings import FUNCTION_OPTIONS, Settings
from tilegauge.core.units import format_bytes
from tilegauge.frontends.formats import SOURCE_FILES, is_source, needs_import, refuse_other_model
from tilegauge.frontends.lists.reader import read_list
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.ops.generated import Generated
from tilegauge.frontends.tflite_signatures import each_signature

Problem: TypeAlias = Generated | Mlir
Source: TypeAlias = Problem | str | os.PathLike[str]
Problems: TypeAlias = Source | Iterable[Source]
_LISTS = (".csv", ".tsv", ".txt", ".log", "")


def read_file(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> Sequence[Problem]:
    if path.suffix.lower() == ".vmfb":
        hint = f"give the {SOURCE_FILES} file. `tilegauge profile` takes it as it is"
        raise TilegaugeError(f"{path} is compiled already, and other builds need its source: {hint}")
    refuse_other_model(path)
    if path.suffix.lower() in (".xlsx", ".json"):
        raise TilegaugeError(f"{path}: give a .csv list of problems, or a .mlir or .mlirbc file")
    try:
        return [Mlir(path)] if is_source(path) else read_list(path, sweeps)
    except TilegaugeError as error:
        if path.suffix.lower() in _LISTS or is_source(path):
            raise
        raise TilegaugeError(f"{error}. It was read as a list of problems; a model is a {SOURCE_FILES} file") from None


def gather(
    sources: Problems, pattern: str | None, settings: Settings, runs: bool, models: bool = False
) -> list[Problem]:
    problems: list[Problem] = []
    for source in [sources] if isinstance(sources, Generated | Mlir | str | os.PathLike) else sources:
        if not isinstance(source, Generated | Mlir | str | os.PathLike):
            raise TilegaugeError(f"a problem is an op such as a Matmul, an Mlir or a path, not {type(source).__name__}")
        problems += [source] if isinstance(source, Generated | Mlir) else read_file(Path(source), {})
    if not problems:
        raise TilegaugeError("no problems were given")
    for problem in problems:
        if not models and isinstance(problem, Mlir) and needs_import(problem.source):
            raise TilegaugeError(f"{problem.path} is a whole model, which `tilegauge profile` and `tune` take")
    problems = _named_apart(problems)
    if pattern is not None:
        parts = pattern.split(",")
        problems = [p for p in problems if any(fnmatchcase(p.name, f"*{part}*") or part in p.name for part in parts)]
        if not problems:
            raise TilegaugeError(f"no problem's name matches {pattern!r}")
    usable = usable_memory_bytes()
    for problem in problems:
        if runs and isinstance(problem, Generated):
            if (needed := problem.memory_bytes()) > usable:
                sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(usable)} is free"
                raise TilegaugeError(f"{problem.name}: checking it needs {sizes}")
            if settings.peer and not (settings.target in ("cuda", "rocm") and find_spec("torch")):
                problem.check_peer()
    return problems


def with_file_options(problems: Sequence[Problem], options: Mapping[str, Any]) -> list[Problem]:
    """Gives each file the options that say how to call it. `dims` goes to those whose sizes have names."""
    given = {
        key: options[key]
        for key in (*FUNCTION_OPTIONS, "cases", "parameters", "feed_back")
        if options.get(key) is not None
    }
    files = [problem for problem in problems if isinstance(problem, Mlir)]
    if options.get("dims") and not any(needs_import(file.source) for file in files):
        raise TilegaugeError("--dim is for a framework's model, whose sizes have names; for MLIR, use --input")
    if given.get("cases") and not files:
        raise TilegaugeError("--case is for a model or a .mlir file; a generated op brings its own inputs")

    def completed(problem: Problem) -> Sequence[Problem]:
        if not isinstance(problem, Mlir):
            return [problem]
        dims = options.get("dims") if needs_import(problem.source) else None
        return each_signature(replace(problem, **given, dims=dims or problem.dims))

    return _named_apart([one for problem in problems for one in completed(problem)])


def _named_apart(problems: Sequence[Problem]) -> list[Problem]:
    """Rows are matched by name, so a name that comes again gets a number."""
    taken = {problem.name for problem in problems}
    counts: dict[str, int] = {}
    named = []
    for problem in problems:
        stem = name = problem.name
        counts[stem] = counts.get(stem, 0) + 1
        if counts[stem] > 1:
            while (name := f"{stem}_{counts[stem]}") in taken:
                counts[stem] += 1
            taken.add(name)
        named.append(problem if name == stem else replace(problem, name=name))
    return named
