"""Chooses among each kernel's candidates by timing them in place: alone, on a hot cache, they would mislead."""

from collections.abc import Sequence
from typing import Any

from graphferry.backends.cuda import cache
from graphferry.backends.cuda.runtime.executor import Workspace
from graphferry.backends.cuda.runtime.plan import Launch, Plan

WINDOW_MICROSECONDS = 500  # of a slower model, only this much round each kernel is timed
HEATS = ((None, 3), (3, 7))  # how many candidates are still in, and how often each is timed


def tune(
    device: Any,
    plan: Plan,
    sizes: list[Any],
    inputs: Sequence[Any],
    groups: list[list[int]],
    options: list[list[list[Launch]]],
) -> list[int]:
    """`options[g][c]` are the launches at positions `groups[g]` under choice c. Returns the best choice for each g."""
    everything = [*plan.launches, *(launch for found in options for members in found for launch in members)]
    with cache.turn_on_gpu(device.ordinal), Workspace(device).staged(plan, sizes, inputs, everything) as call:
        calls = [call(launch) for launch in plan.launches]
        (whole,) = device.time([calls], 20)  # The clocks rise meanwhile.
        span = max(5, int(len(calls) * WINDOW_MICROSECONDS / whole))
        ranking = [list(range(len(found))) for found in options]
        for entrants, rounds in HEATS:
            for group, found, order in zip(groups, options, ranking, strict=True):
                if len(order) == 1:
                    continue
                variants = {choice: calls.copy() for choice in order[:entrants]}
                for choice, variant in variants.items():
                    for position, launch in zip(group, found[choice], strict=True):
                        variant[position] = call(launch)
                start = max(0, min(group[len(group) // 2] - span // 2, len(calls) - span))
                times = device.time([variant[start : start + span] for variant in variants.values()], rounds)
                order[:] = [choice for _, choice in sorted(zip(times, variants, strict=True))]
                calls = variants[order[0]]
    return [order[0] for order in ranking]
