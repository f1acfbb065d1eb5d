"""Generates, compiles and profiles dispatches, and logs each thing as it happens."""

import io
import os
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Literal

import numpy as np

from tilegauge.api.dispatch_profiler.catalog import Dispatch, Operation, Selection, dispatches, operations
from tilegauge.api.dispatch_profiler.folder import (
    COMMANDS,
    IR_DUMP,
    REFERENCE,
    Module,
    read_manifest,
    source_of,
    write_manifest,
)
from tilegauge.compiler.build import Binary, Build, Failure
from tilegauge.compiler.process import Child
from tilegauge.core.cases import Case
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.machine import usable_memory_bytes
from tilegauge.core.overwrite import write_output
from tilegauge.core.units import format_bytes, format_ns
from tilegauge.frontends.problems import gather
from tilegauge.ir.program import Program
from tilegauge.ir.sizes import fixed_shape
from tilegauge.measure.rows import outcome
from tilegauge.measure.timing import until
from tilegauge.records.result import FAILED
from tilegauge.records.schema import Outcome
from tilegauge.runtime import hostlock
from tilegauge.runtime.commands import program as tool
from tilegauge.runtime.commands import run_flags
from tilegauge.targets.gpu.target import Gpu
from tilegauge.targets.target import launches_for
from tilegauge.tuning.device_rows import resource_fields
from tilegauge.tuning.session import Session

Log = Callable[[Literal["step", "detail", "warning"], str], None]
_BATCH_SIZE = 100  # on a real card; without one, so many launches of a large problem would take many minutes
_CPU_SPEED = 0.05  # roughly, as a share of a fast card's
_COPIES = 2  # of the operands, here and on the device
_PRINT_FLAG = "--mlir-print-ir-after-all"
_REFERENCES = ("lhs.npy", "rhs.npy", "expected_result.npy")


@dataclass(frozen=True)
class Options:
    """The flags that say how the steps work, under their own names."""

    generated_dir: Path = Path()
    batch_size: int | None = None
    dry_run: bool = False
    force_compile: bool = False
    print_ir: bool = False
    verify: bool = True
    benchmark: bool = True
    benchmark_repetitions: int = 5
    save_cmds: bool = False
    verbose: bool = False
    runs: bool = False  # this command will run the dispatches


class Steps:
    """The three steps. `generates` starts afresh; the others take what the last `generate` left, or the built-ins."""

    def __init__(self, session: Session, selection: Selection, options: Options, log: Log, generates: bool) -> None:
        self._session, self._selection, self._options, self._log = session, selection, options, log
        self._root = options.generated_dir / "generated"
        self.failed = False
        self._modules = list(self._plan(None if generates else read_manifest(self._root)))
        if not self._modules:
            hint = "`generate` lists them" if generates else "`generate` with the same flags lists and adds them"
            raise TilegaugeError(
                f"no dispatch for {session.settings.target} matches --dispatches and --op-kind; {hint}"
            )
        self._warn_of_lost_settings()

    def _plan(self, generated: Selection | None) -> Iterator[Module]:
        asked, refused = self._selection, defaultdict[str, list[str]](list)
        selections = [generated, asked] if generated else [asked]
        with_default, planned = any(selection.default_config for selection in selections), {}
        for operation in operations(selections):
            if all(selection.may_take(operation) for selection in selections):
                found = list(filter(selections[0].takes, dispatches(self._session, operation, with_default)))
                planned[operation] = found if any(map(asked.takes, found)) else []
                if planned[operation] and self._options.runs:
                    self._check_memory(operation)
        linked = self._linked([dispatch for found in planned.values() for dispatch in found])
        for operation, own in planned.items():
            found = [linked.get(dispatch, dispatch) for dispatch in own]
            for dispatch in filter(asked.takes, found):
                if isinstance(dispatch.build, str):
                    refused[dispatch.build].append(dispatch.name)
            members = [dispatch for dispatch in found if isinstance(dispatch.build, Build)]
            if chosen := list(filter(asked.takes, members)):
                launches = self._launches(operation.scenario.program)
                yield Module(self._root, operation, self._session.target.flags, launches, members, chosen)
        for reason, names in refused.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            self._log("warning", f"left out {names[0]}{others}: {reason}")
            for name in names[1:]:
                self._log("detail", f"left out {name}: {reason}")

    def _linked(self, found: Sequence[Dispatch]) -> dict[Dispatch, Dispatch]:
        """Returns Triton's dispatches with their PTX, which a source holds. A dry run writes no source."""
        builds = {one: one.build for one in found if isinstance(one.build, Build) and not self._options.dry_run}
        with hostlock.busy():
            linked = self._session.compiler.triton.linked(list(builds.values()), self._session.settings.timeout_s)
        outcomes = {dispatch: linked[build] for dispatch, build in builds.items()}
        return {one: replace(one, build=own if isinstance(own, Build) else own.reason) for one, own in outcomes.items()}

    def _launches(self, program: Program) -> int:
        target = self._session.target
        if self._options.batch_size:
            return self._options.batch_size
        if not isinstance(target, Gpu):
            return launches_for(program, _CPU_SPEED)
        return target.launches(program) if target.is_software else _BATCH_SIZE

    def _warn_of_lost_settings(self) -> None:
        tiled = [dispatch for module in self._modules for dispatch in module.chosen if dispatch.core]
        if not all(dispatch.is_triton for dispatch in tiled):
            lack = "IREE no longer has pipeline stages on CUDA; they stay in the names, with no effect without Triton"
            self._log("warning", lack)
        if types := sorted({dispatch.operation.problem.dtype for dispatch in tiled if dispatch.core == "simt"}):
            lack = f"IREE has no tensor-core instruction for {' or '.join(types)} on {self._session.target.name}"
            self._log("warning", f"{lack}; those tiles use plain threads, and their names end in simt_ffma")

    def generate(self) -> None:
        for module in self._modules:
            self._log("step", f"[Generating]: {module.source}")
            for dispatch in module.members:
                self._log("step", f"    {dispatch.configuration}")
            if not self._options.dry_run:
                module.write_source()
        if not self._options.dry_run:
            write_manifest(self._root, self._selection)

    def _compile_line(self, module: Module) -> str:
        """Returns the command with which IREE's own compiler would build the same module."""
        command = [tool("iree-compile", self._session.settings), *module.arguments, "-o", str(module.binaries[0])]
        return shlex.join([*command, _PRINT_FLAG] if self._options.print_ir else command)

    def _run_commands(self, module: Module, dispatch: Dispatch) -> list[str]:
        """Returns the commands with which IREE's own tools would make the same check and the same timing."""
        settings, options = self._session.settings, self._options
        call = run_flags(dispatch.name, settings, module.binaries[0])
        commands = []
        if options.verify:
            lhs, rhs, expected = (module.references / name for name in _REFERENCES)
            data = [f"--input=@{lhs}", f"--input=@{rhs}", f"--expected_output=@{expected}"]
            commands.append([tool("iree-run-module", settings), *call, *data])
        if options.benchmark:
            data = [f"--input={type.spelling}=1" for type in module.program.arguments]
            counts = [f"--batch_size={module.launches}", f"--benchmark_repetitions={options.benchmark_repetitions}"]
            commands.append([tool("iree-benchmark-module", settings), *call, *data, *counts])
        return list(map(shlex.join, commands))

    def _build_all(self, jobs: Sequence[tuple[Module, Sequence[Dispatch] | bytes]]) -> list[Binary | Failure]:
        """Compiles private copies, so that another run in the same folder cannot change a source meanwhile."""
        session, builds = self._session, []
        with session.compiler.cache.scratch() as scratch, hostlock.busy():
            for number, (module, content) in enumerate(jobs):
                text, rules = (content, ()) if isinstance(content, bytes) else source_of(content)
                write_whole(source := scratch / f"{number}.mlir", text)
                usual = session.target.launches(module.program)
                overhead_launches = 1 if usual and module.launches > 1 else usual
                builds.append(
                    Build(source, module.flags, rules, launches=module.launches, overhead_launches=overhead_launches)
                )
                if self._options.force_compile:
                    session.compiler.cache.forget(session.compiler.key(replace(builds[-1], overhead_launches=0)))
            compiled = session.compiler.compile(builds, session.settings.timeout_s)
        return [compiled[build] for build in builds]

    def compile(self) -> None:
        options, jobs = self._options, list[tuple[Module, Sequence[Dispatch] | bytes]]()
        for module in self._modules:
            self._log("step" if options.dry_run else "detail", self._compile_line(module))
            if options.dry_run:
                continue
            self._log("step", f"[Compiling]: {module.source}")
            if (edited := module.edited_source()) is None:
                module.write_source()
            else:
                self._log("warning", f"{module.source} was edited, and is compiled as it stands")
            module.remove_binaries()
            jobs.append((module, module.members if edited is None else edited))
        for (module, content), result in zip(jobs, self._build_all(jobs), strict=True):
            if isinstance(result, Failure) and not isinstance(content, bytes) and content[1:]:
                # One that fails must not take the others with it.
                alone = zip(content, self._build_all([(module, [dispatch]) for dispatch in content]), strict=True)
                module.compiled = {dispatch: binary for dispatch, binary in alone if isinstance(binary, Failure)}
                if rest := [dispatch for dispatch in content if dispatch not in module.compiled]:
                    (result,) = self._build_all([(module, rest)])
            self._keep(module, result)

    def _keep(self, module: Module, result: Binary | Failure) -> None:
        log = [self._compile_line(module)]
        if isinstance(result, Binary):
            module.write_binaries(result)
        for dispatch in module.chosen:
            if isinstance(binary := module.compiled.get(dispatch, result), Failure):
                self.failed = True
                log.append(f"# {dispatch.name}: {binary.reason}")
                self._log("warning", f"{dispatch.name} did not compile: {binary.reason}")
            else:
                kernels = tuple(own for own in binary.kernels if own.name.startswith(f"{dispatch.name}_dispatch"))
                binary = replace(binary.calling(dispatch.name), kernels=kernels)
                if kernels and self._options.verbose:  # counting registers takes a run of ptxas
                    resources = ", ".join(f"{key}={value}" for key, value in resource_fields(binary).items())
                    self._log("detail", f"{dispatch.name}: {resources}")
            module.compiled[dispatch] = binary
        if self._options.print_ir:
            compiler = self._session.compiler.toolchain.compiler
            command = [compiler, *module.arguments, "-o", os.devnull, _PRINT_FLAG, "--mlir-disable-threading"]
            dump = module.folder / f"print_ir_after_all_{module.stem}.mlir"
            with self._session.compiler.cache.scratch() as scratch, hostlock.busy():
                Child(command, self._session.settings.timeout_s, log=scratch / dump.name).wait()
                write_output(dump, IR_DUMP, read_whole(scratch / dump.name))
            self._log("step", f"[IR after each pass]: {dump}")
        if self._options.save_cmds:
            write_output(module.commands, COMMANDS, "".join(f"{line}\n" for line in log))

    def _check_memory(self, operation: Operation) -> None:
        if self._options.verify:
            gather(operation.problem, None, self._session.settings, runs=True)
        elif (needed := _COPIES * operation.scenario.program.size_bytes) > (usable := usable_memory_bytes()):
            sizes = f"about {format_bytes(needed)} of memory, and {format_bytes(usable)} is free"
            raise TilegaugeError(f"{operation.name}: timing it needs {sizes}")

    def profile(self) -> Iterator[tuple[Dispatch, Outcome]]:
        """Yields each dispatch with its outcome, as soon as its operation is done."""
        for module in self._modules:
            commands = {dispatch: self._run_commands(module, dispatch) for dispatch in module.chosen}
            for command in (command for lines in commands.values() for command in lines):
                self._log("step" if self._options.dry_run else "detail", command)
            if self._options.dry_run:
                continue
            rows = self._measure(module)
            if any(row.get("crowded") for row in rows.values()):
                self._log("warning", f"other programs kept the cores busy, so the times of {module.stem} are too long")
            self.failed |= any(row["status"] in FAILED for row in rows.values())
            if self._options.save_cmds:
                answers = {dispatch: _remark(row) for dispatch, row in rows.items()}
                lines = "".join(f"{line}\n" for d in rows for line in (*commands[d], answers[d]))
                write_output(module.commands, COMMANDS, read_whole(module.commands) + lines.encode(), adds=True)
            yield from rows.items()

    def _measure(self, module: Module) -> dict[Dispatch, Outcome]:
        session, options = self._session, self._options
        scenario, timeout_s = module.operation.scenario, session.settings.timeout_s
        if not options.verify:
            ones = tuple(np.ones(fixed_shape(type.shape), type.dtype.numpy) for type in module.program.arguments)
            scenario = replace(scenario, cases=lambda: [Case("ones", ones, None)])
        verifier, verdicts = session.executor.verifier(scenario), {}
        for dispatch in module.chosen:
            assert isinstance(dispatch.build, Build)
            build = replace(dispatch.build, flags=module.flags, launches=module.launches)
            verdicts[dispatch] = verifier.judge(build, module.compiled[dispatch], timeout_s)
        if options.verify:
            _save_references(module, verifier.cases[-1])
        timed = [dispatch for dispatch in module.chosen if verdicts[dispatch].binary and options.benchmark]
        timings = {dispatch: verifier.timing(verdicts[dispatch]) for dispatch in timed}
        verifier.race(list(timings.values()), until(0, options.benchmark_repetitions), timeout_s)
        rows = {dispatch: outcome(verdict, timings.get(dispatch)) for dispatch, verdict in verdicts.items()}
        for dispatch, timing in timings.items():
            if not timing.failure:
                rows[dispatch]["median_ns"] = median(median(burst.samples_ns) for burst in timing.bursts)
        return rows


def _remark(row: Outcome) -> str:
    time = format_ns(row["median_ns"]) if row["median_ns"] else ""
    return "# " + "; ".join(filter(None, (row["status"], row["reason"], time)))


def _save_references(module: Module, case: Case) -> None:
    """Writes the inputs and the answer for IREE's own tools. We never read them back, so none can be stale."""
    assert case.expected
    expected = case.expected[0].values.astype(module.program.results[0].dtype.numpy)
    for name, array in zip(_REFERENCES, (*case.inputs, expected), strict=True):
        np.save(content := io.BytesIO(), array)
        write_output(make_folder(module.references) / name, REFERENCE, content.getvalue())
