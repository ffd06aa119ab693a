"""TorchScript's ops on numbers, lists and dicts, by name. Numbers may be symbolic.

A function that returns NotImplemented leaves the node to PyTorch.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from graphferry.readers.torch.control import Raised, truth
from graphferry.readers.torch.fakes import CPU
from graphferry.readers.torch.sizes import SYMBOLIC

_DTYPES = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double]
_DTYPES += [torch.complex32, torch.complex64, torch.complex128, torch.bool, None, None, None, torch.bfloat16]


def _number(x: Any) -> Any:
    x = x.item() if isinstance(x, torch.Tensor) else x
    return torch.sym_ite(x, 1, 0) if isinstance(x, torch.SymBool) else x


def _raise(message: str, *_: Any) -> None:
    raise Raised(message)


def _tensor(data: Any, dtype: int | None = None, *_: Any) -> torch.Tensor:
    kind = None if dtype is None else _DTYPES[dtype]
    if isinstance(data, torch.Tensor):
        return data.to(kind or data.dtype)
    return torch._refs.tensor(data, dtype=kind) if _has_symbols(data) else torch.tensor(data, dtype=kind)


def _has_symbols(x: Any) -> bool:
    return any(map(_has_symbols, x)) if isinstance(x, list) else isinstance(x, SYMBOLIC)


def _number_as_tensor(x: Any) -> torch.Tensor:
    floating, boolean = isinstance(x, float | torch.SymFloat), isinstance(x, bool | torch.SymBool)
    return torch.scalar_tensor(x, dtype=torch.float64 if floating else torch.bool if boolean else torch.int64)


def _if_list(function: Callable[..., Any]) -> Callable[..., Any]:
    """For names that tensors' ops have too."""
    return lambda x, *rest: function(x, *rest) if isinstance(x, list | dict) else NotImplemented


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, list):
        return len(a) == len(b) and functools.reduce(operator.and_, map(operator.eq, a, b), True)
    return a == b


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *xs: functools.reduce(pick, xs if len(xs) > 1 else xs[0])


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return torch.sym_max(0, (stop - start + step - (1 if step > 0 else -1)) // step)


def _set_item(container: Any, key: Any, x: Any) -> Any:
    container[key] = x
    return container


def _first(x: Any, *_: Any) -> Any:
    return x


BUILTINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("unchecked_cast", "unchecked_unwrap_optional", "_unwrap_optional", "data", "cpu", "cuda"), _first),
    **dict.fromkeys(("ListUnpack", "TupleUnpack", "requires_grad_"), _first),
    **dict.fromkeys(("warn", "Print", "Enter", "Exit", "set_grad_enabled"), lambda *_: None),
    **dict.fromkeys(("is_cuda", "is_nested", "is_sparse", "is_quantized", "is_mkldnn", "is_meta"), lambda _: False),
    **dict.fromkeys(("is_autocast_enabled", "is_autocast_cpu_enabled", "is_grad_enabled"), lambda *_: False),
    **dict.fromkeys(("requires_grad", "has_torch_function", "is_mps", "is_xpu"), lambda *_: False),
    **dict.fromkeys(("Int", "IntImplicit"), lambda x: torch.sym_int(_number(x))),
    **dict.fromkeys(("Float", "FloatImplicit"), lambda x: torch.sym_float(_number(x))),
    **dict.fromkeys(("tensor", "as_tensor"), _tensor),
    **dict.fromkeys(("__getitem__", "TupleIndex"), operator.getitem),
    "is_cpu": lambda _: True,
    "Bool": truth,
    "is_nonzero": truth,
    "ScalarImplicit": _number,
    "NumToTensor": _number_as_tensor,
    "RaiseException": _raise,
    "format": lambda text, *xs: functools.reduce(lambda done, x: done.replace("{}", str(x), 1), xs, text),
    "ListConstruct": lambda *xs: list(xs),
    "DictConstruct": lambda *xs: dict(zip(xs[::2], xs[1::2], strict=True)),
    "dict": lambda pairs=(): dict(pairs),
    "list": list,
    "tolist": lambda x, *_: x.tolist(),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": torch.sym_not,
    "__contains__": operator.contains,
    "__range_length": _range_length,
    "__derive_index": lambda index, start, step: start + index * step,
    "_set_item": _set_item,
    "Delete": operator.delitem,
    "len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "size": lambda x, axis=None: list(x.shape) if axis is None else x.shape[axis],
    "shape": lambda x: list(x.shape),
    "numel": lambda x: x.numel(),
    "dim": lambda x: x.ndim,
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "device": lambda *_: CPU,
    "layout": lambda _: 0,
    "append": lambda items, x: items.append(x) or items,
    "sort": _if_list(lambda items, reverse: items.sort(reverse=reverse)),
    "add_": _if_list(operator.iadd),
    "slice": _if_list(lambda items, start, stop, step: items[start:stop:step]),
    **{name: _if_list(lambda x, *rest, name=name: list(getattr(x, name)())) for name in ("keys", "values", "items")},
    **{
        name: _if_list(lambda x, *rest, name=name: getattr(x, name)(*rest))
        for name in (
            "extend",
            "insert",
            "pop",
            "reverse",
            "clear",
            "copy",
            "get",
            "update",
            "setdefault",
            "remove",
            "popitem",
        )
    },
}

ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "floordiv", "lt", "le", "gt", "ge")},
    **{name: getattr(operator, name) for name in ("__and__", "__or__", "abs")},
    "eq": _equal,
    "ne": lambda a, b: torch.sym_not(_equal(a, b)),
    "div": operator.truediv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "pow": lambda a, b: torch.sym_float(a) ** b,
    "sqrt": lambda a: torch.sym_sqrt(a),
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "sum": sum,
    "any": lambda xs: functools.reduce(operator.or_, map(truth, xs), False),
    "all": lambda xs: functools.reduce(operator.and_, map(truth, xs), True),
}
