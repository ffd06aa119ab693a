"""From a trace to a plan: generates each kernel's candidates, compiles them, and has the tuner choose."""

import json
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda import cache
from graphferry.backends.cuda.compiler import Source, compile_all
from graphferry.backends.cuda.kernels.base import Config, Kernel, Now
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.runtime.plan import Launch, Memory, Plan, Target, aligned
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.tensors import Buffer
from graphferry.backends.cuda.tracing import Trace
from graphferry.backends.cuda.tuning import tune
from graphferry.errors import BackendError

NARROW = 2**31 - 2**22  # below this, indices and a tile's overhang fit in int32
CACHED_WEIGHTS = 12 << 20  # this much stays in L2 beside the activations


class Generator:
    """Writes kernels, and numbers the memory that they use."""

    def __init__(self, trace: Trace, target: Target) -> None:
        self.trace, self.target, self.sizes = trace, target, trace.sizes
        self.sources: dict[str, Source] = {}
        self.slots: dict[Buffer, int] = {}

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
        slots = [self.slots.setdefault(buffer, len(self.slots)) for buffer in out.pointers]
        step = self.sizes.step
        shape = "x".join(str(self.sizes.now(size)) for size in kernel.shape)
        label = f"{kernel.label} {shape} [{config}]"
        sizes = [step(size) for size in out.sizes]
        return Launch(
            source.key, step(blocks), slots, sizes, step(out.scratch), step(out.counters), label, kernel.nodes
        )

    def plan(self, launches: list[Launch]) -> Plan:
        memory, parts, end = [], [], 0
        for buffer in self.slots:
            size = self.sizes.step(buffer.size * buffer.dtype.itemsize)
            memory.append(Memory(buffer.kind, buffer.dtype.name, buffer.position if buffer.data is None else end, size))
            if buffer.data is not None:
                parts.append((end, buffer))
                end += aligned(buffer.data.nbytes)
        constants = np.zeros(end, np.uint8)
        for start, buffer in parts:
            data = buffer.flat().view(np.uint8)
            constants[start : start + data.size] = data
        outputs = [(b.dtype.name, [self.sizes.step(size) for size in b.shape]) for b in self.trace.outputs]
        return Plan(self.trace.form, self.sizes.steps, list(self.sizes.guards), memory, launches, outputs, constants)


def _configs(kernel: Kernel, now: Now, target: Target) -> list[Config]:
    return kernel.configs(now, target)


def _look_ahead(kernels: list[Kernel]) -> None:
    """Weights that would come from DRAM are fetched by the previous kernel that has weights of its own."""
    heavy = [(kernel, buffer) for kernel in kernels for buffer in kernel.weights()[:1] if buffer.data is not None]
    sizes = [buffer.data.nbytes for _, buffer in heavy if buffer.data is not None]
    if sum(sizes) > CACHED_WEIGHTS:
        for (kernel, _), (_, following), size in zip(heavy, heavy[1:], sizes[1:], strict=False):
            kernel.ahead = following if 1 << 12 < size <= CACHED_WEIGHTS else None


def build(trace: Trace, target: Target, device: Any = None, inputs: Sequence[Any] = ()) -> Plan:
    """With a device, candidates are timed on `inputs`. Without one, the likeliest that fits is taken."""
    generator = Generator(trace, target)
    if target.dependent_launch:
        _look_ahead(trace.kernels)
    configs = [_configs(kernel, trace.sizes.now, target) for kernel in trace.kernels]
    launches = [generator.launch(kernel, options[0]) for kernel, options in zip(trace.kernels, configs, strict=True)]
    # Layers that came out as the same kernel, on the same sizes, are tuned as one.
    twins: dict[str, list[int]] = {}
    for number, launch in enumerate(launches):
        own = launch.sizes[: -2 if trace.kernels[number].ahead else None]
        sizes = [trace.sizes.values[step] for step in (launch.blocks, *own)]
        twins.setdefault(f"{launch.binary} {sizes} {configs[number]}", []).append(number)
    groups = list(twins.values())

    key = cache.key("tuning", repr(target), *twins, repr(groups))
    remembered = cache.read(key)
    tuning = device is not None and target.architecture and remembered is None and os.getenv("GRAPHFERRY_TUNE") != "0"
    choices = json.loads(remembered) if remembered else [0] * len(groups)

    def candidate(group: list[int], choice: int) -> list[Launch]:
        return [generator.launch(trace.kernels[n], configs[n][choice]) if choice else launches[n] for n in group]

    options: list[dict[int, list[Launch]]] = [{} for _ in groups]
    binaries = {}
    for exhaustive in (bool(tuning), True):
        for group, found, choice in zip(groups, options, choices, strict=True):
            if not found:
                found |= {n: candidate(group, n) for n in (range(len(configs[group[0]])) if exhaustive else [choice])}
        keys = {members[0].binary for found in options for members in found.values()} - set(binaries)
        binaries |= compile_all([generator.sources[key] for key in sorted(keys)])
        for found in options:
            for choice in [
                n for n, members in found.items() if binaries[members[0].binary].shared_bytes > target.shared_bytes
            ]:
                del found[choice]
    if not all(options):
        raise BackendError(f"a kernel needs more shared memory than {target.name} has")

    def chosen(picks: Sequence[int]) -> list[Launch]:
        placed = {
            n: x
            for g, found, pick in zip(groups, options, picks, strict=True)
            for n, x in zip(g, found[pick], strict=True)
        }
        return [placed[number] for number in range(len(launches))]

    choices = [min(found) for found in options]
    plan = generator.plan(chosen(choices))
    plan.binaries = binaries
    if tuning and any(len(found) > 1 for found in options):
        choices = tune(device, plan, trace.sizes.values, inputs, groups, options)
        cache.write(key, json.dumps(choices).encode())
        plan.launches = chosen(choices)
    plan.binaries = {launch.binary: binaries[launch.binary] for launch in plan.launches}
    return plan
