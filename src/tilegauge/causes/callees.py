"""Names the library functions that a kernel calls, whose symbols IREE strips from a module."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.causes.module_code import KernelCode
from tilegauge.compiler.culprit import text_alone
from tilegauge.compiler.process import run
from tilegauge.core.files import write_whole
from tilegauge.ir.ops import Op

_CALL = re.compile(r"^\s+(?:callq?|bl)\s+([\w.$]+)", re.MULTILINE)
_TIMEOUT_S = 10


def name_callees(code: KernelCode, configured: Op, compiler: Sequence[str]) -> None:
    """Compiles the kernel's executable alone to assembly, and gives its library the names of the calls in that.

    `configured` is the module at the `executable-configurations` phase, and `compiler` the command with its flags.
    """
    executables = configured.symbols("hal.executable").values()
    own = next((one for one in executables if any(op.symbol == code.name for op in one.walk("func.func"))), None)
    if not (own and code.library):
        return
    with TemporaryDirectory() as scratch:
        source = Path(scratch, "executable.mlir")
        write_whole(source, text_alone(own))
        phases = ["--compile-from=executable-configurations", "--compile-to=hal"]
        dump = f"--iree-hal-dump-executable-intermediates-to={scratch}"
        run([*compiler, *phases, dump, str(source), "-o", os.devnull], _TIMEOUT_S)
        assembly = "".join(path.read_text() for path in Path(scratch).glob("*.s"))
    function = re.search(rf'^"?{re.escape(code.name)}"?:.*?^\.Lfunc_end', assembly, re.DOTALL | re.MULTILINE)
    names = dict.fromkeys(_CALL.findall(function[0]) if function else ())
    targets = dict.fromkeys(one.target for one in code.instructions if one.work == "call" and one.target)
    if len(names) == len(targets):
        code.library.symbols.update(zip(targets, names, strict=True))
