"""What a model takes and returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.errors import InputError, printable


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a size, or a name where it is dynamic; `shape` is None if the rank is too."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None

    def check(self, array: Any) -> Any:
        """Refuses an input of another type or shape. Returns it in the machine's byte order."""
        if array.dtype != self.dtype:
            if array.dtype.newbyteorder("=") != self.dtype and (self.dtype.kind, array.dtype.kind) != ("O", "U"):
                raise InputError(f"input {self.name!r} must be {self.dtype}, not {array.dtype}")
            array = array.astype(self.dtype)
        if self.shape is not None and array.shape != self.shape:
            pairs = zip(self.shape, array.shape, strict=False)
            if len(array.shape) != len(self.shape) or any(type(dim) is int and dim != size for dim, size in pairs):
                wanted = printable(", ".join(map(str, self.shape)))
                raise InputError(f"input {self.name!r} must have shape [{wanted}], not {list(array.shape)}")
        return array
