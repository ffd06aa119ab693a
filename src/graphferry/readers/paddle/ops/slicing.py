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
    stops = []
    for axis, end, step in zip(axes, g.entries(ends), g.entries(strides), strict=True):
        if axis in decrease_axis:
            end = _swap(g, end, 0, END)  # x[-1] is written as -1 to 0.
        elif g.version < (3, 0) and not (isinstance(step, int) and step > 0):
            # Going backwards, -1 stood for the place before the first element.
            backward = _swap(g, end, -1, -END)
            end = backward if isinstance(step, int) else g.Where(g.Less(step, 0), g.vector(backward), g.vector(end))
        stops.append(end)
    y = g.Slice(x, g.vector(starts), g.vector(stops), g.vector(axes), g.vector(strides))
    return g.squeeze(y, *decrease_axis)


@op("crop crop_tensor", "X Shape|ShapeTensor* Offsets|OffsetsTensor*")
def crop(g: Context, x: Value, shape: Sizes, offsets: Sizes = ()) -> Value:
    starts = g.vector(g.entries(offsets) or [0] * rank(x))
    sizes = g.vector(shape)
    return g.Slice(x, starts, g.Where(g.Less(sizes, 0), END, g.Add(starts, sizes)))


@op("set_value", "Input StartsTensorList* EndsTensorList* StepsTensorList* ValueTensor", **VALUE_LISTS)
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
    cuts = list(zip(axes, g.entries(starts), g.entries(ends), g.entries(steps) or [1] * len(axes), strict=True))
    cuts = [
        (axis, start, _swap(g, end, 0, END) if axis in decrease_axes else end, step) for axis, start, end, step in cuts
    ]
    regions = [x]
    for cut in cuts:
        regions.append(g.slice(regions[-1], *cut))

    # The value broadcasts against the slice as Python would index it: integers drop an axis, and None adds one.
    sizes = g.sizes(regions[-1])
    seen: list[Size | None] = [None if axis in decrease_axes else size for axis, size in enumerate(sizes)]
    for axis in none_axes:
        seen.insert(axis, 1)
    indexed = [size for size in seen if size is not None]
    y = g.cast(value, x.dtype)
    y = g.Expand(y, g.vector(sizes)) if y.shape == () else g.reshape(g.Expand(y, g.vector(indexed)), sizes)
    for region, cut in zip(regions[-2::-1], cuts[::-1], strict=True):
        y = _replace(g, region, y, *cut)
    return y


@op("set_value_with_tensor")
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
