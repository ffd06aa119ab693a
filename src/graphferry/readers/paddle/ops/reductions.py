"""Reductions and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import Value

from graphferry.readers.paddle.context import (
    Context,
    Size,
    Sizes,
    dtype_of,
    fixed_int,
    fixed_ints,
    is_float,
    rank,
)
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.arithmetic import equal, isclose
from graphferry.readers.paddle.ops.pointwise import shifted
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

Reduction = Callable[[Context, Value, list[int], bool], Value]


def reduction(names: str) -> Callable[[Reduction], Reduction]:
    def register(function: Reduction) -> Reduction:
        @op(names, out_dtype="dtype")
        def convert(
            g: Context,
            x: Value,
            axis: Sizes = (),
            *,
            keepdim: bool = False,
            reduce_all: bool = False,
            dtype: T | None = None,
        ) -> Value:
            if function is total and dtype is None and not is_float(x):
                dtype = g.declared().dtype  # Which integers a sum widens depends on Paddle's version.
            axes = [] if reduce_all or x.shape == () else fixed_ints(axis, "axis")
            return function(g, g.cast(x, dtype), axes, keepdim)

        return function

    return register


def _plain(kind: str) -> Reduction:
    return lambda g, x, axes, keep: g.reduce(kind, x, axes, keep)


total = reduction("sum reduce_sum")(_plain("Sum"))
reduction("prod reduce_prod")(_plain("Prod"))
reduction("mean reduce_mean mean_all")(_plain("Mean"))


def _extreme(kind: str) -> Reduction:
    def function(g: Context, x: Value, axes: list[int], keep: bool) -> Value:
        y = g.reduce(kind, x, axes, keep)
        if g.version < (3, 0) or not is_float(x):
            return y
        # Paddle 3 lets a NaN win, where ONNX leaves it open.
        return g.Where(any_(g, g.IsNaN(x), axes, keep), g.like(x, math.nan), y)

    return function


reduction("max reduce_max amax reduce_amax")(_extreme("Max"))
reduction("min reduce_min amin reduce_amin")(_extreme("Min"))


@reduction("any reduce_any")
def any_(g: Context, x: Value, axes: list[int], keep: bool) -> Value:
    return g.cast(g.reduce("Sum", g.cast(g.cast(x, T.BOOL), T.INT32), axes, keep), T.BOOL)


@reduction("all reduce_all")
def all_(g: Context, x: Value, axes: list[int], keep: bool) -> Value:
    return g.Not(any_(g, g.Not(g.cast(x, T.BOOL)), axes, keep))


@reduction("frobenius_norm")
def _euclidean(g: Context, x: Value, axes: list[int], keep: bool) -> Value:
    return g.Sqrt(g.reduce("Sum", g.Mul(x, x), axes, keep))


@op("logsumexp")
def logsumexp(
    g: Context, x: Value, *, axis: Sequence[int] = (), keepdim: bool = False, reduce_all: bool = False
) -> Value:
    axes = [] if reduce_all or x.shape == () else axis
    total = g.reduce("Sum", g.Exp(g.Sub(x, largest := g.reduce("Max", x, axes, True))), axes, keepdim)
    return g.Add(g.Log(total), g.reduce("Max", largest, axes, keepdim))


def _norm(g: Context, x: Value, order: float, axes: list[int], keep: bool) -> Value:
    if order == 2:
        return _euclidean(g, x, axes, keep)
    if order == 0:
        return g.reduce("Sum", g.cast(g.cast(x, T.BOOL), x.dtype), axes, keep)
    if order in (1, math.inf, -math.inf):
        return g.reduce({1: "Sum", math.inf: "Max", -math.inf: "Min"}[order], g.Abs(x), axes, keep)
    return g.Pow(g.reduce("Sum", g.Pow(g.Abs(x), g.like(x, order)), axes, keep), g.like(x, 1 / order))


@op("p_norm")
def p_norm(
    g: Context, x: Value, *, porder: float = 2.0, axis: int = -1, keepdim: bool = False, asvector: bool = False
) -> Value:
    return _norm(g, x, porder, [] if asvector or x.shape == () else [axis], keepdim)


op("dist", "X Y")(lambda g, x, y, *, p=2.0: _norm(g, g.Sub(x, y), p, [], False))
op("squared_l2_norm")(lambda g, x: g.reshape(g.reduce("Sum", g.Mul(x, x), []), [1]))


@op("equal_all", "X Y")
def equal_all(g: Context, x: Value, y: Value) -> Value:
    if rank(x) != rank(y):
        return g.constant(False)
    count = g.compute("Min", g.product(g.sizes(x)), g.product(g.sizes(y)))
    same = equal(g, *(g.slice(g.reshape(v, [-1]), 0, 0, count) for v in (x, y)))
    return all_(g, g.Concat(g.Equal(g.shape(x), g.shape(y)), same, axis=0), [], False)


@op("allclose", "Input Other Rtol Atol")
def allclose(g: Context, x: Value, y: Value, rtol: Any = 1e-5, atol: Any = 1e-8, *, equal_nan: bool = False) -> Value:
    return all_(g, isclose(g, x, y, rtol, atol, equal_nan=equal_nan), [], False)


@op("bincount", "X Weights")
def bincount(g: Context, x: Value, weights: Value | None = None, minlength: Size = 0) -> Value:
    x = g.cast(x, T.INT64)
    weights = g.full(g.shape(x), 1, T.INT64) if weights is None else g.cast(weights, g.declared().dtype)
    size = g.reduce("Max", g.Concat(g.add(x, 1), g.vector(minlength), axis=0), [], True)
    return g.ScatterElements(g.full(size, 0, dtype_of(weights)), x, weights, reduction="add")


@op("norm", outputs="Out Norm")
def normalize(g: Context, x: Value, *, axis: int = 1, epsilon: float = 1e-10) -> tuple[Value, Value]:
    norm = g.Sqrt(g.add(g.reduce("Sum", g.Mul(x, x), [axis], True), epsilon))
    return g.Div(x, norm), norm


def _arg(name: str) -> Callable[..., Value]:
    def convert(
        g: Context, x: Value, axis: Size = -1, *, keepdim: bool = False, flatten: bool = False, dtype: T | None = None
    ) -> Value:
        if flatten or x.shape == ():
            index = g.reshape(g.node(name, g.reshape(x, [-1])), [1] * (rank(x) if keepdim else 0))
        else:
            index = g.node(name, x, axis=fixed_int(axis, "axis"), keepdims=int(keepdim))
        return g.cast(index, dtype)

    return convert


op("argmax arg_max")(_arg("ArgMax"))
op("argmin arg_min")(_arg("ArgMin"))


@op("topk top_k top_k_v2", "X K", "Out Indices")
def topk(g: Context, x: Value, k: Size = 1, *, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    if x.shape == ():
        return x, g.constant(0, T.INT64)
    return g.TopK(x, g.vector(k), axis=axis, largest=int(largest), outputs=2)


@op("argsort", outputs="Out Indices")
def argsort(g: Context, x: Value, *, axis: int = -1, descending: bool = False) -> tuple[Value, Value]:
    return topk(g, x, g.size(x, axis) if rank(x) else 1, axis=axis, largest=descending)


@op("kthvalue", outputs="Out Indices")
def kthvalue(g: Context, x: Value, *, k: int = 1, axis: int = -1, keepdim: bool = False) -> tuple[Value, ...]:
    return tuple(g.Gather(v, [k - 1] if keepdim else k - 1, axis=axis) for v in topk(g, x, k, axis=axis, largest=False))


@op("unique", outputs="Out Indices Index Counts")
def unique(
    g: Context, x: Value, *, axis: Sequence[int] = (), dtype: T = T.INT64, is_sorted: bool = True
) -> tuple[Any, ...]:
    # PIR's op sorts whatever its attribute says.
    ordered = is_sorted or g.scope.program.is_pir
    values, *indices = g.Unique(x, axis=axis[0] if axis else None, sorted=int(ordered), outputs=4)
    return values, *(g.cast(index, dtype) for index in indices)


@op("cross_entropy_with_softmax softmax_with_cross_entropy", "Logits Label", "Softmax Loss")
def cross_entropy(
    g: Context,
    logits: Value,
    label: Value,
    *,
    soft_label: bool = False,
    use_softmax: bool = True,
    ignore_index: int = -100,
    axis: int = -1,
) -> tuple[Value, Value]:
    if use_softmax:
        logits = shifted(g, logits, axis)
        probabilities, logs = g.Softmax(logits, axis=axis), g.LogSoftmax(logits, axis=axis)
    else:
        probabilities, logs = logits, g.Max(g.Log(logits), g.like(logits, -1e20))
    if soft_label:
        return probabilities, g.Neg(g.reduce("Sum", g.Mul(logs, g.cast(label, dtype_of(logs))), [axis], True))
    if rank(label) != rank(logits):
        raise Decline("its labels differ in rank from its logits")
    label = g.cast(label, T.INT64)
    ignored = g.Equal(label, ignore_index)
    picked = g.GatherElements(logs, g.Where(ignored, 0, label), axis=axis)
    return probabilities, g.Where(ignored, g.like(logs, 0), g.Neg(picked))
