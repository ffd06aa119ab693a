"""Writes .mnn files, and runs them in MNN's stock runtime."""

import json

import mnn_oracle
import numpy as np
import pytest
from onnx import TensorProto as T
from onnx_graphs import assert_same, f32, parse, saved, stock
from op_cases import CASES
from op_cases_base import Case, Dim, H, L, N, W, f, given, ints
from op_cases_layers import layer, linear
from random_graphs import random_graph
from test_mnn_reader import sampled
from test_ops import LEAVE_MNN, WIDE_INPUTS, assert_matches, expected

import graphferry as gf
from graphferry import cli
from graphferry.backends import mnn as backend
from graphferry.writers import mnn as writer


def in_mnn(source, folder, *inputs, **options):
    (model := gf.load(source)).save(path := folder / "m.mnn", **options)
    feed = {spec.name: x for spec, x in zip(model.inputs, inputs, strict=True)}
    results = mnn_oracle.run(path, feed, [spec.name for spec in model.outputs])
    return [y.astype(spec.dtype) for y, spec in zip(results, model.outputs, strict=True)]


POOL = "(float[1, 1, 5] x) => (float[1, 1, n] y) {{ y = MaxPool <kernel_shape = [2]{}> (x) }}"
STEPS = [[[0, 1, 2, 3, 4]]]


@pytest.mark.parametrize(
    ("graph", "x", "want"),
    [
        ("(float[4] x) => (float[4] y) { b = Cast <to = 9> (x) y = Cast <to = 1> (b) }", [0.5, 0, 2, -3], [1, 0, 1, 1]),
        ("(float[3] x) => (float[3] y) { y = Round(x) }", [0.5, 1.5, 2.5], [0, 2, 2]),
        ("(float[1] x) => (float[1] y) { y = Gelu(x) }", [-2.7], [-0.00936083]),
        (POOL.format(", strides = [2], pads = [1, 1], ceil_mode = 1"), STEPS, [[[0, 2, 4]]]),
        (POOL.format(", dilations = [2]"), STEPS, [[[2, 3, 4]]]),
        (POOL.format(""), STEPS, [[[1, 2, 3, 4]]]),
    ],
)
def test_where_mnns_own_op_differs(graph, x, want, tmp_path):
    assert_same(in_mnn(parse(graph), tmp_path, np.float32(x)), [np.float32(want)], 1e-4)


def test_one_output_channel_reads_back_unpadded(tmp_path):
    model = parse("(float[1, 3, 4, 4] x) => (float[1, 1, 4, 4] y) { y = Conv(x, w) }", w=f32(1, 3, 1, 1))
    gf.load(model).save(tmp_path / "m.mnn")
    for name in ("onnxruntime", "mnn"):
        assert_same([gf.compile(tmp_path / "m.mnn", backend=name)(f32(1, 3, 4, 4))], stock(model, f32(1, 3, 4, 4)))


def test_every_inexact_node_is_named_and_no_file_is_written(tmp_path):
    model = parse(
        """(int64[1] x, double[1] d) => (int64[1] y, int64[1] z, double[1] e) {
        [square] y = Mul(x, x)  [shift] z = Add(x, far)  [wide] e = Neg(d) }""",
        far=np.int64([2**40]),
    )
    with pytest.raises(gf.UnsupportedError) as refusal:
        gf.load(model).save(tmp_path / "m.mnn")
    assert {name for name, _, _ in refusal.value.nodes} == {"square", "shift", "wide"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("node", "dtype", "fine", "fatal"),
    [("Add(x, x)", "int64", 10**9, 2 * 10**9), ("Div(x, x)", "int32", 7, 0), ("Cast <to = 7> (x)", "float", 1e9, 3e9)],
)
def test_an_overflow_or_a_zero_divisor_fails_the_run(node, dtype, fine, fatal):
    model = parse(f"({dtype}[1] x) => ({dtype.replace('float', 'int64')}[1] y) {{ y = {node} }}")
    engine = gf.compile(model, backend="mnn")
    fine, fatal = (np.array([n], engine.inputs[0].dtype) for n in (fine, fatal))
    assert_same([engine(fine)], stock(model, fine))
    with pytest.raises(gf.BackendError, match="overflowed or divided by 0"):
        engine(fatal)
    assert_same([engine(fine)], stock(model, fine))


def test_an_infinity_that_is_cast_and_discarded(tmp_path):
    body = "l = Log(x) n = Cast<to=7>(l) m = Add(n, eight) small = Less(x, one) y = Where(small, eight, m)"
    model = parse(f"(float[3] x) => (int64[3] y) {{ {body} }}", eight=np.int64(8), one=np.float32(1))
    assert_same(in_mnn(model, tmp_path, np.float32([0, 9, 99])), stock(model, np.float32([0, 9, 99])))


def test_a_product_that_only_indexes_is_written(tmp_path):
    model = parse(
        "(int64[2] i) => (float[2] y) { k = Mul(i, three) y = Gather(table, k) }", three=np.int64(3), table=f32(9)
    )
    assert_same(in_mnn(model, tmp_path, np.int64([2, -1])), stock(model, np.int64([2, -1])))


LOOP = """(int64 n, float[k] x) => (float[k] sum, float[m, 1] peaks) {
    sum, peaks = Loop(n, "", x) <body = b (int64 i, bool on, float[k] s) => (bool more, float[k] next, float[1] peak) {
        more = Identity(on)  step = Cast <to = 1> (i)  odd = Greater(step, one)
        next = If(odd) <then_branch = a () => (float[k] u) { u = Mul(s, x) },
                        else_branch = c () => (float[k] v) { v = Add(s, step) }>
        peak = ReduceMax(next) }> }"""
LISTS = """(int64 n, float[k] x) => (float[m] joined, float[k] last, int64 count, float[1] piece) {
    none = SequenceConstruct(x)
    items = Loop(n, "", none) <body = body (int64 i, bool on, seq(float) s) => (bool more, seq(float) next) {
        more = Identity(on)  step = Cast <to = 1> (i)  item = Add(x, step)  next = SequenceInsert(s, item) }>
    joined = ConcatFromSequence <axis = 0> (items)  last = SequenceAt(items, end)
    fewer = SequenceErase(items)  count = SequenceLength(fewer)
    pieces = SplitToSequence(x)  piece = SequenceAt(pieces, end) }"""


@pytest.mark.parametrize("graph", [LOOP, LISTS], ids=["branches", "lists"])
def test_control_flow(graph):
    model = parse(graph, one=np.float32(1), end=np.int64(-1))
    engine = gf.compile(model, backend="mnn")
    assert [segment.backend for segment in engine.placement] == ["mnn"]
    for inputs in ((np.array(4), f32(3)), (np.array(0), f32(3)), (np.array(2), f32(5))):
        for got, want in zip(engine(*inputs), stock(model, *inputs), strict=True):
            assert_matches(inputs, got, want, 1e-5)


@pytest.mark.parametrize("axes", [[1], [0, 1]])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, "float") for kind in ("Sum", "Prod", "Max", "Min", "L2")), ("Max", "int32"), ("Min", "uint8")],
)
def test_a_reduced_axis_that_turns_empty(kind, dtype, axes):
    model = parse(f"({dtype}[2, k] x) => ({dtype}[m, 1] y) {{ y = Reduce{kind}(x, axes) }}", axes=np.int64(axes))
    engine = gf.compile(model, backend="mnn")
    for size in (3, 0, 1, 0):
        x = np.arange(1, 1 + 2 * size, dtype=engine.inputs[0].dtype).reshape(2, size)
        assert_matches(size, engine(x), *stock(model, x), 1e-5)


def test_the_maximum_of_no_int64_fails_the_run():
    engine = gf.compile(parse("(int64[k] x) => (int64[1] y) { y = ReduceMax(x) }"), backend="mnn")
    assert engine(np.int64([3, 7])) == 7
    with pytest.raises(gf.BackendError):
        engine(np.int64([]))


def test_a_loop_whose_search_comes_up_empty(tmp_path):
    graph = """(int64 n, float[k] x) => (float[k] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool on, float[k] s) => (bool more, float[k] next) {
            more = Identity(on)  above = Greater(s, zero)  found = NonZero(above)  places = Cast <to = 1> (found)
            total = ReduceSum <keepdims = 0> (places)  next = Sub(s, total) }> }"""
    model, inputs = parse(graph, zero=np.float32(0)), (np.array(3), np.float32([-1, 1, 2]))
    assert_same(in_mnn(model, tmp_path, *inputs), stock(model, *inputs))


def gated(g, x):
    y = g.Add(g.Mul(g.HardSwish(layer(g, x, 3, 5)), 1.5), 0.25)
    y = layer(g, y, 5, 5, 3, group=5)
    return g.Add(y, g.Mul(y, g.HardSigmoid(layer(g, g.GlobalAveragePool(y), 5, 5))))


def head(g, x):
    y = g.Relu(g.ConvTranspose(x, g.w(3, 5, 2, 2), g.w(5), strides=[2, 2]))
    return g.Sigmoid(g.ConvTranspose(y, g.w(5, 2, 2, 2), g.w(2), strides=[2, 2]))


def python_arithmetic(g, x):
    """In float64, 90 * 0.7 is just under 63."""
    size = g.Cast(g.Gather(g.Shape(x), 0), to=T.DOUBLE)
    scaled = g.Cast(g.Mul(size, np.float64(0.7)), to=T.INT64)
    return [scaled, g.Div(x, g.Cast(g.Pow(size, np.float64(0.5)), to=T.FLOAT))]


def between_convs(g, x):
    """Three channels leave unused lanes in a packed tensor, which must not leak."""
    y, one = layer(g, x, 3, 3), layer(g, x, 3, 1)
    forms = [g.Log(g.Abs(y)), g.Div(y, g.Exp(y)), g.Mul(y, one), g.Concat(g.Slice(y, [1], [3], [1]), one, axis=1)]
    forms += [g.Pad(y, [0, 0, 1, 2, 0, 0, 2, 1], mode=mode) for mode in ("reflect", "edge")]
    return [layer(g, each, 3, 2, 3) for each in (*forms, g.Pad(y, [0, 0, 1, 2, 0, 0, 2, 0], 0.5))]


MORE = [
    Case("gated", gated, f(N, 3, H, W)),
    Case("between convs", between_convs, f(N, 3, H, W)),
    Case(
        "gelu everywhere",
        lambda g, x: [g.Gelu(x), g.Gelu(g.MatMul(x, [[1.0]]))],
        given(np.linspace([-9], [9], 999), "f"),
    ),
    Case("two convs in one", lambda g, x: layer(g, layer(g, x, 3, 8, 3, strides=[2, 1]), 8, 2), f(N, 3, H, W)),
    Case("python arithmetic", python_arithmetic, f(Dim("n", (10, 90)))),
    Case("segmentation head", head, f(N, 3, H, W)),
    Case("less of negatives", lambda g, x, y: g.each("Less Equal", x, y), f(4, 9, mean=-5), f(4, 9, mean=-5)),
    Case("pad every axis", lambda g, x: g.Pad(x, [1, 1, 0, 2, 0, 1, 2, 1], 3.0), f(N, 2, 1, W)),
    Case(
        "top k ties", lambda g, x: g.TopK(x, [7], outputs=2) + g.TopK(x, [1], largest=0, outputs=2), ints(0, 4, N, 50)
    ),
    Case("scatter rows", lambda g, x, i, y: g.ScatterND(x, i, y), f(2, 3, 4), given([[1, -1], [0, 1]]), f(2, 4)),
    Case("silu after a product", lambda g, x: g.Mul(y := linear(g, x, 8, 6), g.Sigmoid(y)), f(N, L, 8)),
    Case("float16 range", lambda g, x: g.Cast(x, to=T.FLOAT16), given([1e-7, 3e-5, 2049, 2051, 65519, -65520])),
    Case("nearest by three", lambda g, x: g.Resize(x, None, [1.0, 1, 3, 7]), f(1, 2, H, W)),
    Case("unpool", lambda g, x: g.MaxUnpool(*g.MaxPool(x, outputs=2, **HALVE), **HALVE), f(2, 3, 4, 6)),
    Case("roi align", lambda g, x: g.RoiAlign(x, [[0.5, 1, 4, 5]], [1], output_height=2), f(2, 3, 6, 6)),
]
HALVE = {"kernel_shape": [2, 2], "strides": [2, 2]}


def assert_runs_in_mnn(model, feeds, tolerance):
    engine = gf.compile(model, backend="mnn", threads=1)
    assert [segment.backend for segment in engine.placement] == ["mnn"]
    for feed in feeds:
        for (name, got), want in zip(engine.run(feed).items(), stock(model, *feed.values()), strict=True):
            assert_matches(name, got, want, tolerance)


@pytest.mark.parametrize("case", MORE, ids=repr)
def test_traps_in_mnns_kernels(case):
    assert_runs_in_mnn(case.model(), case.feeds(), 3e-5)


@pytest.mark.parametrize(
    "seed", [*range(130, 160), *(pytest.param(n, marks=pytest.mark.slow) for n in range(160, 600))]
)
def test_random_graphs(seed):
    assert_runs_in_mnn(*random_graph(seed, empty=False), 1e-3)


@pytest.mark.parametrize("case", sampled([c for c in CASES if c.name not in (*LEAVE_MNN, *WIDE_INPUTS)], 3))
def test_written_files_read_back(case, tmp_path):
    gf.load(model := case.model()).save(tmp_path / "m.mnn")
    engine = gf.compile(tmp_path / "m.mnn", backend="onnxruntime", threads=1)
    for feed in case.feeds():
        results = engine.run({name: backend.narrowed(name, x) for name, x in feed.items()})
        for (name, got), want in zip(results.items(), expected(case, model, feed), strict=True):
            assert_matches(name, got.astype(want.dtype), want, 1e-4)


def weighty(g, x):
    y = g.ConvTranspose(layer(g, layer(g, x, 32, 64, 3), 64, 64, 5, group=64), g.w(64, 16, 2, 2))
    return g.Mul(y, g.w(16, 9, 9))


@pytest.mark.parametrize("side_file", [False, True])
@pytest.mark.parametrize(
    ("precision", "share", "tolerance"), [("fp32", 1, 1e-4), ("fp16", 0.5, 2e-3), ("int8", 0.35, 2e-2)]
)
def test_weight_storage(precision, share, tolerance, side_file, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0 if side_file else writer.MAX_INLINE_BYTES)
    model, x = Case("weighty", weighty, f(1, 32, 8, 8)).model(), f32(1, 32, 8, 8)
    assert_same(got := in_mnn(model, tmp_path, x, precision=precision), stock(model, x), tolerance)
    assert_same([gf.compile(tmp_path / "m.mnn", backend="onnxruntime")(x)], got, 1e-4)
    sizes = [file.stat().st_size for file in gf.load(tmp_path / "m.mnn").sources]
    assert len(sizes) == 1 + side_file and sum(sizes) == pytest.approx(share * model.ByteSize(), rel=0.15)


@pytest.mark.parametrize(("installed", "where"), [(True, "in stock MNN"), (False, "on onnxruntime")])
def test_convert_checks_the_file(installed, where, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(backend, "is_installed", lambda: installed)
    model = parse("(int64[n] i) => (float[n, 40] y) { e = Gather(t, i) y = MatMul(e, w) }", t=f32(9, 64), w=f32(64, 40))
    source, target = saved(model, tmp_path / "m.onnx"), tmp_path / "模型 1.MNN"
    assert cli.main(["convert", str(source), str(target), "--precision", "int8", "--json"]) == 0
    check = json.loads(capfd.readouterr().out)["check"]
    assert check["status"] == "passed" and where in check["subject"] and target.exists()


def test_a_missing_runtime_says_what_to_install(monkeypatch):
    monkeypatch.setattr(backend, "is_installed", lambda: False)
    with pytest.raises(gf.BackendError, match=r"\.\[mnn\]"):
        gf.compile(CASES[0].model(), backend="mnn")


def test_results_outlive_the_next_run_and_the_engine_saves(tmp_path):
    engine = gf.compile(parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), backend="mnn")
    first = engine(f32(5))
    engine(f32(5, seed=1))
    engine.save(tmp_path / "m.gfe")
    loaded = gf.load_engine(tmp_path / "m.gfe")
    assert loaded.backend == "mnn"
    assert_same([first, loaded(f32(5))], [-f32(5)] * 2)
