"""Each rewrite is compared with stock ONNX Runtime on the source, and then built by NVIDIA's own builder."""

import json

import numpy as np
import pytest
from onnx_graphs import assert_same, dense, f32, parse, saved
from op_cases import CASES
from op_cases_base import Case, N, bools, f, given, ints
from tensorrt_checks import recorded_feeds, rewritten, spanning
from test_ops import assert_matches, expected

import graphferry as gf
from graphferry import cli
from graphferry.registry import Decline
from graphferry.writers import onnx as onnx_writer
from graphferry.writers import tensorrt

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def rtx(monkeypatch):
    monkeypatch.setenv("GRAPHFERRY_TENSORRT", "tensorrt_rtx")


BITWISE = "BitwiseAnd BitwiseOr BitwiseXor"
LIMITS = {kind: given([np.iinfo(kind).min, -1, 0, 5, np.iinfo(kind).max], kind) for kind in (np.int32, np.int64)}
BYTES = ints(0, 256, N, 6, dtype=np.uint8)
MORE = [
    *(
        Case(f"bitwise at the limits of {x.dtype}", lambda g, x: g.each(BITWISE, x, g.Unsqueeze(x, [1])), x)
        for x in LIMITS.values()
    ),
    Case("bitwise with a low mask", lambda g, x: [*g.each(BITWISE, x, 255), g.BitwiseNot(x)], LIMITS[np.int64]),
    Case("python's arithmetic", lambda g, x: g.Div(x, g.Cast(g.Sqrt(g.Cast(g.Size(x), to=11)), to=1)), f(N, 5)),
    Case("python's rounding", lambda g, x: g.Cast(g.Mul(g.Cast(g.Size(x), to=11), np.float64(0.7)), to=7), f(N, 30)),
    Case("uint8 image", lambda g, x: g.Div(g.Cast(g.Transpose(x), to=1), 255.0), BYTES),
    Case("uint8 result", lambda g, x: [g.BitwiseNot(x), g.Mul(x, x), g.Gather(x, [-1, 0], axis=1)], BYTES),
    Case("uint8 pool", lambda g, x: g.MaxPool(g.Unsqueeze(x, [1]), kernel_shape=[3], pads=[1, 1]), BYTES),
    Case("uint32 inside", lambda g, x: g.Cast(g.BitwiseNot(g.Cast(x, to=12)), to=7), ints(0, 2**32, N, 3)),
    Case("top of int32", lambda g, x: g.TopK(x, [2], outputs=2), given([[4, -7, 9, 1]], np.int32)),
    Case("argmax of a vector", lambda g, x: [g.ArgMax(x), g.ArgMin(x, keepdims=0)], f(9)),
    Case("pad booleans", lambda g, x: g.Pad(x, [0, 1, 0, 2]), bools(N, 3)),
    Case("scatter from the end", lambda g, x, i: g.ScatterND(x, i, [7.0, 8.0]), f(N, 4), given([[-1, 0], [0, -2]])),
    Case("int8 pair", lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.1, np.int8(0)), 0.1, np.int8(0)), f(N, 8)),
    Case("uint8 pair", lambda g, x: g.DequantizeLinear(g.QuantizeLinear(x, 0.01, np.uint8(9)), 0.1, np.uint8(3)), f(8)),
    Case("dynamic quantize", lambda g, x: g.DynamicQuantizeLinear(x, outputs=3), f(N, 8)),
]
# What TensorRT-RTX has no form of, and a word of the reason.
REFUSED = {
    "float64": "float64",
    "cast to float64": "float64",
    "cast integer": "int16",
    "quantize": "by blocks",
    "dequantize": "by blocks",
    "pool indices": "outputs for MaxPool",
    "pool lp padded": "L1 and L2",
    "scatter elements with repeats": "reduction",
    "scatter elements, the last of several wins": "Indices dimensions",
    "scatter nd adds": "reduction",
    "resize linear symmetric": "transformation",
    "resize nearest symmetric ties": "transformation",
    "resize antialiased": "Antialiasing",
    "nonzero": "NonZero",
    "nonzero of nothing": "NonZero",
    "compress": "no Compress",
    "unique": "no Unique",
    "non-max suppression": "NonMaxSuppression",
}


@pytest.mark.parametrize("case", CASES + MORE, ids=repr)
def test_op(case, tmp_path):
    source, feeds = case.model(), case.feeds()
    model = spanning(source, feeds)
    run = rewritten(model)
    for feed in feeds:
        for spec, got, want in zip(model.outputs, run(feed), expected(case, source, feed), strict=True):
            assert_matches(spec.name, got, want, 1e-5)
    if case.name in REFUSED:
        with pytest.raises(gf.UnsupportedError, match=REFUSED[case.name]) as caught:
            model.save(tmp_path / "m.plan")
        assert {name for name, _, _ in caught.value.nodes} <= {node.name for node in source.graph.node}
        assert not list(tmp_path.iterdir())
    else:
        model.save(tmp_path / "m.plan")
        assert (tmp_path / "m.plan").stat().st_size > 500


RANGES = {
    "paddle/ppocrv4_det": "1:4x3x32:1280x32:1280",
    "paddle/ppocrv4_rec": "1:8x3x48x16:2048",
    "paddle/mtcnn_pnet_split": "2:64x3x12x12",  # It squeezes every axis of size 1.
    "paddle/mtcnn_rnet": "1:64x3x24x24",
} | dict.fromkeys(f"mnn/{name}" for name in ("hyperlpr_cls", "hyperlpr_head", "mobilefacenet", "ultraface_rfb320"))


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RANGES)
def test_real_model(name, precision, test_data, tmp_path, monkeypatch):
    folder = test_data / "models" / name
    x = (model := gf.load(folder)).inputs[0]
    feed = recorded_feeds(folder)[-1]
    batches = {name: "x".join(["1:4", *map(str, array.shape[1:])]) for name, array in feed.items()}
    model = gf.load(model, feed, {x.name: RANGES[name]} if RANGES[name] else batches)
    if precision == "fp32":
        assert_same(rewritten(model)(feed), np.load(max(folder.glob("expected*.npz"))).values(), 1e-4)
    model.save(tmp_path / "m.plan", precision=precision)
    weights = sum(value.const_value.nbytes for value in model.graph.graph.initializers.values())
    assert (tmp_path / "m.plan").stat().st_size > weights * (0.8 if precision == "fp32" else 0.4)


def test_torchscript(tmp_path):
    torch = pytest.importorskip("torch")
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d((3, 5)), torch.nn.Flatten()
    torch.jit.script(module := torch.nn.Sequential(*layers).eval()).save(tmp_path / "m.pt")
    model = gf.load(tmp_path / "m.pt", (f32(2, 3, 20, 30),), {"input": "1:4x3x8:64x8:64"})
    x = f32(3, 3, 17, 9)
    assert_same(rewritten(model)({"input": x}), [module(torch.from_numpy(x)).detach().numpy()])
    model.save(tmp_path / "m.plan")
    assert (tmp_path / "m.plan").stat().st_size > 500


def test_command(tmp_path, capsys):
    source, plan = str(saved(dense(), tmp_path / "m.onnx")), tmp_path / "ö m.PLAN"
    assert cli.main(["convert", source, str(plan)]) == 1
    assert "needs the sizes of 'x'" in capsys.readouterr().err and not plan.exists()
    assert cli.main(["convert", source, str(plan), "--shape", "x=1:9x4", "--precision", "fp16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["profile"], report["check"]["status"]) == ({"x": "1:9x4"}, "passed")
    assert cli.main(["inspect", str(plan)]) == 1
    assert "is a TensorRT plan" in capsys.readouterr().err


def test_profile_is_the_range_or_else_the_example():
    source = parse("(float[N, 4] x, float[M] z) => (float[N, 4] y, float[M] w) { y = Relu(x) w = Neg(z) }")
    sizes = gf.load(source, (f32(3, 4), f32(5)), {"x": "1:8x4"}).profile().sizes
    assert sizes == {"x": ((1, 4), (3, 4), (8, 4)), "z": ((5,), (5,), (5,))}


def test_input_that_decides_sizes_needs_an_example(tmp_path):
    source = parse("(float[1] x, int64[2] to) => (float[?, ?] y) { y = Expand(x, to) }")
    with pytest.raises(gf.InputError, match="values of input 'to' decide sizes"):
        gf.load(source).save(tmp_path / "m.plan")
    gf.load(source, (f32(1), np.array([2, 3]))).save(tmp_path / "m.plan")


def test_every_node_in_the_way_is_named_at_once(tmp_path):
    source = parse(
        """(float[N, 3, 4] x, float[N, 1, 3] scores) => (int64[?, ?] found, int64[?, 3] kept, double[N, 3, 4] wide,
            float[?] distinct, float[N, 3, 4] fine) {
            found = NonZero(x) kept = NonMaxSuppression(x, scores, most) wide = Cast<to = 11>(x)
            distinct = Unique(x) fine = Relu(x) }""",
        most=np.array([2]),
    )
    with pytest.raises(gf.UnsupportedError) as caught:
        gf.load(source, shapes={"x": "1:2x3x4", "scores": "1:2x1x3"}).save(tmp_path / "m.plan")
    assert {name for name, _, _ in caught.value.nodes} == {"found", "kept", "wide", "distinct"}


def test_node_that_fails_only_with_a_range_is_named(tmp_path):
    graph = "(float[N, 3] x) => (float[?] y) { r = Relu(x) squeezed = Squeeze(r) y = Tanh(squeezed) }"
    with pytest.raises(gf.UnsupportedError) as caught:
        gf.load(parse(graph), f32(1, 3), {"x": "1:4x3"}).save(tmp_path / "m.plan")
    assert [name for name, _, _ in caught.value.nodes] == ["squeezed"]


def test_op_that_depends_on_the_width_of_its_integers_is_refused(tmp_path):
    source = parse(
        """(uint8[1, 1, 2, 2] x) => (uint8[1, 1, 4, 4] larger, int32[1, 1, 2, 2] product) {
            larger = Resize<mode = "linear">(x, , scales) product = MatMulInteger(x, x) }""",
        scales=np.float32([1, 1, 2, 2]),
    )
    with pytest.raises(gf.UnsupportedError, match="narrow integers") as caught:
        gf.load(source).save(tmp_path / "m.plan")
    assert {name for name, _, _ in caught.value.nodes} == {"larger", "product"}


def test_loop_whose_gathered_length_tensorrt_gets_wrong_is_refused(tmp_path):
    source = parse(
        """(float x) => (float last, float[?] steps) { last, steps = Loop(most, yes, x) <body = b (int64 i, bool c,
            float v) => (bool go, float next, float each) { next = Add(v, v) go = Less(next, cap) each = Neg(v) }> }""",
        most=np.array(9),
        yes=np.array(True),
        cap=np.float32(50),
    )
    with pytest.raises(gf.UnsupportedError, match="wrong length"):
        gf.load(source).save(tmp_path / "m.plan")


def test_tf32_is_used_only_if_asked_for(tmp_path, monkeypatch):
    trt, flags = tensorrt.api.library(), []
    build = trt.Builder.build_serialized_network

    def spy(builder, network, config):
        flags.append(config.get_flag(trt.BuilderFlag.TF32))
        return build(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", spy)
    for precision in ("fp32", "tf32", "fp16"):
        gf.load(dense(8), f32(2, 4)).save(tmp_path / "m.plan", precision=precision)
    assert flags == [False, True, False]


def test_weights_in_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "MAX_INLINE_BYTES", 0)
    gf.load(dense(), f32(2, 4)).save(tmp_path / "m.plan")
    assert [file.stat().st_size > 32000 for file in tmp_path.iterdir()] == [True]


def test_users_converter(tmp_path, monkeypatch):
    def determinant(g, node):
        [x] = node.inputs
        if list(x.shape) != [2, 2]:
            raise Decline("only 2x2")
        a, b, c, d = (g.Gather(g.Reshape(x, [4]), n) for n in range(4))
        return g.Sub(g.Mul(a, d), g.Mul(b, c))

    small, large = (gf.load(parse(f"(float[{n}, {n}] x) => (float y) {{ y = Det(x) }}")) for n in (2, 3))
    with pytest.raises(gf.UnsupportedError, match="no Det"):
        small.save(tmp_path / "m.plan")
    monkeypatch.setitem(tensorrt.CONVERTERS, "Det", determinant)
    small.save(tmp_path / "m.plan")
    assert_same(rewritten(small)({"x": f32(2, 2)}), [np.asarray(np.linalg.det(f32(2, 2)))])
    with pytest.raises(gf.UnsupportedError, match="only 2x2"):
        large.save(tmp_path / "m.plan")


def test_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(gf.BackendError, match="pip install tensorrt_rtx"):
        gf.load(dense(8), f32(2, 4)).save(tmp_path / "m.plan")
