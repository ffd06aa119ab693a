"""What a model takes and returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A dimension is a size, or a name where it is dynamic; `shape` is None if the rank is too."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str, ...] | None
