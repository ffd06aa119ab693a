"""What the commands show beyond a result: the first wrong node, a model's contents, pages, and inputs from images."""

# ruff: noqa: F811

import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_graphs import assert_same, f32, parse, saved, stock
from op_cases_base import Case, N, f
from PIL import Image
from test_cli import CPU, DIGITS, cli  # noqa: F401

import graphferry as gf
from graphferry import passes
from graphferry.backends.cuda.ops.registry import OPS
from graphferry.readers.paddle.converters import CONVERTERS

ONE_THREAD = {"backend": "onnxruntime", "threads": 1}


def chain(second=0, side=0):
    graph = """(float[N, 8] x) => (float[N, 8] y) {
        [aside] s = Mul(x, side) [erased] z = Sub(s, s)
        [first] a = MatMul(x, w1) [bend] b = Tanh(a) [second] c = MatMul(b, w2)
        [wave] d = Sin(c) [last] y = Add(d, z) }"""
    return parse(graph, w1=f32(8, 8), w2=f32(8, 8, seed=1 + second), side=f32(8, seed=side))


def test_two_files_part_at_the_node_whose_error_reaches_the_output():
    report = gf.verify(chain(), chain(second=1, side=1), **ONE_THREAD)
    assert (report.status, report.diverges.node, report.diverges.op) == ("failed", "second", "MatMul")
    assert [layer.node for layer in report.layers if layer.status == "failed"] == ["aside", "second", "wave", "last"]
    assert gf.verify(chain(), chain(), **ONE_THREAD).diverges is None


def test_a_wrong_kernel_is_named_and_saved(cli, interpreter, monkeypatch):
    saved(chain(), Path("m.onnx"))
    monkeypatch.setitem(OPS, "Sin", OPS["Cos"])
    assert "at node wave (Sin)" in cli("verify m.onnx --backend cuda", code=3)
    assert not gf.verify("m.onnx", backend="cuda", save_node="small")
    assert [node.op_type for node in onnx.load("small/model.onnx").graph.node] == ["Sin"]
    again = "verify small --input small/inputs.npz --expected small/expected.npz"
    cli(f"{again} {CPU}")
    cli(f"{again} --backend cuda", code=3)
    assert "exists" in cli("verify m.onnx --save-node small", code=1)


def test_a_fault_that_needs_two_nodes_together(monkeypatch):
    def wrongly_fused(model):
        for node in model.graph:
            if node.op_type == "Tanh" and not node.inputs[0].is_graph_output():
                node.op_type = "Sigmoid"

    monkeypatch.setattr(passes, "optimize", wrongly_fused)
    assert gf.verify(chain(), **ONE_THREAD).diverges.node == "bend"


def test_no_node_is_blamed_for_a_wrong_record():
    report = gf.verify(chain(), example=f32(3, 8), expected=f32(3, 8), **ONE_THREAD)
    assert report.status == "failed" and report.diverges is None and "no node can be named" in str(report)


@pytest.fixture
def paddle(monkeypatch):
    if "GRAPHFERRY_PADDLE3_PYTHON" not in os.environ:
        pytest.skip("set GRAPHFERRY_PADDLE3_PYTHON; tests/paddle/setup_oracles.sh makes that environment")
    monkeypatch.setenv("GRAPHFERRY_PADDLE_PYTHON", os.environ["GRAPHFERRY_PADDLE3_PYTHON"])


def test_paddle_itself_shows_a_fault_in_the_reader(paddle, monkeypatch):
    example = dict(np.load(DIGITS / "inputs.npz"))
    report = gf.verify(DIGITS, example=example, **ONE_THREAD)
    assert report and report.reference == "the source in Paddle"
    monkeypatch.setitem(CONVERTERS, "relu", CONVERTERS["tanh"])
    assert gf.verify(DIGITS, example=example, framework=False, **ONE_THREAD)
    assert gf.verify(DIGITS, example=example, **ONE_THREAD).status == "failed"


@pytest.mark.parametrize("name", ["paddle/mtcnn_rnet", "paddle/mtcnn_pnet_split", "mnn/ultraface_slim320_int8"])
def test_real_models_against_their_framework(name, test_data, request):
    request.getfixturevalue("paddle") if name.startswith("paddle") else pytest.importorskip("MNN")
    folder = test_data / "models" / name
    report = gf.verify(folder, example=dict(np.load(folder / "inputs0.npz")), **ONE_THREAD)
    assert report and report.reference.lower() == f"the source in {name.split('/')[0]}", report


def test_a_framework_that_fails_is_reported(monkeypatch):
    monkeypatch.setenv("GRAPHFERRY_PADDLE_PYTHON", shutil.which("false"))
    report = gf.verify(DIGITS, **ONE_THREAD)
    assert "not the source framework" in report.reference and "Paddle could not run" in report.notes[0]


def test_pages_hold_a_models_text_as_text(cli):
    model = chain()
    model.graph.node[3].name = "<img src=x>\x1b"
    saved(model, Path("m.onnx"))
    cli(f"verify m.onnx --html check.html {CPU}")
    page = Path("check.html").read_text()
    assert page.count("<circle") == 7 and r"&lt;img src=x&gt;\x1b" in page and not re.search("<img|<script|//", page)
    assert ".html" in cli("verify m.onnx --html m.onnx", code=1)


def test_bench_compares_the_backends(cli):
    report = cli("bench m.onnx --runs 20 --threads 1 --html speed.html --json")
    rows = [report, *report["others"]]
    assert {"onnxruntime", "openvino"} <= {row["backend"] for row in rows}
    for row in rows:
        assert row["inputs"] == report["inputs"] and row["min_ms"] <= row["median_ms"] <= row["p99_ms"]
        assert 0 < row["runs_per_s"] <= 1e3 / row["min_ms"]
    assert Path("speed.html").read_text().count('class="bar"') == len(rows)
    assert not cli(f"bench m.onnx --runs 1 --json {CPU}")["others"]


def test_bench_sees_the_memory_of_the_weights():
    model = gf.load(parse("(float[1, 2000] x) => (float[1, 5000] y) { y = MatMul(x, w) }", w=f32(2000, 5000)))
    assert 35 < gf.benchmark(model, runs=1, **ONE_THREAD).memory_mb < 130


def test_inspect(cli):
    graph = """(float[N, 4] x, double[2] d) => (float[N, 6] y, double[2] e) {
        h = MatMul(x, w) [soft] y = Softplus(h) [wide] e = Celu(d) }"""
    saved(parse(graph, 28, w=f32(4, 6)), Path("m.onnx"))
    report = cli("inspect m.onnx --json")
    assert report["inputs"] == {"x": "float32[N, 4]", "d": "float64[2]"} and report["ops"]["MatMul"] == 1
    assert report["flops"] == 2 * 4 * 6 and report["parameters"] >= 24
    declined = {backend: {entry["node"] for entry in nodes} for backend, nodes in report["declined"].items()}
    assert (declined["cuda"], declined["openvino"]) == ({"wide"}, {"soft", "wide"})
    assert "float64 tensors" in cli("inspect m.onnx").replace("double", "float64")


def test_inspect_an_engine_file(cli):
    cli(f"convert m.onnx m.gfe {CPU}")
    report = cli("inspect m.gfe --input in.npz --json")
    assert (report["flops"], report["parameters"], report["weight_bytes"]) == (2 * 3 * 4 * 2000, 8000, 32000)


def test_flops_are_those_that_torch_counts():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    def layers(g, x):
        y = g.ConvTranspose(g.Conv(x, g.w(6, 2, 3, 3), group=2, strides=[2, 2]), g.w(6, 5, 2, 2))
        y = g.Einsum(g.MatMul(y, g.w(5, 7)), g.w(7, 3), equation="...i,ij->...j")
        return g.Gemm(g.Flatten(y), g.w(9, 75), transB=1)

    with FlopCounterMode(display=False) as counter:
        y = torch.conv2d(torch.ones(3, 4, 9, 9), torch.ones(6, 2, 3, 3), groups=2, stride=2)
        y = torch.conv_transpose2d(y, torch.ones(6, 5, 2, 2)) @ torch.ones(5, 7) @ torch.ones(7, 3)
        y.flatten(1) @ torch.ones(75, 9)
    report = gf.inspect(Case("layers", layers, f(N, 4, 9, 9)).model(), shapes={"x": "3x4x9x9"})
    assert (report.flops, report.uncounted) == (counter.get_total_flops(), [])


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)


@pytest.fixture
def seen(cli):
    """What a model with an input of that type gets from these flags."""
    Image.fromarray(PIXELS).save("a=b.PNG")

    def run(kind, flags, code=0):
        saved(parse(f"({kind} x) => ({kind} y) {{ y = Identity(x) }}"), Path("m.onnx"))
        said = cli(f"run m.onnx --output out.npz {flags}", code)
        return said if code else np.load("out.npz")["y"]

    return run


def test_images(seen):
    planes = PIXELS.transpose(2, 0, 1)[None].astype(np.float32) / 255
    assert_same([seen("float[N, 3, H, W]", "--input a=b.PNG")], [planes])
    assert_same([seen("uint8[2, H, W, 3]", "--input x=a=b.PNG")], [np.stack([PIXELS] * 2)])
    want = (planes[:, ::-1] - np.float32([0.1, 0.2, 0.3])[:, None, None]) * 2
    assert_same([seen("float[1, 3, 6, 9]", "--input a=b.PNG --bgr --mean .1,.2,.3 --std .5")], [want])
    assert seen("float[1, 4, 5]", "--input a=b.PNG").shape == (1, 4, 5)
    assert seen("float16[N, C, H, W]", "--input a=b.PNG --size 12x20").shape == (1, 3, 12, 20)


def test_a_photo_is_turned_upright(seen):
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(PIXELS).save("turned.png", exif=exif)
    assert_same([seen("uint8[H, W, 3]", "--input turned.png")], [np.rot90(PIXELS, -1)])


@pytest.mark.parametrize(
    ("kind", "flags", "message"),
    [
        ("float[N, 3, H, W]", "--input a=b.PNG --size 0x5", "HEIGHTxWIDTH"),
        ("float[N, 3, H, W]", "--input a=b.PNG --mean 1,2", "--mean takes"),
        ("float[N, 3, H, W]", "--input a=b.PNG --std 0", "--std takes"),
        ("float[N, 3, H, W]", "--input z=a=b.PNG", "['x']"),
        ("float[N, 3, H, W]", "--input cut.png", "cannot read the image"),
        ("float[N, 3, H, W]", "--input deep.png", "more than 8 bits"),
        ("float[N, 5, 6, 9]", "--input a=b.PNG", "5 channels"),
        ("uint8[N, 3, H, W]", "--input a=b.PNG --mean .5", "raw uint8"),
        ("float[N, 4]", "--input a=b.PNG", "not an image"),
        ("float[N, 4]", "--input in.npz --size 4", "for an image"),
        ("float[N, 4]", "--input in.npz --input in.npz", "twice"),
    ],
)
def test_bad_images(seen, kind, flags, message):
    Path("cut.png").write_bytes(Path("a=b.PNG").read_bytes()[:100])
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert message in seen(kind, flags, code=1)


def test_npy_files(cli):
    np.save("a.npy", f32(3, 4))
    cli("run m.onnx --input a.npy --output out.npz")
    assert_same(np.load("out.npz").values(), stock(Path("m.onnx"), f32(3, 4)))
    saved(parse("(float[3, 4] x, float[4] b) => (float[3, 4] y) { y = Sub(x, b) }"), Path("m.onnx"))
    np.save("b.npy", f32(4))
    cli("run m.onnx --input b=b.npy --input in.npz --output out.npz")
    assert_same(np.load("out.npz").values(), [f32(3, 4) - f32(4)])
    assert "NAME=" in cli("run m.onnx --input a.npy --input b.npy --output out.npz", code=1)
    Path("b.npy").write_bytes(Path("b.npy").read_bytes()[:-3])
    assert "cut off" in cli("run m.onnx --input b=b.npy --input in.npz --output out.npz", code=1)
