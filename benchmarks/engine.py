"""What an engine costs besides its kernels: a cold build, loading a saved one, and sizes that it wasn't built for."""

import argparse
import gc
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import graphferry as gf
from benchmarks.models import MODELS, Arrays, PaddleModel, export_for_any_batch, fixed_shapes, materialise
from benchmarks.sides import time_calls

FRESH_PROCESS = """
import json, sys, time
from cuda.bindings import driver
driver.cuInit(0)
driver.cuDevicePrimaryCtxRetain(driver.cuDeviceGet(0)[1])
began = time.perf_counter()
import graphferry, hashlib, numpy
inputs, saved, *source = dict(numpy.load(sys.argv[1])), *sys.argv[2:]
engine = graphferry.compile(*source, "cuda", "fp16", inputs) if source else graphferry.load_engine(saved)
(output,) = engine.run(inputs).values()
seconds, imported = time.perf_counter() - began, sorted({"torch", "triton", "onnx"} & set(sys.modules))
if source:
    engine.save(saved)
print(json.dumps([seconds, imported, hashlib.sha256(output).hexdigest()]))
"""
COMPARED_SIZES = [(640, 640), (1088, 1920)]
COMPARED_BATCHES = [5, 20]


def building_and_loading(name: str, work: Path) -> None:
    """Each from CUDA's start to the first result, in a new process."""
    source, inputs, _ = materialise(name, 1, work)
    with tempfile.TemporaryDirectory(dir=work) as empty:
        np.savez(Path(empty, "inputs.npz"), **inputs)
        command = [sys.executable, "-c", FRESH_PROCESS, Path(empty, "inputs.npz"), Path(empty, "saved.gfe")]
        run = partial(subprocess.check_output, env=os.environ | {"GRAPHFERRY_CACHE": empty})
        building, _, wanted = json.loads(run([*command, source]))
        loading, imported, got = sorted(json.loads(run(command)) for _ in range(3))[1]
    print(
        f"{name}: cold build {building:.1f} s; load {loading:.2f} s, importing {imported}; same bits: {got == wanted}"
    )


def _replay(engine: gf.Engine, inputs: Arrays) -> float:
    tensors = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    return time_calls(lambda: engine.run(tensors), "cuda")["us"]


def _against_static(engine: gf.Engine, source: Path, inputs: Arrays, label: str) -> None:
    with gf.compile(source, "cuda", "fp16", inputs, fixed_shapes(inputs)) as static:
        free, fixed = (_replay(each, inputs) for each in (engine, static))
    print(f"{label}: dynamic {free:.0f} us, static {fixed:.0f} us, {free / fixed:.2f}x", flush=True)


def _seconds(engine: gf.Engine, x: torch.Tensor) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    engine(x)
    torch.cuda.synchronize()
    return time.perf_counter() - began


def _megabytes() -> str:
    free, total = torch.cuda.mem_get_info()
    return f"GPU {(total - free) >> 20} MiB, host {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB"


def unseen_sizes(engine: gf.Engine) -> None:
    sizes = np.random.default_rng(0).permutation(list(itertools.product(range(32, 1056, 32), repeat=2)))[:1000]
    pixels, extra = torch.rand(3 << 20, device="cuda"), []
    full_collections = gc.get_stats()[2]["collections"]
    for count, (height, width) in enumerate(sizes, 1):
        x = pixels[: 3 * height * width].view(1, 3, height, width)
        extra.append((_seconds(engine, x) - _seconds(engine, x)) * 1e3)
        if count in (200, 1000):
            print(f"after {count} sizes: {_megabytes()}, {engine.compiles} compile", flush=True)
    median, rare, most = np.percentile(extra, [50, 99, 100])
    print(f"extra ms at an unseen size: median {median:.1f}, 99th percentile {rare:.1f}, most {most:.1f}", flush=True)
    print(f"full collections of Python's garbage meanwhile: {gc.get_stats()[2]['collections'] - full_collections}")


def dynamic() -> None:
    source, example = MODELS["ocr_det"].source(), MODELS["ocr_det"].inputs(1)
    with gf.compile(source, "cuda", "fp16", example) as engine:
        unseen_sizes(engine)
        for size in COMPARED_SIZES:
            _against_static(engine, source, PaddleModel("ppocrv4_det", size).inputs(1), str(size))


def batches(work: Path) -> None:
    for name in ("resnet50", "minilm"):
        model = MODELS[name]
        source = export_for_any_batch(model.module(1), model.inputs(1), work / f"{name}-any.onnx")
        with gf.compile(source, "cuda", "fp16", model.inputs(1)) as engine:
            for batch in COMPARED_BATCHES:
                _against_static(engine, source, model.inputs(batch), f"{name}, batch {batch}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    everything = ["resnet50", "bert", "dynamic", "batches"]
    parser.add_argument("parts", nargs="*", default=everything, help="models to build and load, dynamic, or batches")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="keeps exports between runs")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for part in options.parts:
        if part == "dynamic":
            dynamic()
        elif part == "batches":
            batches(options.work)
        else:
            building_and_loading(part, options.work)


if __name__ == "__main__":
    main()
