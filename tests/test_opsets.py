"""Opset changes in both directions. The oracle is stock ONNX Runtime, on the model as it was written."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_graphs import assert_same, f32, ours, parse, stock

import graphferry as gf

X = f32(2, 4, 5, 6)
WEIGHTS = {
    "none": np.zeros(0, np.float32),
    "up": np.float32([1, 1, 1.7, 3]),
    "mixed": np.float32([1, 1, 0.6, 1.7]),
    "sizes": np.int64([2, 4, 8, 4]),
    "c": f32(4),
    "g": f32(2),
    "row": f32(6),
    "each": np.abs(f32(4, 5, 6)),
    "grid": f32(2, 3, 3, 2),
    "rois": np.float32([[0.5, 1, 4, 3.5]]),
    "first": np.int64([0]),
    "one": np.int64([1]),
    "places": np.int64([[[[3, 1]]]]),
    "news": np.float32([[[[7, 8]]]]),
}

CASES = [
    *(
        (11, f"y = {op}{axis}(x)")
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis=2>", "<axis=3>")
    ),
    (7, "y = Softmax<axis=0>(x)"),
    (7, "y = Clip<min=-0.5>(x)"),
    (10, "y = Clip<max=0.25>(x)"),
    (7, "y = Pad<pads=[0,0,1,2,0,1,-1,0], value=1.5>(x)"),
    (10, 'y = Pad<pads=[0,0,1,2,0,0,2,0], mode="reflect">(x)'),
    (7, "y = Upsample<scales=[1.0,1.0,2.0,1.5]>(x)"),
    (9, 'y = Upsample<mode="linear">(x, up)'),
    (10, "y = Resize(x, up)"),
    (10, "y = Resize(x, mixed)"),
    (10, 'y = Resize<mode="linear">(x, mixed)'),
    (11, 'y = Resize<mode="cubic">(x, none, none, sizes)'),
    (11, 'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, none, mixed)'),
    (9, "y = Slice<starts=[1, -3], ends=[9, -1]>(x)"),
    (9, "y = Slice<starts=[1], ends=[3], axes=[3]>(x)"),
    (9, "y, i = TopK<k=2, axis=2>(x)"),
    (7, "a, y = Split<axis=1>(x)"),
    (11, "a, y = Split<axis=2, split=[2, 3]>(x)"),
    (18, "a, y = Split<axis=2, num_outputs=2>(x)"),
    (7, "a = Unsqueeze<axes=[0, 3]>(x) y = Squeeze<axes=[3]>(a)"),
    (7, "y = ReduceSum<axes=[1, 3], keepdims=0>(x)"),
    (13, "y = ReduceMean<axes=[-1]>(x)"),
    (17, "y = ReduceL2(x)"),
    (7, "y, mask = Dropout<ratio=0.3>(x)"),
    (7, "v = Abs(c) y = BatchNormalization<spatial=1>(x, c, c, c, v)"),
    (7, "y = BatchNormalization<spatial=0>(x, each, each, each, each)"),
    (9, "y = Scatter<axis=3>(x, places, news)"),
    (10, "y = RoiAlign<output_height=2, output_width=3>(x, rois, first)"),
    (16, "y = GridSample(x, grid)"),
    (16, 'y = GridSample<mode="bicubic">(x, grid)'),
    (17, "a = Unsqueeze(x, first) b = Transpose<perm=[1,2,3,4,0]>(a) y = DFT(b)"),
    (21, "y = GroupNormalization<num_groups=2>(x, c, c)"),
    (11, "y = LayerNormalization<axis=-1>(x, row, row)"),
    (14, "y = SimplifiedLayerNormalization<axis=-1, epsilon=0.01, stash_type=1>(x, row)"),
    (21, "y = Softmax<axis=1>(x)"),
    (21, "t = Transpose<perm=[1,0,2,3]>(x) s = Shape(t) y = Reshape<allowzero=1>(x, s)"),
    (21, "a = Gelu(x) b = Mish(a) y = HardSwish(b)"),
    (21, "s = Shape<start=1, end=3>(x) y = Cast<to=1>(s)"),
    (23, "y = RMSNormalization(x, row)"),
    (23, "y = Attention<is_causal=1>(x, x, x)"),
    (24, "y = Swish(x)"),
    (25, "a = Cast<to=11>(x) y = Cast<to=1>(a)"),
]
NEED_A_LATER_OPSET = {"GridSample": 16, "DFT": 17, "Attention": 14}


def case(body, opset):
    weights = {name: array for name, array in WEIGHTS.items() if f" {name}" in body or f"({name}" in body}
    model = parse(f"(float[N, 4, 5, 6] x) => (float y) {{ {body} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize(("opset", "body"), CASES)
def test_reading_and_writing_keep_the_results(opset, body, tmp_path):
    source = case(body, opset)
    want = stock(source, X)
    assert_same(ours(source, X), want)
    oldest = max([11] + [needed for text, needed in NEED_A_LATER_OPSET.items() if text in body])
    for target in {oldest, max(oldest, 13), 17, 21}:
        gf.load(source).save(tmp_path / "m.onnx", opset=target)
        written = onnx.load(tmp_path / "m.onnx")
        onnx.checker.check_model(written, full_check=True)
        assert [(entry.domain, entry.version) for entry in written.opset_import] == [("", target)]
        assert_same(stock(written, X), want)


def test_group_norm_of_opset_18_has_a_scale_per_group():
    groups = X.reshape(2, 2, -1)
    normal = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    want = (normal * WEIGHTS["g"][:, None] + WEIGHTS["g"][:, None]).reshape(X.shape)
    assert_same(ours(case("y = GroupNormalization<num_groups=2>(x, g, g)", 18), X), [want])


def test_an_old_softmax_on_the_last_axis_stays_one_node():
    model = case(
        "s = Shape(x) t = Concat<axis=0>(s, one) a = Reshape(x, t) b = Squeeze<axes=[4]>(a) y = Softmax<axis=3>(b)", 11
    )
    assert "Flatten" not in [node.op_type for node in gf.load(model).graph.graph]


def test_subgraphs_and_functions_are_upgraded():
    model = parse(
        """(float[2, 4, 5, 6] x, bool flag) => (float[2, 4, 5, 6] y) {
            y = If(flag) <
                then_branch = a () => (float[2, 4, 5, 6] p) { p = local.Outer<limit=0.01>(x) },
                else_branch = b () => (float[2, 4, 5, 6] q) {
                    t = local.Inner<top=0.02>(x) q = local.Inner<top=0.009>(t) }>
        }
        <domain: "local", opset_import: ["": 10, "local": 1]>
        Outer <limit> (x) => (y) { y = local.Inner<top: float = @limit>(x) }
        <domain: "local", opset_import: ["": 10]>
        Inner <top> (x) => (y) { t = Softmax(x) y = Clip<max: float = @top>(t) }""",
        10,
        ', "local": 1',
    )
    for flag in np.array(True), np.array(False):
        assert_same(ours(model, X, flag), stock(model, X, flag))


def test_every_node_that_an_opset_lacks_is_named(tmp_path):
    model = gf.load(case("[upper] a = Trilu(x) [wrap] y = GridSample(a, grid)", 21))
    with pytest.raises(gf.UnsupportedError, match="opset 13") as caught:
        model.save(tmp_path / "m.onnx", opset=13)
    assert [node[:2] for node in caught.value.nodes] == [("upper", "Trilu"), ("wrap", "GridSample")]
    assert not list(tmp_path.iterdir())


def test_layer_norm_for_an_old_opset_survives_a_large_mean(tmp_path):
    x = X + 300
    gf.load(case("y = LayerNormalization(x, row)", 21)).save(tmp_path / "m.onnx", opset=11)
    centred = x - x.mean(-1, keepdims=True, dtype=np.float64)
    want = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * WEIGHTS["row"]
    assert_same(stock(tmp_path / "m.onnx", x), [want.astype(np.float32)], 1e-4)


@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, "])
def test_ceil_mode_has_no_window_in_the_end_padding(op, tmp_path):
    for size, (kernel, stride, pad) in itertools.product(
        (5, 6), [(2, 2, 1), (1, 2, 0), (3, 3, 1), (2, 3, 1), (3, 2, 1)]
    ):
        pool = f"{op}kernel_shape=[{kernel}], strides=[{stride}], pads=[{pad}, {pad}], ceil_mode=1>"
        source, x = parse(f"(float[1, 2, {size}] x) => (float[1, 2, M] y) {{ y = {pool}(x) }}", 22), f32(1, 2, size)
        gf.load(source).save(tmp_path / "m.onnx")
        onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
        assert_same(stock(tmp_path / "m.onnx", x), stock(source, x))


def test_the_scan_of_opset_8_goes_through_its_batch():
    model = parse(
        """(float[3, 2] s, float[3, 4, 2] a, float[3, 4, 2] b) => (float[3, 2] last, float[3, 4, 2] each) {
            last, each = Scan<num_scan_inputs=2, directions=[0, 1], body = body (float[2] t, float[2] p, float[2] q)
            => (float[2] next, float[2] out) { m = Mul(t, p) next = Add(m, q) out = Mul(next, c) }>("", s, a, b) }""",
        opset=8,
        c=f32(2),
    )
    inputs = f32(3, 2), f32(3, 4, 2, seed=1), f32(3, 4, 2, seed=2)
    assert_same(ours(model, *inputs), stock(model, *inputs))
