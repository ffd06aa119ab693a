"""Anchors, box decoding and non-maximum suppression."""

import numpy as np
from onnx_ir import Value

from graphferry.graph.shorthand import Size, T, fixed_ints, rank
from graphferry.mnn_format.schema import Table
from graphferry.readers.mnn.context import Context, op
from graphferry.registry import Decline


@op("NonMaxSuppressionV2")
def suppress(g: Context, p: Table, boxes: Value, scores: Value, most: Value, *thresholds: Value) -> Value:
    """Only the chosen rows, as in MNN's Module API."""
    limits = [g.vector(most), *(g.reshape(x, [1]) for x in thresholds)]
    if rank(scores) > 1:
        return g.NonMaxSuppression(boxes, scores, *limits)
    return g.Gather(g.NonMaxSuppression(g.unsqueeze(boxes, 0), g.unsqueeze(scores, 0, 1), *limits), 2, axis=1)


def _chosen(g: Context, p: Table, boxes: Value, scores: Value) -> Value:
    """Rows of (0, class, box), from scores by class and box."""
    limits = [p.most], np.float32([p.iou]), np.float32([p.threshold])  # type: ignore[arg-type]
    return g.NonMaxSuppression(g.unsqueeze(boxes, 0), g.unsqueeze(scores, 0), *limits)


def _decoded(g: Context, deltas: Value, centres: Value, sizes: Value) -> Value:
    middle = g.Add(g.Mul(g.slice(deltas, 1, 0, 2), sizes), centres)
    half = g.Mul(g.mul(g.Exp(g.slice(deltas, 1, 2, 4)), 0.5), sizes)
    return g.Concat(g.Sub(middle, half), g.Add(middle, half), axis=1)


def _filled(g: Context, rows: Value, count: Size) -> Value:
    """With zeros where MNN leaves its output unwritten."""
    return g.pad(rows, [0, g.compute("Sub", count, g.size(rows, 0))], [0])


@op("DetectionPostProcess", "DetectionPostProcess")
def post_process(g: Context, p: Table, deltas: Value, scores: Value, anchors: Value) -> list[Value]:
    if p.regular or p.classes_each != 1:
        raise Decline("MNN itself has no valid result with regular NMS, or with several classes for a detection")
    deltas = g.Div(g.slice(g.Gather(deltas, 0), 1, 0, 4), p.scales)
    boxes = _decoded(g, deltas, g.slice(anchors, 1, 0, 2), g.slice(anchors, 1, 2, 4))
    scores = g.slice(g.Gather(scores, 0), 1, -p.classes)  # Any background comes first.
    best, classes = g.reduce("Max", scores, [1]), g.cast(g.ArgMax(scores, axis=1, keepdims=0), T.FLOAT)
    kept = g.Gather(_chosen(g, p, boxes, g.unsqueeze(best, 0)), 2, axis=1)
    results = [g.unsqueeze(_filled(g, g.Gather(x, kept), p.most), 0) for x in (boxes, classes, best)]
    return [*results, g.cast(g.Shape(kept), T.FLOAT)]


@op("DetectionOutput", "DetectionOutput")
def detections(g: Context, p: Table, deltas: Value, scores: Value, priors: Value, *refinement: Value) -> Value:
    """Caffe's SSD: rows of (class, score, box), best first."""
    if refinement:
        raise Decline("RefineDet's form of it is not supported")
    corners, variances = (g.reshape(g.Gather(priors, part, axis=1), [-1, 4]) for part in (0, 1))
    low, high = g.slice(corners, 1, 0, 2), g.slice(corners, 1, 2, 4)
    boxes = _decoded(g, g.Mul(g.reshape(deltas, [-1, 4]), variances), g.mul(g.Add(low, high), 0.5), g.Sub(high, low))
    scores = g.slice(g.transpose(g.reshape(scores, [-1, p.classes]), [1, 0]), 0, 1)
    kept = g.slice(_chosen(g, p, boxes, scores), 1, 1)
    best, order = g.TopK(g.GatherND(scores, kept), g.Min(g.Shape(kept, end=1), p.most), outputs=2)
    kept = g.Gather(kept, order)
    labels = g.cast(g.add(g.slice(kept, 1, 0, 1), 1), T.FLOAT)
    rows = g.Concat(labels, g.unsqueeze(best, 1), g.Gather(boxes, g.Gather(kept, 1, axis=1)), axis=1)
    return g.unsqueeze(_filled(g, rows, p.most), 0, 1)


@op("PriorBox", "PriorBox")
def prior_boxes(g: Context, p: Table, features: Value, image: Value) -> Value:
    grid = np.array(fixed_ints(g.sizes(features, 2), "input size")[::-1])
    extent = np.array(
        [p.width, p.height] if min(p.width, p.height) > 0 else fixed_ints(g.sizes(image, 2), "size")[::-1]
    )
    ratios = [1.0]
    for ratio in p.ratios.tolist():
        if all(abs(ratio - other) >= 1e-6 for other in ratios):
            ratios += [ratio, 1 / ratio] if p.flip else [ratio]
    sizes = []
    for index, side in enumerate(p.smallest.tolist()):
        sizes += [[side, side], *([(side * large) ** 0.5] * 2 for large in p.largest[index : index + 1])]
        sizes += [[side * ratio**0.5, side / ratio**0.5] for ratio in ratios[1:]]
    if not 0 < len(sizes) * float(grid[0]) * float(grid[1]) <= 2**22:
        raise Decline("it makes no boxes, or too many")
    steps = np.where(np.array([p.step_x, p.step_y]) > 0, [p.step_x, p.step_y], extent / grid)
    centres = (np.stack(np.meshgrid(*map(np.arange, grid)), -1)[:, :, None] + p.offset) * steps
    boxes = np.concatenate([(centres + sign * np.array(sizes) / 2) / extent for sign in (-1, 1)], -1)
    both = np.stack([boxes.clip(0, 1) if p.clip else boxes, np.broadcast_to(p.variances[:4], boxes.shape)])
    g.format = "NC4HW4"
    return g.constant(both.reshape(1, 2, -1, 1), T.FLOAT)
