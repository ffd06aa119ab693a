"""Integer expressions for sizes and indices: polynomials over atoms, simplified by what their ranges prove.

A constant is always a plain int, so static models never leave Python's own arithmetic for their sizes.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

Int: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"


class _Keyed:
    """Equal, hashed and ordered by a canonical spelling."""

    key: str

    def _spell(self, text: str) -> None:
        self.key = text if len(text) < 120 else hashlib.sha256(text.encode()).hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.key == other.key

    def __lt__(self, other: "_Keyed") -> bool:
        return self.key < other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key


class Atom(_Keyed):
    """A factor that isn't a polynomial. `op` is one of:

    symbol (known to the host at run time), size (an opaque sum), call (a NumPy function, on the host),
    var (an index inside a kernel), value (an index read from a tensor), //, %, min, max.
    `low` is a numeric lower bound, and `top` an upper bound in terms of sizes, or None.
    """

    def __init__(self, op: str, args: tuple[Any, ...], low: float = -math.inf, top: "Int | None" = None) -> None:
        self.op, self.args, self.low = op, args, low
        self._spell(f"{op}({','.join(map(repr, args))})")
        inner = (arg.varying for arg in args if isinstance(arg, Expr))
        self.varying: frozenset[Atom] = frozenset([self]) if op in ("var", "value") else frozenset().union(*inner)
        self.top = top if self.varying else self.expr

    @property
    def expr(self) -> "Expr":
        return Expr({(self,): 1})


class Expr(_Keyed):
    """A sum of terms. `varying` holds the kernel indices it depends on; without any, the host can compute it."""

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self._spell("+".join(f"{c}{''.join('*' + atom.key for atom in m)}" for m, c in self.terms.items()))
        self.varying: frozenset[Atom] = frozenset().union(*(atom.varying for m in terms for atom in m))

    def __add__(self, other: Int) -> Int:
        merged = dict(self.terms)
        for monomial, coefficient in terms(other).items():
            merged[monomial] = merged.get(monomial, 0) + coefficient
        return from_terms(merged)

    def __mul__(self, other: Int) -> Int:
        merged: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = tuple(sorted(left + right))
                merged[monomial] = merged.get(monomial, 0) + a * b
        return from_terms(merged)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Int) -> Int:
        return _divide(other, self)[0]

    def __mod__(self, other: Int) -> Int:
        return _divide(self, other)[1]

    def __rmod__(self, other: Int) -> Int:
        return _divide(other, self)[1]


def terms(value: Int) -> dict[Monomial, int]:
    return value.terms if isinstance(value, Expr) else {(): value} if value else {}


def from_terms(given: dict[Monomial, int]) -> Int:
    kept = {monomial: coefficient for monomial, coefficient in given.items() if coefficient}
    return Expr(kept) if any(kept) else kept.get((), 0)


def varying(value: Int) -> frozenset[Atom]:
    return value.varying if isinstance(value, Expr) else frozenset()


def only_atom(value: Int) -> Atom | None:
    """The atom that `value` consists of, if it is just one."""
    match list(terms(value).items()):
        case [((atom,), 1)]:
            return atom
    return None


def product(values: Iterable[Int]) -> Int:
    result: Int = 1
    for value in values:
        result = result * value
    return result


def variable(name: str, extent: Int) -> Int:
    """An index that runs from 0 to extent - 1."""
    return 0 if extent == 1 else Atom("var", (name, extent), 0, extent - 1).expr


def as_size(value: Int) -> Int:
    """A positive size as a single term, which is the form that indices can be divided by."""
    atoms = [atom for monomial in terms(value) for atom in monomial]
    if len(terms(value)) < 2 and all(atom.low >= 1 for atom in atoms):
        return value
    factor = math.gcd(*terms(value).values())
    return Atom("size", (value // factor,), 1).expr * factor


def opened(value: Int) -> Int:
    """Undoes `as_size`, for arithmetic between sizes."""
    return sum(c * product(a.args[0] if a.op == "size" else a.expr for a in m) for m, c in terms(value).items())


@lru_cache(1 << 16)
def lowest(value: Int) -> float:
    """A lower bound."""
    if isinstance(value, int):
        return value
    bound: Int = 0
    for monomial, coefficient in value.terms.items():
        if len(monomial) == 1 and coefficient > 0 and -math.inf < monomial[0].low < 0:
            bound += coefficient * int(monomial[0].low)
        elif any(atom.low < 0 or (coefficient < 0 and atom.top is None) for atom in monomial):
            return -math.inf
        elif coefficient > 0:
            bound += coefficient * product(int(atom.low) if atom.varying else atom.expr for atom in monomial)
        else:
            bound += coefficient * product(atom.top for atom in monomial if atom.top is not None)
    # Only sizes are left. Written as their distances from their own minima, they may only add to the constant.
    if any(atom.low == -math.inf for monomial in terms(bound) for atom in monomial):
        return -math.inf
    shifted = terms(sum(c * product(atom.expr + int(atom.low) for atom in m) for m, c in terms(bound).items()))
    return shifted.get((), 0) if all(c > 0 for m, c in shifted.items() if m) else -math.inf


def highest(value: Int) -> "Int | None":
    """An upper bound in terms of sizes."""
    bound: Int = 0
    for monomial, coefficient in terms(value).items():
        if any(atom.varying for atom in monomial) and any(atom.low < 0 or atom.top is None for atom in monomial):
            return None
        tops = (atom.top if coefficient > 0 or not atom.varying else int(atom.low) for atom in monomial)
        bound += coefficient * product(top for top in tops if top is not None)
    return bound


def within(value: Int, extent: Int) -> bool:
    return lowest(value) >= 0 and lowest(extent - 1 - value) >= 0


def minimum(a: Int, b: Int) -> Int:
    if lowest(b - a) >= 0:
        return a
    if lowest(a - b) >= 0:
        return b
    return Atom("min", (a, b), min(lowest(a), lowest(b)), highest(b)).expr


def maximum(a: Int, b: Int) -> Int:
    if lowest(b - a) >= 0:
        return b
    if lowest(a - b) >= 0:
        return a
    return Atom("max", (a, b), max(lowest(a), lowest(b))).expr


def ceil_div(a: Int, b: Int) -> Int:
    return (a + b - 1) // b


def _split(value: Int, divisor: Int) -> tuple[Int, Int]:
    """(q, r) with value = q * divisor + r, where q takes each term that the divisor divides."""
    if len(terms(divisor)) != 1:
        return (1, 0) if value == divisor else (0, value)
    ((factors, scale),) = terms(divisor).items()
    quotient = {}
    for monomial, coefficient in terms(value).items():
        if Counter(factors) <= Counter(monomial) and (coefficient % scale == 0 or not monomial):
            quotient[tuple((Counter(monomial) - Counter(factors)).elements())] = coefficient // scale
    whole = from_terms(quotient)
    return whole, value - whole * divisor


def _common_factors(value: Int, divisor: Int) -> Iterable[Int]:
    if len(terms(divisor)) == 1:
        ((factors, scale),) = terms(divisor).items()
        shared = {
            (tuple((Counter(monomial) & Counter(factors)).elements()), math.gcd(coefficient, scale))
            for monomial, coefficient in terms(value).items()
            if monomial
        }
        for monomial, coefficient in sorted(shared - {((), 1)}, key=lambda f: (len(f[0]), f[1], f[0]), reverse=True):
            yield from_terms({monomial: coefficient})


@lru_cache(1 << 16)
def _divide(value: Int, divisor: Int) -> tuple[Int, Int]:
    """Floor division and remainder by a positive divisor."""
    whole, rest = _split(value, divisor)
    if within(rest, divisor):
        return whole, rest
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split(rest, factor)
        if within(fine, factor):
            smaller = _split(divisor, factor)[0]
            return whole + coarse // smaller, coarse % smaller * factor + fine
    constant = terms(rest).get((), 0)
    inner = only_atom(rest - constant)
    if inner and inner.op == "//":
        quotient = (inner.args[0] + constant * inner.args[1]) // (inner.args[1] * divisor)
    else:
        low, top = lowest(rest), highest(rest)
        if top is not None and varying(rest):
            blocks, spare = _split(top + 1, divisor)
            top = blocks - 1 if spare == 0 else top // divisor
        low = low // divisor if isinstance(divisor, int) and low > -math.inf else min(low, 0)
        quotient = Atom("//", (rest, divisor), low, top).expr
    if inner and inner.op == "%" and _split(inner.args[1], divisor)[1] == 0:
        return whole + quotient, (inner.args[0] + constant) % divisor
    return whole + quotient, Atom("%", (rest, divisor), 0, divisor - 1).expr


def _divisions(value: Int) -> int:
    return sum(atom.op in ("//", "%") and bool(atom.varying) for monomial in terms(value) for atom in monomial)


@lru_cache(1 << 16)
def _recombined(value: Int) -> Int:
    """Rewrites (x // d) * d + x % d as x."""
    for monomial, coefficient in terms(value).items():
        for position, atom in enumerate(monomial):
            if atom.op == "%" and atom.varying:
                x, d = atom.args
                scale = from_terms({monomial[:position] + monomial[position + 1 :]: coefficient})
                candidate = value + scale * (x - x // d * d - atom.expr)
                if _divisions(candidate) < _divisions(value):
                    return _recombined(candidate)
    return value


def offset(index: Sequence[Int], strides: Sequence[Int]) -> Int:
    return _recombined(sum(i * stride for i, stride in zip(index, strides, strict=True)))


def row_major(shape: Sequence[Int]) -> tuple[Int, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def ravel(index: Sequence[Int], shape: Sequence[Int]) -> Int:
    return offset(index, row_major(shape))


def unravel(flat: Int, shape: Sequence[Int]) -> tuple[Int, ...]:
    """The index at row-major position `flat`."""
    index: list[Int] = []
    for axis in reversed(range(len(shape))):
        outermost = all(size == 1 for size in shape[:axis])
        index.append(0 if shape[axis] == 1 else flat if outermost else flat % shape[axis])
        flat = flat // shape[axis]
    return tuple(reversed(index))
