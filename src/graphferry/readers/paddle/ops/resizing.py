"""Interpolation."""

from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.resampling import sample
from graphferry.readers.paddle.context import Context, Size, Sizes, is_float, known
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

_KINDS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")


@op(" ".join(f"{kind}_interp {kind}_interp_v2" for kind in _KINDS) + " legacy_interp", "X OutSize SizeTensor* Scale")
def interpolate(
    g: Context,
    x: Value,
    out_size: Value | None = None,
    size_tensor: Sizes = (),
    scale: Any = (),
    *,
    interp_method: str = "bilinear",
    out_d: int = -1,
    out_h: int = -1,
    out_w: int = -1,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Value:
    x = g.channels_first(x, data_format)
    lengths = g.sizes(x, 2)
    sizes = g.entries(size_tensor) or g.entries(() if out_size is None else out_size)
    factors = [] if sizes else _factors(g, scale, len(lengths))
    if not sizes:
        scaled = [_scaled(g, length, factor) for length, factor in zip(lengths, factors, strict=False)]
        sizes = scaled or g.entries([out_d, out_h, out_w][-len(lengths) :])
    whole = (fixed := known(factors)) and all(factor % 1 == 0 for factor in fixed)
    if (g.op.type == "legacy_interp" or align_corners) and not whole:
        factors = []  # These sample by the ratio of the sizes, not by the factor asked for.
    if all(a == b for a, b in zip(sizes, lengths, strict=True)):
        return g.channels_back(x, data_format)

    if interp_method != "nearest" and not is_float(x):
        raise Decline("it interpolates integers, where the order of rounding decides the result; cast them first")
    centred = not align_corners and interp_method != "nearest" and (align_mode == 0 or interp_method == "bicubic")
    # An axis resized to 1 takes its first element, except in two kernels of Paddle 3.3.
    lone_centred = centred and g.version >= (3, 3) and interp_method in ("linear", "trilinear")
    if interp_method == "nearest" and x.dtype != T.DOUBLE:
        steps = known(factors) or (known(sizes) and known(lengths) and np.divide(known(sizes), known(lengths)).tolist())
        # Paddle multiplies by 1/step in float32, which for some steps falls just short of a whole number.
        if steps and not align_corners and all(n % 1 == 0 and float(np.float32(1 / n)) * n >= 1 for n in steps):
            options = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
            return g.channels_back(g.Resize(x, None, g.constant([1, 1, *steps], T.FLOAT), **options), data_format)
    elif interp_method != "bicubic" and x.dtype in (T.FLOAT, T.FLOAT16) and (whole or not factors):
        grid = "align_corners" if align_corners else "asymmetric"
        if centred:
            grid = "half_pixel" if lone_centred else "pytorch_half_pixel"
        target = [g.constant([1, 1, *fixed], T.FLOAT)] if whole else [None, g.vector(g.sizes(x, 0, 2) + sizes)]
        return g.channels_back(
            g.Resize(x, None, *target, mode="linear", coordinate_transformation_mode=grid), data_format
        )

    # Where no size changes, Paddle copies, whatever the factors.
    same = reduce(g.And, (g.Equal(g.vector(a), g.vector(b)) for a, b in zip(sizes, lengths, strict=True)))
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        ratio = _ratio(g, length, size, factors[axis] if factors else None, align_corners)
        ratio = ratio if lone_centred else g.Where(g.Greater(g.vector(size), 1), ratio, np.float32(0))
        ratio, places = g.Where(same, np.float32(1), ratio), g.arange(size, T.FLOAT)
        places = g.add(g.Mul(g.add(places, 0.5), ratio), -0.5) if centred else g.Mul(places, ratio)
        x = sample(g, x, 2 + axis, g.add(places, 0.5 * (interp_method == "nearest" and align_corners)), interp_method)
    return g.channels_back(x, data_format)


def _factors(g: Context, scale: Any, count: int) -> list[Any]:
    if (fixed := known(scale)) is None:
        vector = g.Expand(g.cast(g.reshape(scale, [-1]), T.FLOAT), [count])
        return [g.Gather(vector, [axis]) for axis in range(count)]
    factors = np.ravel(fixed).tolist()
    return np.broadcast_to(factors, count).tolist() if factors and min(factors) > 0 else []


def _scaled(g: Context, length: Size, factor: Any) -> Size:
    if isinstance(length, int) and not isinstance(factor, Value):
        return int(np.float32(length) * np.float32(factor))
    return g.cast(g.mul(g.cast(g.vector(length), T.FLOAT), factor), T.INT64)


def _ratio(g: Context, length: Size, size: Size, factor: Any, align_corners: bool) -> Value:
    """The distance in the input between neighbours in the output."""
    old, new = (g.add(g.scalar(n, T.FLOAT), -align_corners) for n in (length, size))
    return g.Div(old, new) if factor is None or align_corners else g.Reciprocal(g.scalar(factor, T.FLOAT))
