"""An engine as its caller sees it, on the CPU and on the cuda backend."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf
from graphferry.backends.cuda.runtime import executor

PAIR = parse(
    "(float[N, 4] x, int64[N] i) => (float[N, 3] z, float[N, 4] a) { z = MatMul(x, w) a = Gather(table, i) }",
    w=f32(4, 3),
    table=f32(10, 4),
)
RELU = parse("(float[N, M] x) => (float[N, M] y) { y = Relu(x) }")


def pair(rows, seed=0):
    return f32(rows, 4, seed=seed), np.random.default_rng(seed).integers(-10, 10, rows)


def backends(engine):
    return [segment.backend for segment in engine.placement]


@pytest.fixture(params=["onnxruntime", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "interpreter":
        request.getfixturevalue("interpreter")
    return "onnxruntime" if request.param == "onnxruntime" else "cuda"


@pytest.fixture
def engine(backend):
    with gf.compile(PAIR, backend) as engine:
        yield engine


def test_by_name_and_by_position(engine, backend):
    x, i = pair(5)
    named, placed = engine.run({"i": i, "x": x}), engine(x, i)
    assert list(named) == ["z", "a"] and type(placed) is tuple
    assert_same(named.values(), stock(PAIR, x, i))
    assert all(np.array_equal(a, b) for a, b in zip(named.values(), placed, strict=True))
    assert engine.backend == backend and backends(engine) == [backend]
    assert [(spec.name, spec.dtype, spec.shape) for spec in engine.inputs][1] == ("i", np.int64, ("N",))


def test_results_belong_to_the_caller(backend):
    engine = gf.compile(parse("(float[3] x) => (float[3] x, float[3] y, float[3] w) { y = Neg(x) }", w=f32(3)), backend)
    x = f32(3, seed=1)
    first = engine(x)
    for result in engine(x):
        result[...] = 7
    engine.close()
    gc.collect()
    assert_same([x, *first], [f32(3, seed=1), x, -x, f32(3)], 0)


def test_arrays_in_any_layout(backend):
    engine, x = gf.compile(RELU, backend), f32(6, 8)
    frozen, unaligned = np.broadcast_to(x[0], (6, 8)), np.frombuffer(b"." + x.tobytes(), np.float32, offset=1)
    for given in (x.T, x[::-1, ::3], frozen, x.astype(">f4"), unaligned.reshape(6, 8), x[:0]):
        result = engine(given)
        assert result.dtype == np.float32 and np.array_equal(result, np.maximum(given, 0))


def test_torch_tensors_on_the_host(backend):
    torch = pytest.importorskip("torch")
    engine, x, y = gf.compile(RELU, backend), torch.from_numpy(f32(3, 5)).requires_grad_(), torch.zeros(5, 3)
    assert engine.run({"x": x.T}, out={"y": y})["y"] is y
    assert torch.equal(y, x.T.relu())
    with pytest.raises(gf.InputError, match="'x'"):
        engine(x.bfloat16())


def test_out_is_filled(engine):
    x, i = pair(5)
    want, pool = stock(PAIR, x, i), np.full((5, 6), 7, np.float32)
    results = engine.run({"x": x, "i": i}, out={"z": (z := pool[:, ::2]), "a": x})
    assert results["z"] is z and results["a"] is x and (pool[:, 1::2] == 7).all()
    assert_same([z, x], want)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ({"y": f32(5, 3)}, r"outputs are \['z', 'a'\]"),
        ({"z": f32(4, 3)}, r"shape \[5, 3\], not \[4, 3\]"),
        ({"z": np.zeros((5, 3))}, "float32, not float64"),
        ({"z": np.broadcast_to(f32(3), (5, 3))}, "writable"),
        ({"z": [[0.0] * 3] * 5}, "writable"),
        ([f32(5, 3)], "dict"),
        (f32(5, 3), "dict"),
    ],
)
def test_bad_buffers(engine, out, message):
    with pytest.raises(gf.InputError, match=message):
        engine.run(dict(zip("xi", pair(5), strict=True)), out=out)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": f32(2, 4)}, r"inputs are \['x', 'i'\]; got \['x'\]"),
        ({"x": f32(2, 4), "j": np.arange(2)}, "'j'"),
        ({"x": f32(2, 4), "i": np.arange(2), "k": 0}, "'k'"),
        ({"x": np.zeros((2, 4)), "i": np.arange(2)}, "'x' must be float32, not float64"),
        ({"x": f32(2, 5), "i": np.arange(2)}, r"shape \[N, 4\], not \[2, 5\]"),
        ({"x": f32(4), "i": np.arange(2)}, r"not \[4\]"),
        ({"x": None, "i": np.arange(2)}, "'x' must be float32"),
        ({"x": f32(2, 4), "i": [[1], [2, 3]]}, "'i' can't be read"),
        (pair(2), "dict"),
    ],
)
def test_bad_inputs(engine, inputs, message):
    with pytest.raises(gf.InputError, match=message):
        engine.run(inputs)
    assert_same(engine(*pair(2)), stock(PAIR, *pair(2)))


@pytest.mark.parametrize(
    "options", [{"backend": "tpu"}, {"precision": "int8"}, {"device": -1}, {"device": "cuda"}, {"threads": 0}], ids=str
)
def test_bad_options(options):
    with pytest.raises(gf.InputError, match=next(iter(options))):
        gf.compile(RELU, **options)


def test_a_missing_gpu_is_an_error_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(gf.BackendError, match="cuda backend needs"):
        gf.compile(RELU, "cuda", device=99)
    assert gf.compile(RELU, device=99).backend != "cuda"


def test_a_closed_engine(engine):
    engine.close()
    for use in (lambda: engine(*pair(2)), lambda: engine.save("m.gfe"), lambda: engine.placement):
        with pytest.raises(gf.BackendError, match="closed"):
            use()


def test_threads(engine):
    def work(seed):
        return [engine(*pair(1 + seed % 5, seed)) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        for seed, runs in enumerate(pool.map(work, range(12))):
            for results in runs:
                assert_same(results, stock(PAIR, *pair(1 + seed % 5, seed)))


@pytest.mark.parametrize("stray", [10, -11, 2**32, -(2**63)])
@pytest.mark.parametrize(
    "node",
    [
        "y = Gather(x, i)",
        "y = GatherElements(x, i)",
        "j = Unsqueeze(i, one) y = GatherND(x, j)",
        "new = Cast<to=1>(i) y = ScatterElements(x, i, new)",
        "new = Cast<to=1>(i) j = Unsqueeze(i, one) y = ScatterND(x, j, new)",
        "rows = Gather(x, i) y = ReduceSum(rows)",
        "rows = Gather(x, i) y = Unique(rows)",
    ],
)
def test_an_index_out_of_range(node, stray, cuda):
    model = parse(f"(float[10] x, int64[3] i) => (float[?] y) {{ {node} }}", one=np.array([1]))
    engine, good = gf.compile(model, "cuda"), np.array([9, -10, 4])
    with pytest.raises(gf.InputError, match="out of range"):
        engine(f32(10), np.array([0, stray, 1]))
    assert_same([engine(f32(10), good)], stock(model, f32(10), good))


def test_a_constant_index_is_checked_against_each_size(cuda):
    engine = gf.compile(parse("(float[N] x) => (float[2] y) { y = Gather(x, i) }", i=np.array([4, -2])), "cuda")
    for size in (9, 5):
        assert np.array_equal(engine(f32(size)), f32(size)[[4, -2]])
    with pytest.raises(gf.InputError, match=r"Gather.*out of range"):
        engine(f32(4))


def test_new_sizes_are_guarded(cuda):
    graph = "(float[N, 2, L] x) => (float[N, 3, ?] y) { c = Conv<strides=[2]>(x, w) y = Reshape(c, s) }"
    model = parse(graph, w=f32(1, 2, 3), s=np.array([0, 3, -1]))
    engine = gf.compile(model, "cuda")
    for batch, length in ((2, 13), (1, 7), (5, 140)):
        assert_same([engine(x := f32(batch, 2, length))], stock(model, x))
    with pytest.raises(gf.InputError, match="can't be reshaped"):
        engine(f32(1, 2, 9))
    with pytest.raises(gf.InputError, match="smaller than the window"):
        engine(f32(1, 2, 2))
    assert_same([engine(x)], stock(model, x))
    assert engine.compiles == 1


def test_sizes_given_as_an_input(cuda):
    model = parse("(float[12] x, int64[2] s) => (float[?, ?] y) { r = Reshape(x, s) y = Softmax(r) }")
    engine = gf.compile(model, "cuda")
    for shape in ([3, 4], [2, 6], [-1, 3], [0, 1], [3, 4]):
        assert_same([engine(f32(12), np.array(shape))], stock(model, f32(12), np.array(shape)))


def test_graphs_and_memory_are_bounded(cuda, monkeypatch):
    monkeypatch.setattr(executor, "MOST_GRAPHS", 4)
    model = parse("(float[N, 5] x) => (float[N, 5] y) { s = Softmax<axis=0>(x) y = Softmax(s) }")
    engine, held = gf.compile(model, "cuda"), set()
    for rows in (40, *range(2, 14), 40, 2):
        assert_same([engine(f32(rows, 5))], stock(model, f32(rows, 5)))
        held.add((engine.memory, engine.compiles))
    assert len(held) == 1 and len(engine.program.executors[0]._bound) == 4


def test_plans_are_bounded(cuda, monkeypatch):
    """An axis that comes as an input needs a plan for each of its values."""
    monkeypatch.setattr(executor, "MOST_PLANS", 2)
    graph = "(float[2, 3, 4] x, int64 axis) => (float[2, 3, 4] y) { m = Mul(x, w) y = CumSum(m, axis) }"
    engine, x = gf.compile(parse(graph, w=f32(4)), "cuda"), f32(2, 3, 4)
    for axis in (0, 1, 0, 2, 1, 0):
        assert_same([engine(x, np.array(axis))], [np.cumsum(x * f32(4), axis)])
    assert len(engine.program.executors[0].plans) == 2


def test_declined_nodes_run_on_the_cpu_and_are_reported(cuda):
    model = parse("""(float[N, 3, 3] x) => (float[N] y, float[N] z, float[N, 3, 3] x) {
        [up] a = Tanh(x) [first] d = Det(a) [down] y = Exp(d) [second] e = Det(x) [join] z = Add(e, y) }""")
    engine = gf.compile(model, "cuda")
    for rows in (2, 5):
        assert_same(engine(f32(rows, 3, 3)), stock(model, f32(rows, 3, 3)))
    assert backends(engine) == ["cuda", "onnxruntime", "cuda"]
    assert sorted(engine.placement[1].reasons) == ["first", "second"] and "first: Det" in str(engine.placement)


def test_a_size_computed_from_data_ends_a_segment(cuda):
    model = parse(
        "(int64[N] x) => (int64[?] y) { n = ReduceMax<keepdims=0>(x) r = Range(zero, n, one) y = Neg(r) }",
        zero=np.array(0),
        one=np.array(1),
    )
    engine = gf.compile(model, "cuda")
    for top in (4, 9, 0):
        assert engine(np.array([-1, top])).tolist() == [-n for n in range(top)]
    assert backends(engine) == ["cuda", "cuda"]


def test_the_profile_names_the_sources_nodes(cuda):
    graph = "(float[2, 4] x) => (float[2, 3] y) { [fc] h = MatMul(x, w) [act] r = Relu(h) [head] y = Softmax(r) }"
    rows = gf.compile(parse(graph, w=f32(4, 3)), "cuda").profile({"x": f32(2, 4)})
    assert {name for _, nodes, _ in rows for name in nodes} == {"fc", "act", "head"}
