"""PyTorch's own OpInfo samples, each in turn as a live module, a trace or a .pt2 file. `-s` prints the counts."""

import collections
import itertools
import random
import re
import warnings

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves
from torch_checks import Call, assert_close, exported_file, outputs, traced_file

import graphferry as gf

pytestmark = pytest.mark.slow

_FUNCTIONAL = """adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d batch_norm conv1d conv2d conv_transpose2d elu
embedding gelu grid_sample group_norm hardsigmoid hardswish hardtanh instance_norm interpolate layer_norm leaky_relu
linear max_pool2d one_hot pad pixel_shuffle relu scaled_dot_product_attention silu softplus unfold upsample_bilinear
upsample_nearest"""
_OTHERS = """T __getitem__ abs acos acosh add addmm all amax amin any arange asin asinh atan atan2 atanh bitwise_and
bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm bool cat ceil chunk clamp clamp_max
clamp_min constant_pad_nd cos cosh cumprod div einsum eq erf erfc erfinv exp expand expand_as expm1 flatten flip float
floor floor_divide full_like gather ge grid_sampler_2d gt index_put index_select int le log log1p logical_not
logical_or lt matmul max maximum mean min minimum mode mul ne neg norm ones ones_like permute pow prod reciprocal
remainder repeat reshape reshape_as round rsqrt rsub scatter scatter_add select sigmoid sign sin sinh slice softmax
split split_with_sizes sqrt square squeeze stack sub sum t tan tanh to transpose unsqueeze view view_as where zeros
zeros_like"""
NAMES = _OTHERS.split() + [f"nn.functional.{name}" for name in _FUNCTIONAL.split()]
MOST_SAMPLES = 60  # for one op and type; max_pool2d has 1,440
TYPES = (torch.float32, torch.int64, torch.bool)
REFUSED = "supported only on floats|updates its running statistics|applies dropout|needs aten::_linalg_svd"
ROUTES = {"module": lambda module, *_: module, "TorchScript": traced_file, ".pt2": exported_file}


@pytest.fixture(scope="module")
def totals():
    found = collections.Counter()
    yield found
    print("", *(f"{count:6} {kind}" for kind, count in sorted(found.items())), sep="\n")


def samples(name):
    """Each as a label, a module and its tensors."""
    from torch.testing._internal.common_methods_invocations import op_db

    infos = [info for info in op_db if info.name == name]
    assert infos
    for info in infos:
        for dtype in (dtype for dtype in TYPES if dtype in info.supported_dtypes("cpu")):
            found = list(enumerate(info.sample_inputs("cpu", dtype)))
            for number, sample in sorted(random.Random(0).sample(found, min(len(found), MOST_SAMPLES))):
                yield (
                    f"{info.full_name} {dtype} {number}",
                    *_as_module(_most_frequent if name == "mode" else info.op, sample),
                )


def _most_frequent(*args, **kwargs):
    """Which of its places PyTorch gives for the value is arbitrary in a long tensor."""
    return torch.mode(*args, **kwargs).values


def _as_module(function, sample):
    leaves, form = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def call(*tensors):
        rest = iter(tensors)
        args, kwargs = form.unflatten([next(rest) if isinstance(x, torch.Tensor) else x for x in leaves])
        result = function(*args, **kwargs)
        return tuple(result) if isinstance(result, list) else result

    return Call(call).eval(), [x.detach() for x in leaves if isinstance(x, torch.Tensor)]


def _eager(module, inputs):
    """None for a sample that is random, or that changes its arguments."""
    copies = [x.clone() for x in inputs]
    state, want = torch.get_rng_state(), module(*copies)
    same = all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(copies, inputs, strict=True))
    return want if same and torch.equal(state, torch.get_rng_state()) else None


def _verdict(got, want, route):
    try:
        assert_close(got, want)
    except AssertionError:
        # One element near zero has no other to be measured against, and ONNX Runtime's sigmoid is coarse in its tail.
        torch.testing.assert_close([*map(torch.as_tensor, got)], tree_leaves(want), equal_nan=True)
        return "passed only at PyTorch's own tolerance"
    return f"passed from {route}"


@pytest.mark.parametrize("name", NAMES)
def test_samples(name, totals, tmp_path):
    failures, routes, counts = [], itertools.cycle(ROUTES), collections.Counter()
    for label, module, inputs in samples(name):
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            if (want := _eager(module, inputs)) is None or any(y.is_complex() for y in tree_leaves(want)):
                counts["left out: random, complex, or changes its arguments"] += 1
                continue
            try:
                source = ROUTES[route := next(routes)](module, inputs, tmp_path)
            except Exception:  # PyTorch can't save this one.
                route, source = "module", module
            try:
                got = outputs(gf.compile(source, "onnxruntime", example=tuple(inputs), threads=1), inputs)
                counts[_verdict(got, want, route)] += 1
            except (AssertionError, gf.Error) as error:
                if reason := re.search(REFUSED, str(error)):
                    counts[f"refused: {reason[0]}"] += 1
                else:
                    failures.append(f"{label} {route} {[list(x.shape) for x in inputs]}: {error}")
    print(name, dict(counts))
    totals.update(counts)
    assert not failures, "\n".join([f"{len(failures)} failed", *failures])
