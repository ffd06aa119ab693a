"""Chooses among each kernel's candidates by timing them in place: alone, on a hot cache, they would mislead."""

from collections.abc import Sequence
from typing import Any

from graphferry.backends.cuda.runtime.executor import Workspace
from graphferry.backends.cuda.runtime.plan import Launch, Plan

WINDOW_MICROSECONDS = 500  # of a slower model, only this much round each kernel is timed
HEATS = ((None, 1), (4, 2), (2, 3))  # how many candidates are still in, and how often each is timed


def tune(
    device: Any,
    plan: Plan,
    sizes: list[Any],
    inputs: Sequence[Any],
    groups: list[list[int]],
    options: list[list[list[Launch]]],
    record: Any = None,
) -> list[int]:
    """`options[g][c]` are the launches at positions `groups[g]` under choice c. Returns the best choice for each g."""
    everything = [*plan.launches, *(launch for found in options for members in found for launch in members)]
    with Workspace(device).staged(plan, sizes, inputs, everything) as call:
        calls = [call(launch) for launch in plan.launches]
        device.time(calls, 20)  # The clocks rise first.
        span = max(5, int(len(calls) * WINDOW_MICROSECONDS / device.time(calls)))
        ranking = [list(range(len(found))) for found in options]
        for entrants, repeats in HEATS:
            for group, found, order in zip(groups, options, ranking, strict=True):
                if len(order) == 1:
                    continue
                start = max(0, min(group[len(group) // 2] - span // 2, len(calls) - span))
                times = dict.fromkeys(order[:entrants], 0.0)
                for choice in list(times) * repeats:
                    for position, launch in zip(group, found[choice], strict=True):
                        calls[position] = call(launch)
                    times[choice] += device.time(calls[start : start + span]) / repeats
                if record is not None:
                    record.setdefault(groups.index(group), (times, sum(start <= p < start + span for p in group)))
                order[:] = sorted(times, key=times.__getitem__)
                for position, launch in zip(group, found[order[0]], strict=True):
                    calls[position] = call(launch)
    return [order[0] for order in ranking]
