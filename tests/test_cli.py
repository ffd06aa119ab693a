import gc
import gzip
import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_graphs import assert_same, dense, f32, parse, saved, stock

from graphferry import passes
from graphferry.backends import onnxruntime
from graphferry.cli import main

X = f32(3, 4)
DIGITS = Path(__file__).parent.parent / "examples/digits"
CPU = "--backend onnxruntime --threads 1"


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in a folder that holds m.onnx and in.npz. One that fails must change no file."""
    monkeypatch.chdir(tmp_path)
    saved(dense(), tmp_path / "m.onnx")
    np.savez("in.npz", x=X)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    def run(line, code=0):
        before = contents()
        status = main(line.split())
        out, err = capfd.readouterr()
        assert status == code, out + err
        assert code == 0 or contents() == before
        if code == 1:
            assert not out and err.startswith("graphferry: error: ") and "Traceback" not in err
            return err
        return json.loads(out) if "--json" in line else out

    return run


def test_run(cli):
    assert cli(f"run m.onnx --input in.npz --output out --json {CPU}")["outputs"] == {"y": "float32[3, 2000]"}
    assert_same([np.load("out")["y"]], stock(dense(), X))


def test_run_keeps_any_output_name_and_the_order(cli):
    proto = parse('(float[3, 4] x) => (float[3, 4] file, float[3, 4] "a/b:0") { file = Neg(x) "a/b:0" = Abs(x) }')
    saved(proto, Path("m.onnx"))
    cli(f"run m.onnx --input in.npz --output out.npz {CPU}")
    assert list(np.load("out.npz")) == ["file", "a/b:0"]


def test_convert_says_what_it_checked(cli):
    text = cli("convert m.onnx out.onnx --opset 13 --shape x=3x4")
    assert "out.onnx in stock ONNX Runtime" in text and "float32[3, 4] (generated)" in text and "passed" in text
    assert ".graphferry" not in text
    assert onnx.load("out.onnx").opset_import[0].version == 13
    report = cli("convert m.onnx half.onnx --precision fp16 --input in.npz --json")
    assert report["written"] == ["half.onnx"] and not report["check"]["generated_inputs"]
    assert 0 < report["check"]["outputs"]["y"]["error"] < report["check"]["tolerance"] == 2e-2


def test_convert_writes_nothing_if_the_numbers_differ(cli, monkeypatch):
    monkeypatch.setattr(passes, "optimize", lambda model: setattr(model.graph[-1], "op_type", "Sigmoid"))
    assert "failed" in cli("convert m.onnx out.onnx", code=3)


def test_convert_says_when_it_could_not_run_the_model(cli):
    saved(parse("(float[N] x) => (float[7, 11] y) { y = Reshape(x, s) }", s=np.int64([7, 11])), Path("m.onnx"))
    assert "--input" in cli("convert m.onnx out.onnx --json")["not_checked"]
    assert_same(stock("out.onnx", f32(77)), [f32(77).reshape(7, 11)])


def test_an_engine_file(cli):
    assert cli(f"convert m.onnx m.gfe --json {CPU}")["check"]["status"] == "passed"
    cli("run m.gfe --input in.npz --output out.npz")
    assert_same([np.load("out.npz")["y"]], stock(dense(), X))
    assert cli("bench m.gfe --runs 3 --json")["runs"] == 3
    cli("verify m.onnx m.gfe")
    cli("verify m.gfe --input in.npz --expected out.npz")
    assert "source model" in cli("verify m.gfe", code=1)
    assert "built for onnxruntime" in cli("bench m.gfe --backend cuda", code=1)


def test_verify_exit_codes(cli):
    np.savez("wrong.npz", y=f32(3, 2000))
    assert cli(f"verify m.onnx --json {CPU}")["status"] == "passed"
    assert cli(f"verify m.onnx --input in.npz --expected wrong.npz --json {CPU}", code=3)["status"] == "failed"
    np.savez("in.npz", x=X * 0)
    assert "inconclusive" in cli(f"verify m.onnx --input in.npz {CPU}", code=4)


def test_ops(cli):
    report = cli("ops --json")
    assert "conv2d" in report["paddle"] and "Conv" in report["cuda"]
    assert "conv2d" in cli("ops")


def archive(name):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        file.writestr(name, b"content")
    return buffer.getvalue()


FOREIGN = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12345\n",
    "HTML": b"\xef\xbb\xbf\r\n<!DOCTYPE html><html><body>Sign in</body></html>",
    "is a pickle, such as a training checkpoint": pickle.dumps({"conv.weight": X}),
    "PyTorch training checkpoint": archive("weights/data.pkl"),
    "safetensors": b'\x40\0\0\0\0\0\0\0{"w":{"dtype":"F32"}}',
    "unpack it": gzip.compress(b"model"),
    "empty": b"",
}


@pytest.mark.parametrize("name", ["bad.onnx", "bad.pdmodel", "bad.pdparams"])
@pytest.mark.parametrize("cause", FOREIGN)
def test_a_foreign_file(cli, cause, name):
    Path(name).write_bytes(FOREIGN[cause])
    assert cause in cli(f"convert {name} out.onnx", code=1)


@pytest.mark.parametrize(
    "command", ["convert {} o.onnx", "run {} --input in.npz --output o.npz", "verify {}", "bench {}"]
)
def test_a_missing_cut_off_or_unknown_file(cli, command):
    assert "does not exist" in cli(command.format("lost.onnx"), code=1)
    Path("cut.onnx").write_bytes(Path("m.onnx").read_bytes()[:9000])
    assert "cut off" in cli(command.format("cut.onnx"), code=1)
    Path("notes.onnx").write_text("Some notes.")
    assert "not a Paddle or ONNX model" in cli(command.format("notes.onnx"), code=1)
    Path("folder").mkdir()
    assert "holds no" in cli(command.format("folder"), code=1)


def test_another_models_weights(cli, test_data):
    shutil.copy(DIGITS / "inference.json", "inference.json")
    shutil.copy(test_data / "models/paddle/mtcnn_rnet/inference.pdiparams", "inference.pdiparams")
    assert "doesn't fit the graph" in cli("convert inference.json out.onnx", code=1)


def test_a_paddle_model_under_an_awkward_name(cli):
    (folder := Path("数字 模型")).mkdir()
    text = json.dumps(json.loads((DIGITS / "inference.json").read_text()), indent=2).replace("\n", "\r\n")
    (folder / "NET.JSON").write_bytes(text.encode("utf-8-sig"))
    shutil.copy(DIGITS / "inference.pdiparams", folder / "NET.PDIPARAMS")
    recorded = ["--input", str(DIGITS / "inputs.npz"), "--expected", str(DIGITS / "expected.npz")]
    assert main(["convert", str(folder), str(folder / "数 字.ONNX")]) == 0
    assert main(["verify", str(folder / "NET.JSON"), str(folder / "数 字.ONNX"), *recorded]) == 0


def test_unsupported_ops_are_listed_as_plain_text(cli):
    proto = parse("(float[4] x) => (float[4] y) { [one] a = Foo(x) y = Bar(a) }")
    proto.graph.node[1].name = "two\x1b[2J"
    saved(proto, Path("m.onnx"))
    message = cli("convert m.onnx out.onnx", code=1)
    assert "one (Foo)" in message and r"two\x1b[2J (Bar)" in message


@pytest.mark.parametrize(
    "command", ["run m.onnx --output out.npz", "convert m.onnx out.onnx", "verify m.onnx", "bench m.onnx"]
)
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"z": X}, "'z'"),
        ({"x": X.T}, "[4, 3]"),
        ({"x": X.astype(int)}, "int64"),
        ({"x": np.array([{}])}, "plain arrays"),
    ],
)
def test_wrong_inputs(cli, command, arrays, message):
    np.savez("in.npz", **arrays)
    assert message in cli(f"{command} --input in.npz", code=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx --output out.npz", "give --input"),
        ("run m.onnx --input lost.npz --output out.npz", "No such file"),
        ("run m.onnx --input m.onnx --output out.npz", "not an .npz file"),
        ("run m.onnx --input in.npz --output m.onnx", "source file"),
        ("run m.onnx --input in.npz --output in.npz", "source file"),
        ("run m.onnx --input in.npz --output out.npz --backend abacus", "abacus"),
        ("convert m.onnx m.onnx", "source file"),
        ("convert . m.onnx", "source file"),
        ("convert m.onnx out.txt", ".onnx, .mnn, .plan or .gfe"),
        ("convert m.onnx no/out.onnx", "no folder"),
        ("convert m.onnx out.onnx --shape 1x4", "NAME=DIMS"),
        ("convert m.onnx out.onnx --shape x=1x5", "doesn't fit"),
        ("convert m.onnx out.onnx --opset 7", "opset 7"),
        ("convert in.npz out.onnx", ".npz file of arrays"),
        (f"bench m.onnx --profile {CPU}", "cuda"),
    ],
)
def test_mistakes(cli, line, message):
    assert message in cli(line, code=1)


def test_help_loads_no_heavy_module():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "graphferry", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and "convert" in result.stdout
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "graphferry.cli" in loaded and not loaded & {"numpy", "onnx", "onnx_ir", "onnxruntime", "triton"}


@pytest.mark.parametrize("target", ["out.onnx", "out.mnn", "out.gfe"])
def test_a_large_model_is_checked_from_its_files(cli, target, monkeypatch):
    monkeypatch.setattr("graphferry.runs._LEAN_FROM_BYTES", 0)
    graph = "(float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) [act] y = Tanh(h) }"
    saved(parse(graph, w=f32(64, 64) / 8), Path("large.onnx"))
    assert "passed" in cli(f"convert large.onnx {target} {CPU}")

    def wrong(model):
        model.graph[-1].op_type = "Sigmoid"

    monkeypatch.setattr(passes, "optimize", wrong)
    assert "failed" in cli(f"convert large.onnx {target} {CPU}", 3)


def test_a_model_of_many_nodes_is_checked_without_its_graph_and_random_outputs_stay_known(cli, monkeypatch):
    monkeypatch.setattr("graphferry.runs._NODE_BYTES", 10**9)
    nodes = "a = Identity(x) y = Tanh(a) z = RandomNormalLike(x)"  # ONNX Runtime seeds a node by its place.
    saved(parse(f"(float[N, 64] x) => (float[N, 64] y, float[N, 64] z) {{ {nodes} }}"), Path("noisy.onnx"))
    held, opened = [], onnxruntime.open_session

    def counting(*arguments, **options):
        held.extend(x for x in gc.get_objects() if type(x) is ir.Node and x.op_type == "RandomNormalLike")
        return opened(*arguments, **options)

    monkeypatch.setattr(onnxruntime, "open_session", counting)
    outputs = cli(f"convert noisy.onnx out.onnx {CPU} --json")["check"]["outputs"]
    assert outputs["y"]["status"] == "passed" and outputs["z"]["reason"] == "it depends on a random op"
    assert not held


@pytest.mark.parametrize("source", ["long.onnx", "long.mnn"])
def test_convert_checks_a_very_long_model_in_pieces_and_verify_loads_it_whole(cli, source, monkeypatch):
    graph = "(float[N, 64] x) => (float[N, 64] y) { a = Sin(x) b = Tanh(a) c = Add(b, x) y = Cos(c) }"
    saved(parse(graph), Path("long.onnx"))
    cli("convert long.onnx long.mnn --no-check")
    monkeypatch.setattr("graphferry.runs._NODE_BYTES", 10**9)
    monkeypatch.setattr("graphferry.backends.pieces._MOST_WHOLE_NODES", 3)
    monkeypatch.setattr("graphferry.backends.pieces._PIECE_NODES", 2)
    check = cli(f"convert {source} out.onnx --json")["check"]
    assert check["status"] == "passed" and check["subject"].endswith("in 2 pieces")
    assert "pieces" not in cli(f"verify {source} out.onnx --no-framework")
    monkeypatch.setattr(passes, "optimize", lambda model: setattr(model.graph[1], "op_type", "Sigmoid"))
    assert "failed" in cli(f"convert {source} out.onnx", 3)


def test_a_command_loads_sympy_only_once_it_is_used(tmp_path):
    script = """
import sys
from graphferry.cli import main
assert main(["convert", *sys.argv[1:]]) == 0 and "sympy" not in sys.modules
import onnx_ir
assert (onnx_ir.SymbolicDim("max(n, 3) + floor(n / 2)") * 2).evaluate({"n": 5}) == 14
assert sys.modules["sympy"].__file__
"""
    subprocess.run([sys.executable, "-c", script, DIGITS, tmp_path / "out.onnx"], check=True)
