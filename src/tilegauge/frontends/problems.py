"""Gathers a run's problems, and refuses those that cannot be run before any work starts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeAlias

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.settings import Settings
from tilegauge.core.units import format_bytes
from tilegauge.frontends.lists.reader import read_list
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.ops.generated import Generated

Problem: TypeAlias = Generated | Mlir
Source: TypeAlias = Problem | str | os.PathLike[str]
Problems: TypeAlias = Source | Iterable[Source]

MLIR_SUFFIXES = (".mlir", ".mlirbc")


def read_file(path: Path, sweeps: Mapping[str, Sequence[Any]]) -> Sequence[Problem]:
    if path.suffix.lower() == ".vmfb":
        raise TilegaugeError(
            f"{path} is compiled already, and other builds need its source: give the .onnx, .mlir or .mlirbc file. "
            "`tilegauge profile` takes it as it is"
        )
    if path.suffix.lower() in (".xlsx", ".json"):
        raise TilegaugeError(f"{path}: give a .csv list of problems, or a .mlir or .mlirbc file")
    return [Mlir(path)] if path.suffix.lower() in (*MLIR_SUFFIXES, ".onnx") else read_list(path, sweeps)


def gather(
    sources: Problems, pattern: str | None, settings: Settings, runs: bool, models: bool = False
) -> list[Problem]:
    problems: list[Problem] = []
    for source in [sources] if isinstance(sources, Generated | Mlir | str | os.PathLike) else sources:
        if not isinstance(source, Generated | Mlir | str | os.PathLike):
            raise TilegaugeError(f"a problem is a Matmul, a Conv2d, an Mlir or a path, not {type(source).__name__}")
        problems += [source] if isinstance(source, Generated | Mlir) else read_file(Path(source), {})
    if not problems:
        raise TilegaugeError("no problems were given")
    if not models and (model := next((p for p in problems if isinstance(p, Mlir) and p.is_onnx), None)):
        raise TilegaugeError(f"{os.fspath(model.path)} is a whole model, which `tilegauge profile` and `tune` take")
    problems = _named_apart(problems)
    if pattern is not None:
        problems = [
            p
            for p in problems
            if any(fnmatchcase(p.name, f"*{part}*") or part in p.name for part in pattern.split(","))
        ]
        if not problems:
            raise TilegaugeError(f"no problem's name matches {pattern!r}")
    usable = usable_memory_bytes()
    for problem in problems:
        if runs and isinstance(problem, Generated):
            if (needed := problem.memory_bytes()) > usable:
                sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(usable)} is free"
                raise TilegaugeError(f"{problem.name}: checking it needs {sizes}")
            if settings.peer:
                problem.check_peer()
    return problems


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
