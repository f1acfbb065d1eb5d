"""Takes an executable that iree-compile dumped as a program of its own."""

import warnings
from pathlib import Path

from tilegauge.compiler.exchange import text_for
from tilegauge.compiler.install import find_toolchain
from tilegauge.core.digest import digest
from tilegauge.core.errors import TilegaugeError, TilegaugeWarning
from tilegauge.core.files import make_folder, read_whole, write_whole
from tilegauge.core.settings import Settings
from tilegauge.frontends.mlir_file import Mlir
from tilegauge.ir.editing.dumped_executable import caller_of, is_benchmark
from tilegauge.ir.editing.entry import read_text
from tilegauge.ir.ops import UnreadableIr, parse

_TARGETS = {"llvm-cpu": "cpu", "vulkan-spirv": "vulkan", "cuda": "cuda", "rocm": "rocm"}  # by IREE's backend


def runnable_source(problem: Mlir, settings: Settings) -> Path:
    """Returns the problem's own file, or for a dumped executable a program in the cache that calls it once.

    A dumped benchmark that is given its `--input`, the number of launches, is called as it is.
    """
    if b"hal.executable.variant" not in read_whole(problem.source):
        return problem.source
    try:
        module = parse(read_text(problem.source))
    except UnreadableIr:
        return problem.source  # the compiler has the last word
    try:
        caller = None if problem.inputs and is_benchmark(module) else caller_of(module)
    except TilegaugeError as error:
        raise TilegaugeError(f"{problem.name}: {error}") from None
    if not caller:
        return problem.source
    if (target := _TARGETS.get(caller.backend)) != settings.target:
        way_out = f"give --target {target}" if target else "tilegauge has no such target"
        raise TilegaugeError(f"{problem.name} was dumped for {caller.backend}; {way_out}")
    if caller.guesses:
        warnings.warn(f"{problem.name} is run with {', and '.join(caller.guesses)}", TilegaugeWarning, stacklevel=1)
    text = text_for(find_toolchain(settings.bin_dir), parse(caller.text))
    write_whole(path := make_folder(settings.cache / "phases") / f"{digest(text)}.mlir", text)
    return path
