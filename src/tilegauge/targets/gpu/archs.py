"""Names of GPU architectures, and which of them suits a card."""

import re

ARCH_FLAGS = {"vulkan": "--iree-vulkan-target", "cuda": "--iree-cuda-target", "rocm": "--iree-rocm-target"}
# Where there is no device to ask. Vulkan's is IREE's own default, which every driver runs.
USUAL = {"vulkan": "vp_android_baseline_2022", "cuda": "sm_80", "rocm": "gfx942"}
# IREE cannot list what it takes, so these are put to it when a name is refused.
_GFX = ("908", "90a", 942, 950, 1010, 1030, 1100, 1101, 1102, 1103, 1150, 1151, 1200, 1201, 1250)
CANDIDATES = {
    "vulkan": (
        *(USUAL["vulkan"], "llvmpipe", "adreno", "valhall4", "arm5gen", "videocore_vii"),
        *("rdna1", "rdna2", "rdna3", "rdna4", "pascal", "volta", "turing", "ampere", "ada"),
    ),
    "cuda": tuple(f"sm_{number}" for number in (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 120, 121)),
    "rocm": tuple(f"gfx{number}" for number in _GFX),
}
# IREE gives these the A100's figure, and a kernel that took it at its word would not launch.
SHARED_BYTES = {"sm_86": 99 << 10}
_CAPABILITIES = {"h100": 90, "h200": 90, "hopper": 90, "b200": 100}
_NEWER = (90, 100, 103)  # cards for which Triton has code of their own, and IREE has none
_MOST_SHARED_BYTES = {80: 163 << 10, 87: 163 << 10, **dict.fromkeys(_NEWER, 227 << 10)}


def newer_capability(arch: str) -> int | None:
    """Returns that of an NVIDIA architecture that is too new for IREE, such as `sm_90` or `h100`."""
    found = re.fullmatch(r"sm_(\d+)a?", arch)
    capability = int(found[1]) if found else _CAPABILITIES.get(arch)
    return capability if capability in _NEWER else None


def most_shared_bytes(capability: int) -> int:
    """Returns what an NVIDIA card gives one workgroup."""
    return _MOST_SHARED_BYTES.get(capability, 99 << 10)


def capability_of(description: str) -> int | None:
    found = re.search(r"gpu-compute-capability: (\d+)\.(\d)", description)
    return int(found[1] + found[2]) if found else None


def for_cuda(capability: int) -> str:
    """PTX runs on every later card, so one that IREE does not know gets the code of an earlier one."""
    if capability in (86, 87, 89, 120, 121):
        return f"sm_{capability}"
    # For Volta and Turing, IREE picks an f16 instruction that they lack, and crashes.
    return "sm_80" if capability >= 80 else "sm_60"


def for_device(target: str, description: str) -> str:
    """`description` is what IREE's driver says of the device. Without one, the usual architecture."""
    if target == "cuda" and (capability := capability_of(description)):
        return for_cuda(capability)
    if name := target == "rocm" and re.search(r"gpu-arch-name: (gfx\w+)", description):
        return name[1]
    if target != "vulkan":
        return USUAL[target]
    matrices = "cooperativeMatrix=yes" in description
    by_sign = {
        "driver: llvmpipe": "llvmpipe",
        "vendor_id: 0x10de": "turing" if matrices else "pascal",
        "vendor_id: 0x1002": "rdna3" if matrices else "rdna2",
        "vendor_id: 0x5143": "adreno",
    }
    # Of the architectures with small types, Arm's asks the least of a driver.
    other = "valhall4" if "shaderInt8=yes shaderFloat16=yes" in description else USUAL[target]
    return next((arch for sign, arch in by_sign.items() if sign in description), other)
