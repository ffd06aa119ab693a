"""Runs one segment: finds a plan for the inputs' sizes, lays out its memory, and replays its CUDA graph."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphferry.backends.cuda.runtime.arrays import Caller, GpuArray, dense_steps, to_host
from graphferry.backends.cuda.runtime.plan import Call, Launch, Plan, aligned, describe
from graphferry.errors import InputError

MOST_GRAPHS = 64
MOST_PLANS = 8
LIGHT_BYTES = 1 << 20  # Copying this much takes an event loop about as long as handing it to a thread.
Layout = tuple[tuple[int, ...], np.dtype[Any]]


class Workspace:
    """The memory of one segment. Its blocks only grow, and all sizes share them."""

    def __init__(self, device: Any) -> None:
        self.device = device
        self.blocks: dict[Any, Any] = {}
        self.moves = 0  # how often a block has moved, which outdates the graphs that point into it
        self.stream = device.new_stream(self)
        self.fault = self.reserve("fault", 4, pinned=True).host.data.cast("B").cast("i")
        self.fault[0] = 0

    def reserve(
        self, name: Any, size: int, pinned: bool = False, content: Callable[[int], np.ndarray] | None = None
    ) -> Any:
        if name not in self.blocks or self.blocks[name].size < size:
            if name in self.blocks:
                size, self.moves = max(size, self.blocks.pop(name).size * 5 // 4), self.moves + 1
            self.blocks[name] = self.device.allocate(size, pinned)
            if content is not None:
                data = content(size)
                self.device.copy(self.blocks[name].pointer, data.ctypes.data, size, self.stream)
                self.device.wait(self.stream)
        return self.blocks[name]

    def bind(
        self, plan: Plan, sizes: list[Any], launches: Sequence[Launch], ends: dict[tuple[str, int], int]
    ) -> Callable[[Launch], Call]:
        """Makes room for the launches: the plan's own, in order, and then any that may take their places.

        `ends` has the addresses of inputs and outputs, where they are known.
        """
        offsets, reaches = plan.arrange(sizes)
        reaches += [max(reaches, default=0)] * (len(launches) - len(reaches))
        scratch = dict(zip(map(id, launches), reaches, strict=True))
        total = max((reach + sizes[x.scratch] for x, reach in zip(launches, reaches, strict=True)), default=0)
        counters = max((sizes[x.counters] for x in launches), default=0)
        arena = self.reserve("arena", total).pointer
        bases = {
            "constant": self.reserve(plan, plan.constants.size, content=lambda _: plan.constants).pointer,
            "counters": self.reserve("counters", counters, content=lambda size: np.zeros(size, np.uint8)).pointer,
            "fault": self.blocks["fault"].pointer,
        }
        addresses = [
            bases[slot.kind] + slot.where
            if slot.kind in bases
            else ends.get((slot.kind, slot.where), arena + offsets.get(n, 0))
            for n, slot in enumerate(plan.memory)
        ]
        # Kernels write their tensor maps before they wait for the one before, so they can't share the room.
        lengths = {id(x): aligned(plan.binaries[x.binary].descriptor_bytes * sizes[x.blocks]) for x in launches}
        first = self.reserve("descriptors", sum(lengths.values())).pointer
        maps = dict(zip(lengths, itertools.accumulate(lengths.values(), initial=first), strict=False))

        def call(x: Launch) -> Call:
            arguments = [addresses[n] + scratch[id(x)] * (plan.memory[n].kind == "scratch") for n in x.pointers]
            arguments += [sizes[n] for n in x.sizes]
            return Call(plan.binaries[x.binary], sizes[x.blocks], arguments + [maps[id(x)]] * bool(lengths[id(x)]))

        return call

    def stage(self, inputs: Sequence[Any], outputs: Sequence[Layout], stream: int) -> tuple[list[int], list[int]]:
        """Uploads the host arrays among the inputs through pinned memory, and makes room for the outputs beside them.

        Returns the device address of each input and output, and its offset in the staging blocks.
        """
        lengths = [x.nbytes * (type(x) is not GpuArray) for x in inputs]
        lengths += [math.prod(shape) * dtype.itemsize for shape, dtype in outputs]
        *starts, total = itertools.accumulate(map(aligned, lengths), initial=0)
        pinned, base = self.reserve("pinned", total, pinned=True), self.reserve("staging", total).pointer
        addresses = [base + start for start in starts]
        for position, x in enumerate(inputs):
            if type(x) is GpuArray:
                addresses[position] = x.pointer
            else:
                np.ndarray(x.shape, x.dtype, pinned.host, starts[position])[...] = x
        self.device.copy(base, pinned.pointer, starts[len(inputs)] if outputs else total, stream)
        return addresses, starts

    @contextmanager
    def staged(
        self, plan: Plan, sizes: list[Any], inputs: Sequence[Any], launches: Sequence[Launch]
    ) -> Iterator[Callable[[Launch], Call]]:
        """For timing: binds everything, with outputs that go nowhere."""
        addresses, _ = self.stage(inputs, _layouts(plan, sizes), self.stream)
        self.device.wait()
        yield self.bind(plan, sizes, launches, dict(zip(_ends(len(inputs), plan), addresses, strict=True)))
        self.device.wait()


def _layouts(plan: Plan, sizes: list[Any]) -> list[Layout]:
    return [(tuple(sizes[step] for step in shape), np.dtype(dtype)) for dtype, shape in plan.outputs]


def _ends(inputs: int, plan: Plan) -> list[tuple[str, int]]:
    return [*(("input", n) for n in range(inputs)), *(("output", n) for n in range(len(plan.outputs)))]


@dataclass
class Bound:
    """A plan at one set of sizes. In `uses`, each (n, call, argument) holds `addresses[n]`, an input's or output's."""

    plan: Plan
    sizes: list[Any]
    outputs: list[Layout]
    graph: Any
    addresses: list[int]
    uses: list[tuple[int, int, int]]

    @cached_property
    def strided_outputs(self) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        return [(shape, dense_steps(shape)) for shape, _ in self.outputs]

    def launch(self, addresses: list[int], stream: int) -> None:
        for end, number, argument in self.uses:
            if addresses[end] != self.addresses[end]:
                self.graph.patch(number, argument, addresses[end])
        self.addresses = addresses
        self.graph.launch(stream)


class Executor:
    """`build(inputs)` makes a plan when none fits. The host reads the inputs listed in `read`. Not thread-safe."""

    def __init__(self, device: Any, build: Callable[[Sequence[Any]], Plan], read: Sequence[int]) -> None:
        self.device, self.build, self.read = device, build, read
        self.plans: list[Plan] = []
        self.compiles = 0
        self._bound: dict[Any, Bound] = {}
        self._latest: tuple[Any, Any] = None, None
        self._stream: int | None = None  # where work may still be running
        with device:
            self._space = Workspace(device)

    @property
    def memory(self) -> int:
        return sum(block.size for name, block in self._space.blocks.items() if name not in ("pinned", "fault"))

    def prepare(self, inputs: Sequence[Any]) -> tuple[Plan, list[Any]]:
        form, symbols = describe(inputs, self.read)
        for plan in self.plans:
            if plan.form == form and (sizes := plan.sizes(symbols)) is not None:
                return plan, sizes
        with self.device:
            plan = self.build(inputs)
        self.compiles += 1
        self.plans.insert(0, plan)
        if len(self.plans) > MOST_PLANS:
            self._bound.clear()
            self._space.blocks.pop(self.plans.pop(), None)
        sizes = plan.sizes(symbols)
        assert sizes is not None
        return plan, sizes

    def known(self, key: tuple[Any, ...]) -> Bound | None:
        """`key` has each input's shape and steps, and then the bytes that the host reads."""
        if key == self._latest[0] and self._bound:
            return self._latest[1]
        if (bound := self._bound.pop(key, None)) is not None:
            self._bound[key] = bound  # The dict's order is that of use.
            self._latest = key, bound
        return bound

    def _key(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        key: tuple[Any, ...] = ()
        for x in inputs:
            key += (x.shape, x.steps if type(x) is GpuArray else None)
        for position in self.read:
            key += (inputs[position].tobytes(),)
        return key

    def _find(self, inputs: Sequence[Any]) -> Bound:
        if (bound := self.known(key := self._key(inputs))) is None:
            bound = self._bound[key] = self._bind(inputs)
            self._latest = key, bound
        return bound

    def _bind(self, inputs: Sequence[Any]) -> Bound:
        plan, sizes = self.prepare(inputs)
        moves, launches = self._space.moves, [launch.at(sizes) for launch in plan.launches]
        try:
            call = self._space.bind(plan, sizes, launches, {})
        finally:  # If memory ran out, the old blocks are gone all the same.
            if moves != self._space.moves:
                self._bound.clear()
        if len(self._bound) >= MOST_GRAPHS:
            del self._bound[next(iter(self._bound))]
        ends = {end: n for n, end in enumerate(_ends(len(inputs), plan))}
        held = [ends.get((slot.kind, slot.where)) for slot in plan.memory]
        uses = [
            (end, number, argument)
            for number, launch in enumerate(launches)
            for argument, slot in enumerate(launch.pointers)
            if (end := held[slot]) is not None
        ]
        self.device.load(plan.binaries.values())  # Those for other sizes too, so that no later call waits for them.
        graph = self.device.record([call(launch) for launch in launches], {number for _, number, _ in uses})
        return Bound(plan, sizes, _layouts(plan, sizes), graph, [0] * len(ends), uses)

    def run(
        self, inputs: Sequence[Any], caller: Caller | None = None, out: Sequence[GpuArray | None] = ()
    ) -> list[Any]:
        """With a caller, results stay on the GPU, in `out` where that has a buffer of the right shape."""
        device, space = self.device, self._space
        if self.read:
            inputs = [to_host(x, caller) if n in self.read else x for n, x in enumerate(inputs)]
        if caller is not None and caller.device != device.ordinal:
            raise InputError(
                f"the arrays are on GPU {caller.device}, but the engine is on {device.target.name} {device.ordinal}"
            )
        if caller is None:
            return self.start(inputs)()
        stream = caller.stream
        with device:
            self.turn_to(stream)
            bound = self._find(inputs)
            staged = any(type(x) is not GpuArray for x in inputs)
            addresses = space.stage(inputs, (), stream)[0] if staged else [x.pointer for x in inputs]
            results = [
                given if given is not None and given.shape == shape else caller.empty(shape, dtype)
                for (shape, dtype), given in zip(bound.outputs, out or itertools.repeat(None), strict=False)
            ]
            bound.launch(addresses + [y.pointer for y in results], stream)
            if staged or not caller.asynchronous:
                device.wait(stream)
                self.raise_fault()
            return results

    def turn_to(self, stream: int) -> None:
        if self._stream != stream and self._stream is not None:
            self.device.wait()  # Calls on two streams would share the arena.
        self._stream = stream
        self.raise_fault()

    def is_light(self, inputs: Sequence[np.ndarray]) -> bool:
        """Whether `start`, and fetching the results, would take the host only a moment."""
        if (bound := self.known(self._key(inputs))) is None:
            return False
        results = sum(math.prod(shape) * dtype.itemsize for shape, dtype in bound.outputs)
        return results + sum(x.nbytes for x in inputs) <= LIGHT_BYTES

    def start(self, inputs: Sequence[Any]) -> Callable[[], list[np.ndarray]]:
        """Queues a run. What it returns waits for the results and fetches them, which must precede the next run."""
        device, stream = self.device, self._space.stream
        with device:
            self.turn_to(stream)
            bound = self._find(inputs)
            addresses, starts = self._space.stage(inputs, bound.outputs, stream)
            bound.launch(addresses, stream)
            pinned, starts = self._space.blocks["pinned"], starts[len(inputs) :]
            views = [np.ndarray(*layout, pinned.host, at) for layout, at in zip(bound.outputs, starts, strict=True)]
            if views:
                size = starts[-1] + views[-1].nbytes - starts[0]
                device.copy(pinned.pointer + starts[0], addresses[len(inputs)], size, stream)

        def fetch() -> list[np.ndarray]:
            with device:
                device.wait(stream)
            self._stream = None
            self.raise_fault()
            return [view.copy() for view in views]

        return fetch

    def is_busy(self) -> bool:
        """Whether the run from `start` is still going."""
        with self.device:
            return self.device.is_busy(self._space.stream)

    def release_staging(self) -> None:
        """Frees the room for host arrays, which calls with GPU arrays don't need."""
        for name in ("pinned", "staging"):
            self._space.blocks.pop(name, None)

    def finish(self) -> None:
        """Waits for queued work, whose fault would otherwise go unreported."""
        if self._stream is not None:
            with self.device:
                self.device.wait()
        self.raise_fault()

    def raise_fault(self) -> None:
        if self._space.fault[0]:
            self._space.fault[0] = 0
            raise InputError("an index was out of range (in this call or, with GPU tensors, in an earlier one)")

    def profile(self, inputs: Sequence[Any]) -> list[tuple[str, list[str], float]]:
        """What each kernel adds to the time of those before it, which is its cost in place."""
        plan, sizes = self.prepare(inputs)
        launches = [launch.at(sizes) for launch in plan.launches]
        with self.device, Workspace(self.device).staged(plan, sizes, inputs, launches) as call:
            calls = [call(launch) for launch in launches]
            totals = [0.0, *(self.device.time([calls[: n + 1] for n in range(len(calls))], 5) if calls else ())]
        return [(x.label, x.nodes, b - a) for x, (a, b) in zip(launches, itertools.pairwise(totals), strict=True)]
