"""Repeated calls with torch's tensors, in the interpreter: host tensors stand in for those on a GPU."""

import pytest
from onnx_graphs import assert_same, f32, parse, stock

import graphferry as gf

torch = pytest.importorskip("torch")

# Each input is read by two kernels, and the outputs differ in shape and type.
MODEL = parse(
    """(float[N, 8] a, float[N, 8] b) => (float[N, 8] y, int64[N, 1] z) {
        s = Sub(a, b) h = MatMul(s, w) m = Mul(h, b) t = MatMul(m, w) y = Add(t, a) z = ArgMax<axis=1>(y)
    }""",
    w=f32(8, 8),
)


@pytest.fixture(params=[True, False], ids=["in the context", "outside it"])
def engine(request, interpreter, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", torch._C._dynamo.guards._empty_strided_cpu)
    with gf.compile(MODEL, "cuda") as engine:
        monkeypatch.setattr(engine.program.lone_executor.device, "is_current", lambda: request.param, raising=False)
        engine(torch.ones(3, 8), torch.ones(3, 8))
        monkeypatch.setattr(engine.program, "run", None)  # Only the shortcut is left.
        yield engine


def test_each_call_reads_and_writes_its_own_tensors(engine):
    p, q, r = torch.from_numpy(f32(3, 3, 8)).clone()
    calls = [(p, q), (p, q), (p, r), (q, r), (r, q), (p, p)]
    for (a, b), results in zip(calls, [engine(*inputs) for inputs in calls], strict=True):
        assert_same([y.numpy() for y in results], stock(MODEL, a.numpy(), b.numpy()))


def test_given_buffers_are_filled(engine):
    a, b = torch.from_numpy(f32(2, 3, 8)).clone()
    for out in [{"y": torch.zeros(3, 8), "z": torch.full((3, 1), -1)} for _ in range(2)]:
        engine.run({"a": a, "b": b}, out)
        assert_same([y.numpy() for y in out.values()], stock(MODEL, a.numpy(), b.numpy()))
