"""From a trace to a plan: generates each kernel's candidates, compiles them, and has the tuner choose."""

import itertools
import json
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from graphferry.backends.cuda import cache
from graphferry.backends.cuda.compiler import Source, compile_all
from graphferry.backends.cuda.fusion import overwritten
from graphferry.backends.cuda.kernels.base import Config, Kernel, Now
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.runtime.plan import Binary, Launch, Memory, Plan, Target, aligned
from graphferry.backends.cuda.scaling import tilings
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.tensors import Buffer
from graphferry.backends.cuda.tracing import Trace
from graphferry.backends.cuda.tuning import tune
from graphferry.errors import BackendError

NARROW = 2**31 - 2**22  # below this, indices and a tile's overhang fit in int32
CACHED_WEIGHTS = 12 << 20  # this much stays in L2 beside the activations
BUDGET = 200  # candidates to compile for the tuner; kernels that run more often get more of them


class Generator:
    """Writes kernels, and numbers the memory that they use."""

    def __init__(self, trace: Trace, target: Target) -> None:
        self.trace, self.target, self.sizes = trace, target, trace.sizes
        self.sources: dict[str, Source] = {}
        self.slots: dict[Buffer, int] = {}
        self._homes = overwritten(trace.kernels)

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

    def plan(self, launches: list[Launch], binaries: dict[str, Binary]) -> Plan:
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
        outputs = [(b.dtype.name, [self.sizes.step(size) for size in b.shape]) for b in self.trace.outputs]
        steps, guards = self.sizes.steps, list(self.sizes.guards)
        return Plan(self.trace.form, steps, guards, memory, launches, outputs, constants, binaries)


def _configs(kernel: Kernel, now: Now, target: Target) -> list[Config]:
    return kernel.configs(now, target)


def _look_ahead(kernels: list[Kernel]) -> None:
    """Weights that would come from DRAM are fetched by the previous kernel that has weights of its own."""
    heavy = [(kernel, buffer) for kernel in kernels for buffer in kernel.weights()[:1] if buffer.data is not None]
    sizes = [buffer.data.nbytes for _, buffer in heavy if buffer.data is not None]
    if sum(sizes) > CACHED_WEIGHTS:
        for number, ((_, weights), size) in enumerate(zip(heavy, sizes, strict=True)):
            heavy[number - 1][0].ahead = weights if 1 << 12 < size <= CACHED_WEIGHTS else None


@dataclass
class Group:
    """Layers that came out as the same kernel on the same sizes, and so are tuned as one."""

    positions: list[int]
    configs: list[Config]  # for the sizes at hand
    scaled: dict[float, Config]  # for dynamic sizes that many times as large
    launches: dict[Config, list[Launch]] = field(default_factory=dict)


def _grouped(generator: Generator) -> dict[str, Group]:
    sizes, target = generator.sizes, generator.target

    groups: dict[str, Group] = {}
    for position, kernel in enumerate(generator.trace.kernels):
        configs = _configs(kernel, sizes.now, target)
        launch = generator.launch(kernel, configs[0])
        own = [sizes.values[step] for step in (launch.blocks, *launch.sizes[: -2 if kernel.ahead else None])]
        if (key := f"{launch.binary} {own} {configs}") not in groups:
            static = isinstance(kernel.extent(), int)
            groups[key] = Group([], configs, {} if static else tilings(kernel, sizes.now, target))
        groups[key].positions.append(position)
        groups[key].launches.setdefault(configs[0], []).append(launch)
    return groups


def _compile(generator: Generator, groups: list[Group], wanted: list[list[Config]]) -> dict[str, Binary]:
    """Leaves each group with the launches of its wanted and scaled configs, as far as they fit the GPU."""
    kernels = generator.trace.kernels

    def write(count: int | None) -> list[Source]:
        for group in groups:
            for config, members in group.launches.items():
                members += [generator.launch(kernels[n], config) for n in group.positions[len(members) : count]]
        keys = {launch.binary for group in groups for members in group.launches.values() for launch in members}
        return [generator.sources[key] for key in sorted(keys)]

    for group, configs in zip(groups, wanted, strict=True):
        group.launches = {config: group.launches.get(config, []) for config in [*configs, *group.scaled.values()]}
    # A group's layers nearly always share their code, so the first's is compiled while the others are written.
    with ThreadPoolExecutor(1) as background:
        first = background.submit(compile_all, write(1))
        sources, binaries = write(None), first.result()
    binaries |= compile_all([source for source in sources if source.key not in binaries])
    for group in groups:
        for config, members in list(group.launches.items()):
            if binaries[members[0].binary].shared_bytes > generator.target.shared_bytes:
                del group.launches[config]
    return binaries


def _launches(groups: list[Group], choices: Sequence[Config]) -> list[Launch]:
    placed = {}
    for group, choice in zip(groups, choices, strict=True):
        for member, position in enumerate(group.positions):
            launch = group.launches[choice][member]
            others = [
                replace(group.launches[config][member], suits=launch.suits * scale)
                for scale, config in group.scaled.items()
                if config in group.launches
            ]
            placed[position] = replace(launch, others=others)
    return [placed[position] for position in sorted(placed)]


def build(trace: Trace, target: Target, device: Any = None, inputs: Sequence[Any] = ()) -> Plan:
    """With a device, candidates are timed on `inputs`. Without one, the likeliest that fits is taken."""
    generator = Generator(trace, target)
    if target.dependent_launch:
        _look_ahead(trace.kernels)
    named = _grouped(generator)
    groups = list(named.values())
    key = cache.key("tuning", repr(target), *named, repr([group.positions for group in groups]))
    remembered = cache.read(key)
    tuning = device is not None and target.architecture and not remembered and os.getenv("GRAPHFERRY_TUNE") != "0"
    if tuning:
        weights = [math.sqrt(len(group.positions)) for group in groups]
        wanted = [g.configs[: max(3, round(BUDGET * w / sum(weights)))] for g, w in zip(groups, weights, strict=True)]
    else:
        picks = json.loads(remembered) if remembered else [0] * len(groups)
        wanted = [[group.configs[pick]] for group, pick in zip(groups, picks, strict=True)]

    def fitting() -> list[list[Config]]:
        return [[config for config in group.configs if config in group.launches] for group in groups]

    binaries = _compile(generator, groups, wanted)
    if not all(fitting()):
        binaries = _compile(generator, groups, [x or group.configs for x, group in zip(fitting(), groups, strict=True)])
    if not all(options := fitting()):
        raise BackendError(f"a kernel needs more shared memory than {target.name} has")
    choices = [own[0] if own[0] in found else found[0] for own, found in zip(wanted, options, strict=True)]
    plan = generator.plan(_launches(groups, choices), binaries)
    if tuning and any(len(found) > 1 for found in options):
        entrants = [[g.launches[config] for config in found] for g, found in zip(groups, options, strict=True)]
        winners = tune(device, plan, trace.sizes.values, inputs, [group.positions for group in groups], entrants)
        choices = [found[winner] for found, winner in zip(options, winners, strict=True)]
        picks = [group.configs.index(choice) for group, choice in zip(groups, choices, strict=True)]
        cache.write(key, json.dumps(picks).encode())
        plan.launches = _launches(groups, choices)
    plan.binaries = {x.binary: binaries[x.binary] for launch in plan.launches for x in (launch, *launch.others)}
    return plan
