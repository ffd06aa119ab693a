"""Ops whose indices come from a tensor."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from graphferry.backends.cuda.kernels.base import Store
from graphferry.backends.cuda.kernels.pointwise import Pointwise
from graphferry.backends.cuda.lowering import Lowering
from graphferry.backends.cuda.ops.movement import axis_of
from graphferry.backends.cuda.ops.registry import LIMITS, op
from graphferry.backends.cuda.symbolic import integers, scalars
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.scalars import INT32, INT64, Scalar, call, where
from graphferry.backends.cuda.symbolic.tensors import Index, Tensor, replaced
from graphferry.errors import InputError
from graphferry.registry import Decline

LONGEST_RANKING = 32768


def positions(lower: Lowering, indices: Tensor, extent: Int) -> Callable[[Index], Int]:
    """Reads indices into an axis. What can't be checked now is checked by the kernel."""
    data = indices.data
    if indices.size != 0 and (data is not None or extent == 0):
        needed = 1 if data is None else int(max(data.max() + 1, -data.min()))
        if not lower.sizes.at_least(extent, needed):
            raise InputError(f"an index is out of range for an axis of size {lower.sizes.now(extent)}")
    host = lower.on_host

    def position(index: Index) -> Int:
        value = indices.at(index)
        if host and data is None and not any(integers.varying(i) for i in index):
            return lower.sizes.fixed(lower.sizes.on_host(value)) % extent
        if value.op == "const" and data is not None:
            return value.number if value.number >= 0 else value.number + extent
        if value.op == "index" and (data is not None or integers.within(value.args[0], extent)):
            return value.args[0]
        safe = data is not None and data.min() >= 0
        return scalars.as_index(value if safe else Scalar("checked", value.dtype, value, extent), extent)

    return position


@op("Gather", host=True)
def gather(lower: Lowering, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(axis, x.rank)
    position, end = positions(lower, indices, x.shape[axis]), axis + indices.rank
    return x.view(replaced(x.shape, axis, *indices.shape), lambda i: (*i[:axis], position(i[axis:end]), *i[end:]))


def _elements(lower: Lowering, x: Tensor, indices: Tensor, axis: int) -> Callable[[Index], Index]:
    axis = axis_of(axis, x.rank)
    pairs = zip(replaced(x.shape, axis), replaced(indices.shape, axis), strict=False)
    if x.rank != indices.rank or not all(lower.sizes.at_least(size, taken) for size, taken in pairs):
        raise InputError(f"indices of shape {lower.show(indices.shape)} don't fit a tensor of {lower.show(x.shape)}")
    position = positions(lower, indices, x.shape[axis])
    return lambda index: replaced(index, axis, position(index))


@op("GatherElements")
def gather_elements(lower: Lowering, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.view(indices.shape, _elements(lower, x, indices, axis))


def _tuples(lower: Lowering, x: Tensor, indices: Tensor, batch: int) -> tuple[Index, Callable[[Index], Index]]:
    """For indices whose last axis holds coordinates: the shape that they select, and where each element is."""
    count, lead = lower.sizes.fixed(indices.shape[-1]), indices.rank - 1
    lower.require(x.shape[:batch], indices.shape[:batch], "batch sizes")
    if batch + count > x.rank:
        raise InputError(f"{count} coordinates don't fit a tensor of shape {lower.show(x.shape)}")

    def column(n: int) -> Tensor:
        if indices.data is not None:
            return Tensor.constant(indices.data[..., n])
        return indices.view(indices.shape[:-1], lambda index: (*index, n))

    readers = [positions(lower, column(n), x.shape[batch + n]) for n in range(count)]
    shape = (*indices.shape[:-1], *x.shape[batch + count :])
    return shape, lambda i: (*i[:batch], *(read(i[:lead]) for read in readers), *i[lead:])


@op("GatherND")
def gather_nd(lower: Lowering, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return x.view(*_tuples(lower, x, indices, batch_dims))


def scattered(
    lower: Lowering,
    base: Tensor,
    updates: Tensor,
    place: Callable[[Index], Index],
    when: Callable[[Index], Sequence[Scalar]] = lambda _: (),
    covered: bool = False,
) -> Tensor:
    """`base` with the updates written over it. If they are known to cover it, only its shape matters."""
    buffer = lower.buffer(base.shape, base.dtype, lower.order(base))
    if not covered:
        lower.copy(base, buffer, lambda index: index)
    store = Store(buffer, lambda index: buffer.offset(place(index)), updates.at, when, whole=False, scatters=True)
    lower.launch(Pointwise(updates.shape, lower.order(updates)), store)
    return Tensor.of(buffer)


def _overwritten(
    lower: Lowering,
    x: Tensor,
    places: Index,
    order: Tensor,
    place: Callable[[Index], Index],
    update: Callable[[Index, Int], Scalar],
) -> Tensor:
    """Of several updates to one place the last wins, as on the CPU; plain stores would race.

    `order` numbers the updates. Each of `places`, the leading axes of x, first learns the highest number that names it.
    """
    bids = lower.map(lambda number: call("highest", number), order)
    winners = scattered(lower, Tensor.filled(places, scalars.const(-1, order.dtype)), bids, place)

    def at(index: Index) -> Scalar:
        winner = winners.at(index[: len(places)])
        return scalars.masked(update(index, scalars.as_index(winner, order.size)), [winner > -1], x.at(index))

    return Tensor(x.shape, x.dtype, at)


def _numbered(lower: Lowering, shape: Index, number: Callable[[Index], Int]) -> Tensor:
    dtype = INT64 if lower.sizes.at_least(integers.product(shape), 2**31) else INT32
    return Tensor(shape, dtype, lambda index: scalars.index(number(index), dtype))


@op("ScatterElements")
def scatter_elements(
    lower: Lowering, x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    lower.require(indices.shape, updates.shape)
    place, axis = _elements(lower, x, indices, axis), axis_of(axis, x.rank)
    if updates.shape[axis] == 1 or updates.size == 0:
        return scattered(lower, x, updates, place)
    order, new = _numbered(lower, updates.shape, lambda index: index[axis]), lower.plain(updates)
    return _overwritten(lower, x, x.shape, order, place, lambda index, n: new.at(replaced(index, axis, n)))


@op("ScatterND")
def scatter_nd(lower: Lowering, x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    shape, place = _tuples(lower, x, indices, 0)
    lower.require(shape, updates.shape)
    lead = updates.shape[: indices.rank - 1]
    if integers.product(lead) == 1 or updates.size == 0:
        return scattered(lower, x, updates, place)
    count, new = x.rank - (updates.rank - len(lead)), lower.plain(updates)
    order = _numbered(lower, lead, lambda index: integers.ravel(index, lead))
    return _overwritten(
        lower, x, x.shape[:count], order, place, lambda i, n: new.at((*integers.unravel(n, lead), *i[count:]))
    )


@LIMITS("ScatterElements", "ScatterND")
def _no_reduction(node: ir.Node) -> None:
    if node.attributes.get_string("reduction", "none") != "none":
        raise Decline("scatters that combine values are not supported")


@op("OneHot", sizes=(1,))
def one_hot(lower: Lowering, indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis = axis_of(axis, indices.rank + 1)
    (classes,) = lower.shape(lower.numbers(lower.cast(depth, INT64)))

    def at(index: Index) -> Scalar:
        chosen = indices.at(replaced(index, axis)).to(INT64)
        chosen = where(chosen < 0, chosen + scalars.index(classes), chosen)
        return where(call("eq", chosen, scalars.index(index[axis])), values.at((1,)), values.at((0,)))

    return Tensor((*indices.shape[:axis], classes, *indices.shape[axis:]), values.dtype, at)


@op("TopK", sizes=(1,))
def top_k(
    lower: Lowering, x: Tensor, count: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """Each element counts those that precede it, and goes to that place. NaN counts as the largest."""
    axis, x = axis_of(axis, x.rank), lower.plain(x)
    (k,) = lower.shape(lower.numbers(count))
    if not lower.sizes.at_least(x.shape[axis], k):
        raise InputError(f"the top {lower.sizes.now(k)} of {lower.sizes.now(x.shape[axis])} elements don't exist")

    def exceeds(a: Scalar, b: Scalar) -> Scalar:
        return (a > b) | (call("ne", a, a) & call("eq", b, b))

    def precedes(index: Index) -> Scalar:
        own, other = x.at(index[:-1]), x.at(replaced(index[:-1], axis, index[-1]))
        ahead, behind = (other, own) if largest else (own, other)
        tied = call("invert", exceeds(behind, ahead)) & scalars.below(index[-1], index[axis])
        return (exceeds(ahead, behind) | tied).to(INT32)

    ranks = lower.reduce("add", Tensor((*x.shape, x.shape[axis]), INT32, precedes), [x.rank])
    places = Tensor(x.shape, INT64, lambda index: scalars.index(index[axis]))

    def rank(index: Index) -> Int:
        return scalars.as_index(ranks.at((*index, 0)), x.shape[axis])

    def chosen(source: Tensor) -> Tensor:
        base = Tensor.filled(replaced(x.shape, axis, k), scalars.const(0, source.dtype))
        return scattered(
            lower, base, source, lambda i: replaced(i, axis, rank(i)), lambda i: [scalars.below(rank(i), k)], True
        )

    return [chosen(x), chosen(places)]


@LIMITS("TopK")
def _short_rows(node: ir.Node) -> None:
    shape = node.inputs[0].shape if node.inputs[0] is not None else None
    length = None if shape is None else shape[node.attributes.get_int("axis", -1)]
    if isinstance(length, int) and length > LONGEST_RANKING:
        raise Decline(f"ranking more than {LONGEST_RANKING} elements is faster on the CPU")
