"""The command lines of IREE's programs that run a module."""

from pathlib import Path

from tilegauge.compiler.build import Binary
from tilegauge.compiler.recipe import MODULE
from tilegauge.core.cases import Array, Case
from tilegauge.core.files import write_whole
from tilegauge.core.settings import Settings
from tilegauge.ir.types import TensorType, dtype_of
from tilegauge.runtime.backend import Callee, Runtime


def run_flags(function: str, settings: Settings) -> list[str]:
    """For iree-run-module and iree-benchmark-module, in a recipe's folder."""
    threads = [f"--task_topology_group_count={settings.threads}"] if settings.on_cpu else []
    return [f"--module={MODULE}", f"--device={settings.driver}", *threads, f"--function={function}"]


def module_flags(callee: Callee, runtime: Runtime) -> list[str]:
    """For the same programs, on the machine of that runtime."""
    assert isinstance(callee.executable, Binary)
    module, parameters = callee.placed(runtime)
    # The programs cannot call an importer's asynchronous twin. The plain function runs the same dispatches.
    function = callee.executable.function.removesuffix("$async")
    flags = [f"--module={module}", "--module_mode=mmap", f"--device={runtime.driver}", f"--function={function}"]
    return flags + [f"--parameters={scope}={path}" if scope else f"--parameters={path}" for scope, path in parameters]


def program(name: str, settings: Settings) -> str:
    """One of IREE's, as a shell finds it."""
    name = "torq-compile" if (name, settings.target) == ("iree-compile", "torq") else name
    return str(settings.bin_dir / name) if settings.bin_dir else name


def saved_value(folder: Path, name: str, array: Array) -> str:
    # Raw files, because IREE reads no bf16 from a .npy file.
    write_whole(folder / f"{name}.bin", array.tobytes())
    return f"{TensorType(array.shape, dtype_of(array)).spelling}=@{name}.bin"


def input_flags(folder: Path, case: Case) -> list[str]:
    """Saves the inputs in `folder`, where the tool must then run."""
    return [
        f"--input={array.item() if index in case.scalars else saved_value(folder, f'input{index}', array)}"
        for index, array in enumerate(case.inputs)
    ]
