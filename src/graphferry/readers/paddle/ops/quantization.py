"""Simulated quantisation, as PaddleSlim writes it.

It becomes plain arithmetic. ONNX's own ops scale differently, which moves values that lie near a rounding boundary,
and runtimes replace them by integer kernels.
"""

import math
from collections.abc import Sequence

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.pointwise import round_half_away
from graphferry.readers.paddle.program import T


def _along(g: Context, x: Value, scale: Value, axis: int) -> Value:
    """A scale is the largest magnitude, of the whole tensor if `axis` is negative."""
    return g.reshape(scale, [] if axis < 0 else [-1] + [1] * (rank(x) - 1 - axis))


def _quantize(g: Context, x: Value, scale: Value, low: int, high: int, round_type: int) -> Value:
    scale = g.cast(scale, x.dtype)
    inverse = g.Reciprocal(g.Where(g.LessOrEqual(scale, g.like(x, 1e-30)), g.add(scale, 1e-6), scale))
    if round_type == 0:
        return g.Clip(g.Round(g.Mul(x, g.mul(inverse, high))), g.like(x, low), g.like(x, high))
    return round_half_away(g, g.Mul(g.Min(g.Max(x, g.Neg(scale)), scale), g.mul(inverse, high)))


def _limits(g: Context, bits: int, low: int | None = None, high: int | None = None) -> tuple[int, int]:
    if high is None or low is None or g.version < (3, 0):
        return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return low, high


@op("quantize_linear", "X Scale ZeroPoint", "Y")
def quantize(
    g: Context,
    x: Value,
    scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    round_type: int = 0,
    only_observer: bool = False,
) -> Value:
    if only_observer:
        return x
    return _quantize(g, x, _along(g, x, scale, quant_axis), *_limits(g, bit_length, qmin, qmax), round_type)


@op("dequantize_linear", "X Scale ZeroPoint", "Y")
def dequantize(
    g: Context,
    x: Value,
    scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmin: int | None = None,
    qmax: int | None = None,
    only_observer: bool = False,
) -> Value:
    x = g.cast(x, scale.dtype)
    return (
        x if only_observer else g.div(g.Mul(x, _along(g, x, scale, quant_axis)), _limits(g, bit_length, qmin, qmax)[1])
    )


def _round_trip(g: Context, x: Value, scale: Value, bits: int, round_type: int) -> Value:
    low, high = _limits(g, bits)
    return g.div(g.Mul(_quantize(g, x, scale, low, high, round_type), g.cast(scale, x.dtype)), high)


@op("fake_quantize_dequantize_moving_average_abs_max", "X InScale")
def fake_with_stored_scale(g: Context, x: Value, scale: Value, *, bit_length: int = 8, round_type: int = 1) -> Value:
    return _round_trip(g, x, g.reshape(scale, []), bit_length, round_type)


@op("fake_quantize_abs_max", outputs="Out OutScale")
@op("fake_quantize_dequantize_abs_max fake_channel_wise_quantize_dequantize_abs_max", outputs="Out OutScale")
def fake_with_own_scale(
    g: Context, x: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> tuple[Value, Value]:
    axes = [axis for axis in range(rank(x)) if axis != quant_axis or "channel" not in g.op.type]
    scale = g.reduce("Max", g.Abs(x), axes, True) if axes else g.Abs(x)
    if "dequantize" in g.op.type:
        return _round_trip(g, x, scale, bit_length, round_type), g.reshape(scale, [-1])
    return _quantize(g, x, scale, *_limits(g, bit_length), round_type), g.reshape(scale, [-1])


@op("fake_quantize_moving_average_abs_max fake_quantize_range_abs_max", "X InScale", "Out OutScale")
def fake_quantize(
    g: Context, x: Value, scale: Value, *, bit_length: int = 8, round_type: int = 1
) -> tuple[Value, Value]:
    return _quantize(g, x, g.reshape(scale, []), *_limits(g, bit_length), round_type), scale


@op("fake_dequantize_max_abs", "X Scale")
def fake_dequantize(g: Context, x: Value, scale: Value, *, max_range: float) -> Value:
    return g.div(g.Mul(g.cast(x, T.FLOAT), g.reshape(scale, [])), max_range)


@op("fake_channel_wise_dequantize_max_abs", "X Scales*")
def fake_dequantize_channels(
    g: Context,
    x: Value,
    scales: list[Value],
    *,
    quant_bits: Sequence[int] = (8,),
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Value:
    """One scale is a weight's. Two are for a layer's result: its weight's, by channel, and its input's."""
    x = g.cast(x, scales[0].dtype)
    scale = _along(g, x, scales[0], quant_axis if len(scales) == 1 else x_num_col_dims)
    scale = scale if len(scales) == 1 else g.mul(scale, scales[1])
    return g.div(g.Mul(x, scale), math.prod(_limits(g, bits)[1] for bits in quant_bits[: len(scales)]))


op("moving_average_abs_max_scale")(lambda g, x: x)
