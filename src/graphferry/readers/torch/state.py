"""A module that sets attributes is a function only if its next call would compute the same. This traces that call."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from graphferry.partition import operands
from graphferry.readers.torch.program import NUMBERS, Program, paths
from graphferry.readers.torch.recording import Recorder
from graphferry.readers.torch.sizes import SYMBOLIC, expression

Tensors = list[torch.Tensor]
Call = Callable[[Tensors], list[ir.Value]]


def _summary(x: Any) -> Any:
    """What Python code can test about an attribute without computing: its form, and its plain values."""
    return [
        (name, str(expression(leaf)) if isinstance(leaf, NUMBERS) else leaf if isinstance(leaf, str) else type(leaf))
        for name, leaf in paths(x, "x")
    ]


def carries_over(recorder: Recorder, program: Program, new_inputs: Callable[[], Tensors], call: Call) -> bool:
    """Whether, from the second call on, results depend on earlier inputs, take another way, or may yet do so."""
    g, inputs = recorder.builder("again"), new_inputs()
    spare, later = ([g.tensor(g.Identity(x), x.shape, x.dtype) for x in inputs] for _ in range(2))
    forms = _Forms(recorder.graph.inputs, [recorder.value(x) for x in later])
    with program.restoring():  # What a call shows about sizes simplifies the next, so both must have seen one.
        call(spare)
    recorder.attributes.clear()
    recorder.changes.clear()
    first = call(inputs)
    kept, before = dict(recorder.changes), [*map(_summary, recorder.changes.values())]
    second = call(later)
    if before != [*map(_summary, recorder.changes.values())]:
        return True
    forms.learn(recorder.graph)
    if not forms.stale.isdisjoint(second) or [*map(forms.of, first)] != [*map(forms.of, second)]:
        return True
    lasting = [leaf for key, x in kept.items() if recorder.changes[key] is x for _, leaf in paths(x, "x")]
    return any(isinstance(x, (torch.Tensor, *SYMBOLIC)) for x in lasting) and _keeps_sizes(recorder, new_inputs, call)


def _keeps_sizes(recorder: Recorder, new_inputs: Callable[[], Tensors], call: Call) -> bool:
    """Whether a call uses the first one's sizes without comparing them with its own, as a cache would."""
    sizes = recorder.sizes
    old, stale = set(sizes.dimensions), set(recorder.graph.inputs)
    results = call(new_inputs())
    for node in recorder.graph:
        if not stale.isdisjoint(operands(node)):
            stale.update(node.outputs)
    compared = (sizes.dimensions_of(condition) for condition in sizes.conditions)
    return not stale.isdisjoint(results) and not any(each & old and each - old for each in compared)


class _Forms:
    """Numbers values so that two that are computed in the same way, each from its own call's inputs, get one number."""

    def __init__(self, inputs: Sequence[ir.Value], later: Sequence[ir.Value]) -> None:
        self.stale = set(inputs)  # what depends on the first call's data
        self._later = dict(zip(later, inputs, strict=True))
        self._numbers: dict[Any, int] = {}
        self._known: dict[ir.Value, int] = {}

    def _number(self, form: Any) -> int:
        return self._numbers.setdefault(form, len(self._numbers))

    def of(self, x: ir.Value | None) -> int | None:
        if x is not None and x not in self._known:
            data = x.const_value
            form = x if data is None else (data.dtype, str(data.shape), hashlib.sha256(data.tobytes()).digest())
            self._known[x] = self._number(form)
        return None if x is None else self._known[x]

    def learn(self, graph: ir.Graph, depth: int = 0) -> None:
        if depth:
            self._known |= {x: self._number((depth, index)) for index, x in enumerate(graph.inputs)}
        for node in graph:
            if node.outputs[0] in self._later:
                self._known[node.outputs[0]] = self._number(self._later[node.outputs[0]])
                continue
            read, options = list(node.inputs), []
            for name, attribute in sorted(node.attributes.items()):
                if attribute.type == ir.AttributeType.GRAPH:
                    self.learn(attribute.value, depth + 1)
                    read.extend(attribute.value.outputs)
                else:
                    options.append((name, repr(attribute.value)))
            form = node.op_type, tuple(options), tuple(map(self.of, read))
            self._known |= {y: self._number((form, index)) for index, y in enumerate(node.outputs)}
            if node.op_type != "Shape" and not self.stale.isdisjoint(read):
                self.stale.update(node.outputs)
