"""Resizing along one axis by gathering, for the grids that a Resize op can't express."""

from collections.abc import Sequence
from functools import reduce

from onnx_ir import Value

from graphferry.graph.shorthand import Shorthand, T, dtype_of, rank


def sample(g: Shorthand, x: Value, axis: int, places: Value, method: str, start: Value | None = None) -> Value:
    """`x` at float `places`, with the edges repeated. The taps count from `start`, by default the places' floor."""
    last = g.add(g.scalar(g.size(x, axis), T.INT64), -1)
    cubic = method.endswith("cubic")
    if not cubic:
        places = g.Max(places, g.like(places, 0))
    below = g.Floor(places)
    first_tap = g.cast(below if start is None else start, T.INT64)

    def tap(offset: int) -> Value:
        return g.Gather(x, g.Clip(g.add(first_tap, offset), 0, last), axis=axis)

    if method == "nearest":
        return tap(0)
    t = g.unsqueeze(g.cast(g.Sub(places, below), dtype_of(x)), *range(1, rank(x) - axis))
    # Each tap's weight is a polynomial in t. The cubic is Keys' with a = -0.75.
    weights: dict[int, Sequence[float]] = {0: (-1, 1), 1: (1, 0)}
    if cubic:
        weights = {-1: (-0.75, 1.5, -0.75, 0), 0: (1.25, -2.25, 0, 1), 1: (-1.25, 1.5, 0.75, 0), 2: (0.75, -0.75, 0, 0)}
    terms = (
        g.Mul(tap(offset), reduce(lambda total, c: g.add(g.Mul(total, t), c), rest, g.like(t, first)))
        for offset, (first, *rest) in weights.items()
    )
    return reduce(g.Add, terms)
