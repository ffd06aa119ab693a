"""Anchors, and boxes decoded from them."""

import math
from collections.abc import Sequence

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, dtype_of
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.layout import meshgrid, stack
from graphferry.readers.paddle.ops.pointwise import clip
from graphferry.registry import Decline


def _cells(g: Context, x: Value) -> Value:
    """The column and row of each cell of a feature map, as [H, W, 2]."""
    return stack(g, meshgrid(g, [g.arange(size, dtype_of(x)) for size in g.sizes(x, 2)])[::-1], axis=-1)


def _width_and_height(g: Context, x: Value, like: Value) -> Value:
    return g.cast(g.vector(g.sizes(x, 2)[::-1]), like.dtype)


def _corners(g: Context, centres: Value, halves: Value) -> Value:
    return g.Concat(g.Sub(centres, halves), g.Add(centres, halves), axis=-1)


def _with_variances(g: Context, boxes: Value, variances: Sequence[float]) -> tuple[Value, Value]:
    return boxes, g.Expand(g.constant(variances, boxes.dtype), g.shape(boxes))


@op("yolo_box", "X ImgSize", "Boxes Scores")
def yolo_box(
    g: Context,
    x: Value,
    image_size: Value,
    *,
    anchors: Sequence[int],
    class_num: int,
    conf_thresh: float = 0.01,
    downsample_ratio: int = 32,
    clip_bbox: bool = True,
    scale_x_y: float = 1.0,
    iou_aware: bool = False,
    iou_aware_factor: float = 0.5,
) -> tuple[Value, Value]:
    count, (n, _, h, w) = len(anchors) // 2, g.sizes(x)
    fields = g.move_axis(g.reshape(g.slice(x, 1, count * iou_aware), [n, count, 5 + class_num, h, w]), 2, -1)
    offsets, sizes, confidence, classes = g.Split(fields, [2, 2, 1, class_num], axis=-1, outputs=4)
    confidence = g.Sigmoid(confidence)
    if iou_aware:
        overlap = g.Pow(g.Sigmoid(g.unsqueeze(g.slice(x, 1, 0, count), -1)), g.like(x, iou_aware_factor))
        confidence = g.Mul(g.Pow(confidence, g.like(x, 1 - iou_aware_factor)), overlap)

    image = g.reshape(g.Gather(g.cast(image_size, x.dtype), [1, 0], axis=1), [n, 1, 1, 1, 2])
    cell = g.Div(image, _width_and_height(g, x, x))
    centres = g.Mul(g.Add(g.add(g.mul(g.Sigmoid(offsets), scale_x_y), (1 - scale_x_y) / 2), _cells(g, x)), cell)
    priors = g.constant(np.reshape(anchors, (count, 1, 1, 2)) / (2 * downsample_ratio), x.dtype)
    halves = g.Mul(g.Mul(g.Exp(sizes), priors), cell)
    low, high = g.Sub(centres, halves), g.Add(centres, halves)
    if clip_bbox:
        low, high = g.Relu(low), g.Min(high, g.add(image, -1))

    dropped, total = g.Less(confidence, g.like(x, conf_thresh)), g.product([count, h, w])
    boxes, scores = (
        g.Where(dropped, g.like(x, 0), v) for v in (g.Concat(low, high, axis=-1), g.Mul(confidence, g.Sigmoid(classes)))
    )
    return g.reshape(boxes, [n, total, 4]), g.reshape(scores, [n, total, class_num])


def _layout(g: Context, x: Value, image: Value, step_w: float, step_h: float, offset: float) -> tuple[Value, ...]:
    """The image's size, a cell's, and each cell's centre as [H, W, 1, 2]."""
    extent = _width_and_height(g, image, x)
    step = g.constant([step_w, step_h], x.dtype) if step_w and step_h else g.Div(extent, _width_and_height(g, x, x))
    return extent, step, g.unsqueeze(g.Mul(g.add(_cells(g, x), offset), step), 2)


@op("prior_box", "Input Image", "Boxes Variances", clip="clipped")
def prior_box(
    g: Context,
    x: Value,
    image: Value,
    *,
    min_sizes: Sequence[float],
    variances: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    clipped: bool = True,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
    min_max_aspect_ratios_order: bool = False,
) -> tuple[Value, Value]:
    ratios = [1.0]
    for ratio in aspect_ratios:
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if flip else [ratio]
    sizes = []
    for index, side in enumerate(min_sizes):
        group = [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios]
        if max_sizes:
            large = math.sqrt(side * max_sizes[index])
            group.insert(1 if min_max_aspect_ratios_order else len(group), (large, large))
        sizes += group
    extent, _, centres = _layout(g, x, image, step_w, step_h, offset)
    boxes = g.Div(_corners(g, centres, g.constant(np.divide(sizes, 2), x.dtype)), g.Tile(extent, [2]))
    return _with_variances(g, clip(g, boxes, 0, 1) if clipped else boxes, variances)


@op("density_prior_box", "Input Image", "Boxes Variances", clip="clipped")
def density_prior_box(
    g: Context,
    x: Value,
    image: Value,
    *,
    densities: Sequence[int],
    fixed_sizes: Sequence[float],
    fixed_ratios: Sequence[float],
    variances: Sequence[float],
    clipped: bool = True,
    flatten_to_2d: bool = False,
    step_w: float = 0.0,
    step_h: float = 0.0,
    offset: float = 0.5,
) -> tuple[Value, Value]:
    if max(densities) > 64:
        raise Decline("it has a density above 64")
    priors = np.array(
        [
            (side * math.sqrt(ratio) / 2, side / math.sqrt(ratio) / 2, column + 0.5, row + 0.5, density)
            for side, density in zip(fixed_sizes, densities, strict=True)
            for ratio in fixed_ratios
            for row, column in np.ndindex(density, density)
        ]
    )
    halves, places, counts = (g.constant(part, x.dtype) for part in np.split(priors, [2, 4], axis=1))
    extent, step, centres = _layout(g, x, image, step_w, step_h, offset)
    span = g.Floor(g.reduce("Mean", step, []))
    centres = g.Add(centres, g.Sub(g.Mul(places, g.Floor(g.Div(span, counts))), g.mul(span, 0.5)))
    low, high = (g.Div(v, extent) for v in (g.Sub(centres, halves), g.Add(centres, halves)))
    boxes = g.Concat(g.Relu(low), g.Min(high, g.like(x, 1)), axis=-1)
    boxes = clip(g, boxes, 0, 1) if clipped else boxes
    return _with_variances(g, g.reshape(boxes, [-1, 4]) if flatten_to_2d else boxes, variances)


@op("anchor_generator", "Input", "Anchors Variances")
def anchor_generator(
    g: Context,
    x: Value,
    *,
    anchor_sizes: Sequence[float],
    aspect_ratios: Sequence[float],
    variances: Sequence[float],
    stride: Sequence[float] = (16.0, 16.0),
    offset: float = 0.5,
) -> tuple[Value, Value]:
    sizes = []
    for ratio in aspect_ratios:
        width = math.floor(math.sqrt(stride[0] * stride[1] / ratio) + 0.5)
        height = math.floor(np.float32(width) * np.float32(ratio) + 0.5)
        sizes += [(size / stride[0] * width, size / stride[1] * height) for size in anchor_sizes]
    centres = g.Add(
        g.Mul(_cells(g, x), g.constant(stride, x.dtype)), g.constant(offset * np.subtract(stride, 1), x.dtype)
    )
    halves = g.constant(np.subtract(sizes, 1) / 2, x.dtype)
    return _with_variances(g, _corners(g, g.unsqueeze(centres, 2), halves), variances)


def halves_of(g: Context, boxes: Value) -> tuple[Value, Value]:
    return g.Split(boxes, [2, 2], axis=-1, outputs=2)


@op("box_coder", "PriorBox PriorBoxVar TargetBox", "OutputBox")
def box_coder(
    g: Context,
    priors: Value,
    spread: Value | None = None,
    targets: Value | None = None,
    *,
    code_type: str = "encode_center_size",
    box_normalized: bool = True,
    axis: int = 0,
    variance: Sequence[float] = (),
) -> Value:
    assert targets is not None
    decoding, extra = code_type == "decode_center_size", 1 - box_normalized
    if decoding and axis == 1:
        priors, spread = g.unsqueeze(priors, 1), None if spread is None else g.unsqueeze(spread, 1)
    spread = g.constant(variance or [1] * 4, priors.dtype) if spread is None else spread
    low, high = halves_of(g, priors)
    sizes = g.add(g.Sub(high, low), extra)
    centres = g.Add(low, g.mul(sizes, 0.5))
    if decoding:
        shift, growth = halves_of(g, g.Mul(targets, spread))
        corners = _corners(g, g.Add(g.Mul(shift, sizes), centres), g.mul(g.Mul(g.Exp(growth), sizes), 0.5))
        return g.Sub(corners, g.constant([0, 0, 1, 1], priors.dtype)) if extra else corners
    low, high = halves_of(g, g.unsqueeze(targets, 1))
    shift = g.Div(g.Sub(g.mul(g.Add(low, high), 0.5), centres), sizes)
    growth = g.Log(g.Abs(g.Div(g.add(g.Sub(high, low), extra), sizes)))
    return g.Div(g.Concat(shift, growth, axis=-1), spread)
