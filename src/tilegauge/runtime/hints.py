"""Turns the runtime's complaints about a device or a module into errors that say what to do next."""

import re

from tilegauge.compiler.install import INSTALL_HINT
from tilegauge.core.errors import TilegaugeError
from tilegauge.runtime.backend import Runtime

_DEVICE_HINTS = {
    "vulkan": "install a Vulkan driver (Debian's mesa-vulkan-drivers needs no GPU), or use `bench --compile-only`",
    "cuda": "it needs an NVIDIA GPU and its driver, and without them only `bench --compile-only` works",
    "hip": "it needs an AMD GPU and ROCm, and without them only `bench --compile-only` works",
    "torq": "give --python the interpreter of an environment that has torq-runtime and torq-compiler",
}
_FLAG_HINTS = {
    r"Unsupported TorqHw": "there is no such Torq hardware here; leave out --torq_hw_type for the simulator",
    r"flag '": "the runtime does not take one of --runtime-flags",
}
_MODULE_HINTS = {
    r"version mismatch|required module features|signature mismatch|import .* not (registered|found)": (
        "the module was compiled by another release of IREE than this runtime; compile it again, or give "
        "--python an interpreter whose iree-base-runtime (or torq-runtime) is of the compiler's release"
    ),
    r"io_parameters|no provider registered|no parameter found": (
        "the module needs its parameters; give --parameters SCOPE=FILE.irpa, under the scope that it names"
    ),
    r"not found or unavailable|INCOMPATIBLE": (
        "the module has no code for this device; leave out -d, or compile it for that device"
    ),
    r"FlatBuffer|[Zz][Ii][Pp] ": "the module is damaged or cut short; compile or copy it again",
}


def _matching(hints: dict[str, str], reason: str) -> str | None:
    return next((hint for pattern, hint in hints.items() if re.search(pattern, reason)), None)


def device_error(runtime: Runtime, reason: str) -> TilegaugeError:
    """For a runtime that does not start, or cannot open its device."""
    driver = runtime.driver.partition("://")[0]
    if hint := _matching(_FLAG_HINTS, reason):
        return TilegaugeError(f"{hint} ({reason})")
    if driver in _DEVICE_HINTS:
        return TilegaugeError(f"there is no {runtime.driver} device ({reason}); {_DEVICE_HINTS[driver]}")
    if "no driver of that name" in reason:
        return TilegaugeError(f"this runtime has no driver {driver!r}; choose another with -d ({reason})")
    if runtime.tools:
        return TilegaugeError(f"that build opens no {driver} device ({reason}); check --iree-bin-dir")
    hint = "check --python: it needs NumPy, and an IREE runtime that loads there" if runtime.python else INSTALL_HINT
    return TilegaugeError(f"IREE's runtime does not start ({reason}); {hint}")


def module_error(runtime: Runtime, reason: str) -> TilegaugeError:
    """For a module that does not load."""
    hint = _matching(_MODULE_HINTS | _FLAG_HINTS, reason)
    return TilegaugeError(f"{hint} ({reason})" if hint else f"cannot set up the model on {runtime.driver!r}: {reason}")
