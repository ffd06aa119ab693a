"""Matrix products and attention."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.attention import WIDEST_HEAD, Attention
from graphferry.backends.cuda.kernels.matmul import Matmul, terms
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.reductions import softmax
from graphferry.backends.cuda.ops.registry import op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import Int, product, ravel, unravel
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, Scalar, call, where
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor
from graphferry.graph import DOMAIN

WEIGHT_ROW = 16  # rows of weights are padded to a multiple of this, so that they stay aligned
MOST_TILES = 200
PART_DEPTH = 384


def multiply(
    lower: Lowering,
    factors: Sequence[tuple[Tensor, Tensor]],
    shape: Index,
    order: Sequence[int],
    place: Callable[[Index], Sequence[Int]],
    run: "Int | None" = None,
    dtype: np.dtype[Any] | None = None,
) -> Tensor:
    """The sum of each left [batch, M, K] times its right [batch, N, K]; `place` maps (batch, m, n) into `shape`."""
    first = factors[0][0]
    if first.shape[2] == 0:
        return Tensor.filled(shape, scalars.const(0, first.dtype))
    packed = [(left, _packed(right, lower.precision)) for left, right in factors]
    kernel = Matmul(packed, shape, place, lower.precision, first.shape[2] if run is None else run)
    return lower.result(kernel, dtype or first.dtype, order)


def _packed(right: Tensor, precision: str) -> Tensor:
    if right.data is None:
        return right
    spare = -right.data.shape[2] % WEIGHT_ROW
    data = np.pad(right.data, [(0, 0), (0, 0), (0, spare)]) if spare else right.data
    if precision == "tf32" and data.dtype == FLOAT32:
        data = np.where(np.isnan(data), data, ((data.view(np.int32) + 0x1000) & -0x2000).view(np.float32))
    return Tensor.constant(data)


def dotted(lower: Lowering, left: Tensor, right: Tensor) -> Tensor:
    """The product, as [batch, M, N], without tensor cores: for a single row, and for integers."""
    sums = lower.reduce("add", terms(left, right), [3])
    return lower.cast(sums, left.dtype).reshape(sums.shape[:3])


def _parts(rows: Int, depth: Int, columns: Int) -> int:
    """How many ways to split a deep product whose tiles alone would leave much of the GPU idle."""
    if not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return 1
    tiles = -(-rows // 64) * -(-columns // 64)
    return next(
        (n for n in (8, 6, 4, 3, 2) if tiles * n <= MOST_TILES and depth % (128 * n) == 0 and depth >= PART_DEPTH * n),
        1,
    )


def _in_parts(lower: Lowering, left: Tensor, right: Tensor, parts: int) -> Tensor:
    """Leaves the partial products for the next kernel to add up, which is quicker than blocks meeting to do it."""
    a, b = (x.reshape((x.shape[1], parts, x.shape[2] // parts)).permute([1, 0, 2]) for x in (left, right))
    sums = multiply(lower, [(a, b)], (parts, a.shape[1], b.shape[1]), range(3), lambda index: index, dtype=FLOAT32)
    return Tensor(
        sums.shape[1:],
        left.dtype,
        lambda i: reduce(Scalar.__add__, (sums.at((n, *i)) for n in range(parts))).to(left.dtype),
    )


def _swapped(x: Tensor) -> Tensor:
    return x.permute([*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _readable(lower: Lowering, x: Tensor) -> Tensor:
    """Tensor cores take a tile that is contiguous along either of its axes."""
    if x.expression.op == "load" and lower.contiguous(x, x.rank - 2):
        return x
    return lower.operand(x, range(x.rank))


@op("MatMul")
def matmul(lower: Lowering, a: Tensor, b: Tensor) -> Tensor:
    left = a.reshape((1, a.size)) if a.rank == 1 else a
    right = b.reshape((1, b.size)) if b.rank == 1 else _swapped(b)
    lower.require(left.shape[-1:], right.shape[-1:], "inner sizes")
    outer = lower.joint_shape(left.shape[:-2], right.shape[:-2])
    (rows, depth), columns = left.shape[-2:], right.shape[-2]
    shape = (*outer, rows, columns)
    shared = product(right.shape[:-2]) == 1
    single = shared and product(shape[:-1]) == 1
    if not single:
        left = lower.operand(left, range(left.rank), computed=True) if shared else _readable(lower, left)
    right = _readable(lower, right) if right.data is None else right
    if shared:
        left, right = left.reshape((1, product(shape[:-1]), depth)), right.reshape((1, columns, right.shape[-1]))
    else:
        left, right = (
            lower.broadcast(x, (*outer, *x.shape[-2:])).reshape((product(outer), *x.shape[-2:])) for x in (left, right)
        )
    if single or a.dtype.kind != "f":
        result = dotted(lower, left, right)
    elif lower.before_norm and shared and (parts := _parts(left.shape[1], depth, columns)) > 1:
        result = _in_parts(lower, left, right, parts)
    else:
        flat = (*left.shape[:2], columns)
        result = multiply(lower, [(left, right)], shape, range(len(shape)), lambda i: unravel(ravel(i, flat), shape))
    return result.reshape((*outer, *[rows][: a.rank - 1], *[columns][: b.rank - 1]))


@op("Gemm")
def gemm(
    lower: Lowering,
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    result = matmul(lower, _swapped(a) if transA else a, _swapped(b) if transB else b)
    if alpha != 1:
        result = lower.map(lambda value: value * alpha, result)
    if c is None or beta == 0:
        return result
    return lower.map(lambda value, extra: value + extra * beta, result, lower.broadcast(c, result.shape))


@op(f"{DOMAIN}.Attention")
def attention(
    lower: Lowering, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, scale: float, zero_nan: int = 0
) -> Tensor:
    lower.require((*q.shape[:-2], k.shape[-2], q.shape[-1]), k.shape)
    lower.require(k.shape[:-1], v.shape[:-1])
    heads = (q.shape[-1], v.shape[-1])
    if k.size != 0 and all(isinstance(size, int) and size <= WIDEST_HEAD for size in heads):
        q, k, v = (_readable(lower, x) for x in (q, k, v))
        bias = bias and lower.broadcast(bias, (*q.shape[:-1], k.shape[-2]))
        # Heads side by side in memory: the usual transpose and reshape that follow are then free.
        order = (0, 2, 1, 3) if q.rank == 4 else range(q.rank)
        return lower.result(Attention(q, k, v, bias, scale, bool(zero_nan), lower.precision), q.dtype, order)
    scores = lower.map(lambda value: value * scale, matmul(lower, lower.widened(q), _swapped(lower.widened(k))))
    weights = softmax(lower, scores if bias is None else lower.map(Scalar.__add__, scores, bias))
    if zero_nan:
        weights = lower.map(lambda value: where(call("ne", value, value), 0, value), weights)
    return matmul(lower, lower.cast(weights, v.dtype), v)
