"""Pooling. MNN's has two axes and no dilation, and keeps a last window that starts in the padding."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import T, dtype_of, is_float, known, rank
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import Context
from graphferry.writers.mnn.ops.convolution import Window

op("GlobalMaxPool")(lambda g, x: g.reduce("Max", x, range(2, rank(x)), keep=True))


@op("GlobalAveragePool")
def global_mean(g: Context, x: Value) -> Value:
    if rank(x) != 4:
        return g.reduce("Mean", x, range(2, rank(x)), keep=True)
    return g.emit("Pooling", Table("Pool", whole=True, type="AVERAGE"), x, layout="packed")


@op("GlobalLpPool")
def global_norm(g: Context, x: Value, p: int = 2) -> Value:
    return g.Pow(g.reduce("Sum", g.Pow(g.Abs(x), g.like(x, p)), range(2, rank(x)), keep=True), g.like(x, 1 / p))


@op("LpPool")
def norm_pool(g: Context, x: Value, p: int = 2, **options: Any) -> Value:
    if options.get("ceil_mode"):
        raise Decline("ceil_mode is not supported")
    means = g.AveragePool(g.Pow(g.Abs(x), g.like(x, p)), count_include_pad=1, **options)
    return g.Pow(g.mul(means, math.prod(options["kernel_shape"])), g.like(x, 1 / p))


@op("MaxPool", "AveragePool")
def pool(
    g: Context,
    x: Value,
    kernel_shape: Sequence[int],
    auto_pad: str = "",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **options: Any,
) -> Any:
    window, count = Window.of(kernel_shape, **options).for_input(g, x, auto_pad), len(kernel_shape)
    name, begins, ends = g.source.op_type, window.pads[:count], window.pads[count:]
    reaches = ends  # How far a window may reach past the input, if sizes are rounded down.
    if ceil_mode and not auto_pad.startswith("SAME"):
        reaches = [min(n + s - 1, span - 1) for n, s, span in zip(ends, window.strides, window.spans, strict=True)]
    wide = replace(window, pads=begins + reaches)
    if len(g.source.outputs) > 1:
        return _with_indices(g, x, wide, options.get("storage_order", 0))
    fixed = known(wide.pads) is not None and all(n < k for n, k in zip(wide.pads, window.kernel * 2, strict=True))
    # MNN counts as much padding at the end as there is at the start.
    if count > 2 or max(window.dilations) > 1 or not fixed or not is_float(x) or (count_include_pad and begins != ends):
        return _by_axes(g, x, wide, window.pads if count_include_pad else None)
    if count == 1:
        options = window.widened().options | {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad or None}
        return g.squeeze(g.node(name, g.unsqueeze(x, 3), kernel_shape=[*kernel_shape, 1], **options), 3)
    main = Table("Pool", type=name.removesuffix("Pool").upper(), pads=wide.pads, ceil=False)
    (main.kernel_y, main.kernel_x), (main.stride_y, main.stride_x) = window.kernel, window.strides
    (main.pad_y, main.pad_x), main.counting = begins, "WITH_PADDING" if count_include_pad else "WITHOUT_PADDING"
    return g.emit("Pooling", main, x, layout="packed")


@op("MaxUnpool")
def unpool(
    g: Context, x: Value, indices: Value, shape: Any = None, *, kernel_shape: list[int], **options: Any
) -> Value:
    window, sizes = Window.of(kernel_shape, **options), g.sizes(x, 0, 2)
    for index, (size, kernel, stride) in enumerate(zip(g.sizes(x, 2), window.kernel, window.strides, strict=True)):
        cut = sum(window.pads[index :: len(kernel_shape)])
        sizes.append(g.compute("Add", g.compute("Mul", size, stride), kernel - stride - cut))
    if shape is not None:
        sizes = g.entries(shape)
    flat = g.ScatterElements(g.full([g.product(sizes)], 0, dtype_of(x)), g.reshape(indices, [-1]), g.reshape(x, [-1]))
    return g.reshape(flat, sizes)


def _places(g: Context, x: Value, window: Window, index: int) -> Value:
    """Where each tap (rows) of each window (columns) lies along a spatial axis. Some lie outside."""
    before, after = window.pads[index :: len(window.kernel)]
    room = g.compute("Add", g.size(x, index + 2), g.compute("Add", before, after))
    starts = g.Range(0, g.scalar(g.compute("Sub", room, window.spans[index] - 1), T.INT64), window.strides[index])
    return g.Add(np.arange(window.kernel[index])[:, None] * window.dilations[index], g.Sub(starts, g.vector(before)))


def _taps(g: Context, x: Value, places: Value, axis: int, outside: float) -> tuple[Value, Value]:
    """The elements at `places`, and whether each lies inside."""
    nearest = g.Clip(places, 0, g.add(g.scalar(g.size(x, axis), T.INT64), -1))
    inside = g.unsqueeze(g.Equal(nearest, places), *range(2, rank(x) + 1 - axis))
    return g.Where(inside, g.Gather(x, nearest, axis=axis), g.like(x, outside)), inside


def _lowest(x: Value) -> float:
    return -np.inf if is_float(x) else np.iinfo(x.dtype.numpy()).min  # type: ignore[union-attr]


def _by_axes(g: Context, x: Value, window: Window, counted: list[Any] | None) -> Value:
    """Windows are boxes, so the axes can be pooled one after another. `counted` is the padding that a mean counts."""
    for index in range(len(window.kernel)):
        axis, places = index + 2, _places(g, x, window, index)
        if g.source.op_type == "MaxPool":
            x = g.reduce("Max", _taps(g, x, places, axis, _lowest(x))[0], [axis])
            continue
        taps, inside = _taps(g, x, places, axis, 0)
        if counted:
            end = g.vector(g.compute("Add", g.size(x, axis), counted[index + len(window.kernel)]))
            inside = g.unsqueeze(g.Less(places, end), *range(2, rank(x) + 1 - axis))
        x = g.Div(g.reduce("Sum", taps, [axis]), g.reduce("Sum", g.cast(inside, x.dtype), [0]))
    return x


def _with_indices(g: Context, x: Value, window: Window, storage_order: int) -> list[Value]:
    """The last axis goes first, so that the first of equal elements wins."""
    if storage_order:
        raise Decline("column-major indices are not supported")
    indices = g.reshape(g.arange(g.product(g.sizes(x))), g.sizes(x))
    for index in reversed(range(len(window.kernel))):
        axis, places = index + 2, _places(g, x, window, index)
        taps, sources = _taps(g, x, places, axis, _lowest(x))[0], _taps(g, indices, places, axis, 0)[0]
        best = g.ArgMax(taps, axis=axis)
        x, indices = (g.squeeze(g.GatherElements(each, best, axis=axis), axis) for each in (taps, sources))
    return [x, indices]
