"""One definition, from every reader and on every backend."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, saved, stock

import graphferry as gf
from graphferry import cli, plugins
from graphferry.graph import custom
from graphferry.readers.paddle.schema import ProgramDesc

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests/mnn"))
EXAMPLE, DOMAINS = str(ROOT / "examples/cube.py"), ', "example": 1, "Paddle": 1'
CUBES = parse(
    """(float[N, 5] x) => (float[5, N] y, float[N, 5] z) {
        t = Transpose(x) c = example.cube<scale = 0.5>(t) y = Neg(c) z = example.cube(x) }""",
    opset=11,
    domains=DOMAINS,
)
BLEND = parse(
    "(float[N, 5] x, float[5] w) => (float[N, 5] y) { h = Relu(x) y = example.blend<share = 0.25>(h, w) }",
    domains=DOMAINS,
)


@pytest.fixture(autouse=True)
def own_ops():
    before = dict(custom.OPS)
    yield
    custom.OPS.clear()
    custom.OPS.update(before)


@pytest.fixture
def cube():
    pytest.importorskip("triton")
    plugins.load(EXAMPLE)


@pytest.fixture(params=["decomposition", "kernel"])
def blend(request):
    def decomposition(g, x, w, *, share=0.5):
        return g.Add(g.mul(x, share), w)

    if request.param == "kernel":
        gf.custom_op("example::blend", shape=lambda x, w, **_: x)(lambda x, w, *, share=0.5: x * share + w)
    else:
        gf.custom_op("example::blend")(decomposition)


def assert_cubes(engine):
    for x in (f32(3, 5), f32(700, 5), f32(0, 5)):
        for got, want in zip(engine(x), [-0.5 * x.T**3, x**3], strict=True):
            np.testing.assert_allclose(got, want, 1e-5)


@pytest.mark.filterwarnings("ignore:OpenVINO is not exact")
@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mnn", "auto"])
def test_example_on_the_cpu(cube, backend):
    assert len(Path(EXAMPLE).read_text().splitlines()) < 25
    assert gf.load(CUBES).outputs[0].shape == (5, "N")
    assert_cubes(gf.compile(CUBES, backend))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_example_on_the_gpu(cube, cuda, precision):
    engine = gf.compile(CUBES, "cuda", precision, f32(4, 5))
    assert_same(engine(x := f32(700, 5)), [-0.5 * x.T**3, x**3], 1e-5 if precision == "fp32" else 5e-3)
    assert ([segment.backend for segment in engine.placement], engine.compiles) == (["cuda"], 1)
    if precision == "fp32":
        assert_cubes(engine)


def test_example_compiles_for_a_real_gpu(cube):
    from graphferry.assembling import gpu_parts
    from graphferry.backends.cuda.building import build
    from graphferry.backends.cuda.runtime.plan import Target
    from graphferry.backends.cuda.tracing import trace

    [part] = gpu_parts(gf.load(CUBES).graph, "fp32")[1]
    plan = build(trace(part, [f32(3, 5)], "fp32"), Target("H100", 90, 132, 227 << 10))
    codes = [plan.binaries[launch.binary].code for launch in plan.launches if launch.label.startswith("custom")]
    assert [code[:4] for code in codes] == [b"\x7fELF"] * 2


def test_kernel_with_two_outputs_of_other_shapes_and_a_weight(cuda):
    import triton
    import triton.language as tl

    @triton.jit
    def kernel(x, w, total, largest, width, BLOCK: tl.constexpr):
        row, at = tl.program_id(0), tl.arange(0, BLOCK)
        values = tl.load(x + row * width + at, at < width, 0.0) * tl.load(w + at, at < width, 0.0)
        tl.store(total + row, tl.sum(values))
        tl.store(largest + row, tl.argmax(tl.where(at < width, values, -float("inf")), 0))

    @gf.custom_op(
        "example::rows",
        shape=lambda x, w: [(x.dtype, x.shape[:1]), (np.int64, x.shape[:1])],
        triton=lambda x, w, total, largest: (kernel, x.shape[0], [x, w, total, largest, x.shape[1], 8]),
    )
    def rows(x, w):
        return x @ w, (x * w).argmax(1)

    graph = "(float[N, 5] x) => (float[N] y, int64[N] at) { h = Tanh(x) t, at = example.rows(h, w) y = Neg(t) }"
    model, x = parse(graph, domains=DOMAINS, w=(w := f32(5))), f32(9, 5)
    for backend in ("cuda", "onnxruntime"):
        engine = gf.compile(model, backend)
        assert_same(engine(x), [-np.tanh(x) @ w, (np.tanh(x) * w).argmax(1)])
        assert [segment.backend for segment in engine.placement] == [backend]


def test_without_a_triton_kernel_only_a_decomposition_stays_on_the_gpu(blend, cuda, request):
    engine, x, w = gf.compile(BLEND, "cuda"), f32(3, 5), f32(5)
    assert_same([engine(x, w)], [np.maximum(x, 0) / 4 + w])
    assert ("no Triton kernel" in str(engine.placement)) == ("kernel" in request.node.callspec.id)


@pytest.mark.parametrize("suffix", ["onnx", "mnn", "plan", "gfe"])
def test_only_a_decomposition_is_written(blend, suffix, tmp_path, capsys, request):
    pytest.importorskip("tensorrt_rtx" if suffix == "plan" else "onnx")
    source, target = saved(BLEND, tmp_path / "source.onnx"), tmp_path / f"m.{suffix}"
    code = cli.main(["convert", str(source), str(target), "--shape", "x=1:4x5"])
    if "kernel" in request.node.callspec.id:
        assert code == 1 and "defined by a decomposition" in capsys.readouterr().err and not target.exists()
    else:
        assert code == 0 and "result     passed" in capsys.readouterr().out


def test_from_torch(blend, tmp_path):
    torch = pytest.importorskip("torch")

    @torch.library.custom_op("example::blend", mutates_args=())
    def op(x: torch.Tensor, w: torch.Tensor, share: float = 0.5) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * share + w.numpy())

    op.register_fake(lambda x, w, share=0.5: torch.empty_like(x))

    class Net(torch.nn.Module):
        def forward(self, x, w):
            return torch.ops.example.blend(torch.ops.example.blend(x.relu(), w, 0.25), w)

    example, inputs = [[torch.from_numpy(f32(*shape)) for shape in ((n, 5), (5,))] for n in (2, 7)]
    torch.jit.script(Net()).save(tmp_path / "m.pt")
    for source in (Net(), tmp_path / "m.pt"):
        engine = gf.compile(source, "onnxruntime", example=tuple(example), shapes={"x": "1:9x5"})
        assert_same([engine(*inputs)], [Net()(*inputs).numpy()])


def test_from_mnn(blend, tmp_path):
    import mnn_oracle

    pytest.importorskip("MNN")
    path = mnn_oracle.convert(saved(BLEND, tmp_path / "m.onnx"), tmp_path / "m.mnn", "--allowCustomOp")
    x, w = f32(1, 5), f32(5)
    assert_same([gf.compile(path, "onnxruntime").run({"x": x, "w": w})["y"]], [np.maximum(x, 0) / 4 + w])


def test_from_paddle_3(tmp_path):
    """Paddle builds a custom op with a C++ compiler, so this renames an op in a file that it saved."""
    digits = ROOT / "examples/digits"
    text = (digits / "inference.json").read_text()
    (tmp_path / "inference.json").write_text(text.replace('"1.relu"', '"3.my_relu"'))
    (tmp_path / "inference.pdiparams").write_bytes((digits / "inference.pdiparams").read_bytes())
    with pytest.raises(gf.UnsupportedError, match="my_relu"):
        gf.load(tmp_path)
    gf.custom_op("example::my_relu", shape=lambda x: x)(lambda x: np.maximum(x, 0))
    got = gf.compile(tmp_path, "onnxruntime").run(dict(np.load(digits / "inputs.npz")))
    assert_same(got.values(), np.load(digits / "expected.npz").values())


def test_from_legacy_paddle(test_data, tmp_path):
    folder = test_data / "models/paddle/mtcnn_rnet"
    program = ProgramDesc.FromString((folder / "inference.pdmodel").read_bytes())
    for op in (op for op in program.blocks[0].ops if op.type == "prelu"):
        op.type = "my_prelu"
    (tmp_path / "inference.pdmodel").write_bytes(program.SerializeToString())
    (tmp_path / "inference.pdiparams").write_bytes((folder / "inference.pdiparams").read_bytes())

    def prelu(g, x, alpha, *, mode):
        assert mode in ("all", "channel")
        return g.PRelu(x, g.reshape(alpha, [-1] + [1] * (len(x.shape) - 2)))

    gf.custom_op("my_prelu")(prelu)
    with pytest.raises(gf.UnsupportedError, match="slots='Alpha X -> Out'"):
        gf.load(tmp_path)
    gf.custom_op("my_prelu", slots="X Alpha -> Out")(prelu)
    got = gf.compile(tmp_path, "onnxruntime").run(dict(np.load(folder / "inputs0.npz")))
    assert_same(got.values(), np.load(folder / "expected0.npz").values(), 1e-4)


def test_plugin_option(tmp_path, capsys):
    pytest.importorskip("triton")
    np.savez(tmp_path / "in.npz", x=(x := f32(2, 5)))
    given = [str(saved(CUBES, tmp_path / "m.onnx")), "--input", str(tmp_path / "in.npz")]
    run = ["run", *given, "--output", str(tmp_path / "out.npz")]
    assert cli.main(run) == 1 and "example.cube" in capsys.readouterr().err
    assert cli.main([*run, "--plugin", "no_such_module"]) == 1 and "no_such_module" in capsys.readouterr().err
    assert cli.main([*run, "--plugin", EXAMPLE]) == 0
    assert_same([np.load(tmp_path / "out.npz")["z"]], [x**3])
    assert cli.main(["inspect", *given]) == cli.main(["verify", *given]) == 0
    capsys.readouterr()
    assert cli.main(["ops", "--json"]) == 0 and "example::cube" in json.loads(capsys.readouterr().out)["custom"]


def test_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "my_ops-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-ops\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[graphferry.plugins]\nmine = my_ops\n")
    (tmp_path / "my_ops.py").write_text(
        "import graphferry as gf\ngf.custom_op('example::blend')(lambda g, x, w, share: g.Add(g.mul(x, share), w))"
    )
    monkeypatch.syspath_prepend(tmp_path)
    plugins.load_installed.cache_clear()
    assert_same([gf.compile(BLEND, "onnxruntime")(x := abs(f32(2, 5)), w := f32(5))], [x / 4 + w])


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda x, w: x, gf.UnsupportedError, "unexpected keyword argument 'share'"),
        (lambda x, w, *, share: w, gf.BackendError, r"gave the shapes \[\(5,\)\]"),
        (lambda x, w, *, share: np.add(x, w, out=x), gf.BackendError, "node y .*read-only"),
    ],
)
def test_faulty_definition_is_named(kernel, error, message):
    gf.custom_op("example::blend", shape=lambda x, w, **_: x)(kernel)
    with pytest.raises(error, match=message):
        gf.compile(BLEND, "onnxruntime")(f32(2, 5), f32(5))


def test_in_a_branch(blend, request):
    graph = """(float[2, 5] x, float[5] w, bool c) => (float[2, 5] y) { y = If(c) <
        then_branch = a () => (float[2, 5] r) { r = example.blend(x, w) },
        else_branch = b () => (float[2, 5] s) { s = Neg(x) }> }"""
    model, x, w = parse(graph, domains=DOMAINS), f32(2, 5), f32(5)
    if "kernel" in request.node.callspec.id:
        with pytest.raises(gf.UnsupportedError, match="in a branch"):
            gf.compile(model, "onnxruntime")
    else:
        assert_same([gf.compile(model, "onnxruntime")(x, w, np.array(True))], [x / 2 + w])


def fastdeploy_pool(kind):
    """The model, and inputs with PyTorch's results. All are negative, which FastDeploy's own max gets wrong."""
    torch = pytest.importorskip("torch")
    node = f'Paddle.AdaptivePool2d<output_size = [-1, 4, 3, 5], pooling_type = "{kind}">'
    model = parse(f"(float[N, 4, H, W] x) => (float[N, 4, 3, 5] y) {{ y = {node}(x) }}", opset=11, domains=DOMAINS)
    pool = getattr(torch.nn.functional, f"adaptive_{kind}_pool2d")
    inputs = [-abs(f32(*shape)) for shape in ((2, 4, 7, 13), (1, 4, 2, 10))]
    return model, [(x, pool(torch.from_numpy(x), (3, 5)).numpy()) for x in inputs]


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_fastdeploys_pool_converts_to_plain_files(kind, tmp_path):
    source, runs = fastdeploy_pool(kind)
    model = gf.load(source, shapes={"x": "1:2x4x2:64x2:64"})
    model.save(tmp_path / "m.onnx")
    model.save(tmp_path / "m.mnn")
    for x, want in runs:
        results = gf.compile(model, "onnxruntime")(x), gf.compile(tmp_path / "m.mnn", "onnxruntime")(x)
        assert_same([*results, *stock(tmp_path / "m.onnx", x)], [want] * 3)
    pytest.importorskip("tensorrt_rtx")
    model.save(tmp_path / "m.plan")


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_fastdeploys_pool_is_one_kernel(kind, cuda):
    source, runs = fastdeploy_pool(kind)
    engine = gf.compile(source, "cuda")
    for x, want in runs:
        assert_same([engine(x)], [want])
        assert len(engine.profile({"x": x})) == 1
