"""Which tensors share memory, so that an in-place op becomes a new value for each of them."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch

from graphferry.readers.torch.sizes import expression

COPIES_IF_NEEDED = ("contiguous", "reshape", "reshape_as", "flatten")
_RESHAPES = ("view", "reshape", "_unsafe_view", "unsqueeze", "squeeze", "flatten", "unflatten", "alias", "detach")


@dataclass(eq=False)
class Record:
    """A tensor that owns its memory (a root), or a view: what `view` makes of `parent`."""

    tensor: torch.Tensor
    depth: int  # how many branches and loops it was made inside
    parent: "Record | None" = None
    view: Callable[[torch.Tensor], torch.Tensor] | None = None
    op: tuple[str, tuple[Any, ...]] = ("", ())  # the view's name and arguments
    weight: str | None = None  # the name of a tensor that outlives the call
    maybe: set["Record"] = field(default_factory=set)  # roots that are this one on some paths
    spoiled: bool = False  # whether one of those has been written to
    twins: dict["Record", Callable[[], Any]] = field(default_factory=dict)  # roots that are this one at some sizes
    doubts: list[Any] = field(default_factory=list)  # tests for the sizes at which one of those has been written to

    @property
    def root(self) -> "Record":
        return self if self.parent is None else self.parent.root

    def twins_when(self, source: "Record | None" = None) -> Iterator[tuple["Record", Any]]:
        """Each root that shares this one's memory at some sizes, and the test for those. Twins form a tree."""
        for twin, when in self.twins.items():
            if twin is not source and (test := when()) is not sympy.false:
                yield twin, test
                yield from ((other, test & further) for other, further in twin.twins_when(self))

    def written_through(self, new: torch.Tensor) -> torch.Tensor:
        """What the parent holds once this view holds `new`."""
        assert self.parent is not None and self.view is not None
        (name, arguments), parent = self.op, self.parent.tensor
        if name in _RESHAPES:
            return new.reshape(parent.shape)
        if name in ("slice", "select"):
            return getattr(torch.ops.aten, f"{name}_scatter")(parent, new, *arguments)
        if name in ("t", "transpose"):
            return self.view(new)
        if name == "permute":
            order = [axis % new.ndim for axis in arguments[0]]
            return new.permute([order.index(axis) for axis in range(new.ndim)])
        places = self.view(torch.arange(parent.numel()).view(parent.shape))
        return parent.reshape(-1).scatter(0, places.reshape(-1), new.reshape(-1)).view(parent.shape)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and a.untyped_storage()._cdata == b.untyped_storage()._cdata


def pair(source: Record, copy: Record, is_reshape: bool) -> None:
    """Notes a copy that PyTorch leaves out where the strides allow, as they often do if a size is 1."""
    x, y = source.tensor, copy.tensor
    when = functools.partial(_needs_no_copy, x.shape, x.stride(), y.shape, None if is_reshape else y.stride())
    source.root.twins[copy] = copy.twins[source.root] = functools.cache(when)


def _needs_no_copy(sizes: Any, strides: Any, new_sizes: Any, new_strides: Any) -> Any:
    sizes, strides, new_sizes = ([*map(expression, each)] for each in (sizes, strides, new_sizes))
    ones = [_same(size, 1) for size in sizes]
    if new_strides is not None:
        return sympy.And(*(one | _same(a, expression(b)) for one, a, b in zip(ones, strides, new_strides, strict=True)))
    # Two axes with only ones between them must follow each other in memory, or stay apart in the result.
    cuts = [sympy.prod(new_sizes[:axis]) for axis in range(1, len(new_sizes))]
    tests = []
    for a, b in itertools.combinations(range(len(sizes)), 2):
        apart = [_same(sympy.prod(sizes[:b]), cut) for cut in cuts] + [~one for one in ones[a + 1 : b]]
        tests.append(sympy.Or(ones[a], ones[b], _same(strides[a], strides[b] * sizes[b]), *apart))
    return sympy.And(*tests)


def _same(a: Any, b: Any) -> Any:
    """Sizes are positive, so common factors cancel."""
    return sympy.Eq(*sympy.fraction(sympy.sympify(a) / b)) if b != 0 else sympy.Eq(a, 0)


def link(a: Record, b: Record) -> None:
    for other in (b.root, *b.root.maybe):
        if other is not a.root:
            a.root.maybe.add(other)
            other.maybe.add(a.root)
