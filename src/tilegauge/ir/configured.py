"""Reads the kernels of a module that has been compiled as far as `executable-configurations`."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from tilegauge.ir.dispatch import Dispatch, DispatchOp, Pattern
from tilegauge.ir.marks import STEP_ATTRIBUTE
from tilegauge.ir.reading import nested, product_loops, symbol
from tilegauge.ir.values import parse_type

# These have tiles, and IREE adds no more of them after a spec has run.
_TILED = re.compile(r"linalg\.(?!yield|index)|tensor\.pad|iree_linalg_ext\.(?!yield|index|map_)")


def read_kernels(text: str) -> dict[str, Dispatch]:
    from iree.compiler import ir

    with ir.Context():
        module = ir.Module.parse(text)  # its ops do not keep it alive
        executables = (op.operation for op in module.body.operations if op.operation.name == "hal.executable")
        functions = (op for executable in executables for op in nested(executable) if op.name == "func.func")
        return {kernel.name: kernel for kernel in map(_kernel, functions) if kernel.ops}


def _attribute(op: Any, name: str) -> str | None:
    return str(op.attributes[name]) if name in op.attributes else None


def _kernel(function: Any) -> Dispatch:
    tiled = [op for op in nested(function) if _TILED.match(op.name)]
    ops = tuple(map(_op, tiled))
    root = next((at for at, op in enumerate(ops) if "distribution" in op.levels), None)
    step = next((op.attributes[STEP_ATTRIBUTE].value for op in tiled if STEP_ATTRIBUTE in op.attributes), None)
    return Dispatch(symbol(function), ops, root, _attribute(function, "translation_info") or "", step)


def _op(op: Any) -> DispatchOp:
    from iree.compiler.dialects import linalg

    maps = linalg.get_indexing_maps(op) if op.name.startswith("linalg.") and len(op.regions) else []
    generic = op.name == "linalg.generic"
    pattern = Pattern(
        op.name,
        str(maps) if generic else "",
        tuple(str(value.type) for value in op.operands),
        tuple(sorted(Counter(inner.name for inner in nested(op)).items())) if generic else (),
    )
    indices = [[str(index) for index in map.value.results] for map in maps]
    loops = [f"d{number}" for number in range(maps[0].value.n_dims)] if indices else []
    extents = {
        index: extent
        for value, row in zip(op.operands, indices, strict=False)
        for index, extent in zip(row, getattr(value.type, "shape", ()), strict=False)
        if extent >= 0
    }
    written = parse_type(pattern.operand_types[-1])
    config = _attribute(op, "lowering_config")
    levels = re.findall(r"(\w+) = \[([\d, ]*)\]", config or "")
    return DispatchOp(
        pattern,
        tuple(map(extents.get, loops)),
        tuple(loop in indices[-1] for loop in loops),
        tuple(dict.fromkeys(loops.index(row[-1]) for row in reversed(indices) if row and row[-1] in loops)),
        any("+" in index for row in indices for index in row),
        max(4, written[1].size_bytes) if written and written[1].is_float else written[1].size_bytes if written else 4,
        config,
        {level: tuple(map(int, re.findall(r"\d+", sizes))) for level, sizes in levels},
        product_loops(op, dynamic=True) if indices else None,
    )
