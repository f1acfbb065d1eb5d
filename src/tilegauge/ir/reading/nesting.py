"""Reads MLIR that we did not write. MLIR's parser recurses without a limit, and would take our process with it."""

import codecs
import os
import subprocess
from pathlib import Path

from tilegauge.core.errors import TilegaugeError
from tilegauge.core.files import read_whole
from tilegauge.ir.ops import Op, bindings, parse

MAX_NESTING = 200  # of ops within ops
_TRIAL_STACK_KIB = 1024  # an eighth of ours, and enough for some hundred levels of anything


def parse_foreign(source: bytes | Path) -> Op:
    """Returns the module op of text or bytecode, as `parse` does. Refuses MLIR that is nested too deeply."""
    content, name = (read_whole(source), source) if isinstance(source, Path) else (source, "a spec")
    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise TilegaugeError(f"{name} begins with a byte order mark, which IREE does not read; save it as plain UTF-8")
    too_deep = f"{name} is nested more than {MAX_NESTING} levels deep"
    if _kills_the_parser(content):
        raise TilegaugeError(f"{too_deep}, or is damaged: it crashes MLIR's parser")
    module = parse(content)
    level = [module]
    for _ in range(MAX_NESTING + 1):
        level = [inner for op in level for inner in op.body]
    if level:
        raise TilegaugeError(too_deep)
    return module


def _kills_the_parser(content: bytes) -> bool:
    """Tries the bindings' own parser in a child. Counting brackets would miss bytecode, and chains of aliases."""
    optimizer = Path(bindings("_mlir_libs").__file__).with_name("iree-opt")
    script = f'ulimit -c 0; ulimit -s {_TRIAL_STACK_KIB}; exec "$0" --mlir-disable-threading --emit-bytecode'
    trial = subprocess.run(
        ["/bin/sh", "-c", script, optimizer],
        input=content,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "LLVM_DISABLE_SYMBOLIZATION": "1"},
    )
    return trial.returncode < 0
