"""What outlives an op or a call: attributes that `forward` sets, and memory that is shared only at some sizes."""

import warnings

import pytest
import torch
from torch_checks import Call, assert_close, assert_matches, outputs

import graphferry as gf


class Remembers(torch.nn.Module):
    kept: torch.Tensor | None
    count: int | None

    def __init__(self):
        super().__init__()
        self.kept, self.count, self.seen = None, None, False


class Previous(Remembers):
    def forward(self, x):
        kept = self.kept
        self.kept = x
        return x - (x if kept is None else kept)


class First(Remembers):
    def forward(self, x):
        kept = self.kept
        if kept is None:
            kept = x.mean()
            self.kept = kept
        return x - kept


class Flag(Remembers):
    def forward(self, x):
        y = x * 2 if self.seen else x * 3
        self.seen = True
        return y


class Counter(Remembers):
    def forward(self, x):
        count = self.count
        count = 1 if count is None else count + 1
        self.count = count
        return x * 2 if count > 5 else x


class FirstSize(Remembers):
    def forward(self, x):
        count = self.count
        if count is None:
            count = x.shape[1]
            self.count = count
        return x / count


class Table(Remembers):
    def forward(self, x):
        kept = self.kept
        if kept is None or kept.shape[0] != x.shape[1]:
            kept = torch.arange(x.shape[1]).cos()
        self.kept = kept
        return x * kept


class LazyTable(Remembers):
    def forward(self, x):
        kept = self.kept
        if kept is None:
            kept = torch.arange(100).cos()
            self.kept = kept
        return x * kept[: x.shape[1]]


class Stash(Remembers):
    def forward(self, x):
        y = x.softmax(1)
        self.kept = y
        return y + 1


class FlagAndBranch(Remembers):
    def forward(self, x):
        if not self.seen:
            self.seen = True
        return x.cumprod(1) if x.sum() > 0 else -x


def scripted(module):
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(module)


ROUTES = pytest.mark.parametrize("route", [lambda module: module, scripted], ids=["live", "scripted"])


@ROUTES
@pytest.mark.parametrize(("kind", "name"), [(Previous, "kept"), (First, "kept"), (Flag, "seen"), (Counter, "count")])
def test_state_between_calls_is_refused_by_name(kind, name, route):
    module = route(kind())
    with pytest.raises(gf.UnsupportedError, match=f"'{name}', so each call depends on the last"):
        gf.load(module, (torch.ones(2, 3),))
    assert (module.kept, module.count, module.seen, module.training) == (None, None, False, True)


@ROUTES
@pytest.mark.parametrize("kind", [Table, LazyTable, Stash, FlagAndBranch])
def test_attributes_that_change_no_result_are_read(kind, route):
    module = route(kind())
    assert_matches(module, kind(), [torch.randn(2, 3)], [torch.randn(2, 3)], [torch.randn(4, 5)])
    assert module.kept is None


@ROUTES
def test_a_size_that_is_kept_from_the_first_call_is_fixed(route):
    model = assert_matches(route(FirstSize()), FirstSize(), [torch.randn(2, 3)], [torch.randn(4, 3)])
    with gf.compile(model, "onnxruntime") as engine, pytest.raises(gf.InputError):
        outputs(engine, [torch.randn(2, 5)])


def through_contiguous(x):
    y = x + 0
    y.t().contiguous().add_(1)
    return y


def through_reshape(x):
    y = x + 0
    y.t().reshape(-1).add_(1)
    return y


def into_copy(x):
    y = x + 0
    copy = y.t().flatten()
    y.mul_(2)
    return copy


@pytest.mark.parametrize("function", [through_contiguous, through_reshape, into_copy])
def test_a_copy_that_size_one_leaves_out(function):
    one, many = [torch.randn(1, 3)], [torch.randn(2, 3)]
    assert_matches(Call(function), function, one, [torch.randn(1, 5)])
    model = assert_matches(Call(function), function, many, [torch.randn(4, 5)])
    with gf.compile(model, "onnxruntime") as engine, pytest.raises(gf.Error, match="the model needs"):
        outputs(engine, one)


def test_size_one_runs_where_no_write_can_show():
    def function(x):
        y = x + 0
        alone = (x * 2).permute(1, 0, 2).contiguous().relu_()  # Its source is never read again.
        return alone, y.transpose(1, 2).contiguous().add_(1), y.transpose(1, 2).reshape(-1).neg_(), y

    model = gf.load(Call(function), (torch.randn(2, 3, 4),))
    with gf.compile(model, "onnxruntime") as engine:
        assert_close(outputs(engine, [x := torch.randn(1, 3, 4)]), function(x))
