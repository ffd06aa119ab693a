import numpy as np

import graphferry as gf
from graphferry.backends.onnxruntime import Runner
from graphferry.writers import tensorrt


def spanning(source, feeds):
    """The model, with ranges that take all the feeds."""
    model = gf.load(source, tuple(feeds[0].values()) if str(source).endswith(".pt") else None)
    feeds = [{spec.name: feed[spec.name].astype(spec.dtype) for spec in model.inputs} for feed in feeds]
    columns = {name: list(zip(*(feed[name].shape for feed in feeds), strict=True)) for name in feeds[0]}
    shapes = {name: "x".join(f"{min(c)}:{max(c)}" for c in sizes) for name, sizes in columns.items() if sizes}
    return gf.load(model, feeds[0], shapes)


def rewritten(model, precision="fp32"):
    """Runs what TensorRT is given, on ONNX Runtime."""
    runner = Runner(tensorrt.lower(model.graph_in(precision), model.profile())[0], 1)
    return lambda feed: runner.run([feed[spec.name] for spec in model.inputs])


def recorded_feeds(folder):
    return [dict(np.load(path)) for path in sorted(folder.glob("inputs*.npz"))]
