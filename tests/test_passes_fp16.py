"""The float16 pass and the range probe. ONNX Runtime's CPU kernels often compute float16 nodes in float32, which would
hide an overflow, so these tests also look at what each value would have to hold."""

import numpy as np
import onnx_ir as ir
import pytest
from op_cases import CASES
from op_cases_base import Case, L, N, f, ints, padding_mask, uniform
from pass_checks import assert_same_results, halved, inferred, ops, parse, session
from random_graphs import random_graph

from graphferry.graph import clone, composites
from graphferry.passes.fp16 import to_float16
from graphferry.passes.ranges import overflowing

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
LOWEST = np.finfo(np.float32).min


def types(model, op):
    """The types of the float inputs and outputs of every node of one op."""
    values = [x for node in model.graph.all_nodes() if node.op_type == op for x in (*node.inputs, *node.outputs)]
    return {x.dtype for x in values if x is not None and x.dtype.is_floating_point()}


def assert_fits(model, feeds):
    """No float16 value overflows, when every one of them has to be stored."""
    model = clone(model)
    composites.expand(model)
    model.graph.outputs.extend(y for node in model.graph for y in node.outputs if y.dtype == HALF)
    for feed in feeds:
        assert all(np.isfinite(y).all() for y in session(model).run(None, feed))


def linear(g, x):
    return g.MatMul(x, g.w(8, 8))


def spelled_norm(g, x):
    centred = g.Sub(x, g.ReduceMean(x, [-1]))
    return g.Div(centred, g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), [-1]), 1e-12)))


def rms_norm(g, x):
    return g.Mul(x, g.Reciprocal(g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), [-1]), 1e-6))))


def positions(g, x):
    places = g.Cast(g.Range(5000, g.Add(g.Gather(g.Shape(x), 1), 5000), 1), to=1)
    return linear(g, g.Add(x, g.Sin(g.MatMul(g.Unsqueeze(places, [1]), g.positive(1, 8)))))


def masked_attention(g, x, mask):
    bias = g.Mul(g.Sub(1.0, g.Cast(mask, to=1)), LOWEST)
    return g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1])), 1e-5), bias)), x)


def row(name, wide, narrow, write, *inputs):
    return pytest.param(Case(name, write, *inputs), wide.split(), narrow.split(), id=name.replace(" ", "_"))


ROWS, LARGE_ROWS, IMAGE = f(N, L, 8), f(N, L, 8, mean=300, std=300), f(1, 2, 6, 6)
# fmt: off
PATTERNS = [
    row("layers", "", "Conv Relu MaxPool Softmax",
        lambda g, x: g.Softmax(g.MaxPool(g.Relu(g.Conv(x, g.w(4, 2, 3, 3))), kernel_shape=[2, 2])), IMAGE),
    row("tiny bias", "", "Conv", lambda g, x: g.Conv(x, g.w(4, 2, 3, 3), g.w(4) * 1e-9), IMAGE),
    row("bytes", "", "Conv",
        lambda g, x: g.Conv(g.Cast(x, to=1), g.w(4, 2, 3, 3)), ints(0, 256, 1, 2, 6, 6, dtype=np.uint8)),
    row("layer norm near 300", "", "LayerNormalization", spelled_norm, LARGE_ROWS),
    row("unrecognised norm near 300", "Pow Sqrt Div", "", spelled_norm, f(N, L, mean=300, std=300)),
    row("rms norm", "ReduceMean Sqrt Reciprocal", "MatMul", lambda g, x: linear(g, rms_norm(g, x)), LARGE_ROWS),
    row("spelled softmax", "Exp ReduceSum Div", "MatMul",
        lambda g, x: linear(g, g.Div(e := g.Exp(x), g.ReduceSum(e, [-1]))), f(N, L, 8, mean=20)),
    row("long sum", "ReduceSum", "", lambda g, x: g.ReduceSum(x), f(4000, mean=50)),
    row("epsilon", "Add Log", "", lambda g, x: g.Log(g.Add(g.Relu(x), 1e-12)), ROWS),
    row("large constant", "Mul Tanh", "MatMul", lambda g, x: linear(g, g.Tanh(g.Mul(x, 1e6))), ROWS),
    row("idle bound", "", "MatMul", lambda g, x: linear(g, g.Clip(x, 0.0, -LOWEST)), ROWS),
    row("tiny weights", "MatMul", "", lambda g, x: g.MatMul(x, g.w(8, 8) * 1e-8), ROWS),
    row("positions", "Sin", "Add", positions, ROWS),
    row("mask", "Sub Mul", "", masked_attention, LARGE_ROWS, padding_mask(N, 1, L)),
    row("cast to integers", "Mul", "", lambda g, x: g.Cast(g.Mul(x, 4001.0), to=7), ROWS),
    row("scales", "", "Relu", lambda g, x: g.Relu(g.Resize(x, None, [1.0, 1.0, 1.0, 1.8333], mode="linear")), IMAGE),
    row("grid", "Mul GridSample", "",
        lambda g, x, at: g.GridSample(x, g.Mul(at, 0.9)), f(1, 1, 2, 999), uniform(-1, 1, 1, 3, 3, 2)),
    row("boxes", "Mul", "",
        lambda g, b, s: g.NonMaxSuppression(g.Mul(b, 900.0), s, [9], [0.3]), f(1, 40, 4), f(1, 1, 40)),
]
# fmt: on


@pytest.mark.parametrize(("case", "wide", "narrow"), PATTERNS)
def test_pattern(case, wide, narrow):
    model = halved(case.model(), case.feeds())
    assert {op: types(model, op) for op in wide + narrow} == {
        op: {FLOAT if op in wide else HALF} for op in wide + narrow
    }
    assert_fits(model, case.feeds())


def test_attention_is_float16_with_a_float32_mask():
    case = Case("mask", masked_attention, LARGE_ROWS, padding_mask(N, 1, L))
    [node] = [node for node in halved(case.model(), case.feeds()).graph if node.op_type == "Attention"]
    assert [x.dtype for x in (*node.inputs, *node.outputs)] == [HALF, HALF, HALF, FLOAT, HALF]


LOOP = """g (float[2, 2] x, int64 n, bool c) => (float[2, 2] y, float[?, 2, 2] each, float[?, 2] listed)
    <bool go = {1}, float[2, 2] w = {0.5, -1, 0.25, 2}> {
    outer = Tanh(x)  empty = SequenceEmpty<dtype = 1>()
    y, list, each = Loop(n, go, outer, empty) <body = b (int64 i, bool on, float[2, 2] v, seq(float[2, 2]) items)
        => (bool still, float[2, 2] next, seq(float[2, 2]) more, float[2, 2] product) {
        still = Identity(on)  product = MatMul(v, w)  more = SequenceInsert(items, product)
        next = If(c) <
            then_branch = t () => (float[2, 2] sum) { sum = Add(product, outer) },
            else_branch = e () => (float[2, 2] back) { big = Mul(product, product)  back = Sigmoid(big) }>
    }>
    listed = ConcatFromSequence<axis = 0>(list)
}"""


def loop_feed(scale, steps, branch):
    return {"x": np.array([[1, -2], [0.5, 3]], np.float32) * scale, "n": np.array(steps), "c": np.array(branch)}


def test_loop_carrying_floats():
    model = halved(parse(LOOP), [loop_feed(1, 3, True), loop_feed(1, 2, False)])
    assert types(model, "MatMul") == types(model, "Sigmoid") == {HALF}
    assert [y.dtype for y in model.graph.outputs] == [FLOAT] * 3


def test_output_that_is_an_input_or_is_read_again():
    proto = parse("g (float[3] x) => (float[3] z, float[3] x, float[3] a, float[3] z) { z = Relu(x)  a = Tanh(z) }")
    assert types(halved(proto, [{"x": np.array([1, -2, 3], np.float32)}]), "Tanh") == {HALF}


def probed(model, feed):
    return overflowing(model, lambda probe: session(probe).run(None, feed))


def test_probe_finds_large_and_tiny_values():
    proto = parse("""g (float[n] x, float[m] none) => (float[n] y, float[n] z, float[m] empty) {
        square = Mul(x, x)  fourth = Mul(square, square)  small = Reciprocal(fourth)  y = Mul(small, square)
        zero = Sub(x, x)  z = Relu(zero)  empty = Neg(none)
    }""")
    model, feed = inferred(proto), {"x": np.array([20, -30], np.float32), "none": np.zeros(0, np.float32)}
    before = ops(model)
    keep = probed(model, feed)
    assert (keep, ops(model)) == ({"fourth", "small"}, before)
    to_float16(model, keep)
    assert_fits(model, [feed])
    assert_same_results(model, proto, [feed], 5e-3)


def test_probe_looks_inside_loops_and_branches():
    model = inferred(parse(LOOP))
    assert probed(model, loop_feed(1, 3, False)) == set()
    assert probed(model, loop_feed(1, 20, True)) == {"product", "sum", "next", "v", "y", "each", "listed"}


@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_graph(seed):
    halved(*random_graph(seed), tolerance=2e-2)


@pytest.mark.parametrize("case", [case for case in CASES if case.fp16 and not case.reference], ids=repr)
def test_each_op_loads_and_runs(case):
    feeds = [
        {k: x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x for k, x in feed.items()}
        for feed in case.feeds()
    ]
    halved(case.model(), feeds)
