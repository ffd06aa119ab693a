"""Resizing and sampling."""

from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.resampling import sample
from graphferry.graph.shorthand import Size, T, is_float, number, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.registry import Decline
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import Context

_GRIDS = ("align_corners", "half_pixel", "pytorch_half_pixel", "asymmetric")
_SUPPORTED = {"antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": "stretch"}


@op("Resize")
def resize(
    g: Context,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    mode: str = "nearest",
    **options: Any,
) -> Value:
    grid = options.get("coordinate_transformation_mode", "half_pixel")
    rounding = options.get("nearest_mode", "round_prefer_floor")
    for name, value in (_SUPPORTED | ({"cubic_coeff_a": -0.75} if mode == "cubic" else {})).items():
        if options.get(name, value) != value:
            raise Decline(f"MNN has no {name} of {options[name]}")
    if grid not in (*_GRIDS, "half_pixel_symmetric") or (mode != "nearest" and not is_float(x)):
        raise Decline(f"MNN has no {mode} resizing of {x.dtype} by {grid}")
    if (mode, grid) == ("nearest", "half_pixel_symmetric"):
        raise Decline(f"the ties of nearest resizing by {grid} are settled in float64, which MNN lacks")
    old, axes = g.sizes(x), [axis % rank(x) for axis in options.get("axes") or range(rank(x))]
    new, factors = list(old), list[Any]([1.0] * rank(x))
    for index, axis in enumerate(axes):
        if sizes is not None:
            new[axis] = g.entries(sizes)[index]
            same = g.result.shape is not None and g.result.shape[axis] == x.shape[axis]  # type: ignore[index]
            factors[axis] = 1.0 if same else g.Div(*(g.scalar(n, T.FLOAT) for n in (new[axis], old[axis])))
        elif number(factor := g.Gather(scales, index)) != 1:
            factors[axis] = factor
            [new[axis]] = g.entries(g.cast(g.Mul(g.cast(g.vector(old[axis]), T.FLOAT), factor), T.INT64))
    steps = [number(factor) for factor in factors]
    if rank(x) == 4 and is_float(x) and steps[:2] == [1, 1] and grid in _GRIDS:
        main, whole = None, all(n and n % 1 == 0 and n <= 256 for n in steps)
        if mode == "linear":
            main = Table("Interp", method="linear", grid=grid)
        elif mode == "nearest" and (grid, rounding) == ("asymmetric", "floor"):
            inexact = whole and any(int(n) & int(n) - 1 for n in steps)  # 1 / n may be rounded down.
            main = Table("Interp", method="round" if inexact else "nearest", grid="half_pixel" if inexact else grid)
        elif mode == "nearest" and whole and "half_pixel" in grid and rounding.startswith("round"):
            main = Table("Interp", method="round", grid="half_pixel")
        if main is not None and (sizes is not None or None not in steps):
            target = g.vector(new) if sizes is not None else g.stack([g.scalar(n, T.FLOAT) for n in factors])
            return g.emit("Interp", main, x, target, layout="packed")
    for axis in (axis for axis in axes if steps[axis] != 1):
        places = _places(g, grid, old[axis], new[axis], factors[axis])
        x = sample(g, x, axis, _rounded(g, places, rounding) if mode == "nearest" else places, mode)
    return x


def _places(g: Context, grid: str, old: Size, new: Size, factor: Value) -> Value:
    """Where each new element lies among the old."""
    steps, length, count = g.arange(new, T.FLOAT), g.scalar(old, T.FLOAT), g.scalar(new, T.FLOAT)
    if grid == "align_corners":
        return g.Div(g.Mul(steps, g.add(length, -1)), g.Max(g.add(count, -1), np.float32(1)))
    if grid == "asymmetric":
        return g.Div(steps, factor)
    places = g.add(g.Div(g.add(steps, 0.5), factor), -0.5)
    if grid == "half_pixel_symmetric":
        return g.Add(places, g.mul(g.Sub(length, g.Div(count, factor)), 0.5))
    return places if grid == "half_pixel" else g.Where(g.Greater(count, np.float32(1)), places, np.float32(0))


def _rounded(g: Context, places: Value, how: str) -> Value:
    if how.startswith("round"):
        return g.Ceil(g.add(places, -0.5)) if how == "round_prefer_floor" else g.add(places, 0.5)
    return g.Ceil(places) if how == "ceil" else places


@op("GridSample")
def grid_sample(
    g: Context, x: Value, grid: Value, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    if mode == "cubic" or rank(x) not in (4, 5) or not is_float(x):
        raise Decline("MNN samples floats on two or three axes, and has no cubic mode")
    if padding_mode == "reflection":  # MNN would clamp.
        period = g.Sub(shifted := g.add(grid, 1), g.mul(g.Floor(g.div(shifted, 4)), 4))
        grid, padding_mode = g.Sub(g.like(grid, 1), g.Abs(g.add(period, -2))), "border"
    if mode == "nearest":  # MNN rounds halves up, so each point is moved to the middle of its pixel.
        extent = g.cast(g.vector(g.sizes(x, 2)[::-1]), T.FLOAT)
        span = g.Max(g.add(extent, -align_corners), np.float32(1e-30))
        pixels = g.Round(g.mul(g.add(g.Mul(g.add(grid, 1), span), align_corners - 1), 0.5))
        grid = g.add(g.Div(g.add(g.mul(pixels, 2), 1 - align_corners), span), -1)
    main = Table("GridSample", nearest=int(mode == "nearest"), border=padding_mode, align_corners=bool(align_corners))
    return g.emit("GridSample", main, x, grid, layout="packed")


@op("RoiAlign")
def roi_align(g: Context, x: Value, boxes: Value, images: Value, mode: str = "avg", **options: Any) -> Value:
    if mode != "avg" or static_size(x, 1) is None:
        raise Decline("only the average, over a fixed number of channels, is supported")
    main = Table("Roi", width=options.get("output_width", 1), height=options.get("output_height", 1))
    main.scale, main.samples = options.get("spatial_scale", 1.0), options.get("sampling_ratio") or -1
    main.aligned = options.get("coordinate_transformation_mode", "half_pixel") == "half_pixel"
    return g.emit("ROIAlign", main, x, boxes, images, layout="packed")
