"""A GPU's roofs: the best that we or the vendor's library reach on large matmuls, as BLAS gives the CPU's."""

import math
from collections.abc import Collection
from dataclasses import asdict
from typing import cast

from tilegauge.api.bench import bench
from tilegauge.api.options import BenchOptions
from tilegauge.core.digest import digest
from tilegauge.core.settings import Settings
from tilegauge.frontends.ops.matmul import Matmul
from tilegauge.records.schema import BenchRow, Roofs
from tilegauge.targets.gpu.target import Gpu
from tilegauge.tuning.session import open_session, recorded_settings

_CONFIGS = 5
_SIDE, _SOFTWARE_SIDE = 2048, 128
_DTYPES = {"gflops": "f32", "half_gflops": "f16", "integer_gops": "i8"}
_STREAMED_COLUMNS = 4096
_CACHES_FOR_MEMORY_ROOF = 4


def gpu_roofs(settings: Settings, gpu: Gpu, narrow: Collection[str]) -> Roofs | None:
    """`narrow` names the roofs for 16-bit floats and bytes that are wanted too. The trial store keeps each roof."""
    side = _SOFTWARE_SIDE if gpu.is_software else _SIDE
    problems = {name: Matmul(m=side, n=side, k=side, dtype=_DTYPES[name]) for name in ("gflops", *narrow)}
    for name, caches in (("cache_gbps", 1 / 2), ("memory_gbps", _CACHES_FOR_MEMORY_ROOF)):
        rows = 2 ** math.floor(math.log2(caches * gpu.cache_bytes / (4 * _STREAMED_COLUMNS)))
        problems[name] = Matmul(m=1, n=_STREAMED_COLUMNS, k=rows)
    with open_session(settings, runs=False) as session:
        scope = digest("roofs", session.machine, recorded_settings(settings))
        roofs = {name: record["rate"] for name, record in session.store.read(scope).items() if name in problems}
        options = {key: value for key, value in asdict(settings).items() if key in BenchOptions.__annotations__}
        options["peer"] = not gpu.is_software
        for name in problems.keys() - roofs.keys():
            measured = bench(problems[name], configs=2 if gpu.is_software else _CONFIGS, **options).results
            if rate := max(_rate(row, name) for row in measured):
                roofs[name] = float(f"{rate:.3g}")
                session.store.write(scope, name, {"rate": roofs[name]})
    return cast(Roofs, roofs) if roofs.keys() >= Roofs.__required_keys__ else None


def _rate(row: BenchRow, roof: str) -> float:
    times_ns = [row["median_ns"], row.get("peer_median_ns") if row.get("peer", "").endswith("(GPU)") else None]
    work = row.get("bytes") if roof.endswith("gbps") else row.get("flops")
    return max((work / time_ns for time_ns in times_ns if time_ns and work), default=0)
