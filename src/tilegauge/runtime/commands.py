"""The command lines of IREE's programs that run a module, and a script of them."""

from collections.abc import Sequence
from pathlib import Path

from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import MODULE
from tilegauge.core.cases import Array, Case
from tilegauge.core.files import write_whole
from tilegauge.core.machine import thread_flags
from tilegauge.core.settings import Settings
from tilegauge.core.units import printable
from tilegauge.ir.types import TensorType, dtype_of
from tilegauge.runtime.backend import Callee, Runtime
from tilegauge.runtime.worker.runtime import as_value


def _call_flags(module: str | Path, driver: str, function: str) -> list[str]:
    # The programs cannot call an importer's asynchronous form. The plain function runs the same dispatches.
    return [f"--module={module}", f"--device={driver}", f"--function={function.removesuffix('$async')}"]


def run_flags(function: str, settings: Settings, module: str | Path = MODULE) -> list[str]:
    """Returns the flags that have iree-run-module or iree-benchmark-module call a function, in a user's shell."""
    return _call_flags(module, settings.driver, function) + (thread_flags(settings.threads) if settings.on_cpu else [])


def module_flags(callee: Callee, runtime: Runtime) -> list[str]:
    """Returns the flags that have IREE's programs load the callee on that runtime's machine."""
    assert isinstance(callee.executable, Binary)
    module, parameters = callee.placed(runtime)
    files = [f"--parameters={scope}={path}" if scope else f"--parameters={path}" for scope, path in parameters]
    return [*_call_flags(module, runtime.driver, callee.executable.function), "--module_mode=mmap", *files]


def program(name: str, settings: Settings) -> str:
    """Returns one of IREE's programs, as a shell finds it."""
    name = "torq-compile" if (name, settings.target) == ("iree-compile", "torq") else name
    return str(settings.bin_dir / name) if settings.bin_dir else name


def saved_value(folder: Path, name: str, array: Array) -> str:
    # Raw files, because IREE reads no bf16 from a .npy file.
    write_whole(folder / f"{name}.bin", as_value(array)["data"])
    return f"{TensorType(array.shape, dtype_of(array)).spelling}=@{name}.bin"


def input_flags(folder: Path, case: Case, name: str = "input") -> list[str]:
    """Saves the inputs in `folder`, where the tool must then run."""
    return [
        f"--input={array.item() if index in case.scalars else saved_value(folder, f'{name}{index}', array)}"
        for index, array in enumerate(case.inputs)
    ]


def save_script(folder: Path, comment: str, commands: Sequence[str]) -> None:
    """Writes `run.sh`, which runs the shell commands in its own folder."""
    script = ["#!/bin/sh", f"# {printable(comment)}", "set -e", 'cd "$(dirname "$0")"', *commands, ""]
    write_whole(folder / "run.sh", "\n".join(script))
    (folder / "run.sh").chmod(0o755)
