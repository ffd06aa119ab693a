"""What every kernel template has: an iteration space, stores that fusion adds to, and tunable configurations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graphferry.backends.cuda.kernels.emitter import COUNTERS, SCRATCH, Emitter
from graphferry.backends.cuda.runtime.plan import Target
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import Scalar
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, Tensor, probe

Now = Callable[[Int], int]


@dataclass(frozen=True)
class Config:
    tile: tuple[int, ...]
    warps: int = 4
    stages: int = 1
    split: int = 1  # blocks that share one reduction
    unroll: int = 1
    resident: int = 0  # if set, this many blocks loop over the tiles, fed by the tensor memory accelerator

    def __str__(self) -> str:
        extras = {"w": self.warps, "s": self.stages, "k": self.split, "u": self.unroll, "t": self.resident}
        return " ".join(["x".join(map(str, self.tile)), *(f"{key}{n}" for key, n in extras.items() if n > 1)])


@dataclass(eq=False)
class Store:
    """At each index of its kernel, `value` goes to offset `place` of `buffer`, if the conditions `when` hold."""

    buffer: Buffer
    place: Callable[[Index], Int]
    value: Callable[[Index], Scalar]
    when: Callable[[Index], Sequence[Scalar]] = lambda _: ()
    whole: bool = True  # it alone writes the buffer, each element once
    scatters: bool = False  # it may write over an earlier store, or under conditions, so it stays where it is
    live: bool = True  # false if only later stores of the same kernel use the value


class Kernel:
    label = ""

    def __init__(self, shape: Index) -> None:
        self.shape = shape
        self.stores: list[Store] = []
        self.nodes: list[str] = []
        self.ahead: Buffer | None = None  # a later kernel's weights, for this one to prefetch

    def operands(self) -> list[Scalar]:
        """What the template reads, besides its stores' values."""
        return []

    def weights(self) -> list[Buffer]:
        """The constants that the template reads in full."""
        return []

    def configs(self, now: Now, target: Target) -> list[Config]:
        """Candidates for the tuner, the likeliest first."""
        raise NotImplementedError

    def estimates(self, configs: Sequence[Config], now: Now, target: Target) -> list[float]:
        """Relative times, also of configs that are candidates at other sizes only."""
        own = self.configs(now, target)
        return [1 + own.index(config) / 20 if config in own else 1.5 for config in configs]

    def room(self, config: Config) -> Int:
        """A size that must not be negative for the config to serve. For some candidate it never is."""
        return 0

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        """Emits the kernel and returns its number of blocks."""
        raise NotImplementedError

    def extent(self) -> Int:
        """The largest count that the template's own indices run to."""
        return integers.product(self.shape)

    def stored_loads(self, index: Index) -> list[Scalar]:
        parts = ([s.value(index), *s.when(index), *scalars.values_in(s.place(index))] for s in self.stores)
        return scalars.loads(*(scalar for part in parts for scalar in part))

    def reads(self) -> list[Buffer]:
        found = [*scalars.loads(*self.operands()), *self.stored_loads(probe(self.shape))]
        own = {store.buffer for store in self.stores if store.whole}
        return list(dict.fromkeys(load.args[0] for load in found if load.args[0] not in own))

    def finish(self, out: Emitter, *indices: Index) -> None:
        """Emits the stores, after all their loads."""
        lines = []
        for index in indices:
            for store in self.stores:
                value = store.value(index)
                out.value(value)
                if store.whole:
                    out.forwarded[store.buffer] = value
                if store.live:
                    lines.append(out.store(store.buffer, store.place(index), value, tuple(store.when(index))))
        for line in lines:
            out.line(line)


def gather_parts(out: Emitter, tile: tuple[int, int], number: Int, count: Int, part: Int, parts: int) -> None:
    """Sums `result` over the blocks that share a tile. The last to arrive does it, in a fixed order, and goes on."""
    rows, columns = tile
    size = rows * columns
    out.scratch, out.counters = count * (parts * size * 4), count * 4
    first = out.let("{0} + {1}", out.pointer(SCRATCH), out.integer(number * (parts * size)))
    counter = out.let("{0} + {1}", out.pointer(COUNTERS), out.integer(number))
    out.line(f"partial = {first} + tl.arange(0, {rows})[:, None] * {columns} + tl.arange(0, {columns})[None, :]")
    out.line(f"tl.store(partial + {out.integer(part * size)}, result)")
    out.line("tl.debug_barrier()")
    out.line(f"if tl.atomic_add({counter}, 1) != {parts - 1}:")
    out.line("    return")
    out.line("result = " + " + ".join(f'tl.load(partial + {n * size}, cache_modifier=".cg")' for n in range(parts)))
    out.line(f"tl.store({counter}, 0)")


def power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()


def axis_order(tensor: Tensor, now: Now) -> tuple[int, ...]:
    """The tensor's axes from outermost to innermost, as the largest buffer that it reads lays them out."""
    variables = {atom: axis for axis, i in enumerate(probe(tensor.shape)) for atom in integers.varying(i)}
    best: tuple[int, dict[int, int]] = (0, {})
    for load in scalars.loads(tensor.expression):
        strides: dict[int, int] = {}
        for monomial, coefficient in integers.terms(load.args[1]).items():
            stride = abs(coefficient * now(integers.product(a.expr for a in monomial if not a.varying)))
            for axis in {variables[v] for atom in monomial for v in atom.varying if v in variables}:
                strides[axis] = min(stride, strides.get(axis, stride))
        weight = now(load.args[0].size) * (1 if load.args[0].kind == "constant" else 2)
        if len(strides) == len(variables) and weight > best[0]:
            best = weight, strides
    return tuple(sorted(range(tensor.rank), key=lambda axis: -best[1].get(axis, 1 << 62)))


def spread(flat: Int, shape: Index, axes: Sequence[int]) -> dict[int, Int]:
    """The position on each of the given axes, outermost first, of a flat index over them."""
    return dict(zip(axes, integers.unravel(flat, [shape[axis] for axis in axes]), strict=True))


def in_order(*parts: dict[int, Int]) -> Index:
    return tuple(position for _, position in sorted(item for part in parts for item in part.items()))
