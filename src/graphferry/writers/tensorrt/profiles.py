"""The sizes that a plan is built for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from graphferry.errors import InputError
from graphferry.examples import Ranges
from graphferry.graph import clone, shapes
from graphferry.graph.contents import contents

_LONGEST_SHAPE_TENSOR = 64


class ValuesUnknown(InputError):
    """An input's elements decide sizes, and nothing says what they are."""


class Span(NamedTuple):
    least: tuple[Any, ...]
    usual: tuple[Any, ...]
    most: tuple[Any, ...]

    @classmethod
    def over(cls, usual: Sequence[Any], *others: Sequence[Any]) -> "Span":
        columns = list(zip(usual, *others, strict=True))
        return cls(tuple(map(min, columns)), tuple(usual), tuple(map(max, columns)))

    def __str__(self) -> str:
        return "x".join(str(a) if a == b else f"{a}:{b}" for a, b in zip(self.least, self.most, strict=True))


@dataclass(frozen=True)
class Profile:
    """By tensor name: its sizes, and its elements if it is small enough to decide other tensors' sizes."""

    sizes: dict[str, Span]
    values: dict[str, Span] = field(default_factory=dict)

    def values_of(self, name: str) -> Span:
        if name not in self.values:
            raise ValuesUnknown(
                f"the values of input {name!r} decide sizes, so TensorRT must know them; "
                "give an example (--input or example=)"
            )
        return self.values[name]


def could_decide_sizes(array: Any) -> bool:
    return len(array.shape) < 2 and array.dtype.kind in "bif" and sum(array.shape) <= _LONGEST_SHAPE_TENSOR


def of_inputs(graph: ir.Graph, ranges: Mapping[str, Ranges], example: Mapping[str, np.ndarray] | None) -> Profile:
    """An input takes its range, else the example's shape. The plan is tuned for the example, else for the largest."""
    profile, missing = Profile({}), []
    for x in graph.inputs:
        name = x.name or ""
        given = None if example is None else example[name]
        if name in ranges:
            least, most = zip(*ranges[name], strict=True)
            profile.sizes[name] = Span.over(most if given is None else given.shape, least, most)
        elif given is not None:
            profile.sizes[name] = Span.over(given.shape)
        elif x.shape is not None and x.shape.is_static():
            profile.sizes[name] = Span.over(x.shape.numpy())
        else:
            missing.append(f"{name!r} {x.shape or ''}".strip())
        if given is not None and could_decide_sizes(given):
            profile.values[name] = Span.over(given.ravel().tolist())
    if missing:
        raise InputError(
            f"TensorRT needs the sizes of {', '.join(missing)}: give a range, as in --shape x=1:8x3x224x224 "
            "or shapes=, or an example (--input or example=)"
        )
    return profile


def confine(graph: ir.Graph, profile: Profile) -> None:
    """Fixes the sizes that have no range. The rest lose their names, which TensorRT would take as a claim."""
    for x in graph.inputs:
        least, _, most = profile.sizes[x.name or ""]
        x.shape = ir.Shape([a if a == b else None for a, b in zip(least, most, strict=True)])


def derive(model: ir.Model, profile: Profile) -> Profile:
    """Adds the inner tensors whose sizes follow from the inputs'."""
    sizes: dict[str, list[Any]] = {}
    values: dict[str, list[Any]] = {}
    sized = clone(model)
    for corner in (1, 0, 2):
        for x in sized.graph.inputs:
            x.shape = ir.Shape(profile.sizes[x.name or ""][corner])
        shapes.infer(sized)
        for y in (y for node in sized.graph for y in node.outputs if y.shape is not None and y.shape.is_static()):
            assert y.name is not None and y.shape is not None
            sizes.setdefault(y.name, []).append(y.shape.numpy())
            if (known := contents(y)) is not None and all(isinstance(n, int) for n in known.flat):
                values.setdefault(y.name, []).append(known.ravel().tolist())

    def spans(found: dict[str, list[Any]]) -> dict[str, Span]:
        return {name: Span.over(*rows) for name, rows in found.items() if [*map(len, rows)] == [len(rows[0])] * 3}

    return Profile(spans(sizes) | profile.sizes, spans(values) | profile.values)
