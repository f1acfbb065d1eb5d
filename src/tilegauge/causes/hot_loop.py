"""Describes the loop in which a kernel spends the most time."""

import re
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from tilegauge.causes.instruction import Instruction
from tilegauge.causes.loop_times import LoopTime, loop_times
from tilegauge.causes.module_code import KernelCode
from tilegauge.compiler.process import run
from tilegauge.core.units import plural
from tilegauge.records.causes import HotLoop, ListedInstruction

_COUNTED = ("shuffle", "broadcast", "conversion", "gather", "division", "call")
_MCA_ITERATIONS, _MCA_TIMEOUT_S = 30, 1


def hot_loop(code: KernelCode, time: LoopTime | None = None) -> HotLoop:
    """Without the `time` of a loop, the hottest is estimated from the counts of iterations that the code shows."""
    time = time or loop_times(code, None)[0]
    instructions = time.loop.instructions
    works = Counter(one.work for one in instructions)
    widths = Counter((one.width_bytes, one.is_scalar) for one in instructions if one.work == "arithmetic")
    width_bytes, is_scalar = max(widths, key=widths.__getitem__, default=(0, False))
    stack = sum(one.access.on_stack for one in instructions if one.access)

    operands = " on scalars" if is_scalar else f" on {width_bytes}-byte vectors" if width_bytes else ""
    parts = [f"{works['arithmetic']:,} of arithmetic{operands}"]
    parts += [plural(count, work) for work, count in works.most_common() if work in _COUNTED]
    if stack:
        parts.append(f"{stack:,} on the stack")
    return {
        "summary": f"{plural(len(instructions), 'instruction')}: {', '.join(parts)}",
        "share": round(time.share, 3),
        "instructions": len(instructions),
        "arithmetic": works["arithmetic"],
        "vector_bytes": width_bytes,
        "stack_accesses": stack,
    }


def listing(time: LoopTime, is_sampled: bool) -> list[ListedInstruction]:
    return [
        {"instruction": one.text, "share": round(time.running[one], 4) if is_sampled else None}
        for one in time.loop.instructions
    ]


def mca_cycles(code: KernelCode, instructions: Sequence[Instruction], cpu: str | None) -> float | None:
    """Returns llvm-mca's cycles for an iteration, if that is installed and has a model of the CPU and the code.

    `cpu` is LLVM's name, or `native`.
    """
    program = shutil.which("llvm-mca")
    if not (program and code.library and cpu) or any(one.work == "call" for one in instructions):
        return None
    architecture = code.library.architecture
    lines = [".intel_syntax noprefix"] if architecture == "x86_64" else []
    lines += [one.text for one in instructions if one.work != "branch"]
    with TemporaryDirectory() as scratch:
        Path(scratch, "loop.s").write_text("\n".join([*lines, ""]))
        flags = [f"-mtriple={architecture}", f"-mcpu={cpu}", f"-iterations={_MCA_ITERATIONS}"]
        child = run([program, *flags, "-all-views=0", "-summary-view", "loop.s"], _MCA_TIMEOUT_S, Path(scratch))
    # It goes on after an instruction or a CPU that it does not know, and its figure then means nothing.
    found = re.search(r"Total Cycles: +(\d+)", child.output)
    if child.status or not found or re.search("error|not a recognized", child.output):
        return None
    return round(int(found[1]) / _MCA_ITERATIONS, 1)
