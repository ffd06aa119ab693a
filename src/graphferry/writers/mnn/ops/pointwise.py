"""Elementwise ops, casts and quantisation."""

from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.graph.shorthand import T, dtype_of, is_float, known, number, rank, static_size
from graphferry.mnn_format.schema import Table
from graphferry.writers.mnn.context import CONVERTERS as op
from graphferry.writers.mnn.context import IMAGE, NATIVE, Context

_UNARY = "Floor Ceil Sqrt Log Sin Cos Tan Asin Acos Atan Reciprocal Acosh Sinh Asinh Atanh Sign Cosh Erf Tanh"
_BINARY = {
    "Sub": "SUB", "Greater": "GREATER", "GreaterOrEqual": "GREATER_EQUAL", "LessOrEqual": "LESS_EQUAL",
    "And": "MUL", "Or": "LOGICALOR", "Xor": "NOTEQUAL", "BitwiseAnd": "BITWISE_AND",
    "BitwiseOr": "BITWISE_OR", "BitwiseXor": "BITWISE_XOR",
}  # fmt: skip
# To within 6e-6, the exact Gelu is x * sigmoid(x * p), where p = (a / (x * x + b) - c) ** 2 + d.
# Each step fits float16, in which phones may compute.
_GELU_TERMS = 36.560161, 26.975267, 2.0800993, 1.0704173


def binary(g: Context, kind: str, *operands: Value, like: Value | None = None) -> Value:
    """Constants take the rank at which MNN can pair them with a packed tensor."""
    count = max((len(x.shape or ()) for x in operands if constant(x) is None), default=0)

    if g.result.dtype == T.BOOL and is_float(operands[0]):  # MNN would give the broadcast copy the result's type.
        operands = g.broadcast(operands[0], operands[1]), operands[1]

    def fitted(x: Value) -> Value:
        if (fixed := constant(x)) is None or fixed.ndim > count:
            return x
        return g.reshape(x, [] if fixed.size == 1 else [1] * (count - fixed.ndim) * (count == 4) + [*fixed.shape])

    return g.binary(kind, *map(fitted, operands), layout="either", like=like)


op(*_UNARY.split())(lambda g, x: g.unary(g.source.op_type.upper(), x))
op(*_BINARY)(lambda g, x, y: binary(g, _BINARY[g.source.op_type], x, y))
# MNN's x86 build takes floats for integers in LESS and EQUAL, which is wrong for two negatives, -0 and NaN.
op("Less")(lambda g, x, y: binary(g, "GREATER", y, x))
op("Equal")(
    lambda g, x, y: g.Not(binary(g, "NOTEQUAL", x, y, like=g.result)) if is_float(x) else binary(g, "EQUAL", x, y)
)
op("Neg")(lambda g, x: binary(g, "MUL", x, g.like(x, -1)))  # NEG loses the sign of zero.
op("Abs")(lambda g, x: binary(g, "MAXIMUM", g.Neg(x), x))  # ABS loses NaN.
op("Not")(lambda g, x: g.binary("EQUAL", x, 0))
op("BitwiseNot")(lambda g, x: g.binary("SUB", -1, x))
op("BitShift")(lambda g, x, y, direction: g.binary(f"{direction}SHIFT", x, y))
op("IsNaN")(lambda g, x: g.binary("NOTEQUAL", x, x))
op("Sum")(lambda g, *xs: reduce(g.Add, xs))
op("Mean")(lambda g, *xs: g.div(reduce(g.Add, xs), len(xs)))
op("Relu")(lambda g, x: g.Clip(x, g.like(x, 0)))
op("LeakyRelu")(lambda g, x, alpha=0.01: g.emit("ReLU", Table("Relu", slope=alpha), x, layout="either"))
op("Elu")(lambda g, x, alpha=1.0: g.emit("ELU", Table("ELU", alpha=alpha), x))
op("Softplus")(lambda g, x: g.Add(g.Relu(x), g.unary("LOG1P", g.unary("EXP", g.Neg(g.Abs(x))))))


def _per_channel(x: Value, values: np.ndarray | None) -> np.ndarray | None:
    """One number for each channel of an image, if that is how `values` broadcasts."""
    channels = static_size(x, 1) if IMAGE in x.meta else None
    if values is None or not channels or values.ndim > 4:
        return None
    sizes = (1,) * (4 - values.ndim) + values.shape
    return np.broadcast_to(values.ravel(), channels) if values.size == sizes[1] in (1, channels) else None


def _affine(g: Context, x: Value, scale: Any, shift: Any, like: Value | None = None) -> Value:
    """In one pass, and with no copy of the constants for each pixel."""
    main = Table("Scale", channels=len(scale), scale=scale, bias=np.broadcast_to(shift, len(scale)))
    return g.emit("Scale", main, x, layout="packed", like=like)


@op("Mul")
def multiply(g: Context, a: Value, b: Value) -> Value:
    for x, c in ((a, b), (b, a)):
        if (scale := _per_channel(x, constant(c))) is not None:
            if (after := g.next_constant("Add")) and (shift := _per_channel(x, after[1])) is not None:
                g.absorb(after[0])
                return _affine(g, x, scale, shift)
            if np.ptp(scale):
                return _affine(g, x, scale, 0)
    return binary(g, "MUL", a, b)


@op("Add")
def add(g: Context, a: Value, b: Value) -> Value:
    for x, c in ((a, b), (b, a)):
        if (shift := _per_channel(x, constant(c))) is not None and np.ptp(shift):
            return _affine(g, x, np.ones_like(shift), shift)
    y = binary(g, "ADD", a, b)
    if IMAGE in y.meta and (relu := g.next_node("Relu")) is not None:
        g.absorb(relu)
        y.producer().meta[NATIVE].main.relu = 1  # type: ignore[union-attr]
    return y


@op("BatchNormalization")
def batch_norm(
    g: Context, x: Value, *parameters: Value, epsilon: float = 1e-5, training_mode: int = 0, momentum: float = 0
) -> Value:
    gamma, beta, mean, variance = (g.along(g.cast(p, x.dtype), 1, rank(x)) for p in parameters)
    if training_mode:
        axes = [0, *range(2, rank(x))]
        mean = g.reduce("Mean", x, axes, keep=True)
        variance = g.reduce("Mean", g.Mul(*[g.Sub(x, mean)] * 2), axes, keep=True)
    scale = g.Div(gamma, g.Sqrt(g.add(variance, epsilon)))
    offset = constant(g.Mul(mean, scale))
    if offset is not None and np.abs(offset).max(initial=0) <= 32:  # A larger one would cancel digits.
        return g.Add(g.Mul(x, scale), g.Sub(beta, offset))
    return g.Add(g.Mul(g.Sub(x, mean), scale), beta)


def _nonzero(g: Context, y: Value) -> Value:
    """An integer divisor. One of 0 would end the whole process."""
    if is_float(y) or 0 not in (known(y) or [0]):
        return y
    zero = g.Equal(y, g.like(y, 0))
    return g.require(g.Add(y, g.cast(zero, y.dtype)), g.Not(zero))


op("Div")(lambda g, x, y: binary(g, "REALDIV", x, _nonzero(g, y)))
op("Mod")(lambda g, x, y, fmod=0: binary(g, "FLOORMOD" if bool(fmod) != is_float(x) else "MOD", x, _nonzero(g, y)))


@op("Min", "Max")
def extreme(g: Context, x: Value, *others: Value) -> Value:
    name = g.source.op_type
    if len(others) != 1:
        return reduce(lambda a, b: g.node(name, a, b), others, x)
    x, y = (x, others[0]) if constant(others[0]) is None else (others[0], x)
    result = binary(g, f"{name.upper()}IMUM", x, y)  # With a NaN, this is y.
    return g.Where(g.IsNaN(x), x, result) if is_float(x) and constant(x) is None else result


@op("Pow")
def power(g: Context, x: Value, y: Value) -> Value:
    if (fixed := constant(y)) is not None and fixed.size == 1 and fixed.ndim <= rank(x) and fixed.item() in (2, 3):
        return g.unary("SQUARE", x) if fixed.item() == 2 else g.Mul(g.unary("SQUARE", x), x)
    if is_float(y) and not is_float(x):
        return g.cast(g.Pow(g.cast(x, y.dtype), y), x.dtype)
    return binary(g, "POW", x, g.cast(y, x.dtype))


@op("Exp")
def exponential(g: Context, x: Value) -> Value:
    """MNN clamps the argument to 87 either way. Squaring reaches 0 and infinity, and the sum keeps NaN."""
    y = g.unary("SQUARE", g.unary("EXP", g.mul(x, 0.5)))
    return g.Add(y, g.mul(g.Max(g.like(x, 0), g.Min(g.like(x, 1), x)), 0))


@op("Sigmoid")
def sigmoid(g: Context, x: Value) -> Value:
    if (product := g.next_node("Mul")) is not None and x in product.inputs:
        g.absorb(product)
        return g.unary("SILU", x)
    return g.unary("SIGMOID", x)


@op("Gelu")
def gelu(g: Context, x: Value, approximate: str = "none") -> Value:
    """MNN's exact Gelu calls erf for each element, which after a layer costs more than these passes together."""
    if approximate == "tanh":
        return g.unary("GELU", x)
    if IMAGE not in x.meta:
        return g.unary("GELU_STANDARD", x)
    a, b, c, d = (g.like(x, term) for term in _GELU_TERMS)
    p = g.Add(binary(g, "SQUARED_DIFFERENCE", g.Div(a, g.Add(g.unary("SQUARE", x), b)), c, like=x), d)
    return g.Mul(g.unary("SIGMOID", g.Mul(p, x)), x)


@op("HardSwish")
def hard_swish(g: Context, x: Value) -> Value:
    """On x86, MNN's kernel is SSE code, which runs 7 times slower straight after a 1x1 convolution's AVX code.

    A clamp that changes no result clears that state. It is paid for where a scale and a shift become one pass.
    """
    source = x.producer()
    if source is not None and source.op_type == "Convolution" and g.next_constant("Mul"):
        x = g.emit("ReLU6", Table("Relu6", low=-3, high=np.inf), x, like=x, layout="either")
    return g.unary("HARDSWISH", x)


@op("HardSigmoid")
def hard_sigmoid(g: Context, x: Value, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return g.Clip(g.add(g.mul(x, alpha), beta), g.like(x, 0), g.like(x, 1))


@op("PRelu")
def prelu(g: Context, x: Value, slope: Value) -> Value:
    if (slopes := _per_channel(x, constant(slope))) is not None:
        return g.emit("PReLU", Table("PRelu", count=len(slopes), slopes=slopes), x, layout="packed")
    return g.Where(g.Less(x, g.like(x, 0)), g.Mul(x, slope), x)


@op("Clip")
def clip(g: Context, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    least, most = (default if end is None else number(end) for end, default in ((low, -np.inf), (high, np.inf)))
    if is_float(x) and least is not None and most is not None and least <= most:
        return g.emit("ReLU6", Table("Relu6", low=least, high=most), x, layout="either")
    x = x if low is None else g.Max(x, low)
    return x if high is None else g.Min(x, high)


@op("Round")
def round_to_even(g: Context, x: Value) -> Value:
    away = g.unary("ROUND", x)
    return g.Where(g.Equal(g.Abs(g.Sub(away, x)), g.like(x, 0.5)), g.mul(g.unary("ROUND", g.mul(x, 0.5)), 2), away)


@op("IsInf")
def is_infinite(g: Context, x: Value, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    ends = ((detect_negative, -np.inf), (detect_positive, np.inf))
    return g.Or(*(g.Equal(x, g.like(x, end if wanted else np.nan)) for wanted, end in ends))


@op("Where")
def where(g: Context, condition: Value, x: Value, y: Value) -> Value:
    """MNN broadcasts y only if it broadcasts x."""
    return g.emit("Select", None, condition, x, g.broadcast(y, x))


@op("Cast")
def cast(g: Context, x: Value, to: int, saturate: int = 1) -> Value:
    target = T(to)
    if target == T.BOOL:
        return g.binary("NOTEQUAL", x, np.float32(0) if is_float(x) else 0)
    if target == T.FLOAT16 and x.dtype != target:
        x = _rounded_to_half(g, g.cast(x, T.FLOAT))
    if is_float(x) == target.is_floating_point():
        return g.emit("Identity", None, x)
    return g.emit("Cast", Table("Cast", target="int32" if is_float(x) else "float32"), x)


def _rounded_to_half(g: Context, x: Value) -> Value:
    """Veltkamp's split keeps 11 bits. Below float16's normal range, a sum does the rounding."""
    scaled, size = g.mul(x, 2**13 + 1), g.Abs(x)
    y = g.Sub(scaled, g.Sub(scaled, x))
    y = g.Where(g.Less(g.Abs(g.Sub(y, x)), g.mul(size, 2**-10)), y, x)  # Where MNN computes in float16, it fails.
    y = g.Where(g.Less(size, g.like(x, 2**-14)), g.add(g.add(x, 0.75), -0.75), y)
    largest = np.nextafter(np.float32(65520), 0)  # The last that rounds to 65,504. In float16 it is that number.
    return g.Where(g.LessOrEqual(size, g.like(x, largest)), y, g.mul(x, np.inf))


op("CastLike")(lambda g, x, like, saturate=1: g.cast(x, like.dtype))


def _spread(g: Context, x: Value, parameter: Value | None, axis: int, block_size: int) -> Value:
    """A scale or a zero point in float32, so that it broadcasts with `x`."""
    values = g.constant(np.float32(0)) if parameter is None else g.cast(parameter, T.FLOAT)
    if block_size:
        return g.Gather(values, g.div(g.arange(g.size(x, axis)), block_size), axis=axis) if parameter else values
    return g.reshape(values, []) if values.shape in ((), (1,)) else g.along(values, axis, rank(x))


@op("QuantizeLinear")
def quantize(
    g: Context, x: Value, scale: Value, zero: Value | None = None, axis: int = 1, block_size: int = 0, **_: int
) -> Value:
    step, origin = (_spread(g, x, each, axis, block_size) for each in (scale, zero))
    limits = np.iinfo(dtype_of(g.result).numpy())
    levels = g.Add(g.Round(g.Div(g.cast(x, T.FLOAT), step)), origin)
    return g.cast(g.Clip(levels, np.float32(limits.min), np.float32(limits.max)), g.result.dtype)


@op("DequantizeLinear")
def dequantize(
    g: Context, x: Value, scale: Value, zero: Value | None = None, axis: int = 1, block_size: int = 0
) -> Value:
    step, origin = (_spread(g, x, each, axis, block_size) for each in (scale, zero))
    return g.cast(g.Mul(g.Sub(g.cast(x, T.FLOAT), origin), step), scale.dtype)


@op("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random(g: Context, x: Value | None = None, shape: Any = (), **options: Any) -> Value:
    kind = g.source.op_type.removesuffix("Like")
    low, high = options.get("low", options.get("mean", 0.0)), options.get("high", options.get("scale", 1.0))
    return g.emit(kind, Table("Random", low=low, high=high), g.vector(shape) if x is None else g.Shape(x))
