"""Runs one segment in TensorRT. Its calls to TensorRT's runtime have been tested only against a stand-in."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from graphferry.backends.cuda import cache
from graphferry.backends.cuda.runtime.arrays import Caller, GpuArray, to_host
from graphferry.errors import BackendError, InputError
from graphferry.graph import subgraphs
from graphferry.writers import tensorrt
from graphferry.writers.tensorrt import api
from graphferry.writers.tensorrt.profiles import Profile, Span

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


def runtime(gpu: Any) -> Any:
    trt = api.library()
    if not gpu.target.architecture:
        raise _unusable(gpu, "it needs a real GPU")
    try:
        with gpu:
            return trt.Runtime(api.logger(trt))
    except (TypeError, RuntimeError) as error:
        raise _unusable(gpu, api.said()) from error


def _unusable(gpu: Any, reason: str) -> BackendError:
    return BackendError(f"{api.version()} cannot run on {gpu.target.name}: {reason}. Use the cuda backend instead")


class Runner:
    """Takes and returns arrays in the graph's order. For sizes outside its profile, it builds a wider one."""

    def __init__(self, model: ir.Model, profile: Profile, gpu: Any, runtime: Any, tf32: bool) -> None:
        self._model, self._gpu, self._runtime, self._tf32 = model, gpu, runtime, tf32
        # The names of inner values differ from one load to the next, and a cached plan must not depend on them.
        for number, y in enumerate(model.graph.outputs):
            y.name = f"gf.output.{number}"
        self._profile = Profile({})
        for number, x in enumerate(model.graph.inputs):
            old, x.name = x.name or "", f"gf.input.{number}"
            self._profile.sizes[x.name] = profile.sizes[old]
            self._profile.values.update({x.name: profile.values[old]} if old in profile.values else {})
        self._stream: int | None = None  # where work may still be running
        with gpu:
            self._load(self._profile)

    def _load(self, profile: Profile) -> None:
        plan = tensorrt.build(self._model, profile, self._tf32, self._cached)
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None or (context := engine.create_execution_context()) is None:
            raise _unusable(self._gpu, api.said())
        host = api.library().TensorLocation.HOST
        self._on_host = {name for name in (*profile.sizes, *self._outputs) if engine.get_tensor_location(name) == host}
        self._context, self._engine, self._profile = context, engine, profile

    def _cached(self, lowered: ir.Model, profile: Profile, tf32: bool) -> bytes:
        self._outputs = {y.name or "": y.dtype.numpy() for y in lowered.graph.outputs if y.dtype}
        key = cache.key(api.version(), repr((self._gpu.target, profile, tf32, self._outputs)), _digest(lowered.graph))
        if (plan := cache.read(key)) is None:
            cache.write(key, plan := api.build(lowered, profile, tf32))
            cache.trim()
        return plan

    def _fit(self, arrays: dict[str, Any]) -> None:
        sizes, values = dict(self._profile.sizes), dict(self._profile.values)
        for name, x in arrays.items():
            sizes[name] = _widened(sizes[name], x.shape)
            if name in self._on_host:
                values[name] = _widened(values[name], x.ravel().tolist())
        if (profile := Profile(sizes, values)) != self._profile:
            self._gpu.wait()
            self._load(profile)

    def run(self, inputs: Sequence[Any], caller: Caller | None = None) -> list[Any]:
        """With a caller, the results stay on the GPU, on its stream."""
        if caller is None:
            return [to_host(y, None) for y in self.run(inputs, Caller(self._gpu.ordinal))]
        if caller.device != self._gpu.ordinal:
            raise InputError(f"the arrays are on GPU {caller.device}, but the engine is on GPU {self._gpu.ordinal}")
        arrays = {name: self._placed(name, x, caller) for name, x in zip(self._profile.sizes, inputs, strict=True)}
        with self._gpu:
            if self._stream not in (None, caller.stream):
                self._gpu.wait()  # Calls on two streams would share the context's memory.
            self._stream = caller.stream
            self._fit(arrays)
            context = self._context
            for name, x in arrays.items():
                _require(context.set_input_shape(name, x.shape) and context.set_tensor_address(name, _address(x)))
            for name, dtype in self._outputs.items():
                shape = tuple(context.get_tensor_shape(name))
                _require(min(shape, default=0) >= 0)
                arrays[name] = np.empty(shape, dtype) if name in self._on_host else _empty(shape, dtype, caller)
                _require(context.set_tensor_address(name, _address(arrays[name])))
            _require(context.execute_async_v3(caller.stream))
            if self._on_host or not caller.asynchronous:
                self._gpu.wait(caller.stream)
        return [arrays[name] for name in self._outputs]

    def _placed(self, name: str, x: Any, caller: Caller) -> Any:
        if name in self._on_host:
            return np.array(to_host(x, caller), order="C")
        if type(x) is GpuArray and x.dense:
            if x.pointer and x.pointer % _ALIGNMENT == 0:
                return x
        else:
            x = to_host(x, caller)
        return _empty(x.shape, x.dtype, caller).fill(x, caller.stream)


def _empty(shape: tuple[int, ...], dtype: np.dtype[Any], caller: Caller) -> GpuArray:
    """TensorRT wants an address even for a tensor with no elements, and PyTorch gives such a tensor none."""
    array = caller.empty(shape, dtype)
    array.pointer = array.pointer or _ALIGNMENT
    return array


def _address(x: Any) -> int:
    return x.pointer if type(x) is GpuArray else x.ctypes.data


def _require(succeeded: bool) -> None:
    if not succeeded:
        raise BackendError(f"TensorRT failed: {api.said()}")


def _widened(span: Span, now: Sequence[int]) -> Span:
    return Span.over(span.usual, span.least, span.most, now)


def _digest(graph: ir.Graph, numbers: dict[Any, int] | None = None) -> str:
    """The same for graphs that differ only in their names."""
    digest, numbers = hashlib.sha256(), {} if numbers is None else numbers

    def add(*values: ir.Value | None) -> None:
        for x in values:
            if x is not None and x not in numbers:
                digest.update(repr((x.dtype, x.const_value and x.const_value.shape)).encode())
                digest.update(x.const_value.tobytes() if x.const_value else b"")
            digest.update(f" {x and numbers.setdefault(x, len(numbers))}".encode())
        digest.update(b";")

    add(*graph.inputs)
    for node in graph:
        digest.update(node.op_type.encode())
        add(*node.inputs)
        for attribute in node.attributes.values():
            is_body = attribute.value in subgraphs(node)
            text = _digest(attribute.value, numbers) if is_body else ir.serde.serialize_attribute(attribute)
            digest.update(f"{attribute.name} {text}".encode())
        add(*node.outputs)
    add(*graph.outputs)
    return digest.hexdigest()
