"""The GPUs' entries in the registry of targets."""

from dataclasses import replace

from tilegauge.compiler.install import Toolchain, find_toolchain
from tilegauge.core.settings import Settings
from tilegauge.ir.program import Program
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.targets.gpu.target import Gpu, detect_gpu
from tilegauge.targets.target import Host, TargetKind


def _detect(settings: Settings, host: Host) -> tuple[Toolchain, Gpu]:
    toolchain = find_toolchain(settings.bin_dir)
    return toolchain, detect_gpu(toolchain, settings, host.runtime.get("device", ""))


def _missing_types(gpu: Gpu, program: Program) -> str | None:
    dtypes = {tensor.dtype for tensor in (*program.arguments, *program.results)}
    if names := sorted(dtype.name for dtype in dtypes if 8 * dtype.size_bytes not in gpu.storage_bits):
        return f"{gpu.name} has no {' or '.join(names)}, and IREE's emulation is unsound. Try --arch host."
    return None


VULKAN = TargetKind(
    _detect,
    GpuSpace,
    "sudo apt-get install libvulkan1 mesa-vulkan-drivers",
    "VULKAN_SPIRV",
    asks_device=lambda settings: True,  # it may be a CPU, which wants other tiles
    failure_note=_missing_types,
    has_timestamps=True,
)
CUDA = TargetKind(
    _detect,
    GpuSpace,
    "sudo apt-get install nvidia-driver  # on a machine with an NVIDIA GPU",
    "CUDA",
    asks_device=lambda settings: settings.arch in (None, "host"),
    failure_note=_missing_types,
    repeats_launches=True,
)
ROCM = replace(
    CUDA, install_hint="sudo amdgpu-install --usecase=hip  # on a machine with an AMD GPU", cmake_backend="ROCM"
)
