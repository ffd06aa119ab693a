"""What a model takes and returns."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from graphferry.errors import InputError, printable


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a size, or a name where it is dynamic; `shape` is None if the rank is too."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None

    @cached_property
    def _fixed(self) -> list[tuple[int, int]]:
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if type(size) is int]

    def takes_as_is(self, given: Any) -> bool:
        """A sequence is a list of arrays, and an optional that is left out is None. The backend checks those."""
        return self.dtype == object and self.shape is None and (given is None or type(given) is list)

    def check(self, array: Any) -> Any:
        """Refuses an input of another type or shape. Returns it in the machine's byte order."""
        if array.dtype is not self.dtype and array.dtype != self.dtype:
            if array.dtype.newbyteorder("=") != self.dtype and (self.dtype.kind, array.dtype.kind) != ("O", "U"):
                raise InputError(f"input {self.name!r} must be {self.dtype}, not {array.dtype}")
            array = array.astype(self.dtype)
        if self.shape is not None and (shape := array.shape) != self.shape:
            fits = len(shape) == len(self.shape)
            for axis, size in self._fixed:  # A plain loop, as every call comes here.
                fits = fits and shape[axis] == size
            if not fits:
                wanted = printable(", ".join(map(str, self.shape)))
                raise InputError(f"input {self.name!r} must have shape [{wanted}], not {list(array.shape)}")
        return array
