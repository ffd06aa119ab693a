"""Gathering, scattering, searching and sorting."""

from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import T, dtype_of, fixed_int, is_float, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, op
from graphferry.registry import Decline

_REDUCTIONS = {"NONE": "none", "ADD": "add", "SUB": "add", "MUL": "mul", "MAXIMUM": "max", "MINIMUM": "min"}


def _axis(axis: Value | None, default: int = 0) -> int:
    return default if axis is None else fixed_int(axis, "axis")


@op("Gather GatherV2")
def gather(g: Context, p: Table, x: Value, indices: Value, axis: Value | None = None) -> Value:
    return g.Gather(x, indices, axis=p.axis if g.op.tag == "Axis" else _axis(axis))


@op("GatherND")
def gather_nd(g: Context, p: Table, x: Value, indices: Value) -> Value:
    if p.axis:  # With batch axes, the converter has already added each item's offset to its first index.
        x = g.reshape(x, [-1, *g.sizes(x, p.axis + 1)])
    return g.GatherND(x, g.cast(indices, T.INT64))


@op("GatherElements")
def gather_elements(g: Context, p: Table, x: Value, indices: Value, axis: Value | None = None) -> Value:
    return g.GatherElements(x, indices, axis=_axis(axis))


def _combining(g: Context, p: Table, updates: Value) -> tuple[Value, str]:
    how = p.op if g.op.tag == "BinaryOp" else "NONE"
    if how not in _REDUCTIONS:
        raise Decline(f"it combines values by {how}")
    return g.Neg(updates) if how == "SUB" else updates, _REDUCTIONS[how]


@op("ScatterNd", "BinaryOp")
def scatter_nd(g: Context, p: Table, indices: Value, updates: Value, shape: Value, x: Value | None = None) -> Value:
    g.format = g.formats[1]
    x = g.full(shape, 0, dtype_of(updates)) if x is None else x
    updates, reduction = _combining(g, p, updates)
    return g.ScatterND(x, g.cast(indices, T.INT64), updates, reduction=reduction)


@op("ScatterElements", "BinaryOp")
def scatter_elements(g: Context, p: Table, x: Value, indices: Value, new: Value, axis: Value | None = None) -> Value:
    new, reduction = _combining(g, p, new)
    if new.shape != indices.shape:  # MNN takes as many as it needs, from the start.
        new = g.Reshape(g.slice(g.reshape(new, [-1]), 0, 0, g.product(g.sizes(indices))), g.shape(indices))
    return g.ScatterElements(x, indices, new, axis=_axis(axis), reduction=reduction)


@op("OneHot", "OneHot")
def one_hot(g: Context, p: Table, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    """Unlike in ONNX, a negative index matches nothing."""
    axis = p.axis % (rank(indices) + 1)
    classes = g.unsqueeze(g.arange(g.entries(depth)[0], dtype_of(indices)), *range(1, rank(indices) + 1 - axis))
    return g.Where(g.Equal(g.unsqueeze(indices, axis), classes), *(g.scalar(x, dtype_of(on)) for x in (on, off)))


op("Where")(lambda g, p, x: g.Transpose(g.NonZero(g.positive(x)), perm=[1, 0]))
op("CumSum", "CumSum")(
    lambda g, p, x, axis: g.CumSum(x, g.scalar(axis, T.INT64), exclusive=int(p.exclusive), reverse=int(p.reverse))
)
op("Det")(lambda g, p, x: g.Det(x))


@op("TopKV2", "TopK")
def top_k(g: Context, p: Table, x: Value, count: Value, axis: Value | None = None) -> Any:
    return g.TopK(x, g.vector(count), axis=_axis(axis, -1), largest=int(p.largest), outputs=2)


@op("ArgMax ArgMin", "ArgMax")
def arg_extreme(g: Context, p: Table, x: Value) -> Value:
    if g.formats[0] != "NC4HW4":
        return g.node(g.op.type, x, axis=p.axis, keepdims=0)
    # Caffe's form: the best few, as floats. Axis 0 stands for the last axis that is longer than 1.
    axis = p.axis or next((axis for axis in (3, 2) if axis < rank(x) and static_size(x, axis) != 1), 1)
    if p.thresholded or axis >= rank(x) or (p.axis and p.top + p.with_values > 1 and g.product(g.sizes(x, 2)) != 1):
        raise Decline("this Caffe form of it is not supported")
    values, indices = g.TopK(x, [p.top], axis=axis, outputs=2)
    return g.concat([g.cast(indices, T.FLOAT), *[values] * bool(p.with_values)], axis)


@op("Unique")
def unique(g: Context, p: Table, x: Value) -> list[Value]:
    values, firsts, inverse, counts = g.Unique(x if is_float(x) else g.cast(x, T.INT64), outputs=4)
    return [values, inverse] if len(g.op.outputs) < 3 else [values, firsts, inverse, counts]


@op("UnravelIndex")
def unravel(g: Context, p: Table, indices: Value, sizes: Value) -> Value:
    rest, rows = g.reshape(g.cast(indices, T.INT64), [1, -1]), []
    for size in map(g.vector, reversed(g.entries(sizes))):
        rows.append(g.Mod(rest, size))
        rest = g.Div(rest, size)
    return g.concat(rows[::-1], 0)


@op("EyeLike")
def eye(g: Context, p: Table, x: Value, diagonal: Any = 0) -> Value:
    return g.Expand(g.cast(g.Equal(g.diagonals(x), g.scalar(diagonal, T.INT64)), x.dtype), g.shape(x))


@op("MatrixBandPart")
def band(g: Context, p: Table, x: Value, below: Value, above: Value) -> Value:
    offsets = g.diagonals(x)
    for limit, distance in ((below, g.Neg(offsets)), (above, offsets)):
        limit = g.scalar(limit, T.INT64)
        x = g.Where(g.Or(g.Less(limit, 0), g.LessOrEqual(distance, limit)), x, g.like(x, 0))
    return x


@op("Stft", "Stft")
def spectrogram(g: Context, p: Table, x: Value, step: Value, window: Value) -> Value:
    x = g.unsqueeze(x, 2) if rank(x) == 2 else x
    return g.STFT(x, g.scalar(step, T.INT64), window, onesided=int(p.onesided))


@op("Im2Col", "Convolution")
def patches(g: Context, p: Table, x: Value) -> Value:
    """A row for each channel and kernel position, and a column for each window."""
    w, x = p.window, g.planar(x)
    if w.padding == "SAME" or not 0 < w.kernel_y * w.kernel_x <= 4096:
        raise Decline("SAME padding, and kernels past 4096 elements, are not supported")
    x = g.pad(x, w.pads or [w.pad_y, w.pad_x] * 2, [2, 3])
    for axis, kernel, stride, gap in ((3, w.kernel_x, w.stride_x, w.dilate_x), (2, w.kernel_y, w.stride_y, w.dilate_y)):
        count = g.compute("Div", g.compute("Add", g.size(x, axis), stride - (kernel - 1) * gap - 1), stride)
        x = g.Gather(x, g.Add(np.arange(kernel)[:, None] * gap, g.mul(g.arange(count), stride)), axis=axis)
    x = g.transpose(x, [1, 2, 4, 0, 3, 5])
    return g.Flatten(x, axis=3)
