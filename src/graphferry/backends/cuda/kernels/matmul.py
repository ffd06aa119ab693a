"""Tiled products on the tensor cores. Convolutions use it too: their left operand is a view of windows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target, gather_parts, power_of_two
from graphferry.backends.cuda.kernels.emitter import EARLY, Code, Emitter
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div
from graphferry.backends.cuda.symbolic.scalars import FLOAT16, FLOAT32, Scalar
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor

CANDIDATES = 8
CACHE_LINE = 128


def dot(a: Code | str, b: Code | str, total: str, dtype: np.dtype[Any], precision: str) -> str:
    if dtype == FLOAT16:
        return f"tl.dot({a}, {b}, {total})"
    if precision == "tf32":
        return f'tl.dot(round_tf32({a}), round_tf32({b}), {total}, input_precision="tf32")'
    return f'tl.dot({a}, {b}, {total}, input_precision="tf32x3")'


@dataclass(frozen=True)
class Problem:
    """A product's sizes at hand, for ranking configurations."""

    batch: int
    rows: int
    columns: int
    depth: int
    run: int  # how many consecutive steps of depth are consecutive in memory
    itemsize: int
    passes: float  # tensor-core time, against float16's


class Matmul(Kernel):
    """left [batch, M, K] times right [batch, N, K or more]. `place` maps (batch, m, n) to an index of `shape`."""

    def __init__(
        self,
        left: Tensor,
        right: Tensor,
        shape: Index,
        place: Callable[[Index], Sequence[Int]],
        precision: str,
        run: Int,
    ) -> None:
        super().__init__(shape)
        self.left, self.right, self.place, self.precision, self.run = left, right, place, precision, run
        self.label = "matmul"

    def operands(self) -> list[Scalar]:
        return [self.left.expression, self.right.expression]

    def extent(self) -> Int:
        return integers.maximum(super().extent(), self.left.shape[2])

    def problem(self, now: Now) -> Problem:
        batch, rows, depth = map(now, self.left.shape)
        passes = 1 if self.left.dtype == FLOAT16 else 3 if self.precision == "tf32" else 10
        return Problem(batch, rows, now(self.right.shape[1]), depth, now(self.run), self.left.dtype.itemsize, passes)

    def configs(self, now: Now, target: Target) -> list[Config]:
        problem = self.problem(now)
        if not target.architecture:
            tile = (min(max(16, power_of_two(size)), 128) for size in (problem.rows, problem.columns, problem.depth))
            return [Config(tuple(tile), split=2 if problem.depth > 512 else 1)]
        static = isinstance(self.left.shape[2], int)
        ranked = sorted(_candidates(problem, target, static), key=lambda config: _cost(problem, config, target))
        # The estimate is coarse, so variety serves the tuner better than near twins of the first.
        kinds: dict[Any, Config] = {}
        for config in ranked:
            kinds.setdefault((config.tile[:2], config.split, config.unroll > 1), config)
        return list(kinds.values())[:CANDIDATES]

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        (height, width, stride), dtype = config.tile, self.left.dtype
        (batches, rows, depth), (_, columns, padded_depth) = self.left.shape, self.right.shape
        grid = (batches, ceil_div(rows, height), ceil_div(columns, width))
        tiles = integers.product(grid)
        tile, part = out.block(tiles, config.split)
        batch, row_tile, column_tile = integers.unravel(tile, grid)
        m = out.lanes("m", height, "[:, None]", row_tile, rows)
        n = out.lanes("n", width, "[None, :]", column_tile, columns)
        across, down = out.lanes("ka", stride, "[None, :]"), out.lanes("kb", stride, "[:, None]")
        steps = ceil_div(depth, stride * config.split)

        def accumulate(step: Int) -> None:
            start = (part * steps + step) * stride
            a, b = self.left.at((batch, m, start + across)), self.right.at((batch, n, start + down))
            left = out.tile(a, dtype, (height, stride), (start + across, depth))
            right = out.tile(b, dtype, (stride, width), (start + down, padded_depth))
            out.line(f"result = {dot(left, right, 'result', dtype, self.precision)}")

        out.line(f"result = tl.zeros({(height, width)}, tl.float32)")
        if config.unroll > 1:
            out.sections.append([])
            for number in range(config.unroll):
                accumulate(number)
        else:
            if target.dependent_launch and isinstance(steps, int) and steps > 1:
                self._prefetch(out, batch, n, row_tile, part * steps * stride, steps * stride)
            with out.loop("step", steps) as step:
                accumulate(step)
        out.sections.append([])
        if config.split > 1:
            gather_parts(out, (height, width), tile, tiles, part, config.split)
        if height * width > 32 * 32 * config.warps:
            out.earliest = len(out.sections) - 1
        out.named("result", FLOAT32, "m", "n")
        self.finish(out, tuple(self.place((batch, m, n))))
        return tiles * config.split

    def _prefetch(self, out: Emitter, batch: Int, n: Int, row_tile: Int, start: Int, length: int) -> None:
        """Starts this block's weights on their way to L2 while the previous kernel still runs."""
        per_line = CACHE_LINE // self.right.dtype.itemsize
        lines = power_of_two(-(-length // per_line))
        if self.right.data is None or lines > 64:
            return
        k = integers.minimum(start + out.lanes("line", lines, "[:, None]") * per_line, self.right.shape[2] - 1)
        load = self.right.at((batch, n, k))
        if load.op == "load":
            pointer, mask = out.address(load.args[0], load.args[1], ())
            if mask:
                pointer = out.let("tl.where({0}, {1}, {2})", mask, pointer, out.pointer(load.args[0]))
            out.sections[EARLY] += [f"if {out.integer(row_tile)} == 0:", f"    prefetch({pointer})"]


def _candidates(problem: Problem, target: Target, static: bool) -> list[Config]:
    found = []
    sides = (16, 32, 64, 128, 256)
    for height, width, stride, split in itertools.product(sides, sides, sides, (1, 2, 3, 4, 6, 8, 9, 12, 16)):
        sizes = zip((height, width, stride), (problem.rows, problem.columns, problem.depth), strict=True)
        if any(side > max(16, power_of_two(size)) for side, size in sizes):
            continue
        tiles = problem.batch * -(-problem.rows // height) * -(-problem.columns // width)
        steps = -(-problem.depth // (stride * split))
        idle = (split - 1) * steps * stride >= problem.depth
        if split > 1 and (idle or tiles * split > 2 * target.processors or height * width * split > 1 << 16):
            continue
        if height * width * problem.itemsize > 1 << 16 or stride * problem.itemsize > 512:
            continue
        warps = 8 if height * width * problem.itemsize >= 1 << 15 else 4
        stage = (height + width) * stride * problem.itemsize
        spare = target.shared_bytes - stage * (problem.passes > 1) * 2
        # Leave room for a second block, or for the next kernel's, unless this one fills the processor's registers.
        room = spare if warps == 8 or problem.passes > 1 else spare // 2
        stages = min(steps + 1, 6 if tiles * split <= 2 * target.processors else 4, room // stage)
        if stages >= min(3, steps + 1):
            found.append(Config((height, width, stride), warps, stages if steps > 1 else 1, split))
        if (
            static
            and 1 < steps <= 12
            and stage * steps <= min(room, 96 << 10)
            and tiles * split <= 2 * target.processors
        ):
            found.append(Config((height, width, stride), warps, 1, split, steps))
    return found


def _cost(problem: Problem, config: Config, target: Target) -> float:
    """Estimated microseconds."""
    height, width, stride = config.tile
    blocks = problem.batch * -(-problem.rows // height) * -(-problem.columns // width) * config.split
    steps = -(-problem.depth // (stride * config.split))
    waves = math.ceil(blocks / target.processors)
    loading = steps * stride * (height + width) * problem.itemsize / 50e3
    loading *= 1.3 if problem.run % stride and problem.run != problem.depth else 1
    rate = 2.8e6 * min(1, height / 64) * min(1, (width + 32) / 160) * (1 if height >= 64 else 0.6)
    computing = steps * stride * height * width * problem.passes / rate
    latency = (0.6 + 0.05 * steps) * math.ceil(waves / 3)
    joining = 1.2 + config.split * height * width * 4 / 60e3 if config.split > 1 else 0
    return waves * (max(loading, computing) + 0.3 * min(loading, computing) + height * width / 12e3) + latency + joining
