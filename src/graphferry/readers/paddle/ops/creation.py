"""Ops that make a tensor: constants, ranges, shapes and random numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Scalar, Size, Sizes, dtype_of, fixed_int, number, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T

_SHAPE = "ShapeTensor|ShapeTensorList*"
# Where each version of the legacy format keeps a list of constants.
VALUE_LISTS = {f"{kind}_values": "values" for kind in ("bool", "fp16", "fp32", "fp64", "int32", "int64")}


def _exact(value: Scalar, text: str) -> Scalar:
    """The legacy format's `value` is a float32, and its `str_value` the number that Paddle reads, as a float64."""
    if isinstance(value, Value) or not text:
        return value
    return float({"True": "1", "False": "0"}.get(text, text))


@op("full_with_tensor fill_constant full", f"ValueTensor {_SHAPE}")
def full(g: Context, value: Scalar = 0, shape: Sizes = (), *, dtype: T = T.FLOAT, str_value: str = "") -> Value:
    return g.full(shape, _exact(value, str_value), dtype)


op("full_")(lambda g, output, *, shape, value, dtype: g.full(shape, value, dtype))
op("empty", _SHAPE)(lambda g, shape=(), *, dtype=T.FLOAT: g.full(shape, 0, dtype))
op("full_int_array")(lambda g, *, value, dtype: g.constant(value, dtype))


@op("full_like fill_any_like fill_zeros_like empty_like fill fill_any")
def full_like(g: Context, x: Value, value: Scalar = 0, *, dtype: T | None = None) -> Value:
    return g.full(g.shape(x), value, dtype or dtype_of(x))


def _batch_shape(g: Context, x: Value, shape: Sequence[int], source: int, target: int) -> list[Size]:
    return [g.size(x, source) if axis == target else size for axis, size in enumerate(shape)]


@op("full_batch_size_like fill_constant_batch_size_like", "Input")
def full_batch_size_like(
    g: Context,
    x: Value,
    *,
    shape: Sequence[int],
    value: float = 0.0,
    str_value: str = "",
    dtype: T = T.FLOAT,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    return g.full(_batch_shape(g, x, shape, input_dim_idx, output_dim_idx), _exact(value, str_value), dtype)


@op("assign_value", "", **VALUE_LISTS)
def assign_value(g: Context, *, shape: Sequence[int], dtype: T, values: Sequence[Any] = ()) -> Value:
    return g.constant(np.array(values).astype(dtype.numpy()).reshape(shape))


op("shape", "Input")(lambda g, x: g.cast(g.shape(x), T.INT32))
op("shape64", "Input")(lambda g, x: g.shape(x))
op("numel size", "Input")(lambda g, x: g.Size(x))
op("is_empty")(lambda g, x: g.Equal(g.Size(x), 0))


@op("arange range range_v2", "Start End Step")
def arange(g: Context, start: Value, end: Value, step: Value, *, dtype: T | None = None) -> Value:
    dtype = dtype or dtype_of(start)
    if dtype.is_integer():
        return g.cast(g.Range(*(g.scalar(x, T.INT64) for x in (start, end, step))), dtype)
    # ONNX Runtime counts in float64, where 0.3f / 0.1f is more than 3.
    start, end, step = (g.scalar(x, T.DOUBLE if dtype == T.DOUBLE else T.FLOAT) for x in (start, end, step))
    count = g.cast(g.Ceil(g.Div(g.Sub(end, start), step)), T.INT64)
    return g.cast(g.add(g.mul(g.arange(count, dtype_of(step)), step), start), dtype)


@op("linspace", "Start Stop Num")
def linspace(g: Context, start: Value, stop: Value, count: Value, *, dtype: T = T.FLOAT) -> Value:
    work = T.FLOAT if dtype in (T.FLOAT, T.FLOAT16) else T.DOUBLE  # GPU backends take no float64.
    first, last = (g.cast(g.scalar(x, dtype), work) for x in (start, stop))
    [size] = g.entries(count)
    index, steps = g.arange(size, work), g.add(g.scalar(size, work), -1)
    span, parts = g.Sub(last, first), g.Max(steps, one := g.like(steps, 1))
    # Each half counts from its own end, which decides how integers round.
    early = g.Less(index, g.Max(g.Floor(g.mul(g.add(steps, 1), 0.5)), one))
    taken = g.Where(early, index, g.Sub(index, steps))
    # In float32, dividing last keeps whole numbers whole.
    distance = g.Div(g.Mul(span, taken), parts) if work == T.FLOAT else g.Mul(g.Div(span, parts), taken)
    return g.cast(g.Add(g.Where(early, first, last), distance), dtype)


@op("logspace", "Start Stop Num Base")
def logspace(g: Context, start: Value, stop: Value, count: Value, base: Value, *, dtype: T = T.FLOAT) -> Value:
    start, stop, base = (g.cast(g.scalar(x, dtype), T.DOUBLE) for x in (start, stop, base))
    return g.cast(g.Pow(base, linspace(g, start, stop, count, dtype=T.DOUBLE)), dtype)


@op("eye", "")
def eye(g: Context, num_rows: Size, num_columns: Size = -1, *, dtype: T = T.FLOAT) -> Value:
    rows, columns = g.entries([num_rows, num_rows if number(num_columns) == -1 else num_columns])
    return g.cast(g.Equal(g.unsqueeze(g.arange(rows), 1), g.arange(columns)), dtype)


@op("one_hot one_hot_v2", "X depth_tensor", num_classes="depth")
def one_hot(g: Context, x: Value, depth: Size) -> Value:
    return g.cast(g.Equal(g.unsqueeze(g.cast(x, T.INT64), -1), g.arange(g.entries([depth])[0])), T.FLOAT)


op("legacy_one_hot", "X depth_tensor")(lambda g, x, depth: one_hot(g, g.squeeze(x, -1), depth))


@op("sequence_mask", "X MaxLenTensor", "Y", maxlen="max_len", out_dtype="dtype")
def sequence_mask(g: Context, x: Value, max_len: Size = -1, *, dtype: T = T.INT64) -> Value:
    x = g.cast(x, T.INT64)
    longest = g.reduce("Max", x, []) if (number(max_len) or 0) < 0 else max_len
    return g.cast(g.Less(g.arange(g.entries([longest])[0]), g.unsqueeze(x, -1)), dtype)


def _random(g: Context, kind: str, shape: Sizes, dtype: T) -> Value:
    """Standard numbers. No seed is passed on: no other generator would repeat Paddle's numbers."""
    return g.node(f"Random{kind}Like", g.full(shape, 0, T.DOUBLE if dtype == T.DOUBLE else T.FLOAT))


@op("gaussian gaussian_random", _SHAPE)
def gaussian(g: Context, shape: Sizes = (), *, mean: float = 0.0, std: float = 1.0, dtype: T = T.FLOAT) -> Value:
    return g.cast(g.add(g.mul(_random(g, "Normal", shape, dtype), std), mean), dtype)


@op("uniform uniform_random", _SHAPE, min="low", max="high")
def uniform(g: Context, shape: Sizes = (), low: Scalar = -1.0, high: Scalar = 1.0, *, dtype: T = T.FLOAT) -> Value:
    unit = _random(g, "Uniform", shape, dtype)
    return g.cast(g.add(g.Mul(unit, g.Sub(g.like(unit, high), g.like(unit, low))), low), dtype)


@op("randint", _SHAPE)
def randint(g: Context, shape: Sizes = (), *, low: int, high: int, dtype: T = T.INT64) -> Value:
    return g.cast(g.Floor(uniform(g, shape, low, high, dtype=T.DOUBLE)), dtype)


op("bernoulli")(lambda g, x: g.cast(g.Less(g.cast(_random(g, "Uniform", g.shape(x), x.dtype), x.dtype), x), x.dtype))


@op("multinomial")
def multinomial(g: Context, x: Value, num_samples: Size = 1, *, replacement: bool = False) -> Value:
    x = g.cast(x, T.FLOAT)
    if replacement:
        rows = g.Log(x if rank(x) == 2 else g.unsqueeze(x, 0))
        drawn = g.Multinomial(rows, sample_size=fixed_int(num_samples, "number of samples"), dtype=int(T.INT64))
        return drawn if rank(x) == 2 else g.squeeze(drawn, 0)
    # The first to finish of exponential clocks that run at rates x.
    times = g.Div(g.Neg(g.Log(_random(g, "Uniform", g.shape(x), T.FLOAT))), x)
    times = g.Where(g.Greater(x, g.like(x, 0)), times, g.like(x, math.inf))
    return g.TopK(times, g.vector(num_samples), largest=0, outputs=2)[1]
