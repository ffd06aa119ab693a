"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Size, Sizes, dtype_of, fixed_ints, known, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.convolution import pad_spatial, padding
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

_EMPTY_MAX = float(np.finfo(np.float32).min)  # What Paddle gives for a window that holds only padding.


@op("pool2d pool3d", ksize="kernel_size")
def pool(
    g: Context,
    x: Value,
    kernel_size: Sizes,
    *,
    pooling_type: str,
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    ceil_mode: bool = False,
    exclusive: bool = True,
    adaptive: bool = False,
    global_pooling: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    x, kind = g.channels_first(x, data_format), {"max": "Max", "avg": "Average"}[pooling_type]
    if global_pooling or adaptive:
        return g.channels_back(_adaptive(g, x, kind, [1] if global_pooling else kernel_size), data_format)
    kernel = fixed_ints(kernel_size, "kernel size")
    pads = padding(g, x, kernel, strides, paddings, padding_algorithm)
    options = _plain_options(kernel, strides, pads, ceil_mode, exclusive or kind == "Max")
    if options is None or (x.dtype, kind) == (T.DOUBLE, "Average"):
        y = _padded_pool(g, x, kind, kernel, strides, pads, ceil_mode, exclusive)
    else:
        y = g.node(f"{kind}Pool", x, count_include_pad=None if exclusive or kind == "Max" else 1, **options)
    return g.channels_back(y, data_format)


@op("lp_pool2d")
def lp_pool(
    g: Context,
    x: Value,
    *,
    kernel_size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    norm_type: float,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    if not 0 < norm_type < math.inf:
        raise Decline("its power is not a positive number")
    x = g.Pow(g.channels_first(x, data_format), g.like(x, norm_type))
    pads = padding(g, x, kernel_size, strides, paddings, padding_algorithm)
    ends = _reaching(g, pads[2:], strides, ceil_mode)
    means = g.AveragePool(pad_spatial(g, x, pads[:2] + ends), kernel_shape=kernel_size, strides=strides)
    return g.channels_back(g.Pow(g.mul(means, math.prod(kernel_size)), g.like(x, 1 / norm_type)), data_format)


def _reaching(g: Context, ends: Sequence[Size], strides: Sequence[int], ceil_mode: bool) -> list[Size]:
    """The padding at the ends, with room for the window that rounding up adds."""
    return [g.compute("Add", end, (step - 1) * ceil_mode) for end, step in zip(ends, strides, strict=True)]


def _adaptive(g: Context, x: Value, kind: str, sizes: Sizes) -> Value:
    if (fixed := known(sizes)) is None:
        return g.composite(f"Adaptive{kind}Pool", x, g.vector(sizes))
    if set(fixed) != {1}:
        return g.composite(f"Adaptive{kind}Pool", x, output_size=fixed)
    if x.dtype == T.DOUBLE:  # ONNX Runtime can reduce these, but not pool them.
        return g.reduce(kind.replace("Average", "Mean"), x, range(2, rank(x)), True)
    return g.node(f"Global{kind}Pool", x)


def _plain_options(
    kernel: list[int], strides: Sequence[int], pads: list[Size], ceil_mode: bool, ignores_padding: bool
) -> dict[str, Any] | None:
    """ONNX's attributes, where they mean the same: every window holds data, and any padding that counts is even."""
    options, fixed = {"kernel_shape": kernel, "strides": strides}, known(pads)
    if fixed is None:
        overlapping = all(window >= stride for window, stride in zip(kernel, strides, strict=True))
        return options | {"auto_pad": "SAME_UPPER"} if overlapping and ignores_padding else None
    starts, ends = fixed[: len(kernel)], fixed[len(kernel) :]
    reach = np.add(ends, np.subtract(strides, 1) * ceil_mode)
    if np.all(np.maximum(starts, reach) < kernel) and (ignores_padding or starts == ends):
        return options | {"pads": fixed, "ceil_mode": int(ceil_mode)}
    return None


def _padded_pool(
    g: Context,
    x: Value,
    kind: str,
    kernel: list[int],
    strides: Sequence[int],
    pads: list[Size],
    ceil_mode: bool,
    exclusive: bool,
) -> Value:
    starts, ends = pads[: len(kernel)], _reaching(g, pads[len(kernel) :], strides, ceil_mode)
    options = {"kernel_shape": kernel, "strides": strides}
    if kind == "Max":
        return g.MaxPool(pad_spatial(g, x, starts + ends, _EMPTY_MAX), **options)
    y = g.AveragePool(pad_spatial(g, x, starts + ends), **options)
    for axis, (window, stride, pad) in enumerate(zip(kernel, strides, starts, strict=True), 2):
        # Where padding counts, Paddle takes the starting amount for both ends.
        margin = 0 if exclusive else pad
        first = g.Sub(g.mul(g.arange(g.size(y, axis)), stride), g.vector(pad))
        last = g.Min(g.add(first, window), g.vector(g.compute("Add", g.size(x, axis), margin)))
        share = g.div(g.cast(g.Sub(last, g.Max(first, 0) if exclusive else first), x.dtype), window)
        y = g.Div(y, g.unsqueeze(share, *range(1, rank(x) - axis)))
    return y


@op("max_pool2d_with_index max_pool3d_with_index", outputs="Out Mask", ksize="kernel_size")
def max_pool_with_index(
    g: Context,
    x: Value,
    *,
    kernel_size: list[int],
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    dilations: Sequence[int] = (),
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
) -> tuple[Value, Value | None]:
    if global_pooling:
        adaptive, kernel_size = True, [1] * len(kernel_size)
    if adaptive and not g.uses(1):
        return _adaptive(g, x, "Max", kernel_size), None
    if not g.uses(1) and set(dilations) <= {1}:
        return pool(
            g, x, kernel_size, pooling_type="max", strides=strides, paddings=paddings, ceil_mode=ceil_mode
        ), None

    # Taking the axes from last to first finds the first maximum in row-major order, as Paddle does.
    sizes = g.sizes(x, 2)
    index = g.Expand(g.reshape(g.arange(g.product(sizes), T.INT32), sizes), g.shape(x))
    for axis in reversed(range(len(sizes))):
        if adaptive:
            places = _bins(g, sizes[axis], kernel_size[axis])
        else:
            dilation = dilations[axis] if dilations else 1
            places = _windows(g, sizes[axis], kernel_size[axis], strides[axis], paddings[axis], dilation, ceil_mode)
            # Place 0 now stands for all padding.
            one = [int(a == axis) for a in range(2 * len(sizes))]
            x, index = pad_spatial(g, x, one, _EMPTY_MAX), pad_spatial(g, index, one, -1)
        x, index = (g.Gather(v, places, axis=2 + axis) for v in (x, index))
        best = g.ArgMax(x, axis=3 + axis)
        x, index = (g.squeeze(g.GatherElements(v, best, axis=3 + axis), 3 + axis) for v in (x, index))
    return x, index


@op("unpool unpool3d", "X Indices")
def unpool(g: Context, x: Value, indices: Value, output_size: Sizes = ()) -> Value:
    sizes, flat = g.entries(output_size)[2 - rank(x) :], [0, 0, -1]
    if any(isinstance(size, int) and size <= 0 for size in sizes):
        raise Decline("its output size was left unknown when it was saved")
    empty = g.full([*g.sizes(x, 0, 2), g.product(sizes)], 0, dtype_of(x))
    return g.reshape(
        g.ScatterElements(empty, g.Reshape(indices, flat), g.Reshape(x, flat), axis=2), g.sizes(x, 0, 2) + sizes
    )


def _bins(g: Context, size: Size, count: int) -> Value:
    """The places in each adaptive bin. A short bin repeats its last."""
    length = g.vector(size)
    edges = g.Mul(np.arange(count)[:, None], length)
    longest = g.compute("Add", g.compute("Div", size, count), 2)
    return g.Min(g.Add(g.Div(edges, count), g.arange(longest)), g.Div(g.add(g.Add(edges, length), -1), count))


def _windows(g: Context, size: Size, window: int, stride: int, pad: int, dilation: int, ceil_mode: bool) -> Value:
    """The places in each window, counted from 1, and 0 for those outside."""
    room = g.compute("Add", size, 2 * pad - dilation * (window - 1) - 1 + (stride - 1) * ceil_mode)
    starts = g.mul(g.arange(g.compute("Add", g.compute("Div", room, stride), 1)), stride)
    places = g.Add(g.unsqueeze(starts, 1), np.arange(window) * dilation + 1 - pad)
    return g.Where(g.Greater(places, g.vector(size)), 0, g.Max(places, 0))
