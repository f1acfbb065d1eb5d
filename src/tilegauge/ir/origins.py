"""Where each kernel comes from and what it costs, read from the module once its kernels have been formed."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

from tilegauge.ir.marks import REWRITES_FILE, marks
from tilegauge.ir.reading import nested, symbol

FLOW_FLAGS = ("--compile-to=flow", "--emit-mlir-bytecode")
_ARITHMETIC = re.compile(r"math\.|arith\.(add|sub|mul|div|max|min|neg)")
_SOFTMAX_FLOPS = 5  # for each element: a maximum, a subtraction, an exponential, a sum and a division


def read_origins(flow: Path | str, nodes: Collection[str] | None) -> dict[str, Any]:
    """JSON with `kernels`, which maps names to `flops`, `bytes` and `nodes`, and `arguments`, each function's types.

    `nodes` are the names of an ONNX model's nodes. Without them, kernels are traced to lines of the source.
    """
    from iree.compiler import ir

    kernels: dict[str, dict[str, Any]] = {}
    arguments = {}
    with ir.Context():
        module = ir.Module.parse(flow if isinstance(flow, str) else flow.read_bytes())
        ops = [op.operation for op in module.body.operations]
        for op in (inner for outer in ops if outer.name == "flow.executable" for inner in nested(outer)):
            if op.name == "func.func":
                kernels[symbol(op)] = {"flops": _flops(op), "bytes": _bytes(op), "nodes": []}
        for function in (op for op in ops if op.name == "util.func"):
            imports = [op for op in nested(function) if op.name == "hal.tensor.import"]
            arguments[symbol(function)] = [str(op.results[0].type) for op in imports]
            # Locations inside a shared kernel name only its first use. Each dispatch has its own.
            for op in nested(function):
                if op.name == "flow.dispatch" and (kernel := kernels.get(op.attributes["entry_points"][0].value[-1])):
                    kernel["nodes"] = list(dict.fromkeys([*kernel["nodes"], *_places(str(op.location), nodes)]))
    return {"kernels": kernels, "arguments": arguments}


def read_rewritten(flow: str) -> dict[str, dict[str, int]]:
    """For each rewrite that took effect, how often it calls each kernel."""
    from iree.compiler import ir

    calls: dict[str, dict[str, int]] = {}
    with ir.Context():
        module = ir.Module.parse(flow)
        ops = [op.operation for op in module.body.operations]
        bodies = {symbol(op): op for op in ops if op.name == "flow.executable"}
        for op in (inner for outer in ops if outer.name == "util.func" for inner in nested(outer)):
            if op.name == "flow.dispatch":
                executable, *_, kernel = op.attributes["entry_points"][0].value
                # Where an op of the model's is fused in, the call has that op's location.
                body = nested(bodies[executable]) if executable in bodies else ()
                found = (name for part in chain([op], body) for name in marks(str(part.location)))
                if name := next(found, None):
                    counts = calls.setdefault(name, {})
                    counts[kernel] = counts.get(kernel, 0) + 1
    return calls


def _places(location: str, nodes: Collection[str] | None) -> list[str]:
    def text(escaped: str) -> str:
        raw = re.sub(
            rb"\\([0-9A-F]{2}|\\)", lambda m: m[1] if len(m[1]) == 1 else bytes.fromhex(m[1].decode()), escaped.encode()
        )
        return raw.decode(errors="replace")

    found = [(text(name), line) for name, line in re.findall(r'"([^"]*)"(?::(\d+):)?', location)]
    if nodes is not None:
        return [name for name, _ in found if name in nodes]
    # What follows the first place is the chain of calls that led to it. A rewrite's own lines are not the user's.
    found = [(name, line) for name, line in found if name != REWRITES_FILE and not marks(f'"{name}"')]
    return [f"{Path(name).name}:{line}" if line else name for name, line in found[:1]]


def _elements(type: Any) -> int | None:
    shape = re.search(r"tensor<((?:[\d?]+x)*)[a-z]\w*[>,]", str(type))
    return None if not shape or "?" in shape[1] else math.prod(map(int, shape[1].split("x")[:-1]))


def _size_bytes(type: Any, elements: int | None) -> int | None:
    bits = re.search(r"[x<][a-z]+(\d+)\w*[>,]", str(type))
    return None if elements is None else math.ceil(elements * (int(bits[1]) if bits else 64) / 8)


def _iterations(op: Any) -> int | None:
    from iree.compiler.dialects import linalg

    maps = linalg.get_indexing_maps(op)
    extents = {}
    for value, map in zip(op.operands, maps, strict=False):
        for index, extent in zip(map.value.results, getattr(value.type, "shape", ()), strict=False):
            if re.fullmatch(r"d\d+", str(index)) and extent >= 0:
                extents[str(index)] = extent
    return math.prod(extents.values()) if len(extents) == maps[0].value.n_dims else None


def _flops(kernel: Any) -> int | None:
    """None for dynamic shapes, and for ops whose work cannot be read off their loops."""
    total = 0
    for op in nested(kernel):
        if op.name == "linalg.softmax":
            iterations, each = _elements(op.results[0].type), _SOFTMAX_FLOPS
        elif op.name.startswith("linalg.") and len(op.regions):
            each = sum(
                bool(_ARITHMETIC.match(inner.name)) and str(inner.results[0].type) != "index" for inner in nested(op)
            )
            iterations = _iterations(op) if each else 0
        elif op.name.startswith(("iree_linalg_ext.", "scf.")) and len(op.regions):
            return None
        else:
            continue
        if iterations is None:
            return None
        total += iterations * each
    return total


def _bytes(kernel: Any) -> int | None:
    sizes = []
    for op in nested(kernel):
        if op.name.endswith("dispatch.tensor.store"):
            sizes.append(_size_bytes(op.operands[0].type, _elements(op.operands[0].type)))
        elif op.name.endswith("dispatch.tensor.load"):
            loaded, elements = op.results[0], _elements(op.results[0].type)
            users = [use.owner.operation for use in loaded.uses]
            if (
                elements
                and users
                and all(user.name == "tensor.extract" and user.parent.name == "linalg.generic" for user in users)
            ):
                # A gather reads what it picks, not its whole table.
                elements = min(elements, sum(_iterations(user.parent) or elements for user in users))
            sizes.append(_size_bytes(loaded.type, elements))
    return None if None in sizes else sum(size or 0 for size in sizes)
