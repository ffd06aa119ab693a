"""Reductions, softmax and norms."""

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import T, fixed_ints, rank
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, op
from graphferry.registry import Decline

_REDUCERS = {"ASUM": "L1", "SUMSQ": "SumSquare", "ANY": "Max", "ALL": "Min"}


@op("Reduction", "Reduction")
def reduction(g: Context, p: Table, x: Value, axes: Value | None = None) -> Value:
    chosen = p.axes if axes is None else fixed_ints(axes, "axes")
    return g.reduce(_REDUCERS.get(p.op) or p.op.title(), x, chosen, p.keep)


@op("Moments", "Moments")
def moments(g: Context, p: Table, x: Value) -> list[Value]:
    centred = g.Sub(x, g.reduce("Mean", x, p.axes, keep=True))
    return [g.reduce("Mean", each, p.axes, p.keep) for each in (x, g.Mul(centred, centred))]


op("Softmax")(lambda g, p, x: g.Softmax(x, axis=p.axis))


def _scale_and_shift(g: Context, x: Value, scale: np.ndarray, shift: np.ndarray) -> Value:
    x = g.Mul(x, g.per_channel(scale, x))
    return g.Add(x, g.per_channel(shift, x)) if shift.size else x


op("Scale", "Scale")(lambda g, p, x: g.restored(_scale_and_shift(g, g.planar(x), *g.stored(p, "scale", "bias"))))


@op("BatchNorm InstanceNorm", "BatchNorm")
def batch_norm(g: Context, p: Table, x: Value, mean: Value | None = None, variance: Value | None = None) -> Value:
    if mean is None:
        return g.restored(g.BatchNormalization(g.planar(x), p.scale, p.bias, p.mean, p.variance, epsilon=p.epsilon))
    assert variance is not None
    return _scale_and_shift(g, g.Div(g.Sub(x, mean), g.Sqrt(g.add(variance, p.epsilon))), p.scale, p.bias)


def _normalized(g: Context, x: Value, count: int, epsilon: float, rms: bool, *weights: np.ndarray) -> Value:
    """Over the last `count` axes."""
    sizes = g.sizes(x, -count)
    gamma, beta = (g.reshape(g.constant(w), sizes) for w in weights) if weights and weights[0].size else (None, None)
    if not rms:
        return g.LayerNormalization(x, gamma or g.full(sizes, 1, T.FLOAT), beta, axis=-count, epsilon=epsilon)
    y = g.Div(x, g.Sqrt(g.add(g.reduce("Mean", g.Mul(x, x), range(-count, 0), keep=True), epsilon)))
    return y if gamma is None else g.Add(g.Mul(y, gamma), beta)


@op("LayerNorm", "LayerNorm")
def layer_norm(g: Context, p: Table, x: Value) -> Value:
    weights = g.stored(p, "gamma", "beta")
    if p.group > 1:
        grouped = g.Reshape(x, [0, p.group, -1])
        return g.Reshape(_normalized(g, grouped, 1, p.epsilon, p.rms, *weights), g.shape(x))
    axes = [1] if "NC4HW4" in (g.op.format, g.formats[0]) else [axis % rank(x) for axis in p.axes]
    if not axes:
        raise Decline("it names no axes")
    order = [axis for axis in range(rank(x)) if axis not in axes] + axes
    y = _normalized(g, g.transpose(x, order), len(axes), p.epsilon, p.rms, *weights)
    return g.transpose(y, np.argsort(order).tolist())


@op("GroupNorm", "GroupNorm")
def group_norm(g: Context, p: Table, x: Value, shift: Value | None = None) -> Value:
    x = x if shift is None else g.Add(x, g.Reshape(shift, [0, -1] + [1] * (rank(x) - 2)))
    y = g.Reshape(_normalized(g, g.Reshape(x, [0, p.group, -1]), 1, p.epsilon, False), g.shape(x))
    y = _scale_and_shift(g, y, *g.stored(p, "gamma", "beta"))
    return g.Mul(y, g.Sigmoid(y)) if p.swish else y


@op("LRN", "LRN")
def local_response_norm(g: Context, p: Table, x: Value) -> Value:
    if p.size % 2 and rank(x) == 4 and not p.within_channel:
        return g.LRN(x, size=p.size, alpha=p.alpha, beta=p.beta, bias=p.bias)
    squares = g.Mul(x, x) if p.within_channel else g.Reshape(g.Mul(x, x), g.vector([0, 1, g.size(x, 1), -1]))
    kernel = [p.size, p.size if p.within_channel else 1]
    pads = [k // 2 for k in kernel] + [(k - 1) // 2 for k in kernel]
    means = g.Reshape(g.AveragePool(squares, kernel_shape=kernel, pads=pads, count_include_pad=1), g.shape(x))
    return g.Mul(x, g.Pow(g.add(g.mul(means, p.alpha), p.bias), g.like(x, -p.beta)))


@op("Normalize", "Normalize")
def unit_length(g: Context, p: Table, x: Value) -> Value:
    squares = g.reduce("SumSquare", x, range(1, rank(x)) if p.across_space else [1], keep=True)
    return g.Mul(g.Div(x, g.Sqrt(g.add(squares, p.epsilon))), g.per_channel(p.scale, x))


@op("CosineSimilarity")
def cosine(g: Context, p: Table, x: Value, y: Value, axis: Value) -> Value:
    dot, xx, yy = (g.reduce("Sum", g.Mul(a, b), fixed_ints(axis, "axis")) for a, b in ((x, y), (x, x), (y, y)))
    return g.Div(dot, g.Sqrt(g.add(g.Mul(xx, yy), 1e-8)))
