"""Each rewrite rule, and its near misses. A row gives the ops that must be left, and is checked by ONNX Runtime."""

import math
from collections import Counter

import numpy as np
import pytest
from onnx import TensorProto
from onnx_graphs import f32, parse
from op_cases_base import Case, H, L, N, W, bools, f, padding_mask
from pass_checks import assert_true_shapes, ops, optimized

import graphferry as gf
from graphferry import passes
from graphferry.readers.onnx import read_proto

IMAGE, ROWS, HEADS = f(N, 4, H, W), f(N, L, 8, std=2), f(N, 2, L, 4)
LOWEST = np.finfo(np.float32).min


def row(name, left, write, *inputs, **options):
    return pytest.param(Case(name, write, *inputs, **options), left, id=name.replace(" ", "_"))


def conv(g, x, **options):
    return g.Conv(x, g.w(4, 4 // options.get("group", 1), 3, 3), g.w(4), **options)


def batch_norm(g, x, channels=4):
    return g.BatchNormalization(x, g.w(channels), g.w(channels), g.w(channels), g.positive(channels), epsilon=0.01)


def size(g, x, axis):
    return g.Unsqueeze(g.Gather(g.Shape(x), axis), [0])


def shared_weights(g, x):
    w = g.value(g.w(4, 4, 1, 1))
    return [batch_norm(g, g.Conv(x, w)), g.Mul(g.Conv(g.Relu(x), w), 3.0), g.Conv(g.Tanh(x), w)]


def layer_norm(g, x, axes=(-1,), variance_axes=None, square=None, divide=None):
    centred = g.Sub(x, g.ReduceMean(x, list(axes)))
    squares = square(centred) if square else g.Pow(centred, 2.0)
    variance = g.Add(g.ReduceMean(squares, list(variance_axes or axes)), 1e-3)
    return divide(centred, variance) if divide else g.Div(centred, g.Sqrt(variance))


def gelu_tanh(g, x, cube, coefficient=0.044715):
    inner = g.Mul(g.Add(x, g.Mul(cube, coefficient)), math.sqrt(2 / math.pi))
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


def swapped(g, k):
    return g.Transpose(k, perm=[0, 1, 3, 2])


def attend(g, q, k, v, scores=lambda s: s, weights=lambda p: p, axis=-1):
    return g.MatMul(weights(g.Softmax(scores(g.MatMul(q, swapped(g, k))), axis=axis)), v)


def without_nan(g, fill=0.0):
    return lambda p: g.Where(g.IsNaN(p), fill, p)


def windowed(g, q, k, v):
    def masked(scores):
        windows = g.Reshape(g.Add(scores, g.w(1, 2, 3, 3)), [-1, 4, 2, 3, 3])
        return g.Reshape(g.Add(windows, g.w(1, 4, 1, 3, 3)), [-1, 2, 3, 3])

    return attend(g, q, k, v, masked)


def transposed_in_a_view(g, k):
    flat = g.Reshape(k, g.Concat([-1], g.Shape(k, start=2), axis=0))
    return g.Reshape(g.Transpose(flat, perm=[0, 2, 1]), g.Gather(g.Shape(k), [0, 1, 3, 2]))


# fmt: off
FOLDING = [
    row("constants", "Add", lambda g, x: g.Add(x, g.Sqrt(g.Transpose(g.positive(8, 1)))), ROWS),
    row("integer division", "Cast Mul",
        lambda g, x: g.Mul(g.Cast(x, to=7), g.Div([-7, 7, -8], [2, -2, 2])), f(3, std=9)),
    row("large expand", "Expand Add", lambda g, x: g.Add(x, g.Expand(g.w(1, 8), [5000, 8])), f(8)),
    row("large fill", "ConstantOfShape Max", lambda g, x: g.Max(x, g.ConstantOfShape([5000, 8])), f(8)),
    row("dequantized weights", "DequantizeLinear MatMul",
        lambda g, x: g.MatMul(x, g.DequantizeLinear(np.arange(16, dtype=np.int8).reshape(8, 2), 0.1)), ROWS),
    row("static size", "Mul", lambda g, x: g.Mul(x, g.Cast(size(g, x, 2), to=1)), ROWS),
    row("copied sizes", "Reshape",
        lambda g, x: g.Reshape(x, g.Concat(size(g, x, 0), size(g, x, 1), [2, 4], axis=0)), ROWS),
    row("one free size", "Reshape",
        lambda g, x: g.Reshape(x, g.Concat(g.Mul(size(g, x, 0), size(g, x, 1)), [8], axis=0)), ROWS),
    row("moved sizes", "Shape Gather Reshape", lambda g, x: g.Reshape(x, g.Gather(g.Shape(x), [1, 0, 2])), ROWS),
    row("duplicates", "Tanh Mul Mul Add", lambda g, x: g.Add(g.Mul(g.Tanh(x), 2.0), g.Mul(g.Tanh(x), 3.0)), ROWS),
    row("other attributes", "Elu Elu Add", lambda g, x: g.Add(g.Elu(x, alpha=0.5), g.Elu(x, alpha=0.25)), ROWS),
    row("dead nodes", "Relu", lambda g, x: (g.Tanh(g.Neg(x)), g.Relu(x))[1], ROWS),
]
NO_OPS = [
    row("neutral", "Relu", lambda g, x: g.Relu(g.Dropout(g.Identity(g.Cast(g.Add(0.0, g.Mul(x, 1.0)), to=1)))), ROWS),
    row("neutral but broadcasting", "Mul", lambda g, x: g.Mul(x, np.ones((1, 1, 1, 1), np.float32)), ROWS),
    row("zero minus x", "Sub", lambda g, x: g.Sub(0.0, x), ROWS),
    row("cast up and back", "Relu", lambda g, x: g.Relu(g.Cast(g.Cast(x, to=TensorProto.DOUBLE), to=1)), ROWS),
    row("cast to bool and back", "Cast Cast", lambda g, x: g.Cast(g.Cast(x, to=TensorProto.BOOL), to=1), ROWS),
    row("transposes cancel", "Relu",
        lambda g, x: g.Relu(g.Transpose(g.Transpose(x, perm=[1, 2, 0]), perm=[2, 0, 1])), ROWS),
    row("transposes merge", "Transpose",
        lambda g, x: g.Transpose(g.Transpose(x, perm=[1, 2, 0]), perm=[0, 2, 1]), ROWS),
    row("transpose in a view", "Transpose", transposed_in_a_view, HEADS),
    row("whole slice", "Relu", lambda g, x: g.Relu(g.Slice(x, [0], [2**63 - 1], [1])), ROWS),
    row("reversing slice", "Slice", lambda g, x: g.Slice(x, [-1], [-(2**63)], [2], [-1]), ROWS),
    row("slice that may be whole", "Slice", lambda g, x: g.Slice(x, [0], [20], [1]), ROWS),
    row("pad that shifts", "Pad", lambda g, x: g.Pad(x, [0, 0, 1, 0, 0, -1]), ROWS),
    row("old softmax", "Softmax", lambda g, x: g.Softmax(x, axis=2), ROWS, opset=11),
    row("old softmax over two axes", "Flatten Softmax Reshape",
        lambda g, x: g.Softmax(x, axis=1), f(2, 3, 4), opset=11),
]
AFFINES = [
    row("conv norm", "Conv", lambda g, x: batch_norm(g, conv(g, x, group=2, pads=[1] * 4)), IMAGE),
    row("conv affine", "Conv",
        lambda g, x: g.Sub(1.5, g.Div(g.Add(conv(g, x), g.w(4, 1, 1)), g.positive(1, 4, 1, 1))), IMAGE),
    row("conv scaled along the width", "Conv Mul", lambda g, x: g.Mul(conv(g, x), g.w(4)), f(1, 4, 6, 6)),
    row("conv as a divisor", "Conv Div",
        lambda g, x: g.Div(2.0, g.Conv(x, g.positive(4, 4, 1, 1))), f(1, 4, 3, 3, mean=9)),
    row("conv read twice", "Conv BatchNormalization", lambda g, x: [y := conv(g, x), batch_norm(g, y)], IMAGE),
    row("shared weights", "Conv Conv Conv Relu Tanh", shared_weights, IMAGE),
    row("deconv norm", "ConvTranspose",
        lambda g, x: batch_norm(g, g.ConvTranspose(x, g.w(4, 3, 2, 2), group=2), 6), IMAGE),
    row("gemm norm", "Gemm",
        lambda g, x: batch_norm(g, g.Gemm(x, g.w(4, 8), g.w(4), transB=1, alpha=2.0, beta=0.5)), f(N, 8)),
    row("matmul affine", "MatMul Add", lambda g, x: g.Mul(g.Add(g.MatMul(x, g.w(8, 3)), g.w(3)), g.w(3)), ROWS),
    row("matmul norm over rows", "MatMul BatchNormalization",
        lambda g, x: batch_norm(g, g.MatMul(x, g.w(8, 4))), f(N, 4, 8)),
    row("affine conv", "Conv", lambda g, x: conv(g, g.Add(g.Mul(x, g.w(4, 1, 1)), 0.5), group=2), IMAGE),
    row("scale padded conv", "Conv", lambda g, x: conv(g, g.Mul(x, g.w(4, 1, 1)), pads=[1] * 4), IMAGE),
    row("shift padded conv", "Add Conv", lambda g, x: conv(g, g.Add(x, 0.5), auto_pad="SAME_UPPER"), IMAGE),
    row("large mean", "Sub Conv", lambda g, x: conv(g, g.Div(g.Sub(x, 1e5), 2.0)), f(1, 4, 5, 5, mean=1e5)),
    row("chain", "Mul Add", lambda g, x: g.Div(g.Add(g.Mul(g.Sub(x, 1.0), g.w(8)), g.w(8)), 3.0), ROWS),
    row("rounding trick", "Add Sub", lambda g, x: g.Sub(g.Add(x, 12582912.0), 12582912.0), ROWS),
    row("rounding trick after a conv", "Conv Add Sub",
        lambda g, x: g.Sub(g.Add(conv(g, x), 12582912.0), 12582912.0), f(1, 4, 4, 4)),
    row("scales that overflow together", "Mul Mul", lambda g, x: g.Mul(g.Mul(x, 1e25), 1e25), f(5, std=1e-30)),
    row("integers", "Div Mul", lambda g, x: g.Mul(g.Div(x, 2), 2), f(9, std=9, dtype=np.int64)),
    row("lone norm", "BatchNormalization", lambda g, x: batch_norm(g, x), IMAGE),
    row("zero pad", "Conv", lambda g, x: conv(g, g.Pad(x, [0, 0, 1, 2, 0, 0, 0, 1]), pads=[1, 0, 0, 1]), IMAGE),
    row("other pad", "Pad Conv", lambda g, x: conv(g, g.Pad(x, [1, 1], 1.0, [-1])), IMAGE),
    row("reflected pad", "Pad Conv", lambda g, x: conv(g, g.Pad(x, [1, 1], None, [-1], mode="reflect")), IMAGE),
    row("channel pad", "Pad Conv", lambda g, x: conv(g, g.Pad(x, [1, 0], None, [1])), f(1, 3, 5, 5)),
]
ACTIVATIONS = [
    row("gelu", "Gelu", lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5), ROWS),
    row("gelu halved first", "Gelu", lambda g, x: g.Mul(g.Mul(0.5, g.Add(1.0, g.Erf(g.Mul(x, 0.5**0.5)))), x), ROWS),
    row("not gelu", "Div Erf Add Mul", lambda g, x: g.Mul(x, g.Add(g.Erf(g.Div(x, 1.41)), 1.0)), ROWS),
    row("gelu of another", "Div Erf Add Mul",
        lambda g, x, y: g.Mul(y, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), ROWS, ROWS),
    row("gelu tanh", "Gelu", lambda g, x: gelu_tanh(g, x, g.Pow(x, 3.0)), ROWS),
    row("gelu tanh by products", "Gelu", lambda g, x: gelu_tanh(g, x, g.Mul(g.Mul(x, x), x)), ROWS),
    row("not gelu tanh", "Pow Mul Add Mul Tanh Add Mul Mul", lambda g, x: gelu_tanh(g, x, g.Pow(x, 3.0), 0.045), ROWS),
    row("hard swish", "HardSwish", lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0), ROWS),
    row("hard swish by its gate", "HardSwish",
        lambda g, x: g.Mul(x, g.Div(g.Clip(g.Add(x, 3.0), 0.0, 6.0), 6.0)), ROWS),
    row("not hard swish", "HardSigmoid Mul", lambda g, x: g.Mul(x, g.HardSigmoid(x)), ROWS),
    row("hard sigmoid", "HardSigmoid", lambda g, x: g.Clip(g.Add(g.Mul(x, 0.2), 0.5), 0.0, 1.0), ROWS),
    row("not hard sigmoid", "Add Clip Div", lambda g, x: g.Div(g.Clip(g.Add(x, 3.0), 1.0, 6.0), 6.0), ROWS),
    row("mish", "Mish", lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x))), ROWS),
]
NORMS = [
    row("layer norm", "LayerNormalization", lambda g, x: g.Add(g.Mul(layer_norm(g, x), g.w(8)), g.w(8)), ROWS),
    row("layer norm by reciprocal", "LayerNormalization", lambda g, x: layer_norm(
        g, x, square=lambda d: g.Mul(d, d), divide=lambda d, v: g.Mul(g.Reciprocal(g.Sqrt(v)), d)), ROWS),
    row("layer norm over two axes", "LayerNormalization",
        lambda g, x: g.Add(g.Mul(layer_norm(g, x, (1, 2)), g.w(3, 8)), g.w(3, 8)), f(N, 3, 8)),
    row("layer norm scaled along rows", "LayerNormalization Mul",
        lambda g, x: g.Mul(layer_norm(g, x), g.w(8, 1)), f(N, 8, 8)),
    row("layer norm over channels", "Transpose LayerNormalization Transpose",
        lambda g, x: g.Add(g.Mul(g.w(4, 1, 1), layer_norm(g, x, (1,))), g.w(4, 1, 1)), IMAGE),
    row("variance over other axes", "ReduceMean Sub Pow ReduceMean Add Sqrt Div",
        lambda g, x: layer_norm(g, x, variance_axes=(1, 2)), f(N, 3, 8)),
    row("norm over a dynamic axis", "ReduceMean Sub Pow ReduceMean Add Sqrt Div",
        lambda g, x: layer_norm(g, x), f(2, L)),
]
QKV = (HEADS, HEADS, HEADS)
PLAIN = "Transpose MatMul Softmax MatMul"
ATTENTION = [
    row("no scale", "Attention", lambda g, q, k, v: attend(g, q, k, v), *QKV),
    row("scaled scores", "Attention", lambda g, q, k, v: attend(g, q, k, v, lambda s: g.Div(s, 2.0)), *QKV),
    row("scaled q and k", "Attention", lambda g, q, k, v: attend(g, g.Mul(q, 0.7), g.Div(k, 1.5), v), *QKV),
    row("other lengths", "Attention", lambda g, q, k, v: attend(g, q, k, v), f(N, 2, H, 4), HEADS, f(N, 2, L, 3)),
    row("bias then scale", "Mul Attention",
        lambda g, q, k, v, b: attend(g, q, k, v, lambda s: g.Mul(g.Add(b, s), 0.5)), *QKV, f(2, 1, L)),
    row("padding mask", "Cast Sub Mul Attention", lambda g, q, k, v, m: attend(
        g, q, k, v, lambda s: g.Add(s, g.Mul(g.Sub(1.0, g.Cast(m, to=1)), LOWEST))), *QKV, padding_mask(N, 1, 1, L)),
    row("filled mask", "Where Attention",
        lambda g, q, k, v, m: attend(g, q, k, v, lambda s: g.Where(m, s, LOWEST)), *QKV, bools(N, 1, L, 1)),
    row("masked rows", "Where Attention", lambda g, q, k, v, m: attend(
        g, q, k, v, lambda s: g.Where(m, -np.inf, s), without_nan(g)), *QKV, bools(N, 2, L, 1)),
    row("windows", "Reshape Reshape Reshape Attention Reshape", windowed, *[f(8, 2, 3, 4)] * 3),
    row("shallow fill", f"{PLAIN} Where",
        lambda g, q, k, v, m: attend(g, q, k, v, lambda s: g.Where(m, s, -1e4)), *QKV, bools(N, 1, L, 1)),
    row("nan to one", f"{PLAIN} IsNaN Where", lambda g, q, k, v: attend(g, q, k, v, weights=without_nan(g, 1.0)), *QKV),
    row("softmax over rows", PLAIN, lambda g, q, k, v: attend(g, q, k, v, axis=2), *QKV),
    row("shared keys", PLAIN, lambda g, q, k, v: attend(g, q, k, v), HEADS, f(N, 1, L, 4), HEADS),
    row("bias adds rows", f"{PLAIN} Add",
        lambda g, q, k, v, b: attend(g, q, k, v, lambda s: g.Add(s, b)), f(N, 2, 1, 4), HEADS, HEADS, f(H, L)),
    row("weights as an output", PLAIN,
        lambda g, q, k, v: [p := g.Softmax(g.MatMul(q, swapped(g, k))), g.MatMul(p, v)], *QKV),
]
# fmt: on


@pytest.mark.parametrize(("case", "left"), FOLDING + NO_OPS + AFFINES + ACTIVATIONS + NORMS + ATTENTION)
def test_rule(case, left):
    model = optimized(case.model(), case.feeds())
    assert ops(model) == Counter(left.split())
    assert_true_shapes(model, case.feeds())


def test_random_ops_are_neither_folded_nor_merged():
    zeros = np.zeros(500, np.float32)
    proto = Case(
        "noise", lambda g, x: g.Add(x, g.Sub(g.RandomNormalLike(zeros), g.RandomNormalLike(zeros))), f(500)
    ).model()
    model = read_proto(proto)
    passes.optimize(model)
    assert ops(model)["RandomNormalLike"] == 2


def test_an_empty_input_is_reduced_on_its_negative_axes():
    """ONNX Runtime 1.30 and 1.31 return the input's shape."""
    case = Case("last", lambda g, x: [g.ArgMax(x, axis=-1), g.ReduceSum(x, [-1]), g.ReduceMax(x, [0, -1])], f(3, N, 7))
    model, x = gf.load(case.model()), np.zeros((3, 0, 7), np.float32)
    wanted = [x.argmax(-1, keepdims=True), x.sum(-1, keepdims=True), x.max((0, -1), keepdims=True)]
    assert [y.shape for y in gf.compile(model, "onnxruntime")(x)] == [y.shape for y in wanted]
    position, *reductions = model.graph.graph
    assert position.attributes["axis"].value == 2
    assert [node.inputs[1].const_value.numpy().tolist() for node in reductions] == [[2], [0, 2]]


@pytest.mark.parametrize("shape", [(0, 3, 7), (2, 0, 3, 7), (3, 7), (2, 3, 7)])
def test_negative_axes_hold_where_the_rank_or_the_axes_come_at_run_time(shape):
    graph = """(float[] x, int64[1] a) => (float[] total, int64[] top, int64[] low, float[] most) {
        total = ReduceSum(x, last) top = ArgMax<axis=-1>(x) low = ArgMin<axis=-2, keepdims=0>(x) most = ReduceMax(x, a)
    }"""
    engine, x = gf.compile(parse(graph, last=np.array([-1])), "onnxruntime"), f32(*shape)
    for axis in (-2, x.ndim - 1):
        wanted = [x.sum(-1, keepdims=True), x.argmax(-1, keepdims=True), x.argmin(-2), x.max(axis, keepdims=True)]
        for got, want in zip(engine(x, np.array([axis])), wanted, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5, strict=True)
