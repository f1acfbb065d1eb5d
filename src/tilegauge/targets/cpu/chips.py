"""The caches of each family of CPUs, and what its cores share. The figures are rough, and only rank configurations."""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

_KIB, _MIB = 1 << 10, 1 << 20
# What one core can draw, in bytes a cycle.
_CORE_FROM_L3, _CORE_FROM_MEMORY = 16, 6


@dataclass(frozen=True)
class Chip:
    """A CPU is made of clusters of cores, each with an L3 cache and a way to memory. Rates are in bytes a cycle."""

    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    cluster_cores: int
    l3_rate: float  # for all the cores of a cluster together
    memory_rate: float  # likewise
    barrier_cycles: int = 2000  # for each doubling of the threads that meet

    def clusters(self, threads: int) -> int:
        return math.ceil(threads / self.cluster_cores)

    def with_cluster_of(self, cores: int) -> Self:
        """Returns the chip with so many cores to an L3 cache. More than usual bring their own bandwidth."""
        growth = max(1, cores / self.cluster_cores)
        return replace(self, cluster_cores=cores, l3_rate=self.l3_rate * growth, memory_rate=self.memory_rate * growth)

    def memory_share(self, threads: int) -> float:
        """Returns the rate at which each of so many busy threads reads memory."""
        return min(_CORE_FROM_MEMORY, self.memory_rate * self.clusters(threads) / threads)

    def cache_share(self, threads: int, size_bytes: float) -> float:
        """Returns the rate at which each of them reads data of that size again, once it has left the L2 cache."""
        if size_bytes > self.l3_bytes * self.clusters(threads):
            return self.memory_share(threads)
        return min(_CORE_FROM_L3, self.l3_rate * self.clusters(threads) / threads)


USUAL_CHIP = Chip(32 * _KIB, 256 * _KIB, 16 * _MIB, 8, 64, 12)
# By LLVM's names. The first that fits counts.
_CHIPS = {
    r"znver[12]": Chip(32 * _KIB, 512 * _KIB, 16 * _MIB, 4, 64, 8),
    r"znver3": Chip(32 * _KIB, 512 * _KIB, 32 * _MIB, 8, 128, 12),
    r"znver4": Chip(32 * _KIB, _MIB, 32 * _MIB, 8, 128, 14),
    r"znver\d+": Chip(48 * _KIB, _MIB, 32 * _MIB, 8, 128, 14),
    r"skylake-avx512|cascadelake|cooperlake": Chip(32 * _KIB, _MIB, 32 * _MIB, 24, 128, 36, 3000),
    r"icelake-server": Chip(48 * _KIB, 1280 * _KIB, 48 * _MIB, 32, 192, 56, 3000),
    r".*rapids.*": Chip(48 * _KIB, 2 * _MIB, 96 * _MIB, 48, 288, 84, 3000),
    r"(tiger|alder|raptor|meteor|arrow|lunar|panther)lake.*": Chip(48 * _KIB, 1280 * _KIB, 24 * _MIB, 8, 96, 14),
    r"haswell|broadwell|skylake": USUAL_CHIP,
    r"neoverse-.*|ampere.*|grace|cobalt.*": Chip(64 * _KIB, _MIB, 32 * _MIB, 64, 384, 96, 3000),
    r"cortex-a(7[6-9]|7\d\d).*|cortex-x.*": Chip(64 * _KIB, 512 * _KIB, 2 * _MIB, 4, 32, 6),
    r"cortex-a.*": Chip(32 * _KIB, 256 * _KIB, _MIB, 4, 16, 3),
}


def named_chip(name: str) -> Chip | None:
    """Returns None for an unknown name, and for one such as x86-64-v3 that stands for many families."""
    return next((chip for pattern, chip in _CHIPS.items() if re.fullmatch(pattern, name)), None)
