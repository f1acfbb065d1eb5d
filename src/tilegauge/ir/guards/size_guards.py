"""Guards on sizes. The host checks each as early as it can, and so most before the first dispatch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from tilegauge.ir.guards.building import INVALID_ARGUMENT, Builder, quoted_message
from tilegauge.ir.guards.messages import formula, limits, only_symbol, place_of
from tilegauge.ir.guards.sources import Dependence
from tilegauge.ir.ops import Op, Value
from tilegauge.ir.reading.op_demands import ASSERT
from tilegauge.ir.reading.open_shapes import inputs_of
from tilegauge.ir.sizes import Demand, Demands, OpenSize, Size, Symbol, product, size_of, symbols_of, written

# A number from the data counts as at most this, which is past any size, so that no sum of a guard overflows.
# It is odd, so that no product of such wraps around to 0.
_HUGE = 2**40 - 1


@dataclass(frozen=True)
class Origin:
    """Where a symbol is read at run time: an axis of a tensor or a buffer view, or with None a scalar."""

    value: Value
    axis: int | None


@dataclass(frozen=True)
class SizeGuard:
    demand: Demand
    op: Op  # that demands it


class Symbols:
    """The sizes of one function that cannot be worked out from others. Those of its inputs bear their names."""

    def __init__(self, function: Op, names: Sequence[str]) -> None:
        self._names = dict(zip(inputs_of(function), names, strict=False))
        self._symbols: dict[Origin, Symbol] = {}
        self.origins: dict[Symbol, Origin] = {}

    def unknown(self, value: Value, axis: int | None) -> Size:
        origin = Origin(value, axis)
        if origin not in self._symbols:
            if value in self._names and axis is not None:
                symbol = Symbol(f"{self._names[value]}.shape[{axis}]")
            else:
                symbol = Symbol(f"#{len(self._symbols)}", is_guess=True, is_signed=axis is None)
            self._symbols[origin], self.origins[symbol] = symbol, origin
        return size_of(self._symbols[origin])

    def first_input(self, size: Size) -> int:
        """Returns the position of the first input that the size comes from. Any other size counts as later."""
        positions = (self.origins[symbol].value.argument_number for symbol in symbols_of(size) if not symbol.is_guess)
        return min((position or 0 for position in positions), default=len(self._names))


def needed(op: Op, demands: Iterable[Demand], known: Demands, symbols: Symbols) -> list[SizeGuard]:
    """Returns guards for those of the op's demands that do not follow from the `known` ones, which they join."""
    count = len(known.recorded)
    for demand in demands:
        sides = _without_common_terms(known.resolved(demand.left - demand.right))
        if demand.relation == "<=":
            known.require_le(*sides)
        else:
            # Of two equal sizes the left one stays, and later messages name it.
            known.require_equal(*sorted(sides, key=symbols.first_input))
    return [SizeGuard(demand, op) for demand in known.recorded[count:]]


def _without_common_terms(difference: Size) -> tuple[Size, Size]:
    """Returns two sides that differ by this much, and in which nothing is taken away."""
    terms = difference.terms if isinstance(difference, OpenSize) else {(): difference}
    added = sum(count * product(map(size_of, factors)) for factors, count in terms.items() if count > 0)
    return added, added - difference


def write_guards(
    guards: Sequence[SizeGuard], block: Sequence[Op], symbols: Symbols, inputs: Dependence, functions: list[str]
) -> None:
    """Calls the guards of a block, each as soon as its sizes are known. `functions` gets the text of those called."""
    positions = {op: at for at, op in enumerate(block)}
    by_place: dict[int, list[SizeGuard]] = defaultdict(list)
    for guard in guards:
        producers = (symbols.origins[one].value.producer for one in symbols_of(guard.demand.left, guard.demand.right))
        by_place[max((positions[op] + 1 for op in producers if op in positions), default=0)].append(guard)
    messages = _messages(guards, symbols, inputs)
    for place, own in by_place.items():
        taken = symbols_of(*(side for guard in own for side in (guard.demand.left, guard.demand.right)))
        builder, name = Builder(block[place], own[0].op), f"tilegauge_guards_{len(functions)}"
        operands = [_read(symbols.origins[symbol], builder) for symbol in taken]
        builder.op("util.call", operands, callee=f"@{name}")
        functions.append(_function(name, taken, {guard.demand: messages[guard] for guard in own}))


def _read(origin: Origin, builder: Builder) -> Value:
    if origin.axis is not None:
        return builder.dim(origin.value, origin.axis)
    number = builder.cast(origin.value, "index")
    for name, limit in (("arith.minsi", _HUGE), ("arith.maxsi", -_HUGE)):
        number = builder.value(name, [number, builder.constant(limit, "index")], "index")
    return number


def _messages(guards: Sequence[SizeGuard], symbols: Symbols, inputs: Dependence) -> dict[SizeGuard, str]:
    """A message about one size gives the limits that all guards set it together."""

    @cache
    def joint_limits(symbol: Symbol) -> str:
        return limits([guard.demand for guard in guards if only_symbol(guard.demand) == symbol])

    def demanded(demand: Demand) -> str:
        own, symbol = symbols_of(demand.left, demand.right), only_symbol(demand)
        if own and not any(one.is_guess for one in own):
            if symbol and (allowed := joint_limits(symbol) or limits([demand])):
                return f"{symbol} must be {allowed}"
            if spelled := formula(demand):
                return spelled
        names = inputs.named(inputs.of(*(symbols.origins[one].value for one in own)))
        return f"a size or an index that follows from {names} is not one that the model allows"

    def reason(op: Op) -> str:
        text = op.string("msg") if op.name == ASSERT else None
        names_node = text and any(place.name in text for place in op.places if place.line is None)
        return f"{f': {text}' if text else ''}{'' if names_node else place_of(op)}"

    return {guard: f"{demanded(guard.demand)}{reason(guard.op)}" for guard in guards}


def _function(name: str, taken: Sequence[Symbol], messages: Mapping[Demand, str]) -> str:
    arguments, lines = {symbol: f"%size{at}" for at, symbol in enumerate(taken)}, list[str]()

    @cache
    def write(op: str) -> str:
        kind, *operands = op.replace(",", "").split()
        if "div" in kind:
            # The guard against a divisor of 0 may come later than this one.
            is_zero = write(f"arith.cmpi eq, {operands[1]}, {write('arith.constant 0 : index')} : index")
            divisor = write(f"arith.select {is_zero}, {write('arith.constant 1 : index')}, {operands[1]} : index")
            op = f"{kind} {operands[0]}, {divisor} : index"
        lines.append(f"%{len(lines)} = {op}")
        return f"%{len(lines) - 1}"

    for demand, message in messages.items():
        left, right = (written(side, write, arguments.__getitem__) for side in (demand.left, demand.right))
        holds = write(f"arith.cmpi {'eq' if demand.relation == '==' else 'sle'}, {left}, {right} : index")
        # A status that is chosen by `holds` would not compile where IREE finds out late that it is always 0.
        failure = f"util.status.check_ok {write(f'arith.constant {INVALID_ARGUMENT} : i32')}, {quoted_message(message)}"
        lines.append(f"scf.if {holds} {{}} else {{ {failure} }}")
    signature = ", ".join(f"{argument}: index" for argument in arguments.values())
    return "\n".join([f"util.func private @{name}({signature}) {{", *lines, "util.return", "}"])
