"""Sizes that stay open until run time, as polynomials of symbols."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

GUESS = 256  # stands for a size that no case tells


@dataclass(frozen=True)
class Symbol:
    """It has a value in each case that is timed, and in each probe, which is a case of other sizes that only checks."""

    name: str
    samples: tuple[int, ...] = field(default=(), compare=False)
    probes: tuple[int, ...] = field(default=(), compare=False)
    is_guess: bool = field(default=False, compare=False)  # no input's shape tells it, as when it depends on the data

    @property
    def typical(self) -> int:
        return max(2, *self.samples) if self.samples else GUESS

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Derived:
    """What an `arith` op gives that no polynomial can: `divsi`, `minsi` or `maxsi`."""

    op: str
    left: int
    right: int

    @property
    def typical(self) -> int:
        return int(_DERIVATIONS[self.op](int(self.left), int(self.right) or 1))

    def __str__(self) -> str:
        return f"{self.op[:3]}({self.left}, {self.right})"


Factor: TypeAlias = Symbol | Derived
Product: TypeAlias = tuple[Factor, ...]  # in the order of their names


class OpenSize(int):
    """Arithmetic on it and `==` go by the polynomial, and a result that is constant is a plain `int`.

    For all else, such as `<` or `/`, it is a typical value. That suits estimates, and never the code that is written.
    """

    terms: Mapping[Product, int]

    def __add__(self, other: int) -> int:
        return _summed([*self.terms.items(), *_terms(other)]) if isinstance(other, int) else NotImplemented

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int):
            return NotImplemented
        pairs = ((ours, theirs) for ours in self.terms.items() for theirs in _terms(other))
        return _summed((tuple(sorted(left + right, key=str)), a * b) for (left, a), (right, b) in pairs)

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other if isinstance(other, int) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other) if isinstance(other, int) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self)

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpenSize) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        terms = ([*[count] * (count != 1 or not product), *product] for product, count in self.terms.items())
        return " + ".join(sorted("*".join(map(str, term)) for term in terms))


def is_open(*sizes: object) -> bool:
    """Says whether any of them is."""
    return any(isinstance(size, OpenSize) for size in sizes)


def size_of(factor: Factor) -> int:
    return _summed([((factor,), 1)])


def spelled(sizes: Iterable[int], open_as: str = "?") -> list[str]:
    return [open_as if is_open(size) else str(size) for size in sizes]


def name_of(sizes: Iterable[int]) -> str:
    """Spells sizes as IREE does in the name of a dispatch."""
    return "x".join(spelled(sizes, "D"))


def _terms(size: int) -> list[tuple[Product, int]]:
    return list(size.terms.items()) if isinstance(size, OpenSize) else [((), size)]


def _summed(terms: Iterable[tuple[Product, int]]) -> int:
    total: dict[Product, int] = {}
    for product, count in terms:
        total[product] = total.get(product, 0) + count
    total = {product: count for product, count in total.items() if count}
    if not any(total):
        return total.get((), 0)
    size = OpenSize(sum(count * math.prod(one.typical for one in product) for product, count in total.items()))
    size.terms = total
    return size


def _leading(size: int) -> tuple[Product, int]:
    return max(_terms(size), key=lambda term: (len(term[0]), list(map(str, term[0]))))


def _quotient(dividend: int, divisor: int) -> int:
    """Divides term by term, and gives up on the polynomial if anything is left over."""
    quotient, rest, (product, count) = 0, dividend, _leading(divisor)
    while rest:
        factors, times = _leading(rest)
        if times % count or Counter(product) - Counter(factors):
            return size_of(Derived("divsi", dividend, divisor))
        term = _summed([(tuple((Counter(factors) - Counter(product)).elements()), times // count)])
        quotient, rest = quotient + term, rest - term * divisor
    return quotient


def ceil_div(size: int, part: int) -> int:
    return size // part if size % part == 0 else (size + part - 1) // part


def is_never_negative(size: int, floor: int = 0) -> bool:
    """Says whether that holds wherever every symbol is at least `floor`."""
    if not is_open(size):
        return size >= 0
    moved = substituted(size, lambda factor: size_of(factor) + floor if isinstance(factor, Symbol) else size_of(factor))
    return all(count >= 0 for _, count in _terms(moved))


def least(left: int, right: int) -> int:
    if is_never_negative(right - left):
        return left
    return right if is_never_negative(left - right) else size_of(Derived("minsi", left, right))


def most(left: int, right: int) -> int:
    if is_never_negative(left - right):
        return left
    return right if is_never_negative(right - left) else size_of(Derived("maxsi", left, right))


_DERIVATIONS: dict[str, Callable[[int, int], int]] = {"divsi": operator.floordiv, "minsi": least, "maxsi": most}


def factors_of(size: int) -> list[Factor]:
    return list(dict.fromkeys(factor for product, _ in _terms(size) for factor in product))


def parts_of(size: int) -> Iterator[Factor]:
    """Yields its factors, and those that they are derived from."""
    for factor in factors_of(size):
        yield factor
        if isinstance(factor, Derived):
            yield from (*parts_of(factor.left), *parts_of(factor.right))


def symbols_of(*sizes: int) -> list[Symbol]:
    return list(dict.fromkeys(part for size in sizes for part in parts_of(size) if isinstance(part, Symbol)))


def tells(size: int, symbol: Symbol) -> bool:
    """Says whether the size is a fixed multiple of the symbol."""
    return [product for product, _ in _terms(size)] == [(symbol,)]


def substituted(size: int, value_of: Callable[[Factor], int | None]) -> int:
    """Puts in the values of factors. One that has none stays, or is derived anew from what it comes from."""

    def value(factor: Factor) -> int:
        if (given := value_of(factor)) is not None:
            return given
        if isinstance(factor, Symbol):
            return size_of(factor)
        return _DERIVATIONS[factor.op](substituted(factor.left, value_of), substituted(factor.right, value_of))

    if not isinstance(size, OpenSize):
        return size
    return sum(count * math.prod(map(value, product)) for product, count in size.terms.items())


def sampled(size: int, case: int) -> int:
    """Returns its value in the case of that number. The probes come after the cases that are timed."""

    def value_of(factor: Factor) -> int | None:
        if isinstance(factor, Derived):
            divides_by_zero = factor.op == "divsi" and not sampled(factor.right, case)
            return 0 if divides_by_zero else None
        return (*factor.samples, *factor.probes)[case]

    return substituted(size, value_of)


def case_counts(*sizes: int) -> tuple[int, int]:
    """Returns the numbers of timed cases and of probes. Sizes that are fixed have one case."""
    return next(((len(symbol.samples), len(symbol.probes)) for symbol in symbols_of(*sizes)), (1, 0))


def symbol_for(size: int, name: str) -> int:
    """Returns a symbol that takes the same values."""
    timed, probes = case_counts(size)
    values = tuple(sampled(size, case) for case in range(timed + probes))
    return size_of(Symbol(name, values[:timed], values[timed:]))


def with_sizes(record: T, change: Callable[[int], int]) -> T:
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


def written(size: int, write: Callable[[str], str], name_of: Callable[[Symbol], str]) -> str:
    """Returns the name of the size as an `index`. `write` takes the text of an op, and returns its result's name."""

    def apply(op: str, left: str, right: str) -> str:
        return write(f"arith.{op} {left}, {right} : index")

    def factor_name(factor: Factor) -> str:
        if isinstance(factor, Symbol):
            return name_of(factor)
        return apply(factor.op, written(factor.left, write, name_of), written(factor.right, write, name_of))

    total = ""
    for product, count in sorted(_terms(size), key=str):
        term = write(f"arith.constant {count} : index") if count != 1 or not product else ""
        for name in map(factor_name, product):
            term = apply("muli", term, name) if term else name
        total = apply("addi", total, term) if total else term
    return total


class Equalities:
    """What ops demand of sizes. Each demand that can be solved for a factor removes that factor from all sizes."""

    def __init__(self) -> None:
        self._values: dict[Factor, int] = {}
        self._resolved: dict[int, int] = {}
        self.demands: list[tuple[int, int]] = []  # those that did not follow from earlier ones

    def resolved(self, size: int) -> int:
        def value_of(factor: Factor) -> int | None:
            return self.resolved(self._values[factor]) if factor in self._values else None

        if size not in self._resolved:
            self._resolved[size] = substituted(size, value_of)
        return self._resolved[size]

    def require(self, left: int, right: int) -> None:
        left, right = self.resolved(left), self.resolved(right)
        if left == right:
            return
        self.demands.append((left, right))
        difference = left - right
        solutions = {
            factor: rest
            for factor in factors_of(difference)
            for rest in (size_of(factor) - difference, size_of(factor) + difference)
            if factor not in parts_of(rest) and is_open(rest)
        }

        def rank(factor: Factor) -> tuple[bool, bool, bool]:
            """A sum is better than a difference, and a size that the cases tell is the better one to keep."""
            is_unmeasured = isinstance(factor, Derived) or factor.is_guess
            return is_never_negative(solutions[factor]), is_unmeasured, factor in factors_of(right)

        if solutions:
            factor = max(solutions, key=rank)
            self._values[factor] = solutions[factor]
            self._resolved.clear()


class Basis:
    """Spells sizes as products of symbols of its own, of which it makes as few as it can."""

    def __init__(self, sizes: Iterable[int]) -> None:
        self._symbols: dict[int, int] = {}  # by the size that each stands for
        self._products: dict[int, int] = {}
        for size in sorted(dict.fromkeys(filter(is_open, sizes)), key=lambda size: len(_leading(size)[0])):
            if is_open(rest := self._divided(size)[1]):
                rest //= math.gcd(*(count for _, count in _terms(rest)))
                self._symbols[rest] = symbol_for(rest, f"n{len(self._symbols)}")

    def _divided(self, size: int) -> tuple[int, int]:
        product = 1
        for part, symbol in self._symbols.items():
            while is_open(size) and size % part == 0:
                size, product = size // part, product * symbol
        return product, size

    def spelled(self, size: int) -> int:
        """Raises KeyError for a size that is no product of those that the basis was made from."""
        if size not in self._products:
            product, rest = self._divided(size)
            if is_open(rest):
                raise KeyError(size)
            self._products[size] = product * rest
        return self._products[size]
