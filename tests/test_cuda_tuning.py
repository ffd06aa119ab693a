"""What the tuner keeps, on a stand-in GPU whose kernels take a time that follows from their blocks."""

import math

import numpy as np
import pytest
from onnx_graphs import assert_same, f32, parse, stock
from test_cuda_candidates import H100

import graphferry as gf
from graphferry.assembling import gpu_parts
from graphferry.backends.cuda import building, scaling
from graphferry.backends.cuda.runtime.devices import open_device
from graphferry.backends.cuda.runtime.plan import Binary, describe
from graphferry.backends.cuda.tracing import trace
from graphferry.errors import BackendError, GpuMemoryError

interpreter = pytest.importorskip("graphferry.backends.cuda.runtime.interpreter")

LINEAR = parse("(float[N, 384] x) => (float[N, 384] y) { y = MatMul(x, w) }", w=f32(384, 384) / 20)
POSITIONS = parse(
    """(float[N, S, 64] x) => (float[N, S, 64] y) {
        s = Shape<start=1, end=2>(x) p = Slice(table, zero, s) h = Add(x, p) y = MatMul(h, w)
    }""",
    table=f32(64, 64),
    zero=np.array([0]),
    w=f32(64, 64) / 8,
)


def microseconds(blocks):
    return 1 + abs(math.log(blocks / 100))


class StandIn(interpreter.Interpreter):
    target = H100

    def __init__(self, most_bytes=1 << 40):
        self.timed, self.most_bytes = {}, most_bytes

    def allocate(self, size, pinned=False):
        if size > self.most_bytes:
            raise GpuMemoryError("CUDA failed with CUDA_ERROR_OUT_OF_MEMORY")
        return super().allocate(size)

    def time(self, entrants, rounds=1):
        for (call,) in entrants:
            self.timed.setdefault(call.arguments[-1], set()).add(call.blocks)  # by rows
        return [microseconds(call.blocks) for (call,) in entrants]


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHFERRY_CACHE", str(tmp_path))
    monkeypatch.delenv("GRAPHFERRY_TUNE", raising=False)
    monkeypatch.setattr(building, "compile_all", lambda sources: {source.key: Binary(b"") for source in sources})

    def plan(model, x, device=None):
        _, (part,) = gpu_parts(gf.load(model).graph, "fp32")
        return building.build(trace(part, [x], "fp32"), H100, device, [x])

    return plan


def blocks_at(plan, rows):
    sizes = plan.sizes(describe([np.empty((rows, 384), np.float32)], [])[1])
    return sizes[plan.launches[0].at(sizes).blocks]


def test_each_size_gets_what_was_fastest_there_and_it_is_remembered(tuned):
    first, second = StandIn(), StandIn()
    plan, again = (tuned(LINEAR, f32(128, 384), device) for device in (first, second))
    assert min(first.timed) <= 8 and max(first.timed) >= 1 << 14 and not second.timed
    for rows, tried in first.timed.items():
        assert blocks_at(plan, rows) == blocks_at(again, rows) == min(tried, key=microseconds), rows


def test_a_gpu_short_of_memory_still_builds(tuned):
    device = StandIn(most_bytes=8 << 20)
    assert blocks_at(tuned(LINEAR, f32(128, 384), device), 1 << 14) and 128 < max(device.timed) < 4096


def test_any_other_failure_at_another_size_is_raised(tuned):
    class Failing(StandIn):
        def time(self, entrants, rounds=1):
            if entrants[0][0].arguments[-1] > 128:
                raise BackendError("CUDA failed with CUDA_ERROR_INVALID_VALUE")
            return super().time(entrants, rounds)

    with pytest.raises(BackendError, match="INVALID_VALUE"):
        tuned(LINEAR, f32(128, 384), Failing())


@pytest.mark.gpu
def test_the_driver_tells_a_lack_of_memory_apart():
    with open_device(0) as gpu, pytest.raises(GpuMemoryError):
        gpu.allocate(1 << 44)


def test_trials_keep_to_sizes_that_the_model_takes(tuned):
    x = f32(1, 16, 64)
    plan = tuned(POSITIONS, x)
    larger, smaller = (
        [y.shape[:2] for _, (y,) in scaling.trials(plan, describe([x], [])[1], [x], by)] for by in (2, 0.5)
    )
    assert larger[:10] == [(1, 20), (1, 24), (1, 28), (1, 32), (2, 32), (2, 40), (2, 48), (2, 56), (2, 64), (3, 64)]
    assert larger[-1] == (64, 64) and smaller == [(1, tokens) for tokens in (14, 12, 10, 8, 7, 6, 5, 4, 3, 2, 1)]


@pytest.mark.gpu
def test_the_tilings_tuned_for_other_sizes_are_right(monkeypatch):
    monkeypatch.delenv("GRAPHFERRY_TUNE", raising=False)
    with gf.compile(LINEAR, "cuda", "fp32", f32(128, 384)) as engine:
        for rows in (1, 5, 33, 100, 129, 300, 700, 1500, 3000, 9000, 70000):
            x = f32(rows, 384)
            assert_same([engine(x)], stock(LINEAR, x))
        assert engine.compiles == 1
