"""Checks of a pass against stock ONNX Runtime, run on the source model with its own optimiser off."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from graphferry import passes
from graphferry.graph import clone, shapes
from graphferry.passes.fp16 import to_float16
from graphferry.readers.onnx import read_proto
from graphferry.writers.onnx import standardize


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "graphferry": 1]> {text}')


def session(model, optimized=False):
    proto = ir.to_proto(standardize(model)) if isinstance(model, ir.Model) else model
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 4, False
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # ONNX Runtime 1.30 folds a zero Pad into MaxPool, which pads with -inf.
    return ort.InferenceSession(proto.SerializeToString(), options, disabled_optimizers=["Pad_Fusion"])


def ops(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def assert_close(got, want, tolerance):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    finite = np.isfinite(want) & (want.dtype.kind == "f")
    np.testing.assert_array_equal(got[~finite], want[~finite])
    got, want = got[finite].astype(np.float64), want[finite].astype(np.float64)
    assert np.linalg.norm(got - want) <= tolerance * max(np.linalg.norm(want), 0.1 * want.size**0.5)


def assert_same_results(model, proto, feeds, tolerance, optimized=False):
    assert [y.name for y in model.graph.outputs] == [y.name for y in proto.graph.output]
    ours, source = session(model, optimized), session(proto)
    for feed in feeds:
        for got, want in zip(ours.run(None, feed), source.run(None, feed), strict=True):
            assert_close(got, want, tolerance)


def assert_true_shapes(model, feeds):
    """Every type, rank and size on record is that of the real value, and sizes of one name are equal."""
    model = clone(model)
    values = [y for node in model.graph for y in node.outputs if y.name and isinstance(y.type, ir.TensorType)]
    claims = [(x.dtype, x.shape) for x in (*model.graph.inputs, *values)]
    model.graph.outputs.clear()
    model.graph.outputs.extend(values)
    for value in values:
        value.shape = None
    runner = session(model)
    for feed in feeds:
        sizes, arrays = {}, [*(feed[x.name] for x in model.graph.inputs), *runner.run(None, feed)]
        for value, (dtype, shape), array in zip((*model.graph.inputs, *values), claims, arrays, strict=True):
            assert dtype.numpy() == array.dtype, value.producer()
            if shape is not None:
                assert len(shape) == array.ndim, value.producer()
                for dim, size in zip(shape, array.shape, strict=True):
                    assert (dim if isinstance(dim, int) else sizes.setdefault(dim.value, size)) == size, (
                        value.producer()
                    )


def inferred(proto):
    model = read_proto(proto)
    shapes.infer(model)
    return model


def optimized(proto, feeds, tolerance=1e-5):
    model = read_proto(proto)
    passes.optimize(model)
    assert_same_results(model, proto, feeds, tolerance)
    return model


def halved(proto, feeds, keep=(), tolerance=5e-3):
    model = read_proto(proto)
    passes.optimize(model)
    to_float16(model, keep)
    assert_same_results(model, proto, feeds, tolerance)
    assert_same_results(model, proto, feeds, tolerance, optimized=True)
    return model
