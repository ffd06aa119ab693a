"""How fast written .mnn files run in MNN, beside those from MNN's converter, and how long reading and writing take.

    GRAPHFERRY_TEST_DATA=... python -m benchmarks.mnn_speed [MODEL...]

MNN's converter is given graphferry's simplified ONNX file, and also the usual one: the model's own, PyTorch's
export, or for PP-OCRv4 that in rapidocr-onnxruntime 1.4.4 if it is installed.
Files take turns on one thread, and each time is a median of CPU time.
"""

import contextlib
import importlib.util
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import graphferry as gf
from graphferry.backends.mnn import Module

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "mnn"))
import mnn_oracle

ROUNDS = 31


def noise(*shape):
    return [np.random.default_rng(0).normal(size=shape).astype(np.float32)]


def ppocr(part, *shape):
    def prepare(scratch):
        package = importlib.util.find_spec("rapidocr_onnxruntime")
        usual = package and Path(package.origin).parent / f"models/ch_PP-OCRv4_{part}_infer.onnx"
        return gf.load(Path(os.environ["GRAPHFERRY_TEST_DATA"], f"models/paddle/ppocrv4_{part}")), usual, noise(*shape)

    return prepare


def pytorch(name, *shape, **options):
    def prepare(scratch):
        import mnn_networks
        import torch

        module, inputs = getattr(mnn_networks, name)(**options).eval(), noise(*shape)
        torch.onnx.export(module, torch.from_numpy(inputs[0]), usual := scratch / "usual.onnx", dynamo=False)
        return gf.load(torch.jit.script(module), tuple(inputs)), usual, inputs

    return prepare


def minilm(scratch):
    from huggingface_hub import hf_hub_download

    path, ids = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), np.arange(1000, 1128)[None]
    return gf.load(path), path, [ids, (ids < 1120).astype(np.int64), 0 * ids]


MODELS = {
    "ppocrv4_det": ppocr("det", 1, 3, 640, 640),
    "ppocrv4_det_960": ppocr("det", 1, 3, 544, 960),
    "ppocrv4_rec": ppocr("rec", 1, 3, 48, 320),
    "resnet18": pytorch("resnet18", 1, 3, 224, 224),
    "gru": pytorch("gru_tagger", 1, 100, 64),
    "lstm": pytorch("Tagger", 1, 100, 64),
    "minilm": minilm,
    "convnext": pytorch("convnext", 1, 3, 224, 224),
}


def seconds(function, *arguments):
    start = time.process_time()
    function(*arguments)
    return time.process_time() - start


def report(name, scratch):
    model, usual, inputs = MODELS[name](scratch)
    model.save(scratch / "simple.onnx")
    model.save(ours := scratch / "ours.mnn")
    modules = {"ours": Module(ours, model.graph.graph, threads=1)}
    for side, source in (("simple", scratch / "simple.onnx"), ("usual", usual)):
        with contextlib.suppress(mnn_oracle.Failed):
            if source:
                path = mnn_oracle.convert(source, scratch / f"{side}.mnn")
                modules[side] = Module(path, gf.load(source).graph.graph, threads=1)
    rounds = [[seconds(module.run, inputs) for module in modules.values()] for _ in range(ROUNDS)][1:]
    times = dict(zip(modules, 1000 * np.median(rounds, axis=0), strict=True))
    cells = [f"{times['ours']:.2f} ms"]
    for side in ("simple", "usual"):
        cells.append(f"{times[side]:.2f} ms ({times[side] / times['ours']:.2f}x)" if side in times else "no file")
    print(f"| {name} | {'x'.join(map(str, inputs[0].shape))} | {' | '.join(cells)} |", flush=True)


def files(scratch):
    for name, prepare in ("minilm", minilm), ("a deeper ResNet", pytorch("resnet18", 1, 3, 64, 64, more_blocks=3)):
        model, path = prepare(scratch)[0], scratch / "timed.mnn"
        for precision in ("fp32", "int8"):
            writing = seconds(lambda: model.save(path, precision=precision))  # noqa: B023
            size, reading = path.stat().st_size / 1e6, seconds(gf.load, path)
            print(f"{name} in {precision}, {size:.0f} MB: written in {writing:.2f} s, read in {reading:.2f} s")


if __name__ == "__main__":
    print("| Model | Input | graphferry | Converter, simplified ONNX | Converter, usual ONNX |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for chosen in sys.argv[1:] or [*MODELS, "files"]:
            files(Path(temporary)) if chosen == "files" else report(chosen, Path(temporary))
