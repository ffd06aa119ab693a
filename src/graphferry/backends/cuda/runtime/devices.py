"""Chooses what runs the kernels."""

import os
from typing import Any


def open_device(ordinal: int) -> Any:
    """The GPU, or with TRITON_INTERPRET=1 a stand-in for it on the CPU."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        from graphferry.backends.cuda.runtime.interpreter import Interpreter

        return Interpreter()
    from graphferry.backends.cuda.runtime.driver import open_gpu

    return open_gpu(ordinal)
