"""softmax(scale * q @ k.T + bias) @ v in one kernel, with a running maximum and sum over tiles of keys."""

import math

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target, power_of_two
from graphferry.backends.cuda.kernels.emitter import Emitter
from graphferry.backends.cuda.kernels.functions import storage_type
from graphferry.backends.cuda.kernels.matmul import dot, precision_of, warpgroup_product
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div
from graphferry.backends.cuda.symbolic.scalars import FLOAT32, Scalar
from graphferry.backends.cuda.symbolic.tensors import Tensor

WIDEST_HEAD = 256


class Attention(Kernel):
    label = "attention"

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, zero_nan: bool, precision: str
    ) -> None:
        super().__init__((*q.shape[:-1], v.shape[-1]))
        self.q, self.k, self.v, self.bias = q, k, v, bias
        self.scale, self.zero_nan, self.precision = scale, zero_nan, precision_of(q, precision)

    def operands(self) -> list[Scalar]:
        return [tensor.expression for tensor in (self.q, self.k, self.v, self.bias) if tensor is not None]

    def configs(self, now: Now, target: Target) -> list[Config]:
        queries, keys = (max(16, power_of_two(now(tensor.shape[-2]))) for tensor in (self.q, self.k))
        if not target.architecture:
            return [Config((min(queries, 64), min(keys, 32)))]
        head = power_of_two(max(now(self.q.shape[-1]), now(self.v.shape[-1]), 16))
        busy = now(integers.product(self.shape[:-1])) > 64 * target.processors
        if self.precision != "fp16" and head > 32:
            tiles = [(32, 128, 4), (128, 32, 8) if busy else (16, 128, 4), (64, 64, 4), *[(64, 32, 4)] * busy]
        elif self.precision != "fp16":
            tiles = [(64, 64, 4), (128, 32, 8), (64, 32, 4)] if busy else [(16, 128, 4), (32, 128, 4), (64, 64, 4)]
        elif keys > 256:
            tiles = [(64, 128, 4), (128, 64, 8), (64, 64, 4), (128, 64, 4), (128, 128, 8), (32, 128, 4)]
        elif busy:
            tiles = [(64, 64, 4), (128, 32, 4), (128, 64, 8), (64, 32, 4), (128, 64, 4)]
        else:
            tiles = [(64, 256, 4), (64, 64, 4), (32, 256, 2), (64, 128, 4), (16, 256, 4)]
        widest = max(16, (1 << 16) // (head * self.q.dtype.itemsize * (1 if keys <= 128 else 2)))
        found = [Config((min(m, queries), min(n, keys, widest)), warps, 3 if n < 128 else 2) for m, n, warps in tiles]
        return list(dict.fromkeys([*found, Config((16, 16))]))

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        (height, width), dtype, truncates = config.tile, self.q.dtype, warpgroup_product(config, target)
        *heads, queries, depth = self.q.shape
        keys, values = self.v.shape[-2:]
        assert isinstance(depth, int) and isinstance(values, int)
        deep, wide = max(16, power_of_two(depth)), max(16, power_of_two(values))
        grid = (*heads, ceil_div(queries, height))
        *head, tile = out.block(*grid)
        m, e = out.lanes("m", height, "[:, None]", tile, queries), out.lanes("e", wide, "[None, :]", 0, values)
        across, down = out.lanes("da", deep, "[None, :]"), out.lanes("db", deep, "[:, None]")
        q = out.tile(self.q.at((*head, m, across)), dtype, (height, deep), (across, depth))
        out.line(f"result = tl.zeros({(height, wide)}, tl.float32)")
        out.line(f"total = tl.zeros({(height, 1)}, tl.float32)")
        out.line(f'peak = tl.full({(height, 1)}, float("-inf"), tl.float32)')

        def attend(name: str, start: Int, count: int, first: bool) -> None:
            column, row = (start + out.lanes(name + shape, count, shape) for shape in ("[None, :]", "[:, None]"))
            k = out.tile(self.k.at((*head, column, down)), dtype, (deep, count), (column, keys), (down, depth))
            v = out.tile(self.v.at((*head, row, e)), dtype, (count, wide), (row, keys))
            out.line(f"{name} = {dot(q, k, None, self.precision, truncates)}")
            scores, factor = out.named(name, FLOAT32, "m", name + "[None, :]"), math.log2(math.e)
            if self.bias is None and self.scale > 0:  # The scale then rides on the exponential's own multiply.
                factor *= self.scale
                exponent = f"{{0}} * {factor} - level * {factor}"
            else:  # A mask may be so large that only its difference from the maximum can be scaled.
                scores = scores * self.scale + (0 if self.bias is None else self.bias.at((*head, m, column)))
                exponent = f"({{0}} - level) * {factor}"
            tile_scores = out.value(scalars.masked(scores, [scalars.below(column, keys)], float("-inf")))
            out.line(f"higher = tl.maximum(peak, tl.max({tile_scores}, 1, keep_dims=True))")
            out.line('level = tl.where(higher == float("-inf"), 0.0, higher)')
            out.line(f"{name} = tl.exp2({exponent.format(tile_scores)})")
            out.line(f"decay = tl.exp2({exponent.format('peak')})")
            out.line(f"total = total * decay + tl.sum({name}, 1, keep_dims=True)")
            out.line("peak = higher")
            weights = f"{name}.to({storage_type(dtype)})"
            out.line(f"result = {dot(weights, v, None if first else 'result * decay', self.precision, truncates)}")

        # Keys that don't fill a tile go first, in a narrower one, so that the loop needs no masks.
        spare = keys % width if isinstance(keys, int) and keys > width else 0
        if spare:
            attend("rest", keys - spare, max(16, power_of_two(spare)), first=True)
            out.sections.append([])
        with out.loop("step", ceil_div(keys - spare, width)) as step:
            attend("scores", step * width, width, first=step == 0 and not spare)
        out.line("result = result * (1.0 / total)")
        if self.zero_nan:
            out.line("result = tl.where(total > 0, result, 0.0)")
        out.named("result", FLOAT32, "m", "e")
        self.finish(out, (*head, m, e))
        return integers.product(grid)
