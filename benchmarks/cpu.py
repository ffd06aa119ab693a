"""Times graphferry on the CPU against the stock runtimes, and prints the table of docs/cpu.md.

    python -m benchmarks.cpu [--threads 2] [--work FOLDER] [MODEL ...]

It needs the test extra, timm with torchvision, GRAPHFERRY_TEST_DATA, and for the Paddle models the variables that
`tests/paddle/setup_oracles.sh` prints. The sides take turns, so that a change in the machine's load hits all.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import graphferry as gf
from benchmarks.models import MODELS, materialise
from graphferry import readers
from graphferry.accuracy import TOLERANCES, compare
from graphferry.backends.onnxruntime import _runtime
from graphferry.backends.openvino.native import core
from graphferry.writers import onnx as onnx_writer

NAMES = ("ocr_det", "ocr_rec", "resnet50", "mobilenetv3", "minilm", "mobilefacenet", "ultraface_rfb320")
COLUMNS = ("auto", "base install", "ONNX Runtime", "OpenVINO", "Paddle", "MNN")
TURN_SECONDS, REST_SECONDS = 0.1, 0.1  # The rest lets the last side's threads stop spinning.
ROUNDS_PER_BUILD = 8  # Two builds of one side can differ by 3%.
IN_PADDLE = """
import json, sys, time
import numpy as np
from paddle import inference
graph, weights, inputs, threads, onednn = sys.argv[1:]
config = inference.Config(graph, weights)
config.disable_glog_info()
config.set_cpu_math_library_num_threads(int(threads))
config.enable_mkldnn() if onednn else config.disable_mkldnn()
predictor, arrays = inference.create_predictor(config), dict(np.load(inputs))
for line in sys.stdin:
    start = time.perf_counter()
    for name, array in arrays.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]
    print("seconds", time.perf_counter() - start, flush=True)
"""

Timer = Callable[[], float]


def prepared(name: str, work: Path) -> tuple[Path, Path, dict[str, np.ndarray]]:
    """The model's own files, the ONNX file that stock runtimes get, and its inputs."""
    if name.startswith("ocr"):
        source, inputs = MODELS[name].source(), MODELS[name].inputs(1)
    elif name in MODELS:
        source, inputs, _ = materialise(name, 1, work)
        return source, source, inputs
    else:
        source = Path(os.environ["GRAPHFERRY_TEST_DATA"], "models", "mnn", name, "model.mnn")
        inputs = dict(np.load(source.with_name("inputs0.npz")))
    # Node for node, as no other tool converts these: Paddle2ONNX 2.1 fails on PP-OCRv4 detection.
    onnx_writer.write(onnx_writer.standardize(readers.read(source)), plain := work / f"{name}.onnx")
    return source, plain, inputs


def timer(run: Callable[[], object]) -> Timer:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return seconds


def in_paddle(stack: ExitStack, source: Path, inputs: Path, threads: int, onednn: str) -> Timer:
    paths = [source / "inference.pdmodel", source / "inference.pdiparams", inputs]
    command = [os.environ["GRAPHFERRY_PADDLE3_PYTHON"], "-c", IN_PADDLE, *paths, str(threads), onednn]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    child = stack.enter_context(subprocess.Popen(command, text=True, **pipes))

    def seconds() -> float:
        print(file=child.stdin, flush=True)
        return next(float(line.split()[1]) for line in child.stdout if line.startswith("seconds "))

    seconds()  # Or it would still be starting while the next side is built.
    return seconds


def in_mnn(source: Path, inputs: dict[str, np.ndarray], outputs: list[str], threads: int) -> Timer:
    from MNN import expr, nn

    manager = nn.create_runtime_manager(({"backend": "CPU", "precision": "high", "numThread": threads},))
    module = nn.load_module_from_file(str(source), list(inputs), outputs, runtime_manager=manager, shape_mutable=False)

    def run(manager: object = manager) -> list[np.ndarray]:
        results = module.forward([expr.const(x, list(x.shape), expr.NCHW) for x in inputs.values()])
        return [expr.convert(y, expr.NCHW).read().copy() for y in results]

    return timer(run)


def turn(seconds: Timer) -> float:
    time.sleep(REST_SECONDS)
    seconds()
    times = [seconds()]
    while sum(times) < TURN_SECONDS:
        times.append(seconds())
    return statistics.median(times)


def in_onnxruntime(plain: Path, threads: int) -> Any:
    options = _runtime().SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return _runtime().InferenceSession(str(plain), options, ["CPUExecutionProvider"])


def in_openvino(plain: Path, inputs: dict[str, np.ndarray], threads: int) -> Timer:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    request = core().compile_model(str(plain), "CPU", settings).create_infer_request()
    return timer(partial(request.infer, inputs, share_inputs=True))


def measure(name: str, work: Path, threads: int, rounds: int) -> dict[str, float | str]:
    source, plain, inputs = prepared(name, work)
    model, wanted, builds = gf.load(source), in_onnxruntime(plain, threads).run(None, inputs), []

    def check(engine: gf.Engine) -> None:
        for got, want in zip(engine.run(inputs).values(), wanted, strict=True):
            assert (result := compare(got, want, TOLERANCES["fp32"])), (name, engine, result)

    def ours(backend: str) -> Timer:
        start = time.perf_counter()
        engine = gf.compile(model, backend, threads=threads)
        if backend == "auto":
            builds.append((engine.backend, time.perf_counter() - start))
        check(engine)
        stack.callback(check, engine)  # Again after its turns, as auto may have moved to a copy for these sizes.
        return timer(partial(engine.run, inputs))

    sides = [
        ("auto", partial(ours, "auto")),
        ("base install", partial(ours, "onnxruntime")),
        ("ONNX Runtime", lambda: timer(partial(in_onnxruntime(plain, threads).run, None, inputs))),
        ("OpenVINO", partial(in_openvino, plain, inputs, threads)),
    ]
    with ExitStack() as stack:
        if source.suffix == ".mnn":
            sides.append(("MNN", partial(in_mnn, source, inputs, [spec.name for spec in model.outputs], threads)))
        elif source.is_dir():
            np.savez(arrays := work / "inputs.npz", **inputs)
            sides += [("Paddle", partial(in_paddle, stack, source, arrays, threads, onednn)) for onednn in ("on", "")]
        turns, random = np.empty((rounds, len(sides))), np.random.default_rng(0)
        for rows in np.array_split(turns, math.ceil(rounds / ROUNDS_PER_BUILD)):
            stack.close()
            timers = {index: sides[index][1]() for index in random.permutation(len(sides))}
            for row in rows:  # In a new order each time, so that no side always follows the same one.
                for index in random.permutation(len(sides)):
                    row[index] = turn(timers[index])
    # The machine's speed drifts, so each time is taken relative to the others of its round.
    speeds = np.median(turns / np.median(turns, axis=0), axis=1, keepdims=True)
    medians = sorted(zip(np.median(turns / speeds, axis=0) * 1e3, (side for side, _ in sides), strict=True))
    chosen, seconds = zip(*builds, strict=True)
    chose = ", ".join(f"{backend} {count}" for backend, count in Counter(chosen).most_common())
    return {side: float(ms) for ms, side in reversed(medians)} | {"chose": chose, "build s": statistics.median(seconds)}


def fixed_costs() -> str:
    """What a call adds to ONNX Runtime's own, and the whole of `graphferry --help`."""
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[N] x) => (float[N] y) { y = Neg(x) }'
    proto, inputs = onnx.parser.parse_model(text), {"x": np.ones(4, np.float32)}
    engine = gf.compile(proto, threads=1)
    session = _runtime().InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    calls = (lambda: engine.run(inputs), lambda: session.run(None, inputs))
    ours, stock = (min(timeit.repeat(call, number=1000, repeat=20)) * 1e3 for call in calls)
    command = [sys.executable, "-m", "graphferry", "--help"]
    helping = statistics.median(timeit.repeat(lambda: subprocess.check_output(command), number=1, repeat=7))
    return f"A call takes {ours:.1f} us, against ONNX Runtime's {stock:.1f} us. --help takes {helping:.2f} s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=NAMES)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--work", type=Path, help="keeps the exported models for the next run")
    args, rows = parser.parse_args(), []
    print(f"| Model | {' | '.join(COLUMNS)} | auto chose | built in |\n{'|---' * (len(COLUMNS) + 3)}|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.models:
            rows.append(row := measure(name, (args.work or Path(scratch)).absolute(), args.threads, args.rounds))
            cells = " | ".join(f"{row[side]:.2f}" if side in row else "" for side in COLUMNS)
            print(f"| {name} | {cells} | {row['chose']} | {row['build s']:.1f} s |", flush=True)
    ratios = {side: [row[side] / row["auto"] for row in rows if side in row] for side in COLUMNS[2:]}
    ratios["ONNX Runtime, base install"] = [row["ONNX Runtime"] / row["base install"] for row in rows]
    print("\nSpeed-up over each peer, as geometric mean and least:")
    print(json.dumps({k: [round(statistics.geometric_mean(v), 2), round(min(v), 2)] for k, v in ratios.items() if v}))
    print(fixed_costs())


if __name__ == "__main__":
    main()
