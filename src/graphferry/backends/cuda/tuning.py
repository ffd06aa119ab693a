"""Chooses among each kernel's candidates by timing them in place: alone, on a hot cache, they would mislead."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphferry.backends.cuda.runtime.executor import Workspace
from graphferry.backends.cuda.runtime.plan import Launch, Plan

Entry = tuple[list[int], list[list[Launch]]]  # positions in the plan, and each candidate's launches for them


class Effort(NamedTuple):
    warming: int  # rounds of the whole model, during which the clocks rise
    window: int  # microseconds; of a slower model, only this much round each kernel is timed
    heats: tuple[tuple[int | None, int], ...]  # how many candidates are still in, and how often each is timed


THOROUGH = Effort(20, 500, ((None, 3), (3, 7)))
BRIEF = Effort(1, 40, ((None, 1), (3, 5)))


class Tuner:
    def __init__(self, device: Any, plan: Plan) -> None:
        self.device, self.plan, self._space = device, plan, Workspace(device)

    def choose(
        self, sizes: list[Any], inputs: Sequence[Any], entries: Sequence[Entry], effort: Effort
    ) -> tuple[list[int], float]:
        """Each entry's fastest candidate at these sizes, and the microseconds of the plan's own launches."""
        own = [launch.at(sizes) for launch in self.plan.launches]
        everything = [*own, *(launch for _, found in entries for members in found for launch in members)]
        with self._space.staged(self.plan, sizes, inputs, everything) as call:
            calls = [call(launch) for launch in own]
            (whole,) = self.device.time([calls], effort.warming)
            span = max(5, int(len(calls) * effort.window / whole))
            ranking = [list(range(len(found))) for _, found in entries]
            for entrants, rounds in effort.heats:
                for (positions, found), order in zip(entries, ranking, strict=True):
                    if len(order) == 1:
                        continue
                    variants = {choice: calls.copy() for choice in order[:entrants]}
                    for choice, variant in variants.items():
                        for position, launch in zip(positions, found[choice], strict=True):
                            variant[position] = call(launch)
                    start = max(0, min(positions[len(positions) // 2] - span // 2, len(calls) - span))
                    times = self.device.time([variant[start : start + span] for variant in variants.values()], rounds)
                    order[:] = [choice for _, choice in sorted(zip(times, variants, strict=True))]
                    calls = variants[order[0]]
        return [order[0] for order in ranking], whole
