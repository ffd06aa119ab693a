"""Dynamic engines at sizes that they weren't built on: beside static engines, and over a thousand new sizes."""

import argparse
import gc
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

import graphferry as gf
from benchmarks.models import MODELS, Arrays, PaddleModel, export_for_any_batch, fixed_shapes
from benchmarks.sides import time_calls
from graphferry.accuracy import TOLERANCES, compare

Size = tuple[int, ...]  # the batch, and then the tokens or the pixels if those are dynamic too


@dataclass(frozen=True)
class Sweep:
    model: str
    built_on: Size
    sizes: tuple[Size, ...]

    def inputs(self, size: Size) -> Arrays:
        model = MODELS[self.model]
        return replace(model, size=size[1:] or model.size).inputs(size[0])

    def source(self, work: Path) -> Path:
        model, path = MODELS[self.model], work / f"{self.model}-any{len(self.built_on)}.onnx"
        if isinstance(model, PaddleModel):
            return model.source()
        with FileLock(path.with_suffix(".lock")), torch.no_grad():
            if not path.exists():
                export_for_any_batch(model.module(1), model.inputs(1), path, tokens=len(self.built_on) > 1)
        return path


SWEEPS = {
    "minilm": Sweep("minilm", (1,), ((2,), (6,), (11,), (21,))),
    "minilm-tokens": Sweep("minilm", (1, 128), ((1, 128), (1, 9), (1, 30), (7, 77), (16, 256))),
    "bert": Sweep("bert", (1,), ((3,), (11,))),
    "resnet50": Sweep("resnet50", (1,), ((5,), (21,))),
    "resnet50-down": Sweep("resnet50", (20,), ((1,),)),
    **{name: Sweep(name, (1,), ((1,), (13,))) for name in ("mobilenetv3", "convnext", "vit")},
    "ocr_det": Sweep("ocr_det", (1, 640, 640), ((1, 640, 640), (1, 1088, 1920))),
    "ocr_rec": Sweep("ocr_rec", (1, 48, 320), ((6, 48, 488),)),
}


def _label(size: Size) -> str:
    return "x".join(map(str, size))


def _build(name: str, precision: str, fixed: Size | None, work: Path) -> Path:
    sweep = SWEEPS[name]
    inputs, path = sweep.inputs(fixed or sweep.built_on), work / f"{name}-{precision}-{_label(fixed or ())}.gfe"
    with gf.compile(sweep.source(work), "cuda", precision, inputs, fixed and fixed_shapes(inputs), threads=2) as engine:
        engine.save(path)
    return path


def _measure(engine: gf.Engine, inputs: Arrays) -> tuple[float, np.ndarray]:
    tensors = {name: torch.from_numpy(x).cuda() for name, x in inputs.items()}
    (output,) = engine.run(inputs).values()
    return time_calls(lambda: engine.run(tensors), "cuda")["us"], output


def against_static(names: list[str], precisions: list[str], work: Path) -> None:
    """All engines are built first, several at once, and then timed with the machine to themselves."""
    cases = list(itertools.product(names, precisions))
    with ProcessPoolExecutor(6, multiprocessing.get_context("spawn")) as pool:
        files = [[pool.submit(_build, *case, size, work) for size in (None, *SWEEPS[case[0]].sizes)] for case in cases]
    for (name, precision), (own, *statics) in zip(cases, files, strict=True):
        with gf.load_engine(own.result()) as dynamic:
            for size, file in zip(SWEEPS[name].sizes, statics, strict=True):
                with gf.load_engine(file.result()) as static:
                    inputs = SWEEPS[name].inputs(size)
                    (free, got), (fixed, wanted) = (_measure(engine, inputs) for engine in (dynamic, static))
                outputs = "agree" if compare(got, wanted, TOLERANCES[precision]) else "DIFFER"
                ratio = f"{free:.0f} / {fixed:.0f} = {free / fixed:.2f}"
                print(f"{name} {precision} {_label(size)}: {ratio}, outputs {outputs}", flush=True)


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


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dynamic", description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*SWEEPS, "unseen"], help=f"of {', '.join(SWEEPS)} and unseen")
    parser.add_argument("--precisions", nargs="+", default=["fp16", "fp32"])
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"), help="keeps exports between runs")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    against_static([part for part in options.parts if part != "unseen"], options.precisions, options.work)
    if "unseen" in options.parts:
        with gf.compile(MODELS["ocr_det"].source(), "cuda", "fp16", MODELS["ocr_det"].inputs(1)) as engine:
            unseen_sizes(engine)


if __name__ == "__main__":
    main()
