"""Writes small programs with chosen loops and tiles, for the tests of causes and for their benchmark."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

LANES = 16 if " avx512f " in Path("/proc/cpuinfo").read_text() else 8
ROWS = 8 if LANES == 16 else 4  # of a matmul's register tile that is two vectors wide


@dataclass(frozen=True)
class Program:
    source: str
    flags: Sequence[str] = ()
    arch: str = "host"

    def compiled(self, path):
        """Writes the source there, and returns the module that stock IREE makes of it."""
        path, module = Path(path), Path(path).with_suffix(".vmfb")
        path.write_text(self.source)
        flags = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu", *self.flags]
        if self.arch.startswith(("cortex", "neoverse")):
            flags.append("--iree-llvmcpu-target-triple=aarch64-linux-gnu")
        flags.append(f"--iree-llvmcpu-target-cpu={self.arch}")
        subprocess.run([Path(sys.executable).with_name("iree-compile"), *flags, path, "-o", module], check=True)
        return module


def tiles(workgroup, vector, depth=0):
    """Returns the attribute that fixes an op's tiles. With `depth`, the op has one more loop, which it sums."""
    summed = [0] if depth else []
    levels = f"distribution = {[*workgroup, *summed]}, vector_common_parallel = {[*vector, *summed]}"
    if depth:
        levels += f", vector_reduction = {[*(0 for _ in vector), depth]}"
    pipeline = "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>"
    config = f"lowering_config = #iree_cpu.lowering_config<{levels}>, translation_info = {pipeline}"
    return f"compilation_info = #iree_codegen.compilation_info<{config}>"


def nest(loops, body, types="f32", tiled="", flags=(), arch="host", **sizes):
    """Returns one linalg.generic. `loops` is as in einsum. `body` makes %y of %a, %b and the running result %r."""
    operands = loops.replace("->", ",").split(",")
    elements = types.split() if " " in types else [types] * len(operands)
    tensors = [
        f"tensor<{''.join(f'{sizes[loop]}x' for loop in axes)}{element}>"
        for axes, element in zip(operands, elements, strict=True)
    ]
    *inputs, result = tensors
    maps = ", ".join(f"affine_map<({', '.join(sizes)}) -> ({', '.join(axes)})>" for axes in operands)
    iterators = ", ".join('"parallel"' if loop in operands[-1] else '"reduction"' for loop in sizes)
    names = [f"%x{number}" for number in range(len(inputs))]
    scalars = ", ".join(f"%{name}: {type}" for name, type in zip([*"abc"[: len(inputs)], "r"], elements, strict=True))
    source = f"""
func.func @main({", ".join(map(": ".join, zip(names, inputs, strict=True)))}) -> {result} {{
  %zero = arith.constant {"0" if elements[-1].startswith("i") else "0.0"} : {elements[-1]}
  %empty = tensor.empty() : {result}
  %start = linalg.fill ins(%zero : {elements[-1]}) outs(%empty : {result}) -> {result}
  %result = linalg.generic {{indexing_maps = [{maps}], iterator_types = [{iterators}]}}
      ins({", ".join(names)} : {", ".join(inputs)}) outs(%start : {result}) attrs = {{{tiled}}} {{
  ^bb0({scalars}):
    {body}
    linalg.yield %y : {elements[-1]}
  }} -> {result}
  return %result : {result}
}}"""
    return Program(source, flags, arch)


SUM = "%y = arith.addf %a, %r : f32"
ADD = "%y = arith.addf %a, %b : f32"
PRODUCT = "%p = arith.mulf %a, %b : f32  %y = arith.addf %p, %r : f32"
SQUARES = "%p = arith.mulf %a, %a : f32  %y = arith.addf %p, %r : f32"


def repeated(step, count):
    """Returns a body that applies `step` so many times, each time making {new} of {old}."""
    names = ["%a", *(f"%t{number}" for number in range(count - 1)), "%y"]
    return "\n".join(step.format(old=old, new=new) for old, new in pairwise(names))


HORNER = "{new} = math.fma {old}, %a, %b : f32"


def matmul(vector=(ROWS, 2 * LANES), workgroup=(64, 64), loops="mk,kn->mn", m=256, n=256, k=256, depth=4, **options):
    return nest(loops, PRODUCT, tiled=tiles(workgroup, vector, depth), m=m, n=n, k=k, **options)


def each(body, loops="i,i->i", i=256 * 1024, **options):
    return nest(loops, body, i=i, **options)


def lookup(index, arch="host"):
    """Returns a program that reads a table at `index`, which is made of the random bits %bits or the position %j."""
    body = f"""%j = linalg.index 1 : index  %wide = arith.bitcast %a : f32 to i32
    %mask = arith.constant 4095 : i32  %low = arith.andi %wide, %mask : i32
    %bits = arith.index_cast %low : i32 to index
    %entry = tensor.extract %table[{index}] : tensor<4096xf32>  %y = arith.addf %entry, %a : f32"""
    source = nest("ij->ij", body, i=128, j=4096).source
    return Program(source.replace("@main(", "@main(%table: tensor<4096xf32>, "), arch=arch)


def steps(count, size):
    """Returns a loop on the host, whose every step is a dispatch on `size` elements."""
    type = f"tensor<{size}xf32>"
    return Program(f"""
func.func @main(%x: {type}) -> {type} {{
  %first = arith.constant 0 : index  %one = arith.constant 1 : index  %count = arith.constant {count} : index
  %result = scf.for %step = %first to %count step %one iter_args(%old = %x) -> {type} {{
    %new = arith.maximumf %old, %x : {type}
    %half = arith.subf %new, %x : {type}
    scf.yield %half : {type}
  }}
  return %result : {type}
}}""")


def polynomial(workgroup, vector, degree=8, **options):
    return each(repeated(HORNER, degree), tiled=tiles([workgroup], [vector]), **options)


def column_sums(vector, workgroup=512, i=256, j=1024):
    return nest("ij->j", SUM, tiled=tiles([workgroup], [vector], 1), j=j, i=i)
