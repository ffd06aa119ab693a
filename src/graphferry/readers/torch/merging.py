"""What is known of a variable that two paths give different values, and how it passes through an If or a Loop.

A form has the variable's own structure, with a `Slot` for each part that differs, and a `Same` for each that doesn't.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import Value

from graphferry.graph.builder import fresh_name
from graphferry.readers.torch.context import Context, onnx_type
from graphferry.readers.torch.sizes import SYMBOLIC, expression
from graphferry.registry import Decline

UNSET = object()  # TorchScript's value for a variable that this path never reads
_NUMBERS = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt), torch.float64: (float, torch.SymFloat)}


@dataclass(frozen=True)
class Slot:
    kind: str  # tensor, number or items
    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()  # None where it varies; of a list, those of its items

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Slot) and self._key() == other._key()

    def _key(self) -> tuple[Any, ...]:
        return self.kind, self.dtype, [None if n is None else expression(n) for n in self.sizes]


@dataclass(frozen=True)
class Same:
    value: Any

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Same) and self.value is other.value


@dataclass(frozen=True, eq=False)
class Items:
    """Stands at the head of a list for tensors whose number is known only at run time."""

    sequence: Value
    slot: Slot


def is_open(x: Any) -> bool:
    return isinstance(x, list) and any(isinstance(item, Items) for item in x)


def is_outside(recorder: Any, tensor: torch.Tensor) -> bool:
    return recorder.record(tensor).root.depth <= recorder.depth


def join(recorder: Any, a: Any, b: Any, test: Any = None) -> Any:
    """The form of a variable that is `a` (a value or a form) where `test` holds, and `b` otherwise."""
    if isinstance(a, Same):
        return a if _equal(a.value, b) or b is UNSET else join(recorder, a.value, b)
    if _equal(a, b):
        return Same(a)
    if a is UNSET or b is UNSET:
        given = b if a is UNSET else a
        if isinstance(given, list | tuple) and not is_open(given):
            return _like(given, [join(recorder, x, UNSET) for x in given])
        return _slot(recorder, given) or Same(given)
    if test is not None and type(a) is type(b) is bool:
        return Same(test if a else torch.sym_not(test))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        unchanged = all(map(_equal, (x.value if isinstance(x, Same) else x for x in a), b))
        if unchanged or not (is_open(a) or is_open(b)):
            return _like(a, [join(recorder, x, y, test) for x, y in zip(a, b, strict=True)])
    if isinstance(a, dict) and isinstance(b, dict) and list(a) == list(b):
        return {key: join(recorder, a[key], b[key], test) for key in a}
    slots = [_slot(recorder, x) for x in (a, b) if not (isinstance(x, list) and not x)]
    return _widest(slots)


def _like(container: Any, items: list[Any]) -> Any:
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, SYMBOLIC) and isinstance(b, SYMBOLIC):
        return bool(expression(a) == expression(b))
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str | torch.device) and a == b)


def _slot(recorder: Any, x: Any) -> Slot | None:
    if isinstance(x, Same):
        return _slot(recorder, x.value)
    if isinstance(x, Slot):
        return x
    if isinstance(x, torch.Tensor | Items):
        slot = x.slot if isinstance(x, Items) else Slot("tensor", x.dtype, tuple(x.shape))
        known = recorder.scope.numbers
        sizes = [
            n if n is not None and all(s in known for s in expression(n).free_symbols) else None for n in slot.sizes
        ]
        return Slot("tensor", slot.dtype, tuple(sizes))
    if isinstance(x, list):
        item = _widest([_slot(recorder, each) for each in x])
        if item.kind != "tensor":
            raise Decline("the length of a list of numbers depends on the path taken")
        return Slot("items", item.dtype, item.sizes)
    return next((Slot("number", dtype) for dtype, kinds in _NUMBERS.items() if isinstance(x, kinds)), None)


def _widest(slots: list[Any]) -> Slot:
    if not slots or any(s is None for s in slots) or len({(s.kind, s.dtype, len(s.sizes)) for s in slots}) > 1:
        raise Decline("the type or rank of a variable depends on the path taken")
    columns = zip(*(slot.sizes for slot in slots), strict=True)
    sizes = [c[0] if all(n is not None and expression(n) == expression(c[0]) for n in c) else None for c in columns]
    return Slot(slots[0].kind, slots[0].dtype, tuple(sizes))


def leaves(g: Context, form: Any, x: Any) -> Iterator[Value]:
    """The values that fill the form's slots, on a path where the variable is `x`."""
    if isinstance(form, list | tuple | dict):
        for index, part in form.items() if isinstance(form, dict) else enumerate(form):
            yield from leaves(g, part, x if x is UNSET else x[index])
    elif isinstance(form, Slot) and form.kind == "items":
        yield sequence(g, [] if x is UNSET else x, form.dtype)
    elif isinstance(form, Slot):
        sizes = [0 if n is None else n for n in form.sizes]
        yield g.Expand(g.value(0, form.dtype), sizes) if x is UNSET else g.value(x)


def sequence(g: Context, items: list[Any], dtype: torch.dtype) -> Value:
    if any(isinstance(item, Items) for item in items[1:]):
        raise Decline("it extends a list with one whose length is known only at run time")
    result = items[0].sequence if is_open(items) else g.SequenceEmpty(dtype=int(onnx_type(dtype)))
    for item in items[is_open(items) :]:
        result = g.SequenceInsert(result, item)
    return result


def build(g: Context, form: Any, values: Iterator[Value] | None) -> Any:
    """The variable, from the values of its slots. Without any, each becomes an input of the graph."""
    if isinstance(form, Same):
        return form.value
    if isinstance(form, dict):
        return {key: build(g, part, values) for key, part in form.items()}
    if not isinstance(form, Slot):
        return _like(form, [build(g, part, values) for part in form])
    if values is None:
        kind = ir.TensorType(onnx_type(form.dtype))
        value = Value(name=fresh_name("argument"), type=ir.SequenceType(kind) if form.kind == "items" else kind)
        if form.kind != "items":
            value.shape = ir.Shape([n if isinstance(n, int) else None for n in form.sizes])
        g.graph.inputs.append(value)
    else:
        value = next(values)
    if form.kind == "items":
        return [Items(value, form)]
    tensor = g.tensor(value, [g.recorder.sizes.unknown() if n is None else n for n in form.sizes], form.dtype)
    return tensor.item() if form.kind == "number" else tensor


def read_items(g: Context, op: str, items: list[Any], argument: Any = 0) -> Any:
    """len, indexing, cat or stack of a list that `is_open`."""
    slot = _slot(g.recorder, items)
    assert slot is not None
    whole, sizes = sequence(g, items, slot.dtype), list(slot.sizes)
    if op == "len":
        length = g.recorder.sizes.unknown()
        g.scope.numbers[expression(length)] = g.SequenceLength(whole)
        return length
    if op == "__getitem__":
        value = g.SequenceAt(whole, argument)
    elif op in ("cat", "concat", "stack"):
        axis = argument % (len(sizes) + (op == "stack"))
        sizes[axis : axis + (op != "stack")] = [None]
        value = g.ConcatFromSequence(whole, axis=axis, new_axis=op == "stack")
    else:
        raise Decline("it takes a list whose length is known only at run time")
    return build(g, Slot("tensor", slot.dtype, tuple(sizes)), iter([value]))
