"""Small programs that are slow for a known cause, each with the one change that removes it, and others near their roof.

The kinds that count as right follow from the change. The programs of `HELD_OUT` had no part in making the cost model.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

REASSOCIATE = "--iree-llvmcpu-reassociate-fp-reductions"
ONE_WORKGROUP = "--iree-llvmcpu-disable-distribution"
LANES = 16 if " avx512f " in Path("/proc/cpuinfo").read_text() else 8
ROWS = 8 if LANES == 16 else 4  # of a matmul's register tile that is two vectors wide


@dataclass(frozen=True)
class Program:
    source: str
    flags: Sequence[str] = ()
    arch: str = "host"


@dataclass(frozen=True)
class Slow:
    program: Program
    change: str
    changed: Program
    kinds: Sequence[str]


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


def lookup(index):
    """Returns a program that reads a table at `index`, which is made of the random bits %bits or the position %j."""
    body = f"""%j = linalg.index 1 : index  %wide = arith.bitcast %a : f32 to i32
    %mask = arith.constant 4095 : i32  %low = arith.andi %wide, %mask : i32
    %bits = arith.index_cast %low : i32 to index
    %entry = tensor.extract %table[{index}] : tensor<4096xf32>  %y = arith.addf %entry, %a : f32"""
    source = nest("ij->ij", body, i=128, j=4096).source
    return Program(source.replace("@main(", "@main(%table: tensor<4096xf32>, "))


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


def by_flag(program, flag, *kinds):
    return Slow(program, f"`{flag}`", replace(program, flags=(*program.flags, flag)), kinds)


def without_flag(program, flag, *kinds):
    return Slow(replace(program, flags=(flag,)), f"without `{flag}`", program, kinds)


def by_arch(program, arch, better, *kinds):
    return Slow(replace(program, arch=arch), f"`--arch {better}`", replace(program, arch=better), kinds)


def polynomial(workgroup, vector, degree=8, **options):
    return each(repeated(HORNER, degree), tiled=tiles([workgroup], [vector]), **options)


def column_sums(vector, workgroup=512, i=256, j=1024):
    return nest("ij->j", SUM, tiled=tiles([workgroup], [vector], 1), j=j, i=i)


AVX2 = {"arch": "x86-64-v3"}
FLOORED = "%q = arith.divf %a, %b : f32  %f = math.floor %q : f32  %p = arith.mulf %f, %b : f32"
WIDENED = "%e = arith.extf %a : f32 to f64  %m = arith.mulf %e, %e : f64  %y = arith.truncf %m : f64 to f32"
THROUGH_INTEGERS = "{new}i = arith.fptosi {old} : f32 to i32  {new} = arith.sitofp {new}i : i32 to f32"

SLOW = {
    "sum of a vector": by_flag(nest("i->", SUM, i=1_000_000), REASSOCIATE, "scalar"),
    "dot product, AVX2": by_flag(nest("i,i->", PRODUCT, i=500_000, **AVX2), REASSOCIATE, "scalar"),
    "matmul, an element at a time": Slow(matmul((8, 1), depth=1), "vector tiles", matmul(), ["scalar"]),
    "polynomial, an element at a time": Slow(
        polynomial(32768, 1), "vector tiles", polynomial(32768, LANES), ["scalar"]
    ),
    "matmul on 16-byte vectors": Slow(matmul((8, 4)), "wide vectors", matmul((8, LANES)), ["narrow_vectors"]),
    "polynomial for SSE": by_arch(
        each(repeated("{new}p = arith.mulf {old}, %a : f32  {new} = arith.addf {new}p, %b : f32", 12)),
        "x86-64-v2",
        "host",
        "narrow_vectors",
    ),
    "matmul with one accumulator": Slow(
        matmul((1, LANES), (64, LANES), depth=8), "more accumulators", matmul((8, LANES), (64, LANES)), ["dependence"]
    ),
    "matmul with 64 accumulators, AVX2": Slow(
        matmul((16, 32), depth=1, **AVX2), "a tile that fits", matmul((4, 16), depth=1, **AVX2), ["spills"]
    ),
    "matmul with a transposed RHS": Slow(
        matmul((6, LANES), (48, 64), "mk,nk->mn", m=240, depth=LANES),
        "a plain RHS",
        matmul((6, LANES), (48, 64), m=240, depth=LANES),
        ["shuffles"],
    ),
    "table lookup": Slow(lookup("%bits"), "the table in order", lookup("%j"), ["gathers"]),
    "remainder": Slow(
        each("%y = arith.remf %a, %b : f32"),
        "a division and a floor",
        each(f"{FLOORED}  %y = arith.subf %a, %p : f32"),
        ["library_calls"],
    ),
    "f16 without F16C": by_arch(
        each("%y = arith.mulf %a, %b : f16", types="f16"), "x86-64-v2", "x86-64-v3", "library_calls"
    ),
    "eight divisions": Slow(
        each(repeated("{new} = arith.divf %b, {old} : f32", 8)),
        "products",
        each(repeated("{new} = arith.mulf %b, {old} : f32", 8)),
        ["divisions"],
    ),
    "rows that are read by columns": Slow(
        column_sums(LANES, i=4096, j=4096), "whole lines in a row", column_sums(16 * LANES, i=4096, j=4096), ["memory"]
    ),
    "matmul in one workgroup": Slow(matmul(workgroup=(256, 256)), "16 workgroups", matmul(), ["few_workgroups"]),
    "workgroups of one vector": Slow(
        polynomial(LANES, LANES, 2),
        "8 workgroups",
        polynomial(32768, LANES, 2),
        ["small_workgroups"],
    ),
    "a thousand small steps": Slow(steps(1000, 64), "ten large steps", steps(10, 6400), ["between_kernels"]),
}

HELD_OUT = {
    "sum of squares": by_flag(nest("i->", SQUARES, i=786_432), REASSOCIATE, "scalar"),
    "column sums, an element at a time": Slow(
        column_sums(1, 16, i=8192, j=32), "vector tiles", column_sums(16, 16, i=8192, j=32), ["scalar"]
    ),
    "matmul for a generic CPU": by_arch(
        nest("mk,kn->mn", PRODUCT, m=192, n=192, k=192), "generic", "host", "narrow_vectors"
    ),
    "matmul with two accumulators, AVX2": Slow(
        matmul((2, 8), (64, 8), **AVX2), "more accumulators", matmul((8, 8), (64, 8), **AVX2), ["dependence"]
    ),
    "matmul with 128 accumulators": Slow(
        matmul((32, 4 * LANES), depth=1), "a tile that fits", matmul(depth=1), ["spills"]
    ),
    "matmul with a transposed RHS, AVX2": Slow(
        matmul((2, 16), loops="mk,nk->mn", depth=8, k=128, m=512, **AVX2),
        "a plain RHS",
        matmul((2, 16), depth=8, k=128, m=512, **AVX2),
        ["shuffles"],
    ),
    "floor without SSE4": by_arch(each("%y = math.floor %a : f32", "i->i"), "generic", "x86-64-v2", "library_calls"),
    "square roots, AVX2": Slow(
        each(repeated("{new}a = math.absf {old} : f32  {new} = math.sqrt {new}a : f32", 6), "i->i", **AVX2),
        "squares",
        each(repeated("{new}a = math.absf {old} : f32  {new} = arith.mulf {new}a, %a : f32", 6), "i->i", **AVX2),
        ["divisions"],
    ),
    "tanh, undistributed": without_flag(
        each(repeated("{new} = math.tanh {old} : f32", 3), "i->i", i=1 << 20), ONE_WORKGROUP, "few_workgroups"
    ),
    "addition in workgroups of 64": Slow(
        each(ADD, tiled=tiles([64], [LANES]), i=1 << 19),
        "8 workgroups",
        each(ADD, tiled=tiles([65536], [LANES]), i=1 << 19),
        ["small_workgroups"],
    ),
    "matmul whose RHS rows are 16 KiB apart": Slow(
        matmul(m=32, n=4096, k=2048, workgroup=(32, 64)),
        "the same work on a small RHS",
        matmul(m=4096, n=256, k=256, workgroup=(32, 64)),
        ["memory"],
    ),
}

NEAR_ROOF = {
    "matmul": matmul(m=512),
    "matmul, AVX2": matmul((4, 16), m=512, **AVX2),
    "batch of matmuls": nest(
        "bmk,bkn->bmn", PRODUCT, tiled=tiles((1, 64, 64), (1, ROWS, 2 * LANES), 4), b=32, m=128, n=64, k=128
    ),
    "polynomial": polynomial(32768, 8 * LANES, 96),
    "sum of two arrays": each(ADD, i=1 << 20),
    "column sums": column_sums(8 * LANES, 8 * LANES, i=8192, j=16 * LANES),
    "row sums, reassociated": nest("ij->i", SUM, flags=[REASSOCIATE], i=4096, j=4096),
}

HELD_OUT_NEAR_ROOF = {
    "matmul with a transposed LHS": matmul(loops="km,kn->mn", m=320, n=320, k=128),
    "polynomial, AVX2": polynomial(32768, 32, 48, **AVX2),
    "scaled array": each("%c = arith.constant 3.0 : f32  %y = arith.mulf %a, %c : f32", "i->i", i=1 << 20),
    "matrix times vector, reassociated": nest("ij,j->i", PRODUCT, flags=[REASSOCIATE], i=2048, j=2048),
}
