"""Whole graphs through the compiler: random ones, sizes that change within one engine, and real models."""

import contextlib
import dataclasses
import zlib

import numpy as np
import pytest
from onnx_graphs import f32, parse
from op_cases import CASES
from op_cases_base import Dim
from pass_checks import assert_close, session
from random_graphs import random_graph
from random_layers import random_layer

import graphferry as gf
from graphferry.accuracy import TOLERANCES, compare

pytestmark = pytest.mark.usefixtures("cuda")


def sample(items, every):
    """One in `every` by default, the rest under the slow marker."""
    return [pytest.param(item, marks=[pytest.mark.slow] if n % every else []) for n, item in enumerate(items)]


def assert_agrees(engine, model, feeds, tolerance=2e-5):
    """Where ONNX Runtime refuses the inputs, we may too."""
    oracle = session(model) if not callable(model) else None
    for feed in feeds:
        try:
            wanted = oracle.run(None, feed) if oracle else model(feed)
        except Exception:
            with contextlib.suppress(gf.Error):
                engine.run(feed)
            continue
        for got, want in zip(engine.run(feed).values(), wanted, strict=True):
            assert_close(got, want, tolerance)


@pytest.mark.parametrize("seed", sample(range(600), 15))
def test_random_graph(seed):
    model, feeds = random_graph(seed)
    assert_agrees(gf.compile(model, "cuda"), model, feeds[:: 1 if seed % 2 else -1])


@pytest.mark.parametrize("seed", sample(range(600, 750), 15))
def test_random_graph_in_float16(seed):
    model, feeds = random_graph(seed)
    assert_agrees(gf.compile(model, "cuda", "fp16"), model, feeds, TOLERANCES["fp16"])


@pytest.mark.parametrize("seed", sample(range(840), 15))
def test_random_layer(seed):
    case = random_layer(seed)
    assert_agrees(gf.compile(model := case.model(), "cuda"), model, case.feeds())


COMPARABLE = [case for case in CASES if not case.reference and not case.leaves]
DYNAMIC = [case for case in COMPARABLE if len(case.feeds()) > 1]


@pytest.mark.parametrize("case", sample(DYNAMIC, 6), ids=repr)
def test_one_engine_at_awkward_sizes(case):
    """All sizes 1, all equal, all different, and back."""
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    runs = [(1, 1, 1, 1), (4, 4, 4, 4), (2, 9, 5, 6), (3, 1, 7, 1), (1, 6, 1, 2), (0, 5, 8, 3), (2, 2, 3, 0)]
    if case.name.startswith(("lstm", "gru", "rnn")):  # Given nothing, ONNX Runtime aborts or returns stale memory.
        runs = list(filter(all, runs))
    if "padding" in case.name:  # Its mask needs a one and a zero in each row.
        runs = [run for run in runs if run[3] > 1]
    feeds = []
    for run in rng.permutation(runs):
        sizes = dict(zip("nhwl", run.tolist(), strict=True))

        def resized(spec, sizes=sizes):
            shape = [sizes.get(n.name, n.sizes[0]) if isinstance(n, Dim) else n for n in spec.shape]
            return dataclasses.replace(spec, shape=shape).array(rng, 0)

        feeds.append({name: resized(spec) for name, spec in case.inputs.items()})
    assert_agrees(gf.compile(model := case.model(), "cuda"), model, feeds)


@pytest.mark.parametrize("case", sample(COMPARABLE, 12), ids=repr)
def test_each_op_with_no_size_known(case):
    model = case.model()
    for x in model.graph.input:
        for dim in x.type.tensor_type.shape.dim:
            dim.Clear()
    assert_agrees(gf.compile(model, "cuda"), model, case.feeds()[::-1])


@pytest.mark.parametrize("order", [1, -1])
def test_sizes_that_broadcast_one_way_then_another(order):
    model = parse("(float[?, ?] a, float[?, ?] b) => (float[?, ?] y) { s = Softmax(a) t = Add(s, b) y = Mul(t, a) }")
    shapes = [(1, 1, 1, 1), (3, 3, 3, 3), (3, 4, 3, 4), (1, 4, 3, 4), (3, 4, 3, 1), (3, 1, 1, 4), (0, 4, 1, 4)]
    engine = gf.compile(model, "cuda")
    assert_agrees(engine, model, [{"a": f32(*s[:2]), "b": f32(*s[2:], seed=1)} for s in shapes[::order]])
    with pytest.raises(gf.Error, match="don't broadcast"):
        engine(f32(3, 4), f32(2, 4))


@pytest.mark.parametrize(("read", "buffers"), [("Identity(h)", 1), ("Slice(h, last, first, rows, last)", 2)])
def test_a_result_takes_its_sources_memory_only_if_each_element_stays_put(read, buffers):
    """Large enough for several blocks, even in the interpreter."""
    model = parse(
        f"""(float[1024, 16] x) => (float[1024, 16] y) {{
            h = MatMul(x, w) mean = ReduceMean(h) r = {read} a = Sub(r, mean) b = Softsign(a) c = Erf(b) d = Mul(c, b)
            y = MatMul(d, v) }}""",
        **{"w": f32(16, 64), "v": f32(64, 16), "last": np.array([-1]), "first": np.array([-2000])},
        rows=np.array([0]),
    )
    engine = gf.compile(model, "cuda")
    assert_agrees(engine, model, [{"x": f32(1024, 16)}])
    (plan,) = engine.program.executors[0].plans
    assert sum(slot.kind == "temporary" for slot in plan.memory) == buffers + 1  # and the mean's


def test_an_input_with_many_readers_is_read_by_one_kernel():
    layers = " ".join(f"p{n} = MatMul(h{n}, w) h{n + 1} = Mul(p{n}, mask)" for n in range(5))
    model = parse(f"(float[N, 16] h0, float[N, 1] mask) => (float[N, 16] h5) {{ {layers} }}", w=f32(16, 16))
    engine = gf.compile(model, "cuda")
    assert_agrees(engine, model, [{"h0": f32(n, 16), "mask": f32(n, 1, seed=n)} for n in (5, 40)])
    (plan,) = engine.program.executors[0].plans
    assert sum(plan.memory[slot].kind == "input" for launch in plan.launches for slot in launch.pointers) == 2


def assert_recorded(folder, tolerance):
    engine = gf.compile(folder, "cuda")
    for path in sorted(folder.glob("inputs*.npz")):
        wanted = np.load(folder / path.name.replace("inputs", "expected")).values()
        for got, want in zip(engine.run(dict(np.load(path))).values(), wanted, strict=True):
            assert (result := compare(got, want, tolerance)).status != "failed", (path, result)
    return engine


@pytest.mark.parametrize("name", ["mtcnn_rnet", "mtcnn_pnet_split", *sample(["", "ppocrv4_det", "ppocrv4_rec"], 3)[1:]])
def test_paddle_model(name, test_data):
    engine = assert_recorded(test_data / "models" / "paddle" / name, TOLERANCES["fp32"])
    assert [segment.backend for segment in engine.placement] == ["cuda"]


@pytest.mark.parametrize("kind", ["paddle-legacy", "paddle-pir"])
def test_paddle_cases(kind, test_data):
    engines = [assert_recorded(folder, 1e-5) for folder in sorted((test_data / "cases" / kind).iterdir())]
    assert sum(engine.compiles for engine in engines) >= len(engines) / 2
