"""Reductions, softmax, norms and running sums."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.functions import identity
from graphferry.backends.cuda.lowering import Across, Lowering
from graphferry.backends.cuda.ops.movement import axis_of, sliced
from graphferry.backends.cuda.ops.registry import HOST_OPS, LIMITS, first_output_only, op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import ceil_div, product, unravel
from graphferry.backends.cuda.symbolic.scalars import BOOL, FLOAT32, INT64, Scalar, call, where
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor, replaced
from graphferry.errors import InputError

SCAN_CHUNK = 512
Fold = Callable[[Lowering, Tensor, Sequence[int]], Tensor]


def fold(lower: Lowering, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
    if x.dtype == BOOL:
        return lower.cast(fold(lower, kind, lower.cast(x, np.dtype(np.uint8)), axes), BOOL)
    lengths = [x.shape[axis] for axis in axes]
    count = product(lengths)
    if not lower.on_host or not isinstance(count, int):
        return lower.reduce(kind, x, axes)

    def at(index: Index) -> Scalar:
        places = (dict(zip(axes, unravel(n, lengths), strict=True)) for n in range(count))
        values = [x.at(tuple(place.get(axis, i) for axis, i in enumerate(index))) for place in places]
        return functools.reduce(functools.partial(call, kind), values or [identity(kind, x.dtype)])

    return Tensor([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, at)


def mean(lower: Lowering, x: Tensor, axes: Sequence[int]) -> Tensor:
    count = product(x.shape[axis] for axis in axes)
    return lower.map(lambda total: total / scalars.index(count or 1, total.dtype), fold(lower, "add", x, axes))


def _summing(before: Callable[[Scalar], Scalar], after: str | None = None) -> Fold:
    def reduced(lower: Lowering, x: Tensor, axes: Sequence[int]) -> Tensor:
        total = fold(lower, "add", lower.map(before, lower.widened(x)), axes)
        return total if after is None else lower.map(lambda value: call(after, value.to(FLOAT32)), total)

    return reduced


def _log_sum_exp(lower: Lowering, x: Tensor, axes: Sequence[int]) -> Tensor:
    x = lower.cast(lower.plain(x), FLOAT32)
    level = lower.map(lambda peak: where(call("abs", peak) < np.inf, peak, 0), fold(lower, "max", x, axes))
    total = fold(lower, "add", lower.map(lambda value, base: call("exp", value - base), x, level), axes)
    return lower.map(lambda value, base: call("log", value) + base, total, level)


def _without(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduction(function: Fold) -> Callable[..., Tensor]:
    def lowered(
        lower: Lowering, x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = sorted({axis_of(axis, x.rank) for axis in lower.fixed(axes)})
        chosen = chosen if chosen or noop_with_empty_axes else list(range(x.rank))
        result = lower.cast(function(lower, x, chosen), x.dtype)
        return result if keepdims else _without(result, chosen)

    return lowered


def _plainly(kind: str) -> Fold:
    return lambda lower, x, axes: fold(lower, kind, x, axes)


_FOLDS: dict[str, Fold] = {
    **{name: _plainly(kind) for name, kind in {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}.items()},
    "Mean": mean,
    "L1": _summing(lambda x: call("abs", x)),
    "L2": _summing(lambda x: x * x, "sqrt"),
    "SumSquare": _summing(lambda x: x * x),
    "LogSum": _summing(lambda x: x, "log"),
    "LogSumExp": _log_sum_exp,
}
for _name, _function in _FOLDS.items():
    op(f"Reduce{_name}", sizes=(1,))(_reduction(_function))
HOST_OPS.update(("ReduceSum", "ReduceProd", "ReduceMax", "ReduceMin"))


def _extreme_position(kind: str) -> Callable[..., Tensor]:
    def lowered(lower: Lowering, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis, x = axis_of(axis, x.rank), lower.plain(x)
        if x.shape[axis] == 0:
            raise InputError("an empty axis has no extreme")
        pick = "max" if select_last_index else "min"
        places = Tensor(x.shape, INT64, lambda index: scalars.index(index[axis]))

        def candidate(value: Scalar, extreme: Scalar, place: Scalar) -> Scalar:
            return where(call("eq", value, extreme) | call("ne", value, value), place, identity(pick, INT64))

        result = fold(lower, pick, lower.map(candidate, x, fold(lower, kind, x, [axis]), places), [axis])
        return result if keepdims else _without(result, [axis])

    return lowered


op("ArgMax")(_extreme_position("max"))
op("ArgMin")(_extreme_position("min"))


def _softmax(logarithm: bool) -> Callable[..., Tensor]:
    def lowered(lower: Lowering, x: Tensor, *, axis: int = -1) -> Tensor:
        def body(x: Tensor, across: Across) -> Tensor:
            shifted = lower.map(Scalar.__sub__, x, across("max", x))
            powers = lower.map(lambda value: call("exp", value), shifted)
            if logarithm:
                return lower.map(lambda value, total: value - call("log", total), shifted, across("add", powers))
            return lower.map(lambda value, total: value * (1 / total), powers, across("add", powers))

        return lower.rowwise(x, [axis_of(axis, x.rank)], body)

    return lowered


softmax = op("Softmax")(_softmax(False))
op("LogSoftmax")(_softmax(True))


def normalized(lower: Lowering, x: Tensor, axes: Sequence[int], epsilon: float, *affine: Tensor | None) -> Tensor:
    share = 1 / scalars.index(product(x.shape[axis] for axis in axes), FLOAT32)

    def body(x: Tensor, across: Across) -> Tensor:
        centred = lower.map(lambda value, total: value - total * share, x, across("add", x))
        squares = across("add", lower.map(lambda value: value * value, centred))
        result = lower.map(lambda value, total: value * call("rsqrt", total * share + epsilon), centred, squares)
        for function, tensor in zip((Scalar.__mul__, Scalar.__add__), affine, strict=True):
            result = result if tensor is None else lower.map(function, result, lower.broadcast(tensor, x.shape))
        return result

    return lower.rowwise(x, axes, body)


@op("LayerNormalization")
def layer_norm(
    lower: Lowering,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    return normalized(lower, x, range(axis_of(axis, x.rank), x.rank), epsilon, scale, bias)


LIMITS("LayerNormalization")(first_output_only)


@op("InstanceNormalization")
def instance_norm(lower: Lowering, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return normalized(lower, x, range(2, x.rank), epsilon, scale.along(1, x.rank), bias.along(1, x.rank))


@op("GroupNormalization")
def group_norm(
    lower: Lowering, x: Tensor, *affine: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    channels = lower.shape([num_groups, x.shape[1] // num_groups])
    lower.require([product(channels)], [x.shape[1]], "channel counts")
    grouped = x.reshape(replaced(x.shape, 1, *channels))
    scale, bias = (tensor.reshape((*channels, *[1] * (x.rank - 2))) for tensor in affine)
    return normalized(lower, grouped, range(2, grouped.rank), epsilon, scale, bias).reshape(x.shape)


@op("LpNormalization")
def lp_norm(lower: Lowering, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    def body(x: Tensor, across: Across) -> Tensor:
        total = across("add", lower.map(lambda value: call("abs", value) if p == 1 else value * value, x))
        return lower.map(lambda v, t: where(call("eq", t, 0), 0, v / (t if p == 1 else call("sqrt", t))), x, total)

    return lower.rowwise(x, [axis_of(axis, x.rank)], body)


@op("LRN")
def local_response_norm(
    lower: Lowering, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = lower.widened(lower.plain(x))

    def at(index: Index) -> Scalar:
        taps = [wide.padded(replaced(index, 1, index[1] + n - (size - 1) // 2), 0, [1]) for n in range(size)]
        squares: Any = sum(tap * tap for tap in taps)
        return (wide.at(index) * call("pow", squares * (alpha / size) + bias, -beta)).to(x.dtype)

    return Tensor(x.shape, x.dtype, at)


@op("CumSum", sizes=(1,))
def cumulative_sum(lower: Lowering, x: Tensor, axes: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis_of(lower.fixed(axes)[0], x.rank)
    length = x.shape[axis]
    if x.size == 0:
        return x
    source = sliced(lower, x, axis, length - 1, length, -1) if reverse else x
    result = _scanned(lower, lower.widened(source), axis, exclusive)
    return lower.cast(sliced(lower, result, axis, length - 1, length, -1) if reverse else result, x.dtype)


def _scanned(lower: Lowering, x: Tensor, axis: int, shift: int) -> Tensor:
    """Scans chunks of the axis, then adds to each the totals of those before it."""
    length = x.shape[axis]
    width = max(2, min(length, SCAN_CHUNK)) if isinstance(length, int) else SCAN_CHUNK
    (count,) = lower.shape([ceil_div(length, width)])

    def chunked(index: Index) -> Scalar:
        return x.padded((*index[:axis], index[-2] * width + index[-1] - shift, *index[axis:-2]), 0, [axis])

    chunks = Tensor((*replaced(x.shape, axis), count, width), x.dtype, chunked)
    local = lower.rowwise(chunks, [x.rank], lambda row, across: across("cumsum", row))
    if count != 1:
        ends = local
        earlier = Tensor(
            (*chunks.shape[:-1], count),
            x.dtype,
            lambda i: scalars.masked(ends.at((*i[:-2], i[-1], width - 1)), [scalars.below(i[-1], i[-2])]),
        )
        local = lower.map(Scalar.__add__, local, lower.reduce("add", earlier, [x.rank]))
    return local.view(x.shape, lambda i: (*replaced(i, axis), i[axis] // width, i[axis] % width))
