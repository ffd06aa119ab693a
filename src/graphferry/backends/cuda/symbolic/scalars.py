"""Scalar expressions: what a kernel computes for one element. Equal expressions are one object."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from graphferry.backends.cuda.symbolic.integers import Atom, Expr, Int, lowest, varying

BOOL, INT32, INT64 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64)
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
PREDICATES = {"lt", "le", "gt", "ge", "eq", "ne"}


class Scalar:
    """`op` is a function from the emitter's table, or one of:

    const(text), index(Int), load(Buffer, Int), cast(x), masked(x, conditions, fill), below(Int, Int),
    checked(x, extent), across(kind, x), and named(text) for a variable of the kernel's template.
    """

    _all: ClassVar[weakref.WeakValueDictionary[Any, "Scalar"]] = weakref.WeakValueDictionary()
    _serials = itertools.count()
    op: str
    dtype: np.dtype[Any]
    args: tuple[Any, ...]
    serial: int

    def __new__(cls, op: str, dtype: np.dtype[Any], *args: Any) -> "Scalar":
        self = cls._all.get((op, dtype, args))
        if self is None:
            self = cls._all[op, dtype, args] = super().__new__(cls)
            self.op, self.dtype, self.args, self.serial = op, dtype, args, next(cls._serials)
        return self

    def __repr__(self) -> str:
        return f"@{self.serial:012}"

    @property
    def number(self) -> Any:
        """The value of a constant, else None."""
        if self.op != "const":
            return None
        return float(self.args[0]) if self.dtype.kind == "f" else int(self.args[0])

    def to(self, dtype: np.dtype[Any]) -> "Scalar":
        if dtype == self.dtype:
            return self
        if self.op == "const":
            with np.errstate(all="ignore"):
                return const(np.array(self.number, self.dtype).astype(dtype), dtype)
        if self.op == "index" and dtype in (INT32, INT64):
            return index(self.args[0], dtype)
        return Scalar("cast", dtype, self)

    def __add__(self, other: Any) -> "Scalar":
        return call("add", self, other)

    def __sub__(self, other: Any) -> "Scalar":
        return call("sub", self, other)

    def __rsub__(self, other: Any) -> "Scalar":
        return call("sub", other, self)

    def __mul__(self, other: Any) -> "Scalar":
        return call("mul", self, other)

    def __truediv__(self, other: Any) -> "Scalar":
        return call("div", self, other)

    def __rtruediv__(self, other: Any) -> "Scalar":
        return call("div", other, self)

    def __neg__(self) -> "Scalar":
        return self * -1

    def __lt__(self, other: Any) -> "Scalar":
        return call("lt", self, other)

    def __gt__(self, other: Any) -> "Scalar":
        return call("gt", self, other)

    def __and__(self, other: Any) -> "Scalar":
        return call("and", self, other)

    def __or__(self, other: Any) -> "Scalar":
        return call("or", self, other)

    __radd__, __rmul__ = __add__, __mul__


def const(number: Any, dtype: np.dtype[Any]) -> Scalar:
    return Scalar("const", dtype, repr(float(number) if dtype.kind == "f" else int(number)))


def index(value: Int, dtype: np.dtype[Any] = INT64) -> Scalar:
    if isinstance(value, int):
        return const(value, dtype)
    return Scalar("index", dtype, value) if dtype.kind == "i" else Scalar("index", INT32, value).to(dtype)


def call(op: str, *operands: Any) -> Scalar:
    """A function of operands of one type. Python numbers take that type; float16 and float32 mix as float32."""
    dtype = np.result_type(*(x.dtype for x in operands if isinstance(x, Scalar)))
    args = (x if isinstance(x, Scalar) else const(x, dtype) for x in operands)
    return Scalar(op, BOOL if op in PREDICATES else dtype, *args)


def where(condition: Scalar, then: Any, otherwise: Any) -> Scalar:
    both = call("where", then, otherwise)
    if condition.op == "const":
        return both.args[0 if condition.number else 1]
    return Scalar("where", both.dtype, condition, *both.args)


def below(a: Int, b: Int) -> Scalar:
    """a < b, for indices."""
    if lowest(b - a - 1) >= 0 or lowest(a - b) >= 0:
        return const(lowest(b - a - 1) >= 0, BOOL)
    return Scalar("below", BOOL, a, b)


def inside(position: Int, extent: Int) -> tuple[Scalar, Scalar]:
    return below(-1, position), below(position, extent)


def masked(value: Scalar, conditions: Iterable[Scalar], fill: Any = 0) -> Scalar:
    """`value` where all conditions hold, else `fill`. Elsewhere, its loads aren't made."""
    conditions = [condition for condition in conditions if condition.number != 1]
    other = fill if isinstance(fill, Scalar) else const(fill, value.dtype)
    if any(condition.number == 0 for condition in conditions):
        return other
    if value.op == "masked" and value.args[2] is other:
        value, conditions = value.args[0], [*conditions, *value.args[1]]
    return Scalar("masked", value.dtype, value, tuple(dict.fromkeys(conditions)), other) if conditions else value


def as_index(value: Scalar, extent: Int) -> Int:
    """An index from a computed value, which must be in range wherever it is used unmasked."""
    return value.number if value.op == "const" else Atom("value", (value,), 0, extent - 1).expr


def walk(roots: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each scalar that the roots depend on, once, including those inside indices."""
    seen, pending = set(), list(roots)[::-1]
    while pending:
        scalar = pending.pop()
        if scalar not in seen:
            seen.add(scalar)
            yield scalar
            for arg in reversed(scalar.args):
                if isinstance(arg, Expr):
                    pending += values_in(arg)
                elif isinstance(arg, Scalar | tuple):
                    pending += arg if isinstance(arg, tuple) else [arg]


def values_in(position: Int) -> list[Scalar]:
    return [atom.args[0] for atom in sorted(varying(position)) if atom.op == "value"]


def loads(*roots: Scalar) -> list[Scalar]:
    return [scalar for scalar in walk(roots) if scalar.op == "load"]
