"""Fourier transforms. A complex tensor is a pair of real ones, as ONNX has no ops for complex numbers."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import Complex

op("real")(lambda g, x: x.real if isinstance(x, Complex) else x)
op("imag")(lambda g, x: x.imag)
op("complex", "X Y")(lambda g, x, y: Complex(g.Expand(x, g.shape(y)), g.Expand(y, g.shape(x))))


@op("conj")
def conjugate(g: Context, x: Any) -> Any:
    return Complex(x.real, g.Neg(x.imag)) if isinstance(x, Complex) else x


@op("abs")
def magnitude(g: Context, x: Value | Complex) -> Value:
    return g.Sqrt(g.Add(g.Mul(x.real, x.real), g.Mul(x.imag, x.imag))) if isinstance(x, Complex) else g.Abs(x)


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


@op("frame")
def frame(g: Context, x: Value, *, frame_length: int, hop_length: int, axis: int = -1) -> Value:
    starts = g.slice(g.arange(g.compute("Sub", g.size(x, axis), frame_length - 1)), 0, 0, step=hop_length)
    offsets = g.arange(frame_length)
    places = g.Add(g.unsqueeze(starts, 1), offsets) if axis == 0 else g.Add(g.unsqueeze(offsets, 1), starts)
    return g.Gather(x, places, axis=axis)
