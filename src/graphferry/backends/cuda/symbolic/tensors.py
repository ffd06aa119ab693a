"""Buffers, and tensors as functions from an index to a scalar. Views and elementwise ops only compose functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import Scalar

Index = tuple[Int, ...]


@dataclass(eq=False)
class Buffer:
    """Device memory. `kind` is input or output (numbered by `position`), constant (holding `data`) or temporary."""

    kind: str
    dtype: np.dtype[Any]
    shape: Index
    strides: Index
    position: int = 0
    data: np.ndarray | None = None
    aligned: bool = True

    @property
    def size(self) -> Int:
        return integers.product(self.shape)

    @property
    def span(self) -> Int:
        """How many elements lie between its first and its last."""
        return integers.offset([size - 1 for size in self.shape], self.strides) + 1

    def offset(self, index: Sequence[Int]) -> Int:
        return integers.offset(index, self.strides)

    def flat(self) -> np.ndarray:
        """A constant's data as it lies in memory."""
        assert self.data is not None
        return self.data.transpose(np.argsort(self.strides, kind="stable")[::-1]).ravel()  # type: ignore[arg-type]

    def load(self, index: Index) -> Scalar:
        if self.data is not None and all(isinstance(i, int) for i in index):
            return element(self.data, index)
        return Scalar("load", self.dtype, self, self.offset(index))


def element(data: np.ndarray, index: Any) -> Scalar:
    inside = all(0 <= i < size for i, size in zip(index, data.shape, strict=True))  # else it is about to be masked
    return scalars.const(data[index] if inside else 0, data.dtype)


def dense_strides(shape: Index, order: Sequence[int]) -> Index:
    """Strides that lay the axes out in `order`, outermost first."""
    by_axis = dict(zip(order, integers.row_major([shape[axis] for axis in order]), strict=True))
    return tuple(by_axis[axis] for axis in range(len(shape)))


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def probe(shape: Index) -> Index:
    """A symbolic index, to look at what a tensor computes."""
    return tuple(integers.variable(f"i{axis}", size) for axis, size in enumerate(shape))


def replaced(index: Sequence[Int], axis: int, *values: Int) -> Index:
    return (*index[:axis], *values, *index[axis + 1 :])


class Tensor:
    """`at(index)` is the element there. A constant also has its `data`."""

    def __init__(
        self, shape: Sequence[Int], dtype: np.dtype[Any], at: Callable[[Index], Scalar], data: np.ndarray | None = None
    ) -> None:
        self.shape, self.dtype, self.data = tuple(shape), dtype, data
        self.rank, self.size = len(shape), integers.product(shape)
        self.at: Callable[[Index], Scalar] = cache(at) if self.size != 0 else lambda _: scalars.const(0, dtype)

    @staticmethod
    def of(buffer: Buffer) -> "Tensor":
        return Tensor(buffer.shape, buffer.dtype, buffer.load, buffer.data)

    @staticmethod
    def constant(data: np.ndarray, order: Sequence[int] | None = None) -> "Tensor":
        if 0 < data.size <= 4096 and data.tobytes() == data.flat[0].tobytes() * data.size:
            return Tensor(data.shape, data.dtype, lambda _: scalars.const(data.flat[0], data.dtype), data)
        if data.dtype in (np.int32, np.int64) and np.array_equal(data.ravel(), np.arange(data.size)):
            shape = data.shape
            return Tensor(shape, data.dtype, lambda i: scalars.index(integers.ravel(i, shape), data.dtype), data)
        strides = dense_strides(data.shape, range(data.ndim) if order is None else order)
        return Tensor.of(Buffer("constant", data.dtype, data.shape, strides, data=data))

    @staticmethod
    def filled(shape: Sequence[Int], value: Scalar) -> "Tensor":
        return Tensor(shape, value.dtype, lambda _: value)

    @cached_property
    def expression(self) -> Scalar:
        return self.at(probe(self.shape))

    def view(self, shape: Sequence[Int], source: Callable[[Index], Sequence[Int]]) -> "Tensor":
        """A tensor whose element at i is this one's at source(i)."""
        return Tensor(shape, self.dtype, lambda index: self.at(tuple(source(index))))

    def reshape(self, shape: Sequence[Int]) -> "Tensor":
        if tuple(shape) == self.shape:
            return self
        if self.data is not None and all(isinstance(size, int) for size in shape):
            return Tensor.constant(self.data.reshape(shape))  # type: ignore[arg-type]
        return self.view(shape, lambda index: integers.unravel(integers.ravel(index, shape), self.shape))

    def permute(self, order: Sequence[int]) -> "Tensor":
        if self.data is not None:
            return Tensor.constant(self.data.transpose(order))
        return self.view([self.shape[axis] for axis in order], lambda i: [i[order.index(a)] for a in range(self.rank)])

    def broadcast(self, shape: Sequence[Int]) -> "Tensor":
        """Expanded to a shape that it is known to broadcast to."""
        if tuple(shape) == self.shape:
            return self
        skip = len(shape) - self.rank
        return self.view(shape, lambda i: [0 if size == 1 else i[skip + a] for a, size in enumerate(self.shape)])

    def along(self, axis: int, rank: int) -> "Tensor":
        """A vector, shaped to broadcast along one axis."""
        return self.reshape(replaced((1,) * rank, axis, self.size))

    def padded(self, index: Sequence[Int], fill: Any = 0, axes: Sequence[int] | None = None) -> Scalar:
        """The element at an index that may lie outside, on the given axes or on any."""
        checked = range(self.rank) if axes is None else axes
        conditions = [test for axis in checked for test in scalars.inside(index[axis], self.shape[axis])]
        return scalars.masked(self.at(tuple(index)), conditions, fill)
