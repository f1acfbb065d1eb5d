"""What the PTX or AMD assembly says of each kernel."""

from __future__ import annotations

import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tilegauge.compiler.build import Binary, Build
from tilegauge.compiler.gpu_kernel import GpuKernel
from tilegauge.compiler.process import run
from tilegauge.core.files import read_whole, write_whole
from tilegauge.ir.reading import WITHOUT_WEIGHTS

_CUDA, _ROCM = "--iree-hal-target-device=cuda", "--iree-hal-target-device=hip"
_VGPR_BYTES = 4


def dump_flags(build: Build, folder: Path) -> list[str]:
    """Those that leave in `folder` what `read_kernels` needs."""
    flags = [f"--iree-hal-dump-executable-binaries-to={folder}"] * (_CUDA in build.flags)
    flags += [f"--iree-hal-dump-executable-intermediates-to={folder}"] * (_ROCM in build.flags)
    if _CUDA in build.flags and isinstance(build.source, Path):
        # Shared memory is allocated at the launch, so only the lowered module has its size. Generated builds dump it.
        flags += [f"--dump-compilation-phases-to={folder}", *WITHOUT_WEIGHTS]
    return flags


def read_kernels(folder: Path, lowered: str, build: Build) -> tuple[GpuKernel, ...]:
    """Those of a generated build's function, which may share its module; or all those of a file."""
    kernels = [kernel for path in sorted(folder.glob("*.ptx")) for kernel in _ptx_kernels(path.read_text(), lowered)]
    kernels += [kernel for path in sorted(folder.glob("*.rocmasm")) for kernel in _amd_kernels(path.read_text())]
    if not kernels or isinstance(build.source, Path):
        return tuple(kernels)
    body = lowered.partition(f"util.func public @{build.function}(")[2].partition("\n  }")[0]
    return tuple(kernel for kernel in kernels if f"::@{kernel.name} " in body or f"::@{kernel.name}(" in body)


def _ptx_kernels(ptx: str, lowered: str) -> Iterator[GpuKernel]:
    exports = re.findall(
        r"hal\.executable\.export public @([\w$]+).*?\n +\} (?:attributes )?([<{][^\n]*)", lowered, re.S
    )
    attributes = {name.replace("$", "_"): text for name, text in exports}
    for entry in ptx.split(".entry ")[1:]:
        name = entry.partition("(")[0]
        threads = re.search(r"\.(?:max|req)ntid ([\d, ]+)", entry)
        shared = re.search(r"workgroup_local_memory = (\d+)", attributes.get(name.replace("$", "_"), ""))
        yield GpuKernel(
            name,
            math.prod(map(int, threads[1].split(","))) if threads else 0,
            int(shared[1]) if shared else 0,
            entry.count("mma.sync"),
        )


def _amd_kernels(assembly: str) -> Iterator[GpuKernel]:
    code, _, metadata = assembly.partition("amdhsa.kernels:")
    for entry in re.split(r"^  - ", metadata, flags=re.MULTILINE):
        if "name" in (found := dict(re.findall(r"^    \.(\w+): +(\S+)$", entry, re.MULTILINE))):
            body = code.partition(f"\n{found['name']}:")[2].partition(".Lfunc_end")[0]
            yield GpuKernel(
                found["name"],
                int(found["max_flat_workgroup_size"]),
                int(found["group_segment_fixed_size"]),
                len(re.findall(r"\bv_(?:mfma|wmma)", body)),
                int(found["vgpr_count"]),
                _VGPR_BYTES * int(found["vgpr_spill_count"]),
            )


def assembled(binary: Binary) -> tuple[list[GpuKernel], str]:
    """Its kernels with their registers and spills; and, where PTX could not be assembled to learn those, why not."""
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
