"""What the PTX or AMD assembly says of each kernel."""

import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilegauge.compiler.build import Binary, Build, GpuKernel
from tilegauge.compiler.process import run
from tilegauge.core.files import read_whole, write_whole
from tilegauge.ir.ops import Op

_CUDA, _ROCM = "--iree-hal-target-device=cuda", "--iree-hal-target-device=hip"
_VGPR_BYTES = 4


def dump_flags(build: Build, folder: Path) -> list[str]:
    """Returns the flags that leave in `folder` what `read_kernels` needs. Only CUDA and ROCm have any."""
    if _CUDA in build.flags:
        return [f"--iree-hal-dump-executable-binaries-to={folder}"]
    return [f"--iree-hal-dump-executable-intermediates-to={folder}"] if _ROCM in build.flags else []


def read_kernels(folder: Path, lowered: Op | None) -> list[GpuKernel]:
    """Returns all the kernels of a module. `lowered` is that module at `executable-targets`, if it could be read."""
    kernels = [kernel for path in sorted(folder.glob("*.ptx")) for kernel in _ptx_kernels(path.read_text(), lowered)]
    return kernels + [kernel for path in sorted(folder.glob("*.rocmasm")) for kernel in _amd_kernels(path.read_text())]


def _ptx_kernels(ptx: str, lowered: Op | None) -> Iterator[GpuKernel]:
    # Shared memory is allocated at the launch, so only the lowered module has its size.
    exports = lowered.walk("hal.executable.export") if lowered else ()
    shared_bytes = {op.symbol.replace("$", "_"): op.integer("workgroup_local_memory") for op in exports}
    for entry in ptx.split(".entry ")[1:]:
        name = entry.partition("(")[0]
        threads = re.search(r"\.(?:max|req)ntid ([\d, ]+)", entry)
        count = math.prod(map(int, threads[1].split(","))) if threads else 0
        products = len(re.findall(r"\bmma\.sync|wgmma\.mma_async|tcgen05\.mma", entry))
        yield GpuKernel(name, count, shared_bytes.get(name.replace("$", "_")) or 0, products)


def _amd_kernels(assembly: str) -> Iterator[GpuKernel]:
    code, _, metadata = assembly.partition("amdhsa.kernels:")
    for entry in re.split(r"^  - ", metadata, flags=re.MULTILINE):
        if "name" in (found := dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE))):
            body = code.partition(f"\n{found['name']}:")[2].partition(".Lfunc_end")[0]
            threads, shared_bytes = int(found["max_flat_workgroup_size"]), int(found["group_segment_fixed_size"])
            registers, spill_bytes = int(found["vgpr_count"]), _VGPR_BYTES * int(found["vgpr_spill_count"])
            products = len(re.findall(r"\bv_(?:mfma|wmma)", body))
            yield GpuKernel(found["name"], threads, shared_bytes, products, registers, spill_bytes)


def assembled(binary: Binary) -> tuple[list[GpuKernel], str]:
    """Returns the kernels with their registers and spills, and the reason if PTX could not be assembled for those."""
    if all(kernel.registers is not None for kernel in binary.kernels):
        return list(binary.kernels), ""
    if not (ptxas := shutil.which("ptxas")):
        return list(binary.kernels), "ptxas is not on the PATH"
    counts, reason = _assemble(ptxas, binary.path)
    return [replace(kernel, **counts.get(kernel.name, {})) for kernel in binary.kernels], reason


@lru_cache(maxsize=64)  # a module is named by its hash, and holds several builds
def _assemble(ptxas: str, module: Path) -> tuple[dict[str, dict[str, Any]], str]:
    counts = {}
    for ptx in re.findall(rb"\.version \d+\.\d+\s+\.target [^\0]+", read_whole(module)):
        arch = ptx.partition(b".target ")[2].split()[0].decode()
        with TemporaryDirectory() as scratch:
            write_whole(source := Path(scratch, "kernels.ptx"), ptx)
            child = run([ptxas, "-v", f"-arch={arch}", str(source), "-o", f"{scratch}/kernels.cubin"], 300)
        if child.status:
            return {}, " ".join(child.output.partition("\n")[0].split()) or "ptxas failed"
        report = r"entry function '([^']+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        for name, spills, registers in re.findall(report, child.output, re.DOTALL):
            counts[name] = {"registers": int(registers), "spill_bytes": int(spills)}
    return counts, ""
