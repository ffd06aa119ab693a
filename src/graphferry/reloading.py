"""`load_engine`. While a file's own plans serve, neither ONNX nor Triton is imported."""

import contextlib
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from graphferry import engine_file
from graphferry.backends.cuda.runtime.arrays import to_host
from graphferry.backends.cuda.runtime.devices import open_device
from graphferry.backends.cuda.runtime.executor import Executor
from graphferry.engine import Engine
from graphferry.errors import BackendError
from graphferry.files import StrPath
from graphferry.program import Program, Step


def load_engine(path: StrPath, device: int = 0, threads: int | None = None) -> Engine:
    """Opens a .gfe file. It holds GPU code, so load only files that you trust.

    On another kind of GPU, or under another release, the engine is built again from the graph that the file carries.
    """
    saved = _Saved(engine_file.EngineFile(path), device, threads)
    file, gpu = saved.file, None
    with contextlib.suppress(BackendError):  # Building again says what is missing.
        gpu = open_device(device) if file.runtime else None
    if gpu is None or file.runtime != engine_file.runtime_stamp(gpu.target):
        return saved.rebuilt
    executor = Executor(gpu, saved.build, file.read or [])
    executor.plans = file.read_plans()
    inputs, outputs = list(range(len(file.inputs))), [len(file.inputs) + n for n in range(len(file.outputs))]
    program = Program([Step(file.segment, executor, inputs, outputs)], outputs, file.precision)
    return Engine(file.inputs, file.outputs, "cuda", program, saved)


class _Saved:
    unchecked = False

    def __init__(self, file: engine_file.EngineFile, device: int, threads: int | None) -> None:
        self.file, self.device, self.threads = file, device, threads

    @cached_property
    def _model(self) -> Any:
        from graphferry.model import load

        self._folder = tempfile.TemporaryDirectory()  # Large weights stay mapped from it.
        self.file.extract_model(path := Path(self._folder.name, engine_file.MODEL_FILES[0]))
        model = load(path)
        model.graph.meta["folder"] = self._folder
        return model

    @cached_property
    def rebuilt(self) -> Engine:
        from graphferry.compiling import compile

        return compile(self._model, self.file.backend, self.file.precision, device=self.device, threads=self.threads)

    def build(self, inputs: Sequence[Any]) -> Any:
        """A plan for inputs that the saved ones don't serve."""
        with open_device(self.device) as gpu:
            gpu.wait()  # The inputs may still be on their way.
        self.rebuilt(*(to_host(x, None) for x in inputs))  # This also checks a reduced precision.
        executors = self.rebuilt.program.executors
        if len(self.rebuilt.placement) != 1 or not executors:
            raise BackendError("the saved engine doesn't serve these inputs; compile the model again")
        return executors[0].prepare(inputs)[0]

    def check(self, program: Program, inputs: list[np.ndarray]) -> Program:
        return program

    def save(self, engine: Engine, program: Program, path: StrPath) -> None:
        engine_file.write(path, engine, program, self.file.backend, self.file.extract_model, ())
