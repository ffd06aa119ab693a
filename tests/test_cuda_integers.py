"""Symbolic integers against plain ints: whatever is simplified, or proved from ranges, must hold for any values."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from graphferry.backends.cuda.symbolic import integers
from graphferry.backends.cuda.symbolic.integers import Atom
from graphferry.backends.cuda.symbolic.sizes import Sizes

LOWS = {"a": 1, "b": 1, "zero": 0, "any": -math.inf}
SYMBOLS = {name: Atom("symbol", (name, f"from {low}"), low).expr for name, low in LOWS.items()}
OPERATORS = {"//": operator.floordiv, "%": operator.mod, "min": min, "max": max, "size": int}


def value_of(x, given):
    def of_atom(atom):
        if atom.op in ("symbol", "var"):
            return given[atom.args[0]]
        return OPERATORS[atom.op](*(value_of(arg, given) for arg in atom.args))

    return sum(c * math.prod(map(of_atom, monomial)) for monomial, c in integers.terms(x).items())


class World:
    """Builds each expression together with its plain values under many assignments."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.given = [
            {name: rng.choice([0, 0, 1, 2, 5, 16]) + max(low, -6) for name, low in LOWS.items()} for _ in range(24)
        ]
        self.pool = [(symbol, self.values(symbol)) for symbol in SYMBOLS.values()]

    def values(self, x):
        return np.array([value_of(x, given) for given in self.given], object)

    def size(self):
        a, b, n = SYMBOLS["a"], SYMBOLS["b"], self.rng.choice([1, 2, 3, 4, 6, 8, 12])
        return self.rng.choice(
            [n, n, n, a, b, a * n, a * b, *map(integers.as_size, (a + n, (a + 1) // 2, 2 * a + 2 * b))]
        )

    def variable(self, extent):
        name = f"i{len(self.given[0])}"
        for given in self.given:
            last = value_of(extent, given) - 1
            given[name] = self.rng.choice([0, last, self.rng.randint(0, last)])
        return integers.variable(name, extent), np.array([given[name] for given in self.given], object)

    def grow(self):
        rng = self.rng
        (x, xs), (y, ys) = rng.choice(self.pool[-3:]), rng.choice(self.pool)
        size, n = self.size(), rng.randint(-5, 9)
        sizes = self.values(size)
        i, indices = self.variable(size)
        options = [
            lambda: (i, indices),
            lambda: (x * size + i, xs * sizes + indices),
            lambda: (x + y, xs + ys),
            lambda: (x - y, xs - ys),
            lambda: (x * n, xs * n),
            lambda: (x + n, xs + n),
            lambda: (x * y, xs * ys) if len(integers.terms(x)) * len(integers.terms(y)) < 5 else (y, ys),
            *[lambda: (x // size, xs // sizes), lambda: (x % size, xs % sizes)] * 2,
            lambda: (x // (size + 1), xs // (sizes + 1)),
            lambda: (integers.ceil_div(x, size), -(-xs // sizes)),
            lambda: (integers.minimum(x, y), np.minimum(xs, ys)),
            lambda: (integers.maximum(x, n), np.maximum(xs, n)),
            lambda: (integers.opened(x), xs),
            lambda: (integers.offset([x // size, x % size, y], [size * n, n, 1]), xs * n + ys),
        ]
        self.pool.append(rng.choice(options)())
        return self.pool[-1]


@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 5000), marks=pytest.mark.slow)], ids=str)
def test_values_and_bounds(seeds):
    for seed in seeds:
        world = World(seed)
        for _ in range(14):
            x, want = world.grow()
            assert list(world.values(x)) == list(want), (seed, x)
            assert integers.lowest(x) <= min(want), (seed, x)
            if (top := integers.highest(x)) is not None:
                assert not integers.varying(top) and all(world.values(top) >= want), (seed, x)
            if integers.within(x, extent := world.size()):
                assert min(want) >= 0 and all(want < world.values(extent)), (seed, x)
            if not integers.varying(x):
                assert Sizes(world.given[0]).now(x) == want[0], (seed, x)


def test_reshaped_and_permuted_indices():
    for seed in range(200):
        world = World(seed)
        rng = world.rng
        factors = [world.size() for _ in range(4)]
        shape, (index, want) = [integers.product(factors)], zip(world.variable(integers.product(factors)), strict=True)
        for _ in range(3):
            flat, flats = integers.ravel(index, shape), 0
            for positions, size in zip(want, shape, strict=True):
                flats = flats * world.values(size) + positions
            assert list(world.values(flat)) == list(flats), seed
            rng.shuffle(factors)
            cuts = [0, *sorted(rng.choices(range(5), k=2)), 4]
            shape = [integers.product(factors[a:b]) for a, b in itertools.pairwise(cuts)]
            want = [flats // world.values(integers.product(shape[a + 1 :])) % world.values(shape[a]) for a in range(3)]
            axes = list(zip(integers.unravel(flat, shape), want, shape, strict=True))
            assert all(list(world.values(i)) == list(positions) for i, positions, _ in axes), seed
            index, want, shape = zip(*rng.sample(axes, 3), strict=True)


def test_a_round_trip_leaves_no_division():
    shape = (SYMBOLS["a"], 12, integers.as_size(SYMBOLS["b"] + 2), 64)
    flat = integers.variable("x", integers.product(shape))
    assert integers.ravel(integers.unravel(flat, shape), shape) == flat
