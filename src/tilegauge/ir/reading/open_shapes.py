"""Traces the open sizes of a module in linalg, from the shapes of a function's arguments to all its tensors."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from tilegauge.core.cache_layout import CACHE_ATTRIBUTE, STEP_FUNCTION, CacheLayout
from tilegauge.ir.marks import STEP_BODY
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reading.op_demands import demands_of
from tilegauge.ir.reading.size_reader import SizeReader
from tilegauge.ir.sizes import GUESS, Basis, Demand, Demands, Size, Symbol, least, most, size_of, symbols_of

Shapes: TypeAlias = tuple[tuple[int, ...], ...]  # of a function's arguments in one call

# After these, sizes come from the arguments, and no tensor is kept alive by the ops that ask for its size.
# `cse` must not be among them: in IR without its weights, it would take different layers for one.
RESOLVING_PASSES = ("resolve-ranked-shaped-type-result-dims", "canonicalize")
_OTHER_GUESS = 61


def statements(op: Op) -> Iterator[Op]:
    """Yields the ops of a function, with those in its loops and branches."""
    for inner in op.body:
        yield inner
        if inner.name.startswith("scf."):
            yield from statements(inner)


def functions_of(module: Op) -> list[Op]:
    return [op for op in module.body if op.name in ("util.func", "func.func")]


def cache_layout_of(module: Op, name: str) -> CacheLayout | None:
    """Returns the layout of the cache, if the function of that name only copies it and calls a decoder's `step`."""
    step = module.symbols("util.func").get(STEP_FUNCTION) if name.removesuffix("$async") == "main" else None
    reflection = step.raw_attribute("iree.reflection") if step else None
    return (
        CacheLayout.from_json(reflection[CACHE_ATTRIBUTE].value)
        if reflection and CACHE_ATTRIBUTE in reflection
        else None
    )


def body_of(module: Op, name: str) -> Op | None:
    """Returns the function that has the ops of the one of that name, which in an import is another."""
    functions = module.symbols("util.func", "func.func")
    body = STEP_BODY if cache_layout_of(module, name) else f"{name.removesuffix('$async')}$async"
    return functions.get(body) or functions.get(name)


def inputs_of(function: Op) -> list[Value]:
    return [value for value in function.arguments if str(value.type) != "!hal.fence"]


def has_open_sizes(module: Op) -> bool:
    ops = (op for function in functions_of(module) for op in statements(function))
    return any(None in result.type.shape for op in ops for result in op.results)


class Trace:
    """Gives each tensor of open size its shape. Each size there is a product of symbols, and no sum."""

    def __init__(self, module: Op, name: str, timed: Sequence[Shapes], untuned: Sequence[Shapes] = ()) -> None:
        """The cases are calls of the function of that name. One more untuned case has other guesses at sizes."""
        module.run_passes(RESOLVING_PASSES)
        if layout := cache_layout_of(module, name):
            name = STEP_BODY
            timed, untuned = (
                [(*layout.with_spare_room(case), (layout.length_of(case),)) for case in own] for own in (timed, untuned)
            )
        self._timed, self._untuned = timed or [()], [*untuned, *(timed or [()])[:1]]
        self._demands = Demands()
        self._assumptions: list[Demand] = []  # an exporter's bounds, on which no proof rests
        self._sizes = SizeReader(self._unknown, self._demands)
        self._arguments: dict[Value, int] = {}
        self._guesses = 0
        for function in functions_of(module):
            if timed and function.symbol.removesuffix("$async") == name.removesuffix("$async"):
                self._arguments |= {value: at for at, value in enumerate(inputs_of(function))}
            for op in statements(function):
                self._follow(op, always_runs=op.parent == function)
        for value, shape in self._sizes.open_shapes.items():
            value.note_open_shape(tuple(self._basis.spelled(self._demands.resolved(size)) for size in shape))

    @cached_property
    def _basis(self) -> Basis:
        return Basis(self._demands.resolved(size) for shape in self._sizes.open_shapes.values() for size in shape)

    def allows(self, case: int) -> bool:
        """Says whether the sizes of the case of that number suit all ops, as far as can be told."""
        demands = (*self._demands.recorded, *self._assumptions)
        told = [one for one in demands if not any(symbol.is_guess for symbol in symbols_of(one.left, one.right))]
        return all(demand.holds(case) for demand in told)

    def _unknown(self, value: Value, axis: int | None) -> Size:
        """A number among the arguments is known only if the cases give it as a shape, as they do a cache's length."""
        at = self._arguments.get(value)
        if at is not None and (axis is not None or (at < len(self._timed[0]) and self._timed[0][at])):
            samples, untuned = (tuple(case[at][axis or 0] for case in cases) for cases in (self._timed, self._untuned))
            return size_of(Symbol(f"argument{at}_{axis}", samples, untuned))
        self._guesses += 1
        samples, untuned = (GUESS,) * len(self._timed), (_OTHER_GUESS,) * len(self._untuned)
        return size_of(Symbol(f"guess{self._guesses}", samples, untuned, is_guess=True, is_signed=axis is None))

    def _follow(self, op: Op, always_runs: bool) -> None:
        for demand in list(demands_of(op, self._sizes)) if always_runs else ():
            self._demands.require(demand)
        for value in (*op.operands, *op.results):
            self._sizes.shape(value)
        if op.name == "util.assume.int":
            self._note_assumptions(op)

    def _note_assumptions(self, op: Op) -> None:
        """The bindings have no class for the bounds that an exporter states."""
        for operand, stated in zip(op.operands, op.raw_attribute("assumptions"), strict=True):
            for kind, text in re.findall(r"u(min|max|div) = (\d+)", str(stated[0]) if len(stated) == 1 else ""):
                size, number = self._sizes.number(operand), int(text)
                held = {"min": most(size, number), "max": least(size, number), "div": size // (number or 1) * number}
                self._assumptions.append(Demand(size, "==", held[kind]))
