"""Reading and writing slices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import END, Context, Size, Sizes, dtype_of, known, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.creation import VALUE_LISTS
from graphferry.readers.paddle.ops.lists import is_list, slice_list
from graphferry.readers.paddle.program import T

_BOUNDS = "StartsTensor|StartsTensorList* EndsTensor|EndsTensorList*"


def _swap(g: Context, size: Size, old: int, new: int) -> Size:
    return (new if size == old else size) if isinstance(size, int) else g.Where(g.Equal(size, old), new, size)


def _cuts(
    g: Context, x: Value, axes: Sequence[int], starts: Sizes, ends: Sizes, steps: Sizes, dropped: Sequence[int]
) -> list[tuple[int, Size, Size, Size]]:
    """Each axis, start, end and step, as ONNX's Slice means them."""
    cuts = []
    for axis, start, end, step in zip(
        axes, g.entries(starts), g.entries(ends), g.entries(steps) or [1] * len(axes), strict=True
    ):
        if axis in dropped:
            end = _swap(g, end, 0, END)  # x[-1] is written as -1 to 0.
        elif not isinstance(step, int):
            end = g.Where(g.Less(step, 0), g.vector(_backward_end(g, x, axis, start, end)), g.vector(end))
        elif step < 0:
            end = _backward_end(g, x, axis, start, end)
        cuts.append((axis, start, end, step))
    return cuts


def _backward_end(g: Context, x: Value, axis: int, start: Size, end: Size) -> Size:
    first = g.compute("Mul", g.size(x, axis), -1)
    end = g.compute("Min", end, 2**31 - 2)  # ONNX Runtime reads the largest int32 as "to the far end".
    if g.version >= (3, 0):  # As in Python, a start before the first element gives nothing.
        early = not isinstance(start, int) or start < -1
        return g.Where(g.Less(g.vector(start), g.vector(first)), 0, g.vector(end)) if early else end
    # -1 stood for the place before the first element, which no other end could reach in a read.
    if g.op.type == "strided_slice" and not (isinstance(end, int) and end >= -1):
        return g.Where(g.Equal(g.vector(end), -1), -END, g.Max(g.vector(end), g.vector(first)))
    return _swap(g, end, -1, -END)


@op("slice", f"Input {_BOUNDS}")
def slice_(
    g: Context, x: Any, starts: Sizes = (), ends: Sizes = (), *, axes: Sequence[int], decrease_axis: Sequence[int] = ()
) -> Any:
    if is_list(x):
        return slice_list(g, x, starts, ends, one=g.op.outputs[0] not in g.scope.program.lists)
    return strided_slice(g, x, starts, ends, [1] * len(axes), axes=axes, decrease_axis=decrease_axis)


@op("strided_slice", f"Input {_BOUNDS} StridesTensor|StridesTensorList*")
def strided_slice(
    g: Context,
    x: Value,
    starts: Sizes = (),
    ends: Sizes = (),
    strides: Sizes = (),
    *,
    axes: Sequence[int],
    decrease_axis: Sequence[int] = (),
) -> Value:
    if not axes:
        return x
    stops = [end for _, _, end, _ in _cuts(g, x, axes, starts, ends, strides, decrease_axis)]
    y = g.Slice(x, g.vector(starts), g.vector(stops), g.vector(axes), g.vector(strides))
    return g.squeeze(y, *decrease_axis)


@op("crop crop_tensor", "X Shape|ShapeTensor* Offsets|OffsetsTensor*")
def crop(g: Context, x: Value, shape: Sizes, offsets: Sizes = ()) -> Value:
    starts = g.vector(g.entries(offsets) or [0] * rank(x))
    sizes = g.vector(shape)
    return g.Slice(x, starts, g.Where(g.Less(sizes, 0), END, g.Add(starts, sizes)))


@op("set_value set_value_", "Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor", **VALUE_LISTS)
def set_value(
    g: Context,
    x: Value,
    starts: Sizes = (),
    ends: Sizes = (),
    steps: Sizes = (),
    value: Value | None = None,
    *,
    axes: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    values: Sequence[Any] = (),
) -> Value:
    if value is None:
        value = g.constant(np.array(values).astype(dtype_of(x).numpy()).reshape(shape if len(values) > 1 else ()))
    cuts = _cuts(g, x, axes, starts, ends, steps, decrease_axes)
    regions = [x]
    for cut in cuts:
        regions.append(g.slice(regions[-1], *cut))

    # The value broadcasts against the slice as Python would index it: integers drop an axis, and None adds one.
    sizes = g.sizes(regions[-1])
    seen: list[Size | None] = [None if axis in decrease_axes else size for axis, size in enumerate(sizes)]
    for axis in reversed(none_axes):
        seen.insert(axis, 1)
    indexed = [size for size in seen if size is not None]
    y = g.cast(value, x.dtype)
    y = g.Expand(y, g.vector(sizes)) if y.shape == () else g.reshape(g.Expand(y, g.vector(indexed)), sizes)
    for region, cut in zip(regions[-2::-1], cuts[::-1], strict=True):
        y = _replace(g, region, y, *cut)
    return y


@op("set_value_with_tensor set_value_with_tensor_")
def set_value_with_tensor(
    g: Context,
    x: Value,
    value: Value,
    starts: Sizes,
    ends: Sizes,
    steps: Sizes,
    *,
    axes: Sequence[int],
    decrease_axes: Sequence[int] = (),
    none_axes: Sequence[int] = (),
) -> Value:
    return set_value(g, x, starts, ends, steps, value, axes=axes, decrease_axes=decrease_axes, none_axes=none_axes)


def _replace(g: Context, x: Value, part: Value, axis: int, start: Size, end: Size, step: Size) -> Value:
    if known(step) == 1:
        before = g.slice(x, axis, 0, start)
        after = g.slice(x, axis, g.compute("Add", g.size(before, axis), g.size(part, axis)))
        return g.concat([v for v in (before, part, after) if g.size(v, axis) != 0] or [x], axis)
    places = g.unsqueeze(g.slice(g.arange(g.size(x, axis), T.INT64), 0, start, end, step), 1)
    return g.move_axis(g.ScatterND(g.move_axis(x, axis, 0), places, g.move_axis(part, axis, 0)), 0, axis)
