"""Tests that a row's outputs don't depend on the other rows of its batch, nor on its place among them."""

from collections.abc import Iterator

import numpy as np

from graphferry.accuracy import OP_TOLERANCES, TOLERANCES, compare
from graphferry.engine import Engine
from graphferry.errors import Error, InputError
from graphferry.examples import Arrays
from graphferry.serving.batching import rows, run_together

_MOST_ROWS = 4


def check_rows(engine: Engine, example: Arrays, max_batch: int) -> None:
    """Raises InputError unless batching leaves the example's outputs as they are. It also warms a full batch up."""
    try:
        _check(engine, example, max_batch)
    except Error as error:
        raise InputError(f"this model's rows can't be batched: {error}") from error


def _check(engine: Engine, example: Arrays, max_batch: int) -> None:
    if fixed := [spec.name for spec in engine.inputs if spec.shape and isinstance(spec.shape[0], int)]:
        raise InputError(f"the first axis of input {fixed[0]!r} has a fixed size")
    if not rows(example):
        raise InputError("its inputs don't share a first axis")
    first, own = ({name: x[:count] for name, x in example.items()} for count in (1, _MOST_ROWS))
    _same(run_together(engine.run, [first] * max_batch), engine.run(first), TOLERANCES[engine.precision])
    among_copies = run_together(engine.run, [own] * 3)
    _same(among_copies, engine.run(own), TOLERANCES[engine.precision])

    tried = False
    for variants in zip(*map(_variants, own.values()), strict=True):
        mates = dict(zip(own, variants, strict=True))
        try:
            engine.run(mates)
        except Error:
            continue  # The model refuses such a request, and then a batch that holds it is taken apart.
        before, _, after = run_together(engine.run, [own, mates, own])
        # The same kernels ran on the same sizes, so even in fp16 there is no rounding to allow for.
        _same([before], among_copies[0], OP_TOLERANCES["fp32"])
        _same([after], among_copies[2], OP_TOLERANCES["fp32"])
        tried = True
    if not tried:
        raise InputError("it runs on no variation of the example, so its rows can't be shown to be independent")


def _variants(x: np.ndarray) -> Iterator[np.ndarray]:
    """Five other requests' values: similar, blank, and extreme, to move any statistic that is taken over the batch."""
    random = np.random.default_rng(0)
    values: list[object]
    if x.dtype.kind == "f":
        peak = 100 * (1 + float(np.abs(x).max(initial=0)))
        values = [x * random.uniform(0.5, 1.5, x.shape), 0, peak * random.random(x.shape), -peak, np.nan]
    elif x.dtype.kind == "O":
        values = [random.permuted(x), "", "a", "0", x + x]
    else:  # Ids, lengths and masks stay in a range that the model is known to take.
        top = max(int(x.max(initial=0)), 1)
        values = [random.integers(0, top, x.shape, np.uint64, endpoint=True), 0, top, 1, random.permuted(x)]
    for value in values:
        with np.errstate(over="ignore"):
            variant = np.full(x.shape, value, x.dtype)
        yield variant


def _same(results: list[Arrays], wanted: Arrays, tolerance: float) -> None:
    for outputs in results:
        for name, want in wanted.items():
            result = compare(outputs[name], want, tolerance)
            if result.status == "failed":
                raise InputError(f"output {name!r} depends on the other rows of its batch ({result.reason})")
            if not result:
                raise InputError(f"output {name!r} shows nothing, as {result.reason}; give typical inputs (--input)")
