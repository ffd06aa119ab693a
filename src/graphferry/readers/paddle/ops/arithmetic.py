"""Functions of several tensors, element by element, and products."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of, is_float, rank
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.pointwise import truncate
from graphferry.readers.paddle.program import T

Binary = Callable[[Context, Value, Value], Value]


def _promoted(x: Value, y: Value) -> T:
    a, b = dtype_of(x), dtype_of(y)
    if a == b or is_float(x) != is_float(y):
        return a if is_float(x) or a == b else b
    if (x.shape == ()) != (y.shape == ()) and T.BOOL not in (a, b):
        return b if x.shape == () else a
    return (
        T.FLOAT
        if T.BFLOAT16 in (a, b) and a.bitwidth == b.bitwidth
        else T.from_numpy(np.result_type(a.numpy(), b.numpy()))
    )


def binary(names: str, slots: str = "X Y") -> Callable[[Binary], Binary]:
    def register(function: Binary) -> Binary:
        @op(names, slots)
        def convert(g: Context, x: Value, y: Value, *, axis: int = -1) -> Value:
            if axis != -1 and rank(x) != rank(y):  # The operand of lower rank lines up from `axis`.
                low, high = sorted((rank(x), rank(y)))
                start = axis if axis >= 0 else high - low + axis + 1
                x, y = (g.unsqueeze(v, *range(low, high - start)) if rank(v) == low else v for v in (x, y))
            dtype = _promoted(x, y)
            return function(g, g.cast(x, dtype), g.cast(y, dtype))

        return function

    return register


def _direct(name: str, for_booleans: str = "") -> Binary:
    def function(g: Context, x: Value, y: Value) -> Value:
        if x.dtype == T.BOOL and not for_booleans:
            x, y = g.cast(x, T.INT32), g.cast(y, T.INT32)
        return g.node(for_booleans if x.dtype == T.BOOL else name, x, y)

    return function


def _extreme(plain: Binary, comparison: str) -> Binary:
    """Before Paddle 3.1, a NaN won only as the second operand."""
    return lambda g, x, y: (
        g.Where(g.node(comparison, x, y), x, y) if g.version < (3, 1) and is_float(x) else plain(g, x, y)
    )


@binary("equal")
def equal(g: Context, x: Value, y: Value) -> Value:
    """Paddle takes floats that are very near to be equal."""
    if not is_float(x):
        return g.Equal(x, y)
    return g.Or(g.Equal(x, y), g.Less(g.Abs(g.Sub(x, y)), g.like(x, 1e-8 if g.version < (3, 1) else 1e-15)))


def _logical(name: str) -> Callable[[Context, Value, Value], Value]:
    return lambda g, x, y: g.node(name, g.cast(x, T.BOOL), g.cast(y, T.BOOL))


binary("add elementwise_add")(_direct("Add", "Or"))
binary("subtract elementwise_sub")(_direct("Sub", "Xor"))
binary("multiply elementwise_mul")(_direct("Mul", "And"))
binary("divide elementwise_div")(_direct("Div"))
binary("maximum elementwise_max")(_extreme(_direct("Max", "Or"), "Greater"))
binary("minimum elementwise_min")(_extreme(_direct("Min", "And"), "Less"))
binary("elementwise_pow")(_direct("Pow"))
binary("not_equal")(lambda g, x, y: g.Not(equal(g, x, y)))
binary("greater_than")(_direct("Greater"))
binary("greater_equal")(_direct("GreaterOrEqual"))
binary("less_than")(_direct("Less"))
binary("less_equal")(_direct("LessOrEqual"))
binary("fmax elementwise_fmax")(lambda g, x, y: g.Max(*_without_nan(g, x, y)))
binary("fmin elementwise_fmin")(lambda g, x, y: g.Min(*_without_nan(g, x, y)))
for _name in ("And", "Or", "Xor"):
    binary(f"bitwise_{_name.lower()}")(_direct(f"Bitwise{_name}", _name))
    op(f"logical_{_name.lower()}", "X Y")(_logical(_name))

binary("heaviside elementwise_heaviside")(
    lambda g, x, y: g.Where(g.Equal(x, g.like(x, 0)), y, g.cast(g.Greater(x, g.like(x, 0)), x.dtype))
)
op("add_n", "X*")(lambda g, xs: reduce(g.Add, xs))
op("where", "Condition X Y")(lambda g, condition, x, y: g.where(condition, x, y))
op("masked_fill", "x mask value", "out")(
    lambda g, x, mask, value: g.where(g.cast(mask, T.BOOL), g.cast(value, x.dtype), x)
)
op("lerp", "X Y Weight")(lambda g, x, y, weight: g.Add(x, g.Mul(weight, g.Sub(y, x))))


def _without_nan(g: Context, x: Value, y: Value) -> tuple[Value, Value]:
    return (g.Where(g.IsNaN(x), y, x), g.Where(g.IsNaN(y), x, y)) if is_float(x) else (x, y)


@op("isclose", "Input Other Rtol Atol")
def isclose(g: Context, x: Value, y: Value, rtol: Any = 1e-5, atol: Any = 1e-8, *, equal_nan: bool = False) -> Value:
    # The legacy format writes the tolerances as text.
    rtol, atol = (float(tolerance) if isinstance(tolerance, str) else tolerance for tolerance in (rtol, atol))
    gap = g.Abs(g.Sub(x, y))
    allowed = g.cast(g.add(g.mul(g.cast(g.Abs(y), T.DOUBLE), rtol), atol), x.dtype)
    close = g.Or(g.Equal(x, y), g.LessOrEqual(gap, allowed))
    return g.Or(close, g.And(g.IsNaN(x), g.IsNaN(y))) if equal_nan else close


@op("swiglu")
def swiglu(g: Context, x: Value, y: Value | None = None) -> Value:
    gate, y = g.Split(x, axis=-1, num_outputs=2, outputs=2) if y is None else (x, y)
    return g.Mul(g.Mul(gate, g.Sigmoid(gate)), y)


@binary("remainder elementwise_mod")
def remainder(g: Context, x: Value, y: Value) -> Value:
    if not is_float(x):
        return g.Mod(x, y)
    rest = g.Mod(x, y, fmod=1)
    return g.Where(g.Less(g.Mul(g.Sign(rest), g.Sign(y)), g.like(x, 0)), g.Add(rest, y), rest)


@binary("floor_divide elementwise_floordiv")
def floor_divide(g: Context, x: Value, y: Value) -> Value:
    if g.version < (2, 6):  # Despite the name, it rounded towards zero.
        return truncate(g, g.Div(x, y))
    whole = g.Div(g.Sub(x, remainder(g, x, y)), y)
    return g.Where(g.Equal(y, g.like(y, 0)), g.Div(x, y), g.Round(whole)) if is_float(x) else whole


binary("trunc_divide")(lambda g, x, y: truncate(g, g.Div(x, y)))
binary("copysign")(lambda g, x, y: g.Where(g.sign_bit(y), g.Neg(g.Abs(x)), g.Abs(x)))


@binary("atan2", "X1 X2")
def atan2(g: Context, y: Value, x: Value) -> Value:
    if not is_float(x):
        y, x = g.cast(y, T.DOUBLE), g.cast(x, T.DOUBLE)
    return g.atan2(y, x)


@op(
    "matmul matmul_v2 legacy_matmul bmm",
    "X Y",
    trans_x="transpose_x",
    trans_y="transpose_y",
    transpose_X="transpose_x",
    transpose_Y="transpose_y",
)
def matmul(
    g: Context, x: Value, y: Value, *, transpose_x: bool = False, transpose_y: bool = False, alpha: float = 1.0
) -> Value:
    x, y = (g.move_axis(v, -1, -2) if flip and rank(v) > 1 else v for v, flip in ((x, transpose_x), (y, transpose_y)))
    return g.mul(g.MatMul(x, y), alpha)


@op("mul matmul_with_flatten", "X Y")
def flattened_matmul(g: Context, x: Value, y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    if rank(y) == 2 and rank(x) == x_num_col_dims + 1:
        return g.MatMul(x, y)
    product = g.MatMul(g.Flatten(x, axis=x_num_col_dims), g.Flatten(y, axis=y_num_col_dims))
    return g.reshape(product, g.sizes(x, 0, x_num_col_dims) + g.sizes(y, y_num_col_dims))


@op("fc", "Input W Bias")
def fully_connected(
    g: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
) -> Value:
    y = flattened_matmul(g, x, weight, x_num_col_dims=in_num_col_dims)
    y = y if bias is None else g.Add(y, g.reshape(bias, [-1]))
    return g.Relu(y) if activation_type == "relu" else y


@op("linear_v2")
def linear(g: Context, x: Value, weight: Value, bias: Value, *, transpose_weight: bool = False) -> Value:
    return g.Add(matmul(g, x, weight, transpose_y=transpose_weight), bias)


@op("addmm baddbmm", "Input X Y", Alpha="alpha", Beta="beta")
def addmm(g: Context, start: Value, x: Value, y: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return g.Add(g.mul(start, beta), g.mul(g.MatMul(x, y), alpha))


op("mv", "X Vec")(lambda g, x, vector: g.MatMul(x, vector))
op("dot", "X Y")(lambda g, x, y: g.reduce("Sum", g.Mul(x, y), [-1]))


@op("einsum", "Operands*")
def einsum(g: Context, operands: list[Value], *, equation: str) -> Value:
    # ONNX Runtime takes only lower-case labels.
    labels = dict(zip(sorted(set(re.findall("[a-zA-Z]", equation))), "abcdefghijklmnopqrstuvwxyz", strict=False))
    return g.Einsum(*operands, equation="".join(labels.get(c, c) for c in equation.replace(" ", "")))
