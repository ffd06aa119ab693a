"""Standard ops in NumPy, for values that are known when the model is built.

An op is a function of its inputs, by position, and its attributes, as keywords. One that meets a case whose result
runtimes may disagree on raises, and the node is left for run time.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.registry import Decline, Registry

Array = np.ndarray
EVALUATORS = Registry()
EVALUATORS.update(
    Abs=np.abs, Add=np.add, And=np.logical_and, BitwiseAnd=np.bitwise_and, BitwiseNot=np.invert,
    BitwiseOr=np.bitwise_or, BitwiseXor=np.bitwise_xor, Ceil=np.ceil, Cos=np.cos, Equal=np.equal, Exp=np.exp,
    Floor=np.floor, Greater=np.greater, GreaterOrEqual=np.greater_equal, Identity=np.asarray, IsNaN=np.isnan,
    Less=np.less, LessOrEqual=np.less_equal, Log=np.log, MatMul=np.matmul, Mul=np.multiply, Neg=np.negative,
    Not=np.logical_not, Or=np.logical_or, Reciprocal=np.reciprocal, Round=np.rint, Sign=np.sign, Sin=np.sin,
    Sqrt=np.sqrt, Sub=np.subtract, Tanh=np.tanh, Where=np.where, Xor=np.logical_xor,
    Concat=lambda *xs, axis: np.concatenate(xs, axis),
    Erf=lambda x: np.vectorize(math.erf, otypes=[x.dtype])(x),
    Expand=lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    Flatten=lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    Gather=lambda x, indices, axis=0: np.take(x, indices, axis),
    Max=lambda *xs: reduce(np.maximum, xs),
    Min=lambda *xs: reduce(np.minimum, xs),
    Relu=lambda x: np.maximum(x, 0),
    Sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    Squeeze=lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.flat)),
    Sum=lambda *xs: reduce(np.add, xs),
    Tile=np.tile,
    Transpose=lambda x, perm=None: np.transpose(x, perm),
    Trilu=lambda x, k=0, upper=1: (np.triu if upper else np.tril)(x, np.asarray(k).item()),
    Unsqueeze=lambda x, axes: np.expand_dims(x, tuple(axes.flat)),
)  # fmt: skip


def evaluate(node: ir.Node, inputs: Sequence[Array | None]) -> list[Array] | None:
    """The node's outputs, or None if they must be left for run time."""
    if node.domain or node.op_type not in EVALUATORS:
        return None
    try:
        with np.errstate(all="ignore"):
            results = EVALUATORS[node.op_type](*inputs, **{k: a.value for k, a in node.attributes.items()})
    except (Decline, ArithmeticError, LookupError, TypeError, ValueError):  # It may be in a branch that never runs.
        return None
    if node.op_type == "Split":
        return list(results) if len(results) == len(node.outputs) else None
    return [np.asarray(results)]


@EVALUATORS("Cast")
def _cast(x: Array, *, to: int, saturate: int = 1) -> Array:
    dtype = ir.DataType(to).numpy()
    if x.dtype.kind == "f" and dtype.kind in "iu":
        limits, wide = np.iinfo(dtype), x.astype(np.float64)
        if not np.all((wide > limits.min - 1) & (wide < limits.max + 1)):
            raise Decline("out of range")
    return x.astype(dtype)


@EVALUATORS("Div")
def _divide(a: Array, b: Array) -> Array:
    return a / b if a.dtype.kind == "f" else (a - _modulo(a, b, fmod=1)) // b  # Integers round towards zero.


@EVALUATORS("Mod")
def _modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    if not b.all():
        raise Decline("division by zero")
    return np.fmod(a, b) if fmod else np.mod(a, b)


@EVALUATORS("Pow")
def _power(x: Array, exponent: Array) -> Array:
    return _cast(np.power(x.astype(np.float64), exponent), to=ir.DataType.from_numpy(x.dtype))


@EVALUATORS("Clip")
def _clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    limits: Any = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return np.minimum(np.maximum(x, limits.min if low is None else low), limits.max if high is None else high)


@EVALUATORS("ConstantOfShape")
def _constant_of_shape(shape: Array, *, value: ir.TensorProtocol | None = None) -> Array:
    return np.full(shape, np.float32(0) if value is None else value.numpy().reshape(()))


@EVALUATORS("Range")
def _range(start: Array, limit: Array, delta: Array) -> Array:
    bounds = [x.item() for x in (start, limit, delta)]
    if start.dtype.kind == "f" and any(n * 16 % 1 or abs(n) > 2**19 for n in bounds):
        raise Decline("the steps are rounded")
    return np.arange(*bounds).astype(start.dtype)


@EVALUATORS("Reshape")
def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape)])


def clamped_slice(start: int, end: int, step: int, length: int) -> slice:
    """ONNX's slice as Python's. They differ where a backward slice starts before the first element."""
    if step < 0 and end in (2**31 - 1, 2**63 - 1):
        raise Decline("ONNX Runtime reads this end as 'all the way', and the standard as 'nothing'")
    return slice(max(start, -length), end, step)


@EVALUATORS("Slice")
def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    index = [slice(None)] * x.ndim
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index[axis] = clamped_slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]), x.shape[axis])
    return x[tuple(index)]


@EVALUATORS("Split")
def _split(x: Array, sizes: Array | None = None, *, axis: int = 0, num_outputs: int = 1) -> list[Array]:
    lengths = [-(-x.shape[axis] // num_outputs)] * num_outputs if sizes is None else sizes.tolist()
    return np.split(x, np.cumsum(lengths[:-1], dtype=np.int64), axis)


@EVALUATORS("ScatterND")
def _scatter(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    if reduction != "none":
        raise Decline("only plain updates")
    result = x.copy()
    result[tuple(np.moveaxis(indices, -1, 0))] = updates
    return result


@EVALUATORS("Pad")
def _pad(x: Array, pads: Array, value: Array | None = None, *, mode: str = "constant") -> Array:
    if mode != "constant":
        raise Decline("only constant padding")
    return np.pad(x, pads.reshape(2, x.ndim).T, constant_values=0 if value is None else value.item())


def _reduce(
    function: Callable[..., Array],
    x: Array,
    axes: Array | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Array:
    chosen = () if axes is None else tuple(axes.flat)
    if not chosen and noop_with_empty_axes:
        return x
    if x.size == 0 or np.isnan(x).any():
        raise Decline("runtimes differ")
    wide = x.astype(np.float64) if x.dtype.kind == "f" else x
    return np.asarray(function(wide, axis=chosen or None, keepdims=bool(keepdims))).astype(x.dtype)


for _function in (np.sum, np.prod, np.max, np.min, np.mean):
    EVALUATORS[f"Reduce{_function.__name__.title()}"] = partial(_reduce, _function)
