"""Interprets a TorchScript graph: its tensor ops go to the recorder, and its branches and loops to `control`."""

import collections
import functools
import re
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from graphferry.readers.torch import control
from graphferry.readers.torch.fakes import CPU
from graphferry.readers.torch.merging import UNSET, is_open, read_items
from graphferry.readers.torch.script_builtins import BUILTINS, ON_NUMBERS
from graphferry.readers.torch.sizes import SYMBOLIC
from graphferry.registry import Decline

if TYPE_CHECKING:
    from graphferry.readers.torch.recording import Recorder

_SEVERAL = ("prim::If", "prim::Loop", "prim::ListUnpack", "prim::TupleUnpack", "prim::ConstantChunk")
_CHANGES = (
    "sort",
    "remove",
    "popitem",
    "append",
    "extend",
    "insert",
    "pop",
    "reverse",
    "clear",
    "update",
    "setdefault",
    "add_",
    "_set_item",
    "Delete",
)


class Interpreter:
    def __init__(self, recorder: "Recorder") -> None:
        self.recorder = recorder
        self.variables: dict[int, Any] = {}
        self._attributes = recorder.attributes
        self._kept: dict[int, str] = {}  # the module's lists and dicts, by id

    def call(self, function: Any, arguments: list[Any]) -> Any:
        with _disable_current_modes():  # Inlining compares constants.
            graph = function.graph.copy()
            torch._C._jit_pass_inline(graph)
        outer, self.variables = self.variables, {}
        try:
            results = self.block(graph, arguments)
        finally:
            self.variables = outer
        return results[0] if len(results) == 1 else tuple(results)

    def block(self, block: Any, arguments: list[Any]) -> list[Any]:
        self.variables.update(zip((x.unique() for x in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            outputs = [y.unique() for y in node.outputs()]
            try:
                results = self.node(node, [self.variables[x.unique()] for x in node.inputs()])
            except Decline as reason:
                if not hasattr(reason, "op"):
                    reason.op = node.kind()  # type: ignore[attr-defined]
                raise
            if len(outputs) == 1 and node.kind() not in _SEVERAL:
                results = [results]
            if outputs:
                self.variables.update(zip(outputs, results, strict=True))
        return [self.variables[y.unique()] for y in block.outputs()]

    def node(self, node: Any, xs: list[Any]) -> Any:
        match kind := node.kind():
            case "prim::Constant":
                return None if node.output().type().kind() == "FunctionType" else node.output().toIValue()
            case "prim::GetAttr":
                return self._attribute(xs[0], node.s("name"))
            case "prim::SetAttr":
                return self._set_attribute(xs[0], node.s("name"), xs[1])
            case "prim::CreateObject":
                return types.SimpleNamespace()
            case "prim::CallMethod":
                return self.call(xs[0]._get_method(node.s("name")), xs)
            case "prim::Uninitialized":
                return UNSET
            case "prim::TupleConstruct":
                return _tuple_type(node.output().type().str())(xs)
            case "prim::isinstance":
                return any(
                    _is_instance(xs[0], name) for name in str(node).split("types=[")[1].split("]](")[0].split(", ")
                )
            case "prim::ConstantChunk":
                return xs[0].chunk(node.i("chunks"), node.i("dim"))
            case "prim::If":
                yes, no = (functools.partial(self.block, block, []) for block in node.blocks())
                return control.branch(self.recorder, xs[0], yes, no, self._lists(node, xs[0]))
            case "prim::Loop":
                return control.loop(self.recorder, xs[0], xs[1], xs[2:], self._body(node), self._lists(node))
        name = kind.split("::")[-1]
        if name == "len" and isinstance(xs[0], _Parts):
            return xs[0].count
        if xs and is_open(xs[0]) and name not in ("append", "unchecked_cast", "ListConstruct", "__is__", "__isnot__"):
            return read_items(self.recorder.builder(name), name, *xs)
        if name in _CHANGES and (kept := self._kept.get(id(xs[0]))):
            raise Decline(f"it changes {kept!r}, so each call depends on the last")
        if name in ("unbind", "split") and (parts := _Parts.of(node, *xs)):
            return parts
        if kind.startswith(("aten::", "prim::")):
            has_tensor = any(isinstance(x, torch.Tensor) for x in xs)
            function = BUILTINS.get(name) or (None if has_tensor else ON_NUMBERS.get(name))
            if function and (result := function(*xs)) is not NotImplemented:
                return result
        return _operator(node, xs)

    def _body(self, node: Any) -> control.Body:
        def body(step: Any, state: list[Any]) -> tuple[Any, list[Any]]:
            again, *after = self.block(next(node.blocks()), [step, *state])
            return again, after

        return body

    def _lists(self, node: Any, test: Any = None) -> list[Any]:
        """The lists and dicts that the node's blocks might change."""
        if isinstance(test, bool) or not _changes_containers(node):
            return []
        return list({id(x): x for x in _containers(tuple(self.variables.values()))}.values())

    def _attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, types.SimpleNamespace):
            return getattr(owner, name)
        if (owner, name) not in self._attributes:
            found = owner.getattr(name) if isinstance(owner, torch._C.ScriptModule) else getattr(owner, name)
            self._attributes[owner, name] = False if name == "training" else getattr(found, "_c", found)
        self._kept |= dict.fromkeys(map(id, _containers(self._attributes[owner, name])), name)
        return self._attributes[owner, name]

    def _set_attribute(self, owner: Any, name: str, new: Any) -> None:
        if self.recorder.depth:
            raise Decline(f"it sets {name!r} inside a branch or loop that is decided at run time")
        if isinstance(owner, types.SimpleNamespace):
            return setattr(owner, name, new)
        old = self._attributes.get((owner, name), UNSET)
        is_first = (owner, name) not in self.recorder.changes
        if is_first and isinstance(old, torch.Tensor) and old is not new:
            raise Decline(f"it reads and then changes {name!r}, so each call depends on the last")
        if old is not new and not _same_tensors(old, new):
            self.recorder.changes[owner, name] = new
        self._attributes[owner, name] = new


def _same_tensors(a: Any, b: Any) -> bool:
    return isinstance(a, list) and isinstance(b, list) and [*map(id, a)] == [*map(id, b)]


@functools.cache
def _tuple_type(text: str) -> Any:
    """PyTorch tells the names only in print: `NamedTuple(a : Tensor, b : (int, int))`."""
    if not text.startswith("NamedTuple("):
        return tuple
    found = re.finditer(r"(\w+) :", text)
    names = [x[1] for x in found if text.count("(", 0, x.start()) - text.count(")", 0, x.start()) == 1]
    return collections.namedtuple("Result", names, rename=True)._make  # type: ignore[attr-defined]


def _containers(x: Any) -> Iterator[Any]:
    if isinstance(x, list | dict):
        yield x
    if isinstance(x, list | dict | tuple | types.SimpleNamespace):
        x = vars(x) if isinstance(x, types.SimpleNamespace) else x
        for item in x.values() if isinstance(x, dict) else x:
            yield from _containers(item)


def _changes_containers(node: Any) -> bool:
    inner = (each for block in node.blocks() for each in block.nodes())
    return node.kind().split("::")[-1] in (*_CHANGES, "CallMethod") or any(map(_changes_containers, inner))


class _Parts:
    """A tensor's rows or pieces, for code that only counts and picks them. A list would fix their number."""

    def __init__(self, x: torch.Tensor, axis: int, size: Any) -> None:
        self.x, self.axis, self.size = x, axis, size
        self.count = x.shape[axis] if size is None else torch.sym_max((x.shape[axis] + size - 1) // size, 1)

    @staticmethod
    def of(node: Any, x: Any, *rest: Any) -> "_Parts | None":
        if not isinstance(x, torch.Tensor) or isinstance(rest[0], list) or isinstance(x.shape[rest[-1]], int):
            return None
        if any(use.user.kind() not in ("aten::len", "aten::__getitem__") for use in node.output().uses()):
            return None
        return _Parts(x, rest[-1], rest[0] if len(rest) > 1 else None)

    def __getitem__(self, index: Any) -> torch.Tensor:
        if self.size is None:
            return self.x.select(self.axis, index)
        start = index % self.count * self.size
        return self.x.narrow(self.axis, start, torch.sym_min(self.size, self.x.shape[self.axis] - start))


def _is_instance(x: Any, name: str) -> bool:
    if name.endswith("?"):
        return x is None or _is_instance(x, name[:-1])
    if name.endswith("[]"):
        return isinstance(x, list) and (all(_is_instance(item, name[:-2]) for item in x))
    kinds = {"Tensor": torch.Tensor, "float": float | torch.SymFloat, "bool": bool | torch.SymBool, "str": str}
    kinds |= {"int": int | torch.SymInt, "list": list, "tuple": tuple, "NoneType": type(None)}
    if name not in kinds:
        raise Decline(f"it tests for the type {name}")
    return isinstance(x, kinds[name]) and not (name == "int" and isinstance(x, bool))


def _operator(node: Any, xs: list[Any]) -> Any:
    if node.schema() == "(no schema)":
        reason = "it calls back into Python" if node.kind() == "prim::PythonOp" else "this op is not supported"
        raise Decline(reason)
    op = _overload(node.schema())
    if not torch._C._dispatch_has_kernel(op.name()):
        # One of TorchScript's own, which computes at once.
        leaves = tree_leaves(xs)
        if any(isinstance(x, torch.Tensor) for x in leaves) or op._schema.is_mutable or node.kind() == "aten::save":
            raise Decline("this op is not supported")
        xs = [x.node.pytype(x) if isinstance(x, SYMBOLIC) else x for x in xs]
    count = sum(not argument.kwarg_only for argument in op._schema.arguments)
    keywords = {argument.name: x for argument, x in zip(op._schema.arguments[count:], xs[count:], strict=False)}
    try:
        return op(*map(_on_host, xs[:count]), **{name: _on_host(x) for name, x in keywords.items()})
    except RuntimeError as error:
        if "guard on data-dependent" not in str(error):
            raise
        raise Decline("a size or an argument that it needs fixed is computed from data") from error


def _overload(schema: str) -> Any:
    """Looked up each time: a custom op that is defined again leaves its earlier handle dangling."""
    namespace, _, name = schema.split("(")[0].partition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _on_host(x: Any) -> Any:
    return CPU if isinstance(x, torch.device) else x
