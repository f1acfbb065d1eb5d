"""Writes one kernel of a model as a reproducer that needs only IREE."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Unpack

import numpy as np

from tilegauge.api.options import ExtractOptions, refuse_unknown
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.install import compile_failure
from tilegauge.compiler.process import run
from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, SPEC_FILE, rebuild_of, write_kernel_recipe, write_recipe
from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import copy_whole, make_folder, write_whole
from tilegauge.core.kernel_names import short_names
from tilegauge.core.overwrite import RECORD_FILE, OwnedFolder
from tilegauge.core.settings import Settings, from_options
from tilegauge.core.units import few
from tilegauge.frontends.delivered import delivery_at
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.lone_dispatch import LoneDispatch
from tilegauge.ir.ops import Op, parse
from tilegauge.ir.origins import nodes_by_call, read_origins
from tilegauge.ir.sizes import fixed_shape
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.commands import run_flags, saved_value, write_script
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session, open_session
from tilegauge.tuning.tuned_folder import keys_of

# What is kept of the compiler's dumps, and under which name.
_DUMPS = {
    "configured_*.mlir": "configured.mlir",
    "*.optimized.ll": "kernel.ll",
    "*.s": "kernel.s",
    "*.ptx": "kernel.ptx",
    "*.rocmasm": "kernel.rocmasm",
    "*.spirv.mlir": "kernel.spirv.mlir",
    "*.spv": "kernel.spv",
}
_VALUES = [f"{name}{'[0-9]' * n}.{end}" for name in ("input", "expected") for n in (1, 2, 3) for end in ("npy", "bin")]
_OWN_FILES = ("source.mlir", FLAGS_FILE, SPEC_FILE, "run.sh", MODULE, *_VALUES, *_DUMPS.values())


@dataclass(frozen=True)
class Extracted:
    """What `extract` wrote."""

    kernel: str  # its full name
    nodes: list[str]  # that it comes from
    folder: Path
    files: list[str]
    others: list[str]  # the other kernels that match, which do less work
    notes: list[str]  # on what the folder lacks


def extract(
    model: str | os.PathLike[str],
    *,
    kernel: str = "*",
    output: str | os.PathLike[str],
    **options: Unpack[ExtractOptions],
) -> Extracted:
    """Writes a kernel's source, IR and assembly into the folder `output`, with what it read and wrote in one run.

    `model` is a file, of which IREE's default build is taken, or a tuned folder. `kernel` is a pattern for a kernel's
    name or that of its node, and of several that match, the one with the most work is written.
    """
    refuse_unknown("extract", options, ExtractOptions)
    settings, tuned = Settings.for_models(options), delivery_at(Path(model))
    if tuned and (settings.compile_flags or settings.arch or options.get("target")):
        raise TilegaugeError(f"{tuned.folder} has its own flags and target; `tilegauge build` writes it for others")
    if tuned:
        problem, settings = tuned.problem(options), tuned.settings(settings, {})
    else:
        require_source(Path(model))
        problem = from_options(Mlir, {**options, "path": model})
    folder = OwnedFolder(Path(output), "extract", _OWN_FILES, derived=[MODULE], keys=keys_of(problem, Path(output)))
    with open_session(settings, runs=False) as session, session.compiler.cache.scratch() as scratch:
        if isinstance(scenario := session.kernel_scenario(problem), Failure):
            raise TilegaugeError(f"{problem.name} does not compile: {scenario.reason}")
        program = scenario.program
        build = Build(program.source, (*session.target.flags, *program.flags), weights=program.weights_file)
        write_recipe(rebuild_of(tuned.folder, Path(program.source)) if tuned else build, scratch, link=True)
        return _Extraction(session, scenario, scratch).write(kernel, folder, problem.name)


class _Extraction:
    def __init__(self, session: Session, scenario: Scenario, recipe: Path) -> None:
        """`recipe` is a scratch folder with the model's source and flags."""
        self._session, self._scenario, self._recipe, self._notes = session, scenario, recipe, list[str]()
        source = next(recipe.glob("source.*")).name
        if failure := self._compile(recipe, source, "--compile-to=flow", "--emit-mlir-bytecode", "-o", "flow.mlirbc"):
            raise TilegaugeError(f"the model does not compile as far as its kernels: {failure.reason}")
        self._flow = parse(recipe / "flow.mlirbc")

    def _compile(self, folder: Path, *arguments: str) -> Failure | None:
        command = [self._session.compiler.toolchain.compiler, f"@{FLAGS_FILE}", *arguments]
        with hostlock.busy():
            return compile_failure(run(command, self._session.settings.timeout_s, folder))

    def write(self, pattern: str, output: OwnedFolder, model: str) -> Extracted:
        (name, nodes), *others = _matching(self._flow, self._scenario, pattern).items()
        dispatch, settings = LoneDispatch(self._flow, name), self._session.settings
        values = self._traced(dispatch) or _random_values(dispatch, name, self._notes[-1])
        shapes = {at: values[at].shape for at in dispatch.inputs + dispatch.outputs}
        source = dispatch.source(shapes, {at: value.item() for at, value in values.items() if at not in shapes})

        with output.writing() as folder:
            arguments = write_kernel_recipe(source, self._recipe, folder)
            inputs = (_saved(folder, f"input{number}", values[at]) for number, at in enumerate(dispatch.inputs))
            call = [*run_flags("main", settings), *(f"--input={value}" for value in inputs)]
            expected = [
                "(ignored)" if at in dispatch.scratch else _saved(folder, f"expected{number}", values[at])
                for number, at in enumerate(() if self._notes else dispatch.outputs)
            ]
            checked = [*call, *(f"--expected_output={value}" for value in expected)]
            steps = {"iree-compile": arguments, "iree-run-module": checked, "iree-benchmark-module": call}
            write_script(folder, f"Builds, checks and times {name}, of {model}.", steps, settings)
            self._add_code(folder, arguments, output.path)
            files = sorted([*os.listdir(folder), RECORD_FILE])
        return Extracted(name, nodes, output.path, files, [other for other, _ in others], self._notes)

    def _traced(self, dispatch: LoneDispatch) -> dict[int, Array]:
        """Runs the model for the dispatch's values. If that fails, it gives none and leaves a note."""
        scenario, settings = self._scenario, self._session.settings
        write_whole(self._recipe / "traced.mlirbc", dispatch.traced())
        if failure := self._compile(self._recipe, "traced.mlirbc", "--compile-from=flow", "-o", MODULE):
            self._notes.append(f"The inputs are random, since the model does not compile: {failure.reason}")
            return {}
        callee = scenario.callee(Binary(self._recipe / MODULE, scenario.program.function, ""))
        try:
            with Runner(Runtime.of(settings, cache_bytes=0)) as runner, hostlock.busy():
                traced = runner.trace(callee, scenario.timed(scenario.cases())[-1], settings.timeout_s)
        except WorkerLost as lost:
            self._notes.append(f"The inputs are random, since the model does not run here: {lost}")
            return {}
        if not traced:
            self._notes.append("The inputs are random, since the model does not reach this kernel on its inputs")
        return {int(at): value for at, value in traced.items()}

    def _add_code(self, folder: Path, arguments: Sequence[str], output: Path) -> None:
        dumps = make_folder(self._recipe / "dumps").absolute()
        if failure := self._compile(folder, *arguments[1:], f"--iree-hal-dump-executable-files-to={dumps}"):
            self._notes.append(
                f"The kernel does not compile, as {shlex.quote(str(output))}/run.sh shows: {failure.reason}"
            )
        for pattern, name in _DUMPS.items():
            for path in sorted(dumps.glob(pattern))[:1]:
                copy_whole(path, folder / name)


def _saved(folder: Path, name: str, array: Array) -> str:
    """Returns the value as IREE's programs take it. Integers go into a raw file, since theirs have no sign."""
    if array.dtype.name not in ("float16", "float32", "float64"):
        return saved_value(folder, name, array)
    np.save(folder / f"{name}.npy", array)
    return f"@{name}.npy"


def _matching(flow: Op, scenario: Scenario, pattern: str) -> Mapping[str, list[str]]:
    """Returns the nodes of each kernel that the pattern names, from the one with the most FLOPs or bytes down."""
    calls, origins = nodes_by_call(flow, scenario.nodes), read_origins(flow, scenario.nodes, {})
    short = short_names(calls)

    def work(name: str) -> tuple[int, int]:
        return len(calls[name]) * (origins[name].flops or 0), len(calls[name]) * (origins[name].bytes or 0)

    def matches(word: str) -> bool:
        return word == pattern or fnmatchcase(word.lower(), pattern.lower())

    names = sorted(calls, key=work, reverse=True)
    found = [name for name in names if matches(name) or matches(short[name])]
    if not (found := found or [name for name in names if any(map(matches, origins[name].nodes))]):
        known = few([short[name] for name in names], 8) or "none"
        raise TilegaugeError(f"no kernel or node matches {pattern!r}; the kernels are: {known}")
    return {name: origins[name].nodes for name in found}


def _random_values(dispatch: LoneDispatch, name: str, why: str) -> dict[int, Array]:
    """Integers are 0, which any table has."""
    values, rng = {at: np.array(number) for at, number in dispatch.constants.items()}, np.random.default_rng(0)
    for at, type in enumerate(dispatch.types):
        if tensor := type.tensor:
            values[at] = (rng.standard_normal(fixed_shape(tensor.shape)) * tensor.dtype.is_float).astype(
                tensor.dtype.numpy
            )
        elif at not in values:
            raise TilegaugeError(f"only a run tells the sizes of {name}; fix them with --dim or --input. {why}")
    return values
