"""Which tensors share memory, so that an in-place op becomes a new value for each of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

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

    @property
    def root(self) -> "Record":
        return self if self.parent is None else self.parent.root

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


def link(a: Record, b: Record) -> None:
    for other in (b.root, *b.root.maybe):
        if other is not a.root:
            a.root.maybe.add(other)
            other.maybe.add(a.root)
