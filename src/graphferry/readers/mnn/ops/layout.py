"""Constants, shapes, and ops that only move elements."""

import math
from itertools import pairwise

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import END, Size, T, dtype_of, fixed_int, fixed_ints, known, rank, static_size
from graphferry.mnn_format.codec import Damaged
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, computed_type, op
from graphferry.registry import Decline

_STORAGE = {"float16": "uint8", "bfloat16": "uint8", "float64": "float32", "bool": "int32"}


@op("Const TrainableParam", "Blob")
def blob(g: Context, p: Table) -> Value:
    g.format, dtype = p.format, computed_type(p.type)
    data = getattr(p, _STORAGE.get(p.type, p.type))
    if len(p.external) > 1:
        data = g.scope.pieces(g.op, p.external)[0].view(data.dtype)
    if p.type == "float16":
        data = data.view("<f2")
    elif p.type == "bfloat16":
        data = (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    elif p.type == "int64":
        data = (data if data.size else p.int32).clip(-(2**31), 2**31 - 1)
    size = math.prod(p.dims)
    if p.format == "NC4HW4" and len(p.dims) > 1 and (p.dims[1] > 4 or p.dims[1] % 4 or len(p.dims) > 2):
        batch, channels, area = p.dims[0], p.dims[1], math.prod(p.dims[2:])
        if data.size == batch * -(-channels // 4) * 4 * area:
            data = data.reshape(-1, batch, area, 4).transpose(1, 0, 3, 2).reshape(batch, -1, area)[:, :channels].ravel()
    if min(p.dims, default=0) < 0 or data.size < size:
        raise Damaged(f"constant {g.origin!r} has {data.size} values for the shape {p.dims}")
    return g.constant(data[:size].reshape(p.dims), dtype)


@op("Identity Dropout")
def identity(g: Context, p: Table, *xs: Value) -> list[Value]:
    g.format = g.formats
    return list(xs)


@op("ConvertTensor", "Convert")
def convert(g: Context, p: Table, x: Value) -> Value:
    """MNN goes by the format that the tensor really has, not by the one that the op names."""
    g.format = p.target
    if (g.formats[0] == "NHWC") == (p.target == "NHWC") or rank(x) < 3:
        return x
    return g.move_axis(x, 1, -1) if p.target == "NHWC" else g.planar(x)


@op("Shape", "Shape")
def shape(g: Context, p: Table, x: Value) -> Value:
    g.format = g.op.format
    sizes = g.shape(x)
    if (g.formats[0], g.format) == ("NC4HW4", "NHWC"):
        batch, channels, *area = g.sizes(x)
        sizes = g.vector([batch, *[*area, 1, 1][:2], channels])
    return g.slice(sizes, 0, p.start * p.has_start, p.end if p.has_end else END) if p.has_start or p.has_end else sizes


op("Rank")(lambda g, p, x: g.Size(g.Shape(x)) if x.shape is None else g.constant(rank(x)))
op("Size")(lambda g, p, x: g.Size(x))
op("ZerosLike ZeroGrad")(lambda g, p, x: g.full(g.shape(x), 0, dtype_of(x)))
op("Tile")(lambda g, p, x, repeats: g.Tile(x, g.vector(repeats)))
op("Pack", "Pack")(lambda g, p, *xs: g.concat([g.unsqueeze(x, p.axis) for x in xs], p.axis))
op("Reverse")(lambda g, p, x, axis: g.slice(x, fixed_int(axis, "axis"), -1, -END, -1))
op("Range")(lambda g, p, *bounds: g.Range(*(g.scalar(x, dtype_of(bounds[0])) for x in bounds)))


@op("Concat")
def concatenate(g: Context, p: Table, *xs: Value) -> Value:
    """MNN takes axes that an input lacks at its end to have size 1, and its converter relies on that."""
    count = len(xs[0].shape or ())
    return g.concat([x if x.shape is None else g.unsqueeze(x, *range(rank(x), count)) for x in xs], p.axis)


@op("Permute Transpose", "Permute")
def permute(g: Context, p: Table, x: Value, given: Value | None = None) -> Value:
    axes = p.order if given is None else fixed_ints(given, "order")
    order = [axis % rank(x) for axis in axes] or list(range(rank(x)))[::-1]
    if sorted(order) != list(range(rank(x))):
        raise Decline(f"{axes} is no order of {rank(x)} axes")
    return g.transpose(x, order)


@op("Fill")
def fill(g: Context, p: Table, sizes: Value, value: Value) -> Value:
    g.format = g.formats[1]
    return g.Expand(g.scalar(value, dtype_of(value)), g.vector(sizes))


@op("BroadcastTo")
def broadcast(g: Context, p: Table, x: Value, sizes: Value) -> Value:
    if p.axis:  # The shapes are aligned at their start.
        x = g.unsqueeze(x, *range(rank(x), len(g.entries(sizes))))
    return g.Expand(x, g.vector(sizes))


@op("LinSpace")
def evenly_spaced(g: Context, p: Table, start: Value, stop: Value, count: Value) -> Value:
    start, gaps = g.scalar(start, T.FLOAT), g.Max(g.add(g.scalar(count, T.FLOAT), -1), np.float32(1))
    return g.Add(start, g.Mul(g.arange(count, T.FLOAT), g.Div(g.Sub(g.scalar(stop, T.FLOAT), start), gaps)))


@op("Reshape", "Reshape")
def reshape(g: Context, p: Table, x: Value, sizes: Value | None = None) -> Value:
    literal_zero = sizes is not None and g.formats[1] == "NHWC"
    if (g.formats[0], p.format) != ("NC4HW4", "NHWC"):
        target = g.vector(p.dims if sizes is None else sizes)
        return g.Reshape(x, target, allowzero=1 if literal_zero and 0 in (known(target) or ()) else None)
    # The elements are taken in NHWC order. A stored target has its channels second, and one given as an input last.
    if sizes is None:
        dims = [n or g.size(x, axis) for axis, n in enumerate(p.dims)]
        target = g.vector([*dims[:1], *dims[2:], *dims[1:2]])
    else:
        target = g.vector(sizes)
    y = g.Reshape(g.move_axis(x, 1, -1) if rank(x) > 2 else x, target)
    return g.move_axis(y, -1, 1) if rank(y) > 2 else y


@op("Flatten", "Flatten")
def flatten(g: Context, p: Table, x: Value) -> Value:
    if p.end_axis == 0 or (last := p.end_axis % rank(x)) == 0:
        return g.Flatten(x, axis=p.axis)
    return g.reshape(x, [*g.sizes(x, 0, p.axis), -1, *g.sizes(x, last + 1)])


@op("Squeeze", "Squeeze")
def squeeze(g: Context, p: Table, x: Value, axes: Value | None = None) -> Value:
    chosen = p.axes or ([] if axes is None else fixed_ints(axes, "axes"))
    return g.squeeze(x, *chosen) if chosen else g.Squeeze(x)


@op("Unsqueeze", "Squeeze")
def unsqueeze(g: Context, p: Table, x: Value, axes: Value | None = None) -> Value:
    return g.unsqueeze(x, *p.axes or fixed_ints(axes, "axes"))


@op("ExpandDims", "ExpandDims")
def expand_dims(g: Context, p: Table, x: Value, axis: Value | None = None) -> Value:
    return g.unsqueeze(x, p.axis if axis is None else fixed_int(axis, "axis"))


@op("Unpack")
def unpack(g: Context, p: Table, x: Value) -> list[Value]:
    return [g.Gather(x, index, axis=p.axis) for index in range(len(g.op.outputs))]


@op("Slice", "Slice")
def split(g: Context, p: Table, x: Value, lengths: Value | None = None) -> list[Value]:
    """The points are cuts in files from Caffe. Elsewhere they are lengths, or one of them says how to split evenly."""
    count, total = len(g.op.outputs), g.size(x, p.axis)
    sizes: list[Size] = p.points if lengths is None else g.entries(lengths)
    if p.source == "CAFFE":
        return [g.slice(x, p.axis, start, end) for start, end in pairwise([0, *p.points, END])]
    if lengths is None and len(sizes) < 2:
        parts = sizes[0] if sizes and p.source == "TENSORFLOW" else count
        sizes = [sizes[0] if sizes and p.source == "TORCH" else g.compute("Div", total, parts)] * count
    cuts: list[Size] = [0]
    for index, size in enumerate(sizes[:count]):
        if isinstance(size, int) and size == -1:
            cuts.append(g.compute("Sub", total, sum(fixed_ints(sizes[index + 1 :], "length"))))
        else:
            cuts.append(g.compute("Add", cuts[-1], size))
    return [g.slice(x, p.axis, start, end) for start, end in pairwise(cuts)]


@op("SliceTf")
def window(g: Context, p: Table, x: Value, starts: Value, sizes: Value) -> Value:
    for axis, (start, size) in enumerate(zip(g.entries(starts), g.entries(sizes), strict=True)):
        if isinstance(size, int) and isinstance(start, int):
            if start or size not in (-1, static_size(x, axis)):
                x = g.slice(x, axis, start, END if size == -1 or start < 0 == start + size else start + size)
        else:  # Either may be negative.
            rest = g.slice(x, axis, start)
            x = g.slice(rest, axis, 0, _or_end(g, size))
    return x


def _or_end(g: Context, size: Size) -> Size:
    if isinstance(size, int):
        return END if size == -1 else size
    return g.Where(g.Equal(size, -1), END, size)


@op("StridedSlice", "StridedSlice")
def strided_slice(g: Context, p: Table, x: Value, starts: Value, ends: Value, *rest: Value | None) -> Value:
    if p.like_onnx:
        stops = known(ends)
        if len(rest) > 1 and stops is not None and (steps := known(rest[1])):
            # ONNX Runtime reads the largest end of a backward slice as 'all the way', and MNN as 'nothing'.
            ends = g.vector([min(end, 2**31 - 2) if step < 0 else end for end, step in zip(stops, steps, strict=True)])
        return g.Slice(x, *(None if part is None else g.vector(part) for part in (starts, ends, *rest)))
    if len(rest) > 1:  # An assignment to the slice.
        places = g.Reshape(g.arange(g.product(g.sizes(x))), g.shape(x))
        chosen = strided_slice(g, p, places, starts, ends, rest[0])
        updates = g.reshape(g.Expand(rest[1], g.shape(chosen)), [-1])
        return g.Reshape(g.ScatterElements(g.reshape(x, [-1]), g.reshape(chosen, [-1]), updates), g.shape(x))
    begins, finishes = g.entries(starts), g.entries(ends)
    strides = fixed_ints(rest[0], "step") if rest else [1] * len(begins)
    axis = 0
    for i, (start, end, step) in enumerate(zip(begins, finishes, strides, strict=True)):
        if p.ellipsis_mask >> i & 1:
            axis = rank(x) - sum(not p.new_axis_mask >> later & 1 for later in range(i + 1, len(begins)))
        elif p.new_axis_mask >> i & 1:
            x, axis = g.unsqueeze(x, axis), axis + 1
        elif p.shrink_mask >> i & 1:
            x = g.Gather(x, g.scalar(0 if p.begin_mask >> i & 1 else start, T.INT64), axis=axis)
        else:
            start = (0 if step > 0 else -1) if p.begin_mask >> i & 1 else start
            end = (END if step > 0 else -END) if p.end_mask >> i & 1 else end
            x, axis = g.slice(x, axis, start, end, step), axis + 1
    return x


@op("Crop", "Crop")
def crop(g: Context, p: Table, x: Value, like: Value) -> Value:
    for index, axis in enumerate(range(p.axis % rank(x), rank(x))):
        start = p.offsets[index if len(p.offsets) > 1 else 0] if p.offsets else 0
        x = g.slice(x, axis, start, g.compute("Add", g.size(like, axis), start))
    return x


@op("Padding", "Pad")
def pad(g: Context, p: Table, x: Value, amounts: Value, value: Value | None = None) -> Value:
    pairs = g.vector(amounts) if known(amounts) is not None else g.reshape(g.cast(amounts, T.INT64), [-1])
    if p.mode == "symmetric":
        entries = g.entries(pairs)
        for axis, (before, after) in enumerate(zip(entries[::2], entries[1::2], strict=True)):
            head, tail = g.slice(x, axis, 0, before), g.slice(x, axis, g.compute("Sub", g.size(x, axis), after))
            x = g.concat([g.slice(head, axis, -1, -END, -1), x, g.slice(tail, axis, -1, -END, -1)], axis)
        return x
    order = np.arange(2 * rank(x)).reshape(-1, 2).T.ravel()
    filler = None if value is None or p.mode != "constant" else g.scalar(value, dtype_of(x))
    return g.Pad(x, g.vector(g.Gather(pairs, order)), filler, mode=p.mode)


@op("DepthToSpace SpaceToDepth", "DepthSpace")
def depth_and_space(g: Context, p: Table, x: Value) -> Value:
    if g.op.type == "DepthToSpace":
        return g.restored(g.DepthToSpace(g.planar(x), blocksize=p.block, mode="CRD" if p.channels_first else "DCR"))
    y = g.SpaceToDepth(g.planar(x), blocksize=p.block)
    if p.channels_first:
        order = g.transpose(g.reshape(g.arange(g.size(y, 1)), [p.block**2, -1]), [1, 0])
        y = g.Gather(y, g.reshape(order, [-1]), axis=1)
    return g.restored(y)


@op("SpaceToBatchND BatchToSpaceND", "SpaceBatch")
def space_and_batch(g: Context, p: Table, x: Value, block: Value | None = None, amounts: Value | None = None) -> Value:
    steps = p.block.int32.tolist() if block is None else fixed_ints(block, "block")
    edges = p.padding.int32.tolist() if amounts is None else g.entries(amounts)
    x, count = g.planar(x), len(steps)
    for axis in reversed(range(count)) if g.op.type == "SpaceToBatchND" else ():
        x = g.pad(x, edges[2 * axis : 2 * axis + 2], [axis + 2])
        x = g.concat([g.slice(x, axis + 2, start, END, steps[axis]) for start in range(_few(steps[axis]))], 0)
    for axis in range(count) if g.op.type == "BatchToSpaceND" else ():
        batch, *sizes = g.sizes(x)
        batch = g.compute("Div", batch, steps[axis])
        x = g.move_axis(g.reshape(x, [steps[axis], batch, *sizes]), 0, axis + 3)
        sizes[axis + 1] = g.compute("Mul", sizes[axis + 1], steps[axis])
        end = g.compute("Sub", sizes[axis + 1], edges[2 * axis + 1])
        x = g.slice(g.reshape(x, [batch, *sizes]), axis + 2, edges[2 * axis], end)
    return g.restored(x)


def _few(count: int) -> int:
    if not 0 < count <= 1024:
        raise Decline(f"its block size is {count}")
    return count


@op("ReverseSequence", "ReverseSequence")
def reverse_sequence(g: Context, p: Table, x: Value, lengths: Value) -> Value:
    leading = [p.batch_axis % rank(x), p.time_axis % rank(x)]
    order = leading + [axis for axis in range(rank(x)) if axis not in leading]
    y = g.ReverseSequence(g.transpose(x, order), g.vector(lengths), batch_axis=0, time_axis=1)
    return g.transpose(y, np.argsort(order).tolist())
