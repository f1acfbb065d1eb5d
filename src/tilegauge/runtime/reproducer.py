"""A fault as a folder that needs only IREE: the source, the flags, the data, a script that shows it, and a report."""

import math
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Literal

import numpy as np

from tilegauge.compiler.build import Build
from tilegauge.compiler.flag_files import with_absolute_paths
from tilegauge.compiler.recipe import FLAGS_FILE, MODULE, SOURCES, write_recipe
from tilegauge.core.cases import Array, Case, Expected
from tilegauge.core.digest import content_digest
from tilegauge.core.files import copy_whole, make_folder, write_whole
from tilegauge.core.flags import flags_text
from tilegauge.core.settings import Settings
from tilegauge.core.units import printable
from tilegauge.ir.types import dtype_of
from tilegauge.runtime.backend import ParameterFile
from tilegauge.runtime.commands import input_flags, program, run_flags, save_script, saved_value

ISSUE_FILE, LOG_FILE = "issue.md", "compile.log"
_SOURCE_A, _FLAGS_A, _MODULE_A = "source_a.mlir", "flags_a.txt", "a.vmfb"
_VALUES = ("input[0-9]*.bin", "a_input[0-9]*.bin", "expected[0-9]*.bin", "actual[0-9]*.bin")
_LISTINGS = (LOG_FILE, "config.diff", "assembly.diff", "kernel.s")
BUILT_FILES = (MODULE, _MODULE_A)  # by the script
FILES = (
    SOURCES[0],
    _SOURCE_A,
    FLAGS_FILE,
    _FLAGS_A,
    "run.sh",
    ISSUE_FILE,
    "file_*",
    *_VALUES,
    *_LISTINGS,
    *BUILT_FILES,
)

_TITLES = {
    "compile_failed": "The compile fails",
    "timed_out": "IREE hangs",
    "crashed": "The module crashes",
    "wrong": "The answer is wrong",
    "slower": "The module got slower",
}
_SHOWN_LINES, _SHOWN_WIDTH = 40, 400  # of a file that the report quotes
_WHOLE_SOURCE_BYTES, _SHOWN_VALUES = 20_000, 32
_IREE_RTOL = 1e-5  # that iree-run-module adds to its bound; not every release has the flag that sets it
# Reads lines of iree-benchmark-module's CSV that start with a side's letter, and compares the best time of each.
_COMPARE_TIMES = """awk -F, -v ratio={ratio:.3f} -v loss={loss_us:.0f} '
  !($1 in us) || $4 + 0 < us[$1] {{ us[$1] = $4 + 0 }}
  END {{
    if (!us["A"] || !us["B"]) exit 2
    printf "A %.1f us, B %.1f us. B may take %s times as long, or %s us longer.\\n", us["A"], us["B"], ratio, loss
    exit (us["B"] > ratio * us["A"] && us["B"] > us["A"] + loss)
  }}'"""
_SHARE_OF_LOSS = 0.2  # that a faster machine must still show
_WAKE_UP_NS = 100_000  # that the runtime's threads may add to each call of IREE's benchmark


@dataclass(frozen=True)
class Fault:
    """What goes wrong with a build."""

    kind: Literal["compile_failed", "timed_out", "crashed", "wrong", "slower"]
    reason: str
    case: Case | None = None  # the call that shows it, with its answer if it is wrong; None if the compile fails
    outputs: Sequence[Array] = ()  # that are wrong
    log: str = ""  # of the compiler
    symptom: str = ""  # equal for two programs that fail in the same way
    ratio: float = 1.0  # B's time over A's
    a_ns: float = 0.0  # 0 if only the ratio is known
    case_a: Case | None = None  # the call that A was timed on, which may take other types

    @property
    def loss_ns(self) -> float:
        return self.a_ns * (self.ratio - 1)


@dataclass(frozen=True)
class BuildSetup:
    """A build, and the IREE that compiles and runs it."""

    build: Build
    settings: Settings  # its `bin_dir` holds IREE's programs, unless they are on the path
    versions: str = ""  # for the report


@dataclass(frozen=True)
class Reproducer:
    fault: Fault
    b: BuildSetup  # which has the fault
    a: BuildSetup | None = None  # which has not
    parameters: Sequence[ParameterFile] = ()
    user_data: Sequence[str] = ()  # the weights and inputs of the user's that it holds
    notes: Sequence[str] = ()  # paragraphs of the report
    listings: Mapping[str, str] = field(default_factory=dict)  # diffs and assembly, by their files' names

    def write(self, folder: Path) -> None:
        compile_b = _write_build(self.b.build, make_folder(folder))
        compile_a = self.a and _write_build(self.a.build, folder, self.b.build)
        commands = self._commands(folder, compile_b, compile_a or [])
        # A variable chooses another build of IREE, and the programs that a folder lacks are found on the path.
        sides = {"a": self.a, "b": self.b} if self.fault.kind == "slower" else {"b": self.b}
        setups = [line for letter, side in sides.items() if side for line in _setup(letter, side.settings)]
        save_script(folder, self.fault.reason, [*setups, *commands])
        texts = {**self.listings, LOG_FILE: self.fault.log}
        for name, text in texts.items():
            if text:
                write_whole(folder / name, text)
        write_whole(folder / ISSUE_FILE, self._issue(folder, commands))

    def _commands(self, folder: Path, compile_b: Sequence[str], compile_a: Sequence[str]) -> list[str]:
        fault, settings = self.fault, self.b.settings
        limit = ["timeout", f"{settings.timeout_s:g}"] if fault.kind == "timed_out" else []
        build_b = shlex.join(["b", *limit, _name("iree-compile", settings), *compile_b])
        if not fault.case:
            return [build_b]
        weights = self._saved_parameters(folder)
        call_b = [*run_flags(self.b.build.function, settings), *weights, *input_flags(folder, fault.case)]
        if fault.kind != "slower":
            return [build_b, shlex.join(["b", *limit, "iree-run-module", *call_b, *_checks(folder, fault)])]
        assert self.a
        case_a = fault.case_a or fault.case
        is_alike = all(a.dtype == b.dtype for a, b in zip(case_a.inputs, fault.case.inputs, strict=True))
        inputs_a = input_flags(folder, case_a, "input" if is_alike else "a_input")
        call_a = [*run_flags(self.a.build.function, self.a.settings, _MODULE_A), *weights, *inputs_a]
        timed = ["--time_unit=us", "--benchmark_format=csv", "--benchmark_min_time=0.1s"]
        return [
            shlex.join(["a", _name("iree-compile", self.a.settings), *compile_a]),
            build_b,
            "for round in 1 2 3 4 5; do",
            f"  a iree-benchmark-module {shlex.join([*call_a, *timed])} 2>&1 | sed -n 's/^\"BM_/A,/p'",
            f"  b iree-benchmark-module {shlex.join([*call_b, *timed])} 2>&1 | sed -n 's/^\"BM_/B,/p'",
            f"done | {_comparison(fault)}",
        ]

    def _saved_parameters(self, folder: Path) -> list[str]:
        flags = []
        for scope, path in self.parameters:
            name = _copied(path, folder)
            flags.append(f"--parameters={scope}={name}" if scope else f"--parameters={name}")
        return flags

    def _issue(self, folder: Path, commands: Sequence[str]) -> str:
        fault = self.fault
        sides = {"B, with the fault": (self.b, FLAGS_FILE), "A, without it": (self.a, _FLAGS_A)}
        parts = [f"# {_TITLES[fault.kind]}", _fenced(printable(fault.reason)), *self.notes]
        for title, (side, flags) in sides.items():
            if side:
                parts += [f"## {title if self.a else 'Build'}", side.versions, *_quoted(folder / flags)]
        has_two_builds = self.a and fault.kind == "slower" and self.a.settings.bin_dir != self.b.settings.bin_dir
        steps = "\n".join(commands)
        for letter in "ab":
            folder_of_programs = f"$IREE_{letter.upper()}/" if has_two_builds else ""
            steps = re.sub(rf"^( *){letter} ", rf"\1{folder_of_programs}", steps, flags=re.MULTILINE)
        for name, array in _arrays(fault).items():
            if array.size <= _SHOWN_VALUES and array.dtype.kind in "fiu":  # so that the report needs no attachment
                values = ",".join(map(str, array.flat))
                steps = re.sub(rf"=@{name}\.bin\b", f"={values}", steps)
        given = ", with the folders of each side's programs in `IREE_A` and `IREE_B`," if has_two_builds else ""
        parts += ["## Steps", f"`sh run.sh`{given} fails while the fault is there. It runs:", _fenced(steps, "sh")]
        for pattern in ("source*.mlir", "file*.mlir", LOG_FILE, "config.diff", "assembly.diff"):
            parts += [part for path in sorted(folder.glob(pattern)) for part in _quoted(path)]
        holds = f"**This folder holds {' and '.join(self.user_data)}.**"
        parts += ["## Data", holds if self.user_data else "This folder holds no weights or inputs of the original."]
        return "\n\n".join(filter(None, parts)).replace(f"{Path.home()}{os.sep}", "~/") + "\n"


def _comparison(fault: Fault) -> str:
    """Returns the command that fails part of the way to the slowdown, so that noise neither hides nor feigns it."""
    ratio = 1 + fault.loss_ns / (fault.a_ns + _WAKE_UP_NS) if fault.a_ns else fault.ratio
    return _COMPARE_TIMES.format(ratio=math.sqrt(ratio), loss_us=_SHARE_OF_LOSS * fault.loss_ns / 1000)


def _arrays(fault: Fault) -> dict[str, Array]:
    """Returns the inputs and the answers, by their files' names."""
    inputs, answers = (fault.case.inputs, fault.case.expected or ()) if fault.case else ((), ())
    arrays = {f"input{at}": array for at, array in enumerate(inputs)}
    for at, (expected, output) in enumerate(zip(answers, fault.outputs, strict=False)):
        arrays[f"expected{at}"] = expected.values.astype(output.dtype)
    return arrays


def _name(name: str, settings: Settings) -> str:
    return Path(program(name, settings)).name


def _setup(letter: str, settings: Settings) -> list[str]:
    """Returns the shell function that runs one of a side's programs."""
    variable = f"IREE_{letter.upper()}"
    default = [f'[ -n "${variable}" ] || {variable}={shlex.quote(str(settings.bin_dir))}'] if settings.bin_dir else []
    return [*default, f'{letter}() {{ PATH="${{{variable}:+${variable}:}}$PATH" "$@"; }}']


def _write_build(build: Build, folder: Path, beside: Build | None = None) -> list[str]:
    """Writes a build's files, and returns the compiler's arguments. A's files lie `beside` those of B."""
    if isinstance(build.source, Path) or build.rules or build.rewrites:
        return write_recipe(build, folder)
    flags, module = (_FLAGS_A, _MODULE_A) if beside else (FLAGS_FILE, MODULE)
    source = _SOURCE_A if beside and beside.source != build.source else SOURCES[0]
    write_whole(folder / source, build.source)
    write_whole(folder / flags, flags_text(_with_own_files(flag, folder) for flag in build.all_flags))
    return [f"@{flags}", source, "-o", module]


def _with_own_files(flag: str, folder: Path) -> str:
    """Copies the files that a flag names, such as a tuning spec, and returns the flag that names the copies."""

    def in_folder(found: re.Match[str]) -> str:
        is_data = os.path.isfile(found[0]) and not os.access(found[0], os.X_OK)  # a linker stays where it is
        return _copied(Path(found[0]), folder) if is_data else found[0]

    return re.sub(r"(?<=[=,])/[^=,@{}]+", in_folder, with_absolute_paths(flag))


def _copied(path: Path, folder: Path) -> str:
    """Returns the name of a file's copy, which tells nothing of its own."""
    name = f"file_{content_digest(path)[:6]}{path.suffix}"
    copy_whole(path, folder / name)
    return name


def _checks(folder: Path, fault: Fault) -> list[str]:
    """Saves the outputs and their answers, and returns the flags that hold the one to the other."""
    assert fault.case
    flags, bounds, is_fine = [], dict[str, list[tuple[float, float]]](), False
    for at, (output, expected) in enumerate(zip(fault.outputs, fault.case.expected or (), strict=False)):
        saved_value(folder, f"actual{at}", output)
        flags.append(f"--expected_output={saved_value(folder, f'expected{at}', expected.values.astype(output.dtype))}")
        if dtype_of(output).name in ("f16", "bf16", "f32", "f64"):
            widest, error = _bounds(output, expected)
            bounds.setdefault(dtype_of(output).name, []).append((widest, error))
            is_fine |= bool(0 < error < 2 * _IREE_RTOL * np.abs(np.nan_to_num(output.astype(float))).max(initial=0))
    for name, own in bounds.items():
        # IREE has one bound for all values of a type. The widest of ours might hide an error in a small value.
        widest, error = (max(column) for column in zip(*own, strict=True))
        flags.append(f"--expected_{name}_threshold={min(widest, error / 2 or widest):.3g}")
    return [*flags, "--expected_rtol=0"] if is_fine else flags


def _bounds(output: Array, expected: Expected) -> tuple[float, float]:
    """Returns the widest bound of any value, and the largest error that is past its own bound."""
    widest = float(np.max(expected.tolerance, initial=0, where=np.isfinite(expected.tolerance)))
    if output.shape != expected.values.shape:
        return widest, 0
    with np.errstate(all="ignore"):
        errors = np.abs(output.astype(float) - expected.values.astype(float))
    return widest, float(np.max(errors, initial=0, where=errors > expected.tolerance))


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _quoted(path: Path) -> list[str]:
    """Returns the paragraphs that show a file, or its start. There are none for a file that is absent."""
    if not path.is_file():
        return []
    if path.suffix == ".mlir" and path.stat().st_size <= _WHOLE_SOURCE_BYTES:
        return [f"`{path.name}`:", _fenced(path.read_text(errors="replace").rstrip("\n"), "mlir")]
    with path.open(errors="replace") as stream:
        lines = [line.rstrip("\n") for line in islice(stream, _SHOWN_LINES + 1)]
    shown = [line[:_SHOWN_WIDTH] for line in lines[:_SHOWN_LINES]]
    if path.name == LOG_FILE:  # what follows is the op at fault, which may be a whole executable
        shown = list(takewhile(lambda line: "see current operation" not in line, shown))
    title = f"`{path.name}`:" if shown == lines else f"The start of `{path.name}`:"
    return [title, _fenced("\n".join(shown), {".mlir": "mlir", ".diff": "diff"}.get(path.suffix, ""))]
