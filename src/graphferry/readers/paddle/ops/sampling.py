"""Ops that read an image at computed places."""

from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Sizes, dtype_of, fixed_ints, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.layout import repeat_interleave, stack
from graphferry.readers.paddle.ops.pointwise import round_half_away
from graphferry.readers.paddle.program import T


@op("grid_sample grid_sampler", "X Grid", "Output")
def grid_sample(
    g: Context,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = True,
) -> Value:
    # Paddle reflects before it rounds, and before 3.2 it rounded halves away from zero.
    if mode == "nearest" and (g.version < (3, 2) or padding_mode == "reflection"):
        sizes = g.cast(g.vector(g.sizes(x, 2)[::-1]), grid.dtype)
        span, margin = g.add(sizes, -align_corners), 0.5 * (not align_corners)
        places = g.Mul(g.add(grid, 1), g.mul(span, 0.5))
        if padding_mode == "reflection":
            places = g.Mod(g.Abs(places), period := g.Max(g.mul(span, 2), g.like(span, 1)), fmod=1)
            places, padding_mode = g.Min(places, g.Sub(period, places)), "border"
        places = g.add(places, -margin)
        if g.version < (3, 2) and rank(x) == 5 and padding_mode == "zeros":  # In a volume, bounds came before rounding.
            outside = g.Or(g.Less(places, g.like(grid, 0)), g.Greater(places, g.add(sizes, -1)))
            places = g.Where(outside, g.like(grid, -1), places)
        places = round_half_away(g, places) if g.version < (3, 2) else g.Round(places)
        grid, align_corners = g.add(g.Div(g.add(g.mul(places, 2), 1), sizes), -1), False
    mode = mode.replace("bilinear", "linear")
    return g.GridSample(x, grid, mode=mode, padding_mode=padding_mode, align_corners=int(align_corners))


@op("affine_grid", "Theta OutputShape", "Output")
def affine_grid(g: Context, theta: Value, output_shape: Sizes, *, align_corners: bool = True) -> Value:
    sizes, dtype = g.entries(output_shape)[2:], dtype_of(theta)
    columns = []
    for axis, size in enumerate(sizes):
        places = g.add(g.mul(g.arange(size, dtype), 2), 1 - align_corners)
        places = g.add(g.Div(places, g.Max(g.add(g.scalar(size, dtype), -align_corners), g.like(theta, 1))), -1)
        columns.append(g.Expand(g.unsqueeze(places, *range(1, len(sizes) - axis)), g.vector(sizes)))
    points = g.reshape(stack(g, [*columns[::-1], g.full(sizes, 1, dtype)], axis=-1), [-1, len(sizes) + 1])
    return g.reshape(g.MatMul(points, g.transpose(theta, [0, 2, 1])), [g.size(theta, 0), *sizes, len(sizes)])


def image_of_each(g: Context, counts: Value) -> Value:
    """[2, 0, 1] -> [0, 0, 2]."""
    return repeat_interleave(g, g.arange(g.size(counts, 0)), counts)


def _images(g: Context, x: Value, boxes: Value, counts: Value | None) -> tuple[Value, Value]:
    """The batch, and each box's image in it."""
    if counts is None:  # The boxes' images are told by LoD levels, so a batch of several must fail.
        return g.reshape(x, [1, *g.sizes(x, 1)]), g.full([g.size(boxes, 0)], 0, T.INT64)
    return x, image_of_each(g, counts)


@op("roi_align", "X ROIs RoisNum")
def roi_align(
    g: Context,
    x: Value,
    boxes: Value,
    counts: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    x, images = _images(g, x, boxes, counts)
    return g.RoiAlign(
        x,
        boxes,
        images,
        output_height=pooled_height,
        output_width=pooled_width,
        spatial_scale=spatial_scale,
        sampling_ratio=max(sampling_ratio, 0),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )


@op("roi_pool", "X ROIs RoisNum")
def roi_pool(
    g: Context,
    x: Value,
    boxes: Value,
    counts: Value | None = None,
    *,
    pooled_height: int = 1,
    pooled_width: int = 1,
    spatial_scale: float = 1.0,
) -> Value:
    x, images = _images(g, x, boxes, counts)
    rois = g.Concat(g.unsqueeze(g.cast(images, boxes.dtype), 1), boxes, axis=1)
    return g.MaxRoiPool(x, rois, pooled_shape=[pooled_height, pooled_width], spatial_scale=spatial_scale)


@op("deformable_conv deformable_conv_v1", "Input Offset Filter Mask", "Output")
def deformable_conv(
    g: Context,
    x: Value,
    offset: Value,
    weight: Value,
    mask: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    deformable_groups: int = 1,
    groups: int = 1,
) -> Value:
    """Samples every tap of every window, and then mixes the taps with a 1x1 convolution."""
    filters, per_group, *kernel = fixed_ints(g.sizes(weight), "kernel size")
    n, sizes, dtype = g.size(x, 0), g.sizes(offset, 2), dtype_of(x)
    taps, planes, depth = (
        kernel[0] * kernel[1],
        g.compute("Mul", n, deformable_groups),
        per_group * groups // deformable_groups,
    )
    offset = g.reshape(offset, [planes, taps, 2, *sizes])
    coordinates = []
    for axis, tap in enumerate(np.indices(kernel).reshape(2, taps, 1, 1)):
        starts = g.unsqueeze(g.mul(g.arange(sizes[axis], dtype), strides[axis]), 1 - axis)
        centres = g.Add(starts, g.constant(tap * dilations[axis] - paddings[axis] + 0.5, dtype))
        places = g.Add(g.Gather(offset, axis, axis=2), centres)
        coordinates.append(g.add(g.Div(g.mul(places, 2), g.scalar(g.size(x, 2 + axis), dtype)), -1))
    area = g.product(sizes)
    grid = g.reshape(stack(g, coordinates[::-1], axis=-1), [planes, taps, area, 2])
    sampled = g.GridSample(g.reshape(x, [planes, depth, *g.sizes(x, 2)]), grid)
    if mask is not None:
        sampled = g.Mul(sampled, g.reshape(mask, [planes, 1, taps, area]))
    columns = g.reshape(sampled, [n, per_group * groups * taps, *sizes])
    return g.Conv(columns, g.reshape(weight, [filters, per_group * taps, 1, 1]), group=groups)
