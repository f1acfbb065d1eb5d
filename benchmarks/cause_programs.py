"""Small programs that are slow for a known cause, each with the one change that removes it, and others near their roof.

The kinds that count as right follow from the change. The programs of `HELD_OUT` had no part in making the cost model.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from causes.programs import (
    ADD,
    LANES,
    PRODUCT,
    ROWS,
    SQUARES,
    SUM,
    Program,
    column_sums,
    each,
    lookup,
    matmul,
    nest,
    polynomial,
    repeated,
    steps,
    tiles,
)

REASSOCIATE = "--iree-llvmcpu-reassociate-fp-reductions"
ONE_WORKGROUP = "--iree-llvmcpu-disable-distribution"


@dataclass(frozen=True)
class Slow:
    program: Program
    change: str
    changed: Program
    kinds: Sequence[str]


def by_flag(program, flag, *kinds):
    return Slow(program, f"`{flag}`", replace(program, flags=(*program.flags, flag)), kinds)


def without_flag(program, flag, *kinds):
    return Slow(replace(program, flags=(flag,)), f"without `{flag}`", program, kinds)


def by_arch(program, arch, better, *kinds):
    return Slow(replace(program, arch=arch), f"`--arch {better}`", replace(program, arch=better), kinds)


AVX2 = {"arch": "x86-64-v3"}
FLOORED = "%q = arith.divf %a, %b : f32  %f = math.floor %q : f32  %p = arith.mulf %f, %b : f32"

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
        matmul((16, 32), depth=1, **AVX2), "a tile that fits", matmul((4, 16), **AVX2), ["spills"]
    ),
    "matmul with a transposed RHS": Slow(
        matmul((4, 2 * LANES), loops="mk,nk->mn", depth=LANES),
        "a plain RHS",
        matmul((4, 2 * LANES), depth=LANES),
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
    "matmul whose RHS rows are 16 KiB apart": Slow(
        matmul(m=32, n=4096, k=2048, workgroup=(32, 64)),
        "the same work on a small RHS",
        matmul(m=4096, n=256, k=256, workgroup=(32, 64)),
        ["memory"],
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
    "tall matmul": matmul(m=2048, n=64, k=96),
    "product plus array": each("%p = arith.mulf %a, %b : f32  %y = arith.addf %p, %c : f32", "i,i,i->i", i=3 << 18),
    "maximum of integers": each("%y = arith.maxsi %a, %b : i32", types="i32", i=1 << 20),
    "matrix times vector, reassociated": nest("ij,j->i", PRODUCT, flags=[REASSOCIATE], i=2048, j=2048),
}
