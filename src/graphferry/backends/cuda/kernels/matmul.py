"""Tiled products on the tensor cores. Convolutions use it too: their left operand is a view of windows."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target, gather_parts, power_of_two
from graphferry.backends.cuda.kernels.emitter import Code, Emitter
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div
from graphferry.backends.cuda.symbolic.scalars import FLOAT16, FLOAT32, Scalar, loads
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, Tensor, probe

CANDIDATES = 8


def dot(a: Code | str, b: Code | str, total: str, dtype: np.dtype[Any], precision: str, rounded: bool = False) -> str:
    if dtype == FLOAT16:
        return f"tl.dot({a}, {b}, {total})"
    if precision == "tf32":
        right = b if rounded else f"round_tf32({b})"
        return f'tl.dot(round_tf32({a}), {right}, {total}, input_precision="tf32")'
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
        self.label = f"matmul k{left.shape[2]}" if isinstance(left.shape[2], int) else "matmul"

    def operands(self) -> list[Scalar]:
        return [self.left.expression, self.right.expression]

    def weights(self) -> list[Buffer]:
        return [load.args[0] for load in loads(self.right.expression) if self.right.data is not None]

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
        boxed = target.architecture == 90 and problem.passes < 10 and all(map(_box, (self.left, self.right)))
        # A tile of a batch mustn't run on into the next one's depth.
        found = _candidates(problem, target, static, boxed and (problem.batch == 1 or problem.depth % 128 == 0))
        # The estimate is coarse, so variety serves the tuner better than near twins of the first.
        kinds: dict[Any, Config] = {}
        for config in sorted(found, key=lambda config: _cost(problem, config, target)):
            deep = _staged_bytes(problem, config) > target.shared_bytes // 2
            kinds.setdefault((config.tile[:2], config.split, config.unroll > 1, config.resident, deep), config)
        return list(kinds.values())[:CANDIDATES]

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        (batches, rows, _), columns = self.left.shape, self.right.shape[1]
        grid = (batches, ceil_div(rows, config.tile[0]), ceil_div(columns, config.tile[1]))
        tiles = integers.product(grid)
        if config.resident and not (isinstance(tiles, int) and tiles * config.split <= config.resident):
            with out.loop("tile", tiles, shared=True) as tile:
                self._write_tile(out, config, grid, tile, 0)
            return integers.minimum(tiles, config.resident)
        self._write_tile(out, config, grid, *out.block(tiles, config.split))
        return tiles * config.split

    def _write_tile(self, out: Emitter, config: Config, grid: Index, tile: Int, part: Int) -> None:
        (height, width, stride), dtype = config.tile, self.left.dtype
        (_, rows, depth), (_, columns, padded_depth) = self.left.shape, self.right.shape
        batch, row_tile, column_tile = integers.unravel(tile, grid)
        m = out.lanes("m", height, "[:, None]", row_tile, rows)
        n = out.lanes("n", width, "[None, :]", column_tile, columns)
        across, down = out.lanes("ka", stride, "[None, :]"), out.lanes("kb", stride, "[:, None]")
        steps = ceil_div(depth, stride * config.split)

        def accumulate(step: Int) -> None:
            start = (part * steps + step) * stride
            if config.resident:
                left = _fetch(out, self.left, (height, stride), batch, row_tile, start)
                right = out.let("{0}.T", _fetch(out, self.right, (width, stride), batch, column_tile, start))
            else:
                a, b = self.left.at((batch, m, start + across)), self.right.at((batch, n, start + down))
                left = out.tile(a, dtype, (height, stride), (start + across, depth))
                right = out.tile(b, dtype, (stride, width), (start + down, padded_depth))
            out.line(f"result = {dot(left, right, 'result', dtype, self.precision, self.right.data is not None)}")

        out.line(f"result = tl.zeros({(height, width)}, tl.float32)")
        if config.unroll > 1:
            out.sections.append([])
            for number in range(config.unroll):
                accumulate(number)
        else:
            with out.loop("step", steps) as step:
                accumulate(step)
        out.sections.append([])
        if config.split > 1:
            gather_parts(out, (height, width), tile, integers.product(grid), part, config.split)
        if height * width > 32 * 32 * config.warps:
            out.hold_back("m", "n")
        out.named("result", FLOAT32, "m", "n")
        self.finish(out, tuple(self.place((batch, m, n))))


def _box(operand: Tensor) -> tuple[Buffer, int, int] | None:
    """If the tensor memory accelerator can read an operand: its buffer, row stride, and step between batches."""
    load, (batch, row, k) = operand.expression, probe(operand.shape)
    if load.op != "load" or not load.args[0].aligned or not isinstance(depth := operand.shape[2], int):
        return None
    found = integers.terms(load.args[1])
    stride, step = (found.get(next(iter(integers.terms(i)), (None,)), 0) for i in (row, batch))  # type: ignore[arg-type]
    whole_rows = step == stride * operand.shape[1] or (step == depth and depth % 64 == 0) or batch == 0
    regular = load.args[1] == batch * step + row * stride + k and stride >= depth and whole_rows
    return (load.args[0], stride, step) if regular and stride * operand.dtype.itemsize % 16 == 0 else None


def _fetch(out: Emitter, operand: Tensor, tile: tuple[int, int], batch: Int, number: Int, start: Int) -> Code:
    """A tile by the tensor memory accelerator, which fills what lies outside with zeros."""
    buffer, stride, step = _box(operand) or ()  # type: ignore[misc]
    batches, rows, depth = operand.shape
    row = number * tile[0]
    if step == depth:
        depth, start = depth * batches, start + batch * step
    else:
        rows, row = rows * batches, row + batch * rows
    pattern = f"tl.make_tensor_descriptor({{0}}, [{{1}}, {depth}], [{stride}, 1], {list(tile)})"
    descriptor = out.let(pattern, out.pointer(buffer), out.integer(rows))
    coordinates = (out.let("tl.cast({0}, tl.int32)", out.integer(value)) for value in (row, start))
    return out.let("{0}.load([{1}, {2}])", descriptor, *coordinates, earliest=len(out.sections) - 1)


def _staged_bytes(problem: Problem, config: Config) -> int:
    height, width, stride = config.tile
    return (height + width) * stride * problem.itemsize * max(config.stages, config.unroll)


def _candidates(problem: Problem, target: Target, static: bool, boxed: bool) -> list[Config]:
    found = []
    sides = (16, 32, 64, 128, 256)
    for height, width, stride, split in itertools.product(sides, sides, sides, (1, 2, 3, 4, 6, 8, 9, 12, 16)):
        sizes = zip((height, width, stride), (problem.rows, problem.columns, problem.depth), strict=True)
        if any(side > max(16, power_of_two(size)) for side, size in sizes):
            continue
        blocks = problem.batch * -(-problem.rows // height) * -(-problem.columns // width) * split
        steps, few = -(-problem.depth // (stride * split)), blocks <= 2 * target.processors
        idle = (split - 1) * steps * stride >= problem.depth
        if split > 1 and (idle or not few or height * width * split > 1 << 16):
            continue
        if height * width * problem.itemsize > 1 << 16 or stride * problem.itemsize > 512:
            continue
        warps = 8 if height * width * problem.itemsize >= 1 << 15 else 4
        stage = (height + width) * stride * problem.itemsize
        spare = target.shared_bytes - 2048 - stage * (problem.passes > 3) * 2
        # Half leaves room for a second block, or for the next kernel's.
        for room, resident in ((spare // 2, 2), (spare, 1)):
            stages = min(steps + 1, 8 if few else 4, room // stage)
            if stages >= min(3, steps + 1):
                found.append(Config((height, width, stride), warps, stages if steps > 1 else 1, split))
            stages = min(steps + 1 if few else 5, 8, (room - height * width * problem.itemsize * (not few)) // stage)
            fits = blocks <= resident * target.processors or (split == 1 and not few)
            if (
                boxed
                and fits
                and (split == 1 or problem.batch == 1)
                and stages >= 3
                and height >= 64
                and 64 <= stride * problem.itemsize <= 256
            ):
                found.append(Config((height, width, stride), warps, stages, split, 1, resident * target.processors))
        if static and 1 < steps <= 12 and stage * steps <= min(spare // 2, 96 << 10) and few:
            found.append(Config((height, width, stride), warps, 1, split, steps))
    return found


def _cost(problem: Problem, config: Config, target: Target) -> float:
    """Estimated microseconds."""
    height, width, stride = config.tile
    blocks = problem.batch * -(-problem.rows // height) * -(-problem.columns // width) * config.split
    steps = -(-problem.depth // (stride * config.split))
    waves = (math.ceil(blocks / target.processors) + blocks / target.processors) / 2
    waves = max(waves, 0.85)
    loading = steps * stride * (height + width) * problem.itemsize / 60e3
    loading *= 1.2 if problem.run % stride and problem.run != problem.depth else 1
    rate = 2.8e6 * min(1, height / 64) * min(1, (width + 32) / 160) * (1 if height >= 64 else 0.4)
    computing = steps * (stride + 8) * height * width * problem.passes / rate
    together = min(waves, 4, target.shared_bytes // _staged_bytes(problem, config), 32768 / (height * width))
    latency = (0.5 + 0.04 * steps + height * width / (1500 * config.warps)) * max(1, waves / max(together, 1))
    joining = 1.4 + config.split * height * width * 4 / 60e3 if config.split > 1 else 0
    return waves * (max(loading, computing) + 0.3 * min(loading, computing) + height * width / 24e3) + latency + joining
