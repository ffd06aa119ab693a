"""A builder for translators, with shorthands that add no node where the answer is already known."""

import copy
import math
from collections.abc import Callable, Sequence
from operator import add, floordiv, mod, mul, sub
from typing import Any, Self

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph import constant, control
from graphferry.graph.builder import Builder, fresh_name
from graphferry.graph.contents import contents
from graphferry.graph.dims import unknown
from graphferry.registry import Decline

T = ir.DataType

# Frameworks give many arguments either as an attribute or as a tensor, and lists of sizes as any mixture of the two.
Scalar = Value | float
Size = Value | int
Sizes = Value | Sequence[Size]

END = np.iinfo(np.int64).max
_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "Add": add,
    "Sub": sub,
    "Mul": mul,
    "Div": floordiv,
    "Mod": mod,
    "Min": min,
    "Max": max,
}


class RankUnknown(Decline):
    pass


def rank(x: Value) -> int:
    if x.shape is None:
        raise RankUnknown("the rank of its input is only known at run time")
    return len(x.shape)


def dtype_of(x: Value) -> ir.DataType:
    if x.dtype is None:
        raise Decline("the type of its input is unknown")
    return x.dtype


def is_float(x: Value) -> bool:
    return dtype_of(x).is_floating_point()


def static_size(x: Value, axis: int) -> int | None:
    size = x.shape[axis] if rank(x) and x.shape is not None else None
    return size if isinstance(size, int) else None


def known(x: Any) -> Any:
    """The Python number or flat list that an argument holds, or None if it is only known at run time."""
    if isinstance(x, Value):
        array = constant(x)
        array = contents(x) if array is None else array
        values = None if array is None else array.ravel().tolist()
        return values if values is not None and all(isinstance(n, int | float) for n in values) else None
    if isinstance(x, list | tuple):
        items = [known(item) for item in x]
        return None if None in items else [n for item in items for n in (item if isinstance(item, list) else [item])]
    return x


def number(x: Any) -> Any:
    value = known(x)
    return value[0] if isinstance(value, list) else value


def fixed_ints(x: Any, what: str) -> list[int]:
    if (value := known(x)) is None:
        raise Decline(f"its {what} is computed at run time")
    return [int(n) for n in (value if isinstance(value, list) else [value])]


def fixed_int(x: Any, what: str) -> int:
    return fixed_ints(x, what)[0]


class Shorthand(Builder):
    """`refusals` gathers the source's refused ops. A loop's body may be built twice, and must not report them twice."""

    refusals: list[Any]
    branch, loop = control.branch, control.loop

    def nested(self) -> Self:
        """A builder for a branch or a loop's body."""
        inner = copy.copy(self)
        inner.graph, inner.before = ir.Graph([], [], nodes=[], name=self.origin), None
        return inner

    def argument(self, kind: ir.TypeProtocol | None, sizes: Sequence[int | None] | None) -> Value:
        """Adds an input to a loop's body."""
        shape = None if sizes is None else ir.Shape([unknown() if n is None else n for n in sizes])
        self.graph.inputs.append(value := Value(name=fresh_name("argument"), type=kind, shape=shape))
        return value

    def cast(self, x: Value, dtype: ir.DataType | None) -> Value:
        if dtype is None or x.dtype == dtype:
            return x
        if (array := constant(x)) is not None and array.size <= 64:
            with np.errstate(all="ignore"):
                return self.constant(array.astype(dtype.numpy()))
        return self.Cast(x, to=int(dtype))

    def scalar(self, x: Scalar, dtype: ir.DataType) -> Value:
        if isinstance(x, Value):
            return self.cast(self.reshape(x, []), dtype)
        with np.errstate(all="ignore"):
            return self.constant(np.asarray(x).astype(dtype.numpy()))

    def like(self, x: Value, value: Scalar) -> Value:
        """A scalar of x's type."""
        return self.scalar(value, dtype_of(x))

    def add(self, x: Value, value: Scalar) -> Value:
        return x if number(value) == 0 else self.Add(x, self.like(x, value))

    def mul(self, x: Value, value: Scalar) -> Value:
        return x if number(value) == 1 else self.Mul(x, self.like(x, value))

    def div(self, x: Value, value: Scalar) -> Value:
        return x if number(value) == 1 else self.Div(x, self.like(x, value))

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        if x.dtype == T.BOOL:  # ONNX Runtime has no Where for these.
            return self.Or(self.And(condition, x), self.And(self.Not(condition), y))
        return self.Where(condition, x, y)

    def reduce(self, kind: str, x: Value, axes: Sequence[int], keep: bool = False) -> Value:
        """With no axes, reduces them all."""
        operands = [x, self.vector([a % rank(x) if a < 0 and x.shape else a for a in axes])] if axes else [x]
        return self.node(f"Reduce{kind}", *operands, keepdims=int(keep))

    def shape(self, x: Value) -> Value:
        return self.vector(list(x.shape.numpy())) if x.shape is not None and x.shape.is_static() else self.Shape(x)

    def size(self, x: Value, axis: int) -> Size:
        """An int, or a vector of one element."""
        if (size := static_size(x, axis)) is not None:
            return size
        axis %= rank(x)
        return self.Shape(x, start=axis, end=axis + 1)

    def sizes(self, x: Value, start: int = 0, end: int | None = None) -> list[Size]:
        return [self.size(x, axis) for axis in range(rank(x))[start:end]]

    def vector(self, sizes: Sizes | int) -> Value:
        """The sizes as one int64 vector."""
        if (values := known(sizes)) is not None:
            return self.constant(np.ravel(values), T.INT64)
        if isinstance(sizes, Value):
            return self.cast(sizes if rank(sizes) == 1 else self.reshape(sizes, [-1 if rank(sizes) else 1]), T.INT64)
        assert not isinstance(sizes, int)
        parts = [self.vector(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=0)

    def entries(self, sizes: Sizes) -> list[Size]:
        """The sizes one by one: each an int, or an int64 vector of one element."""
        if (values := known(sizes)) is not None:
            return [int(value) for value in values]
        if not isinstance(sizes, Value):
            return [self.vector(size) if number(size) is None else int(number(size)) for size in sizes]
        vector = self.vector(sizes)
        if (length := static_size(vector, 0)) is None:
            raise Decline("the length of its list of sizes is unknown")
        return self.entries([vector] if length == 1 else [self.slice(vector, 0, i, i + 1) for i in range(length)])

    def compute(self, op: str, a: Size, b: Size) -> Size:
        """Add, Sub, Mul, Div, Mod, Min or Max of two sizes."""
        if isinstance(a, int) and isinstance(b, int):
            return _ON_INTS[op](a, b)
        if isinstance(b, int) and (op, b) in (("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)):
            return a
        return self.node(op, self.vector(a), self.vector(b))

    def product(self, sizes: Sequence[Size]) -> Size:
        total: Size = 1
        for size in sizes:
            total = self.compute("Mul", size, total)
        return total

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        """A size of 0 means empty, and one may be -1."""
        values = known(shape)
        if values is not None and (array := constant(x)) is not None:
            return x if list(array.shape) == values else self.constant(array.reshape(values))
        if values is not None and x.shape is not None and list(x.shape) == values:
            return x
        may_be_empty = values is None or 0 in values
        open_ended = any(isinstance(size, int) and size == -1 for size in shape)
        return self.Reshape(x, self.vector(shape), allowzero=1 if may_be_empty and not open_ended else None)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        if axes and (array := constant(x)) is not None:
            return self.constant(np.expand_dims(array, axes))
        return self.Unsqueeze(x, self.vector(axes)) if axes else x

    def squeeze(self, x: Value, *axes: int) -> Value:
        if axes and (array := constant(x)) is not None:
            return self.constant(np.squeeze(array, axes))
        return self.Squeeze(x, self.vector(axes)) if axes else x

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        return x if list(order) == sorted(order) else self.Transpose(x, perm=list(order))

    def move_axis(self, x: Value, source: int, target: int) -> Value:
        order = list(range(rank(x)))
        order.insert(target % len(order), order.pop(source))
        return self.transpose(x, order)

    def channels_first(self, x: Value, data_format: str) -> Value:
        return self.move_axis(x, -1, 1) if data_format.endswith("C") else x

    def channels_back(self, x: Value, data_format: str) -> Value:
        return self.move_axis(x, 1, -1) if data_format.endswith("C") else x

    def slice(self, x: Value, axis: int, start: Size, end: Size = END, step: Size = 1) -> Value:
        return self.Slice(x, *(self.vector([n]) for n in (start, end, axis, step)))

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        return parts[0] if len(parts) == 1 else self.Concat(*parts, axis=axis)

    def full(self, shape: Sizes, value: Scalar, dtype: ir.DataType) -> Value:
        fill, sizes = self.scalar(value, dtype), known(shape)
        if sizes is not None and np.prod(sizes) <= 64 and (array := constant(fill)) is not None:
            return self.constant(np.full(sizes, array))
        return self.Expand(fill, self.vector(shape))

    def arange(self, count: Size, dtype: ir.DataType = T.INT64) -> Value:
        if isinstance(count, int) and count <= 4096:
            return self.constant(np.arange(count), dtype)
        return self.cast(self.Range(np.int64(0), self.scalar(count, T.INT64), np.int64(1)), dtype)

    def sign_bit(self, x: Value) -> Value:
        """Whether x is negative or -0."""
        zero = self.like(x, 0)
        return self.Or(self.Less(x, zero), self.Less(self.Reciprocal(x), zero)) if is_float(x) else self.Less(x, zero)

    def atan2(self, y: Value, x: Value) -> Value:
        a, b = self.Abs(y), self.Abs(x)
        angle = self.Atan(self.Where(self.Equal(a, b), self.Sign(a), self.Div(a, b)))  # Neither 0/0 nor inf/inf.
        angle = self.Where(self.sign_bit(x), self.Sub(self.like(x, math.pi), angle), angle)
        return self.Where(self.sign_bit(y), self.Neg(angle), angle)

    def with_rank(self, x: Value, count: int | None) -> Value:
        """`x`, with its rank known. Running it fails if the rank is another."""
        if x.shape is not None or count is None:
            return x
        shape = self.Reshape(self.Shape(x), [count], allowzero=1)
        return self.Reshape(x, shape, allowzero=1)

    def diagonals(self, x: Value) -> Value:
        """Column minus row, for each element of the last two axes."""
        return self.Sub(self.arange(self.size(x, -1)), self.unsqueeze(self.arange(self.size(x, -2)), 1))

    def pad(self, x: Value, amounts: Sizes, axes: Sequence[int], value: Any = None, mode: str | None = None) -> Value:
        """`amounts` has all the starts, then the ends. ONNX Runtime mishandles Pad's own `axes` after a Transpose."""
        entries = self.entries(amounts)
        every: list[Any] = [0] * 2 * rank(x)
        for axis, before, after in zip(axes, entries, entries[len(axes) :], strict=False):
            every[axis % rank(x)], every[rank(x) + axis % rank(x)] = before, after
        return x if known(every) == [0] * len(every) else self.Pad(x, self.vector(every), value, mode=mode)
