"""The tensorrt backend's partition, buffers, cache and check. Only the last test executes anything in TensorRT."""

import numpy as np
import pytest
import tensorrt_stand_in
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf
from graphferry.backends import tensorrt as backend
from graphferry.writers.tensorrt import api

MODEL = parse(
    """(float[N, 16] x) => (float[?, 16] y, float[N, 16] h) {
        m = MatMul(x, w) h = Relu(m) odd = Erf(h) s = Shape(x)
        total = ReduceSum(odd) spread = Expand(total, s) y = Concat<axis = 0>(spread, h) }""",
    w=f32(16, 16) / 4,
)
SHAPES = {"x": "1:8x16"}


@pytest.fixture
def log(cuda, monkeypatch, tmp_path):
    monkeypatch.setenv("GRAPHFERRY_CACHE", str(tmp_path))
    return tensorrt_stand_in.install(monkeypatch, refused=["Erf"])


def backends(engine):
    return [segment.backend for segment in engine.placement]


def test_declined_node_runs_between_segments_without_leaving_the_gpu(log):
    engine = gf.compile(MODEL, "tensorrt", example=f32(2, 16), shapes=SHAPES)
    assert (engine.backend, backends(engine)) == ("tensorrt", ["tensorrt", "cuda", "tensorrt"])
    assert engine.placement[1].reasons == {"odd": "Erf: the stand-in has none"}
    builds, log.downloads = log.builds, 0
    assert_same(engine(x := f32(8, 16)), stock(MODEL, x))
    assert log.downloads == 3  # The two outputs, and the sizes for Expand.
    assert log.builds == builds
    # Past the profile, the two segments are built again; another engine then finds the first ones in the cache.
    assert_same(engine(x := f32(11, 16)), stock(MODEL, x))
    assert_same(gf.compile(MODEL, "tensorrt", example=f32(2, 16), shapes=SHAPES)(x := f32(1, 16)), stock(MODEL, x))
    assert log.builds == builds + 2


def test_cache_tells_weights_apart(log):
    for seed in (0, 1):
        model = parse("(float[2, 4] x) => (float[2, 4] y) { y = Add(x, w) }", w=f32(4, seed=seed))
        assert_same([gf.compile(model, "tensorrt")(f32(2, 4))], stock(model, f32(2, 4)))
    assert log.builds == 2


def test_first_run_is_checked_against_the_cpu(log, monkeypatch):
    run = backend.Runner.run
    monkeypatch.setattr(backend.Runner, "run", lambda self, inputs, caller: run(self, [inputs[0] * 2], caller))
    engine = gf.compile(parse("(float[2, 4] x) => (float[2, 4] y) { y = Relu(x) }"), "tensorrt")
    assert not engine(np.zeros((2, 4), np.float32)).any()  # A blank input leaves the check open.
    for _ in range(2):
        with pytest.raises(gf.BackendError, match=r"differ from the CPU's .*'y'.*cuda backend"):
            engine(f32(2, 4))


def test_half_precision(log):
    engine = gf.compile(MODEL, "tensorrt", "fp16", f32(2, 16), SHAPES)
    assert engine.precision == "fp16"
    assert_same(engine(x := f32(5, 16)), stock(MODEL, x), 5e-3)


def test_sizes_that_depend_on_data_leave_tensorrt(log):
    model = parse("(float[6] x) => (int64[1, ?] y, float[6] x) { r = Relu(x) at = NonZero(r) y = Neg(at) }")
    engine = gf.compile(model, "tensorrt")
    assert backends(engine) == ["tensorrt", "onnxruntime", "cuda"]
    for seed in (0, 1):
        assert_same(engine(x := f32(6, seed=seed)), stock(model, x))
    with pytest.raises(gf.InputError, match=r"\.plan"):
        engine.save("m.gfe")


@pytest.mark.gpu
def test_torch_tensors_stay_on_their_stream(monkeypatch):
    torch = pytest.importorskip("torch")
    log = tensorrt_stand_in.install(monkeypatch, refused=["Erf"])
    engine, x = gf.compile(MODEL, "tensorrt", example=f32(2, 16), shapes=SHAPES), f32(7, 16)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        whole = torch.from_numpy(x).cuda()
        for view, array in ((whole, x), (whole[1:], x[1:]), (whole[::2], x[::2])):  # aligned, offset and strided
            log.streams.clear()
            results = engine(view)
            assert log.streams == [stream.cuda_stream] * 2 and all(y.is_cuda for y in results)
            assert_same([y.cpu().numpy() for y in results], stock(MODEL, array))


def test_real_builder_takes_the_segments(interpreter, monkeypatch, tmp_path):
    """It refuses the node itself. Then no plan loads, as on a GPU that TensorRT doesn't support."""
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("GRAPHFERRY_TENSORRT", "tensorrt_rtx")
    source = parse(
        """(float[N, 2, 8] x) => (float[N, 2, 8] y) { h = Relu(x) s = Shape(x)
            pooled = LpPool<p = 3, kernel_shape = [2]>(h) total = ReduceSum(pooled) y = Expand(total, s) }"""
    )
    model, plans = gf.load(source, shapes={"x": "1:8x2x8"}), []
    with pytest.raises(gf.BackendError, match=r"cannot run on Triton's interpreter.*cuda backend"):
        gf.compile(model, "tensorrt")

    class Runtime:
        loads = True

        def deserialize_cuda_engine(self, plan):
            plans.append(plan)
            return self if self.loads else None

        create_execution_context = get_tensor_location = lambda self, *_: self

    monkeypatch.setattr(backend, "runtime", lambda gpu: Runtime())
    engine = gf.compile(model, "tensorrt")
    assert backends(engine) == ["tensorrt", "cuda", "tensorrt"] and "L1 and L2" in engine.placement[1].reasons["pooled"]
    assert [plan[1:4] for plan in plans] == [b"trt"] * 2
    Runtime.loads = False
    with pytest.raises(gf.BackendError, match=r"tensorrt_rtx .* cannot run on .*cuda backend"):
        gf.compile(model, "tensorrt")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_on_a_gpu_that_tensorrt_supports(precision):
    try:
        api.library()
        engine = gf.compile(MODEL, "tensorrt", precision, shapes=SHAPES)
    except gf.BackendError as error:
        pytest.skip(str(error))
    for rows in (1, 8, 11):
        assert_same(engine(x := f32(rows, 16)), stock(MODEL, x), 1e-4 if precision == "fp32" else 5e-3)
