"""Live modules and TorchScript, as programs. Both are read in evaluation mode, and left as they were."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context

from graphferry.errors import InputError
from graphferry.readers.torch.program import (
    Input,
    Program,
    as_tensor,
    by_position,
    from_ranges,
    is_array,
    needs_example,
    paths,
    refilled,
)
from graphferry.readers.torch.script import Interpreter

_NUMBER_TYPES = {"IntType": torch.int64, "FloatType": torch.float64, "BoolType": torch.bool}


def from_module(module: torch.nn.Module, example: Any, ranges: Mapping[str, Any]) -> Program:
    """Arguments that aren't tensors keep the example's values."""
    module = module._orig_mod if isinstance(module, torch._dynamo.OptimizedModule) else module
    signature = inspect.signature(module.forward)
    if example is None and not ranges:
        required = [p.name for p in signature.parameters.values() if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        if required or signature.parameters:
            raise needs_example("a module", required or list(signature.parameters)[:1])
    given = from_ranges(ranges) if example is None else example
    try:
        bound = signature.bind(**given) if isinstance(given, Mapping) else signature.bind(*by_position(given))
    except TypeError as error:
        raise InputError(f"the example doesn't fit forward({', '.join(signature.parameters)}): {error}") from None
    leaves = [
        leaf
        for name, x in bound.arguments.items()
        for leaf in paths(x, "" if signature.parameters[name].kind == inspect.Parameter.VAR_KEYWORD else name)
    ]
    tensors = _distinct([(name, as_tensor(x, name)) for name, x in leaves if is_array(x)])

    def call(recorder: Any, inputs: list[torch.Tensor]) -> Any:
        rest = iter(inputs)
        filled = refilled(bound.arguments, (next(rest) if is_array(x) else x for _, x in leaves))
        arguments = inspect.BoundArguments(signature, filled)
        with _borrowed(module, recorder), contextlib.ExitStack() as stack:
            if recorder is not None:  # As under torch.export, which libraries test for.
                for context in (_compiling_state_context, _NonStrictTorchFunctionHandler, _override_builtin_ops):
                    stack.enter_context(context())
                stack.enter_context(mock.patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", _as_told))
                # Dynamo would give up on the code of torch.cond and of compiled parts, for the rest of the process.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return module(*arguments.args, **arguments.kwargs)

    def scripted() -> Program:
        return from_script(torch.jit.script(module), example, ranges)

    inputs = {name: Input(x.dtype, tuple(x.shape)) for name, x in tensors.items()}
    restoring = functools.partial(_borrowed, module, None)
    return Program(inputs, call, _weights(module), None if example is None else tensors, scripted, restoring)


def _as_told(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """nn.Transformer looks at a mask's values, only to pick a faster kernel."""
    return is_causal is True


def _distinct(named: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(named)) < len(named):
        raise InputError(f"two inputs would have one name, among {', '.join(name for name, _ in named)}")
    return result


def _weights(module: Any) -> dict[str, Any]:
    if not isinstance(module, torch.nn.Module):
        return {}
    return dict(module.named_parameters()) | dict(module.named_buffers())


@contextlib.contextmanager
def _borrowed(module: Any, recorder: Any) -> Iterator[None]:
    """Sets `training` without calling eval(), which a subclass may have made change weights, and undoes all after."""
    parts = list(module.modules()) if isinstance(module, torch.nn.Module) else []
    scripts = [part for part in parts if isinstance(part, torch.jit.ScriptModule)]
    training = [part for part in scripts if getattr(part, "training", False)]
    spaces = [("", vars(part)) for part in parts]
    spaces += [(name, x) for _, space in spaces for name, x in space.items() if isinstance(x, dict | list)]
    saved = [space.copy() for _, space in spaces]
    try:
        for part in parts:
            if part in training or not isinstance(part, torch.jit.ScriptModule):
                part.training = False
        for part in scripts if recorder is not None else ():
            vars(part)["forward"] = functools.partial(_interpreted, recorder, part)
        yield
        for (name, space), before in zip(spaces, saved, strict=True) if recorder is not None else ():
            _note_changes(recorder, name, space, before)
    finally:
        if recorder is None or not recorder.keeps_changes:
            for (_, space), before in zip(spaces, saved, strict=True):
                space.clear()
                space.update(before) if isinstance(space, dict) else space.extend(before)
            for part in training:
                part.training = True


def _note_changes(recorder: Any, owner: str, space: Any, before: Any) -> None:
    """`space` holds a module's attributes, or is the list or dict that it has under the name `owner`."""
    if isinstance(space, list):
        if [*map(id, space)] != [*map(id, before)]:
            recorder.changes[id(space), owner] = space.copy()
        return
    for key in before | space:
        old, new = before.get(key), space.get(key)
        if new is old or (not owner and key in ("training", "forward")):
            continue
        name = str(key) if owner in ("", "_buffers", "_parameters", "_modules") else f"{owner}[{key}]"
        if not recorder.keeps_changes and any(id(x) in recorder.records for _, x in paths(old, "")):
            recorder.refuse("setattr", f"it reads and then replaces {name!r}, so each call depends on the last")
        recorder.changes[id(space), name] = new


def _method(script: Any) -> tuple[Any, list[Any], list[Any]]:
    """The function to run, the arguments that the caller gives, and any that come before them."""
    if isinstance(script, torch.jit.ScriptFunction):
        return script, script.schema.arguments, []
    if not script._c._has_method("forward"):
        raise InputError(f"the module has no forward method; it has {', '.join(script._c._method_names()) or 'none'}")
    method = script._c._get_method("forward")
    return method, method.schema.arguments[1:], [script._c]


def _interpreted(recorder: Any, script: Any, *args: Any, **kwargs: Any) -> Any:
    method, arguments, first = _method(script)
    rest = [kwargs.get(argument.name, argument.default_value) for argument in arguments[len(args) :]]
    return Interpreter(recorder).call(method, [*first, *args, *rest])


def from_script(script: Any, example: Any, ranges: Mapping[str, Any]) -> Program:
    """A number that the example gives is an input, of no dimensions. One that it leaves out keeps its default."""
    method, arguments, first = _method(script)
    names = [argument.name for argument in arguments]
    given = example
    if example is None:  # A trace remembers the types and sizes that it saw.
        seen = zip(names, list(method.graph.inputs())[len(first) :], strict=True)
        given = from_ranges(ranges) | {name: x for name, value in seen if (x := _traced(value.type())) is not None}
    elif not isinstance(example, Mapping):
        if len(given := by_position(example)) > len(names):
            raise InputError(f"got {len(given)} input(s); the model's inputs are {', '.join(map(repr, names))}")
        given = dict(zip(names, given, strict=False))
    left = dict(given)
    trees = {argument.name: _gathered(left, argument.name, argument.type) for argument in arguments}
    missing = [a.name for a in arguments if trees[a.name] is None and not (a.has_default_value() or a.name in given)]
    if missing and example is None:
        raise needs_example("this TorchScript model", missing)
    if missing or (left and example is not None):
        fault = f"missing input {missing[0]!r}" if missing else f"unknown input {next(iter(left))!r}"
        raise InputError(f"{fault}; the model's inputs are {', '.join(map(repr, names))}")
    trees = {name: tree for name, tree in trees.items() if tree is not None or name in given}
    leaves = [leaf for name, tree in trees.items() for leaf in paths(tree, name)]
    tensors = _distinct([(name, x.tensor if isinstance(x, _Number) else x) for name, x in leaves if _is_input(x)])

    def call(recorder: Any, inputs: list[torch.Tensor]) -> Any:
        rest = iter(inputs)
        filled = (next(rest).item() if isinstance(x, _Number) else next(rest) if _is_input(x) else x for _, x in leaves)
        if recorder is not None:
            return _interpreted(recorder, script, **refilled(trees, filled))
        with _borrowed(script, None):
            return script(**refilled(trees, filled))

    inputs = {name: Input(x.dtype, tuple(x.shape)) for name, x in tensors.items()}
    return Program(inputs, call, _weights(script), None if example is None else tensors)


class _Number:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor


def _is_input(x: Any) -> bool:
    return isinstance(x, torch.Tensor | _Number)


def _traced(kind: Any) -> Any:
    if kind.kind() == "TupleType":
        parts = tuple(map(_traced, kind.elements()))
        return None if any(part is None for part in parts) else parts
    if kind.kind() != "TensorType" or kind.sizes() is None or kind.dtype() is None:
        return None
    return torch.empty(kind.sizes(), dtype=kind.dtype(), device="meta")


def _gathered(given: dict[str, Any], name: str, kind: Any) -> Any:
    """Takes an argument out of `given`, where a list, tuple or dict is either whole or in parts, as `xs_0`, `xs_1`."""
    kind = kind.getElementType() if kind.kind() == "OptionalType" else kind
    if (form := kind.kind()) in ("ListType", "TupleType", "DictType"):
        if isinstance(whole := given.pop(name, None), Mapping | list | tuple):
            given |= {f"{name}_{k}": x for k, x in (whole.items() if isinstance(whole, Mapping) else enumerate(whole))}
        keys = [key.removeprefix(f"{name}_") for key in given if key.startswith(f"{name}_")]
        if not keys and not isinstance(whole, Mapping | list | tuple):
            return None
        if form == "DictType":
            return {key: _gathered(given, f"{name}_{key}", kind.getValueType()) for key in keys}
        count = len({first for key in keys if (first := key.split("_")[0]).isdigit()})
        kinds = kind.elements() if form == "TupleType" else [kind.getElementType()] * count
        parts = [_gathered(given, f"{name}_{index}", each) for index, each in enumerate(kinds)]
        return tuple(parts) if form == "TupleType" else parts
    if (x := given.pop(name, None)) is None or form not in ("TensorType", *_NUMBER_TYPES):
        return x
    if form == "TensorType":
        return as_tensor(x, name)
    if (number := as_tensor(x, name)).ndim:
        raise InputError(f"input {name!r} must be one {kind}, not an array of shape {list(number.shape)}")
    return _Number(number.to(_NUMBER_TYPES[form]))
