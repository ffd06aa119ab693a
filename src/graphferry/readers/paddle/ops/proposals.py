"""The region proposals of two-stage detectors."""

import math

from onnx_ir import Value

from graphferry.readers.paddle.context import Context
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.boxes import halves_of
from graphferry.readers.paddle.ops.indexing import nonzero
from graphferry.readers.paddle.ops.reductions import all_, any_, argsort
from graphferry.readers.paddle.ops.sampling import image_of_each
from graphferry.readers.paddle.ops.suppression import ranks_in_image, survivors, tally
from graphferry.readers.paddle.program import T


@op(
    "generate_proposals generate_proposals_v2",
    "Scores BboxDeltas ImShape Anchors Variances",
    "RpnRois RpnRoiProbs RpnRoisNum",
    pre_nms_topN="pre_nms_top_n",
    post_nms_topN="post_nms_top_n",
)
def generate_proposals(
    g: Context,
    scores: Value,
    deltas: Value,
    image_shape: Value,
    anchors: Value,
    variances: Value,
    *,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    nms_thresh: float,
    min_size: float,
    eta: float = 1.0,
    pixel_offset: bool = True,
) -> tuple[Value, ...]:
    n, total = g.size(scores, 0), g.product(g.sizes(scores, 1))
    count = g.compute("Min", total, pre_nms_top_n) if pre_nms_top_n > 0 else total
    scores, order = g.TopK(g.reshape(g.move_axis(scores, 1, -1), [n, 1, total]), g.vector(count), outputs=2)
    deltas = g.GatherND(g.reshape(g.move_axis(deltas, 1, -1), [n, total, 4]), g.unsqueeze(order, -1), batch_dims=1)
    anchors, variances = (g.Gather(g.reshape(x, [-1, 4]), order) for x in (anchors, variances))

    (low, high), (shift, growth) = halves_of(g, anchors), halves_of(g, g.Mul(deltas, variances))
    sizes = g.add(g.Sub(high, low), pixel_offset)
    centres = g.Add(g.Mul(shift, sizes), g.Add(low, g.mul(sizes, 0.5)))
    halves = g.mul(g.Mul(g.Exp(g.Min(growth, g.like(growth, math.log(1000 / 16)))), sizes), 0.5)
    limit = g.add(g.unsqueeze(g.Gather(image_shape, [1, 0], axis=1), 1, 2), -pixel_offset)
    low, high = (
        g.Relu(g.Min(x, limit)) for x in (g.Sub(centres, halves), g.add(g.Add(centres, halves), -pixel_offset))
    )
    large = all_(g, g.GreaterOrEqual(g.add(g.Sub(high, low), pixel_offset), g.like(low, max(min_size, 1))), [3], False)

    # An image with no box left gets one of zeros.
    blank = g.And(g.Not(any_(g, large, [2], True)), g.Equal(g.arange(count), 0))
    zero = g.like(scores, 0)
    scores = g.Where(blank, zero, g.Where(large, scores, g.like(scores, -math.inf)))
    boxes = g.Where(g.unsqueeze(blank, 3), zero, g.Concat(low, high, axis=3))
    if nms_thresh <= 0:
        found = nonzero(g, g.Or(large, blank))
    else:
        found = survivors(g, boxes, scores, nms_thresh, eta, not pixel_offset, post_nms_top_n or -1)
        if post_nms_top_n > 0:
            places = ranks_in_image(g, g.Gather(found, 0, axis=1), g.GatherND(scores, found), n)
            found = g.Gather(found, g.squeeze(nonzero(g, g.Less(places, post_nms_top_n)), 1))
    return g.GatherND(boxes, found), g.unsqueeze(g.GatherND(scores, found), 1), tally(g, g.Gather(found, 0, axis=1), n)


@op("distribute_fpn_proposals", "FpnRois RoisNum", "MultiFpnRois* MultiLevelRoIsNum* RestoreIndex")
def distribute_fpn_proposals(
    g: Context,
    boxes: Value,
    counts: Value | None = None,
    *,
    min_level: int,
    max_level: int,
    refer_level: int,
    refer_scale: int,
    pixel_offset: bool = True,
) -> tuple[list[Value], list[Value] | None, Value]:
    low, high = halves_of(g, boxes)
    area = g.reduce("Prod", g.add(g.Sub(high, low), pixel_offset), [1])
    scale = g.div(g.Sqrt(g.Where(any_(g, g.Less(high, low), [1], False), g.like(area, 0), area)), refer_scale)
    exponent = g.div(g.Log(g.add(g.cast(scale, T.DOUBLE), 1e-6)), math.log(2))
    levels = g.Clip(g.add(g.cast(g.Floor(exponent), T.INT64), refer_level), min_level, max_level)
    members = [g.squeeze(nonzero(g, g.Equal(levels, level)), 1) for level in range(min_level, max_level + 1)]
    restore = g.unsqueeze(g.cast(argsort(g, g.concat(members, 0))[1], T.INT32), 1)
    totals = None
    if counts is not None:
        images = image_of_each(g, counts)
        totals = [tally(g, g.Gather(images, rows), g.size(counts, 0)) for rows in members]
    return [g.Gather(boxes, rows) for rows in members], totals, restore
