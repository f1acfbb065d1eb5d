"""What the compiler says about the GPU that we compile for."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from tilegauge.compiler.install import Toolchain, compile_failure, find_toolchain, try_flags
from tilegauge.compiler.process import Child
from tilegauge.compiler.triton import triton_version
from tilegauge.core.errors import TilegaugeError
from tilegauge.core.settings import DRIVERS, Settings
from tilegauge.ir.program import Program
from tilegauge.ir.types import DTYPES, DType
from tilegauge.records.schema import MachineRecord
from tilegauge.targets.gpu import archs
from tilegauge.targets.target import Host, Target, launches_for

# For each target, the matrix instructions that IREE 3.14 can lower. It lists WMMA for CUDA too, and then fails on it.
_FAMILIES = {"cuda": "NV_MMA_SYNC", "rocm": "MFMA|WMMAR[34]", "vulkan": "NV_WMMA|WMMAR[34]"}
_USUAL_CORES = 108
_USUAL_CACHE_BYTES, _SOFTWARE_CACHE_BYTES = 16 << 20, 512 << 10
_OLDEST_FOR_TRITON = 80
_SOFTWARE_SPEED = 0.001  # of a driver that computes on the CPU, as a share of a fast card's
_MOST_SOFTWARE_LAUNCHES = 8  # there, a launch costs about as much as a call
_NARROW_SPEED = 10  # times as many launches of a kernel on 16-bit floats or bytes, which has matrix instructions


@dataclass(frozen=True)
class Instruction:
    """Adds the product of an MxK and a KxN matrix to an MxN one, with all the threads of a subgroup."""

    name: str  # IREE's
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType


@dataclass(frozen=True)
class TritonCard:
    """The card that Triton compiles for, which may be newer than the one that IREE is told of."""

    capability: int
    shared_bytes: int  # for one workgroup
    cores: int


@dataclass(frozen=True)
class Gpu(Target):
    target: str  # as `--target` names it
    subgroup: int
    max_threads: int
    max_sizes: tuple[int, ...]  # of a workgroup, along x, y and z
    shared_bytes: int
    instructions: tuple[Instruction, ...]
    storage_bits: frozenset[int]
    cores: int  # that run workgroups side by side; a guess, unless IREE knows the product
    is_software: bool  # the device is a CPU, as lavapipe is
    device: str = ""  # the card's own name, if there is one
    cache_bytes: int = _USUAL_CACHE_BYTES  # of the last level
    triton: TritonCard | None = None  # for CUDA, where Triton is installed and wanted

    def facts(self) -> MachineRecord:
        facts: MachineRecord = {"arch": self.name, "device": self.device or None}
        if self.triton:
            facts["triton"] = f"{triton_version()} for sm_{self.triton.capability}"
        return facts

    @property
    def arch(self) -> str:
        """Triton's kernels for a card that IREE does not know run on that card alone."""
        card = f"sm_{self.triton.capability}" if self.triton else ""
        return card if archs.newer_capability(card) else self.name

    @property
    def records_captures(self) -> bool:
        return self.is_spirv

    def launches(self, program: Program) -> int:
        if self.is_software:
            return max(2, min(_MOST_SOFTWARE_LAUNCHES, launches_for(program, _SOFTWARE_SPEED)))
        is_narrow = all(type.dtype.bits < 32 for type in program.arguments[:1])
        return max(2, launches_for(program, _NARROW_SPEED if is_narrow else 1))

    @property
    def is_spirv(self) -> bool:
        return self.target == "vulkan"

    def failure_note(self, program: Program) -> str | None:
        """Returns a note if the program takes or gives a type that this GPU cannot store."""
        dtypes = {tensor.dtype for tensor in (*program.arguments, *program.results)}
        if names := sorted(dtype.name for dtype in dtypes if 8 * dtype.size_bytes not in self.storage_bits):
            return f"{self.name} has no {' or '.join(names)}, and IREE's emulation is unsound. Try --arch host."
        return None


def _flags(target: str, arch: str) -> tuple[str, ...]:
    return f"--iree-hal-target-device={DRIVERS[target]}", f"{archs.ARCH_FLAGS[target]}={arch}"


def _knows(child: Child) -> bool:
    # For an `sm_` that it does not know, IREE succeeds here and fails on the first kernel.
    return not compile_failure(child) and "#iree_gpu.target<" in child.output


def _refusal(toolchain: Toolchain, target: str, arch: str) -> str:
    names = archs.CANDIDATES[target]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: try_flags(toolchain, _flags(target, name)), names))
    taken = [name for name, child in zip(names, answers, strict=True) if _knows(child)]
    if not taken:
        return f"this build of IREE cannot compile for {target}: {answers[0].output.strip().splitlines()[:1]}"
    if target == "cuda":
        taken += ["sm_90", "sm_100"]
    return f"IREE does not take the {target} architecture {arch!r}; it takes {', '.join(taken)}"


def _described(device: str, key: str) -> int | None:
    found = re.search(rf"{key}: (\d+)", device)
    return int(found[1]) if found else None


def detect_gpu(settings: Settings, host: Host) -> tuple[Toolchain, Gpu]:
    toolchain, device = find_toolchain(settings.bin_dir), host.runtime.get("device", "")
    target, arch_flag = settings.target, f"{archs.ARCH_FLAGS[settings.target]}="
    named = [flag.removeprefix(arch_flag) for flag in settings.compile_flags if flag.startswith(arch_flag)]
    arch = named[-1] if named else settings.arch or "host"
    capability = archs.capability_of(device) if arch == "host" else archs.newer_capability(arch)
    if arch == "host":
        arch = archs.for_device(target, device)
    elif target == "cuda" and capability:
        arch = archs.for_cuda(capability)
    own = _flags(target, arch)
    flags = (*own, *(flag for flag in settings.compile_flags if not flag.startswith(arch_flag) and flag not in own))
    child = try_flags(toolchain, flags)
    if not _knows(child):
        if (failure := compile_failure(child)) and flags != own and _knows(try_flags(toolchain, own)):
            raise TilegaugeError(f"IREE does not take a compiler flag: {failure.reason}")
        raise TilegaugeError(_refusal(toolchain, target, arch))

    # The bindings give no storage widths, and the compiler may be of another release than they are.
    def numbers(key: str) -> list[int]:
        found = re.search(rf"\b{key} = (\[[^]]*\]|[\w|]+)", child.output)
        return list(map(int, re.findall(r"\d+", found[1]))) if found else []

    name = re.findall(r'arch = "([^"]*)"', child.output)[0]
    listed = re.findall(rf"<((?:{_FAMILIES[target]})_(\w+)_(\d+)x(\d+)x(\d+)_([A-Z]+\d+))>", child.output)
    instructions = tuple(
        Instruction(kind, int(m), int(n), int(k), DTYPES[operand.lower()], DTYPES[total.lower()])
        for kind, total, m, n, k, operand in listed
        if operand.lower() in DTYPES and total.lower() in DTYPES
    )
    if target == "cuda" and int(re.sub(r"\D", "", name) or 0) < 80:
        instructions = ()  # IREE lists Ampere's, which LLVM then cannot select
    is_software = "type: cpu" in device
    threads = numbers("subgroup_size_choices")[0], numbers("max_thread_count_per_workgroup")[0]
    shared_bytes = archs.SHARED_BYTES.get(name) or numbers("max_workgroup_memory_bytes")[0]
    limits = *threads, tuple(numbers("max_workgroup_sizes")), shared_bytes, instructions, frozenset(numbers("storage"))
    cores = _described(device, "gpu-multiprocessor-count") or next(iter(numbers("wgp_count")), _USUAL_CORES)
    gpu = Gpu(flags, name, target, *limits, cores, is_software, device.partition("\n")[0])
    if is_software:
        return toolchain, replace(gpu, cores=settings.threads, cache_bytes=_SOFTWARE_CACHE_BYTES)
    capability = capability or int(re.sub(r"\D", "", name) or 0)
    if target == "cuda" and capability >= _OLDEST_FOR_TRITON and triton_version() and not settings.no_triton:
        gpu = replace(gpu, triton=TritonCard(capability, archs.most_shared_bytes(capability), cores))
    return toolchain, replace(gpu, cache_bytes=_described(device, "memory-l2-cache-size") or gpu.cache_bytes)
