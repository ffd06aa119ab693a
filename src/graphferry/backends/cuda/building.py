"""From a trace to a plan: generates each kernel's candidates, compiles them, and has the tuner choose."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from graphferry.backends.cuda import cache, scaling
from graphferry.backends.cuda.compiler import Source, compile_all
from graphferry.backends.cuda.generating import Generator
from graphferry.backends.cuda.kernels.base import Config, Kernel, Now
from graphferry.backends.cuda.kernels.custom import Custom
from graphferry.backends.cuda.runtime.plan import Launch, Plan, Target
from graphferry.backends.cuda.scaling import Tilings
from graphferry.backends.cuda.tracing import Trace
from graphferry.backends.cuda.tuning import BRIEF, THOROUGH, Tuner
from graphferry.errors import BackendError, GpuMemoryError

BUDGET = 200  # candidates to compile for the tuner; kernels that run more often get more of them
DYNAMIC_BUDGET = 150  # as many for the sizes at hand, and again for others
LONGEST_MICROSECONDS = 8000  # Past a run of this length, kernels fill the GPU and larger sizes want the same tilings.


def _configs(kernel: Kernel, now: Now, target: Target) -> list[Config]:
    return kernel.configs(now, target)


@dataclass
class Group:
    """Layers that came out as the same kernel on the same sizes, and so are tuned as one."""

    positions: list[int]
    configs: list[Config]  # for the sizes at hand
    rivals: list[Config]  # for other sizes
    tilings: Tilings  # those chosen so far
    launches: dict[Config, list[Launch]] = field(default_factory=dict)

    @property
    def fitting(self) -> list[Config]:
        """The configs for the sizes at hand that every layer has a launch of."""
        return [config for config in self.configs if len(self.launches.get(config, ())) == len(self.positions)]


Choice = tuple[Group, Config]


def _grouped(generator: Generator) -> dict[str, Group]:
    sizes, target = generator.sizes, generator.target

    groups: dict[str, Group] = {}
    for position, kernel in enumerate(generator.trace.kernels):
        configs = _configs(kernel, sizes.now, target)
        launch = generator.launch(kernel, configs[0])
        own = [sizes.values[step] for step in (launch.blocks, *launch.sizes[: -2 if kernel.ahead else None])]
        if (key := f"{launch.binary} {own} {configs}") not in groups:
            rivals, tilings = scaling.by_estimate(kernel, sizes.now, target)
            groups[key] = Group([], configs, rivals, tilings | {1: configs[0]})
        groups[key].positions.append(position)
        groups[key].launches.setdefault(configs[0], []).append(launch)
    return groups


def _written(generator: Generator, choices: list[Choice], layers: int | None) -> Iterator[Source]:
    """Adds the launches of each group's first layers, and yields the sources that are still to be compiled."""
    for group, config in choices:
        members = group.launches.setdefault(config, [])
        for position in group.positions[len(members) : layers]:
            members.append(generator.launch(generator.trace.kernels[position], config))
        yield from (generator.sources[x.binary] for x in members if x.binary not in generator.binaries)


def _add_fitting(generator: Generator, wanted: list[Choice], sampled: Sequence[Choice] = ()) -> None:
    # Layers of a group nearly always share their code, so the first of each goes first. Large tiles take longest.
    firsts = sorted([*wanted, *sampled], key=lambda choice: -math.prod(choice[1].tile[:2]))
    generator.binaries |= compile_all(chain(_written(generator, firsts, 1), _written(generator, wanted, None)))
    for group, config in firsts:
        members = group.launches.get(config)
        if members and generator.binaries[members[0].binary].shared_bytes > generator.target.shared_bytes:
            del group.launches[config]


def _compile(
    generator: Generator, groups: list[Group], wanted: Sequence[Choice] = (), sampled: Sequence[Choice] = ()
) -> None:
    """Gives each group the launches of its chosen and wanted configs, as far as they fit the GPU.

    The `sampled` ones are written for its first layer only. A choice that doesn't fit gives way to one that does.
    """
    chosen = [(group, config) for group in groups for config in dict.fromkeys(group.tilings.values())]
    _add_fitting(generator, [*chosen, *wanted], sampled)
    _add_fitting(generator, [(group, config) for group in groups if not group.fitting for config in group.configs])
    for group in groups:
        if not group.fitting:
            raise BackendError(f"a kernel needs more shared memory than {generator.target.name} has")
        group.tilings = {1: group.fitting[0]} | {x: c for x, c in group.tilings.items() if c in group.launches}


def _launches(groups: list[Group]) -> list[Launch]:
    placed = {}
    for group in groups:
        ends = scaling.ends_of_runs(group.tilings)
        for member, position in enumerate(group.positions):
            launch = group.launches[group.tilings[1]][member]
            others = [replace(group.launches[c][member], suits=round(launch.suits * x)) for x, c in ends if x != 1]
            placed[position] = replace(launch, others=others)
    return [placed[position] for position in sorted(placed)]


def _tune_other_sizes(generator: Generator, groups: list[Group], tuner: Tuner, inputs: Sequence[Any]) -> None:
    """Times each group's first layer at larger and smaller sizes."""
    timed: list[Tilings] = [{} for _ in groups]
    kernels = [generator.trace.kernels[group.positions[0]] for group in groups]
    now, target = generator.sizes.now, generator.target

    def time_at(sizes: list[Any], arrays: list[Any]) -> float:
        entries, contests = [], []
        for group, kernel, found in zip(groups, kernels, timed, strict=True):
            own = group.launches[group.tilings[1]][0]
            scale, known = sizes[own.work] / own.suits, found | {1: group.tilings[1]}
            apart, nearest = min((abs(math.log2(scale / x)), x) for x in known)
            # With about one wave of blocks, the best tiling changes at small steps.
            waves = sizes[group.launches[known[nearest]][0].blocks] / target.processors
            if apart > (0.1 if 0.75 < waves < 4 else 0.9):
                usable = [config for config, members in group.launches.items() if sizes[members[0].room] >= 0]
                likely = scaling.likely(kernel, usable, now, scale, target)
                entries.append((group.positions[:1], [group.launches[config][:1] for config in likely]))
                contests.append((found, scale, likely))
        if not entries:
            return 0
        winners, microseconds = tuner.choose(sizes, arrays, entries, BRIEF)
        for (found, scale, likely), winner in zip(contests, winners, strict=True):
            found[scale] = likely[winner]
        return microseconds

    walk = partial(scaling.trials, tuner.plan, generator.sizes.symbols, inputs)
    with contextlib.suppress(GpuMemoryError):  # A GPU with no memory to spare is left with the estimates.
        for trial in walk(1 / 2):
            time_at(*trial)
        for trial in walk(2):
            if time_at(*trial) > LONGEST_MICROSECONDS:
                break
    for group, kernel, found in zip(groups, kernels, timed, strict=True):
        group.tilings = scaling.merged(kernel, group.tilings, found, now, target)


def _tune(generator: Generator, groups: list[Group], device: Any, inputs: Sequence[Any]) -> None:
    weights = [math.sqrt(len(group.positions)) for group in groups]
    wanted, sampled = [], []
    for group, weight in zip(groups, weights, strict=True):
        count = max(3, round((DYNAMIC_BUDGET if group.rivals else BUDGET) * weight / sum(weights)))
        wanted += [(group, config) for config in group.configs[:count]]
        sampled += [(group, config) for config in group.rivals if config not in group.configs[:count]][:count]
    _compile(generator, groups, wanted, sampled)
    if all(len(group.launches) == 1 for group in groups):
        return
    entries = [(group.positions, [group.launches[config] for config in group.fitting]) for group in groups]
    with cache.turn_on_gpu(device.ordinal):
        tuner = Tuner(device, replace(generator.plan(_launches(groups)), binaries=generator.binaries))
        winners, _ = tuner.choose(generator.sizes.values, inputs, entries, THOROUGH)
        for group, winner in zip(groups, winners, strict=True):
            group.tilings[1] = group.fitting[winner]
        # A user's kernel may trust its data to suit its sizes.
        if not any(isinstance(kernel, Custom) for kernel in generator.trace.kernels):
            _tune_other_sizes(generator, groups, tuner, inputs)


def build(trace: Trace, target: Target, device: Any = None, inputs: Sequence[Any] = ()) -> Plan:
    """With a device, candidates are timed on `inputs`. Without one, the likeliest that fits is taken."""
    generator = Generator(trace, target)
    named = _grouped(generator)
    groups = list(named.values())
    key = cache.key("tilings", repr(target), *named, repr([(group.positions, group.rivals) for group in groups]))
    if remembered := cache.read(key):
        for group, picks in zip(groups, json.loads(remembered), strict=True):
            group.tilings = {scale: [*group.configs, *group.rivals][pick] for scale, pick in picks}
    elif device is not None and target.architecture and os.getenv("GRAPHFERRY_TUNE") != "0":
        _tune(generator, groups, device, inputs)
        picks = [[(x, [*g.configs, *g.rivals].index(config)) for x, config in g.tilings.items()] for g in groups]
        cache.write(key, json.dumps(picks).encode())
    _compile(generator, groups)
    return generator.plan(_launches(groups))
