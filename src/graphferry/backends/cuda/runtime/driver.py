"""A GPU, through the CUDA driver API."""

import ctypes
import itertools
import statistics
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from graphferry.backends.cuda.runtime.plan import Binary, Call, Target
from graphferry.errors import BackendError, GpuMemoryError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise BackendError("the cuda backend needs Linux and the cuda extra: pip install '.[cuda]' in a clone") from error

OLDEST_ARCHITECTURE = 80


def check(result: tuple[Any, ...]) -> Any:
    if result[0]:
        kind = GpuMemoryError if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else BackendError
        raise kind(f"CUDA failed with {result[0].name}")
    return result[-1]


class Block:
    """Memory that is freed with this object. `host` views it, if it is pinned host memory."""

    def __init__(self, device: "Gpu", size: int, pinned: bool = False) -> None:
        self.size, room = size, max(size, 1)
        self.pointer = int(check(cu.cuMemHostAlloc(room, 0) if pinned else cu.cuMemAlloc(room)))
        if pinned:
            self.host = np.ctypeslib.as_array((ctypes.c_uint8 * room).from_address(self.pointer))
        device.release_with(self, _free, cu.cuMemFreeHost if pinned else cu.cuMemFree, self.pointer)


def _free(free: Callable[[int], Any], pointer: int) -> None:
    cu.cuCtxSynchronize()  # Queued work may still use it.
    free(pointer)


def _packed(call: Call) -> tuple[Any, Any]:
    """A call's arguments, and the array of pointers to them that CUDA takes."""
    count = call.binary.parameters
    values = (ctypes.c_int64 * count)(*call.arguments)  # An int32 is the low half.
    first = ctypes.addressof(values)
    return values, (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))


class Single:
    """One kernel, which starts sooner without a graph round it."""

    def __init__(self, device: "Gpu", call: Call) -> None:
        self._binary, (self._values, self._pointers) = call.binary, _packed(call)
        grid, block = (call.blocks, 1, 1), (call.binary.threads, 1, 1)
        self._launch = partial(cu.cuLaunchKernel, device.function(call.binary), *grid, *block, call.binary.shared_bytes)

    def patch(self, _: int, argument: int, value: int) -> None:
        self._values[argument] = value

    def launch(self, stream: int) -> None:
        check(self._launch(stream, ctypes.addressof(self._pointers), 0))


class Graph:
    """Kernels in a chain. From sm_90 on, each may start while the one before still runs, up to its own wait.

    Only the calls that will be `patched` keep their objects, as many of those bring on Python's full collections.
    """

    def __init__(self, device: "Gpu", calls: Sequence[Call], patched: Container[int] = ()) -> None:
        self._binaries = [call.binary for call in calls]  # Their code stays loaded for as long as they live.
        self._graph, self._parameters, nodes = check(cu.cuGraphCreate(0)), {}, []
        for number, call in enumerate(calls):
            binary, (values, pointers) = call.binary, _packed(call)
            node = cu.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.sharedMemBytes = device.function(binary), binary.shared_bytes
            node.gridDimX, node.gridDimY, node.gridDimZ = call.blocks, 1, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = binary.threads, 1, 1
            node.kernelParams = ctypes.addressof(pointers)
            nodes.append(check(cu.cuGraphAddKernelNode(self._graph, None, 0, node)))
            if number in patched:
                self._parameters[number] = nodes[-1], node, values, pointers
        if (edges := len(calls) - 1) > 0:
            edge = cu.CUgraphEdgeData()
            if device.target.dependent_launch:
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
            check(cu.cuGraphAddDependencies(self._graph, nodes[:-1], nodes[1:], [edge] * edges, edges))
        self._executable = check(cu.cuGraphInstantiate(self._graph, 0))
        device.release_with(self, cu.cuGraphExecDestroy, self._executable)
        device.release_with(self, cu.cuGraphDestroy, self._graph)

    def patch(self, call: int, argument: int, value: int) -> None:
        """Changes an argument for later launches."""
        handle, node, values, _ = self._parameters[call]
        values[argument] = value
        if (result := cu.cuGraphExecKernelNodeSetParams(self._executable, handle, node))[0]:
            check(result)  # Only then, as microseconds count.

    def launch(self, stream: int) -> None:
        if (result := cu.cuGraphLaunch(self._executable, stream))[0]:
            check(result)


class Gpu:
    """Its methods are called inside `with gpu:`, which leaves the thread's own CUDA context as it was."""

    def __init__(self, ordinal: int) -> None:
        try:
            check(cu.cuInit(0))
            handle = check(cu.cuDeviceGet(ordinal))
        except (BackendError, RuntimeError, OSError) as error:
            raise BackendError(
                f"the cuda backend needs an NVIDIA GPU and its driver; GPU {ordinal}: {error}"
            ) from error

        def attribute(name: str) -> int:
            return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))

        name = check(cu.cuDeviceGetName(128, handle)).split(b"\0")[0].decode()
        architecture = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if architecture < OLDEST_ARCHITECTURE:
            raise BackendError(f"the cuda backend needs sm_{OLDEST_ARCHITECTURE} or later; {name} is sm_{architecture}")
        shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.target = Target(name, architecture, attribute("MULTIPROCESSOR_COUNT"), shared_bytes)
        self.ordinal, self._context = ordinal, check(cu.cuDevicePrimaryCtxRetain(handle))
        self._functions: weakref.WeakKeyDictionary[Binary, Any] = weakref.WeakKeyDictionary()

    def __enter__(self) -> "Gpu":
        cu.cuCtxPushCurrent(self._context)
        return self

    def __exit__(self, *_: object) -> None:
        cu.cuCtxPopCurrent()

    def is_current(self) -> bool:
        """Whether this thread is in its context already, and so needs no `with`."""
        return cu.cuCtxGetCurrent()[1] == self._context

    def release_with(self, owner: object, release: Callable[..., Any], *arguments: Any) -> None:
        def in_context() -> None:
            with self:
                release(*arguments)

        weakref.finalize(owner, in_context).atexit = False

    def function(self, binary: Binary) -> Any:
        if binary not in self._functions:
            module = check(cu.cuModuleLoadData(binary.code))
            self.release_with(binary, _free, cu.cuModuleUnload, module)
            function = check(cu.cuModuleGetFunction(module, b"kernel"))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuFuncSetAttribute(function, limit, binary.shared_bytes))
            self._functions[binary] = function
        return self._functions[binary]

    def load(self, binaries: Iterable[Binary]) -> None:
        for binary in binaries:
            self.function(binary)

    def allocate(self, size: int, pinned: bool = False) -> Block:
        return Block(self, size, pinned)

    def new_stream(self, owner: object) -> int:
        stream = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.release_with(owner, cu.cuStreamDestroy, stream)
        return stream

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Between any two of host and device memory."""
        if size:
            check(cu.cuMemcpyAsync(to, source, size, stream))

    def wait(self, stream: int | None = None) -> None:
        check(cu.cuCtxSynchronize() if stream is None else cu.cuStreamSynchronize(stream))

    def is_busy(self, stream: int) -> bool:
        """False after an error too, which `wait` then raises."""
        return cu.cuStreamQuery(stream)[0] == cu.CUresult.CUDA_ERROR_NOT_READY

    def record(self, calls: Sequence[Call], patched: Container[int]) -> Graph | Single:
        return Single(self, *calls) if len(calls) == 1 else Graph(self, calls, patched)

    def time(self, entrants: Sequence[Sequence[Call]], rounds: int = 3) -> list[float]:
        """Median microseconds for each list of calls, as one graph. They take turns, because clocks drift."""
        graphs, spans = [Graph(self, calls) for calls in entrants], []
        stream = self.new_stream(graphs[0])
        for graph in graphs * rounds:
            spans.append([check(cu.cuEventCreate(0)) for _ in range(2)])
            for launches, event in enumerate(spans[-1], 1):  # One to warm up, then two that count.
                for _ in range(launches):
                    graph.launch(stream)
                check(cu.cuEventRecord(event, stream))
        self.wait(stream)
        times = [check(cu.cuEventElapsedTime(*span)) * 1e3 / 2 for span in spans]
        for event in itertools.chain(*spans):
            cu.cuEventDestroy(event)
        return [statistics.median(times[n :: len(graphs)]) for n in range(len(graphs))]


open_gpu = cache(Gpu)
