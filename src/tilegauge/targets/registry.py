"""The targets, by the names that `--target` takes."""

from typing import Any

from tilegauge.targets.cpu.kind import CPU
from tilegauge.targets.gpu.kind import CUDA, ROCM, VULKAN
from tilegauge.targets.target import TargetKind
from tilegauge.targets.torq import TORQ

TARGETS: dict[str, TargetKind[Any]] = {"cpu": CPU, "vulkan": VULKAN, "cuda": CUDA, "rocm": ROCM, "torq": TORQ}
