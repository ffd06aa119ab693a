"""The openvino backend, and how `auto` chooses on the CPU."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock
from op_cases import CASES
from pass_checks import assert_close, session
from random_graphs import random_graph
from random_layers import random_layer
from test_ops import check

import graphferry as gf
from graphferry import choosing
from graphferry.backends import onnxruntime
from graphferry.backends.openvino import native, runner

lenient = pytest.mark.filterwarnings("ignore:OpenVINO is not exact", "error:OpenVINO gets")
strict = pytest.mark.filterwarnings("error:OpenVINO")
DENSE = parse("(float[N, 64] x) => (float[N, 64] y) { h = MatMul(x, w) y = Relu(h) }", w=f32(64, 64))
MASKED = "(float[2,1] x) => (float[2,1] y) <float low = {-inf}, float zero = {0}> { k = Greater(x, zero) %s }"


def settle(engine, x):
    """Runs it on `x` for long enough to earn a copy for that size, and waits for the copy."""
    adaptive = engine.program.steps[0].runner
    adaptive.adaptive, adaptive._patience = True, 0
    for _ in range(3):
        engine(x)
    adaptive._fixer.join()
    adaptive._patience = np.inf
    return adaptive._fixed.sizes


@lenient
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_op_table(case):
    check(case, "openvino")


DEFAULT_SEEDS = (*range(90, 130), 374, 585, 701, 758)  # It gets the last four wrong, or crashes, if left to itself.
LAYER_SEEDS = (*range(266), *range(267, 450), 1681)  # Likewise the last, at its second size. 266 is no valid model.


@pytest.mark.filterwarnings("ignore:OpenVINO")
@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n not in DEFAULT_SEEDS)) for n in range(800)]
)
def test_random_graph(seed):
    model, feeds = random_graph(seed)
    engine, oracle = gf.compile(model, "openvino", threads=1), session(model)
    for feed in feeds:
        for got, want in zip(engine.run(feed).values(), oracle.run(None, feed), strict=True):
            assert_close(got, want, 2e-5)
    choosing.fix_sizes(engine.program, engine.program.values([feed[spec.name] for spec in engine.inputs]))
    for got, want in zip(engine.run(feed).values(), oracle.run(None, feed), strict=True):
        assert_close(got, want, 2e-5)


@lenient
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.slow] * (56 <= n < 450)) for n in LAYER_SEEDS])
def test_random_layer(seed):
    check(random_layer(seed), "openvino")


@strict
@pytest.mark.parametrize("name", ["ppocrv4_det", "ppocrv4_rec", "mtcnn_rnet"])
def test_real_models_run_wholly_on_it(name, test_data):
    folder = test_data / "models/paddle" / name
    engine = gf.compile(folder, "openvino", threads=1)
    assert [segment.backend for segment in engine.placement] == ["openvino"]
    for n in 0, 1:
        inputs, wanted = dict(np.load(folder / f"inputs{n}.npz")), np.load(folder / f"expected{n}.npz").values()
        assert_same(engine.run(inputs).values(), wanted, 1e-4)
        assert settle(engine, *inputs.values()) == tuple(x.shape for x in inputs.values())
        assert_same(engine.run(inputs).values(), wanted, 1e-4)


@pytest.mark.parametrize(
    ("graph", "fine", "trap"),
    [
        ("(int64[1] x) => (int64[1] y) { y = Mul(x, x) }", [300], [100_000]),
        ("(int64[1] x) => (float[1] y) { y = Cast<to=1>(x) }", [300], [2**40]),
        ("(int32[1] x) => (int32[1] y) { c = Constant<value = int32 {3}>() y = Div(x, c) }", [-7], [2**31 - 1]),
        ("(float[1] x) => (int64[1] y) { y = Cast<to=7>(x) }", [-3.7], [1e12]),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", [1, -1], [1, np.nan]),
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", [3e38, 3e38], [1, -np.inf]),
        ("(float[2] x) => (float[2] y) { r = Sqrt(x) y = Relu(r) }", [1, 2], [1, -2]),
        (MASKED % "w = Where(k, x, low) s = Softmax<axis=1>(w) y = Relu(s)", [[1], [2]], [[1], [-2]]),
        (MASKED % "w = Mul(x, low) r = Relu(w) y = Add(r, x)", [[1], [2]], [[1], [0]]),
    ],
)
def test_values_that_it_would_mistreat(graph, fine, trap, recwarn):
    engine = gf.compile(model := parse(graph), "openvino")
    for count, values in enumerate((fine, trap)):
        x = np.array(values, engine.inputs[0].dtype)
        assert_same([engine(x)], stock(model, x))
        assert sum(caught.category is runner.Inexact for caught in recwarn) == count


def stem(kernel, strides, pads, planes=3, size=(13, 24)):
    graph = f"""(float[2, {planes}, {size[0]}, {size[1]}] x) => (float[2, 4, H, W] y) {{
        y = Conv<strides={[*strides]}, pads={[*pads]}>(x, w, b)
    }}"""
    return parse(graph, w=f32(4, planes, *kernel), b=f32(4)), f32(2, planes, *size)


@strict
@pytest.mark.parametrize(
    ("layer", "rewritten"),
    [
        (((3, 3), (2, 2), (1, 1, 1, 1)), True),
        (((3, 3), (2, 2), (0, 0, 1, 1)), True),
        (((3, 3), (2, 2), (0, 0, 0, 0)), True),
        (((4, 4), (4, 4), (0, 0, 0, 0), 2), True),
        (((2, 5), (1, 3), (2, 2, 0, 4)), True),
        (((3, 1), (3, 2), (1, 0, 1, 3)), True),
        (((3, 3), (2, 2), (1, 1, 1, 1), 3, (13, 23)), False),
        (((7, 7), (2, 2), (3, 3, 3, 3)), False),
        (((3, 3), (2, 1), (1, 1, 1, 1)), False),
    ],
)
def test_a_first_convolution_reads_the_planes_as_they_lie(layer, rewritten, monkeypatch):
    model, x = stem(*layer)
    monkeypatch.setattr(native, "Compiled", compiled := mock.Mock(wraps=native.Compiled))
    assert_same([gf.compile(model, "openvino")(x)], stock(model, x))
    assert (b"Transpose" in compiled.call_args.args[0]) == rewritten


@lenient
def test_an_infinite_pixel_reaches_only_its_own_windows():
    model, x = stem((3, 3), (2, 2), (1, 1, 1, 1))
    x[0, 0, 4, 4] = np.inf
    assert_same([gf.compile(model, "openvino")(x)], stock(model, x))


@strict
@pytest.mark.parametrize("stray", [10, -11])
@pytest.mark.parametrize("index", ["Identity", "Neg"])
def test_a_stray_index_is_an_error(index, stray):
    body = f"j = {index}(i) [lookup] a = Gather(table, j) b = Gather(longer, j) y = Add(a, b)"
    model = parse(f"(int64[N] i) => (float[N, 4] y) {{ {body} }}", table=f32(10, 4), longer=f32(20, 4))
    engine, sign = gf.compile(model, "openvino"), -1 if index == "Neg" else 1
    assert_same([engine(sign * np.int64([9, -10]))], stock(model, sign * np.int64([9, -10])))
    with pytest.raises(gf.Error, match="lookup"):
        engine(sign * np.int64([0, stray]))


@strict
def test_declined_nodes_are_reported_and_the_engine_is_saved(tmp_path):
    model = parse("(float[N] x) => (float[N] y) { a = Neg(x) [soft] b = Softplus(a) y = Tanh(b) }")
    gf.compile(model, "openvino").save(tmp_path / "m.gfe")
    with gf.load_engine(tmp_path / "m.gfe") as engine:
        assert [segment.backend for segment in engine.placement] == ["openvino", "onnxruntime", "openvino"]
        assert list(engine.placement[1].reasons) == ["soft"]
        assert_same([engine(f32(5))], stock(model, f32(5)))


@strict
def test_threads_keep_their_own_results():
    engine, inputs = gf.compile(DENSE, "openvino", threads=1), [f32(1 + n % 7, 64, seed=n) for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine, inputs))
    assert_same(results, [np.maximum(x @ f32(64, 64), 0) for x in inputs])


def test_a_model_that_it_gets_wrong_moves_to_onnx_runtime(monkeypatch):
    run = native.Compiled.run
    monkeypatch.setattr(native.Compiled, "run", lambda self, xs: run(self, [xs[0][::-1].copy()]))
    engine = gf.compile(DENSE, "openvino", threads=1)
    engine(np.ones((3, 64), np.float32))  # A warm-up, which hides the fault.
    with pytest.warns(runner.Inexact, match="gets this model wrong"):
        results = [engine(f32(3, 64)) for _ in range(2)]
    assert_same(results, stock(DENSE, f32(3, 64)) * 2)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_failed_run_does_not_crash_a_later_model(threads):
    """The first of these fails inside OpenVINO. glibc scribbles on freed memory, so that a use of it shows."""
    code = f"""
import graphferry as gf
from random_layers import random_layer
for case in map(random_layer, (1673, 1675, 1676)):
    engine = gf.compile(case.model(), "openvino", threads={threads})
    for feed in case.feeds():
        engine.run(feed)
"""
    environment, here = os.environ | {"MALLOC_PERTURB_": "85"}, Path(__file__).parent
    ended = subprocess.run([sys.executable, "-c", code], env=environment, cwd=here, capture_output=True)
    assert ended.returncode == 0 and b"not exact" in ended.stderr, ended.stderr


def test_its_telemetry_is_never_loaded():
    code = """
import sys, types
from graphferry.backends.openvino.native import core
core()
print([name for name in sys.modules if "telemetry" in name or "ovc" in name])
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model="still there")
from openvino import convert_model
print(convert_model)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines() == ["[]", "still there"]


def slowed(monkeypatch, kind, seconds, change=lambda y: y):
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda *args: time.sleep(seconds) or [change(y) for y in run(*args)])


@pytest.mark.parametrize(
    ("delay", "change", "chosen"),
    [(0, np.copy, "openvino"), (0.1, np.copy, "onnxruntime"), (0, np.negative, "onnxruntime")],
)
def test_auto_takes_the_faster_backend_if_it_agrees(delay, change, chosen, monkeypatch):
    slowed(monkeypatch, onnxruntime.Runner, 0.02)
    slowed(monkeypatch, runner.Runner, delay, change)
    monkeypatch.setattr(choosing, "_FEWEST_RUNS", 3)
    engine = gf.compile(DENSE, threads=1)
    assert engine.backend == engine.placement[0].backend == chosen
    assert_same([engine(f32(3, 64))], stock(DENSE, f32(3, 64)))


@pytest.mark.parametrize("backend", ["openvino", "auto"])
def test_a_fault_at_a_later_size_is_caught(backend, monkeypatch):
    run = native.Compiled.run
    monkeypatch.setattr(native.Compiled, "run", lambda self, xs: run(self, [xs[0] + (len(xs[0]) == 5)]))
    slowed(monkeypatch, onnxruntime.Runner, 0.02)
    monkeypatch.setattr(choosing, "_FEWEST_RUNS", 3)
    engine = gf.compile(DENSE, backend, example=(f32(3, 64),), threads=1)
    assert engine.backend == "openvino"
    assert_same([engine(f32(3, 64))], stock(DENSE, f32(3, 64)))
    with pytest.warns(runner.Inexact, match="gets this model wrong"):
        results = [engine(f32(5, 64)) for _ in range(3)]
    assert_same(results, stock(DENSE, f32(5, 64)) * 3)


@strict
def test_a_size_that_keeps_coming_gets_a_copy_of_its_own(monkeypatch):
    engine, run, used = gf.compile(DENSE, "openvino", threads=1), runner._Watched.run, []
    assert settle(engine, f32(3, 64)) == ((3, 64),) and settle(engine, f32(5, 64)) == ((5, 64),)
    monkeypatch.setattr(runner._Watched, "run", lambda self, inputs: used.append(self.sizes) or run(self, inputs))
    for x in f32(5, 64, seed=1), f32(3, 64, seed=2):
        assert_same([engine(x)], stock(DENSE, x))
    assert used == [((5, 64),), None]


@strict
def test_a_copy_that_differs_is_dropped(monkeypatch):
    run = runner._Watched.run
    monkeypatch.setattr(runner._Watched, "run", lambda self, xs: run(self, [xs[0] + (self.sizes is not None)]))
    engine = gf.compile(DENSE, "openvino", threads=1)
    assert settle(engine, f32(3, 64)) is None
    assert_same([engine(f32(3, 64))], stock(DENSE, f32(3, 64)))


def test_without_openvino(monkeypatch):
    monkeypatch.setattr(native, "installed", lambda: False)
    monkeypatch.setattr(native, "core", native.core.__wrapped__)
    report = gf.benchmark(DENSE, runs=1, threads=1)
    assert report.backend == "onnxruntime" and "pip install" in report.skipped["openvino"]


def test_auto_times_openvino_alone_on_an_input_that_says_nothing(monkeypatch):
    slowed(monkeypatch, onnxruntime.Runner, 0.005)
    assert gf.compile(DENSE, example=(np.zeros((3, 64), np.float32),), threads=1).backend == "openvino"


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_threads_are_pinned_only_if_they_take_every_core():
    model = parse("(float[64, 64] x) => (float[64, 64] y) { y = MatMul(x, x) }")
    runners = [gf.compile(model, "openvino", threads=n).program.steps[0].runner for n in (1, None)]
    assert [runner._general._native._compiled.get_property("ENABLE_CPU_PINNING") for runner in runners] == [False, True]


@pytest.mark.parametrize(("leads", "wins"), [([3], True), ([0.7, 1.2, 1.2, 1.2, 1.2], True), ([0.8, 0.8], False)])
def test_one_disturbed_turn_does_not_decide_the_race(leads, wins, monkeypatch):
    times = [seconds for lead in leads for seconds in (lead, 1)]
    monkeypatch.setattr(choosing, "_seconds", lambda *_: times.pop(0))
    assert choosing._wins(None, None, []) == wins and not times
