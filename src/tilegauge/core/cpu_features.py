"""The CPU features that LLVM may use for a model, by its own names, and which of them this CPU lacks.

Features of the system and of cryptography are left out: no model uses them, and virtual machines hide some.
"""

import ctypes
import mmap
import platform
import re
import sys
from collections.abc import Collection
from typing import Any

_EAX, _EBX, _ECX, _EDX = range(4)
_APX = ("egpr", "ccmp", "cf", "jmpabs", "ndd", "nf", "ppx", "push2pop2", "zu")
# By CPUID's leaf, subleaf and register, each feature's bit. Linux's /proc/cpuinfo leaves the newer ones out.
# fmt: off
_X86_BITS = {
    (1, 0, _ECX): {"sse3": 0, "pclmul": 1, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20,
                   "movbe": 22, "popcnt": 23, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512pf": 26,
                   "avx512er": 27, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "vpclmulqdq": 10, "avx512vnni": 11, "avx512bitalg": 12,
                   "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"amx-bf16": 22, "avx512fp16": 23, "amx-tile": 24, "amx-int8": 25},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5, "amx-fp16": 21, "avxifma": 23, "movrs": 31},
    (7, 1, _EDX): {"avxvnniint8": 4, "avxneconvert": 5, "amx-complex": 8, "avxvnniint16": 10, "avx10.1": 19,
                   "avx10.2": 19, **dict.fromkeys(_APX, 21)},
    (0x1E, 1, _EAX): {"amx-fp8": 4, "amx-tf32": 6, "amx-avx512": 7, "amx-movrs": 8},
    (0x24, 1, _ECX): {"avx10v2aux": 3},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "sse4a": 6, "xop": 11, "fma4": 16, "tbm": 21},
    (0x80000021, 0, _EAX): {"avx512bmm": 23},
}
# By the entry of Linux's auxiliary vector, AT_HWCAP or AT_HWCAP2.
_ARM_BITS = {
    16: {"lse": 8, "fullfp16": 10, "rdm": 12, "complxnum": 14, "rcpc": 15, "sha3": 17, "dotprod": 20, "sve": 22,
         "fp16fml": 23, "cmpbr": 33, "fprcvt": 34, "sve2p2": 41, "sme2p2": 42},
    26: {"sve2": 1, "sve-bitperm": 4, "sve-sha3": 5, "fptoint": 8, "f32mm": 10, "f64mm": 11, "i8mm": 13, "bf16": 14,
         "sme": 23, "sme-i16i64": 24, "sme-f64f64": 25, "sme-fa64": 30, "cssc": 34, "sve2p1": 36, "sme2": 37,
         "sme2p1": 38, "sme-b16b16": 41, "sme-f16f16": 42, "mops": 43, "sve-b16b16": 45, "lut": 49, "faminmax": 50,
         "fp8": 51, "fp8fma": 52, "fp8dot4": 53, "fp8dot2": 54},
}
# By the first release of Linux whose riscv_hwprobe tells of them.
_RISCV_BITS = {
    (6, 5): {"zba": 3, "zbb": 4, "zbs": 5},
    (6, 8): {"zbc": 7, "zbkb": 8, "zvbb": 17, "zvkb": 19, "zfh": 27, "zfhmin": 28, "zvfh": 30, "zvfhmin": 31, "zfa": 32,
             "zicond": 35},
    (6, 11): {"zve32x": 37, "zve32f": 38, "zve64x": 39, "zve64f": 40, "zve64d": 41, "zca": 43, "zcb": 44, "zcd": 45},
    (6, 15): {"zfbfmin": 52, "zvfbfmin": 53, "zvfbfwma": 54},
}
# fmt: on
# What each release of Armv8 adds. LLVM names the release, and not always these.
_ARM_RELEASES = {1: "lse rdm", 3: "complxnum rcpc", 4: "dotprod", 5: "fptoint", 6: "bf16 i8mm", 8: "mops", 9: "cssc"}
_RISCV_LETTERS = ("m", "a", "f", "d", "c", "v")
_RISCV_LENGTHS = {f"zvl{1 << power}b": 1 << power for power in range(7, 17)}  # the least bits in a vector
# The bits of XCR0 by which the system says that it saves the registers of the features that start so.
_X86_STATES = {
    ("avx", "fma", "f16c", "xop", "vpclmul"): 0x6,
    ("avx512", "avx10"): 0xE0,
    ("amx",): 3 << 17,
    _APX: 1 << 19,
}
_FEATURES = {
    "x86_64": set[str]().union(*_X86_BITS.values()),
    "aarch64": set[str]().union(*_ARM_BITS.values()),
    "riscv64": set[str]().union(*_RISCV_BITS.values(), _RISCV_LETTERS, _RISCV_LENGTHS),
}


def this_architecture() -> str:
    return platform.machine().replace("arm64", "aarch64")


def usable_features(architecture: str, enabled: Collection[str]) -> list[str]:
    """Returns the features that a model's code may use, given those that LLVM has enabled."""
    features = set(enabled)
    for major, minor in re.findall(r"\bv([89])(?:\.(\d+))?a\b", " ".join(enabled)):
        release = int(minor or 0) + (5 if major == "9" else 0)  # Armv9.0 includes Armv8.5
        features.update(*(added.split() for since, added in _ARM_RELEASES.items() if since <= release))
    return sorted(features & _FEATURES.get(architecture, set()))


def missing_features(features: Collection[str]) -> list[str]:
    """Returns the features that this CPU is known to lack. Only Linux is asked."""
    detect = {"x86_64": _x86_features, "aarch64": _arm_features, "riscv64": _riscv_features}.get(this_architecture())
    try:
        present = detect() if detect and sys.platform == "linux" else {}
    except OSError:
        return []
    return [feature for feature in features if not present.get(feature, True)]


def offers_amx() -> bool:
    """Says whether this CPU has AMX, and its Linux can give a process the tile registers."""
    if this_architecture() != "x86_64" or sys.platform != "linux":
        return False
    states = ctypes.c_uint64()
    ctypes.CDLL(None).syscall(158, 0x1021, ctypes.byref(states))  # arch_prctl(ARCH_GET_XCOMP_SUPP)
    return bool(states.value >> 18 & 1)  # XFEATURE_XTILEDATA


def _flags_of(bits: dict[str, int], word: int) -> dict[str, bool]:
    return {feature: bool(word >> bit & 1) for feature, bit in bits.items()}


def _run_machine_code(code: str, *arguments: Any) -> int:
    with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
        page.write(bytes.fromhex(code))
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
            raise PermissionError("no code may be loaded into memory")
        return int(ctypes.CFUNCTYPE(ctypes.c_uint32)(address)(*arguments))


def _cpuid(leaf: int, subleaf: int) -> list[int]:
    # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store eax, ebx, ecx and edx at r8; pop rbx; ret
    code = "53 4989d0 89f8 89f1 0fa2 418900 41895804 41894808 4189500c 5b c3"
    registers = (ctypes.c_uint32 * 4)()
    _run_machine_code(code, ctypes.c_uint32(leaf), subleaf, registers)
    return list(registers)


def _x86_features() -> dict[str, bool]:
    present: dict[str, bool] = {}
    for (leaf, subleaf, register), bits in _X86_BITS.items():
        has_leaf = leaf <= _cpuid(leaf & 0x80000000, 0)[_EAX]
        present |= _flags_of(bits, _cpuid(leaf, subleaf)[register] if has_leaf else 0)
    present["avx10.2"] &= _cpuid(0x24, 0)[_EBX] & 0xFF >= 2
    has_xgetbv = _cpuid(1, 0)[_ECX] >> 27 & 1
    saved = _run_machine_code("31c9 0f01d0 c3") if has_xgetbv else 0  # xor ecx, ecx; xgetbv; ret
    unsaved = tuple(start for starts, state in _X86_STATES.items() if saved & state != state for start in starts)
    return {feature: has and not feature.startswith(unsaved) for feature, has in present.items()}


def _auxiliary_value(entry: int) -> int:
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return int(getauxval(entry))


def _arm_features() -> dict[str, bool]:
    return _flags_of(_ARM_BITS[16], _auxiliary_value(16)) | _flags_of(_ARM_BITS[26], _auxiliary_value(26))


def _riscv_features() -> dict[str, bool]:
    present = _flags_of({letter: ord(letter) - ord("a") for letter in _RISCV_LETTERS}, _auxiliary_value(16))
    if present["v"]:
        length = 8 * _run_machine_code("732520c2 67800000")  # csrr a0, vlenb; ret
        present |= {feature: length >= least for feature, least in _RISCV_LENGTHS.items()}
    linux = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    pair = (ctypes.c_uint64 * 2)(4, 0)  # RISCV_HWPROBE_KEY_IMA_EXT_0, and its value
    if ctypes.CDLL(None).syscall(258, pair, 1, 0, None, 0) == 0:
        for since, bits in _RISCV_BITS.items():
            if linux >= since:
                present |= _flags_of(bits, pair[1])
    return present
