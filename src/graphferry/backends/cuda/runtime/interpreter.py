"""A stand-in for the GPU that runs the same generated kernels, on the same memory plan, in Triton's interpreter."""

import ctypes
import json
import threading
import timeit
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from graphferry.backends.cuda.kernels.library import argument_type, define
from graphferry.backends.cuda.runtime.plan import Call, Target
from graphferry.errors import BackendError

_running = threading.Lock()  # The interpreter keeps its state in globals.


class _Libdevice:
    """The interpreter has neither libdevice nor inline assembly."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*operands: Any) -> Any:
            result = getattr(np, name)(*(operand.handle.data for operand in operands))
            widest = max(operands, key=lambda operand: len(operand.shape))
            kind = tl.block_type(tl.float32, list(result.shape)) if len(widest.shape) else tl.float32
            return tl.tensor(TensorHandle(result, tl.float32), kind)

        return call


def _splat(builder: Any, block: Any, scalar: Any) -> Any:
    """Triton labels a comparison with its operands' type, and would spread it as numbers, which no mask may be."""
    return _plain_splat(builder, block, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)


_plain_splat, InterpreterBuilder.create_splat = InterpreterBuilder.create_splat, _splat


@lru_cache(1024)
def _load(code: bytes) -> tuple[Any, list[Any]]:
    text, types = json.loads(code)
    function = define(text, libdevice=_Libdevice(), half_tanh=_Libdevice().tanh)
    return function, [(name, tl.str_to_ty(argument_type(name), None)) for name in types]


class Block:
    def __init__(self, size: int) -> None:
        self.size, self.host = size, np.full(max(size, 1), 0xFF, np.uint8)  # NaN, so that an unwritten element shows
        self.pointer = self.host.ctypes.data


class Graph:
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = [call._replace(arguments=list(call.arguments)) for call in calls]

    def patch(self, call: int, argument: int, value: int) -> None:
        self._calls[call].arguments[argument] = value

    def launch(self, stream: int) -> None:
        with _running, np.errstate(all="ignore"):
            for binary, blocks, arguments in self._calls:
                function, types = _load(binary.code)
                values = [
                    tl.tensor(TensorHandle(np.array([value], np.uint64 if name[0] == "*" else name), kind), kind)
                    for value, (name, kind) in zip(arguments, types, strict=True)
                ]
                function[(blocks,)](*values)


class Interpreter:
    target = Target("Triton's interpreter", 0, 1, 0)
    ordinal = -1

    def __init__(self) -> None:
        if not isinstance(tl.sum, InterpretedFunction):
            raise BackendError("TRITON_INTERPRET=1 must be set before Triton is first imported")

    def __enter__(self) -> "Interpreter":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def load(self, binaries: object) -> None:
        pass

    def allocate(self, size: int, pinned: bool = False) -> Block:
        return Block(size)

    def new_stream(self, owner: object) -> int:
        return 0

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(to, source, size)

    def wait(self, stream: int | None = None) -> None:
        pass

    def is_busy(self, stream: int) -> bool:
        return False

    def record(self, calls: Sequence[Call], patched: object = ()) -> Graph:
        return Graph(calls)

    def time(self, entrants: Sequence[Sequence[Call]], rounds: int = 1) -> list[float]:
        return [timeit.timeit(partial(self.record(calls).launch, 0), number=1) * 1e6 for calls in entrants]
