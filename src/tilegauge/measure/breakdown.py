"""A profile's dispatches as rows, with what the source says of each."""

from collections.abc import Mapping, Sequence
from typing import cast

from tilegauge.ir.origins import Origin
from tilegauge.records.schema import Breakdown, DispatchRow, MemoryFields, Roofs
from tilegauge.runtime.recording import DispatchTime, Recording


def dispatch_rows(
    dispatches: Sequence[DispatchTime], origins: Mapping[str, Origin], roofs: Roofs | None = None, cache_bytes: int = 0
) -> list[DispatchRow]:
    """With `roofs`, a row also says how near its dispatch comes to the lower of the two."""
    rows = []
    for dispatch in dispatches:
        known = vars(dispatch) | (vars(origins[dispatch.name]) if dispatch.name in origins else {})
        row = cast(DispatchRow, {key: value for key, value in known.items() if value is not None})
        flops, size_bytes = row.get("flops"), row.get("bytes")
        if flops is not None and size_bytes is not None and dispatch.median_ns:
            row["gflops"] = float(f"{flops / dispatch.median_ns:.4g}")
            if roofs:
                gbps = roofs["cache_gbps"] if size_bytes <= cache_bytes / 2 else roofs["memory_gbps"]
                compute_ns, memory_ns = flops / roofs["gflops"], size_bytes / gbps
                row["bound"] = "compute" if compute_ns >= memory_ns else "memory"
                row["roof_percent"] = round(100 * max(compute_ns, memory_ns) / dispatch.median_ns, 1)
        rows.append(row)
    return rows


def breakdown(
    recording: Recording, origins: Mapping[str, Origin], roofs: Roofs | None = None, cache_bytes: int = 0
) -> Breakdown:
    fields: Breakdown = {"kernels": dispatch_rows(recording.dispatches, origins, roofs, cache_bytes)}
    if recording.reason:
        fields["kernels_reason"] = recording.reason
    if recording.dropped_records is not None:
        fields["dropped_records"] = recording.dropped_records
    if roofs:
        fields["roofs"] = roofs
    return fields


def with_pools(memory: MemoryFields, recording: Recording) -> MemoryFields:
    """Adds the device's pools to its peak, since the allocator's own count leaves them out."""
    memory = memory.copy()
    if recording.pool_peak_bytes is not None:
        memory["pool_peak_bytes"] = recording.pool_peak_bytes
        if (peak := memory.get("device_peak_bytes")) is not None:
            memory["device_peak_bytes"] = peak + recording.pool_peak_bytes
    return memory
