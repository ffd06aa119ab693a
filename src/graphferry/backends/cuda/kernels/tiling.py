"""The ways to tile a product, ranked by an estimate of their time."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from graphferry.backends.cuda.kernels.base import Config, power_of_two
from graphferry.backends.cuda.runtime.plan import Target

MOST_CANDIDATES = 16
SIDES = (16, 32, 64, 128, 256)
WIDTHS = (*SIDES, 48, 80, 96, 160, 192)
SPLITS = (1, 2, 3, 4, 6, 8, 9, 12, 16)


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    run: int  # how many consecutive steps of depth are consecutive in memory
    precision: str
    static: bool  # whether the depth is known when compiling
    boxed: bool  # whether the tensor memory accelerator can read both operands
    streams: int = 1  # the loads that make up a left tile; a pipeline stages each of them

    @property
    def itemsize(self) -> int:
        return 2 if self.precision == "fp16" else 4

    def blocks(self, height: int, width: int, split: int) -> int:
        return self.batch * -(-self.rows // height) * -(-self.columns // width) * split

    def has_few_blocks(self, height: int, width: int, split: int, target: Target) -> bool:
        return self.blocks(height, width, split) <= 2 * target.processors


@cache
def ranked(problem: Problem, target: Target) -> list[Config]:
    # The estimate is coarse, so variety serves the tuner better than near twins of the first.
    kinds: dict[Any, Config] = {}
    for config in sorted(_candidates(problem, target), key=lambda config: estimate(problem, config, target)):
        deep = _shared_bytes(problem, config) > target.shared_bytes // 2
        kinds.setdefault(
            (config.tile[:2], config.warps, config.split, config.unroll > 1, config.resident, deep), config
        )
    return list(kinds.values())[:MOST_CANDIDATES]


def _shared_bytes(problem: Problem, config: Config) -> int:
    height, width, stride = config.tile
    staged = (height + width) * max(config.stages, config.unroll) + width * (problem.precision == "fp32")
    staged += height * (problem.streams - 1) * config.stages * (config.stages > 1)
    return staged * stride * problem.itemsize + (1 << 15) * bool(config.resident) + 2048


def _candidates(problem: Problem, target: Target) -> Iterator[Config]:
    def within(sides: tuple[int, ...], size: int) -> list[int]:
        return [side for side in sides if side <= max(16, power_of_two(size))]

    sides = within(SIDES, problem.rows), within(WIDTHS, problem.columns), within(SIDES, problem.depth)
    if problem.depth <= 32:  # One step is quickest.
        del sides[2][:-1]
    for height, width, stride, split in itertools.product(*sides, SPLITS):
        tile = height, width, stride
        sums = height * width * (2 if problem.precision == "fp32" else 1)  # float32 values in registers
        if sums > 160 * 256 or stride * problem.itemsize > 512 or (width not in SIDES and (split > 1 or height < 64)):
            continue
        if (
            problem.precision == "fp32" and sums > 1 << 14 and height < 128
        ):  # Two warp groups would split the same rows.
            continue
        steps = -(-problem.depth // (stride * split))
        few = problem.has_few_blocks(height, width, split, target)
        if split > 1 and ((split - 1) * steps * stride >= problem.depth or not few or sums * split > 1 << 16):
            continue
        either = height >= 128 and (sums == 1 << 14 or problem.precision != "fp16")
        for warps in (8,) if sums > 1 << 14 else (4, 8) if either else (4,):
            stages = range(min(steps + 1, 8 if few else 4), 2, -1) if steps > 1 else (1,)
            piped = [Config(tile, warps, count, split) for count in stages]
            # Half leaves room for a second block, or for the next kernel's.
            for room in (target.shared_bytes // 2, target.shared_bytes):
                yield from [config for config in piped if _shared_bytes(problem, config) <= room][:1]
            unrolled = Config(tile, warps, 1, split, steps)
            if problem.static and few and 1 < steps <= 12 and _shared_bytes(problem, unrolled) <= 100 << 10:
                yield unrolled
            if problem.boxed and not few and sums > 1 << 14 and stride * problem.itemsize == 128:
                looping = (Config(tile, warps, count, resident=target.processors) for count in (5, 4, 3))
                yield from [
                    config for config in looping if _shared_bytes(problem, config) - 1024 <= target.shared_bytes
                ][:1]


def estimate(problem: Problem, config: Config, target: Target) -> float:
    """Microseconds, roughly. The constants are fitted to the tuner's timings on an H100."""
    if len(config.tile) == 2:  # Row by row, each of which reads the whole right operand from L2.
        return 1.3 + problem.batch * problem.rows * problem.columns * problem.depth * problem.itemsize / 2e6
    height, width, stride = config.tile
    steps, fp32 = -(-problem.depth // (stride * config.split)), problem.precision == "fp32"
    share = problem.blocks(height, width, config.split) / target.processors
    waves, shared = math.ceil(share), _shared_bytes(problem, config)
    registers = height * width * (1 + fp32) + 1280 * config.warps
    together = max(1, min(waves, 8, target.shared_bytes // shared, 65536 // registers))

    step_bytes = stride * (height + width) * problem.itemsize
    scattered = problem.run % stride and problem.run != problem.depth
    loading = steps * step_bytes / 175e3 * (1.4 if scattered else 1) * (1.3 if config.stages == 1 else 1)
    passes, step = {"fp16": (1, 0.14), "tf32": (2.2, 0.2), "fp32": (4, 0.48)}[problem.precision]
    passes *= (4 if height < 64 else 1) * (1.7 if fp32 and height * (width + stride) >= 3072 * config.warps else 1)
    computing = steps * stride * height * (width + (30 if width in SIDES else 80)) * passes / 4.6e6
    storing = height * width * problem.itemsize / 63e3
    busy = max(1, 0.6 * waves + 0.4 * share) * (max(loading, computing) + 0.3 * min(loading, computing) + storing)

    step += 1.0 / max(config.stages, 2 * config.unroll) ** 2
    ends = 0.4 + step_bytes / 110e3 + height * width / (6000 * config.warps)
    latency = math.ceil(waves / together) * (ends + steps * step)
    joining = 1 + config.split * height * width / 18e3 if config.split > 1 else 0
    crowding = 0.45 * shared / target.shared_bytes * together * min(share, 1) + 0.25 * min(share, 2)
    # Splitting and unrolling are for few blocks, and only a tiling from another size has them with many.
    misfit = config.split * config.unroll > 1 and not problem.has_few_blocks(height, width, config.split, target)
    return ((busy**1.4 + latency**1.4) ** (1 / 1.4) + joining + crowding) * (2 if misfit else 1)
