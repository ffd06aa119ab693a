"""Runs PyTorch code on fake tensors with symbolic sizes, and writes down each op as nodes.

An op is translated by the first of these that applies: computed now, if it reads only small constants; our own
translation; onnxscript's; PyTorch's decomposition into other ops.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir import Value
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from graphferry.examples import host_array
from graphferry.graph.builder import add_initializer, fresh_name
from graphferry.readers.torch import control, ops
from graphferry.readers.torch.context import Context, Scope, onnx_type
from graphferry.readers.torch.fakes import CPU, Fakes
from graphferry.readers.torch.memory import COPIES_IF_NEEDED, Record, pair, shares_memory
from graphferry.readers.torch.ops.table import functional_form, name_of, with_defaults
from graphferry.readers.torch.sizes import SYMBOLIC, Asker, Sizes, expression, plain
from graphferry.registry import Decline

_MOST_FOLDED = 4096
_ON_NUMBERS: dict[str, Any] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg}
_ON_NUMBERS |= {"floor_divide": operator.floordiv, "remainder": operator.mod, "rsub": lambda a, b: b - a}
_ON_NUMBERS |= dict.fromkeys(("scalar_tensor", "clone", "detach", "_to_copy"), lambda a: a)


class _Calls(TorchFunctionMode):
    """Tells the questions that PyTorch's functions ask about sizes from the program's own."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.sizes.asker is not Asker.PROGRAM or function.__name__ in ("__get__", "size", "dim"):
            return function(*args, **kwargs or {})
        if function.__name__ in ("contiguous", "is_contiguous"):
            with self.sizes.asked_by(Asker.KERNEL):
                return function(*args, **kwargs or {})
        with self.sizes.asked_by(Asker.DECOMPOSITION):
            return function(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, graph: ir.Graph, weights: dict[int, str], follow_example: bool) -> None:
        """`weights` names real tensors by id. With `follow_example`, a test on sizes becomes a condition, not an If."""
        super().__init__()
        self.graph, self.scope, self.depth = graph, Scope(graph), 0
        self.weights, self.follow_example = weights, follow_example
        self.sizes = Sizes()
        self.fakes = Fakes(self.sizes)
        self.refusals: list[tuple[str, str, str]] = []
        self.requirements: list[Value] = []  # booleans that depend on data
        self.records: dict[int, Record] = {}
        self.attributes: dict[tuple[Any, str], Any] = {}  # of scripted modules, which are themselves never changed
        self.changes: dict[tuple[Any, str], Any] = {}  # the attributes that the program sets, by owner and name
        self.keeps_changes = False  # whether they stay for a next call
        self._alive: list[torch.Tensor] = []  # so that no id is used twice
        self._reals: dict[Value, torch.Tensor] = {}
        self._numbers: dict[Value, Any] = {}  # A trace does its arithmetic on sizes with 0-d tensors.
        self._counts: Counter[str] = Counter()
        self._origin: str | None = None
        self._passive = False
        self._open: list[Any] = []  # the ops that are being decomposed

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        keys = torch._C.DispatchKey
        with (
            torch.inference_mode(),  # In this mode, ops such as linear and lstm arrive whole.
            torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(keys.ADInplaceOrView)),  # for views of weights
            torch.autocast("cpu", enabled=False),
            torch.fx.experimental._config.patch(backed_size_oblivious=True),
            enable_python_dispatcher(),
            self.fakes.mode,
            self,
            _Calls(self.sizes),
        ):
            yield

    def builder(self, kind: str) -> Context:
        return Context(self, self._origin or self._name(kind))

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{kind}_{self._counts[kind]}"

    def refuse(self, op: str, reason: object) -> None:
        self.refusals.append((self._origin or self._name(op.split("::")[-1]), op, str(reason)))

    def unrecorded(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        before, self._passive = self._passive, True
        try:
            return function(*args, **kwargs)
        finally:
            self._passive = before

    def blank(self, sizes: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        return self.fakes.make(list(sizes), dtype)

    def define(self, tensor: torch.Tensor, value: Value, **fields: Any) -> torch.Tensor:
        """Makes the fake tensor stand for the value. From now on, any new size of it can be read from there."""
        self._shorten(tensor)
        self.records[id(tensor)] = record = Record(tensor, self.depth, **fields)
        self._alive.append(tensor)
        self.scope.values[record] = value, self.scope.stamps.get(record.root)
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt):
                self.scope.numbers.setdefault(expression(size), (value, axis))
        return tensor

    def _shorten(self, tensor: torch.Tensor) -> None:
        old = list(tensor.shape)
        new = [self.sizes.shortened(size) for size in old]
        if any(a is not b for a, b in zip(old, new, strict=True)):
            with self.sizes.asked_by(Asker.KERNEL):
                self.unrecorded(tensor.as_strided_, new, self.fakes.packed(tensor, new), 0)

    def constant(self, real: torch.Tensor, name: str | None = None) -> Value:
        """A copy, so that the model doesn't change when its source does."""
        dtype = onnx_type(real.dtype)
        if real.layout != torch.strided:
            raise Decline("sparse tensors are not supported")
        with _disable_current_modes():
            real = real.detach().to(CPU, copy=True, memory_format=torch.contiguous_format)
            tensor = ir.tensor(host_array(real), dtype)
        name = fresh_name("constant") if not name or name in self.graph.initializers else name
        value = add_initializer(self.graph, name, tensor)
        self._reals[value] = real
        return value

    def record(self, tensor: torch.Tensor) -> Record:
        if id(tensor) not in self.records:
            if isinstance(tensor, FakeTensor) or tensor.is_meta:
                raise Decline("it reads a tensor that holds no data")
            name = self.weights.get(id(tensor))
            value = self.constant(tensor, name)
            record = Record(self.blank(tensor.shape, tensor.dtype), 0, weight=name or "a constant")
            self.records[id(tensor)] = self.records[id(record.tensor)] = record
            self._alive.append(tensor)
            self.scope.values.maps[-1][record] = value, None
        return self.records[id(tensor)]

    def value(self, tensor: torch.Tensor) -> Value:
        """What the tensor holds now."""
        record = self.record(tensor)
        if record.root.spoiled:
            raise Decline("it reads a tensor that may have been changed in place under another name, in control flow")
        for test in record.root.doubts:
            self.sizes.rule_out(test)
        value, stamp = self.scope.values[record]
        if stamp is not (latest := self.scope.stamps.get(record.root)):
            assert record.view is not None and record.parent is not None
            value = self.value(record.view(record.parent.tensor))
            self.scope.values[record] = value, latest
        return value

    def write(self, record: Record, value: Value) -> None:
        if record.parent is not None:
            new = self.define(self.blank(record.tensor.shape, record.tensor.dtype), value)
            self.write(record.parent, self.value(record.written_through(new)))
        elif record.weight:
            raise Decline(f"it changes {record.weight}, so each call depends on the last. Is it in training mode?")
        else:
            self.scope.stamps[record] = object()
            self.fakes.mode.epoch += 1  # PyTorch remembers how many elements of a mask are set.
            for other in record.maybe:
                other.spoiled = True
            for other, test in record.twins_when():
                other.doubts.append(test)
                if other.weight or other.depth < self.depth:  # It may be read by the next call, or the next step.
                    self.sizes.rule_out(test)
        self.scope.values[record] = value, self.scope.stamps[record.root]

    def number(self, x: Any) -> Any:
        """The Python or symbolic number that a tensor of one element is known to hold, or None."""
        if not isinstance(x, torch.Tensor):
            return x
        if (real := self._reals.get(value := self.value(x))) is not None:
            with _disable_current_modes():
                return real.item()
        return self._numbers.get(value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._passive or op.namespace == "prim":
            return op(*args, **kwargs)
        if isinstance(op, torch._ops.HigherOrderOperator):
            with self, _Calls(self.sizes), self.sizes.asked_by(Asker.PROGRAM):
                return control.higher_order(self, op.name(), *args)
        if self._origin is not None:
            with self:
                return self._apply(op, args, kwargs)
        self._origin = self._name(op._opname.strip("_"))
        try:
            with self, self.sizes.asked_by(Asker.DECOMPOSITION):
                return self._apply(op, args, kwargs)
        except Decline as reason:
            self.refuse(op._schema.name, reason)
            # The trace goes on, to find every other such op.
            result = args[0] if op._schema.is_mutable else self.unrecorded(op, *args, **kwargs)
            for tensor in _tensors(result):
                if id(tensor) not in self.records and isinstance(tensor, FakeTensor):
                    self.define(tensor, Value(name=fresh_name("refused")))
            return result
        finally:
            self._origin = None

    def _apply(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(op)
        if name in ("lift_fresh", "lift_fresh_copy") and id(args[0]) not in self.records:
            return self.define(self.blank(args[0].shape, args[0].dtype), self.constant(args[0]))
        given = args
        args, kwargs = tree_map(self._argument, (args, kwargs))
        result = self._mutate(op, args, kwargs) if op._schema.is_mutable else self._compute(op, name, args, kwargs)
        return given[0] if args and result is args[0] else result

    def _argument(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return self.record(x).tensor
        return CPU if isinstance(x, torch.device) else plain(x)

    def _compute(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            with self.sizes.asked_by(Asker.KERNEL, _tensors(args)):
                return self.unrecorded(op, *args, **kwargs)

        describe = functools.partial(self.fakes.result, op, args, kwargs, run)
        g, translate = Context(self, self._origin or "", describe), ops.translation(op)
        if (folded := self._fold(op, args, kwargs, any_size=translate is None)) is not None:
            if not op.is_view:
                return tree_map_only(torch.Tensor, self._fresh_constant, folded)
            results = tree_map_only(torch.Tensor, self.constant, folded)
        elif translate is None or (results := translate(g, *with_defaults(op, args, kwargs))) is NotImplemented:
            return self._decompose(op, args, kwargs)
        if any(isinstance(x, Value) for x in tree_leaves(results)):
            results = self._bind(op, args, kwargs, g.out, results)
        if name in _ON_NUMBERS or (name == "div" and kwargs.get("rounding_mode")):
            self._follow_numbers(name, args, kwargs, results)
        return results

    def _fresh_constant(self, real: torch.Tensor) -> torch.Tensor:
        return self.define(self.blank(real.shape, real.dtype), self.constant(real))

    def _bind(self, op: Any, args: Any, kwargs: Any, described: Any, results: Any) -> Any:
        single = isinstance(described, torch.Tensor)
        for index, (tensor, value) in enumerate(zip(_tensors(described), tree_leaves(results), strict=True)):
            if id(tensor) in self.records:
                continue
            fields = {}
            if args and isinstance(args[0], torch.Tensor) and shares_memory(tensor, args[0]):
                view = functools.partial(_replay, op, args[1:], kwargs, None if single else index)
                arguments = tuple(with_defaults(op, args, kwargs)[0][1:])
                fields = {"parent": self.record(args[0]), "view": view, "op": (name_of(op), arguments)}
            self.define(tensor, self.builder("").value(value, tensor.dtype), **fields)
            if not fields and name_of(op) in COPIES_IF_NEEDED:
                pair(self.record(args[0]), self.record(tensor), is_reshape=name_of(op) != "contiguous")
        return described

    def _follow_numbers(self, name: str, args: Any, kwargs: Any, result: torch.Tensor) -> None:
        if result.ndim or result.dtype != torch.int64 or kwargs.get("alpha", 1) != 1 or len(args) > 2:
            return
        numbers = [self.number(x) for x in args]
        if all(isinstance(n, int | torch.SymInt) for n in numbers):
            if kwargs.get("rounding_mode") == "trunc" and not all(self.sizes.settled(n >= 0) for n in numbers):
                return
            self._numbers[self.value(result)] = _ON_NUMBERS.get(name, operator.floordiv)(*numbers)

    def _fold(self, op: Any, args: Any, kwargs: Any, any_size: bool) -> Any:
        """The op's real result, if it reads only constants."""
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        reals = {id(x): self._reals.get(self.value(x)) for x in tensors}
        if any(x is None for x in reals.values()) or any(isinstance(x, SYMBOLIC) for x in leaves):
            return None
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op.namespace != "aten" or is_random or op._opname.startswith(ops.UNFOLDED):
            return None
        if not tensors and op._opname != "scalar_tensor":  # There is no telling how large the result is.
            return None
        if not any_size and sum(x.numel() for x in tensors) > _MOST_FOLDED:
            return None
        args, kwargs = tree_map_only(torch.Tensor, lambda x: reals[id(x)], (args, kwargs))
        with _disable_current_modes():
            result = op(*args, **kwargs)
            made = _tensors(result)
            if any(shares_memory(y, x) for y in made for x in reals.values()) and (any_size or not op.is_view):
                return None
            if op.is_view and any_size:
                return None
            return result if any_size or sum(y.numel() for y in made) <= _MOST_FOLDED else None

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op not in self._open:  # A primitive is defined by an ATen op, and that may be by the primitive.
            self._open.append(op)
            try:
                result = op.decompose(*args, **kwargs)
                definition = decomposition_table.get(op) or getattr(op, "impl_aten", None)
                if result is NotImplemented and definition:
                    result = definition(*args, **kwargs)
            finally:
                self._open.pop()
            if result is not NotImplemented:
                return result
        inner = self._open and op is not self._open[0]
        raise Decline(f"it needs {op._schema.name}, which is not supported" if inner else "this op is not supported")

    def _mutate(self, op: Any, args: Any, kwargs: Any) -> Any:
        if (pure := functional_form(op)) is None:
            return self._decompose(op, args, kwargs)
        names = [argument.name for argument in op._schema.arguments if argument.is_out]
        targets = [kwargs[name] for name in names] or [args[0]]
        if torch.Tag.inplace_view in op.tags:
            # The tensor's own sizes change, so its record passes to a twin, of which it becomes a view.
            record = self.record(args[0])
            record.tensor = self.unrecorded(torch.ops.aten.alias.default, args[0])
            self.records[id(record.tensor)] = record
            view = pure(record.tensor, *args[1:], **kwargs)
            self.unrecorded(args[0].as_strided_, view.shape, view.stride(), view.storage_offset())
            self.records[id(args[0])] = self.record(view)
            return args[0]
        results = pure(*args, **{name: x for name, x in kwargs.items() if name not in names})
        for target, result in zip(targets, _tensors(results), strict=True):
            if names and not (target.ndim == result.ndim and target.shape == result.shape):
                raise Decline("its `out` tensor has to be resized")
            self.write(self.record(target), self.builder("").value(result, target.dtype))
        return targets[0] if len(targets) == 1 else tuple(targets)


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _replay(op: Any, args: Any, kwargs: Any, index: int | None, parent: torch.Tensor) -> torch.Tensor:
    result = op(parent, *args, **kwargs)
    return result if index is None else result[index]
