"""The usual call with torch's tensors, in half of the general path's time on the host."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda.runtime.arrays import torch_type
from graphferry.backends.cuda.runtime.executor import Executor


class TorchShortcut:
    """Takes dense tensors of sizes that the executor has run before, and so that have passed the engine's checks."""

    def __init__(self, executor: Executor, inputs: Sequence[np.dtype[Any]], outputs: Sequence[np.dtype[Any]]) -> None:
        torch = sys.modules["torch"]
        self._executor, self._ordinal = executor, executor.device.ordinal
        self._tensor, self._on_device = torch.Tensor, torch.cuda.device
        # The public functions are slower. Inductor's generated code gets its stream and its tensors this way too.
        self._current_device, self._current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        self._empty_on_current_device = torch._C._dynamo.guards._empty_strided_cuda
        self._inputs, self._outputs = [*map(torch_type, inputs)], [*map(torch_type, outputs)]

    def _address(self, x: Any, dtype: Any) -> int:
        """0 unless it is a plain tensor of that type on this GPU."""
        if type(x) is self._tensor and x.dtype is dtype and x.is_cuda and x.get_device() == self._ordinal:
            address = x.data_ptr()
            return address if address % 16 == 0 and x.is_contiguous() and not x.is_neg() else 0
        return 0

    def run(self, inputs: Sequence[Any], out: list[Any] | None) -> list[Any] | None:
        """None, with nothing done, for a call that needs the general path. `out` has a buffer for each output."""
        if self._current_device() == self._ordinal and self._executor.device.is_current():
            return self._run_here(inputs, out)
        with self._on_device(self._ordinal), self._executor.device:
            return self._run_here(inputs, out)

    def _run_here(self, inputs: Sequence[Any], out: list[Any] | None) -> list[Any] | None:
        executor = self._executor
        addresses: list[int] = []
        key: tuple[Any, ...] = ()
        for x in inputs:  # Plain loops, as microseconds count.
            if not (address := self._address(x, self._inputs[len(addresses)])):
                return None
            addresses.append(address)
            key += (x.shape, None)
        if (bound := executor.known(key)) is None:
            return None
        if out is None:
            out = []
            for shape, steps in bound.strided_outputs:
                out.append(y := self._empty_on_current_device(shape, steps, self._outputs[len(out)]))
                addresses.append(y.data_ptr())
        else:
            for number, y in enumerate(out):
                if not (start := self._address(y, self._outputs[number])) or y.shape != bound.outputs[number][0]:
                    return None
                end = start + y.nbytes
                for other, address in zip((*inputs, *out), addresses, strict=False):
                    if address < end and start < address + other.nbytes:
                        return None
                addresses.append(start)
        executor.turn_to(stream := self._current_stream(self._ordinal))
        bound.launch(addresses, stream)
        return out
