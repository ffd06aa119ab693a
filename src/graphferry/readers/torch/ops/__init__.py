"""Translations of ATen ops. Importing a module registers its ops."""

import functools
from collections.abc import Callable
from typing import Any

from graphferry.readers.torch.ops import (  # noqa: F401
    borrowed,
    creation,
    indexing,
    layers,
    layout,
    pointwise,
    recurrent,
    reductions,
    windows,
)
from graphferry.readers.torch.ops.table import TRANSLATIONS, call, name_of

# Computing these ahead would give uninitialised memory, or a result that depends on how a tensor is laid out.
UNFOLDED = ("empty", "new_empty", "as_strided", "sym_", "is_contiguous", "stride", "storage_offset")


def translation(op: Any) -> Callable[..., Any] | None:
    """Takes a Context, the op's arguments and its keywords."""
    name = name_of(op)
    function = TRANSLATIONS.get(f"{name}.{op._overloadname}") or TRANSLATIONS.get(name)
    return functools.partial(call, function) if function else borrowed.translation(op)
