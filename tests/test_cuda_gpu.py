"""What only a real GPU can show: its arrays, streams and memory."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf

pytestmark = pytest.mark.gpu

DENSE = parse(
    "(float[N, 64] x) => (float[N, 48] y, float[N] z) { h = MatMul(x, w) y = Tanh(h) z = ReduceMax<keepdims=0>(h, a) }",
    w=f32(64, 48) / 8,
    a=np.array([1]),
)
LOOKUP = parse("(int64[N] i) => (float[N, 8] y) { y = Gather(table, i) }", table=f32(10, 8))
SLEEP_CYCLES = 200_000_000  # about 0.1 s, so work on a stream is still queued when the host goes on


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def dense():
    with gf.compile(DENSE, backend="cuda") as engine:
        yield engine


def assert_dense(results, x):
    assert_same([y.cpu().numpy() for y in results], stock(DENSE, np.ascontiguousarray(x.cpu().numpy())))


def test_torch_in_gives_torch_out(torch, dense):
    x = torch.from_numpy(f32(5, 64)).cuda().requires_grad_()
    results = dense(x)
    assert all(isinstance(y, torch.Tensor) and y.device == x.device for y in results)
    assert_dense(results, x.detach())


def test_cupy_in_gives_dlpack_out(cupy, dense):
    x = f32(64, 7)
    for given, same in ((cupy.asarray(x.T.copy()), x.T), (cupy.asarray(x).T, x.T), (cupy.asarray(x).T[1:], x.T[1:])):
        results = [cupy.from_dlpack(y) for y in dense(given)]
        assert_same([y.get() for y in results], stock(DENSE, same.copy()))
    assert_same([cupy.asarray(dense(given)[0]).get()], stock(DENSE, same.copy())[:1])


def test_cupy_side_stream(cupy, dense):
    x = f32(4096, 64)
    with cupy.cuda.Stream(non_blocking=True):
        results = [cupy.from_dlpack(y).get() for y in dense(cupy.asarray(x))]
    assert_same(results, stock(DENSE, x))


def test_inputs_in_any_layout(torch, dense):
    pool = torch.from_numpy(f32(4000)).cuda()
    transposed, spaced = pool[:320].view(64, 5).T, pool[:640].view(5, 128)[:, ::2]
    for x in (transposed, spaced, pool[1:321].view(5, 64), pool[:64].expand(3, 64), pool[:0].view(0, 64)):
        if len(x):
            assert_dense(dense(x), x)
        else:
            assert [tuple(y.shape) for y in dense(x)] == [(0, 48), (0,)]


def test_host_and_gpu_inputs_together(torch):
    a, b = f32(9, 33), f32(9, 33, seed=1)
    with gf.compile(parse("(float[9, 33] a, float[9, 33] b) => (float[9, 33] y) { y = Sub(a, b) }"), "cuda") as engine:
        np.testing.assert_array_equal(engine(a, torch.from_numpy(b).cuda()).cpu().numpy(), a - b)


def test_gpu_arrays_cross_a_cpu_segment(torch):
    model = parse("(float[N] x) => (float[1, M] y) { r = Relu(x) i = NonZero(r) f = Cast<to=1>(i) y = Sqrt(f) }")
    with gf.compile(model, "cuda") as engine:
        for x in (f32(50), f32(90)):
            assert_same([engine(torch.from_numpy(x).cuda()).cpu().numpy()], stock(model, x))
        assert [segment.backend for segment in engine.placement] == ["cuda", "onnxruntime", "cuda"]


def test_work_is_queued_on_the_callers_stream(torch, dense):
    sources = [torch.from_numpy(f32(5, 64, seed=n)).cuda() for n in range(2)]
    dense(sources[0])
    torch.cuda.synchronize()
    results = []
    for source in sources:
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros_like(source)
            torch.cuda._sleep(SLEEP_CYCLES)
            x.copy_(source)
            results.append([y.clone() for y in dense(x)])
    torch.cuda.synchronize()
    for source, result in zip(sources, results, strict=True):
        assert_dense(result, source)


def test_queued_calls_keep_their_own_inputs_and_outputs(torch, dense):
    inputs = [torch.from_numpy(f32(rows, 64, seed=n)).cuda() for n, rows in enumerate([5, 5, 9, 5, 3000, 5] * 3)]
    dense(inputs[0])
    torch.cuda._sleep(SLEEP_CYCLES)
    for x, results in [(x, dense(x)) for x in inputs]:
        assert_dense(results, x)


def test_host_outputs_are_not_overwritten(dense):
    first = dense(f32(5, 64))
    dense(f32(5, 64, seed=1))
    assert_same(first, stock(DENSE, f32(5, 64)))


@pytest.mark.parametrize("start", [0, 1])
def test_out_is_filled_and_nothing_round_it(torch, dense, start):
    x, pool = torch.from_numpy(f32(5, 64)).cuda(), torch.full((1000,), 7.0, device="cuda")
    y, z = pool[start : start + 240].view(5, 48), np.empty(5, np.float32)
    results = dense.run({"x": x}, out={"y": y, "z": z})
    assert results["y"] is y and results["z"] is z
    assert_dense([y, torch.from_numpy(z)], x)
    assert (pool[:start] == 7).all() and (pool[start + 240 :] == 7).all()


def test_out_may_be_the_input(torch):
    x = torch.from_numpy(f32(300, 300)).cuda()
    want = x.T.clone()
    with gf.compile(parse("(float[300, 300] x) => (float[300, 300] y) { y = Transpose(x) }"), "cuda") as engine:
        for _ in range(3):
            engine.run({"x": x}, out={"y": x})
    assert torch.equal(x, want)
    with pytest.raises(gf.Error, match="closed"):
        engine(x)


def test_bad_buffers_are_refused(torch, dense):
    x = torch.zeros(5, 64, device="cuda")
    for y in (x.new_empty(4, 48), x.new_empty(48, 5).T, x.new_empty(5, 48).half()):
        with pytest.raises(gf.Error, match="the buffer for 'y'"):
            dense.run({"x": x}, out={"y": y})
    with pytest.raises(gf.Error, match="bfloat16"):
        dense(x.bfloat16())


def test_a_repeated_size_is_checked_like_the_first(torch, dense):
    pool = torch.from_numpy(f32(4000)).cuda()
    x = pool[:320].view(5, 64)
    for alike in (x, x, x + 1, pool[1:321].view(5, 64), pool[:320].view(64, 5).T, torch.nn.Parameter(x * 2)):
        assert_dense(dense(alike), alike.detach())
    assert_same(dense(x.cpu()), stock(DENSE, x.cpu().numpy()))
    with pytest.raises(gf.Error, match="must be float32"):
        dense(x.int())
    with pytest.raises(gf.Error, match="resolve_neg"):
        dense(torch._neg_view(x))
    y, z = x.new_empty(5, 48), x.new_empty(5)
    assert dense.run({"x": x}, out={"z": z, "y": y})["y"] is y
    assert_dense([y, z], x)
    for wrong in ({"y": y[:4], "z": z}, {"y": y.int(), "z": z}, {"y": y, "q": z}):
        with pytest.raises(gf.Error, match=r"the buffer for 'y'|out has"):
            dense.run({"x": x}, out=wrong)


@pytest.mark.parametrize("rows", [1, 5])
def test_repeated_calls_return_dense_tensors(torch, dense, rows):
    x = torch.from_numpy(f32(rows, 64)).cuda()
    for results in [dense(x) for _ in range(3)]:
        assert all(y.is_contiguous() and y.device == x.device for y in results)
        assert_dense(results, x)


def test_same_bits_each_time(torch):
    """Deep and narrow, so that blocks share each sum."""
    graph = "(float[16, 8192] x) => (float[16, 32] y, float z) { y = MatMul(x, w) z = ReduceSum<keepdims=0>(x) }"
    x = torch.from_numpy(f32(16, 8192)).cuda()
    with gf.compile(model := parse(graph, w=f32(8192, 32)), "cuda") as engine:
        first, *others = (engine(x) for _ in range(200))
    assert_same([y.cpu().numpy() for y in first], stock(model, f32(16, 8192)), 1e-4)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_threads_with_their_own_streams(torch, dense):
    def work(seed):
        x = torch.from_numpy(f32(2 + seed, 64, seed=seed))
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                assert_dense(dense(x.cuda()) if seed % 2 else map(torch.from_numpy, dense(x.numpy())), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


def test_a_stray_index_raises_at_the_next_wait(torch):
    good, bad = np.array([3, -10]), np.array([3, 1 << 40])
    engine = gf.compile(LOOKUP, "cuda")
    with pytest.raises(gf.Error, match="out of range"):
        engine(bad)
    engine(torch.from_numpy(bad).cuda())
    torch.cuda.synchronize()
    with pytest.raises(gf.Error, match="out of range"):
        engine(good)
    assert_same([engine(good)], stock(LOOKUP, good))
    engine(torch.from_numpy(bad).cuda())
    torch.cuda.synchronize()
    with pytest.raises(gf.Error, match="out of range"):
        engine(torch.from_numpy(good).cuda())
    engine(torch.from_numpy(bad).cuda())
    with pytest.raises(gf.Error, match="out of range"):
        engine.close()


def test_a_tensor_past_two_billion_elements(torch):
    graph = """(uint8[N, 4096] x) => (uint8[4096, N] y, uint8[N] z) {
        n = BitwiseNot(x) y = Transpose(n) z = ReduceMax<keepdims=0>(x, a) }"""
    with gf.compile(parse(graph, a=np.array([1])), "cuda") as engine:
        for rows in (8, 2**19 + 8):
            x = torch.randint(0, 128, (rows, 4096), dtype=torch.uint8, device="cuda")
            x[:, 77] = torch.randint(128, 256, (rows,), dtype=torch.uint8, device="cuda")
            y, z = engine(x)
            assert torch.equal(y, ~x.T) and torch.equal(z, x[:, 77])


def test_memory_is_flat_over_many_sizes(torch, dense):
    x = torch.from_numpy(f32(1200, 64)).cuda()

    def free_after(sizes):
        for rows in sizes:
            results = dense(x[:rows])
        assert_dense(results, x[:rows])
        return torch.cuda.mem_get_info()[0], dense.memory, dense.compiles

    before, after = free_after(range(1200, 1000, -1)), free_after(range(2, 1001))
    assert before[1:] == after[1:]
    assert before[0] - after[0] < 8 << 20
