"""Writes the best candidate as a reproducer's folder, and describes it in a row."""

import difflib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from tilegauge.api.reducing.first_fault import Found
from tilegauge.api.reducing.privacy import holds_own_weights, random_inputs, with_random_weights
from tilegauge.api.reducing.reduction import Reduction
from tilegauge.api.reducing.steps import is_editable
from tilegauge.api.reducing.trials import Builder, Candidate, Job, Trials
from tilegauge.causes.module_code import read_code
from tilegauge.compiler.build import Build
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.ir.editing.bypass import count_ops
from tilegauge.ir.editing.entry import entry_of, inner_ops, plain_text
from tilegauge.ir.editing.weights import reads_parameters
from tilegauge.ir.ops import WITHOUT_WEIGHTS, parse
from tilegauge.ir.reading.origins import source_names
from tilegauge.records.schema import ReduceRow, untimed
from tilegauge.runtime.reproducer import BuildSetup, Reproducer
from tilegauge.targets.cpu.cross_flags import CPU_FLAG

_SHARED_OPS = ("tensor.dim", "tensor.empty", "linalg.fill")  # which have the location of the first node to need them
# In the IR of any release: a dispatch's name, and the attributes that hold its pipeline and its tiles.
_CONFIGURATION = re.compile(r"func\.func @[^(]+|#iree_\w+\.(?:translation_info|lowering_config)<(?:[^<>]|<[^<>]*>)*>")


def make_fit_to_share(reduction: Reduction) -> None:
    """Takes out the user's values and names, and says which CPU `host` is, as far as the fault allows.

    That is mostly one more compile, since the program may still be large.
    """
    best, cpu = reduction.best, reduction.trials.b.session.target.name
    takes_other_values = is_editable(best) and not reduction.has_fixed_answer
    named = {f"{CPU_FLAG}=host": f"{CPU_FLAG}={cpu}"}

    def candidates() -> Iterator[Candidate]:
        for spellings in (named, {}):
            b, a = (tuple(spellings.get(flag, flag) for flag in flags) for flags in (best.flags, best.flags_a))
            for candidate in chain(with_random_weights(best) if takes_other_values else (), [best]):
                yield without_locations(replace(candidate, flags=b, flags_a=a))

    reduction.take_any_slowdown()
    any(map(reduction.attempt, candidates()))
    if takes_other_values:
        random_inputs(reduction)


def without_locations(candidate: Candidate) -> Candidate:
    if not is_editable(candidate):
        return candidate
    return replace(
        candidate, source=plain_text(candidate.source), source_a=candidate.source_a and plain_text(candidate.source_a)
    )


def _listings(trials: Trials, job: Job) -> dict[str, str]:
    """Returns a build's IR with its tiles, and its kernels' own assembly. Each is empty if the compile fails sooner."""
    stopped = replace(job, flags=(*job.flags, "--compile-to=executable-configurations", *WITHOUT_WEIGHTS))
    configured, module = trials.compile(stopped, job)
    kernels = read_code(module).values() if isinstance(module, Path) else ()
    text = read_whole(configured).decode(errors="replace") if isinstance(configured, Path) else ""
    # A diff then starts with the tiles.
    summary = "".join(f"// {line}\n" for line in dict.fromkeys(_CONFIGURATION.findall(text)))
    return {
        "config": summary + text,
        "assembly": "".join(kernel.assembly() for kernel in kernels),
    }


def _diff(a: str, b: str) -> str:
    return "".join(difflib.unified_diff(a.splitlines(True), b.splitlines(True), "A", "B", n=1)) if a and b else ""


def listings(trials: Trials, candidate: Candidate) -> tuple[dict[str, str], list[str]]:
    """Returns the files that show B's code and how it differs from A's, and B's dispatches as they are called."""
    b = _listings(trials, trials.job_b(candidate))
    files = {"kernel.s": b["assembly"]}
    if trials.a:
        a = _listings(trials, trials.job_a(candidate))
        files |= {f"{name}.diff": _diff(a[name], b[name]) for name in b}
    return files, re.findall(r'stream\.cmd\.dispatch \S*::@"?([^\s"(\[]+)', b["config"])


def _build_setup(builder: Builder, source: str, function: str, flags: Sequence[str], runs: bool) -> BuildSetup:
    machine, settings = builder.session.machine, builder.settings
    facts = [f"iree-compile {builder.toolchain.version}"]
    with suppress(TilegaugeError):
        if runs:
            runtime = builder.runner.describe()
            if not settings.tools:
                facts.append(f"runtime {runtime['version']}")
            facts.append(runtime["device"].partition("\n")[0] or f"{settings.driver} with {settings.threads} threads")
    facts += [machine.get("cpu", ""), machine.get("system", "")]
    return BuildSetup(Build(source, tuple(flags), function=function), settings, ", ".join(filter(None, facts)))


def user_data(candidate: Candidate) -> list[str]:
    """Returns what of the user's a folder with this candidate holds."""
    if not is_editable(candidate):
        return ["the whole source, with any weights"]
    data = ["weights of the original"] if holds_own_weights(candidate) else []
    if any(flag.startswith("--iree-parameter-import=") for flag in (*candidate.flags, *candidate.flags_a)):
        data.append("the parameters that its flags import")
    if candidate.case and candidate.own_inputs:
        data.append("inputs that are the original's, or were computed from its weights or inputs")
    return data


def reproducer_of(reduction: Reduction, best: Candidate, files: dict[str, str], notes: Sequence[str]) -> Reproducer:
    trials, fault = reduction.trials, reduction.fault
    b, a = _build_setup(trials.b, best.source, best.function, best.flags, bool(fault.case)), None
    if trials.a:
        job = trials.job_a(best)
        a = _build_setup(trials.a, job.source, best.function, job.flags, bool(fault.case))
    parameters = trials.parameters if fault.case and (not is_editable(best) or reads_parameters(best.source)) else ()
    return Reproducer(fault, b, a, parameters, user_data(best), notes, files)


def row_of(
    name: str, first: Found, located: Candidate, reproducer: Reproducer, dispatches: Sequence[str], compiles: int
) -> ReduceRow:
    """`located` is the reproducer's program while it still has its locations."""
    fault = reproducer.fault
    verdict = untimed("ok" if fault.kind == "slower" else fault.kind, fault.reason)
    row: ReduceRow = {"name": name, **verdict, "compiles": compiles}
    row["fault"], row["user_data"] = fault.kind, list(reproducer.user_data)
    row["lines"] = len(str(reproducer.b.build.source).splitlines())
    if is_editable(located) and (function := entry_of(parse(located.source), located.function)):
        ops = inner_ops(function)
        row["ops"], row["base_ops"] = len(ops), count_ops(first.candidate.source, first.candidate.function)
        working = (op for op in ops if op.operands and op.name not in _SHARED_OPS)
        row["nodes"] = list(dict.fromkeys(node for op in working for node in source_names(op.places, first.nodes)))
    if dispatches:
        row["dispatch_count"] = len(dispatches)
    if len(set(dispatches)) == 1:
        row["dispatch"] = dispatches[0]
    if fault.kind == "slower":
        row["ratio"] = fault.ratio
        if fault.a_ns:
            row["base_median_ns"], row["median_ns"] = fault.a_ns, fault.a_ns * fault.ratio
    return row
