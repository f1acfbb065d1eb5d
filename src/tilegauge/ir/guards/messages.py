"""Says what a guard on sizes demands, in the names of the model's inputs."""

import math
from collections.abc import Sequence

from tilegauge.ir.ops import Op
from tilegauge.ir.sizes import Demand, Size, Symbol, fixed, substituted, symbols_of

# A demand on one size is tried at these values, to find the limits that it amounts to.
_TRIED = sorted({*range(65), *(2**power + step for power in range(6, 32) for step in (0, 1))})
_LONGEST_FORMULA = 160


def place_of(op: Op) -> str:
    """Names the model's node that an op comes from, for the end of a message."""
    return next((f" (at {place.name})" for place in op.places if place.line is None and place.name), "")


def only_symbol(demand: Demand) -> Symbol | None:
    symbols = symbols_of(demand.left, demand.right)
    return symbols[0] if len(symbols) == 1 else None


def limits(demands: Sequence[Demand]) -> str:
    """Says what values these demands on a single size leave it, as in "at most 512", or nothing if that takes more."""

    def allows(value: int) -> bool:
        def side(size: Size) -> int:
            return fixed(substituted(size, lambda factor: value if isinstance(factor, Symbol) else None))

        pairs = ((demand.relation, side(demand.left), side(demand.right)) for demand in demands)
        return all(left == right if relation == "==" else left <= right for relation, left, right in pairs)

    stated = {abs(n) for demand in demands for n in (demand.left, demand.right) if isinstance(n, int)}
    verdicts = {value: allows(value) for value in sorted({*_TRIED, *stated})}
    if not (allowed := [value for value, holds in verdicts.items() if holds]):
        return ""
    step = math.gcd(*allowed) if len(allowed) > 1 else 1

    def edge(inside: int, outside: int) -> int:
        """Returns the multiple of the step that is the last to be allowed, on the way from one value to the other."""
        inside, outside = inside // step, outside // step
        while abs(outside - inside) > 1:
            middle = (inside + outside) // 2
            inside, outside = (middle, outside) if allows(middle * step) else (inside, middle)
        return inside * step

    low, high = edge(allowed[0], -step), edge(allowed[-1], 4 * _TRIED[-1])
    if any(holds != (low <= value <= high and value % step == 0) for value, holds in verdicts.items()):
        return ""
    if low == high:
        return str(low)
    parts = [f"a multiple of {step}"] * (step > 1) + [f"at least {low}"] * (low > 0)
    return " and ".join(parts + [f"at most {high}"] * (high < _TRIED[-1]))


def formula(demand: Demand) -> str:
    """Spells the demand, or nothing if that would be too long to help."""
    left, right = demand.left, demand.right
    if demand.relation == "==":
        text = f"{right} must equal {left}" if isinstance(left, int) else f"{left} must equal {right}"
    else:
        text = f"{right} must be at least {left}" if isinstance(left, int) else f"{left} must be at most {right}"
    return text if len(text) <= _LONGEST_FORMULA else ""
