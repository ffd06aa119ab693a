"""Chooses among each kernel's candidates by timing them in place: alone, on a hot cache, they would mislead."""

from collections.abc import Sequence
from typing import Any

from graphferry.backends.cuda.runtime.executor import Workspace
from graphferry.backends.cuda.runtime.plan import Launch, Plan

WINDOW_MICROSECONDS = 500  # of a slower model, only this much round each kernel is timed
ROUNDS = 2
FINALISTS = 3


def tune(
    device: Any,
    plan: Plan,
    sizes: list[Any],
    inputs: Sequence[Any],
    groups: list[list[int]],
    options: list[dict[int, list[Launch]]],
) -> list[int]:
    """`options[g][c]` are the launches at positions `groups[g]` under choice c. Returns the best choice for each g."""
    everything = [launch for found in options for members in found.values() for launch in members]
    with Workspace(device).staged(plan, sizes, inputs, everything) as call:
        calls = [call(launch) for launch in plan.launches]
        device.time(calls, 20)  # The clocks rise first.
        span = max(5, int(len(calls) * WINDOW_MICROSECONDS / device.time(calls)))
        ranking = [list(found) for found in options]
        for _ in range(ROUNDS):
            for group, found, order in zip(groups, options, ranking, strict=True):
                if len(order) == 1:
                    continue
                start = max(0, min(group[len(group) // 2] - span // 2, len(calls) - span))
                times = {}
                for choice in order:
                    for position, launch in zip(group, found[choice], strict=True):
                        calls[position] = call(launch)
                    times[choice] = device.time(calls[start : start + span])
                order[:] = sorted(order, key=times.__getitem__)[:FINALISTS]
                for position, launch in zip(group, found[order[0]], strict=True):
                    calls[position] = call(launch)
    return [order[0] for order in ranking]
