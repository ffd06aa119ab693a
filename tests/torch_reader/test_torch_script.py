"""Scripted code keeps its branches and loops. Each sample takes another path, or another number of steps."""

import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_checks import assert_matches, exported_file, scripted_file, traced_file
from torch_op_cases import seeded

import graphferry as gf


def branch_on_data(x):
    if bool(x.sum() > 0):
        return x * 2
    return x[:1] - 1


def branch_on_size(x):
    y = x.t() if x.size(0) > 3 else x + 1
    if x.size(1) == 4 and not x.numel() > 100:
        y = y.relu()
    return y


def loop_over_rows(x):
    total = torch.zeros(x.size(1))
    for i in range(len(x)):
        total = total * 0.5 + x[i] * i
    return total


def loop_that_appends(x):
    rows = []
    for i in range(int(x.abs().max()) + 1):
        rows.append(x * float(i))
    return torch.cat(rows, 1), torch.stack(rows), rows[-1], len(rows)


def loop_until(x):
    steps = 0
    while bool(x.abs().max() > 0.01):
        x = x / 2
        steps += 1
        if steps == 9:
            break
    return x, steps


def loop_that_skips(x):
    y = x.clone()
    for i in range(1, x.size(0), 2):
        if float(y[i, 0]) < 0:
            continue
        for j in range(x.size(1)):
            y[i, j] += y[i - 1, j]
    return y


def loop_that_grows(x):
    y = x[:1]
    for row in x:
        y = torch.cat([y, (y.sum(0) + row)[None]])
    return y


def loop_over_parts(x):
    return torch.stack([part.sum() for part in x.unbind(0)]), torch.cat([2 * part for part in x.split(2, 1)], 1)


def early_return(x):
    for i in range(x.size(0)):
        if bool(x[i, 0] > 0):
            return x[i], i
    return x[0] * 0, -1


def optional_state(x):
    state: Tensor | None = None
    for i in range(x.size(0)):
        state = x[i] if state is None else torch.tanh(state + x[i])
    assert state is not None
    return state


def arithmetic_on_sizes(x):
    rows, columns = x.shape
    scale = float(columns) ** -0.5 + rows / 3 + (-rows) // 2 + (-rows) % 3 + min(rows, columns)
    return x * scale, torch.tensor([rows, columns * 2]), torch.as_tensor(x.numel()), x.dim()


def implicit_numbers(x):
    return x.narrow(1, (x[0, 0] > 0).long(), 2), F.leaky_relu(x) + torch.full([2], x.max())[0]


def tensors_as_numbers(x):
    return x.select(1, (x[0, 0] > 0).long()), x * torch.ops.aten.FloatImplicit(x.max())


def ranges_to_a_size(x):
    """A trace or an export would fix these bounds."""
    return torch.range(0, x.size(1) / 10, 0.1), torch.range(x.size(0), 0, -2, dtype=torch.int64)


def functional_layers(x):
    image = x[None, None]
    pooled = F.adaptive_avg_pool2d(F.interpolate(image, scale_factor=2.0, mode="bilinear"), [3, x.size(1)])
    return F.dropout(F.normalize(pooled), 0.5, False), F.batch_norm(image, torch.ones(1), torch.ones(1)), x.T


def containers(x):
    parts = {"a": x, "b": -x}
    if bool(x.sum() > 0):
        parts["a"] = x * 3
    for row in x:
        parts.update({"b": parts["b"] + row})
    return [parts[key] for key in ["b", "a"]]


def doubled(x: Tensor | list[Tensor]) -> Tensor:
    if isinstance(x, list):
        return torch.cat(x) * 2
    return x * 2


def on_types(x):
    return doubled(x), doubled([x, -x])


def copy_to_sizes_from_data(x):
    rows = int(x.abs().max()) % 3 + 1
    padded = torch.zeros(int(math.ceil(rows / 2) * 2), x.size(1))
    padded[:rows].copy_(x[:1].repeat(rows, 1))
    order = [3, 2, 1]
    order.remove(2)
    return padded * len(order)


FUNCTIONS = [branch_on_data, branch_on_size, loop_over_rows, loop_that_appends, loop_until, loop_that_skips]
FUNCTIONS += [loop_that_grows, loop_over_parts, early_return, optional_state, arithmetic_on_sizes, implicit_numbers]
FUNCTIONS += [functional_layers, containers, on_types, copy_to_sizes_from_data, tensors_as_numbers, ranges_to_a_size]


def samples():
    torch.manual_seed(0)
    return [[torch.randn(3, 4) + 1], [torch.randn(6, 5) * 3 - 1], [-torch.rand(1, 7) / 200], [torch.randn(20, 4)]]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_scripted_function(function, tmp_path):
    path = scripted_file(function, tmp_path)
    model = assert_matches(path, torch.jit.load(path), *samples())
    assert all(isinstance(size, str) for size in model.inputs[0].shape)


@pytest.mark.parametrize("function", [branch_on_data, loop_that_appends])
def test_control_flow_on_cuda_and_in_a_written_file(function, tmp_path, interpreter):
    assert_matches(scripted_file(function, tmp_path), function, *samples()[:2], backend="cuda").save(
        tmp_path / "m.onnx"
    )
    assert_matches(tmp_path / "m.onnx", function, *samples())


class Result(NamedTuple):
    last: Tensor
    steps: Tensor


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = seeded(nn.LSTMCell, 4, 4), seeded(nn.BatchNorm1d, 4)
        self.blocks = nn.ModuleList([seeded(nn.Linear, 4, 4), nn.Dropout()])

    def forward(self, x, repeats: int = 2, mask: Tensor | None = None):
        h = c = torch.zeros(x.size(1), 4)
        steps = []
        for t in range(x.size(0) * repeats):
            h, c = self.cell(x[t % x.size(0)], (h, c))
            for block in self.blocks:
                h = block(h)
            steps.append(self.norm(h) if mask is None else h * mask)
        return Result(h, torch.stack(steps))


def test_a_module_saved_in_training_mode_with_a_number_as_input(tmp_path):
    path = scripted_file(Cell().train(), tmp_path)
    model = assert_matches(path, Cell().eval(), [torch.randn(3, 2, 4), 1], [torch.randn(5, 3, 4), 3])
    assert [x.name for x in (*model.inputs, *model.outputs)] == ["x", "repeats", "last", "steps"]


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.TransformerEncoderLayer, nn.Conv1d, nn.GroupNorm])
def test_scripted_layer(layer, tmp_path):
    module = seeded(layer, *{nn.Conv1d: (4, 2, 2), nn.GroupNorm: (2, 4)}.get(layer, (4, 2)))
    holder = Recurrent(module) if layer in (nn.GRU, nn.LSTM) else module
    assert_matches(scripted_file(holder, tmp_path), holder, [torch.randn(3, 4, 4)], [torch.randn(5, 4, 4)])


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


def test_frozen_module(tmp_path):
    module = nn.Sequential(seeded(nn.Conv2d, 3, 4, 3), seeded(nn.BatchNorm2d, 4), nn.ReLU(inplace=True)).eval()
    torch.jit.freeze(torch.jit.script(module)).save(tmp_path / "frozen.pt")
    assert_matches(tmp_path / "frozen.pt", module, [torch.randn(1, 3, 5, 5)], [torch.randn(2, 3, 6, 7)])


def test_a_trace_needs_no_example(tmp_path):
    module, inputs = seeded(nn.Embedding, 9, 3), [torch.randint(9, (2, 5))]
    assert_matches(traced_file(module, inputs, tmp_path), module, inputs, [torch.randint(9, (3, 4))], example=False)


def test_an_assertion_on_sizes_stays_an_error(tmp_path):
    def function(x):
        assert x.size(0) % 3 == 0, "rows come in threes"
        return x + 1

    engine = gf.compile(assert_matches(scripted_file(function, tmp_path), function, *samples()[:2]), "onnxruntime")
    with pytest.raises(gf.Error, match="x_dim0"):
        engine(torch.zeros(4, 4))


def test_an_empty_selection_of_another_rank_is_an_error(tmp_path):
    def function(x):
        kept = x[x[:, 0] > 0]
        if kept.size(0) > 0:
            kept = kept.unsqueeze(1)
        return kept

    first, second, nothing, _ = samples()
    engine = gf.compile(assert_matches(scripted_file(function, tmp_path), function, first, second), "onnxruntime")
    with pytest.raises(gf.Error, match="isn't empty"):
        engine(*nothing)


class History(nn.Module):
    seen: list[int]

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.size(0))
        return x * len(self.seen)


def rank_varies(x):
    return x[0] if bool(x.sum() > 0) else x


def argument_from_data(x):
    return F.pad(x, [1, 1], value=float(x[0, 0]))


@pytest.mark.parametrize(
    ("source", "reason"),
    [(History(), "'seen', so each call"), (rank_varies, "rank of a variable"), (argument_from_data, "pad.*from data")],
)
def test_what_has_no_graph_is_refused(source, reason, tmp_path):
    with pytest.raises(gf.UnsupportedError, match=reason):
        gf.load(scripted_file(source, tmp_path), (torch.ones(2, 3),))


class Structured(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * 2, (x,))
        start = (torch.tensor(0), y)
        return torch.while_loop(lambda n, y: (y.abs().sum() < 99) & (n < 9), lambda n, y: (n + 1, y * 2), start)


@pytest.mark.parametrize("route", ["module", "pt2"])
def test_cond_and_while_loop(route, tmp_path):
    def plain(x):
        n, y = 0, x.sin() if x.sum() > 0 else x * 2
        while y.abs().sum() < 99 and n < 9:
            n, y = n + 1, y * 2
        return n, y

    source = Structured() if route == "module" else exported_file(Structured(), samples()[0], tmp_path)
    assert_matches(source, plain, *samples()[:2])


class Plain(nn.Module):
    def forward(self, x):
        return branch_on_data(x)


def test_a_live_module_that_branches_on_data():
    assert_matches(Plain(), branch_on_data, *samples())
