"""Ops that combine, or put in order, the elements along some axes."""

import math
from typing import Any

import torch
from onnx_ir import Value
from torch import Tensor

from graphferry.graph.shorthand import END
from graphferry.readers.torch import control
from graphferry.readers.torch.context import Context
from graphferry.readers.torch.ops.table import axes_of, op
from graphferry.readers.torch.sizes import Asker

_SHORT = (torch.bool, torch.int8, torch.uint8, torch.int16)


def _wide(g: Context, x: Any, dtype: torch.dtype) -> Value:
    """ONNX Runtime reduces no short integers."""
    return g.value(g.value(x, dtype), torch.int32 if dtype in _SHORT else None)


def _reduce(g: Context, kind: str, x: Tensor, axes: Any, keep: bool) -> Value:
    wide = _wide(g, x, g.out.dtype)
    return g.node(f"Reduce{kind}", wide, axes_of(x, axes), keepdims=keep) if x.ndim else wide


@op("sum")
def sum_(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Value:
    return _reduce(g, "Sum", x, axes, keep)


@op("mean")
def mean(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Any:
    if g.recorder.sizes.follows_from_sizes(x.numel()) and not g.recorder.sizes.settled(x.numel() == 0):
        return _reduce(g, "Mean", x, axes, keep)
    # The mean of nothing is NaN, where ONNX Runtime gives 0.
    return x.sum(axes_of(x, axes), keep, dtype=g.out.dtype) / math.prod(x.shape[a] for a in axes_of(x, axes))


@op("prod")
def prod(g: Context, x: Tensor, axis: Any = None, keep: bool = False) -> Value:
    return _reduce(g, "Prod", x, axis, keep)


@op("amax max.default")
def amax(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Value:
    return _reduce(g, "Max", x, axes, keep)


@op("amin min.default")
def amin(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Value:
    return _reduce(g, "Min", x, axes, keep)


@op("any")
def any_(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Value:
    if axes == [] or not x.ndim:
        return g.value(x, torch.bool)
    most = g.ReduceMax(_wide(g, x, torch.bool), axes_of(x, axes), keepdims=keep)
    return g.Greater(most, g.value(0, torch.int32))


@op("all")
def all_(g: Context, x: Tensor, axes: Any = None, keep: bool = False) -> Value:
    return g.Not(any_(g, x.logical_not(), axes, keep))


@op("equal")
def equal(g: Context, a: Tensor, b: Tensor) -> Any:
    with g.recorder.sizes.asked_by(Asker.PROGRAM):
        same_shape = a.ndim == b.ndim and a.shape == b.shape
    return same_shape and (a == b).all().item()


def _place_of(g: Context, kind: str, x: Tensor, axis: int | None, keep: bool) -> Value:
    if axis is None or not x.ndim:
        return g.reshape(g.node(kind, _wide(g, x.flatten(), x.dtype)), [1] * x.ndim * keep)
    return g.node(kind, _wide(g, x, x.dtype), axis=axis, keepdims=keep)


@op("argmax")
def argmax(g: Context, x: Tensor, axis: int | None, keep: bool) -> Value:
    return _place_of(g, "ArgMax", x, axis, keep)


@op("argmin")
def argmin(g: Context, x: Tensor, axis: int | None, keep: bool) -> Value:
    return _place_of(g, "ArgMin", x, axis, keep)


@op("max.dim")
def max_(g: Context, x: Tensor, axis: int, keep: bool) -> tuple[Any, ...]:
    return g.value(x.amax(axis, keep)), argmax(g, x, axis, keep)


@op("min.dim")
def min_(g: Context, x: Tensor, axis: int, keep: bool) -> tuple[Any, ...]:
    return g.value(x.amin(axis, keep)), argmin(g, x, axis, keep)


@op("var.correction")
def variance(g: Context, x: Tensor, axes: Any, *, correction: Any, keepdim: bool) -> Tensor:
    axes = axes_of(x, axes)
    count = math.prod(x.shape[axis] for axis in axes)
    squares = (x - x.mean(axes, keepdim=True)).square()
    if correction == 0:
        return squares.mean(axes, keepdim)
    return squares.sum(axes, keepdim) / torch.sym_max(count - (1 if correction is None else correction), 0)


@op("linalg_vector_norm")
def vector_norm(g: Context, x: Tensor, order: float, axes: Any, keep: bool) -> Any:
    if order not in (1, 2) or not x.ndim:
        return NotImplemented
    return _reduce(g, f"L{int(order)}", x, axes, keep)


@op("softmax _softmax")
def softmax(g: Context, x: Tensor, axis: int) -> Any:
    return g.Softmax(*g.promoted(x), axis=axis) if x.ndim else g.zeros() + 1


@op("log_softmax _log_softmax")
def log_softmax(g: Context, x: Tensor, axis: int) -> Any:
    return g.LogSoftmax(*g.promoted(x), axis=axis) if x.ndim else g.zeros()


@op("cumsum")
def cumsum(g: Context, x: Tensor, axis: int) -> Value:
    return g.CumSum(_wide(g, x, g.out.dtype), axis) if x.ndim else g.value(x)


@op("cumprod")
def cumprod(g: Context, x: Tensor, axis: int) -> Value:
    """Each step multiplies by the partial product from twice as far back."""
    if not x.ndim:
        return g.value(x)
    length = x.shape[axis]

    def step(_: Any, state: list[Any]) -> tuple[Any, list[Any]]:
        y, distance = state
        back = torch.arange(length) - distance
        return 2 * distance < length, [torch.where(back >= 0, y * y[..., back.clamp_min(0)], y), 2 * distance]

    y, _ = control.loop(g.recorder, END, length > 1, [x.to(g.out.dtype).movedim(axis, -1), 1], step)
    return g.value(y.movedim(-1, axis))


@op("topk")
def topk(g: Context, x: Tensor, count: Any, axis: int, largest: bool) -> Any:
    if not x.ndim:
        return g.value(x), g.value(0)
    return g.TopK(_wide(g, x, x.dtype), [count], axis=axis, largest=largest, outputs=2)


@op("sort.default")
def sort(g: Context, x: Tensor, axis: int, descending: bool) -> Any:
    return topk(g, x, x.shape[axis] if x.ndim else 1, axis, descending)


@op("sort.stable")
def stable_sort(g: Context, x: Tensor, *, dim: int, descending: bool) -> Any:
    return sort(g, x, dim, descending)


@op("kthvalue")
def kth_value(g: Context, x: Tensor, k: Any, axis: int, keep: bool) -> Any:
    if not x.ndim:
        return g.value(x), g.value(0)
    return tuple(y.narrow(axis, k - 1, 1) if keep else y.select(axis, k - 1) for y in x.sort(axis))


@op("median.dim")
def median(g: Context, x: Tensor, axis: int, keep: bool) -> Any:
    middle, place = kth_value(g, x, (x.shape[axis] + 1) // 2 if x.ndim else 1, axis, keep)
    if not x.ndim or not x.is_floating_point():
        return middle, place
    has_nan, first = x.isnan().max(axis, keep)
    return middle.masked_fill(has_nan, math.nan), torch.where(has_nan, first, place)


@op("median.default")
def median_of_all(g: Context, x: Tensor) -> Tensor:
    return x.flatten().median(0)[0]


@op("cdist")
def distances(g: Context, a: Tensor, b: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], order, -1)


@op("mode")
def mode(g: Context, x: Tensor, axis: int, keep: bool) -> Any:
    """The smallest of the most frequent values, and its last place."""
    if not x.ndim:
        return g.value(x), g.value(0)
    ordered, places = x.sort(axis)
    run = (ordered != ordered.roll(1, axis)).cumsum(axis)
    run = run - run.amin(axis, keepdim=True)
    lengths = torch.zeros_like(run).scatter_add(axis, run, torch.ones_like(run))
    last = lengths.cumsum(axis).gather(axis, lengths.argmax(axis, keepdim=True)) - 1
    found = [y.gather(axis, last) for y in (ordered, places)]
    return tuple(y if keep else y.select(axis, 0) for y in found)
