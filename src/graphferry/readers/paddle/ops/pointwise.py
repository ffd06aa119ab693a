"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx_ir import Value

from graphferry.graph import constant
from graphferry.readers.paddle.context import Context, Scalar, dtype_of, is_float, number, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline


def _real(g: Context, x: Value) -> Value:
    """Paddle gives float32 for such functions of integers."""
    return x if is_float(x) else g.cast(x, T.FLOAT)


def _function(name: str) -> Callable[[Context, Value], Value]:
    return lambda g, x: g.node(name, _real(g, x))


for (
    _name
) in "Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Reciprocal Sigmoid Sin Sinh Softsign Sqrt Tan Tanh".split():  # noqa: SIM905
    op(_name.lower())(_function(_name))

op("sign")(lambda g, x: g.Sign(x))
op("floor")(lambda g, x: g.Floor(x) if is_float(x) else x)
op("ceil")(lambda g, x: g.Ceil(x) if is_float(x) else x)
op("rint")(lambda g, x: g.Round(x) if is_float(x) else x)
op("rsqrt")(lambda g, x: g.Reciprocal(g.Sqrt(_real(g, x))))
op("square")(lambda g, x: g.Mul(x, x))
op("log2")(lambda g, x: g.div(g.Log(_real(g, x)), math.log(2)))
op("log10")(lambda g, x: g.div(g.Log(_real(g, x)), math.log(10)))
op("isnan isnan_v2")(lambda g, x: g.IsNaN(_real(g, x)))
op("isinf isinf_v2")(lambda g, x: g.IsInf(_real(g, x)))
op("isfinite isfinite_v2")(lambda g, x: g.Less(g.Abs(x := _real(g, x)), g.like(x, math.inf)))
op("logical_not")(lambda g, x: g.Not(g.cast(x, T.BOOL)))
op("bitwise_not")(lambda g, x: g.Not(x) if x.dtype == T.BOOL else g.BitwiseNot(x))
op("assign share_data memcpy memcpy_d2h memcpy_h2d assign_out assign_out_ share_data_ depend")(lambda g, x: x)
op("print", "In")(lambda g, x: x)

op("relu")(lambda g, x: g.Relu(x) if is_float(x) else g.Max(x, g.like(x, 0)))
op("leaky_relu", negative_slope="alpha")(lambda g, x, *, alpha=0.02: g.LeakyRelu(x, alpha=float(alpha)))
op("elu")(lambda g, x, *, alpha=1.0: g.Elu(x, alpha=float(alpha)))
op("selu")(lambda g, x, *, scale=1.0507009873554805, alpha=1.6732632423543772: g.Selu(x, gamma=scale, alpha=alpha))
op("gelu")(lambda g, x, *, approximate=False: g.Gelu(x, approximate="tanh" if approximate else "none"))
op("hardsigmoid hard_sigmoid")(lambda g, x, *, slope=0.2, offset=0.5: g.HardSigmoid(x, alpha=slope, beta=offset))
op("swish silu")(lambda g, x, *, beta=1.0: g.Mul(x, g.Sigmoid(g.mul(x, beta))))
op("logsigmoid")(lambda g, x: g.Neg(g.Softplus(g.Neg(x))))
op("tanh_shrink")(lambda g, x: g.Sub(x, g.Tanh(x)))
op("stanh")(lambda g, x, *, scale_a=0.67, scale_b=1.7159: g.mul(g.Tanh(g.mul(x, scale_a)), scale_b))
op("softmax")(lambda g, x, *, axis=-1: _along(partial(g.Softmax, axis=axis), g, x))
op("log_softmax")(lambda g, x, *, axis=-1: _along(lambda v: g.LogSoftmax(shifted(g, v, axis), axis=axis), g, x))


def shifted(g: Context, logits: Value, axis: int) -> Value:
    """Paddle's CPU kernels keep each logit within 64 of the largest, which shows in a softmax's logarithm."""
    return g.Max(g.Sub(logits, g.reduce("Max", logits, [axis], True)), g.like(logits, -64))


def _along(function: Callable[[Value], Value], g: Context, x: Value) -> Value:
    return g.reshape(function(g.reshape(x, [1])), []) if x.shape == () else function(x)


@op("trunc")
def truncate(g: Context, x: Value) -> Value:
    return g.Mul(g.Sign(x), g.Floor(g.Abs(x))) if is_float(x) else x


def round_half_away(g: Context, x: Value) -> Value:
    size = g.Abs(x)
    whole = g.Floor(size)  # Adding a half first would round the largest float below 0.5 up.
    up = g.cast(g.GreaterOrEqual(g.Sub(size, whole), g.like(x, 0.5)), x.dtype)
    return g.Mul(g.Sign(x), g.Add(whole, up))


@op("round")
def round_(g: Context, x: Value, *, decimals: int = 0) -> Value:
    if not is_float(x):
        return x
    nearest = g.Round if g.version >= (3, 1) else partial(round_half_away, g)
    if decimals < 0:
        return g.mul(nearest(g.div(x, 10.0**-decimals)), 10.0**-decimals)
    return g.div(nearest(g.mul(x, 10.0**decimals)), 10.0**decimals)


@op("log1p")
def log1p(g: Context, x: Value) -> Value:
    # Scaling by x / (u - 1) undoes the rounding of u = 1 + x, which would otherwise swamp a small x.
    x = _real(g, x)
    u = g.add(x, 1)
    exact = g.Mul(g.Log(u), g.Div(x, g.add(u, -1)))
    return g.Where(g.Or(g.Equal(u, g.like(x, 1)), g.Equal(x, g.like(x, math.inf))), x, exact)


@op("expm1")
def expm1(g: Context, x: Value) -> Value:
    x = _real(g, x)
    return g.Mul(g.Tanh(g.mul(x, 0.5)), g.add(g.Exp(x), 1))


@op("logit")
def logit(g: Context, x: Value, *, eps: float = 1e-6) -> Value:
    x = clip(g, x, eps, 1 - eps) if eps else x
    return g.Log(g.Div(x, g.Sub(g.like(x, 1), x)))


@op("pow", "X FactorTensor", factor="y")
def power(g: Context, x: Value, y: Scalar = 1.0) -> Value:
    return g.Pow(x, g.like(x, y))


@op("scale", "X ScaleTensor")
def scale_(g: Context, x: Value, scale: Scalar = 1.0, *, bias: float = 0.0, bias_after_scale: bool = True) -> Value:
    if x.dtype == T.BOOL:
        return g.cast(scale_(g, g.cast(x, T.INT32), scale, bias=bias, bias_after_scale=bias_after_scale), T.BOOL)
    return g.add(g.mul(x, scale), bias) if bias_after_scale else g.mul(g.add(x, bias), scale)


op("increment", step="value")(lambda g, x, *, value=1.0: g.add(x, value))


@op("clip", "X Min Max", min="low", max="high")
def clip(g: Context, x: Value, low: Scalar, high: Scalar) -> Value:
    def bound(limit: Scalar) -> Value:
        if is_float(x) or (value := number(limit)) is None:
            return g.like(x, limit)
        extremes = np.iinfo(dtype_of(x).numpy())  # "No bound" is stored as a float, which may lie out of range.
        return g.like(x, int(min(max(value, extremes.min), extremes.max)))

    return g.Clip(x, bound(low), bound(high))


op("relu6")(lambda g, x, *, threshold=6.0: clip(g, x, 0, threshold))
op("hardtanh brelu")(lambda g, x, *, t_min=0.0, t_max=24.0: clip(g, x, t_min, t_max))


@op("hardswish hard_swish")
def hardswish(g: Context, x: Value, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0) -> Value:
    if (threshold, scale, offset) == (6, 6, 3):
        return g.HardSwish(x)
    return g.div(g.Mul(x, clip(g, g.add(x, offset), 0, threshold)), scale)


@op("softplus")
def softplus(g: Context, x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = g.mul(x, beta)
    y = g.div(g.Softplus(scaled), beta)
    # From 20 on, the two sides agree to float32's precision.
    return y if threshold >= 20 and x.dtype != T.DOUBLE else g.Where(g.Greater(scaled, g.like(x, threshold)), x, y)


op("mish", **{"lambda": "threshold"})(lambda g, x, *, threshold=20.0: g.Mul(x, g.Tanh(softplus(g, x, 1, threshold))))


@op("celu")
def celu(g: Context, x: Value, *, alpha: float = 1.0) -> Value:
    return g.Where(g.Less(x, g.like(x, 0)), g.mul(g.add(g.Exp(g.div(x, alpha)), -1), alpha), x)


@op("hardshrink hard_shrink")
def hardshrink(g: Context, x: Value, *, threshold: float = 0.5) -> Value:
    return g.Where(g.LessOrEqual(g.Abs(x), g.like(x, threshold)), g.like(x, 0), x)


@op("softshrink", **{"lambda": "threshold"})
def softshrink(g: Context, x: Value, *, threshold: float = 0.5) -> Value:
    return g.Sub(x, clip(g, x, -threshold, threshold))


@op("thresholded_relu")
def thresholded_relu(g: Context, x: Value, *, threshold: float = 1.0, value: float = 0.0) -> Value:
    return g.Where(g.Greater(x, g.like(x, threshold)), x, g.like(x, value))


@op("prelu", "X Alpha")
def prelu(g: Context, x: Value, alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    if mode == "all":
        alpha = g.reshape(alpha, [] if x.shape == () else [1])
    elif mode == "channel":
        alpha = g.reshape(alpha, [-1] if data_format.endswith("C") else [-1] + [1] * (rank(x) - 2))
    return g.PRelu(x, g.cast(alpha, x.dtype))


@op("rrelu")
def rrelu(g: Context, x: Value, *, lower: float = 1 / 8, upper: float = 1 / 3, is_test: bool = True) -> Value:
    _require_test_mode(g, is_test)
    return g.LeakyRelu(x, alpha=(lower + upper) / 2)


def _require_test_mode(g: Context, is_test: bool) -> None:
    # Paddle's predictor puts every op of a legacy model in test mode, whatever the file says.
    if not is_test and g.scope.program.is_pir:
        raise Decline("it was saved in training mode; call eval() on the model before saving it")


@op("dropout", "X Seed -", dropout_prob="p", dropout_implementation="mode")
def dropout(
    g: Context,
    x: Value,
    seed: Value | None = None,
    p: Scalar = 0.5,
    *,
    mode: str = "downgrade_in_infer",
    is_test: bool = True,
) -> Value:
    _require_test_mode(g, is_test or number(p) == 0)
    if mode == "upscale_in_train":
        return x
    kept = g.like(x, p)
    return g.mul(x, g.Sub(g.like(x, 1), kept) if constant(kept) is None else 1 - number(p))
