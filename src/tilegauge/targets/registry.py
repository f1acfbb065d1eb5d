"""The targets, by the names that `--target` takes."""

from functools import partial
from typing import Any

from tilegauge.compiler.install import INSTALL
from tilegauge.targets.cpu.space import CpuSpace, plan_space
from tilegauge.targets.cpu.target import Cpu, detect_cpu
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.targets.gpu.target import Gpu, detect_gpu
from tilegauge.targets.target import TargetKind
from tilegauge.targets.torq import TorqSpace, detect_torq

_gpu = partial(TargetKind, detect_gpu, GpuSpace, failure_note=Gpu.missing_types)
_card = partial(_gpu, asks_device=lambda settings: settings.arch in (None, "host"), repeats_launches=True)

TARGETS: dict[str, TargetKind[Any]] = {
    "cpu": TargetKind(
        detect_cpu, CpuSpace, INSTALL, "LLVM_CPU", with_cross_flags=Cpu.with_cross_flags, plan_space=plan_space
    ),
    "vulkan": _gpu(
        "sudo apt-get install libvulkan1 mesa-vulkan-drivers",
        "VULKAN_SPIRV",
        asks_device=lambda settings: True,  # it may be a CPU, which wants other tiles
        has_timestamps=True,
    ),
    "cuda": _card("sudo apt-get install nvidia-driver  # on a machine with an NVIDIA GPU", "CUDA"),
    "rocm": _card("sudo amdgpu-install --usecase=hip  # on a machine with an AMD GPU", "ROCM"),
    "torq": TargetKind(
        lambda settings, host: detect_torq(settings, host.runtime),
        TorqSpace,
        "python3.12 -m venv ~/torq && ~/torq/bin/pip install torq-compiler torq-runtime"
        " && tilegauge doctor --python ~/torq/bin/python",
        takes_tiles=False,
        native_dtype="i8",
    ),
}
