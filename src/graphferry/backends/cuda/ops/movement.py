"""Ops that only move or make elements. Nearly all become index arithmetic."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.registry import op
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div, maximum, minimum, opened, product
from graphferry.backends.cuda.symbolic.scalars import INT64, Scalar, below, masked
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor, replaced
from graphferry.errors import InputError
from graphferry.graph import DOMAIN

UNBOUNDED = 2**31 - 1  # exporters write this, or more, for "to the end"


def axis_of(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} doesn't exist in a tensor of rank {rank}")
    return axis % rank


@op("Identity", host=True)
def identity(lower: Lowering, x: Tensor) -> Tensor:
    return x


@op(f"{DOMAIN}.Require", sizes=(1,))
def require(lower: Lowering, x: Tensor, holds: Tensor) -> Tensor:
    if not lower.fixed(holds)[0]:
        raise InputError("the inputs' sizes break this condition")
    return x


@op("Shape")
def shape_of(lower: Lowering, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = [Tensor.filled((1,), scalars.index(size)) for size in x.shape[start:end]]
    return joined(lower, sizes, 0) if sizes else Tensor.constant(np.zeros(0, INT64))


@op("Size")
def size_of(lower: Lowering, x: Tensor) -> Tensor:
    return Tensor.filled((), scalars.index(x.size))


@op("Reshape", sizes=(1,), host=True)
def reshape(lower: Lowering, x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    wanted, sizes = lower.numbers(target), lower.sizes
    shape = [
        x.shape[axis] if not allowzero and axis < x.rank and sizes.equal(size, 0) else size
        for axis, size in enumerate(wanted)
    ]
    free = [axis for axis, size in enumerate(shape) if sizes.equal(size, -1)]
    if len(free) == 1 and (known := product(lower.shape(replaced(shape, free[0])))) != 0:
        shape[free[0]] = x.size // known
    if any(sizes.now(size) < 0 for size in shape) or not sizes.equal(product(lower.shape(shape)), x.size):
        raise InputError(f"a tensor of shape {lower.show(x.shape)} can't be reshaped to {lower.show(wanted)}")
    return x.reshape(lower.shape(shape))


@op("Flatten", host=True)
def flatten(lower: Lowering, x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@op("Squeeze", sizes=(1,), host=True)
def squeeze(lower: Lowering, x: Tensor, axes: Tensor | None = None) -> Tensor:
    dropped = [axis_of(axis, x.rank) for axis in lower.fixed(axes)]
    dropped = dropped or [a for a, size in enumerate(x.shape) if size != 0 and not lower.sizes.at_least(size, 2)]
    lower.require([x.shape[axis] for axis in dropped], [1] * len(dropped), "squeezed sizes")
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    return x.view([x.shape[a] for a in kept], lambda i: [i[kept.index(a)] if a in kept else 0 for a in range(x.rank)])


@op("Unsqueeze", sizes=(1,), host=True)
def unsqueeze(lower: Lowering, x: Tensor, axes: Tensor) -> Tensor:
    added = lower.fixed(axes)
    shape = list(x.shape)
    for axis in sorted(axis_of(axis, x.rank + len(added)) for axis in added):
        shape.insert(axis, 1)
    return x.reshape(shape)


@op("Transpose", host=True)
def transpose(lower: Lowering, x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(list(range(x.rank))[::-1] if perm is None else list(perm))


@op("Expand", sizes=(1,), host=True)
def expand(lower: Lowering, x: Tensor, target: Tensor) -> Tensor:
    return lower.broadcast(x, lower.joint_shape(x.shape, lower.shape(lower.numbers(target))))


@op("Tile", sizes=(1,), host=True)
def tile(lower: Lowering, x: Tensor, repeats: Tensor) -> Tensor:
    shape = lower.shape([size * count for size, count in zip(x.shape, lower.numbers(repeats), strict=True)])
    return x.view(shape, lambda index: [i % size for i, size in zip(index, x.shape, strict=True)])


def sliced(lower: Lowering, x: Tensor, axis: int, start: Int, length: Int, step: int = 1) -> Tensor:
    shape = replaced(x.shape, axis, *lower.shape([length]))
    return x.view(shape, lambda index: replaced(index, axis, start + index[axis] * step))


@op("Slice", sizes=(1, 2, 3, 4), host=True)
def slice_(
    lower: Lowering, x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Tensor:
    def clamped(position: Int, size: Int, low: Int, high: Int) -> Int:
        if isinstance(position, int) and abs(position) >= UNBOUNDED and not lower.sizes.at_least(size, UNBOUNDED):
            return high if position > 0 else low
        return minimum(maximum(position if lower.sizes.at_least(position, 0) else position + size, low), high)

    firsts, lasts = lower.numbers(starts), lower.numbers(ends)
    chosen = lower.fixed(axes) or range(len(firsts))
    for axis, first, last, step in zip(chosen, firsts, lasts, lower.fixed(steps) or [1] * len(firsts), strict=True):
        size = opened(x.shape[axis_of(axis, x.rank)])
        if step == 0:
            raise InputError("a slice's step can't be 0")
        if step > 0:
            first, last = clamped(first, size, 0, size), clamped(last, size, 0, size)
        else:
            first, last = clamped(first, size, 0, size - 1), clamped(last, size, -1, size - 1)
        length = ceil_div((last - first) * (1 if step > 0 else -1), abs(step))
        x = sliced(lower, x, axis % x.rank, first, length if lower.sizes.at_least(length, 1) else 0, step)
    return x


@op("Split", sizes=(1,), host=True)
def split(
    lower: Lowering, x: Tensor, lengths: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0
) -> list[Tensor]:
    axis = axis_of(axis, x.rank)
    size = opened(x.shape[axis])
    if lengths is None:
        each = ceil_div(size, lower.outputs)
        parts = [each] * (lower.outputs - 1) + [size - each * (lower.outputs - 1)]
    else:
        parts = lower.numbers(lengths)
    lower.require([sum(parts)], [size], "the split's total and the axis")
    return [sliced(lower, x, axis, sum(parts[:n]), part) for n, part in enumerate(parts)]


def _shifted(axis: int, by: Int) -> Any:
    return lambda index: replaced(index, axis, index[axis] + by)


def joined(lower: Lowering, parts: Sequence[Tensor], axis: int) -> Tensor:
    """A lazy concatenation: each element picks its part."""
    ends = list(itertools.accumulate(opened(part.shape[axis]) for part in parts))

    def at(index: Index) -> Scalar:
        value = None
        for part, start, end in reversed(list(zip(parts, [0, *ends], ends, strict=False))):
            tests = [below(-1, index[axis] - start), below(index[axis], end)]
            if all(test.number != 0 for test in tests):
                value = masked(part.at(_shifted(axis, -start)(index)), tests, 0 if value is None else value)
        return scalars.const(0, parts[0].dtype) if value is None else value

    return Tensor(replaced(parts[0].shape, axis, *lower.shape(ends[-1:])), parts[0].dtype, at)


@op("Concat", host=True)
def concat(lower: Lowering, *parts: Tensor, axis: int) -> Tensor:
    axis = axis_of(axis, parts[0].rank)
    parts = tuple(part for part in parts if part.size != 0) or parts
    for part in parts[1:]:
        lower.require(replaced(part.shape, axis), replaced(parts[0].shape, axis), "the other sizes")
    lazy = joined(lower, parts, axis)
    if len(parts) == 1 or (not any(lower.is_fresh(part) for part in parts) and len(parts) <= 8) or lower.on_host:
        return lazy
    # A dense block joins ever longer lists of the same parts. They share a buffer, in which each part is stored once.
    known = next((n for n in range(len(parts) - 1, 0, -1) if (axis, parts[:n]) in lower.open_joins), 0)
    buffer = lower.open_joins.pop((axis, parts[:known]), None)
    if buffer is None or not lower.sizes.at_least(buffer.shape[axis], lazy.shape[axis]):
        size = lazy.shape[axis]
        shape = replaced(lazy.shape, axis, max(size, lower.grows_to) if isinstance(size, int) else size)
        order = lower.order(max(parts, key=lambda p: lower.sizes.now(p.size)))
        known, buffer = 0, lower.buffer(shape, lazy.dtype, order)
    # Each part is a store of its own, which fusion hands to the kernel that computes the part.
    starts = list(itertools.accumulate((opened(part.shape[axis]) for part in parts), initial=0))
    for part, start in zip(parts[known:], starts[known:], strict=False):
        lower.copy(part, buffer, _shifted(axis, start))
    result = Tensor(lazy.shape, lazy.dtype, buffer.load)
    lower.open_joins = {key: other for key, other in lower.open_joins.items() if other is not buffer}
    if buffer.shape != lazy.shape:
        lower.open_joins[axis, parts] = lower.open_joins[axis, (result,)] = buffer
    elif len(parts) == 2 and axis == 1 and not known:
        lower.halves[result] = parts
    return result


@op("Pad", sizes=(1, 3))
def pad(
    lower: Lowering,
    x: Tensor,
    pads: Tensor,
    fill: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    amounts = lower.numbers(pads)
    chosen = [axis_of(axis, x.rank) for axis in lower.fixed(axes)] or range(x.rank)
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :], strict=False):
        if mode == "constant":  # It may cut off more than there is, and then cuts into the other side's padding.
            x = x if before == 0 and after == 0 else _extended(lower, x, axis, before, after, mode, fill)
            continue
        front, back = maximum(-before, 0), maximum(-after, 0)
        if front != 0 or back != 0:
            x = sliced(lower, x, axis, front, opened(x.shape[axis]) - front - back)
        if before + front != 0 or after + back != 0:
            x = _extended(lower, x, axis, before + front, after + back, mode, fill)
    return x


def _extended(lower: Lowering, x: Tensor, axis: int, before: Int, after: Int, mode: str, fill: Tensor | None) -> Tensor:
    size = x.shape[axis]
    shape = replaced(x.shape, axis, *lower.shape([opened(size) + before + after]))
    if mode == "constant":
        value = 0 if fill is None or fill.size == 0 else fill.reshape(()).at(())
        return Tensor(shape, x.dtype, lambda index: x.padded(_shifted(axis, -before)(index), value, [axis]))
    if size == 0:
        raise InputError(f"an empty axis can't be padded in {mode} mode")

    def source(position: Int) -> Int:
        if mode == "wrap":
            return position % size
        if mode == "edge" or not lower.sizes.at_least(size, 2):
            return maximum(minimum(position, size - 1), 0)
        return minimum(position % period, period - position % period)

    period = lower.sizes.extent(2 * opened(size) - 2) if mode == "reflect" else 1
    source(0)  # Guards are made now, not when a kernel first asks.
    return x.view(shape, lambda index: replaced(index, axis, source(index[axis] - before)))


@op("DepthToSpace")
def depth_to_space(lower: Lowering, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    (batch, channels, height, width), b = x.shape, blocksize
    (depth,) = lower.shape([channels // (b * b)])
    lower.require([depth * b * b], [channels], "channel counts")
    parts, order = ((b, b, depth), [0, 3, 4, 1, 5, 2]) if mode == "DCR" else ((depth, b, b), [0, 1, 4, 2, 5, 3])
    return x.reshape((batch, *parts, height, width)).permute(order).reshape((batch, depth, height * b, width * b))


@op("SpaceToDepth")
def space_to_depth(lower: Lowering, x: Tensor, *, blocksize: int) -> Tensor:
    (batch, channels, *plane), b = x.shape, blocksize
    height, width = lower.shape([size // b for size in plane])
    lower.require([height * b, width * b], plane, "whole blocks")
    blocks = x.reshape((batch, channels, height, b, width, b)).permute([0, 3, 5, 1, 2, 4])
    return blocks.reshape((batch, channels * b * b, height, width))


@op("Trilu", sizes=(1,))
def trilu(lower: Lowering, x: Tensor, diagonal: Tensor | None = None, *, upper: int = 1) -> Tensor:
    k = 0 if diagonal is None else lower.numbers(diagonal)[0]
    sign = 1 if upper else -1
    return Tensor(x.shape, x.dtype, lambda i: masked(x.at(i), [below(-1, (i[-1] - i[-2] - k) * sign)]))


@op("ConstantOfShape", sizes=(0,), host=True)
def constant_of_shape(lower: Lowering, shape: Tensor, *, value: ir.TensorProtocol | None = None) -> Tensor:
    fill = np.zeros(1, np.float32) if value is None else value.numpy()
    return Tensor.filled(lower.shape(lower.numbers(shape)), scalars.const(fill.item(), fill.dtype))


@op("EyeLike")
def eye_like(lower: Lowering, x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    one = scalars.const(1, x.dtype if dtype is None else ir.DataType(dtype).numpy())
    return Tensor(x.shape, one.dtype, lambda index: masked(one, scalars.inside(index[1] - index[0] - k, 1)))


@op("Range", sizes=(0, 1, 2), host=True)
def range_(lower: Lowering, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    first, last, step = (tensor.reshape(()).at(()) for tensor in (start, limit, delta))
    if lower.sizes.on_host(step) == 0:
        raise InputError("a range's step can't be 0")
    if start.dtype.kind == "f":
        wide = np.dtype(np.float64)  # as ONNX Runtime counts
        count = lower.sizes.on_host(scalars.call("ceil", (last - first).to(wide) / step.to(wide)).to(INT64))
        shape = lower.shape([count if lower.sizes.at_least(count, 1) else 0])
        return Tensor(shape, start.dtype, lambda index: first + scalars.index(index[0], start.dtype) * step)
    origin, stride = lower.sizes.on_host(first), lower.sizes.fixed(lower.sizes.on_host(step))
    count = ceil_div((lower.sizes.on_host(last) - origin) * (1 if stride > 0 else -1), abs(stride))
    shape = lower.shape([count if lower.sizes.at_least(count, 1) else 0])
    if integers.lowest(origin) >= 0 and stride == 1 and not lower.sizes.at_least(origin, 1 << 30):
        return Tensor(shape, start.dtype, lambda index: scalars.index(origin + index[0], start.dtype))
    return Tensor(shape, start.dtype, lambda index: first + scalars.index(index[0], start.dtype) * stride)
