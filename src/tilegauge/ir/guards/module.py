"""Guards all the functions of a module."""

from collections.abc import Sequence

from tilegauge.ir.guards.size_guards import SizeGuard, Symbols, needed, write_guards
from tilegauge.ir.guards.sources import Dependence
from tilegauge.ir.guards.value_guards import ValueGuards
from tilegauge.ir.marks import RECURRENCE_ATTRIBUTE
from tilegauge.ir.ops import Op, bindings
from tilegauge.ir.reading.op_demands import ASSERT, demands_of
from tilegauge.ir.reading.size_reader import SizeReader
from tilegauge.ir.sizes import Demands

# Canonicalizing first would simplify some ops by their demands, which would then be lost.
INLINING = ("inline{default-pipeline=}", "symbol-dce")
# What a call leaves behind or hands over. Its elements must have passed their guards by then.
_EFFECTS = ("util.global.store", "hal.tensor.alias", "hal.tensor.barrier", "util.optimization_barrier")


def add_guards(module: Op, entry: str, names: Sequence[str]) -> None:
    """Changes a module that IREE has compiled as far as `input`. `names` are those of the entry function's inputs.

    Each `cf.assert` becomes a guard too, since IREE strips those from O1 on.
    """
    module.run_passes(INLINING)
    helpers: list[str] = []
    for name, function in module.symbols("util.func").items():
        if not function.has(RECURRENCE_ATTRIBUTE):  # what that one demands is guarded where it is called
            _FunctionGuards(function, names if name.removesuffix("$async") == entry else (), helpers).write()
    parsed = bindings().Module.parse("\n".join(helpers), module.raw.context)
    for helper in list(parsed.body.operations):
        module.raw.regions[0].blocks[0].append(helper)


class _FunctionGuards:
    def __init__(self, function: Op, names: Sequence[str], helpers: list[str]) -> None:
        """`helpers` gets the text of the functions that the guards call."""
        self._function, self._helpers = function, helpers
        self._symbols, self._inputs = Symbols(function, names), Dependence(function, names)
        self._known = Demands()
        self._sizes = SizeReader(self._symbols.unknown, self._known)

    def write(self) -> None:
        for at, block in enumerate(self._function.blocks):
            self._guard_block(block, self._known.copy() if at else self._known)

    def _guard_block(self, block: Sequence[Op], known: Demands) -> None:
        """What a loop or a branch demands is checked inside it, since it may not run."""
        values, guards = ValueGuards(self._sizes, self._inputs), list[SizeGuard]()
        for op in block:
            if op.name in _EFFECTS or op == block[-1]:
                values.check(op)
            guards += needed(op, [*demands_of(op, self._sizes), *values.guard(op)], known, self._symbols)
            for inner in op.blocks if op.name.startswith("scf.") else ():
                self._guard_block(inner, known.copy())
        write_guards(guards, block, self._symbols, self._inputs, self._helpers)
        for op in block:
            if op.name == ASSERT:
                op.raw.erase()
