"""Ops that are a few lines of other ops."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.movement import axis_of
from graphferry.backends.cuda.ops.products import matmul
from graphferry.backends.cuda.ops.reductions import fold, mean
from graphferry.backends.cuda.ops.registry import LIMITS, OPS, op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import Int, product
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, INT32, Scalar, call, where
from graphferry.backends.cuda.symbolic.tensors import Tensor, replaced
from graphferry.errors import InputError
from graphferry.registry import Decline

Labels = list[str]


def _labels(term: str, rank: int) -> Labels:
    """A label for each axis. Those that an ellipsis stands for are numbered from its end."""
    head, dots, tail = term.partition("...")
    return [*head, *(f".{n}" for n in range(rank - len(head + tail), 0, -1) if dots), *tail]


@op("Einsum")
def einsum(lower: Lowering, *operands: Tensor, equation: str) -> Tensor:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(sources.split(","), operands, strict=True)]
    sizes: dict[str, Int] = {}
    for term, x in zip(terms, operands, strict=True):
        if len(term) != x.rank:
            raise InputError(f"a tensor of shape {lower.show(x.shape)} doesn't fit the equation")
        for label, size in zip(term, x.shape, strict=True):
            (sizes[label],) = lower.joint_shape((sizes.get(label, 1),), (size,))
    if not arrow:
        target = "..." + "".join(sorted(label for label in sizes if sources.count(label) == 1 and label.isalpha()))
    wanted = _labels(target, len(target.replace("...", "")) + sum(label[0] == "." for label in sizes))

    def arranged(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        """An axis for each group. A repeated label takes the diagonal, and one in no group is summed over."""
        kept = [label for group in groups for label in group]
        order = list(dict.fromkeys([*kept, *labels]))
        x = lower.broadcast(x, tuple(sizes[label] for label in labels))
        if len(order) == x.rank:
            x = x.permute([labels.index(label) for label in order])
        else:
            x = x.view([sizes[label] for label in order], lambda i: [i[order.index(label)] for label in labels])
        x = lower.cast(fold(lower, "add", x, range(len(kept), x.rank)), x.dtype) if len(kept) < x.rank else x
        return x.reshape([product(sizes[label] for label in group) for group in groups])

    result, labels = operands[0], terms[0]
    for number, (x, term) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        later = set(wanted).union(*terms[number:])
        batch, rows, columns, depth = (
            [label for label in sizes if (label in labels, label in term, label in later) == kind]
            for kind in ((1, 1, 1), (1, 0, 1), (0, 1, 1), (1, 1, 0))
        )
        left, right = arranged(result, labels, batch, rows, depth), arranged(x, term, batch, depth, columns)
        labels = [*batch, *rows, *columns]
        result = matmul(lower, left, right) if depth else lower.map(Scalar.__mul__, left, right)
        result = result.reshape([sizes[label] for label in labels])
    return arranged(result, labels, *([label] for label in wanted))


@op("Hardmax")
def hardmax(lower: Lowering, x: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, x.rank)
    if x.size == 0:
        return x
    best = OPS["ArgMax"](lower, x, axis=axis)
    return Tensor(
        x.shape, x.dtype, lambda i: call("eq", best.at(replaced(i, axis, 0)), scalars.index(i[axis])).to(x.dtype)
    )


def _powers(lower: Lowering, x: Tensor, p: int) -> Tensor:
    return lower.map(lambda value: functools.reduce(Scalar.__mul__, [call("abs", value)] * p), lower.widened(x))


@op("LpPool")
def lp_pool(lower: Lowering, x: Tensor, *, kernel_shape: Sequence[int], p: int = 2, **geometry: Any) -> Tensor:
    means = OPS["AveragePool"](lower, _powers(lower, x, p), kernel_shape=kernel_shape, count_include_pad=1, **geometry)
    return lower.map(lambda value: call("pow", value * math.prod(kernel_shape), 1 / p).to(x.dtype), means)


@op("GlobalLpPool")
def global_lp_pool(lower: Lowering, x: Tensor, *, p: int = 2) -> Tensor:
    totals = fold(lower, "add", _powers(lower, x, p), range(2, x.rank))
    return lower.map(lambda value: call("pow", value, 1 / p).to(x.dtype), totals)


@LIMITS("LpPool", "GlobalLpPool")
def _whole_windows(node: ir.Node) -> None:
    if node.attributes.get_int("ceil_mode") or not 1 <= node.attributes.get_int("p", 2) <= 8:
        raise Decline("ceil_mode, and p outside 1 to 8, are not supported")


@op("MeanVarianceNormalization")
def mean_variance_norm(lower: Lowering, x: Tensor, *, axes: Sequence[int] = (0, 2, 3)) -> Tensor:
    chosen, wide = sorted({axis_of(axis, x.rank) for axis in axes}), lower.widened(lower.plain(x))
    centred = lower.map(Scalar.__sub__, wide, mean(lower, wide, chosen))
    variance = mean(lower, lower.map(lambda value: value * value, centred), chosen)
    return lower.map(lambda value, spread: (value / (call("sqrt", spread) + 1e-9)).to(x.dtype), centred, variance)


def _per_element(lower: Lowering, x: Tensor, parameter: Tensor | None, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, given for the tensor, along an axis or for blocks of one, so that it broadcasts."""
    if parameter is None:
        return Tensor.filled((), scalars.const(0, INT32))
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_of(axis, x.rank)
    if not block_size:
        return lower.broadcast(parameter.along(axis, x.rank), x.shape)
    lower.require(parameter.shape, replaced(x.shape, axis, (x.shape[axis] + block_size - 1) // block_size))
    return parameter.view(x.shape, lambda index: replaced(index, axis, index[axis] // block_size))


@op("QuantizeLinear")
def quantize(
    lower: Lowering,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = ir.DataType(output_dtype or ir.DataType.UINT8).numpy() if zero is None else zero.dtype

    def level(value: Scalar, step: Scalar, origin: Scalar) -> Scalar:
        exact = call("rint", value.to(FLOAT32) / step.to(FLOAT32)) + origin.to(FLOAT32)
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        return where(exact > low, call("min", exact, high), low).to(dtype)  # NaN gives the lowest level.

    return lower.map(level, x, *(_per_element(lower, x, parameter, axis, block_size) for parameter in (scale, zero)))


@op("DequantizeLinear")
def dequantize(
    lower: Lowering, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0
) -> Tensor:
    def value(level: Scalar, step: Scalar, origin: Scalar) -> Scalar:
        return ((level.to(INT32) - origin.to(INT32)).to(FLOAT32) * step).to(scale.dtype)

    return lower.map(value, x, *(_per_element(lower, x, parameter, axis, block_size) for parameter in (scale, zero)))
