"""`optimize` as a whole: shapes, a graph's interface, control flow, composites and random graphs."""

import time

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from op_cases import CASES
from op_cases_base import Case, H, N, W, f
from pass_checks import assert_close, assert_true_shapes, inferred, ops, optimized, parse, session
from random_graphs import random_graph

from graphferry import passes
from graphferry.graph import DOMAIN, clone, composites
from graphferry.graph.builder import Builder
from graphferry.readers.onnx import read_proto


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("seed", range(150))
def test_random_graph(seed):
    proto, feeds = random_graph(seed)
    assert_true_shapes(inferred(proto), feeds)
    assert_true_shapes(optimized(proto, feeds, 2e-5), feeds)


@pytest.mark.parametrize("case", [case for case in CASES if not case.reference], ids=repr)
def test_shapes_of_each_op(case):
    assert_true_shapes(inferred(case.model()), case.feeds())


def test_outputs_keep_their_names_and_order():
    proto = parse("""g (float[n] x) => (float[n] z, float[n] a, float[n] x, float[n] copy, float[2] c, float[n] z) {
        z = Relu(x)  a = Relu(x)  copy = Identity(x)
        one = Constant<value = float[2] {1, 2}>()  c = Neg(one)
    }""")
    assert ops(optimized(proto, [{"x": normal(5)}])) == {"Relu": 1, "Identity": 3}


def test_a_computed_size_of_zero_copies_the_inputs():
    proto = parse("""g (float[4, 6] x, float[n] other) => (float[?, ?] y, int64[2] size) <int64[1] free = {-1}> {
        n = Shape(other)  target = Concat<axis = 0>(n, free)  y = Reshape(x, target)  size = Shape(y)
    }""")
    feeds = [{"x": normal(4, 6), "other": normal(n)} for n in (0, 3)]
    assert_true_shapes(optimized(proto, feeds), feeds)


def test_declared_shapes_are_not_believed():
    proto = parse("""g (float[n, 3] x) => (float[1, 3] y, int64[2] size) <float[1, 3] stale> {
        stale = Relu(x)  y = Neg(stale)  size = Shape(y)
    }""")
    model = read_proto(proto)
    for value in (*model.graph[0].outputs, model.graph.outputs[0]):
        value.shape = ir.Shape([1, 3])
    passes.optimize(model)
    assert session(model).run(None, {"x": normal(4, 3)})[1].tolist() == [4, 3]


@pytest.mark.parametrize("name", ["?", "None", "-1", "dynamic", "length"])
def test_sizes_that_share_a_name_may_differ(name):
    proto = parse("""g (float[n] a, float[n] b) => (int64[2] sizes, float[?] wide) {
        m = Shape(a)  n = Shape(b)  sizes = Concat<axis = 0>(m, n)  wide = Expand(a, n)
    }""")
    for x in proto.graph.input:
        x.type.tensor_type.shape.dim[0].dim_param = name
    feeds = [{"a": normal(1), "b": normal(4)}]
    model = optimized(proto, feeds)
    if name != "length":
        assert_true_shapes(model, feeds)


def test_either_of_two_symbols_may_be_one():
    proto = parse(
        "g (float[m] a, float[n] b) => (float[?] y) { sum = Add(a, b)  size = Shape(a)  y = Expand(b, size) }"
    )
    feeds = [{"a": normal(1), "b": normal(4)}, {"a": normal(4), "b": normal(1)}]
    assert_true_shapes(inferred(proto), feeds)
    optimized(proto, feeds)


def test_names_left_by_an_earlier_conversion_do_not_clash():
    case = Case("again", lambda g, x: g.Mul(g.Conv(x, g.w(2, 2, 1, 1)), 2.0), f(1, 2, 3, 3))
    proto = case.model()
    serial = int(Builder(read_proto(proto).graph).constant(0).name.rpartition(".")[2])
    proto.graph.initializer[0].name = proto.graph.node[0].input[1] = f"gf.constant.{serial + 1}"
    assert ops(optimized(proto, case.feeds())) == {"Conv": 1}


def test_known_branch_is_inlined():
    proto = parse("""g (float[n, 1] x) => (float[?] y) <int64[1] one = {1}> {
        size = Shape<start = 1>(x)  narrow = Equal(size, one)
        y = If(narrow) <
            then_branch = a () => (float[?] flat) <float two = {2}> { t = Mul(x, two)  flat = Squeeze(t, one) },
            else_branch = b () => (float[?] same) { t = Relu(x)  same = ReduceSum<keepdims = 0>(t, one) }>
    }""")
    assert ops(optimized(proto, [{"x": normal(3, 1)}])) == {"Mul": 1, "Squeeze": 1}


def test_invalid_branch_that_never_runs_is_no_refusal():
    proto = parse("""g (float[2, 3] x, bool c) => (float[?, ?] y) {
        y = If(c) <
            then_branch = a () => (float[?, ?] r) { r = Relu(x) },
            else_branch = b () => (float[?, ?] s) <float[2] k = {1, 2}, int64[1] i = {5}> {
                far = Gather(k, i)  s = Mul(x, far) }>
    }""")
    assert ops(optimized(proto, [{"x": normal(2, 3), "c": np.array(True)}]))["Gather"] == 1


def test_node_whose_sizes_do_not_fit_is_left_for_the_backend():
    def write(g, x):
        return g.BatchNormalization(g.Conv(x, g.w(4, 2, 1, 1)), g.w(4), g.w(3), g.w(4), g.positive(5))

    model = read_proto(Case("misfit", write, f(1, 2, 3, 3)).model())
    passes.optimize(model)
    assert ops(model) == {"Conv": 1, "BatchNormalization": 1}


def test_rules_apply_in_a_loop_whose_value_grows():
    proto = parse("""g (float[1, 2] x, int64 n) => (float[?, 2] y, int64[?, 2] sizes) <bool go = {1}> {
        y, sizes = Loop(n, go, x) <body = b (int64 i, bool c, float[?, ?] v) => (bool d, float[?, ?] w, int64[2] s) {
            d = Identity(c)  s = Shape(v)
            soft = Softplus(v)  gate = Tanh(soft)  mish = Mul(v, gate)
            w = Concat<axis = 0>(v, mish) }>
    }""")
    feeds = [{"x": normal(1, 2), "n": np.array(n)} for n in (1, 3)]
    model = optimized(proto, feeds)
    assert ops(model)["Mish"] == 1
    assert model.graph.outputs[0].shape[1] == 2
    assert_true_shapes(model, feeds)


def test_clone_is_independent_and_shares_weights():
    model = inferred(Case("clone", lambda g, x: g.Mul(g.MatMul(x, g.w(4, 4)), 2.0), f(4, 4)).model())
    copy = clone(model)
    assert copy.graph[0].inputs[1].const_value is model.graph[0].inputs[1].const_value
    passes.optimize(copy)
    assert (ops(model), ops(copy)) == ({"MatMul": 1, "Mul": 1}, {"MatMul": 1})


@pytest.mark.parametrize("kind", ["Average", "Max"])
@pytest.mark.parametrize("form", ["static", "dynamic", "sizes as input"])
@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [((7, 8), (3, 3)), ((6, 8), (3, 2)), ((5, 4), (1, 1)), ((3,), (7,)), ((1, 9), (2, 4)), ((5, 4, 7), (2, 4, 3))],
)
def test_adaptive_pool(kind, form, lengths, wanted):
    torch = pytest.importorskip("torch")
    x = normal(2, 3, *lengths) - 9
    sizes = ", ".join(str(n) if form == "static" else "?" for n in x.shape)
    model = read_proto(parse(f"g (float[{sizes}] x, int64[{len(wanted)}] n) => (float[] y) {{ y = Identity(x) }}"))
    g, (data, counts) = Builder(model.graph), model.graph.inputs
    op = f"Adaptive{kind}Pool"
    y = g.composite(op, data, counts) if form == "sizes as input" else g.composite(op, data, output_size=wanted)
    model.graph.outputs[0] = y
    passes.optimize(model)
    composites.expand(model)
    assert all(node.domain != DOMAIN for node in model.graph)
    pool = getattr(torch.nn.functional, f"adaptive_{'avg' if kind == 'Average' else 'max'}_pool{len(wanted)}d")
    [got] = session(model).run(None, {"x": x, "n": np.array(wanted)})
    assert_close(got, pool(torch.from_numpy(x), wanted).numpy(), 1e-6)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore")
def test_torch_attention_is_recognised(dynamo, tmp_path):
    torch = pytest.importorskip("torch")

    class Block(torch.nn.Module):
        def forward(self, x, mask):
            q, k, v = x.unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
            y = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None, None])
            return torch.nn.functional.gelu(torch.nn.functional.layer_norm(y, [4]))

    feed, axes = {"x": normal(3, 5, 24), "mask": normal(3, 5) > 0}, {0: "batch", 1: "length"}
    options = (
        {"dynamic_shapes": [axes] * 2} if dynamo else {"dynamic_axes": dict.fromkeys(feed, axes), "opset_version": 14}
    )
    example = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(Block().eval(), example, tmp_path / "m.onnx", input_names=list(feed), dynamo=dynamo, **options)
    left = ops(optimized(onnx.load(tmp_path / "m.onnx"), [feed, {"x": normal(1, 9, 24), "mask": normal(1, 9) > 0}]))
    assert (left["Attention"], left["LayerNormalization"], left["Gelu"], left["MatMul"]) == (1, 1, 1, 0)


def test_time_grows_linearly():
    def seconds(count):
        def write(g, x):
            while len(g.nodes) < count:
                y = g.Mul(g.Conv(x, g.w(2, 2, 3, 3), strides=[2, 2]), 2.0)
                x = g.Add(x, g.Reshape(g.Flatten(g.Relu(y)), g.Shape(y)))
            return x

        model = read_proto(Case("chain", write, f(N, 2, H, W)).model())
        start = time.process_time()
        passes.optimize(model)
        return time.process_time() - start

    assert seconds(4000) < 25 * seconds(400)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_on_sizes_keeps_its_order(dtype):
    def write(g, x):
        n = g.Cast(g.Shape(x), to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        scaled = g.Div(g.Div(n, dtype(10)), dtype(0.1))
        shifted = g.Mul(g.Add(g.Add(n, dtype(0.1)), dtype(0.2)), dtype(10))
        return [g.Cast(y, to=onnx.TensorProto.INT64) for y in (scaled, shifted)]

    optimized(Case("sizes", write, f(N)).model(), [{"x": normal(n)} for n in range(1, 100)])
