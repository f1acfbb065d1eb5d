"""The host: its cores, caches and memory."""

import math
import os
import platform
import re
from collections.abc import Collection, Mapping, Sequence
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


def _cgroup_values(controller: str, name: str) -> list[list[str]]:
    """Returns the words of a file in this process' control group and in each above it, since all their limits hold."""
    values = []
    for line in _read("/proc/self/cgroup").splitlines() or [f"0:{controller}:/"]:
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            folders = [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]
            values += [_read(Path("/sys/fs/cgroup", controller, folder, name)).split() for folder in folders]
    return list(filter(None, values))


def cpu_quota() -> float:
    """Returns the cores' worth of time that every control group allows, in version 2 and in version 1."""
    quotas, periods = (_cgroup_values("cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    pairs = [*_cgroup_values("", "cpu.max"), *(quota + period for quota, period in zip(quotas, periods, strict=False))]
    return min((int(pair[0]) / int(pair[-1]) for pair in pairs if pair[0].isdigit()), default=math.inf)


def allowed_cpus() -> Collection[int]:
    """The logical CPUs that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def _physical_cores() -> int:
    """Sibling threads share the arithmetic units, so count once."""
    return len({_read(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list") or n for n in allowed_cpus()})


def usable_cores() -> int:
    """Physical cores that this process may keep busy."""
    return max(1, math.floor(min(_physical_cores(), cpu_quota())))


def _numa_nodes() -> int:
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def thread_flags(threads: int, runtime_flags: Sequence[str] = ()) -> list[str]:
    """Returns the flags that give IREE's runtime that many threads.

    The runtime pins one to each core of a NUMA node, and follows the user's own flags on which cores.
    Any other number of threads takes a count, which unpins them: fewer would share the same cores in every process.
    """
    is_chosen = any(flag.startswith("--task_topology_") for flag in runtime_flags)
    is_pinned = is_chosen or _physical_cores() // _numa_nodes() <= threads <= usable_cores() // _numa_nodes()
    count = [] if is_pinned else [f"--task_topology_group_count={threads}"]
    return [*count, f"--task_topology_max_group_count={threads}"]


def this_machine() -> Machine:
    caches = dict(_USUAL_CACHE_BYTES)
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        size = re.fullmatch(r"([1-9]\d*)K\n", _read(folder / "size"))
        if size and _read(folder / "type").strip() != "Instruction":
            caches[int(_read(folder / "level"))] = int(size[1]) << 10
    model = re.search(r"^model name\s*: (.+)", _read("/proc/cpuinfo"), re.MULTILINE)
    system, cpu = f"{platform.system()} {platform.machine()}", model[1] if model else platform.machine()
    return Machine(platform.node(), system, cpu, usable_cores(), caches[1], caches[2], caches[3])


def cores_sharing_l3() -> int:
    """Returns how many physical cores share the first one's L3 cache, or 0 if the system does not say."""
    folder = Path("/sys/devices/system/cpu/cpu0")
    masks = _read(folder / "cache/index3/shared_cpu_map"), _read(folder / "topology/thread_siblings")
    sharing, siblings = (int(mask.replace(",", "").strip() or "0", 16).bit_count() for mask in masks)
    return sharing // max(1, siblings)


def cpu_info() -> str:
    """Returns /proc/cpuinfo without its repeated lines."""
    return "\n".join(dict.fromkeys(_read("/proc/cpuinfo").splitlines()))


def host_has_avx() -> bool:
    return " avx " in _read("/proc/cpuinfo")


def usable_memory_bytes() -> int:
    """The least of free memory, the container's limit and this process' own limit."""
    import resource  # Windows has none

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    if available := re.search(r"^MemAvailable:\s*(\d+) kB", _read("/proc/meminfo"), re.MULTILINE):
        limits.append(int(available[1]) << 10)
    groups = [*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    limits += [int(words[0]) for words in groups if words[0].isdigit()]
    if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(own)
    return min(limits)
