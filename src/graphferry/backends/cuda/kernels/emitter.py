"""Turns scalar and integer expressions into the lines of one Triton kernel.

A kernel is a list of sections, and each line goes to the first one in which its operands exist. So index arithmetic
and loads of weights land ahead of the wait for the previous kernel, and invariants ahead of loops, by themselves.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.functions import FUNCTIONS, REDUCTIONS, identity, register_type, storage_type
from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Atom, Int
from graphferry.backends.cuda.symbolic.scalars import BOOL, FLOAT16, FLOAT32, INT32, Scalar, below, const, masked
from graphferry.backends.cuda.symbolic.tensors import Buffer

EARLY, READY = 0, 1  # the sections before and after the wait
FAULT = Buffer("fault", INT32, (1,), (1,))
SCRATCH = Buffer("scratch", FLOAT32, (1,), (1,))
COUNTERS = Buffer("counters", INT32, (1,), (1,))
Masks = tuple[Scalar, ...]


@dataclass(frozen=True)
class Code:
    """A name or literal, the section from which it exists, and the template's variables that it depends on."""

    text: str
    section: int = EARLY
    variables: frozenset[str] = frozenset()

    def __format__(self, _: str) -> str:
        return self.text


class Emitter:
    def __init__(self, wide: bool, dependent_launch: bool) -> None:
        self.index_type = "tl.int64" if wide else "tl.int32"
        self.sections: list[list[str]] = [[], ["gdc_wait()", "gdc_launch_dependents()"] if dependent_launch else []]
        self._bulky: tuple[int, frozenset[str]] = (EARLY, frozenset())
        self.pointers: dict[Buffer, Code] = {}
        self.sizes: dict[Int, Code] = {}
        self.forwarded: dict[Buffer, Scalar] = {}  # what this kernel itself stores to a buffer
        self.row: Scalar | None = None  # which columns of the tile an `across` covers
        self.preamble = ""  # functions that the kernel calls
        self.scratch: Int = 0  # bytes, like the counters
        self.counters: Int = 0
        self._names: dict[str, Code] = {}
        self._valid: dict[str, Code] = {}
        self._lines: dict[tuple[str, frozenset[str]], Code] = {}
        self._values: dict[Any, Code] = {}
        self._headers: dict[int, str] = {}  # the sections that start a loop
        self._depths: dict[int, int] = {0: 1}  # the sections at which the indentation changes

    def source(self) -> str:
        arguments = ", ".join(code.text for code in [*self.pointers.values(), *self.sizes.values()])
        lines = [f"def kernel({arguments}):"]
        depth = 0
        for number, section in enumerate(self.sections):
            lines += ["    " * depth + self._headers[number]] if number in self._headers else []
            depth = self._depths.get(number, depth)
            lines += ["    " * depth + line for line in section]
        return self.preamble + "\n".join(lines) + "\n"

    def line(self, text: str) -> None:
        """A statement at the end of the kernel so far."""
        self.sections[-1].append(text)

    def let(self, pattern: str, *operands: Code, earliest: int = EARLY) -> Code:
        # Lanes of different names may be one range, so equal texts can still need different masks.
        key = text, variables = pattern.format(*operands), frozenset().union(*(x.variables for x in operands))
        if key not in self._lines:
            held_back = self._bulky[0] if self._bulky[1] <= variables else EARLY
            section = max(earliest, held_back, *(operand.section for operand in operands))
            self._lines[key] = Code(f"v{len(self._lines)}", section, variables)
            self.sections[section].append(f"{self._lines[key]} = {text}")
        return self._lines[key]

    def hold_back(self, *variables: str) -> None:
        """From here on, what spans all these variables stays in place: any earlier, it would fill the registers."""
        self._bulky = (len(self.sections) - 1, frozenset(variables))

    def named(self, name: str, dtype: np.dtype[Any], *variables: str, text: str = "") -> Scalar:
        """A value that the template has just computed, as `text` or under its own name, for use in expressions."""
        if name in self._names:
            self._values.clear()
        self._names[name] = Code(text or name, len(self.sections) - 1, frozenset(variables))
        return Scalar("named", dtype, name)

    def block(self, *extents: Int) -> tuple[Int, ...]:
        """This block's position in a grid of the given extents."""
        self._names["block"] = self.let(f"tl.program_id(0).to({self.index_type})")
        return integers.unravel(integers.variable("block", integers.product(extents)), extents)

    def lanes(
        self, name: str, tile: int, shape: str, number: Int = 0, extent: "Int | None" = None, piece: range | None = None
    ) -> Int:
        """The indices of tile `number` along an axis, or a piece of them. Accesses are masked past `extent`."""
        piece, extent = piece or range(tile), tile if extent is None else extent
        code = self.let(f"tl.arange(0, {len(piece)}).to({self.index_type}){shape}")
        if (start := number * tile + piece.start) != 0:
            code = self.let("{0} + {1}", self.integer(start), code)
        self._names[name] = Code(code.text, code.section, frozenset([name]))
        if any(coefficient % tile for coefficient in integers.terms(extent).values()):
            self._valid[name] = self.let("{0} < {1}", self._names[name], self.integer(extent))
        return integers.variable(name, extent)

    @contextmanager
    def loop(self, name: str, count: Int, shared: bool = False) -> Iterator[Int]:
        """Counts from 0. If `shared`, the blocks take the steps in turn."""
        if count == 1:
            yield 0
            return
        end, depth = self.integer(count), self._depths[max(self._depths)]
        steps = f"tl.range(tl.program_id(0), {end}, tl.num_programs(0), flatten=True)" if shared else f"range({end})"
        self._headers[len(self.sections)], self._depths[len(self.sections)] = f"for {name}_ in {steps}:", depth + 1
        self.sections.append([f"{name} = tl.cast({name}_, {self.index_type})"])
        self.named(name, INT32)
        yield integers.variable(name, count)
        self._depths[len(self.sections)] = depth
        self.sections.append([])

    def prefetch(self, weights: Buffer, blocks: int) -> None:
        """Starts a later kernel's weights on their way to L2. Sizes are arguments, so like layers stay one kernel."""
        total = weights.size * weights.dtype.itemsize // 16 * 16
        share = integers.ceil_div(total, blocks * 1024) * 1024
        sizes = [self.sizes.setdefault(size, Code(f"n{len(self.sizes)}")) for size in (total, share)]
        self.sections[EARLY].insert(0, f"prefetch({self.pointer(weights)}, {sizes[0]}, {sizes[1]})")

    def pointer(self, buffer: Buffer) -> Code:
        return self.pointers.setdefault(buffer, Code(f"p{len(self.pointers)}"))

    def integer(self, value: Int, masks: Masks = ()) -> Code:
        parts = self._terms(value, masks) or [Code("0")]
        total = parts[0]
        for part in parts[1:]:
            total = self.let("{0} + {1}", total, part)
        return total

    def _terms(self, value: Int, masks: Masks) -> list[Code]:
        """The terms, in the order that lets most partial sums be shared and hoisted."""
        parts = []
        for monomial, coefficient in integers.terms(value).items():
            factors = [self._atom(atom, masks) for atom in monomial if atom.varying]
            if uniform := tuple(atom for atom in monomial if not atom.varying):
                size = integers.from_terms({uniform: 1})
                factors.append(self.sizes.setdefault(size, Code(f"n{len(self.sizes)}")))
            if coefficient != 1 or not factors:
                factors.append(Code(str(coefficient)))
            pattern = " * ".join(f"{{{n}}}" for n in range(len(factors)))
            parts.append((not monomial, self.let(pattern, *factors) if len(factors) > 1 else factors[0]))
        return [code for _, code in sorted(parts, key=lambda p: (p[0], p[1].section, sorted(p[1].variables)))]

    def _atom(self, atom: Atom, masks: Masks) -> Code:
        if atom.op == "var":
            return self._names[atom.args[0]]
        if atom.op == "value":
            return self.let(f"{{0}}.to({self.index_type})", self.value(atom.args[0], masks))
        a, b = (self.integer(arg, masks) for arg in atom.args)
        if atom.op in ("min", "max"):
            return self.let(f"tl.{atom.op}imum({{0}}, {{1}})", a, b)
        if integers.lowest(atom.args[0]) >= 0:  # Unsigned division takes half the instructions.
            unsigned = self.index_type.replace("int", "uint")
            divisor = "{1}" if isinstance(atom.args[1], int) else f"{{1}}.to({unsigned})"
            return self.let(f"(tl.cast({{0}}, {unsigned}) {atom.op} {divisor}).to({self.index_type})", a, b)
        # Triton's division truncates.
        quotient = self.let("({0} - tl.where({0} < 0, {1} - 1, 0)) // {1}", a, b)
        return quotient if atom.op == "//" else self.let("{0} - {1} * {2}", a, quotient, b)

    def _all(self, conditions: Sequence[Code]) -> Code | None:
        ordered = sorted(dict.fromkeys(conditions), key=lambda code: (code.section, sorted(code.variables)))
        total = None
        for code in ordered:
            total = code if total is None else self.let("{0} & {1}", total, code)
        return total

    def _mask(self, masks: Masks, variables: Iterable[str]) -> Code | None:
        conditions = [self.value(condition, masks[:n]) for n, condition in enumerate(masks)]
        used = frozenset(variables).union(*(code.variables for code in conditions))
        return self._all([*(self._valid[name] for name in sorted(used) if name in self._valid), *conditions])

    def address(self, buffer: Buffer, offset: Int, masks: Masks, *spread: str) -> tuple[Code, Code | None]:
        """A pointer and its mask. The pointer is spread over the mask's variables and the given ones."""
        constant = integers.terms(offset).get((), 0)
        moving = self.integer(offset - constant, masks)
        mask = self._mask(masks, moving.variables.union(spread))
        for name in sorted((mask.variables if mask else frozenset()).union(spread) - moving.variables):
            moving = self.let("{0} + 0 * {1}", moving, self._names[name])
        pointer = self.let("{0} + {1}", self.pointer(buffer), moving)
        return self.let(f"{{0}} + {constant}", pointer) if constant else pointer, mask

    def _load(self, load: Scalar, masks: Masks, fill: Scalar) -> Code:
        buffer, offset = load.args
        pointer, mask = self.address(buffer, offset, masks)
        earliest = EARLY if buffer.kind == "constant" else READY
        if mask is None:
            return self.let("tl.load({0})", pointer, earliest=earliest)
        return self.let(f"tl.load({{0}}, {{1}}, {_literal(fill)})", pointer, mask, earliest=earliest)

    def stored(self, scalar: Scalar, dtype: np.dtype[Any], masks: Masks = ()) -> Code:
        """The value in the type that memory and tensor cores hold it in."""
        plain, conditions, fill = scalar.args if scalar.op == "masked" else (scalar, (), const(0, dtype))
        if self._is_load(plain) and plain.dtype == dtype and fill.op == "const":
            return self._load(plain, masks + conditions, fill)
        return self.let(f"{{0}}.to({storage_type(dtype)})", self.value(scalar, masks))

    def _is_load(self, scalar: Scalar) -> bool:
        return scalar.op == "load" and scalar.args[0] not in self.forwarded

    def store(self, buffer: Buffer, offset: Int, value: Scalar, masks: Masks = ()) -> str:
        code = self.stored(value, buffer.dtype, masks)
        pointer, mask = self.address(buffer, offset, masks, *code.variables)
        if value.op == "highest":
            return f"tl.atomic_max({pointer}, {code}, {mask or None}, 'relaxed')"
        return f"tl.store({pointer}, {code}, {mask or None})"

    def value(self, scalar: Scalar, masks: Masks = ()) -> Code:
        """The value in its register type. Its loads are made only where all `masks` hold."""
        if (scalar, masks) not in self._values:
            self._values[scalar, masks] = self._compute(scalar, masks)
        return self._values[scalar, masks]

    def _compute(self, scalar: Scalar, masks: Masks) -> Code:
        op, dtype, args = scalar.op, scalar.dtype, scalar.args
        if self._is_load(scalar) or (op == "masked" and self._is_load(args[0]) and args[2].op == "const"):
            raw = self.stored(scalar, args[0].dtype if op == "masked" else dtype, masks)
            widen = "{0} != 0" if dtype == BOOL else "{0}.to(tl.float32)"
            return self.let(widen, raw, earliest=READY) if dtype in (BOOL, FLOAT16) else raw
        match op:
            case "load":
                return self.value(self.forwarded[args[0]])
            case "named":
                return self._names[args[0]]
            case "const":
                return self.let(f"tl.full([], {_literal(scalar)}, {register_type(dtype)})")
            case "index":
                return self.let(f"tl.cast({{0}}, {register_type(dtype)})", self.integer(args[0], masks))
            case "below":
                # Triton keeps loads wide only under masks of the forms `index < size` and `index >= size`.
                if args[0] == -1:
                    return self.let("{0} >= 0", self.integer(args[1], masks))
                return self.let("{0} < {1}", self.integer(args[0], masks), self.integer(args[1], masks))
            case "masked":
                inner = masks + args[1]
                condition = self._all([self.value(c, inner[: len(masks) + n]) for n, c in enumerate(args[1])])
                assert condition is not None
                return self.let(FUNCTIONS["where"], condition, self.value(args[0], inner), self.value(args[2], masks))
            case "checked":
                return self._checked(self.value(args[0], masks), self.integer(args[1]), masks)
            case "across":
                assert self.row is not None
                covered = Scalar("where", dtype, self.row, args[1], identity(args[0], dtype))
                return self.let(REDUCTIONS[args[0]], self.value(covered))
            case "cast":
                rounding = ".to(tl.float16)" if dtype == FLOAT16 else ""
                pattern = "{0} != 0" if dtype == BOOL else f"{{0}}{rounding}.to({register_type(dtype)})"
                return self.let(pattern, self.value(args[0], masks))
        variants = (f"{op}.{args[-1].dtype.name}", f"{op}.{args[-1].dtype.kind}", op)
        pattern = next(FUNCTIONS[name] for name in variants if name in FUNCTIONS)
        return self.let(pattern, *(self.value(arg, masks) for arg in args))

    def _checked(self, position: Code, extent: Code, masks: Masks) -> Code:
        """An index from the data: negative ones count from the end; one out of range raises the fault flag."""
        stray = self.let("({0} < -{1}) | ({0} >= {1})", position, extent)
        flag, active = self.address(FAULT, 0, masks, *position.variables)
        raised = self.let("{0} & {1}", stray, active) if active else stray
        self.sections[max(READY, flag.section, raised.section)].append(f"tl.store({flag}, 1, {raised})")
        return self.let("tl.where({0}, 0, tl.where({1} < 0, {1} + {2}, {1}))", stray, position, extent)

    def tile(self, scalar: Scalar, dtype: np.dtype[Any], shape: tuple[int, int], *limits: tuple[Int, Int]) -> Code:
        """A whole tile for the tensor cores, with zeros wherever an index reaches its limit."""
        code = self.stored(masked(scalar, [below(*limit) for limit in limits]), dtype)
        return (
            self.let(f"tl.broadcast_to({{0}}, {shape})", code)
            if code.variables
            else self.let(f"tl.zeros({shape}, {storage_type(dtype)}) + {{0}}", code)
        )


def _literal(scalar: Scalar) -> str:
    number = scalar.number
    return f'float("{number}")' if isinstance(number, float) and not math.isfinite(number) else repr(number)
