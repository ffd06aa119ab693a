"""Fourier transforms. A complex tensor is a pair of real ones, as ONNX has no ops for complex numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.arithmetic import atan2
from graphferry.readers.paddle.ops.layout import flip
from graphferry.readers.paddle.program import Complex, T
from graphferry.registry import Decline

_TAKE_COMPLEX = ("real", "imag", "conj", "abs", "angle", "as_real", "fft_c2c", "fft_c2r")
# These treat the real and the imaginary part alike, each without regard to the other.
_MOVES = """assign transpose transpose2 reshape reshape2 squeeze squeeze2 unsqueeze unsqueeze2 flatten flip roll slice
    flatten_contiguous_range strided_slice gather index_select tile expand expand_v2 concat stack"""
_SUMS = "add elementwise_add subtract elementwise_sub"
_PRODUCTS = "multiply elementwise_mul matmul matmul_v2"


def is_complex(x: Any) -> bool:
    return isinstance(x, Complex) or (isinstance(x, list) and any(isinstance(item, Complex) for item in x))


def on_complex(g: Context, convert: Callable[..., Any], operands: list[Any]) -> Any:
    """Applies an op's converter for real numbers, `convert`, to complex ones."""

    def part(x: Any, name: str) -> Any:
        if isinstance(x, list):
            return [part(item, name) for item in x]
        return getattr(x, name) if isinstance(x, Complex) else x if name == "real" else g.full(g.shape(x), 0, x.dtype)

    kind, (x, *rest) = g.op.type, operands
    if kind in _TAKE_COMPLEX or kind.startswith("builtin_"):
        return convert(*operands)
    if kind in ("shape", "shape64"):
        return convert(x.real)
    if kind in _MOVES.split() or (kind == "scale" and not g.op.attributes.get("bias")):
        return Complex(convert(part(x, "real"), *rest), convert(part(x, "imag"), *rest))
    if kind in f"{_SUMS} {_PRODUCTS}".split():
        (a, b), (c, d) = ((part(v, "real"), part(v, "imag")) for v in operands)
        if kind in _SUMS.split():
            return Complex(convert(a, c), convert(b, d))
        return Complex(g.Sub(convert(a, c), convert(b, d)), g.Add(convert(a, d), convert(b, c)))
    raise Decline("it works on complex numbers")


@op("cast", out_dtype="dtype")
def cast(g: Context, x: Value, *, dtype: T) -> Value | Complex:
    if dtype not in (T.COMPLEX64, T.COMPLEX128):
        return g.cast(x, dtype)
    x = g.cast(x, T.FLOAT if dtype == T.COMPLEX64 else T.DOUBLE)
    return Complex(x, g.full(g.shape(x), 0, dtype_of(x)))


op("real")(lambda g, x: x.real if isinstance(x, Complex) else x)
op("imag")(lambda g, x: x.imag)
op("complex", "X Y")(lambda g, x, y: Complex(g.Expand(x, g.shape(y)), g.Expand(y, g.shape(x))))


@op("conj")
def conjugate(g: Context, x: Any) -> Any:
    return Complex(x.real, g.Neg(x.imag)) if isinstance(x, Complex) else x


@op("abs")
def magnitude(g: Context, x: Value | Complex) -> Value:
    return g.Sqrt(g.Add(g.Mul(x.real, x.real), g.Mul(x.imag, x.imag))) if isinstance(x, Complex) else g.Abs(x)


@op("angle")
def angle(g: Context, x: Value | Complex) -> Value:
    if isinstance(x, Complex):
        return atan2(g, x.imag, x.real)
    return g.Where(g.IsNaN(x), x, g.mul(g.cast(g.Less(x, g.like(x, 0)), x.dtype), math.pi))


@op("as_real")
def as_real(g: Context, x: Complex) -> Value:
    return g.Concat(g.unsqueeze(x.real, -1), g.unsqueeze(x.imag, -1), axis=-1)


@op("as_complex")
def as_complex(g: Context, x: Value) -> Complex:
    return Complex(g.Gather(x, 0, axis=-1), g.Gather(x, 1, axis=-1))


@op("fft_r2c fft_c2c")
def fft(
    g: Context, x: Value | Complex, *, axes: Sequence[int], normalization: str, forward: bool, onesided: bool = False
) -> Complex:
    real = x.real if isinstance(x, Complex) else x
    axes, dtype = [axis % rank(real) for axis in axes], dtype_of(real)
    y = as_real(g, x if forward else conjugate(g, x)) if isinstance(x, Complex) else g.unsqueeze(x, -1)
    for axis in axes:
        y = g.DFT(y, None, axis)
    if onesided:
        y = g.slice(y, axes[-1], 0, g.compute("Add", g.compute("Div", g.size(real, axes[-1]), 2), 1))
    count = g.scalar(g.product([g.size(real, axis) for axis in axes]), dtype)
    if normalization == "ortho":
        y = g.Div(y, g.Sqrt(count))
    elif normalization == ("forward" if forward else "backward"):
        y = g.Div(y, count)
    result = as_complex(g, y)
    # The inverse transform is the forward one between two conjugations.
    return result if forward else conjugate(g, result)


@op("fft_c2r")
def fft_to_real(
    g: Context, x: Complex, *, axes: Sequence[int], normalization: str, forward: bool, last_dim_size: int = 0
) -> Value:
    *others, last = axes
    x = fft(g, x, axes=others, normalization=normalization, forward=forward) if others else x
    size = last_dim_size or g.compute("Mul", g.compute("Sub", g.size(x.real, last), 1), 2)
    half = g.compute("Add", g.compute("Div", size, 2), 1)
    missing = g.compute("Add", g.compute("Sub", size, half), 1)
    # The half of the spectrum that was left out mirrors the other.
    real, imag = (
        g.Concat(g.slice(v, last, 0, half), g.mul(flip(g, g.slice(v, last, 1, missing), [last]), sign), axis=last)
        for v, sign in ((x.real, 1), (x.imag, -1))
    )
    return fft(g, Complex(real, imag), axes=[last], normalization=normalization, forward=forward).real


@op("overlap_add")
def overlap_add(g: Context, x: Value, *, hop_length: int, axis: int = -1) -> Value:
    x = g.move_axis(g.move_axis(x, 1, -1), 0, -1) if axis == 0 else x
    *batch, length, count = g.sizes(x)
    total = g.compute("Add", g.compute("Mul", g.compute("Sub", count, 1), hop_length), length)
    frames = g.reshape(x, [g.product(batch), length, count])
    y = g.Col2Im(frames, g.vector([1, total]), g.vector([1, length]), strides=[1, hop_length])
    return g.move_axis(g.reshape(y, [*batch, total]), -1, axis)


@op("frame")
def frame(g: Context, x: Value, *, frame_length: int, hop_length: int, axis: int = -1) -> Value:
    starts = g.slice(g.arange(g.compute("Sub", g.size(x, axis), frame_length - 1)), 0, 0, step=hop_length)
    offsets = g.arange(frame_length)
    places = g.Add(g.unsqueeze(starts, 1), offsets) if axis == 0 else g.Add(g.unsqueeze(offsets, 1), starts)
    return g.Gather(x, places, axis=axis)
