"""The sizes that an exported program takes: its ranges, the relations between sizes, and what its tracer assumed."""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from tilegauge.frontends.scripts.pytorch_ops import squeezed_axes
from tilegauge.frontends.scripts.size_conditions import Condition

# PyTorch states this minimum for any open size, and then takes 0 and 1 all the same.
_USUAL_MINIMUM = 2
_TRACED_SIZE = re.compile(r"(L(?:\[[^]]*\]|\.\w+)+?)\.(?:size\(\)|shape)\[(\d+)\]")
_LAYOUT = re.compile(r"\.(stride|storage_offset)\(\)")  # says nothing of a module's inputs, which are contiguous


def size_conditions(program: Any, names: Sequence[str], inputs: Sequence[Any]) -> list[Condition]:
    """`inputs` are the stand-ins for the program's inputs, and `names` their names."""

    def spelled(size: re.Match[str]) -> str:
        return f"{names[int(size[1])]}.shape[{size[2]}]"

    def message(text: str) -> str:
        return "it was exported for " + re.sub(r"size\((\d+), (\d+)\)", spelled, ast.unparse(ast.parse(text)))[:200]

    return [Condition(text, message(text)) for text in (*_declared(program, inputs), *_traced(program, len(inputs)))]


def _declared(program: Any, inputs: Sequence[Any]) -> Iterator[str]:
    """Yields the conditions that follow from `dynamic_shapes`, and from PyTorch's taking no open size for 1."""
    sizes = {
        f"size({at}, {axis})": size.node.expr
        for at, value in enumerate(inputs)
        for axis, size in enumerate(value.shape)
        if not isinstance(size, int)
    }
    # A symbol's value comes from the first size that is the symbol itself, or else such as `2*s + 1`.
    values: dict[sympy.Symbol, sympy.Symbol] = {}
    for own, expression in sorted(sizes.items(), key=lambda item: not item[1].is_Symbol):
        symbol = next(iter(expression.free_symbols), None)
        if symbol and symbol not in values and (step := expression.coeff(symbol)).is_Integer and step > 0:
            rest = expression - step * symbol
            if rest.is_Integer:
                values[symbol] = sympy.Symbol(own if expression == symbol else f"(({own} - {rest}) // {step})")
    for own, expression in sizes.items():
        if expression.free_symbols <= values.keys():
            wanted = PythonPrinter().doprint(expression.xreplace(values))
            yield from [f"{own} == {wanted}"] if wanted != own else []
        if bounds := program.range_constraints.get(expression):
            yield from [f"{own} >= {bounds.lower}"] if bounds.lower > _USUAL_MINIMUM else []
            yield from [f"{own} <= {bounds.upper}"] if float(bounds.upper) < math.inf else []
    for expression in _squeezed_sizes(program):
        if expression.free_symbols <= values.keys():
            yield f"{PythonPrinter().doprint(expression.xreplace(values))} != 1"


def _squeezed_sizes(program: Any) -> Iterator[sympy.Expr]:
    """Yields the open sizes that a squeeze keeps in the graph, and would remove if they were 1."""
    for node in program.graph.nodes:
        if getattr(node.target, "overloadpacket", None) in (torch.ops.aten.squeeze, torch.ops.aten.squeeze_):
            value = node.args[0].meta["val"]
            sizes = (value.shape[axis] for axis in squeezed_axes(value, *node.args[1:], **node.kwargs))
            yield from (size.node.expr for size in sizes if not isinstance(size, int))


def _traced(program: Any, count: int) -> Iterator[str]:
    """Yields the conditions that held as it was traced, and on which the graph rests."""
    positions = _positions(program, count)

    def size(found: re.Match[str]) -> str:
        path = found[1] if found[1] in positions else re.sub(r"^L\['(\w+)'\]\[(\d+)\]", r"L['\1_\2']", found[1])
        return f"size({positions[path]}, {found[2]})" if path in positions else found[0]

    yield from (_TRACED_SIZE.sub(size, code) for code in program._guards_code if not _LAYOUT.search(code))


def _positions(program: Any, count: int) -> Mapping[str, int]:
    """Returns each input's position, by the paths that PyTorch's tracers spell it with, such as `L['batch']['ids']`."""
    arguments, keywords = pytree.tree_unflatten(range(count), program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    roots = {"flat_args": list(range(count)), "args": arguments, "kwargs": keywords}
    roots |= dict(zip(names, arguments, strict=False)) | keywords
    return {f"L{pytree.keystr(path)}": at for path, at in pytree.tree_leaves_with_path(roots)}
