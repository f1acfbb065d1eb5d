"""The host: its cores, caches and memory."""

from __future__ import annotations

import os
import platform
import re
import resource
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Used where the system does not say: small enough to hold on any current core.
_USUAL_CACHE_BYTES = {1: 32 << 10, 2: 256 << 10, 3: 4 << 20}


@dataclass(frozen=True)
class Machine:
    host: str
    system: str
    cpu: str
    cores: int
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int


def last_cache_bytes(machine: Mapping[str, Any]) -> int:
    """Returns the size of the largest cache, from a result's `machine`."""
    return int(max(machine["l2_bytes"], machine["l3_bytes"]))


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def usable_cores() -> int:
    """Physical cores that this process may run on. Sibling threads share the arithmetic units, so count once."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return len({_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus})


def this_machine() -> Machine:
    caches = dict(_USUAL_CACHE_BYTES)
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)K\n", _read(folder / "size"))
        if size and _read(folder / "type").strip() != "Instruction":
            caches[int(_read(folder / "level"))] = int(size[1]) << 10
    model = re.search(r"^model name\s*: (.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    system, cpu = f"{platform.system()} {platform.machine()}", model[1] if model else platform.machine()
    return Machine(platform.node(), system, cpu, usable_cores(), caches[1], caches[2], caches[3])


def cpu_info() -> str:
    """Returns /proc/cpuinfo without its repeated lines."""
    return "\n".join(dict.fromkeys(_read("/proc/cpuinfo").splitlines()))


def host_has_avx() -> bool:
    return " avx " in _read("/proc/cpuinfo")


def usable_memory_bytes() -> int:
    """The least of free memory, the container's limit and this process' own limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if available := re.search(r"^MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"), re.MULTILINE):
        limits.append(int(available[1]) << 10)
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        if (text := _read(path).strip()).isdigit():
            limits.append(int(text))
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(own)
    return min(limits)
