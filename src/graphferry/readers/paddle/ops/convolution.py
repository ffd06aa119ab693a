"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Sizes, fixed_ints, rank, static_size
from graphferry.readers.paddle.converters import op
from graphferry.registry import Decline


def explicit_pads(paddings: Sequence[int], algorithm: str, spatial: int) -> list[int]:
    """Paddle's one or two paddings per axis, in ONNX's order: all the starts, then all the ends."""
    if algorithm != "EXPLICIT":
        return [0] * 2 * spatial
    return [*paddings, *paddings] if len(paddings) == spatial else [*paddings[::2], *paddings[1::2]]


def same_pads(x: Value, kernel: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The pads of SAME padding, or None if they depend on a dynamic size."""
    totals = []
    for axis, (window, stride) in enumerate(zip(kernel, strides, strict=True), 2):
        size = 1 if 1 in (stride, window) else static_size(x, axis)
        if size is None:
            return None
        totals.append(max(window - 1 - (size - 1) % stride, 0))
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def kernel_of(weight: Value) -> list[int]:
    kernel = [static_size(weight, axis) for axis in range(2, rank(weight))]
    if None in kernel:
        raise Decline("its kernel's size is computed at run time")
    return [size or 0 for size in kernel]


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
    x = g.channels_first(x, data_format)
    padding: dict[str, Any] = {"pads": explicit_pads(paddings, padding_algorithm, len(strides))}
    if padding_algorithm == "SAME":
        dilations = None  # Paddle drops them.
        pads = same_pads(x, kernel_of(weight), strides)
        padding = {"pads": pads} if pads else {"auto_pad": "SAME_UPPER"}
    operands = [x, weight] if bias is None else [x, weight, bias]
    return g.channels_back(
        g.Conv(*operands, strides=strides, dilations=dilations, group=groups, **padding), data_format
    )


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
    x = g.channels_first(x, data_format)
    pads = explicit_pads(paddings, padding_algorithm, len(strides))
    if padding_algorithm == "SAME" or fixed_ints(output_size, "output size"):
        raise Decline("SAME padding and output_size are not supported")
    y = g.ConvTranspose(
        x, weight, strides=strides, dilations=dilations, group=groups, pads=pads, output_padding=output_padding or None
    )
    return g.channels_back(y, data_format)
