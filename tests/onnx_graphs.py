"""Small ONNX models from text, and stock ONNX Runtime as the oracle for them."""

import numpy as np
import onnx
import onnxruntime

import graphferry as gf
from graphferry.accuracy import compare
from graphferry.backends.onnxruntime import Runner


def parse(graph, opset=21, domains="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{domains}]> g {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def f32(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def dense(columns=2000, seed=0):
    """A model whose one weight is large enough for a side file."""
    graph = f"(float[N, 4] x) => (float[N, {columns}] y) {{ h = MatMul(x, w) y = Tanh(h) }}"
    return parse(graph, w=f32(4, columns, seed=seed))


def saved(model, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, format="protobuf", **options)
    return path


def stock(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, {spec.name: x for spec, x in zip(session.get_inputs(), inputs, strict=True)})


def ours(source, *inputs):
    return Runner(gf.load(source).graph, 1).run(inputs)


def assert_same(got, want, tolerance=1e-5):
    for a, b in zip(got, want, strict=True):
        assert (result := compare(a, b, tolerance)), result
