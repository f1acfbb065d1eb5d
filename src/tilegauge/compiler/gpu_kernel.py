"""What one GPU kernel's generated code asks of the device."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class GpuKernel:
    name: str
    workgroup_threads: int
    shared_bytes: int
    matrix_instructions: int  # mma.sync, MFMA or WMMA, as often as they stand in the code
    registers: int | None = None  # of one thread; PTX has none until it is assembled
    spill_bytes: int | None = None
