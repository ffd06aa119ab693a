"""Elementwise ops, as functions of scalars."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.registry import LIMITS, constant_input, first_output_only, op
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, Scalar, call, const, where
from graphferry.backends.cuda.symbolic.tensors import Tensor
from graphferry.registry import Decline


def elementwise(*names: str, host: bool = False) -> Callable[[Callable[..., Scalar]], Callable[..., Scalar]]:
    def register(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
        @functools.wraps(function)
        def lowered(lower: Lowering, *tensors: Tensor, **attributes: Any) -> Tensor:
            return lower.map(functools.partial(function, **attributes), *tensors)

        op(*names, host=host)(lowered)
        return function

    return register


def _folded(function: str) -> Callable[..., Scalar]:
    return lambda x, *others: functools.reduce(functools.partial(call, function), others, x) if others else x


_ON_HOST = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul", "Div", "Abs", "Floor", "Ceil", "Sqrt", "And", "Or", "Xor")},
    **{"Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge", "Equal": "eq", "Round": "rint"},
    **{"Not": "invert", "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor"},
}
_TRANSCENDENTAL = "Exp Log Erf Sigmoid Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"
for _name, _function in (_ON_HOST | {name: name.lower() for name in _TRANSCENDENTAL.split()}).items():
    elementwise(_name, host=_name in _ON_HOST)(functools.partial(call, _function))
for _name, _function in {"Sum": "add", "Min": "min", "Max": "max"}.items():
    elementwise(_name, host=True)(_folded(_function))

elementwise("Where", host=True)(where)
# Triton's interpreter fails on ~ of an unsigned integer.
elementwise("BitwiseNot", host=True)(lambda x: call("xor", x, const(~x.dtype.type(0), x.dtype)))
elementwise("Neg", host=True)(lambda x: -x)
elementwise("Reciprocal", host=True)(lambda x: 1 / x)
elementwise("Mean")(lambda *xs: _folded("add")(*xs) / len(xs))
elementwise("Sign")(
    lambda x: where(x > 0, const(1, x.dtype), where(x < 0, const(-1 if x.dtype.kind != "u" else 0, x.dtype), x))
)
elementwise("IsNaN")(lambda x: call("ne", x, x))
elementwise("Relu")(lambda x: call("max", x, 0))
elementwise("LeakyRelu")(lambda x, alpha=0.01: where(x < 0, x * alpha, x))
elementwise("PRelu")(lambda x, slope: where(x < 0, x * slope, x))
elementwise("ThresholdedRelu")(lambda x, alpha=1.0: where(x > alpha, x, 0))
elementwise("Elu")(lambda x, alpha=1.0: where(x < 0, call("expm1", x) * alpha, x))
elementwise("Celu")(lambda x, alpha=1.0: call("max", x, 0) + call("min", call("expm1", x / alpha) * alpha, 0))
elementwise("Softsign")(lambda x: x / (call("abs", x) + 1))
elementwise("HardSwish")(lambda x: x * hard_sigmoid(x, 1 / 6, 0.5))
elementwise("Mish")(lambda x: x * call("tanh", softplus(x)))
elementwise("Shrink")(lambda x, bias=0.0, lambd=0.5: where(x < -lambd, x + bias, where(x > lambd, x - bias, 0)))
elementwise("BitShift")(
    lambda x, by, direction: where(by < 8 * x.dtype.itemsize, call(f"sh{direction[0].lower()}", x, by), 0)
)


@elementwise("HardSigmoid")
def hard_sigmoid(x: Scalar, alpha: float = 0.2, beta: float = 0.5) -> Scalar:
    return call("min", call("max", x * alpha + beta, 0), 1)


@elementwise("Softplus")
def softplus(x: Scalar) -> Scalar:
    return call("max", x, 0) + call("log1p", call("exp", -call("abs", x)))


@elementwise("Selu")
def selu(x: Scalar, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Scalar:
    return where(x > 0, x, call("expm1", x) * alpha) * gamma


@elementwise("Gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return x * call("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return call("gelu", x)


@elementwise("Mod", host=True)
def mod(x: Scalar, y: Scalar, fmod: int = 0) -> Scalar:
    return call("fmod" if fmod else "mod", x, y)


@elementwise("IsInf")
def is_inf(x: Scalar, detect_negative: int = 1, detect_positive: int = 1) -> Scalar:
    return call("eq", x, -math.inf if detect_negative else math.nan) | call(
        "eq", x, math.inf if detect_positive else math.nan
    )


@op("Cast", host=True)
def cast(lower: Lowering, x: Tensor, *, to: int, saturate: int = 1) -> Tensor:
    return lower.cast(x, ir.DataType(to).numpy())


@op("CastLike", host=True)
def cast_like(lower: Lowering, x: Tensor, like: Tensor, *, saturate: int = 1) -> Tensor:
    return lower.cast(x, like.dtype)


@op("Clip", host=True)
def clip(lower: Lowering, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for function, bound in (("max", low), ("min", high)):
        x = x if bound is None else lower.map(functools.partial(call, function), x, bound.reshape(()))
    return x


def _whole_power(exponent: np.ndarray | None) -> int | None:
    small = exponent is not None and exponent.size == 1 and exponent.item() in range(9)
    return int(exponent.item()) if exponent is not None and small else None


@op("Pow")
def power(lower: Lowering, x: Tensor, exponent: Tensor) -> Tensor:
    if (count := _whole_power(exponent.data)) is not None:
        return lower.map(lambda base, _: _folded("mul")(*[base] * count or [const(1, x.dtype)]), x, exponent)
    return lower.map(lambda base, to: call("pow", base.to(FLOAT32), to.to(FLOAT32)).to(x.dtype), x, exponent)


@LIMITS("Pow")
def _exact_powers(node: ir.Node) -> None:
    assert node.outputs[0].dtype is not None
    if node.outputs[0].dtype.is_integer() and _whole_power(constant_input(node, 1)) is None:
        raise Decline("integers can only be raised to a constant power from 0 to 8")


@op("BatchNormalization")
def batch_norm(
    lower: Lowering,
    x: Tensor,
    *statistics: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor:
    if all(tensor.data is not None for tensor in statistics):
        scale, bias, mean, variance = (np.asarray(tensor.data, np.float64) for tensor in statistics)
        factor = scale / np.sqrt(variance + epsilon)
        # Taking the mean into the bias would cancel digits where the mean is large against the spread.
        parts = [factor, bias, mean] if np.abs(mean * factor).max() > 16 else [factor, bias - mean * factor, mean * 0]
        vectors = [Tensor.constant(part.astype(np.float32)) for part in parts]
    else:
        gain, shift, centre, spread = map(lower.widened, statistics)
        vectors = [lower.map(lambda g, v: g / call("sqrt", v + epsilon), gain, spread), shift, centre]
    along = (vector.along(min(1, x.rank - 1), x.rank) for vector in vectors)
    return lower.map(lambda value, g, b, m: ((value - m) * g + b).to(x.dtype), x, *along)


@LIMITS("BatchNormalization")
def _inference_only(node: ir.Node) -> None:
    first_output_only(node)
    if node.attributes.get_int("training_mode"):
        raise Decline("training mode is not supported")
