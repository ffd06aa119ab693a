"""Convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Size, Sizes, fixed_ints, known, rank
from graphferry.readers.paddle.converters import op


def padding(
    g: Context, x: Value, kernel: Sequence[int], strides: Sequence[int], paddings: Sequence[int], algorithm: str
) -> list[Size]:
    """In ONNX's order: all the starts, then all the ends."""
    if algorithm == "VALID":
        return [0 for _ in range(2 * len(kernel))]
    if algorithm != "SAME":
        return g.entries([*paddings] * 2 if len(paddings) == len(kernel) else [*paddings[::2], *paddings[1::2]])
    starts, ends = [], []
    for size, window, stride in zip(g.sizes(x, 2), kernel, strides, strict=True):
        over = 0 if 1 in (stride, window) else g.compute("Mod", g.compute("Sub", size, 1), stride)
        total = g.compute("Max", g.compute("Sub", window - 1, over), 0)
        starts.append(g.compute("Div", total, 2))
        ends.append(g.compute("Sub", total, starts[-1]))
    return starts + ends


def pad_spatial(g: Context, x: Value, pads: Sequence[Size], value: float = 0) -> Value:
    half = len(pads) // 2
    if all(pad == 0 for pad in pads):
        return x
    return g.Pad(x, g.vector([0, 0, *pads[:half], 0, 0, *pads[half:]]), g.like(x, value))


def _kernel(g: Context, weight: Value, algorithm: str) -> list[Any]:
    """Only SAME padding needs the sizes to be known."""
    return fixed_ints(g.sizes(weight, 2), "kernel size") if algorithm == "SAME" else g.sizes(weight, 2)


@op("conv2d conv3d depthwise_conv2d depthwise_conv2d_bias depthwise_conv3d_bias", "Input Filter Bias", "Output")
def conv(
    g: Context,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    x, kernel = g.channels_first(x, data_format), _kernel(g, weight, padding_algorithm)
    pads = padding(g, x, kernel, strides, paddings, padding_algorithm)
    options: dict[str, Any] = {"strides": strides, "group": groups, "pads": known(pads)}
    if padding_algorithm != "SAME":  # With SAME, Paddle ignores them.
        options["dilations"] = dilations
    if options["pads"] is None and all(window >= stride for window, stride in zip(kernel, strides, strict=True)):
        options["auto_pad"] = "SAME_UPPER"
    elif options["pads"] is None:
        x = pad_spatial(g, x, pads)
    return g.channels_back(g.Conv(x, weight, *([] if bias is None else [bias]), **options), data_format)


@op("conv2d_transpose conv3d_transpose depthwise_conv2d_transpose", "Input Filter", "Output")
def conv_transpose(
    g: Context,
    x: Value,
    weight: Value,
    output_size: Sizes = (),
    *,
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int] | None = None,
    output_padding: Sequence[int] = (),
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    x, kernel = g.channels_first(x, data_format), _kernel(g, weight, padding_algorithm)
    pads, sizes = padding(g, x, kernel, strides, paddings, padding_algorithm), g.entries(output_size)
    options = {"strides": strides, "group": groups, "dilations": None if padding_algorithm == "SAME" else dilations}
    if not sizes and known(pads) is not None:
        y = g.ConvTranspose(x, weight, pads=known(pads), output_padding=output_padding or None, **options)
        return g.channels_back(y, data_format)
    # Make the largest result there can be, and cut the wanted one from it.
    y = g.ConvTranspose(x, weight, output_padding=[stride - 1 for stride in strides], **options)
    for axis, stride in enumerate(strides):
        if sizes:
            end = g.compute("Add", pads[axis], sizes[axis])
        else:
            spare = g.compute(
                "Add", pads[len(kernel) + axis], stride - 1 - (output_padding[axis] if output_padding else 0)
            )
            end = g.compute("Sub", g.size(y, 2 + axis), spare)
        y = g.slice(y, 2 + axis, pads[axis], end)
    return g.channels_back(y, data_format)


def windows(
    g: Context, x: Value, kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int] | None = None
) -> Value:
    """Every window's elements, as [N, C, *kernel, *places]."""
    for axis in reversed(range(len(kernel))):
        taps = np.arange(kernel[axis]) * (dilations[axis] if dilations else 1)
        starts = g.slice(g.arange(g.compute("Sub", g.size(x, 2 + axis), int(taps[-1]))), 0, 0, step=strides[axis])
        x = g.Gather(x, g.Add(taps[:, None], starts), axis=2 + axis)
    return g.transpose(x, [0, 1, *range(2, rank(x), 2), *range(3, rank(x), 2)])


@op("unfold", outputs="Y")
def unfold(
    g: Context,
    x: Value,
    *,
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    n, c = g.sizes(x, 0, 2)
    x = windows(g, pad_spatial(g, x, paddings), kernel_sizes, strides, dilations)
    return g.reshape(x, [n, g.product([c, *kernel_sizes]), g.product(g.sizes(x, 4))])


@op("fold", outputs="Y")
def fold(
    g: Context,
    x: Value,
    *,
    output_sizes: Sequence[int],
    kernel_sizes: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    return g.Col2Im(x, output_sizes, kernel_sizes, strides=strides, pads=paddings, dilations=dilations)
