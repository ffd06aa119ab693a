"""Results that share memory with an argument, or with each other. The code after a graph break may write to them."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from graphferry.readers.torch.memory import shares_memory
from graphferry.readers.torch.sizes import expression


class Aliases:
    """Takes the fake tensors that Dynamo describes a graph's arguments and results with."""

    def __init__(self, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        self.arguments, self.results = arguments, results
        self.of_arguments: dict[int, int] = {}
        self.groups: list[list[int]] = []
        for number, y in enumerate(results):
            if not isinstance(y, torch.Tensor):
                continue
            if places := [n for n, x in enumerate(arguments) if isinstance(x, torch.Tensor) and shares_memory(x, y)]:
                self.of_arguments[number] = places[0]
            elif group := next((group for group in self.groups if shares_memory(results[group[0]], y)), None):
                group.append(number)
            else:
                self.groups.append([number])
        self.groups = [group for group in self.groups if len(group) > 1]
        self.numbers = [place for place, x in enumerate(arguments) if isinstance(x, torch.SymInt)]
        self._steps = functools.lru_cache(256)(self._steps_at)

    def __bool__(self) -> bool:
        return bool(self.of_arguments or self.groups)

    def _steps_at(self, number: int, *sizes: int) -> list[int] | None:
        """A result's offset and strides, or None if they depend on data."""
        y, place = self.results[number], self.of_arguments.get(number)
        offset = y.storage_offset() - (0 if place is None else self.arguments[place].storage_offset())
        known = {expression(self.arguments[n]): size for n, size in zip(self.numbers, sizes, strict=True)}
        steps = [expression(step).subs(known) for step in (offset, *y.stride())]
        return None if any(step.free_symbols for step in steps) else [*map(int, steps)]

    def restore(self, arguments: Sequence[Any], results: list[Any]) -> None:
        """Replaces the engine's separate copies by views."""
        sizes = [arguments[place] for place in self.numbers]
        for number, place in self.of_arguments.items():
            x, y = arguments[place], results[number]
            if (steps := self._steps(number, *sizes)) and x.dtype == y.dtype:
                results[number] = x.as_strided(y.shape, steps[1:], x.storage_offset() + steps[0])
        for group in self.groups:
            layouts = {n: steps for n in group if (steps := self._steps(n, *sizes)) and results[n].numel()}
            if len({results[n].dtype for n in layouts}) == 1:
                _share(results, layouts)


def _share(results: list[Any], layouts: dict[int, list[int]]) -> None:
    def end(number: int) -> int:
        offset, *strides = layouts[number]
        return offset + 1 + sum((n - 1) * step for n, step in zip(results[number].shape, strides, strict=True))

    last = max(layouts, key=end)
    is_whole = results[last].numel() == end(last) and [0, *results[last].stride()] == layouts[last]
    memory = results[last] if is_whole else results[last].new_empty(end(last))
    for number, (offset, *strides) in layouts.items():
        view = memory.as_strided(results[number].shape, strides, memory.storage_offset() + offset)
        if not is_whole:
            once = tuple(slice(None if step else 1) for step in strides)  # An expanded axis can't be written whole.
            view[once] = results[number][once]
        results[number] = view
