"""The backend of `torch.compile(model, backend="graphferry")`, for inference.

Dynamo passes weights as arguments. An engine holds its own copy of them, so each call checks that they are unchanged.
"""

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

import graphferry as gf
from graphferry.dynamo.aliases import Aliases
from graphferry.dynamo.weights import Watch, can_watch
from graphferry.readers.torch.memory import shares_memory
from graphferry.readers.torch.program import Input, Program, as_tensor

_OPTIONS = ("backend", "precision", "threads")
_MOST_ENGINES = 4  # for one graph; past that, whatever keeps changing is taken as an input
_building = threading.RLock()


def backend(graph: torch.fx.GraphModule, example: Sequence[Any], options: dict[str, Any] | None = None) -> Any:
    """`options` may hold `backend`, `precision` and `threads`, as for `graphferry.compile`."""
    if unknown := set(options or {}) - set(_OPTIONS):
        raise gf.InputError(f"unknown option {min(unknown)!r}; choose from {', '.join(_OPTIONS)}")
    return CompiledGraph(graph, example, options or {}).run


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*places) if len(places) > 1 else lambda xs: [xs[place] for place in places]


def _is_setting(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that might change, such as an epsilon, in a tensor."""
    x = node.meta["example_value"]
    is_number = isinstance(x, torch.Tensor) and (x.ndim, x.dtype, x.device.type) == (0, torch.float64, "cpu")
    return is_number and all(user.target == "item" for user in node.users)


class CompiledGraph:
    """Engines are built at the first call: while Dynamo calls a backend, tensors hold no data."""

    def __init__(self, graph: torch.fx.GraphModule, example: Sequence[Any], options: dict[str, Any]) -> None:
        self.graph, self.options = graph, options
        nodes = graph.graph.find_nodes(op="placeholder")
        self.arguments = [node.meta["example_value"] for node in nodes]
        self.results = [y.meta["example_value"] for y in graph.graph.output_node().args[0]]
        self.needs_gradient = any(getattr(y, "requires_grad", False) for y in self.results)
        self.aliases = Aliases(self.arguments, self.results)
        is_static = torch._dynamo.utils.get_static_address_type
        self.weights = [n for n, x in enumerate(example) if isinstance(x, torch.nn.Parameter) or is_static(x)]
        self.settings = [n for n, node in enumerate(nodes) if _is_setting(node) and n not in self.weights]
        self.engines: list[tuple[dict[int, Any], _Engine]] = []
        self._current: tuple[_Engine, Watch] | None = None

    def run(self, *arguments: Any) -> Sequence[Any]:
        if (current := self._current) is None or not current[0].fits(arguments, current[1]):
            with _building:
                current = self._current = self._engine_for(arguments)
        results = current[0].run(arguments)
        if self.aliases:
            self.aliases.restore(arguments, results)
        return _NoGradient.apply(torch.empty(0, requires_grad=True), results) if self.needs_gradient else results

    def _engine_for(self, arguments: Sequence[Any]) -> "tuple[_Engine, Watch]":
        self._release([place for place in self.weights if not can_watch(arguments[place])])
        watch = Watch([arguments[place] for place in self.weights])
        contents: dict[int, Any] = dict(zip(self.weights, watch.contents, strict=True))
        contents |= {place: arguments[place].item().hex() for place in self.settings}
        engine = next((engine for held, engine in self.engines if held == contents), None)
        if engine is None and len(self.engines) == _MOST_ENGINES:
            self._release([n for n in contents if any(held[n] != contents[n] for held, _ in self.engines)])
            return self._engine_for(arguments)
        if engine is None:
            try:
                self.engines.append((contents, engine := _Engine(self, arguments)))
            except gf.UnsupportedError:
                # If the graph changes a buffer, that has to be an input.
                if not (buffers := [n for n in self.weights if not isinstance(arguments[n], torch.nn.Parameter)]):
                    raise
                self._release(buffers)
                return self._engine_for(arguments)
        return engine, watch

    def _release(self, places: Sequence[int]) -> None:
        """Makes these arguments inputs of the engine."""
        if places:
            self.weights, self.settings = ([n for n in xs if n not in places] for xs in (self.weights, self.settings))
            self.engines = []


class _Engine:
    def __init__(self, compiled: CompiledGraph, arguments: Sequence[Any]) -> None:
        self.graph, self.described, self.written = compiled.graph, compiled.arguments, list[int]()
        self.weights = _picker(compiled.weights)
        self.settings = [(place, arguments[place].item().hex()) for place in compiled.settings]
        fixed = {place: arguments[place] for place in (*compiled.weights, *compiled.settings)}
        self.sizes = {  # Dynamo also passes each dynamic size as an argument.
            str(size): (place, axis)
            for place, x in enumerate(self.described)
            for axis, size in enumerate(getattr(x, "shape", ()))
        }
        self.places = [
            place
            for place, x in enumerate(self.described)
            if place not in fixed and (isinstance(x, torch.Tensor) or str(x) not in self.sizes)
        ]
        self.inputs = _picker(self.places)
        example = {f"argument{place}": _tensor(arguments[place]) for place in self.places}
        inputs = {
            name: Input(x.dtype, tuple(x.shape), _fixed_axes(self.described[place]))
            for (name, x), place in zip(example.items(), self.places, strict=True)
        }
        names = {f"weight{place}": x for place, x in fixed.items()}
        program = Program(inputs, lambda recorder, xs: self._call(recorder, xs, fixed), names, example)
        gpu = next((x.device.index for x in arguments if isinstance(x, torch.Tensor) and x.is_cuda), 0)
        self.engine = gf.compile(program, device=gpu, **compiled.options)
        self.has_numbers = not all(isinstance(x, torch.Tensor) for x in self.inputs(arguments))
        self.kinds = [(y.device, y.dtype) if isinstance(y, torch.Tensor) else None for y in compiled.results]

    def _call(self, recorder: Any, inputs: list[torch.Tensor], fixed: dict[int, torch.Tensor]) -> list[Any]:
        given = fixed | dict(zip(self.places, inputs, strict=True))
        arguments = []
        for place, x in enumerate(self.described):
            if place in given:
                arguments.append(given[place] if isinstance(x, torch.Tensor) else given[place].item())
            else:
                tensor, axis = self.sizes[str(x)]
                arguments.append(given[tensor].shape[axis])
        results = self.graph.forward(*arguments)
        self.written = [place for place in self.places if recorder.record(given[place]) in recorder.scope.stamps]
        return [*results, *(given[place] for place in self.written)] or [0]

    def fits(self, arguments: Sequence[Any], watch: Watch) -> bool:
        if self.settings and any(arguments[place].item().hex() != held for place, held in self.settings):
            return False
        return watch.unchanged(self.weights(arguments))

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        inputs = self.inputs(arguments)
        for place in self.written:
            _check_alone(place, arguments)
        outputs = self.engine(*(map(_tensor, inputs) if self.has_numbers else inputs))
        outputs = outputs if type(outputs) is tuple else (outputs,)
        for place, new in zip(self.written, outputs[len(self.kinds) :], strict=False):
            arguments[place].detach().copy_(as_tensor(new, "output"))
        results = []
        for y, kind in zip(outputs, self.kinds, strict=False):
            if type(y) is not torch.Tensor:
                y = as_tensor(y, "output")
            results.append(y.item() if kind is None else y if (y.device, y.dtype) == kind else y.to(*kind))
        return results


def _check_alone(place: int, arguments: Sequence[Any]) -> None:
    """An engine reads all of its inputs before it changes one."""

    def span(x: torch.Tensor) -> tuple[int, int]:
        length = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) if x.numel() else 0
        return x.storage_offset() * x.itemsize, (x.storage_offset() + length) * x.itemsize

    changed = arguments[place]
    for other, x in enumerate(arguments):
        if other != place and isinstance(x, torch.Tensor) and shares_memory(x, changed):
            starts, ends = zip(span(x), span(changed), strict=True)
            if max(starts) < min(ends):
                raise gf.InputError("the function changes an argument that overlaps another; pass a clone of one")


def _tensor(x: Any) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=torch.float64 if type(x) is float else None)


def _fixed_axes(x: Any) -> frozenset[int]:
    return frozenset(axis for axis, size in enumerate(getattr(x, "shape", ())) if str(size).isdigit())


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise leave some gradients out."""

    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, results: list[Any]) -> tuple[Any, ...]:
        return tuple(y.detach() if isinstance(y, torch.Tensor) else y for y in results)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        raise gf.Error("graphferry's torch.compile backend is for inference, and computes no gradients")
