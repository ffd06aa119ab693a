"""Files as users have them, and what is said of those that can't be read."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle.recording import differences
from paddle_files import Pir, header, perceptron

import graphferry as gf
from graphferry.readers import paddle
from graphferry.readers.paddle.schema import ProgramDesc

DIGITS = Path(__file__).parents[2] / "examples" / "digits"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def copy(source, target):
    return Path(shutil.copytree(source, target, copy_function=shutil.copyfile))


@pytest.fixture
def digits(tmp_path):
    return copy(DIGITS, tmp_path / "数字 [v1.0] model")


@pytest.fixture
def rnet(tmp_path, test_data):
    return copy(test_data / "models" / "paddle" / "mtcnn_rnet", tmp_path / "rnet")


@pytest.fixture
def pnet(tmp_path, test_data):
    return copy(test_data / "models" / "paddle" / "mtcnn_pnet_split", tmp_path / "pnet")


def assert_matches(source, folder):
    engine = gf.compile(source, backend="onnxruntime")
    assert differences(folder, lambda inputs: engine.run(inputs).values(), 1e-4) == []


@pytest.mark.parametrize("name", ["", "inference", "inference.json", "inference.pdiparams"])
def test_folder_prefix_or_either_file_names_the_model(name, digits):
    assert paddle.locate(digits / name).paths == [digits / "inference.json", digits / "inference.pdiparams"]
    assert_matches(digits / name, digits)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_edited_json_and_upper_case_suffixes(encoding, digits):
    text = json.dumps(json.loads((digits / "inference.json").read_bytes()), indent=2)
    (digits / "inference.json").unlink()
    (digits / "Net.v2.JSON").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    (digits / "inference.pdiparams").rename(digits / "net.V2.PDIPARAMS")
    (digits / "config.json").write_text('{"Global": {}}')
    (digits / "._Net.v2.pdmodel").write_bytes(b"\0\5\26\7")
    for source in (digits, digits / "Net.v2", digits / "Net.v2.JSON"):
        assert_matches(source, digits)


@pytest.mark.parametrize("names", [("__model__", "__params__"), ("model", "params"), ("a.PDMODEL", "a.pdiparams")])
def test_combined_layouts(names, rnet):
    for old, new in zip(("inference.pdmodel", "inference.pdiparams"), names, strict=True):
        (rnet / old).rename(rnet / new)
    for source in (rnet, rnet / names[0]):
        assert_matches(source, rnet)


def test_split_layout_lists_and_needs_every_file(pnet):
    assert len(paddle.locate(pnet).paths) == 16
    (pnet / "conv2.w_0").unlink()
    with pytest.raises(gf.ModelError, match=r"weight 'conv2\.w_0' is missing"):
        gf.load(pnet)


def test_weight_name_cannot_leave_the_folder(pnet):
    program = ProgramDesc.FromString((pnet / "__model__").read_bytes())
    next(v for v in program.blocks[0].vars if v.name == "conv1.b_0").name = "../outside"
    (pnet / "__model__").write_bytes(program.SerializeToString())
    (pnet / "conv1.b_0").rename(pnet.parent / "outside")
    with pytest.raises(gf.ModelError, match="outside' is missing"):
        gf.load(pnet)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-9], r"cut off: it ends inside tensor 'linear_0\.w_0'"),
        (lambda data: data[:5], r"cut off: it ends inside tensor 'batch_norm2d_0\.b_0'"),
        (lambda data: data + data, "bytes follow the last tensor"),
        (lambda data: header([17]) + bytes(68), r"'batch_norm2d_0\.b_0' should be float32\[16\], but is float32\[17\]"),
        (lambda data: header([16]) + bytes(64), r"ends before tensor 'batch_norm2d_0\.w_0'"),
        (lambda data: b"", "is empty"),
        (lambda data: LFS, "Git LFS pointer"),
        (lambda data: b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        (lambda data: pickle.dumps({"w": [1.0] * 9}), "training checkpoint"),
        (lambda data: b"\xff" * 99, "not a Paddle weights file"),
    ],
)
def test_wrong_weights_are_explained(change, message, digits):
    path = digits / "inference.pdiparams"
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(gf.ModelError, match=message):
        gf.load(digits)


@pytest.mark.parametrize("model", ["digits", "rnet"])
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda data: data[:-300], "cut off"), (lambda data: LFS, "Git LFS"), (lambda data: b"", "empty")],
)
def test_wrong_graph_is_explained(model, change, message, request):
    folder = request.getfixturevalue(model)
    path = paddle.locate(folder).graph
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(gf.ModelError, match=message):
        gf.load(folder)


def test_missing_half_of_a_model_is_named(digits):
    (digits / "inference.pdiparams").rename(digits / "other.bin")
    with pytest.raises(gf.ModelError, match=r"inference\.pdiparams should lie beside it"):
        gf.load(digits)
    (digits / "other.bin").rename(digits / "inference.pdiparams")
    (digits / "inference.json").unlink()
    for source in (digits, digits / "inference.pdiparams"):
        with pytest.raises(gf.ModelError, match="only weights"):
            gf.load(source)


def test_folder_of_a_checkpoint_is_explained(tmp_path):
    (tmp_path / "best.pdparams").write_bytes(pickle.dumps({}))
    for source in (tmp_path, tmp_path / "best", tmp_path / "best.pdparams"):
        with pytest.raises(gf.ModelError, match="training checkpoint"):
            gf.load(source)


def test_folder_of_two_models_is_refused(digits):
    shutil.copy(digits / "inference.json", digits / "second.json")
    with pytest.raises(gf.ModelError, match=r"inference\.json, second\.json"):
        gf.load(digits)


def test_other_files_are_not_claimed(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert [paddle.locate(tmp_path / name) for name in ("", "config.json", "absent")] == [None] * 3


def test_all_unsupported_ops_are_listed_at_once(tmp_path):
    program = Pir()
    x = program.op("svd", program.op("data", name="x"), struct_name="/Head/")
    x = program.op("mystery\x1b[2J", program.op("relu", x))
    x = program.op("dropout", program.op("data", name="y"), is_test=False)
    with pytest.raises(gf.UnsupportedError) as caught:
        gf.load(program.save(tmp_path, x - 2, x))
    assert [node[:2] for node in caught.value.nodes] == [
        ("Head/svd.2", "svd"),
        ("mystery\x1b[2J.4", "mystery\x1b[2J"),
        ("dropout.6", "dropout"),
    ]
    assert "training mode" in str(caught.value) and "\x1b" not in str(caught.value)


def test_input_as_output_and_one_value_twice(tmp_path):
    program = Pir()
    x = program.op("data", name="x")
    y = program.op("relu", x)
    results = gf.compile(program.save(tmp_path, y, x, y), backend="onnxruntime")(np.float32([-1, 2]))
    assert [result.tolist() for result in results] == [[0, 2], [-1, 2], [0, 2]]


def test_builtin_slice_picks_from_a_list(tmp_path):
    program = Pir()
    x = program.op("data", name="x")
    y = program.op("0.slice", program.op("0.combine", x, program.op("relu", x)), index=1)
    assert gf.compile(program.save(tmp_path, y), backend="onnxruntime")(np.float32([-1, 2])).tolist() == [0, 2]


@pytest.mark.parametrize("number", [float, np.float64])
def test_attributes_in_either_float_type(number, tmp_path):
    program = Pir()
    x = program.op("scale", program.op("data", dims=(1, 2), name="x"), scale=number(3), bias=number(1), dims=(1, 2))
    y = program.op("layer_norm", x, 0, 0, epsilon=number(16), begin_norm_axis=1, dims=(1, 2))
    scaled, normalized = gf.compile(program.save(tmp_path, x, y), backend="onnxruntime")(np.float32([[-1, 1]]))
    assert scaled.tolist() == [[-2, 4]]
    np.testing.assert_allclose(normalized, [[-0.6, 0.6]], 1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_checked_conversion_holds_one_copy_of_the_weights(tmp_path):
    code = "import sys; from graphferry.cli import main; main(sys.argv[1:]); print(open('/proc/self/status').read())"
    command = [sys.executable, "-c", code, "convert", perceptron(tmp_path, 72, 1024), tmp_path / "m.onnx"]
    printed = subprocess.check_output(command, text=True)
    assert re.search(r"result +passed", printed)
    assert int(re.search(r"VmHWM:\s+(\d+) kB", printed)[1]) * 1024 < 1.5 * 72 * 4 * 1024**2 + 200e6


@pytest.mark.parametrize("kind", [None, [], {}, {"#": 3}])
def test_a_result_without_a_type_is_damage(kind, tmp_path):
    program = Pir()
    y = program.op("tanh", program.op("data", name="x"))
    program.ops[-1]["O"][0]["TT"] = kind
    with pytest.raises(gf.Error, match="damaged"):
        gf.load(program.save(tmp_path, y))
