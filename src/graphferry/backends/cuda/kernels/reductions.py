"""Tiles of rows: `Reduce` folds each row to one value in a loop; `Rows` holds whole rows, for softmax and norms."""

from collections.abc import Sequence

from graphferry.backends.cuda.kernels.base import (
    Config,
    Kernel,
    Now,
    Target,
    gather_parts,
    in_order,
    power_of_two,
    spread,
)
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.kernels.functions import REDUCTIONS, identity, register_type
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import Scalar
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, Tensor

LONGEST_ROW = 16384


class _Tiled(Kernel):
    def __init__(self, shape: Index, whole: Index, axes: Sequence[int], order: Sequence[int]) -> None:
        super().__init__(shape)
        self.whole = whole
        self.kept, self.folded = [a for a in order if a not in axes], [a for a in order if a in axes]
        self.rows, self.length = (integers.product(whole[a] for a in part) for part in (self.kept, self.folded))
        self.contiguous = next((axis in axes for axis in reversed(order) if whole[axis] != 1), True)

    def extent(self) -> Int:
        return self.rows * self.length


class Rows(_Tiled):
    label = "rows"

    def __init__(self, shape: Index, axes: Sequence[int], order: Sequence[int]) -> None:
        super().__init__(shape, shape, axes, order)

    def configs(self, now: Now, target: Target) -> list[Config]:
        rows, width = now(self.rows), power_of_two(now(self.length))
        most = min(power_of_two(rows), LONGEST_ROW // width)
        if not target.architecture:
            return [Config((most, width))]
        if not self.contiguous:
            return [Config((min(most, max(16, 1024 // width)), width), 8 if width > 256 else 4)]
        busy = rows * width > target.processors * 8192
        shapes = [(2048, 4), (4096, 4), (1024, 4)] if busy else [(1024, 8), (512, 4), (256, 1)]
        heights = [(min(most, max(1, size // width)), warps) for size, warps in shapes]
        return list(dict.fromkeys(Config((h, width), min(16, max(w, width // 512))) for h, w in heights))

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        height, width = config.tile
        blocks = integers.ceil_div(self.rows, height)
        (block,) = out.block(blocks)
        row = out.lanes("x", height, "[:, None]", block, self.rows)
        column = out.lanes("r", width, "[None, :]", 0, self.length)
        out.row = Scalar(
            "lt", scalars.BOOL, Scalar("named", scalars.INT32, "r"), scalars.index(self.length, scalars.INT32)
        )
        self.finish(out, in_order(spread(row, self.shape, self.kept), spread(column, self.shape, self.folded)))
        return blocks


class Reduce(_Tiled):
    def __init__(self, kind: str, source: Tensor, axes: Sequence[int], order: Sequence[int]) -> None:
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
        super().__init__(shape, source.shape, axes, order)
        self.kind, self.source, self.label = kind, source, f"reduce {kind}"

    def operands(self) -> list[Scalar]:
        return [self.source.expression]

    def weights(self) -> list[Buffer]:
        buffers = (load.args[0] for load in scalars.loads(self.source.expression))
        return [buffer for buffer in buffers if buffer.data is not None and buffer.size == self.extent()]

    def configs(self, now: Now, target: Target) -> list[Config]:
        rows, length = now(self.rows), now(self.length)
        splittable = self.kind == "add" and self.source.dtype.kind == "f"
        if not target.architecture:
            return [Config((min(power_of_two(rows), 256), 64), split=2 if splittable and length > 256 else 1)]

        def cost(config: Config) -> float:
            height, width = config.tile
            blocks = -(-rows // height) * config.split
            steps = -(-length // (width * config.split))
            waste = max(1, 32 // (width if self.contiguous else height)) ** 0.5
            traffic = max(1, blocks / target.processors) * steps * height * width * waste / 12000
            return traffic + 0.4 * steps * max(1, blocks / (8 * target.processors)) + 1.5 * (config.split > 1)

        candidates = {
            Config((height, min(power_of_two(length), size // height)), 8 if size > 4096 else 4, split=split)
            for size in (1024, 4096, 8192)
            for height in (1, 2, 4, 8, 16, 32, 64, 128)
            for split in ((1, 4, 8, 16, 32) if splittable else (1,))
            if height <= power_of_two(rows)
            and (split == 1 or (self._few(rows, height, target) and length > 64 * split))
        }
        return sorted(candidates, key=lambda config: (cost(config), config.warps, config.tile, config.split))[:4]

    def _few(self, rows: int, height: int, target: Target) -> bool:
        return rows <= height * target.processors

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        height, width = config.tile
        dtype = self.source.dtype
        tiles = integers.ceil_div(self.rows, height)
        tile, part = out.block(tiles, config.split)
        kept = spread(out.lanes("x", height, "[:, None]", tile, self.rows), self.whole, self.kept)
        lanes = out.lanes("r", width, "[None, :]")
        steps = integers.ceil_div(self.length, width * config.split)
        ignored = identity(self.kind, dtype)
        out.line(f"total = tl.zeros({config.tile}, {register_type(dtype)}) + {out.value(ignored)}")
        with out.loop("step", steps) as step:
            column = (part * steps + step) * width + lanes
            value = self.source.at(in_order(kept, spread(column, self.whole, self.folded)))
            value = scalars.masked(value, [scalars.below(column, self.length)], ignored)
            out.line(f"total = {out.value(scalars.call(self.kind, out.named('total', dtype, 'x', 'r'), value))}")
        out.line(f"result = {REDUCTIONS[self.kind].format('total')}")
        if config.split > 1:
            gather_parts(out, (height, 1), tile, tiles, part, config.split)
        out.named("result", dtype, "x")
        self.finish(out, in_order(kept, dict.fromkeys(self.folded, 0)))
        return tiles * config.split
