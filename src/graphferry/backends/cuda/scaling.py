"""Tilings for other sizes than those at hand: which are likely, and the sizes on which the tuner tries them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target
from graphferry.backends.cuda.runtime.arrays import to_host
from graphferry.backends.cuda.runtime.plan import Plan, steps_of
from graphferry.backends.cuda.symbolic.integers import Int, lowest

Tilings = dict[float, Config]  # by the most work that each is for, as a multiple of the work at hand

LADDER = (1 / 16, 1 / 4, 1 / 2, 1.5, 2, 3, 4, 6, 8, 12, 16, 32, 128)
MOST_TILINGS = 6
LEAST_GAIN = 0.2  # Each is a compile, and must save this much, summed in logarithms over the ladder.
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
    ladder = [scale for scale in LADDER if scale * now(work) >= lowest(work)]
    seeds = [kernel.configs(_scaled(now, scale), target) for scale in ladder]
    always = next(config for config in seeds[0] if lowest(kernel.room(config)) >= 0)
    pool = list(dict.fromkeys([always, *(found[rank] for rank in range(5) for found in seeds if rank < len(found))]))
    own = kernel.configs(now, target)[0]  # It is compiled for the tuner anyway.
    by_scale = (kernel.estimates([*pool, own], _scaled(now, scale), target) for scale in ladder)
    costs = dict(zip([*pool, own], zip(*by_scale, strict=True), strict=True))

    def total(chosen: list[Config]) -> float:
        return sum(math.log(min(each)) for each in zip(*map(costs.__getitem__, chosen), strict=True))

    chosen = [always, own]
    while len(chosen) < MOST_TILINGS:
        more = min(([*chosen, config] for config in pool), key=total)
        if total(chosen) - total(more) < LEAST_GAIN:
            break
        chosen = more
    best = {scale: min(chosen, key=lambda config: costs[config][step]) for step, scale in enumerate(ladder)}
    return list(dict.fromkeys(chosen + pool)), {0: always, **best}


def likely(kernel: Kernel, configs: list[Config], now: Now, scale: float, target: Target) -> list[Config]:
    """Those that are worth timing at a multiple of the sizes at hand."""
    costs = kernel.estimates(configs, _scaled(now, scale), target)
    return [config for config, cost in zip(configs, costs, strict=True) if cost <= 1.6 * min(costs)]


def merged(estimated: Tilings, timed: Tilings) -> Tilings:
    """Timings hold up to four times beyond their range."""
    timed = timed | {1: estimated[1]}
    if len(timed) == 1:
        return estimated
    least, most = min(timed), max(timed)
    beyond = {scale: config for scale, config in estimated.items() if not least / 4 < scale <= most * 4}
    return beyond | timed | ({most * 4: timed[most]} if beyond and max(beyond) > most else {})


def ends_of_runs(tilings: Tilings) -> list[tuple[float, Config]]:
    runs = itertools.groupby(sorted(tilings.items()), key=lambda item: item[1])
    return [list(run)[-1] for _, run in runs]


def trials(
    plan: Plan, symbols: dict[str, Any], inputs: Sequence[Any], factor: float
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Sizes that the plan serves, with inputs. The dynamic axes take turns to change by the factor, in two steps."""
    free = {step[1] for step in plan.steps if step[0] == "symbol" and "positive" in step}
    axes: dict[tuple[int, int], list[str]] = {}  # Those of the same place and size change together.
    for position, array in enumerate(inputs):
        for axis, size in enumerate(array.shape):
            if (name := f"size{position}.{axis}") in free:
                axes.setdefault((axis, size), []).append(name)
    if not axes or any(steps_of(array) is not None for array in inputs):
        return
    arrays, turns = [to_host(array, None) for array in inputs], [axes[key] for key in sorted(axes, reverse=True)]

    def resized(names: list[str], by: float) -> dict[str, Any] | None:
        changed = symbols | {name: math.ceil(symbols[name] * by) for name in names}
        if changed == symbols or (sizes := plan.sizes(changed)) is None:
            return None
        ends = sum(sizes[slot.size] for slot in plan.memory if slot.kind in ("input", "output"))
        return changed if by < 1 or ends + max(plan.arrange(sizes)[1]) <= MOST_TRIAL_BYTES else None

    for _ in range(DOUBLINGS if factor > 1 else HALVINGS):
        names, far = next(((names, found) for names in turns if (found := resized(names, factor))), ([], None))
        if far is None:
            return
        near = resized(names, (1 + factor) / 2) or far
        for each in [far] if near == far else [near, far]:
            shapes = [[each[f"size{n}.{axis}"] for axis in range(x.ndim)] for n, x in enumerate(arrays)]
            yield plan.sizes(each) or [], list(map(np.resize, arrays, shapes))
        symbols = far
        turns.append(turns.pop(turns.index(names)))
