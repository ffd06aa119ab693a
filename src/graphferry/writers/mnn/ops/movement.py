"""Shapes, and ops that only move elements."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from graphferry.graph.shorthand import END, Size, T, dtype_of, fixed_ints, is_float, known, number, rank
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import LARGEST, Context

op("Size")(lambda g, x: g.emit("Size", None, x, layout="ignored"))
op("Expand")(lambda g, x, shape: g.emit("BroadcastTo", None, x, shape))
op("Tile")(lambda g, x, repeats: g.emit("Tile", None, x, repeats))
op("Flatten")(lambda g, x, axis=1: g.emit("Flatten", Table("Flatten", axis=axis), x))
op("Concat")(lambda g, *xs, axis: g.emit("Concat", Table("Axis", axis=axis), *xs, layout="either", data=len(xs)))


@op("Dropout")
def dropout(g: Context, x: Value, ratio: Value | None = None, training: Value | None = None, seed: int = 0) -> Any:
    if training is not None and number(training) != 0:
        raise Decline("it may be in training mode")
    return x, g.full(g.Shape(x), True, T.BOOL)


@op("Shape")
def shape(g: Context, x: Value, start: int = 0, end: int | None = None) -> Value:
    if start or end is not None:
        whole = ir.val("shape", T.INT64, [None if x.shape is None else rank(x)])
        return g.slice(g.emit("Shape", None, x, layout="ignored", like=whole), 0, start, END if end is None else end)
    return g.emit("Shape", None, x, layout="ignored")


@op("Range")
def sequence(g: Context, start: Value, limit: Value, step: Value) -> Value:
    """MNN works out sizes again when an integer has changed, but not a float."""
    if not is_float(start):
        return g.emit("Range", None, start, limit, step)
    count = g.cast(g.Ceil(g.Div(g.Sub(limit, start), step)), T.INT64)
    return g.Add(start, g.Mul(g.arange(count, dtype_of(start)), step))


@op("ConstantOfShape")
def filled(g: Context, sizes: Value, value: ir.TensorProtocol | None = None) -> Value:
    return g.Expand(np.float32(0) if value is None else value.numpy().reshape(()), sizes)


@op("Reshape")
def reshape(g: Context, x: Value, sizes: Value, allowzero: int = 0) -> Value:
    dims, wanted = known(sizes), g.result.shape
    if dims is None and wanted is not None and 0 not in wanted and sum(not isinstance(n, int) for n in wanted) == 1:
        dims = [n if isinstance(n, int) else -1 for n in wanted]
    if dims == []:  # In a subgraph, MNN loses an empty list and crashes.
        return g.emit("Squeeze", Table("Squeeze"), x)
    if dims is not None and not (allowzero and 0 in dims):
        return g.emit("Reshape", Table("Reshape", dims=dims), x)
    if allowzero:  # MNN takes a 0 literally in sizes that are marked as TensorFlow's.
        zero = Table("Blob", dims=[1], type="int32", format="NHWC", int32=np.zeros(1, np.int32))
        sizes = g.binary("ADD", g.emit("Const", zero, like=ir.val("zero", T.INT64, [1])), sizes, like=sizes)
    return g.emit("Reshape", Table("Reshape"), x, sizes)


@op("Squeeze", "Unsqueeze")
def squeeze(g: Context, x: Value, axes: Value | None = None) -> Value:
    name = g.source.op_type
    if axes is None:
        return g.emit(name, Table("Squeeze"), x)
    chosen = fixed_ints(axes, "list of axes")
    return g.emit(name, Table("Squeeze", axes=chosen), x) if chosen else x


@op("Transpose")
def transpose(g: Context, x: Value, perm: Sequence[int] = ()) -> Value:
    return g.emit("Permute", Table("Permute", order=list(perm or range(rank(x))[::-1])), x) if rank(x) > 1 else x


def _place(g: Context, index: Size, size: Size, low: int, high: Size) -> Size:
    """A slice's start or end, counted from the front and clamped."""
    if not isinstance(index, int):
        index = g.wrapped(g.Max(index, -LARGEST), size)
    elif index < 0:
        index = g.compute("Add", size, max(index, -LARGEST))
    elif index == 0 or index >= LARGEST:
        return high if index else 0
    return g.compute("Min", g.compute("Max", index, low), high)


@op("Slice")
def strided_slice(
    g: Context, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    """MNN is right only for bounds that lie within the axis, going forwards."""
    begins, finishes = g.entries(starts), g.entries(ends)
    chosen = range(len(begins)) if axes is None else [axis % rank(x) for axis in fixed_ints(axes, "list of axes")]
    strides = [1] * len(begins) if steps is None else g.entries(steps)
    forward: list[tuple[Size, ...]] = []
    for axis, start, end, step in zip(chosen, begins, finishes, strides, strict=True):
        size = g.size(x, axis)
        if isinstance(step, int) and step > 0:
            start, end = (_place(g, index, size, 0, size) for index in (start, end))
            if step > 1:  # With a longer step, an empty slice would get one element.
                step = g.compute("Min", min(step, LARGEST), g.compute("Max", g.compute("Sub", end, start), 1))
            forward.append((start, g.compute("Max", start, end) if start != 0 else end, axis, step))
        else:
            backward = -1 if isinstance(step, int) else g.Neg(g.cast(g.Less(step, 0), T.INT64))
            last = g.compute("Add", size, backward)
            bounds = _place(g, start, size, 0, last), _place(g, end, size, backward, last), step
            x = g.Gather(x, g.Range(*(g.scalar(n, T.INT64) for n in bounds)), axis=axis)
    if not forward:
        return x
    operands, layout = map(g.vector, zip(*forward, strict=True)), "either" if list(chosen) == [1] else "plain"
    return g.emit("StridedSlice", Table("StridedSlice", like_onnx=1), x, *operands, layout=layout)


@op("Split")
def split(g: Context, x: Value, lengths: Value | None = None, axis: int = 0, num_outputs: int = 0) -> list[Value]:
    count = num_outputs or len(g.source.outputs)
    each = g.compute("Div", g.compute("Add", g.size(x, axis), count - 1), count)
    cuts: list[Size] = [0]
    for length in [each] * count if lengths is None else g.entries(lengths):
        cuts.append(g.compute("Add", cuts[-1], length))
    return [g.slice(x, axis, start, end) for start, end in pairwise(cuts)]


@op("Pad")
def pad(
    g: Context, x: Value, pads: Value, value: Value | None = None, axes: Value | None = None, mode: str = "constant"
) -> Value:
    if axes is not None:
        return g.pad(x, pads, fixed_ints(axes, "list of axes"), value, mode)
    amounts = g.entries(pads)
    pairs = list(zip(amounts[: rank(x)], amounts[rank(x) :], strict=True))
    added = [(g.compute("Max", before, 0), g.compute("Max", after, 0)) for before, after in pairs]
    # A cut may reach into a constant that is added at the other end.
    if mode == "constant":
        return _cut(g, _extended(g, x, added, mode, g.like(x, 0 if value is None else value)), pairs)
    return _extended(g, _cut(g, x, pairs), added, mode, None)


def _cut(g: Context, x: Value, pairs: list[tuple[Size, Size]]) -> Value:
    for axis, pair in enumerate(pairs):
        if any(not isinstance(n, int) or n < 0 for n in pair):
            before, after = (g.compute("Min", n, 0) for n in pair)
            x = g.slice(x, axis, g.compute("Sub", 0, before), g.compute("Add", g.size(x, axis), after))
    return x


def _extended(g: Context, x: Value, pairs: list[tuple[Size, Size]], mode: str, fill: Value | None) -> Value:
    """MNN's own op is right for the planes of an image."""
    axes = [axis for axis, pair in enumerate(pairs) if known(pair) != [0, 0]]
    if axes and rank(x) == 4 and min(axes) > 1 and mode != "wrap":
        like = g.Pad(x, g.vector([pair[end] for end in (0, 1) for pair in pairs]))  # Only for its shape.
        operands = [g.vector([n for pair in pairs for n in pair]), *filter(None, [fill])]
        return g.emit("Padding", Table("Pad", mode=mode), x, *operands, like=like, layout="plain" if fill else "either")
    for axis in axes:
        size, (before, after) = g.size(x, axis), pairs[axis]
        if fill is not None:
            first, last = ([*g.sizes(x, 0, axis), n, *g.sizes(x, axis + 1)] for n in (before, after))
            x = g.Concat(g.full(first, fill, dtype_of(x)), x, g.full(last, fill, dtype_of(x)), axis=axis)
            continue
        places = g.Sub(g.arange(g.compute("Add", g.compute("Add", before, after), size)), g.vector(before))
        end = g.add(g.vector(size), -1)
        if mode == "reflect":
            places = g.Sub(end, g.Abs(g.Sub(end, g.Mod(places, g.Max(g.mul(end, 2), 1)))))
        x = g.Gather(x, g.Mod(places, g.vector(size)) if mode == "wrap" else g.Min(g.Max(places, 0), end), axis=axis)
    return x


@op("DepthToSpace", "SpaceToDepth")
def depth_and_space(g: Context, x: Value, blocksize: int, mode: str = "DCR") -> Value:
    return g.emit(g.source.op_type, Table("DepthSpace", block=blocksize, channels_first=int(mode == "CRD")), x)


@op("Trilu")
def triangle(g: Context, x: Value, k: Value | None = None, upper: int = 1) -> Value:
    kept = (g.GreaterOrEqual if upper else g.LessOrEqual)(g.diagonals(x), g.scalar(k or 0, T.INT64))
    return g.Where(kept, x, g.like(x, 0))


@op("EyeLike")
def eye(g: Context, x: Value, k: int = 0, dtype: int = 0) -> Value:
    return g.cast(g.Equal(g.diagonals(x), k), g.result.dtype)


@op("ReverseSequence")
def reverse_sequence(g: Context, x: Value, lengths: Value, batch_axis: int = 1, time_axis: int = 0) -> Value:
    steps = g.along(g.arange(g.size(x, time_axis)), time_axis, rank(x))
    ends = g.along(g.cast(lengths, T.INT64), batch_axis, rank(x))
    places = g.Where(g.Less(steps, ends), g.Sub(g.add(ends, -1), steps), steps)
    return g.GatherElements(x, g.Expand(places, g.shape(x)), axis=time_axis)
