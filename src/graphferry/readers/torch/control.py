"""Branches and loops whose course is known only at run time, as If and Loop nodes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import sympy
import torch
from onnx_ir import Value
from torch.utils._pytree import tree_leaves

from graphferry.graph.builder import fresh_name
from graphferry.graph.editing import remove
from graphferry.graph.shorthand import END
from graphferry.readers.torch.context import onnx_type
from graphferry.readers.torch.memory import Record, link
from graphferry.readers.torch.merging import Same, build, is_outside, join, leaves
from graphferry.readers.torch.sizes import MustBeOne, expression, plain
from graphferry.registry import Decline

if TYPE_CHECKING:
    from graphferry.readers.torch.recording import Recorder

# Takes the step's number and the state. Returns whether to go on, and the next state.
Body = Callable[[Any, list[Any]], tuple[Any, list[Any]]]
_MOST_UNROLLED = 16
_MOST_STEPS = 10_000
_MOST_PASSES = 12


class Raised(Exception):
    """The program itself raises an exception on this path."""


@dataclass
class _Side:
    """A traced branch or body: its scope, what it returned, and the outside tensors that it changed."""

    scope: Any
    results: list[Any]
    written: list[Record]


def truth(x: Any) -> Any:
    x = x.item() if isinstance(x, torch.Tensor) else x
    return plain(x if isinstance(x, bool | torch.SymBool) else x != 0)


@contextlib.contextmanager
def _inside(recorder: "Recorder", scope: Any, test: Any = sympy.true) -> Iterator[None]:
    outer, recorder.scope = recorder.scope, scope
    recorder.depth += 1
    try:
        with recorder.sizes.assuming(test):
            yield
    finally:
        recorder.scope = outer
        recorder.depth -= 1


def _trace(recorder: "Recorder", scope: Any, test: Any, run: Callable[[], list[Any]], lists: Sequence[Any]) -> _Side:
    """The results end with what each of `lists` held afterwards. The lists themselves are left as they were."""
    saved, stamps = [each.copy() for each in lists], dict(scope.stamps)
    try:
        with _inside(recorder, scope, test):
            results = [*run(), *(each.copy() for each in lists)]
    finally:
        for each, items in zip(lists, saved, strict=True):
            _refill(each, items)
    changed = [root for root, stamp in scope.stamps.maps[0].items() if stamp is not stamps.get(root)]
    return _Side(scope, results, [root for root in changed if root.depth <= recorder.depth])


def _refill(container: Any, items: Any) -> None:
    items = items.copy()
    container.clear()
    container.update(items) if isinstance(container, dict) else container.extend(items)


def _discard(scopes: list[Any]) -> None:
    for scope in scopes:
        scope.graph.outputs.clear()
        for node in reversed(scope.graph):
            remove(node)
    scopes.clear()


def _finish(
    recorder: "Recorder", form: Any, values: Sequence[Value], written: list[Record], lists: Sequence[Any], sources: Any
) -> list[Any]:
    """The results outside, with the changes to tensors and lists applied."""
    rest = iter(values)
    results = build(recorder.builder("merge"), form, rest)
    for root, value in zip(written, rest, strict=True):
        recorder.write(root, value)
    count = len(results) - len(lists)
    for each, items in zip(lists, results[count:], strict=True):
        _refill(each, items)
    for source in sources:
        _link(recorder, results, source)
    return results[:count]


def _link(recorder: "Recorder", results: Sequence[Any], sources: Sequence[Any]) -> None:
    for result, source in zip(results, sources, strict=False):
        if isinstance(result, torch.Tensor) and isinstance(source, torch.Tensor) and is_outside(recorder, source):
            link(recorder.record(result), recorder.record(source))


def branch(
    recorder: "Recorder", test: Any, yes: Callable[[], Any], no: Callable[[], Any], lists: Sequence[Any] = ()
) -> list[Any]:
    """Each side returns a list. `lists` are the lists and dicts that a side might change."""
    test, sizes = truth(test), recorder.sizes
    if (known := sizes.settled(test)) is not None:
        return yes() if known else no()
    on_sizes = sizes.follows_from_sizes(test)
    if not (on_sizes and recorder.follow_example):
        scopes, refused = [recorder.scope.nested(), recorder.scope.nested()], len(recorder.refusals)
        tests, sides = [expression(test), sympy.Not(expression(test))], []
        try:
            for scope, holds, run in zip(scopes, tests, (yes, no), strict=True):
                sides.append(_trace(recorder, scope, holds, run, lists))
            if not (on_sizes and recorder.refusals[refused:]):
                return _if(recorder, test, sides, lists)
        except Raised as raised:
            _discard(scopes)
            del recorder.refusals[refused:]
            if not sizes.guard_or_defer_runtime_assert(tests[not sides], ""):
                raise raised from None
            return yes() if sides else no()
        except Exception as error:
            if not on_sizes and not recorder.depth and (side := _unless_empty(recorder, tests[0])) is not None:
                _discard(scopes)
                del recorder.refusals[refused:]
                recorder.requirements.append(recorder.builder("if").formula(tests[not side]))
                sizes.guard_or_defer_runtime_assert(tests[not side], "")
                return yes() if side else no()
            if not on_sizes or isinstance(error, MustBeOne):
                raise
        _discard(scopes)
        del recorder.refusals[refused:]
    return yes() if test else no()  # This makes the example's side a condition.


def _unless_empty(recorder: "Recorder", test: Any) -> bool | None:
    """The result for any other count, if the test is whether a tensor has no rows. Detectors give that another rank."""
    counts = {symbol for symbol in test.free_symbols if recorder.sizes.settled(symbol >= 0)}
    if counts != test.free_symbols:
        return None
    none, one, many = (bool(test.xreplace(dict.fromkeys(counts, sympy.Integer(n)))) for n in (0, 1, 1000))
    return many if none != one == many else None


def _if(recorder: "Recorder", test: Any, sides: list[_Side], lists: Sequence[Any]) -> list[Any]:
    form = join(recorder, sides[0].results, sides[1].results, test)
    written = list(dict.fromkeys(sides[0].written + sides[1].written))
    for side in sides:
        with _inside(recorder, side.scope):
            g = recorder.builder("if")
            values = [*leaves(g, form, side.results), *(root.tensor for root in written)]
            g.graph.outputs.extend([g.Identity(value) for value in values])
    g = recorder.builder("if")
    results: Any = []
    if count := len(values):
        graphs = {"then_branch": sides[0].scope.graph, "else_branch": sides[1].scope.graph}
        results = g.If(test, outputs=count, **graphs)
    else:
        _discard([side.scope for side in sides])
    return _finish(recorder, form, [results] if count == 1 else results, written, lists, [s.results for s in sides])


def loop(
    recorder: "Recorder", count: Any, test: Any, state: list[Any], body: Body, lists: Sequence[Any] = ()
) -> list[Any]:
    """At most `count` steps. Short loops are unrolled, as are those that a Loop can't express."""
    count, test, sizes, step = plain(count), truth(test), recorder.sizes, 0
    failure: Exception | None = None
    while (going := sizes.settled(test & (step < count))) is not False:
        on_sizes = sizes.follows_from_sizes(test & (step < count))
        short = (
            going and isinstance(count, int) and (count <= _MOST_UNROLLED or (count == END and step < _MOST_UNROLLED))
        )
        if not short and not (on_sizes and (failure or recorder.follow_example)):
            scopes: list[Any] = []
            refused = len(recorder.refusals)
            try:
                return _loop(recorder, step, count, test, state, body, lists, scopes)
            except Exception as error:
                if not on_sizes or isinstance(error, MustBeOne):
                    raise
                _discard(scopes)
                del recorder.refusals[refused:]
                # A variable may start as None, or as a scalar, and keep its kind from the second step on.
                failure = error if step else None
        if step >= _MOST_STEPS:
            raise Decline(f"it runs for over {_MOST_STEPS} steps, and can't stay a loop: {failure}")
        if failure or recorder.follow_example:
            count = int(count) if sizes.follows_from_sizes(count) else count
        if not test & (step < count):
            break
        test, state = body(step, state)
        test, step = truth(test), step + 1
    return state


def _loop(
    recorder: "Recorder",
    first: int,
    count: Any,
    test: Any,
    state: list[Any],
    body: Body,
    lists: Sequence[Any],
    scopes: list[Any],
) -> list[Any]:
    """The body is traced for the state as it starts, and again with less known while it changes."""
    starts = [*state, *(each.copy() for each in lists)]
    form: Any = [*map(Same, state)]
    form += [{key: Same(x) for key, x in xs.items()} if isinstance(xs, dict) else [*map(Same, xs)] for xs in lists]
    written: list[Record] = []
    refused = len(recorder.refusals)
    for _ in range(_MOST_PASSES):
        _discard(scopes)
        del recorder.refusals[refused:]
        scopes.append(scope := recorder.scope.nested())
        with _inside(recorder, scope):
            g, step = recorder.builder("loop"), recorder.sizes.unknown()
            scope.numbers[expression(step)] = _argument(g, ir.TensorType(ir.DataType.INT64), [])
            _argument(g, ir.TensorType(ir.DataType.BOOL), [])
            before = build(g, form, None)
            for root in written:
                recorder.write(root, _argument(g, ir.TensorType(onnx_type(root.tensor.dtype)), root.tensor.shape))
        _link(recorder, before, starts)

        def run(before: list[Any] = before, step: Any = step) -> list[Any]:
            for each, items in zip(lists, before[len(state) :], strict=True):
                _refill(each, items)
            again, after = body(step + first, before[: len(state)])
            return [truth(again), *after]

        side = _trace(recorder, scope, expression(step + first < count), run, lists)
        again, *after = side.results
        if (weaker := join(recorder, form, after)) == form and set(side.written) == set(written):
            break
        form, written = weaker, side.written
    else:
        raise Decline("the kinds of its variables keep changing")
    with _inside(recorder, scope):
        values = [again, *leaves(g, form, after), *(root.tensor for root in written)]
        g.graph.outputs.extend([g.Identity(value) for value in values])
    if len(values) == 1:
        _discard(scopes)
        return state
    g = recorder.builder("loop")
    initial = [*leaves(g, form, starts), *(root.tensor for root in written)]
    finals = g.Loop(count - first, test, *initial, body=scope.graph, outputs=len(initial))
    return _finish(recorder, form, [finals] if len(initial) == 1 else finals, written, lists, [starts, after])


def _argument(g: Any, kind: Any, sizes: Sequence[Any]) -> Value:
    shape = ir.Shape([n if isinstance(n, int) else None for n in sizes])
    g.graph.inputs.append(value := Value(name=fresh_name("argument"), type=kind, shape=shape))
    return value


def _plain(result: Any) -> Any:
    """An FX graph returns a list that can't be changed."""
    return tuple(result) if isinstance(result, list) else result


def higher_order(recorder: "Recorder | None", name: str, *args: Any) -> Any:
    """The ops of an exported program that take functions. Without a recorder, they run on real tensors."""
    if name == "wrap_with_set_grad_enabled" or (name == "wrap_with_autocast" and not args[2]):
        function, *operands = args[1 if name == "wrap_with_set_grad_enabled" else 4 :]
        return function(*operands)
    if name == "cond":
        test, yes, no, operands = args
        if recorder is None:
            return (yes if test else no)(*operands)
        return branch(recorder, test, lambda: [_plain(yes(*operands))], lambda: [_plain(no(*operands))])[0]
    if name != "while_loop":
        raise Decline(f"higher_order.{name} is not supported")
    test, step, state, others = args

    def goes_on(state: Any) -> Any:
        result = test(*state, *others)
        return result[0] if isinstance(result, tuple | list) else result

    def body(_: Any, state: Any) -> tuple[Any, list[Any]]:
        return goes_on(state := tree_leaves(step(*state, *others))), state

    if recorder is not None:
        return tuple(loop(recorder, END, goes_on(state), list(state), body))
    while goes_on(state):
        state = step(*state, *others)
    return tuple(state)
