"""The machine code of a module's kernels, read without running it."""

import mmap
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from tilegauge.causes import gpu
from tilegauge.causes.instruction import Instruction
from tilegauge.causes.library import Library, libraries
from tilegauge.causes.loops import Loop, find_loops
from tilegauge.core.errors import explained

_PTX = re.compile(rb"\.version \d+\.\d+\s+\.target [^\0]+")


@dataclass(eq=False)
class KernelCode:
    """One kernel's code, which is decoded when it is first asked for."""

    name: str
    _decode: Callable[[], Sequence[Instruction]]
    library: Library | None = None  # a GPU's kernel has none

    @cached_property
    def instructions(self) -> Sequence[Instruction]:
        return self._decode()

    @cached_property
    def callees(self) -> dict[int, Sequence[Instruction]]:
        """The functions that it calls, at any depth, by their addresses."""
        found: dict[int, Sequence[Instruction]] = {}
        waiting = [self.instructions]
        while waiting and self.library:
            function = waiting.pop()
            inside = {one.address for one in function}
            for target in (one.target for one in function if one.target):
                if target not in inside and target not in found:
                    found[target] = self.library.function(target)
                    waiting.append(found[target])
        return found

    @cached_property
    def loops(self) -> list[Loop]:
        """The code outside its loops, and then the loops."""
        return find_loops(self.instructions)

    def callee_name(self, address: int) -> str | None:
        """IREE strips the names of the library functions, unless the system's linker made the library."""
        return self.library.symbols.get(address) if self.library else None

    def assembly(self) -> str:
        """Returns the kernel and what it calls. A CPU's has labels for addresses, so that two builds can be diffed."""
        if not self.library:
            return "".join([f"{self.name}:\n", *(f"{one.address:>6}  {one.text}\n" for one in self.instructions)])
        code = [*self.instructions, *(one for function in self.callees.values() for one in function)]
        targets = {one.target for one in code}
        branched_to = [one.address for one in code if one.address in targets]
        labels = {address: f".L{number}" for number, address in enumerate(branched_to)}
        labels |= {address: self.callee_name(address) or f"callee{at}" for at, address in enumerate(self.callees)}
        labels[code[0].address] = self.name
        lines = []
        for one in code:
            if one.address in labels:
                lines.append(f"{labels[one.address]}:\n")
            text = f"{one.text.rpartition(' ')[0]} {labels[one.target]}" if one.target in labels else one.text
            lines.append(f"    {re.sub(r'rip[+-]0x[0-9a-f]+', 'rip+constant', text)}\n")
        return "".join(lines)


def read_code(module: Path) -> dict[str, KernelCode]:
    """Returns a compiled module's kernels by name: those for x86-64 and AArch64, or in PTX.

    Of a module with code for several CPUs, that for this machine's architecture is taken.
    """
    kernels: dict[str, KernelCode] = {}
    with explained(f"cannot read {module}"), module.open("rb") as stream:
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    with content:
        for library in sorted(libraries(content), key=lambda library: library.architecture != platform.machine()):
            for name, address in library.exports().items():
                kernels.setdefault(name, KernelCode(name, partial(library.function, address), library))
        return kernels or read_gpu_code("\n".join(ptx.decode(errors="replace") for ptx in _PTX.findall(content)))


def read_gpu_code(assembly: str) -> dict[str, KernelCode]:
    """Returns the kernels of PTX or of AMD's assembly, by name."""
    return {name: KernelCode(name, function.copy) for name, function in gpu.functions(assembly).items()}
