import os

import numpy as np
import onnx
import pytest
from onnx_graphs import assert_same, dense, f32, ours, parse, saved, stock

import graphferry as gf

X = f32(3, 4)


def with_side_file(folder, location="weights.bin"):
    path = saved(dense(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_the_interface_is_the_sources():
    model = gf.load(parse("(uint8[N, 2] b, float[3] a) => (float[3] z, uint8[N, 2] c) { z = Neg(a) c = Identity(b) }"))
    assert [(s.name, s.dtype, s.shape) for s in model.inputs] == [("b", np.uint8, ("N", 2)), ("a", np.float32, (3,))]
    assert [(s.name, s.dtype, s.shape) for s in model.outputs] == [("z", np.float32, (3,)), ("c", np.uint8, ("N", 2))]


def test_the_callers_proto_is_left_alone():
    proto = parse("(float[3, 4] x) => (float[3, 4] y) { y = Softmax<axis=0>(x) }", 9)
    before = proto.SerializeToString()
    gf.load(proto)
    assert proto.SerializeToString() == before


def test_weights_listed_as_inputs_are_constants():
    proto = parse("(float[3, 4] x, float[4] w) => (float[3, 4] y) { y = Add(x, w) }", 7, w=f32(4))
    proto.ir_version = 3
    assert [spec.name for spec in gf.load(proto).inputs] == ["x"]
    assert_same(ours(proto, X), [X + f32(4)])


def test_stale_shapes_are_not_believed():
    proto = parse(
        "(float[N, 4] x) => (int64[2] s, float[1, 4] y) <float[1, 4] h> { h = Neg(x) y = Abs(h) s = Shape(y) }"
    )
    assert_same(ours(proto, X), [np.int64([3, 4]), np.abs(X)])


def test_unsorted_nodes_constant_outputs_and_sparse_weights():
    proto = parse(
        "(float[3, 4] x) => (float[3, 4] y, float c) { y = Neg(h) h = Add(x, w) c = Constant<value_float=2.5>() }"
    )
    values, places = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([2]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4]))
    assert_same(ours(proto, X), [-(X + np.float32([0, 0, 5, 0])), np.float32(2.5)])


def test_other_domains_pass_through(tmp_path):
    proto = parse(
        """(float[N, 4] x) => (float[N, 4] y) {
            h = com.microsoft.FastGelu(x) s = ai.onnx.ml.Scaler<scale=[2.0], offset=[1.0]>(h) y = Softmax(s) }""",
        12,
        ', "com.microsoft": 1, "ai.onnx.ml": 1',
    )
    assert_same(ours(proto, X), stock(proto, X))
    gf.load(proto).save(tmp_path / "m.onnx")
    assert_same(stock(tmp_path / "m.onnx", X), stock(proto, X))


def test_graphferrys_own_composites_are_read():
    graph = "(float[1, 3, 4] x) => (float[1, 3, 1] y) {{ y = graphferry.AdaptiveMaxPool<{}=[1]>(x) }}"
    assert_same(ours(parse(graph.format("output_size"), 21, ', "graphferry": 1'), X[None]), [X.max(1)[None, :, None]])
    with pytest.raises(gf.UnsupportedError, match="size"):
        gf.load(parse(graph.format("size"), 21, ', "graphferry": 1'))


def test_a_classifiers_maps_come_back():
    graph = "(float[N, 4] x) => (seq(map(int64, float)) y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2,3,4]>(x) }"
    proto = parse(graph, 15, ', "ai.onnx.ml": 1')
    assert ours(proto, X) == stock(proto, X)


def test_unknown_ops_are_all_listed():
    proto = parse(
        """(float[4] x, bool flag) => (float[4] y) {
            [first] a = acme.Fancy(x) [second] b = Nonesuch(a) [third] c = Transpose<order=[0]>(b) [late] d = Expm1(c)
            y = If(flag) <then_branch = t () => (float[4] p) { [inner] p = acme.Fancy(d) },
                          else_branch = e () => (float[4] q) { q = Neg(d) }> }""",
        13,
        ', "acme": 1',
    )
    with pytest.raises(gf.UnsupportedError) as caught:
        gf.load(proto)
    assert [name for name, _, _ in caught.value.nodes] == ["first", "second", "third", "late", "inner"]
    assert "first (acme.Fancy)" in str(caught.value)


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (parse("(float[4] x) => (float[4] y) { y = Add(x, x) }", 6), "opset 6"),
        (parse("(float[4] x) => (float[4] y) { y = Neg(x) }", 99), "opset 99"),
        (parse("(float[4] x) => (float[4] y) { y = Add(x, lost) }"), "nothing produces 'lost'"),
        (parse("(float[4] x) => (float[4] y) { a = Neg(y) y = Neg(a) }"), "cycle"),
        (
            parse('(float x) => (float y) { y = f.F(x) } <domain: "f"> F (x) => (y) { y = f.F(x) }', 21, ', "f": 1'),
            "cycle",
        ),
    ],
)
def test_invalid_models(proto, message):
    with pytest.raises(gf.ModelError, match=message):
        gf.load(proto)


def test_side_files_are_mapped_not_copied(tmp_path):
    model = gf.load(with_side_file(tmp_path))
    assert model.sources == [tmp_path / "m.onnx", tmp_path / "weights.bin"]
    (weight,) = model.graph.graph.initializers.values()
    assert not weight.const_value.numpy().flags.writeable
    assert_same(ours(tmp_path / "m.onnx", X), stock(dense(), X))


@pytest.mark.parametrize("location", ["../weights.bin", "..\\weights.bin", "{outside}", "link.bin"])
def test_side_files_stay_inside_the_folder(tmp_path, location):
    path = with_side_file(tmp_path / "model", location.format(outside=tmp_path / "weights.bin"))
    (tmp_path / "model/weights.bin").rename(tmp_path / "weights.bin")
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(gf.ModelError, match="outside its own folder"):
        gf.load(path)


def test_a_hugging_face_cache_loads(tmp_path):
    with_side_file(tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots/abc/onnx").mkdir(parents=True)
    for name, blob in ("m.onnx", "01"), ("weights.bin", "02"):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_same(ours(snapshot / "m.onnx", X), stock(dense(), X))


def test_a_side_file_that_is_short_missing_or_a_pointer(tmp_path):
    path = with_side_file(tmp_path)
    with pytest.raises(gf.ModelError, match="by its path"):
        gf.load(onnx.load(path, load_external_data=False))
    os.truncate(tmp_path / "weights.bin", 1000)
    with pytest.raises(gf.ModelError, match="cut off, or is another model's weights"):
        gf.load(path)
    (tmp_path / "weights.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 32000\n")
    with pytest.raises(gf.ModelError, match="Git LFS pointer"):
        gf.load(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(gf.ModelError, match="missing"):
        gf.load(path)


@pytest.mark.parametrize("name", ["my models/模型 1.onnx", "MODEL.ONNX", "model.json", "model.pdmodel", "model"])
def test_the_name_does_not_matter(tmp_path, name):
    assert_same(ours(saved(dense(), tmp_path / name), X), stock(dense(), X))


def test_a_folder_with_one_model(tmp_path):
    saved(dense(), tmp_path / "a.ONNX")
    (tmp_path / "._a.ONNX").write_bytes(b"\0\5\26\7")
    assert_same(ours(tmp_path, X), stock(dense(), X))
    saved(dense(), tmp_path / "b.onnx")
    with pytest.raises(gf.ModelError, match=r"several models.*a\.ONNX, b\.onnx"):
        gf.load(tmp_path)


def test_damage_anywhere_is_an_error_of_ours(tmp_path):
    graph = """(float[N, 2, 4, 4] x) => (float[N, 8] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) k = Constant<value=int64[2] {0, -1}>()
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) r = Reshape(p, k) s = Softmax(r) y = Clip<min=0.1>(s) }"""
    clean, random = parse(graph, 10, w=f32(2, 2, 3, 3)).SerializeToString(), np.random.default_rng(0)
    failures = 0
    for place in range(len(clean)):
        for data in clean[:place], clean[:place] + random.bytes(1) + clean[place + 1 :]:
            (tmp_path / "m.onnx").write_bytes(data)
            try:
                gf.load(tmp_path / "m.onnx").save(tmp_path / "out.onnx")
            except gf.Error:
                failures += 1
    assert failures > len(clean)
