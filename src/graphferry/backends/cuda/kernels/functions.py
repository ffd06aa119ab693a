"""How Triton spells each scalar function, reduction and type."""

from typing import Any

import numpy as np

from graphferry.backends.cuda.symbolic.scalars import BOOL, FLOAT16, Scalar, const

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LIBDEVICE = "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh rint log1p expm1"

# "name.float16" and "name.f" (a NumPy kind) take precedence over "name". Floats are float32 in registers;
# a float16 variant may be as coarse as that type's rounding.
FUNCTIONS = {
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in (_OPERATORS | _COMPARISONS).items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log", "floor", "ceil", "erf")},
    **{name: f"libdevice.{name}({{0}})" for name in _LIBDEVICE.split()},
    "highest": "{0}",  # marks a value whose store keeps the highest of those that go to one place
    "invert": "~{0}",
    "invert.b": "{0} == 0",
    "where": "tl.where({0}, {1}, {2})",
    "div": "{0} // tl.where({1} == 0, 1, {1})",
    "div.f": "tl.div_rn({0}, {1})",
    "div.float64": "{0} / {1}",
    "div.float16": "{0} / {1}",
    "fmod": "{0} % tl.where({1} == 0, 1, {1})",
    "fmod.f": "libdevice.fmod({0}, {1})",
    "mod": "floor_mod({0}, tl.where({1} == 0, 1, {1}))",
    "pow": "libdevice.pow({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "tl.rsqrt({0})",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "min.f": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "max.f": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "gelu": "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
    "gelu.float16": "0.5 * {0} + 0.5 * {0} * half_tanh(gelu_angle({0}))",
    "tanh.float16": "half_tanh({0})",
}

# Along a tile's second axis. A reduction's running value is combined by the function of the same name.
REDUCTIONS = {
    "add": "tl.sum({0}, 1, keep_dims=True).to({0}.dtype)",
    "mul": "tl.reduce({0}, 1, multiply, keep_dims=True)",
    "max": "with_nans({0}, tl.max({0}, 1, keep_dims=True))",
    "min": "with_nans({0}, tl.min({0}, 1, keep_dims=True))",
    "cumsum": "tl.cumsum({0}, 1).to({0}.dtype)",
}


def identity(kind: str, dtype: np.dtype[Any]) -> Scalar:
    """The value that a reduction ignores."""
    if kind not in ("max", "min"):
        return const(kind == "mul", dtype)
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return const(limits[kind == "min"], dtype)


def storage_type(dtype: np.dtype[Any]) -> str:
    return "tl.uint8" if dtype == BOOL else f"tl.{dtype.name}"


def register_type(dtype: np.dtype[Any]) -> str:
    return "tl.int1" if dtype == BOOL else "tl.float32" if dtype == FLOAT16 else storage_type(dtype)
