"""Flags for another machine's CPU, where `host` would mean this one's."""

import re
from collections.abc import Sequence

from tilegauge.core.errors import TilegaugeError

CPU_FLAG = "--iree-llvmcpu-target-cpu"
_TRIPLE_FLAG, _FEATURES_FLAG = "--iree-llvmcpu-target-triple", "--iree-llvmcpu-target-cpu-features"
# Linux's names for what each level adds.
_X86_LEVELS = {
    "x86-64-v2": "sse4_2 popcnt ssse3",
    "x86-64-v3": "avx avx2 fma f16c bmi1 bmi2 movbe abm",
    "x86-64-v4": "avx512f avx512bw avx512cd avx512dq avx512vl",
}
# Linux's name, and LLVM's.
_X86_FEATURES = {
    "avx512_vnni": "avx512vnni",
    "avx_vnni": "avxvnni",
    "avx512_bf16": "avx512bf16",
    "avx512_fp16": "avx512fp16",
}
_ARM_FEATURES = {"asimdhp": "fullfp16", "asimdfhm": "fp16fml", "asimddp": "dotprod", "i8mm": "i8mm", "bf16": "bf16"}
# Arm's own cores, by part number. The name orders instructions to suit the core.
_CORTEX = {0xD03: 53, 0xD04: 35, 0xD05: 55, 0xD07: 57, 0xD08: 72, 0xD09: 73, 0xD0A: 75, 0xD0B: 76, 0xD0D: 77, 0xD41: 78}
_ARM_CORES = {hex(part): f"cortex-a{number}" for part, number in _CORTEX.items()} | {"0xd0c": "neoverse-n1"}
# How LLVM's names of CPUs start.
_FAMILIES = {
    "aarch64": r"cortex-|neoverse-|apple-|ampere|a64fx|carmel|cobalt|exynos|grace|kryo|oryon|thunderx|tsv",
    "x86_64": r"x86-64|znver|.*(lake|well|rapids|bridge|mont|forest)|nehalem|westmere",
}


def named_flags(triple: str, name: str, features: Sequence[str] = ()) -> tuple[str, ...]:
    """Returns the flags that spell a CPU out. Each feature starts with + or -."""
    flags = f"{_TRIPLE_FLAG}={triple}", f"{CPU_FLAG}={name}"
    return (*flags, f"{_FEATURES_FLAG}={','.join(features)}") if features else flags


def foreign_flags(system: str, arch: str | None) -> tuple[str, ...]:
    """Returns the flags for a CPU of the other family than this machine's, Arm or x86. Any other gets none."""
    family = next((family for family, names in _FAMILIES.items() if re.match(names, arch or "")), None)
    is_own = system.split()[-1].lower().replace("arm64", "aarch64") == family
    return named_flags(f"{family}-unknown-linux-gnu", str(arch)) if family and not is_own else ()


def board_flags(system: str, cpuinfo: str, arch: str | None) -> tuple[str, ...]:
    """Returns the flags for a machine with no compiler to ask, from `uname` and the features of all its cores."""

    def values(key: str) -> set[str]:
        return set(re.findall(rf"^{key}\s*: *(.*)$", cpuinfo, re.MULTILINE))

    lists = [set(line.split()) for line in values("(?:flags|Features)")]
    has, kind = set.intersection(*lists) if lists else set(), system.split()[-1].lower()
    named = arch not in (None, "host")
    if kind in ("x86_64", "amd64"):
        triple, name, features = "x86_64-unknown-linux-gnu", "x86-64", _X86_FEATURES
        for level, needs in _X86_LEVELS.items():
            if not has >= set(needs.split()):
                break
            name = level
    elif kind in ("aarch64", "arm64"):
        parts = values("CPU part") if values("CPU implementer") == {"0x41"} else set()
        name = _ARM_CORES.get(min(parts), "generic") if len(parts) == 1 else "generic"
        triple, features = "aarch64-unknown-linux-gnu", _ARM_FEATURES
    elif named:
        return named_flags(f"{kind}-unknown-linux-gnu", str(arch))
    else:
        raise TilegaugeError(f"the board is {system}; name its CPU with --arch, and add its --iree-llvmcpu- flags")
    if named:
        return named_flags(triple, str(arch))
    return named_flags(triple, name, [f"+{llvm}" for linux, llvm in features.items() if linux in has])
