"""Tilings for other sizes than those at hand: which are likely, and the sizes on which the tuner tries them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target
from graphferry.backends.cuda.runtime.arrays import to_host
from graphferry.backends.cuda.runtime.plan import Plan, size_symbol, steps_of
from graphferry.backends.cuda.symbolic.integers import Int, lowest

Tilings = dict[float, Config]  # by the most work that each is for, as a multiple of the work at hand

SEEDS = (1 / 16, 1 / 4, 1 / 2, 2, 3, 5, 8, 12, 20, 32, 128)  # multiples whose likeliest tilings compete
LADDER = [2 ** (step / 4) for step in range(-16, 29) if step]
MOST_TILINGS = 5
LEAST_GAIN = 0.6  # Each is a compile, and must save this much, summed in logarithms over the ladder.
DOUBLINGS, HALVINGS = 8, 5
MOST_TRIAL_BYTES = 256 << 20


def _scaled(now: Now, scale: float) -> Now:
    def size_then(size: Int) -> int:
        return size if isinstance(size, int) else math.ceil(now(size) * scale)

    return size_then


def by_estimate(kernel: Kernel, now: Now, target: Target) -> tuple[list[Config], Tilings]:
    """Candidates for other sizes, the likeliest first, and the few of them that serve until they are timed."""
    if isinstance(work := kernel.extent(), int):
        return [], {}
    least = lowest(work) / now(work)
    ladder = [scale for scale in LADDER if scale >= least]
    seeds = [kernel.configs(_scaled(now, scale), target) for scale in (1, *SEEDS) if scale >= least]
    own, always = seeds[0][0], next(config for config in seeds[0] if lowest(kernel.room(config)) >= 0)
    pool = list(dict.fromkeys([always, *(config for rank in range(4) for x in seeds for config in x[rank : rank + 1])]))
    rows = np.log([kernel.estimates(pool, _scaled(now, scale), target) for scale in ladder]).T
    costs = dict(zip(pool, rows, strict=True))

    chosen = list(dict.fromkeys([always, own]))
    worth = chosen.copy()
    # Each next is the one that most improves on those before, so the gains only fall.
    while (gains := (np.min([costs[config] for config in chosen], axis=0) - rows).clip(0).sum(axis=1)).any():
        chosen.append(pool[gains.argmax()])
        if gains.max() >= LEAST_GAIN and len(worth) < MOST_TILINGS:
            worth.append(chosen[-1])
    best = np.argmin([costs[config] for config in worth], axis=0)
    return list(dict.fromkeys(chosen + pool)), {0: always, **{x: worth[n] for x, n in zip(ladder, best, strict=True)}}


def likely(kernel: Kernel, configs: list[Config], now: Now, scale: float, target: Target) -> list[Config]:
    """Those that are worth timing at a multiple of the sizes at hand."""
    costs = kernel.estimates(configs, _scaled(now, scale), target)
    return [config for config, cost in zip(configs, costs, strict=True) if cost <= 1.6 * min(costs)]


def merged(kernel: Kernel, estimated: Tilings, timed: Tilings, now: Now, target: Target) -> Tilings:
    """Timings hold up to four times beyond their range.

    Between two of them, the estimate tells where the lower's winner falls behind, as by needing another wave of blocks.
    """
    if not timed:
        return estimated
    timed = timed | {1: estimated[1]}
    for (low, before), (high, after) in itertools.pairwise(sorted(timed.items())):
        if before != after:
            scales = np.linspace(low, high, 5).tolist()
            costs = (kernel.estimates([before, after], _scaled(now, scale), target) for scale in scales)
            odds = [first / second for first, second in costs]
            for scale, each in zip(scales[1:-1], odds[1:-1], strict=True):
                timed[scale] = before if abs(each - odds[0]) < abs(each - odds[-1]) else after
    least, most = min(timed), max(timed)
    beyond = {scale: config for scale, config in estimated.items() if not least / 4 < scale <= most * 4}
    return beyond | timed | {most * 4: timed[most]}


def ends_of_runs(tilings: Tilings) -> list[tuple[float, Config]]:
    runs = itertools.groupby(sorted(tilings.items()), key=lambda item: item[1])
    return [list(run)[-1] for _, run in runs]


def _resized(symbols: dict[str, Any], names: list[str], by: float) -> dict[str, Any]:
    return symbols | {name: math.ceil(symbols[name] * by) for name in names}


def trials(
    plan: Plan, symbols: dict[str, Any], inputs: Sequence[Any], factor: float
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Sizes that the plan serves, with inputs. The dynamic axes take turns to change by the factor, in steps."""
    free = {step[1] for step in plan.steps if step[0] == "symbol" and "positive" in step}
    axes: dict[tuple[int, int], list[str]] = {}  # Those of the same place and size change together.
    for position, array in enumerate(inputs):
        for axis, size in enumerate(array.shape):
            if (name := size_symbol(position, axis)) in free:
                axes.setdefault((axis, size), []).append(name)
    if not axes or any(steps_of(array) is not None for array in inputs):
        return
    arrays, turns = [to_host(array, None) for array in inputs], [axes[key] for key in sorted(axes, reverse=True)]

    def served(names: list[str], by: float) -> list[Any] | None:
        """The plan's sizes after that change, if it is one and is within bounds."""
        changed = _resized(symbols, names, by)
        if changed == symbols or (sizes := plan.sizes(changed)) is None:
            return None
        ends = sum(sizes[slot.size] for slot in plan.memory if slot.kind in ("input", "output"))
        return sizes if by < 1 or ends + max(plan.arrange(sizes)[1]) <= MOST_TRIAL_BYTES else None

    for _ in range(DOUBLINGS if factor > 1 else HALVINGS):
        if (names := next((names for names in turns if served(names, factor)), None)) is None:
            return
        steps = {math.ceil(symbols[names[0]] * by): by for by in np.linspace(1, factor, 5)[1:]}
        for by in steps.values():
            if sizes := served(names, by):
                each = _resized(symbols, names, by)
                shapes = [[each[size_symbol(n, axis)] for axis in range(x.ndim)] for n, x in enumerate(arrays)]
                yield sizes, list(map(np.resize, arrays, shapes))
        symbols = _resized(symbols, names, factor)
        turns.append(turns.pop(turns.index(names)))
