"""Moves pointwise kernels into the stores of the kernels that feed them, drops unread stores, and reuses buffers."""

from collections.abc import Callable
from dataclasses import replace

from graphferry.backends.cuda.kernels.base import Kernel, Store
from graphferry.backends.cuda.kernels.pointwise import WINDOW_LOADS, Pointwise
from graphferry.backends.cuda.kernels.reductions import Rows
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Int
from graphferry.backends.cuda.symbolic.tensors import Buffer, Index, probe

MOST_STORES = 24
MOST_LOADS = 12


def fuse(kernels: list[Kernel]) -> list[Kernel]:
    fused: list[Kernel] = []
    written: dict[Buffer, int] = {}
    for kernel in _pruned(kernels):
        # Everything else that it reads is older than its latest source, so it may move up to there.
        reads = kernel.reads()
        home = max((written[buffer] for buffer in reads if buffer in written), default=None)
        if home is not None and _take_over(fused[home], kernel):
            fused[home] = kernel
        elif home is None or not _absorb(fused[home], kernel):
            home = len(fused)
            fused.append(kernel)
        for store in kernel.stores:
            written[store.buffer] = max(home, written.get(store.buffer, 0))
    return _pruned(fused)


def overwritten(kernels: list[Kernel]) -> dict[Buffer, Buffer]:
    """For results that can be computed in place: the buffer whose memory they take."""
    last = {x: kernel for kernel in kernels for x in (*kernel.reads(), *(store.buffer for store in kernel.stores))}
    taken: dict[Buffer, Buffer] = {}
    for kernel in kernels:
        store, *others = (store for store in kernel.stores if store.live)
        if type(kernel) is not Pointwise or others or not store.whole or store.buffer.kind != "temporary":
            continue
        index, result = probe(kernel.shape), store.buffer
        reads = [load.args for load in kernel.stored_loads(index)]
        # With more loads, lanes may overlap, and would compute an element from its own result.
        for source in kernel.reads() if len(reads) <= WINDOW_LOADS else ():
            alike = (source.kind, source.dtype, source.size) == (result.kind, result.dtype, result.size)
            if alike and last[source] is kernel and all(at == store.place(index) for x, at in reads if x is source):
                taken[result] = taken.get(source, source)
    return taken


def _pruned(kernels: list[Kernel]) -> list[Kernel]:
    needed: set[Buffer] = set()
    kept: list[Kernel] = []
    for kernel in reversed(kernels):
        for store in kernel.stores:
            store.live = store.buffer.kind == "output" or store.buffer in needed
        if any(store.live for store in kernel.stores):
            needed.update(kernel.reads())
            kept.append(kernel)
    return kept[::-1]


def _absorb(home: Kernel, guest: Kernel) -> bool:
    """Succeeds if each element of `guest` reads from `home` only what one and the same element of it computed."""
    if type(guest) is not Pointwise or len(home.stores) >= MOST_STORES:
        return False
    (store,) = guest.stores
    if integers.product(guest.shape) != integers.product(home.shape) or store.scatters:
        return False
    sources = {source.buffer: source for source in home.stores}
    first = next(load for load in guest.stored_loads(probe(guest.shape)) if load.args[0] in sources)
    invert = _inverse(first.args[1], guest.shape)
    if invert is None:
        return False

    def locate(index: Index) -> Index:
        return invert(sources[first.args[0]].place(index))

    index = probe(home.shape)
    for buffer, offset in (load.args for load in guest.stored_loads(locate(index))):
        if buffer in sources and not (sources[buffer].whole and offset == sources[buffer].place(index)):
            return False
    home.stores.append(_moved(store, locate))
    home.nodes = list(dict.fromkeys(home.nodes + guest.nodes))
    return True


def _take_over(source: Kernel, rows: Kernel) -> bool:
    """A kernel of whole rows computes the light pointwise kernel that it reads, and takes its place."""
    if type(rows) is not Rows or type(source) is not Pointwise or any(store.scatters for store in source.stores):
        return False
    index, sources = probe(rows.shape), {store.buffer: store for store in source.stores}
    reads = [load.args for load in rows.stored_loads(index) if load.args[0] in sources]
    if len(reads) != 1 or len(source.stored_loads(probe(source.shape))) > MOST_LOADS:
        return False
    ((buffer, offset),) = reads
    invert = _inverse(sources[buffer].place(probe(source.shape)), source.shape)
    if invert is None or not sources[buffer].whole or buffer.shape != rows.shape or offset != buffer.offset(index):
        return False
    rows.stores = [*(_moved(store, lambda i: invert(buffer.offset(i))) for store in source.stores), *rows.stores]
    rows.nodes = list(dict.fromkeys(source.nodes + rows.nodes))
    return True


def _moved(store: Store, locate: Callable[[Index], Index]) -> Store:
    return replace(store, place=lambda i: store.place(locate(i)), value=lambda i: store.value(locate(i)))


def _inverse(offset: Int, shape: Index) -> Callable[[Int], Index] | None:
    """If `offset` lays the shape out densely, in any order of axes: the function from an offset to its index."""
    index = probe(shape)
    order: list[int] = []
    left, stride = {axis for axis, size in enumerate(shape) if size != 1}, integers.product([])
    while left:
        axis = next(
            (a for a in left if not integers.varying(offset - index[a] * stride) & integers.varying(index[a])), -1
        )
        if axis < 0:
            return None
        left.remove(axis)
        order.insert(0, axis)
        offset, stride = offset - index[axis] * stride, stride * shape[axis]
    if offset != 0:
        return None

    def invert(flat: Int) -> Index:
        found = dict(zip(order, integers.unravel(flat, [shape[axis] for axis in order]), strict=True))
        return tuple(found.get(axis, 0) for axis in range(len(shape)))

    return invert
