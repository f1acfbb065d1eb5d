"""Writes one kernel of a model as a reproducer that needs only IREE."""

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import numpy as np

from tilegauge.api.options import ExtractOptions, refuse_unknown
from tilegauge.causes.module_code import read_code
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.exchange import compiled_ir, readable_by, text_for, write_for
from tilegauge.compiler.install import compile_failure, require_specs
from tilegauge.compiler.process import run
from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, SPEC_FILE, rebuild_of, write_kernel_recipe, write_recipe
from tilegauge.core.cases import Array
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import copy_whole, make_folder, read_whole, write_whole
from tilegauge.core.kernel_names import matching_kernels
from tilegauge.core.overwrite import RECORD_FILE, OwnedFolder
from tilegauge.core.settings import Settings, from_options
from tilegauge.frontends.delivered import delivery_at
from tilegauge.frontends.formats import require_source
from tilegauge.frontends.imported import Imported, import_file
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.ir.editing.lone_dispatch import LoneDispatch
from tilegauge.ir.ops import Op
from tilegauge.ir.reading.origins import nodes_by_call, read_origins
from tilegauge.runtime import hostlock
from tilegauge.runtime.backend import Runtime
from tilegauge.runtime.client import WorkerLost
from tilegauge.runtime.commands import program, run_flags, save_script, saved_value
from tilegauge.runtime.runner import Runner
from tilegauge.tuning.session import Session, open_session
from tilegauge.tuning.tuned_folder import keys_of

_TRACED, _ASSEMBLY = "traced", "kernel.s"
# What is kept of the compiler's dumps, and under which name.
_DUMPS = {
    "configured_*.mlir": "configured.mlir",
    "*.optimized.ll": "kernel.ll",
    "*.s": _ASSEMBLY,  # with all of libm, so it stays only where there is no module that we can decode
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
    others: list[str]  # the other kernels that match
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
    name or that of its node, and of several that match, the one that does not compile is written, or else the one with
    the most work.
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
        require_specs(toolchain := session.compiler.toolchain)
        imported = import_file(problem, settings)
        source = readable_by(toolchain, imported.source, settings.cache)
        build = Build(source, (*session.target.flags, *imported.flags), weights=imported.weights)
        if tuned:
            build = replace(rebuild_of(tuned.folder, imported.source), source=source)
        write_recipe(build, scratch, link=True)
        return _Extraction(session, imported, build, scratch).write(kernel, folder)


class _Extraction:
    def __init__(self, session: Session, imported: Imported, build: Build, recipe: Path) -> None:
        """`recipe` is a scratch folder with the source and flags of the model's build."""
        self._session, self._imported, self._build, self._recipe = session, imported, build, recipe
        self._toolchain, self._notes = session.compiler.toolchain, list[str]()

    def _flow(self) -> Op:
        arguments = [f"@{FLAGS_FILE}", next(self._recipe.glob("source.*")).name, "--compile-to=flow"]
        with hostlock.busy():
            output, timeout_s = self._recipe / "flow", self._session.settings.timeout_s
            flow = compiled_ir(self._toolchain, arguments, output, timeout_s, self._recipe)
        if isinstance(flow, Failure):
            raise TilegaugeError(f"{self._imported.problem.name} does not compile as far as its kernels: {flow.reason}")
        return flow

    def _compile(self, folder: Path, *arguments: str) -> Failure | None:
        command = [self._toolchain.compiler, f"@{FLAGS_FILE}", *arguments]
        with hostlock.busy():
            return compile_failure(run(command, self._session.settings.timeout_s, folder))

    def write(self, pattern: str, output: OwnedFolder) -> Extracted:
        flow, graph = self._flow(), self._imported.graph
        matches = _matching(flow, graph.nodes if graph else None, pattern)
        name = next(iter(matches))
        dispatch, settings = LoneDispatch(flow, name), self._session.settings
        write_for(self._toolchain, dispatch.traced(), self._recipe / _TRACED)
        if failure := self._compile(self._recipe, _TRACED, "--compile-from=flow", "-o", MODULE):
            if isinstance(whole := self._session.compile(self._build), Failure):
                failure = whole
            if failure.dispatch in matches:
                name, dispatch = failure.dispatch, LoneDispatch(flow, failure.dispatch)
            self._notes.append(f"The inputs are random, since the model does not compile: {failure.reason}")
        values = ({} if failure else self._traced()) or _random_values(dispatch, name, self._notes[-1])
        shapes = {at: values[at].shape for at in dispatch.inputs + dispatch.outputs}
        alone = dispatch.source(shapes, {at: value.item() for at, value in values.items() if at not in shapes})

        with output.writing() as folder:
            arguments = write_kernel_recipe(text_for(self._toolchain, alone, has_locations=False), self._recipe, folder)
            inputs = (_saved(folder, f"input{number}", values[at]) for number, at in enumerate(dispatch.inputs))
            call = [*run_flags("main", settings), *(f"--input={value}" for value in inputs)]
            expected = [
                "(ignored)" if at in dispatch.scratch else _saved(folder, f"expected{number}", values[at])
                for number, at in enumerate(() if self._notes else dispatch.outputs)
            ]
            checked = [*call, *(f"--expected_output={value}" for value in expected)]
            steps = {"iree-compile": arguments, "iree-run-module": checked, "iree-benchmark-module": call}
            commands = [shlex.join([program(tool, settings), *flags]) for tool, flags in steps.items()]
            save_script(folder, f"Builds, checks and times {name}, of {self._imported.problem.name}.", commands)
            self._add_code(name, folder, arguments, output.path)
            files = sorted([*os.listdir(folder), RECORD_FILE])
        others = [other for other in matches if other != name]
        return Extracted(name, matches[name], output.path, files, others, self._notes)

    def _traced(self) -> dict[int, Array]:
        """Runs the model for the dispatch's values. If that fails, it gives none and leaves a note."""
        scenario, settings = self._session.scenario(self._imported.problem, as_kernel=True), self._session.settings
        if isinstance(scenario, Failure):
            raise TilegaugeError(f"{self._imported.problem.name} does not compile: {scenario.reason}")
        callee = scenario.callee(Binary(self._recipe / MODULE, scenario.program.function, ""))
        try:
            with Runner(Runtime.of(settings)) as runner, hostlock.busy():
                traced = runner.trace(callee, scenario.timed(scenario.cases())[-1], settings.timeout_s)
        except WorkerLost as lost:
            self._notes.append(f"The inputs are random, since the model does not run here: {lost}")
            return {}
        if not traced:
            self._notes.append("The inputs are random, since the model does not reach this kernel on its inputs")
        return {int(at): value for at, value in traced.items()}

    def _add_code(self, kernel: str, folder: Path, arguments: Sequence[str], output: Path) -> None:
        dumps = make_folder(self._recipe / "dumps").absolute()
        if failure := self._compile(folder, *arguments[1:], f"--iree-hal-dump-executable-files-to={dumps}"):
            self._notes.append(
                f"The kernel does not compile, as {shlex.quote(str(output))}/run.sh shows: {failure.reason}"
            )
        for pattern, name in _DUMPS.items():
            # The dispatches that pack its operands may have files of their own.
            paths = sorted(dumps.glob(pattern), key=lambda path: (kernel.encode() not in read_whole(path), path))
            for path in paths[:1]:
                copy_whole(path, folder / name)
        codes = {} if failure else read_code(folder / MODULE)
        for name, code in codes.items():
            if name.startswith(kernel) and code.library:  # IREE adds the op and its shape to the name once more
                write_whole(folder / _ASSEMBLY, code.assembly())


def _saved(folder: Path, name: str, array: Array) -> str:
    """Returns the value as IREE's programs take it. Integers go into a raw file, since theirs have no sign."""
    if array.dtype.name not in ("float16", "float32", "float64"):
        return saved_value(folder, name, array)
    np.save(folder / f"{name}.npy", array)
    return f"@{name}.npy"


def _matching(flow: Op, nodes: Collection[str] | None, pattern: str) -> Mapping[str, list[str]]:
    """Returns the nodes of each kernel that the pattern names, from the one with the most FLOPs or bytes down."""
    calls, origins = nodes_by_call(flow, nodes), read_origins(flow, nodes, {})

    def work(name: str) -> tuple[int, int]:
        return len(calls[name]) * (origins[name].flops or 0), len(calls[name]) * (origins[name].bytes or 0)

    by_work = {name: origins[name].nodes for name in sorted(calls, key=work, reverse=True)}
    return {name: by_work[name] for name in matching_kernels(by_work, pattern)}


def _random_values(dispatch: LoneDispatch, name: str, why: str) -> dict[int, Array]:
    """Integers are 0, which any table has."""
    values, rng = {at: np.array(number) for at, number in dispatch.constants.items()}, np.random.default_rng(0)
    for at, type in enumerate(dispatch.types):
        if at in dispatch.inputs + dispatch.outputs and type.dtype and None not in type.shape:
            shape = [size or 0 for size in type.shape]
            values[at] = (rng.standard_normal(shape) * type.dtype.is_float).astype(type.dtype.numpy)
        elif at not in values and at not in dispatch.counters:
            raise TilegaugeError(f"only a run tells the sizes of {name}; fix them with --dim or --input. {why}")
    return values
