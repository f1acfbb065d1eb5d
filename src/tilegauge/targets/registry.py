"""The targets, by the names that `--target` takes."""

from functools import partial
from typing import Any

from tilegauge.compiler.install import INSTALL
from tilegauge.targets.cpu.space import CpuSpace, plan_space
from tilegauge.targets.cpu.target import detect_cpu
from tilegauge.targets.gpu.space import DefaultSpace, GpuSpace, gpu_plan_space
from tilegauge.targets.gpu.target import detect_gpu
from tilegauge.targets.target import TargetKind
from tilegauge.targets.torq import detect_torq

_gpu = partial(TargetKind, detect_gpu, GpuSpace, file_space=GpuSpace, plan_space=gpu_plan_space)
_card = partial(_gpu, asks_device=lambda settings: settings.arch in (None, "host"))
_vulkan = partial(_gpu, asks_device=lambda settings: True)  # a CPU there wants other tiles
_TORQ_INSTALL = "python3.12 -m venv ~/torq && ~/torq/bin/pip install torq-compiler torq-runtime"
_TORQ_HINT = f"{_TORQ_INSTALL} && tilegauge doctor --python ~/torq/bin/python"

TARGETS: dict[str, TargetKind[Any]] = {
    "cpu": TargetKind(detect_cpu, CpuSpace, INSTALL, "LLVM_CPU", plan_space=plan_space),
    "vulkan": _vulkan("sudo apt-get install libvulkan1 mesa-vulkan-drivers", "VULKAN_SPIRV"),
    "cuda": _card("sudo apt-get install nvidia-driver  # on a machine with an NVIDIA GPU", "CUDA"),
    "rocm": _card("sudo amdgpu-install --usecase=hip  # on a machine with an AMD GPU", "ROCM"),
    "torq": TargetKind(detect_torq, DefaultSpace, _TORQ_HINT, native_dtype="i8"),
}
