"""The keyword options of the verbs. They have the names of the flags, and None stands for an option's default."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from tilegauge.core.cases import ErrorFunction
from tilegauge.core.errors import suggestion

FilePath: TypeAlias = str | os.PathLike[str]
NOT_IN_ALTERNATION = ("peer", "cold", "launches", "iree_bin_dir", "precision")


@dataclass(frozen=True)
class Progress:
    """What a running verb reports to its `on_progress`."""

    problem: str
    activity: str
    problems_done: float  # with a fraction for the problem at hand
    problems: int


Listener: TypeAlias = Callable[[Progress], None]


def report_progress(listener: Listener | None, problem: str, activity: str, done: float = 0, problems: int = 1) -> None:
    if listener:
        listener(Progress(problem, activity, done, problems))


class ToolchainOptions(TypedDict, total=False):
    timeout: float | str | None
    iree: FilePath | None  # or a release's number
    iree_bin_dir: FilePath | None
    cache_dir: FilePath | None


class TargetOptions(TypedDict, total=False):
    """What to compile for."""

    target: str | None
    arch: str | None
    threads: int | None
    compile_flags: Sequence[str] | None


class BenchOptions(ToolchainOptions, TargetOptions, total=False):
    """How to compile and time. `Settings.of` reads them."""

    compile_jobs: int | None
    peer: bool | None
    cold: bool | None
    fresh: bool | None
    python: str | None
    launches: int | None
    cluster: str | None
    insecure_cluster: bool | None
    precision: str | None
    no_triton: bool | None


class FunctionOptions(TypedDict, total=False):
    """Which function of the user's file to call, on what, and how to check its answers."""

    function: str | None
    inputs: Sequence[Any] | None  # each an array, or text as on the command line
    expected_outputs: Sequence[Any] | None
    rtol: float | None
    atol: float | None


class SizeOptions(TypedDict, total=False):
    cases: Sequence[FilePath | Mapping[str, Any]] | None
    dims: Mapping[str, int | Sequence[int]] | None  # a size with a list stays open


class ModelOptions(FunctionOptions, SizeOptions, total=False):
    parameters: Sequence[FilePath] | None
    feed_back: Sequence[tuple[int | str, int | str]] | None


class ProfileOptions(BenchOptions, ModelOptions, total=False):
    """Adds where and how a model is called."""

    device: str | None
    repeat: int | None
    warmup: bool | None
    device_io: bool | None
    tda: str | None
    runtime_flags: Sequence[str] | None
    capture: FilePath | None
    kernel: str | None


class SideOptions(TypedDict, total=False):
    """How the two sides of a comparison differ."""

    flags_a: str | Sequence[str] | None
    flags_b: str | Sequence[str] | None
    iree_a: FilePath | None
    iree_b: FilePath | None
    python_a: str | Sequence[str] | None
    python_b: str | Sequence[str] | None


class ErrorOptions(TypedDict, total=False):
    max_error: float | str | None  # 0.02, or `2%`
    error_function: ErrorFunction | None


class TuneOptions(BenchOptions, ModelOptions, ErrorOptions, total=False):
    tags: Mapping[str, str] | None


class CompareOptions(ProfileOptions, SideOptions, total=False):
    filter: str | None


class ReduceOptions(ToolchainOptions, TargetOptions, FunctionOptions, SizeOptions, SideOptions, total=False):
    parameters: Sequence[FilePath] | None
    python: str | None


class BisectOptions(TargetOptions, ModelOptions, total=False):
    compile_jobs: int | None
    no_triton: bool | None
    python: str | None
    timeout: float | str | None
    cache_dir: FilePath | None
    compile_threshold: float | str | None
    size_threshold: float | str | None
    dispatch_threshold: float | str | None


class CheckOptions(ToolchainOptions, SizeOptions, total=False):
    error_function: ErrorFunction | None
    inputs: Sequence[Any] | None


class BuildOptions(ToolchainOptions, TargetOptions, ModelOptions, ErrorOptions, total=False):
    precision: str | None
    no_triton: bool | None


class ExtractOptions(ToolchainOptions, TargetOptions, SizeOptions, total=False):
    function: str | None
    inputs: Sequence[Any] | None
    parameters: Sequence[FilePath] | None


def refuse_unknown(verb: str, options: Mapping[str, object], known: type) -> None:
    """Raises the TypeError that Python would, had the verb named each key of `known` as a parameter."""
    names = known.__annotations__
    for name, value in options.items():
        if name not in names and value is not None:
            raise TypeError(f"{verb}() got an unexpected keyword argument {name!r}{suggestion(name, names)}")
