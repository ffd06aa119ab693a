"""The tuner may pick any of a kernel's candidates, so each of them has to be right."""

import math

import numpy as np
import pytest
from op_cases_base import Case, H, N, W, f
from op_cases_layers import skip_connection
from test_ops import check

import graphferry as gf
from graphferry.backends.cuda.runtime.plan import Target

H100 = Target("H100", 90, 132, 232448)
SMALL_HOPPER = Target("few processors, so that blocks loop over tiles", 90, 1, 232448)


def linear(g, x, inputs, outputs):
    return g.Add(g.MatMul(x, g.w(inputs, outputs)), g.w(outputs))


def residual_norm(g, x, skip):
    total = g.Add(linear(g, x, 768, 40), skip)
    return [g.LayerNormalization(total, g.w(40), g.w(40)), g.Neg(total)]


def excited(g, x, channels, outputs):
    """The last product scales its left operand as it loads it."""
    y = g.Conv(x, g.w(channels, 8, 1, 1))
    return g.Conv(g.Mul(y, g.Sigmoid(g.GlobalAveragePool(y))), g.w(outputs, channels, 1, 1))


def attention(g, q, k, v):
    return g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), np.float32(0.2))), v)


LAYERS = [
    Case("linear", lambda g, x: g.Relu(linear(g, x, 520, 72)), f(1, 70, 520)),
    Case("one row or more", lambda g, x: g.Relu(linear(g, x, 520, 72)), f(N, 520)),
    Case("excited channels", lambda g, x: excited(g, x, 136, 24), f(N, 8, 1, 2)),
    Case("tall linear", lambda g, x: linear(g, x, 136, 312), f(330, 136)),
    Case("linear into a norm", residual_norm, f(1, 66, 768), f(1, 66, 40)),
    Case("batched", lambda g, a, b: g.MatMul(a, g.Transpose(b, perm=[0, 2, 1])), f(2, 70, 384), f(2, 20, 384)),
    Case("conv", lambda g, x: g.Conv(x, g.w(24, 48, 3, 3), g.w(24), pads=[1] * 4), f(1, 48, 9, 7)),
    Case("skip connection", skip_connection, f(1, 32, 7, 5)),
    Case("depthwise", lambda g, x: g.Conv(x, g.w(8, 1, 5, 5), g.w(8), pads=[2] * 4, group=8), f(1, 8, 5, 28)),
    Case("depthwise, odd width", lambda g, x: g.Conv(x, g.w(8, 1, 3, 3), strides=[1, 2], group=8), f(1, 8, 4, 55)),
    Case("pool", lambda g, x: g.GlobalAveragePool(x), f(1, 3, 150, 131, mean=1)),
    Case("attention", attention, f(1, 1, 70, 24), f(1, 1, 150, 24), f(1, 1, 150, 24)),
]


def check_candidates(case, precision, target, monkeypatch, select=list):
    from graphferry.backends.cuda import building

    tried, most = 0, 1

    def one_each(kernel, now, _):
        nonlocal most
        configs = select(kernel.configs(now, target))
        most = max(most, len(configs))
        return [configs[tried % len(configs)], *configs]  # The others serve if it needs too much shared memory.

    monkeypatch.setenv("GRAPHFERRY_TUNE", "0")
    monkeypatch.setattr(building, "_configs", one_each)
    while tried < most:
        check(case, "cuda", precision)
        tried += 1
    assert most > 1


def one_of_each_kind(configs):
    """The candidates that take different paths through a template; of each, the one with the fewest blocks."""
    kinds = {}
    for config in sorted(configs, key=lambda config: -math.prod(config.tile) / config.split):
        uneven = any(side & (side - 1) for side in config.tile)
        kinds.setdefault((config.split > 1, config.unroll > 1, bool(config.resident), uneven, len(config.tile)), config)
    return list(dict.fromkeys([*kinds.values(), *configs[-1:] * (len(kinds) == 1)]))


@pytest.mark.parametrize("select", [one_of_each_kind, pytest.param(list, marks=pytest.mark.slow, id="all")])
@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
def test_interpreter(case, select, interpreter, monkeypatch):
    check_candidates(case, "fp16", SMALL_HOPPER if "tall" in case.name else H100, monkeypatch, select)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case.name)
def test_gpu(case, precision, monkeypatch):
    from graphferry.backends.cuda.runtime.driver import open_gpu

    real = open_gpu(0).target
    few = Target(real.name, real.architecture, 1, real.shared_bytes)
    check_candidates(case, precision, few if "tall" in case.name else real, monkeypatch)


def test_lanes_of_several_pixels_give_way_on_a_narrow_image(cuda):
    def write(g, x):
        y = g.Conv(x, g.w(8, 8, 1, 1))
        return g.Add(g.Conv(y, g.w(8, 1, 3, 3), pads=[1] * 4, group=8), y)

    model, rng = Case("depthwise", write, f(1, 8, H, W)).model(), np.random.default_rng(0)
    with gf.compile(model, backend="cuda") as engine, gf.compile(model, backend="onnxruntime") as cpu:
        for size in [(3, 28), (84, 1), (28, 3), (12, 7), (9, 9), (2, 45), (300, 2)]:
            x = rng.standard_normal((1, 8, *size), np.float32)
            np.testing.assert_allclose(engine(x), cpu(x), atol=1e-5)
        assert engine.compiles == 1
