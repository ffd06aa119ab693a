"""The time loop of a recurrent layer, with one block for each direction and batch row.

Every step's state has a place of its own in `history`, so nothing is written twice, and the only ordering needed is a
barrier between a turn of the loop and the next. A turn covers one tile of units in one phase of one step.
"""

from collections.abc import Callable, Sequence

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, power_of_two
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.runtime.plan import Target
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, Scalar
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, probe

MOST_UNITS = 4096
Total = Callable[[Callable[[Int], Scalar]], Scalar]  # sums a function of a unit over all units
# (direction, row, step, unit), the phase and a Total -> each part of the state, and the conditions for storing it
Cell = Callable[[Index, Int, Total], Sequence[tuple[Scalar, Sequence[Scalar]]]]


class Recurrent(Kernel):
    """`history` is [parts, directions, rows, steps, units]. A cell may read what earlier steps and phases stored."""

    label = "recurrent"

    def __init__(self, history: Buffer, cell: Cell, gates: int, phases: int) -> None:
        super().__init__(history.shape)
        self.history, self.cell, self.gates, self.phases = history, cell, gates, phases

    def operands(self) -> list[Scalar]:
        *index, phase, other = probe((*self.shape[1:], self.phases, self.shape[-1]))
        return [value for value, _ in self.cell(tuple(index), phase, lambda term: term(other))]

    def configs(self, now: Now, target: Target) -> list[Config]:
        width = power_of_two(now(self.shape[-1]))
        # 64 weights a thread fit in registers, where they stay if one tile covers all units.
        heights = {warps: min(width, max(1, 2048 * warps // (power_of_two(self.gates) * width))) for warps in (16, 8)}
        if not target.architecture:
            return [Config((min(width, 32), width))]
        return [Config((heights[warps], width), warps) for warps in ((16, 8) if heights[8] < width else (8,))]

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        (height, width), (_, directions, rows, steps, units) = config.tile, self.shape
        way, row = out.block(directions, rows)
        turns = (steps, self.phases, integers.ceil_div(units, height))
        other = out.lanes("r", width, "[None, :]")
        names = (f"total{n}" for n in range(self.gates))

        def total(term: Callable[[Int], Scalar]) -> Scalar:
            name, terms = next(names), out.tile(term(other), FLOAT32, (height, width), (other, units))
            out.line(f"{name} = tl.sum({terms}, 1, keep_dims=True)")
            return out.named(name, FLOAT32, "x")

        with out.loop("turn", integers.product(turns)) as turn:
            step, phase, tile = integers.unravel(turn, turns)
            index = (way, row, step, out.lanes("x", height, "[:, None]", tile, units))
            stores = [
                out.store(self.history, self.history.offset((part, *index)), value, tuple(conditions))
                for part, (value, conditions) in enumerate(self.cell(index, phase, total))
            ]
            for line in (*stores, "tl.debug_barrier()"):
                out.line(line)
        return directions * rows
