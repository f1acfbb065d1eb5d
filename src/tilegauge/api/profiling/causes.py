"""Adds causes to the kernels of a profile or of a benchmark. Nothing that goes wrong in finding them fails the run."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.api.model_file import CompiledModel
from tilegauge.api.profiling.subject import Subject
from tilegauge.causes.callees import name_callees
from tilegauge.causes.kernel_causes import Conditions, call_causes, explained
from tilegauge.causes.module_code import KernelCode, read_code, read_gpu_code
from tilegauge.causes.sampler import CannotSample, Samples, SamplingPlan, sample
from tilegauge.compiler.build import Binary, Build
from tilegauge.compiler.gpu_code import dump_flags
from tilegauge.compiler.install import find_toolchain
from tilegauge.compiler.process import run
from tilegauge.compiler.recipe import write_recipe
from tilegauge.core.kernel_names import matching_kernels
from tilegauge.core.machine import cpu_info
from tilegauge.core.settings import Settings
from tilegauge.core.units import few
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.ops import UnreadableIr
from tilegauge.measure.executor import LocalExecutor
from tilegauge.measure.kernel_facts import add_schedules
from tilegauge.measure.rows import dispatch_row, dispatch_rows
from tilegauge.records.causes import KernelCauses, RowCauses
from tilegauge.records.schema import BenchRow, DispatchRow, ProfileRow, time_ns
from tilegauge.runtime import hostlock
from tilegauge.runtime.board import is_remote
from tilegauge.runtime.commands import input_flags, module_flags
from tilegauge.runtime.recording import calls_to_record
from tilegauge.targets.cpu.target import Cpu
from tilegauge.tuning.session import Session

_MOST_OF_THE_TIME, _LEAST_SHARE, _MOST_KERNELS = 0.9, 0.01, 16
# Samples of each kernel, and the seconds in which to take them: in any profile, and for a kernel that was asked for.
_SAMPLES, _SAMPLING_S = 400, 1.0
_DEEP_SAMPLES, _DEEP_SAMPLING_S = 3000, 4.0
_FROM_ASSEMBLY = "The causes are read from the assembly, since {}."
_UNREADABLE = "There are no causes, since only code for x86-64 and AArch64, PTX and AMD's ISA can be read."


def chosen_kernels(module: CompiledModel, nodes: Collection[str] | None, pattern: str | None) -> list[str]:
    """Returns the kernels that the pattern names, if there is one. Raises TilegaugeError if it names none."""
    if pattern is None:
        return []
    if module.binary:
        return matching_kernels({name: one.nodes for name, one in module.binary.origins(nodes, None).items()}, pattern)
    return matching_kernels(dict.fromkeys(read_code(module.path), ()), pattern)


def foreign_architecture(module: Path, system: str) -> str | None:
    """Returns the architecture of a module's kernels, unless a machine of that `system` has it too."""
    with suppress(Exception):  # the runtime says best what is wrong with a damaged module
        architectures = {code.library.architecture for code in read_code(module).values() if code.library}
        if system.rpartition(" ")[2].replace("arm64", "aarch64") not in architectures:
            return next(iter(architectures), None)
    return None


def add_causes(row: ProfileRow | BenchRow, subject: Subject, chosen: Collection[str] = ()) -> None:
    """Examines the row's kernels that make most of the time, and lists the hot loop of the slowest of `chosen`."""
    kernels, runtime, module = row.get("kernels", []), subject.runner.runtime, subject.module
    deep = next((kernel for kernel in kernels if kernel["name"] in chosen), None)
    is_local, is_calm = runtime.driver.startswith("local"), not (row.get("crowded") or row.get("dropped_records"))
    dropped = row.get("dropped_records", 0) / calls_to_record(time_ns(row))
    row["causes"] = call_causes(min(row["samples_ns"]), kernels, dropped) if is_local else []
    if chosen and not deep:
        row["causes_reason"] = f"The recorded calls do not reach {few(list(chosen))}."
    subject.report("looking for causes", 0.92)
    with _never_failing(row):
        is_asked = bool(chosen) or "config" in row
        code = _code_of(module, subject.settings) if is_asked else read_code(module.path)
        if not code and (is_asked or is_local):
            row["causes_reason"] = _UNREADABLE
        hottest = [kernel for kernel in _hottest(kernels, time_ns(row), deep) if kernel["name"] in code]
        if not hottest:
            return
        examined, samples = [code[kernel["name"]] for kernel in hottest], dict[str, Samples]()
        try:
            samples = _sampled(subject, examined, time_ns(row), deep["name"] if deep else None)
        except CannotSample as error:
            row["causes_reason"] = _FROM_ASSEMBLY.format(error)
        files = [module.path, *(file.path for file in subject.callee.parameters)]
        conditions = replace(
            _conditions(module, examined, runs_here=is_local and not is_remote(runtime.python)),
            workers=runtime.threads if runtime.driver.startswith("local-task") else 1,
            is_calm=is_calm,
            data_bytes=sum(file.stat().st_size for file in files) + sum(x.nbytes for x in subject.cases[-1].inputs),
        )
        for kernel, own in zip(hottest, examined, strict=True):
            explain = partial(explained, kernel, own, samples.get(own.name), conditions, lists_loop=kernel is deep)
            kernel.update(_with_callees(explain, own, module, subject.settings))


def add_assembly_causes(
    row: ProfileRow | BenchRow,
    module: CompiledModel,
    settings: Settings,
    why: str,
    nodes: Collection[str] | None = None,
    chosen: Collection[str] = (),
) -> None:
    """Lists the kernels of a module that is not run, for the reason `why`, with the most work first."""
    row["kernels"], row["causes"], row["causes_reason"] = [], [], _FROM_ASSEMBLY.format(why)
    with _never_failing(row):
        code = _code_of(module, settings)
        if not code:
            row["causes_reason"] = _UNREADABLE
        origins = module.binary.origins(nodes, None) if module.binary else {}
        kernels = row["kernels"] = [dispatch_row(name, origins.get(name)) for name in code]
        kernels.sort(key=lambda kernel: (kernel.get("flops") or 0, kernel.get("bytes") or 0), reverse=True)
        deep = next((kernel for kernel in kernels if kernel["name"] in chosen), None)
        examined = [kernel for at, kernel in enumerate(kernels) if at < _MOST_KERNELS or not origins or kernel is deep]
        conditions = _conditions(module, [code[kernel["name"]] for kernel in examined], runs_here=False)
        for kernel in examined:
            own = code[kernel["name"]]
            explain = partial(explained, kernel, own, None, conditions, lists_loop=kernel is deep)
            kernel.update(_with_callees(explain, own, module, settings))
        if deep:
            add_schedules([deep], module.binary)
            deep["remedies"], deep["remedies_reason"] = [], f"A remedy has to be timed, and {why}."


def add_bench_causes(row: BenchRow, session: Session, scenario: Scenario, build: Build) -> None:
    """Lists the kernels of a configuration that has compiled, each with its causes."""
    with _never_failing(row):
        # In a module of its own, its kernels have their usual names, and their work is known.
        build = replace(build, alone=True, launches=1, overhead_launches=0)
        if not isinstance(binary := session.compile(build), Binary):
            return
        module, settings = CompiledModel(binary.path, binary, target=session.target, build=build), session.settings
        if not (time_ns(row) and settings.on_cpu and isinstance(session.executor, LocalExecutor)):
            why = "it ran on another device or machine" if time_ns(row) else "it was not timed"
            add_assembly_causes(row, module, settings, why, scenario.nodes)
            return
        runner, callee, cases = session.executor.runner, scenario.callee(binary), scenario.timed(scenario.cases())
        recording = runner.profile(callee, cases, calls_to_record(time_ns(row)), settings.timeout_s)
        row["kernels"] = dispatch_rows(recording.dispatches, binary.origins(scenario.nodes, scenario.usage))
        add_causes(row, Subject(settings, runner, module, scenario, callee, cases, lambda activity, done: None))


@contextmanager
def _never_failing(row: RowCauses) -> Iterator[None]:
    """A module may hold any code at all, and its times stand without their causes."""
    try:
        yield
    except Exception as error:
        row["causes_reason"] = f"Looking for causes failed ({type(error).__name__}: {error})."


def _with_callees(
    explain: Callable[[], KernelCauses], code: KernelCode, module: CompiledModel, settings: Settings
) -> KernelCauses:
    """Naming the functions that a kernel calls takes a compile, so it is done only where calls are a cause."""
    found = explain()
    is_of_calls = any(cause["kind"] == "library_calls" for cause in found.get("causes", ()))
    is_named = all(code.callee_name(one.target) for one in code.instructions if one.work == "call" and one.target)
    if is_named or not (is_of_calls and module.binary):
        return found
    compiler = [find_toolchain(settings.bin_dir).compiler, *(module.build.flags if module.build else ())]
    with suppress(UnreadableIr), hostlock.busy():
        name_callees(code, module.binary.ir("executable-configurations"), compiler)
    return explain()


def _hottest(kernels: Sequence[DispatchRow], call_ns: float, deep: DispatchRow | None) -> list[DispatchRow]:
    """Returns `deep`, and the kernels that make most of the time. `kernels` has the slowest first."""
    hottest, covered = [], 0.0
    for at, kernel in enumerate(kernels):
        is_large = kernel.get("total_ns", 0) > _LEAST_SHARE * call_ns
        if (is_large and at < _MOST_KERNELS and covered < _MOST_OF_THE_TIME) or kernel is deep:
            hottest.append(kernel)
        covered += kernel.get("share", 0)
    return hottest


def _code_of(module: CompiledModel, settings: Settings) -> Mapping[str, KernelCode]:
    """A module holds AMD's code only in binary, so its assembly takes another compile."""
    if not (module.build and settings.target == "rocm"):
        return read_code(module.path)
    with TemporaryDirectory() as scratch, hostlock.busy():
        arguments = [*write_recipe(module.build, Path(scratch), link=True), *dump_flags(module.build, Path(scratch))]
        run([find_toolchain(settings.bin_dir).compiler, *arguments], settings.timeout_s, Path(scratch))
        return read_gpu_code("\n".join(path.read_text() for path in Path(scratch).glob("*.rocmasm")))


def _sampled(subject: Subject, kernels: Sequence[KernelCode], call_ns: float, deep: str | None) -> dict[str, Samples]:
    """Samples IREE's benchmark program, in a run that gives no times."""
    runtime, timeout_s = subject.runner.runtime, subject.settings.timeout_s
    if runtime.is_gpu or is_remote(runtime.python):
        raise CannotSample("the kernels run on a GPU" if runtime.is_gpu else "the kernels run on another machine")
    enough = {kernel.name: _DEEP_SAMPLES if kernel.name == deep else _SAMPLES for kernel in kernels}
    duration_s = max(_DEEP_SAMPLING_S if deep else _SAMPLING_S, 1.5 * call_ns / 1e9)  # each kernel needs its turn
    facts = subject.runner.describe()
    with TemporaryDirectory() as scratch, hostlock.alone():
        command = [str(Path(facts["tools"], "iree-benchmark-module")), *module_flags(subject.callee, runtime)]
        command += [*input_flags(Path(scratch), subject.cases[-1]), *facts["flags"]]
        command.append(f"--benchmark_min_time={duration_s}s")
        return sample(command, Path(scratch), kernels, SamplingPlan(enough, duration_s, duration_s + timeout_s))


def _conditions(module: CompiledModel, kernels: Sequence[KernelCode], runs_here: bool) -> Conditions:
    """A bare module does not say what CPU it is for, so its instructions must. Without AVX, it is for any."""
    target = module.target if isinstance(module.target, Cpu) else None
    cpu = "native" if runs_here else (target.name if target else None)
    if not any(kernel.library and kernel.library.architecture == "x86_64" for kernel in kernels):
        return Conditions(16, cpu)
    features: Collection[str]
    if target:
        features = target.features
    else:
        texts = [one.text for kernel in kernels for one in kernel.instructions if one.text.startswith("v")]
        features = ["avx512f"] if any("zmm" in text for text in texts) else ["avx"] if texts else []
    if runs_here and not {"avx", "avx512f"}.intersection(features):
        features = cpu_info().split()
    return Conditions(64 if "avx512f" in features else 32 if "avx" in features else 16, cpu)
