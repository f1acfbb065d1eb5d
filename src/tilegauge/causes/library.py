"""A library of CPU kernels: one of the ELF files inside a module."""

import mmap
import struct
from collections.abc import Callable, Iterator
from io import BytesIO

from elftools.elf.elffile import ELFFile
from elftools.elf.relocation import RelocationSection
from elftools.elf.sections import SymbolTableSection

from tilegauge.causes import aarch64, x86
from tilegauge.causes.instruction import Instruction

_MAGIC = b"\x7fELF\x02\x01\x01"  # of 64 bits, and little-endian
_ARCHITECTURES = {62: "x86_64", 183: "aarch64"}  # by ELF's number, as `uname -m` names them
_DECODERS: dict[str, Callable[[bytes, int], Iterator[Instruction]]] = {"x86_64": x86.decode, "aarch64": aarch64.decode}
_HEADER = struct.Struct("<18xH20xQ10xHH")  # the machine, and the offset, size and count of the sections' headers
_POINTER_BYTES = 8
_MOST_FIELDS = 5  # from the pointer to the exports' functions, to that to their names


class Library:
    def __init__(self, architecture: str, content: bytes) -> None:
        self.architecture, self._content = architecture, content
        self._elf = ELFFile(BytesIO(content))
        self._segments = [segment.header for segment in self._elf.iter_segments("PT_LOAD")]
        executable = next(segment for segment in self._segments if segment["p_flags"] & 1)
        self.code_address: int = executable["p_vaddr"]
        self.code = self._read(self.code_address, executable["p_filesz"])
        sections = list(self._elf.iter_sections())
        relocations = (
            one for table in sections if isinstance(table, RelocationSection) for one in table.iter_relocations()
        )
        self._pointers: dict[int, int] = {one["r_offset"]: one["r_addend"] for one in relocations}
        symbols = (one for table in sections if isinstance(table, SymbolTableSection) for one in table.iter_symbols())
        self.symbols: dict[int, str] = {one["st_value"]: one.name for one in symbols if one["st_size"]}
        self._functions: dict[int, list[Instruction]] = {}

    def _read(self, address: int, size: int) -> bytes:
        for segment in self._segments:
            if 0 <= address - segment["p_vaddr"] < segment["p_filesz"]:
                start = segment["p_offset"] + address - segment["p_vaddr"]
                return self._content[start : start + size]
        return b""

    def _is_code(self, address: int) -> bool:
        return 0 <= address - self.code_address < len(self.code)

    def _array(self, field: int, count: int) -> list[int]:
        """Returns the `count` pointers to which a field points, or none if it points to anything else."""
        start = self._pointers.get(field, -1)
        places = range(start, start + count * _POINTER_BYTES, _POINTER_BYTES)
        return [self._pointers[place] for place in places] if all(place in self._pointers for place in places) else []

    def exports(self) -> dict[str, int]:
        """Returns the address of each kernel.

        They have no symbols. IREE's table of exports is a count, a pointer to their functions, and a few fields on a
        pointer to their names. The fields between change with the release, so the table is known by that shape.
        """
        for field in self._pointers:
            count = int.from_bytes(self._read(field - _POINTER_BYTES, 4), "little")
            if not (functions := self._array(field, count)) or not all(map(self._is_code, functions)):
                continue
            for later in range(1, _MOST_FIELDS + 1):
                texts = [self._read(name, 4096) for name in self._array(field + later * _POINTER_BYTES, count)]
                names = [text.partition(b"\0")[0].decode(errors="replace") for text in texts]
                if names and all(names):
                    return dict(zip(names, functions, strict=True))
        return {}

    def function(self, address: int) -> list[Instruction]:
        """Decodes a function. It ends at the first return or jump that no branch before it passes."""
        if address not in self._functions and self._is_code(address):
            instructions, furthest = self._functions.setdefault(address, []), address
            for instruction in _DECODERS[self.architecture](self.code[address - self.code_address :], address):
                instructions.append(instruction)
                if instruction.work == "branch":
                    furthest = max(furthest, instruction.target or 0)
                if not instruction.falls_through and furthest <= instruction.address:
                    break
        return self._functions.get(address, [])


def libraries(module: mmap.mmap) -> Iterator[Library]:
    """Yields those whose instructions can be decoded."""
    start = module.find(_MAGIC, 0)
    while 0 <= start <= len(module) - _HEADER.size:
        machine, sections_offset, section_bytes, sections = _HEADER.unpack_from(module, start)
        if machine in _ARCHITECTURES:
            yield Library(_ARCHITECTURES[machine], module[start : start + sections_offset + section_bytes * sections])
        start = module.find(_MAGIC, start + 1)
