"""GPU arrays that callers pass and get back. Torch tensors come back as torch tensors, others through DLPack."""

import ctypes
import math
import sys
from functools import cache
from typing import Any

import numpy as np

from graphferry.errors import InputError

CUDA = 2  # DLPack's device type
_KINDS = {0: "int", 1: "uint", 2: "float"}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "ndim")),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shape", "strides")),
        ("byte_offset", ctypes.c_uint64),
    )


def _inside(capsule: Any) -> _DLTensor:
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _DLTensor.from_address(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def _gpu(ordinal: int) -> Any:
    from graphferry.backends.cuda.runtime.driver import open_gpu

    return open_gpu(ordinal)


class GpuArray:
    """`steps` are its strides in elements, or None if it is dense and aligned. `owner` keeps the memory alive."""

    __slots__ = ("device", "dtype", "owner", "pointer", "shape", "steps")

    def __init__(
        self,
        pointer: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        device: int,
        owner: Any,
        steps: tuple[int, ...] | None = None,
    ) -> None:
        self.pointer, self.shape, self.dtype, self.device = pointer, shape, dtype, device
        self.owner, self.steps = owner, steps

    def __repr__(self) -> str:
        return f"GpuArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    @property
    def nbytes(self) -> int:
        """From its first element to its last."""
        if self.steps is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        return (1 + sum((n - 1) * step for n, step in zip(self.shape, self.steps, strict=True))) * self.dtype.itemsize

    @property
    def dense(self) -> bool:
        return self.steps is None or _is_dense(self.shape, self.steps)

    def numpy(self, stream: int = 0) -> np.ndarray:
        """A copy on the host."""
        raw = np.empty(self.nbytes, np.uint8)
        with _gpu(self.device) as gpu:
            gpu.copy(raw.ctypes.data, self.pointer, raw.size, stream)
            gpu.wait(stream)
        strides = self.steps and [step * self.dtype.itemsize for step in self.steps]
        return np.ndarray(self.shape, self.dtype, raw, strides=strides or None)

    def fill(self, source: "np.ndarray | GpuArray", stream: int) -> "GpuArray":
        with _gpu(self.device) as gpu:
            if isinstance(source, GpuArray):
                gpu.copy(self.pointer, source.pointer, self.nbytes, stream)
            else:
                source = np.ascontiguousarray(source)
                gpu.copy(self.pointer, source.ctypes.data, self.nbytes, stream)
                gpu.wait(stream)
        return self

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.pointer, False), "version": 3}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self.device

    def __dlpack__(self, *, stream: int | None = None, copy: bool | None = None, **_: Any) -> Any:
        """It was complete when returned, so no stream has to wait. NumPy supplies the capsule and its deleter."""
        if copy:
            raise BufferError("only a view can be exported")
        holder = type("Holder", (), {"__array_interface__": self.__cuda_array_interface__, "array": self})
        capsule = np.asarray(holder()).__dlpack__()
        tensor = _inside(capsule)
        tensor.device_type, tensor.device_id = CUDA, self.device
        return capsule


def dense_steps(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_dense(shape: tuple[int, ...], steps: tuple[int, ...]) -> bool:
    return all(n == 1 or step == dense for n, step, dense in zip(shape, steps, dense_steps(shape), strict=True))


class Caller:
    """The GPU library that a call came from: its stream, and how to make arrays for it. This one suits any."""

    asynchronous = False  # so the call waits for its results
    stream = 0  # the default stream, which DLPack numbers 1

    def __init__(self, device: int) -> None:
        self.device = device

    def view(self, x: Any) -> GpuArray:
        capsule = x.__dlpack__(stream=1)
        tensor = _inside(capsule)
        if tensor.code not in (*_KINDS, 6) or tensor.lanes != 1:
            raise InputError(f"a GPU array has a type that is not supported (DLPack code {tensor.code})")
        dtype = np.dtype(bool if tensor.code == 6 else f"{_KINDS[tensor.code]}{tensor.bits}")
        shape, pointer = tuple(tensor.shape[: tensor.ndim]), (tensor.data or 0) + tensor.byte_offset
        steps = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_steps(shape)
        if any(step < 0 for step in steps):
            raise InputError("a GPU array has negative strides; make it contiguous")
        plain = pointer % 16 == 0 and _is_dense(shape, steps)
        return GpuArray(pointer, shape, dtype, tensor.device_id, capsule, None if plain else steps)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuArray:
        with _gpu(self.device) as gpu:
            block = gpu.allocate(math.prod(shape) * dtype.itemsize)
        return GpuArray(block.pointer, shape, dtype, self.device, block)

    def export(self, array: GpuArray) -> Any:
        return array

    def finish(self) -> None:
        with _gpu(self.device) as gpu:
            gpu.wait(self.stream)


@cache
def _numpy_type(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise InputError(f"{dtype} tensors are not supported") from None


@cache
def torch_type(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


class TorchCaller(Caller):
    """Work is queued on torch's current stream and results come from torch's allocator, so nothing waits."""

    asynchronous = True

    def __init__(self, like: Any) -> None:
        self.like, self.device = like, like.get_device()
        # The public torch.cuda.current_stream costs several microseconds. Triton and Inductor use this too.
        self.stream = sys.modules["torch"]._C._cuda_getCurrentRawStream(self.device)

    def view(self, x: Any) -> GpuArray:
        if type(x) is not type(self.like) and not is_torch_gpu(x):
            x = sys.modules["torch"].from_dlpack(x)
        if x.is_neg():
            raise InputError("a GPU tensor's memory holds the negatives of its values; pass its resolve_neg()")
        pointer = x.data_ptr()
        steps = None if x.is_contiguous() and pointer % 16 == 0 else x.stride()
        return GpuArray(pointer, (*x.shape,), _numpy_type(x.dtype), self.device, x, steps)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> GpuArray:
        tensor = self.like.new_empty(size=shape, dtype=torch_type(dtype))
        return GpuArray(tensor.data_ptr(), shape, dtype, self.device, tensor)

    def export(self, array: GpuArray) -> Any:
        return array.owner


def is_torch_gpu(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor) and x.is_cuda


def caller_of(x: Any, known: Caller | None = None) -> Caller | None:
    """None unless `x` is on a GPU. All of a call's arrays share the caller of its first."""
    if is_torch_gpu(x):
        if known is None:
            return TorchCaller(x)
        caller, ordinal = known, x.get_device()
    else:
        kind, ordinal = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (None, 0)
        if kind != CUDA:
            return None
        caller = known or Caller(ordinal)
    if caller.device != ordinal:
        raise InputError(f"the arrays are on different GPUs, {caller.device} and {ordinal}")
    return caller


def to_host(array: Any, caller: Caller | None) -> Any:
    return array.numpy(caller.stream if caller else 0) if type(array) is GpuArray else array
