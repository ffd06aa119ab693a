import os

import numpy as np
import onnx
import onnx.reference
import onnx_ir as ir
import pytest
from onnx_graphs import assert_same, dense, f32, ours, parse, saved, stock

import graphferry as gf
from graphferry.backends.onnxruntime import StockSession
from graphferry.writers import onnx as writer
from graphferry.writers import wire

X = f32(3, 4)


def test_nothing_tells_where_the_source_was_made(tmp_path):
    proto, secret = dense(), 'File "/home/someone/train.py", line 3'
    graph = proto.graph
    for item in proto, graph, *graph.node, *graph.input, *graph.output, *graph.initializer:
        item.doc_string = secret
        item.metadata_props.add(key="stack", value=secret)
    graph.name = "/home/someone/model"
    proto.metadata_props.add(key="description", value="trained on /home/someone/data.yaml")
    proto.metadata_props.add(key="names", value="{0: 'cat', 1: 'and/or'}")
    gf.load(proto).save(tmp_path / "m.onnx")
    assert b"someone" not in (tmp_path / "m.onnx").read_bytes()
    assert [entry.key for entry in onnx.load(tmp_path / "m.onnx").metadata_props] == ["names"]


@pytest.mark.parametrize("side_file", [False, True])
def test_a_lean_session_runs_the_files_own_weights(tmp_path, side_file):
    graph = "(float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) s = Add(h, b) y = MatMul(s, v) }"
    proto, path, x = parse(graph, w=f32(64, 64), b=f32(64), v=f32(64, 64, seed=1)), tmp_path / "m.onnx", f32(3, 64)
    want = stock(proto, x)
    onnx.save(proto, path, save_as_external_data=side_file)
    assert_same([StockSession(str(path), lean=True).run({"x": x})["y"]], want)
    if not side_file:
        model, weights = wire.weights_apart(path)
        assert len(model) < 1000 and [name for name, _ in weights.values()] == ["w", "v"]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(gf.BackendError, match="cannot load"):
        StockSession(str(path), lean=True)


def test_node_names_are_unique_and_the_model_is_unchanged(tmp_path):
    model = gf.load(parse("(float[3, 4] x) => (float[3, 4] y) { [n] a = Sin(x) [n] b = Gelu(a) [n] y = Cos(b) }"))
    before = str(model.graph)
    model.save(tmp_path / "m.onnx", opset=13)
    names = [node.name for node in onnx.load(tmp_path / "m.onnx").graph.node]
    assert len(set(names)) == len(names) > 3
    assert str(model.graph) == before


def test_an_input_as_an_output_and_one_value_as_two(tmp_path):
    proto = parse("(float[3, 4] x) => (float[3, 4] z, float[3, 4] x, float[3, 4] a) { z = Neg(x) a = Identity(z) }")
    gf.load(proto).save(tmp_path / "m.onnx")
    assert [output.name for output in onnx.load(tmp_path / "m.onnx").graph.output] == ["z", "x", "a"]
    assert_same(stock(tmp_path / "m.onnx", X), [-X, X, -X])


def test_streamed_weights_are_what_protobuf_would_write(tmp_path):
    weights = {"turned": f32(70, 33).T, "halves": f32(2100).astype(np.float16), "large": f32(600_000), "small": f32(3)}
    weights["nibbles"] = (np.arange(9001) % 16 - 8).astype(ir.DataType.INT4.numpy())
    values = [ir.val(name, const_value=ir.tensor(array, name=name)) for name, array in weights.items()]
    graph = ir.Graph([], [], nodes=[], initializers=values, opset_imports={"": 21}, name="main")
    writer.write(ir.Model(graph, ir_version=10), path := tmp_path / "m.onnx")
    onnx.checker.check_model(proto := onnx.load(path))
    assert proto.ByteSize() == path.stat().st_size
    read = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    assert read.keys() == weights.keys()
    assert all(read[name].dtype == w.dtype and np.array_equal(read[name], w) for name, w in weights.items())


def test_large_weights_go_to_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 1000)
    gf.load(dense()).save(tmp_path / "m.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "m.onnx.data"]
    assert_same(stock(tmp_path / "m.onnx", X), stock(dense(), X))
    assert_same(ours(tmp_path / "m.onnx", X), stock(dense(), X))


def test_no_source_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 1000)
    source = saved(dense(), tmp_path / "m.onnx", save_as_external_data=True, location="out.onnx.data")
    (tmp_path / "soft.onnx").symlink_to(source)
    os.link(source, tmp_path / "hard.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.chdir(tmp_path)
    model = gf.load("m.onnx")
    monkeypatch.chdir(tmp_path.parent)
    for name in "m.onnx", "soft.onnx", "hard.onnx", "out.onnx":
        with pytest.raises(gf.InputError, match="source file"):
            model.save(tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_failed_write_leaves_the_old_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 1000)
    gf.load(dense()).save(tmp_path / "m.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(gf.Error, match="No space left"):
        gf.load(dense(seed=1)).save(tmp_path / "m.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.txt", {}, r"\.onnx"),
        ("no/m.onnx", {}, "no folder"),
        ("m.onnx", {"opset": 9}, "opset 9"),
        ("m.onnx", {"opset": 99}, "opset 99"),
        ("m.onnx", {"precision": "tf32"}, "fp32 or fp16"),
    ],
)
def test_bad_options(tmp_path, name, options, message):
    with pytest.raises(gf.InputError, match=message):
        gf.load(dense()).save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_fp16_halves_the_weights_and_keeps_the_interface(tmp_path):
    gf.load(dense()).save(tmp_path / "m.ONNX", precision="fp16")
    assert (tmp_path / "m.ONNX").stat().st_size < 0.55 * dense().ByteSize()
    assert_same(stock(tmp_path / "m.ONNX", X), stock(dense(), X), 5e-3)


def test_fp16_keeps_what_overflows_on_the_example(tmp_path):
    proto = parse("(float[3, 4] x) => (float[3, 4] y) { h = MatMul(x, w) y = Abs(h) }", w=f32(4, 4) * 100)
    gf.load(proto, example=(X * 1000,)).save(tmp_path / "m.onnx", precision="fp16")
    (got,) = onnx.reference.ReferenceEvaluator(str(tmp_path / "m.onnx")).run(None, {"x": X * 1000})
    assert np.abs(got).max() > 65504
    assert_same([got], stock(proto, X * 1000), 5e-3)
