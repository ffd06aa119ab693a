"""Ops that reshape, join, cut up, repeat or pad."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import (
    END,
    Context,
    Scalar,
    Size,
    Sizes,
    fixed_int,
    fixed_ints,
    known,
    rank,
    static_size,
)
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T
from graphferry.readers.paddle.ranks import squeeze_if_one
from graphferry.registry import Decline

op("transpose transpose2", axis="perm")(lambda g, x, *, perm: g.transpose(x, [axis % len(perm) for axis in perm]))
op("flatten2")(lambda g, x, *, axis=1: g.Flatten(x, axis=axis))
op("builtin_combine")(lambda g: g.operands)
op("builtin_split")(lambda g, xs: tuple(xs))
op("builtin_slice")(lambda g, xs, *, index: xs[index])


@op("reshape reshape2 legacy_reshape", "X ShapeTensor*|Shape")
def reshape(g: Context, x: Value, shape: Sizes = ()) -> Value:
    sizes = known(shape)
    if sizes is None:
        return g.Reshape(x, g.vector(shape))
    if 0 not in sizes:
        return g.reshape(x, sizes)
    # A 0 copies the input's size, but only an empty input can have a 0 of its own.
    literal = x.shape is not None and (0 in x.shape or 0 in sizes[rank(x) :]) and -1 not in sizes
    return g.reshape(x, sizes) if literal and g.version >= (3, 0) else g.Reshape(x, g.vector(shape))


@op("flatten flatten_contiguous_range")
def flatten(g: Context, x: Value, *, start_axis: int = 1, stop_axis: int = 1) -> Value:
    if not rank(x):
        return g.reshape(x, [1])
    start, stop = start_axis % rank(x), stop_axis % rank(x) + 1
    if (start, stop) == (1, rank(x)):
        return g.Flatten(x)
    return g.reshape(x, [*g.sizes(x, 0, start), g.product(g.sizes(x, start, stop)), *g.sizes(x, stop)])


@op("squeeze squeeze2", axes="axis")
def squeeze(g: Context, x: Value, axis: Sizes = ()) -> Value:
    axes = fixed_ints(axis, "axis")
    if not axes and (x.shape is None or not x.shape.is_static()):
        return g.Squeeze(x)
    chosen = {a % rank(x) for a in axes or range(rank(x))} if rank(x) else ()
    axes = sorted(a for a in chosen if static_size(x, a) in (1, None))
    return g.squeeze(x, *axes) if all(static_size(x, a) for a in axes) else squeeze_if_one(g, x, axes)


@op("unsqueeze unsqueeze2", "X AxesTensorList*|AxesTensor", axes="axis")
def unsqueeze(g: Context, x: Value, axis: Sizes = ()) -> Value:
    axes = fixed_ints(axis, "axis")
    if len(axes) == 1:
        return g.unsqueeze(x, *axes)
    added = [False] * rank(x)
    for a in axes:  # Each axis counts in the result of those before it.
        added.insert(a % (len(added) + 1), True)
    return g.unsqueeze(x, *np.flatnonzero(added).tolist())


@op("concat", "X* AxisTensor")
def concat(g: Context, xs: list[Value], axis: Size = 0) -> Value:
    # Paddle skips an empty tensor even if its other sizes don't fit.
    return g.concat([x for x in xs if x.shape is None or 0 not in x.shape] or xs, fixed_int(axis, "axis"))


@op("stack", "X*", "Y")
def stack(g: Context, xs: list[Value], *, axis: int = 0) -> Value:
    return g.concat([g.unsqueeze(x, axis) for x in xs], axis)


@op("split", "X SectionsTensorList* AxisTensor", "Out*")
def split(g: Context, x: Value, sections: Sizes = (), axis: Size = 0, *, num: int = 0) -> list[Value]:
    along, sizes = fixed_int(axis, "axis"), g.entries(sections)
    if (num or len(sizes)) == 1:
        return [x]
    if num and not sizes:
        return list(g.Split(x, axis=along, num_outputs=num, outputs=num))
    if -1 in sizes:
        rest = reduce(lambda a, b: g.compute("Sub", a, b), [n for n in sizes if n != -1], g.size(x, along))
        sizes[sizes.index(-1)] = rest
    vector = g.vector(sizes)
    if known(sections) is None:  # One of them may turn out to be -1.
        missing = g.Sub(g.add(g.vector(g.size(x, along)), -1), g.reduce("Sum", vector, []))
        vector = g.Where(g.Less(vector, 0), missing, vector)
    return list(g.Split(x, vector, axis=along, outputs=len(sizes)))


op("split_with_num")(lambda g, x, axis, *, num: split(g, x, (), axis, num=num))


@op("unbind unstack", outputs="Out*|Y*")
def unbind(g: Context, x: Value, *, axis: int = 0, num: int = 0) -> list[Value]:
    outputs = g.op.outputs[0]
    if not (count := len(outputs) if isinstance(outputs, list) else num or static_size(x, axis)):
        raise Decline("the number of its results is only known at run time")
    return [g.squeeze(part, axis) for part in split(g, x, (), axis, num=count)]


@op("expand expand_v2", "X Shape|expand_shapes_tensor*")
def expand(g: Context, x: Value, shape: Sizes) -> Value:
    # -1 keeps a size, which is what 1 does in ONNX.
    sizes = known(shape)
    return g.Expand(x, g.Abs(g.vector(shape)) if sizes is None else g.vector(np.abs(sizes).tolist()))


@op("expand_as expand_as_v2", "X Y|target_tensor")
def expand_as(g: Context, x: Value, y: Value | None = None, *, target_shape: Sequence[int] = ()) -> Value:
    return expand(g, x, target_shape) if y is None else g.Expand(x, g.shape(y))


@op(
    "tile legacy_expand",
    "X RepeatTimes|repeat_times_tensor*|ExpandTimes|expand_times_tensor*",
    expand_times="repeat_times",
)
def tile(g: Context, x: Value, repeat_times: Sizes = ()) -> Value:
    repeats = g.entries(repeat_times)
    x = g.unsqueeze(x, *range(len(repeats) - rank(x)))
    return g.Tile(x, g.vector([1] * (rank(x) - len(repeats)) + repeats)) if rank(x) else x


op("legacy_expand_as", "X target_tensor")(lambda g, x, y: g.Tile(x, g.Div(g.shape(y), g.shape(x))))


@op("broadcast_tensors", "X*", "Out*")
def broadcast_tensors(g: Context, xs: list[Value]) -> list[Value]:
    shape = g.shape(reduce(lambda a, b: g.Expand(a, g.shape(b)), xs))
    return [g.Expand(x, shape) for x in xs]


@op("meshgrid", "X*", "Out*")
def meshgrid(g: Context, xs: list[Value]) -> list[Value]:
    xs = [x if rank(x) == 1 else g.reshape(x, [-1]) for x in xs]
    shape = g.vector([g.size(x, 0) for x in xs])
    return [g.Expand(g.unsqueeze(x, *range(1, len(xs) - axis)), shape) for axis, x in enumerate(xs)]


@op("flip reverse")
def flip(g: Context, x: Value, axis: Sizes) -> Value:
    axes = fixed_ints(axis, "axis")
    return g.Slice(x, [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes)) if axes and x.shape != () else x


@op("roll", "X ShiftsTensor", dims="axis")
def roll(g: Context, x: Value, shifts: Sizes = (), *, axis: Sequence[int] = ()) -> Value:
    if not axis:
        return g.reshape(roll(g, g.reshape(x, [-1]), shifts, axis=[0]), g.sizes(x))
    for shift, along in zip(g.entries(shifts), axis, strict=True):
        cut = g.compute("Mod", g.compute("Mul", shift, -1), g.compute("Max", g.size(x, along), 1))
        x = g.Concat(g.slice(x, along, cut), g.slice(x, along, 0, cut), axis=along)
    return x


@op("repeat_interleave repeat_interleave_with_tensor_index", "X RepeatsTensor", Repeats="repeats")
def repeat_interleave(g: Context, x: Value, repeats: Size, *, axis: int = 0) -> Value:
    if isinstance(repeats, int):
        return g.Gather(x, g.Div(g.arange(g.compute("Mul", g.size(x, axis), repeats)), repeats), axis=axis)
    # Count, at each place of the result, the runs that have ended by then.
    counts = g.Expand(g.cast(repeats, T.INT64), g.vector(g.size(x, axis)))
    ends, total = g.CumSum(counts, 0), g.reduce("Sum", counts, [], True)
    marks = g.ScatterElements(
        g.full(g.add(total, 1), 0, T.INT64), ends, g.full(g.shape(ends), 1, T.INT64), reduction="add"
    )
    return g.Gather(x, g.slice(g.CumSum(marks, 0), 0, 0, -1), axis=axis)


def _pad(g: Context, x: Value, pairs: list[Size], mode: str, value: Scalar) -> Value:
    """`pairs` has a start and an end for each axis."""
    if mode == "circular":
        for axis, (before, after) in enumerate(zip(pairs[::2], pairs[1::2], strict=True)):
            if (before, after) != (0, 0):
                size = g.size(x, axis)
                places = g.arange(g.compute("Add", g.compute("Add", size, before), after))
                x = g.Gather(x, g.Mod(g.Sub(places, g.vector(before)), g.vector(size)), axis=axis)
        return x
    pads = g.vector(pairs[::2] + pairs[1::2])
    return (
        g.Pad(x, pads, g.like(x, value))
        if mode == "constant"
        else g.Pad(x, pads, mode=mode.replace("replicate", "edge"))
    )


op("pad")(lambda g, x, pad_value=0.0, *, paddings: _pad(g, x, list(paddings), "constant", pad_value))


@op("pad3d pad2d", "X Paddings", pad_value="value")
def pad_spatial(
    g: Context, x: Value, paddings: Sizes, *, mode: str = "constant", value: float = 0.0, data_format: str = "NCDHW"
) -> Value:
    pairs = g.entries(paddings)
    if len(pairs) == 6:  # pad3d starts from the last axis, and pad2d from the first.
        pairs = pairs[4:] + pairs[2:4] + pairs[:2]
    return _pad(g, x, [0, 0, *pairs, 0, 0] if data_format.endswith("C") else [0, 0, 0, 0, *pairs], mode, value)


@op("pixel_shuffle")
def pixel_shuffle(g: Context, x: Value, *, upscale_factor: int, data_format: str = "NCHW") -> Value:
    y = g.DepthToSpace(g.channels_first(x, data_format), blocksize=upscale_factor, mode="CRD")
    return g.channels_back(y, data_format)


@op("pixel_unshuffle")
def pixel_unshuffle(g: Context, x: Value, *, downscale_factor: int, data_format: str = "NCHW") -> Value:
    x, factor = g.channels_first(x, data_format), downscale_factor
    n, c, h, w = g.sizes(x)
    h, w = g.compute("Div", h, factor), g.compute("Div", w, factor)
    y = g.transpose(g.reshape(x, [n, c, h, factor, w, factor]), [0, 1, 3, 5, 2, 4])
    return g.channels_back(g.reshape(y, [n, g.compute("Mul", c, factor**2), h, w]), data_format)


@op("channel_shuffle shuffle_channel", group="groups")
def channel_shuffle(g: Context, x: Value, *, groups: int = 1, data_format: str = "NCHW") -> Value:
    x = g.channels_first(x, data_format)
    n, c, h, w = g.sizes(x)
    y = g.transpose(g.reshape(x, [n, groups, g.compute("Div", c, groups), h, w]), [0, 2, 1, 3, 4])
    return g.channels_back(g.reshape(y, [n, c, h, w]), data_format)


@op("temporal_shift")
def temporal_shift(
    g: Context, x: Value, *, seg_num: int, shift_ratio: float = 0.25, data_format: str = "NCHW"
) -> Value:
    x = g.channels_first(x, data_format)
    channels = g.scalar(g.size(x, 1), T.FLOAT)
    one, two = (g.cast(g.mul(channels, n * shift_ratio), T.INT64) for n in (1, 2))
    clips = g.Pad(g.reshape(x, [-1, seg_num, *g.sizes(x, 1)]), [0, 1, 0, 0, 0] * 2)
    runs: list[tuple[int, Size, Size]] = [(0, 0, one), (2, one, two), (1, two, END)]
    parts = [g.slice(g.slice(clips, 1, time, time + seg_num), 2, start, end) for time, start, end in runs]
    return g.channels_back(g.reshape(g.concat(parts, 2), g.sizes(x)), data_format)


@op("maxout")
def maxout(g: Context, x: Value, *, groups: int, axis: int = 1) -> Value:
    axis %= rank(x)
    shape = [*g.sizes(x, 0, axis), g.compute("Div", g.size(x, axis), groups), groups, *g.sizes(x, axis + 1)]
    return g.reduce("Max", g.reshape(x, shape), [axis + 1])


def _columns(g: Context, xs: list[Value], start: int, length: int) -> list[Any]:
    return [g.slice(x, 1, start, END if length < 0 or start + length == 0 else start + length) for x in xs]


op("partial_concat", "X*")(lambda g, xs, *, start_index=0, length=-1: g.concat(_columns(g, xs, start_index, length), 1))
op("partial_sum", "X*")(lambda g, xs, *, start_index=0, length=-1: reduce(g.Add, _columns(g, xs, start_index, length)))
