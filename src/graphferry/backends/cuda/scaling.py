"""Picks the few tilings that a kernel with dynamic sizes carries for other sizes than those it is tuned on."""

import math

from graphferry.backends.cuda.kernels.base import Config, Kernel, Now, Target
from graphferry.backends.cuda.symbolic.integers import Int, lowest

SEEDS = (1 / 16, 1 / 4, 1, 2, 4, 8, 16, 32, 128)  # multiples of the sizes at hand, whose likeliest tilings compete
LADDER = [2 ** (step / 4) for step in range(-16, 29) if abs(step) > 1]  # The tuner's choice serves near 1.
MOST_TILINGS = 6
LEAST_GAIN = 0.6  # Each is a compile, and must save this much, summed in logarithms over the ladder.


def tilings(kernel: Kernel, now: Now, target: Target) -> dict[float, Config]:
    """By multiple of the sizes at hand. Any size takes the nearest multiple whose tiling serves it."""

    def scaled(scale: float) -> Now:
        def size_then(size: Int) -> int:
            return size if isinstance(size, int) else math.ceil(now(size) * scale)

        return size_then

    seeds = [kernel.configs(scaled(scale), target) for scale in SEEDS]
    always = next(config for config in seeds[0] if lowest(kernel.room(config)) >= 0)
    pool = list(dict.fromkeys([always, *(config for found in seeds for config in found[:3])]))
    by_scale = (kernel.estimates(pool, scaled(scale), target) for scale in LADDER)
    costs = dict(zip(pool, zip(*by_scale, strict=True), strict=True))

    def total(chosen: list[Config]) -> float:
        return sum(math.log(min(each)) for each in zip(*map(costs.__getitem__, chosen), strict=True))

    chosen = [always, seeds[SEEDS.index(1)][0]]  # The second is compiled for the tuner anyway.
    while len(chosen) < MOST_TILINGS:
        more = min(([*chosen, config] for config in pool), key=total)
        if total(chosen) - total(more) < LEAST_GAIN:
            break
        chosen = more
    best = [always, *(min(chosen, key=lambda config: costs[config][step]) for step in range(1, len(LADDER)))]
    # Within a run of one tiling only the ends matter. The tuner's choice, at 1, ends a run too.
    return {
        scale: config
        for step, (scale, config) in enumerate(zip(LADDER, best, strict=True))
        if step == 0 or 1 / 2 < scale < 2 or set(best[step - 1 : step + 2]) != {config}
    }
