"""A script for the Python that has the framework, which for Paddle may lack graphferry. Its job is on stdin."""

import json
import os
import sys
from typing import Any

import numpy as np


def in_paddle(paths: Any, inputs: Any, outputs: Any, threads: int) -> Any:
    from paddle import inference

    graph, weights = paths
    split = not weights and os.path.basename(graph) == "__model__"
    config = inference.Config(os.path.dirname(graph)) if split else inference.Config(graph, weights)
    config.disable_gpu()
    config.disable_mkldnn()
    config.switch_ir_optim(False)
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)
    for name, array in inputs.items():
        predictor.get_input_handle(name).copy_from_cpu(np.array(array, order="C"))
    predictor.run()
    names = predictor.get_output_names()
    assert len(names) == len(outputs), f"Paddle's outputs are {names}"
    return [predictor.get_output_handle(name).copy_to_cpu() for name in names]


def in_mnn(paths: Any, inputs: Any, outputs: Any, threads: int) -> Any:
    from graphferry import readers
    from graphferry.backends.mnn import Module

    return Module(paths[0], readers.read(paths[0]).graph, threads).run(list(inputs.values()))


if __name__ == "__main__":
    framework, folder, paths, names, outputs, threads = json.load(sys.stdin)
    arrays = dict(zip(names, np.load(os.path.join(folder, "inputs.npz")).values(), strict=True))
    run = {"Paddle": in_paddle, "MNN": in_mnn}[framework]
    np.savez(os.path.join(folder, "outputs.npz"), *run(paths, arrays, outputs, threads))
