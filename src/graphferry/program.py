"""What an engine runs: a short list of segments, each on one backend."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from graphferry.backends.cuda.runtime.arrays import Caller, GpuArray, to_host
from graphferry.errors import printable

ON_GPU = ("cuda", "tensorrt")


@dataclass(frozen=True)
class Segment:
    """`reasons` says, by node name, why nodes are here and not on the chosen backend."""

    backend: str
    nodes: list[str]
    reasons: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{self.backend}: {len(self.nodes)} node(s)", *(f"  {n}: {why}" for n, why in self.reasons.items())]
        return "\n".join(map(printable, lines))


class Placement(list[Segment]):
    """The segments in the order they run."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))


@dataclass
class Step:
    """A segment, its backend's runner, and the numbers of the values that it reads and writes."""

    segment: Segment
    runner: Any
    inputs: list[int]
    outputs: list[int]


@dataclass
class Program:
    """The model's inputs are the first values. A lone step takes the model's inputs and gives its outputs."""

    steps: list[Step]
    outputs: list[int]
    precision: str = "fp32"
    kept: list[str] = field(default_factory=list)  # values held in float32 despite the precision

    @property
    def executors(self) -> list[Any]:
        return [step.runner for step in self.steps if step.segment.backend == "cuda"]

    @property
    def lone_executor(self) -> Any:
        """The cuda backend's runner if it is the only one, and otherwise None."""
        return self.steps[0].runner if len(self.steps) == 1 and self.steps[0].segment.backend == "cuda" else None

    def release_staging(self) -> None:
        for executor in self.executors:
            executor.release_staging()

    def run(
        self, inputs: Sequence[Any], caller: Caller | None = None, out: Sequence[GpuArray | None] = ()
    ) -> list[Any]:
        if (executor := self.lone_executor) is not None:
            return executor.run(inputs, caller, out)
        if len(self.steps) == 1 and caller is None:
            return self.steps[0].runner.run(inputs)
        values = self.values(inputs, caller)
        return [values[number] for number in self.outputs]

    def values(self, inputs: Sequence[Any], caller: Caller | None = None) -> dict[int, Any]:
        values = dict(enumerate(inputs))
        for step in self.steps:
            arguments = [values[number] for number in step.inputs]
            if step.segment.backend in ON_GPU:
                results = step.runner.run(arguments, caller)
            else:
                arguments = [to_host(x, caller) for x in arguments]
                for executor in self.executors:
                    executor.raise_fault()
                results = step.runner.run(arguments)
            values.update(zip(step.outputs, results, strict=True))
        return values


@dataclass
class Resident(Program):
    """Keeps the values between its segments on the GPU, even if the inputs come from the host."""

    device: int = 0

    def run(
        self, inputs: Sequence[Any], caller: Caller | None = None, out: Sequence[GpuArray | None] = ()
    ) -> list[Any]:
        results = super().run(inputs, caller or Caller(self.device), out)
        return results if caller else [to_host(y, None) for y in results]
