"""ONNX ops that runtimes lack in float64, spelled out to that precision in ops that they have."""

import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import IN_FLOAT64, Context, fixed_ints, rank
from graphferry.readers.paddle.ops.convolution import pad_spatial, padding, windows
from graphferry.readers.paddle.ops.normalization import affine, standardized
from graphferry.readers.paddle.ops.pointwise import expm1, log1p
from graphferry.readers.paddle.program import T


def _below_zero(g: Context, x: Value, y: Value) -> Value:
    return g.Where(g.Less(x, 0.0), y, x)


def _other_side(g: Context, x: Value) -> Value:
    """The root of 1 - x^2, without cancellation."""
    return g.Sqrt(g.Mul(g.Sub(1.0, x), g.Add(1.0, x)))


def _odd(g: Context, x: Value, excess: Value) -> Value:
    return g.Mul(g.Sign(x), log1p(g, excess))


IN_FLOAT64.update(
    LeakyRelu=lambda g, x, alpha: _below_zero(g, x, g.mul(x, alpha)),
    PRelu=lambda g, x, slope: _below_zero(g, x, g.Mul(x, slope)),
    Elu=lambda g, x, alpha: _below_zero(g, x, g.mul(expm1(g, x), alpha)),
    Selu=lambda g, x, gamma, alpha: g.mul(g.Elu(x, alpha=alpha), gamma),
    HardSigmoid=lambda g, x, alpha, beta: g.Clip(g.add(g.mul(x, alpha), beta), 0.0, 1.0),
    HardSwish=lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6, beta=0.5)),
    Softplus=lambda g, x: g.Add(g.Max(x, 0.0), log1p(g, g.Exp(g.Neg(g.Abs(x))))),
    Softsign=lambda g, x: g.Div(x, g.add(g.Abs(x), 1)),
    Cosh=lambda g, x: g.mul(g.Add(g.Exp(x), g.Exp(g.Neg(x))), 0.5),
    Sinh=lambda g, x: g.Mul(g.Tanh(x), g.Cosh(x)),
    Tan=lambda g, x: g.Div(g.Sin(x), g.Cos(x)),
    Asin=lambda g, x: g.Atan(g.Div(x, _other_side(g, x))),
    Acos=lambda g, x: g.mul(g.Atan(g.Sqrt(g.Div(g.Sub(1.0, x), g.Add(1.0, x)))), 2),
    Acosh=lambda g, x: g.Log(g.Add(x, g.Mul(g.Sqrt(g.add(x, -1)), g.Sqrt(g.add(x, 1))))),
    Asinh=lambda g, x: _odd(g, x, g.Mul(g.Abs(x), g.add(g.Tan(g.mul(g.Atan(g.Abs(x)), 0.5)), 1))),
    Atanh=lambda g, x: g.mul(_odd(g, x, g.Div(g.mul(g.Abs(x), 2), g.Sub(1.0, g.Abs(x)))), 0.5),
    InstanceNormalization=lambda g, x, scale, bias, epsilon: affine(
        g, standardized(g, x, range(2, rank(x)), epsilon), scale, bias
    ),
)


@IN_FLOAT64("Atan")
def atan(g: Context, x: Value) -> Value:
    """float32's answer, plus the tangent of what it is off by."""
    x = g.Clip(x, -1e30, 1e30)
    rough = g.cast(g.Atan(g.cast(x, T.FLOAT)), T.DOUBLE)
    sin, cos = g.Sin(rough), g.Cos(rough)
    return g.Add(rough, g.Div(g.Sub(g.Mul(x, cos), sin), g.Add(cos, g.Mul(x, sin))))


@IN_FLOAT64("Erf")
def erf(g: Context, x: Value) -> Value:
    """The defining integral, by Gauss-Legendre quadrature. Past 6 it is 1."""
    x, (places, weights) = g.Clip(x, -6.0, 6.0), np.polynomial.legendre.leggauss(48)
    heights = g.Exp(g.Mul(g.unsqueeze(g.Mul(x, x), -1), -(places[24:] ** 2)))
    return g.Mul(x, g.reduce("Sum", g.Mul(heights, weights[24:] * 2 / math.sqrt(math.pi)), [-1]))


@IN_FLOAT64("Gelu")
def gelu(g: Context, x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        step = g.Tanh(g.mul(g.Mul(x, g.add(g.mul(g.Mul(x, x), 0.044715), 1)), math.sqrt(2 / math.pi)))
    else:
        step = g.Erf(g.div(x, math.sqrt(2)))
    return g.Mul(g.mul(x, 0.5), g.add(step, 1))


@IN_FLOAT64("AveragePool")
def average_pool(g: Context, x: Value, kernel_shape: Sequence[int], strides: Sequence[int]) -> Value:
    return g.reduce("Mean", windows(g, x, kernel_shape, strides), range(2, rank(x)))


@IN_FLOAT64("Conv")
def conv(
    g: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    group: int,
    strides: Sequence[int] = (1, 1),
    pads: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    auto_pad: str = "",
) -> Value:
    filters, _, *kernel = fixed_ints(g.sizes(weight), "kernel size")
    x = pad_spatial(g, x, padding(g, x, kernel, strides, (), "SAME") if auto_pad else pads or ())
    taps = windows(g, x, kernel, strides, dilations)
    n, sizes = g.size(x, 0), g.sizes(taps, rank(x))
    matrices = g.reshape(weight, [group, filters // group, -1])
    y = g.MatMul(matrices, g.reshape(taps, [n, group, g.product(g.sizes(weight, 1)), g.product(sizes)]))
    return affine(g, g.reshape(y, [n, filters, *sizes]), None, bias)
