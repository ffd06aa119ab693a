"""What an engine costs besides its kernels: a cold build, and loading a saved one, at fixed and dynamic sizes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.dynamic import SWEEPS
from benchmarks.models import Arrays, materialise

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


def building_and_loading(name: str, source: Path, inputs: Arrays, work: Path) -> None:
    """Each from CUDA's start to the first result, in a new process."""
    with tempfile.TemporaryDirectory(dir=work) as empty:
        np.savez(Path(empty, "inputs.npz"), **inputs)
        command = [sys.executable, "-c", FRESH_PROCESS, Path(empty, "inputs.npz"), Path(empty, "saved.gfe")]
        run = partial(subprocess.check_output, env=os.environ | {"GRAPHFERRY_CACHE": empty})
        building, _, wanted = json.loads(run([*command, source]))
        loading, imported, got = sorted(json.loads(run(command)) for _ in range(3))[1]
    print(
        f"{name}: cold build {building:.1f} s; load {loading:.2f} s, importing {imported}; same bits: {got == wanted}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine", description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet50", "bert"])
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="keeps exports between runs")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name in options.models:
        building_and_loading(name, *materialise(name, 1, options.work)[:2], options.work)
        if sweep := SWEEPS.get(name):
            source, inputs = sweep.source(options.work), sweep.inputs(sweep.built_on)
            building_and_loading(f"{name}, dynamic", source, inputs, options.work)


if __name__ == "__main__":
    main()
