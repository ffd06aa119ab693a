"""Reductions, softmax and norms."""

import math
from operator import attrgetter
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.graph.shorthand import T, dtype_of, fixed_ints, is_float, known, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import IMAGE, Context

_NEUTRAL = {"Sum": 0, "Prod": 1, "Max": -np.inf, "Min": np.inf, "Mean": np.nan}


def _axes(x: Value, axes: Value | None, noop: int) -> list[int]:
    chosen = [] if axes is None else fixed_ints(axes, "list of axes")
    return sorted({axis % rank(x) for axis in chosen or ([] if noop else range(rank(x)))})


@op(*(f"Reduce{kind}" for kind in _NEUTRAL))
def reduction(g: Context, x: Value, axes: Value | None = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
    kind = g.source.op_type.removeprefix("Reduce")
    if not (chosen := _axes(x, axes, noop_with_empty_axes)):
        return x
    if any(x.shape[axis] == 0 for axis in chosen):  # type: ignore[index]
        sizes = [1 if axis in chosen else n for axis, n in enumerate(g.sizes(x)) if keepdims or axis not in chosen]
        return g.full(sizes, _NEUTRAL[kind], x.dtype)  # type: ignore[arg-type]
    if kind == "Mean" and chosen == [2, 3] and IMAGE in x.meta:
        return g.squeeze(g.GlobalAveragePool(x), *([] if keepdims else chosen))
    if kind == "Mean" and not is_float(x):  # MNN would round after each axis.
        return g.div(g.reduce("Sum", x, chosen, bool(keepdims)), g.product([g.size(x, axis) for axis in chosen]))
    if any(static_size(x, axis) is None for axis in chosen):
        if len(chosen) > 1:  # For several axes of an empty tensor, MNN gives 0 or crashes.
            return g.reduce(kind, g.reduce(kind, x, chosen[-1:], bool(keepdims)), chosen[:-1], bool(keepdims))
        if kind in ("Max", "Min"):
            x = _never_empty(g, x, chosen[0], kind)
    return g.emit("Reduction", Table("Reduction", op=kind.upper(), axes=chosen, keep=bool(keepdims)), x)


def _never_empty(g: Context, x: Value, axis: int, kind: str) -> Value:
    """MNN reads a first element even if there is none. The limits of int64 don't fit, so that run fails instead."""
    if x.dtype == T.INT64:
        return g.require(x, g.Greater(g.vector(g.size(x, axis)), 0))
    if is_float(x):
        neutral = _NEUTRAL[kind]
    else:
        limits = (0, 1) if x.dtype == T.BOOL else attrgetter("min", "max")(np.iinfo(dtype_of(x).numpy()))
        neutral = limits[kind == "Min"]
    return g.pad(x, [0, 1], [axis], g.like(x, neutral))


@op("ReduceLogSumExp")
def log_sum_exp(g: Context, x: Value, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    if not (chosen := _axes(x, axes, noop_with_empty_axes)):
        return x
    limit = float(np.finfo(np.float32).max)
    peak = g.Clip(g.reduce("Max", x, chosen, keep=True), g.like(x, -limit), g.like(x, limit))
    y = g.Add(g.Log(g.reduce("Sum", g.Exp(g.Sub(x, peak)), chosen, keep=True)), peak)
    return y if keepdims else g.squeeze(y, *chosen)


@op("Softmax")
def softmax(g: Context, x: Value, axis: int = -1) -> Value:
    y = g.emit("Softmax", Table("Axis", axis=axis), x)
    if any(node.op_type == "IsNaN" for node in g.result.consumers()):  # MNN gives numbers for a row that is all masked.
        return g.Add(y, g.mul(g.reduce("Max", x, [axis], keep=True), 0))
    return y


def _normalized(g: Context, x: Value, count: int, epsilon: float, **weights: np.ndarray) -> Value:
    return g.emit("LayerNorm", Table("LayerNorm", axes=[*range(-count, 0)], epsilon=epsilon, **weights), x, like=x)


@op("LayerNormalization")
def layer_norm(
    g: Context, x: Value, scale: Value, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes = range(axis % rank(x), rank(x))
    gamma, beta, sizes = constant(scale), np.zeros(()) if bias is None else constant(bias), known(g.sizes(x, axis))
    if gamma is not None and beta is not None and sizes and max(gamma.ndim, beta.ndim) <= len(sizes):
        weights = {"gamma": np.broadcast_to(gamma, sizes), "beta": np.broadcast_to(beta, sizes)}
        y = _normalized(g, x, len(axes), epsilon, **weights)
    else:
        y = g.Mul(_normalized(g, x, len(axes), epsilon), scale)
        y = y if bias is None else g.Add(y, bias)
    if len(g.source.outputs) == 1:
        return [y]
    mean = g.reduce("Mean", wide := g.cast(x, T.FLOAT), axes, keep=True)
    variance = g.reduce("Mean", g.Mul(*[g.Sub(wide, mean)] * 2), axes, keep=True)
    return [y, mean, g.Reciprocal(g.Sqrt(g.add(variance, epsilon)))]


@op("InstanceNormalization", "GroupNormalization")
def group_norm(
    g: Context, x: Value, scale: Value, bias: Value, epsilon: float = 1e-5, num_groups: int = 0, stash_type: int = 1
) -> Value:
    y = g.reshape(
        _normalized(g, g.Reshape(x, [0, num_groups, -1] if num_groups else [0, 0, -1]), 1, epsilon), g.sizes(x)
    )
    if IMAGE in x.meta:
        y.meta[IMAGE] = True
    return g.Add(g.Mul(y, g.along(scale, 1, rank(x))), g.along(bias, 1, rank(x)))


@op("LpNormalization")
def unit_length(g: Context, x: Value, axis: int = -1, p: int = 2) -> Value:
    length = g.reduce(f"L{p}", x, [axis], keep=True)
    return g.Div(x, g.Where(g.Equal(length, g.like(x, 0)), g.like(x, math.inf), length))


@op("LRN")
def local_response_norm(
    g: Context, x: Value, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    squares = g.Reshape(g.Mul(x, x), g.vector([0, 1, g.size(x, 1), -1]))
    means = g.AveragePool(squares, kernel_shape=[size, 1], pads=[(size - 1) // 2, 0, size // 2, 0], count_include_pad=1)
    return g.Mul(x, g.Pow(g.add(g.mul(g.reshape(means, g.sizes(x)), alpha), bias), g.like(x, -beta)))
