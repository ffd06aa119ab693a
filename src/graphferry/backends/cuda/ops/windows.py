"""Convolutions and pools: ops that slide a window over the spatial axes of an [N, C, ...] tensor."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.backends.cuda.kernels.functions import identity
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.products import dotted, multiply
from graphferry.backends.cuda.ops.reductions import fold, mean
from graphferry.backends.cuda.ops.registry import LIMITS, first_output_only, op
from graphferry.backends.cuda.symbolic import scalars
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div, lowest, maximum, opened, product, unravel
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, Scalar, below, call, inside, masked
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor, channels_last, replaced
from graphferry.errors import InputError
from graphferry.graph import DOMAIN
from graphferry.registry import Decline

MOST_UNROLLED_TAPS = 64
SHALLOW = 64  # a convolution with no more terms than this reads its input as it lies, rather than repack it


@dataclass(frozen=True)
class Axis:
    """A window's geometry along one axis."""

    size: Int
    taps: int
    stride: int
    dilation: int
    before: Int
    after: Int
    outputs: Int
    overhangs: bool = False  # the last window may reach past the padding
    transposed: bool = False

    def source(self, output: Int, tap: Int) -> tuple[Int, list[Scalar]]:
        """Which element a tap reads, and the conditions on which that exists."""
        if self.transposed:
            spot = output + self.before - tap * self.dilation
            return spot // self.stride, [*inside(spot, self.size * self.stride), below(spot % self.stride, 1)]
        spot = output * self.stride + tap * self.dilation - self.before
        low, high = inside(spot, self.size)
        return spot, [low] * (self.before != 0) + [high] * (self.after != 0 or self.overhangs)


def _geometry(
    lower: Lowering,
    x: Tensor,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> list[Axis]:
    rank, axes = len(kernel), []
    if x.rank != rank + 2:
        raise InputError(f"a {rank}-D window doesn't fit an input of shape {lower.show(x.shape)}")
    for n, taps in enumerate(kernel):
        size, stride, dilation = opened(x.shape[2 + n]), strides[n] if strides else 1, dilations[n] if dilations else 1
        reach = (taps - 1) * dilation + 1
        before: Int
        after: Int
        before, after = (pads[n], pads[rank + n]) if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            total = maximum((ceil_div(size, stride) - 1) * stride + reach - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        room = size + before + after - reach
        outputs = (ceil_div(room, stride) if ceil_mode else room // stride) + 1
        if (
            ceil_mode
            and lowest(reach - after - stride) < 0
            and lower.sizes.at_least((outputs - 1) * stride, size + before)
        ):
            outputs -= 1  # A window may not start in the padding.
        if not lower.sizes.at_least(outputs, 1):
            raise InputError(f"an input of shape {lower.show(x.shape)} is smaller than the window")
        (outputs,) = lower.shape([outputs])
        axes.append(Axis(x.shape[2 + n], taps, stride, dilation, before, after, outputs, bool(ceil_mode)))
    return axes


def _tap(x: Tensor, axes: Sequence[Axis], lead: Index, outputs: Index, taps: Index, fill: Any = 0) -> Scalar:
    sources = [axis.source(output, tap) for axis, output, tap in zip(axes, outputs, taps, strict=True)]
    value = x.at((*lead, *(spot for spot, _ in sources)))
    return masked(value, [test for _, tests in sources for test in tests], fill)


def _windowed(
    lower: Lowering, kind: str, shape: Index, taps: Index, dtype: np.dtype[Any], term: Callable[[Index, Index], Scalar]
) -> Tensor:
    """Folds term(index, tap) over the taps."""
    count = product(taps)
    if isinstance(count, int) and count <= MOST_UNROLLED_TAPS:
        combine = functools.partial(call, kind)
        result = Tensor(
            shape, dtype, lambda i: functools.reduce(combine, (term(i, unravel(n, taps)) for n in range(count)))
        )
        return lower.stored(result)
    terms = Tensor((*shape, *taps), dtype, lambda index: term(index[: len(shape)], index[len(shape) :]))
    return lower.cast(lower.reduce(kind, terms, range(len(shape), terms.rank)), dtype).reshape(shape)


def _convolve(lower: Lowering, x: Tensor, w: Tensor, bias: Tensor | None, axes: list[Axis], groups: int) -> Tensor:
    filters, depth, *kernel = (lower.sizes.fixed(size) for size in w.shape)
    lower.require(x.shape[1:2], [depth * groups], "channel counts")
    plane, order, each = tuple(axis.outputs for axis in axes), channels_last(x.rank), filters // groups
    shape = (x.shape[0], filters, *plane)
    pixels, pointwise = (x.shape[0], *plane), math.prod(kernel) == 1

    if depth == 1 and groups > 1:
        image, weights = lower.operand(x, order), lower.operand(w, (*range(1, w.rank), 0))

        def term(i: Index, tap: Index) -> Scalar:
            return _tap(image, axes, (i[0], i[1] // each), i[2:], tap) * weights.at((i[1], 0, *tap))

        return _biased(lower, _windowed(lower, "add", shape, tuple(kernel), x.dtype, term), bias)

    def factors(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        window = (*kernel, lower.sizes.fixed(w.shape[1]))

        def gathered(index: Index) -> Scalar:
            (batch, *outputs), (*taps, channel) = unravel(index[1], pixels), unravel(index[2], window)
            return _tap(x, axes, (batch, index[0] * window[-1] + channel), tuple(outputs), tuple(taps))

        right = (w if w.data is not None else lower.operand(w, order)).permute(order)
        terms = math.prod(window)
        return Tensor((groups, product(pixels), terms), x.dtype, gathered), right.reshape((groups, each, terms))

    def place(index: Index) -> Index:
        batch, *outputs = unravel(index[1], pixels)
        return (batch, index[0] * each + index[2], *outputs)

    if product(pixels) == 1 and groups == 1:
        return _biased(lower, dotted(lower, *factors(x, w)).reshape(shape), bias)
    halves = lower.halves.get(x, ()) if groups == 1 and not pointwise else ()
    counts = [half.shape[1] for half in halves if isinstance(half.shape[1], int) and half.shape[1] % 32 == 0]
    if len(counts) == 2 and w.data is not None:
        # Reading a skip connection where it lies saves holding the joined tensor from the time of its first half.
        images = (half if _is_padded_image(lower, half) else lower.operand(half, order) for half in halves)
        pairs = list(map(factors, images, map(Tensor.constant, np.split(w.data, counts[:1], 1))))
        return _biased(lower, multiply(lower, pairs, shape, order, place, math.gcd(*counts)), bias)
    if not lower.contiguous(x, 1) and groups == 1 and depth % 8:
        if depth * math.prod(kernel) > SHALLOW:
            depth += -depth % (4 if depth < 4 else 8)
            x, w = lower.stored(_deepened(x, depth), order), _deepened(w, depth)
        elif len(scalars.loads(x.expression)) > 1:
            x = lower.plain(x)
    else:
        x = lower.operand(x, order, computed=pointwise)
    return _biased(lower, multiply(lower, [factors(x, w)], shape, order, place, depth), bias)


def _is_padded_image(lower: Lowering, x: Tensor) -> bool:
    """Whether it is a channels-last buffer with zeros round it, which a window's own masks can supply."""
    if x.expression.op != "masked":
        return False
    inner, _, fill = x.expression.args
    return inner.op == "load" and fill.number == 0 and lower.contiguous(x, 1)


def _deepened(x: Tensor, channels: int) -> Tensor:
    """With channels of zeros added, so that each pixel is one aligned load."""
    if x.data is not None:
        return Tensor.constant(np.pad(x.data, [(0, (channels - n) * (a == 1)) for a, n in enumerate(x.data.shape)]))
    return Tensor(replaced(x.shape, 1, channels), x.dtype, lambda index: x.padded(index, 0, [1]))


def _biased(lower: Lowering, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else lower.map(Scalar.__add__, x, bias.along(1, x.rank))


@op("Conv")
def conv(
    lower: Lowering,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Tensor:
    axes = _geometry(lower, x, [lower.sizes.fixed(size) for size in w.shape[2:]], **geometry)
    return _convolve(lower, x, w, bias, axes, group)


@op("ConvTranspose")
def conv_transpose(
    lower: Lowering,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
) -> Tensor:
    depth, each, *kernel = (lower.sizes.fixed(size) for size in w.shape)
    lower.require([x.rank, x.shape[1]], [w.rank, depth], "ranks and channel counts")
    rank, axes = len(kernel), []
    for n, taps in enumerate(kernel):
        size, stride, dilation = x.shape[2 + n], strides[n] if strides else 1, dilations[n] if dilations else 1
        full = (opened(size) - 1) * stride + (taps - 1) * dilation + 1 + (output_padding[n] if output_padding else 0)
        before: Int
        before, outputs = (pads[n], full - pads[n] - pads[rank + n]) if pads and auto_pad == "NOTSET" else (0, full)
        if output_shape or auto_pad.startswith("SAME"):
            outputs = output_shape[n - rank] if output_shape else size * stride
            total = maximum(full - outputs, 0)
            outputs = outputs if output_shape else full - total
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        axes.append(Axis(size, taps, stride, dilation, before, 0, lower.shape([outputs])[0], transposed=True))
    if group == 1 and all(
        (a.taps, a.dilation, a.before, a.outputs) == (a.stride, 1, 0, a.size * a.stride) for a in axes
    ):
        return _biased(lower, _upsample(lower, x, w, kernel, each), bias)
    turned = w.reshape((group, depth // group, each, *kernel)).permute([0, 2, 1, *range(3, rank + 3)])
    return _convolve(lower, x, turned.reshape((group * each, depth // group, *kernel)), bias, axes, group)


def _upsample(lower: Lowering, x: Tensor, w: Tensor, kernel: Sequence[int], filters: int) -> Tensor:
    """A transposed convolution whose windows tile the output is one product, stored as depth to space."""
    order, pixels, columns = channels_last(x.rank), replaced(x.shape, 1), (*kernel, filters)
    left = lower.operand(x, order).permute(order).reshape((1, product(pixels), x.shape[1]))
    right = w.permute([*range(2, w.rank), 1, 0]).reshape((1, math.prod(columns), x.shape[1]))

    def place(index: Index) -> Index:
        (batch, *spots), (*taps, channel) = unravel(index[1], pixels), unravel(index[2], columns)
        return (batch, channel, *(spot * size + tap for spot, size, tap in zip(spots, kernel, taps, strict=True)))

    shape = (x.shape[0], filters, *(size * taps for size, taps in zip(x.shape[2:], kernel, strict=True)))
    return multiply(lower, [(left, right)], shape, order, place)


def _pooled(lower: Lowering, kind: str, x: Tensor, axes: list[Axis]) -> Tensor:
    fill = identity(kind, x.dtype)
    shape, taps = (*x.shape[:2], *(axis.outputs for axis in axes)), tuple(axis.taps for axis in axes)
    return _windowed(lower, kind, shape, taps, x.dtype, lambda i, tap: _tap(x, axes, i[:2], i[2:], tap, fill))


@op("MaxPool")
def max_pool(
    lower: Lowering, x: Tensor, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> Tensor:
    return _pooled(lower, "max", lower.plain(x), _geometry(lower, x, kernel_shape, **geometry))


LIMITS("MaxPool")(first_output_only)


@op("AveragePool")
def average_pool(
    lower: Lowering, x: Tensor, *, kernel_shape: Sequence[int], count_include_pad: int = 0, **geometry: Any
) -> Tensor:
    axes = _geometry(lower, x, kernel_shape, **geometry)
    totals = _pooled(lower, "add", lower.widened(lower.plain(x)), axes)

    def counted(axis: Axis, output: Int) -> Scalar:
        def tests(tap: int) -> list[Scalar]:
            spot, exists = axis.source(output, tap)
            return [below(spot, axis.size + axis.after)] * axis.overhangs if count_include_pad else exists

        ones = [masked(scalars.const(1, FLOAT32), tests(tap)) for tap in range(axis.taps)]
        known = sum(one.number for one in ones if one.op == "const")
        return sum((one for one in ones if one.op != "const"), scalars.const(known, FLOAT32))

    def at(index: Index) -> Scalar:
        count = functools.reduce(Scalar.__mul__, map(counted, axes, index[2:]))
        return (totals.at(index) * (1 / count)).to(x.dtype)

    return lower.stored(Tensor(totals.shape, x.dtype, at))


@op("GlobalAveragePool")
def global_average_pool(lower: Lowering, x: Tensor) -> Tensor:
    return lower.cast(mean(lower, x, range(2, x.rank)), x.dtype)


@op("GlobalMaxPool")
def global_max_pool(lower: Lowering, x: Tensor) -> Tensor:
    return lower.cast(fold(lower, "max", x, range(2, x.rank)), x.dtype)


def _adaptive(kind: str) -> Callable[..., Tensor]:
    def lowered(lower: Lowering, x: Tensor, sizes: Tensor | None = None, *, output_size: Sequence[int] = ()) -> Tensor:
        counts = lower.shape(output_size if sizes is None else lower.numbers(sizes))
        lower.require([len(counts) + 2], [x.rank], "ranks")
        wide, pairs = lower.widened(lower.plain(x)), list(zip(x.shape[2:], counts, strict=True))
        widest = lower.shape([size // n if size % n == 0 else size // n + 2 for size, n in pairs])

        def bins(index: Index) -> list[tuple[Int, Int]]:
            return [(i * size // n, ceil_div((i + 1) * size, n)) for i, (size, n) in zip(index[2:], pairs, strict=True)]

        def term(index: Index, taps: Index) -> Scalar:
            spots = [(start + tap, end) for tap, (start, end) in zip(taps, bins(index), strict=True)]
            value = wide.at((*index[:2], *(spot for spot, _ in spots)))
            return masked(value, [below(spot, end) for spot, end in spots], identity(kind, wide.dtype))

        result = _windowed(lower, kind, (*x.shape[:2], *counts), widest, wide.dtype, term)
        areas = Tensor(result.shape, FLOAT32, lambda i: scalars.index(product(b - a for a, b in bins(i)), FLOAT32))
        return lower.cast(lower.map(Scalar.__truediv__, result, areas) if kind == "add" else result, x.dtype)

    return lowered


op(f"{DOMAIN}.AdaptiveAveragePool", sizes=(1,))(_adaptive("add"))
op(f"{DOMAIN}.AdaptiveMaxPool", sizes=(1,))(_adaptive("max"))


@LIMITS("Conv", "ConvTranspose", "AveragePool")
def _no_cropping(node: ir.Node) -> None:
    if any(pad < 0 for pad in node.attributes.get_ints("pads", ())):
        raise Decline("negative padding is not supported")
