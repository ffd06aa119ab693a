"""Arithmetic on sizes that are known only at run time.

A size is an int or a `Dim`: a polynomial over atoms, each of which stands for a number that is never negative. A Dim's
name is canonical, so two Dims with the same name are always equal at run time. Names are not meant to be parsed.
"""

import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

Size: TypeAlias = "int | Dim"
Terms: TypeAlias = dict[tuple[str, ...], int]  # Sorted atoms -> the coefficient of their product.

_LONGEST_NAME = 64
_MOST_TERMS = 16
_serial = itertools.count()


class Dim(ir.SymbolicDim):
    """A whole number that depends on the inputs. `natural` says that it is known not to be negative."""

    __slots__ = ("natural", "terms")

    def __init__(self, terms: Terms, natural: bool = False) -> None:
        super().__init__(_name(terms))
        self.terms = terms
        self.natural = natural or min(terms.values()) > 0

    def __add__(self, other: Any) -> Any:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, n in _terms(other).items():
            terms[atoms] = terms.get(atoms, 0) + n
        return _size(terms, self.natural and is_natural(other))

    def __mul__(self, other: Any) -> Any:
        if other == 1:
            return self
        terms: Terms = {}
        for (left, m), (right, n) in itertools.product(self.terms.items(), _terms(other).items()):
            atoms = tuple(sorted(left + right))
            terms[atoms] = terms.get(atoms, 0) + m * n
        return _size(terms, self.natural and is_natural(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, divisor: Any) -> Any:
        """Divides by a positive int."""
        if divisor == 1:
            return self
        whole = _size({atoms: n // divisor for atoms, n in self.terms.items()})
        rest = {atoms: n % divisor for atoms, n in self.terms.items() if n % divisor}
        offset = rest.get((), 0)
        if inner := _operands(_size(rest) - offset, "div"):  # Two divisions in a row are one.
            whole += (inner[0] + offset * inner[1]) // (inner[1] * divisor)
        elif any(rest):
            common = math.gcd(divisor, *rest.values())
            whole += opaque("div", _size({atoms: n // common for atoms, n in rest.items()}), divisor // common)
        return as_natural(whole) if self.natural else whole


class _Atom(str):
    """The name of `op` applied to `operands`."""

    op: str
    operands: tuple[Any, ...]


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else "?" + hashlib.blake2b(name.encode(), digest_size=10).hexdigest()


def _name(terms: Terms) -> str:
    match list(terms.items()):
        case [((atom,), 1)]:
            return str(atom)
    products = []
    for atoms, n in sorted(terms.items()):
        factors = [atom if isinstance(atom, _Atom) or atom.isidentifier() else f"({atom})" for atom in atoms]
        products.append("*".join(factors if n == 1 and atoms else (str(n), *factors)))
    return _shortened("+".join(products))


def _terms(size: Size) -> Terms:
    return size.terms if isinstance(size, Dim) else {(): size}


def _size(terms: Terms, natural: bool = False) -> Size:
    terms = {atoms: n for atoms, n in terms.items() if n}
    if not any(terms):
        return terms.get((), 0)
    dim = Dim(terms, natural)
    if len(terms) > _MOST_TERMS or max(map(len, terms)) > _MOST_TERMS:  # Keeps the cost of each step bounded.
        return opaque("value", dim) if dim.natural else opaque("positive", dim) - opaque("negative", dim)
    return dim


def _operands(size: Size, op: str) -> tuple[Any, ...]:
    """What `size` is made of, if it is exactly one atom made by `op`."""
    match list(_terms(size).items()):
        case [((_Atom() as atom,), 1)] if atom.op == op:
            return atom.operands
    return ()


def symbol(name: str) -> Dim:
    return Dim({(name,): 1})


def unknown() -> Dim:
    """A size that is equal to no other."""
    return symbol(f"?{next(_serial)}")


def opaque(op: str, *operands: Any) -> Dim:
    """A size of which nothing is known but that it is a function of `operands`."""
    atom = _Atom(_shortened(f"{op}({','.join(map(str, operands))})"))
    atom.op, atom.operands = op, operands
    return symbol(atom)


def is_natural(size: Size) -> bool:
    return size.natural if isinstance(size, Dim) else size >= 0


def as_natural(size: Size) -> Size:
    """The same number, marked as not negative."""
    return Dim(size.terms, natural=True) if isinstance(size, Dim) and not size.natural else size


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)  # type: ignore[type-var, return-value]


def minimum(a: Size, b: Size) -> Size:
    """The smaller of two sizes, neither of which is negative."""
    if a == 0 or is_natural(b - a) or b in _operands(a, "min"):
        return a
    if b == 0 or is_natural(a - b) or a in _operands(b, "min"):
        return b
    return opaque("min", *sorted((a, b), key=str))


def at_least_zero(size: Size) -> Size:
    if isinstance(size, int):
        return max(size, 0)
    return size if size.natural else opaque("positive", size)


def quotient(factors: Sequence[Size], divisors: Sequence[Size]) -> Size:
    """The product of `factors` over that of `divisors`, rounded down. None of them is negative."""
    above, below = Counter(factors), Counter(divisors)
    total, divisor = product((above - below).elements()), product((below - above).elements())
    if isinstance(divisor, int):
        return total // divisor
    if len(divisor.terms) == 1:
        [(atoms, n)] = divisor.terms.items()
        if all(Counter(atoms) <= Counter(term) for term in _terms(total)):
            rest = {tuple((Counter(term) - Counter(atoms)).elements()): m for term, m in _terms(total).items()}
            return _size(rest, natural=True) // n
    return opaque("ratio", total, divisor)


def _factors(size: Size) -> set[Size]:
    """Sizes of which one is 0 exactly when `size` is."""
    if isinstance(size, int):
        return {0} if size == 0 else set()
    if len(size.terms) > 1:
        return {size}
    found: set[Size] = set()
    for atom in map(symbol, next(iter(size.terms))):
        members = _operands(atom, "broadcast") or _operands(atom, "min")
        found.update(*(map(_factors, members) if members else [{atom}]))
    return found


def empties(size: Size, shape: Sequence[Size]) -> bool:
    """Whether a tensor of this shape is empty whenever `size` is 0."""
    return _factors(size) <= set().union(*map(_factors, shape))


def broadcast(a: Size, b: Size) -> Size:
    """The size that two broadcast to. Either may turn out to be 1, so two symbols give a third."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"{a} and {b} don't broadcast")
    for size in sorted((a, b), key=lambda size: (isinstance(size, Dim), str(size))):
        if math.gcd(*_terms(size).values()) != 1 or is_natural(size - 2):  # It can't be 1.
            return size
    members = {*(_operands(a, "broadcast") or [a]), *(_operands(b, "broadcast") or [b])}
    for member in list(members):
        # min(n, 512), as in a slice of position embeddings, broadcasts with n only where it is n.
        bounds = _operands(member, "min")
        if any(isinstance(n, int) and n > 1 for n in bounds) and members.intersection(bounds):
            members.remove(member)
    if len(members) > _MOST_TERMS:
        return opaque("either", a, b)
    return members.pop() if len(members) == 1 else opaque("broadcast", *sorted(members, key=str))


def broadcast_shapes(*shapes: Sequence[Size]) -> list[Size]:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = broadcast(result[axis], shape[axis])
    return result


def is_meaningful(name: str | None) -> bool:
    """Whether two dims of this name are meant to be equal. Exporters also use names that only say 'not known'."""
    placeholders = ("none", "null", "nan", "unk", "unknown", "undefined", "dyn", "dynamic", "any", "dim", "var", "n/a")
    if name is None or "?" in name or not any(map(str.isalpha, name)):
        return False
    return name.strip("_<> ").lower() not in placeholders


def shape_of(value: ir.Value | None) -> list[Size] | None:
    """The value's sizes, or None if even its rank is not known."""
    if value is None:
        return None
    shape = value.shape if value.const_value is None or value.is_graph_input() else value.const_value.shape
    return None if shape is None else [_adopted(dim) for dim in shape]


def _adopted(dim: Any) -> Size:
    if isinstance(dim, int):
        return dim if dim >= 0 else unknown()
    if isinstance(dim, Dim):
        return dim
    return symbol(str(dim.value)) if is_meaningful(dim.value) else unknown()
