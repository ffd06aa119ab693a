"""Run and convert PaddlePaddle and ONNX models, and show that the numbers match."""

import importlib
from typing import TYPE_CHECKING, Any

from graphferry.errors import BackendError, Error, InputError, ModelError, UnsupportedError

if TYPE_CHECKING:
    from graphferry.benchmarking import benchmark
    from graphferry.compiling import compile
    from graphferry.engine import Engine
    from graphferry.graph.custom import custom_op
    from graphferry.inspection import inspect
    from graphferry.model import Model, load
    from graphferry.reloading import load_engine
    from graphferry.verification import verify

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "Engine",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "UnsupportedError",
    "benchmark",
    "compile",
    "custom_op",
    "inspect",
    "load",
    "load_engine",
    "verify",
]

# Loaded on first use, so that importing the package loads neither onnx nor a backend.
_HOMES = {
    "Engine": "engine",
    "Model": "model",
    "benchmark": "benchmarking",
    "compile": "compiling",
    "custom_op": "graph.custom",
    "inspect": "inspection",
    "load": "model",
    "load_engine": "reloading",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphferry' has no attribute {name!r}")
    return getattr(importlib.import_module(f"graphferry.{_HOMES[name]}"), name)
