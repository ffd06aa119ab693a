"""torch.compile with graphferry as its backend gives eager PyTorch's results, and keeps its side effects."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_checks import assert_close
from torch_op_cases import seeded

import graphferry as gf
from graphferry import dynamo


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The engines that were built."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    engines, build = [], gf.compile
    monkeypatch.setattr(gf, "compile", lambda *args, **kwargs: engines.append(build(*args, **kwargs)) or engines[-1])
    with torch.no_grad():
        yield engines


def compiled(function, **options):
    return torch.compile(function, backend=dynamo.backend, **options)


def network():
    layers = seeded(nn.Conv2d, 3, 4, 3), seeded(nn.BatchNorm2d, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, seeded(nn.LayerNorm, 16), seeded(nn.Linear, 16, 5)).eval()


def check(fast, slow, *inputs):
    got, want = fast(*copy.deepcopy(inputs)), slow(*copy.deepcopy(inputs))
    assert type(got) is type(want)
    assert_close([np.asarray(torch.as_tensor(y).cpu()) for y in torch.utils._pytree.tree_leaves(got)], want)


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert EntryPoint("", project["entry-points"]["torch_dynamo_backends"]["graphferry"], "").load() is dynamo.backend


@pytest.mark.parametrize(("dynamic", "count"), [(None, 2), (True, 1)])
def test_new_sizes_need_no_new_engine(dynamic, count, builds):
    model = network()
    fast = compiled(model, dynamic=dynamic)
    for sizes in [(2, 3, 8, 9), (4, 3, 11, 7), (5, 3, 9, 12)]:
        check(fast, model, torch.randn(sizes))
    assert len(builds) == count
    assert [len(engine.inputs) for engine in builds] == [1] * count


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.mul_(-2),
        lambda model: model[0].weight.data[1].zero_(),
        lambda model: model[1].running_var.numpy().fill(3),
        lambda model: setattr(model[1].weight, "data", model[1].bias.data),
        lambda model: setattr(model[-1], "weight", nn.Parameter(torch.randn(5, 16))),
        lambda model: model.load_state_dict({name: x + 1 for name, x in model.state_dict().items()}),
    ],
)
def test_changed_weights_are_seen_by_every_graph(change, builds):
    model, x = network(), torch.randn(2, 3, 8, 8)
    first, second = compiled(model), compiled(lambda x: -model(x))
    for _ in range(2):
        check(first, model, x)
        check(second, lambda x: -model(x), x)
    assert len(builds) == 2
    change(model)
    check(first, model, x)
    check(second, lambda x: -model(x), x)


def test_unchanged_weights_are_not_read_again(monkeypatch):
    model, x = network(), torch.randn(2, 3, 8, 8)
    address, fast = model[0].weight.data_ptr(), compiled(model)
    fast(x)
    monkeypatch.setattr(dynamo.CompiledGraph, "_engine_for", None)
    check(fast, model, x)
    assert model[0].weight.data_ptr() == address


def test_weights_that_keep_changing_become_inputs(builds):
    model = seeded(nn.Linear, 4, 3)
    fast = compiled(lambda x: model(x))
    for _ in range(8):
        model.bias += 1
        check(fast, model, torch.randn(2, 4))
    assert [len(engine.inputs) for engine in builds] == [1, 1, 1, 1, 2]


def test_weights_in_numpys_memory():
    model, bias = network(), np.zeros(5, np.float32)
    model[-1].bias.data = torch.from_numpy(bias)
    fast = compiled(model)
    for _ in range(2):
        check(fast, model, torch.randn(2, 3, 8, 8))
        bias += 5


def test_inference_mode(builds):
    with torch.inference_mode():
        model = network()
        check(compiled(model), model, torch.randn(2, 3, 8, 8))
    assert len(builds[0].inputs) == 1


def test_numbers_that_change():
    def function(x, count, factor):
        return {"scaled": x[:count] * factor, "size": x.shape[0] + count}

    fast = compiled(function)
    for count in range(2, 10):
        check(fast, function, torch.randn(10 + count, 2), count, count / 7)


def test_arguments_and_buffers_are_changed_in_place():
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return self.total + 1

    ours, theirs, x = compiled(Total()), Total(), torch.randn(2, 3)
    y = x.clone()
    for _ in range(3):
        assert_close([ours(x).numpy(), x.numpy(), ours.total.numpy()], [theirs(y), y, theirs.total])


def test_overlapping_arguments_are_refused():
    x = torch.ones(4)
    with pytest.raises(gf.InputError, match="overlaps"):
        compiled(lambda a, b: a.add_(1) + b)(x[:3], x[1:])


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_stay_views_across_a_graph_break(dynamic):
    def function(x):
        y, z = x + 1, (x * 2).t()
        views = x[1:, 1], y[1].expand(2, -1), z[1:], z[:, 1]
        torch._dynamo.graph_break()
        views[0].zero_()
        y.mul_(3)
        views[3].neg_()
        return x, y, views

    fast = compiled(function, dynamic=dynamic)
    for sizes in [(3, 4), (5, 6)]:
        check(fast, function, torch.randn(sizes))


def test_a_backward_pass_is_an_error():
    with torch.enable_grad():
        y = compiled(network())(torch.randn(2, 3, 8, 8))
        with pytest.raises(gf.Error, match="for inference"):
            y.sum().backward()


def test_an_unknown_op_or_option_is_named():
    with pytest.raises(gf.UnsupportedError, match="linalg_matrix_exp"):
        compiled(lambda x: torch.linalg.matrix_exp(x))(torch.randn(3, 3))
    with pytest.raises(Exception, match="unknown option 'speed'"):
        compiled(torch.sin, options={"speed": 11})(torch.randn(3))


def test_on_the_cuda_backend(cuda, builds, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = network(), torch.randn(2, 3, 8, 8)
    twin = copy.deepcopy(model).to(device)
    fast = compiled(twin, options={"backend": "cuda"})
    for _ in range(2):
        assert fast(x.to(device)).device.type == device
        check(lambda x: fast(x.to(device)), model, x)
        for each in (model, twin):
            each[0].weight.data.neg_()
    assert [(len(engine.inputs), [part.backend for part in engine.placement]) for engine in builds] == [
        (1, ["cuda"])
    ] * 2
