"""Resizing and sampling."""

from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.resampling import sample
from graphferry.graph.shorthand import Size, T, is_float, known, rank, static_size
from graphferry.mnn_format.schema import STATIC, Table
from graphferry.readers.mnn.context import Context, op
from graphferry.registry import Decline


def _scaled(g: Context, size: Size, factor: Any) -> Size:
    if isinstance(size, int) and not isinstance(factor, Value):
        return int(np.float32(size) * np.float32(factor))
    return g.cast(g.mul(g.cast(g.vector(size), T.FLOAT), factor), T.INT64)


def _target(g: Context, p: Table, x: Value, given: Value | None) -> tuple[list[Size], list[Any] | None]:
    """The result's shape, and the factors if MNN samples by those and not by the ratio of the sizes."""
    sizes = g.sizes(x)
    if given is None:
        wanted, scales = [p.depth, p.height, p.width], [p.scale_z, p.scale_y, p.scale_x]
        chosen = slice(0 if rank(x) == 5 else 1, 2 if rank(x) == 3 else 3)
        scaled = [_scaled(g, size, scale) for size, scale in zip(sizes[2:], scales[chosen], strict=True)]
        return sizes[:2] + (wanted[chosen] if all(wanted[chosen]) else scaled), None
    if static_size(given, 0) != rank(x):
        return sizes[:2] + g.entries(g.cast(given, T.INT64)), None
    order = [0, rank(x) - 1, *range(1, rank(x) - 1)] if g.formats[0] == "NHWC" else list(range(rank(x)))
    if not is_float(given):
        entries = g.entries(given)
        return [entries[axis] for axis in order], None
    factors = [(known(given) or [None] * rank(x))[axis] or g.Gather(given, [axis]) for axis in order]
    return [_scaled(g, size, factor) for size, factor in zip(sizes, factors, strict=True)], factors


@op("Interp Interp3D", "Interp")
def interpolate(g: Context, p: Table, x: Value, given: Value | None = None) -> Value:
    x, grid = g.planar(x), p.grid
    if grid == "unset":
        centred = p.half_pixel and p.method != "nearest"
        grid = "half_pixel" if centred else "align_corners" if p.align_corners else "asymmetric"
    if isinstance(grid, int) or isinstance(p.method, int):
        raise Decline(f"its method ({p.method}, {grid}) is not supported")
    if g.scope.net.usage == STATIC:  # A static file holds the steps and offsets that MNN worked out.
        shape = g.scope.described[g.op.outputs[0]].blob.dims
        for axis, step, offset in ((2, p.scale_y, p.offset_y), (3, p.scale_x, p.offset_x)):
            x = _sampled(g, p.method, x, axis, g.add(g.mul(g.arange(shape[axis], T.FLOAT), step), offset))
        return x
    shape, factors = _target(g, p, x, given)
    steps = _whole_steps(g, p, x, shape, factors, given)
    options = {"coordinate_transformation_mode": grid}
    if p.method == "linear" and grid != "tf_half_pixel" and (steps or not factors):
        target = [np.array(steps, np.float32)] if steps else [None, g.vector(shape)]
        return g.restored(g.Resize(x, None, *target, mode="linear", **options))
    # Only a power of two has a reciprocal with no rounding error, which could pick another pixel.
    repeats = (p.method, grid) in (("nearest", "asymmetric"), ("round", "half_pixel"), ("round", "pytorch_half_pixel"))
    if repeats and steps and all(n in (1, 2, 4, 8, 16, 32) for n in steps):
        options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return g.restored(g.Resize(x, None, np.array(steps, np.float32), **options))
    for axis, (old, new) in enumerate(zip(g.sizes(x), shape, strict=True)):
        if axis > 1 or (isinstance(old, int) and isinstance(new, int) and old != new):
            x = _sampled(g, p.method, x, axis, _places(g, grid, old, new, factors and factors[axis]))
    return g.restored(x)


def _whole_steps(g: Context, p: Table, x: Value, shape: list[Size], factors: Any, given: Value | None) -> Any:
    """By how much each axis grows, if those are known to be whole numbers."""
    steps = known(factors) if factors else None
    if (old := known(g.sizes(x, 2))) and (new := known(shape[2:])) and not factors and min(old):
        steps = [1, 1, *np.divide(new, old).tolist()] if known(shape[1:2]) == known(g.sizes(x, 1, 2)) else None
    elif given is None and rank(x) == 4 and not (p.height and p.width):
        steps = [1, 1, p.scale_y, p.scale_x]
    return steps if steps and all(n > 0 and n % 1 == 0 for n in steps) else None


def _places(g: Context, grid: str, old: Size, new: Size, factor: Any) -> Value:
    """Where each new element lies among the old, with MNN's own roundings."""
    length, count = g.scalar(old, T.FLOAT), g.scalar(new, T.FLOAT)
    if grid == "align_corners":
        step = g.Div(g.add(length, -1), g.Max(g.add(count, -1), np.float32(1)))
    else:
        step = g.Div(length, count) if factor is None else g.Reciprocal(g.scalar(factor, T.FLOAT))
    places = g.Mul(g.arange(new, T.FLOAT), step)
    if grid.endswith("half_pixel"):
        places = g.Add(places, g.add(g.mul(step, 0.5), 0 if grid == "tf_half_pixel" else -0.5))
    return g.Where(g.Greater(count, np.float32(1)), places, np.float32(0)) if grid == "pytorch_half_pixel" else places


def _sampled(g: Context, method: str, x: Value, axis: int, places: Value) -> Value:
    if method == "round":
        return sample(g, x, axis, g.add(places, 0.499), "nearest")
    # MNN's cubic taps count from the place rounded towards zero, though its weights go by the floor.
    return sample(g, x, axis, places, method, places if method == "cubic" else None)


@op("Resize", "Resize")
def resize(g: Context, p: Table, x: Value) -> Value:
    return interpolate(g, Table("Interp", scale_x=p.scale_x, scale_y=p.scale_y, method="linear"), x)


@op("GridSample", "GridSample")
def grid_sample(g: Context, p: Table, x: Value, grid: Value) -> Value:
    if p.backward or isinstance(p.border, int):
        raise Decline("its backward and cube forms are not supported")
    border = "border" if p.border == "reflection" else p.border  # MNN's CPU kernel clamps for both.
    options = {"padding_mode": border, "align_corners": int(p.align_corners)}
    return g.restored(g.GridSample(g.planar(x), grid, mode="nearest" if p.nearest else "linear", **options))


@op("ROIAlign ROIPooling", "Roi")
def regions_of_interest(g: Context, p: Table, x: Value, boxes: Value, images: Value | None = None) -> Value:
    boxes = g.Flatten(boxes)
    if p.backward:
        raise Decline("its backward form is not supported")
    if g.op.type == "ROIPooling":
        return g.MaxRoiPool(x, boxes, pooled_shape=[p.height, p.width], spatial_scale=p.scale)
    if images is None:
        images, boxes = g.Gather(boxes, 0, axis=1), g.slice(boxes, 1, 1)
    return g.RoiAlign(
        x,
        boxes,
        g.vector(images),
        output_height=p.height,
        output_width=p.width,
        sampling_ratio=max(p.samples, 0),
        spatial_scale=p.scale,
        mode="max" if p.type == "MAX" else "avg",
        coordinate_transformation_mode="half_pixel" if p.aligned else "output_half_pixel",
    )
