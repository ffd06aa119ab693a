"""Compares a converted model with eager PyTorch, by each route that a model can take."""

import warnings

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

import graphferry as gf
from graphferry.accuracy import OP_TOLERANCES, compare


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *xs):
        result = self.function(*xs)
        return tuple(tree_leaves(result)) if isinstance(result, tuple) else result


def traced_file(module, inputs, folder):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(module, tuple(inputs), check_trace=False, strict=False).save(folder / "traced.pt")
    return folder / "traced.pt"


def scripted_file(function, folder):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(function).save(str(folder / "scripted.pt"))
    return folder / "scripted.pt"


def exported_file(module, inputs, folder):
    """With every size dynamic that PyTorch finds can be."""
    dynamic = torch.export.ShapesCollection()
    for x in tree_leaves(inputs):
        dynamic[x] = [torch.export.Dim.AUTO] * x.ndim
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(module, tuple(inputs), dynamic_shapes=dynamic), folder / "exported.pt2")
    return folder / "exported.pt2"


def outputs(engine, inputs):
    arrays = [np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in tree_leaves(inputs)]
    return list(engine.run({spec.name: x for spec, x in zip(engine.inputs, arrays, strict=True)}).values())


def assert_close(got, want, tolerance=OP_TOLERANCES["fp32"]):
    want = [np.asarray(y.detach() if isinstance(y, torch.Tensor) else y) for y in tree_leaves(want) if y is not None]
    assert len(got) == len(want)
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        result = compare(a, b, tolerance)
        assert result.status != "failed", f"output {index}: {result.reason}"


def assert_matches(source, reference, *samples, backend="onnxruntime", tolerance=OP_TOLERANCES["fp32"], example=True):
    """Reads `source` with the first sample as its example, and runs them all."""
    model = gf.load(source, tuple(samples[0]) if example else None)
    with gf.compile(model, backend, threads=1) as engine, torch.no_grad():
        for inputs in samples:
            got = outputs(engine, inputs)
            assert_close(got, reference(*inputs), tolerance)
    return model
