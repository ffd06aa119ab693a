"""TensorRT's runtime, played by the cuda backend: the same calls, on the same addresses and streams."""

from types import SimpleNamespace

import numpy as np

from graphferry import assembling
from graphferry.backends import tensorrt as backend
from graphferry.backends.cuda.runtime import arrays
from graphferry.backends.cuda.runtime.devices import open_device
from graphferry.backends.onnxruntime import Runner
from graphferry.writers.tensorrt import api

HOST, DEVICE = "host", "device"


class Engine:
    """It is its own context. Inputs that decide sizes lie on the host, as in TensorRT."""

    def __init__(self, model, profile, log):
        self.graph, self.profile, self.log, self.gpu = model.graph, profile, log, open_device(0)
        self.program, self.on_cpu = assembling.on_gpu(model, self.gpu, 1, "fp32"), Runner(model, 1)
        [step] = self.program.steps
        self.on_host = {self.graph.inputs[n].name for n in step.runner.read}
        self.shapes, self.addresses = {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_location(self, name):
        return HOST if name in self.on_host else DEVICE

    def set_input_shape(self, name, shape):
        least, _, most = self.profile.sizes[name]
        self.shapes[name] = shape
        return all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address != 0

    def _array(self, value):
        address, shape, dtype = self.addresses[value.name], self.shapes[value.name], value.dtype.numpy()
        if value.name not in self.on_host:
            return arrays.GpuArray(address, shape, dtype, self.gpu.ordinal, None)
        interface = {"shape": shape, "typestr": dtype.str, "data": (address, True), "version": 3}
        return np.array(SimpleNamespace(__array_interface__=interface))

    def get_tensor_shape(self, name):
        inputs = [
            x if isinstance(x, np.ndarray) else np.zeros(x.shape, x.dtype) for x in map(self._array, self.graph.inputs)
        ]
        self.shapes |= {y.name: got.shape for y, got in zip(self.graph.outputs, self.on_cpu.run(inputs), strict=True)}
        return self.shapes[name]

    def execute_async_v3(self, stream):
        caller = SimpleNamespace(device=self.gpu.ordinal, stream=stream, asynchronous=True)
        self.program.run([*map(self._array, self.graph.inputs)], caller, [*map(self._array, self.graph.outputs)])
        self.log.streams.append(stream)
        return True


def install(patch, refused=()):
    """Returns a log of builds, of the streams that were used, and of copies to the host. No TensorRT is needed."""
    log, plans = SimpleNamespace(builds=0, streams=[], downloads=0), {}

    def build(model, profile, tf32=False):
        if nodes := {n.name: (n.op_type, "the stand-in has none") for n in model.graph if n.op_type in refused}:
            raise api.Rejected("refused", nodes)
        log.builds += bool(profile and profile.sizes)
        plans[plan := f"{id(plans)} {len(plans)}".encode()] = model, profile
        return plan

    download = arrays.GpuArray.numpy

    def counted(array, stream=0):
        log.downloads += 1
        return download(array, stream)

    runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine(*plans[plan], log))
    library = SimpleNamespace(__name__="stand-in", __version__=id(plans), TensorLocation=SimpleNamespace(HOST=HOST))
    patch.setattr(api, "library", lambda: library)
    patch.setattr(api, "build", build)
    patch.setattr(api, "said", lambda: "no reason")
    patch.setattr(backend, "runtime", lambda gpu: runtime)
    patch.setattr(arrays, "_gpu", open_device)  # In the interpreter, host memory is the GPU's.
    patch.setattr(arrays.GpuArray, "numpy", counted)
    return log
