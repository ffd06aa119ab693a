"""Rearranges convolutions so that they take fewer products, for the runtimes that compute on a CPU.

What follows an upsampling is done at the low resolution, with channels for each pixel of a square. DepthToSpace lays
the squares out as late as possible. Its channels go by row, then by column, then by the layer's own.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.graph import attributes, constant
from graphferry.graph.dims import shape_of
from graphferry.passes.affine import stored_like
from graphferry.passes.matching import Rewriter, Rules, either_order, made_by, only_from, operands

RULES = Rules()
REPEATING = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
_ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu")
_MOST_SPREAD = 32  # Channels of a layer that is worth running on a whole square, though most products are then of 0.
_FEWEST_SAVED = 48  # Input channels. With fewer, the shuffle costs more than the products that it saves.
_MOST_GATED = 2**20  # Products that make a layer's weights, in each run.
# Which of a 3-wide window's taps read each of two neighbours, for the last pixel of one and the first of the next.
_TAPS = np.array([[[1, 1, 0], [0, 0, 1]], [[1, 0, 0], [0, 1, 1]]], np.float64)


def _layer(node: ir.Node, side: int | None, stride: int | None, padding: int) -> tuple[np.ndarray, Any] | None:
    """The weights and bias of a plain 2-D layer of that form. None stands for the kernel's own side."""
    (_, weight, bias), options = operands(node, 3), attributes(node)
    w, b = constant(weight), constant(bias)
    if w is None or (b is None) != (bias is None) or w.dtype != np.float32 or w.ndim != 4 or not w.size:
        return None
    plain = (
        set(w.shape[2:]) == {side or w.shape[2]}
        and set(options.get("strides", [1])) == {stride or w.shape[2]}
        and set(options.get("pads", [0])) == {padding}
        and {options.get("group", 1), *options.get("dilations", ())} == {1}
        and not any([*options.get("output_padding", ()), *options.get("output_shape", ())])
        and options.get("auto_pad", "NOTSET") == "NOTSET"
    )
    return (w, b) if plain else None


@RULES("Conv")
def merged_layers(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """A 1x1 convolution goes into the weights of one that comes straight before it, if that saves work."""
    before = only_from(node.inputs[0], node, "Conv")
    if before is None or before.attributes.get_int("group", 1) != 1 or (layer := _layer(node, 1, 1, 0)) is None:
        return None
    (x, weight, bias), (second, last_shift) = operands(before, 3), layer
    first, shift = constant(weight), np.zeros(()) if bias is None else constant(bias)
    outputs, middle = second.shape[:2]
    if first is None or shift is None or outputs * first[0].size > middle * (first[0].size + outputs):
        return None
    mixing = second.reshape(outputs, middle).astype(np.float64)
    offset = mixing @ np.broadcast_to(shift, middle) + (0 if last_shift is None else last_shift)
    merged = stored_like(x, np.tensordot(mixing, first, 1), offset)
    return g.like(before, x, *merged) if merged else None


@RULES("GlobalAveragePool")
def mean_first(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """The mean of a 1x1 convolution that widens its input is the convolution of that input's mean."""
    conv = made_by(node.inputs[0], "Conv")
    if conv is None or (layer := _layer(conv, 1, 1, 0)) is None or len(layer[0]) < 2 * layer[0].shape[1]:
        return None
    return g.like(conv, g.GlobalAveragePool(conv.inputs[0]), *conv.inputs[1:])


def _shuffle(value: ir.Value, reader: ir.Node) -> tuple[ir.Value, int] | None:
    """What `value` is laid out from, and the side of its squares."""
    node = only_from(value, reader, "DepthToSpace")
    if node is None or node.attributes.get_string("mode", "DCR") != "DCR":
        return None
    return operands(node)[0], attributes(node)["blocksize"]


def disjoint_windows(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Where a ConvTranspose's windows tile the result, each pixel is a plain product that is spread over its window."""
    if (layer := _layer(node, None, None, 0)) is None:
        return None
    w, b = layer
    x, block = _shuffle(operands(node)[0], node) or (node.inputs[0], 1)
    if w[0].size * block**2 > _MOST_SPREAD:
        x, block = node.inputs[0], 1
    same, side = np.eye(block, dtype=w.dtype), block * w.shape[2]
    spread = np.ascontiguousarray(np.einsum("ab,cd,ioyx->aycxobdi", same, same, w)).reshape(-1, block**2 * len(w), 1, 1)
    return g.DepthToSpace(g.Conv(x, spread, None if b is None else np.tile(b, side**2)), blocksize=side)


def narrow_disjoint_windows(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """Only for the one or two layers that end a segmentation head, with a channel or two."""
    readers = node.outputs[0].consumers()
    if len(readers) == 1 and readers[0].op_type in _ACTIVATIONS:
        readers = readers[0].outputs[0].consumers()
    layer = _layer(readers[0] if [n.op_type for n in readers] == ["ConvTranspose"] else node, None, None, 0)
    return disjoint_windows(g, node) if layer and layer[0].shape[1] <= 2 else None


@RULES(*_ACTIVATIONS)
def activation_first(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """So that it fuses with the convolution."""
    found = _shuffle(operands(node)[0], node)
    return found and g.DepthToSpace(g.like(node, found[0]), blocksize=found[1])


def repeats(node: ir.Node | None) -> int:
    """The power of two by which a Resize repeats each pixel in both directions, or else 1."""
    if node is None:
        return 1
    options, scales = attributes(node), constant(operands(node, 3)[2])
    grid = options.get("coordinate_transformation_mode", "half_pixel")
    rounding = options.get("nearest_mode", "round_prefer_floor")
    aligned = (grid, rounding) == ("asymmetric", "floor") or (grid == "half_pixel" and rounding.startswith("round"))
    if not aligned or options.get("mode", "nearest") != "nearest" or "axes" in options or scales is None:
        return 1
    return next((n for n in (2, 4, 8, 16, 32) if scales.tolist() == [1, 1, n, n]), 1)


def repeated_pixels(g: Rewriter, node: ir.Node, most_outputs: float) -> ir.Value | None:
    """A 3x3 window on doubled pixels meets only 2x2 of them, which takes 4/9 of the products."""
    if (layer := _layer(node, 3, 1, 1)) is None or len(layer[0]) > most_outputs:
        return None
    (w, b), x = layer, operands(node)[0]
    joined = only_from(x, node, "Concat")
    reader = joined if joined and attributes(joined)["axis"] in (1, -3) else node
    parts = [x] if reader is node else operands(reader)
    widths: list[Any] = [shape[1] if (shape := shape_of(part)) else None for part in parts]
    if not all(isinstance(n, int) for n in widths):
        return None
    factors = [repeats(only_from(part, reader, "Resize")) for part in parts]
    repeated = np.repeat(np.greater(factors, 1), widths)
    if repeated.sum() < _FEWEST_SAVED:
        return None

    def halved(part: ir.Value, factor: int) -> ir.Value:
        resize: Any = made_by(part, "Resize")
        scales = np.array([1, 1, factor // 2, factor // 2], np.float32)
        return resize.inputs[0] if factor == 2 else g.Resize(resize.inputs[0], None, scales, **resize.attributes)

    low = _joined(g, [halved(part, n) for part, n in zip(parts, factors, strict=True) if n > 1])
    summed = np.einsum("pay,qbx,oiyx->pqoiab", _TAPS, _TAPS, w[:, repeated], optimize=True).astype(w.dtype, order="C")
    squares = g.Conv(low, summed.reshape(4 * len(w), -1, 2, 2), None if b is None else np.tile(b, 4), pads=[1] * 4)
    y = g.Slice(g.DepthToSpace(squares, blocksize=2), [1, 1], [-1, -1], [2, 3])
    rest = [part for part, n in zip(parts, factors, strict=True) if n == 1]
    return g.Add(y, g.like(node, _joined(g, rest), np.ascontiguousarray(w[:, ~repeated]))) if rest else y


def pyramid_level(g: Rewriter, node: ir.Node) -> ir.Value | None:
    """A 3x3 convolution of a widened image plus an enlarged one takes each at its own size, and the sum is never made.

    The widening goes into the window's weights. If a gate follows it, they are computed for the one image.
    """
    layer, total = _layer(node, 3, 1, 1), only_from(node.inputs[0], node, "Add")
    if layer is None or total is None:
        return None
    for wide, enlarged in either_order(total):
        resize, product = only_from(enlarged, total, "Resize"), only_from(wide, total, "Mul")
        for plain, gate in either_order(product) or [(wide, None)]:
            conv = only_from(plain, product or total, "Conv")
            if conv is None or resize is None or repeats(resize) == 1 or (lateral := _layer(conv, 1, 1, 0)) is None:
                continue
            (w, _), (mixing, bias), channels = layer, lateral, len(lateral[0])
            if channels < max(_FEWEST_SAVED, 3 * mixing.shape[1]) or not _same_image(plain, enlarged):
                continue
            if gate and (shape_of(gate) != [1, channels, 1, 1] or w.size * mixing.shape[1] > _MOST_GATED):
                continue
            terms = np.einsum(f"ocyx,ci->{'c' if gate else ''}oiyx", w, mixing[:, :, 0, 0], dtype=np.float64)
            if (stored := stored_like(plain, terms)) is None:
                continue
            weights = stored[0]
            if gate:
                weights = g.Reshape(g.MatMul(g.Flatten(gate), weights.reshape(channels, -1)), terms.shape[1:])
            if bias is not None:  # It is the same for every pixel, so it can join the small image.
                shift = bias[:, None, None] if gate is None else g.Mul(gate, bias[:, None, None])
                enlarged = g.like(resize, g.Add(resize.inputs[0], shift), *resize.inputs[1:])
            return g.Add(g.like(node, conv.inputs[0], weights), g.like(node, enlarged, *node.inputs[1:]))
    return None


def _same_image(x: ir.Value, y: ir.Value) -> bool:
    """Whether neither is broadcast in their sum."""
    return (shape := shape_of(x)) is not None and shape == shape_of(y)


def _joined(g: Rewriter, parts: list[ir.Value]) -> ir.Value:
    return g.Concat(*parts, axis=1) if parts[1:] else parts[0]
