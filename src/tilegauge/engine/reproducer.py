"""Keeps what shows a wrong or crashing kernel with IREE's own tools."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tilegauge.core.build import Build
from tilegauge.core.dtypes import TensorType, dtype_of
from tilegauge.core.files import write_whole
from tilegauge.core.problem import Array, Case
from tilegauge.core.settings import Settings
from tilegauge.toolchain.recipe import MODULE, write_recipe


def run_flags(function: str, settings: Settings) -> list[str]:
    """For iree-run-module and iree-benchmark-module, in a recipe's folder."""
    threads = [f"--task_topology_group_count={settings.threads}"] * (settings.target == "cpu")
    return [f"--module={MODULE}", f"--device={settings.driver}", *threads, f"--function={function}"]


def program(name: str, settings: Settings) -> str:
    """One of IREE's, as a shell finds it."""
    name = "torq-compile" if (name, settings.target) == ("iree-compile", "torq") else name
    return str(settings.bin_dir / name) if settings.bin_dir else name


def _saved(folder: Path, name: str, array: Array) -> str:
    # Raw files, because IREE reads no bf16 from a .npy file.
    write_whole(folder / f"{name}.bin", array.tobytes())
    return f"{TensorType(array.shape, dtype_of(array)).spelling}=@{name}.bin"


def input_flags(folder: Path, case: Case) -> list[str]:
    """Saves the inputs in `folder`, where the tool must then run."""
    return [
        f"--input={array.item() if index in case.scalars else _saved(folder, f'input{index}', array)}"
        for index, array in enumerate(case.inputs)
    ]


def write_reproducer(
    folder: Path, build: Build, case: Case, outputs: Sequence[Array], reason: str, settings: Settings
) -> None:
    """`outputs` is what the kernel gave: nothing, if it crashed."""
    compile_arguments = write_recipe(build, folder)
    flags = run_flags(build.function, settings) + input_flags(folder, case)
    for index, (output, expected) in enumerate(zip(outputs, case.expected or (), strict=False)):
        _saved(folder, f"actual{index}", output)
        flags.append(f"--expected_output={_saved(folder, f'expected{index}', expected.values.astype(output.dtype))}")
        if dtype_of(output).is_float:
            flags.append(f"--expected_{dtype_of(output)}_threshold={float(np.max(expected.tolerance, initial=0)):.3g}")
    steps = {"iree-compile": compile_arguments, "iree-run-module": flags}
    commands = [shlex.join([program(name, settings), *arguments]) for name, arguments in steps.items()]
    write_whole(
        folder / "run.sh", "\n".join(["#!/bin/sh", f"# {reason}", "set -e", 'cd "$(dirname "$0")"', *commands, ""])
    )
    (folder / "run.sh").chmod(0o755)
