"""Notices when weights change, without reading them at each call.

A tensor's version counter misses writes through `.data`. So its memory is marked copy-on-write, with no other owner:
the first write of any kind takes the mark off again, and neither copies nor moves the memory.
"""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_marked, _storage, _offset = torch._C._is_cow_tensor, torch.Tensor.untyped_storage, torch.Tensor.storage_offset
_digests: "weakref.WeakKeyDictionary[Any, bytes]" = weakref.WeakKeyDictionary()  # of each storage, when it was marked
_markings = 0  # Two graphs may share a weight, and the one that marks it again would hide the change from the other.


def _digest(x: torch.Tensor) -> bytes | None:
    """None for memory that PyTorch doesn't own, such as NumPy's or a mapped file's: that can change unseen."""
    global _markings
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided:
        return None
    storage = x.untyped_storage()
    if not (_marked(x) and storage in _digests):
        _digests.pop(storage, None)
        try:
            twin = torch._lazy_clone(x.detach())
        except RuntimeError:
            return None
        whole = twin.new_empty(0, dtype=torch.uint8).set_(twin.untyped_storage())
        _digests[storage] = hashlib.sha256(whole.to("cpu", copy=True).numpy().data).digest()
        _markings += 1
    return _digests[storage]


def can_watch(x: torch.Tensor) -> bool:
    return _digest(x) is not None


class Watch:
    """`contents` has, for each weight, something that is equal only for equal values."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.contents = [(_digest(x), x.storage_offset(), x.shape, x.stride()) for x in weights]
        self._markings, self._storages, self._offsets = _markings, [*map(_storage, weights)], [*map(_offset, weights)]
        # One for each storage. PyTorch takes a plain tensor in half the time of a Parameter.
        self._plain = list({_storage(x): x.detach() for x in weights}.values())

    def unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        in_place = [*map(_storage, weights)] == self._storages and [*map(_offset, weights)] == self._offsets
        return in_place and self._markings == _markings and all(map(_marked, self._plain))
