"""Symbolic sizes, and the conditions on them that a trace relies on."""

import contextlib
import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloatTrueDiv, IntTrueDiv, ToFloat

from graphferry.registry import Decline

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_MOST_TERMS = 12  # in a tensor's size; a longer expression gets a symbol of its own


class Asker(enum.Enum):
    """Who asks about a size decides whether the graph depends on the answer."""

    PROGRAM = "every answer counts"
    DECOMPOSITION = "its shortcuts for sizes 0 and 1 change nothing"
    KERNEL = "the node works at any size, so only a size that it took for another counts"


class MustBeOne(Exception):
    """Some dimensions were 1 in the example, and traced as 2, but the program treats those sizes differently."""

    def __init__(self, dimensions: set[tuple[str, int]]) -> None:
        self.dimensions = dimensions


def expression(x: Any) -> Any:
    return x.node.expr if isinstance(x, SYMBOLIC) else sympy.sympify(x)


def plain(x: Any) -> Any:
    """A Python number in place of a symbolic one that has only one value."""
    if isinstance(x, SYMBOLIC) and not x.node.expr.free_symbols:
        return x.node.pytype(x.node.expr)
    return x


class Sizes(ShapeEnv):
    """Answers a question for the example's sizes, and keeps the answer as a condition for the graph to check.

    PyTorch is told of equalities alone, and only outside control flow, as it takes what it is told to hold everywhere.
    """

    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False, prefer_deferred_runtime_asserts_over_guards=True)
        self.settings: Any
        self._replacements_version_counter = 1  # At 0, PyTorch skips `replace`.
        self.asker = Asker.PROGRAM
        self.dimensions: dict[Any, tuple[str, int]] = {}  # symbol -> input's name and axis
        self.derived: dict[Any, Any] = {}  # symbol -> what it stands for, in earlier symbols
        self._shorter: dict[Any, Any] = {}  # expression -> a size that equals it
        self.example: dict[Any, Any] = {}
        self.traced: dict[Any, Any] = {}
        self.conditions: dict[Any, None] = {}
        self._path: list[Any] = []  # the tests of the branches that are being traced
        self._operands: set[Any] = set()
        self._facts: dict[Any, bool] = {}

    def dimension(self, name: str, axis: int, example: int, traced: int) -> Any:
        size = self._symbol(example, traced, least=1)
        self.dimensions[expression(size)] = name, axis
        return size

    def _symbol(self, example: int, traced: int, least: int) -> Any:
        source = ConstantSource(f"dimension{len(self.example)}")
        symbol = self.create_symbol(traced, source, DimDynamic.DYNAMIC, positive=None, do_not_specialize_zero_one=True)
        self.constrain_symbol_range(symbol, least, sympy.oo)
        self.example[symbol], self.traced[symbol] = sympy.Integer(example), sympy.Integer(traced)
        return self.create_symintnode(symbol, hint=traced)

    def replace(self, term: Any) -> Any:
        """PyTorch reads each operand through this. Floats are sealed, as sympy would reorder their arithmetic."""
        term = super().replace(term)
        if isinstance(term, sympy.Add | sympy.Mul) and not term.is_integer and term.has(ToFloat, IntTrueDiv):
            return FloatTrueDiv(term, 1.0)
        return term

    def shortened(self, size: Any) -> Any:
        """Each layer that pads to a multiple would otherwise double the length of a size's expression."""
        if isinstance(size, int) or (term := expression(size)).is_Atom:
            return size
        if term not in self._shorter:
            is_short = sum(1 for _ in sympy.preorder_traversal(term)) <= _MOST_TERMS
            if is_short or self._path:
                return size
            if not self.follows_from_sizes(term):  # It will be read from the tensor.
                return self._shorter.setdefault(term, self.unknown())
            example, traced = (int(term.xreplace(values)) for values in (self.example, self.traced))
            self._shorter[term] = self._symbol(example, traced, least=1 if self.bound_sympy(term).lower >= 1 else 0)
            self.derived[expression(self._shorter[term])] = term
        return self._shorter[term]

    def dimensions_of(self, term: Any) -> set[Any]:
        """The symbols of the inputs' sizes that it is computed from."""
        found = set(term.free_symbols)
        for symbol in reversed(self.derived):
            found |= self.derived[symbol].free_symbols if symbol in found else set()
        return found & self.dimensions.keys()

    def unknown(self, least: int | None = 0) -> Any:
        """An integer that depends on data, or on the path taken."""
        size = self.create_unbacked_symint()
        if least is not None:
            self.constrain_symbol_range(size.node.expr, least, sympy.oo)
        return size

    def follows_from_sizes(self, x: Any) -> bool:
        return expression(x).free_symbols <= self.example.keys()

    @property
    def is_in_branch(self) -> bool:
        return bool(self._path)

    def traced_value(self, size: Any) -> int | None:
        if isinstance(size, int):
            return size
        return int(expression(size).xreplace(self.traced)) if self.follows_from_sizes(size) else None

    def settled(self, test: Any) -> bool | None:
        """The test's result, if it is the same whenever this point is reached."""
        if isinstance(test, bool):
            return test
        test = expression(test)
        if test in self._facts:
            return self._facts[test]
        if (answer := self._maybe_evaluate_static(test) if test.free_symbols else test) is None:
            return None
        if self.asker is Asker.PROGRAM:  # PyTorch is told that no input is empty, which a program may test for.
            for symbol in test.free_symbols & self.dimensions.keys():
                with contextlib.suppress(ZeroDivisionError, TypeError):
                    if test.xreplace(self.traced | {symbol: sympy.Integer(0)}) == sympy.Not(answer):
                        return None
        return bool(answer)

    def is_one(self, size: Any) -> bool:
        """Whether the size is 1, where a rank depends on that. One that depends on data is taken not to be."""
        if not self.follows_from_sizes(size):
            return False
        self._insist(sympy.Eq(expression(size), 1), same_as_traced=True)
        with self.asked_by(Asker.PROGRAM):
            return bool(size == 1)

    def _insist(self, test: Any, same_as_traced: bool = False) -> None:
        if test.xreplace(self.example) != (test.xreplace(self.traced) if same_as_traced else sympy.true):
            symbols = self.dimensions_of(test)
            raise MustBeOne({self.dimensions[s] for s in symbols if self.example[s] != self.traced[s]})

    @contextlib.contextmanager
    def asked_by(self, asker: Asker, operands: Sequence[torch.Tensor] = ()) -> Iterator[None]:
        before = self.asker, self._operands
        self.asker, self._operands = asker, {sympy.S.One, *(expression(size) for x in operands for size in x.shape)}
        try:
            yield
        finally:
            self.asker, self._operands = before

    def least(self, a: Any, b: Any) -> Any:
        return a if self.settled(a <= b) else b if self.settled(b <= a) else torch.sym_min(a, b)

    def most(self, a: Any, b: Any) -> Any:
        return a if self.settled(a >= b) else b if self.settled(b >= a) else torch.sym_max(a, b)

    @contextlib.contextmanager
    def assuming(self, test: Any) -> Iterator[None]:
        facts = dict(self._facts)
        self._path.append(test)
        self._believe(test)
        try:
            yield
        finally:
            self._path.pop()
            self._facts = facts

    def _believe(self, fact: Any) -> None:
        self._facts[fact], self._facts[sympy.Not(fact)] = True, False

    def _keep(self, fact: Any) -> None:
        path = [test for test in self._path if test.free_symbols <= self.example.keys()]
        self.conditions[sympy.Or(fact, *map(sympy.Not, path))] = None
        self._believe(fact)

    def rule_out(self, test: Any) -> None:
        """Makes it a condition of the graph that the test fails."""
        if not self.follows_from_sizes(test):
            raise Decline("it reads a tensor that, at some sizes, was changed in place through a reshape or contiguous")
        self._keep(sympy.Not(test))

    def evaluate_expr(self, asked: Any, *args: Any, **kwargs: Any) -> Any:
        if asked in self._facts:
            return sympy.sympify(self._facts[asked])
        with self.suppress_guards():
            answer = super().evaluate_expr(asked, *args, **kwargs)
        if not asked.free_symbols or not asked.free_symbols <= self.example.keys():
            return answer
        fact = asked if answer is sympy.true else sympy.Not(asked) if answer is sympy.false else sympy.Eq(asked, answer)
        if (answer.is_Number or self._counts(fact)) and self.settled(fact) is None:
            self._keep(fact)
            if isinstance(fact, sympy.Eq) and not self._path:
                self._teach(fact)
        return answer

    def _teach(self, fact: Any) -> None:
        # The setting that sends each torch._check here also keeps a size from being replaced by its value.
        settings = self.settings
        self.settings = dataclasses.replace(settings, prefer_deferred_runtime_asserts_over_guards=False)
        try:
            if isinstance(fact, sympy.Eq):
                self._maybe_guard_rel(fact)
        finally:
            self.settings = settings
        super().guard_or_defer_runtime_assert(fact, "")
        if isinstance(fact, sympy.Eq) and self.follows_from_sizes(fact):
            sides = sorted(map(self.replace, fact.args), key=lambda side: side.is_Integer)
            if sides[1].is_Integer and not sides[0].is_Atom:  # PyTorch remembers only what it can solve.
                self._shorter[sides[0]] = int(sides[1])
                self._keep(fact)

    def _counts(self, fact: Any) -> bool:
        if self.asker is Asker.KERNEL:  # The rest is about strides.
            return isinstance(fact, sympy.Eq) and all(side in self._operands for side in fact.args)
        if self.asker is Asker.PROGRAM:
            return True
        if isinstance(fact, sympy.And):
            return any(map(self._counts, fact.args))
        if not isinstance(fact, sympy.Ne | sympy.Gt | sympy.Ge | sympy.Lt | sympy.Le):
            return True
        limits = fact.args if isinstance(fact, sympy.Ne) else [fact.lts]
        return not any(limit.is_Number and limit <= 1 for limit in limits)

    def guard_or_defer_runtime_assert(self, fact: Any, *args: Any, **kwargs: Any) -> bool:
        """`torch._check` ends here. Where the fact is false, PyTorch raises, so there is no answer to match."""
        if (known := self.settled(fact)) is not None:
            return known
        on_sizes = fact.free_symbols <= self.example.keys()
        if on_sizes and not self._path and not fact.xreplace(self.traced):
            return False
        if on_sizes and self.asker is Asker.PROGRAM and all(map(self.follows_from_sizes, self._path)):
            self._keep(fact)
        if self._path:
            self._believe(fact)
        elif isinstance(fact, sympy.Eq) or not on_sizes:
            self._teach(fact)
        return True

    def final_conditions(self) -> list[Any]:
        """All that the inputs' sizes must satisfy, but for being fixed. Raises MustBeOne if the example doesn't."""
        equalities = [sympy.Eq(s, self.replace(s), evaluate=False) for s in self.example if self.replace(s) != s]
        for condition in (*equalities, *self.conditions):
            if condition.free_symbols <= self.example.keys():
                self._insist(condition)
        kept = [e for e in equalities if (e.rhs.free_symbols or e.lhs in self.derived) and self.follows_from_sizes(e)]
        return kept + [c for c in dict.fromkeys(map(self.replace, self.conditions)) if c.free_symbols]
