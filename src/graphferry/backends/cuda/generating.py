"""Writes a trace's kernels as Triton source, and numbers the memory that they use."""

import itertools
from collections.abc import Sequence

import numpy as np

from graphferry.backends.cuda.compiler import Source
from graphferry.backends.cuda.fusion import overwritten
from graphferry.backends.cuda.kernels.base import Config, Kernel
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.runtime.plan import Binary, Launch, Memory, Plan, Target, aligned
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.tensors import Buffer
from graphferry.backends.cuda.tracing import Trace

NARROW = 2**31 - 2**22  # below this, indices and a tile's overhang fit in int32
CACHED_WEIGHTS = 12 << 20  # this much stays in L2 beside the activations


def _look_ahead(kernels: list[Kernel]) -> None:
    """Weights that would come from DRAM are fetched by the previous kernel that has weights of its own."""
    heavy = [(kernel, buffer) for kernel in kernels for buffer in kernel.weights()[:1] if buffer.data is not None]
    sizes = [buffer.data.nbytes for _, buffer in heavy if buffer.data is not None]
    if sum(sizes) > CACHED_WEIGHTS:
        for number, ((_, weights), size) in enumerate(zip(heavy, sizes, strict=True)):
            heavy[number - 1][0].ahead = weights if 1 << 12 < size <= CACHED_WEIGHTS else None


class Generator:
    def __init__(self, trace: Trace, target: Target) -> None:
        self.trace, self.target, self.sizes = trace, target, trace.sizes
        self.sources: dict[str, Source] = {}
        self.binaries: dict[str, Binary] = {}
        self.slots: dict[Buffer, int] = {}
        self._memory: list[Memory] = []
        self._constants = np.zeros(0, np.uint8)
        self._homes = overwritten(trace.kernels)
        if target.dependent_launch:
            _look_ahead(trace.kernels)

    def _fits(self, values: Sequence[Int]) -> bool:
        return all(self.sizes.at_least(NARROW, value) and self.sizes.at_least(value, -NARROW) for value in values)

    def launch(self, kernel: Kernel, config: Config) -> Launch:
        for wide in (False, True):
            out = Emitter(wide, self.target.dependent_launch)
            blocks = kernel.write(out, config, self.target)
            if kernel.ahead is not None:
                out.prefetch(kernel.ahead, self.sizes.now(blocks))
            if wide or self._fits([kernel.extent(), *(buffer.span for buffer in out.pointers), *out.sizes]):
                break
        pointers = [f"*{'uint8' if b.dtype == bool else b.dtype.name}{'' if b.aligned else '?'}" for b in out.pointers]
        types = (*pointers, *["int64" if wide else "int32"] * len(out.sizes))
        source = Source(out.source(), types, config.warps, config.stages, self.target.architecture)
        self.sources[source.key] = source
        slots = [self.slots.setdefault(self._homes.get(buffer, buffer), len(self.slots)) for buffer in out.pointers]
        step = self.sizes.step
        shape = "x".join(str(self.sizes.now(size)) for size in kernel.shape)
        label = f"{kernel.label} {shape} [{config}]"
        sizes, work = [step(size) for size in out.sizes], kernel.extent()
        memory, serves = (step(out.scratch), step(out.counters)), (step(work), step(kernel.room(config)))
        return Launch(
            source.key, step(blocks), slots, sizes, *memory, label, kernel.nodes, *serves, self.sizes.now(work)
        )

    def _lay_out(self) -> tuple[list[Memory], np.ndarray]:
        memory, end = [], 0
        parts: dict[tuple[int, bytes], list[tuple[int, np.ndarray]]] = {}
        for buffer in self.slots:
            where = buffer.position
            if buffer.data is not None:  # Tied weights, such as an embedding and its head, are held once.
                data = buffer.flat().view(np.uint8)
                alike = parts.setdefault((data.size, data[:: data.size // 64 | 1].tobytes()), [])
                if (where := next((start for start, other in alike if np.array_equal(data, other)), end)) == end:
                    alike.append((end, data))
                    end += aligned(data.size)
            size = self.sizes.step(buffer.size * buffer.dtype.itemsize)
            memory.append(Memory(buffer.kind, buffer.dtype.name, where, size))
        constants = np.zeros(end, np.uint8)
        for start, data in itertools.chain(*parts.values()):
            constants[start : start + data.size] = data
        return memory, constants

    def plan(self, launches: list[Launch]) -> Plan:
        if len(self._memory) < len(self.slots):
            self._memory, self._constants = self._lay_out()
        outputs = [(b.dtype.name, [self.sizes.step(size) for size in b.shape]) for b in self.trace.outputs]
        steps, guards = self.sizes.steps, list(self.sizes.guards)
        binaries = {x.binary: self.binaries[x.binary] for launch in launches for x in (launch, *launch.others)}
        return Plan(self.trace.form, steps, guards, self._memory, launches, outputs, self._constants, binaries)
