"""What can be told from a compiled module's bytes, without loading it."""

import zipfile
from pathlib import Path

from tilegauge.core.errors import explained

_HEAD_BYTES = 16 << 20  # names come before the weights
_DRIVERS = {b"torq-fb": "torq", b"vulkan-spirv-fb": "vulkan", b"cuda-nvptx-fb": "cuda", b"rocm-hsaco-fb": "hip"}
# vzeroupper, vxorps and vmovss: no code for AVX does without all three.
_AVX_INSTRUCTIONS = (b"\xc5\xf8\x77", b"\xc5\xf8\x57", b"\xc5\xfa\x10")
_X86_64 = 62  # in an ELF header


def driver_for(module: Path) -> str | None:
    """Returns None for a file that is no module."""
    with explained(f"cannot read {module}"), module.open("rb") as stream:
        head = stream.read(_HEAD_BYTES)
    if b"IREE" not in head[:512]:
        return None
    return next((driver for format, driver in _DRIVERS.items() if format in head), "local-task")


def lacks_avx(module: Path) -> bool:
    """Says whether it holds x86 code of which none uses AVX. A module does not record the CPU it was built for."""
    try:
        with zipfile.ZipFile(module) as archive:
            libraries = [archive.read(name) for name in archive.namelist() if name.endswith(".so")]
    except (zipfile.BadZipFile, OSError):
        return False
    x86 = [code for code in libraries if code[:4] == b"\x7fELF" and code[18] == _X86_64]
    return bool(x86) and not any(instruction in code for code in x86 for instruction in _AVX_INSTRUCTIONS)
