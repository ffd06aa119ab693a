"""The table of translations, and how an op's arguments reach one.

A translation takes a Context and the op's arguments, with PyTorch's defaults filled in; it may leave out trailing and
keyword arguments that don't affect the result. Tensors are fake, so it may call PyTorch on them, and return such
tensors. Or it builds nodes and returns their values. If it returns NotImplemented, PyTorch's decomposition is used.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphferry.registry import Function, Registry

TRANSLATIONS = Registry()
_PURE_NAMES = {"normal_": "normal_functional"}


def op(names: str) -> Callable[[Function], Function]:
    """Registers under each `name.overload`, or under `name` for all its overloads."""
    return TRANSLATIONS(*names.split())


def name_of(op: Any) -> str:
    return op._opname if op.namespace == "aten" else op._schema.name


def with_defaults(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    rest = op._schema.arguments[len(args) :]
    given = {argument.name: kwargs.get(argument.name, argument.default_value) for argument in rest}
    positional = [given.pop(argument.name) for argument in rest if not argument.kwarg_only]
    return [*args, *positional], given


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[int | None, list[str]]:
    spec = inspect.getfullargspec(function)
    return None if spec.varargs else len(spec.args) - 1, spec.kwonlyargs


def call(function: Callable[..., Any], g: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    count, keywords = _parameters(function)
    return function(g, *args[:count], **{name: kwargs[name] for name in keywords if name in kwargs})


@functools.cache
def functional_form(op: Any) -> Any:
    """The op that returns what this one writes to its first argument, or to `out`. None if there is none."""

    def signature(op: Any) -> list[tuple[str, bool]]:
        ignored = ("dtype", "layout", "device", "pin_memory", "memory_format")
        arguments = [a for a in op._schema.arguments if not a.is_out and not (a.kwarg_only and a.name in ignored)]
        return [(str(a.type), a.kwarg_only) for a in arguments]

    name = op._opname
    name = name.replace("__i", "__", 1) if name.startswith("__") else _PURE_NAMES.get(name, name.removesuffix("_"))
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not o._schema.is_mutable and signature(o) == signature(op)), None)


def axes_of(x: torch.Tensor, axes: Any) -> list[int]:
    """None, or an empty list, means all of them."""
    axes = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.ndim for axis in axes) if axes and x.ndim else list(range(x.ndim))


def check_types(x: torch.Tensor, weight: torch.Tensor) -> None:
    """The usual cause is an example in NumPy's default type."""
    torch._check(x.dtype == weight.dtype, lambda: f"{weight.dtype} weights can't be applied to {x.dtype}")


def spread(values: Any, count: int) -> list[Any]:
    """One number stands for the same along every axis."""
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * count if len(values) == 1 else values
