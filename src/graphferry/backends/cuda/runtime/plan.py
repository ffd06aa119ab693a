"""A compiled segment as plain data: what to launch, on which memory, for which input sizes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

ALIGNMENT = 256


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


# The elementwise functions that shape arithmetic may use, as NumPy computes them.
HOST_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne", "abs")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "sqrt", "rint", "where", "fmod", "mod")},
    **{"div": _divide, "min": np.minimum, "max": np.maximum, "cast": np.asarray},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "invert": operator.invert},
}
_ARITHMETIC: dict[str, Callable[[list[Any]], Any]] = {
    "+": sum,
    "*": math.prod,
    "min": min,
    "max": max,
    "//": lambda x: x[0] // x[1] if x[1] else 0,  # a zero divisor fails a guard anyway
    "%": lambda x: x[0] % x[1] if x[1] else 0,
}


def evaluate(step: Sequence[Any], earlier: list[Any], symbols: dict[str, Any]) -> Any:
    """One step of a size program: an op, then its operands, which are positions of earlier steps."""
    op, *args = step
    if op == "number":
        return args[0]
    if op == "symbol":
        return symbols[args[0]]
    if op != "call":
        return _ARITHMETIC[op]([earlier[arg] for arg in args])
    name, result_type, types, *operands = args
    with np.errstate(all="ignore"):
        typed = [np.asarray(earlier[x]).astype(dtype) for x, dtype in zip(operands, types.split(), strict=True)]
        return np.asarray(HOST_FUNCTIONS[name](*typed)).astype(result_type).item() + 0


@dataclass(frozen=True)
class Target:
    """The GPU to compile for. Architecture 0 is Triton's interpreter."""

    name: str
    architecture: int
    processors: int
    shared_bytes: int

    @property
    def dependent_launch(self) -> bool:
        return self.architecture >= 90


@dataclass
class Memory:
    """A kernel's pointer argument. `where` is an input's or output's position, or a constant's byte offset."""

    kind: str  # input, output, constant, temporary, scratch, counters or fault
    dtype: str
    where: int
    size: int  # the step that gives its bytes


@dataclass
class Launch:
    """One kernel. `pointers` index the plan's memory; the other integers are positions of size steps."""

    binary: str
    blocks: int
    pointers: list[int]
    sizes: list[int]
    scratch: int
    counters: int
    label: str
    nodes: list[str]
    work: int
    room: int  # it serves only where this is not negative
    suits: float  # the most work that its tiles were chosen for
    others: list["Launch"] = field(default_factory=list)  # the same kernel, tiled for other amounts of work

    def at(self, sizes: list[Any]) -> "Launch":
        if not self.others:
            return self
        usable = (x for x in (self, *self.others) if sizes[x.room] >= 0)
        # A tiling for less work may need one more wave of blocks, so it is the last resort.
        return min(usable, key=lambda x: (x.suits < sizes[x.work], abs(x.suits - sizes[x.work])))


@dataclass(eq=False)
class Binary:
    """A compiled kernel; for the interpreter, its source."""

    code: bytes
    threads: int = 0
    shared_bytes: int = 0
    parameters: int = 0
    descriptor_bytes: int = 0  # per block, for Triton to build tensor maps in; its first hidden parameter


class Call(NamedTuple):
    """A launch with its sizes and addresses filled in."""

    binary: Binary
    blocks: int
    arguments: list[int]


@dataclass(eq=False)
class Plan:
    """It serves any inputs of the same `form` (ranks, and which are dense) for which no guard step is negative."""

    form: str
    steps: list[list[Any]]
    guards: list[int]
    memory: list[Memory]
    launches: list[Launch]
    outputs: list[tuple[str, list[int]]]
    constants: np.ndarray
    binaries: dict[str, Binary] = field(default_factory=dict)

    def sizes(self, symbols: dict[str, Any]) -> list[Any] | None:
        """The value of each step, or None if a guard fails."""
        values: list[Any] = []
        for step in self.steps:
            if step[0] == "symbol" and step[1] not in symbols:
                return None
            values.append(evaluate(step, values, symbols))
        return values if all(values[guard] >= 0 for guard in self.guards) else None

    @cached_property
    def _alive(self) -> list[list[int]]:
        """The temporaries that hold values during each launch."""
        users = [[slot for slot in x.pointers if self.memory[slot].kind == "temporary"] for x in self.launches]
        last = {slot: time for time, slots in enumerate(users) for slot in slots}
        alive: list[list[int]] = [[]]
        for time, slots in enumerate(users):
            alive.append([slot for slot in dict.fromkeys(alive[-1] + slots) if last[slot] >= time])
        return alive[1:]

    @cached_property
    def _neighbours(self) -> dict[int, set[int]]:
        """For each temporary, those that are alive at the same time."""
        neighbours: dict[int, set[int]] = {}
        for slots in self._alive:
            for slot in [slot for slot in slots if slot not in neighbours]:
                for other in slots:
                    neighbours.setdefault(slot, set()).add(other)
                    neighbours.setdefault(other, set()).add(slot)
        return neighbours

    def arrange(self, sizes: list[Any]) -> tuple[dict[int, int], list[int]]:
        """Byte offsets of the temporaries in one arena, and how far they reach during each launch.

        The largest choose first.
        """
        lengths = {slot: aligned(sizes[self.memory[slot].size]) for slot in self._neighbours}
        offsets: dict[int, int] = {}
        for slot in sorted(lengths, key=lengths.__getitem__, reverse=True):
            start = 0
            for offset, other in sorted((offsets[n], n) for n in self._neighbours[slot] if n in offsets):
                if offset - start >= lengths[slot]:
                    break
                start = max(start, offset + lengths[other])
            offsets[slot] = start
        return offsets, [max((offsets[n] + lengths[n] for n in slots), default=0) for slots in self._alive]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def size_symbol(position: int, axis: int) -> str:
    return f"size{position}.{axis}"


def describe(inputs: Sequence[Any], read: Sequence[int]) -> tuple[str, dict[str, Any]]:
    """The form of a segment's inputs, and the values of their symbols. The host reads the inputs listed in `read`."""
    symbols: dict[str, Any] = {}
    for position, array in enumerate(inputs):
        symbols |= {size_symbol(position, axis): size for axis, size in enumerate(array.shape)}
        symbols |= {f"stride{position}.{axis}": step for axis, step in enumerate(steps_of(array) or ())}
        if position in read:
            symbols |= {f"value{position}.{n}": value + 0 for n, value in enumerate(array.ravel().tolist())}
    return " ".join(f"{len(x.shape)}{'' if steps_of(x) is None else 's'}" for x in inputs), symbols


def steps_of(array: Any) -> tuple[int, ...] | None:
    """A GPU array's strides if it isn't dense and aligned. Host arrays are made so on their way."""
    return getattr(array, "steps", None)
