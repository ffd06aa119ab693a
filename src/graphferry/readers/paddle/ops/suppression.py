"""Non-maximum suppression. A detection is a row of (image, class, box) numbers until it is written out."""

import math
from collections.abc import Callable

import numpy as np
from onnx_ir import Value

from graphferry.readers.paddle.context import Context, Size, dtype_of, rank, static_size
from graphferry.readers.paddle.converters import op
from graphferry.readers.paddle.ops.boxes import halves_of
from graphferry.readers.paddle.ops.indexing import nonzero
from graphferry.readers.paddle.ops.matrices import triangle
from graphferry.readers.paddle.ops.reductions import any_, argsort
from graphferry.readers.paddle.ops.sampling import image_of_each
from graphferry.readers.paddle.program import T
from graphferry.registry import Decline

Detect = Callable[[Context, Value, Value], list[Value]]


def _overlap(g: Context, a: Value, b: Value, normalized: bool) -> Value:
    """Paddle's intersection over union. Boxes in pixels include their last row and column."""

    def area(low: Value, high: Value) -> Value:
        return g.reduce("Prod", g.add(g.Sub(high, low), 1 - normalized), [-1])

    def own_area(low: Value, high: Value) -> Value:
        return g.Where(any_(g, g.Less(high, low), [-1], False), g.like(a, 0), area(low, high))

    (a_low, a_high), (b_low, b_high) = halves_of(g, a), halves_of(g, b)
    shared = area(g.Max(a_low, b_low), g.Min(a_high, b_high))
    apart = any_(g, g.Or(g.Greater(b_low, a_high), g.Less(b_high, a_low)), [-1], False)
    return g.Where(
        apart, g.like(a, 0), g.Div(shared, g.Sub(g.Add(own_area(a_low, a_high), own_area(b_low, b_high)), shared))
    )


def _require_rectangles(g: Context, boxes: Value) -> Value:
    """Paddle takes 8 or more numbers as a polygon. If their count is only known at run time, any but 4 fails then."""
    if static_size(boxes, -1) not in (4, None):
        raise Decline("its boxes are polygons; export the model without its NMS")
    return g.reshape(boxes, [*g.sizes(boxes, 0, -1), 4])


def _counts(g: Context, scores: Value) -> Value:
    return g.Greater(scores, g.like(scores, -math.inf))


def _greedy(g: Context, boxes: Value, scores: Value, threshold: float, eta: float, normalized: bool) -> Value:
    """Which of the ordered boxes [N, C, K, 4] survive. Each step keeps one more box of every class."""
    places, dtype = g.arange(g.size(scores, 2)), dtype_of(scores)

    def step(h: Context, _: Value, state: list[Value]) -> tuple[Value, list[Value]]:
        kept, waiting, worst, limit = state
        fitting = h.And(waiting, h.LessOrEqual(worst, limit))
        first, found = h.ArgMax(h.cast(fitting, T.INT32), axis=2), any_(h, fitting, [2], True)
        overlap = _overlap(h, h.unsqueeze(h.GatherND(boxes, first, batch_dims=2), 2), boxes, normalized)
        worst = h.Max(worst, h.Where(h.IsNaN(overlap), h.like(worst, math.inf), overlap))
        kept = h.Or(kept, h.And(found, h.Equal(places, first)))
        waiting = h.And(h.And(waiting, found), h.Greater(places, first))
        limit = h.Where(h.Greater(limit, h.like(limit, 0.5)), h.mul(limit, min(eta, 1)), limit)
        return any_(h, waiting, [], False), [kept, waiting, worst, limit]

    shape = g.shape(scores)
    starts = [g.full(shape, 0, T.BOOL), _counts(g, scores), g.full(shape, -math.inf, dtype), g.like(scores, threshold)]
    return nonzero(g, g.loop(starts, step, condition=any_(g, starts[1], [], False))[0])


def _standard(g: Context, boxes: Value, scores: Value, threshold: float, most: int) -> Value:
    """The same through ONNX's op, which is far faster."""
    n, c, k = g.sizes(scores)
    lowest = np.finfo(np.float32).min
    rows = g.compute("Mul", n, c)
    limit = [most if most > -1 else 2**31 - 1]
    found = g.NonMaxSuppression(
        g.reshape(boxes, [rows, k, 4]), g.reshape(scores, [rows, 1, k]), limit, [np.float32(threshold)], [lowest]
    )
    row, _, place = g.Split(found, [1, 1, 1], axis=1, outputs=3)
    return g.Concat(g.Div(row, g.vector(c)), g.Mod(row, g.vector(c)), place, axis=1)


def survivors(
    g: Context, boxes: Value, scores: Value, threshold: float, eta: float, normalized: bool, most: int
) -> Value:
    """The detections that suppression leaves. Beyond the first `most` of a class, some may be missing."""

    def greedy(h: Context) -> list[Value]:
        return [_greedy(h, boxes, scores, threshold, eta, normalized)]

    if not (normalized and (eta >= 1 or threshold <= 0.5) and 0 <= threshold <= 1 and scores.dtype == T.FLOAT):
        return greedy(g)[0]
    # ONNX's op agrees with Paddle except on boxes with no area.
    low, high = halves_of(g, boxes)
    odd = any_(g, g.And(g.LessOrEqual(high, low), g.unsqueeze(_counts(g, scores), 3)), [], False)
    return g.branch(odd, greedy, lambda h: [_standard(h, boxes, scores, threshold, most)])[0]


def ranks_in_image(g: Context, images: Value, scores: Value, count: Size) -> Value:
    """Each detection's place, from 0, among those of its image."""
    order = argsort(g, scores, descending=True)[1]
    ordered = g.unsqueeze(g.Gather(images, order), 1)
    seen = g.CumSum(g.cast(g.Equal(ordered, g.arange(count)), T.INT64), 0, exclusive=1)
    return g.ScatterElements(order, order, g.squeeze(g.GatherElements(seen, ordered, axis=1), 1))


def tally(g: Context, images: Value, count: Size) -> Value:
    """[0, 0, 2] -> [2, 0, 1]."""
    return g.reduce("Sum", g.cast(g.Equal(g.unsqueeze(images, 1), g.arange(count)), T.INT32), [0])


def _written(g: Context, found: Value, scores: Value, boxes: Value, index: Value, count: Size) -> list[Value]:
    """Paddle's three results: rows of (class, score, box), each box's number in the batch, and each image's count."""
    rows = g.Concat(g.cast(g.slice(found, 1, 1, 2), scores.dtype), g.unsqueeze(scores, 1), boxes, axis=1)
    return [rows, g.cast(g.unsqueeze(index, 1), T.INT32), tally(g, g.Gather(found, 0, axis=1), count)]


def _with_candidates(
    g: Context, scores: Value, threshold: float, top: int, background: int, detect: Detect
) -> tuple[Value, ...]:
    """`detect` gets each class's best scores, in order, and their boxes' numbers. Those that don't count are -inf.

    One branch holds all the work whose size depends on the scores, so a GPU backend hands over to the CPU only once.
    """

    def passing(h: Context, x: Value) -> Value:
        above = h.Greater(x, h.like(x, threshold))
        if background < 0:
            return above
        return h.And(above, h.unsqueeze(h.Not(h.Equal(h.arange(h.size(x, 1)), background)), 1))

    def something(h: Context) -> list[Value]:
        columns = h.squeeze(nonzero(h, live), 1)
        few = h.Gather(scores, columns, axis=2)
        counted = passing(h, few)
        count = h.reduce("Max", h.reduce("Sum", h.cast(counted, T.INT64), [2]), [])
        count = h.vector(h.compute("Min", count, top) if top > -1 else count)
        best, places = h.TopK(h.Where(counted, few, h.like(few, -math.inf)), count, outputs=2)
        return detect(h, best, h.Gather(columns, places))

    def nothing(h: Context) -> list[Value]:
        first = g.op.type == "multiclass_nms"  # The first version says "nothing found" with [[-1]].
        rows = h.full([1, 1] if first else [0, 6], -1, dtype_of(scores))
        return [rows, h.full([0, 1], 0, T.INT32), h.full([h.size(scores, 0)], 0, T.INT32)]

    live = any_(g, passing(g, scores), [0, 1], False)
    return tuple(g.branch(any_(g, live, [], False), something, nothing))


@op("multiclass_nms3 multiclass_nms2 multiclass_nms", "BBoxes Scores RoisNum", "Out Index NmsRoisNum")
def multiclass_nms(
    g: Context,
    boxes: Value,
    scores: Value,
    rois_num: Value | None = None,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    nms_threshold: float = 0.3,
    normalized: bool = True,
    nms_eta: float = 1.0,
    background_label: int = 0,
) -> tuple[Value, ...]:
    boxes = _require_rectangles(g, boxes)
    per_class = rank(scores) == 2  # Scores [M, C] and boxes [M, C, 4], with the images' rows one after another.
    if per_class:
        scores = g.unsqueeze(g.transpose(scores, [1, 0]), 0)
        if rois_num is not None:
            own = g.Equal(image_of_each(g, rois_num), g.unsqueeze(g.arange(g.size(rois_num, 0)), 1, 2))
            scores = g.Where(own, scores, g.like(scores, -math.inf))
    n, c, m = g.sizes(scores)

    def detect(g: Context, best: Value, numbers: Value) -> list[Value]:
        if per_class:
            index = g.Add(g.Mul(numbers, g.vector(c)), g.unsqueeze(g.arange(c), 1))
        else:
            index = g.Add(numbers, g.unsqueeze(g.Mul(g.arange(n), g.vector(m)), 1, 2))
        ordered = g.Gather(g.reshape(boxes, [g.product(g.sizes(boxes, 0, 2)), 4]), index)

        found = survivors(g, ordered, best, nms_threshold, nms_eta, normalized, keep_top_k)
        if keep_top_k > -1:
            places = ranks_in_image(g, g.Gather(found, 0, axis=1), g.GatherND(best, found), n)
            found = g.Gather(found, g.squeeze(nonzero(g, g.Less(places, keep_top_k)), 1))
        if per_class:  # These come in the order of their boxes, not of their scores.
            group = g.Add(g.Mul(g.Gather(found, 0, axis=1), g.vector(c)), g.Gather(found, 1, axis=1))
            found = g.Gather(found, argsort(g, g.Add(g.Mul(group, g.vector(m)), g.GatherND(numbers, found)))[1])
        return _written(g, found, g.GatherND(best, found), g.GatherND(ordered, found), g.GatherND(index, found), n)

    return _with_candidates(g, scores, score_threshold, nms_top_k, background_label, detect)


def _decayed(g: Context, table: Value, index: Value, best: Value, normalized: bool, sigma: float | None) -> Value:
    """The scores, lowered by overlaps. One class at a time, as each needs a square matrix over its own candidates."""
    busy = nonzero(g, any_(g, _counts(g, best), [2], False))

    def decay(h: Context, step: Value, state: list[Value]) -> tuple[None, list[Value]]:
        where = h.Gather(busy, step)
        row = h.GatherND(best, where)
        count = h.reduce("Sum", h.cast(_counts(h, row), T.INT64), [], True)
        own = h.Gather(table, h.slice(h.GatherND(index, where), 0, 0, count))
        overlap = triangle(h, _overlap(h, h.unsqueeze(own, 1), own, normalized), diagonal=-1)
        worst = h.reduce("Max", overlap, [1])
        if sigma is not None:
            factors = h.Exp(h.mul(h.Sub(h.Mul(worst, worst), h.Mul(overlap, overlap)), sigma))
        else:  # A repeated box divides by zero, and must give +inf.
            factors = h.Div(*(h.Sub(h.like(row, 1), v) for v in (overlap, worst)))
        earlier = h.Less(h.arange(count), h.unsqueeze(h.arange(count), 1))
        factors = h.Where(h.And(earlier, h.Less(factors, h.like(row, 1))), factors, h.like(row, 1))
        decayed = h.Mul(h.slice(row, 0, 0, count), h.reduce("Min", factors, [1]))
        return None, [h.ScatterND(state[0], where, h.Concat(decayed, h.slice(row, 0, count), axis=0))]

    return g.loop([best], decay, count=g.size(busy, 0))[0]


@op("matrix_nms", "BBoxes Scores", "Out Index RoisNum")
def matrix_nms(
    g: Context,
    boxes: Value,
    scores: Value,
    *,
    score_threshold: float,
    nms_top_k: int,
    keep_top_k: int,
    post_threshold: float = 0.0,
    use_gaussian: bool = False,
    gaussian_sigma: float = 2.0,
    background_label: int = 0,
    normalized: bool = True,
) -> tuple[Value, ...]:
    boxes, (n, c, m) = _require_rectangles(g, boxes), g.sizes(scores)

    def detect(g: Context, best: Value, numbers: Value) -> list[Value]:
        k = g.size(best, 2)
        index = g.Add(numbers, g.unsqueeze(g.Mul(g.arange(n), g.vector(m)), 1, 2))
        table = g.reshape(boxes, [g.compute("Mul", n, m), 4])
        decayed = _decayed(g, table, index, best, normalized, gaussian_sigma if use_gaussian else None)
        total = g.compute("Mul", c, k)
        kept = g.compute("Min", total, keep_top_k) if keep_top_k > -1 else total
        top, places = g.TopK(g.reshape(decayed, [n, total]), g.vector(kept), outputs=2)
        chosen = nonzero(g, g.Greater(top, g.like(top, post_threshold)))
        place = g.unsqueeze(g.GatherND(places, chosen), 1)
        found = g.Concat(g.slice(chosen, 1, 0, 1), g.Div(place, g.vector(k)), g.Mod(place, g.vector(k)), axis=1)
        index = g.GatherND(index, found)
        return _written(g, found, g.GatherND(top, chosen), g.Gather(table, index), index, n)

    return _with_candidates(g, scores, score_threshold, nms_top_k, background_label, detect)


@op("nms", "Boxes", "KeepBoxesIdxs", iou_threshold="threshold")
def nms(g: Context, boxes: Value, *, threshold: float = 0.3) -> Value:
    """The boxes come best first."""
    scores = g.unsqueeze(g.Neg(g.arange(g.size(boxes, 0), T.FLOAT)), 0, 1)
    low, high = halves_of(g, g.unsqueeze(g.cast(boxes, T.FLOAT), 0))
    boxes = g.Concat(low, g.Max(low, high), axis=-1)  # An inverted box overlaps nothing, where ONNX turns it round.
    found = g.NonMaxSuppression(boxes, scores, [2**31 - 1], [np.float32(threshold)])
    return g.Gather(found, 2, axis=1)
