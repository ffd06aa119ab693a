"""A case is an expression in Paddle's API, and the inputs x, y, z, u and v that it takes."""

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

FORMATS = ("pir", "legacy")
# A letter in a shape is a dynamic size, with its values in the first and the second run.
SIZES = {"n": (2, 3), "m": (5, 9), "d": (5, 4), "h": (7, 10), "w": (8, 13), "H": (64, 96), "W": (96, 64), "k": (60, 90)}


@dataclass(frozen=True)
class Input:
    dtype: str
    dims: tuple
    low: float = -3
    high: float = 3
    values: tuple = ()  # One array for each run, or one for both.
    boxes: bool = False

    def shape(self, run):
        return [SIZES[size][run] if isinstance(size, str) else size for size in self.dims]

    def make(self, run, random):
        if self.values:
            return np.array(self.values[run % len(self.values)], self.dtype)
        array = random.uniform(self.low, self.high, self.shape(run))
        if self.boxes:
            array[..., 2:] = array[..., :2] + (self.high - self.low) * random.uniform(0.1, 0.6, array[..., 2:].shape)
        if self.dtype == "bool":
            return np.asarray(array > 0)
        return np.asarray(array if "float" in self.dtype else np.floor(array)).astype(self.dtype)


def tensor(dtype, *dims, **options):
    return Input(dtype, dims, **options)


def given(dtype, *values):
    """An input with these very values, the first in the first run and the last in the second."""
    shapes = zip(np.shape(values[0]), np.shape(values[-1]), strict=True)
    return Input(dtype, tuple(a if a == b else "m" for a, b in shapes), values=values)


f32, f64, i32, i64, flags = (partial(tensor, dtype) for dtype in ("float32", "float64", "int32", "int64", "bool"))


@dataclass(frozen=True)
class Case:
    """`code` is a function of the inputs. With `layer`, it builds a layer instead, which `paddle.jit.save` converts.

    `reference` stands in where Paddle has no CPU kernel. `static` declares the first run's sizes, and has no second.
    """

    code: str
    inputs: tuple
    formats: tuple = FORMATS
    layer: bool = False
    reference: str = ""
    static: bool = False
    tolerance: float = 1e-5

    def __str__(self):
        shapes = " ".join(f"{x.dtype}{list(x.values or x.dims)}".replace("'", "").replace(" ", "") for x in self.inputs)
        return f"{self.code} of {shapes}{' static' * self.static}"

    def fixed(self):
        return replace(self, static=True)


def both(code, *inputs, **options):
    return Case(code, inputs, **options)


pir, legacy = partial(both, formats=("pir",)), partial(both, formats=("legacy",))


def each(codes, *inputs, make=both, **options):
    """One case for each line. A line that ends in a comma goes on in the next."""
    return [make(code.strip(), *inputs, **options) for code in re.sub(r",\n +", ", ", codes).strip().splitlines()]
