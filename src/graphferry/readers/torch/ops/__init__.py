"""Translations of ATen ops. Importing a module registers its ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from graphferry.graph import custom
from graphferry.readers.torch.context import Context, fixed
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
    if op.namespace not in ("aten", "prims") and (definition := custom.find(name)):
        return functools.partial(_custom, definition, op._schema)
    function = TRANSLATIONS.get(f"{name}.{op._overloadname}") or TRANSLATIONS.get(name)
    return functools.partial(call, function) if function else borrowed.translation(op)


def _custom(definition: custom.CustomOp, schema: Any, g: Context, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """The op's tensors are the inputs, and its other arguments the attributes."""
    given = dict(zip([argument.name for argument in schema.arguments], args, strict=False)) | kwargs
    tensors = [given.pop(argument.name) for argument in schema.arguments if "Tensor" in str(argument.type)]
    count = sum(isinstance(y, torch.Tensor) for y in tree_leaves(g.out))
    return definition.apply(g, [*map(g.value, tree_leaves(tensors))], {k: fixed(x) for k, x in given.items()}, count)
