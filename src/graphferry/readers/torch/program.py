"""What every kind of PyTorch source becomes: named inputs, and a function of them."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from graphferry.errors import BackendError, InputError, printable
from graphferry.examples import host_array

NUMBERS = (bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


@dataclass(frozen=True)
class Input:
    dtype: torch.dtype
    sizes: tuple[int, ...]  # an example's
    fixed: frozenset[int] = frozenset()  # axes


@dataclass
class Program:
    inputs: dict[str, Input]
    # Takes a recorder and fake tensors, or None and real ones. Returns tensors and numbers, nested in any way.
    call: Callable[[Any, list[torch.Tensor]], Any]
    weights: dict[str, Any] = field(default_factory=dict)
    example: dict[str, Any] | None = None
    # A second reading of the same source, for when this one depends on data in a way that can't be traced.
    otherwise: "Callable[[], Program] | None" = None
    # Puts the source back as it was, after calls whose recorder keeps their changes.
    restoring: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def run(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """PyTorch's own results."""
        device = next((x.device for x in self.weights.values() if isinstance(x, torch.Tensor)), None)
        try:
            with torch.no_grad():
                result = self.call(None, [as_tensor(arrays[name], name).to(device, copy=True) for name in self.inputs])
        except Exception as error:
            raise BackendError(printable("PyTorch failed: " + str(error).strip().rpartition("\n")[2])) from error
        return {name: host_array(y) for name, y in outputs_of(result, self.inputs).items()}


def paths(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """The leaves, each named by the way to it: `xs_0`, `batch_mask`."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        tree = {each.name: getattr(tree, each.name) for each in dataclasses.fields(tree)}
    if isinstance(tree, Mapping | list | tuple):
        keys = tree if isinstance(tree, Mapping) else getattr(tree, "_fields", range(len(tree)))
        for key, item in zip(keys, tree.values() if isinstance(tree, Mapping) else tree, strict=True):
            yield from paths(item, f"{name}_{key}" if name else f"output{key}" if isinstance(key, int) else str(key))
    else:
        yield name or "output0", tree


def refilled(tree: Any, leaves: Iterator[Any]) -> Any:
    """The tree with other leaves, in the order of `paths`."""
    if dataclasses.is_dataclass(tree) and not isinstance(tree, Mapping):
        fields = {each.name: refilled(getattr(tree, each.name), leaves) for each in dataclasses.fields(tree)}
        return dataclasses.replace(tree, **fields)  # type: ignore[type-var]
    if isinstance(tree, Mapping):
        return {key: refilled(item, leaves) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([refilled(item, leaves) for item in tree])
    return next(leaves)


def outputs_of(result: Any, taken: Any) -> dict[str, Any]:
    """By name. An output can't have the name of an input, or of another output."""
    outputs: dict[str, Any] = {}
    for name, x in paths(result, ""):
        if isinstance(x, (torch.Tensor, *NUMBERS)):
            while name in outputs or name in taken:
                name += "_out"
            outputs[name] = x
        elif x is not None:
            warnings.warn(f"output {name!r} is left out: it is a {type(x).__name__}, not a tensor", stacklevel=2)
    return outputs


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) or hasattr(x, "__dlpack__")


def as_tensor(x: Any, name: str) -> torch.Tensor:
    try:
        if isinstance(x, torch.Tensor):
            return x
        if not isinstance(x, np.ndarray) and hasattr(x, "__dlpack__"):
            return torch.from_dlpack(x)
        x = np.asarray(x)
        if x.dtype.name == "bfloat16":
            return torch.tensor(x.astype(np.float32)).bfloat16()
        return torch.from_numpy(np.require(x, x.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {name!r} can't be made a tensor: {error}") from error


def by_position(example: Any) -> list[Any]:
    return list(example) if isinstance(example, tuple | list) else [example]


def needs_example(what: str, names: list[str]) -> InputError:
    arrays = ", ".join(f"{name}=..." for name in names)
    return InputError(
        f"{what} doesn't say what its inputs are like, so it needs an example: example= in Python, or --input in.npz, "
        f"made by numpy.savez('in.npz', {arrays}). For float32 inputs, --shape will do."
    )


def from_ranges(ranges: Mapping[str, Any]) -> dict[str, Any]:
    """Stands in for an example, with float32 tensors that hold no data."""
    sizes = {name: [high for _, high in each] for name, each in ranges.items()}
    return {name: torch.empty([], device="meta").expand(each) for name, each in sizes.items()}
