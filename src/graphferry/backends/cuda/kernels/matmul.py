"""Tiled products on the tensor cores. Convolutions use it too: their left operand is a view of windows."""

from collections.abc import Callable, Sequence
from functools import cached_property

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target, gather_parts, power_of_two
from graphferry.backends.cuda.kernels.emitter import Code, Emitter
from graphferry.backends.cuda.kernels.reductions import Reduce
from graphferry.backends.cuda.kernels.tiling import Problem, estimate, ranked
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Int, ceil_div
from graphferry.backends.cuda.symbolic.scalars import FLOAT16, FLOAT32, Scalar, loads
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, Tensor, probe


def dot(a: Code | str, b: Code | str, total: str | None, precision: str, truncates: bool, rounded: bool = False) -> str:
    """Code for total + a @ b. `truncates` says that the instruction in use drops the low bits of float32 itself."""
    if precision == "fp16":
        return f"tl.dot({a}, {b}, {total})"
    if precision == "tf32":
        return f'tl.dot(round_tf32({a}), {b if rounded else f"round_tf32({b})"}, {total}, input_precision="tf32")'
    return f"split_dot({a}, {b}, {truncates})" + (f" + {total}" if total else "")


def precision_of(operand: Tensor, engine: str) -> str:
    """What stays float32 in a float16 engine has its full accuracy."""
    return "fp16" if operand.dtype == FLOAT16 else "tf32" if engine == "tf32" else "fp32"


def warpgroup_product(config: Config, target: Target) -> bool:
    return target.architecture == 90 and config.tile[0] >= 64 and config.warps % 4 == 0


def terms(left: Tensor, right: Tensor) -> Tensor:
    """What a product sums, as [batch, M, N, K]. Float16 is widened."""
    (batch, rows, depth), dtype = left.shape, FLOAT32 if left.dtype == FLOAT16 else left.dtype
    return Tensor(
        (batch, rows, right.shape[1], depth),
        dtype,
        lambda i: left.at((*i[:2], i[3])).to(dtype) * right.at((i[0], *i[2:])).to(dtype),
    )


class _RowByRow(Reduce):
    """A product without tensor cores, which is quicker at the sizes where it has only a few rows."""

    def __init__(self, product: "Matmul") -> None:
        super().__init__("add", terms(*product.factors[0]), [3], range(4))
        self._product = product

    def finish(self, out: Emitter, *indices: Index) -> None:
        self._product.finish(out, *(tuple(self._product.place(index[:3])) for index in indices))


class Matmul(Kernel):
    """The sum of each left [batch, M, K] times its right [batch, N, K or more].

    `place` maps (batch, m, n) to an index of `shape`.
    """

    def __init__(
        self,
        factors: Sequence[tuple[Tensor, Tensor]],
        shape: Index,
        place: Callable[[Index], Sequence[Int]],
        precision: str,
        run: Int,
    ) -> None:
        super().__init__(shape)
        self.factors, self.place, self.run = factors, place, run
        left, right = factors[0]
        self.batches, self.rows, self.columns = *left.shape[:2], right.shape[1]
        self.depth = sum(left.shape[2] for left, _ in factors)
        self.precision = precision_of(left, precision)
        self.label = f"matmul k{self.depth}" if isinstance(self.depth, int) else "matmul"

    def operands(self) -> list[Scalar]:
        return [tensor.expression for pair in self.factors for tensor in pair]

    def weights(self) -> list[Buffer]:
        return [x.args[0] for x in loads(*(right.expression for _, right in self.factors if right.data is not None))]

    def extent(self) -> Int:
        return integers.maximum(super().extent(), self.depth)

    @cached_property
    def _reading(self) -> tuple[bool, int]:
        boxed = self.precision != "fp32" and len(self.factors) == 1 and all(map(_box, self.factors[0]))
        return boxed, max(1, *(_tile_loads(left) for left, _ in self.factors))

    def problem(self, now: Now, target: Target) -> Problem:
        sizes = now(self.batches), now(self.rows), now(self.columns), now(self.depth), now(self.run)
        boxed, streams = self._reading
        return Problem(
            *sizes, self.precision, isinstance(self.depth, int), boxed and target.architecture == 90, streams
        )

    def configs(self, now: Now, target: Target) -> list[Config]:
        problem = self.problem(now, target)
        if target.architecture:
            few = not isinstance(self.rows, int) and problem.batch * problem.rows <= 2 and len(self.factors) == 1
            return [*(_RowByRow(self).configs(now, target)[:2] if few else ()), *ranked(problem, target)]
        tile = (min(max(16, power_of_two(size)), 128) for size in (problem.rows, problem.columns, problem.depth))
        return [Config(tuple(tile), split=2 if problem.depth > 512 else 1)]

    def estimates(self, configs: Sequence[Config], now: Now, target: Target) -> list[float]:
        if not target.architecture:
            return super().estimates(configs, now, target)
        problem = self.problem(now, target)
        return [estimate(problem, config, target) for config in configs]

    def write(self, out: Emitter, config: Config, target: Target) -> Int:
        if len(config.tile) == 2:
            return _RowByRow(self).write(out, config, target)
        grid = (self.batches, ceil_div(self.rows, config.tile[0]), ceil_div(self.columns, config.tile[1]))
        tiles = integers.product(grid)
        truncates = warpgroup_product(config, target)
        if config.resident:
            with out.loop("tile", tiles, shared=True) as tile:
                self._write_tile(out, config, grid, tile, 0, truncates)
            return integers.minimum(tiles, config.resident)
        tile, part = out.block(tiles, config.split)
        self._write_tile(out, config, grid, tile, part, truncates)
        return tiles * config.split

    def _write_tile(self, out: Emitter, config: Config, grid: Index, tile: Int, part: Int, truncates: bool) -> None:
        height, width, stride = config.tile
        batch, row_tile, column_tile = integers.unravel(tile, grid)
        m = out.lanes("m", height, "[:, None]", row_tile, self.rows)
        pieces = {
            f"result{piece.start or ''}": (
                piece,
                out.lanes(f"n{piece.start}", width, "[None, :]", column_tile, self.columns, piece),
            )
            for piece in split_width(width)
        }
        across, down = out.lanes("ka", stride, "[None, :]"), out.lanes("kb", stride, "[:, None]")

        def accumulate(left: Tensor, right: Tensor, start: Int) -> None:
            if config.resident:
                a = _fetch(out, left, (height, stride), row_tile * height, start)
            else:
                value = left.at((batch, m, start + across))
                a = out.tile(value, left.dtype, (height, stride), (start + across, left.shape[2]))
            tiles = []
            for piece, n in pieces.values():
                if config.resident:
                    first = column_tile * width + piece.start
                    tiles.append(out.let("{0}.T", _fetch(out, right, (len(piece), stride), first, start)))
                else:
                    value = right.at((batch, n, start + down))
                    tiles.append(out.tile(value, left.dtype, (stride, len(piece)), (start + down, right.shape[2])))
            for result, b in zip(pieces, tiles, strict=True):
                out.line(f"{result} = {dot(a, b, result, self.precision, truncates, right.data is not None)}")

        for result, (piece, _) in pieces.items():
            out.line(f"{result} = tl.zeros({(height, len(piece))}, tl.float32)")
        for number, (left, right) in enumerate(self.factors):
            steps = ceil_div(left.shape[2], stride * config.split)
            if config.unroll > 1:
                assert isinstance(steps, int)
                out.sections.append([])
                for count in range(steps):
                    accumulate(left, right, (part * steps + count) * stride)
            else:
                with out.loop(f"step{number or ''}", steps) as step:
                    accumulate(left, right, (part * steps + step) * stride)
        out.sections.append([])
        if config.split > 1:
            gather_parts(out, (height, width), tile, integers.product(grid), part, config.split)
        for result, (piece, n) in pieces.items():
            if height * width > 32 * 32 * config.warps:
                out.hold_back(*["m"] * (not config.resident), f"n{piece.start}")
            out.named("result", FLOAT32, "m", f"n{piece.start}", text=result)
            self.finish(out, tuple(self.place((batch, m, n))))


def split_width(width: int) -> list[range]:
    """Triton's tiles are powers of two, so a tile of another width is two side by side."""
    first = power_of_two(width + 1) // 2
    return [piece for piece in (range(first), range(first, width)) if piece]


def _tile_loads(operand: Tensor) -> int:
    """How many of its loads vary along both axes of a tile."""
    axes = [integers.varying(index) for index in probe(operand.shape)[1:]]
    return sum(all(integers.varying(load.args[1]) & axis for axis in axes) for load in loads(operand.expression))


def _box(operand: Tensor) -> tuple[Buffer, int] | None:
    """If the tensor memory accelerator can read an operand as one matrix: its buffer and row stride."""
    load, (batches, rows, depth), (_, row, k) = operand.expression, operand.shape, probe(operand.shape)
    if load.op != "load" or not load.args[0].aligned or batches != 1 or rows == 1 or not isinstance(depth, int):
        return None
    stride = integers.terms(load.args[1]).get(next(iter(integers.terms(row))), 0)
    regular = load.args[1] == row * stride + k and stride >= depth and stride * operand.dtype.itemsize % 16 == 0
    return (load.args[0], stride) if regular else None


def _fetch(out: Emitter, operand: Tensor, tile: tuple[int, int], row: Int, start: Int) -> Code:
    """A tile by the tensor memory accelerator, which fills what lies outside with zeros."""
    (_, rows, depth), box = operand.shape, _box(operand)
    assert box is not None
    pattern = f"tl.make_tensor_descriptor({{0}}, [{{1}}, {depth}], [{box[1]}, 1], {list(tile)})"
    descriptor = out.let(pattern, out.pointer(box[0]), out.integer(rows))
    coordinates = (out.let("tl.cast({0}, tl.int32)", out.integer(value)) for value in (row, start))
    return out.let("{0}.load([{1}, {2}])", descriptor, *coordinates, earliest=len(out.sections) - 1)
