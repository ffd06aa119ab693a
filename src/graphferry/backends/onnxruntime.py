"""Runs a model on the CPU with ONNX Runtime. The only module that imports it."""

import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass, NameFixPass, OutputFixPass

from graphferry.errors import BackendError, printable
from graphferry.writers.onnx import large_weights, refer_outside, standardize


def _runtime() -> ModuleType:
    """Imports ONNX Runtime with its telemetry off, unless the user set ORT_DISABLE_TELEMETRY=0."""
    silent = os.environ.get("ORT_DISABLE_TELEMETRY") != "0"
    if silent:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if silent:
        onnxruntime.disable_telemetry_events()  # For a runtime that was started before the variable was set.
    return onnxruntime


def open_session(model: bytes | str, threads: int | None = None, side_files: dict[str, Any] | None = None) -> Any:
    """A CPU session for a serialized model or a path. `side_files` holds external data by file name."""
    runtime = _runtime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Errors come back as exceptions.
    options.intra_op_num_threads = threads or 0
    if side_files:
        buffers = list(side_files.values())
        options.add_external_initializers_from_files_in_memory(list(side_files), buffers, [len(b) for b in buffers])
    try:
        return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # Its exception classes share no other base.
        raise BackendError(f"ONNX Runtime cannot load the model: {_explain(error)}") from error


def _explain(error: Exception) -> str:
    """The message without its status code, and without the C++ file and function that raised it."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[^\n]*?\)(?: const)?(?: \[with [^\]]*\])?|\w+) ", "", text)
    return printable(" ".join(text.split()))


def _raw(tensor: ir.TensorProtocol) -> np.ndarray:
    if tensor.dtype.bitwidth < 8:
        return np.frombuffer(tensor.tobytes(), np.uint8)
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8)


class Runner:
    """Takes and returns arrays in the graph's order. The model is left as it is."""

    def __init__(self, model: ir.Model, threads: int | None = None) -> None:
        model = standardize(model)
        for fix in (LiftSubgraphInitializersToMainGraphPass(), OutputFixPass(), NameFixPass()):
            fix(model)
        self._inputs = [value.name for value in model.graph.inputs]
        self._outputs = [value.name for value in model.graph.outputs]
        for value in model.graph.outputs:
            value.shape = None
        # Weights go round protobuf, which would copy them twice and can't hold 2 GB.
        side_files = {}
        for index, (value, tensor) in enumerate(large_weights([model.graph])):
            side_files[f"weight{index}"] = _raw(tensor)
            refer_outside(value, f"weight{index}", 0)
        self._session = open_session(ir.to_proto(model).SerializeToString(), threads, side_files)

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        if self._session is None:
            raise BackendError("the engine is closed")
        return _run(self._session, self._outputs, dict(zip(self._inputs, inputs, strict=True)))

    def close(self) -> None:
        self._session = None


class StockSession:
    """An ONNX file as ONNX Runtime alone reads it, with none of graphferry's changes."""

    def __init__(self, model: bytes | str, threads: int | None = None) -> None:
        self._session = open_session(model, threads)
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(self._outputs, _run(self._session, self._outputs, inputs), strict=True))


def _run(session: Any, outputs: Sequence[str | None], inputs: dict[Any, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(outputs, inputs)
    except Exception as error:
        raise BackendError(f"ONNX Runtime failed: {_explain(error)}") from error
