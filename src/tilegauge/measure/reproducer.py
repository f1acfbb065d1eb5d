"""Keeps what shows a wrong or crashing kernel with IREE's own tools."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegauge.compiler.build import Build
from tilegauge.compiler.recipe import write_recipe
from tilegauge.core.cases import Array, Case
from tilegauge.core.files import write_whole
from tilegauge.core.settings import Settings
from tilegauge.ir.types import dtype_of
from tilegauge.runtime.commands import input_flags, program, run_flags, saved_value


def write_reproducer(
    folder: Path, build: Build, case: Case, outputs: Sequence[Array], reason: str, settings: Settings
) -> None:
    """`outputs` is what the kernel gave: nothing, if it crashed."""
    compile_arguments = write_recipe(build, folder)
    flags = run_flags(build.function, settings) + input_flags(folder, case)
    for index, (output, expected) in enumerate(zip(outputs, case.expected or (), strict=False)):
        saved_value(folder, f"actual{index}", output)
        flags.append(
            f"--expected_output={saved_value(folder, f'expected{index}', expected.values.astype(output.dtype))}"
        )
        if dtype_of(output).is_float:
            flags.append(f"--expected_{dtype_of(output)}_threshold={float(np.max(expected.tolerance, initial=0)):.3g}")
    steps = {"iree-compile": compile_arguments, "iree-run-module": flags}
    commands = [shlex.join([program(name, settings), *arguments]) for name, arguments in steps.items()]
    write_whole(
        folder / "run.sh", "\n".join(["#!/bin/sh", f"# {reason}", "set -e", 'cd "$(dirname "$0")"', *commands, ""])
    )
    (folder / "run.sh").chmod(0o755)
