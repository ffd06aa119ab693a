"""The rewrites for each CPU runtime, against stock ONNX Runtime on the source."""

import numpy as np
import pytest
from op_cases_base import Case, H, N, W, f
from pass_checks import assert_close, assert_same_results, ops, parse, session

import graphferry as gf
from graphferry.passes.cpu import tuned_for

FLOOR = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


def conv(g, x, channels=32):
    return g.Conv(x, g.w(channels, 3, 1, 1), g.w(channels))


def gated(g, x):
    y = conv(g, x)
    return g.Add(y, g.Mul(y, g.HardSigmoid(g.GlobalAveragePool(y))))


def excited(*axes):
    def write(g, x):
        y = g.Relu(conv(g, x, 24))
        return g.Mul(g.HardSigmoid(g.Conv(g.ReduceMean(y, list(axes)), g.w(24, 24, 1, 1))), y)

    return write


def excited_after(layer):
    def write(g, x):
        y = layer(g, conv(g, x, 48))
        return g.Mul(g.Sigmoid(g.Conv(g.ReduceMean(y, [2, 3]), g.w(48, 48, 1, 1))), y)

    return write


def enlarged(g, x, factor, channels=48, **options):
    return g.Resize(conv(g, x, channels), None, np.float32([1, 1, *np.broadcast_to(factor, 2)]), **options)


def smoothed(factor, channels=48, pads=(1, 1, 1, 1), **options):
    return lambda g, x: g.Conv(enlarged(g, x, factor, channels, **options), g.w(5, channels, 3, 3), g.w(5), pads=pads)


def pyramid(g, x):
    """The levels that are repeated, by different factors, lie on either side of one that is not."""
    small = g.Conv(x, g.w(3, 3, 3, 3), pads=[1] * 4)
    large, middle = enlarged(g, x, 4, 8, mode="linear"), g.Resize(small, None, np.float32([1, 1, 2, 2]), mode="linear")
    levels = enlarged(g, x, 4, 24, **FLOOR), large, enlarged(g, middle, 2, 30)
    return g.Relu(g.Conv(g.Concat(*levels, axis=1), g.w(7, 62, 3, 3), pads=[1] * 4))


def level(gated, biased, inputs=3):
    def write(g, x):
        top = g.Resize(g.Conv(x, g.w(48, 3, 2, 2), strides=[2, 2]), None, np.float32([1, 1, 2, 2]))
        y = g.Conv(g.Relu(conv(g, x, inputs)), g.w(48, inputs, 1, 1), *[g.w(48)] * biased)
        y = g.Mul(g.Sigmoid(g.GlobalAveragePool(y)), y) if gated else y
        return g.Conv(g.Add(top, y), g.w(5, 48, 3, 3), g.w(5), pads=[1] * 4)

    return write


def head(last, side=2):
    def write(g, x):
        y = g.Relu(g.ConvTranspose(x, g.w(3, 5, side, side), g.w(5), strides=[side] * 2))
        return g.Sigmoid(g.ConvTranspose(y, g.w(5, last, 2, 2), g.w(last), strides=[2, 2]))

    return write


def along_time(**options):
    return lambda g, x: g.Conv(g.Reshape(conv(g, x), [2, 32, -1]), g.w(32, 1, 3), g.w(32), group=32, **options)


def shared_shuffle(g, x):
    y = g.ConvTranspose(x, g.w(3, 5, 2, 2), strides=[2, 2])
    return g.Add(g.Relu(y), y)


def stacked(middle, last, **options):
    def write(g, x):
        y = g.Conv(x, g.w(middle, 3, 3, 3), g.w(middle), pads=[1, 0, 2, 1], strides=[2, 1])
        return g.Conv(y, g.w(last, middle, 1, 1), g.w(last), **options)

    return write


# The backend, the graph, and how many nodes of some ops it is left with.
REWRITES = [
    ("onnxruntime", lambda g, x: g.Add(g.Mul(g.HardSwish(conv(g, x)), 1.5), g.w(32, 1, 1)), {"Add": 0}),
    ("onnxruntime", lambda g, x: g.Add(g.Relu(conv(g, x)), g.w(2, 32, 1, 1)), {"Add": 1}),
    ("onnxruntime", lambda g, x: g.Add(g.Relu(conv(g, x, 24)), 0.5), {"Add": 1}),
    ("onnxruntime", lambda g, x: g.PRelu(conv(g, x), g.w(32, 1, 1)), {"PRelu": 0}),
    ("onnxruntime", lambda g, x: g.PRelu(conv(g, x), g.w(2, 1, 1, 1)), {"PRelu": 0, "Conv": 1}),
    ("onnxruntime", lambda g, x: g.PRelu(x, g.Neg(x)), {"PRelu": 1}),
    ("onnxruntime", lambda g, x: g.Mish(conv(g, x)), {"Mish": 0}),
    ("onnxruntime", lambda g, x: g.ReduceMean(x, [-3]), {"MatMul": 1}),
    ("onnxruntime", lambda g, x: g.ReduceSum(x, [1], keepdims=0), {"MatMul": 1}),
    ("onnxruntime", lambda g, x: g.ReduceSum(x, [0], keepdims=0), {"MatMul": 1}),
    ("onnxruntime", lambda g, x: g.ReduceSum(x, [-1]), {"MatMul": 0}),
    ("onnxruntime", lambda g, x: g.ReduceSum(x, [0, 1]), {"MatMul": 0}),
    ("onnxruntime", along_time(pads=[3, 1], strides=[2], dilations=[2], kernel_shape=[3]), {"Squeeze": 1}),
    ("onnxruntime", along_time(auto_pad="SAME_LOWER", strides=[2]), {"Squeeze": 1}),
    ("onnxruntime", gated, {"Mul": 1, "Conv": 3}),
    ("onnxruntime", excited(2, -1), {"ReduceMean": 0, "Resize": 0}),
    ("onnxruntime", excited(2), {"ReduceMean": 1}),
    ("onnxruntime", excited_after(lambda g, y: g.Mul(g.Sigmoid(y), y)), {"ReduceMean": 0}),
    ("onnxruntime", excited_after(lambda g, y: g.Conv(y, g.w(48, 16, 1, 1), group=3)), {"ReduceMean": 0}),
    ("onnxruntime", excited_after(lambda g, y: g.Conv(y, g.w(48, 24, 1, 1), group=2)), {"ReduceMean": 1}),
    ("onnxruntime", lambda g, x: g.Softmax(x, axis=1), {"Softmax": 0}),
    ("onnxruntime", lambda g, x: g.LogSoftmax(x, axis=-3), {"LogSoftmax": 0}),
    ("onnxruntime", lambda g, x: g.Softmax(x, axis=3), {"Softmax": 1}),
    ("onnxruntime", smoothed(2, **FLOOR), {"Resize": 0, "DepthToSpace": 1}),
    ("onnxruntime", pyramid, {"DepthToSpace": 1}),
    ("onnxruntime", head(1), {"ConvTranspose": 0, "DepthToSpace": 1}),
    ("onnxruntime", head(9), {"ConvTranspose": 2}),
    ("openvino", head(9), {"ConvTranspose": 0, "DepthToSpace": 2}),
    ("openvino", shared_shuffle, {"DepthToSpace": 1}),
    ("onnxruntime", lambda g, x: g.DepthToSpace(conv(g, x, 45), blocksize=3), {"Transpose": 2}),
    ("onnxruntime", lambda g, x: g.DepthToSpace(conv(g, x), blocksize=2, mode="CRD"), {"Transpose": 2}),
    ("onnxruntime", stacked(16, 8), {"Conv": 1}),
    ("onnxruntime", stacked(2, 16), {"Conv": 2}),
    ("onnxruntime", stacked(16, 8, pads=[1] * 4), {"Conv": 2}),
    ("onnxruntime", stacked(16, 8, strides=[2, 2]), {"Conv": 2}),
    ("openvino", lambda g, x: g.Softmax(g.Reshape(x, [2, -1, 3])), {"Transpose": 2}),
    ("openvino", lambda g, x: g.Softmax(g.Reshape(x, [2, -1, 3]), axis=1), {"Transpose": 0}),
    ("openvino", lambda g, x: g.HardSigmoid(conv(g, x)), {"HardSigmoid": 0}),
    ("openvino", lambda g, x: g.HardSigmoid(x, alpha=-0.7, beta=0.1), {"HardSigmoid": 0}),
    ("openvino", gated, {"HardSigmoid": 0, "Add": 2}),
    ("openvino", smoothed(2), {"Resize": 0}),
    ("openvino", smoothed(8, nearest_mode="round_prefer_ceil"), {"Resize": 1, "DepthToSpace": 1}),
    ("openvino", smoothed(2, 8), {"DepthToSpace": 0}),
    ("openvino", smoothed(3), {"DepthToSpace": 0}),
    ("openvino", smoothed([2, 4]), {"DepthToSpace": 0}),
    ("openvino", smoothed(2, pads=(1, 0, 1, 0)), {"DepthToSpace": 0}),
    ("openvino", smoothed(2, mode="linear"), {"DepthToSpace": 0}),
    ("openvino", smoothed(2, nearest_mode="floor"), {"DepthToSpace": 0}),
    ("openvino", smoothed(2, **FLOOR | {"nearest_mode": "ceil"}), {"DepthToSpace": 0}),
    ("openvino", head(1, 3), {"ConvTranspose": 0}),
    ("openvino", lambda g, x: g.ConvTranspose(x, g.w(3, 5, 2, 2), strides=[2, 2], group=3), {"ConvTranspose": 1}),
    ("openvino", lambda g, x: g.ConvTranspose(x, g.w(3, 5, 2, 2), strides=[2, 2], pads=[1] * 4), {"ConvTranspose": 1}),
    ("mnn", gated, {"Mul": 1}),
    ("mnn", pyramid, {"DepthToSpace": 1}),
    ("mnn", head(2), {"ConvTranspose": 0, "DepthToSpace": 1}),
    ("mnn", head(3), {"ConvTranspose": 2}),
]


@pytest.fixture(autouse=True)
def on_x86(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


def check(backend, case, left):
    model = gf.load(case.model())
    tuned = tuned_for(backend, model.graph)
    counts = ops(tuned)
    counts["DepthToSpace"] += counts["Transpose"] // 2  # As ONNX Runtime is given it.
    assert {op: counts[op] for op in left} == left
    assert_same_results(tuned, case.model(), case.feeds(), 1e-6, optimized=True)
    engine = gf.compile(model, backend, threads=1)
    assert [segment.backend for segment in engine.placement] == [backend] or backend == "openvino"
    for feed in case.feeds():
        assert_close(
            *engine.run(feed).values(), *session(case.model()).run(None, feed), 1e-5 if backend != "mnn" else 2e-3
        )


@pytest.mark.filterwarnings("error:OpenVINO gets")
@pytest.mark.parametrize(("backend", "write", "left"), REWRITES)
def test_rewrites_for_each_runtime(backend, write, left):
    check(backend, Case("rewrite", write, f(2, 3, H, W)), left)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mnn"])
def test_one_pixel(backend):
    check(backend, Case("rewrite", smoothed(2), f(N, 3, 1, 1)), {"DepthToSpace": 1})


def test_repeated_pixels_take_the_form_with_a_fast_kernel():
    check("onnxruntime", case := Case("rewrite", lambda g, x: enlarged(g, x, 4), f(2, 3, H, W)), {"Resize": 1})
    (resize,) = [
        node for node in tuned_for("onnxruntime", gf.load(case.model()).graph).graph if node.op_type == "Resize"
    ]
    assert {name: resize.attributes.get_string(name) for name in FLOOR} == FLOOR


def test_a_gate_of_known_size():
    check("onnxruntime", Case("rewrite", excited(2, -1), f(N, 3, 7, 41)), {"Resize": 1})


@pytest.mark.parametrize("shape", [(0, 8, 2, 3), (2, 8, 0, 3), (2, 8, 2, 0)])
def test_an_empty_shuffle(shape):
    model = parse("g (float[N, C, H, W] x) => (float[N, D, A, B] y) { y = DepthToSpace<blocksize=2>(x) }")
    x = np.zeros(shape, np.float32)
    assert gf.compile(model, "onnxruntime")(x).shape == session(model).run(None, {"x": x})[0].shape


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("width", [0, 70])
def test_a_softmax_by_planes_of_extreme_values(op, width):
    torch = pytest.importorskip("torch")
    model = parse(f"g (float[3, 7, W] x) => (float[3, 7, W] y) {{ y = {op}<axis=0>(x) }}")
    firsts = [-np.inf, np.inf, np.nan, 3e38, -3e38, 80, -80]
    x = np.tile(np.float32([firsts, [1] * 7, [-2] * 7])[..., None], width)
    x[:, :, :1] = -np.inf
    wanted = getattr(torch.nn, op)(0)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(gf.compile(model, "onnxruntime")(x), wanted, rtol=1e-5, atol=1e-37, strict=True)


@pytest.mark.parametrize("op", ["Mish", "PRelu"])
def test_spelled_out_activations_of_extreme_values(op):
    torch = pytest.importorskip("torch")
    operands = "x" if op == "Mish" else "x, slope"
    model = parse(f"g (float[N] x) => (float[N] y) <float slope = {{0.25}}> {{ y = {op}({operands}) }}")
    x = np.float32([-np.inf, np.inf, np.nan, 3e38, -3e38, 1e-30, *np.linspace(-80, 100, 721)])
    wanted = (torch.nn.Mish() if op == "Mish" else torch.nn.PReLU())(torch.from_numpy(x)).detach().numpy()
    np.testing.assert_allclose(gf.compile(model, "onnxruntime")(x), wanted, rtol=1e-6, strict=True)


@pytest.mark.parametrize("shape", [(0, 3, 70), (2, 3, 0)])
def test_an_empty_sum_of_planes(shape):
    model = parse("g (float[N, 3, W] x) => (float[N, 1, W] y) <int64[1] axes = {1}> { y = ReduceSum(x, axes) }")
    x = np.zeros(shape, np.float32)
    assert gf.compile(model, "onnxruntime")(x).shape == x.sum(1, keepdims=True).shape


@pytest.mark.filterwarnings("error:OpenVINO")
@pytest.mark.parametrize(
    ("write", "batch", "rewritten"),
    [
        (level(gated=False, biased=True), N, True),
        (level(gated=True, biased=True), 1, True),
        (level(gated=True, biased=False), 1, True),
        (level(gated=True, biased=True), 2, False),
        (level(gated=False, biased=False, inputs=20), 1, False),
    ],
)
def test_a_level_of_a_pyramid(write, batch, rewritten):
    check("openvino", Case("rewrite", write, f(batch, 3, 6, 10)), {"Resize": 1 - rewritten})


def by_heads(heads, order, bias=lambda g, y, width: g.Add(g.w(width), y), shared=False):
    def write(g, x):
        y = bias(g, g.MatMul(x, g.w(24, width := int(np.prod(heads)))), width)
        split = g.Transpose(g.Reshape(y, [0, 0, *heads]), perm=order)
        return g.Add(split, g.ReduceMax(y, keepdims=0)) if shared else split

    return write


@pytest.mark.filterwarnings("error:OpenVINO")
@pytest.mark.parametrize(
    ("write", "rows", "rewritten"),
    [
        (by_heads([3, 16], [0, 2, 1, 3]), (1, 17), True),
        (by_heads([2, 32], [2, 0, 1, 3], lambda g, y, width: y), (2, 16), True),
        (by_heads([3, 2, 16], [2, 0, 3, 1, 4]), (3, 20), True),
        (by_heads([3, 2, 16], [0, 3, 2, 1, 4], lambda g, y, width: g.Add(y, g.w(width))), (2, 20), True),
        (by_heads([3, 16], [0, 2, 1, 3], lambda g, y, width: g.Add(y, g.w(17, width))), (1, 17), False),
        (by_heads([3, 16], [0, 2, 1, 3], lambda g, y, width: g.Add(y, g.Tanh(y))), (1, 17), False),
        (by_heads([3, 16], [0, 2, 1, 3], shared=True), (1, 17), False),
        (by_heads([3, 16], [0, 2, 3, 1]), (1, 17), False),
        (by_heads([3, 20], [0, 2, 1, 3]), (1, 17), False),
        (by_heads([3, 16], [0, 2, 1, 3]), (1, 4), False),
        (by_heads([3, 16], [0, 2, 1, 3]), (N, 17), False),
    ],
)
def test_a_linear_layer_by_heads(write, rows, rewritten):
    check("openvino", Case("rewrite", write, f(*rows, 24)), {"Transpose": 1 - rewritten})


@pytest.mark.filterwarnings("error:OpenVINO")
def test_short_rows_that_are_wholly_masked_stay_on_openvino():
    def write(g, x):
        y = g.Softmax(g.Where(g.Less(x, 1.0), np.float32(-np.inf), x))
        return g.Where(g.IsNaN(y), 0.0, y)

    check("openvino", Case("rewrite", write, f(2, 70, 3)), {"Transpose": 0})
