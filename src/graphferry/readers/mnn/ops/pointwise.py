"""Elementwise ops, casts and quantisation."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import T, is_float, known, rank
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, computed_type, op
from graphferry.registry import Decline


def _inverse_erf(g: Context, x: Value) -> Value:
    """Winitzki's estimate, then Newton's method."""
    log = g.Log(g.Mul(g.add(g.Neg(x), 1), g.add(x, 1)))
    middle = g.add(g.mul(log, 0.5), 2 / (np.pi * 0.147))
    y = g.Mul(g.Sign(x), g.Sqrt(g.Relu(g.Sub(g.Sqrt(g.Sub(g.Mul(middle, middle), g.div(log, 0.147))), middle))))
    for _ in range(2):
        y = g.Sub(y, g.Mul(g.Sub(g.Erf(y), x), g.mul(g.Exp(g.Mul(y, y)), np.pi**0.5 / 2)))
    return g.Where(g.Equal(g.Abs(x), g.like(x, 1)), np.finfo(np.float32).max, y)


_SAME = "Abs Neg Floor Ceil Sqrt Exp Log Sin Cos Tan Asin Acos Atan Reciprocal Acosh Sinh Asinh Atanh Sign Cosh Erf"
_RENAMED = {name.upper(): name for name in [*_SAME.split(), "Sigmoid", "Tanh", "HardSwish"]}
_RENAMED |= {"BNLL": "Softplus", "GELU_STANDARD": "Gelu"}
_UNARY: dict[str, Callable[[Context, Value], Value]] = {
    "SQUARE": lambda g, x: g.Mul(x, x),
    "RSQRT": lambda g, x: g.Reciprocal(g.Sqrt(x)),
    "LOG1P": lambda g, x: g.Log(g.add(x, 1)),
    "EXPM1": lambda g, x: g.add(g.Exp(x), -1),
    "ERFC": lambda g, x: g.add(g.Neg(g.Erf(x)), 1),
    "ERFINV": _inverse_erf,
    "ROUND": Context.round_away,
    "GELU": lambda g, x: g.Gelu(x, approximate="tanh"),
    "SILU": lambda g, x: g.Mul(x, g.Sigmoid(x)),
}


@op("UnaryOp", "UnaryOp")
def unary(g: Context, p: Table, x: Value) -> Value:
    if p.table.size and x.dtype == T.INT8:
        return g.Gather(p.table, g.Max(g.add(g.cast(x, T.INT64), 127), 0))
    if p.op in _RENAMED:
        return g.node(_RENAMED[p.op], x)
    if p.op not in _UNARY:
        raise Decline(f"its function ({p.op}) is not supported")
    return _UNARY[p.op](g, x)


def _floor_divide(g: Context, x: Value, y: Value) -> Value:
    return g.Floor(g.Div(x, y)) if is_float(x) else g.Div(g.Sub(x, g.Mod(x, y)), y)


def _floor_modulo(g: Context, x: Value, y: Value) -> Value:
    """On integers, MNN's quotient has already been rounded towards zero."""
    return g.Sub(x, g.Mul(g.Floor(g.Div(x, y)), y)) if is_float(x) else g.Mod(x, y, fmod=1)


def _power_of_two(g: Context, exponent: Value) -> Value:
    return g.Gather(2 ** np.arange(32), exponent)


_OPERATORS = {
    "ADD": "Add", "SUB": "Sub", "MUL": "Mul", "DIV": "Div", "REALDIV": "Div", "POW": "Pow", "MINIMUM": "Min",
    "MAXIMUM": "Max", "GREATER": "Greater", "GREATER_EQUAL": "GreaterOrEqual", "LESS": "Less", "EQUAL": "Equal",
    "LESS_EQUAL": "LessOrEqual", "BITWISE_AND": "BitwiseAnd", "BITWISE_OR": "BitwiseOr", "BITWISE_XOR": "BitwiseXor",
}  # fmt: skip
_BINARY: dict[str, Callable[[Context, Value, Value], Value]] = {
    "FLOORDIV": _floor_divide,
    "FLOORMOD": _floor_modulo,
    "MOD": lambda g, x, y: g.Mod(x, y, fmod=int(is_float(x))),
    "SQUARED_DIFFERENCE": lambda g, x, y: g.Mul(*[g.Sub(x, y)] * 2),
    "ATAN2": Context.atan2,
    "NOTEQUAL": lambda g, x, y: g.Not(g.Equal(x, y)),
    "LOGICALOR": lambda g, x, y: g.Or(g.cast(x, T.BOOL), g.cast(y, T.BOOL)),
    "LOGICALXOR": lambda g, x, y: g.Not(g.Equal(x, y)),
    "LEFTSHIFT": lambda g, x, y: g.Mul(g.cast(x, T.INT64), _power_of_two(g, y)),
    "RIGHTSHIFT": lambda g, x, y: _floor_divide(g, g.cast(x, T.INT64), _power_of_two(g, y)),
    "MUL_SILU": lambda g, x, y: g.Mul(x, _UNARY["SILU"](g, y)),
}


@op("BinaryOp", "BinaryOp")
def binary(g: Context, p: Table, x: Value, y: Value) -> Value:
    if x.shape is not None and y.shape is not None and rank(y) > rank(x):
        g.format = g.formats[1]
    if x.dtype != y.dtype:
        raise Decline("its operands differ in type")
    if p.op not in _OPERATORS and p.op not in _BINARY:
        raise Decline(f"its function ({p.op}) is not supported")
    result = g.node(_OPERATORS[p.op], x, y) if p.op in _OPERATORS else _BINARY[p.op](g, x, y)
    return g.Relu(g.narrowed(result)) if p.relu == 1 else result


@op("Eltwise", "Eltwise")
def merge(g: Context, p: Table, *xs: Value) -> Value:
    if p.op == "ADD" and len(p.factors) == len(xs):
        xs = tuple(g.mul(x, factor) for x, factor in zip(xs, p.factors.tolist(), strict=True))
    return reduce(getattr(g, _OPERATORS[p.op]), xs)


@op("Select")
def select(g: Context, p: Table, condition: Value, x: Value, y: Value) -> Value:
    g.format = g.formats[1]
    y = g.like(x, 0) if y.shape == () and known(y) == [0] else y  # The converter gives this zero either type.
    return g.Where(g.cast(condition, T.BOOL), x, y)


op("Sigmoid")(lambda g, p, x: g.Sigmoid(x))
op("TanH")(lambda g, p, x: g.Tanh(x))
op("ELU", "ELU")(lambda g, p, x: g.Elu(x, alpha=p.alpha))
op("Selu", "Selu")(lambda g, p, x: g.Selu(x, alpha=p.alpha, gamma=p.scale))
op("Threshold", "ELU")(lambda g, p, x: g.cast(g.Greater(x, g.like(x, p.alpha)), x.dtype))
op("ReLU", "Relu")(lambda g, p, x: g.LeakyRelu(x, alpha=p.slope) if p.slope else g.Relu(x))
op("ReLU6", "Relu6")(lambda g, p, x: g.Clip(x, g.like(x, p.low), g.like(x, p.high)))
op("CastLike")(lambda g, p, x, like: g.cast(x, like.dtype))
op("Cast", "Cast")(lambda g, p, x: g.cast(x, T.BOOL if p.target == "bool" else computed_type(p.target)))


@op("PReLU", "PRelu")
def prelu(g: Context, p: Table, x: Value) -> Value:
    if len(p.slopes) == 1:
        return g.LeakyRelu(x, alpha=float(p.slopes[0]))
    return g.restored(g.PRelu(g.planar(x), g.per_channel(p.slopes, x)))


@op("RandomUniform RandomNormal", "Random")
def random(g: Context, p: Table, shape: Value) -> Value:
    like = g.full(shape, 0, T.FLOAT)
    if g.op.type == "RandomNormal":
        return g.RandomNormalLike(like, mean=p.low, scale=p.high)
    return g.cast(g.RandomUniformLike(like, low=p.low, high=p.high), computed_type(p.type))


def to_levels(g: Context, x: Value, low: float, high: float) -> Value:
    """Rounds to whole numbers, which stay float. Ties are rare, and MNN's own kernels differ on them."""
    return g.Round(g.Clip(x, g.like(x, low), g.like(x, high)))


def _scale_and_zero(g: Context, p: Table, x: Value, index: int, inverse: bool) -> tuple[Any, ...]:
    """They are the op's own, or else those that the file gives for the quantised tensor."""
    if p.tensor_scale.size:
        zero = p.zeros if p.zeros.size else [p.zero]
        return tuple(g.per_channel(a, x) if len(a) > 1 else np.float32(a[0]) for a in (p.tensor_scale, zero))
    levels = g.scope.described[index].levels
    return np.float32(1 / levels.scale if inverse else levels.scale), np.float32(levels.zero)


@op("FloatToInt8", "Quantized")
def quantize(g: Context, p: Table, x: Value) -> Value:
    scale, zero = _scale_and_zero(g, p, x, g.op.outputs[0], inverse=True)
    scaled = g.Add(g.Mul(g.planar(x), scale), zero)
    return g.restored(g.cast(g.round_away(g.Clip(scaled, g.like(x, p.low), g.like(x, p.high))), T.INT8))


@op("Int8ToFloat", "Quantized")
def dequantize(g: Context, p: Table, x: Value) -> Value:
    scale, zero = _scale_and_zero(g, p, x, g.op.inputs[0], inverse=False)
    levels = g.add(g.cast(g.planar(x), T.FLOAT), -128 * (x.dtype == T.UINT8))
    return g.restored(g.Mul(g.Sub(levels, zero), scale))


@op("EltwiseInt8", "EltwiseInt8")
def add_levels(g: Context, p: Table, x: Value, y: Value) -> Value:
    a, b, result = (g.per_channel(side.tensor_scale, x) for side in (p.a, p.b, p.result))
    total = g.Mul(g.Add(g.Mul(g.cast(x, T.FLOAT), a), g.Mul(g.cast(y, T.FLOAT), b)), result)
    return g.cast(to_levels(g, total, -127, 127), T.INT8)


@op("DynamicQuant")
def quantize_by_range(g: Context, p: Table, x: Value) -> list[Value]:
    low = g.reduce("Min", x, [])
    step = g.div(g.Sub(g.reduce("Max", x, []), low), 255)
    zero = g.add(g.round_away(g.Neg(g.Div(low, step))), -128)
    return [g.cast(to_levels(g, g.Add(g.Div(x, step), zero), -128, 127), T.INT8), step, zero]
