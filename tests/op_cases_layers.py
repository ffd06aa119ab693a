"""Rows for convolutions, products, pools, attention, recurrent layers and chains that a compiler fuses."""

import numpy as np
from onnx import TensorProto as T
from op_cases_base import Case, H, L, N, W, bools, f, given, ints, padding_mask, uniform

SAME = [1, 1, 1, 1]
LOWEST = np.finfo(np.float32).min


def conv(name, x, weights, **attributes):
    return Case(f"conv {name}", lambda g, x: g.Conv(x, g.w(*weights), g.w(weights[0]), **attributes), f(*x))


def deconv(name, x, weights, **attributes):
    channels = weights[1] * attributes.get("group", 1)
    return Case(f"deconv {name}", lambda g, x: g.ConvTranspose(x, g.w(*weights), g.w(channels), **attributes), f(*x))


def matmul(name, a, b):
    return Case(f"matmul {name}", lambda g, a, b: g.MatMul(a, b), f(*a), f(*b))


def pools(name, x, **attributes):
    """Max pooling and both kinds of average, on mostly negative values, so that a padded zero would show."""

    def write(g, x):
        return [g.MaxPool(x, **attributes), *(g.AveragePool(x, count_include_pad=n, **attributes) for n in (0, 1))]

    return Case(f"pool {name}", write, f(*x, mean=-2))


def adaptive(name, x, size):
    def write(g, x):
        return [g.composite(op, x, output_size=size) for op in ("AdaptiveAveragePool", "AdaptiveMaxPool")]

    def reference(x):
        from torch.nn import functional

        return [getattr(functional, f"adaptive_{kind}_pool{len(size)}d")(x, size) for kind in ("avg", "max")]

    return Case(f"adaptive pool {name}", write, x, reference=reference)


def layer(g, x, inputs, outputs, kernel=1, **attributes):
    weights = g.w(outputs, inputs // attributes.get("group", 1), kernel, kernel)
    return g.Conv(x, weights, g.w(outputs), pads=[kernel // 2] * 4, **attributes)


def linear(g, x, inputs, outputs):
    return g.Add(g.MatMul(x, g.w(outputs, inputs).T), g.w(outputs))


def scores(g, q, k, scale=0.25):
    return g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), scale)


def attention(name, q, k, v):
    return Case(f"attention {name}", lambda g, q, k, v: g.MatMul(g.Softmax(scores(g, q, k)), v), f(*q), f(*k), f(*v))


def self_attention(g, x, mask):
    q, k, v = (g.Transpose(g.Reshape(linear(g, x, 24, 24), [0, 0, 2, 12]), perm=[0, 2, 1, 3]) for _ in range(3))
    bias = g.Mul(g.Sub(1.0, g.Cast(g.Unsqueeze(mask, [1, 2]), to=T.FLOAT)), LOWEST)
    heads = g.MatMul(g.Softmax(g.Add(scores(g, q, k), bias)), v)
    merged = g.Reshape(g.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, 24])
    return g.LayerNormalization(g.Add(linear(g, merged, 24, 24), x), g.w(24), g.w(24))


def causal_attention(g, q, k, v):
    steps = g.Range(0, g.Gather(g.Shape(q), 2), 1)
    visible = g.LessOrEqual(steps, g.Unsqueeze(steps, [1]))
    return g.MatMul(g.Softmax(g.Where(visible, scores(g, q, k), -np.inf)), v)


def guarded_attention(g, q, k, v, visible):
    weights = g.Softmax(g.Add(scores(g, q, k), g.Where(visible, 0.0, -np.inf)))
    return g.MatMul(g.Where(g.IsNaN(weights), 0.0, weights), v)


def packed_attention(g, x):
    packed = g.Transpose(g.Reshape(linear(g, x, 30, 90), [0, -1, 3, 2, 15]), perm=[2, 0, 3, 1, 4])
    q, k, v = (g.Gather(packed, i) for i in range(3))
    return g.MatMul(g.Softmax(g.MatMul(g.Mul(q, 15**-0.5), g.Transpose(k, perm=[0, 1, 3, 2]))), v)


def recurrent(g, op, x, *state, ways=1, units=6, **attributes):
    rows = units * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = 3 * g.w(ways, rows, 5), 3 * g.w(ways, rows, units), g.w(ways, 2 * rows)
    return g.node(op, x, *weights, *state, hidden_size=units, outputs=3 if op == "LSTM" else 2, **attributes)


def batch_norm(g, x, channels):
    return g.BatchNormalization(x, g.w(channels), g.w(channels), g.w(channels), g.positive(channels))


def squeeze_excite(g, x):
    y = g.Relu(layer(g, x, 16, 16, 3, group=16))
    gate = g.HardSigmoid(layer(g, g.Relu(layer(g, g.GlobalAveragePool(y), 16, 4)), 4, 16))
    return layer(g, g.Mul(y, gate), 16, 8)


def dense_block(g, x):
    for channels in (4, 10):
        x = g.Concat(x, layer(g, g.Relu(batch_norm(g, x, channels)), channels, 6, 3), axis=1)
    return g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2])


def convnext_block(g, x):
    y = g.LayerNormalization(g.Transpose(layer(g, x, 8, 8, 7, group=8), perm=[0, 2, 3, 1]), g.w(8), g.w(8))
    return g.Add(x, g.Transpose(g.Mul(linear(g, g.Gelu(linear(g, y, 8, 32)), 32, 8), g.w(8)), perm=[0, 3, 1, 2]))


def patch_embedding(g, x):
    patches = g.Transpose(g.Reshape(g.Conv(x, g.w(16, 3, 4, 4), strides=[4, 4]), [0, 16, -1]), perm=[0, 2, 1])
    return g.Add(g.Concat(g.Expand(g.w(1, 1, 16), [2, 1, 1]), patches, axis=1), g.w(1, 7, 16))


def growing_concats(g, x):
    """Each layer reads the buffer that it appends to. Two of the joins branch off from the others."""
    parts = [g.Relu(layer(g, x, 8, 8))]
    joins = parts.copy()
    for count in range(1, 5):
        parts.append(g.Relu(layer(g, joins[-1], 8 * count, 8, 3)))
        joins.append(g.Concat(*parts, axis=1))
    branch = g.Concat(joins[1], layer(g, joins[1], 16, 8, 3), axis=1)
    return [layer(g, joins[-1], 40, 8), g.Concat(branch, g.Neg(parts[-1]), axis=1), joins[2]]


def skip_connection(g, x):
    skip = g.Relu(layer(g, x, 32, 32))
    up = g.ConvTranspose(g.MaxPool(skip, kernel_shape=[2, 2], strides=[2, 2]), g.w(32, 64, 2, 2), strides=[2, 2])
    return layer(g, g.Concat(skip, g.Pad(up, [0, 0, 0, 0, 0, 0, 1, 1]), axis=1), 96, 24, 3)


def channel_shuffle(g, x):
    groups = g.Transpose(g.Reshape(layer(g, x, 4, 12), [1, 3, 4, 5, 5]), perm=[0, 2, 1, 3, 4])
    left, right = g.Split(g.Reshape(groups, [1, 12, 5, 5]), axis=1, num_outputs=2, outputs=2)
    return g.Concat(left, layer(g, right, 6, 6, 3, group=6), axis=1)


def down_and_up(g, x):
    sizes = g.Concat(g.Shape(x, end=2), g.Shape(x, start=2), axis=0)
    return g.Add(x, g.Resize(layer(g, x, 4, 4, 3, strides=[2, 2]), None, None, sizes, mode="linear"))


def shared_weights(g, x):
    weights = g.value(g.w(4, 4, 1, 1))
    return [batch_norm(g, g.Conv(x, weights), 4), g.Mul(g.Conv(g.Relu(x), weights), 3.0)]


# fmt: off
CASES = [
    conv("1x1", (2, 16, 5, 5), (32, 16, 1, 1)),
    conv("1x1 strided", (1, 8, 7, 6), (16, 8, 1, 1), strides=[2, 2]),
    conv("1x1 padded", (1, 8, 3, 4), (8, 8, 1, 1), pads=SAME),
    conv("3x3", (2, 16, 6, 7), (16, 16, 3, 3), pads=SAME),
    conv("3x3 dynamic", (N, 8, H, W), (8, 8, 3, 3), pads=SAME, strides=[2, 2]),
    conv("odd channels", (2, 5, 6, 7), (7, 5, 3, 3)),
    conv("many tiles", (1, 24, 13, 12), (136, 24, 1, 1)),
    conv("stem", (1, 3, 15, 14), (16, 3, 7, 7), pads=[3] * 4, strides=[2, 2]),
    conv("one input channel", (2, 1, 8, 8), (6, 1, 5, 5), pads=[2] * 4),
    conv("one output channel", (1, 3, 6, 6), (1, 3, 3, 3), pads=SAME),
    conv("deep with few pixels", (1, 256, 2, 2), (24, 256, 3, 3), pads=SAME),
    conv("kernel as large as the image", (3, 4, 5, 5), (9, 4, 5, 5)),
    conv("dilated", (1, 4, 9, 10), (6, 4, 3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]),
    conv("asymmetric", (1, 4, 8, 9), (6, 4, 2, 3), pads=[0, 2, 1, 0], strides=[2, 1]),
    conv("same upper", (N, 3, H, W), (4, 3, 3, 4), auto_pad="SAME_UPPER", strides=[2, 2]),
    conv("same lower", (1, 3, 8, 7), (4, 3, 3, 2), auto_pad="SAME_LOWER", strides=[2, 1]),
    conv("valid", (1, 3, 8, 7), (4, 3, 3, 3), auto_pad="VALID", strides=[3, 3]),
    conv("grouped", (2, 16, 5, 5), (24, 8, 3, 3), group=2, pads=SAME),
    conv("grouped odd", (N, 9, 5, 6), (15, 3, 3, 3), group=3, strides=[2, 2]),
    conv("depthwise", (2, 16, 6, 7), (16, 1, 3, 3), group=16, pads=SAME),
    conv("depthwise dynamic", (N, 5, H, W), (5, 1, 5, 5), group=5, pads=[2] * 4, strides=[2, 1]),
    conv("depthwise multiplier", (1, 4, 7, 7), (12, 1, 3, 3), group=4, dilations=[2, 2], pads=SAME),
    conv("1-d", (N, 5, L), (8, 5, 3), pads=[1, 1], strides=[2]),
    conv("1-d causal depthwise", (2, 6, 11), (6, 1, 4), group=6, pads=[6, 0], dilations=[2]),
    conv("3-d", (1, 3, 4, 5, 6), (5, 3, 3, 2, 3), pads=[1, 0, 1, 1, 1, 0], strides=[1, 2, 2]),
    conv("3-d depthwise", (2, 4, 3, 4, 4), (4, 1, 3, 3, 3), group=4, pads=[1] * 6),
    conv("empty batch", (0, 3, 5, 5), (4, 3, 3, 3)),
    Case("conv run-time weights", lambda g, x, w, b: g.Conv(x, w, b, pads=SAME), f(2, 4, 5, 5), f(6, 4, 3, 3), f(6)),
    Case("conv run-time depthwise", lambda g, x, w: g.Conv(x, w, group=4), f(1, 4, 6, 6), f(4, 1, 3, 3)),
    deconv("2x2", (N, 8, H, W), (8, 4, 2, 2), strides=[2, 2]),
    deconv("to one channel", (1, 6, 4, 5), (6, 1, 2, 2), strides=[2, 2]),
    deconv("overlapping", (2, 5, 4, 3), (5, 3, 3, 3), strides=[2, 2], pads=SAME, output_padding=[1, 0]),
    deconv("dilated", (1, 3, 4, 4), (3, 4, 3, 2), dilations=[2, 3], strides=[1, 2], pads=[1, 0, 0, 2]),
    deconv("grouped", (1, 6, 4, 4), (6, 2, 4, 4), group=3, strides=[2, 2], pads=SAME),
    deconv("depthwise", (1, 4, 3, 4), (4, 1, 4, 4), group=4, strides=[2, 2], pads=SAME),
    deconv("same upper", (1, 3, 4, 4), (3, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    deconv("output shape", (1, 3, 4, 4), (3, 2, 3, 3), strides=[2, 2], output_shape=[8, 7]),
    deconv("1-d with gaps", (2, 4, 6), (4, 3, 2), strides=[3]),
    deconv("3-d", (1, 3, 2, 3, 3), (3, 2, 2, 3, 2), strides=[2, 2, 1]),

    matmul("odd sizes", (13, 37), (37, 19)),
    matmul("many tiles", (130, 40), (40, 70)),
    matmul("batched", (2, 3, 5, 7), (2, 3, 7, 4)),
    matmul("broadcast", (2, 1, 5, 7), (3, 7, 4)),
    matmul("dynamic depth", (N, H, L), (N, L, W)),
    matmul("depth one", (5, 1), (1, 6)),
    matmul("depth zero", (3, 0), (0, 4)),
    Case("matmul vectors", lambda g, m, v: [g.MatMul(m, v), g.MatMul(v, m), g.MatMul(v, v)], f(2, 9, 9), f(9)),
    Case("matmul weights", lambda g, x: linear(g, x, 32, 48), f(N, L, 32)),
    Case("matmul weights first", lambda g, x: g.MatMul(g.w(6, 9), x), f(2, 9, 5)),
    Case("matmul one deep row", lambda g, x: linear(g, x, 2050, 10), f(1, 2050)),
    Case("matmul with own transpose", lambda g, x: [g.MatMul(x, t := g.Transpose(x)), g.MatMul(t, x)], f(6, 20)),
    Case("matmul integer", lambda g, a, b: g.MatMul(a, b), ints(-2**20, 2**20, 3, 5), ints(-2**20, 2**20, 5, 4)),
    Case("gemm", lambda g, x: g.Gemm(x, g.w(10, 33), g.w(10), transB=1), f(N, 33)),
    Case("gemm scaled", lambda g, a, b, c: g.Gemm(a, b, c, transA=1, alpha=0.5, beta=-2.0), f(7, 5), f(7, 3), f(5, 1)),
    Case("gemm both transposed", lambda g, a, b: g.Gemm(a, b, transA=1, transB=1), f(7, 5), f(3, 7)),
    Case("einsum", lambda g, a, b: [g.Einsum(a, b, equation="bid,bjd->bij"), g.Einsum(a, equation="bid->db")],
         f(2, 3, 8), f(2, 5, 8)),
    Case("einsum diagonal and outer", lambda g, a, b: [
        g.Einsum(a, equation="...ii->...i"), g.Einsum(a, b, equation="bij,k->kb"), g.Einsum(a, equation="cba")],
        f(N, 4, 4), f(L)),
    Case("einsum of three, broadcast", lambda g, a, b: g.Einsum(a, b, g.w(5, 3), equation="...ij, ...jk, kl -> ...li"),
         f(N, 1, 4, L), f(1, 2, L, 5)),

    pools("2x2", (2, 5, 6, 7), kernel_shape=[2, 2], strides=[2, 2]),
    pools("padded dynamic", (N, 3, H, W), kernel_shape=[3, 3], strides=[2, 2], pads=SAME),
    pools("ceil", (1, 3, 8, 6), kernel_shape=[3, 3], strides=[2, 2], pads=SAME, ceil_mode=1),
    pools("ceil dynamic", (1, 2, H, W), kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    pools("asymmetric", (1, 3, 6, 7), kernel_shape=[3, 2], strides=[1, 2], pads=[2, 0, 0, 1]),
    pools("dilated", (1, 3, 7, 8), kernel_shape=[2, 3], dilations=[2, 2], pads=SAME),
    pools("same upper", (1, 3, 6, 7), kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_UPPER"),
    pools("same lower", (1, 3, 6, 7), kernel_shape=[3, 2], strides=[2, 2], auto_pad="SAME_LOWER"),
    pools("wide window", (1, 2, 9, 9), kernel_shape=[13, 13], pads=[6] * 4),
    pools("1-d", (2, 3, 11), kernel_shape=[3], strides=[2], pads=[1, 1]),
    pools("3-d", (1, 2, 4, 5, 6), kernel_shape=[2, 3, 2], strides=[2, 1, 2], pads=[0, 1, 0, 0, 1, 0]),
    Case("pool window starts in the padding", lambda g, x: [
        g.MaxPool(x, kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1),
        g.MaxPool(x, kernel_shape=[2], dilations=[2]), g.MaxPool(x, kernel_shape=[2])], given([[[0.0, 1, 2, 3, 4]]])),
    Case("pool indices", lambda g, x: g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], outputs=2), f(2, 3, 4, 5),
         leaves="MaxPool"),
    Case("pool lp", lambda g, x: [g.LpPool(x, kernel_shape=[2, 2]), g.GlobalLpPool(x)], f(1, 3, 4, 5)),
    Case("pool lp padded", lambda g, x: g.LpPool(x, kernel_shape=[3, 3], pads=SAME, strides=[2, 1], p=3),
         f(N, 3, H, W)),
    Case("pool global", lambda g, x: g.each("GlobalAveragePool GlobalMaxPool", x), f(N, 5, H, W, mean=-4)),
    Case("pool global sum past float16", lambda g, x: g.GlobalAveragePool(x), f(1, 2, 10, 10, 10, mean=100)),
    adaptive("overlapping", f(2, 3, 7, 8), [3, 3]),
    adaptive("dynamic negative", uniform(-9, -1, N, 3, H, W), [3, 5]),
    adaptive("even", f(1, 4, 6, 8), [3, 2]),
    adaptive("to one", f(2, 4, 5, 3), [1, 1]),
    adaptive("enlarging", f(1, 2, 2, 3), [5, 4]),
    adaptive("1-d", f(2, 3, L), [4]),
    adaptive("3-d", f(1, 2, 5, 4, 7), [2, 3, 3]),

    attention("plain", (2, 2, 16, 16), (2, 2, 16, 16), (2, 2, 16, 16)),
    attention("odd sizes", (1, 3, 7, 15), (1, 3, 11, 15), (1, 3, 11, 9)),
    attention("many keys", (1, 1, 70, 8), (1, 1, 150, 8), (1, 1, 150, 8)),
    attention("one query", (N, 2, 1, 40), (N, 2, L, 40), (N, 2, L, 40)),
    attention("shared keys", (2, 3, 5, 8), (2, 1, 6, 8), (2, 1, 6, 8)),
    Case("attention with a position bias", lambda g, q, k, v: g.MatMul(
        g.Softmax(g.Add(scores(g, q, k), 9 * g.w(2, 9, 9))), v), *[f(3, 2, 9, 8)] * 3),
    Case("attention weights as an output", lambda g, q, k, v: [p := g.Softmax(scores(g, q, k)), g.MatMul(p, v)],
         *[f(1, 2, 5, 8)] * 3),
    Case("attention causal", causal_attention, *[f(1, 2, L, 8)] * 3),
    Case("attention with a row fully masked", guarded_attention, *[f(1, 2, 3, 8)] * 3,
         given([[True, False, True], [False] * 3, [False, False, True]])),
    Case("attention with the first keys masked", guarded_attention, f(1, 1, 4, 8), *[f(1, 1, 140, 8)] * 2,
         given([False] * 135 + [True] * 5)),
    Case("attention with a random mask", guarded_attention, *[f(2, 2, 9, 8)] * 3, bools(2, 1, 9, 9)),
    Case("attention block with padding", self_attention, f(N, L, 24), padding_mask(N, L)),
    Case("attention from a packed product", packed_attention, f(N, L, 30)),

    Case("lstm", lambda g, x: recurrent(g, "LSTM", x), f(L, N, 5)),
    Case("lstm both ways", lambda g, x, h, c: recurrent(g, "LSTM", x, None, h, c, ways=2, direction="bidirectional"),
         f(4, 3, 5), f(2, 3, 6), f(2, 3, 6)),
    Case("lstm lengths", lambda g, x, n: recurrent(g, "LSTM", x, n, ways=2, direction="bidirectional"),
         f(4, 3, 5), given([4, 1, 3], np.int32)),
    Case("gru", lambda g, x: recurrent(g, "GRU", x, direction="reverse"), f(4, 2, 5)),
    Case("gru as torch exports it", lambda g, x, h: recurrent(
        g, "GRU", x, None, h, ways=2, direction="bidirectional", linear_before_reset=1), f(H, N, 5), f(2, N, 6)),
    Case("rnn", lambda g, x: recurrent(g, "RNN", x), f(4, 2, 5)),
    Case("rnn relu, one step", lambda g, x, h: recurrent(
        g, "RNN", x, None, h, ways=2, direction="bidirectional", activations=["Relu"] * 2), f(1, 1, 5), f(2, 1, 6)),
    Case("lstm wide with peepholes", lambda g, x, h, c: recurrent(g, "LSTM", x, None, h, c, g.w(1, 450), units=150),
         f(3, 2, 5), f(1, 2, 150), f(1, 2, 150)),
    Case("lstm clipped", lambda g, x: recurrent(g, "LSTM", x, clip=0.5), f(4, 2, 5), leaves="LSTM"),
    Case("gru wide with an empty row", lambda g, x, n, h: recurrent(
        g, "GRU", x, n, h, ways=2, units=70, direction="bidirectional"),
        f(3, 3, 5), given([3, 0, 2], np.int32), f(2, 3, 70)),
    Case("gru stacked", lambda g, x: g.Tanh(recurrent(g, "GRU", g.MatMul(
        g.Squeeze(recurrent(g, "GRU", x)[0], [1]), g.w(6, 5)), linear_before_reset=1)[1]), f(H, N, 5)),

    Case("chain residual", lambda g, x: g.Relu(g.Add(layer(g, g.Relu(layer(g, x, 8, 16)), 16, 8, 3), x)),
         f(N, 8, H, W)),
    Case("chain two convs added", lambda g, x: g.Relu(g.Add(layer(g, x, 4, 8, 3), layer(g, x, 4, 8))), f(1, 4, 5, 6)),
    Case("chain batch norm and pool", lambda g, x: g.MaxPool(
        g.Relu(batch_norm(g, layer(g, x, 3, 8, 3), 8)), kernel_shape=[3, 3], strides=[2, 2], pads=SAME), f(1, 3, 8, 8)),
    Case("chain affine before padding", lambda g, x: layer(g, g.Add(g.Mul(x, 1.5), 2.0), 4, 4, 3), f(1, 4, 5, 5)),
    Case("chain sigmoid before padding", lambda g, x: layer(g, g.Sigmoid(x), 4, 4, 3, group=4), f(1, 4, 5, 5)),
    Case("chain scale along the width", lambda g, x: g.Mul(layer(g, x, 4, 4), g.w(4)), f(1, 4, 4, 4)),
    Case("chain broadcast after a conv", lambda g, x, y: g.Add(layer(g, x, 4, 6), y), f(1, 4, 1, 1), f(2, 6, 3, 3)),
    Case("chain pad then conv", lambda g, x: [g.Conv(g.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode=mode), g.w(4, 3, 3, 3))
                                              for mode in ("constant", "reflect")], f(1, 3, 5, 5)),
    Case("chain pad then max pool", lambda g, x: g.MaxPool(g.Pad(x, [0, 0, 1, 1] * 2), kernel_shape=[2, 2]),
         f(1, 2, 4, 4, mean=-2)),
    Case("chain deconv and batch norm", lambda g, x: g.Sigmoid(batch_norm(
        g, g.ConvTranspose(x, g.w(4, 3, 2, 2), strides=[2, 2], group=2), 6)), f(1, 4, 3, 3)),
    Case("chain inverted residual", lambda g, x: g.Add(x, layer(
        g, g.HardSwish(layer(g, g.Clip(layer(g, x, 8, 24), 0.0, 6.0), 24, 24, 3, group=24)), 24, 8)), f(2, 8, 5, 5)),
    Case("chain squeeze-excite", squeeze_excite, f(N, 16, H, W)),
    Case("chain concat between convs", lambda g, x: layer(
        g, g.Concat(g.Relu(layer(g, x, 4, 5)), x, layer(g, x, 4, 8, 3), axis=1), 17, 6, 3), f(N, 4, 5, 6)),
    Case("chain growing concats", growing_concats, f(N, 8, H, W)),
    Case("chain skip connection", skip_connection, f(N, 32, 7, 5)),
    Case("chain dense block", dense_block, f(2, 4, 6, 6)),
    Case("chain convnext block", convnext_block, f(2, 8, 5, 6)),
    Case("chain patch embedding", patch_embedding, f(2, 3, 8, 12)),
    Case("chain channel shuffle", channel_shuffle, f(1, 4, 5, 5)),
    Case("chain down and up", down_and_up, f(N, 4, H, W)),
    Case("chain upsample and add", lambda g, x, y: layer(
        g, g.Add(g.Resize(layer(g, x, 8, 4), None, [1.0, 1, 2, 2]), y), 4, 4, 3), f(1, 8, 3, 4), f(1, 4, 6, 8)),
    Case("chain flatten into gemm", lambda g, x: g.Softmax(g.Gemm(g.Flatten(layer(g, x, 3, 4)), g.w(5, 24), transB=1)),
         f(N, 3, 2, 3)),
    Case("chain channel softmax", lambda g, x: [p := g.Softmax(layer(g, x, 3, 5), axis=1), g.ReduceMean(p, [1, 2])],
         f(2, 3, 4, 5)),
    Case("chain heads", lambda g, x: g.Transpose(g.Reshape(linear(g, x, 16, 24), [0, 0, 3, 8]), perm=[0, 2, 1, 3]),
         f(N, L, 16)),
    Case("chain gated product", lambda g, x: g.Mul(*g.Split(linear(g, x, 8, 20), axis=-1, num_outputs=2, outputs=2)),
         f(2, 5, 8)),
    Case("chain output used again", lambda g, x: [y := layer(g, x, 4, 8, 3), z := g.Relu(y), layer(g, z, 8, 4)],
         f(1, 4, 5, 5)),
    Case("chain product and its transpose", lambda g, x: g.Sub(y := linear(g, x, 8, 6), g.Transpose(y)), f(6, 8)),
    Case("chain shared weights", shared_weights, f(1, 4, 3, 3)),
]
# fmt: on
