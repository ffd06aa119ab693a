"""One element per lane. It also serves small windows (depthwise convolutions, pools), whose taps are unrolled."""

from collections.abc import Sequence

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target, in_order, power_of_two, spread
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Atom, Int, ceil_div
from graphferry.backends.cuda.symbolic.tensors import Index, probe, replaced

WINDOW_LOADS = 8


class Pointwise(Kernel):
    label = "pointwise"

    def __init__(self, shape: Index, order: Sequence[int]) -> None:
        super().__init__(shape)
        self.order = order

    def configs(self, now: Now, target: Target) -> list[Config]:
        size, loads = now(self.extent()), len(self.stored_loads(probe(self.shape)))
        # Neighbours along the last axis share most taps, so one lane can compute several.
        sliding = loads > WINDOW_LOADS and len(self.shape) > 2 and self.order[-1] != len(self.shape) - 1
        width = now(self.shape[-1]) if sliding else 1
        unrolls = [u for u in (1, 2, 4, 7) if u <= width and -width % u <= width / 7]
        if not target.architecture:
            return [Config((min(power_of_two(size), 1 << 14),), unroll=u) for u in sorted({1, unrolls[-1]})[::-1]]

        def cost(config: Config) -> float:
            # Wide lanes and shared taps save instructions, but only many warps hide latency.
            each = config.tile[0] // 128
            fetched = loads + (config.unroll - 1) * loads**0.5
            work = fetched * (2 + each) + (loads / 2 + 6) * each * config.unroll
            warps = size / width * -(-width // config.unroll) / (32 * each) / (4 * target.processors)
            return work * (1.5 + warps) * (1 + (each * config.unroll > 32))

        ranked = sorted((Config((128 * each,), unroll=u) for each in (8, 4, 2, 1) for u in unrolls), key=cost)
        plain = next(config for config in ranked if config.unroll == 1)
        streaming = [Config((1024,), 8)] * (size > 1 << 22)
        return list(dict.fromkeys([*(ranked[:8] if loads > WINDOW_LOADS else ranked[:2] + streaming), plain]))

    def room(self, config: Config) -> Int:
        return 0 if config.unroll == 1 else self.shape[-1] - config.unroll

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        (tile,), last = config.tile, len(self.shape) - 1
        shape = (
            self.shape if config.unroll == 1 else replaced(self.shape, last, ceil_div(self.shape[last], config.unroll))
        )
        size = integers.product(shape)
        blocks = ceil_div(size, tile)
        (block,) = out.block(blocks)
        if tile * len(self.stored_loads(probe(self.shape))) > 128 * 256:
            out.hold_back("x")
        index = in_order(spread(out.lanes("x", tile, "", block, size), shape, self.order))
        if config.unroll == 1:
            self.finish(out, index)
        else:
            start = index[last] * config.unroll
            if self.shape[last] % config.unroll != 0:  # The last lane overlaps its neighbour, and so needs no masks.
                start = Atom("min", (start, self.room(config)), 0, self.room(config)).expr
            self.finish(out, *(replaced(index, last, start + u) for u in range(config.unroll)))
        return blocks
