"""Traces a program into a model, with as many dynamic sizes as it allows."""

import contextlib
import dataclasses
import re
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from graphferry.errors import Error, ModelError, UnsupportedError, printable
from graphferry.graph import IR_VERSION, OPSET_IMPORTS, nans
from graphferry.graph.editing import make_names_unique
from graphferry.readers.torch.context import Context, Scope, onnx_type
from graphferry.readers.torch.program import Program, outputs_of
from graphferry.readers.torch.recording import Recorder
from graphferry.readers.torch.sizes import MustBeOne, expression, plain
from graphferry.readers.torch.state import carries_over
from graphferry.registry import Decline

Dimensions = frozenset[tuple[str, int]]


@dataclasses.dataclass(frozen=True)
class _Attempt:
    dynamic: Dimensions
    follow_example: bool = False


def trace(program: Program, ranges: Mapping[str, Any]) -> ir.Model:
    failure: Exception | None = None
    tried: set[_Attempt] = set()
    for attempt in _attempts(program, ranges):
        while attempt not in tried:
            tried.add(attempt)
            try:
                return _trace(program, attempt)
            except MustBeOne as found:
                attempt = dataclasses.replace(attempt, dynamic=attempt.dynamic - found.dimensions)
                failure = failure or found
            except Exception as error:
                failure = error
    assert failure is not None
    if isinstance(failure, GuardOnDataDependentSymNode) and program.otherwise:
        with contextlib.suppress(Exception):
            return trace(program.otherwise(), ranges)
    if isinstance(failure, Error):
        raise failure
    raise ModelError(_explained(failure)) from failure


def _attempts(program: Program, ranges: Mapping[str, Any]) -> Iterator[_Attempt]:
    """From most dynamic to least. A size of 1 may be a batch's, or may be there to be broadcast."""
    sizes = {
        (name, axis): size
        for name, x in program.inputs.items()
        for axis, size in enumerate(x.sizes)
        if size and axis not in x.fixed and (size, size) not in ranges.get(name, ())[axis : axis + 1]
    }
    for ones in (None, 0, 1, -1):
        yield _Attempt(frozenset(key for key, size in sizes.items() if size > 1 or ones in (None, key[1])))
    batches = frozenset(key for key in sizes if key[1] == 0)
    for dynamic in (frozenset(key for key, size in sizes.items() if size > 1) | batches, batches, frozenset()):
        yield _Attempt(dynamic, follow_example=True)


def _recorder(program: Program, attempt: _Attempt) -> Recorder:
    graph = ir.Graph([], [], nodes=[], name="main", opset_imports=dict(OPSET_IMPORTS))
    return Recorder(graph, {id(x): name for name, x in program.weights.items()}, attempt.follow_example)


def _has_state(program: Program, attempt: _Attempt) -> bool:
    recorder = _recorder(program, attempt)
    recorder.keeps_changes = True

    def call(inputs: list[torch.Tensor]) -> list[ir.Value]:
        try:
            outputs = outputs_of(program.call(recorder, inputs), program.inputs)
            return [recorder.builder("output").value(y) for y in outputs.values()]
        except Exception as error:  # The first call is known to work, so this one took another way.
            recorder.refuse("forward", error)
            return []

    with program.restoring(), recorder.recording(), warnings.catch_warnings(action="ignore"):
        return carries_over(recorder, program, lambda: _inputs(recorder, program, attempt), call) or bool(
            recorder.refusals
        )


def _trace(program: Program, attempt: _Attempt) -> ir.Model:
    recorder = _recorder(program, attempt)
    graph = recorder.graph
    try:
        with recorder.recording():
            inputs = _inputs(recorder, program, attempt)
            shapes, only_inputs = [list(x.shape) for x in inputs], Scope(graph, numbers=recorder.scope.numbers.copy())
            outputs = outputs_of(program.call(recorder, inputs), program.inputs)
            values = [recorder.builder("output").value(y) for y in outputs.values()]
    except Decline as reason:
        recorder.refuse(getattr(reason, "op", "forward"), reason)
    except Exception as error:
        if not recorder.refusals or isinstance(error, MustBeOne):
            raise
    if recorder.changes and not recorder.refusals and _has_state(program, attempt):
        changed = ", ".join(dict.fromkeys(repr(name) for _, name in recorder.changes))
        recorder.refuse("setattr", f"it sets {changed}, so each call depends on the last")
    if recorder.refusals:
        raise UnsupportedError("read the PyTorch model", recorder.refusals)
    if not values:
        raise ModelError("the model returns no tensor")

    names = {symbol.name: f"{name}_dim{axis}" for symbol, (name, axis) in recorder.sizes.dimensions.items()}
    plain_names = dict(names)
    for symbol in recorder.sizes.derived:
        sources = sorted(names[s.name] for s in recorder.sizes.dimensions_of(symbol))
        names[symbol.name] = f"size({', '.join(sources)})"
    recorder.scope = only_inputs
    for condition in recorder.sizes.final_conditions():
        g = Context(recorder, f"the model needs {_in_words(condition, names)}")
        values[0] = g.composite("Require", values[0], g.formula(condition))
    for holds in recorder.requirements:
        values[0] = Context(recorder, "the model needs a selection that isn't empty").composite(
            "Require", values[0], holds
        )
    for (name, y), value in zip(outputs.items(), values, strict=True):
        graph.outputs.append(output := Context(recorder, name).Identity(value))
        output.name = name
        if isinstance(y, torch.Tensor):
            output.type = ir.TensorType(onnx_type(y.dtype))
            output.shape = ir.Shape([size if isinstance(size, int) else None for size in map(plain, y.shape)])
    for value, shape in zip(graph.inputs, shapes, strict=True):
        own = [plain_names.get(str(expression(n)), f"{value.name}_dim{axis}") for axis, n in enumerate(shape)]
        value.shape = ir.Shape(
            [n if isinstance(n, int) else name for n, name in zip(map(plain, shape), own, strict=True)]
        )
    make_names_unique(graph)
    model = ir.Model(graph, ir_version=IR_VERSION, metadata_props={nans.MARK: "1"})
    model.meta["declared_shapes"] = [y.shape for y in graph.outputs]
    return model


def _inputs(recorder: Recorder, program: Program, attempt: _Attempt) -> list[torch.Tensor]:
    return [_input(recorder, name, x, attempt.dynamic) for name, x in program.inputs.items()]


def _input(recorder: Recorder, name: str, x: Any, dynamic: Dimensions) -> torch.Tensor:
    # PyTorch's kernels treat a size of 1 as special, so it is traced as 2.
    sizes = [
        recorder.sizes.dimension(name, axis, size, max(size, 2)) if (name, axis) in dynamic else size
        for axis, size in enumerate(x.sizes)
    ]
    shape = ir.Shape([size if isinstance(size, int) else None for size in sizes])
    recorder.graph.inputs.append(value := ir.Value(name=name, type=ir.TensorType(onnx_type(x.dtype)), shape=shape))
    return recorder.define(recorder.blank(sizes, x.dtype), value)


def _in_words(condition: Any, names: dict[str, str]) -> str:
    if condition.is_Relational:
        return f"{_in_words(condition.lhs, names)} {condition.rel_op} {_in_words(condition.rhs, names)}"
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(condition))


def _explained(error: Exception) -> str:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    frames = [frame for frame in frames if Path(frame.filename).name != "contextlib.py"]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno} ({frames[-1].line})" if frames else ""
    if isinstance(error, GuardOnDataDependentSymNode):
        advice = "use torch.cond or torch.while_loop there, or a form that torch.jit.script accepts"
        return printable(f"the model's course depends on the values in a tensor{place}; {advice}")
    summary = next(iter(str(error).strip().splitlines()), "")
    return printable(f"the model doesn't run on inputs like these{place}: {type(error).__name__}: {summary}")
