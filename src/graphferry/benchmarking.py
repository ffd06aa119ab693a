"""`benchmark`: how long does one run take?"""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

import graphferry as gf
from graphferry.errors import InputError, printable
from graphferry.examples import Example, check_example, describe, inputs_line, run_on_generated
from graphferry.opening import is_engine_file, open_engine

_SECONDS = 1.0
_FEWEST_RUNS = 5
_MOST_RUNS = 1_000_000


@dataclass(frozen=True)
class Kernel:
    label: str
    nodes: list[str]
    microseconds: float


@dataclass(frozen=True)
class Benchmark:
    """Wall-clock times of `engine.run`, from NumPy inputs to NumPy outputs."""

    backend: str
    precision: str
    placement: str
    inputs: dict[str, str]
    generated_inputs: bool
    build_s: float
    first_run_ms: float
    runs: int
    median_ms: float
    min_ms: float
    p90_ms: float
    kernels: list[Kernel] | None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = [
            f"engine     {self.backend} in {self.precision}, built in {self.build_s:.2f} s",
            *(f"placement  {line}" for line in self.placement.splitlines()),
            inputs_line(self.inputs, self.generated_inputs),
            f"first run  {self.first_run_ms:.3f} ms",
            f"latency    median {self.median_ms:.3f} ms, min {self.min_ms:.3f}, p90 {self.p90_ms:.3f}",
            f"runs       {self.runs}",
        ]
        for kernel in sorted(self.kernels or (), key=lambda kernel: -kernel.microseconds):
            nodes = ", ".join(kernel.nodes[:3]) + (f" and {len(kernel.nodes) - 3} more" if kernel.nodes[3:] else "")
            lines.append(f"kernel     {kernel.microseconds:9.1f} us  {kernel.label}  {nodes}")
        return "\n".join(map(printable, lines))


def benchmark(
    model: Any,
    *,
    backend: str = "auto",
    precision: str = "fp32",
    example: Example | None = None,
    shapes: Mapping[str, str] | None = None,
    runs: int | None = None,
    profile: bool = False,
    device: int = 0,
    threads: int | None = None,
) -> Benchmark:
    """Times a model, a .gfe file or an engine: `runs` times after a warm-up, or for about a second.

    Without `example`, inputs are generated. `profile` adds the time of each kernel, on the cuda backend.
    """
    if runs is not None and not 1 <= runs <= _MOST_RUNS:
        raise InputError(f"runs must be from 1 to {_MOST_RUNS}, not {runs}")
    start = time.perf_counter()
    ranges = {}
    if not is_engine_file(model) and not isinstance(model, gf.Engine):
        model = gf.load(model, example, shapes)
        example, ranges, shapes = model.example, model.shapes, None
    with open_engine(model, backend, precision, None, shapes, device, threads) as engine:
        build = time.perf_counter() - start
        if profile and engine.backend != "cuda":
            raise InputError(f"only the cuda backend has a profile of kernels; this engine runs on {engine.backend}")

        def timed(inputs: Any) -> float:
            start = time.perf_counter()
            engine.run(inputs)
            return (time.perf_counter() - start) * 1e3

        if example is None:
            inputs, first = run_on_generated(timed, engine.inputs, ranges)
        else:
            first = timed(inputs := check_example(engine.inputs, example, ranges))
        warm = time.perf_counter() + _SECONDS / 5
        while time.perf_counter() < warm:
            timed(inputs)
        times: list[float] = []
        deadline = time.perf_counter() + (0 if runs else _SECONDS)
        while len(times) < (runs or _FEWEST_RUNS) or time.perf_counter() < deadline:
            times.append(timed(inputs))
        kernels = [Kernel(label, list(nodes), us) for label, nodes, us in engine.profile(inputs)] if profile else None
        least, median, p90 = np.percentile(times, [0, 50, 90]).tolist()
        return Benchmark(
            backend=engine.backend,
            precision=engine.precision,
            placement=str(engine.placement),
            inputs=describe(inputs),
            generated_inputs=example is None,
            build_s=build,
            first_run_ms=first,
            runs=len(times),
            median_ms=median,
            min_ms=least,
            p90_ms=p90,
            kernels=kernels,
        )
