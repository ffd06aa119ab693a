"""The backend of `torch.compile(model, backend="graphferry")`, for inference.

Dynamo passes weights as arguments. An engine holds its own copy of them, so each call checks that they are unchanged.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

import graphferry as gf
from graphferry.readers.torch.program import Input, Program, as_tensor

_OPTIONS = ("backend", "precision", "threads")
_MOST_ENGINES = 4  # for one graph; past that, its weights are taken as inputs
_version, _address = operator.attrgetter("_version"), torch.Tensor.data_ptr


def backend(graph: torch.fx.GraphModule, example: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
    """`options` may hold `backend`, `precision` and `threads`, as for `graphferry.compile`."""
    if unknown := set(options or {}) - set(_OPTIONS):
        raise gf.InputError(f"unknown option {min(unknown)!r}; choose from {', '.join(_OPTIONS)}")
    return CompiledGraph(graph, example, options or {}).run


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda xs: [xs[place] for place in places]


class CompiledGraph:
    """Engines are built at the first call: while Dynamo calls a backend, tensors hold no data."""

    def __init__(self, graph: torch.fx.GraphModule, example: Sequence[Any], options: dict[str, Any]) -> None:
        self.graph, self.options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        self.arguments = [node.meta["example_value"] for node in nodes]
        self.results = [y.meta["example_value"] for y in graph.graph.output_node().args[0]]
        self.needs_gradient = any(getattr(y, "requires_grad", False) for y in self.results)
        # A tensor made in inference mode doesn't count its changes.
        static = (torch._dynamo.utils.get_static_address_type(x) or isinstance(x, torch.nn.Parameter) for x in example)
        self._freeze(
            [n for n, (x, yes) in enumerate(zip(example, static, strict=True)) if yes and not x.is_inference()]
        )

    def _freeze(self, places: list[int]) -> None:
        self.frozen, self._weights = places, _picker(places)
        self.engines: list[tuple[list[int], list[int], _Engine]] = []

    def run(self, *arguments: Any) -> Sequence[Any]:
        try:
            weights = self._weights(arguments)
            addresses, versions = [*map(_address, weights)], [*map(_version, weights)]
        except RuntimeError:  # The same code, with weights that were made in inference mode.
            self._freeze([])
            return self.run(*arguments)
        for old_addresses, old_versions, engine in self.engines:
            if addresses == old_addresses and versions == old_versions:
                results = engine.run(arguments)
                return (
                    _NoGradient.apply(torch.empty(0, requires_grad=True), results) if self.needs_gradient else results
                )
        if len(self.engines) == _MOST_ENGINES:
            self._freeze([])
            return self.run(*arguments)
        try:
            self.engines.append((addresses, versions, _Engine(self, arguments)))
        except gf.UnsupportedError:
            # If the graph changes a buffer, that has to be an input.
            parameters = [n for n in self.frozen if isinstance(arguments[n], torch.nn.Parameter)]
            if parameters == self.frozen:
                raise
            self._freeze(parameters)
        return self.run(*arguments)


class _Engine:
    def __init__(self, compiled: CompiledGraph, arguments: Sequence[Any]) -> None:
        self.compiled, self.written = compiled, list[int]()
        # They are kept, so that no other tensor gets their address.
        self.weights = {place: arguments[place].detach() for place in compiled.frozen}
        self.sizes = {  # Dynamo also passes each dynamic size as an argument.
            str(size): (place, axis)
            for place, x in enumerate(compiled.arguments)
            for axis, size in enumerate(getattr(x, "shape", ()))
        }
        self.places = [
            place
            for place, x in enumerate(compiled.arguments)
            if place not in self.weights and (isinstance(x, torch.Tensor) or str(x) not in self.sizes)
        ]
        self.inputs = _picker(self.places)
        example = {f"argument{place}": _tensor(arguments[place]) for place in self.places}
        inputs = {
            name: Input(x.dtype, tuple(x.shape), _fixed_axes(compiled.arguments[place]))
            for (name, x), place in zip(example.items(), self.places, strict=True)
        }
        program = Program(inputs, self._call, {f"weight{place}": x for place, x in self.weights.items()}, example)
        gpu = next((x.device.index for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda), 0)
        self.engine = gf.compile(program, device=gpu, **compiled.options)
        self.has_numbers = not all(isinstance(x, torch.Tensor) for x in self.inputs(arguments))
        self.kinds = [(y.device, y.dtype) if isinstance(y, torch.Tensor) else None for y in compiled.results]

    def _call(self, recorder: Any, inputs: list[torch.Tensor]) -> list[Any]:
        given = self.weights | dict(zip(self.places, inputs, strict=True))
        arguments = []
        for place, x in enumerate(self.compiled.arguments):
            if place in given:
                arguments.append(given[place] if isinstance(x, torch.Tensor) else given[place].item())
            else:
                tensor, axis = self.sizes[str(x)]
                arguments.append(given[tensor].shape[axis])
        results = self.compiled.graph.forward(*arguments)
        self.written = [place for place in self.places if recorder.record(given[place]) in recorder.scope.stamps]
        return [*results, *(given[place] for place in self.written)]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = self.inputs(arguments)
        outputs = self.engine(*(map(_tensor, inputs) if self.has_numbers else inputs))
        outputs = outputs if type(outputs) is tuple else (outputs,)
        for place, new in zip(self.written, outputs[len(self.kinds) :], strict=True):
            arguments[place].copy_(as_tensor(new, "output"))
        results = []
        for y, kind in zip(outputs, self.kinds, strict=False):
            y = y if type(y) is torch.Tensor else torch.as_tensor(y)
            results.append(y.item() if kind is None else y if (y.device, y.dtype) == kind else y.to(*kind))
        return results


def _tensor(x: Any) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64 if type(x) is float else None)


def _fixed_axes(x: Any) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(getattr(x, "shape", ())) if str(size).isdigit())


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave some gradients out."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, results: list[Any]) -> tuple[Any, ...]:
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise gf.Error("graphferry's torch.compile backend is for inference, and computes no gradients")
