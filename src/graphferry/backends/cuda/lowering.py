"""The state that op functions work on while a segment becomes a list of kernels.

Tensors stay lazy for as long as that is free; `stored` and the templates' methods are what make kernels.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.base import Kernel, Store, axis_order
from graphferry.backends.cuda.kernels.functions import identity
from graphferry.backends.cuda.kernels.pointwise import Pointwise
from graphferry.backends.cuda.kernels.reductions import LONGEST_ROW, Reduce, Rows
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import FLOAT16, FLOAT32, Scalar
from graphferry.backends.cuda.symbolic.sizes import Sizes
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, Tensor, dense_strides, probe
from graphferry.errors import InputError

CHEAP_OPS = 24  # an expression this small may be computed again by each of its users
MOST_OPS = 96
Across = Callable[[str, Tensor], Tensor]


class Lowering:
    def __init__(self, sizes: Sizes, precision: str) -> None:
        self.sizes, self.precision = sizes, precision
        self.kernels: list[Kernel] = []
        self.pending: list[str] = []  # the present node, and those behind its inputs that no kernel computes yet
        self.credits: dict[Tensor, list[str]] = {}  # likewise for each lazy tensor
        self.outputs = 1  # how many outputs the present node has
        self.on_host = False  # whether the present node is shape arithmetic, which must stay lazy
        self.before_norm = False  # whether only elementwise ops lie between the present node and a layer norm
        self.grows_to = 0  # the length of the last Concat that appends to the present one
        self.open_joins: dict[tuple[int, tuple[Tensor, ...]], Buffer] = {}  # by axis and content, those with room left
        self.halves: dict[Tensor, tuple[Tensor, ...]] = {}  # of the buffers that join two tensors' channels
        self._copies: dict[Tensor, list[Tensor]] = {}
        self._writer: dict[Buffer, tuple[int, Store]] = {}

    def shape(self, sizes: Sequence[Int]) -> Index:
        if any(not self.sizes.at_least(size, 0) for size in sizes):
            raise InputError(f"its output would have the shape {self.show(sizes)}")
        return tuple(self.sizes.extent(size) for size in sizes)

    def show(self, shape: Sequence[Int]) -> list[int]:
        return [self.sizes.now(size) for size in shape]

    def require(self, a: Sequence[Int], b: Sequence[Int], what: str = "shapes") -> None:
        if len(a) != len(b) or not all(self.sizes.equal(x, y) for x, y in zip(a, b, strict=True)):
            raise InputError(f"{what} {self.show(a)} and {self.show(b)} don't match")

    def numbers(self, tensor: Tensor) -> list[Any]:
        """The elements of a tensor of shape arithmetic, as numbers or as expressions for the host."""
        if tensor.data is not None:
            return list(tensor.data.ravel().tolist())
        ranges = (range(self.sizes.fixed(size)) for size in tensor.shape)
        return [self.sizes.on_host(tensor.at(index)) for index in itertools.product(*ranges)]

    def fixed(self, tensor: Tensor | None) -> list[int]:
        return [] if tensor is None else [self.sizes.fixed(number) for number in self.numbers(tensor)]

    def joint_shape(self, *shapes: Index) -> Index:
        joint = []
        for column in itertools.zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1):
            wide = [size for size in column if self.sizes.now(size) != 1] or [s for s in column if s != 1] or [1]
            size = next((size for size in wide if isinstance(size, int)), wide[0])
            if not all(self.sizes.equal(other, size) or self.sizes.equal(other, 1) for other in column if other != 1):
                raise InputError(f"shapes {' and '.join(str(self.show(shape)) for shape in shapes)} don't broadcast")
            joint.append(size)
        return tuple(reversed(joint))

    def broadcast(self, tensor: Tensor, shape: Index) -> Tensor:
        self.require(self.joint_shape(shape, tensor.shape), shape)
        pairs = zip(tensor.shape, shape[len(shape) - tensor.rank :], strict=True)
        own = [size if self.sizes.now(size) == self.sizes.now(joint) else 1 for size, joint in pairs]
        return (tensor if tuple(own) == tensor.shape else tensor.view(own, lambda index: index)).broadcast(shape)

    def map(self, function: Callable[..., Scalar], *tensors: Tensor) -> Tensor:
        """A function of scalars, applied with broadcasting."""
        # Where sizes are equal only by a guard, those of the latest buffer let the result fuse into its kernel.
        shape = self.joint_shape(*(tensor.shape for tensor in sorted(tensors, key=self._recency, reverse=True)))
        # What is about to be repeated is computed once, where that costs no kernel.
        small = [t.size != integers.product(shape) and not self.on_host and self.is_fresh(t) for t in tensors]
        spread = [self.broadcast(self.plain(t) if once else t, shape) for t, once in zip(tensors, small, strict=True)]
        dtype = function(*(Scalar("named", tensor.dtype, "") for tensor in tensors)).dtype
        return Tensor(shape, dtype, lambda index: function(*(tensor.at(index) for tensor in spread)))

    def cast(self, tensor: Tensor, dtype: np.dtype[Any]) -> Tensor:
        return tensor if tensor.dtype == dtype else self.map(lambda x: x.to(dtype), tensor)

    def _recency(self, tensor: Tensor) -> int:
        buffers = (load.args[0] for load in scalars.loads(tensor.expression))
        return max((self._writer[b][0] for b in buffers if b in self._writer and b.shape == tensor.shape), default=-1)

    def buffer(self, shape: Index, dtype: np.dtype[Any], order: Sequence[int]) -> Buffer:
        return Buffer("temporary", dtype, shape, dense_strides(shape, order))

    def launch(self, kernel: Kernel, store: Store, nodes: list[str] | None = None) -> None:
        if integers.product(kernel.shape) != 0:
            kernel.stores, kernel.nodes = [store], list(nodes or self.pending)
            self.pending = [name for name in self.pending[:-1] if name not in kernel.nodes] + self.pending[-1:]
            self._writer[store.buffer] = len(self.kernels), store
            self.kernels.append(kernel)

    def result(self, kernel: Kernel, dtype: np.dtype[Any], order: Sequence[int]) -> Tensor:
        """Launches a template and returns what it computes."""
        buffer = self.buffer(kernel.shape, dtype, order)
        self.launch(kernel, Store(buffer, buffer.offset, lambda _: Scalar("named", dtype, "result")))
        return Tensor.of(buffer)

    def order(self, tensor: Tensor) -> tuple[int, ...]:
        return axis_order(tensor, self.sizes.now)

    def copy(self, tensor: Tensor, buffer: Buffer, place: Callable[[Index], Sequence[Int]] | None = None) -> None:
        """Writes a tensor to a buffer, or to the part of it that `place` maps to."""
        order = sorted(range(tensor.rank), key=lambda axis: -self.sizes.now(buffer.strides[axis]))
        offset = buffer.offset if place is None else lambda index: buffer.offset(place(index))
        store = Store(buffer, offset, tensor.at, whole=place is None)
        self.launch(Pointwise(tensor.shape, order), store, self.credits.get(tensor))

    def stored(self, tensor: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """The tensor, computed into a buffer with the given order of axes, or with that of its sources."""
        if tensor.data is not None:
            return Tensor.constant(tensor.data, order)
        buffer = self.buffer(tensor.shape, tensor.dtype, self.order(tensor) if order is None else order)
        self.copy(tensor, buffer)
        self._copies.setdefault(tensor, []).append(Tensor.of(buffer))
        return self._copies[tensor][-1]

    def plain(self, tensor: Tensor) -> Tensor:
        """The tensor in a form that is cheap to read many times."""
        if tensor.expression.op in ("load", "const", "index"):
            return tensor
        return self._copies[tensor][0] if tensor in self._copies else self.stored(tensor)

    def operand(self, tensor: Tensor, order: Sequence[int], computed: bool = False) -> Tensor:
        """The tensor with the last axis of `order` contiguous.

        With `computed`, a cheap expression that can't join the kernel before is left for the reader to compute.
        """
        for candidate in (tensor, *self._copies.get(tensor, ())):
            lazy = candidate.expression.op != "load" and computed and self._is_prologue(candidate)
            if (lazy or candidate.expression.op == "load") and self.contiguous(candidate, order[-1]):
                return candidate
        return self.stored(tensor, order)

    def contiguous(self, tensor: Tensor, axis: int) -> bool:
        """Whether each of its loads steps by one element along the axis, or not at all."""
        along = integers.varying(probe(tensor.shape)[axis])
        for load in scalars.loads(tensor.expression):
            moving = {m: c for m, c in integers.terms(load.args[1]).items() if any(a.varying & along for a in m)}
            if moving and not any(len(monomial) == 1 and c == 1 for monomial, c in moving.items()):
                return False
        return True

    def is_fresh(self, tensor: Tensor) -> bool:
        """Whether the kernel of its latest source has an element for each of its own, and so could store it."""
        written = [self._writer[x.args[0]] for x in scalars.loads(tensor.expression) if x.args[0] in self._writer]
        latest = max(written, key=lambda entry: entry[0])[1] if written else None
        return latest is not None and latest.whole and latest.buffer.size == tensor.size

    def _is_prologue(self, tensor: Tensor) -> bool:
        loads = scalars.loads(tensor.expression)
        same_type = all(load.dtype == tensor.dtype or load.args[0].size != tensor.size for load in loads)
        return 0 < len(loads) <= 3 and same_type and _count_ops(tensor) <= 8 and not self.is_fresh(tensor)

    def settled(self, tensor: Tensor, users: int) -> Tensor:
        """A node's output as its users get it: computed once if that saves work."""
        if tensor.expression.op in ("load", "const", "index") or tensor.size == 0:
            return tensor
        count = _count_ops(tensor)
        derived = any(load.args[0].kind == "temporary" for load in scalars.loads(tensor.expression))
        if count > MOST_OPS or (users > 1 and (derived or count > CHEAP_OPS)):
            return self.stored(tensor)
        return tensor

    def reduce(self, kind: str, tensor: Tensor, axes: Sequence[int]) -> Tensor:
        """Folds the axes to size 1 with add, mul, max or min. Float16 comes back as float32."""
        tensor = self.widened(tensor)
        order = self.order(tensor)
        kernel = Reduce(kind, tensor, axes, order)
        if kernel.length == 0:
            return Tensor.filled(kernel.shape, identity(kind, tensor.dtype))
        return tensor if kernel.length == 1 else self.result(kernel, tensor.dtype, order)

    def widened(self, tensor: Tensor) -> Tensor:
        return self.cast(tensor, FLOAT32) if tensor.dtype == FLOAT16 else tensor

    def rowwise(self, tensor: Tensor, axes: Sequence[int], body: Callable[[Tensor, Across], Tensor]) -> Tensor:
        """`body(x, across)`, where `across(kind, t)` reduces over the axes. One kernel if a row fits in a block."""
        order = self.order(tensor)
        kernel = Rows(tensor.shape, axes, order)
        longest = LONGEST_ROW // (1 if kernel.contiguous else 8)
        if not isinstance(kernel.length, int) or not 1 < kernel.length <= longest:
            whole = body(self.widened(self.plain(tensor)), lambda kind, x: self.reduce(kind, x, axes))
            return self.cast(whole, tensor.dtype)

        def across(kind: str, x: Tensor) -> Tensor:
            return Tensor(x.shape, x.dtype, lambda index: Scalar("across", x.dtype, kind, x.at(index)))

        result = body(self.widened(tensor), across)
        buffer = self.buffer(tensor.shape, tensor.dtype, order)
        self.launch(kernel, Store(buffer, buffer.offset, result.at))
        return Tensor.of(buffer)


def _count_ops(tensor: Tensor) -> int:
    return sum(scalar.op not in ("const", "cast", "below") for scalar in scalars.walk([tensor.expression]))
