"""Rows for elementwise ops, casts, reductions, softmax and norms."""

import numpy as np
from onnx import TensorProto as T
from op_cases_base import Case, H, L, N, W, bools, f, given, ints, uniform

inf, nan = np.inf, np.nan
i8, u8, i32 = np.int8, np.uint8, np.int32
SPECIAL = [nan, inf, -inf, 0.0, -0.0, 1.5, -2.0]
COMPARE = "Equal Less LessOrEqual Greater GreaterOrEqual"
BITWISE = "BitwiseAnd BitwiseOr BitwiseXor"
REDUCE = "ReduceSum ReduceMean ReduceMax ReduceMin"


def column(values):
    return [[value] for value in values]


def casts(g, x, *types):
    return [g.Cast(x, to=to) for to in types]


def decomposed_layer_norm(g, x, size):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), g.w(size)), g.w(size))


def rms_norm(g, x, size):
    return g.Mul(g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Pow(x, 2.0), [-1]), 1e-6)))), g.w(size))


def exported_group_norm(g, x):
    grouped = g.InstanceNormalization(g.Reshape(x, [0, 2, -1]), [1.0, 1.0], [0.0, 0.0])
    return g.Add(g.Mul(g.Reshape(grouped, g.Shape(x)), g.w(6, 1, 1)), g.w(6, 1, 1))


def tanh_gelu(g, x):
    inner = g.Mul(g.Add(x, g.Mul(g.Pow(x, 3.0), 0.044715)), 0.7978845608)
    return g.Mul(g.Mul(x, 0.5), g.Add(g.Tanh(inner), 1.0))


def masked_mean(g, x, mask):
    weights = g.Cast(g.Unsqueeze(mask, [-1]), to=T.FLOAT)
    return g.Div(g.ReduceSum(g.Mul(x, weights), [1]), g.Clip(g.ReduceSum(weights, [1]), 1e-9))


# fmt: off
CASES = [
    Case("unary basic", lambda g, x: g.each("Abs Neg Sign Relu Exp Erf Identity", x), f(3, 37)),
    Case("unary positive", lambda g, x: g.each("Sqrt Log Reciprocal", x), uniform(0.01, 9, 5, 7)),
    Case("unary trigonometric", lambda g, x: g.each("Sin Cos Tan Asin Acos Atan", x), uniform(-0.95, 0.95, 41)),
    Case("unary hyperbolic", lambda g, x: [*g.each("Sinh Cosh Tanh Asinh Atanh", x), g.Acosh(g.Add(x, 2.5))],
         uniform(-0.9, 0.9, 41)),
    Case("unary near zero", lambda g, x: g.each("Tanh Sinh Asinh Atanh Erf Sin Atan", x), f(40, std=2e-3)),
    Case("sine of large angles", lambda g, x: g.each("Sin Cos", x), uniform(-2000, 2000, 50)),
    Case("rounding", lambda g, x: g.each("Round Floor Ceil", x), given([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 2.4, -7.75])),
    Case("rounding past int32", lambda g, x: g.each("Round Floor Ceil", x), given([3e9, -5e9, 8388609.0]), fp16=False),
    Case("round just under a half", lambda g, x: g.Round(x), given([0.49999997, 1.4999999, 1.0]), fp16=False),
    Case("unary nan and inf", lambda g, x: g.each("Abs Neg Sqrt Log Exp Reciprocal Floor Round", x), given(SPECIAL)),
    Case("isnan and isinf", lambda g, x: [g.IsNaN(x), g.IsInf(x), g.IsInf(x, detect_negative=0),
                                          g.IsInf(x, detect_positive=0)], given(SPECIAL)),
    Case("unary integer", lambda g, x: g.each("Abs Neg Sign Relu BitwiseNot", x), ints(-9, 9, 4, 5, dtype=i32)),
    Case("activations", lambda g, x: g.each("Sigmoid HardSigmoid HardSwish Softplus Softsign Mish", x), f(50, std=3)),
    Case("activations with defaults", lambda g, x: g.each("LeakyRelu Elu Selu Celu ThresholdedRelu Shrink", x), f(50)),
    Case("activations with attributes", lambda g, x: [
        *g.each("LeakyRelu Elu Celu ThresholdedRelu", x, alpha=0.25), g.Selu(x, alpha=2.0, gamma=3.0),
        g.HardSigmoid(x, alpha=1 / 6, beta=0.4), g.Shrink(x, bias=0.25, lambd=0.75)], f(50, std=2)),
    Case("activations saturate", lambda g, x: g.each("Sigmoid Tanh Softplus Mish Elu Gelu Erf", x),
         given([-1000.0, -100.0, -20.0, 0.5, 20.0, 100.0, 1000.0])),
    Case("gelu tail", lambda g, x: [g.Gelu(x), g.Gelu(x, approximate="tanh")], given([-2.7, -2.0, -1.5])),
    Case("gelu spelled out", lambda g, x: [g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, 2**0.5)), 1.0)), 0.5), tanh_gelu(g, x)],
         f(3, 20, std=2)),
    Case("swishes spelled out", lambda g, x: [g.Mul(x, g.Sigmoid(x)), g.Mul(x, g.Sigmoid(g.Mul(x, 1.702))),
                                              g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)], f(3, 20, std=3)),
    Case("prelu", lambda g, x: [g.PRelu(x, g.w(3, 1, 1)), g.PRelu(x, [0.25]), g.PRelu(x, g.w(5))], f(2, 3, 4, 5)),
    Case("dropout at inference", lambda g, x: g.Neg(g.Dropout(x, 0.5)), f(3, 4)),

    Case("binary", lambda g, x, y: g.each("Add Sub Mul Div Max Min", x, y), f(2, 3, 5), uniform(0.5, 2, 2, 3, 5)),
    Case("binary broadcasts both", lambda g, x, y: g.each("Add Sub Mul Max", x, y), f(2, 1, 5, 1), f(3, 1, 4)),
    Case("binary dynamic", lambda g, x, y, z: g.Mul(g.Add(x, y), z), f(N, 3, H, W), f(N, 1, 1, W), f(H, 1)),
    Case("binary 0-d", lambda g, x, y, z: [g.Add(x, y), g.Mul(g.Exp(x), z)], f(), f(), f(2, 3)),
    Case("binary 6-d", lambda g, x, y: g.Sub(x, y), f(2, 1, 3, 1, 2, 3), f(2, 1, 2, 2, 1)),
    Case("binary many blocks", lambda g, x, y: g.Sub(x, y), f(7, 1031), f(1031)),
    Case("binary nan and inf", lambda g, x, y: g.each("Add Sub Mul Div Max Min", x, y),
         given(SPECIAL), given(column(SPECIAL))),
    Case("constants that look removable", lambda g, x: [g.Mul(x, 0.0), g.Add(x, np.zeros((2, 1), "f")), g.Sub(x, x),
                                                        g.Mul(x, np.ones((1, 1, 1), "f")), g.Div(1.0, x)],
         given(SPECIAL)),
    Case("binary empty", lambda g, x, y: [g.Relu(g.Add(x, y)), g.Neg(y)], f(0, 3), f(3)),
    Case("variadic", lambda g, x, y, z: [*g.each("Sum Max Min", x, y, z), g.Mean(x, x, g.Neg(x))], f(2, 3), f(3), f()),
    Case("binary int32", lambda g, x, y: g.each("Add Sub Mul Max Min", x, y),
         ints(-999, 999, 4, 5, dtype=i32), ints(-999, 999, 5, dtype=i32)),
    Case("int64 past 32 bits", lambda g, x: [g.Mul(x, x), g.Add(x, 2**53 + 1), g.Div(g.Mul(x, 10**12), 7)],
         given([100000, -100001, 3])),
    Case("uint8 wraps", lambda g, x, y: g.each("Add Sub Mul Max Greater", x, y),
         ints(0, 256, 30, dtype=u8), ints(0, 256, 30, dtype=u8)),
    Case("negative integer div and mod", lambda g, x, y: [g.Div(x, y), g.Mod(x, y), g.Mod(x, y, fmod=1)],
         given([-7, 7, -6, 6, 0, -1]), given(column([2, -2, 3, -3, 1]))),
    Case("int32 div and mod by constants", lambda g, x: [g.Div(x, i32(4)), g.Mod(x, i32(4)), g.Mod(x, i32(-3))],
         ints(-20, 20, 30, dtype=i32)),
    Case("float mod", lambda g, x, y: g.Mod(x, y, fmod=1), given([-7.5, 7.25, 6.0, 0.0]), given(column([2.0, -1.5]))),
    Case("pow", lambda g, x, y: [g.Pow(x, y), g.Pow(x, 0.5), g.Pow(x, -1.5), g.Pow(2.0, y)], uniform(0.2, 3, 9), f(9)),
    Case("pow of negatives", lambda g, x, y: [g.Pow(x, y), g.Pow(x, 2.0), g.Pow(x, 3.0), g.Pow(x, 3), g.Pow(x, 0.0)],
         given([-2.0, -0.5, 0.0, 3.0]), given(column([0.0, 1.0, 2.0, 3.0, -1.0, 0.5]))),
    Case("pow integer", lambda g, x, y: [g.Pow(x, y), g.Pow(x, 2)], ints(-9, 9, 12), ints(0, 9, 12), leaves="Pow"),
    Case("float64", lambda g, x, y: [g.Sub(g.Add(x, np.float64(1e9)), np.float64(1e9)), g.Div(x, y), g.ReduceSum(y)],
         f(9, dtype=np.float64), f(9, dtype=np.float64), leaves="Add Div ReduceSum"),
    Case("float16 model", lambda g, x, y: g.each("Add Mul Greater", x, y), f(9, dtype=np.half), f(9, dtype=np.half)),
    Case("compare floats", lambda g, x, y: g.each(COMPARE, x, y), given(SPECIAL), given(column(SPECIAL))),
    Case("compare integers", lambda g, x, y: g.each(COMPARE, x, y), ints(-2, 3, 4, 1), ints(-2, 3, 7)),
    Case("logical", lambda g, x, y: [*g.each("And Or Xor Equal", x, y), g.Not(x)], bools(4, 1, 5), bools(3, 1)),
    Case("bitwise int64", lambda g, x, y: g.each(BITWISE, x, y), ints(-2**40, 2**40, 3, 4), ints(-2**40, 2**40, 4)),
    Case("bitwise int8", lambda g, x, y: g.each(BITWISE, x, y), ints(-99, 99, 9, dtype=i8), ints(-99, 99, 9, dtype=i8)),
    Case("bit shift", lambda g, x, y: [g.BitShift(x, y, direction=way) for way in ("LEFT", "RIGHT")],
         ints(0, 256, 20, dtype=u8), ints(0, 8, 20, dtype=u8)),
    Case("where", lambda g, c, x, y: [g.Where(c, x, y), g.Where(c, x, -inf)], bools(2, 1, 4), f(3, 1), f(4)),
    Case("where integer", lambda g, x: g.Where(g.Less(x, 0), g.Add(x, 10), x), ints(-9, 9, N, 6)),
    Case("where hides nan", lambda g, x: g.Where(g.Greater(x, 0.0), g.Log(x), 0.0), f(20)),
    Case("clip", lambda g, x: [g.Clip(x, -0.5, 0.5), g.Clip(x, 0.0), g.Clip(x, None, 0.25), g.Clip(x, 1.0, -1.0)],
         f(4, 6)),
    Case("clip run-time bounds", lambda g, x, low, high: g.Clip(x, low, high), f(20), given(-0.25), given(0.5)),
    Case("clip integer", lambda g, x: g.Clip(x, -3, 2**40), given([-9, 0, 5, 2**41])),

    Case("cast float", lambda g, x: casts(g, x, T.INT32, T.INT64, T.INT8, T.BOOL, T.FLOAT16),
         given([-2.75, -0.5, 0.0, 0.5, 1.5, 99.875])),
    Case("cast to float64", lambda g, x: casts(g, x, T.DOUBLE, T.INT32), f(7, std=9), leaves="Cast"),
    Case("cast integer", lambda g, x: casts(g, x, T.FLOAT, T.INT32, T.INT16, T.UINT8, T.BOOL),
         given([-300, -1, 0, 1, 256, 1000])),
    Case("cast bool", lambda g, x: casts(g, x, T.FLOAT, T.INT64, T.UINT8), bools(3, 5)),
    Case("cast there and back", lambda g, x: [g.Cast(y, to=T.FLOAT) for y in casts(g, x, T.BOOL, T.INT32)],
         given([0.5, 0.0, 2.0, -3.0])),
    Case("cast through float16", lambda g, x: g.Sub(g.Cast(g.Cast(x, to=T.FLOAT16), to=T.FLOAT), x), f(20), fp16=False),
    Case("cast like", lambda g, x, y: g.Add(g.CastLike(x, y), y), ints(-9, 9, 5), f(5)),
    Case("uint8 image", lambda g, x: g.Transpose(g.Div(g.Cast(x, to=T.FLOAT), 255.0), perm=[0, 3, 1, 2]),
         ints(0, 256, N, H, W, 3, dtype=u8)),

    Case("reduce last axis", lambda g, x: g.each(REDUCE, x, [-1]), f(3, 5, 37)),
    Case("reduce first axis", lambda g, x: g.each(REDUCE, x, [0], keepdims=0), f(19, 3, 5)),
    Case("reduce split axes", lambda g, x: g.each(REDUCE, x, [3, 1], keepdims=0), f(2, 3, 4, 5)),
    Case("reduce everything", lambda g, x: g.each(REDUCE, x, keepdims=0), f(3, 4, 5, mean=1)),
    Case("reduce dynamic", lambda g, x: g.each(REDUCE, x, [2, 3]), f(N, 3, H, W, mean=1)),
    Case("reduce long rows", lambda g, x: g.each("ReduceMean ReduceMax", x, [1]), f(2, 20011, mean=-9)),
    Case("reduce others", lambda g, x: g.each("ReduceProd ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum", x, [1]),
         uniform(0.5, 2, 3, 7, 2)),
    Case("reduce logsumexp", lambda g, x: g.ReduceLogSumExp(x, [1]), f(3, 9, mean=200)),
    Case("reduce one sign", lambda g, x: [g.ReduceMax(x, [1]), g.ReduceMin(g.Neg(x), [1])], uniform(-9, -1, 3, 5)),
    Case("reduce infinities", lambda g, x: g.each("ReduceSum ReduceMax ReduceMin", x, [1]),
         given([[inf, 1.0, 2.0], [-inf, 1.0, 2.0], [inf, -inf, 0.0], [1.0, 2.0, 4.0]])),
    Case("reduce integers", lambda g, x: g.each(REDUCE + " ReduceProd", x, [1]), ints(-50, 50, 6, 5)),
    Case("reduce bool", lambda g, x: g.each("ReduceMax ReduceMin", x, [1]), bools(12, 3)),
    Case("reduce nothing", lambda g, x: [g.Neg(g.ReduceSum(x, noop_with_empty_axes=1)), g.ReduceMean(x, [1])], f(3, 1)),
    Case("reduce empty", lambda g, x: [g.ReduceSum(x, [1]), g.ReduceProd(x, [1]), g.ReduceSum(x, [0])], f(2, 0, 3)),
    Case("reduce opset 11", lambda g, x: g.each(REDUCE, x, axes=[1]), f(2, 3, 4), opset=11),
    Case("reduce rows and columns", lambda g, x: g.Add(g.Sub(x, g.ReduceMax(x, [0])), g.ReduceSum(x, [1])), f(6, 6)),
    Case("masked mean", masked_mean, f(3, 9, 8), given([[1] * 9, [1] * 4 + [0] * 5, [0] * 9])),
    Case("argmax", lambda g, x: [g.ArgMax(x), g.ArgMax(x, axis=-1, keepdims=0), g.ArgMin(x, axis=1)], f(3, 5, 7)),
    Case("argmax ties", lambda g, x: g.each("ArgMax ArgMin", x, axis=1)
         + g.each("ArgMax ArgMin", x, axis=1, select_last_index=1), ints(0, 3, 4, 21, dtype=i32)),
    Case("one mean in three places", lambda g, x: g.Concat(g.Tanh(m := g.ReduceMean(x)), m, g.Neg(m), axis=0), f(N, 2)),
    Case("argmax long rows", lambda g, x: g.ArgMax(x, axis=1), f(N, 6625, mean=-9)),
    Case("cumsum", lambda g, x: [g.CumSum(x, 1), g.CumSum(x, 0, exclusive=1), g.CumSum(x, -1, reverse=1),
                                 g.CumSum(x, 1, exclusive=1, reverse=1)], f(3, 5, 4)),
    Case("cumsum integer dynamic", lambda g, x: g.CumSum(x, 1), ints(-9, 9, N, L)),
    Case("cumsum long rows", lambda g, x: g.CumSum(x, 1), ints(0, 9, 2, 5003, dtype=i32)),

    Case("softmax each axis", lambda g, x: [g.Softmax(x, axis=axis) for axis in (0, 1, -1)], f(3, 5, 7, std=3)),
    Case("log softmax", lambda g, x: [g.LogSoftmax(x, axis=axis) for axis in (1, -1)], f(3, 5, 7, std=3)),
    Case("softmax long rows", lambda g, x: g.each("Softmax LogSoftmax", x), f(2, 20011, std=3)),
    Case("softmax dynamic", lambda g, x: [g.Softmax(x), g.Softmax(x, axis=0)], f(N, L)),
    Case("softmax of large values", lambda g, x: [g.Softmax(x), g.Softmax(g.Neg(x))], f(3, 9, mean=1000, std=3)),
    Case("softmax of minus infinity", lambda g, x: g.Softmax(x), given([[-inf, 1.0, 2.0], [0.0, -inf, -inf]])),
    Case("softmax opset 11 flattens", lambda g, x: g.Softmax(x, axis=1), f(2, 3, 4), opset=11),
    Case("hardmax", lambda g, x: g.Hardmax(x, axis=1), f(2, 5, 3)),

    Case("layer norm", lambda g, x: g.LayerNormalization(x, g.w(37), g.w(37)), f(N, L, 37)),
    Case("layer norm two axes", lambda g, x: g.LayerNormalization(x, g.w(3, 5), axis=1, epsilon=0.1), f(2, 3, 5)),
    Case("layer norm statistics", lambda g, x: g.LayerNormalization(x, g.w(8), g.w(8), outputs=3), f(3, 8),
         leaves="LayerNormalization"),
    Case("layer norm long rows", lambda g, x: g.LayerNormalization(x, g.w(9001)), f(2, 9001)),
    Case("layer norm far from zero", lambda g, x: g.LayerNormalization(x, g.w(64)), f(3, 64, mean=30)),
    Case("layer norm of a constant row", lambda g, x: g.LayerNormalization(x, g.w(4), g.w(4), epsilon=1e-12),
         given([[0.0] * 4, [2.0] * 4])),
    Case("layer norm spelled out near 300", lambda g, x: decomposed_layer_norm(g, x, 48), f(2, 3, 48, std=300)),
    Case("layer norm of a sum", lambda g, x, y: [s := g.Add(x, y), g.LayerNormalization(s, g.w(24), g.w(24))],
         f(2, 5, 24), f(5, 24)),
    Case("rms norm near 300", lambda g, x: rms_norm(g, x, 40), f(2, 3, 40, mean=300, std=50)),
    Case("batch norm", lambda g, x: g.BatchNormalization(x, g.w(3), g.w(3), g.w(3), g.positive(3), epsilon=0.01),
         f(N, 3, 4, 5)),
    Case("batch norm 2-d run-time", lambda g, x, a, v: g.BatchNormalization(x, a, a, a, v),
         f(4, 5), f(5), uniform(0.5, 2, 5)),
    Case("instance norm", lambda g, x: g.InstanceNormalization(x, g.w(3), g.w(3)), f(N, 3, H, W, mean=2)),
    Case("instance norm 1-d", lambda g, x: g.InstanceNormalization(x, g.w(3), g.w(3), epsilon=0.1), f(2, 3, 9)),
    Case("group norm", lambda g, x: g.GroupNormalization(x, g.w(6), g.w(6), num_groups=2), f(2, 6, 3, 5)),
    Case("group norm as torch exports it", exported_group_norm, f(N, 6, H, W)),
    Case("lp norm", lambda g, x: [g.LpNormalization(x), g.LpNormalization(x, axis=1, p=1)], f(2, 5, 7)),
    Case("l2 norm spelled out", lambda g, x: g.Div(x, g.Clip(g.ReduceL2(x, [1]), 1e-12)), f(3, 20)),
    Case("mean variance norm", lambda g, x: g.MeanVarianceNormalization(x), f(2, 3, 4, 5)),
    Case("quantize", lambda g, x: [
        g.QuantizeLinear(x, 0.25), g.QuantizeLinear(x, [0.5, 0.125, 1.0], np.int8([3, -100, 0])),
        g.QuantizeLinear(x, g.positive(2, 3, 3), np.ones((2, 3, 3), np.uint8), axis=2, block_size=4)],
        ints(-400, 400, 2, 3, 10, dtype=np.float32), fp16=False),
    Case("dequantize", lambda g, x: [
        g.DequantizeLinear(x, 0.3), g.DequantizeLinear(x, g.positive(3), np.int8([3, -100, 127]), axis=-2),
        g.DequantizeLinear(x, g.positive(2, 3, 3), axis=2, block_size=4)], ints(-128, 128, 2, 3, 10, dtype=np.int8)),
    Case("local response norm", lambda g, x: g.LRN(x, size=3, alpha=0.5, beta=0.6, bias=2.0), f(2, 5, 3, 4)),
]
# fmt: on
