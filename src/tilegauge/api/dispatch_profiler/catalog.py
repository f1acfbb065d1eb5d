"""The built-in operations and tiles, under the names that the old tool gave them."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from tilegauge.compiler.build import Build
from tilegauge.core.errors import TilegaugeError
from tilegauge.frontends.ops.convolution import Conv2d
from tilegauge.frontends.ops.fields import MAX_PROBLEMS
from tilegauge.frontends.ops.matmul import Matmul
from tilegauge.frontends.scenario import Scenario
from tilegauge.ir.program import Program
from tilegauge.targets.gpu.config import GpuConfig
from tilegauge.targets.gpu.space import GpuSpace
from tilegauge.targets.gpu.target import Gpu
from tilegauge.tuning.session import Session

_MATMULS = ((256, 512, 128), (2560, 2560, 2560), (3456, 1024, 2048))
_MISSING_SIZE = 256
_SLICES = (2, 4, 16, 18)
_TYPES = (("f16", "f16"), ("f32", "f32"), ("f16", "f32"))
# Layers of ResNet-50: batch, image side, input channels, output channels, filter side, stride.
_CONVOLUTIONS = ((1, 56, 64, 64, 3, 1), (8, 28, 128, 128, 3, 1), (8, 14, 256, 256, 3, 1), (8, 14, 1024, 256, 1, 1))
# M, N, K and pipeline stages.
_TILES = {
    "f16": (
        *((256, 128, 32, 3), (128, 256, 32, 3), (128, 128, 64, 4), (128, 128, 32, 5)),
        *((128, 64, 32, 5), (64, 64, 64, 5), (64, 64, 32, 10)),
    ),
    "f32": (
        *((128, 256, 16, 3), (256, 128, 16, 3), (128, 128, 16, 5), (128, 128, 32, 3), (128, 128, 32, 4)),
        *((128, 64, 32, 3), (128, 64, 16, 5), (64, 64, 32, 3), (64, 64, 16, 10)),
    ),
}
_Size = Annotated[int, Meta(gt=0)]
_SEEDS = 2  # beside the default, on targets for which the old tool had no tiles


@dataclass(frozen=True)
class Selection:
    """What the flags of one command ask for."""

    kind: str = "all"
    patterns: Sequence[str] = ()
    default_config: bool = False
    m: Sequence[_Size] = ()
    n: Sequence[_Size] = ()
    k: Sequence[_Size] = ()
    slices: Sequence[_Size] = ()

    def may_take(self, operation: Operation) -> bool:
        """Returns False where every pattern names another kind, shape or type, which saves working out the tiles."""

        def rules_out(part: str) -> bool:
            head = part.partition("_tile_")[0]
            return bool(re.search(r"matmul|splitk|batch|conv2d|f\d\dt", head)) and head not in f"{operation.name}_tile"

        if self.kind != "all" and (operation.kind == "conv2d") != (self.kind == "conv2d"):
            return False
        return not self.patterns or not all(any(map(rules_out, pattern.split("*"))) for pattern in self.patterns)

    def takes(self, dispatch: Dispatch) -> bool:
        # Tiles that had tensor cores and have lost them still answer to the name that scripts know.
        names = dispatch.name, dispatch.name.replace("_simt_ffma", "_tensorcore_mmasync")
        globs = ["*".join(map(glob.escape, f"*{pattern}*".split("*"))) for pattern in self.patterns]
        return not globs or any(fnmatch.filter(names, pattern) for pattern in globs)


@dataclass(frozen=True)
class Operation:
    kind: str  # matmul, batch_matmul, matmul_splitk or conv2d
    problem: Matmul | Conv2d
    slices: int = 0

    @cached_property
    def scenario(self) -> Scenario:
        return self.problem.scenario()

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Returns M, N and K; for a convolution, those of the matmul that does its work for one image."""
        p = self.problem
        if isinstance(p, Matmul):
            return p.m, p.n, p.k
        return p.out_h * p.out_w, p.out_c, p.kernel_h * p.kernel_w * p.in_c

    @property
    def name(self) -> str:
        p = self.problem
        if isinstance(p, Matmul):
            shape = "x".join(map(str, (p.batch, *self.sizes) if p.batch > 1 else self.sizes))
        else:
            shape = f"{p.batch}x{p.in_h}x{p.in_w}x{p.in_c}_{p.kernel_h}x{p.kernel_w}x{p.out_c}_s{p.stride_h}_p{p.pad_h}"
        return f"{self.kind}_{shape}_{p.dtype}t_{p.dtype}t_{p.result_dtype}t"

    def arguments(self) -> dict[str, int | str]:
        p = self.problem
        types = {"lhs": f"{p.dtype}t", "rhs": f"{p.dtype}t", "result": f"{p.result_dtype}t"}
        split = {"split_k_mode": "parallel" if self.slices else "N/A", "split_k_slices": str(self.slices or "N/A")}
        return {"batch_count": p.batch, **dict(zip("mnk", self.sizes, strict=True)), **types, **split}


@dataclass(frozen=True)
class Dispatch:
    operation: Operation
    build: Build | str  # or why there is none
    tile: str = "default"
    core: str = ""
    instruction: str = ""
    is_triton: bool = False

    @property
    def provider(self) -> str:
        return "Triton" if self.is_triton else "IREE Codegen"

    @property
    def configuration(self) -> str:
        return "_".join(filter(None, ("tile_config", self.tile, self.core, self.instruction)))

    @property
    def name(self) -> str:
        return f"{self.operation.name}_{self.configuration}"


def operations(selections: Sequence[Selection]) -> list[Operation]:
    """Returns the built-in operations, and those that `selections` add. The last to give slices has its way."""
    shapes = list(_MATMULS)
    for asked in (s for s in selections if s.m or s.n or s.k):
        ms, ns, ks = (side or [_MISSING_SIZE] for side in (asked.m, asked.n, asked.k))
        shapes += itertools.islice(itertools.product(ms, ns, ks), MAX_PROBLEMS)
    if len(shapes) * len(_TYPES) > MAX_PROBLEMS:
        raise TilegaugeError(f"the sweep has more than {MAX_PROBLEMS:,} problems; split it")
    slices = next((s.slices for s in reversed(selections) if s.slices), ())
    found = []
    for dtype, result_dtype in _TYPES:
        types: dict[str, Any] = {"dtype": dtype, "result_dtype": result_dtype}
        for (m, n, k), count in itertools.product(shapes, slices or [1]):
            found.append(Operation("matmul", Matmul(m=m, n=n, k=k, **types), count if count > 1 else 0))
        if dtype == result_dtype:
            deep = Matmul(m=128, n=128, k=12288, **types)
            found += [Operation("matmul_splitk", deep, count if count > 1 else 0) for count in slices or _SLICES]
            found.append(Operation("batch_matmul", Matmul(batch=16, m=512, n=64, k=512, **types)))
        for batch, side, in_c, out_c, kernel, stride in _CONVOLUTIONS:
            window: dict[str, Any] = {"kernel_h": kernel, "stride_h": stride, "pad_h": kernel // 2}
            found.append(Operation("conv2d", Conv2d(batch=batch, in_h=side, in_c=in_c, out_c=out_c, **window, **types)))
    kinds = ["matmul", "matmul_splitk", "batch_matmul", "conv2d"]
    return sorted(dict.fromkeys(found), key=lambda operation: kinds.index(operation.kind))


def dispatches(session: Session, operation: Operation, default_config: bool) -> list[Dispatch]:
    """Returns an operation's dispatches, the refused ones included. The default stands in where no tile fits."""
    scenario, target = operation.scenario, session.target
    found: list[Dispatch] = []
    if isinstance(target, Gpu) and target.target == "cuda":
        found += _old_tiles(target, scenario.program, operation)
    else:
        default_config = True
        if not operation.slices:
            space = session.space(scenario)
            for config in space.seeds()[:_SEEDS]:
                found.append(Dispatch(operation, space.build(config), re.sub(r"\W+", "_", str(config))))
    if default_config or not any(isinstance(dispatch.build, Build) for dispatch in found):
        found.append(Dispatch(operation, Build(scenario.program.source, target.flags)))
    k = operation.sizes[2]
    if operation.slices and k % operation.slices:
        # IREE would leave the reduction whole without a word.
        return [replace(dispatch, build=f"{operation.slices} slices do not divide K, {k}") for dispatch in found]
    return found


def _old_tiles(gpu: Gpu, program: Program, operation: Operation) -> Iterator[Dispatch]:
    space, problem, (rows, columns, depth) = GpuSpace(gpu, program), operation.problem, operation.sizes
    families = [family for family in space.families if family.form != "simt" and family.windows != "im2col"]
    exact = [f for f in families if f.instruction and space.family(f).accumulator.name == problem.result_dtype]
    family = next(iter(exact or families), GpuConfig("shared"))
    triton = space.triton.kernels.get("") if space.triton else None  # it takes no tensor of 2^31 elements
    for m, n, k, stages in _TILES[problem.dtype]:
        # A warp took half of each side, up to 64 elements.
        subtile = [min(64, side // 2) if family.instruction else min(8, side // 16) for side in (m, n)]
        config = replace(family, tile_m=m, tile_n=n, tile_k=k, part_m=subtile[0], part_n=subtile[1])
        config = replace(config, slices=operation.slices)
        classes = ("tensorcore", "mmasync") if family.instruction else ("simt", "ffma")
        build: Build | str
        if m > rows or n > columns or k * (operation.slices or 1) > depth:
            build = "the tile is larger than the problem"
        elif triton:
            warps = m * n // (min(64, m // 2) * min(64, n // 2))
            config = GpuConfig(
                "triton", tile_m=m, tile_n=n, tile_k=k, slices=operation.slices, warps=warps, stages=stages
            )
            build = triton.misfit(config) or space.build(config)
        else:
            build = space.tiling(config).misfit() or space.build(config)
        yield Dispatch(operation, build, f"{m}x{n}_{k}x{stages}", *classes, is_triton=bool(triton))
