"""Notices when weights change, without reading them at each call.

A tensor's version counter misses writes through `.data`. So its memory is marked copy-on-write, with no other owner:
the first write of any kind takes the mark off again, and neither copies nor moves the memory.
"""

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

_marked, _address = torch._C._is_cow_tensor, torch._C._data_address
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
    def __init__(self) -> None:
        self._markings, self._addresses = -1, list[int]()

    def unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """Whether they certainly hold what they did at the last call of `contents`."""
        if self._markings != _markings:
            return False
        return all(map(_marked, weights)) and [*map(_address, weights)] == self._addresses

    def contents(self, weights: Sequence[torch.Tensor]) -> list[Any]:
        """For each, something that is equal only for equal values; None if it can't be watched."""
        found = [(digest := _digest(x)) and (digest, x.storage_offset(), x.shape, x.stride()) for x in weights]
        self._markings, self._addresses = _markings, [*map(_address, weights)]
        return found
