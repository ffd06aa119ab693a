"""Each op matches eager PyTorch from a traced file and from a .pt2 file, at the example's sizes and at others."""

import numpy as np
import pytest
import torch
from torch_checks import Call, assert_matches, exported_file, outputs, traced_file
from torch_op_cases import CASES, SIZES

import graphferry as gf

ROUTES = pytest.mark.parametrize("save", [traced_file, exported_file])
# torch.export itself fixes some sizes, or limits them to one side of a bound. These are second sizes that it allows.
EXPORTED_SIZES = {name: {"h": 7} for name in ("gru", "lstm", "rnn")}
EXPORTED_SIZES |= {"affine_grid": {"h": 7, "w": 8}, "max_pool2d": {"h": 11}, "slice": {"n": 2, "w": 7}}
# Earlier versions do so for more ops.
FIXED_BEFORE_2_13 = ("avg_pool2d", "max_pool2d with indices", "im2col", "embedding_bag")


def prepared(name, second):
    function, *makers = CASES[name]
    second = SIZES[0] if torch.__version__ < "2.13" and name in FIXED_BEFORE_2_13 else second
    torch.manual_seed(1)
    return Call(function).eval(), [[make(sizes) for make in makers] for sizes in (SIZES[0], SIZES[1] | second)]


@ROUTES
@pytest.mark.parametrize("name", CASES)
def test_op(name, save, tmp_path):
    module, samples = prepared(name, EXPORTED_SIZES.get(name, {}) if save is exported_file else {})
    with torch.no_grad():
        path = save(module, samples[0], tmp_path)
    assert_matches(path, module, *samples)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_op_of_a_live_module_on_cuda(name, interpreter):
    module, samples = prepared(name, {})
    assert_matches(module, module, *samples, backend="cuda")


@ROUTES
def test_random_ops_keep_their_distributions(save, tmp_path):
    module = Call(
        lambda x: (torch.bernoulli(x), torch.empty_like(x).uniform_(2, 4), torch.rand_like(x), torch.rand_like(x))
    )
    engine = gf.compile(save(module, [torch.full((5, 6), 0.25)], tmp_path), "onnxruntime")
    coins, uniform, first, second = outputs(engine, [torch.full((200, 300), 0.25)])
    assert coins.shape == uniform.shape == (200, 300)
    assert coins.dtype == uniform.dtype == np.float32
    assert set(np.unique(coins)) == {0, 1}
    assert coins.mean() == pytest.approx(0.25, abs=0.01)
    assert np.quantile(uniform, [0, 0.5, 1]) == pytest.approx([2, 3, 4], abs=0.03)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.03
