"""Example inputs: checking the user's, and making some up when there are none."""

import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from graphferry.errors import BackendError, InputError
from graphferry.signature import TensorSpec

Arrays = dict[str, np.ndarray]
Example = Mapping[str, Any] | Sequence[Any] | np.ndarray
Ranges = tuple[tuple[int, int], ...]
Result = TypeVar("Result")

# A model rarely says which sizes and ids it takes, so a few are tried: an image's side, another length, an id's bound.
_GUESSES = ((224, 64, 100), (64, 32, 10), (48, 8, 2), (32, 1, 2))
_MOST_ELEMENTS = 2**30


class NoExample(InputError):
    """The model ran on none of the generated inputs."""


def check_example(specs: Sequence[TensorSpec], example: Example, shapes: Mapping[str, Ranges]) -> Arrays:
    """The example as arrays by name, in input order."""
    names = [spec.name for spec in specs]
    listing = f"the model's inputs are {', '.join(map(repr, names)) or 'none'}"
    if not isinstance(example, Mapping):
        given = example if isinstance(example, tuple | list) else [example]
        if len(given) != len(names):
            raise InputError(f"got {len(given)} input(s); {listing}")
        example = dict(zip(names, given, strict=True))
    if unknown := [name for name in example if name not in names]:
        raise InputError(f"unknown input {', '.join(map(repr, unknown))}; {listing}")
    if missing := [name for name in names if name not in example]:
        raise InputError(f"missing input {', '.join(map(repr, missing))}; {listing}")
    return {spec.name: _checked(spec, example[spec.name], shapes.get(spec.name)) for spec in specs}


def host_array(given: Any) -> np.ndarray:
    """Also takes a torch tensor, on any device and whether or not it needs a gradient."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(given, torch.Tensor):
        return np.asarray(given)
    if given.dtype == torch.bfloat16:  # NumPy's own types don't include it.
        return given.float().numpy(force=True).astype(importlib.import_module("ml_dtypes").bfloat16)
    return given.numpy(force=True)


def _checked(spec: TensorSpec, given: Any, ranges: Ranges | None) -> np.ndarray:
    try:
        array = host_array(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} must be a torch tensor, or an array in host memory: {error}") from error
    array = spec.check(array)
    if ranges and any(not low <= size <= high for size, (low, high) in zip(array.shape, ranges, strict=True)):
        wanted = ", ".join(f"{low}:{high}" if low < high else str(low) for low, high in ranges)
        raise InputError(f"input {spec.name!r} must have shape [{wanted}], not {list(array.shape)}")
    return array


def run_on_generated(
    run: Callable[[Arrays], Result], specs: Sequence[TensorSpec], shapes: Mapping[str, Ranges]
) -> tuple[Arrays, Result]:
    """The first seeded, made-up inputs that `run` accepts, and what it returned."""
    failures = []
    for side, length, bound in _GUESSES:
        random = np.random.default_rng(0)
        named: dict[int | str, int] = {}
        try:
            sizes = [_sizes(spec, shapes.get(spec.name), side, length, named) for spec in specs]
            inputs = {spec.name: _fill(spec, own, bound, random) for spec, own in zip(specs, sizes, strict=True)}
            return inputs, run(inputs)
        except (BackendError, InputError) as error:
            failures.append(error)
    raise NoExample(f"the model doesn't run on generated inputs; give real ones (--input or example=). {failures[0]}")


def likely_shapes(specs: Sequence[TensorSpec], shapes: Mapping[str, Ranges]) -> dict[str, list[int]]:
    """The sizes of the first inputs that `run_on_generated` tries."""
    named: dict[int | str, int] = {}
    return {spec.name: _sizes(spec, shapes.get(spec.name), *_GUESSES[0][:2], named) for spec in specs}


def _sizes(spec: TensorSpec, ranges: Ranges | None, side: int, length: int, named: dict[int | str, int]) -> list[int]:
    """Dimensions of one name get one size, which `named` remembers."""
    if spec.shape is None:
        raise InputError(f"The rank of input {spec.name!r} isn't known.")
    rank = len(spec.shape)
    guesses = [1, 3, side, side] if rank == 4 else [1] + [length] * rank if rank > 1 else [length]
    sizes = [dim if isinstance(dim, int) else named.get(dim, n) for dim, n in zip(spec.shape, guesses, strict=False)]
    if ranges:
        sizes = [min(max(size, low), high) for size, (low, high) in zip(sizes, ranges, strict=True)]
    named.update(zip(spec.shape, sizes, strict=True))
    if math.prod(sizes) > _MOST_ELEMENTS:
        raise InputError(f"Input {spec.name!r} would have over {_MOST_ELEMENTS} elements.")
    return sizes


def _fill(spec: TensorSpec, sizes: list[int], bound: int, random: np.random.Generator) -> np.ndarray:
    name, kind = spec.name.lower(), spec.dtype.kind
    values: Any
    if kind == "O":
        values = random.integers(0, bound, sizes).astype(str)
    elif "mask" in name:
        values = np.ones(sizes)
    elif kind == "b" or (kind in "iu" and ("type" in name or "segment" in name)):
        values = random.integers(0, 2, sizes)
    elif spec.dtype == np.uint8:
        values = random.integers(0, 256, sizes)
    elif kind in "iu":
        values = random.integers(1, bound, sizes)  # Not 0, which is often padding, a divisor or a count.
    else:
        values = random.standard_normal(sizes, np.float32)
    return np.asarray(values).astype(spec.dtype)


def describe(arrays: Mapping[str, Any]) -> dict[str, str]:
    """Name -> 'float32[1, 3, 224, 224]'."""
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def inputs_line(described: Mapping[str, str], generated: bool) -> str:
    """A report's line on its inputs."""
    listing = ", ".join(f"{name} {kind}" for name, kind in described.items()) or "none"
    return f"inputs     {listing}{' (generated)' if generated else ''}"
