"""`compile`: chooses a backend, builds a program for it, and checks any reduced precision against the CPU."""

import contextlib
import importlib.util
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from graphferry import accuracy, assembling, choosing, engine_file
from graphferry.backends import mnn, onnxruntime
from graphferry.backends.cuda.runtime.devices import open_device
from graphferry.engine import Engine
from graphferry.errors import BackendError, InputError
from graphferry.files import StrPath
from graphferry.graph import RANDOM_OPS
from graphferry.model import Example, Model, load
from graphferry.passes.ranges import overflowing
from graphferry.program import Program
from graphferry.writers import tensorrt

BACKENDS = ("auto", "cuda", "tensorrt", *choosing.BUILDERS)
PRECISIONS = ("fp16", "tf32", "fp32")  # a precision that fails its check gives way to the next
MOST_CHECKS = 4  # inputs whose outputs say nothing leave the check open, but not for ever
MOST_WARM_UPS = 100  # likewise for blank inputs, of which only the first costs a run on the CPU
TIPPED = 0.05  # the share of classes or flags that rounded scores may rightly change


def compile(
    model: Any,
    backend: str = "auto",
    precision: str = "fp32",
    example: Example | None = None,
    shapes: Mapping[str, str] | None = None,
    device: int = 0,
    threads: int | None = None,
) -> Engine:
    """Builds an engine from a Model, or from anything that `load` takes.

    'auto' is cuda where a supported GPU is usable, else the fastest CPU backend. The CPU always computes in float32.
    GPU kernels are built for the example; without one, at once if all sizes are fixed and the precision is fp32, else
    at the first run.
    """
    for name, given, choices in (("backend", backend, BACKENDS), ("precision", precision, PRECISIONS)):
        if given not in choices:
            raise InputError(f"{name} {given!r} is not available; choose one of {', '.join(choices)}")
    if not isinstance(device, int) or device < 0 or not (threads is None or (isinstance(threads, int) and threads > 0)):
        raise InputError(f"device must be 0 or more, and threads 1 or more; got {device!r} and {threads!r}")
    if backend == "mnn" and not mnn.is_installed():
        raise BackendError("the mnn backend needs the mnn extra: pip install '.[mnn]' in a clone")
    if backend == "tensorrt":
        tensorrt.api.library()
    gpu = _gpu_for("cuda" if backend == "tensorrt" else backend, device)
    source = (TensorRTSource if backend == "tensorrt" else Source)(load(model, example, shapes), backend, gpu, threads)
    if gpu is None:
        backend, program = choosing.cpu_program(source.model, backend, threads)
    else:
        program, source.unchecked = source.assemble(precision), precision != "fp32" or backend == "tensorrt"
        if source.model.example is not None:
            inputs = [source.model.example[spec.name] for spec in source.model.inputs]
            program = source.check(program, inputs) if source.unchecked else program
            program.run(inputs)
            program.release_staging()
        elif not source.unchecked:
            source.prebuild(program, {})
    backend = "cuda" if backend == "auto" else backend
    return Engine(source.model.inputs, source.model.outputs, backend, program, source)


def _gpu_for(backend: str, ordinal: int) -> Any:
    if backend == "auto" and os.environ.get("TRITON_INTERPRET") != "1":
        with contextlib.suppress(BackendError):
            return _gpu_for("cuda", ordinal)
    if backend != "cuda":
        return None
    if importlib.util.find_spec("triton") is None:
        raise BackendError("the cuda backend needs Linux and the cuda extra: pip install '.[cuda]' in a clone")
    gpu = open_device(ordinal)
    if gpu.target.architecture:
        from graphferry.backends.cuda.compiler import helper

        helper.start()  # It loads Triton while the model is read.
    return gpu


def _is_blank(inputs: list[np.ndarray]) -> bool:
    return any(x.size > 1 for x in inputs) and all((x.ravel() == x.flat[:1]).all() for x in inputs)


def _tipped(got: np.ndarray, want: np.ndarray, scored: bool) -> bool:
    """Whether rounding explains any difference between integers. Where a model returns scores too, those decide."""
    if want.dtype.kind == "f" or got.shape != want.shape:
        return False
    return scored or int(np.count_nonzero(got != want)) <= 1 + TIPPED * want.size


class Source:
    """The model and options that an engine was compiled from."""

    def __init__(self, model: Model, backend: str, gpu: Any, threads: int | None) -> None:
        self.model, self.backend, self.gpu, self.threads = model, backend, gpu, threads
        self.unchecked, self._checks, self._warm_ups = False, 0, 0

    def assemble(self, precision: str, kept: Collection[str] = ()) -> Program:
        return assembling.on_gpu(self.model.graph, self.gpu, self.threads, precision, kept)

    def prebuild(self, program: Program, ranges: Mapping[str, Any]) -> None:
        """Compiles ahead of the first run, if each input's shape is fixed or has a range."""
        shapes = [[high for _, high in ranges[s.name]] if s.name in ranges else s.shape for s in self.model.inputs]
        known = all(shape is not None and all(isinstance(size, int) for size in shape) for shape in shapes)
        if known and len(program.steps) == 1 and program.executors and not program.executors[0].read:
            noise = np.random.default_rng(0).random  # Zeros would run faster than real data, and mislead the tuner.
            pairs: list[Any] = list(zip(shapes, self.model.inputs, strict=True))
            program.executors[0].prepare([np.asarray(noise(shape, np.float32), spec.dtype) for shape, spec in pairs])

    def check(self, program: Program, inputs: list[np.ndarray]) -> Program:
        """A program that is within its precision's tolerance on this input."""
        blank = _is_blank(inputs)
        if blank and self._checks:
            self._warm_ups += 1
            self.unchecked = self._warm_ups < MOST_WARM_UPS
            return program

        def on_cpu(graph: Any) -> list[np.ndarray]:
            return onnxruntime.run_once(graph, inputs, self.threads)

        try:
            wanted = on_cpu(self.model.graph)
        except BackendError:
            program.run(inputs)  # If the inputs are at fault, this says so by the node's name.
            raise
        if program.precision == "fp16" and (risky := overflowing(self.model.graph, on_cpu)) - set(program.kept):
            program = self.assemble("fp16", risky | set(program.kept))
        while program.precision != "fp32":
            if not (failed := self.failures(program, inputs, wanted)):
                return program
            higher = PRECISIONS[PRECISIONS.index(program.precision) + 1]
            warnings.warn(
                f"{program.precision} is too coarse for this model ({failed[0]}); using {higher}", stacklevel=4
            )
            program = self.assemble(higher)
        self.unchecked = False
        return program

    def failures(self, program: Program, inputs: list[np.ndarray], wanted: list[Any]) -> list[str]:
        """The outputs that are out of tolerance. If none is, that counts as a check."""
        tolerance = accuracy.TOLERANCES[program.precision]
        scored = any(spec.dtype.kind == "f" for spec in self.model.outputs)
        results = {
            spec.name: accuracy.compare(got, got if _tipped(got, want, scored) else want, tolerance)
            for spec, got, want in zip(self.model.outputs, program.run(inputs), wanted, strict=True)
            if isinstance(want, np.ndarray)
        }
        failed = [f"{name!r}: {result.reason}" for name, result in results.items() if result.status == "failed"]
        if not failed:
            self._checks += 1
            self.unchecked = (_is_blank(inputs) or not any(results.values())) and self._checks < MOST_CHECKS
        return failed

    def save(self, engine: Engine, program: Program, path: StrPath) -> None:
        if self.unchecked and not self._checks:
            raise InputError(
                f"an engine in {program.precision} is saved once checked: give an example, or run it first"
            )
        if not engine.compiles:
            self.prebuild(program, self.model.shapes)
        engine_file.write(path, engine, program, self.backend, self.model.save, self.model.sources)


class TensorRTSource(Source):
    """Even fp32 is checked against the CPU."""

    def assemble(self, precision: str, kept: Collection[str] = ()) -> Program:
        return assembling.on_tensorrt(self.model.graph, self.model.profile(), self.gpu, self.threads, precision, kept)

    def check(self, program: Program, inputs: list[np.ndarray]) -> Program:
        if any(node.op_type.startswith(RANDOM_OPS) for node in self.model.graph.graph.all_nodes()):
            self.unchecked = False  # Its outputs differ from run to run.
            return program
        if program.precision != "fp32" and (program := super().check(program, inputs)).precision != "fp32":
            return program
        self.unchecked = True
        if failed := self.failures(program, inputs, onnxruntime.run_once(self.model.graph, inputs, self.threads)):
            raise BackendError(f"TensorRT's outputs differ from the CPU's ({failed[0]}); use the cuda backend")
        return program

    def save(self, engine: Engine, program: Program, path: StrPath) -> None:
        raise InputError("a tensorrt engine is cached, not saved; for a file, save its model as .plan")
