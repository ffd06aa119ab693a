"""A NaN wins a maximum, a minimum and a ranking, as in PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch_checks import Call, assert_matches, outputs

import graphferry as gf

CASES = {
    "whole": lambda x: (x.max(), x.min(), x.argmax(), x.argmin(), x.median()),
    "amax": lambda x: (x.amax((1, 3)), x.amin(2, keepdim=True), *x.aminmax(dim=-1), x.norm(math.inf, 3)),
    "places": lambda x: (*x.max(1), *x.min(-1, keepdim=True), x.argmax(-1), x.argmin(2, keepdim=True)),
    "sort": lambda x: (*x.sort(dim=-1, stable=True), *x.sort(dim=2, descending=True, stable=True)),
    "topk": lambda x: (x.topk(3)[0], x.topk(5, 2, largest=False)[0], x.kthvalue(6)[0], x.median(2)[0]),
    "pool": lambda x: (F.max_pool2d(x, 3, 2, 1), F.max_pool1d(x[0], 2), F.max_pool3d(x, 2, ceil_mode=True)),
    "pool_places": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "adaptive": lambda x: (F.adaptive_max_pool2d(x, 1), *F.adaptive_max_pool2d(x, (2, 3), return_indices=True)),
    "scatter": lambda x: tuple(
        x.scatter_reduce(3, torch.arange(x.shape[3]).expand(x.shape) // 3, x.flip(2), kind) for kind in ("amax", "amin")
    ),
    "pointwise": lambda x: (x.maximum(x.flip(3)), x.minimum(x.flip(3)), x.relu(), x.clamp(-1, 1), x.clamp_min(0)),
}


def sample(sizes, share, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(sizes, generator=generator).to(dtype)
    for value in (math.inf, -math.inf, math.nan):
        x[torch.rand(sizes, generator=generator) < share] = value
    return (x,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("case", CASES)
def test_nan_wins(case, dtype):
    samples = [sample((2, 3, 6, 7), share, dtype) for share in (0, 0.02, 0.3)] + [sample((3, 4, 9, 40), 0.03, dtype)]
    samples += [(torch.full((2, 3, 6, 7), value, dtype=dtype),) for value in (-math.inf, math.inf, math.nan)]
    assert_matches(Call(CASES[case]), CASES[case], *samples)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_nan_passes_a_network_also_from_a_written_file(backend, tmp_path):
    pytest.importorskip(backend)
    layers = torch.nn.Conv2d(3, 16, 1), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1), torch.nn.Conv2d(16, 16, 1)
    net, (x,) = torch.nn.Sequential(*layers), sample((1, 3, 16, 16), 0)
    model = gf.load(net, (x,))
    assert [node.op_type for node in model.graph.graph] == ["Conv", "Relu", "MaxPool", "Conv"]  # as the GPU gets it
    model.save(tmp_path / "m.onnx")
    x[0, 0, 5, 5] = x[0, 1, 10, 3] = math.nan
    with (
        gf.compile(tmp_path / "m.onnx", backend) as engine,
        pytest.warns() if backend == "openvino" else torch.no_grad(),
    ):
        np.testing.assert_allclose(outputs(engine, [x])[0], net(x).detach(), atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_nan_wins_on_cuda(case, cuda):
    assert_matches(Call(CASES[case]), CASES[case], sample((2, 3, 6, 7), 0.1), backend="cuda")
