"""A program that compiles Triton kernels to PTX, and needs no card.

Each argument is a kernel's `.py` file, with its options beside it in a `.options` file. Its outcome goes to a `.json`
file there: `ptx` and `shared_bytes`, or an `error`.
"""

import json
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any


def _plain(ptx: str, parameters: int) -> str:
    """Drops the comments, and the unused pointers to scratch memory that Triton adds after the kernel's own."""
    ptx = re.sub(r"\n+", "\n", re.sub(r"[ \t]*//.*", "", ptx))
    found = re.search(r"\.entry \w+\((.*?)\n\)", ptx, re.DOTALL)
    assert found
    declared = found[1].split(",")
    if any(ptx.count(added.split()[-1]) > 1 for added in declared[parameters:]):
        raise ValueError("the kernel needs scratch memory, which IREE does not give it")
    return ptx[: found.start(1)] + ",".join(declared[:parameters]) + ptx[found.end(1) :]


def _compiled(
    source: Path,
    function: str,
    types: list[str],
    capability: int,
    ptx_version: int | None,
    warps: int,
    stages: int,
    alignments: list[tuple[int, int]],
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    CUDABackend.make_cubin = lambda *_, **__: b""  # the card's driver assembles the PTX
    kernel = runpy.run_path(str(source))[function]
    # Without this promise there are no wide or asynchronous copies.
    aligned = {(at,): [["tt.divisibility", size]] for at, size in alignments}
    # An epilogue must round as its source does. The contraction's own multiply-adds stay fused.
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False, "ptx_version": ptx_version}
    program = triton.compiler.ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), {}, aligned)
    compiled = triton.compile(program, target=GPUTarget("cuda", capability, 32), options=options)
    return {"ptx": _plain(compiled.asm["ptx"], len(types)), "shared_bytes": compiled.metadata.shared}


def main() -> None:
    scratch = str(Path(sys.argv[1]).parent)
    os.environ.update(TRITON_CACHE_DIR=scratch, TRITON_DISABLE_LINE_INFO="1", TRITON_INTERPRET="0")
    for source in map(Path, sys.argv[1:]):
        try:
            outcome = _compiled(source, **json.loads(source.with_suffix(".options").read_text()))
        except Exception as error:
            outcome = {"error": (str(error).strip() or type(error).__name__).splitlines()[-1]}
        source.with_suffix(".partial").write_text(json.dumps(outcome))
        source.with_suffix(".partial").replace(source.with_suffix(".json"))


if __name__ == "__main__":
    main()
