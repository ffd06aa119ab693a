"""Ops on each element. Operands are first brought to the type that PyTorch's promotion gives."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import op
from graphferry.readers.torch.sizes import SYMBOLIC

_UNARY = "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Mish Reciprocal Sigmoid Sin Sinh Sqrt Tan Tanh Neg Abs"
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
# erfc(z) = t * exp(P(t) - z * z), where t = 1 / (1 + z / 2), to a relative error of 1.2e-7 (Numerical Recipes, 6.2).
_ERFC = [-1.26551223, 1.00002368, 0.37409196, 0.09678418, -0.18628806]
_ERFC += [0.27886807, -1.13520398, 1.48851587, -0.82215223, 0.17087277]


def _plain(kind: str, on_booleans: str | None = None) -> Callable[..., Value]:
    return lambda g, *xs: g.node(on_booleans if g.out.dtype == torch.bool else kind, *g.promoted(*xs))


def _rounding(kind: str) -> Callable[..., Value]:
    return lambda g, x: g.node(kind, x) if x.is_floating_point() else g.value(x)


def _comparison(kind: str) -> Callable[..., Value]:
    def compare(g: Context, a: Any, b: Any) -> Value:
        dtype = _common_type(a, b)
        dtype = torch.int32 if dtype in (torch.bool, torch.int8, torch.uint8, torch.int16) else dtype
        return g.node(kind, g.value(a, dtype), g.value(b, dtype))

    return compare


def _logical(kind: str) -> Callable[..., Value]:
    return lambda g, *xs: g.node(kind, *(g.value(x, torch.bool) for x in xs))


def _common_type(*xs: Any) -> torch.dtype:
    kinds = torch._prims_common.ELEMENTWISE_TYPE_PROMOTION_KIND
    xs = tuple(x.node.pytype() if isinstance(x, SYMBOLIC) else x for x in xs)
    return torch._prims_common.elementwise_dtypes(*xs, type_promotion_kind=kinds.DEFAULT)[1]


for _kind in _UNARY.split():
    op(_kind.lower())(_plain(_kind, "Identity"))
for _kind in ("Floor", "Ceil", "Round"):
    op(f"{_kind.lower()}.default")(_rounding(_kind))
for _kind in ("And", "Or", "Xor", "Not"):
    op(f"bitwise_{_kind.lower()}")(_plain(f"Bitwise{_kind}", _kind))
    op(f"logical_{_kind.lower()}")(_logical(_kind))
for _name, _kind in _COMPARISONS.items():
    op(_name)(_comparison(_kind))
op("mul")(_plain("Mul", "And"))
op("maximum")(_plain("Max", "Or"))
op("minimum")(_plain("Min", "And"))
op("sign")(_plain("Sign", "Identity"))
op("hardswish")(_plain("HardSwish"))


@op("ne")
def not_equal(g: Context, a: Tensor, b: Any) -> Tensor:
    return ~(a == b)


def _scaled(g: Context, x: Any, alpha: Any) -> Value:
    return g.promoted(x)[0] if isinstance(alpha, int | float) and alpha == 1 else g.Mul(*g.promoted(x, alpha))


@op("add")
def add(g: Context, a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Value:
    if g.out.dtype == torch.bool:
        return g.Or(*g.promoted(a, b if alpha and factor else False))
    return g.Add(*g.promoted(a), _scaled(g, b, alpha * factor))


@op("sub")
def sub(g: Context, a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Value:
    return g.Sub(*g.promoted(a), _scaled(g, b, alpha * factor))


@op("rsub")
def rsub(g: Context, a: Any, b: Any, factor: Any = 1, *, alpha: Any = 1) -> Value:
    return g.Sub(*g.promoted(b), _scaled(g, a, alpha * factor))


@op("div")
def divide(g: Context, a: Any, b: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return floor_divide(g, a, b)
    quotient = g.Div(*g.promoted(a, b))
    if rounding_mode and g.out.is_floating_point():
        return g.tensor(quotient, g.out.shape, g.out.dtype).trunc()
    return quotient


@op("floor_divide")
def floor_divide(g: Context, a: Any, b: Any) -> Value:
    x, y = g.promoted(a, b)
    if not g.out.is_floating_point():
        return g.Div(g.Sub(x, g.Mod(x, y)), y)
    # floor(a / b) is one too many where the quotient is rounded up to a whole number, as for 1 // 0.1.
    whole = g.Round(g.Div(g.Sub(x, remainder(g, a, b)), y))
    return g.Where(g.Equal(y, *g.promoted(0)), g.Div(x, y), whole)


@op("remainder")
def remainder(g: Context, a: Any, b: Any) -> Value:
    x, y, zero = g.promoted(a, b, 0)
    if not g.out.is_floating_point():
        return g.Mod(x, y)
    rest = g.Mod(x, y, fmod=1)
    opposite = g.And(g.Not(g.Equal(rest, zero)), g.Xor(g.Less(rest, zero), g.Less(y, zero)))
    return g.Where(opposite, g.Add(rest, y), rest)


@op("fmod")
def fmod(g: Context, a: Any, b: Any) -> Value:
    x, y = g.promoted(a, b)
    # ONNX Runtime's fmod takes integers through float64.
    return g.Mod(x, y, fmod=1) if g.out.is_floating_point() else g.Sub(x, g.Mul(g.Div(x, y), y))


@op("pow")
def power(g: Context, x: Any, exponent: Any) -> Any:
    if g.out.is_floating_point():
        return g.Pow(*g.promoted(x, exponent))
    # ONNX Runtime's Pow takes integers through float64. This squares and multiplies.
    base, result = g.tensor(g.Expand(*g.promoted(x), g.out.shape), g.out.shape, g.out.dtype), g.zeros() + 1
    if isinstance(exponent, int):
        for digit in bin(exponent)[2:]:
            result = result * result * base if digit == "1" else result * result
        return result
    exponent = g.tensor(g.Expand(*g.promoted(exponent), g.out.shape), g.out.shape, g.out.dtype)
    vanishes = (exponent < 0) & (base.abs() != 1)
    for bit in range(6):
        result, base = torch.where(exponent & (1 << bit) != 0, result * base, result), base * base
    return result.masked_fill(vanishes, 0)


@op("bitwise_left_shift __lshift__")
def left_shift(g: Context, x: Any, bits: Any) -> Value:
    return g.Mul(*g.promoted(x, _power_of_two(g, bits, beyond=0)))


@op("bitwise_right_shift __rshift__")
def right_shift(g: Context, x: Any, bits: Any) -> Value:
    wide, divisor, zero = g.value(x, torch.int64), _power_of_two(g, bits, beyond=1), g.value(0)
    whole = g.Div(g.Sub(wide, g.Mod(wide, divisor)), divisor)
    bits = g.value(bits, torch.int64)
    only_sign = g.Or(g.Less(bits, zero), g.Greater(bits, 62))
    return g.Where(only_sign, g.Neg(g.value(g.Less(wide, zero), torch.int64)), whole)


def _power_of_two(g: Context, bits: Any, beyond: int) -> Value:
    bits = g.value(bits, torch.int64)
    powers = [1 << n for n in range(63)] + [beyond or -(1 << 63), beyond]
    return g.Gather(powers, g.Where(g.Less(bits, 0), 64, g.Min(bits, 64)))


@op("where.self")
def where(g: Context, condition: Tensor, a: Any, b: Any) -> Value:
    return g.where(g.value(condition, torch.bool), *g.promoted(a, b))


@op("masked_fill")
def masked_fill(g: Context, x: Tensor, mask: Tensor, fill: Any) -> Value:
    return where(g, mask, fill, x)


@op("clamp hardtanh")
def clamp(g: Context, x: Tensor, low: Any, high: Any) -> Value:
    y, *limits = g.promoted(x, low, high)
    numbers = [limit for limit in (low, high) if isinstance(limit, int | float)]
    if g.out.is_floating_point() and len(numbers) == 2 and low <= high:
        return g.Clip(y, *limits)
    kinds = ("Or", "And") if g.out.dtype == torch.bool else ("Max", "Min")
    for kind, limit in zip(kinds, limits, strict=True):  # Clip with one limit turns an infinity finite.
        y = y if limit is None else g.node(kind, y, limit)
    return y


@op("clamp_min")
def clamp_min(g: Context, x: Tensor, low: Any) -> Value:
    return clamp(g, x, low, None)


@op("clamp_max")
def clamp_max(g: Context, x: Tensor, high: Any) -> Value:
    return clamp(g, x, None, high)


@op("relu")
def relu(g: Context, x: Tensor) -> Value:
    return g.Relu(x) if x.is_floating_point() else clamp(g, x, 0, None)


@op("leaky_relu")
def leaky_relu(g: Context, x: Tensor, slope: float) -> Value:
    return g.LeakyRelu(x, alpha=float(slope))


@op("_prelu_kernel")
def prelu(g: Context, x: Tensor, slope: Tensor) -> Value:
    return g.PRelu(x, slope)


@op("elu")
def elu(g: Context, x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    return g.Elu(x, alpha=float(alpha)) if scale == input_scale == 1 else NotImplemented


@op("gelu")
def gelu(g: Context, x: Tensor, *, approximate: str) -> Value:
    return g.Gelu(x, approximate=approximate)


@op("hardsigmoid")
def hardsigmoid(g: Context, x: Tensor) -> Value:
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


@op("silu")
def silu(g: Context, x: Tensor) -> Value:
    return g.Mul(x, g.Sigmoid(x))


@op("softplus")
def softplus(g: Context, x: Tensor, beta: float, threshold: float) -> Any:
    return g.Softplus(x) if beta == 1 and threshold >= 20 else NotImplemented


@op("rsqrt")
def rsqrt(g: Context, x: Tensor) -> Value:
    return g.Reciprocal(g.Sqrt(*g.promoted(x)))


@op("isnan")
def is_nan(g: Context, x: Tensor) -> Any:
    return g.IsNaN(x) if x.is_floating_point() else g.zeros()


@op("trunc")
def trunc(g: Context, x: Tensor) -> Tensor:
    return torch.where(x < 0, x.ceil(), x.floor())


@op("log2")
def log2(g: Context, x: Tensor) -> Tensor:
    return (x.double().log() / math.log(2)).to(g.out.dtype)  # Exact at powers of two, which are often floored.


@op("log10")
def log10(g: Context, x: Tensor) -> Tensor:
    return x.log() / math.log(10)


@op("exp2")
def exp2(g: Context, x: Tensor) -> Value:
    return g.Pow(*g.promoted(2, x))


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Any:
    """The coefficients start with the constant."""
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


@op("log1p")
def log1p(g: Context, x: Tensor) -> Tensor:
    x = x.to(g.out.dtype)
    return torch.where(x.abs() < 0.1, x * _polynomial(-x, [1 / n for n in range(1, 9)]), (1 + x).log())


@op("expm1")
def expm1(g: Context, x: Tensor) -> Tensor:
    x = x.to(g.out.dtype)
    return torch.where(x.abs() < 0.1, x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 7)]), x.exp() - 1)


def _scaled_erfc(z: Tensor) -> Tensor:
    """erfc(z) * exp(z * z), for z from 0 up."""
    t = 1 / (1 + z / 2)
    return t * _polynomial(t, _ERFC).exp()


@op("erfc")
def erfc(g: Context, x: Tensor) -> Tensor:
    x = x.to(g.out.dtype)
    tail = _scaled_erfc(x.abs()) * (-x * x).exp()  # 1 - erf(x) has no digits left past 4.
    return torch.where(x < 0, 2 - tail, tail)


@op("erfinv")
def erfinv(g: Context, x: Tensor) -> Tensor:
    """Newton's method: on log(erfc) towards the ends, and on erf near 0."""
    size, slope = x.to(torch.promote_types(g.out.dtype, torch.float32)).abs(), 2 / math.sqrt(math.pi)
    target = (1 - size).log()
    far, near = (-target).sqrt(), size / slope
    for _ in range(4):
        scaled = _scaled_erfc(far)
        far = far + (scaled.log() - far * far - target) * scaled / slope
    for _ in range(3):
        series = near * _polynomial(-near * near, [1 / (math.factorial(n) * (2 * n + 1)) for n in range(7)])
        near = near - (series - size / slope) * (near * near).exp()
    return (torch.where(size < 0.5, near, far).masked_fill(size == 1, math.inf) * x.sign()).to(g.out.dtype)


@op("atan2")
def atan2(g: Context, y: Tensor, x: Tensor) -> Tensor:
    y, x = y.to(g.out.dtype), x.to(g.out.dtype)
    ratio = torch.where(y == 0, 0.0, torch.where(y.abs() == x.abs(), y.sign() * x.sign(), y / x))
    angle = ratio.masked_fill(x != x, math.nan).atan()
    return torch.where(x.signbit(), angle + torch.where(y.signbit(), -math.pi, math.pi).to(y.dtype), angle)


@op("signbit")
def signbit(g: Context, x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0) if x.is_floating_point() else x < 0
