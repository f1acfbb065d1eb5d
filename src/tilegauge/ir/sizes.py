"""Sizes that stay open until run time, as polynomials of symbols.

An open size is no `int`, so code says which of three answers it wants about one:

- a proof, which holds whatever the sizes are: `known_equal`, `known_le`, `known_lt`, `known_multiple`. False means
  "not known", and never "the opposite";
- a guard, which something else must check at run time: `Demands.require_equal`, `Demands.require_le`;
- an estimate, for a cost model or the choice of a tile: `typical`.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar, overload

T = TypeVar("T")

GUESS = 256  # stands for a size that no case tells
_MOST_FACTORS = 10  # of a size that a proof takes apart; each clamp among them may double its time


@dataclass(frozen=True)
class Symbol:
    """An unknown size, which may be 0 or 1.

    It has a value in each case that is timed, and in each untuned one, which has other sizes and only checks.
    """

    name: str
    samples: tuple[int, ...] = field(default=(), compare=False)
    untuned: tuple[int, ...] = field(default=(), compare=False)
    is_guess: bool = field(default=False, compare=False)  # no input's shape tells it, as when it depends on the data
    is_signed: bool = field(default=False, compare=False)  # it is any number, such as the start of a slice

    @property
    def typical(self) -> int:
        return max(2, *self.samples) if self.samples else GUESS

    @property
    def lower_bound(self) -> int | None:
        return None if self.is_signed else 0

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Derived:
    """What an `arith` op gives that no polynomial can. `divsi` rounds towards zero, and `floordivsi` down."""

    op: Literal["divsi", "floordivsi", "minsi", "maxsi"]
    left: Size
    right: Size

    @property
    def is_quotient(self) -> bool:
        return self.op in ("divsi", "floordivsi")

    @cached_property
    def typical(self) -> int:
        left, right = typical(self.left), typical(self.right)
        return fixed(_DERIVATIONS[self.op](left, right or int(self.is_quotient)))

    @cached_property
    def lower_bound(self) -> int | None:
        left, right = (_best_lower_bound(side) for side in (self.left, self.right))
        if self.op == "maxsi":
            return max((bound for bound in (left, right) if bound is not None), default=None)
        if left is None or right is None:
            return None
        if self.op == "minsi":
            return min(left, right)
        if right < 0:
            return None
        if left >= 0 and is_open(self.right):
            return 0
        return fixed(_DERIVATIONS[self.op](left, max(1, right)))

    @cached_property
    def _spelling(self) -> str:
        return f"{self.op.removesuffix('si')}({self.left}, {self.right})"

    def __str__(self) -> str:
        return self._spelling


Factor: TypeAlias = Symbol | Derived
Product: TypeAlias = tuple[Factor, ...]  # in the order of their names


class OpenSize:
    """A polynomial that is not constant. Arithmetic on it is exact, as on Python's integers, and may give an `int`.

    `==` says whether two are the same polynomial, so that records can hold them. It has no order and no truth value.
    """

    __slots__ = ("_hash", "terms")

    def __init__(self, terms: Mapping[Product, int]) -> None:
        self.terms = terms
        self._hash: int | None = None

    def __add__(self, other: Size) -> Size:
        return _summed([*self.terms.items(), *_terms(other)]) if isinstance(other, Size) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, Size):
            return NotImplemented
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _terms(other))
        return _summed((tuple(sorted(left + right, key=str)), a * b) for (left, a), (right, b) in pairs)

    def __radd__(self, other: int) -> Size:
        return self + other

    def __rmul__(self, other: int) -> Size:
        return self * other

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, Size) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floored_div(self, other) if isinstance(other, Size) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _floored_div(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other if isinstance(other, Size) else NotImplemented

    def __rmod__(self, other: int) -> Size:
        return other - other // self * self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __bool__(self) -> bool:
        raise TypeError(f"the open size {self} may or may not be 0")

    def __reduce__(self) -> tuple[type[OpenSize], tuple[Mapping[Product, int]]]:
        """Leaves out the hash, which differs from process to process."""
        return OpenSize, (self.terms,)

    def __repr__(self) -> str:
        terms = ([*[count] * (count != 1 or not product), *product] for product, count in self.terms.items())
        return " + ".join(sorted("*".join(map(str, term)) for term in terms))


Size: TypeAlias = int | OpenSize
S = TypeVar("S", int, Size)


def is_open(*sizes: object) -> bool:
    """Says whether any of the sizes is open."""
    return any(isinstance(size, OpenSize) for size in sizes)


def fixed(size: Size) -> int:
    """Returns a size that the caller has found not to be open."""
    if isinstance(size, OpenSize):
        raise TypeError(f"the size {size} is open, where only a fixed one will do")
    return size


def fixed_shape(sizes: Iterable[Size]) -> tuple[int, ...]:
    return tuple(map(fixed, sizes))


def typical(size: Size) -> int:
    """Returns an estimate, from the largest cases that are timed. No code may be right only at that value."""
    if isinstance(size, OpenSize):
        return sum(count * math.prod(one.typical for one in product) for product, count in size.terms.items())
    return size


def known_equal(left: Size, right: Size) -> bool:
    return left == right


def known_le(left: Size, right: Size) -> bool:
    return is_never_negative(right - left)


def known_lt(left: Size, right: Size) -> bool:
    return is_never_negative(right - left - 1)


def known_multiple(size: Size, divisor: Size) -> bool:
    return _exact_quotient(size, divisor) is not None


def is_never_negative(size: Size, floor: int = 0) -> bool:
    """Says whether that is proved, wherever every symbol is at least `floor`."""
    if not isinstance(size, OpenSize):
        return size >= 0
    bound = _lower_bound(size, floor)
    if bound is not None and bound >= 0:
        return True
    alone = [factors[0] for factors in size.terms if len(factors) == 1 and isinstance(factors[0], Derived)]
    return len(set(parts_of(size))) <= _MOST_FACTORS and bool(alone) and _holds_by_cases(size, alone, floor)


def _holds_by_cases(size: OpenSize, alone: list[Derived], floor: int) -> bool:
    """Proves that the size is never negative, by taking apart one of the factors that are a term of their own."""

    def is_split(factor: Derived) -> bool:
        """The size is then the lesser of the two that have an operand in the factor's place."""
        return factor.op == ("minsi" if size.terms[(factor,)] > 0 else "maxsi")

    # A split loses nothing. Else the outermost factor goes first, since what it comes from may cancel the others.
    factor = max(alone, key=lambda factor: (is_split(factor), len(str(factor))))
    count, left, right = size.terms[(factor,)], factor.left, factor.right
    rest = size - count * size_of(factor)
    if not factor.is_quotient:
        proofs = (is_never_negative(rest + count * side, floor) for side in (left, right))
        return all(proofs) if is_split(factor) else any(proofs)
    if not isinstance(right, int) or right < 1 or (count < 0 and factor.op == "divsi" and not is_never_negative(left)):
        return False
    # The quotient times its divisor lies between `left - right + 1` and `left`.
    return is_never_negative(right * rest + count * (left if count < 0 else left - right + 1) + right - 1, floor)


def _lower_bound(size: Size, floor: int = 0) -> int | None:
    """Writes each factor as its own bound plus an excess. If no term then falls as those grow, the constant is one."""
    bounds: dict[Factor, int] = {}
    for factor in factors_of(size):
        if (bound := factor.lower_bound) is None:
            return None
        bounds[factor] = floor if isinstance(factor, Symbol) else bound
    moved = substituted(size, lambda factor: size_of(factor) + bounds[factor]) if any(bounds.values()) else size
    terms = dict(_terms(moved))
    constant = terms.pop((), 0)
    return constant if all(count >= 0 for count in terms.values()) else None


def _best_lower_bound(size: Size) -> int | None:
    bound = _lower_bound(size)
    return 0 if (bound is None or bound < 0) and is_never_negative(size) else bound


def size_of(factor: Factor) -> OpenSize:
    return OpenSize({(factor,): 1})


def spelled(sizes: Iterable[Size], open_as: str = "?") -> list[str]:
    return [open_as if is_open(size) else str(size) for size in sizes]


def name_of(sizes: Iterable[Size]) -> str:
    """Spells sizes as IREE does in the name of a dispatch."""
    return "x".join(spelled(sizes, "D"))


def _terms(size: Size) -> list[tuple[Product, int]]:
    return list(size.terms.items()) if isinstance(size, OpenSize) else [((), size)]


def _summed(terms: Iterable[tuple[Product, int]]) -> Size:
    total: dict[Product, int] = {}
    for product, count in terms:
        total[product] = total.get(product, 0) + count
    total = {product: count for product, count in total.items() if count}
    return OpenSize(total) if any(total) else total.get((), 0)


@overload
def product(sizes: Iterable[int]) -> int: ...
@overload
def product(sizes: Iterable[Size]) -> Size: ...
def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def _leading(size: Size) -> tuple[Product, int]:
    return max(_terms(size), key=lambda term: (len(term[0]), list(map(str, term[0]))))


def _exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Divides term by term, and gives up if anything is left over."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    quotient: Size = 0
    rest, (own, count) = dividend, _leading(divisor)
    while rest != 0:
        factors, times = _leading(rest)
        if times % count or Counter(own) - Counter(factors):
            return None
        term = _summed([(tuple((Counter(factors) - Counter(own)).elements()), times // count)])
        quotient, rest = quotient + term, rest - term * divisor
    return quotient


def _floored_div(dividend: Size, divisor: Size) -> Size:
    """Where nothing is negative the two roundings agree, and the cheaper op stands for both."""
    if (quotient := _exact_quotient(dividend, divisor)) is not None:
        return quotient
    is_unsigned = is_never_negative(dividend) and is_never_negative(divisor)
    return size_of(Derived("divsi" if is_unsigned else "floordivsi", dividend, divisor))


def truncated_div(dividend: Size, divisor: Size) -> Size:
    """Rounds towards zero, as `arith.divsi` and ONNX's Div do."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor if dividend * divisor >= 0 else -(-dividend // divisor)
    quotient = _exact_quotient(dividend, divisor)
    return size_of(Derived("divsi", dividend, divisor)) if quotient is None else quotient


@overload
def ceil_div(size: int, divisor: int) -> int: ...
@overload
def ceil_div(size: Size, divisor: Size) -> Size: ...
def ceil_div(size: Size, divisor: Size) -> Size:
    """The divisor must be positive."""
    if (quotient := _exact_quotient(size, divisor)) is not None:
        return quotient
    return truncated_div(size + divisor - 1, divisor) if is_never_negative(size) else (size + divisor - 1) // divisor


def round_up(size: S, multiple: int) -> S:
    return (size + multiple - 1) // multiple * multiple


def least(left: Size, right: Size) -> Size:
    if known_le(left, right):
        return left
    return right if known_le(right, left) else size_of(Derived("minsi", left, right))


def most(left: Size, right: Size) -> Size:
    if known_le(right, left):
        return left
    return right if known_le(left, right) else size_of(Derived("maxsi", left, right))


_DERIVATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "divsi": truncated_div,
    "floordivsi": operator.floordiv,
    "minsi": least,
    "maxsi": most,
}


def factors_of(size: Size) -> list[Factor]:
    return list(dict.fromkeys(factor for product, _ in _terms(size) for factor in product))


def parts_of(size: Size) -> Iterator[Factor]:
    """Yields the size's factors, and those that they are derived from."""
    for factor in factors_of(size):
        yield factor
        if isinstance(factor, Derived):
            yield from (*parts_of(factor.left), *parts_of(factor.right))


def symbols_of(*sizes: Size) -> list[Symbol]:
    return list(dict.fromkeys(part for size in sizes for part in parts_of(size) if isinstance(part, Symbol)))


def tells(size: Size, symbol: Symbol) -> bool:
    """Says whether the size is a fixed multiple of the symbol."""
    return [product for product, _ in _terms(size)] == [(symbol,)]


def substituted(size: Size, value_of: Callable[[Factor], Size | None]) -> Size:
    """Puts in the values of factors. One that has none stays, or is derived anew from what it comes from.

    A quotient whose divisor comes out as 0 counts as 0.
    """

    def value(factor: Factor) -> Size:
        if (given := value_of(factor)) is not None:
            return given
        if isinstance(factor, Symbol):
            return size_of(factor)
        left, right = substituted(factor.left, value_of), substituted(factor.right, value_of)
        return 0 if factor.is_quotient and right == 0 else _DERIVATIONS[factor.op](left, right)

    if not isinstance(size, OpenSize):
        return size
    return sum(count * product(map(value, factors)) for factors, count in size.terms.items())


def sampled(size: Size, case: int) -> int:
    """Returns the size's value in the case of that number. The untuned cases come after the timed ones."""
    return fixed(substituted(size, lambda one: (*one.samples, *one.untuned)[case] if isinstance(one, Symbol) else None))


def case_counts(*sizes: Size) -> tuple[int, int]:
    """Returns the numbers of timed and of untuned cases. Sizes that are fixed have one case."""
    return next(((len(symbol.samples), len(symbol.untuned)) for symbol in symbols_of(*sizes)), (1, 0))


def symbol_for(size: Size, name: str) -> OpenSize:
    """Returns a symbol that takes the same values."""
    timed, untuned = case_counts(size)
    values = tuple(sampled(size, case) for case in range(timed + untuned))
    return size_of(Symbol(name, values[:timed], values[timed:]))


def with_sizes(record: T, change: Callable[[Size], Size]) -> T:
    """Returns a copy in which each open size is changed, however deep it lies in dataclasses, tuples and mappings."""
    item: Any = record
    if isinstance(item, OpenSize):
        item = change(item)
    elif isinstance(item, tuple | list):
        item = type(item)(with_sizes(one, change) for one in item)
    elif isinstance(item, dict):
        item = {key: with_sizes(one, change) for key, one in item.items()}
    elif is_dataclass(item) and not isinstance(item, type):
        item = replace(item, **{one.name: with_sizes(getattr(item, one.name), change) for one in fields(item)})
    return item  # type: ignore[no-any-return]


def written(size: Size, write: Callable[[str], str], name_of: Callable[[Symbol], str]) -> str:
    """Returns the name of the size as an `index`. `write` takes the text of an op, and returns its result's name."""

    def apply(op: str, left: str, right: str) -> str:
        return write(f"arith.{op} {left}, {right} : index")

    def factor_name(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return name_of(factor)
        return apply(factor.op, written(factor.left, write, name_of), written(factor.right, write, name_of))

    total = ""
    for factors, count in sorted(_terms(size), key=str):
        term = write(f"arith.constant {count} : index") if count != 1 or not factors else ""
        for name in map(factor_name, factors):
            term = apply("muli", term, name) if term else name
        total = apply("addi", total, term) if total else term
    return total


@dataclass(frozen=True)
class Demand:
    """What must hold of two sizes at run time."""

    left: Size
    relation: Literal["==", "<="]
    right: Size

    def holds(self, case: int) -> bool:
        left, right = sampled(self.left, case), sampled(self.right, case)
        return left == right if self.relation == "==" else left <= right


class Demands:
    """What ops demand of sizes. Whoever records a demand sees to it that a guard checks it.

    Each equality that can be solved for a factor removes that factor from all sizes that are `resolved`.
    """

    def __init__(self) -> None:
        self._values: dict[Factor, Size] = {}
        self._resolved: dict[Size, Size] = {}
        self.recorded: list[Demand] = []  # those that did not follow from earlier ones

    def copy(self) -> Demands:
        other = Demands()
        other._values, other.recorded = self._values.copy(), self.recorded.copy()
        return other

    def require(self, demand: Demand) -> None:
        (self.require_equal if demand.relation == "==" else self.require_le)(demand.left, demand.right)

    def resolved(self, size: Size) -> Size:
        def value_of(factor: Factor) -> Size | None:
            return self.resolved(self._values[factor]) if factor in self._values else None

        if size not in self._resolved:
            self._resolved[size] = substituted(size, value_of)
        return self._resolved[size]

    def known_le(self, left: Size, right: Size) -> bool:
        """Looks for a proof, which may also rest on the equalities, and on one of the other demands."""
        if known_le(left, right) or is_never_negative(gap := self.resolved(right - left)):
            return True
        gaps = (self.resolved(demand.right - demand.left) for demand in self.recorded if demand.relation == "<=")
        return is_open(gap) and any(known_le(demanded, gap) for demanded in gaps)

    def require_le(self, left: Size, right: Size) -> None:
        if not self.known_le(left, right):
            self.recorded.append(Demand(self.resolved(left), "<=", self.resolved(right)))

    def require_equal(self, left: Size, right: Size) -> None:
        left, right = self.resolved(left), self.resolved(right)
        if left == right:
            return
        self.recorded.append(Demand(left, "==", right))
        difference = left - right
        difference //= math.gcd(*(count for _, count in _terms(difference)))
        solutions = {
            factor: rest
            for factor in factors_of(difference)
            for rest in (size_of(factor) - difference, size_of(factor) + difference)
            if factor not in parts_of(rest) and is_open(rest)
        }

        def rank(factor: Factor) -> tuple[bool, bool, bool]:
            """A sum is better than a difference, and a size that the cases tell is the better one to keep."""
            is_sum = all(count >= 0 for _, count in _terms(solutions[factor]))
            return is_sum, isinstance(factor, Derived) or factor.is_guess, factor in factors_of(right)

        if solutions:
            factor = max(solutions, key=rank)
            self._values[factor] = solutions[factor]
            self._resolved.clear()


class Basis:
    """Spells sizes as products of symbols of its own, of which it makes as few as it can."""

    def __init__(self, sizes: Iterable[Size]) -> None:
        self._symbols: dict[Size, Size] = {}  # by the size that each stands for
        self._products: dict[Size, Size] = {}
        for size in sorted(dict.fromkeys(filter(is_open, sizes)), key=lambda size: len(_leading(size)[0])):
            if is_open(rest := self._divided(size)[1]):
                rest //= math.gcd(*(count for _, count in _terms(rest)))
                self._symbols[rest] = symbol_for(rest, f"n{len(self._symbols)}")

    def _divided(self, size: Size) -> tuple[Size, Size]:
        symbols: Size = 1
        for part, symbol in self._symbols.items():
            while is_open(size) and (quotient := _exact_quotient(size, part)) is not None:
                size, symbols = quotient, symbols * symbol
        return symbols, size

    def spelled(self, size: Size) -> Size:
        """Raises KeyError for a size that is no product of those that the basis was made from."""
        if size not in self._products:
            symbols, rest = self._divided(size)
            if is_open(rest):
                raise KeyError(size)
            self._products[size] = symbols * rest
        return self._products[size]
