"""Rows for ops that move data, for indexing, resampling and shape arithmetic, and for what ends a GPU segment."""

import numpy as np
from onnx import TensorProto as T
from onnx import numpy_helper, parser
from op_cases_base import Case, H, L, N, W, bools, f, given, ints, uniform

FIRST, LAST = -(2**63), 2**63 - 1
i32 = np.int32

DOUBLED = parser.parse_graph("doubled () => (float[2, 3] twice) { twice = Add(x, x) }")
NEGATED = parser.parse_graph("negated () => (float[2, 3] minus) { minus = Neg(x) }")
LOOP_BODY = parser.parse_graph("""body (int64 step, bool going, float[3] sum) => (bool on, float[3] next, float[3] kept)
    { on = Identity(going)  next = Add(sum, x)  kept = Tanh(next) }""")
SCAN_BODY = parser.parse_graph("""body (float[3] sum, float[3] row) => (float[3] next, float[3] kept)
    { next = Add(sum, row)  kept = Neg(next) }""")


def resize(name, x, *, scales=(), sizes=(), transforms="half_pixel", leaves="", **attributes):
    """One output for each coordinate transform and each set of scales or sizes."""
    targets = [(np.float32(scale),) for scale in scales] + [(None, size) for size in sizes]

    def write(g, x):
        return [
            g.Resize(x, None, *target, coordinate_transformation_mode=transform, **attributes)
            for transform in transforms.split()
            for target in targets
        ]

    return Case(f"resize {name}", write, f(*x), leaves=leaves)


def grid_sample(mode):
    def write(g, x, grid):
        forms = [(padding, corners) for padding in ("zeros", "border", "reflection") for corners in (0, 1)]
        return [g.GridSample(x, grid, mode=mode, padding_mode=p, align_corners=c) for p, c in forms]

    return Case(f"grid sample {mode}", write, f(2, 3, 4, 5), uniform(-1.4, 1.4, 2, 3, 4, 2))


def filled(g, shape, value):
    return g.ConstantOfShape(shape, value=numpy_helper.from_array(np.array([value])))


def size(g, x, axis):
    return g.Gather(g.Shape(x), axis)


def resize_by_float_arithmetic(g, x):
    spatial = g.Cast(g.Floor(g.Mul(g.Cast(g.Shape(x, start=2), to=T.FLOAT), 1.5)), to=T.INT64)
    return g.Resize(x, None, None, g.Concat(g.Shape(x, end=2), spatial, axis=0), mode="linear")


def pad_to_windows(g, x):
    extra = g.Mod(g.Sub(4, g.Mod(g.Shape(x, start=1, end=2), 4)), 4)
    return g.Reshape(g.Pad(x, g.Concat([0, 0, 0, 0], extra, [0], axis=0)), [0, -1, 4, 3])


def expand_as_torch_exports_it(g, x):
    shape = g.Concat(g.Shape(x, end=1), [-1, 4], axis=0)
    return g.Expand(g.Unsqueeze(x, [2]), g.Where(g.Equal(shape, -1), 1, shape))


def embeddings(g, ids):
    positions = g.Slice(np.arange(40)[None], [0], g.Shape(ids, start=1), [1])
    return g.LayerNormalization(g.Add(g.Gather(g.w(50, 12), ids), g.Gather(g.w(40, 12), positions)), g.w(12))


def roll(g, x):
    return g.Concat(g.Slice(x, [2], [LAST], [1]), g.Slice(x, [0], [2], [1]), axis=1)


def suppress(g, corners, scores):
    boxes = g.Concat(corners, g.Add(corners, 1.0), axis=2)
    return g.Add(g.NonMaxSuppression(boxes, g.Abs(scores), [5], [0.3], [0.1]), 1)


# fmt: off
CASES = [
    Case("reshape", lambda g, x: [g.Reshape(x, s) for s in ([4, 6], [0, -1], [-1], [1, 2, 1, 12])], f(2, 3, 4)),
    Case("reshape dynamic", lambda g, x: [g.Reshape(g.Relu(x), [0, 3, -1]), g.Reshape(x, [-1, 3])], f(N, 3, H, W)),
    Case("reshape 0-d", lambda g, x: [s := g.Reshape(x, np.int64([])), g.Reshape(g.Neg(s), [1, 1])], f(1)),
    Case("reshape empty", lambda g, x: [g.Reshape(x, [3, 0], allowzero=1), g.Transpose(x)], f(0, 6)),
    Case("reshape between transposes", lambda g, x: g.Transpose(g.Reshape(g.Transpose(x, perm=[1, 2, 0]), [5, 6, 2])),
         f(3, 4, 5)),
    Case("flatten", lambda g, x: [g.Flatten(x, axis=axis) for axis in (0, 2, -1, 3)], f(2, 3, 4)),
    Case("squeeze", lambda g, x: [g.Squeeze(x), g.Squeeze(x, [-2]), g.Unsqueeze(x, [-1, 0])], f(1, 3, 1, 2)),
    Case("transpose", lambda g, x: [g.Transpose(x), *(g.Transpose(x, perm=p) for p in ([0, 2, 3, 1], [0, 3, 1, 2]))],
         f(N, 3, H, 5)),
    Case("transpose many blocks", lambda g, x: g.Transpose(x), f(67, 70)),
    Case("transpose 6-d bool", lambda g, x: g.Transpose(x, perm=[0, 1, 3, 2, 5, 4]), bools(2, 2, 3, 2, 3, 2)),
    Case("slice", lambda g, x: [g.Slice(x, [1, -3], [3, LAST], [0, -1]), g.Slice(x, [1], [99], [1], [2]),
                                g.Slice(x, i32([-99, 0]), i32([2, -1]))], f(4, 6, 5)),
    Case("slice backwards", lambda g, x: [g.Slice(x, [-1], [FIRST], [1], [-1]), g.Slice(x, [99], [1], [1], [-3]),
                                          g.Slice(x, [2, -2], [-99, 0], [0, 1], [-1, -2])], f(4, L)),
    Case("slice dynamic", lambda g, x: [g.Slice(x, [1], [-1], [1]), g.Slice(x, [0], [9], [1]),
                                        g.Slice(x, [-9], [LAST], [1], [2])], f(N, L)),
    Case("slice to nothing", lambda g, x: [e := g.Slice(x, [3], [1], [1]), g.Concat(e, x, axis=1)], f(2, 5)),
    Case("slice of a slice", lambda g, x: g.Slice(g.Slice(x, [-2], [0], [0], [-2]), [1], [4], [0], [2]), f(12, 2)),
    Case("slice opset 9", lambda g, x: g.Slice(x, starts=[1], ends=[-1], axes=[1]), f(2, 5), opset=9),
    Case("roll", roll, f(2, L, 3)),
    Case("concat", lambda g, x, y: [g.Concat(x, y, x, axis=axis) for axis in (0, 1, -1)], f(2, 3, 4), f(2, 3, 4)),
    Case("concat dynamic", lambda g, x, y: g.Concat(x, g.Neg(y), x, axis=1), f(N, H, 2), f(N, W, 2)),
    Case("concat many", lambda g, x: g.Concat(*(g.Add(x, i) for i in range(20)), [[7], [8]], axis=1), ints(0, 9, 2, 3)),
    Case("concat nested", lambda g, x: [y := g.Concat(x, g.Exp(x), axis=0), g.Concat(y, g.Neg(y), axis=1)], f(2, 3)),
    Case("split", lambda g, x: g.Split(x, [1, 0, 6], axis=1, outputs=3) + g.Split(x, axis=-1, num_outputs=3, outputs=3),
         f(2, 7)),
    Case("split dynamic", lambda g, x: g.Split(x, axis=1, num_outputs=2, outputs=2), f(2, H, 3)),
    Case("expand", lambda g, x: [g.Expand(x, [5, 1, 1]), g.Expand(x, [2, 4]), g.Expand(x, [1])], f(2, 1)),
    Case("expand as torch exports it", expand_as_torch_exports_it, f(N, L)),
    Case("tile", lambda g, x: [g.Tile(x, [2, 1, 3]), g.Tile(x, [1, 0, 1])], f(N, 3, 2)),
    Case("depth to space", lambda g, x: [g.DepthToSpace(x, blocksize=2, mode=m) for m in ("DCR", "CRD")],
         f(N, 12, 2, W)),
    Case("space to depth", lambda g, x: g.SpaceToDepth(x, blocksize=2), f(2, 3, 4, 6)),
    Case("trilu", lambda g, x: [g.Trilu(x), g.Trilu(x, 1), g.Trilu(x, -1, upper=0)], f(2, 4, W)),
    Case("eye", lambda g, x: g.Add(x, g.EyeLike(x, k=1)), f(3, 4)),
    Case("pad constant", lambda g, x: [g.Pad(x, [0, 1, 2, 1, 0, 3]), g.Pad(x, [1, 2], 1.5, [-1]),
                                       g.Pad(x, [0, -1, 2, 0, 1, -2], -np.inf)], f(N, 3, W)),
    Case("pad modes", lambda g, x: [g.Pad(x, [0, 2, 1, 0, 1, 3], mode=m) for m in ("reflect", "edge", "wrap")],
         f(2, 3, W)),
    Case("pad run-time value", lambda g, x, value: g.Pad(x, [1, 0, 0, 2], value), ints(0, 9, 2, 3), given(-7)),
    Case("pad after an op", lambda g, x: g.Exp(g.Pad(g.Exp(x), [1, 1, 1, 1])), f(3, 4, std=0.5)),
    Case("input as an output", lambda g, x, y: [x, g.Identity(y), g.Neg(x)], f(2, 3), ints(0, 9, 4)),
    Case("one value as two outputs", lambda g, x: [y := g.Relu(x), g.Identity(y), g.Relu(x)], f(2, 3)),
    Case("outputs not in name order", lambda g, x: g.each("Tanh Abs", x), f(3)),
    Case("constant output and unused input", lambda g, x, unused: [g.Add([1.0, 2.0], 3.0), g.Neg(x)], f(3), f(2)),

    Case("gather", lambda g, x, i: [g.Gather(x, i, axis=axis) for axis in (0, 1, -1)], f(4, 5, 6), ints(-4, 4, 2, 3)),
    Case("gather constant indices", lambda g, x: [g.Gather(x, i, axis=1) for i in (-1, [2], [3, 0, -2, 0], [[1], [2]])],
         f(2, L, 3)),
    Case("gather 0-d index", lambda g, x, i: g.Gather(x, i), ints(-99, 99, 5), given(-2, i32)),
    Case("gather no index", lambda g, x, i: g.Gather(x, i), f(4, 3), ints(0, 4, 0)),
    Case("gather of a gather", lambda g, x, i: g.Gather(x, g.Gather([3, 1, 0], i)), bools(4, 5), ints(0, 3, L)),
    Case("gather embeddings", embeddings, ints(0, 50, N, L)),
    Case("gather elements", lambda g, x, i: [g.GatherElements(x, i, axis=axis) for axis in (0, -1)],
         f(4, 5, 6), ints(-4, 4, 3, 2, 5)),
    Case("gather nd", lambda g, x, i: [g.GatherND(x, i), g.GatherND(x, i, batch_dims=1)],
         f(3, 4, 5), ints(-3, 3, 3, 4, 2)),
    Case("scatter elements", lambda g, x, i, new: g.ScatterElements(x, i, new, axis=1),
         f(3, 5), given([[1, -1], [0, 3]]), f(2, 2)),
    Case("scatter elements with repeats", lambda g, x, i, new: [
        g.ScatterElements(x, i, new, reduction=how) for how in ("add", "mul", "max", "min")],
        f(3, 4), ints(0, 3, 6, 4), f(6, 4), leaves="ScatterElements"),
    Case("scatter elements, the last of several wins", lambda g, x, i, new: g.ScatterElements(x, i, g.Neg(new)),
         f(3, 5), ints(-3, 3, 3000, 4), f(3000, 4)),
    Case("scatter nd, the last of several wins", lambda g, x, i, new: g.Tanh(g.ScatterND(g.Neg(x), i, new)),
         f(9, H, 3), ints(-4, 4, 2, L, 2), f(2, L, 3)),
    Case("scatter nd", lambda g, x, i, new: [g.ScatterND(x, i, new), g.Neg(x)], f(4, 3), given([[2], [-1]]), f(2, 3)),
    Case("scatter nd constant indices", lambda g, x: g.Relu(g.ScatterND(g.Neg(x), [[1, 1], [0, 2]], [1.0, 5.0])),
         f(H, 3)),
    Case("scatter nd adds", lambda g, x, i, new: g.ScatterND(x, i, new, reduction="add"),
         ints(0, 9, 3, 2), ints(0, 3, L, 1), ints(0, 9, L, 2), leaves="ScatterND"),
    Case("one hot", lambda g, i: [g.OneHot(i, 5, [0.0, 1.0]), g.OneHot(i, [4], [-1, 7], axis=1)], ints(-6, 7, N, 9)),
    Case("top k", lambda g, x: g.TopK(x, [3], outputs=2) + g.TopK(x, [2], axis=0, largest=0, outputs=2), f(4, L)),
    Case("top k int32 ties", lambda g, x: g.TopK(x, [9], outputs=2), ints(-3, 3, 3, 9, dtype=i32)),
    Case("top k long rows", lambda g, x: g.TopK(x, [20], outputs=2), f(2, 1101)),
    Case("top k then gather", lambda g, x, y: g.GatherElements(y, g.TopK(x, [1], outputs=2)[1], axis=1),
         f(3, 7), f(3, 7)),

    resize("nearest doubled", (N, 3, H, W), scales=[[1, 1, 2, 2]], transforms="asymmetric", nearest_mode="floor"),
    resize("nearest uneven", (1, 2, 5, 7), scales=[[1, 1, 1.5, 0.625]], sizes=[[1, 2, 8, 3]],
           transforms="asymmetric half_pixel", nearest_mode="floor"),
    resize("nearest halves down", (1, 2, 4, 3), sizes=[[1, 2, 2, 5]], transforms="half_pixel align_corners"),
    resize("nearest halves up", (1, 2, 4, 3), sizes=[[1, 2, 2, 5]], transforms="half_pixel align_corners",
           nearest_mode="round_prefer_ceil"),
    resize("nearest ceil", (1, 2, 4, 3), scales=[[1, 1, 2, 4]], nearest_mode="ceil"),
    resize("linear", (2, 3, 4, 5), sizes=[[2, 3, 7, 3]], mode="linear",
           transforms="half_pixel align_corners asymmetric pytorch_half_pixel"),
    resize("linear by scales", (N, 2, H, W), scales=[[1, 1, 2, 2], [1, 1, 0.75, 1.5]], mode="linear"),
    resize("nearest symmetric ties", (1, 2, 6, 5), scales=[[1, 1, 4, 0.6]], nearest_mode="floor",
           transforms="half_pixel_symmetric"),
    resize("linear symmetric", (1, 2, 5, 7), scales=[[1, 1, 1.5, 0.5]], mode="linear",
           transforms="half_pixel_symmetric"),
    resize("linear to one pixel", (1, 2, 4, 5), sizes=[[1, 2, 1, 1]], mode="linear",
           transforms="half_pixel align_corners pytorch_half_pixel"),
    resize("linear 1-d", (2, 3, 5), scales=[[1, 1, 3]], mode="linear"),
    resize("linear 3-d", (1, 2, 3, 4, 3), scales=[[1, 1, 2, 0.5, 2]], mode="linear"),
    resize("named axes", (1, 2, 4, 5), sizes=[[8, 6]], axes=[2, 3], mode="linear"),
    resize("cubic", (1, 2, 5, 6), sizes=[[1, 2, 8, 4]], mode="cubic", transforms="half_pixel align_corners"),
    resize("cubic inside only", (1, 2, 5, 6), scales=[[1, 1, 2, 2]], mode="cubic", cubic_coeff_a=-0.5,
           exclude_outside=1),
    resize("antialiased", (1, 2, 9, 8), sizes=[[1, 2, 4, 3]], mode="linear", antialias=1, leaves="Resize"),
    Case("resize opset 9", lambda g, x: g.Upsample(x, [1.0, 1, 2, 3]), f(1, 2, 3, 2), opset=9),
    grid_sample("linear"),
    grid_sample("nearest"),
    grid_sample("cubic"),
    Case("grid sample 3-d", lambda g, x, grid: g.GridSample(x, grid), f(N, 2, 3, 4, 5), uniform(-1, 1, N, 2, 2, 3, 3)),

    Case("shape", lambda g, x: [g.Shape(x), g.Shape(x, start=-2), g.Size(x), size(g, x, 1), g.Neg(x)], f(N, H, 3)),
    Case("shape into reshape", lambda g, x: g.Reshape(g.Neg(x), g.Concat(
        g.Unsqueeze(g.Mul(size(g, x, 0), size(g, x, 2)), [0]), [-1], axis=0)), f(N, 3, W)),
    Case("shape product", lambda g, x: g.Reshape(g.Neg(x), g.ReduceProd(g.Shape(x))), f(N, H)),
    Case("shape halved", lambda g, x: g.Slice(x, g.Div(g.Shape(x, start=1), 2), [LAST], [1]), f(2, L)),
    Case("shape as a float scale", lambda g, x: g.Div(x, g.Sqrt(g.Cast(size(g, x, 1), to=T.FLOAT))), f(2, L)),
    Case("shape in float arithmetic", resize_by_float_arithmetic, f(1, 2, H, W)),
    Case("shape into padding", pad_to_windows, f(2, H, 3)),
    Case("shape into tile", lambda g, x, y: g.Tile(x, g.Shape(y)), f(2, 3), f(N, 2)),
    Case("range", lambda g, x: [g.Add(x, g.Range(0, n := size(g, x, 0), 1)), g.Range(n, 0, -2)], ints(0, 9, L)),
    Case("range of floats", lambda g, x: g.Mul(x, g.Range(0.5, g.Cast(size(g, x, 0), to=T.FLOAT), 1.0)), f(L)),
    Case("constant of shape", lambda g, x: [g.Add(x, filled(g, s := g.Shape(x), np.float32(2.5))), filled(g, s, True),
                                            filled(g, s, 7), g.ConstantOfShape(s)], f(N, W)),

    Case("nonzero", lambda g, x: g.Exp(g.GatherND(x, g.Transpose(g.NonZero(g.Relu(x))))), f(N, W, mean=0.5),
         leaves="NonZero"),
    Case("nonzero of nothing", lambda g, x: g.Add(g.NonZero(g.Relu(x)), 1), uniform(-2, -1, 2, 3), leaves="NonZero"),
    Case("compress", lambda g, x, keep: g.Exp(g.Compress(g.Neg(x), keep, axis=0)), f(L, 3), bools(L),
         leaves="Compress"),
    Case("unique", lambda g, x: g.Neg(g.Unique(g.Abs(x))), ints(-5, 5, 20), leaves="Unique"),
    Case("non-max suppression", suppress, uniform(0, 2, 2, 12, 2), f(2, 2, 12), leaves="NonMaxSuppression"),
    Case("if", lambda g, x, c: [g.Exp(g.If(test, then_branch=DOUBLED, else_branch=NEGATED)) for test in (c, g.Not(c))],
         f(2, 3), given(True), leaves="If"),
    Case("loop carrying floats", lambda g, x, n: [g.Neg(y) for y in g.Loop(n, True, g.Abs(x), body=LOOP_BODY,
                                                                           outputs=2)], f(3), given(4), leaves="Loop"),
    Case("scan", lambda g, x, rows: g.Scan(g.Abs(x), rows, body=SCAN_BODY, num_scan_inputs=1, outputs=2),
         f(3), f(4, 3), leaves="Scan"),
]
# fmt: on
